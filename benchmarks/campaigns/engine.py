"""The built-in engine: speed, scaling, integration error, and how well the calibration repeats."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium
import loky
import numpy as np

from benchmarks._cost import PROGRAM
from benchmarks._table import Table, best_time
from lumen_id import Workers, read
from lumen_id.engine import (
    Campaign,
    Engine,
    calibrate,
    compare_with_published,
    engine_task,
    make_env,
    make_vector_env,
    simulate,
    write_campaign,
)

_STEPS = 600
_FIRST_USE = (
    "from lumen_id.engine import *; simulate('excitation'); simulate(case=2); make_env(2).reset(seed=0)"
)


def run(data: Path) -> list[Table]:
    return [_stepping(), _campaigns(), _accuracy(), _calibration()]


def _processor_time(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, timer=time.process_time, repeat=5, number=1))


def _episode_time(env: gymnasium.Env | gymnasium.vector.VectorEnv, steps: int) -> float:
    """Seconds for a reset and some steps, with actions that move at every step."""
    _, info = env.reset(seed=0)
    centre = info.get("commands", np.zeros(env.action_space.shape, np.float32))
    actions = centre + np.random.default_rng(0).normal(0, 0.005, (steps, *centre.shape)).astype(centre.dtype)

    def episode() -> None:
        env.reset(seed=0)
        for action in actions:
            env.step(action)

    return _processor_time(episode)


def _stepping() -> Table:
    pendulum = 200 / _episode_time(gymnasium.make("Pendulum-v1"), 200)
    engine = Engine()
    commands = np.random.default_rng(0).normal(engine.ports.commands.array("nominal"), 0.005, (50_000, 2))
    rates = {
        "Gymnasium's Pendulum-v1, for scale": pendulum,
        "gymnasium.make, case 3": _STEPS / _episode_time(gymnasium.make("lumen_id/Case3-v0"), _STEPS),
        "make_env, case 3": _STEPS / _episode_time(make_env(3), _STEPS),
        **{
            f"make_vector_env, case {case}, 256 environments": 256
            * _STEPS
            / _episode_time(make_vector_env(case, 256), _STEPS)
            for case in (2, 3, 7)
        },
        "Engine.simulate": len(commands) / _processor_time(lambda: engine.simulate(commands)),
    }
    return Table(
        "Engine steps",
        "One core, two valves, 30 s episodes with their resets, both valves moving at every step. "
        "Processor time, best of 5.",
        ("Path", "Steps a second", "Times real time", "Ratio to Pendulum"),
        [(path, rate, rate * engine.ports.dt, rate / pendulum) for path, rate in rates.items()],
    )


def _first_use(cache: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", _FIRST_USE], check=True, env=os.environ | {"NUMBA_CACHE_DIR": cache}
    )
    return time.perf_counter() - start


def _campaigns() -> Table:
    rows: list[tuple[str, float, object]] = []
    with tempfile.TemporaryDirectory() as folder:
        rows += [
            (f"{which} start: import, a run of each kind, a reset", _first_use(f"{folder}/cache"), "")
            for which in ("First", "Second")
        ]

        def store(runs: int, count: int, name: str) -> float:
            campaign = Campaign(campaign="excitation", runs=runs)
            return best_time(lambda: write_campaign(Path(folder, name), campaign, workers=Workers(count)), 1)

        store(1, 1, "runs.nc")
        hundred, alone = store(100, 1, "runs.nc"), store(1000, 1, "runs.nc")
        loky.get_reusable_executor(reuse=True).shutdown()  # an earlier topic may have left workers running
        starting, started = store(1000, 2, "runs.nc"), store(1000, 2, "runs.nc")
        parts = [store(1000, count, f"parts-{count}") for count in (1, 2)]
        line = [
            *PROGRAM,
            "simulate",
            "--campaign",
            "excitation",
            "--runs",
            "1000",
            "--out",
            f"{folder}/runs.nc",
        ]
        typed = [
            best_time(
                partial(subprocess.run, [*line, "--workers", count], check=True, capture_output=True), 1
            )
            for count in "12"
        ]
        rows += [
            ("100 runs to one file, 1 worker", hundred, ""),
            ("1,000 runs to one file, 1 worker", alone, ""),
            ("The same, 2 workers that have yet to start", starting, alone / starting),
            ("The same, 2 running workers", started, alone / started),
            ("1,000 runs to a folder of parts, 1 worker", parts[0], ""),
            ("The same, 2 running workers", parts[1], parts[0] / parts[1]),
            ("1,000 runs to one file, as a command in a new process, 1 worker", typed[0], ""),
            ("The same, 2 workers", typed[1], typed[0] / typed[1]),
            ("Opening the file of 1,000 runs", best_time(lambda: read(Path(folder, "runs.nc")), 1), ""),
        ]
    return Table(
        "Campaigns",
        "One-minute excitation runs, simulated and stored. Wall time of one call. The first start compiles.",
        ("Job", "Seconds", "Speed-up"),
        rows,
    )


def _accuracy() -> Table:
    rows = []
    for envelope, valves, substeps in ("public", 2, 3), ("full", 2, 3), ("full", 5, 4), ("full", 6, 4):
        coarse, fine = (
            Engine(envelope=envelope, valves=valves, substeps=n) for n in (substeps, 2 * substeps)
        )
        limits = engine_task(envelope=envelope, valves=valves).enforced
        campaigns = [
            simulate(kind, runs=100, envelope=envelope, valves=valves)
            for kind in ("excitation", "health", "faults")
        ]
        tests = [
            np.column_stack([run[name] for name in coarse.ports.commands.names]) for run in campaigns[0][:20]
        ]
        change = max(
            np.abs(coarse.simulate(commands) / fine.simulate(commands) - 1).max() for commands in tests
        )
        broken = [
            sum(
                any(limit.margin(run[f"{limit.name}_true"].values).min() < 0 for limit in limits)
                for run in runs
            )
            for runs in campaigns
        ]
        rows.append((f"{envelope}, {valves} valves", 100 * change, *broken))
    return Table(
        "Integration error and limits",
        "The largest change of any output when the integration step is halved, over 20 excitation runs. "
        "Then, of 100 runs in each campaign, how many break an enforced limit at any sample.",
        ("Engine", "Largest change, %", "Excitation", "Health", "Faults"),
        rows,
    )


def _calibration() -> Table:
    start = time.perf_counter()
    again = calibrate()
    seconds = time.perf_counter() - start
    rows = []
    for name, calibration, taken in ("Shipped", None, ""), ("Fitted again", again, seconds):
        promised = [figure for figure in compare_with_published(calibration) if figure.tolerance]
        worst = max(abs(figure.ours - figure.published) / (figure.tolerance or 1) for figure in promised)
        rows.append(
            (name, f"{sum(bool(figure.met) for figure in promised)} of {len(promised)}", worst, taken)
        )
    return Table(
        "Calibration",
        "DLR's two operating points, and the gains, overshoot and settling times of TFV and TOV. "
        "The fit aims at these figures, so they show no predictive skill. See [the model card](engine.md).",
        ("Parameters", "Within tolerance", "Worst miss over its tolerance", "Seconds"),
        rows,
    )
