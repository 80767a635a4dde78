"""Seeded plants for diagnosis, which share no equations with the models that are fitted to them."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy.signal import lfilter

from lumen_id.datasets import make_run

FINEST = 2000  # Hz, at which the pump is simulated
PUMP_FAULTS = ("sensor_flow", "sensor_pressure", "sensor_heat", "stuck_feed", "slow_feed", "slow_drain")


def lag(values: np.ndarray, samples: float) -> np.ndarray:
    """A first-order lag along the first axis, from rest."""
    pole = np.exp(-1 / samples)
    return values[0] + lfilter([0, 1 - pole], [1, -pole], values - values[0], axis=0)


def wander(rng: np.random.Generator, shape: tuple[int, ...], samples: float) -> np.ndarray:
    """Stationary noise of unit variance with this correlation time."""
    pole = np.exp(-1 / samples)
    start = pole * rng.standard_normal((1, *shape[1:]))
    return lfilter([(1 - pole**2) ** 0.5], [1, -pole], rng.standard_normal(shape), axis=0, zi=start)[0]


def steps(rng: np.random.Generator, count: int, shortest: int) -> np.ndarray:
    """Random levels from -1 to 1, each held for one to four times ``shortest`` samples."""
    levels = count // shortest + 1
    return np.repeat(rng.uniform(-1, 1, levels), rng.integers(shortest, 4 * shortest, levels))[:count]


def pump(seed: int, rate: int, fault: str = "", seconds: int = 80) -> xr.Dataset:
    """A pump between two valves. A fault begins halfway. Each sample has the same noise at every ``rate``."""
    rng, count = np.random.default_rng(seed), seconds * FINEST
    late, signals = np.arange(count) >= count // 2, {}
    for valve in ("feed", "drain"):
        command = signals[f"u_{valve}"] = 0.5 + 0.2 * steps(rng, count, FINEST)
        position = lag(command, 0.2 * FINEST)
        if fault == f"stuck_{valve}":
            position[late] = position[count // 2]
        elif fault == f"slow_{valve}":
            position[late] = lag(np.r_[position[count // 2], command[late]], 0.8 * FINEST)[1:]
        signals[f"x_{valve}"] = position
    feed, drain, load = signals["x_feed"], signals["x_drain"], 1 + 0.003 * wander(rng, (count,), 5 * FINEST)
    speed = signals["speed"] = lag(3000 * feed**0.7 * (1.1 - 0.2 * drain) * load, 0.8 * FINEST)
    flow = signals["flow"] = lag(speed * drain / 200, 0.3 * FINEST)
    signals["pressure"] = 2 + speed**2 / 1e5 - 0.08 * flow**2
    signals["heat"] = 300 + lag(speed / 30 - 4 * flow, 3 * FINEST)
    noise = {"x_feed": 0.003, "x_drain": 0.003, "speed": 6, "flow": 0.04, "pressure": 0.15, "heat": 0.2}
    logged = {name: values[:: FINEST // rate].copy() for name, values in signals.items()}
    late = late[:: FINEST // rate]
    for name, deviation in noise.items():
        logged[name] += deviation * (rng.standard_normal(len(late)) + 12 * late * (fault == f"sensor_{name}"))
    labels = np.where(late, fault or "healthy", "healthy")
    return make_run(np.arange(len(late)) / rate, logged | {"fault": labels}, name=f"pump_{seed}")


@dataclass(frozen=True)
class Rig:
    """A random plant, with unmeasured disturbances, drifting sensors, heavy tails and scatter between runs."""

    seed: int

    @property
    def healthy_runs(self) -> int:
        return 3 + self.seed % 8

    def run(self, number: int, bias: float = 0.0, samples: int = 300) -> xr.Dataset:
        """``bias`` is added to the first sensor from halfway on, in units of its response."""
        plant, rng = np.random.default_rng(self.seed), np.random.default_rng([self.seed, number])
        inputs, sensors = self.seed % 3, int(plant.integers(3, 6))
        noise, scatter, drift, disturbance = np.exp(
            plant.uniform(*np.log([[0.01, 0.002, 0.002, 0.01], [0.1, 0.05, 0.1, 0.5]]))
        )
        commands = np.array([steps(rng, samples, 8) for _ in range(inputs)]).reshape(inputs, samples).T
        hidden = wander(rng, (samples, 2), plant.uniform(3, 30)) * (disturbance if inputs else 0.5)
        causes = np.c_[commands * (1 + scatter * rng.standard_normal(inputs)), hidden]
        states = np.transpose([lag(cause, plant.uniform(1, 8)) for cause in causes.T])
        linear = states @ plant.normal(size=(inputs + 2, sensors))
        readings = linear + plant.uniform(-0.2, 0.2, sensors) * linear**2 + plant.uniform(10, 100, sensors)
        readings += scatter * rng.standard_normal(sensors) + drift * wander(rng, readings.shape, 500)
        readings += noise * rng.standard_t(plant.choice([4, 8, 100]), readings.shape)
        readings[samples // 2 :, 0] += bias
        channels = {f"u_{i}": 2 + column for i, column in enumerate(commands.T)}
        channels |= {f"y{j}": column for j, column in enumerate(readings.T)}
        labels = np.where((np.arange(samples) >= samples // 2) & bool(bias), "sensor_y0", "healthy")
        return make_run(np.arange(samples, dtype=float), channels | {"fault": labels}, name=f"run_{number}")


def instrumented(sensors: int, number: int, samples: int = 1000, bias: float = 0.0) -> xr.Dataset:
    """A run of a plant with three commands and six states, seen by any number of sensors, at 20 Hz.

    Each sensor is a slightly curved mix of the states, with noise. ``bias`` is as for a `Rig`.
    """
    plant, rng = np.random.default_rng(0), np.random.default_rng([1, number])
    commands = np.transpose([steps(rng, samples, 15) for _ in range(3)])
    causes = np.tanh(commands @ plant.normal(size=(3, 6))) + 0.01 * wander(rng, (samples, 6), 40)
    states = np.transpose([lag(cause, plant.uniform(2, 15)) for cause in causes.T])
    channels = {f"u_{i}": 2 + column for i, column in enumerate(commands.T)}
    late = np.arange(samples) >= samples // 2
    for j in range(sensors):
        linear = states @ plant.normal(size=6) / 2
        curved = plant.uniform(10, 100) + linear + plant.uniform(-0.1, 0.1) * linear**2
        channels[f"y{j}"] = curved + 0.02 * rng.standard_normal(samples) + bias * late * (j == 0)
    labels = np.where(late & bool(bias), "sensor_y0", "healthy")
    return make_run(0.05 * np.arange(samples), channels | {"fault": labels}, name=f"run_{number}")
