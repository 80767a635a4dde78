"""Remaining life on NASA's C-MAPSS FD001, against scikit-learn regressors and published results."""

from pathlib import Path

import numpy as np
import xarray as xr
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor

from benchmarks._table import Table, best_time
from lumen_id.datasets import channel_matrix, make_run
from lumen_id.estimators import RemainingLife, fit_fleet

CAP = 125
SENSORS = [f"s{number}" for number in range(1, 22)]


def run(data: Path) -> list[Table]:
    folder = data / "turbofan"
    train, test = (_units(folder / f"{part}_FD001.txt") for part in ("train", "test"))
    truth = np.loadtxt(folder / "RUL_FD001.txt")
    capped = np.minimum(truth, CAP)

    fleet = fit_fleet(train)
    lives = [fleet.remaining_life(unit) for unit in test]
    predicted = np.array([life.mean(cap=CAP) for life in lives])
    seconds = best_time(lambda: fit_fleet(train), 2)
    rows: list[list[object]] = [
        ["lumen_id `fit_fleet`", _rms(predicted - capped), _rms(predicted - truth), seconds],
    ]
    table = np.concatenate([_features(unit) for unit in train])
    target = np.concatenate([np.minimum(unit["time"].values[::-1] - 1, CAP) for unit in train])
    last = np.array([_features(unit)[-1] for unit in test])
    peers = {
        "Extra trees": ExtraTreesRegressor(100, min_samples_leaf=5, max_features=0.3, random_state=0),
        "Gradient boosting": HistGradientBoostingRegressor(min_samples_leaf=100, random_state=0),
    }
    for name, peer in peers.items():
        seconds = best_time(lambda peer=peer: peer.fit(table, target), 1)
        rows.append([name, _rms(peer.predict(last) - capped), _rms(peer.predict(last) - truth), seconds])
    rows += [["Deep LSTM (published)", "16.14", "", ""], ["Best published that we found", "10.97", "", ""]]
    accuracy = Table(
        "C-MAPSS FD001: error",
        "NASA's turbofan set (Saxena and Goebel): 100 training units run to failure, and 100 test units, "
        f"each predicted at its last cycle. RMS error in cycles, with predictions capped at {CAP}. lumen_id "
        "has its defaults and all 21 sensors. The scikit-learn peers see the age, and each sensor's smoothed "
        "value, change since the start and recent slope. Published figures are quoted second-hand.",
        ["Method", f"Truth capped at {CAP}", "Truth not capped", "Fit (s)"],
        rows,
    )
    whole = Table(
        "C-MAPSS FD001: the distribution",
        "Nothing is capped here. On 100 units, chance alone moves a coverage of 90 % by 3 points. So the "
        "second row predicts each training unit at five random points, 7 to 147 cycles before its end, from "
        "a fleet of the other four fifths.",
        ["Units", "Predictions", "90 % intervals that cover (%)", "Median width", "RMS error of the median"],
        [["Test", *_spread(lives, truth)], ["Training, held out", *_spread(*_cross_validate(train))]],
    )
    return [accuracy, whole]


def _cross_validate(units: list[xr.Dataset]) -> tuple[list[RemainingLife], np.ndarray]:
    random, lives, truth = np.random.default_rng(0), [], []
    for fold in range(5):
        fleet = fit_fleet([unit for place, unit in enumerate(units) if place % 5 != fold])
        for unit in units[fold::5]:
            for left in random.integers(7, min(148, unit.sizes["time"] - 30), 5):
                lives.append(fleet.remaining_life(unit.isel(time=slice(-left))))
                truth.append(left)
    return lives, np.array(truth)


def _spread(lives: list[RemainingLife], truth: np.ndarray) -> list[object]:
    low, median, high = np.transpose([[life.quantile(q) for q in (0.05, 0.5, 0.95)] for life in lives])
    covered = (low <= truth) & (truth <= high)
    return [len(lives), 100 * float(covered.mean()), float(np.median(high - low)), _rms(median - truth)]


def _units(path: Path) -> list[xr.Dataset]:
    table = np.loadtxt(path)
    units = np.split(table, np.flatnonzero(np.diff(table[:, 0])) + 1)
    return [
        make_run(rows[:, 1], dict(zip(SENSORS, rows[:, 5:].T, strict=True)), name=f"unit{rows[0, 0]:.0f}")
        for rows in units
    ]


def _features(unit: xr.Dataset) -> np.ndarray:
    frame = xr.DataArray(channel_matrix(unit, SENSORS)).to_pandas()
    fast, slow, start = frame.ewm(span=15).mean(), frame.ewm(span=50).mean(), frame[:20].mean()
    return np.column_stack([unit["time"], fast, fast - start, slow - start, fast - slow])


def _rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))
