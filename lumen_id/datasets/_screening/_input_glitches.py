"""Glitches in a logged command: brief excursions to which the plant did not respond."""

import numpy as np
from scipy.ndimage import median_filter

from lumen_id.datasets._run import stretches_of
from lumen_id.datasets._screening._arx import (
    ABRUPT,
    FEW,
    INPUT_LAGS,
    LEFTOVER,
    LONGEST,
    PAD,
    ROWS,
    THRESHOLD,
    UNRESOLVED,
    Arx,
    Stretches,
    fit_arx,
    robust_std,
    usual_range,
)

_FAR = 5.0  # times its usual range: an input that is further off is suspect, whatever its shape


def input_glitches(inputs: np.ndarray, sensors: list[np.ndarray], stretches: Stretches) -> np.ndarray:
    """Which values of ``inputs`` are brief excursions that the sensors show to have never reached the plant."""
    rows, found = stretches.rows, np.zeros(inputs.shape, bool)
    extended = stretches.each_extended(inputs)
    excursions = np.array([_excursions(signal, rows) for signal in extended])
    suspect = np.count_nonzero(excursions, axis=0) > 0
    if not suspect.any():
        return found
    smooth = extended - excursions
    after = np.convolve(suspect, np.ones(INPUT_LAGS))[: len(suspect)] > 0
    fits = []
    for values in sensors:
        usable = ~np.isnan(values) & ~after[rows]
        usable = usable if usable.sum() >= 2 * PAD else ~np.isnan(values)
        if usable.sum() >= 2 * PAD:
            fits.append(fit_arx(stretches.extended(values), smooth, rows[usable]))
    real, at_end = (np.isin(np.arange(len(suspect)), some) for some in (rows, stretches.ends))
    for i, excursion in enumerate(excursions):
        low, high = smooth[i].min(), smooth[i].max()
        beyond = np.abs(extended[i] - (low + high) / 2) - (high - low) / 2
        marks = np.zeros(len(excursion), bool)
        moves = float(np.sum(np.diff(smooth[i])[rows] ** 2)) * min(1.0, ROWS / len(rows))
        for first, end in stretches_of((excursion != 0) & real):
            steps = np.abs(np.diff(extended[i, first - 4 : end + 4]))
            far = beyond[first:end].max() > _FAR * (high - low) > 0
            if not far and min(steps[3], steps[-4]) < 3 * max(np.median(steps[:3]), np.median(steps[-3:])):
                continue  # it is reached and left at the input's own pace
            unusual = beyond[first:end] > ABRUPT * (high - low)
            # A plant that saturates answers a real pulse only in part, so a usual value needs no answer at all.
            share = 0.5 if unusual.any() else 0.0 if at_end[first:end].any() else LEFTOVER
            quiet = all(
                np.mean(a.residuals[first : end + INPUT_LAGS] ** 2) < 4 * a.deviation**2 for a in fits
            )
            if (far and fits and quiet) or _unanswered(fits, i, first, excursion[first:end], share, moves):
                marks[first:end] = unusual if unusual.any() else True
        found[i] = marks[rows]
    return found


def _unanswered(
    fits: list[Arx], i: int, first: int, excursion: np.ndarray, share: float, moves: float
) -> bool:
    """Whether input ``i``'s excursion calls for a clear response, of which less than ``share`` came.

    ``moves`` is the sum of the input's other squared steps. If those are small, the fits show nothing of it.
    """
    came = predicted = seen = 0.0
    for arx in fits:
        response = np.convolve(excursion, arx.numerators[i]) / arx.deviation
        residuals = arx.residuals[first : first + len(response)] / arx.deviation
        came += float(response @ residuals)
        predicted += float(response @ response)
        seen += float(residuals @ residuals) - 2 * len(residuals)
    by_chance = 2 * INPUT_LAGS * len(fits) * float(excursion @ excursion) / (moves + 1e-300)
    return predicted > max(THRESHOLD**2, seen, 5 * by_chance) and abs(came) < share * predicted


def _excursions(signal: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How far an input leaps from its running median where that is rare for it, and elsewhere 0."""
    away = signal - median_filter(signal, 2 * UNRESOLVED + 1, mode="nearest")
    size = max(THRESHOLD * robust_std(away[rows]), FEW * usual_range(signal[rows]))
    rare = np.abs(away) > size
    away *= rare if rare[rows].mean() <= FEW else False
    # A longer leap counts only if it also leaves the range that the input otherwise keeps to.
    usual = median_filter(signal, 2 * LONGEST + 1, mode="nearest")
    beyond = np.abs(signal - (usual.min() + usual.max()) / 2) > (0.5 + ABRUPT) * np.ptp(usual)
    away = np.where(beyond, signal - usual, away) if beyond[rows].mean() <= FEW else away
    # And one of any length, if it is far from nearly all other values.
    offset, spread = signal - np.median(signal[rows]), usual_range(signal[rows])
    return np.where(np.abs(offset - away) > _FAR * spread, offset, away) if spread else away
