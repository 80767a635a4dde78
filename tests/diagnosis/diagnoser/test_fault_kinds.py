"""A new kind of fault is one class."""

import pickle

import pytest

from lumen_id import LumenError, Workers
from lumen_id.diagnosis import Monitor, diagnose, fit_diagnoser, load_diagnoser, verdict
from lumen_id.diagnosis._diagnoser._fault_kinds import KINDS, Prior, SensorFault, ValveFault


class Lag(SensorFault):
    mode, sentence = "lag", "Sensor {part} lags"

    def prior(self, channel):
        return Prior(0.4, mean=0.7, sign=1)

    @staticmethod
    def effect(signal, age, memory):
        return memory - signal

    @staticmethod
    def recall(signal, measured, age, memory):
        return memory + 0.1 * (signal - memory)


class Offset(ValveFault):
    mode, prefix = "offset", "offset_"

    def prior(self, channel):
        return Prior(channel.scale)

    @staticmethod
    def effect(signal, age, memory):
        return 1.0

    def words(self, part, size, unit):
        return f"Valve {part} is off by {size:+.2f}"


@pytest.fixture(scope="module")
def extended(rig, model_of_rig):
    with pytest.MonkeyPatch.context() as patch:
        for kind in (Lag(), Offset()):
            patch.setitem(KINDS, kind.mode, kind)
        yield fit_diagnoser([rig(seed) for seed in range(6)], model=model_of_rig(), workers=Workers(1))


def test_a_new_sensor_fault_is_named(rig, extended):
    run = rig(120)
    flow, true = run["flow"].to_numpy(), run["flow"].to_numpy().copy()
    for k in range(200, 500):
        flow[k] = flow[k - 1] + 0.1 * (true[k - 1] - flow[k - 1])
    result = diagnose(extended, run)
    assert verdict(result).startswith("Sensor flow lags from 10")
    assert not result["alarm"][:200].any() and (result["fault"][230:] == "sensor_flow").all()


def test_a_new_valve_fault_is_named_and_sized(rig, extended):
    run = rig(121)
    run["u_b"][200:] -= 0.05
    result = diagnose(extended, run)
    assert verdict(result).startswith("Valve b is off by +0.05 from 10")
    assert not result["alarm"][:200].any() and (result["faults"][230:] == "offset_b").all()
    assert pickle.loads(pickle.dumps(Monitor(extended))).labels == extended.labels


def test_a_stored_diagnoser_keeps_the_kinds_that_it_was_calibrated_for(extended, tmp_path, monkeypatch):
    extended.save(tmp_path / "d.nc")
    monkeypatch.setitem(KINDS, "later", Offset())
    assert load_diagnoser(tmp_path / "d.nc").hypotheses == extended.hypotheses
    monkeypatch.delitem(KINDS, "lag")
    with pytest.raises(LumenError, match="'lag' faults"):
        load_diagnoser(tmp_path / "d.nc")
