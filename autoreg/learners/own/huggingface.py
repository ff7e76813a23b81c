"""Train copies of a Hugging Face Trainer, each by its own `train` method."""

import copy
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from autoreg.core.errors import InputError
from autoreg.core.randomness import private_randomness
from autoreg.learners.identity import digest_of
from autoreg.learners.own.calls import current_session, log
from autoreg.learners.own.copies import copy_sharing_data
from autoreg.learners.own.digest import starting_point
from autoreg.learners.own.layout import Layout
from autoreg.learners.own.runner import FunctionRunner
from autoreg.learners.torch.inspect.init import clone

_FIXED_SHAPE = "from_pretrained builds the model from its config"
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")
_NOT_OF_TRAINING = ("output_dir", "logging_dir", "run_name", "report_to", "disable_tqdm")


class HuggingFaceRunner(FunctionRunner):
    """A trial writes only to a temporary folder, and reports to no tracker or hub.

    Each evaluation is a point, with the Trainer's `eval_` names, and `val_loss` and `train_loss` beside them. A Trainer
    that would never evaluate does so after each epoch.
    """

    def __init__(self, trainer: Trainer) -> None:
        if trainer.eval_dataset is None:
            raise InputError("The Trainer has no eval_dataset, so trials cannot be compared. Give it one.")
        if trainer.state.global_step and trainer.model_init is None:
            raise InputError("This Trainer has trained its model already. Pass a new one, or give it a model_init.")
        if trainer.args.world_size > 1:
            raise InputError(
                "This Trainer is one of several processes. Tune the script as a command: autoreg tune -- torchrun ..."
            )
        super().__init__(self._train, type(trainer.model).__name__)
        self.trainer = trainer
        self.notes.append("To train the winner yourself, call autoreg.prepare(trainer.model) and train, within using.")

    def __getstate__(self) -> dict[str, Any]:
        trainer: Any = copy.copy(self.trainer)
        trainer.accelerator = trainer.gather_function = None  # they do not pickle, and each trial makes its own
        trainer.callback_handler = handler = copy.copy(trainer.callback_handler)
        handler.callbacks = [each for each in handler.callbacks if not _only_reports(each)]  # nor may a tracker
        return vars(self) | {"trainer": trainer}

    def digest(self) -> str:
        trainer = self.trainer
        arguments = {name: value for name, value in trainer.args.to_dict().items() if name not in _NOT_OF_TRAINING}
        collator: Any = trainer.data_collator
        if hasattr(collator, "tokenizer"):  # which changes as it is used, so its name stands for it
            collator = [type(collator), vars(collator) | {"tokenizer": collator.tokenizer.name_or_path}]
        code = [type(trainer), collator, trainer.compute_loss_func, trainer.compute_metrics]
        callbacks = [type(each) for each in trainer.callback_handler.callbacks if not _only_reports(each)]
        optimizer = [trainer.optimizer_cls_and_kwargs, trainer.optimizer and trainer.optimizer.defaults]
        data = [getattr(each, "_fingerprint", each) for each in (trainer.train_dataset, trainer.eval_dataset)]
        return digest_of(
            [starting_point(trainer.model), trainer.model_init, arguments, code, callbacks, optimizer, data]
        )

    def save(self, model: Any, folder: Path) -> Path:
        """Write a trial's model, with the tokenizer, as a folder that `from_pretrained` reads."""
        for each in (model, self.trainer.processing_class):
            if each is not None:
                each.save_pretrained(folder)
        return folder

    def _copy(self, folder: str) -> Trainer:
        """Not by its constructor, to which a subclass may have added arguments."""
        own = self.trainer
        arguments = copy.copy(own.args)
        arguments.output_dir, arguments.report_to, arguments.push_to_hub = folder, [], False
        shared = [own.train_dataset, own.eval_dataset, own.processing_class, own.accelerator]
        dropped = filter(_only_reports, own.callback_handler.callbacks)
        replaced = [(own.args, arguments), *((each, each) for each in shared), *((each, None) for each in dropped)]
        trainer = copy_sharing_data(own, replaced)
        trainer.callback_handler.callbacks = [each for each in trainer.callback_handler.callbacks if each is not None]
        trainer.create_accelerator_and_postprocess()  # a new one, since it keeps the models that it has prepared
        return trainer

    def _train(self) -> Any:
        with tempfile.TemporaryDirectory(prefix="autoreg-") as folder:
            trainer = self._copy(folder)
            trainer.add_callback(reporter := _Reporter(trainer))
            trainer.training_step = reporter.training_step  # type: ignore[method-assign]
            with warnings.catch_warnings():
                # The copy of the user's own scheduler cannot see that the copy of its optimiser steps.
                warnings.filterwarnings("ignore", "Seems like `optimizer.step.*overridden")
                trainer.train()
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False, keep_torch_compile=False)
        if trainer.model_init is not None:  # whose models may all share one config
            model = clone(model)
        _write_rates_to_config(model)
        return model


def _only_reports(callback: TrainerCallback) -> bool:
    from_tracker = type(callback).__module__.startswith(("transformers.integrations", "transformers.utils.notebook"))
    return from_tracker or type(callback) in (PrinterCallback, ProgressCallback)


def _write_rates_to_config(model: Any) -> None:
    session = current_session()
    if session and session.settings and session.models:
        for plain in session.settings.discovery.layouts[:1]:
            for plan in Layout.from_dict(plain).plans.values():
                plan.write_config(model, session.models.dropout)


class _Reporter(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.own_step = trainer, trainer.training_step
        self.loss_sum: torch.Tensor | float = 0.0
        self.last_step = 0
        self.point: dict[str, Any] = {}
        sets = trainer.eval_dataset
        self.loss_names = [f"eval_{name}_loss" for name in sets] if isinstance(sets, dict) else ["eval_loss"]
        self.evaluated = 0

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The Trainer logs its training loss only every `logging_steps`, which may be never."""
        loss = self.own_step(*args, **kwargs)
        self.loss_sum = self.loss_sum + loss.detach()
        return loss

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if session := current_session():  # not before now, since `model_init` makes a new model
            session.prepare(self.trainer.model, fixed_shape=_FIXED_SHAPE)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_last = state.global_step >= state.max_steps or control.should_training_stop
        never_evaluated = is_last and not self.evaluated and not control.should_evaluate
        if args.eval_strategy == "no" or never_evaluated:
            with private_randomness(0):  # a loader draws a seed, which the user's own run would not have
                self.trainer.evaluate()

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        """It is called for each evaluation set in turn. The first set's loss is `val_loss`."""
        named = {name: value for name, value in metrics.items() if name.startswith("eval_")}
        if not named:  # a callback of the user's has evaluated other rows, under another prefix
            return
        self.point |= {n: v for n, v in named.items() if isinstance(v, int | float) and not n.endswith(_TIMINGS)}
        self.evaluated += 1
        if self.evaluated % len(self.loss_names) == 0:
            point, steps = self.point, state.global_step - self.last_step
            point |= {"val_loss": point.get(self.loss_names[0]), "train_loss": self.loss_sum / steps if steps else None}
            self.point, self.loss_sum, self.last_step = {}, 0.0, state.global_step
            log(**point)
