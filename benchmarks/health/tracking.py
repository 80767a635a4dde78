"""Health tracking: accuracy on the outside engine, and the filter's speed beside JAX's and filterpy's."""

import json
import subprocess
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filterpy.kalman import ExtendedKalmanFilter, KalmanFilter

import lumen_id
from benchmarks._cost import PROGRAM
from benchmarks._environment import interpreter
from benchmarks._table import Table, best_time
from lumen_id.datasets import Runs, save_runs
from lumen_id.estimators import Filter, track
from lumen_id.estimators.internal import logged_signals
from lumen_id.models import Model
from lumen_id.models._export._equations import equations
from lumen_id.models._kernel import differentiate

INPUTS = ["u_tfv", "u_tov"]
SENSORS = ["p_cc", "r_of", "m_lox", "m_lng", "t_rc", "t_lng", "n_otp", "n_ftp", "p_rc", "x_tfv", "x_tov"]
FACTORS = ["eta_ft", "eta_ot", "wall_heat"]
COPIES = 100  # of the test runs, for the typed command
SETTLED = slice(100, None)  # after the first 5 s


def run(data: Path) -> list[Table]:
    folder = data / "outside-engine"
    test = lumen_id.read(folder / "health/test")
    start = time.perf_counter()
    model = lumen_id.fit(folder / "health/train", inputs=INPUTS, outputs=SENSORS, health=FACTORS)
    seconds = time.perf_counter() - start
    plain = lumen_id.fit(folder / "excitation/train", inputs=INPUTS, outputs=SENSORS)
    return [accuracy(model, test, seconds), generic(plain, test), speed(model, test), typed(model, test)]


def accuracy(model: Model, test: Runs, seconds: float) -> Table:
    rows = []
    for name, smooth in (("`track`", False), ("`track --smooth`", True)):
        results = [track(model, run.drop_vars(FACTORS), smooth=smooth) for run in test]
        for factor in FACTORS:
            errors = _pooled(results, factor) - _pooled(test, factor)
            covered = np.abs(errors) < 1.96 * _pooled(results, f"{factor}_std")
            rows.append((name, factor, 100 * float(np.sqrt(np.mean(errors**2))), 100 * float(covered.mean())))
    return Table(
        "Health factors of the outside engine",
        f"A default fit of 11 sensors on `health/train` ({seconds:.0f} s), then the six ageing runs of "
        "`health/test` without their truth columns, after the first 5 s. A point is 0.01.",
        ["Estimate", "Factor", "RMS error, points", "Truth within the 95 % band, %"],
        rows,
    )


def generic(model: Model, test: Runs) -> Table:
    results, rows = [track(model, run.drop_vars(FACTORS)) for run in test], []
    for command, factor in zip(INPUTS, FACTORS, strict=False):
        name = f"effectiveness_{command}"
        pooled = np.corrcoef(_pooled(results, name), _pooled(test, factor))[0, 1]
        each = [
            np.corrcoef(r[name][SETTLED], t[factor][SETTLED])[0, 1]
            for r, t in zip(results, test, strict=True)
        ]
        rows.append((name, factor, float(pooled), float(np.mean(each)), float(min(each))))
    return Table(
        "Generic factors",
        "A model of 11 sensors fitted on `excitation/train` alone, which has no health columns, tracks "
        "`health/test`. Correlation with the turbine's true drive, after the first 5 s.",
        ["Estimate", "Truth", "All runs pooled", "Mean over runs", "Worst run"],
        rows,
    )


def _pooled(runs: Runs | list, name: str) -> np.ndarray:
    return np.concatenate([run[name].to_numpy()[SETTLED] for run in runs])


class Peer(ExtendedKalmanFilter):
    """filterpy's filter on the same state, with one call of our compiled model per step."""

    def __init__(self, ours: Filter, commands: np.ndarray, readings: np.ndarray) -> None:
        ours.run(commands[:1], readings[:1])
        ekf, model = ours.ekf, ours.model
        size, m, p, n = len(ekf.scale), ekf.n_sensors, ekf.n_factors, ekf.order
        super().__init__(size, m)
        self.kernel, self.p, self.n = model.kernel, p, n
        self.x, self.P, self.R = ekf.state.mean.copy(), ekf.covariance.copy(), ours.noise.sensor
        self.Q = np.diag(ekf.noise.walk)
        self.Q[p : ekf.rates, p : ekf.rates] += ours.noise.process
        self.constant, self.H = np.zeros((size, size)), np.zeros((m, size))
        slow = np.arange(ekf.offsets, ekf.lines[0])
        self.constant[slow, slow] = ekf.noise.decay
        self.constant[:p, :p] = self.constant[:p, ekf.rates : ekf.rates + p] = np.eye(p)
        self.H[:, ekf.offsets : ekf.rates] = np.eye(m)
        delays = model.ports.outputs.delays
        for j in np.flatnonzero(delays):
            line = np.arange(ekf.lines[j], ekf.lines[j + 1])
            self.constant[line[1:], line[:-1]] = self.H[j, line[-1]] = 1
        self.F, self.selection = self.constant.copy(), self.H.copy()
        self.prompt = np.flatnonzero(delays == 0)
        self.targets, self.sources = np.r_[p : p + n, ekf.lines[:-1][delays > 0]], ekf.sources
        self.columns = ekf.columns

    def step(self, delayed_commands: np.ndarray, readings: np.ndarray) -> None:
        p, width = self.p, self.p + self.n
        point = np.concatenate([self.x[p:width], delayed_commands, self.x[:p]])
        (value,), (jacobian,) = differentiate(self.kernel, point[None])
        slopes, before = jacobian[:, self.columns], self.x[:width].copy()
        self.H[self.prompt, :width] = slopes[self.n + self.prompt]
        expected = self.selection @ self.x
        expected[self.prompt] += value[self.n + self.prompt]
        self.update(readings, lambda _: self.H, lambda _: expected)
        self.F[self.targets, :width] = slopes[self.sources]
        self.following = self.constant @ self.x
        self.following[self.targets] = (value + slopes @ (self.x[:width] - before))[self.sources]
        self.predict()

    def predict_x(self, u: int = 0) -> None:
        self.x = self.following


def _jitted(model: Model, peer: Peer, delayed: np.ndarray, readings: np.ndarray) -> dict[str, dict]:
    """The time and the last state of each JAX filter, from where ``peer`` starts."""
    names = ["x", "P", "Q", "R", "constant", "selection", "prompt", "targets", "sources", "p", "n"]
    arrays = {name: getattr(peer, name) for name in names} | equations(model).constants
    with TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "filter.npz"), commands=delayed, readings=readings, **arrays)
        script = Path(__file__).with_name("_jax_filters.py")
        command = [interpreter("dynamax", "dynamax==1.0.3"), "-P", script, path]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def speed(model: Model, test: Runs) -> Table:
    commands, readings = logged_signals(model, test[0])
    count, rows = len(readings), []
    delayed = np.column_stack(
        [
            commands[np.maximum(np.arange(count) - lag, 0), i]
            for i, lag in enumerate(model.ports.commands.delays)
        ]
    )
    plain, watching = Filter(model, jumps=False), Filter(model)
    peers = [Peer(plain, commands, readings) for _ in range(7)]
    fresh = iter(peers)

    def through_peer() -> None:
        peer = next(fresh)
        for u, y in zip(delayed, readings, strict=True):
            peer.step(u, y)

    def stepped(tracker: Filter) -> None:
        tracker.reset()
        for u, y in zip(commands, readings, strict=True):
            tracker.step(u, y)

    others = _jitted(model, peers[0], delayed, readings)
    others["filterpy"] = {"seconds": best_time(through_peer, len(peers)), "state": peers[0].x}
    reference = min(own["seconds"] for own in others.values())
    rows += [(name, 1e6 * own["seconds"] / count, reference / own["seconds"]) for name, own in others.items()]
    for name, call in {
        "`Filter.step`, `jumps=False`": lambda: stepped(plain),
        "`Filter.run`, `jumps=False`": lambda: plain.run(commands, readings),
        "`Filter.step`": lambda: stepped(watching),
        "`Filter.run`": lambda: watching.run(commands, readings),
    }.items():
        seconds = best_time(call, 25)
        rows.append((name, 1e6 * seconds / count, reference / seconds))
    gap = max(np.abs(own["state"][: len(FACTORS)] - plain.health).max() for own in others.values())
    return Table(
        "Filter speed",
        f"The health model above, with {len(plain.ekf.scale)} filter states, over one run of {count} "
        "samples, start included. The peers are extended filters on the same state, in double precision. filterpy "
        "calls our compiled model. The JAX filters have the same network, and their compilation is left out. None "
        "has a test for jumps or adapts its noise levels. Their last health estimates are within "
        f"{100 * gap:.2f} points of ours.",
        ["Filter", "µs per sample", "Times faster than the best peer"],
        rows,
    )


def typed(model: Model, test: Runs) -> Table:
    commands, readings = logged_signals(model, test[0])
    peer, samples = Peer(Filter(model, jumps=False), commands, readings), COPIES * sum(test.lengths)
    peer.step(commands[0], readings[0])
    bare = KalmanFilter(len(peer.x), len(peer.R))
    bare.F, bare.H, bare.Q, bare.R, bare.P = peer.F, peer.H, peer.Q, peer.R, peer.P

    def algebra() -> None:
        for row in readings:
            bare.predict()
            bare.update(row)

    reference = best_time(algebra, 7) / len(readings)
    rows: list[tuple[str, float, float]] = [("filterpy's bare algebra", 1e6 * reference, 1.0)]
    with TemporaryDirectory() as folder:
        runs = (run.assign_attrs(name=f"{run.attrs['name']}_{k}") for k in range(COPIES) for run in test)
        save_runs(runs, Path(folder, "runs.nc"))
        model.save(Path(folder, "model.nc"))
        for workers in ("1", "2"):
            line = [*PROGRAM, "track", "model.nc", "runs.nc", "--workers", workers, "--out", "health.nc"]
            call = partial(subprocess.run, line, cwd=folder, check=True, capture_output=True)
            seconds = best_time(call, 2) / samples
            rows.append((f"`lumen-id track --workers {workers}`", 1e6 * seconds, seconds / reference))
    return Table(
        "The command",
        f"The same model on {samples:,} stored samples in {COPIES * len(test)} runs, from the start of the process "
        "to the written file. The peer only predicts and updates, with fixed matrices of the same size.",
        ["Filter", "µs per sample", "Share of the peer's time"],
        rows,
    )
