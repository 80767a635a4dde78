"""Small models of each family, with dead times, scaling and a health input."""

import numpy as np

from lumen_id.models import Channel, Channels, Ensemble, Network, Ports
from lumen_id.models._families._ensemble import MemberNoise
from lumen_id.models._families._narx import Narx, Terms
from lumen_id.models._families._network import Weights

FAMILIES = ["linear", "wiener", "neural", "narx", "ensemble"]
PORTS = Ports(
    dt=0.05,
    commands=Channels([Channel(name="u.a", delay=2, nominal=0.4, scale=0.1), Channel(name="u_b", scale=3.0)]),
    health=Channels([Channel(name="eta", nominal=1.0, scale=0.05)]),
    outputs=Channels(
        [Channel(name="p", unit="bar", delay=3, nominal=60.0, scale=8.0), Channel(name="O/F", scale=0.2)]
    ),
)


def weights(seed, state_units, output_units):
    rng = np.random.default_rng(seed)
    shapes = [(4, 8), (4, state_units), (state_units, 8), (2, 8), (2, output_units), (output_units, 8)]
    return Weights(*(0.25 * rng.normal(size=shape) for shape in shapes))


def build(family):
    if family == "narx":
        products = ((), ((0, 1),), ((2, 0), (1, 2)), ((3, 1), (3, 1), (4, 0)), ((1, 1),), ((0, 2), (2, 3)))
        return Narx(
            PORTS, Terms(2, 3, (0, 0, 0, 1, 1, 1), products), np.array([0.1, 0.6, 0.3, 0.5, 0.4, 0.2])
        )
    if family == "ensemble":
        noise = MemberNoise(np.zeros((3, 4, 2)), np.zeros((3, 4)), np.zeros((3, 4, 1)), np.zeros((3, 1, 8)))
        return Ensemble(PORTS, [weights(seed, 5, 3) for seed in range(3)], noise)
    return Network(PORTS, weights(0, *{"linear": (0, 0), "wiener": (0, 3), "neural": (5, 3)}[family]))


def excitation(seed, samples=12):
    noise = np.random.default_rng(seed).normal(size=(samples, 3))
    return PORTS.inputs.array("nominal") + 0.5 * PORTS.inputs.array("scale") * noise
