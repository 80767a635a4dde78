"""A run's contexts as the columns of its diagnosis."""

from typing import Any

import numpy as np

from lumen_id.diagnosis._labels import SEPARATOR
from lumen_id.diagnosis._monitor._context import Context
from lumen_id.diagnosis._monitor._monitor import Monitor


class DiagnosisColumns:
    def __init__(self, monitor: Monitor, count: int) -> None:
        self._monitor, ports = monitor, monitor.model.ports
        self._numbers, self._residuals = np.empty((count, 5)), np.empty((count, len(ports.outputs)))
        self._probabilities = np.empty((count, len(monitor.labels)))
        self._health, self._deviations = np.empty((2, count, len(ports.health)))
        self._words = np.empty((count, 5), object)

    def add(self, k: int, context: Context) -> None:
        self._numbers[k] = context.score, context.alarm, context.size, context.onset, context.capable
        self._probabilities[k] = context.probabilities
        self._residuals[k] = self._monitor.pipeline.residuals.open_loop
        self._health[k], self._deviations[k] = context.health, context.health_std
        if context.alarm:
            group, faults = SEPARATOR.join(context.group), SEPARATOR.join(context.faults)
            self._words[k] = context.fault, group, context.mode, faults, SEPARATOR.join(map(str, context.why))
        else:
            self._words[k] = context.fault, "", "", "", ""

    def variables(self, start: float) -> dict[str, Any]:
        (score, alarm, size, onset, capable), (fault, group, mode, faults, why) = (
            self._numbers.T,
            self._words.T,
        )
        ports, labels = self._monitor.model.ports, self._monitor.labels
        columns = {"score": score, "alarm": alarm.astype(np.int8), "fault": fault}
        columns |= {f"p_{label}": column for label, column in zip(labels, self._probabilities.T, strict=True)}
        columns |= {"size": size, "onset": start + onset, "group": group, "capable": capable.astype(np.int8)}
        columns |= {"mode": mode, "faults": faults, "why": why}
        variables = {n: ("time", column, {"units": "s" * (n == "onset")}) for n, column in columns.items()}
        for channel, mean, deviation in zip(ports.health, self._health.T, self._deviations.T, strict=True):
            variables.setdefault(channel.name, ("time", mean, {"units": channel.unit}))
            variables.setdefault(f"{channel.name}_std", ("time", deviation, {"units": channel.unit}))
        for channel, column in zip(ports.outputs, self._residuals.T, strict=True):
            variables[f"residual_{channel.name}"] = ("time", column, {"units": channel.unit})
        return variables
