"""Mistakes in how a network is put together."""

from dataclasses import dataclass, replace

import numpy as np

from autoreg.core.finding import Severity, layers_named, listed
from autoreg.core.target import Target
from autoreg.diagnosis.fit_rules import Calibration, overconfident
from autoreg.diagnosis.hypothesis import SMALL_GAIN, Hypothesis, MinGain, Remedy, RemedyEffect
from autoreg.learners.inspector import ModelInfo

_RANGES = {"relu": (0, np.inf), "softplus": (0, np.inf), "sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1)}
_SQUASHES = ("softmax", "sigmoid")
_TAKE_LOGITS = ("CrossEntropyLoss", "BCEWithLogitsLoss")
_NOTICEABLE = 0.01
"""A share of how much the outputs differ between rows."""


@dataclass(frozen=True)
class SuppliedWeights:
    """Trained weights, measured on the validation rows just as they were passed in."""

    model_info: ModelInfo
    in_eval: RemedyEffect | None
    """What calling `eval()` gains."""
    recomputed: RemedyEffect | None
    """What measuring BatchNorm's statistics again gains."""
    calibration: Calibration | None


def _ending(model_info: ModelInfo) -> str:
    return f"The model ends in a {model_info.last_op.rstrip('_')}" + (
        f" (layer {model_info.last_layer})" if model_info.last_layer else ""
    )


def loss_mismatch(model_info: ModelInfo, target: Target) -> Hypothesis | None:
    op, loss, layers = model_info.last_op, model_info.loss, [model_info.last_layer] * bool(model_info.last_layer)
    if not target.is_classification:
        return None
    if op in _SQUASHES and loss in _TAKE_LOGITS:
        evidence = f"{_ending(model_info)}, but {loss} takes logits and squashes them again, so the gradients shrink."
        remedy = Remedy(f"Remove the {op}, and apply it only to predictions.", repair="infer_loss")
    elif loss == "NLLLoss" and op in (*_SQUASHES, "linear"):
        evidence = f"NLLLoss takes log-probabilities, but the model gives {'logits' if op == 'linear' else 'a ' + op}."
        remedy = Remedy("End in a log-softmax, or give logits to CrossEntropyLoss.", repair="infer_loss")
    elif op == "softmax" and loss is None:
        evidence = (
            f"{_ending(model_info)}. The loss that autoreg infers allows for that, but CrossEntropyLoss would apply it "
            "twice. Pass Training(loss=...) to have yours checked."
        )
        return Hypothesis(evidence, [Remedy("Remove the softmax.")], "info", layers=layers)
    else:
        return None
    return Hypothesis(evidence, [remedy], "error", layers=layers)


def bounded_output(model_info: ModelInfo, target: Target, y: np.ndarray) -> Hypothesis | None:
    op, layers = model_info.last_op.rstrip("_"), [model_info.last_layer] * bool(model_info.last_layer)
    if op not in _RANGES or target.kind == "custom" or (target.is_classification and op in _SQUASHES):
        return None
    (low, high), remedies = _RANGES[op], [Remedy(f"Remove the {op} after the last layer.", repair="drop_activation")]
    outside = 0.0 if target.is_classification else float(((y < low - 1e-6) | (y > high + 1e-6)).mean())
    if outside >= 0.05:
        evidence = (
            f"{_ending(model_info)}, which cannot reach {outside:.0%} of the targets: they run from {y.min():.3g} to "
            f"{y.max():.3g}."
        )
        return Hypothesis(evidence, remedies, "error", layers=layers)
    if not (target.is_classification or outside or op == "relu"):
        return None
    what = "logits" if target.is_classification else "outputs"
    evidence = (
        f"{_ending(model_info)}, which holds its {what} between {low:g} and {high:g} and stops their gradient there."
    )
    return Hypothesis(evidence, remedies, min_gain=SMALL_GAIN, layers=layers)


def random_in_eval(model_info: ModelInfo) -> Hypothesis | None:
    if model_info.randomness < _NOTICEABLE:
        return None
    evidence = (
        f"After eval(), the same rows give other outputs each time, by {model_info.randomness:.0%} of the outputs' "
        f"spread. It starts in {layers_named(model_info.random_layers)}."
    )
    remedies = [
        Remedy("Pass training=self.training to F.dropout, and add noise only if self.training."),
        Remedy("Create dropout layers in __init__, and not in forward or in a plain list."),
    ]
    return Hypothesis(evidence, remedies, "error", layers=model_info.random_layers)


def batch_dependence(model_info: ModelInfo) -> Hypothesis | None:
    if model_info.mixing < _NOTICEABLE:
        return None
    causes = model_info.mixing_layers
    evidence = (
        f"After eval(), a row's output changes with the other rows in its batch, by {model_info.mixing:.0%} of the "
        "outputs' spread."
        if np.isfinite(model_info.mixing)
        else "The model takes the rows for steps in time, so it does not give one output for each row."
    )
    if causes:
        evidence += f" Look at {listed([f'layer {path} ({setting})' for path, setting in causes.items()])}."
    known = {
        "batch_first=False": Remedy("Pass batch_first=True.", repair="batch_first"),
        "track_running_stats=False": Remedy("Let BatchNorm track its statistics, or use LayerNorm or GroupNorm."),
        "dim=0": Remedy("Take the softmax over the classes, with dim=-1."),
    }
    remedies = [remedy for setting, remedy in known.items() if setting in causes.values()]
    remedies.append(Remedy("Check each view, reshape, mean and softmax: none may run along dimension 0."))
    mild = set(causes.values()) == {"track_running_stats=False"}
    return Hypothesis(evidence, remedies, "warning" if mild else "error", layers=list(causes))


def untrained_parameters(model_info: ModelInfo) -> Hypothesis | None:
    if layers := model_info.unregistered:
        evidence = (
            f"The weights in {listed(layers)} sit in a plain list or dict, so model.parameters() misses them: they "
            "are neither trained nor saved."
        )
        remedy = Remedy("Keep them in an nn.ModuleList, nn.ModuleDict or nn.ParameterList.", repair="register_layers")
        return Hypothesis(evidence, [remedy], "error", layers=layers)
    if layers := model_info.detached:
        evidence = f"No gradient reaches {layers_named(layers)}, though the forward pass uses them and none is frozen."
        remedy = Remedy("Remove the detach(), .data or no_grad() after them, or freeze them if that is meant.")
        return Hypothesis(evidence, [remedy], "info" if model_info.pretrained else "warning", layers=layers)
    if layers := model_info.unused:
        evidence = f"The forward pass never uses {layers_named(layers)}."
        return Hypothesis(evidence, [Remedy("Call them in forward, or remove them.")], "info", layers=layers)
    return None


def left_in_train_mode(supplied: SuppliedWeights) -> Hypothesis | None:
    if not (layers := supplied.model_info.in_train_mode) or not (in_eval := supplied.in_eval):
        return None
    evidence = (
        f"The trained model is in train mode, so {layers_named(layers)} make its predictions vary from call to call "
        f"or batch to batch. Its validation loss is {in_eval.before:.3g} so, and {in_eval.after:.3g} after eval()."
    )
    remedies = [Remedy("Call model.eval() before predicting.")]
    return Hypothesis(evidence, remedies, "warning", layers=layers, outcome=in_eval)


def _stale_statistics(model_info: ModelInfo, recomputed: RemedyEffect | None, weights: str) -> Hypothesis | None:
    if not recomputed or not recomputed.clears(MinGain(0.15, 0.03)):
        return None
    evidence = (
        f"BatchNorm's running statistics in {layers_named(model_info.batch_norms)} do not match the data. With "
        f"{weights}, validation loss is {recomputed.before:.3g}, and {recomputed.after:.3g} with new ones."
    )
    remedies = [
        Remedy("Measure them again on the training rows, with torch.optim.swa_utils.update_bn."),
        Remedy("Keep momentum near 0.1, use batches of at least 16 to 32, and call eval() before other data passes."),
    ]
    return Hypothesis(evidence, remedies, "warning", layers=model_info.batch_norms, outcome=recomputed)


def supplied_statistics(supplied: SuppliedWeights) -> Hypothesis | None:
    return _stale_statistics(supplied.model_info, supplied.recomputed, "the supplied weights")


def supplied_confidence(supplied: SuppliedWeights) -> Hypothesis | None:
    """Training on would mend the confidence and hide it, or pass it off as overfitting."""
    if not (found := supplied.calibration and overconfident(supplied.calibration)):
        return None
    of_training = "overfitting", "unstable", "over_regularized", "undertrained", "underfitting"
    return replace(found, evidence=f"{found.evidence} That is as supplied.", never_symptom_of=of_training)


def trained_statistics(model_info: ModelInfo, recomputed: RemedyEffect) -> Hypothesis | None:
    return None if model_info.dropout_before_norm else _stale_statistics(model_info, recomputed, "your best weights")


def dropout_shifts_statistics(model_info: ModelInfo, recomputed: RemedyEffect) -> Hypothesis | None:
    """The same mismatch, where dropout earlier in the model is the likely cause (Li et al., 2019)."""
    if not model_info.dropout_before_norm or not (
        found := _stale_statistics(model_info, recomputed, "your best weights")
    ):
        return None
    evidence = f"Dropout before BatchNorm changes the variance that it learns. {found.evidence}"
    remedies = [found.remedies[0], Remedy("Apply dropout only after the last BatchNorm.")]
    return replace(found, evidence=evidence, remedies=remedies)


def dead_from_start(dead_at_start: dict[str, float]) -> Hypothesis | None:
    return _dead_units(dead_at_start, from_start=True)


def died_in_training(dead_at_start: dict[str, float], dead_at_end: dict[str, float]) -> Hypothesis | None:
    return None if dead_from_start(dead_at_start) else _dead_units(dead_at_end, from_start=False)


def _dead_units(shares: dict[str, float], *, from_start: bool) -> Hypothesis | None:
    if not (dead := {layer: share for layer, share in shares.items() if share >= 0.75}):
        return None
    evidence = (
        f"{'Before' if from_start else 'After'} training, no row switches on "
        f"{listed([f'{share:.0%} of the units after layer {layer}' for layer, share in dead.items()])}, "
        "so they pass no gradient."
    )
    remedies = [
        Remedy("Use LeakyReLU in place of ReLU.", repair="leaky_units"),
        Remedy("Use torch's own initial weights and biases." if from_start else "Lower the learning rate."),
    ]
    severity: Severity = "error" if from_start and max(dead.values()) == 1 else "info"
    cause = None if from_start else "unstable"
    return Hypothesis(evidence, remedies, severity, SMALL_GAIN, layers=list(dead), symptom_of=cause)
