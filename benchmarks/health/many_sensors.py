"""The cost of fitting, tracking and diagnosing as a plant gets ten times the sensors."""

import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks._cost import command
from benchmarks._table import Table
from benchmarks.health._pca import Pca
from benchmarks.health._plants import instrumented
from lumen_id import load_diagnoser, read
from lumen_id.datasets import save_runs
from lumen_id.diagnosis import Diagnoser, Monitor, score
from lumen_id.estimators.internal import logged_signals

SENSORS, SAMPLES, HEALTHY_RUNS, TEST_RUNS = (10, 100), 1000, 6, 10
BIAS, FAST = 0.2, 1000  # the bias is ten times the noise. The rate is in Hz.
JOBS = {
    "`fit-diagnoser`": "fit-diagnoser healthy.nc --out diagnoser.nc",
    "`diagnose`": "diagnose diagnoser.nc test.nc --out out.nc",
    "`track`, with a gain for each sensor": "track model.nc test.nc --out out.nc",
    "`track --factors effectiveness`": "track model.nc test.nc --factors effectiveness --out out.nc",
}


def _seconds(line: str) -> float:
    start = time.process_time()
    command(f"{line} --workers 1")
    return time.process_time() - start


def _steps(diagnoser: Diagnoser, repeats: int) -> np.ndarray:
    """The microseconds of each `Monitor.step` through a faulty run, with each sample given so many times."""
    monitor, times = Monitor(diagnoser, dt=diagnoser.dt / repeats), []
    signals = logged_signals(diagnoser.model, read("test.nc")[0])
    for commands, readings in zip(*(part.repeat(repeats, axis=0) for part in signals), strict=True):
        start = time.perf_counter()
        monitor.step(commands, readings)
        times.append(time.perf_counter() - start)
    return 1e6 * np.array(times)


def _measured(sensors: int) -> tuple[dict[str, float], list[object]]:
    healthy = [instrumented(sensors, number, SAMPLES) for number in range(HEALTHY_RUNS)]
    test = [instrumented(sensors, 100 + number, SAMPLES, BIAS) for number in range(TEST_RUNS)]
    save_runs(healthy, "healthy.nc")
    save_runs(test, "test.nc")
    (name, line), *others = JOBS.items()
    costs = {f"{name}, s": _seconds(line)}
    (diagnoser := load_diagnoser("diagnoser.nc")).model.save("model.nc")
    for name, line in others:  # the first time compiles
        costs[f"{name}, µs a sample"] = 1e6 * min(_seconds(line) for _ in range(2)) / (TEST_RUNS * SAMPLES)
    before, after = np.split(_steps(diagnoser, 1), 2)
    costs["`Monitor.step`, healthy, µs"], costs["`Monitor.step`, in alarm, µs"] = before.mean(), after.mean()
    costs[f"`Monitor.step` on a log at {FAST:,} Hz, µs"] = _steps(
        diagnoser, round(FAST * diagnoser.dt)
    ).mean()
    scores, pca = score(diagnoser, test, label="fault"), Pca(healthy)
    peer = np.mean([np.mean(pca.alarms(run).reshape(2, -1), axis=1) for run in test], axis=0)
    shares = scores.false_alarm_rate, scores.detection_rate, scores.overall.named, *peer
    return costs, [sensors, *(100 * float(share) for share in shares)]


def run(data: Path) -> list[Table]:
    with TemporaryDirectory() as folder, chdir(folder):
        save_runs([instrumented(3, number, 300) for number in range(3)], "healthy.nc")
        _seconds(JOBS["`fit-diagnoser`"])  # to compile
        (few, many), verdicts = zip(*map(_measured, SENSORS), strict=True)
    return [
        Table(
            "Cost",
            "A generated plant with three commands and six states, at 20 Hz. The diagnoser is the default, from "
            f"{HEALTHY_RUNS} runs of {SAMPLES:,} samples, and `track` uses its model. A command's figure is its "
            f"processor time on one core, with files and without the start of Python, for {TEST_RUNS} further runs. "
            "A step's is the mean wall time. In the last row the monitor averages over each of its steps.",
            ["Job", *(f"{count} sensors" for count in SENSORS), "Factor"],
            [(name, float(few[name]), float(many[name]), float(many[name] / few[name])) for name in few],
        ),
        Table(
            "Verdicts",
            "In those runs one sensor gets a bias of ten times its noise, from halfway on. PCA is as for the "
            "[real rigs](#real-rigs).",
            ["Sensors", "False alarms, %", "Detected, %", "Named, %", "PCA: false alarms, %", "detected, %"],
            verdicts,
        ),
    ]
