"""The health of each sensor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lumen_id.datasets.internal import counted, sensor_problems
from lumen_id.diagnosis._review._firing import LoggedFiring
from lumen_id.diagnosis._review._result import Assessment, ReviewFinding
from lumen_id.diagnosis._review._words import amount, seconds, stretch
from lumen_id.diagnosis._sequences._samples import lone_spikes, long_gaps

_LIVELY = 8  # different values: a channel with fewer rests on its converter's steps
_FINE = 100  # different values: with fewer, a smooth peak rests on one step as if it were clipped


class _Problem(NamedTuple):
    kind: str
    text: str
    start: float
    end: float


def sensor_health(
    firing: LoggedFiring, baseline: Sequence[LoggedFiring]
) -> tuple[dict[str, str], Assessment]:
    """Each sensor's state in words, and a finding for each failure that the baseline does not share.

    Only a baseline can show that a sensor which is lost, dead or frozen ever read otherwise.
    """
    states, findings = {}, []
    for name in firing.sensors:
        problems = _problems(firing, name)
        states[name] = "; ".join(problem.text for problem in problems) or "ok"
        others = [other for other in baseline if name in other.sensors] if problems else []
        usual = {problem.kind for other in others for problem in _problems(other, name)}
        for kind, text, start, end in problems:
            # A spike in one of many sensors is routine. In the chamber it may be a hard start.
            if kind not in usual and (kind != "spike" or name == firing.lead):
                failed = kind in ("lost", "frozen") or (kind == "dead" and _responds(others, name))
                findings.append(
                    ReviewFinding("sensor", name, start, end, f"{name} {text}.", bool(others) and failed)
                )
    return states, Assessment(findings)


def _responds(firings: Sequence[LoggedFiring], name: str) -> bool:
    """Whether a channel takes many values in every one of them."""
    return all(len(np.unique(firing.column(name))) > _LIVELY for firing in firings)


def _problems(firing: LoggedFiring, name: str) -> list[_Problem]:
    values, unit = firing.raw(name), firing.units[name]
    missing = ~np.isfinite(values)
    if missing.all():
        return [_Problem("lost", "has no readings", firing.at(0), firing.at(len(values)))]
    problems = []
    if missing.any() and len(gaps := long_gaps(missing)):
        more = f", and in {counted(len(gaps) - 1, 'more gap')}" * (len(gaps) > 1)
        text = f"has no readings {stretch(*map(firing.at, gaps[0]))}{more}"
        problems.append(_Problem("lost", text, firing.at(gaps[0, 0]), firing.at(gaps[-1, 1])))
    for kind, _, level, start, end in sensor_problems(firing.time, values):
        reading = amount(level, unit, 6)
        if kind == "dead":
            problems.append(_Problem(kind, f"is dead: it reads {reading}", float(start), float(end)))
            continue
        # At idle a quiet sensor rests on one value, and a flow reads zero whenever its valve is shut.
        there = (values == level) & firing.active & (firing.time >= start) & (firing.time <= end)
        natural = kind == "clipped" and (level == 0 or len(np.unique(values)) < _FINE)
        if there.sum() >= max(3, np.sum(values == level) / 2) and not natural:
            start, end = firing.time[there][[0, -1]].tolist()
            problems.append(_Problem(kind, f"is {kind} at {reading} {stretch(start, end)}", start, end))
    if len(values) > 10 and len(spikes := lone_spikes(np.where(missing, np.nan, values))):
        start, first = firing.at(spikes[0]), amount(values[spikes[0]], unit)
        text = f"has {counted(len(spikes), 'spike')} of one sample, the first to {first} at {seconds(start)}"
        problems.append(_Problem("spike", text, start, firing.at(spikes[-1] + 1)))
    return problems
