"""The check that a diagnoser notices a plant that fails to respond.

On rough data the tuned offsets can follow almost anything. A diagnoser whose limits then let a misfire pass is a
failed fit, however well it is calibrated.
"""

from collections.abc import Sequence

import numpy as np

from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._offline._diagnoser import Diagnoser
from lumen_id.estimators.internal import Series, free_run

_RESPONSE = 0.2  # the share of its response that is left to a plant that misfires
_PLAIN = 5.0  # healthy standard deviations of the residual, from which a lack of response must be noticed
_NOTICED = 0.2  # the share of such samples that must raise an alarm
_LEAST, _MOST = 20, 2000  # such samples for the check to mean something, and in all


def notices_misfire(diagnoser: Diagnoser, series: Sequence[Series]) -> bool | None:
    """Whether a healthy run raises an alarm without its response. None if the commands explain too little."""
    if len(diagnoser.valves) == len(diagnoser.conditions):
        return None
    model, usual = diagnoser.model, np.sqrt(np.diag(diagnoser.limits.residual_covariance))
    scale = model.ports.commands.array("scale")
    commands, readings = max(series, key=lambda pair: np.sum(np.nanstd(pair[0] / scale, axis=0)))
    predicted = free_run(model, commands)
    responds = np.ones(len(usual))
    responds[[sensor for sensor in diagnoser.positions[0] if sensor >= 0]] = 0.0  # the valves still move
    lost = (1 - _RESPONSE) * responds
    plain = np.flatnonzero((np.abs(lost * (predicted - predicted[0])) > _PLAIN * usual).any(axis=1))
    if len(plain) < _LEAST:
        return None
    first = max(plain[0] - _MOST // 2, 0)
    rows, monitor = range(first, min(first + _MOST, len(readings))), Monitor(diagnoser)
    misfire = readings - lost * (readings - predicted[0])
    alarms = np.array([monitor.step_block(commands[k], misfire[k], False).alarm for k in rows])
    return bool(alarms[plain[plain < rows.stop] - first].mean() >= _NOTICED)
