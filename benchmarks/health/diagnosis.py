"""Fault diagnosis on outside data, beside classifiers on raw signals and PCA monitoring."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.signal import lfilter
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lumen_id
from benchmarks._table import Table
from benchmarks.health._pca import Pca
from lumen_id.datasets import Runs, channel_matrix, make_run
from lumen_id.datasets._run import HEALTHY
from lumen_id.diagnosis import Diagnoser, diagnose_runs, fit_diagnoser

SEEDS = 5


def run(data: Path) -> list[Table]:
    return [outside_engine(data / "outside-engine/faults"), tennessee_eastman(data / "tennessee-eastman")]


def outside_engine(folder: Path) -> Table:
    train, test = lumen_id.read(folder / "train"), lumen_id.read(folder / "test")
    healthy = [run for run in train if (run["fault"] == HEALTHY).all()]
    diagnosers = {
        "`fit-diagnoser --label fault`": fit_diagnoser(train, label="fault"),
    }
    for seed in range(SEEDS):
        name = f"`fit-diagnoser`, the {len(healthy)} healthy runs only, seed {seed}"
        diagnosers[name] = fit_diagnoser(healthy, seed=seed)
    rows = [(name, *figures(test, answers(diagnoser, test))) for name, diagnoser in diagnosers.items()]
    pca = Pca(healthy)
    rows.append(
        ("PCA, the same runs", *figures(test, [np.where(pca.alarms(r), "unknown", HEALTHY) for r in test]))
    )
    peers = {
        "MLP on raw signals": make_pipeline(
            StandardScaler(), MLPClassifier((128, 64), early_stopping=True, random_state=0)
        ),
        "Extra trees on raw signals": ExtraTreesClassifier(100, min_samples_leaf=2, random_state=0),
    }
    table, labels = (
        np.vstack([smoothed(run) for run in train]),
        np.concatenate([run["fault"] for run in train]),
    )
    for name, peer in peers.items():
        peer.fit(table[::2], np.unique(labels, return_inverse=True)[1][::2])
        rows.append((name, *figures(test, [np.unique(labels)[peer.predict(smoothed(run))] for run in test])))
    return Table(
        "Faults of the outside engine",
        "Default settings, 68 training and 36 test runs, 14 kinds of fault. Shares are of samples, and the "
        "score is the mean of 1 − false alarms, detected and named. Without labels only sensor and valve "
        "faults have names, so the last column counts their detected samples that are named rightly. An undecided "
        "sample has no alarm. PCA is as for the [real rigs](#real-rigs). The classifiers see "
        "every signal, raw and smoothed over 0.25, 1 and 4 s.",
        [
            "Method",
            "Score",
            "False alarms, %",
            "Detected, %",
            "Named, %",
            "Median delay, s",
            "Sensor and valve faults named, %",
        ],
        rows,
    )


def answers(diagnoser: Diagnoser, runs: Runs) -> list[np.ndarray]:
    return [
        np.where(result["alarm"], result["fault"], HEALTHY)
        for result in diagnose_runs(diagnoser, [run.drop_vars("fault") for run in runs])
    ]


def smoothed(run: xr.Dataset) -> np.ndarray:
    values = channel_matrix(run, [str(name) for name in run.data_vars if name != "fault"])
    means = [values[0] + lfilter([a], [1, a - 1], values - values[0], axis=0) for a in (0.2, 0.05, 0.0125)]
    return np.hstack([values, *means])


def figures(runs: Runs, found: Sequence[np.ndarray]) -> tuple[object, ...]:
    truths = [run["fault"].to_numpy() for run in runs]
    truth, answer = np.concatenate(truths), np.concatenate(found)
    faulty, alarm = truth != HEALTHY, answer != HEALTHY
    false, detected, named = (
        alarm[~faulty].mean(),
        alarm[faulty].mean(),
        (answer == truth)[faulty & alarm].mean(),
    )
    pairs = list(zip(truths, found, strict=True))
    delays = [0.05 * np.r_[f[t != HEALTHY] != HEALTHY, True].argmax() for t, f in pairs if t[-1] != HEALTHY]
    ends = (answer == truth)[alarm & [name.startswith(("sensor_", "stuck_")) for name in truth]]
    shares = (100 * float(share) for share in (false, detected, named))
    return (
        f"{(1 - false + detected + named) / 3:.3f}",
        *shares,
        float(np.median(delays)),
        100 * float(np.mean(ends)),
    )


def tennessee_eastman(folder: Path) -> Table:
    def as_run(values: np.ndarray, name: str) -> xr.Dataset:
        channels = {f"v{column + 1}": values[:, column] for column in range(values.shape[1])}
        return make_run(180.0 * np.arange(len(values)), channels, name=name)

    train = np.loadtxt(folder / "d00.dat").T
    tests = [np.loadtxt(folder / f"d{number:02d}_te.dat") for number in range(22)]
    results = diagnose_runs(
        fit_diagnoser(as_run(train, "d00")), [as_run(t, f"d{n}") for n, t in enumerate(tests)]
    )
    scores = {"`fit-diagnoser`, `diagnose`": [result["score"].to_numpy() for result in results]}
    _, singular, axes = np.linalg.svd((train - train.mean(axis=0)) / train.std(axis=0), full_matrices=False)
    projected = [(test - train.mean(axis=0)) / train.std(axis=0) @ axes.T for test in tests]
    scores["PCA, T², 11 components"] = [np.sum((p[:, :11] / singular[:11]) ** 2, axis=1) for p in projected]
    scores["PCA, Q, 11 components"] = [np.sum(p[:, 11:] ** 2, axis=1) for p in projected]
    scores["PCA, T², all components"] = [np.sum((p / singular) ** 2, axis=1) for p in projected]

    def row(name: str, series: list[np.ndarray], threshold: float) -> tuple[object, ...]:
        missed = np.array([np.mean(score[160:] <= threshold) for score in series[1:]])
        return (
            name,
            float(missed.mean()),
            float(np.delete(missed, [2, 8, 14]).mean()),
            float(np.mean(series[0] > threshold)),
        )

    rows = [row(name, series, np.sort(series[0])[-10]) for name, series in scores.items()]
    rows.insert(1, row("The same, at its own alarm level", next(iter(scores.values())), 1.0))
    return Table(
        "Tennessee Eastman",
        "Downs and Vogel's process, with Russell, Chiang and Braatz's data. Fitted on `d00` with default "
        "settings and no inputs. The threshold is the tenth highest score on `d00_te`. Faults 3, 9 and 15 "
        "are nearly invisible.",
        ["Method", "Missed, mean of 21 faults", "Without 3, 9 and 15", "False alarms on `d00_te`"],
        rows,
    )
