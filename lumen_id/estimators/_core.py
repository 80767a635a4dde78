"""The arrays of one filter, and its estimate before the first sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lumen_id.estimators._kernels import FLOOR, novelty
from lumen_id.estimators._noise import RATE_DECAY, Noise
from lumen_id.estimators._record import Record
from lumen_id.models import Kernel, Model
from lumen_id.models._kernel import differentiate, settle

# How far from rest a run may start, in state scales. The first sample chooses.
_SPREADS = (0.01, 0.06, 0.3, 1.0, 5.0)


class Core(Record):
    """The filter's state is: factors, the model's state, offsets, factors' rates, sensor delay lines."""

    _local = ("handle", "kernel", "shift_column")

    kernel: Kernel
    shift_column: np.ndarray
    feedback: bool
    order: int
    n_factors: int  # health inputs that are estimated
    n_health: int
    offsets: int  # where the offsets start in the state
    rates: int
    lines: np.ndarray  # where each output's delay line starts
    taps: np.ndarray  # the entry of each line that is measured now, or -1
    flags: np.ndarray  # samples taken, and whether there is a shift
    commands: np.ndarray
    readings: np.ndarray
    report: np.ndarray
    mean: np.ndarray
    shift: np.ndarray  # from the mean to the best estimate
    covariance: np.ndarray
    # The known inputs.
    delays: np.ndarray
    past: np.ndarray  # newest first
    held: np.ndarray  # where a valve is stuck, or NaN
    slowness: np.ndarray  # 0 follows the command, 1 follows `lagged`
    lagged: np.ndarray
    applied: np.ndarray
    input_shift: np.ndarray
    previous: np.ndarray
    # The linearisation.
    z: np.ndarray
    out: np.ndarray
    jacobian: np.ndarray
    work: np.ndarray
    away: np.ndarray
    value: np.ndarray
    columns: np.ndarray  # where the factors and the model's state are in z
    sources: np.ndarray  # the rows of `out` that the transition stores,
    targets: np.ndarray  # and where
    forward: np.ndarray
    direct: np.ndarray  # how the outputs without delay follow the factors and the model's state
    decay: np.ndarray  # of the offsets and rates
    # The noise.
    process: np.ndarray  # flattened matrices, to be weighted by `stir`
    stir: np.ndarray  # `doubt`, then `doubt` times each of `moves`
    moves: np.ndarray  # each command's recent squared move
    doubt: np.ndarray  # factors on the process noise: for being in a new region, and for a faulty plant
    familiar: np.ndarray
    distances: np.ndarray
    stir_scale: np.ndarray
    walk: np.ndarray
    ceiling: np.ndarray
    sensor: np.ndarray
    sensor_relative: np.ndarray
    sensor_motion: np.ndarray
    unrest: np.ndarray  # each output's recent squared move
    output_scale: np.ndarray
    # The update.
    usable: np.ndarray
    used: np.ndarray
    expected: np.ndarray
    outputs: np.ndarray
    innovations: np.ndarray
    deviations: np.ndarray
    whitener: np.ndarray
    whitened: np.ndarray
    gain: np.ndarray  # transposed, per whitened innovation
    # Scratch space.
    cross: np.ndarray
    turned: np.ndarray
    shifted: np.ndarray
    spread: np.ndarray
    moved: np.ndarray
    spare: np.ndarray
    column: np.ndarray
    motion: np.ndarray

    def __init__(self, model: Model, noise: Noise, *, estimate_health: bool, feedback: bool) -> None:
        ports, n, m = model.ports, model.order, len(model.ports.outputs)
        self.model, self.noise, self.feedback, self.order = model, noise, feedback, n
        self.n_health = len(ports.health)
        p = self.n_factors = self.n_health * estimate_health
        trending = np.flatnonzero((noise.rate_start + noise.rate_walk)[:p] > 0)
        q = self.n_rates = int(trending[-1]) + 1 if len(trending) else 0
        known, delayed = len(ports.inputs) - p, np.flatnonzero(ports.outputs.delays)
        self.offsets, self.rates = p + n, p + n + m
        self.lines = self.rates + q + np.r_[0, np.cumsum(ports.outputs.delays)]
        size = int(self.lines[-1])
        self.delays = ports.inputs.delays[:known]
        self.columns = np.r_[n + known + np.arange(p), np.arange(n)]
        self.sources = np.r_[np.arange(n), n + delayed]
        self.decay = np.r_[noise.offset_decay, np.full(q, RATE_DECAY)]

        self.familiar = np.array(noise.familiar, np.float64, order="C")
        self.output_scale = ports.outputs.array("scale")
        health_scale = ports.health.array("scale")[:p]
        self.line_scale = np.repeat(self.output_scale, ports.outputs.delays)
        self.scale = np.r_[
            health_scale, model.state_scale, self.output_scale, 1e-3 * health_scale[:q], self.line_scale
        ]
        self.walk = FLOOR * self.scale**2
        self.walk[:p] += noise.health_walk[:p]
        self.walk[self.rates : self.rates + q] += noise.rate_walk[:q]
        self.ceiling = np.maximum(noise.health_start[:p], (3 * health_scale) ** 2)
        self.process = np.concatenate([noise.process[None], noise.stirred]).reshape(-1, (n + m) ** 2)
        self.sensor, self.sensor_relative, self.sensor_motion = (
            np.array(level, np.float64, order="C")
            for level in (noise.sensor, noise.sensor_relative, noise.sensor_motion)
        )

        lengths = {
            "state": int(model.delay_lines[-1]),
            "offsets": m,
            "outputs": m,
            "innovations": m,
            "whitened": m,
        }
        lengths |= {
            "health": self.n_health,
            "health_std": self.n_health,
            "health_covariance": self.n_health**2,
        }
        ends = np.cumsum(list(lengths.values())).tolist()
        self.parts = {
            name: slice(end - length, end) for (name, length), end in zip(lengths.items(), ends, strict=True)
        }

        width, stored = n + len(ports.inputs), len(self.sources)
        shapes: dict[str, Any] = {
            "mean shift column": size,
            "commands held slowness lagged applied input_shift": known,
            "previous moves stir_scale": len(ports.commands),
            "doubt": 2,
            "distances": max(noise.familiar.shape[1] - 1, 0),
            "readings unrest expected outputs innovations deviations whitened motion": m,
            "z away": width,
            "out value": n + m,
            "gain cross": (m, size),
            "turned": (size, m),
            "direct": (m, p + n),
            "shifted": (m, 1),
            "whitener spread": (m, m),
            "covariance": (size, size),
            "past": (known, self.delays.max(initial=0) + 1),
            "jacobian": (n + m, width),
            "work": model.kernel.work_size,
            "forward": (stored, p + n),
            "moved": (stored, size),
            "stir": (1, len(self.process)),
            "spare": (1, (n + m) ** 2),
            "report": ends[-1],
        }
        self._cleared = [name for names in shapes for name in names.split()]
        for names, shape in shapes.items():
            for name in names.split():
                setattr(self, name, np.zeros(shape))
        self.taps, self.targets, self.flags = (np.zeros(length, np.int64) for length in (m, stored, 2))
        self.usable, self.used = np.ones(m, bool), np.ones(m, bool)
        self._nominal, self._input_scale = ports.inputs.array("nominal"), ports.commands.array("scale")
        self._output_delays = ports.outputs.delays
        self.reset()

    def _bind(self) -> None:
        self.kernel, self.shift_column = self.model.kernel, self.shift.reshape(-1, 1)

    def reset(self) -> None:
        for name in self._cleared:
            getattr(self, name).fill(0.0)
        delayed = np.flatnonzero(self._output_delays)
        self.taps[:] = np.where(self._output_delays > 0, self.lines[:-1], -1)
        self.targets[:] = np.r_[self.n_factors + np.arange(self.order), self.taps[delayed]]
        self.flags[:], self.usable[:], self.held[:], self.doubt[:] = 0, True, np.nan, 1.0
        self.stir_scale[:] = self._input_scale**-2.0
        self.commands[:] = self._nominal[: len(self.commands)]
        self.report[self.parts["health"]] = self._nominal[len(self.previous) :]

    def copy_from(self, other: "Core") -> None:
        """Take over the whole state of a filter of the same make."""
        for name in (*self._cleared, "taps", "targets", "flags", "usable", "used"):
            getattr(self, name)[...] = getattr(other, name)

    def start(self, initial: Mapping[int, tuple[float, float]]) -> None:
        """Set the prior near the rest state that fits the first ``commands`` and ``readings``.

        ``initial`` gives some factors' mean and standard deviation, by index.
        """
        model, noise, n, p = self.model, self.noise, self.order, self.n_factors
        known = np.where(np.isfinite(self.commands), self.commands, self._nominal[: len(self.commands)])
        self.past[:], self.lagged[:] = known[:, None], known
        centre, variance = self._nominal[len(known) :].copy(), noise.health_start[:p].copy()
        for index, (mean, deviation) in initial.items():
            centre[index], variance[index] = mean, deviation**2
        point, x = centre, model.state_nominal.copy()
        for remaining in reversed(range(3 if p else 1)):
            inputs = np.concatenate([known, point])
            resting = settle(model.kernel, x, model.state_scale, inputs)
            if not resting:
                x = model.state_nominal.copy()
            values, jacobians = differentiate(model.kernel, np.concatenate([x, inputs])[None])
            by_state, by_factor = jacobians[0, :, :n], jacobians[0, :, n + len(known) :]
            state_slope = np.linalg.solve((1 + 1e-9) * np.eye(n) - by_state[:n], by_factor[:n] * resting)
            output_slope = by_state[n:] @ state_slope + by_factor[n:]
            miss = self.readings - values[0, n:] - output_slope @ (centre - point)
            seen = np.abs(miss) < 100 * self.output_scale
            self.out[:] = values[0]
            offsets = novelty(self.handle) * noise.offset_start
            base = (output_slope * variance) @ output_slope.T + offsets + noise.sensor
            base += np.diag(noise.sensor_relative * values[0, n:] ** 2)
            loose = (by_state[n:] * model.state_scale**2) @ by_state[n:].T
            candidates = (base + np.square(_SPREADS)[:, None, None] * loose)[:, seen][:, :, seen]
            weights = np.linalg.solve(candidates, miss[None, seen, None])[..., 0]
            chosen = int(np.argmin(weights @ miss[seen] + np.linalg.slogdet(candidates)[1]))
            if remaining:
                move = variance * (output_slope[seen].T @ weights[chosen])
                point = centre + np.clip(move, -3 * np.sqrt(variance), 3 * np.sqrt(variance))
        spread = _SPREADS[chosen] if resting and seen.any() else max(_SPREADS[chosen], 1.0)

        # Everything is linear in the factors and in the state's distance from rest.
        lines, line_start = np.repeat(np.arange(len(self.taps)), self._output_delays), self.lines[0]
        basis = np.zeros((len(self.mean), p + n))
        basis[:p, :p], basis[p : p + n, :p], basis[p : p + n, p:] = np.eye(p), state_slope, np.eye(n)
        basis[line_start:, :p], basis[line_start:, p:] = output_slope[lines], by_state[n + lines]
        self.covariance[:] = (basis * np.concatenate([variance, (spread * model.state_scale) ** 2])) @ basis.T
        self.covariance[self.offsets : self.rates, self.offsets : self.rates] = offsets
        own = FLOOR * self.scale**2
        own[self.rates : line_start] += noise.rate_start[: self.n_rates]
        own[line_start:] += (0.3 * spread * self.line_scale) ** 2
        self.covariance += np.diag(own)
        self.shift[:] = basis[:, :p] @ (point - centre)
        self.mean[:p], self.mean[p : p + n], self.mean[line_start:] = point, x, values[0, n + lines]
        self.mean -= self.shift
        self.flags[1] = 1
