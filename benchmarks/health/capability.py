"""The capability monitor against PEDM, on our engine under feedback."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.signal import lfilter

from benchmarks._table import Table, best_time
from benchmarks.health._perceptron_pedm import PerceptronPedm
from lumen_id.control import FaultRange, RandomReferences
from lumen_id.datasets import Runs, channel_matrix
from lumen_id.diagnosis import Capability, Pedm, fit_capability, fit_pedm
from lumen_id.engine import Campaign, EngineScenario

TRAINED = RandomReferences((46.0, 3.1), (62.0, 3.7))
TRAINING_RUNS, NORMAL_RUNS, EVENT_RUNS = 40, 300, 100
WINDOW = 200  # samples scored from the start of each event
STEP_TIME = 15.0
RATES = (0.01, 0.001)
SPANS = (3, 10, 30, 100)
EVENTS = ("Turbopump loses 5 to 20 %", "Doubled noise", "Set point outside")
REFERENCES = ["p_cc_ref", "r_of_ref"]

Monitor = Capability | Pedm | PerceptronPedm


@dataclass(frozen=True)
class _Outside:
    """The trained set points, until the pressure steps to 1 to 6 bar beyond either end of their range."""

    low = (TRAINED.low[0] - 6, TRAINED.low[1])
    high = (TRAINED.high[0] + 6, TRAINED.high[1])

    def draw(self, rng: np.random.Generator, time: np.ndarray) -> np.ndarray:
        beyond, above = rng.uniform(1, 6), rng.random() < 0.5
        points = TRAINED.draw(rng, time)
        points[time >= STEP_TIME, 0] = TRAINED.high[0] + beyond if above else TRAINED.low[0] - beyond
        return points


@dataclass(frozen=True, kw_only=True)
class _Episodes(Campaign):
    references: RandomReferences | _Outside = TRAINED

    @cached_property
    def scenario(self) -> EngineScenario:
        usual = super().scenario
        return replace(usual, task=replace(usual.task, references=self.references))

    def all(self) -> Runs:
        return Runs(self.make(range(self.runs)))


def campaigns(case: int, seed: int) -> tuple[Runs, list[list[tuple[xr.Dataset, int]]]]:
    """Normal runs, and for each kind of event its runs with the sample at which it starts."""
    events = _Episodes(case=case, runs=EVENT_RUNS)
    pump = replace(events, seed=seed + 1000, faults=[FaultRange(("eta_ft", "eta_ot"), -0.2, -0.05)]).all()
    noisy = replace(events, seed=seed + 2000, noise=2.0).all()
    outside = replace(events, seed=seed + 3000, references=_Outside()).all()
    return _Episodes(case=case, runs=NORMAL_RUNS, seed=seed).all(), [
        [(run, int((run["fault"].values != "healthy").argmax())) for run in pump],
        [(run, 0) for run in noisy],
        [(run, int((run["time"].values >= STEP_TIME).argmax())) for run in outside],
    ]


def run(data: Path) -> list[Table]:
    rows: list[list[object]] = []
    costs: list[list[object]] = []
    for case, engine in ((2, "Nominal"), (3, "Scattered")):
        training, (normal, events) = _Episodes(case=case, runs=TRAINING_RUNS).all(), campaigns(case, 50_000)
        start = time.perf_counter()
        ours = fit_capability(training)
        middle = time.perf_counter()
        pedm = fit_pedm(training, inputs=ours.inputs, outputs=ours.outputs, effort="quick")
        seconds = {
            "lumen_id, no set points": middle - start,
            "PEDM, state space": time.perf_counter() - middle,
        }
        monitors: dict[str, Monitor] = {
            "lumen_id": fit_capability(training, references=REFERENCES),
            "lumen_id, no set points": ours,
            "PEDM, state space": pedm,
            "PEDM, perceptrons": PerceptronPedm(training, [*ours.inputs, *REFERENCES], ours.outputs),
        }
        scores = {name: _scores(monitor, normal, events) for name, monitor in monitors.items()}
        smoothed = [_smooth(scores[name], span) for name in monitors if "PEDM" in name for span in SPANS]
        for rate in RATES:
            results = {name: _misses(own, events, rate) for name, own in scores.items()}
            results["PEDM, smoothed"] = np.min([_misses(own, events, rate) for own in smoothed], axis=0)
            for name, misses in results.items():
                rows.append([engine, f"{100 * rate:g}", name, *(f"{a:.1f} / {b:.0f}" for a, b in misses)])
        for name, fit in seconds.items():
            flagged = 100 * float((np.concatenate(scores[name][0]) > 1).mean())
            costs.append([engine, name, flagged, fit, _step_time(monitors[name], normal[0])])
    return [
        Table(
            "Misses at equal false alarms",
            "Our engine under its PI loop, nominal or with case 3's scatter; these are not LUMEN's figures. "
            f"The monitors learn from {TRAINING_RUNS} runs of 30 s at 46 to 62 bar. Set points then step 1 "
            f"to 6 bar outside. Thresholds flag the stated share of {NORMAL_RUNS} new normal runs. Each cell "
            f"is the percent of samples missed in the first 10 s of {EVENT_RUNS} events, then the percent of "
            "events with no flag in that time. State-space PEDM is `fit_pedm` at quick effort. Perceptron "
            "PEDM has the published form, at a smaller size, and sees the set points and six past samples. "
            "Smoothed PEDM is a moving average of either's log score, whichever one and span suit each "
            "figure best in hindsight.",
            ["Engine", "False alarms (%)", "Monitor", *EVENTS],
            rows,
        ),
        Table(
            "Own thresholds and cost",
            "Each monitor with the threshold that it set itself for 0.1 %, on the same new normal runs. "
            "lumen_id is timed a sample at a time from Python, and PEDM over a whole run.",
            ["Engine", "Monitor", "Flagged (%)", "Fit (s)", "Per sample (µs)"],
            costs,
        ),
    ]


def _scores(
    monitor: Monitor, normal: Runs, events: list[list[tuple[xr.Dataset, int]]]
) -> list[list[np.ndarray]]:
    groups = [normal, *([run for run, _ in kind] for kind in events)]
    return [[monitor.assess(run)["score"].values for run in group] for group in groups]


def _misses(
    scores: list[list[np.ndarray]], events: list[list[tuple[xr.Dataset, int]]], rate: float
) -> np.ndarray:
    """For each kind of event, the percent of its samples and of its runs without a flag."""
    threshold, misses = np.quantile(np.concatenate(scores[0]), 1 - rate), []
    for group, kind in zip(scores[1:], events, strict=True):
        quiet = [values[k : k + WINDOW] <= threshold for values, (_, k) in zip(group, kind, strict=True)]
        misses.append([np.concatenate(quiet).mean(), np.mean([flags.all() for flags in quiet])])
    return 100 * np.array(misses)


def _smooth(scores: list[list[np.ndarray]], span: int) -> list[list[np.ndarray]]:
    """Moving averages of the log scores, each starting from the usual level."""
    usual, gain = np.median(np.concatenate(scores[0])), 2 / (span + 1)
    return [[lfilter([gain], [1, gain - 1], np.log(run / usual + 1e-9)) for run in group] for group in scores]


def _step_time(monitor: Monitor, run: xr.Dataset) -> float:
    if not isinstance(monitor, Capability):
        return 1e6 * best_time(lambda: monitor.assess(run)) / run.sizes["time"]
    samples = list(
        zip(*(channel_matrix(run, names) for names in (monitor.inputs, monitor.outputs)), strict=True)
    )
    update = monitor.monitor().update
    return 1e6 * best_time(lambda: [update(*sample) for sample in samples]) / len(samples)
