"""How well the model fits, and which setting could be to blame. Trying the remedies decides between these."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autoreg.core.estimate import Estimate
from autoreg.core.finding import Severity, layers_named, listed
from autoreg.diagnosis import curves, hypothesis
from autoreg.diagnosis.curves import Curves
from autoreg.diagnosis.hypothesis import LARGE_GAIN, SMALL_GAIN, Hypothesis, MinGain, Remedy, RemedyEffect, setting
from autoreg.learners.inspector import ModelInfo
from autoreg.learners.runs import Run

_OVERFITTING = MinGain(0.12, 0.05)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One trained model's losses, at its best epoch and in eval mode."""

    train_loss: float
    val_loss: float
    guess_loss: float
    """On the validation rows, for ignoring the inputs."""
    accuracies: Sequence[float]
    """On the training and the validation rows."""
    rows: int
    has_few_rows: bool
    luck: float = 0.0
    """How much worse even a guess does on the validation rows, as when they hold more of a rare class."""
    last_gap: float = 0.0
    """`gap` at the last epoch."""

    @property
    def gap(self) -> float:
        """Between the two losses, as a share of the loss of guessing."""
        return (self.val_loss - self.train_loss - max(0.0, self.luck)) / abs(self.guess_loss)

    @property
    def lacks_rows(self) -> bool:
        """Whether it has learned something, but far more about its training rows than about new ones."""
        return self.gap >= 0.08 and 1.3 * self.train_loss <= self.val_loss <= 0.97 * self.guess_loss

    @property
    def may_lack_rows(self) -> bool:
        """On few rows, an early best epoch or a lucky handful of validation rows can hide the gap."""
        return self.lacks_rows or (self.has_few_rows and self.val_loss <= 0.97 * self.guess_loss)

    def __str__(self) -> str:
        accuracy = " (accuracy {:.0%} and {:.0%})".format(*self.accuracies) if self.accuracies else ""
        return (
            f"At its best, the loss is {self.train_loss:.3g} on training rows and {self.val_loss:.3g} on validation "
            f"rows{accuracy}, against {self.guess_loss:.3g} for a guess."
        )


@dataclass(frozen=True)
class Network:
    """A network as the user trains it."""

    curves: Curves
    own: Mapping[str, Any]
    """The user's value of each parameter that acts, and of `max_epochs` and `patience`."""
    model_info: ModelInfo
    scheduled: bool

    @property
    def rate_over_usual(self) -> float:
        return float(self.own["lr"] / (self.model_info.usual_lr or self.own["lr"]))

    @property
    def dropouts(self) -> dict[str, float]:
        return {
            name: rate for name, rate in self.own.items() if name.startswith("dropout_") and isinstance(rate, float)
        }

    def width(self, factor: float) -> float:
        own = self.own.get("width", 1.0)
        return max(1, round(own * factor)) if isinstance(own, int) else own * factor


class GainsOverGuess(NamedTuple):
    """In the loss, for every model that was tried."""

    gains: Sequence[Estimate]
    guess_loss: float
    rows: int
    tried: str
    is_conclusive: bool
    """False where a weak signal may hide."""


def overfitting(network: Network, fit: Fit) -> Hypothesis | None:
    own, rebound = network.own, curves.rebound(network.curves)
    rise = rebound.rise / abs(fit.guess_loss) if rebound else 0.0
    # On an easy task every loss is small beside a guess's, so the rise is also held against the lowest loss.
    far_too_long = rebound and rebound.wasted >= 0.5 and rise > 0.005 and rebound.rise > 0.15 * abs(rebound.low)
    far_too_long = far_too_long and (own["patience"] or math.inf) > 20
    if rise < 0.05 and not far_too_long and not (fit.gap > 0.15 and fit.val_loss > 1.5 * fit.train_loss):
        return None
    dropout = {
        name: 0.2 if name == "dropout_conv" else min(0.6, rate + 0.4)
        for name, rate in network.dropouts.items()
        if name != "dropout_input" and rate < (0.2 if name == "dropout_conv" else 0.5)
    }
    # Ten times a decay that does nearly nothing does nearly nothing.
    decay = max(10 * own.get("weight_decay", 0), 50 * (network.model_info.usual_decay or 0))
    actions = [
        *setting("Raise the weight decay", own, weight_decay=decay),
        *setting("Add dropout", own, **dropout),
        *(
            setting("Augment the images", own, augment="crop")
            or setting("Augment the data with noise", own, input_noise=0.3)
            or [hypothesis.AUGMENT]
        ),
        *setting("Use a smaller model", own, width=network.width(0.25)),
        *([hypothesis.LESS_PATIENCE] if rebound and (own["patience"] or math.inf) > 5 else []),
    ]
    # Early stopping leaves a small rebound behind it, which then does no harm.
    least = 0.06 if own["patience"] is None else 0.2
    severe = rebound is not None and (far_too_long or (rise > least and rebound.rise > 1.25 * least * abs(rebound.low)))
    evidence = f"{rebound.evidence} {fit}" if rebound else f"The model memorises its training rows. {fit}"
    return Hypothesis(evidence, actions, "warning" if severe else "info", _OVERFITTING)


def unstable(network: Network, fit: Fit | None = None) -> Hypothesis | None:
    own, norms = network.own, network.model_info.batch_norms
    diverged = curves.divergence(network.curves)
    erratic = diverged or curves.instability(network.curves)
    too_fast, tiny_batches = network.rate_over_usual >= 20, bool(norms) and own.get("batch_size", 64) < 16
    if too_fast and fit and not erratic:
        erratic = curves.overshoot(network.curves.train, fit.guess_loss)
    if not (erratic or too_fast or tiny_batches):
        return None
    facts = [
        erratic,
        too_fast and f"The learning rate is {network.rate_over_usual:.0f} times the usual one for this optimiser.",
        tiny_batches and f"BatchNorm in {layers_named(norms)} takes its statistics from {own['batch_size']} rows.",
        not diverged and fit and str(fit),
    ]
    lower = own["lr"] / max(10, network.rate_over_usual / 3)
    actions = [
        *([hypothesis.CHECK_MODES] if norms else []),
        *setting("Lower the learning rate", own, lr=lower),
        *setting("Clip the gradients", own, clip_norm=1.0),
        *(setting("Use larger batches", own, batch_size=32) if tiny_batches else []),
    ]
    severity: Severity | None = None if not erratic else "error" if diverged else "warning" if too_fast else "info"
    evidence = " ".join(fact for fact in facts if fact)
    only_in_validation = erratic and erratic.startswith(network.curves.val.name) and not diverged
    layers, cause = norms if tiny_batches else (), "split_shift" if only_in_validation else None
    return Hypothesis(evidence, actions, severity, SMALL_GAIN, layers=layers, symptom_of=cause)


def _less_dropout(network: Network) -> list[Remedy]:
    lower = {
        name: 0.0 if name == "dropout_input" else min(0.1, rate / 3) for name, rate in network.dropouts.items() if rate
    }
    on_outputs = any(kind == "output" for _, kind, _ in network.model_info.dropouts)
    return setting("Use less dropout" + ", and none on the outputs" * on_outputs, network.own, **lower)


def dropout_conflicts(network: Network, fit: Fit) -> Hypothesis | None:
    model_info = network.model_info
    if layers := model_info.dropout_into_norm:
        evidence = (
            f"Dropout feeds BatchNorm in {layers_named(layers)}, which so learns a variance that it never meets "
            "once dropout is off."
        )
        advice = Remedy("Move the dropout after the BatchNorm and its activation.")
    elif layers := model_info.dropout_after_selu:
        evidence = f"Plain dropout in {layers_named(layers)} undoes the normalising of the SELU before it."
        advice = Remedy("Use nn.AlphaDropout after a SELU.")
    else:
        return None
    actions = [*_less_dropout(network), advice]
    return Hypothesis(f"{evidence} {fit}", actions, "info", SMALL_GAIN, layers=layers)


def over_regularized(network: Network, fit: Fit) -> Hypothesis | None:
    own, model_info = network.own, network.model_info
    strong = [site for site in model_info.dropouts if site[2] >= 0.25 or site[1] == "output"]
    heavy = sum(rate >= 0.45 for _, _, rate in strong) >= 3 or any(
        rate >= {"output": 0, "input": 0.4}.get(kind, 0.65) for _, kind, rate in strong
    )
    decay, usual = own.get("weight_decay", 0), model_info.usual_decay or math.inf
    facts, actions = [], []
    if decay >= 30 * usual:
        facts.append(f"The weight decay is {decay:g}, where {usual:g} is usual for this optimiser.")
        actions += setting("Cut the weight decay", own, weight_decay=min(decay / 10, 10 * usual))
    if strong:
        rates = [
            f"{rate:g} {'on the ' + kind + 's ' if kind in ('input', 'output') else ''}in {name}"
            for name, kind, rate in strong
        ]
        facts.append(f"Dropout is {listed([rate.replace(' in ', ' in layer ') for rate in rates])}.")
        actions += _less_dropout(network)
    if not actions:
        return None
    min_gain, evidence = SMALL_GAIN if heavy or decay >= 100 * usual else LARGE_GAIN, " ".join([*facts, str(fit)])
    return Hypothesis(evidence, actions, min_gain=min_gain, layers=[name for name, _, _ in strong])


def undertrained(network: Network, fit: Fit) -> Hypothesis | None:
    own, epochs, slow = network.own, len(network.curves.train.raw), network.rate_over_usual <= 0.1
    capped, steps = epochs >= own["max_epochs"], epochs * math.ceil(fit.rows / own.get("batch_size", 64))
    falling = epochs < 4 or curves.late_fall(network.curves.val) > 0.01 * abs(fit.val_loss)
    impatient = not capped and (own["patience"] or math.inf) < 4
    if network.rate_over_usual >= 10 and not (capped and falling):
        return None
    facts = [
        capped and falling and f"Validation loss was still falling when training ended, after {steps:,} steps.",
        impatient and f"A patience of {own['patience']} ended training at epoch {epochs}.",
        slow and f"The learning rate is {own['lr']:g}, where {network.model_info.usual_lr:.2g} is usual.",
    ]
    actions = []
    if network.scheduled:
        actions += [hypothesis.LONGER] * (capped and falling)
    elif impatient:
        actions += setting("Train for longer", own, patience=10)
    elif capped and falling:
        actions += setting("Train for longer", own, max_epochs=max(2 * epochs, min(20, 5 * epochs)))
    if network.rate_over_usual < 10 and not (epochs >= curves.MIN_EPOCHS and curves.climb(network.curves.train)):
        actions += setting("Raise the learning rate", own, lr=own["lr"] * max(10.0, 3 / network.rate_over_usual))
    evidence = " ".join(fact for fact in facts if fact) or f"Learning is slow at a rate of {own['lr']:g}."
    brief = capped and falling and steps < 100
    return Hypothesis(f"{evidence} {fit}", actions, min_gain=SMALL_GAIN if slow or brief else LARGE_GAIN)


def too_small(network: Network, fit: Fit) -> Hypothesis | None:
    if network.model_info.narrowest is None or (narrowest := network.model_info.narrowest)[1] > 64:
        return None
    layer, units = narrowest
    actions = setting("Use a larger model", network.own, width=network.width(min(16.0, max(2.0, 32 / units))))
    evidence = f"A larger model does better: layer {layer} has {units} unit{'s' * (units > 1)}. {fit}"
    return Hypothesis(evidence, actions, min_gain=SMALL_GAIN if units <= 4 else LARGE_GAIN, layers=[layer])


def no_predictions(run: Run, network: Network | None = None) -> Hypothesis | None:
    """A network's curves say more, through `unstable`."""
    if run.outputs is None and network is None:
        return Hypothesis("Its predictions are not finite.", [hypothesis.LOWER_RATE], "error")
    return None


class Estimator(NamedTuple):
    own: Mapping[str, Any]
    """The user's value of each parameter that acts."""
    model_info: ModelInfo


def _each_setting(text: str, own: Mapping[str, Any], values: Mapping[str, Any]) -> list[Remedy]:
    return [remedy for name, value in values.items() for remedy in setting(text, own, **{name: value})]


def estimator_overfits(estimator: Estimator, fit: Fit) -> Hypothesis | None:
    """A forest fits its training rows perfectly and is none the worse, so trials decide."""
    if fit.gap <= 0.1 or fit.val_loss <= 1.3 * fit.train_loss:
        return None
    evidence = f"The model fits its training rows much better than new ones. {fit}"
    actions = [*_each_setting("Regularise more", estimator.own, estimator.model_info.stronger), hypothesis.AUGMENT]
    hopeless = fit.val_loss > 1.2 * fit.guess_loss and fit.train_loss < 0.5 * fit.guess_loss
    return Hypothesis(evidence, actions, "warning" if hopeless else None, LARGE_GAIN)


def estimator_over_regularized(estimator: Estimator, fit: Fit) -> Hypothesis:
    actions = _each_setting("Regularise less", estimator.own, estimator.model_info.weaker)
    return Hypothesis(f"Both losses are higher than they need be. {fit}", actions, min_gain=LARGE_GAIN)


def beaten_by_reference(
    fit: Fit, references: Mapping[str, RemedyEffect], network: Network | None = None
) -> Iterator[Hypothesis]:
    """The data holds more than the model learned even on its training rows, whatever the reason."""
    if network and curves.rebound(network.curves):  # its best epoch is an early one, when it fitted poorly
        return
    flexible = Remedy("Use a more flexible model, or give this one better features.")
    for name, reference in references.items():
        if reference.clears(LARGE_GAIN) and fit.train_loss >= 1.15 * reference.after:
            evidence = f"Both losses level off high: {name} reaches a validation loss of {reference.after:.3g}. {fit}"
            yield Hypothesis(evidence, hypothesis.FOR_UNDERFITTING if network else [flexible], "warning")


def linear_model(fit: Fit, trees: RemedyEffect) -> Hypothesis:
    """`trees` is their gain over a model whose outputs are linear in its inputs, where no linear one comes close."""
    losses = f"from {trees.before:.3g} to {trees.after:.3g}"
    evidence = f"The model is linear, but the data is not: trees cut the loss {losses}, on rows new to them. {fit}"
    remedies = [Remedy("Use a nonlinear model, such as trees."), Remedy("Add hidden layers with activations.")]
    return Hypothesis(evidence, remedies, "warning", SMALL_GAIN, outcome=trees)


def no_signal(over_guess: GainsOverGuess) -> Hypothesis | None:
    gains, guess_loss, rows, tried, is_conclusive = over_guess
    size = abs(guess_loss)
    if any(gain.value > 0.05 * size or (gain.low > 0 and gain.value > 0.015 * size) for gain in gains):
        return None
    best = max(gains, key=lambda gain: gain.value)
    evidence = (
        f"Nothing was learned from the inputs: {tried} beat a guess that ignores them. On {rows:,} rows, the "
        f"guess has a loss of {guess_loss:.3g}, and the best gain on it is {best:.2g}."
    )
    actions = [
        Remedy("Check that rows and labels still line up: shuffling, sorting or joining one alone gives this."),
        Remedy("Add inputs that bear on the target, or try another kind of model."),
    ]
    return Hypothesis(evidence, actions, "warning" if is_conclusive else "info")


class Calibration(NamedTuple):
    """Each row's confidence and whether it was right, and the best temperature with its gain."""

    confidence: np.ndarray
    hits: np.ndarray
    temperature: float
    effect: RemedyEffect


def overconfident(calibration: Calibration) -> Hypothesis | None:
    confidence, hits, temperature, calibrated = calibration
    mistakes, expected = (~hits).sum(), (1 - confidence).sum()
    # A few sure mistakes make the interval of the loss wide, so they are also counted.
    too_many = mistakes >= max(5, 2 * expected, expected + 3 * np.sqrt(confidence @ (1 - confidence)))
    harms = too_many and calibrated.gain.value >= max(0.2 * calibrated.before, 0.01 * calibrated.guess)
    if not (harms or (mistakes - expected >= 0.05 * len(hits) and calibrated.clears(SMALL_GAIN))):
        return None
    evidence = (
        f"On {len(hits):,} rows the model is {confidence.mean():.1%} sure on average, but {hits.mean():.1%} right."
    )
    actions = [Remedy(f"Divide the logits by {temperature:.2g}."), Remedy("Use label smoothing, or regularise more.")]
    return Hypothesis(evidence, actions, "warning" if harms else "info", MinGain(0.15, 0.08), outcome=calibrated)


def needs_more_data(fit: Fit, doubling: RemedyEffect | None = None, short_of_goal: bool = False) -> Hypothesis | None:
    """`doubling` is what the second half of the training rows gained."""
    # More rows help nearly any model, so it takes few rows and a steep curve to make that a fault.
    steep = doubling is not None and fit.has_few_rows and doubling.clears(MinGain(0.1, 0.04))
    if not (steep or (fit.lacks_rows and (doubling is None or doubling.gain.value >= 0.05 * abs(fit.val_loss)))):
        return None
    evidence = f"The model fits its {fit.rows:,} training rows better than new ones. {fit}"
    if doubling is not None:
        evidence += f" Halving the rows raises validation loss from {doubling.after:.3g} to {doubling.before:.3g}."
    actions = [Remedy("Collect more rows: data_needs says how many a score takes.")]
    return Hypothesis(evidence, actions, "warning" if short_of_goal or steep else "info")
