import numpy as np
import pytest

from lumen_id import LumenError, Workers, adapt
from lumen_id.engine import Engine
from lumen_id.fitting import RecursiveFit

CHANGE = {"gain": 0.88, "lag": 3}


@pytest.mark.parametrize(("family", "share"), [("neural", 0.3), ("narx", 0.5), ("ensemble", 0.3)])
def test_a_short_log_of_the_changed_plant_is_enough(heater, family, share):
    old, change = heater.model(family), CHANGE if family != "narx" else {"gain": 0.88}
    new = adapt(old, heater.runs([20, 21], **change), effort="quick", workers=Workers(1))
    assert new.family == family
    assert heater.error(new, **change).sum() < share * heater.error(old, **change).sum()
    assert new.ports.commands[0].delay == change.get("lag", 2)


def test_adapting_to_an_unchanged_plant_costs_less_than_the_sensor_noise(heater):
    old = heater.model()
    noise = old.ports.outputs.array("noise") / old.ports.outputs.array("scale")
    new = adapt(old, heater.runs([20, 21, 22]), workers=Workers(1))
    assert (heater.error(new) < heater.error(old) + noise).all()


def test_a_physical_model_is_sent_to_the_grey_box_fit(heater):
    with pytest.raises(LumenError, match="fit_greybox"):
        adapt(Engine(), heater.run(0))


def feed(online, run):
    table = run[["u_valve", "u_power", "wear", "pressure", "temperature"]].to_dataarray().values.T
    for row in table:
        online.update(row[:3], row[3:])
    return table[-1]


def test_the_recursive_fit_follows_a_change_and_survives_a_long_hold(heater):
    online, run = RecursiveFit(heater.model()), heater.run(30, samples=1500, gain=0.88)
    run["pressure"].values[::7] = np.nan
    last, before = feed(online, run), heater.error(heater.model(), gain=0.88).sum()
    assert heater.error(online.model, gain=0.88).sum() < 0.4 * before
    settled = online.model.equilibrium(last[:3]).outputs
    for noise in np.random.default_rng(0).normal(size=(8000, 2)) * [0.01, 0.05]:
        online.update(last[:3], settled + noise)
    assert heater.error(online.model, gain=0.88).sum() < before
