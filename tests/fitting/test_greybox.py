import numpy as np
import pytest

from lumen_id import LumenError, Workers
from lumen_id.datasets import make_run
from lumen_id.engine import Engine, simulate
from lumen_id.fitting import fit_greybox
from lumen_id.models import GreyBox, Parameter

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
