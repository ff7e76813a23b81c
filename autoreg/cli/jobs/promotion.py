"""Whether a night's model is promoted. These are pure functions of what was measured and of the night before."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from autoreg.data.vetting.rules import Cause

EXPORTS_TO_ACCEPT = 3
Sightings = dict[str, list[str]]
"""For each cause's key, the digests of the suspect exports in a row that had it."""


def count_sightings(
    causes: Sequence[Cause], digest: str, before: Mapping[str, Sequence[str]], since: Collection[str]
) -> Sightings:
    """`before` are the last run's sightings, and `since` the keys of what has changed since that run's export."""
    if any(cause.fatal for cause in causes):
        return {}  # what comes with a fault is no evidence of a lasting change
    lasting = {
        cause.key: before[cause.key]
        for cause in causes
        if cause.key in before and (cause.key not in since or cause.may_recur)
    }
    # A cause that is no change since the last export was in that one too, though too faint to be named.
    longest = max(lasting.values(), key=len, default=())
    earlier = {cause.key: lasting.get(cause.key, () if cause.key in since else longest) for cause in causes}
    return {key: list(dict.fromkeys([*digests, digest])) for key, digests in earlier.items()}


def is_repair(flaws: Collection[str], causes: Sequence[Cause]) -> bool:
    """Whether an export is rid of the incumbent's `flaws`, which are keys of fatal causes, and lost nothing else."""
    leaks = {key.removeprefix("leak: ") for key in flaws if key.startswith("leak: ")}
    others = [cause for cause in causes if cause.about not in leaks]
    if not flaws or any(cause.fatal and cause.kind != "noisy relabelling" for cause in causes):
        return False
    if len(leaks) == len(flaws):  # without its leak, a model can only do worse
        return all(cause.kind in ("new rows", "lost lead") or cause.kind.startswith("worse") for cause in others)
    # Mended labels may differ in any way, but no rows, classes or inputs may be lost.
    return not any(cause.kind == "fewer rows" or (cause.outdates and cause.kind != "new class") for cause in others)


@dataclass(frozen=True, kw_only=True)
class Night:
    causes: Sequence[Cause] = ()
    exports: int = 1
    """How many in a row have had all of the causes."""
    repairs: bool = False
    """Whether the export is a sound version of the faulty one that made the incumbent."""
    has_incumbent: bool = True
    unfit: str | None = None
    """Why the incumbent cannot serve today's rows."""
    wins: bool = False
    """Whether the new model is clearly the better on today's rows."""
    leads: bool = False
    """Whether it is the better at all, which is enough once a change has lasted."""
    comparison: str = ""
    """Those two, in words."""
    loss_on_good_rows: float = 0.0
    """By what share it is worse than the incumbent on rows of the last accepted export."""


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str
    suspect: bool = False


def decide(night: Night) -> Verdict:
    causes = sorted(night.causes, key=lambda cause: not cause.fatal)
    named = "; ".join(cause.text for cause in causes[:3]) + f"; and {len(causes) - 3} more" * (len(causes) > 3)
    if night.repairs:
        return Verdict(True, "the export repairs the faulty one that made the incumbent")
    if any(cause.fatal for cause in causes):
        return Verdict(False, f"the export is suspect: {named}", suspect=True)
    if causes and night.exports < EXPORTS_TO_ACCEPT:
        count = f"export {night.exports} of the {EXPORTS_TO_ACCEPT} after which a change is accepted"
        return Verdict(False, f"the export is suspect: {named} ({count})", suspect=True)
    lasted = f"a change has lasted {night.exports} exports ({named})" if causes else ""
    if not night.has_incumbent:
        return Verdict(True, "there was no incumbent")
    if any(cause.outdates or night.leads for cause in causes):
        return Verdict(True, lasted)
    if night.unfit:
        return Verdict(True, night.unfit)
    if night.wins and not causes and night.loss_on_good_rows > 0.03:
        return Verdict(False, f"it is {night.loss_on_good_rows:.0%} worse on rows of the last accepted export")
    return Verdict(night.wins, ", and ".join(filter(None, [lasted, night.comparison])))
