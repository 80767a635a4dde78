"""Diagnosis of the built-in engine under feedback, with scattered parameters and a learned model."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import lumen_id
from benchmarks._table import Table
from benchmarks.health._pca import Pca
from lumen_id import Workers
from lumen_id.control import Fault, FaultRange
from lumen_id.diagnosis import Diagnoser, Monitor, diagnose_runs, fit_diagnoser
from lumen_id.engine import HEALTH, case_scenario, simulate
from lumen_id.estimators.internal import logged_signals
from lumen_id.models import Channels, Network

ENVELOPE = "public"
SENSORS = case_scenario(3, envelope=ENVELOPE).sensors.names
TRAINING_SEED, RUNS, HOURS = 10**6, 600, 50
SHAFTS = ({"eta_ft", "bearing_ftp", "blockage_ftp"}, {"eta_ot", "bearing_otp", "blockage_otp"})
_READINGS = [f"sensor_{name}" for name in SENSORS]
ABRUPT = {
    "weak turbine": FaultRange(("eta_ft", "eta_ot"), -0.20, -0.05),
    "bearing": FaultRange(("bearing_ftp", "bearing_otp"), 0.05, 0.25),
    "blockage": FaultRange(("blockage_ftp", "blockage_otp"), 0.05, 0.25),
    "leak": FaultRange(("leak_lng", "leak_lox"), 0.05, 0.12),
    "sensor gain": FaultRange(_READINGS, 0.05, 0.20, signed=True),
    "sensor bias": FaultRange(_READINGS, 0.05, 0.20, "bias", signed=True),
}
WALL_HEAT = FaultRange(("wall_heat",), 0.05, 0.12)


class Outcome(NamedTuple):
    truth: str
    delay: float  # infinite if missed
    named: str  # at the end of the run
    travel: float  # of a stuck valve's command, in the second after the onset
    peer: bool  # whether PCA has an alarm at the end

    @property
    def in_time(self) -> bool:
        return self.delay <= (2.0 if self.truth == "sensor_r_of" else 0.5) + 1e-9

    @property
    def right(self) -> bool:
        return self.named == self.truth or any({self.named, self.truth} <= shaft for shaft in SHAFTS)


def run(data: Path) -> list[Table]:
    workers, logs = Workers(), simulate("health", runs=24, seed=TRAINING_SEED, envelope=ENVELOPE)
    model = lumen_id.fit(logs, inputs=["u_tfv", "u_tov"], outputs=SENSORS, health=HEALTH)
    healthy = simulate(case=3, runs=120, seed=2 * TRAINING_SEED, envelope=ENVELOPE)
    default, pca = fit_diagnoser(healthy, model=model), Pca(healthy)
    whole, leakless = (
        fit_diagnoser(healthy, model=own, false_alarms_per_hour=1 / HOURS)
        for own in (model, without_leaks(model))
    )
    return [
        abrupt(default, whole, pca, workers),
        gradual(whole, pca, workers),
        unknown(leakless, pca, workers),
        few_sensors(),
        false_alarms(whole, pca, workers),
        endurance(whole),
    ]


def without_leaks(model: Network) -> Network:
    """The model with its leak inputs removed, as if they were always nominal."""
    ports, weights = model.ports, model.weights
    leaks = [model.order + i for i, name in enumerate(ports.inputs.names) if name.startswith("leak")]
    blocks = {name: np.delete(getattr(weights, name), leaks, axis=1) for name in ("f", "vf", "h", "vh")}
    health = Channels(channel for channel in ports.health if not channel.name.startswith("leak"))
    reduced = Network(replace(ports, health=health), replace(weights, **blocks))
    return reduced.replace(
        error_covariance=model.error_covariance, visited=np.delete(model.visited, leaks, axis=1)
    )


def outcome(diagnoser: Diagnoser, pca: Pca, faults: FaultRange, seed: int) -> Outcome:
    (episode,) = simulate(case=3, seed=seed, envelope=ENVELOPE, duration=21, faults=[faults])
    monitor, (commands, readings) = Monitor(diagnoser), logged_signals(diagnoser.model, episode)
    contexts = [monitor.step(u, y) for u, y in zip(commands, readings, strict=True)]
    labels = episode["fault"].to_numpy()
    onset, truth = int(np.argmax(labels != "healthy")), str(labels[-1])
    alarms = np.flatnonzero([context.alarm for context in contexts[onset:]])
    delay = alarms[0] * monitor.model.ports.dt if len(alarms) else np.inf
    command = commands[onset - 1 : onset + 20, int(truth.endswith("tov"))]
    return Outcome(
        truth,
        delay,
        contexts[-1].fault,
        float(np.abs(command - command[0]).max()),
        bool(pca.alarms(episode)[-1]),
    )


def outcomes(
    diagnoser: Diagnoser, pca: Pca, faults: FaultRange, first: int, count: int, workers: Workers
) -> list[Outcome]:
    return list(workers.map(partial(outcome, diagnoser, pca, faults), range(first, first + count)))


def _share(flags: Sequence[bool]) -> float:
    return 100 * float(np.mean(flags))


def _delay(found: Sequence[Outcome], level: float) -> float | str:
    value = float(np.quantile([o.delay for o in found], level, method="inverted_cdf"))
    return value if np.isfinite(value) else "missed"


def by_kind(diagnoser: Diagnoser, pca: Pca, workers: Workers) -> dict[str, list[Outcome]]:
    each = RUNS // len(ABRUPT)
    found = {
        name: outcomes(diagnoser, pca, kind, i * each, each, workers)
        for i, (name, kind) in enumerate(ABRUPT.items())
    }
    found["all of the above"] = [one for some in found.values() for one in some]
    return found | {"wall heat": outcomes(diagnoser, pca, WALL_HEAT, RUNS, each // 2, workers)}


def abrupt(default: Diagnoser, strict: Diagnoser, pca: Pca, workers: Workers) -> Table:
    found, rarely = (by_kind(diagnoser, pca, workers) for diagnoser in (default, strict))
    rows = [
        (
            name,
            len(some),
            _share([o.in_time for o in some]),
            _delay(some, 0.5),
            _share([o.right for o in some]),
            _share([o.in_time for o in rarely[name]]),
            _share([o.right for o in rarely[name]]),
            _share([o.peer for o in some]),
        )
        for name, some in found.items()
    ]
    return Table(
        "Abrupt faults of the built-in engine",
        f"Case 3 engines (`{ENVELOPE}` envelope) follow random set points under PI feedback for 21 s, with "
        "one fault of 5 % or more. The model is a default fit on 24 min of the nominal engine's health "
        "campaign, and the alarm is calibrated on 120 healthy runs. No labelled fault is used. In time "
        "means within 0.5 s, or 2 s for the R_OF reading. A run is named rightly if its last sample is, "
        "and a shaft's bearing, turbine and nozzle count as one. The false-alarm rate is the default, and then one "
        "in 50 hours, as in the tables below. PCA is as for the [real rigs](#real-rigs), and names nothing. These "
        "figures are our engine's, not LUMEN's.",
        [
            "Fault",
            "Runs",
            "In time, %",
            "Median delay, s",
            "Named rightly, %",
            "One in 50 hours: in time, %",
            "named rightly, %",
            "PCA: alarm at the end, %",
        ],
        rows,
    )


def gradual(diagnoser: Diagnoser, pca: Pca, workers: Workers) -> Table:
    found = {
        f"drift of {100 * size:g} % in 10 s": outcomes(
            diagnoser, pca, FaultRange(_READINGS, size, size, "drift", signed=True), 1000, 26, workers
        )
        for size in (0.02, 0.05, 0.10, 0.20)
    }
    found["frozen sensor"] = outcomes(diagnoser, pca, FaultRange(_READINGS, mode="frozen"), 2000, 26, workers)
    stuck = outcomes(diagnoser, pca, FaultRange(("stuck_tfv", "stuck_tov")), 3000, 75, workers)
    for low, high in ((0, 0.005), (0.005, 0.02), (0.02, 1)):
        found[f"stuck valve, command moves {low:g} to {high:g}"] = [
            o for o in stuck if low <= o.travel < high
        ]
    return Table(
        "Delay against size",
        "The same setting. A stuck valve's size is how far its command moves in the second after it sticks.",
        [
            "Fault",
            "Runs",
            "Median delay, s",
            "90th percentile, s",
            "Named rightly, %",
            "PCA: alarm at the end, %",
        ],
        [
            (
                name,
                len(s),
                _delay(s, 0.5),
                _delay(s, 0.9),
                _share([o.right for o in s]),
                _share([o.peer for o in s]),
            )
            for name, s in found.items()
            if s
        ],
    )


def unknown(leakless: Diagnoser, pca: Pca, workers: Workers, first: int = 4000) -> Table:
    found = outcomes(leakless, pca, ABRUPT["leak"], first, 100, workers)
    rows = []
    for name in ABRUPT["leak"].names:
        some = [o for o in found if o.truth == name]
        rows.append(
            (name, len(some), _share([o.in_time for o in some]), _share([o.named == "unknown" for o in some]))
        )
    return Table(
        "A fault that nothing describes",
        "The same setting, with the leak inputs removed from the model, so that no hypothesis or label has "
        "them.",
        ["Fault", "Runs", "Detected in time, %", "Called `unknown` at the end, %"],
        rows,
    )


def few_sensors(runs: int = 40) -> Table:
    signals: dict[str, Any] = {"inputs": ["u_tfv", "u_tov"], "outputs": ["p_cc", "r_of", "x_tfv", "x_tov"]}
    turbines, options = ["eta_ft", "eta_ot"], {"seed": TRAINING_SEED, "envelope": ENVELOPE}
    models = {
        "without": lumen_id.fit(simulate("excitation", runs=8, **options), **signals),
        "with": lumen_id.fit(
            simulate("health", runs=12, health=turbines, **options), health=turbines, **signals
        ),
    }
    healthy, rows = simulate(case=3, runs=24, seed=2 * TRAINING_SEED, envelope=ENVELOPE), []
    faults = {
        "weak turbine": ABRUPT["weak turbine"],
        "p_cc gain": FaultRange(["sensor_p_cc"], 0.05, 0.2, signed=True),
    }
    for word, model in models.items():
        diagnoser = fit_diagnoser(healthy, model=model)
        for name, fault in faults.items():
            test = [
                simulate(case=3, seed=7000 + k, envelope=ENVELOPE, duration=21, faults=[fault])[0]
                for k in range(runs)
            ]
            found = [json.loads(result.attrs["findings"]) for result in diagnose_runs(diagnoser, test)]
            blamed = [[f["mode"] for f in own if "sensor_p_cc" in f["group"]] for own in found]
            counts = (
                sum(map(bool, found)),
                sum(map(any, blamed)),
                sum(bool(modes) and not any(modes) for modes in blamed),
            )
            rows.append((word, name, runs, *counts))
    return Table(
        "Few sensors",
        "Only p_cc, R_OF and the valve positions are logged. The model is a default fit, with or without "
        "the turbines' health as inputs, and the alarm is calibrated on 24 healthy runs at the default rate.",
        [
            "Health inputs",
            "Fault",
            "Runs",
            "Confirmed",
            "p_cc sensor blamed and dropped",
            "In a group, and kept",
        ],
        rows,
    )


def healthy_stretch(diagnoser: Diagnoser, pca: Pca, seed: int) -> list[tuple[int, int, int]]:
    """Alarms, alarmed samples and samples in a quarter of an hour of ageing: ours, and PCA's."""
    losses = np.random.default_rng(seed).uniform(0.3, 1, 3) * (-0.1, -0.1, 0.08)
    ageing = [Fault(name, size, ramp=900) for name, size in zip(HEALTH, losses, strict=False)]
    (episode,) = simulate(case=3, seed=seed, envelope=ENVELOPE, duration=900, ageing=ageing)
    monitor = Monitor(diagnoser)
    own = [monitor.step(u, y).alarm for u, y in zip(*logged_signals(diagnoser.model, episode), strict=True)]
    return [
        (int(np.sum(np.diff(alarms, prepend=-100) > 20)), len(alarms), len(own))
        for alarms in map(np.flatnonzero, (own, pca.alarms(episode)))
    ]


def false_alarms(diagnoser: Diagnoser, pca: Pca, workers: Workers, first: int = 5000) -> Table:
    counts = list(workers.map(partial(healthy_stretch, diagnoser, pca), range(first, first + 4 * HOURS)))
    rows = [
        (name, samples * diagnoser.model.ports.dt / 3600, alarms, 100 * alarmed / samples)
        for name, (alarms, alarmed, samples) in zip(
            ("Monitor", "PCA"), np.sum(counts, axis=0).tolist(), strict=True
        )
    ]
    return Table(
        "False alarms",
        "A new case 3 engine every 15 min throttles to random set points, while each turbine loses 3 to 10 "
        "% and wall heat gains up to 8 %. Alarms less than 1 s apart count as one. The stated rate is "
        "one in 50 hours.",
        ["Method", "Engine-hours", "False alarms", "Alarmed samples, %"],
        rows,
    )


def endurance(diagnoser: Diagnoser, steps: int = 1_000_000) -> Table:
    pages, monitor, tenth = Path("/proc/self/statm"), Monitor(diagnoser), steps // 10
    # An episode lasts at most 10 hours, so one is played twice. The monitor goes on across the break.
    (episode,) = simulate(case=3, seed=9000, envelope=ENVELOPE, duration=steps / 40)
    commands, readings = (np.concatenate([part, part]) for part in logged_signals(diagnoser.model, episode))
    seconds, memory = np.ones(steps), []
    for k in range(steps):
        if k % tenth == 0 or k == steps - 1:
            memory.append(int(pages.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)
        start = time.thread_time()
        monitor.step(commands[k], readings[k])
        seconds[k] = time.thread_time() - start
    covariance = monitor.pipeline.filter.ekf.covariance
    deviations = np.sqrt(np.diag(covariance))
    smallest = np.linalg.eigvalsh(covariance / np.outer(deviations, deviations)).min()
    return Table(
        "Monitor step",
        f"{steps:,} calls of `Monitor.step` on one healthy engine, with {len(covariance)} filter states, "
        f"{len(diagnoser.hypotheses)} hypotheses and the capability check, in processor time. Memory is counted "
        "from the first tenth on.",
        [
            "Median, µs",
            "Mean, µs",
            "99.9th percentile, µs",
            "Memory growth, MB",
            "Smallest eigenvalue of the correlations",
        ],
        [
            (
                1e6 * float(np.median(seconds)),
                1e6 * float(seconds.mean()),
                1e6 * float(np.quantile(seconds, 0.999)),
                memory[-1] - memory[1],
                float(smallest),
            )
        ],
    )
