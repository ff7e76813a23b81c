"""What a search did and found, as plain data: enough to print, plot and report without the model or the rows."""

import sys
from dataclasses import dataclass, field
from typing import Any

from autoreg.finalize.recipe import write_recipe
from autoreg.learners.runs import Run
from autoreg.search.candidate import Candidate
from autoreg.search.loop import Search
from autoreg.search.own_loop import OwnSearch
from autoreg.search.own_preferring import PreferringOwnSearch
from autoreg.search.preference import Trade
from autoreg.search.preferring import PreferringSearch
from autoreg.search.space import PATIENCES
from autoreg.search.study import SearchStudy
from autoreg.training.context import Context
from autoreg.training.early_stopping import replay_patience

_FEW_POSITIVES = 50


@dataclass(frozen=True)
class Curves:
    train_loss: list[float]
    val_loss: list[float]
    best_epoch: int
    """Counted from 1."""
    stop: str | None
    """Why it ended: "plateau", "done", "diverged" or "failed". None if it ran out of epochs or of time."""

    @classmethod
    def of(cls, run: Run) -> "Curves":
        return cls(list(run.train_loss), list(run.val_loss), run.best_epoch, run.stop)


@dataclass(frozen=True)
class Stopping:
    """Where one patience would have stopped the winner."""

    patience: int
    epoch: int
    value: float
    """The best validation score up to there."""
    reached: bool
    """False if the curve ended before this patience ran out."""


@dataclass(frozen=True)
class Record:
    task: str
    split: str
    objective: str
    """What the trials' values measure, on the validation rows."""
    loss: str
    """What the curves measure."""
    has_epochs: bool
    best_params: dict[str, Any]
    own_params: dict[str, Any]
    changes: dict[str, str]
    """For each parameter that changed, how to make that change in the user's code."""
    techniques: list[str]
    """What else the returned model owes to autoreg's training."""
    space: dict[str, str]
    left_out: dict[str, str]
    notes: list[str]
    winner: int
    """The trial's number."""
    tuned: Curves
    untuned: Curves
    stopping: list[Stopping]
    n_trials: int
    refitted: bool
    interrupted: bool
    goal: float | None
    call: dict[str, str]
    """The options, as text."""
    model: str
    """The user's model, in a few words."""
    versions: dict[str, str]
    score_basis: str | None = None
    """For the user's own training code, which has no test rows: what the scores rest on."""
    logged: dict[str, tuple[float, float]] = field(default_factory=dict)
    """What else that code logged, for the baseline and for the winner."""
    recipe: str | None = None
    """Python source that trains the scored model again."""
    trade: Trade | None = None
    """Under `prefer`: the finished trials' sizes, the best and the chosen one."""


def record_of(search: Search | OwnSearch, name: str, n_parameters: int | None, **particulars: Any) -> Record:
    """Adds what every kind of search records alike. `name` and `n_parameters` are those of the user's model."""
    study, options = search.study, search.options
    loaded = (each for each in ("autoreg", "optuna", "numpy", "torch", "sklearn") if each in sys.modules)
    return Record(
        space=study.space.describe(),
        left_out=study.space.left_out,
        n_trials=study.count,
        interrupted=search.interrupted,
        goal=options.goal,
        call=options.describe(),
        model=name + (f", {n_parameters:,} parameters" if n_parameters else ""),
        versions={"python": sys.version.split()[0]} | {each: str(sys.modules[each].__version__) for each in loaded},
        trade=search.trade if isinstance(search, PreferringSearch | PreferringOwnSearch) else None,
        **particulars,
    )


def make_record(context: Context, search: Search, members: list[Candidate], final: list[Run] | None) -> Record:
    winner, space, learner, options = members[0], search.study.space, context.learner, context.options
    described = learner.describe(final[0] if final else winner.run)
    settled = dict(described.settled)
    best, own = winner.params | settled, space.own_params | {name: space.own[name] for name in settled}
    curve = winner.on_folds(len(search.folds)).curve.tolist()
    stopping, advice = [], dict(described.changes)
    if has_epochs := search.budget.has_epochs:
        stopping = replay_patiences(curve, context.evaluator.objective.sign, options.training.min_delta)
        own["patience"] = options.training.patience
        if "patience" not in options.space:
            best["patience"] = next(each.patience for each in stopping if each.value == stopping[-1].value)
        if best.get("patience", own["patience"]) != own["patience"]:
            advice["patience"] = f"stop after {best['patience']} epochs without gain, and restore the best weights"
    recipe, no_recipe = write_recipe(learner, [each.run for each in members])
    return record_of(
        search,
        context.model_name,
        learner.tunables.n_parameters({}),
        task=str(context.problem.target),
        split=describe_split(context, len(search.folds)),
        objective=context.evaluator.objective.label,
        loss=context.evaluator.loss.label,
        has_epochs=has_epochs,
        best_params=best,
        own_params=own,
        changes=advice,
        techniques=[*described.techniques, *_techniques(context, members, final)],
        notes=[*context.problem.notes, *learner.traits.notes, *_notes(context, search, final), *no_recipe],
        winner=winner.number,
        tuned=Curves.of(winner.run),
        untuned=Curves.of(search.baseline.run),
        stopping=stopping,
        refitted=final is not None,
        recipe=recipe,
    )


def replay_patiences(curve: list[float], sign: float, min_delta: float = 0.0) -> list[Stopping]:
    """`sign` turns the curve's objectives into the metric."""
    stopping = []
    for patience in PATIENCES:
        epoch, objective = replay_patience(curve, patience, min_delta)
        reached = epoch < len(curve) or replay_patience([*curve, curve[-1]], patience, min_delta)[0] == epoch
        stopping.append(Stopping(patience, epoch, sign * objective, reached))
    return stopping


def describe_split(context: Context, folds: int) -> str:
    return f"{context.problem.split}" + (f"; {folds}-fold cross-validation" if folds > 1 else "")


def _techniques(context: Context, members: list[Candidate], final: list[Run] | None) -> list[str]:
    techniques = [f"refitted on all {len(context.problem.split.refit):,} rows"] if final else []
    if (count := len(final or members)) > 1:
        techniques.append(f"a blend of {count} models, from trials {', '.join(str(each.number) for each in members)}")
    return techniques


def study_notes(study: SearchStudy) -> list[str]:
    notes = []
    if causes := study.failures.causes:
        (cause, _), total = causes.most_common(1)[0], causes.total()
        notes.append(f"{total} of the trials failed or diverged, most often with: {cause}")
    if study.earlier:
        notes.append(f"Continued the study {study.optuna_study.study_name!r}, which had {len(study.earlier)} trials.")
    elif study.changed:
        notes.append(
            f"The {' and '.join(study.changed)} changed, so a new study began from the last one's best settings."
        )
    return notes


def _notes(context: Context, search: Search, final: list[Run] | None) -> list[str]:
    notes, study, target = list(search.notes), search.study, context.problem.target
    if search.interrupted:
        notes.append("Interrupted: this is the best model found so far.")
    elif context.options.refit and final is None:
        notes.append("The refit did not finish, so the model has not learned from the held-out rows.")
    notes += study_notes(study)
    if context.options.goal is not None and context.options.metric is None and context.metric.name == "log_loss":
        notes.append('The goal is in log loss, the default metric. For a goal in accuracy, pass metric="accuracy".')
    if context.executor.trouble:
        notes.append(f"Not every core could be used ({context.executor.trouble[:200]}).")
    if context.metric.scorer is not None and target.positive is not None and target.classes is not None:
        count = int((context.problem.y[context.problem.split.test] == target.positive).sum())
        few = ", which is too few for a narrow interval" * (count < _FEW_POSITIVES)
        notes.append(
            f"The positive class is {target.classes.tolist()[target.positive]!r}, with {count} test rows{few}."
        )
    return notes
