"""Seeded random plants with the troubles of real records, and a fit that is told each one's structure.

Each command passes a valve curve and a dead time. Each pair of command and output then has two poles and a zero,
whose speed may depend on the output's level. An output sums its pairs, may integrate, and passes a sensor curve.
No family of `fit` has these equations, except for a linear plant.
"""

from dataclasses import dataclass, field

import numba
import numpy as np
import xarray as xr
from scipy.optimize import least_squares
from scipy.signal import lfilter

from lumen_id.datasets import make_run

TROUBLES = (
    *("none", "slow disturbance", "feedback", "integrator", "unstable", "heavy tails", "on/off"),
    *("long dead time", "oversampled", "200 samples", "lightly damped", "far from rest"),
)
CURVATURES = {"linear": 0.0, "mild": 0.25, "strong": 0.9}
GAIN, PERIOD, DAMPING, LEAD, START = range(5)  # the parameters of a pair
SENSOR, SPEED, OFFSET = range(3)  # and of an output
Array = np.ndarray
_NO_LOOP = np.empty((0, 2))


@numba.njit
def _simulate(
    pairs: Array,
    valves: Array,
    outputs: Array,
    delays: Array,
    integrates: float,
    drive: Array,
    errors: Array,
    loop: Array,
) -> tuple[Array, Array]:
    """The commands and the clean outputs. With a ``loop`` of PI gains, ``drive`` is the set points."""
    p, m = pairs.shape[:2]
    u, y, integral = drive.copy(), np.zeros((len(drive), p)), np.zeros(m)
    position, speed, level = pairs[:, :, START].copy(), np.zeros((p, m)), np.zeros(p)
    for k in range(len(drive)):
        for j in range(p):
            total = np.sum(pairs[j, :, GAIN] * (position[j] + pairs[j, :, LEAD] * speed[j]))
            level[j] = level[j] + integrates * total if integrates else total
            bent = np.tanh(level[j] + 0.5) - np.tanh(0.5)
            y[k, j] = level[j] + outputs[j, SENSOR] * (bent - level[j]) + outputs[j, OFFSET]
        for i in range(len(loop)):
            miss = drive[k, i] - y[k, i] - errors[k, i]
            integral[i] += loop[i, 1] * miss
            u[k, i] = loop[i, 0] * miss + integral[i]
        for j in range(p):
            for i in range(m):
                late = u[k - delays[j, i], i] if k >= delays[j, i] else 0.0
                flow = late + valves[i] * (np.tanh(1.5 * late - 0.5) + np.tanh(0.5) - late)
                step = np.exp(0.6 * outputs[j, SPEED] * np.tanh(level[j])) / abs(pairs[j, i, PERIOD]) / 8
                stiffness = np.sign(pairs[j, i, PERIOD])  # A negative period stands for an unstable pole.
                for _ in range(8):
                    speed[j, i] += step * (flow - stiffness * position[j, i])
                    speed[j, i] /= 1 + 2 * pairs[j, i, DAMPING] * step
                    position[j, i] += step * speed[j, i]
    return u, y


@dataclass
class Plant:
    """The plant of one seed. Its trouble and its curvature go round in turn, and the rest is random."""

    seed: int
    trouble: str = field(init=False)
    curvature: str = field(init=False)

    def __post_init__(self) -> None:
        random, trouble = np.random.default_rng([self.seed, 0]), TROUBLES[self.seed % len(TROUBLES)]
        self.trouble, self.curvature = trouble, [*CURVATURES][self.seed // len(TROUBLES) % len(CURVATURES)]
        if trouble == "unstable":
            self.curvature = "linear"
        looped = trouble in ("feedback", "unstable")
        p, m = (1, 1) if looped else [(1, 1), (1, 1), (1, 2), (2, 2), (2, 1)][random.integers(5)]
        self.lag = random.uniform(60, 150) if trouble == "oversampled" else np.exp(random.uniform(1, 2.5))
        self.samples = {"200 samples": 200, "oversampled": 6000, "long dead time": 2000}.get(
            trouble, int(np.exp(random.uniform(np.log(700), np.log(3000))))
        )
        self.pairs = pairs = np.zeros((p, m, 5))
        pairs[..., GAIN] = random.uniform(0.5, 1.5, (p, m)) * random.choice([-1, 1], (p, m)) ** (not looped)
        pairs[..., DAMPING] = np.exp(random.uniform(np.log(0.7), np.log(3), (p, m)))
        pairs[..., PERIOD] = self.lag * random.uniform(0.6, 1.6, (p, m)) / (2 * pairs[..., DAMPING])
        pairs[..., LEAD] = random.uniform(-1, 1, (p, m)) * (random.random((p, m)) < 0.3) * (not looped)
        self.delays = random.integers(0, 4, (p, m)) * (trouble != "unstable")
        self.loop, self.integrates = _NO_LOOP, 0.2 / self.lag * (trouble == "integrator")
        if trouble == "lightly damped":
            pairs[..., DAMPING], pairs[..., PERIOD] = random.uniform(0.02, 0.1, m), random.uniform(1, 4, m)
        elif trouble == "long dead time":
            self.delays += random.integers(60, 130, m)
        elif trouble == "far from rest":
            pairs[..., START] = 2.5 * random.choice([-1, 1], (p, m))
        elif trouble == "feedback":
            gain = 0.4 * self.lag / (self.delays[0, 0] + 1 + self.lag / 2) / pairs[0, 0, GAIN]
            self.loop = np.array([[gain, gain / self.lag]])
        elif trouble == "unstable":
            pairs[..., DAMPING], pairs[..., PERIOD] = 2.0, -random.uniform(2, 5)
            self.loop = np.array([[2.5 / pairs[0, 0, GAIN], 0.01]])
        bend = CURVATURES[self.curvature]
        self.valves, self.outputs = bend * random.random(m), bend * random.random((p, 3)) * [1, 1, 0]
        self.noise = np.exp(random.uniform(np.log(0.003), np.log(0.08)))  # of an output's spread
        self.drift = random.uniform(0.2, 0.5) * (trouble in ("slow disturbance", "feedback"))
        self.drift_pole = np.exp(-1 / (self.lag * random.uniform(10, 100)))
        self.inputs, self.sensors = [f"u_{i}" for i in range(m)], [f"y_{j}" for j in range(p)]

    def response(
        self,
        drive: Array,
        errors: Array | None = None,
        loop: Array = _NO_LOOP,
        parameters: tuple[Array, ...] = (),
    ) -> tuple[Array, Array]:
        errors = np.zeros((len(drive), len(self.sensors))) if errors is None else errors
        parameters = parameters or (self.pairs, self.valves, self.outputs)
        return _simulate(*parameters, self.delays, self.integrates, drive, errors, loop)

    def record(self, draw: int, *, disturbed: bool = True) -> tuple[xr.Dataset, np.ndarray, np.ndarray]:
        """A run, its outputs without noise or disturbance, and what drove it."""
        random, n, p = np.random.default_rng([self.seed, 1 + draw]), self.samples, len(self.sensors)
        hold = min(self.lag * np.random.default_rng(self.seed).uniform(1, 4), n / 15)
        drive = np.empty((n, len(self.inputs)))
        for column in drive.T:
            levels = random.uniform(-1, 1, n)
            if self.trouble == "on/off":
                levels = (-1.0) ** np.arange(n)
            column[:] = np.repeat(levels, np.ceil(hold * random.uniform(0.2, 1.8, n)).astype(int))[:n]
        spread = self.response(drive, loop=self.loop)[1].std(axis=0)
        white = (
            random.standard_t(2.5, (n, p)) if self.trouble == "heavy tails" else random.normal(size=(n, p))
        )
        slow = lfilter(
            [np.sqrt(1 - self.drift_pole**2)], [1, -self.drift_pole], random.normal(size=(p, 5 * n))
        )
        errors = spread * (self.noise * white + disturbed * self.drift * slow[:, -n:].T)
        u, clean = self.response(drive, errors, self.loop)
        channels = dict(zip(self.inputs + self.sensors, np.column_stack([u, clean + errors]).T, strict=True))
        return make_run(np.arange(n), channels), clean, drive

    def gains(self, inputs: np.ndarray) -> np.ndarray:
        """The static gains, outputs by inputs."""
        settled = [
            self.response(np.tile(inputs + move, (int(200 * self.lag) + 5000, 1)))[1][-1]
            for move in np.vstack([np.eye(len(inputs)), -np.eye(len(inputs))]) * 1e-3
        ]
        return np.subtract(*np.split(np.array(settled), 2)).T / 2e-3

    def told_fit(self, run: xr.Dataset) -> tuple[np.ndarray, ...]:
        """Maximum likelihood from the true values, told the equations, the dead times and the noise spectrum."""
        u, y = (np.column_stack([run[name] for name in names]) for names in (self.inputs, self.sensors))
        truth = self.pairs, self.valves, self.outputs
        flat, ends = np.concatenate([t.ravel() for t in truth]), np.cumsum([t.size for t in truth])
        free = flat != 0
        free[ends[1] + OFFSET :: 3] = True
        # The steady Kalman filter of the disturbance.
        a, variance = self.drift_pole, self.drift**2
        for _ in range(1000):
            variance = a**2 * variance / (1 + variance / self.noise**2) + (1 - a**2) * self.drift**2
        kept = a / (1 + variance / self.noise**2)

        def unpacked(values: np.ndarray) -> tuple[np.ndarray, ...]:
            whole = flat.copy()
            whole[free] = values
            return tuple(v.reshape(t.shape) for v, t in zip(np.split(whole, ends[:-1]), truth, strict=True))

        def misses(values: np.ndarray) -> np.ndarray:
            if self.trouble == "unstable":  # Only the closed loop can be simulated.
                return (y - self.response(self.record(0)[2], None, self.loop, unpacked(values))[1]).ravel()
            errors = (y - self.response(u, parameters=unpacked(values))[1]) / y.std(axis=0)
            start = -errors[:1] * bool(self.drift)  # The first error is taken for the disturbance.
            return lfilter([1, -a], [1, -kept], errors, axis=0, zi=start)[0].ravel()

        loss = "soft_l1" if self.trouble == "heavy tails" else "linear"
        found = least_squares(misses, flat[free], loss=loss, f_scale=self.noise, max_nfev=50)
        return unpacked(found.x)
