"""What `tune` returns."""

import copy
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from autoreg.core.errors import InputError
from autoreg.core.estimate import Estimate
from autoreg.diagnosis.findings import Findings
from autoreg.finalize.importances import column_importances, importances_within
from autoreg.finalize.recipe import full_recipe
from autoreg.finalize.tuned import Tuned
from autoreg.io.contents import ReportUnpacker, ResultUnpacker, read_value, write_value
from autoreg.io.folder import replace_file
from autoreg.io.values import Described
from autoreg.learners.own.runner import Runner, Trained
from autoreg.learners.own.settings import Settings
from autoreg.report.document import Block
from autoreg.report.markup import notebook_fragment
from autoreg.report.summary import summarize
from autoreg.report.terminal import to_text

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from autoreg.needs.answer import DataNeeds


@dataclass(eq=False, repr=False)
class Result(Tuned):
    """A tuned model, how good it is, and what to do next. Print it for a summary."""

    needs: "DataNeeds | None" = None
    """The latest answer of `data_needs`, which the report then shows."""
    checks: list[str] | None = None
    """What the findings looked for. A saved result holds them as a plain list, and this beside it."""

    def __post_init__(self) -> None:
        if not isinstance(self.findings, Findings):
            self.findings = Findings(self.findings)

    def column_importances(self) -> dict[Any, Estimate]:
        """For each column, how far shuffling it raises the log loss or RMSE of the test rows. Largest first."""
        self.importances = self.importances or column_importances(self)
        return dict(self.importances)

    def export(self, path: str | os.PathLike[str], example: Any = None) -> Path:
        """Write one `.onnx` or `.joblib` file that takes raw rows, gives labels, and runs without autoreg.

        It is first checked against `predict`. A loaded result needs `example` rows for that, unless it takes a table.
        """
        from autoreg.finalize.export.files import exported

        content = exported(self, path := Path(path).expanduser(), example)
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, lambda file: file.write(content))
        return path

    def data_needs(self, goal: float | None = None, **options: Any) -> "DataNeeds":
        """How many rows the tuned settings need to reach `goal`. It measures a learning curve, within `timeout`."""
        from autoreg.needs.measure import needs_of_result

        self.needs = needs_of_result(self, self.needs, goal, options)
        return self.needs

    def recipe(self) -> str:
        """Python source, with no need of autoreg, whose `train(model, train_rows, val_rows)` makes the scored model."""
        return full_recipe(self.record.recipe, self.threshold)

    def plot(self, name: str = "curves") -> "Figure":
        """One of: curves, trials, effects, importances, history, size, patience, errors, columns, data_needs."""
        from autoreg.report.figures import plot_result

        if name == "data_needs" and (self.needs or self.context):
            return (self.needs or self.data_needs()).plot()
        if name == "columns" and self.context:
            self.column_importances()
        return plot_result(self, name)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML page that works offline."""
        from autoreg.report.page import write_report

        self.importances = self.importances or importances_within(self, seconds=5)
        return write_report(self, self._needs_blocks(), path)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write this result to a folder, atomically. `autoreg.load` reads it."""
        self.importances = self.importances or importances_within(self, seconds=0.5)
        saved = copy.copy(self)  # without what `__getstate__` leaves out
        saved.findings, saved.checks = list(self.findings), self.findings.checks  # type: ignore[attr-defined]
        return write_value(saved, path)

    def _needs_blocks(self) -> list[Block]:
        return [" ".join(self.needs.document().lead), self.needs.learning_curve()] if self.needs else []

    def _repr_html_(self) -> str:
        return notebook_fragment(summarize(self))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"context": None}

    def __repr__(self) -> str:
        return to_text(summarize(self, timed=True))


@dataclass(eq=False, repr=False, kw_only=True)
class OwnResult(Result):
    """The result of tuning the user's own training code. autoreg saw no rows, so it has no predictor and no tests."""

    settings_json: str
    """`Settings.read` finds it by this name in a saved result."""
    trained: Trained | None
    runner: Runner | None = None
    """A loaded or unpickled result has none."""

    @property
    def settings(self) -> Settings:
        """What `autoreg.using` applies."""
        return Settings.from_json(self.settings_json)

    @property
    def model(self) -> Any:
        """The winner's model as your code left it, or None if your code returns none.

        Only a torch module or a scikit-learn estimator is saved. Of any other kind, a loaded result has None.
        """
        return None if self.trained is None or isinstance(self.trained.model, Described) else self.trained.model

    preprocessor = classes = threshold = None

    def export(self, path: str | os.PathLike[str], example: Any = None) -> Path:
        """Write what Lightning's `load_from_checkpoint`, or Hugging Face's `from_pretrained`, reads."""
        if not hasattr(self.runner, "save") or self.model is None:
            raise InputError(
                "export needs a result fresh from tuning a LightningModule or a Hugging Face Trainer. Save "
                "result.model as you usually would, or run your code within autoreg.using(result)."
            )
        written: Path = self.runner.save(self.model, Path(path).expanduser())  # type: ignore[union-attr]
        return written

    def _needs_rows(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "This needs your rows and the way that you feed them, which only your own training code knows. Use "
            "result.model, or run your code within autoreg.using(result) to give it the winner's settings."
        )

    predict = predict_proba = data_needs = column_importances = recipe = _needs_rows

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"runner": None}


def load(path: str | os.PathLike[str], model: Any = None, *, trust: bool = False, step: Any = None) -> Result:
    """Read a result that `Result.save` wrote.

    Args:
        path: Its folder.
        model: What you gave to `tune`, if its classes or functions cannot be imported here. It lends only its code:
            sizes, dropout rates and weights come from the folder, and it is left unchanged.
        trust: Run the code that was saved with the model, in place of `model` and `step`. That is as dangerous as
            running a script from whoever made the folder.
        step: The function that you gave as `Training(step=...)`, which predicting needs.
    """
    return _read(path, partial(ResultUnpacker, model=model, step=step, trust=trust))


def load_without_models(path: str | os.PathLike[str]) -> Result:
    """Enough to print and report."""
    return _read(path, ReportUnpacker)


def _read(path: str | os.PathLike[str], unpacker: Any) -> Result:
    result: Result = read_value(path, unpacker)
    result.findings = Findings(result.findings, checks=result.checks or ())
    return result


def load_incumbent(folder: str | os.PathLike[str], model: Any, step: Any) -> Result:
    """Today's `model` lends its code to a saved result whose classes cannot be imported."""
    try:
        return load(folder, step=step)
    except InputError:
        if model is None:
            raise
        return load(folder, model, step=step)
