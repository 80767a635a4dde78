"""The tests that assume nothing about a fault, and the arrays of `_shadows` and `_streaks`."""

from typing import Any

import numpy as np

from lumen_id._compiled import Record, jit
from lumen_id.diagnosis._diagnoser._limits import DISTANCE, TESTS, Limits
from lumen_id.diagnosis._gaps import BRIEF_GAP, GAP_MARGIN, SLOWEST
from lumen_id.diagnosis._monitor._shadows import describe_residuals, distance, run_shadows
from lumen_id.diagnosis._monitor._streaks import ABSENCES, INTERVALS, count_commands, count_readings
from lumen_id.estimators.internal import FROZEN, Core, GenericFactors

# The weight of a new sample in each cumulative test.
_SHIFT, _SLOW_SHIFT, _SCATTER, _SENSOR_SCATTER = 0.2, 0.04, 0.05, 0.1
_CLIP = 6.0  # cumulative tests count no innovation for more, so that they forget an outlier soon
_DISTANCE_CLIP = 10.0  # the same for residuals
_FIRST_LOOK = 3.0


class Watch(Record):
    values: np.ndarray  # of the tests
    bars: np.ndarray
    score: np.ndarray  # the largest value over its bar
    alarmed: np.ndarray
    alarm_age: np.ndarray
    averages: np.ndarray
    outliers: (
        np.ndarray
    )  # the squared, standardised innovation of each sensor that the filter does not believe
    pending: np.ndarray  # whether each may yet prove a glitch
    cleaned: np.ndarray  # readings, or estimates where they were not used
    # Readings that repeat, and readings that are absent.
    last: np.ndarray
    streaks: np.ndarray
    past_streaks: np.ndarray
    counts: np.ndarray  # of those
    usual: np.ndarray  # the streak between two readings at the sensor's present rate
    healthy_gaps: np.ndarray
    healthy_limits: np.ndarray
    streak_limits: np.ndarray  # at the present rate
    stale: np.ndarray  # whether any streak is over its limit
    empty: np.ndarray  # whether the sample has no reading, although one is due
    fresh: np.ndarray  # whether each reading is a new measurement
    filled: np.ndarray  # readings, or estimates for a possible glitch and between those of a slow sensor
    held: np.ndarray  # the value that each slow sensor is expected to repeat next, or NaN
    holding: np.ndarray  # whether there is any
    withheld: np.ndarray  # whether it did, so that the filter was not given it
    # Commands.
    commands: np.ndarray  # held between the values of one that is logged at a lower rate
    lost: np.ndarray
    blind: np.ndarray  # samples for which nothing can be tested
    # The shadows.
    restarts: bool
    ages: bool
    first_look: float  # standard deviations by which their health may move as the filter learns it
    only_ageing: np.ndarray  # whether ageing explains the alarm
    health_scale: np.ndarray
    leeway: np.ndarray  # how far each one's health may follow the filter's
    least_deviations: np.ndarray  # of the filter's health so far
    guided: np.ndarray  # samples for which their state is the filter's
    delays: np.ndarray
    states: np.ndarray
    offsets: np.ndarray
    inputs: np.ndarray
    older: np.ndarray
    trial: np.ndarray
    predicted: np.ndarray
    expected: np.ndarray  # with the offsets
    residuals: np.ndarray
    residual_scale: np.ndarray
    smoothed: np.ndarray
    features: np.ndarray
    # The distance.
    transform: np.ndarray
    error_scale: np.ndarray
    whitener: np.ndarray
    errors: np.ndarray  # the transformed, standardised residuals
    last_errors: np.ndarray  # at each sensor's last reading, counted or not
    counted: np.ndarray
    white: np.ndarray
    largest: float  # the most that one squared error counts
    peak: np.ndarray  # the largest recent error

    def __init__(self, core: Core, limits: Limits) -> None:
        ports, length = core.model.ports, core.parts["state"].stop
        m, self.delays, self.health_scale = len(ports.outputs), ports.delays, ports.health.array("scale")
        self.bars, self.healthy_limits, self.transform = (
            np.array(array, np.float64, order="C")
            for array in (limits.tests, limits.streaks, (limits.origins, limits.bends))
        )
        self.healthy_gaps = (self.healthy_limits[ABSENCES] - BRIEF_GAP) / GAP_MARGIN
        self.restarts, self.ages = limits.restarts, limits.ages
        # A worn unit is expected where the model knows wear. Generic factors would only hide a failed start.
        self.first_look = 0.0 if isinstance(core.model, GenericFactors) else _FIRST_LOOK
        bar = np.nan_to_num(self.bars[DISTANCE], posinf=0.0)
        self.largest = max(
            _DISTANCE_CLIP**2, float(2 * bar * np.sqrt(2 * m))
        )  # one sensor alone can raise it
        self.residual_scale = np.sqrt(np.diag(limits.residual_covariance))
        self.error_scale = np.sqrt(np.diag(limits.distance_covariance))
        correlation = limits.distance_covariance / np.outer(self.error_scale, self.error_scale)
        self.whitener = np.ascontiguousarray(
            np.linalg.inv(np.linalg.cholesky(correlation + 1e-9 * np.eye(m)))
        )
        reals = {
            "values": len(TESTS),
            "score peak": 1,
            "averages": (3, m),
            "streaks streak_limits usual offsets smoothed": (2, m),
            "past_streaks": (2, m, INTERVALS),
            "last residuals cleaned filled held outliers expected errors last_errors white": m,
            "commands": len(ports.commands),
            "leeway": (2, len(ports.health)),
            "least_deviations": len(ports.health),
            "states": (2, length),
            "trial": length,
            "inputs": (2, len(ports.inputs)),
            "predicted": (1, m),
            "features": 3 * m + 1,
        }
        whole = {"older alarm_age blind guided": 1, "counts": (2, m)}
        flags = {
            "alarmed stale empty holding only_ageing": 1,
            "fresh counted withheld pending": m,
            "lost": len(ports.commands),
        }
        self.allocate({np.float64: reals, np.int64: whole, np.bool_: flags})

    def reset(self) -> None:
        self.memory.fill(0)
        self.last.fill(np.nan)
        self.streak_limits[:] = np.maximum(self.healthy_limits, SLOWEST)

    def without_held(self, measurements: Any) -> Any:
        """The measurements with NaN where a logger only holds a slow sensor's last value."""
        try:
            values = np.array(measurements, np.float64).reshape(self.held.shape)
        except (TypeError, ValueError):
            return measurements  # for the filter to refuse
        self.withheld[:] = values == self.held
        values[self.withheld] = np.nan
        return values

    def is_back(self, level: float) -> bool:
        """Whether the distance is below ``level``, and so is each sensor that it leaves out just now."""
        if not self.values[DISTANCE] < level:
            return False
        awaited = ~self.counted & (self.streaks[ABSENCES] <= self.usual[ABSENCES])
        return bool((self.last_errors[awaited] ** 2 < level * (2 * len(awaited)) ** 0.5 + len(awaited)).all())

    def points_elsewhere(self, sensor: int) -> bool:
        """Whether the residuals of the other sensors make most of the distance, and an alarm by themselves."""
        column, total = self.whitener[:, sensor], float(self.white @ self.white)
        others, m = total - float(column @ self.white) ** 2 / float(column @ column), len(column)
        return bool(others > total / 2 and (others - m) / (2 * m) ** 0.5 > self.bars[DISTANCE])

    def forget(self) -> None:
        """Start the cumulative tests afresh."""
        for array in (self.values, self.averages, self.score, self.peak):
            array.fill(0.0)


@jit
def _test_innovations(w: Any, f: Any, outlying: float) -> None:
    whitened, used, averages, values = f.whitened, f.used, w.averages, w.values
    count, standing, instant, clipped, shift, slow_shift, worst = 0, 0, 0.0, 0.0, 0.0, 0.0, 0.0
    for j in range(len(used)):
        if used[j]:
            value = min(max(whitened[j], -_CLIP), _CLIP)
            averages[0, j] += _SHIFT * (value - averages[0, j])
            averages[1, j] += _SLOW_SHIFT * (value - averages[1, j])
            averages[2, j] += _SENSOR_SCATTER * (value * value - 1.0 - averages[2, j])
            count += 1
            instant += whitened[j] ** 2 - 1.0
            clipped += value * value - 1.0
        # A slow sensor's averages stand between its readings.
        if used[j] or (not w.fresh[j] and f.usable[j] and w.streaks[ABSENCES, j] <= w.usual[ABSENCES, j]):
            standing += 1
            shift += averages[0, j] ** 2 * (2.0 - _SHIFT) / _SHIFT - 1.0
            slow_shift += averages[1, j] ** 2 * (2.0 - _SLOW_SHIFT) / _SLOW_SHIFT - 1.0
            worst = max(worst, averages[2, j])
    unit, standing_unit = 1.0 / np.sqrt(2.0 * max(count, 1)), 1.0 / np.sqrt(2.0 * max(standing, 1))
    values[0], values[1], values[2] = (
        (instant + outlying) * unit,
        shift * standing_unit,
        slow_shift * standing_unit,
    )
    values[3] += _SCATTER * (clipped * unit / np.sqrt(_SCATTER / (2.0 - _SCATTER)) - values[3])
    values[4] = worst / np.sqrt(2.0 * _SENSOR_SCATTER / (2.0 - _SENSOR_SCATTER))


@jit
def observe(w: Any, f: Any, g: Any, witness: Any, b: Any) -> int:
    """Update everything after a step of the filter ``f`` with the gate ``g``, testing the innovations of ``witness``.

    Return 1 if anything needs attention.
    """
    for j in range(len(f.readings)):
        w.pending[j] = g.outliers[j] > 0 and f.usable[j]
    w.empty[0], outlying = count_readings(w, f), 0.0
    count_commands(w, f, g)
    for j in range(len(f.readings)):
        if w.fresh[j] or not f.usable[j]:  # an outlier stands until its sensor is read again
            doubted = w.pending[j] or f.verdicts[j] == FROZEN
            w.outliers[j] = (f.innovations[j] / f.deviations[j]) ** 2 if doubted else 0.0
        outlying += w.outliers[j]
        w.cleaned[j] = f.readings[j] if f.used[j] else f.outputs[j]
    _test_innovations(w, witness, outlying)
    run_shadows(w, f)
    w.values[DISTANCE] = distance(w, f, w.values[DISTANCE])
    describe_residuals(w)
    score = 0.0
    for t in range(len(w.values)):
        score = max(score, w.values[t] / w.bars[t])
    w.score[0] = score
    return int(score > 1.0 or b.status[0] > 1.0 or w.stale[0] or w.empty[0] or w.blind[0] > 0)
