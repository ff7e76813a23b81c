"""Train a LightningModule with Lightning's own Trainer."""

import logging
import re
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from autoreg.core.errors import InputError
from autoreg.learners.identity import digest_of
from autoreg.learners.own.calls import current_session, log
from autoreg.learners.own.copies import copy_sharing_data
from autoreg.learners.own.digest import starting_point
from autoreg.learners.own.loaders import loaders_of
from autoreg.learners.own.runner import FunctionRunner
from autoreg.learners.torch.inspect.init import clone

_FIXED_SHAPE = "load_from_checkpoint builds the module from its own arguments"
_NOT_OF_TRAINING = ("logger", "default_root_dir", "enable_progress_bar")
_VALIDATION_LOSS = re.compile(r"(val|valid|validation|eval|dev)[_/ .-]?loss|loss[_/ .-](val|valid|validation)", re.I)


class LightningRunner(FunctionRunner):
    """`data` is a LightningDataModule, what `loaders_of` takes, or None if the module has its own loaders.
    `trainer` holds the Trainer's arguments.

    A trial works on copies and writes only to a temporary folder, so the user's loggers receive nothing. Each
    validation is a point, with everything that the module logs.
    """

    def __init__(self, module: Any, data: Any = None, trainer: Mapping[str, Any] | None = None) -> None:
        if not isinstance(trainer, Mapping | None):
            raise InputError(
                f"trainer cannot be a {type(trainer).__name__}: each trial needs a new Trainer. Pass its arguments, "
                'such as trainer={"max_epochs": 20}.'
            )
        super().__init__(self._fit, type(module).__name__)
        self.module, self.data, self.arguments = module, data, dict(trainer or {})
        if data is not None and not isinstance(data, self._lightning.LightningDataModule):
            validates = type(module).val_dataloader is not self._lightning.LightningModule.val_dataloader
            *self.data, self.notes = loaders_of(data, module_validates=validates)
        self.notes.append("To train the winner yourself, call autoreg.prepare(module) and fit it, within using.")
        with self._trial() as (fresh, _, _):  # so that what cannot work is refused before any training
            if fresh.strategy.launcher is not None:
                raise InputError(
                    f'This Trainer would start processes of its own. Pass trainer={{"devices": 1}}, or tune your '
                    f"script as a command: autoreg tune -- python train.py (strategy: {type(fresh.strategy).__name__})."
                )

    def digest(self) -> str:
        own = {name: value for name, value in vars(self.module).items() if isinstance(value, int | float | str)}
        arguments = {name: value for name, value in self.arguments.items() if name not in _NOT_OF_TRAINING}
        return digest_of([starting_point(self.module), own, dict(self.module.hparams), self.data, arguments])

    def save(self, model: Any, path: Path) -> Path:
        """Write a trial's model as a file that `load_from_checkpoint` reads."""
        with _quiet():
            trainer = self._lightning.Trainer(accelerator="cpu", barebones=True)
            trainer.strategy.connect(clone(model))
            trainer.save_checkpoint(path, weights_only=True)
        return path

    @property
    def _lightning(self) -> ModuleType:
        """Lightning comes as two packages, and neither's Trainer takes the other's modules."""
        is_old_name = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(self.module).__mro__)
        return import_module("pytorch_lightning" if is_old_name else "lightning.pytorch")

    def _callbacks(self, arguments: Mapping[str, Any]) -> list[Any]:
        given = arguments.get("callbacks") or []
        return list(given) if isinstance(given, list | tuple) else [given]

    @contextmanager
    def _trial(self) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
        """A new Trainer, a copy of the module, and the data as arguments of `fit`."""
        lightning, module = self._lightning, clone(self.module)
        # A data module that has been used holds on to that Trainer.
        replaced = [(self.module, module), (getattr(self.data, "trainer", None), None)]
        data, arguments = copy_sharing_data((self.data, self.arguments | {"logger": None}), replaced)
        with tempfile.TemporaryDirectory(prefix="autoreg-") as folder, _quiet():
            arguments = {"enable_progress_bar": False, "enable_model_summary": False} | arguments
            arguments |= {
                "default_root_dir": folder,
                "logger": self.arguments.get("logger") is not False and _silent_logger(lightning, folder),
                "callbacks": [*self._callbacks(arguments), _reporter(lightning, folder)],
            }
            try:
                trainer = lightning.Trainer(**arguments)
            except Exception as error:
                raise InputError(f"Lightning's Trainer refuses trainer={self.arguments}: {error}") from error
            yield trainer, module, self._fit_arguments(data)

    def _fit_arguments(self, data: Any) -> dict[str, Any]:
        if isinstance(data, self._lightning.LightningDataModule):
            return {"datamodule": data}
        return dict(zip(("train_dataloaders", "val_dataloaders"), data or (None, None), strict=True))

    def _fit(self) -> Any:
        with self._trial() as (trainer, module, data):
            on_interrupt = signal.getsignal(signal.SIGINT)
            try:
                trainer.fit(module, **data)
            except SystemExit as error:
                if not isinstance(error.__context__, KeyboardInterrupt):
                    raise
                # Lightning answers Ctrl-C by ignoring any more of them, and exiting.
                if threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGINT, on_interrupt)
                raise KeyboardInterrupt from None
            if not trainer.enable_validation:
                raise InputError("Nothing was validated. Give the module a validation_step and a validation loader.")
            best = trainer.checkpoint_callback
            if getattr(best, "monitor", None) and best.best_model_path:  # the weights that the user would load
                module.load_state_dict(torch.load(best.best_model_path, "cpu", weights_only=False)["state_dict"])
        module.trainer = None
        return module


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning would describe the machine again for every trial."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning")]
    levels = [each.level for each in loggers]
    for each in loggers:
        each.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)


def _silent_logger(lightning: ModuleType, folder: str) -> Any:
    """It takes any call, so hooks that write to `self.logger.experiment` still run."""

    class SilentLogger(lightning.loggers.logger.DummyLogger):  # type: ignore[name-defined]
        save_dir = log_dir = root_dir = folder

    return SilentLogger()


def _reporter(lightning: ModuleType, folder: str) -> Any:
    class Reporter(lightning.Callback):  # type: ignore[name-defined]
        def __init__(self) -> None:
            self.losses: list[torch.Tensor] = []

        def setup(self, trainer: Any, module: Any, stage: str) -> None:
            # Checkpoint callbacks run last, and by now include any from the module's configure_callbacks.
            for number, callback in enumerate(trainer.checkpoint_callbacks):
                callback.dirpath = str(Path(folder, f"checkpoints-{number}"))

        def on_fit_start(self, trainer: Any, module: Any) -> None:
            if session := current_session():  # not before now, since a module may make its layers in `setup`
                session.prepare(module, fixed_shape=_FIXED_SHAPE)

        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            if isinstance(loss, torch.Tensor):  # which Lightning has divided among the accumulated batches
                self.losses.append(loss.detach().float().mean() * trainer.accumulate_grad_batches)

        def on_validation_end(self, trainer: Any, module: Any) -> None:
            if trainer.sanity_checking:
                return
            point = {name: value for name, value in trainer.callback_metrics.items() if value.numel() == 1}
            if "val_loss" not in point and (name := next(filter(_VALIDATION_LOSS.match, point), None)):
                point["val_loss"] = point[name]
            if self.losses:  # what the module logs under this name is by default the last batch's alone
                point["train_loss"], self.losses = torch.stack(self.losses).mean(), []
            log(**point)

    return Reporter()
