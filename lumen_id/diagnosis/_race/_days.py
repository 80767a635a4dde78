"""How a rig differs from day to day, beyond what a few healthy runs show.

Readings move with their calibration and the weather, noise comes and goes, and some sensors drift, as the
temperature of a rig that warms up does.
"""

import numpy as np
from scipy.ndimage import uniform_filter1d

from lumen_id.diagnosis._averaging import block_means
from lumen_id.diagnosis._detectors._regression import InputRegression, Regression
from lumen_id.diagnosis._panel._panel import widest_drift
from lumen_id.diagnosis._race._cross_fit import HeldOut
from lumen_id.diagnosis._race._limits import Allowances, degrees_of_freedom

# The standard deviation of a sensor's error: a share of the reading, or if that is less, of its variation.
_ERROR_OF_READING, _ERROR_OF_VARIATION = 0.005, 0.1
# That allows a steady sensor next to nothing, so a run may also begin with an offset. Its standard deviation is a
# margin on that of the runs' means, within these shares of the reading, less how much the sensor moves in a run.
_OFFSET_MARGIN, _OFFSET_OF_READING = 1.5, (0.01, 0.03)
_NOISE = 0.25  # the relative standard deviation of the level of noise
_FEW_RUNS = 4  # with more, those variances fall in proportion, since the runs begin to show them
# A drifting sensor has an independent value in no fewer than so many steps, and within these bounds in all.
_STEPS_PER_VALUE, _DEGREES = 128, (12.0, 30.0)
_SMOOTHING, _SPAN = 16, 64  # steps over which its noise is averaged out, and its drift measured
# The least standard deviation, in its own, of its means over that span and of what other signals leave of it.
_SLOW = 0.5
_RATE_MARGIN = 2.0  # on the highest healthy rate of drift
# It may drift this many standard deviations from its usual reading. With no more than so many degrees of freedom,
# or from so few runs, that deviation says little, and it may go as far as `widest_drift`.
_FURTHEST, _FEWEST_DEGREES, _FEWEST_RUNS = 10.0, 6.0, 2


def between_days(
    held: HeldOut, centre: np.ndarray, deviations: np.ndarray, drifting: np.ndarray
) -> Allowances:
    """Those of the sensors, in their standard ``deviations``."""
    p, size = len(held.signals.inputs), np.abs(centre) / deviations
    runs = [np.ma.masked_invalid(run[:, p:]) / deviations for run in held.runs]
    means = np.ma.array([run.mean(axis=0) for run in runs])
    within = np.ma.concatenate([run - mean for run, mean in zip(runs, means, strict=True)])
    moves = _smoothed(within).std(axis=0)
    shown = _OFFSET_MARGIN * means.std(axis=0).filled(0.0) * _unexplained(held, InputRegression)
    offsets = np.maximum(np.clip(shown, *np.outer(_OFFSET_OF_READING, size)) - moves, 0.0)
    errors = np.minimum(_ERROR_OF_READING * size, _ERROR_OF_VARIATION)
    unseen = min(_FEW_RUNS / len(held.runs), 1.0) ** 0.5
    return Allowances(unseen * errors, np.maximum(unseen * offsets, drifting), unseen * _NOISE)


def describe_drift(held: HeldOut) -> np.ndarray:
    """`Panel.drifts`.

    A sensor drifts if the healthy data hold few independent values of it, and the other signals do not explain
    them. If they hold hardly any, its level at the start of a run is unknown, even if it moves with other sensors.
    """
    p = len(held.signals.inputs)
    readings = np.ma.masked_invalid(np.concatenate(held.runs)[:, p:])
    centre, deviations = readings.mean(axis=0).filled(0.0), readings.std(axis=0).filled(0.0)
    standard = ((readings - centre) / deviations).filled(0.0)
    (degrees,) = degrees_of_freedom(_smoothed(standard)[:, None])
    span = max(min(_SPAN, max(map(len, held.runs)) // 2), 1)
    slow = (block_means(standard, span).std(axis=0) > _SLOW) & _unexplained(held, InputRegression)
    few = degrees <= np.clip(len(standard) / _STEPS_PER_VALUE, *_DEGREES)
    alone = slow & few & _unexplained(held, Regression)
    unknown = (slow & (degrees <= _FEWEST_DEGREES)) | (alone & (len(held.runs) <= _FEWEST_RUNS))
    changes = [np.diff(block_means(run[:, p:], span), axis=0) for run in held.runs if len(run) >= span]
    rates = _RATE_MARGIN * np.nan_to_num(np.abs(np.concatenate(changes))).max(axis=0, initial=0.0) / span
    furthest = np.where(unknown, widest_drift(centre, deviations), _FURTHEST * deviations)
    described = [readings.min(axis=0), readings.max(axis=0), rates * alone, furthest]
    return np.where((alone | unknown) & bool(held.detectors), described, [[-np.inf], [np.inf], [0.0], [0.0]])


def _smoothed(values: np.ndarray) -> np.ndarray:
    return uniform_filter1d(np.ma.filled(values, 0.0), _SMOOTHING, axis=0)


def _unexplained(held: HeldOut, kind: type[Regression]) -> np.ndarray:
    """The sensors of which this regression leaves much on held-out data, or all if it is not in the race."""
    for number, detector in enumerate(held.detectors.values()):
        if type(detector) is kind:  # its residuals are in standard deviations
            errors = np.ma.masked_invalid(np.concatenate(held.residuals)[:, held.owners == number])
            return np.sqrt((errors**2).mean(axis=0).filled(0.0)) > _SLOW
    return np.ones(len(held.signals.outputs), bool)
