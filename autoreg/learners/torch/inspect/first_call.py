"""Find a way to call a model, by trying those that its signature allows."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from autoreg.core.errors import InputError
from autoreg.data.streams import LABEL_KEYS, split_batch
from autoreg.learners.torch.inspect.call_spec import CallSpec, map_paths
from autoreg.learners.torch.inspect.returned import find_output, loss_terms
from autoreg.learners.torch.trial_pass import Misplaced, Pass, Trial

_MOST_LENGTHS = 8


class CallFailed(Exception):
    """No way works. Its cause is the error of the likeliest."""

    def __init__(self, inputs: Any) -> None:
        self.inputs = inputs


def find_call_spec(trial: Trial, dtype: str) -> tuple[CallSpec, list[str]]:
    """A way that works, with as few inputs left on the CPU as will do. Returns notes too."""
    try:
        return _find_way(trial, CallSpec(dtype))
    except Misplaced:
        for on_host in _choices_for_the_host(trial) if trial.device.type != "cpu" else ():
            with suppress(Misplaced, CallFailed):
                return _find_way(trial, CallSpec(dtype, on_host=on_host))
        raise


def _choices_for_the_host(trial: Trial) -> list[list[str]]:
    """Each input that could be lengths, then all of those, then every input, for code that moves them itself."""
    inputs = CallSpec().split(trial.read(trial.rows), torch.device("cpu"), own_step=trial.step is not None)[0]
    parts: dict[str, Any] = {}
    map_paths(parts.setdefault, inputs)
    tensors = {path: part for path, part in parts.items() if path and isinstance(part, Tensor)}
    lengths = [path for path, part in tensors.items() if part.ndim == 1 and not part.is_floating_point()]
    return [choice for choice in (*([path] for path in lengths[:_MOST_LENGTHS]), lengths, list(tensors)) if choice]


def _find_way(trial: Trial, start: CallSpec) -> tuple[CallSpec, list[str]]:
    """Try each type for integer inputs, and each way to pass several, until one works."""
    model, own_step, batch = trial.model, trial.step is not None, trial.read(trial.rows)
    takes_ids = own_step or any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in model.modules())
    failures = []
    for integers in ("long", "kept", "float") if takes_ids else ("kept", "float", "long"):
        call_spec = replace(start, integers=integers, needs_target="values")
        inputs = call_spec.split(batch, torch.device("cpu"), own_step=own_step)[0]
        for way in [call_spec] if own_step else call_spec.ways_to_call(model, inputs):
            alone = _attempt(trial, way)
            names = () if own_step or split_batch(batch)[1] is None else _target_names(model, way, inputs)
            notes = []
            for name in names:
                labelled = replace(way, target_name=name)
                given = _attempt(trial, labelled)
                if isinstance(given, Exception) and name in LABEL_KEYS and way.apart:
                    notes = [f"The model fails when it is given `{name}` ({given}), so its own loss is not used."]
                    if isinstance(alone, TypeError):  # the target is required, and this error says more
                        alone = given
                elif isinstance(given, Pass) and _adds_a_loss(trial, labelled, given, alone):
                    return _with_needs(trial, labelled, given, alone), []
            if isinstance(alone, Pass):
                return replace(way, needs_target="no", predicts=_has_rows(alone, len(trial.rows))), notes
            if integers == ("long" if takes_ids else "float"):
                failures.append((alone, inputs))
    raise CallFailed(failures[0][1]) from failures[0][0]


def _attempt(trial: Trial, way: CallSpec, *, training: bool = False, blank: bool = False) -> Pass | Exception:
    try:
        return trial.run(way, training=training, blank=blank)
    except InputError:
        raise
    except Exception as error:
        return error


def _target_names(model: nn.Module, way: CallSpec, inputs: Any) -> Iterator[str]:
    """The arguments under which the model may take the target."""
    parameters = inspect.signature(model.forward).parameters
    args, kwargs = way.arguments(inputs)
    named = [name for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    free = [name for name in named[len(args) :] if name not in kwargs]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if isinstance(inputs, Mapping) and not way.apart:
        yield from LABEL_KEYS  # as an entry of the batch
    else:
        yield from ([name for name in LABEL_KEYS if name in free] or free[:1] + ["labels"] * takes_any)


def _adds_a_loss(trial: Trial, way: CallSpec, given: Pass, alone: Pass | Exception) -> bool:
    """Whether the model answers the target with a loss. Otherwise it could read its predictions from the target."""
    with_target: Pass | Exception = given
    if way.target_name in LABEL_KEYS and not loss_terms(given.returned):  # some do so only in training mode
        with_target, alone = (_attempt(trial, each, training=True) for each in (way, replace(way, target_name="")))
    before, after = (loss_terms(each.returned) if isinstance(each, Pass) else {} for each in (alone, with_target))
    return any(key not in before or not torch.equal(before[key], term) for key, term in after.items())


def _with_needs(trial: Trial, way: CallSpec, given: Pass, alone: Pass | Exception) -> CallSpec:
    """Find out what the model needs of the target in order to predict."""
    n_rows = len(trial.rows)
    if isinstance(alone, Pass) and _has_rows(alone, n_rows) and (given.output is None or _match(given, alone)):
        return replace(way, needs_target="no")
    blank = _attempt(trial, way, blank=True)
    needs = "shape" if isinstance(blank, Pass) and _match(given, blank) else "values"
    return replace(way, needs_target=needs, predicts=_has_rows(given, n_rows))  # type: ignore[arg-type]


def _has_rows(done: Pass, n_rows: int) -> bool:
    return find_output(done.returned) is not None and done.output is not None and len(done.output) == n_rows


def _match(one: Pass, other: Pass) -> bool:
    first, second = one.output, other.output
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape):
        return False
    return torch.allclose(first, second, rtol=1e-4, atol=1e-6)
