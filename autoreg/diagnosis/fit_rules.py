"""How well the model fits, and which setting could be to blame. Trials decide between these suspicions."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from autoreg.core.estimate import Estimate
from autoreg.core.finding import layers_named, listed
from autoreg.diagnosis import curves, remedies
from autoreg.diagnosis.curves import Curve
from autoreg.diagnosis.remedies import setting
from autoreg.diagnosis.verdicts import LIKELY, POSSIBLE, Bar, Remedy, RemedyEffect, Suspicion
from autoreg.learners.inspector import ModelInfo

_OVERFITTING = Bar(0.12, 0.05)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One trained model's losses, at its best epoch and in eval mode."""

    train_loss: float
    val_loss: float
    guess_loss: float
    """On the validation rows, for ignoring the inputs."""
    accuracies: tuple[float, float] | None
    """On the training and the validation rows."""
    rows: int
    luck: float = 0.0
    """How much worse even a guess does on the validation rows, as when they hold more of a rare class."""

    @property
    def gap(self) -> float:
        """Between the two losses, as a share of the loss of guessing."""
        return (self.val_loss - self.train_loss - max(0.0, self.luck)) / abs(self.guess_loss)

    def __str__(self) -> str:
        accuracy = " (accuracy {:.0%} and {:.0%})".format(*self.accuracies) if self.accuracies else ""
        return (
            f"At its best, the loss is {self.train_loss:.3g} on training rows and {self.val_loss:.3g} on validation "
            f"rows{accuracy}, against {self.guess_loss:.3g} for a guess."
        )


@dataclass(frozen=True, kw_only=True)
class Network:
    """A network as the user trains it."""

    fit: Fit
    train: Curve
    val: Curve
    own: Mapping[str, Any]
    """The user's value of each parameter that acts, and of `max_epochs` and `patience`."""
    model_info: ModelInfo
    scheduled: bool

    @property
    def epochs(self) -> int:
        return len(self.train.raw)

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(self.fit.rows / self.own.get("batch_size", 64))

    @property
    def rate_over_usual(self) -> float:
        return float(self.own["lr"] / (self.model_info.usual_lr or self.own["lr"]))

    @property
    def dropouts(self) -> dict[str, float]:
        return {
            name: rate for name, rate in self.own.items() if name.startswith("dropout_") and isinstance(rate, float)
        }

    @property
    def memorises(self) -> bool:
        return self.fit.gap > 0.15 and self.fit.val_loss > 1.5 * self.fit.train_loss

    def width(self, factor: float) -> float:
        own = self.own.get("width", 1.0)
        return max(1, round(own * factor)) if isinstance(own, int) else own * factor


def network_suspicions(network: Network) -> list[Suspicion | None]:
    overfits = overfitting(network)
    others = [rule(network) for rule in (unstable, conflicting_regularizers, over_regularized, undertrained, too_small)]
    # Trials cost time: a model that overfits is not also tried with more freedom, unless a setting looks wrong.
    return [overfits, *(each for each in others if each and (not overfits or each.bar == LIKELY))]


def overfitting(network: Network) -> Suspicion | None:
    fit, own, rebound = network.fit, network.own, curves.rebound(network.train, network.val)
    rise = rebound.rise / abs(fit.guess_loss) if rebound else 0.0
    if rise < 0.05 and not network.memorises:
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
            or [remedies.AUGMENT]
        ),
        *setting("Use a smaller model", own, width=network.width(0.25)),
        *([remedies.LESS_PATIENCE] if rebound and (own["patience"] or math.inf) > 5 else []),
    ]
    # Early stopping leaves a small rebound behind it, which then does no harm.
    least = 0.06 if own["patience"] is None else 0.2
    severe = rebound is not None and rise > least and rebound.rise > 1.25 * least * abs(rebound.low)
    evidence = f"{rebound.evidence} {fit}" if rebound else f"The model memorises its training rows. {fit}"
    return Suspicion("overfitting", evidence, actions, "warning" if severe else "info", _OVERFITTING)


def unstable(network: Network) -> Suspicion | None:
    own, norms = network.own, network.model_info.batch_norms
    diverged = curves.divergence(network.train) or curves.divergence(network.val)
    erratic = diverged or curves.instability(network.train, network.val)
    too_fast, tiny_batches = network.rate_over_usual >= 20, bool(norms) and own.get("batch_size", 64) < 16
    if not (erratic or too_fast or tiny_batches):
        return None
    facts = [
        erratic,
        too_fast and f"The learning rate is {network.rate_over_usual:.0f} times the usual one for this optimiser.",
        tiny_batches and f"BatchNorm in {layers_named(norms)} takes its statistics from {own['batch_size']} rows.",
        not diverged and str(network.fit),
    ]
    lower = own["lr"] / max(10, network.rate_over_usual / 3)
    actions = [
        *([remedies.CHECK_MODES] if norms else []),
        *setting("Lower the learning rate", own, lr=lower),
        *setting("Clip the gradients", own, clip_norm=1.0),
        *(setting("Use larger batches", own, batch_size=32) if tiny_batches else []),
    ]
    severity = "error" if diverged else "warning" if erratic and too_fast else "info" if erratic else None
    evidence = " ".join(fact for fact in facts if fact)
    return Suspicion("unstable", evidence, actions, severity, LIKELY, layers=norms if tiny_batches else ())  # type: ignore[arg-type]


def _less_dropout(network: Network) -> list[Remedy]:
    lower = {
        name: 0.0 if name == "dropout_input" else min(0.1, rate / 3) for name, rate in network.dropouts.items() if rate
    }
    on_outputs = any(kind == "output" for _, kind, _ in network.model_info.dropouts)
    return setting("Use less dropout" + ", and none on the outputs" * on_outputs, network.own, **lower)


def conflicting_regularizers(network: Network) -> Suspicion | None:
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
    return Suspicion("conflicting_regularizers", f"{evidence} {network.fit}", actions, "info", LIKELY, layers=layers)


def over_regularized(network: Network) -> Suspicion | None:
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
    bar, evidence = LIKELY if heavy or decay >= 100 * usual else POSSIBLE, " ".join([*facts, str(network.fit)])
    return Suspicion("over_regularized", evidence, actions, bar=bar, layers=[name for name, _, _ in strong])


def undertrained(network: Network) -> Suspicion | None:
    own, epochs, slow = network.own, network.epochs, network.rate_over_usual <= 0.1
    capped = epochs >= own["max_epochs"]
    falling = epochs < 4 or curves.late_fall(network.val) > 0.01 * abs(network.fit.val_loss)
    impatient = not capped and (own["patience"] or math.inf) < 4
    if network.rate_over_usual >= 10 and not (capped and falling):
        return None
    facts = [
        capped and falling and f"Validation loss was still falling when training ended, after {network.steps:,} steps.",
        impatient and f"A patience of {own['patience']} ended training at epoch {epochs}.",
        slow and f"The learning rate is {own['lr']:g}, where {network.model_info.usual_lr:.2g} is usual.",
    ]
    actions = []
    if network.scheduled:
        actions += [remedies.LONGER] * (capped and falling)
    elif impatient:
        actions += setting("Train for longer", own, patience=10)
    elif capped and falling:
        actions += setting("Train for longer", own, max_epochs=max(2 * epochs, min(20, 5 * epochs)))
    if network.rate_over_usual < 10:
        actions += setting("Raise the learning rate", own, lr=own["lr"] * max(10.0, 3 / network.rate_over_usual))
    evidence = " ".join(fact for fact in facts if fact) or f"Learning is slow at a rate of {own['lr']:g}."
    brief = capped and falling and network.steps < 100
    return Suspicion("undertrained", f"{evidence} {network.fit}", actions, bar=LIKELY if slow or brief else POSSIBLE)


def too_small(network: Network) -> Suspicion | None:
    if network.model_info.narrowest is None or (narrowest := network.model_info.narrowest)[1] > 64:
        return None
    layer, units = narrowest
    actions = setting("Use a larger model", network.own, width=network.width(min(16.0, max(2.0, 32 / units))))
    evidence = f"A larger model does better: layer {layer} has {units} unit{'s' * (units > 1)}. {network.fit}"
    return Suspicion("underfitting", evidence, actions, bar=LIKELY if units <= 4 else POSSIBLE, layers=[layer])


def estimator_suspicions(fit: Fit, own: Mapping[str, Any], model_info: ModelInfo) -> list[Suspicion | None]:
    """For a model without epochs. A forest fits its training rows perfectly and is none the worse, so trials decide."""

    def changes(text: str, values: Mapping[str, Any]) -> list[Remedy]:
        return [remedy for name, value in values.items() for remedy in setting(text, own, **{name: value})]

    if fit.gap > 0.1 and fit.val_loss > 1.3 * fit.train_loss:
        evidence = f"The model fits its training rows much better than new ones. {fit}"
        actions = [*changes("Regularise more", model_info.stronger), remedies.AUGMENT]
        hopeless = fit.val_loss > 1.2 * fit.guess_loss and fit.train_loss < 0.5 * fit.guess_loss
        return [Suspicion("overfitting", evidence, actions, "warning" if hopeless else None, POSSIBLE)]
    actions = changes("Regularise less", model_info.weaker)
    return [Suspicion("over_regularized", f"Both losses are higher than they need be. {fit}", actions, bar=POSSIBLE)]


def beaten_by_reference(fit: Fit, reference: RemedyEffect, name: str, *, is_network: bool) -> Suspicion | None:
    """The data holds more than the model learned even on its training rows, whatever the reason."""
    reached = reference.before - reference.gain.value
    if not reference.clears(POSSIBLE) or fit.train_loss < 1.15 * reached:
        return None
    evidence = f"Both losses level off high: {name} reaches a validation loss of {reached:.3g}. {fit}"
    flexible = Remedy("Use a more flexible model, or give this one better features.")
    return Suspicion("underfitting", evidence, remedies.FOR_UNDERFITTING if is_network else [flexible], "warning")


def no_signal(gains: Iterable[Estimate], guess_loss: float, rows: int, tried: str, *, sure: bool) -> Suspicion | None:
    """`gains` are over a guess, in the loss, for every model that was tried. Unless `sure`, a weak signal may hide."""
    gains, size = list(gains), abs(guess_loss)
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
    return Suspicion("no_signal", evidence, actions, "warning" if sure else "info")


def overconfident(confidence: float, accuracy: float, temperature: float, cooled: RemedyEffect) -> Suspicion | None:
    if confidence - accuracy < 0.05 or not cooled.clears(LIKELY):
        return None
    evidence = f"On validation rows the model is {confidence:.0%} sure on average, but {accuracy:.0%} right."
    actions = [Remedy(f"Divide the logits by {temperature:.2g}."), Remedy("Use label smoothing, or regularise more.")]
    return Suspicion("overconfident", evidence, actions, "info", Bar(0.15, 0.08), outcome=cooled)


def needs_more_data(fit: Fit, *, doubling: RemedyEffect | None = None, short_of_goal: bool = False) -> Suspicion | None:
    """`doubling` is what the second half of the training rows gained."""
    if fit.gap < 0.08 or fit.val_loss < 1.3 * fit.train_loss or fit.val_loss > 0.97 * fit.guess_loss:
        return None
    if doubling is not None and doubling.gain.value < 0.05 * abs(fit.val_loss):
        return None
    evidence = f"The model fits its {fit.rows:,} training rows much better than new ones. {fit}"
    if doubling is not None:
        evidence += f" With half of the rows, validation loss was {doubling.before:.3g}."
    actions = [Remedy("Collect more rows: data_needs says how many a score takes.")]
    return Suspicion("needs_more_data", evidence, actions, "warning" if short_of_goal else "info")
