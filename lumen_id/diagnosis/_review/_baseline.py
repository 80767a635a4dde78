"""A firing against the family of its predecessors."""

from collections.abc import Sequence

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets import describe
from lumen_id.datasets.internal import counted
from lumen_id.diagnosis._review._excursions import excursions
from lumen_id.diagnosis._review._firing import LoggedFiring
from lumen_id.diagnosis._review._metrics import metrics_of
from lumen_id.diagnosis._review._result import Assessment, Envelope, ReviewFinding
from lumen_id.diagnosis._review._words import amount, digits_for, seconds, some_of, stretch
from lumen_id.diagnosis._sequences._departures import (
    Departure,
    departures,
    measured_and_expected,
    rms_and_usual,
)
from lumen_id.diagnosis._sequences._family import Comparison, Family, rest_of
from lumen_id.diagnosis._sequences._fitting import FittedFamily, fit_family
from lumen_id.diagnosis._sequences._limits import FEWEST_RUNS, PRESENT
from lumen_id.diagnosis._sequences._statistics import Test

_COMPARED = 0.8  # of a firing's active time must have its like in the family
_OTHER_TIME = 0.2  # of a delay or duration: a larger difference from every baseline firing is noted
_DELAYS = ("ignition_delay", "rise_time", "shutdown_time")
_LIKE_RATE = 1.5  # the factor by which sample rates may differ before roughness does


class Baseline:
    """Earlier firings. A family is learned once for all the runs that log the same channels."""

    def __init__(self, firings: Sequence[LoggedFiring]) -> None:
        self.firings = list(firings)
        self._last: tuple[object, FittedFamily] | None = None

    def beside(self, firing: LoggedFiring) -> list[LoggedFiring]:
        """The firings other than this one, which may well lie in the same folder."""
        return [other for other in self.firings if other is not firing]

    def assess(self, firing: LoggedFiring) -> Assessment:
        if not (others := self.beside(firing)):
            doubts = ["The baseline holds no other firing."] * bool(self.firings)
            return excursions(firing, firing.sensors)._replace(doubts=doubts)
        logged = dict.fromkeys(name for other in others for name in other.channels)
        usual = [name for name in logged if np.mean([name in other.channels for other in others]) >= PRESENT]
        channels = [name for name in firing.channels if name in usual]
        if not (sensors := [name for name in channels if name in firing.sensors]):
            raise LumenError(
                f"The baseline logs none of the sensors of {describe(firing.run)}, but {some_of(usual, 'channel')}. "
                "Choose firings of the same rig, or rename the channels in a channel map."
            )
        family, members, *_ = self._family(others, channels, len(channels) - len(sensors))
        comparison = family.compare(firing.samples(channels))
        like_rate = all(1 / _LIKE_RATE < other.dt / firing.dt < _LIKE_RATE for other in others)
        found = [one for one in departures(family, comparison) if like_rate or one.test < Test.ENERGY]
        findings = [_finding(firing, channels[one.column], family, comparison, one) for one in found]
        findings += _other_command(firing, channels, family, comparison)
        # What the family cannot judge, the firing may show by itself.
        alone = [
            name
            for name in firing.sensors
            if name not in channels or family.runs < FEWEST_RUNS or not family.repeats
        ]
        findings += excursions(
            firing, [name for name in alone if name not in {f.channel for f in findings}]
        ).findings

        doubts = _doubts(firing, family, comparison)
        if absent := [name for name in usual if name not in firing.channels]:
            doubts.append(f"The log lacks {some_of(absent, 'channel')}, which the baseline has.")
        notes = [
            f"{other.name} was left out of the baseline: it is far from the others."
            for k, other in enumerate(others)
            if k not in members
        ]
        if new := [name for name in firing.sensors if name not in channels]:
            notes.append(f"The baseline does not log {some_of(new, 'channel')}.")
        notes += _other_timings(firing, [others[k] for k in members])
        centres = firing.time[0] + comparison.aligned.times.mean(axis=1) - firing.dt / 2
        shown = np.flatnonzero(np.isfinite(centres))
        shown = shown[np.diff(centres[shown], prepend=-np.inf) > 0]
        envelopes = [
            Envelope("family", name, centres[shown], family.low[shown, j], family.high[shown, j])
            for j, name in enumerate(channels)
            if len(shown)
        ]
        return Assessment(
            findings, f"the family of {counted(family.runs, 'firing')}", doubts, notes, envelopes
        )

    def _family(self, firings: Sequence[LoggedFiring], channels: list[str], commands: int) -> FittedFamily:
        key = list(map(id, firings)), channels
        if not self._last or self._last[0] != key:
            leads = [channels.index(firing.lead) for firing in firings if firing.lead in channels]
            lead = max(leads, key=leads.count, default=None)
            self._last = key, fit_family([firing.samples(channels) for firing in firings], commands, lead)
        return self._last[1]


def _times(firing: LoggedFiring, comparison: Comparison, first: int, end: int) -> tuple[float, float]:
    """When these bins began and ended, on the log's clock."""
    times = comparison.aligned.times
    times = times[first:end] if np.isfinite(times[first:end]).any() else times
    start, stop = np.round(np.array([np.nanmin(times), np.nanmax(times)]) / firing.dt).astype(int)
    return firing.at(start), firing.at(stop)


def _finding(
    firing: LoggedFiring, name: str, family: Family, comparison: Comparison, found: Departure
) -> ReviewFinding:
    row, j, unit = found.window, found.column, firing.units[name]
    start, end = _times(firing, comparison, found.first, found.end)
    began = f"at {seconds(start)}, in {firing.phase_at(start).name}"
    shown = stretch(*_times(firing, comparison, family.windows.first[row], family.windows.end[row]))
    if found.test >= Test.ENERGY:
        own, usual = rms_and_usual(family, comparison, row, j)
        how = "became rougher than the family" if found.test == Test.ROUGHNESS else "left the family's course"
        text = f"{name} {how} {began}: {amount(own, unit)} RMS {shown}, against {amount(usual, unit)}."
    else:
        own, usual = measured_and_expected(family, comparison, found)
        related, spread = found.test != Test.LEVEL, family.spread[row, j]
        digits, usual = digits_for(usual, own - usual), usual * (abs(usual) > abs(own) / 1000)
        against = "what the other channels imply" if related else "the family"
        text = f"{name} {'rose above' if own > usual else 'fell below'} {against} {began}: "
        text += f"{amount(own, unit, digits)} {shown}, against {amount(usual, '', digits)}"
        text += f" ± {amount(spread, unit, 2)}." if np.isfinite(spread) else f" {unit}".rstrip() + "."
        if not related and comparison.gross[row, j] > 1:
            rest = rest_of(comparison.aligned.mean, family.timeline, family.rest)[j]
            text += f" That is {100 * (own - rest) / (usual - family.rest[j]):.0f} % of the usual response."
    text += " A larger baseline could tell whether that is scatter." * found.doubtful
    kind = "roughness" if found.test == Test.ROUGHNESS else "family"
    return ReviewFinding(kind, name, start, end, text, not found.doubtful and family.repeats, found.size)


def _other_command(
    firing: LoggedFiring, channels: Sequence[str], family: Family, comparison: Comparison
) -> list[ReviewFinding]:
    if (j := comparison.command) < 0:
        return []
    name, k = channels[j], comparison.differs + 1
    start, end = _times(firing, comparison, comparison.differs, len(family.mean))
    text = (
        f"{name} was {amount(comparison.aligned.mean[k, j], firing.units[name])} at {seconds(start)}, where the "
        f"family has {amount(family.mean[k, j], firing.units[name])}. From there on, only a gross failure could show."
    )
    return [ReviewFinding("sequence", name, start, end, text, False)]


def _doubts(firing: LoggedFiring, family: Family, comparison: Comparison) -> list[str]:
    if not family.repeats:
        return ["The baseline's firings do not repeat one sequence."]
    doubts = []
    if family.runs < FEWEST_RUNS:
        doubts.append(
            f"A baseline of {counted(family.runs, 'firing')} shows only a large departure. It takes {FEWEST_RUNS} to "
            "call a firing normal."
        )
    compared = np.zeros(len(firing.time), bool)
    known = np.isfinite(comparison.residual[:, family.tested]).any(axis=1)
    for first, end in np.round(comparison.aligned.times[known] / firing.dt).astype(int):
        compared[first:end] = True
    if not comparison.aligned.whole or known.mean() < 1 - _COMPARED:
        doubts.append("The log does not hold all of the baseline's sequence.")
    elif not family.timeline.events and known.mean() < _COMPARED:
        doubts.append("The log is much shorter than the baseline's.")
    elif firing.active.any() and (share := compared[firing.active].mean()) < _COMPARED:
        doubts.append(f"Only {100 * share:.0f} % of the firing has its like in the baseline.")
    return doubts


def _other_timings(firing: LoggedFiring, others: Sequence[LoggedFiring]) -> list[str]:
    """Each delay and each hold's duration that lies well outside the baseline's range."""
    holds = {f"{phase.name}.duration" for phase in firing.phases if phase.kind == "hold"}
    earlier, notes = [metric for other in others for metric in metrics_of(other) if metric.unit == "s"], []
    for own in metrics_of(firing):
        if (own.key in holds or own.name in _DELAYS) and (
            usual := [m.value for m in earlier if m.key == own.key]
        ):
            margin = max(_OTHER_TIME * min(usual), np.ptp(usual) * (own.name in _DELAYS), 2 * firing.dt)
            if not min(usual) - margin <= own.value <= max(usual) + margin:
                span = f"{amount(min(usual))} to {amount(max(usual), 's')}"
                notes.append(f"{own.key} was {amount(own.value, 's')}, and in the baseline {span}.")
    return notes
