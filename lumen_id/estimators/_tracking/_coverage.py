"""Which parts of a run a filter could see, and whether they suffice for a verdict."""

from typing import Any

import numpy as np

from lumen_id.datasets.internal import stretches_of
from lumen_id.estimators._filter._filter import Trace
from lumen_id.estimators._filter._gate import FROZEN, GLITCH, HELD, MISSING, USED, WILD
from lumen_id.models import Ports

_SHORTEST = 2 * (GLITCH + 1)  # samples: in fewer, a glitch cannot be told from the rest
_MOSTLY, _END = 0.5, 0.1  # shares of a run: in all, and at its end, that may go unseen
_OUTSIDE = 1.0  # scales beyond the training range, from which a model only extrapolates
_CAUSES = {MISSING: "missing", WILD: "implausible", HELD: "implausible", FROZEN: "frozen"}


class Coverage:
    """The stretches in which a channel told the filter nothing, for longer than a glitch or its own rate explains."""

    def __init__(self, ports: Ports, trace: Trace, commands: np.ndarray, time: np.ndarray) -> None:
        self._ports, self._verdicts, self._commands, self._time = ports, trace.verdicts, commands, time
        self._jumps, self._known = trace.jumps, trace.command_gaps == 0
        self._unread, self._unknown = _lapses(trace.verdicts == USED), _lapses(self._known)

    def gaps(self) -> list[dict[str, Any]]:
        """Each such stretch's ``channel``, ``cause``, ``start`` and ``end``."""
        found, names = [], self._ports.outputs.names + self._ports.commands.names
        by_channel = np.c_[self._verdicts, np.where(np.isnan(self._commands), MISSING, WILD)].T
        for name, verdicts, lapses in zip(
            names, by_channel, [*self._unread.T, *self._unknown.T], strict=True
        ):
            for first, end in stretches_of(lapses):
                counts = np.bincount(verdicts[first:end], minlength=max(_CAUSES) + 1)
                cause = _CAUSES[max(_CAUSES, key=counts.item)]
                start, last = self._time[[first, end - 1]].tolist()
                found.append({"channel": name, "cause": cause, "start": start, "end": last})
        return sorted(found, key=lambda gap: gap["start"])

    def outliers(self) -> dict[str, int]:
        """How many readings of each sensor were glitches or wild, where any were."""
        held = self._verdicts == HELD
        for jump in self._jumps:  # those proved true
            held[jump.onset : jump.found] = False
        counts = (held | (self._verdicts == WILD)).sum(axis=0).tolist()
        return {name: count for name, count in zip(self._ports.outputs.names, counts, strict=True) if count}

    def outside(self) -> str:
        """A sentence on a command that was mostly outside the model's training range, or nothing."""
        for channel, values, known in zip(self._ports.commands, self._commands.T, self._known.T, strict=True):
            margin = _OUTSIDE * channel.scale
            share = np.mean(known & ((values < channel.low - margin) | (values > channel.high + margin)))
            if share > _MOSTLY:
                return (
                    f"For {share:.0%} of the run '{channel.name}' is outside the range that the model was "
                    f"fitted on, {channel.low:.4g} to {channel.high:.4g}."
                )
        return ""

    def obstacle(self) -> str:
        """A sentence on why the run cannot show that the plant is healthy, or nothing."""
        if (count := int((self._verdicts == USED).any(axis=1).sum())) < _SHORTEST:
            return (
                f"The run is too short: it needs {_SHORTEST} samples with a usable reading, and has {count}."
            )
        causes: dict[str, Any] = {"No sensor gave a usable reading": self._unread.all(axis=1)}
        for name, lapses in zip(self._ports.commands.names, self._unknown.T, strict=True):
            causes[f"The command '{name}' was missing or implausible"] = lapses
        for words, blind in causes.items():
            if blind[-1] and blind[(first := stretches_of(blind)[-1, 0]) :].size > _END * blind.size:
                return f"{words} from {self._time[first]:.6g} s to the end."
            if blind.mean() > _MOSTLY:
                return f"{words} for {blind.mean():.0%} of the run."
        return self.outside()


def _lapses(seen: np.ndarray) -> np.ndarray:
    """For samples by channels, those in an unusually long stretch of ones that were not ``seen``."""
    lapses = np.zeros_like(seen)
    for column, flags in zip(lapses.T, seen.T, strict=True):
        spacing = np.diff(np.flatnonzero(flags))
        usual = np.median(spacing) if len(spacing) > GLITCH else 1
        stretches = stretches_of(~flags)
        for first, end in stretches[np.diff(stretches)[:, 0] > (GLITCH + 1) * usual]:
            column[first:end] = True
    return lapses
