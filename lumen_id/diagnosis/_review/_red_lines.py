"""A firing against its red lines."""

from collections.abc import Iterator, Sequence

import numpy as np

from lumen_id.datasets import channel_matrix, channel_name
from lumen_id.datasets.internal import convert, counted, stretches_of
from lumen_id.diagnosis._review._firing import LoggedFiring
from lumen_id.diagnosis._review._limits import RedLine
from lumen_id.diagnosis._review._result import Assessment, ReviewFinding
from lumen_id.diagnosis._review._words import amount, digits_for, seconds, stretch
from lumen_id.diagnosis._sequences._samples import long_gaps

_OPTIONAL = ("idle", "ramp")  # a firing may have no phase of these kinds


def check_red_lines(
    firing: LoggedFiring, lines: Sequence[RedLine]
) -> tuple[list[tuple[str, float, slice]], Assessment]:
    """Each level that applied, with its channel and samples, and what crossed one."""
    findings: list[ReviewFinding] = []
    levels, doubts = [], []
    for line in lines:
        name = channel_name(firing.run, line.channel)
        values, unit = (
            channel_matrix(firing.run, [name])[:, 0],
            firing.run.variables[name].attrs.get("units", ""),
        )
        low, high = convert(np.array([line.low, line.high]), line.unit, unit, f"The red line of '{name}'")
        watched = np.zeros(len(values), bool)
        for phase in firing.phases:
            watched[phase.samples] = line.phase.casefold() in ("", phase.kind, phase.name.casefold())
        if not watched.any() and line.phase.casefold() not in _OPTIONAL:
            doubts.append(f"The red line of {name} was not checked, since there is no phase {line.phase}.")
        known = np.isfinite(values)
        if any(watched[first:end].any() for first, end in long_gaps(~known)):
            doubts.append(f"The red line of {name} could not be checked where it has no readings.")
        values = values[
            np.maximum.accumulate(np.where(known, np.arange(len(values)), 0))
        ]  # held through gaps
        for sign, level in (-1, low), (1, high):
            if np.isfinite(level):
                levels += [(name, float(level), slice(*ends)) for ends in stretches_of(watched).tolist()]
                findings += _crossed(firing, name, unit, np.where(watched, values, np.nan), sign, level, line)
    return levels, Assessment(findings, "the red lines" * bool(lines), list(dict.fromkeys(doubts)))


def _crossed(
    firing: LoggedFiring, name: str, unit: str, values: np.ndarray, sign: int, level: float, line: RedLine
) -> Iterator[ReviewFinding]:
    beyond = stretches_of(sign * (values - level) > 0)
    beyond = beyond[np.diff(beyond).ravel() >= line.persistence / firing.dt - 1e-6]
    if not len(beyond):
        return
    worst = sign * max(np.max(sign * values[first:end]) for first, end in beyond)
    start, end = map(firing.at, beyond[0])
    text = (
        f"{name} was {'above' if sign > 0 else 'below'} its red line of {amount(level, unit, 7)} "
        f"{stretch(start, end)}, in {firing.phase_at(start).name}"
        + f" ({seconds(line.persistence)} is allowed)" * (line.persistence > 0)
        + f", and {counted(len(beyond) - 1, 'more time')}" * (len(beyond) > 1)
        + f". It reached {amount(worst, unit, digits_for(worst, worst - level))}."
    )
    yield ReviewFinding("red line", name, start, firing.at(beyond[-1, 1]), text, True, np.inf)
