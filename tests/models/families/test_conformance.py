"""What every model family must do."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from lumen_id import LumenError, Workers, load_model, predict
from lumen_id._families import FAMILIES, learned_families
from lumen_id.datasets import Runs
from lumen_id.engine import Engine, GasGeneratorEngine
from lumen_id.models import Channel, Channels, GreyBox, Parameter

LEARNED = learned_families()


def pipe(x, u, p):
    return (x[0] + p[0] * (u[0] ** 2 - x[0]), 0.9 * x[1] + p[1] * u[1] * x[0], x[1]), (
        x[0] * u[1],
        x[2] + x[0] ** 2,
    )


def grey_box():
    return GreyBox(
        pipe,
        dt=0.1,
        inputs=[Channel(name="a", delay=2, nominal=1.0), Channel(name="b", nominal=0.5)],
        outputs=["y", Channel(name="z", delay=1)],
        parameters={"rate": Parameter(0.3, 0, 1), "gain": Parameter(0.2)},
        state=[1.0, 1.0, 1.0],
    )


@pytest.fixture(params=FAMILIES)
def model(request, heater):
    physical = {"greybox": grey_box, "engine": Engine, "gas-generator": GasGeneratorEngine}
    built = physical[request.param]() if request.param in physical else heater.model(request.param)
    assert built.family == request.param
    return built


def excite(model, samples=40):
    inputs = model.ports.inputs
    wobble = np.random.default_rng(0).uniform(0, 0.1, (samples, len(inputs)))
    return inputs.array("nominal") + wobble * inputs.array("scale")


def test_stepping_equals_simulating(model):
    inputs = excite(model)
    state, stepped = model.rest_state(inputs[0]), []
    for row in inputs:
        state, outputs = model.step(state, row)
        stepped.append(outputs)
    np.testing.assert_allclose(stepped, model.simulate(inputs), rtol=1e-12)


def test_jacobians_match_differences(model):
    inputs, ports = excite(model), model.ports
    state = model.rest_state(inputs[0])
    for row in inputs[:10]:
        state = model.step(state, row)[0]
    signals = np.r_[ports.inputs.array("scale"), ports.outputs.array("scale")]
    state_scale = np.r_[model.state_scale, np.repeat(signals, ports.delays)]
    columns, rows = np.r_[state_scale, signals[: len(inputs.T)]], np.r_[state_scale, signals[len(inputs.T) :]]
    point = np.r_[state, inputs[10]]

    def stepped(z):
        return np.concatenate(model.step(z[: len(state)], z[len(state) :]))

    differences = (
        np.array([stepped(point + h) - stepped(point - h) for h in np.diag(1e-5 * columns)]).T / 2e-5
    )
    linear = model.linearize(state, inputs[10])
    exact = np.block([[linear.a, linear.b], [linear.c, linear.d]]) * columns
    tolerance = 5e-3 if isinstance(model, Engine | GasGeneratorEngine) else 1e-6
    np.testing.assert_allclose(
        exact / rows[:, None], differences / rows[:, None], atol=tolerance, rtol=tolerance
    )


def test_an_equilibrium_stays_and_has_the_static_gain(model):
    inputs, scale = excite(model)[0], model.ports.outputs.array("scale")
    rest = model.equilibrium(inputs)
    held = model.simulate(np.tile(inputs, (50, 1)), rest.state)
    np.testing.assert_allclose((held - rest.outputs) / scale, 0, atol=1e-7)
    move = np.eye(len(inputs))[0] * 1e-4 * model.ports.inputs[0].scale
    expected = model.linearize(rest.state, inputs).static_gain() @ move
    change = model.equilibrium(inputs + move).outputs - rest.outputs
    np.testing.assert_allclose(change / scale, expected / scale, rtol=0.02, atol=1e-6)


def test_a_model_is_immutable_and_a_changed_copy_has_no_stale_cache(model):
    before = model.simulate(inputs := excite(model))
    with pytest.raises(AttributeError, match="replace"):
        model.ports = model.ports
    with pytest.raises(ValueError, match="read-only"):
        model.state_scale[0] = 2.0
    late = Channels(replace(channel, delay=channel.delay + 3) for channel in model.ports.outputs)
    changed = model.replace(ports=replace(model.ports, outputs=late))
    np.testing.assert_allclose(changed.simulate(inputs)[3:], before[:-3], rtol=1e-9)
    np.testing.assert_array_equal(model.simulate(inputs), before)


def test_a_saved_model_reloads_the_same(model, tmp_path):
    model.save(tmp_path / "model.nc")
    loaded = load_model(tmp_path / "model.nc", function=getattr(model, "function", None))
    assert (loaded.family, loaded.ports, loaded.summary) == (model.family, model.ports, model.summary)
    np.testing.assert_equal(vars(loaded.noise_model), vars(model.noise_model))
    np.testing.assert_array_equal(loaded.region.outputs, model.region.outputs)
    np.testing.assert_array_equal(loaded.simulate(excite(model)), model.simulate(excite(model)))


@pytest.mark.parametrize("family", LEARNED)
def test_a_model_travels_to_a_worker(heater, family):
    model = heater.model(family)
    expected = model.simulate(excite(model))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).simulate(excite(model)), expected)


def test_wrong_shapes_are_refused(model):
    with pytest.raises(LumenError, match="takes"):
        model.simulate(np.ones((5, 40)))
    with pytest.raises(LumenError, match="rest_state"):
        model.step(np.ones(500), excite(model)[0])


@pytest.mark.parametrize("family", LEARNED)
def test_units_run_order_and_workers_change_nothing(heater, family):
    def converted(run):
        run = run.copy(deep=True)
        for name, factor, offset, unit in [
            ("pressure", 1e5, 0, "Pa"),
            ("temperature", 1, -273.15, "degC"),
            ("u_power", 1e3, 0, "W"),
        ]:
            run[name] = (run[name] * factor + offset).assign_attrs(run[name].attrs | {"units": unit})
        return run

    other = heater.fit(
        Runs([converted(run) for run in heater.runs()][::-1]), family=family, workers=Workers(2)
    )
    run = heater.run(50)
    expected, found = predict(heater.model(family), run), predict(other, run)
    np.testing.assert_allclose(found["pressure"] / 1e5, expected["pressure"], rtol=1e-6)
    np.testing.assert_allclose(found["temperature"] + 273.15, expected["temperature"], rtol=1e-6)


def test_a_grey_box_file_wants_the_same_function(tmp_path):
    def other(x, u, p):
        return (x[0], x[1], x[2]), (x[0], x[1])

    grey_box().save(tmp_path / "box.nc")
    with pytest.raises(LumenError, match="function=pipe"):
        load_model(tmp_path / "box.nc")
    with pytest.raises(LumenError, match="computes something else"):
        load_model(tmp_path / "box.nc", function=other)
