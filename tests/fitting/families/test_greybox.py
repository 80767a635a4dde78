import math
import pickle
from types import ModuleType

import numpy as np
import pytest

from lumen_id import LumenError, Workers
from lumen_id.datasets import make_run
from lumen_id.engine import Engine, simulate
from lumen_id.fitting import fit_greybox
from lumen_id.models import GreyBox, Parameter, load_model
from lumen_id.models._kernel import rollout

TRUE = {"inflow": 0.5, "valve": 0.8, "outflow": 0.2, "unused": 1.0}


def tank(x, u, p):
    return (x[0] + p[0] * p[1] * u[0] - p[2] * np.sqrt(max(x[0], 0.0)),), (x[0],)


def box(**parameters):
    declared = {name: Parameter(value, value, value) for name, value in TRUE.items()} | parameters
    return GreyBox(tank, dt=1.0, inputs=["u"], outputs=["level"], parameters=declared, state=[4.0])


def record(seed):
    random = np.random.default_rng(seed)
    u = np.repeat(random.uniform(0.5, 1.5, 20), 20)
    level = box().simulate(u, [7.0])[:, 0] + 0.05 * random.normal(size=400)
    return make_run(np.arange(400), {"u": u, "level": level})


def test_standard_errors_cover_the_truth():
    start, scores = box(inflow=Parameter(0.3, 0, 2), outflow=Parameter(0.3, 0, 1)), []
    for seed in range(30):
        result = fit_greybox(record(seed), start, effort="quick", workers=Workers(1))
        assert not result.inseparable
        scores += [
            (value - TRUE[name]) / result.standard_errors[name] for name, value in result.values.items()
        ]
    assert 0.6 < np.sqrt(np.mean(np.square(scores))) < 1.4


def test_parameters_that_the_data_cannot_separate_are_listed():
    free = {name: Parameter(0.6, 0.01, 2) for name in TRUE}
    result = fit_greybox(record(0), box(**free), workers=Workers(1))
    assert sorted(result.inseparable) == [("inflow", "valve"), ("unused",)]
    assert result.values["inflow"] * result.values["valve"] == pytest.approx(0.4, rel=0.03)


def test_bounds_hold():
    result = fit_greybox(record(0), box(outflow=Parameter(0.3, 0.25, 1)), effort="quick", workers=Workers(1))
    assert result.values == {"outflow": 0.25}
    assert result.at_bounds == ["outflow"]


def test_the_engine_is_a_grey_box():
    nominal = Engine()
    names = [name for name in nominal.parameters if "inertia" in name][:2]
    true = {name: 1.1 * nominal.parameters[name] for name in names}
    runs = simulate("excitation", runs=1, duration=20, parameters=true, workers=Workers(1))
    result = fit_greybox(runs, nominal, parameters=names, effort="quick", workers=Workers(1))
    assert result.values == pytest.approx(true, rel=0.04)


def test_a_function_of_the_wrong_shape_is_refused():
    with pytest.raises(LumenError, match="next state"):
        GreyBox(
            tank,
            dt=1,
            inputs=["u"],
            outputs=["a", "b"],
            parameters={n: Parameter(1.0) for n in "abc"},
            state=[1.0],
        )


GAIN, BRIM = 1.0, np.array([100.0])


def gain():
    return GAIN


def scaled(x, u, p):
    return (min(0.5 * x[0] + gain() * u[0], BRIM[0]),), (x[0],)


def simple(function, **options):
    return GreyBox(
        function, **{"dt": 1, "inputs": "u", "outputs": "y", "parameters": {"a": 0.5}, "state": 1.0} | options
    )


def settled(model):
    return model.simulate(np.ones(3))[-1, 0]


def test_a_model_has_the_constants_of_the_moment_it_was_made(monkeypatch, tmp_path):
    first = simple(scaled)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    second = simple(scaled)
    assert settled(second) == pytest.approx(6)
    for same in (first, first.with_parameters({"a": 0.1}), pickle.loads(pickle.dumps(first))):
        assert settled(same) == pytest.approx(2)
    first.save(tmp_path / "first.nc")
    second.save(tmp_path / "second.nc")
    assert settled(load_model(tmp_path / "second.nc", function=scaled)) == pytest.approx(6)
    with pytest.raises(LumenError, match="GAIN"):
        load_model(tmp_path / "first.nc", function=scaled)
    monkeypatch.setitem(globals(), "BRIM", np.array([50.0]))  # which no point of the fingerprint reaches
    with pytest.raises(LumenError, match="BRIM"):
        load_model(tmp_path / "second.nc", function=scaled)


def test_a_closure_and_a_module_of_constants_are_read_anew_too():
    settings, table = ModuleType("settings"), np.array([1.0])
    settings.pole = 0.5

    def lag(x, u, p):
        return (settings.pole * x[0] + table[0] * u[0],), (x[0],)

    first = simple(lag)
    settings.pole, table[0] = 0.75, 2.0
    assert (settled(first), settled(simple(lag))) == pytest.approx((2, 8))


def brittle(x, u, p):
    if u[0] > 5:
        raise ValueError("too much")
    return (0.5 * x[0] + (u[0] if u[0] >= 0 else p[7]),), (max(0.0, x[0]),)


def test_an_error_or_a_bad_index_in_the_function_is_raised_and_never_gives_numbers():
    model = simple(brittle)
    for command, words in [(9.0, "too much"), (-1.0, "IndexError")]:
        commands = np.r_[np.ones(20), np.full(20, command)]
        with pytest.raises(LumenError, match=words):
            model.simulate(commands)
        with pytest.raises(LumenError, match=words):
            model.step([1.0], [command])
        outputs = np.empty((40, 1))
        rollout(model.kernel, np.ones(1), np.r_[commands[:21], np.ones(19)][:, None], outputs)
        assert np.isfinite(outputs[:20]).all() and np.isnan(outputs[20:]).all()
    assert settled(model) == pytest.approx(2)
    with pytest.raises(LumenError, match="IndexError"):
        fit_greybox(
            make_run(np.arange(200), dict.fromkeys("uy", np.tile(commands, 5))), model, workers=Workers(1)
        )


def two_tanks(x, u, p):
    between = p[0] * math.sqrt(x[0])
    return (x[0] + u[0] - between, x[1] + between - p[0] * math.sqrt(x[1])), (x[1],)


def test_a_model_that_simulates_can_be_saved_though_python_would_raise_off_its_domain(tmp_path):
    model = simple(two_tanks, state=[1.0, 1.0], state_scale=2.0)
    model.save(tmp_path / "tanks.nc")
    commands = np.linspace(0.4, 0.8, 30)
    again = load_model(tmp_path / "tanks.nc", function=two_tanks)
    np.testing.assert_array_equal(again.simulate(commands), model.simulate(commands))
    assert np.isfinite(model.linearize([0.0, 0.0], [0.0]).a).all()


def test_natural_mistakes_get_an_answer():
    start = box(outflow=Parameter(0.3, 0, None))
    result = fit_greybox(record(0), start, parameters="outflow", effort="quick", seed=1.0, workers=1)
    assert result.values["outflow"] == pytest.approx(0.2, rel=0.02)
    for mistake, words in [
        (lambda: fit_greybox(start, record(0)), "order of the arguments"),
        (lambda: fit_greybox(record(0), start, seed=-1), "seed"),
        (lambda: start.with_parameters({"outflow": 1e200}), "finite number"),
        (lambda: simple(two_tanks, parameters=[0.5]), "by name"),
        (lambda: simple(two_tanks, dt=0), "dt"),
        (lambda: simple(two_tanks, state=[1.0, np.nan]), "finite numbers"),
        (lambda: simple(two_tanks), "IndexError"),
        (lambda: simple("two_tanks"), "plain function"),
    ]:
        with pytest.raises(LumenError, match=words):
            mistake()
