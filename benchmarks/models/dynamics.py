"""How often the intervals of gains, time constants and dead times hold the truth, and what they cost."""

import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr
from scipy import signal
from scipy.optimize import curve_fit

from benchmarks._table import Table
from lumen_id import Workers, dynamics, fit
from lumen_id.datasets import make_run
from lumen_id.engine import Engine
from lumen_id.models import to_control

KINDS = ("one lag", "two lags", "resonance")
_FINER = 10  # the plant's steps in a sample


def _simulate(u: np.ndarray, figures: dict[str, float]) -> np.ndarray:
    if "damping" in figures:
        frequency = figures["natural_frequency"]
        denominator = [frequency**-2, 2 * figures["damping"] / frequency, 1]
    else:
        denominator = np.polymul([figures["time_constant"], 1], [figures.get("second_time_constant", 0), 1])
    numerator, denominator, _ = signal.cont2discrete(([figures["static_gain"]], denominator), 1 / _FINER)
    fine = signal.lfilter(numerator[0], denominator, np.repeat(u - u[0], _FINER))
    return np.interp(np.arange(len(u)) - figures["dead_time"], np.arange(len(fine)) / _FINER, fine)


def plant(seed: int, samples: int = 600) -> tuple[xr.Dataset, dict[str, float]]:
    """A run at 1 Hz of a plant of one of the `KINDS`, and its true figures."""
    random = np.random.default_rng(seed)
    slow, ratio, damping, dead_time = random.uniform([5, 0.3, 0.2, 1], [12, 0.5, 0.6, 8])
    truth = {"static_gain": 2.0, "dead_time": dead_time} | [
        {"time_constant": slow},
        {"time_constant": slow, "second_time_constant": ratio * slow},
        {"natural_frequency": 2 / slow, "damping": damping},
    ][seed % len(KINDS)]
    u = np.repeat(random.normal(size=samples // 12), 12)
    y = _simulate(u, truth)
    return make_run(np.arange(len(u)), {"u": u, "y": y + 0.05 * y.std() * random.normal(size=len(u))}), truth


def default_figures(run: xr.Dataset, names: list[str]) -> np.ndarray:
    """A row for each name: its value and the ends of its interval, from a default fit."""
    found = dynamics(fit(run, inputs="u", outputs="y", workers=Workers(1)))
    return np.array([[found[name + end].item() for end in ("", "_low", "_high")] for name in names])


def _told_figures(run: xr.Dataset, truth: dict[str, float]) -> np.ndarray:
    def model(u: np.ndarray, *values: float) -> np.ndarray:
        return _simulate(u, dict(zip(truth, values, strict=True)))

    values, covariance = curve_fit(model, run["u"].values, run["y"].values, list(truth.values()))
    return values[:, None] + np.outer(1.96 * np.sqrt(covariance.diagonal()), [0, -1, 1])


def _coverage(seeds: range) -> Iterator[list[object]]:
    results = defaultdict(list)
    for seed in seeds:
        run, truth = plant(seed)
        both = np.stack([default_figures(run, list(truth)), _told_figures(run, truth)], axis=1)
        for (name, true), figures in zip(truth.items(), both, strict=True):
            results[name].append(figures - true if name == "dead_time" else 100 * (figures / true - 1))
    for name, rows in results.items():
        _, low, high = np.transpose(rows)
        covered, widths = np.mean((low <= 0) & (high >= 0), axis=1), np.nanmedian(high - low, axis=1) / 2
        unit = "s" if name == "dead_time" else "%"
        cells = [
            (f"{100 * share:.0f}", f"{width:.2g} {unit}")
            for share, width in zip(covered, widths, strict=True)
        ]
        yield [name.replace("_", " "), len(rows), int(np.isnan(low[0]).sum()), *cells[0], *cells[1]]


def _speed() -> list[object]:
    import control

    engine = Engine(envelope="public", outputs=["p_cc", "r_of"])
    found, system = dynamics(engine), to_control(engine)

    def peer() -> None:
        control.step_response(system, found["time"].values[-1])
        control.frequency_response(system, found["frequency"].values)

    seconds = []
    for work in (lambda: dynamics(engine), peer):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    return [found["form"].size, *seconds, seconds[0] / seconds[1]]


def run(data: Path) -> list[Table]:
    return [
        Table(
            "Intervals of gains, time constants and dead times",
            "A default fit and `dynamics` on generated linear plants: one lag, two lags or a resonance, with a dead "
            "time of 1 to 8 samples, 600 samples and 5 % white noise. A figure that is not given counts as missed. "
            "The told fit is least squares on the plant's own equations, started at the truth.",
            [
                "Figure",
                "Plants",
                "Not given",
                "In the 95 % interval (%)",
                "Median half width",
                "Told fit: in the interval (%)",
                "Told fit: half width",
            ],
            list(_coverage(range(1000, 1060))),
        ),
        Table(
            "The time of `dynamics`",
            "CPU time on the built-in engine. python-control computes only the step and frequency responses.",
            ["Pairs", "`dynamics` (s)", "python-control (s)", "Ratio"],
            [_speed()],
        ),
    ]
