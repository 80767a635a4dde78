"""A small pump rig with two valves, written apart from the model that the diagnoser is given."""

from collections import namedtuple

import numpy as np
import pytest

from lumen_id import Workers
from lumen_id.datasets import make_run
from lumen_id.diagnosis import fit_diagnoser
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._families._network import Weights

SENSORS = {"x_a": 0.5, "x_b": 0.5, "speed": 100.0, "flow": 5.0, "heat": 300.0, "pressure": 40.0, "level": 2.0}
# Speed, flow and heat respond to themselves, the two positions, and drive, friction, cooling and a leak.
DYNAMICS = np.array([[0.7, 0.05, 0], [0.1, 0.6, 0], [0.03, -0.02, 0.92]])
BY_POSITION = np.array([[0.3, 0], [0, 0.35], [0.0, 0.03]])
BY_HEALTH = np.array([[0.1, -0.1, 0, 0], [0, 0, 0, -0.1], [0, 0, -0.04, 0]])
READOUT = np.array([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [0.5, 0.6, -0.2], [0.6, -0.5, 0.3]])
HEALTH = ("drive", "friction", "cooling")


Fault = namedtuple("Fault", "name first size mode last", defaults=("gain", None))


def rig_run(seed, samples=500, faults=(), ageing=0.0, name=None):
    """``faults`` holds the arguments of `Fault`."""
    rng = np.random.default_rng(seed)
    commands = np.repeat(rng.uniform(0.35, 0.65, (samples // 15 + 1, 2)), 15, axis=0)[:samples]
    health, speeds = np.zeros((samples, 4)), np.full((samples, 2), 0.6)
    health[:, 0] = -ageing * np.arange(samples) / samples
    labels, faults = np.full(samples, "healthy", "U20"), [Fault(*fault) for fault in faults]
    for fault, first, size, _, last in faults:
        labels[first:last] = fault
        if fault in (*HEALTH, "leak"):
            health[first:last, (*HEALTH, "leak").index(fault)] += size
        elif fault.startswith(("stuck", "slow")):
            speeds[first:last, "ab".index(fault[-1])] = size
    position = (commands[0] - 0.5) / 0.1
    state, scaled = np.linalg.solve(np.eye(3) - DYNAMICS, BY_POSITION @ position), np.empty((samples, 7))
    for k in range(samples):
        scaled[k] = *position, *(READOUT @ state)
        scaled[k, 5] += 0.02 * state[0] ** 2
        scaled[k, 6] -= 12 * health[k, 3]
        state = (
            DYNAMICS @ state
            + BY_POSITION @ position
            + BY_HEALTH @ health[k] / 0.05
            + 0.002 * rng.standard_normal(3)
        )
        position = position + speeds[k] * ((commands[max(k - 1, 0)] - 0.5) / 0.1 - position)
    levels = np.array(list(SENSORS.values()))
    readings = (
        levels
        + scaled * np.r_[0.1, 0.1, levels[2:] / 10]
        + levels * 0.003 * rng.standard_normal((samples, 7))
    )
    for fault, first, size, mode, last in faults:
        if fault.startswith("sensor_"):
            j = list(SENSORS).index(fault[7:])
            part = readings[first:last, j]
            part[:] = {
                "gain": part * (1 + size),
                "bias": part + size,
                "drift": part + size * np.arange(len(part)),
                "frozen": part[0],
                "missing": np.nan,
            }[mode]
    channels = {"u_a": commands[:, 0], "u_b": commands[:, 1], **dict(zip(SENSORS, readings.T, strict=True))}
    return make_run(0.05 * np.arange(samples), channels | {"fault": labels}, name=name or f"run_{seed}")


def rig_model(with_health=True):
    """The rig's linear part. It knows neither the leak nor the bend in the pressure."""
    count = len(HEALTH) * with_health
    f = np.zeros((5, 8 + count))
    f[:2, :2], f[:2, 5:7] = 0.4 * np.eye(2), 0.6 * np.eye(2)
    f[2:, :2], f[2:, 2:5], f[2:, 7:-1] = BY_POSITION, DYNAMICS, BY_HEALTH[:, :count]
    h, none = np.zeros((7, 8 + count)), np.zeros((0, 8 + count))
    h[:2, :2], h[2:, 2:5] = np.eye(2), READOUT
    ports = Ports(
        dt=0.05,
        commands=Channels(Channel(name=name, delay=1, nominal=0.5, scale=0.1) for name in ("u_a", "u_b")),
        outputs=Channels(
            Channel(name=name, nominal=level, scale=0.1 if name[0] == "x" else level / 10,
                    noise=0.003 * level, error=0.001 * level, error_time=1.0)
            for name, level in SENSORS.items()
        ),
        health=Channels(Channel(name=n, nominal=1.0, scale=0.05, low=0.8, high=1.2) for n in HEALTH[:count]),
    )  # fmt: skip
    return Network(ports, Weights(f, np.zeros((5, 0)), none, h, np.zeros((7, 0)), none))


@pytest.fixture(scope="session")
def rig():
    return rig_run


@pytest.fixture(scope="session")
def model_of_rig():
    return rig_model


@pytest.fixture(scope="session")
def rig_diagnoser():
    return fit_diagnoser([rig_run(seed) for seed in range(9)], model=rig_model(), workers=Workers(1))
