"""A small plant that shares no equations with any model family, and fits of it that tests reuse."""

import os
from functools import cache

import numpy as np
import pytest

from lumen_id import Workers, fit
from lumen_id.datasets import Runs, make_run

DT = 0.1


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["LUMEN_ID_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def heater_run(seed, *, samples=300, noise=1.0, gain=1.0, lag=2):
    """A heated pipe with a valve. Commands act ``lag`` samples late, and the thermometer reads 3 late."""
    random = np.random.default_rng(seed)
    holds = np.repeat(np.arange(samples), np.r_[20, random.integers(4, 25, samples - 1)])[:samples]
    valve, power = random.uniform([0.2, 1.0], [0.9, 3.0], (samples, 2))[holds].T
    wear = np.full(samples, random.uniform(0.8, 1.1))
    flow, heat, readings = 0.0, 0.0, []
    for k in range(-200, samples):
        readings.append((2 + flow**2 / 4, 300 + heat))
        then = max(k - lag, 0)
        flow += 0.35 * (4 * gain * wear[0] * np.sqrt(valve[then]) - flow)
        heat += 1.5 * power[then] - (0.05 + 0.03 * flow) * heat
    pressure, temperature = np.array(readings[200:])[:, 0], np.array(readings[197:-3])[:, 1]
    channels = {"u_valve": valve, "u_power": power, "wear": wear}
    channels["pressure"] = pressure + 0.01 * noise * random.normal(size=samples)
    channels["temperature"] = temperature + 0.05 * noise * random.normal(size=samples)
    units, roles = {"pressure": "bar", "temperature": "K", "u_power": "kW"}, {"wear": "truth"}
    return make_run(DT * np.arange(samples), channels, name=f"run_{seed}", units=units, roles=roles)


class Heater:
    run = staticmethod(heater_run)

    def runs(self, seeds=range(12), **options):
        return Runs([heater_run(seed, **options) for seed in seeds])

    def fit(self, runs=None, **options):
        defaults = {
            "inputs": ["u_valve", "u_power"],
            "outputs": ["pressure", "temperature"],
            "health": ["wear"],
        }
        defaults |= {"effort": "quick", "workers": Workers(1)}
        return fit(self.runs() if runs is None else runs, **(defaults | options))

    @cache  # noqa: B019
    def model(self, family="neural"):
        return self.fit(family=family)

    def error(self, model, **options):
        """The free-run RMS error on new, noise-free runs, as a share of each output's spread."""
        from lumen_id import predict

        runs, names = self.runs(range(100, 104), noise=0, **options), ["pressure", "temperature"]
        errors = np.concatenate([(predict(model, run)[names] - run[names]).to_dataarray().T for run in runs])
        return np.sqrt(np.mean(errors**2, axis=0)) / self.model("linear").ports.outputs.array("scale")


@pytest.fixture(scope="session")
def heater():
    return Heater()
