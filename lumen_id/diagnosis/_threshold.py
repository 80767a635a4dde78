"""The alarm threshold for a false-alarm rate, from a statistic's values on healthy data."""

import math
from numbers import Real

import numpy as np

from lumen_id._errors import LumenError

_TAIL, _LEAST_TAIL = 0.01, 30  # the share, and the least number, of the values to which the tail is fitted
# The prior for the mean excess of a heavy tail, as a share of the value at which the tail starts.
_HEAVY_TAIL = 0.25
_PRIOR_EVENTS = 20  # that prior's weight
_EVENT_LENGTH = 100  # samples within which large values are one event, since neighbours are correlated
# A power law runs through two quantiles: the level that this many samples, or at most this share, exceed, and the
# level that is exceeded this many times as often. Their ratio counts up to the last.
_BURST_SAMPLES, _BURST_SHARE, _SHARE_RATIO, _STEEPEST = 200, 0.1, 5, 1.6
MOST_FALSE_ALARMS = 0.2  # the highest false-alarm rate that may be asked for


def check_false_alarm_rate(rate: float) -> None:
    if not (isinstance(rate, Real) and 0 < rate <= MOST_FALSE_ALARMS):
        raise LumenError(
            f"The false-alarm rate must be above 0 and at most {MOST_FALSE_ALARMS}, not {rate!r:.60}."
        )


def alarm_threshold(values: np.ndarray, rate: float, prior: float = 0.0) -> float:
    """The level that ``values``, which are in the order of time, exceed at ``rate``.

    It is their quantile if enough of them lie beyond it. Otherwise an exponential tail is fitted to the largest
    (peaks over threshold). A few events show little of a tail, so a mean excess below ``prior`` is drawn up to it.
    """
    count = min(max(int(_TAIL * len(values)), _LEAST_TAIL), len(values) // 2)
    if rate * len(values) >= count:
        return float(np.quantile(values, 1 - rate))
    rows = np.argpartition(values, -count - 1)[-count - 1 :]
    start = float(values[rows[0]])
    excess = float(np.mean(values[rows[1:]])) - start
    events = len(np.unique(rows // _EVENT_LENGTH))
    excess += max(prior * start - excess, 0.0) * _PRIOR_EVENTS / (_PRIOR_EVENTS + events)
    return start + excess * float(np.log(count / (rate * len(values))))


def heavy_tailed_threshold(values: np.ndarray, rate: float) -> float:
    """`alarm_threshold` for statistics whose tail is made by a model's rare errors: exponential in their root."""
    return alarm_threshold(np.sqrt(np.maximum(values, 0.0)), rate, _HEAVY_TAIL) ** 2


def power_law_threshold(values: np.ndarray, rate: float) -> float:
    """The same for slow moving averages. Their largest values are one burst, whose mean excess says little."""
    shown = max(rate, min(_BURST_SAMPLES / len(values), _BURST_SHARE))
    near, far = np.quantile(values, [1 - min(_SHARE_RATIO * shown, 0.5), 1 - shown])
    ratio = min((far + 1e-9) / (max(near, 0) + 1e-9), _STEEPEST)
    return float(max(far * ratio ** math.log(shown / rate, _SHARE_RATIO), np.quantile(values, 1 - rate)))
