"""Idle, start, holds, ramps and shutdown, from the commands and the burn."""

from collections.abc import Iterator

import numpy as np

from lumen_id.datasets._phases._firing import Firing, foot, settled, switched_off, tailed_off
from lumen_id.datasets._phases._moves import move_tolerance
from lumen_id.datasets._run import stretches_of

_LONG_HOLD = 0.1  # of a burn: a hold this long ends the start, or comes before the shutdown,
_SHORT_HOLD = 0.03  # and so does one this long if the lead channel is steady in it
_STEADY = 0.01  # of the lead channel's range: the change between the last two quarters of such a hold
_FALL = 5  # times the time for the last half of a fall: how long it may take in all
Boundary = tuple[int, str]  # the first sample of a phase, and its kind


def automatic_boundaries(firing: Firing) -> list[Boundary]:
    """Where each phase begins, in order. Some may be empty."""
    length, burns = len(firing.signal), firing.burns
    if not burns:  # then the plant is running wherever a command is on
        on = ~switched_off(firing.commands) if firing.commands else np.ones(length, bool)
        burns = [(first, end) for first, end in stretches_of(on).tolist()]
    holds = _holds(firing)
    burns = _joined(firing, burns, holds)
    boundaries: list[Boundary] = [(0, "idle")]
    for burn, next_lit in zip(burns, [*(first for first, _ in burns[1:]), length], strict=False):
        boundaries += _cycle(firing, holds, burn, boundaries[-1][0], next_lit)
    return boundaries


def _holds(firing: Firing) -> list[tuple[int, int]]:
    """The stretches in which no command moves."""
    holds, free = [], 0
    for start, end, *_ in sorted(move for moves in firing.moves.values() for move in moves):
        if start > free:
            holds.append((free, int(start)))
        free = max(free, int(end))
    return [*holds, (free, len(firing.signal))]


def _at_rest(firing: Firing, sample: int) -> bool:
    """Whether every command is as it was at an end of the log at which nothing burned."""
    idle_ends = [0] * (firing.burns[0][0] > 0) + [-1] * (firing.burns[-1][1] < len(firing.signal))
    commands = [(values, move_tolerance(values)) for values in firing.commands.values()]
    return any(all(abs(u[sample] - u[end]) <= tolerance for u, tolerance in commands) for end in idle_ends)


def _joined(
    firing: Firing, burns: list[tuple[int, int]], holds: list[tuple[int, int]]
) -> list[tuple[int, int]]:
    """A flame-out while the commands hold on is no shutdown: the burn lasts until they next move."""
    joined: list[tuple[int, int]] = []
    for lit, out in burns:
        first, end = next((hold for hold in holds if hold[0] < out <= hold[1]), (out, out))
        running = firing.burns and firing.commands and not _at_rest(firing, out - 1)
        if running and first < lit + (out - lit) / 2:
            out = end
        if joined and lit < joined[-1][1]:
            lit, out = joined[-1][0], max(out, joined.pop()[1])
        joined.append((lit, out))
    return joined


def _cycle(
    firing: Firing, holds: list[tuple[int, int]], burn: tuple[int, int], free: int, next_lit: int
) -> Iterator[Boundary]:
    """The phases of one burn. ``free`` is where the last one's ended."""
    signal, (lit, out) = firing.signal, burn
    main, moves = _main_holds(signal, holds, burn), [end for _, end in holds]
    begin = next((move for move in moves if free < move <= lit), foot(signal, free, lit))
    cut = main[-1][1] if main else out
    if not main:  # the commands never hold
        yield begin, "ramp"
    elif firing.burns and cut == out and cut not in moves:  # no command ends the burn
        cut = _fall(signal, main[-1][0], out)
        main[-1] = main[-1][0], cut
    kind = "start" if lit > 0 else "ramp"
    for first, end in main:
        if first > 0:  # a transient leads to the hold, and lasts until the lead channel has settled
            yield begin, kind
            burning = next((stop for _, stop in firing.burns if stop > first), end)
            first = settled(signal, first, min(end, burning), signal[max(begin - 1, 0)])
        yield first, "hold"
        begin, kind = end, "ramp"
    if out < len(signal):
        # The shutdown takes in the commands that follow at once, such as a purge.
        later = [(first, end) for first, end in holds if end > out and first < next_lit]
        quiet = [(first, end) for first, end in later if end - first >= _LONG_HOLD * (out - lit)]
        first, end = quiet[0] if quiet else (out, next_lit)
        yield cut, "shutdown"
        yield max(tailed_off(signal, cut, min(end, next_lit)) if firing.burns else cut, first), "idle"


def _main_holds(
    signal: np.ndarray, holds: list[tuple[int, int]], burn: tuple[int, int]
) -> list[tuple[int, int]]:
    """The holds of a burn, without the brief ones between the commands of its start and its shutdown."""
    lit, out = burn
    within = [(max(first, lit), min(end, out)) for first, end in holds if min(end, out) > max(first, lit)]
    main = [k for k, hold in enumerate(within) if _is_main(signal, hold, out - lit)]
    return within[main[0] : main[-1] + 1] if main else []


def _is_main(signal: np.ndarray, hold: tuple[int, int], burn_length: int) -> bool:
    first, end = hold
    if end - first >= _LONG_HOLD * burn_length:
        return True
    if end - first < max(_SHORT_HOLD * burn_length, 4):
        return False
    earlier, later = np.array_split(signal[(first + end) // 2 : end], 2)
    return bool(abs(later.mean() - earlier.mean()) <= _STEADY * np.ptp(signal))


def _fall(signal: np.ndarray, first: int, out: int) -> int:
    """Where a burn that no command ends begins to die: the knee, furthest above the chord of its fall."""
    half_way = (np.median(signal[first:out]) + signal[out]) / 2
    falling = int(np.argmax(signal[first:out][::-1] >= half_way)) + 1
    middle = max((first + out) // 2, out - _FALL * falling)
    half = signal[middle : out + 1]
    return min(middle + 1 + int(np.argmax(half - np.linspace(half[0], half[-1], len(half)))), out)
