"""Fine-tuning on a changed engine, and fitting from closed-loop runs."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks._table import Table
from lumen_id import adapt, fit, predict
from lumen_id.datasets import Runs, make_run
from lumen_id.engine import case_logs, simulate
from lumen_id.models import Model

INPUTS, OUTPUTS = ["u_tfv", "u_tov"], ["p_cc", "r_of"]
FACTORS = ["eta_ft", "eta_ot", "wall_heat"]


def _error(model: Model, runs: Runs) -> np.ndarray:
    shares = [
        np.abs(predict(model, run)[OUTPUTS] / run[OUTPUTS] - 1).to_dataarray().mean("time") for run in runs
    ]
    return 100 * np.mean(shares, axis=0)


def _fine_tuning(seeds: range) -> Iterator[list[object]]:
    old = fit(
        simulate("health", runs=20, seed=1, health=FACTORS),
        inputs=INPUTS,
        outputs=OUTPUTS,
        health=FACTORS,
    )
    for seed in seeds:
        minute, test = case_logs(4, seed), case_logs(4, seed, runs=4, log_seed=2, noise=0)
        start = time.perf_counter()
        adapted = adapt(old, minute)
        seconds = time.perf_counter() - start
        fresh = [
            fit(runs, inputs=INPUTS, outputs=OUTPUTS)
            for runs in (case_logs(4, seed, runs=10, log_seed=1), minute)
        ]
        before, after, long, short = (_error(model, test) for model in (old, adapted, *fresh))
        pairs = [before, after, long, short, after / long, after / short]
        yield [seed, *(f"{a:.2f} / {b:.2f}" for a, b in pairs), seconds]


GAINS = np.array([[2.0, -0.8], [1.0, 1.5]])


def _closed_loop(seed: int, samples: int = 4000) -> Runs:
    """Two coupled lags under PI control, with set-point steps and slow disturbances."""
    random, runs = np.random.default_rng(seed), []
    for _ in range(4):
        references = np.repeat(random.uniform(-1, 1, (samples // 40, 2)), 40, axis=0)
        x, disturbance, integral, rows = np.zeros(2), np.zeros(2), np.zeros(2), []
        for reference in references:
            disturbance = 0.95 * disturbance + 0.05 * random.normal(size=2)
            y = x + disturbance + 0.02 * random.normal(size=2)
            integral = integral + 0.08 * (reference - y)
            u = 0.5 * (reference - y) + integral
            x = x + [0.2, 0.1] * (GAINS @ u - x)
            rows.append([*u, *y])
        runs.append(
            make_run(np.arange(samples), dict(zip(["u_a", "u_b", "c", "d"], np.transpose(rows), strict=True)))
        )
    return Runs(runs)


def _gain_errors(seeds: range) -> Iterator[list[object]]:
    settings = {
        "default": {},
        "linear": {"family": "linear"},
        "linear, feedback ignored": {"family": "linear", "feedback": False},
    }
    for label, options in settings.items():
        models = [
            fit(_closed_loop(seed), inputs=["u_a", "u_b"], outputs=["c", "d"], **options) for seed in seeds
        ]
        errors = 100 * np.abs([model.linearize().static_gain() / GAINS - 1 for model in models])
        yield [label, errors.mean(), errors.max()]


def run(data: Path) -> list[Table]:
    return [
        Table(
            "Fine-tuning on a case 4 engine",
            "Free-run error in percent, p_cc / R_OF, on four new noise-free runs of each changed engine. The old "
            "model is a default fit to 20 minutes of the health campaign, with three factors.",
            [
                "Seed",
                "Old model",
                "Adapted on 60 s",
                "Fitted on 10 min",
                "Fitted on 60 s",
                "Adapted ÷ 10 min",
                "Adapted ÷ 60 s",
                "Time (s)",
            ],
            list(_fine_tuning(range(100, 104))),
        ),
        Table(
            "Static gains from closed-loop runs",
            "A known two-by-two plant under PI control with slow disturbances: 16,000 samples, three seeds.",
            ["Fit", "Mean error (%)", "Largest error (%)"],
            list(_gain_errors(range(3))),
        ),
    ]
