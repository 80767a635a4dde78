"""What a firing shows by itself: a channel that leaves its steady course with no command to do so."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import uniform_filter1d

from lumen_id.datasets import Phase
from lumen_id.datasets.internal import robust_line, robust_std, stretches_of
from lumen_id.diagnosis._review._firing import LoggedFiring
from lumen_id.diagnosis._review._result import Assessment, ReviewFinding
from lumen_id.diagnosis._review._words import amount, digits_for, seconds, stretch

_FEWEST_SAMPLES = 20  # of a hold
_PLAIN, _FOOT = 7.0, 3.0  # deviations of a channel about its trend: an excursion's height, and its edges
_MATERIAL = 0.1  # of the channel's range in the firing: its least height
_EDGE = 0.1  # of its height: where it begins and ends at the latest
_SMOOTHING = 0.003  # of a hold
_BRIEF = 0.1  # of a hold: what happens within so much of its end may belong to the next phase


def excursions(firing: LoggedFiring, channels: Sequence[str]) -> Assessment:
    """None is decisive: only other firings could show that it is not how this engine burns."""
    findings = list(_flame_outs(firing)) if firing.lead in channels else []
    for hold in firing.automatic:
        if hold.kind == "hold" and hold.samples.stop - hold.samples.start >= _FEWEST_SAMPLES:
            findings += [found for name in channels for found in _largest(firing, hold, name)]
    return Assessment(findings)


def _largest(firing: LoggedFiring, hold: Phase, name: str) -> Iterator[ReviewFinding]:
    values, unit = firing.column(name)[hold.samples], firing.units[name]
    if (known := np.isfinite(values)).sum() < _FEWEST_SAMPLES:
        return
    trend, extent = (
        robust_line(values),
        np.fmax.reduce(firing.column(name)) - np.fmin.reduce(firing.column(name)),
    )
    away = uniform_filter1d(np.nan_to_num(values - trend), max(int(_SMOOTHING * len(values)), 3))
    deviation = robust_std((values - trend)[known])
    candidates = []
    for sign in 1, -1:
        for first, end in stretches_of(sign * away > _FOOT * deviation):
            # What is there from the outset is the end of the transient before the hold. Without commands, the next
            # one too may show in other channels before it does in the lead.
            transient = not first or (
                end == len(away) and first > (1 - _BRIEF) * end and not firing.burn.moves
            )
            height = (sign * away[first:end]).max()
            if height > max(_PLAIN * deviation, _MATERIAL * extent) and not transient:
                candidates.append((height, sign, first, end))
    if not candidates:
        return
    height, sign, first, end = max(candidates)
    peak = first + int(np.nanargmax(sign * (values - trend)[first:end]))
    first, last = first + np.flatnonzero(sign * away[first:end] >= _EDGE * height)[[0, -1]]
    start_s, end_s, peak_s = (firing.at(hold.samples.start + k) for k in (first, last + 1, peak))
    digits = digits_for(trend[first], height)
    text = (
        f"{name} left its steady {amount(trend[first], unit, digits)} {stretch(start_s, end_s)} with no command, "
        f"and {'rose' if sign > 0 else 'fell'} to {amount(values[peak], unit, digits)} at {seconds(peak_s)}."
    )
    yield ReviewFinding("excursion", name, start_s, end_s, text, False, height / extent)


def _flame_outs(firing: LoggedFiring) -> Iterator[ReviewFinding]:
    lead, unit, values = firing.lead, firing.units[firing.lead], firing.column(firing.lead)
    for hold in (phase for phase in firing.automatic if phase.kind == "hold"):
        first, end = hold.samples.start, hold.samples.stop
        for lit, out in firing.burn.burns:
            if first < out < end - _BRIEF * (end - first) and np.isfinite(values[out]):
                text = (
                    f"{lead} fell from {amount(np.nanmedian(values[lit:out]), unit)} to "
                    f"{amount(values[out], unit)} by {seconds(firing.at(out))}, with no command to shut down."
                )
                yield ReviewFinding("excursion", lead, firing.at(out), hold.end_s, text, False, 1.0)
    if not firing.burn.burns and firing.automatic[0].kind == "idle" and firing.active.any():
        start, end = np.flatnonzero(firing.active)[[0, -1]]
        text = f"{lead} shows no burn, although the commands were on {stretch(firing.at(start), firing.at(end + 1))}."
        yield ReviewFinding("excursion", lead, firing.at(start), firing.at(end + 1), text, False, 1.0)
