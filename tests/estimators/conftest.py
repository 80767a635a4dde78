import numpy as np
import pytest

from lumen_id.datasets import make_run
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._families._network import Weights


def build_plant(*, health=("drive", "cooling"), command_delays=(1, 2), bend=0.0, twin=False, pole=0.7):
    """Two commands, three states, four sensors. With ``twin`` a third factor acts exactly as the first."""
    by_health = np.array([[0.08, 0.0], [0.0, 0.03], [0.02, -0.02]])[:, : len(health)]
    if twin:
        health, by_health = (*health, "friction"), np.c_[by_health, -by_health[:, 0]]
    a = np.array([[pole, 0.1, 0.0], [0.0, 0.9, 0.05], [0.1, 0.0, 0.6]])
    f = np.c_[a, [[0.3, 0.0], [0.02, 0.08], [0.0, 0.35]], by_health, np.zeros(3)]
    c = np.array([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [0.5, -0.4, 0.6]])
    h = np.c_[c, np.zeros((4, 3 + len(health)))]
    units = int(bool(bend))
    hidden = np.eye(units, f.shape[1])
    weights = Weights(f, np.full((3, units), -bend), hidden, h, np.full((4, units), bend), hidden)
    sensors = zip(("speed", "heat", "flow", "pressure"), (0, 2, 0, 3), (100.0, 300.0, 5.0, 40.0), strict=True)
    ports = Ports(
        dt=0.05,
        commands=Channels(
            Channel(name=name, delay=delay, nominal=0.5, scale=0.1)
            for name, delay in zip(("fuel", "air"), command_delays, strict=True)
        ),
        outputs=Channels(
            Channel(name=name, delay=delay, nominal=level, scale=level / 10, noise=level / 500,
                    error=level / 2000, error_time=1.0)
            for name, delay, level in sensors
        ),
        health=Channels(Channel(name=name, nominal=1.0, scale=0.05, low=0.8, high=1.2) for name in health),
    )  # fmt: skip
    return Network(ports, weights)


def draw_series(model, samples, seed, health=None):
    """Commands and readings, with the white noise and the slow error that the model declares."""
    rng, outputs = np.random.default_rng(seed), model.ports.outputs
    commands = np.repeat(rng.uniform(0.35, 0.65, (samples // 25 + 1, 2)), 25, axis=0)[:samples]
    clean = model.simulate(commands if health is None else np.c_[commands, health])
    slow, kept = rng.standard_normal(clean.shape), np.exp(-0.05)
    for k in range(1, samples):
        slow[k] = kept * slow[k - 1] + np.sqrt(1 - kept**2) * slow[k]
    return commands, clean + slow * outputs.array("error") + rng.standard_normal(clean.shape) * outputs.array(
        "noise"
    )


def as_run(model, commands, readings, name="run"):
    names = model.ports.commands.names + model.ports.outputs.names
    channels = dict(zip(names, np.c_[commands, readings].T, strict=True))
    return make_run(0.05 * np.arange(len(commands)), channels, name=name)


@pytest.fixture
def plant():
    return build_plant


@pytest.fixture
def series():
    return draw_series


@pytest.fixture
def run_of():
    return as_run
