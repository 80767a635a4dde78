"""A run's contexts as the columns of its diagnosis."""

from operator import itemgetter
from typing import Any

import numpy as np

from lumen_id.diagnosis._labels import SEPARATOR
from lumen_id.diagnosis._monitor._context import Context
from lumen_id.diagnosis._monitor._monitor import Monitor

_WORDS = ("fault", "group", "mode", "faults", "why")
_FLAGS = ("alarm", "capable")


class DiagnosisColumns:
    """The columns of a diagnosis: for one sample as JSON values, or for ``count`` samples as a table."""

    def __init__(self, monitor: Monitor, count: int = 0) -> None:
        self._monitor, ports = monitor, monitor.model.ports
        probabilities = [(f"p_{label}", "") for label in monitor.labels]
        health = [(c.name + suffix, c.unit) for suffix in ("", "_std") for c in ports.health]
        residuals = [(f"residual_{c.name}", c.unit) for c in ports.outputs]
        numbers = [("score", ""), ("size", ""), ("onset", "s"), *probabilities, *residuals, *health]
        cells = [*((name, "") for name in (*_WORDS, *_FLAGS)), *numbers]
        # A factor that is named like another column gives way to that.
        found = {name: (place, unit) for place, (name, unit) in reversed(list(enumerate(cells)))}
        order = [
            "score",
            "alarm",
            "fault",
            *dict(probabilities),
            "size",
            "onset",
            "group",
            "capable",
            *_WORDS,
        ]
        order += [c.name + suffix for c in ports.health for suffix in ("", "_std")]
        self._columns = {name: found[name] for name in (*order, *dict(residuals))}
        self._in_order = itemgetter(*(place for place, _ in self._columns.values()))
        self._words = np.empty((count, len(_WORDS)), object)
        self._flags, self._numbers = np.empty((count, len(_FLAGS)), np.int8), np.empty((count, len(numbers)))

    def _cells(self, context: Context, start: float) -> tuple[tuple[str, ...], tuple[int, int], np.ndarray]:
        words = context.fault, "", "", "", ""
        if context.alarm:
            group, faults = SEPARATOR.join(context.group), SEPARATOR.join(context.faults)
            words = context.fault, group, context.mode, faults, SEPARATOR.join(map(str, context.why))
        own = (context.score, context.size, start + context.onset), context.probabilities
        plant = self._monitor.pipeline.residuals.open_loop, context.health, context.health_std
        return words, (int(context.alarm), int(context.capable)), np.concatenate(own + plant)

    def row(self, context: Context, start: float) -> dict[str, Any]:
        """That of the monitor's last sample. The run began at the time ``start``."""
        words, flags, numbers = self._cells(context, start)
        known = numbers.tolist()
        for place in (~np.isfinite(numbers)).nonzero()[0].tolist():
            known[place] = None
        return dict(zip(self._columns, self._in_order([*words, *flags, *known]), strict=True))

    def add(self, k: int, context: Context, start: float) -> None:
        self._words[k], self._flags[k], self._numbers[k] = self._cells(context, start)

    def variables(self) -> dict[str, Any]:
        cells = [*self._words.T, *self._flags.T, *self._numbers.T]
        return {
            name: ("time", cells[place], {"units": unit}) for name, (place, unit) in self._columns.items()
        }
