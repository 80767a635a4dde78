"""What shows a firing: the lead channel, its burns, and where it rises, settles and falls."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import uniform_filter1d

from lumen_id.datasets._phases._moves import Move, find_moves, move_tolerance, noise_of
from lumen_id.datasets._run import channel_matrix, channels_with_role, is_text, time_of
from lumen_id.datasets._screening._arx import robust_std
from lumen_id.datasets._screening._burn import burn_channels, find_burns

SETTLED = 0.05  # of a change: the band in which a signal has settled
_ROUGH = 3.5  # standard deviations of a signal about its trend, which that band also spans
_SMOOTH = 0.01  # of a signal's range: the noise that smoothing may leave
_LONGEST_SMOOTHING = 0.002  # of a run
_DWELL = 0.1  # of a hold: a signal that stays in that band for so long has settled, whatever comes later
_LINE_POINTS = 60
_AT_REST = 10  # samples at the start of a log that give the idle level


def numeric_channels(run: xr.Dataset, role: str) -> list[str]:
    return [name for name in channels_with_role(run, role) if not is_text(run.variables[name].values)]


@dataclass(frozen=True)
class Firing:
    """A run's commands and burns, in samples.

    Attributes:
        commands: Each command that moves, and its ``moves``.
        lead: The channel that shows the burn, which is the chamber pressure if there is one, or "".
        signal: That channel, smoothed and without gaps. It is all zero if there is none.
        burns: The first sample of each burn, and the one after its last.
    """

    commands: dict[str, np.ndarray]
    moves: dict[str, list[Move]]
    lead: str
    signal: np.ndarray
    burns: list[tuple[int, int]]

    @classmethod
    def of(cls, run: xr.Dataset, lead: str | None = None) -> Self:
        columns = {name: channel_matrix(run, [name])[:, 0] for name in numeric_channels(run, "command")}
        moves = {name: found for name, values in columns.items() if (found := find_moves(values))}
        commands = {name: _without_gaps(columns[name]) for name in moves}
        sensors = numeric_channels(run, "sensor")
        named = burn_channels(sensors) if lead is None else [lead] * bool(lead)
        from_rest = bool(commands) and bool(switched_off(commands)[0])
        for name in named:
            if burns := burns_in(time_of(run), signal := lead_signal(run, name), from_rest):
                return cls(commands, moves, name, signal, burns)
        if named:
            return cls(commands, moves, named[0], lead_signal(run, named[0]), [])
        # No name tells. So take the cleanest sensor that rises from nothing and returns to it.
        best, cleanest = cls(commands, moves, "", np.zeros(len(time_of(run))), []), np.inf
        for name in sensors if lead is None else ():
            signal = lead_signal(run, name)
            burns = burns_in(time_of(run), signal, False)
            whole = burns and burns[0][0] > 0 and burns[-1][1] < len(signal)
            if whole and (noise := noise_of(channel_matrix(run, [name])[:, 0]) / np.ptp(signal)) < cleanest:
                best, cleanest = cls(commands, moves, name, signal, burns), noise
        return best


def switched_off(commands: dict[str, np.ndarray]) -> np.ndarray:
    """Where every command is zero."""
    return np.all([np.abs(values) <= move_tolerance(values) for values in commands.values()], axis=0)


def _without_gaps(values: np.ndarray) -> np.ndarray:
    if (known := np.isfinite(values)).all():
        return values
    return pd.Series(np.where(known, values, np.nan)).ffill().bfill().fillna(0.0).to_numpy()


def lead_signal(run: xr.Dataset, name: str) -> np.ndarray:
    """A channel without gaps, and with as little smoothing as hides its noise."""
    values = _without_gaps(channel_matrix(run, [name])[:, 0])
    needed = (noise_of(values) / (_SMOOTH * np.ptp(values) or 1.0)) ** 2
    half = int(min(needed, _LONGEST_SMOOTHING * len(values)) / 2)
    return uniform_filter1d(values, 2 * half + 1, mode="nearest") if half else values


def burns_in(time: np.ndarray, signal: np.ndarray, from_rest: bool) -> list[tuple[int, int]]:
    """Each burn's first sample and end. In a log that begins at rest, the idle level need not be near zero."""
    idle = np.median(signal[:_AT_REST]) if from_rest else 0.0
    found = np.searchsorted(time, np.reshape(find_burns(time, signal - idle), (-1, 2)))
    return [(first, last + 1) for first, last in found.tolist()]


def settled(signal: np.ndarray, first: int, end: int, before: float) -> int:
    """The sample of a hold from which the signal, which came from ``before``, keeps to its later trend."""
    hold = signal[first:end]
    if len(hold) < 8:
        return first
    middle = slice(len(hold) // 3, len(hold) - len(hold) // 6)
    trend = robust_line(hold, middle)
    band = max(SETTLED * abs(trend[middle.start] - before), _ROUGH * robust_std((hold - trend)[middle]))
    outside = np.flatnonzero(np.abs(hold - trend)[: middle.start] > band)
    ends = np.r_[0, outside + 1]
    return first + int(ends[np.argmax(np.diff(ends, append=np.inf) > _DWELL * len(hold))])


def robust_line(values: np.ndarray, fitted: slice = slice(None)) -> np.ndarray:
    """The line through the ``fitted`` values, which almost half of them cannot move (repeated medians)."""
    samples = np.arange(len(values))
    known = samples[fitted][np.isfinite(values[fitted])]
    if len(known) < 2:
        return np.full(len(values), np.nan)
    starts = np.linspace(0, len(known), min(len(known), _LINE_POINTS), endpoint=False).astype(int)
    x, y = (
        np.add.reduceat(own, starts) / np.diff(starts, append=len(known)) for own in (known, values[known])
    )
    others = ~np.eye(len(x), dtype=bool)
    slopes = np.subtract.outer(y, y)[others] / np.subtract.outer(x, x)[others]
    slope = np.median(np.median(slopes.reshape(len(x), -1), axis=1))
    return slope * samples + np.median(y - slope * x)


def foot(signal: np.ndarray, first: int, lit: int) -> int:
    """The sample, between ``first`` and that at which a burn is plain, where the signal begins to rise."""
    if lit - first < 2:
        return first
    idle = np.median(signal[first:lit])
    return first + int(np.flatnonzero(signal[first:lit] <= idle + SETTLED * max(signal[lit] - idle, 0))[-1])


def tailed_off(signal: np.ndarray, first: int, end: int) -> int:
    """The sample after a cut-off at ``first`` at which the signal has all but reached its later level."""
    tail = signal[max(first - 1, 0) : end]
    if len(tail) < 2:
        return end
    final = np.median(tail[len(tail) // 2 :])
    return min(first + int(np.argmax(tail - final <= SETTLED * max(tail.max() - final, 0))), end)
