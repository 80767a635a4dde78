import json
import subprocess
import sys

import casadi
import control
import numpy as np
import pytest
import torch

from lumen_id import LumenError
from lumen_id.cli import main
from lumen_id.models import export, to_casadi, to_control, to_torch
from tests.models.export.examples import FAMILIES, build, excitation


@pytest.fixture(params=FAMILIES)
def model(request):
    return build(request.param)


def busy_point(model, seed=0):
    state, (*earlier, inputs) = model.rest_state(), excitation(seed)
    for row in earlier:
        state = model.step(state, row)[0]
    return state, inputs


def jacobian(model, state, inputs):
    slopes = model.linearize(state, inputs)
    return np.block([[slopes.a, slopes.b], [slopes.c, slopes.d]])


def test_torch_agrees_in_values_and_jacobians(model):
    module = to_torch(model)
    series = np.array([excitation(seed) for seed in range(3)])
    outputs = module.simulate(module.rest_state.repeat(3, 1), torch.tensor(series))
    np.testing.assert_allclose(outputs, [model.simulate(u, model.rest_state()) for u in series], atol=1e-11)

    state, inputs = busy_point(model)
    found = torch.autograd.functional.jacobian(
        lambda point: torch.cat(module(point[None, :-3], point[None, -3:]), dim=1)[0],
        torch.tensor(np.r_[state, inputs]),
    )
    np.testing.assert_allclose(found, jacobian(model, state, inputs), atol=1e-11)


def test_the_torch_module_follows_a_change_of_precision(model):
    state, inputs = busy_point(model)
    outputs = to_torch(model).float()(torch.tensor(state[None]).float(), torch.tensor(inputs[None]).float())[
        1
    ]
    assert outputs.dtype == torch.float32
    np.testing.assert_allclose(outputs[0], model.step(state, inputs)[1], rtol=1e-4, atol=1e-5)


def test_casadi_agrees_in_values_and_jacobians(model):
    function, (state, inputs) = to_casadi(model), busy_point(model)
    point = casadi.MX.sym("point", len(state) + 3)
    result = casadi.vertcat(*function(point[:-3], point[-3:]))
    values, slopes = casadi.Function("both", [point], [result, casadi.jacobian(result, point)])(
        np.r_[state, inputs]
    )
    np.testing.assert_allclose(values.full()[:, 0], np.concatenate(model.step(state, inputs)), atol=1e-11)
    np.testing.assert_allclose(slopes.full(), jacobian(model, state, inputs), atol=1e-11)


def test_python_control_reproduces_small_and_large_responses(model):
    nominal, series = model.complete_inputs(None), excitation(1)
    system, rest = to_control(model), model.equilibrium()
    assert (system.dt, system.input_labels, system.output_labels) == (
        0.05,
        ["u_a", "u_b", "eta"],
        ["p", "O/F"],
    )
    small = (model.simulate(nominal + 1e-5 * (series - nominal), rest.state) - rest.outputs) / 1e-5
    np.testing.assert_allclose(
        control.forced_response(system, U=(series - nominal).T).outputs.T, small, atol=1e-4
    )

    large = control.input_output_response(
        to_control(model, linear=False), 0.05 * np.arange(12), series.T, rest.state
    )
    np.testing.assert_allclose(large.outputs.T, model.simulate(series, rest.state), atol=1e-9)


LOAD = """
import json, sys
sys.modules["lumen_id"] = None
import casadi, torch
card = json.load(open("m.casadi.json"))
state, inputs = json.load(open("point.json"))
results = [[*map(float, casadi.vertcat(*casadi.Function.load("m.casadi")(state, inputs)).full().ravel())]]
for module in (torch.jit.load("m.pt"), torch.export.load("m.pt2").module()):
    assert module.rest_state.tolist() == card["rest_state"]
    for batch in (1, 5):
        rows = ([state] * batch, [inputs] * batch)
        arguments = [torch.tensor(row, dtype=torch.float64, requires_grad=True) for row in rows]
        result = torch.cat(module(*arguments), dim=1)
        result.sum().backward()
        assert arguments[1].grad.abs().sum() > 0
        results.append(result[-1].tolist())
print(json.dumps(results))
"""


@pytest.mark.parametrize("family", ["narx", "ensemble"])
def test_exported_files_load_without_lumen_id(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = build(family)
    model.save("model.nc")
    for target, name in (("casadi", "m.casadi"), ("torch", "m.pt"), ("torch", "m.pt2")):
        assert main(["export", "model.nc", "--to", target, "--out", name]) == 0
    state, inputs = busy_point(model)
    (tmp_path / "point.json").write_text(json.dumps([state.tolist(), inputs.tolist()]))
    done = subprocess.run([sys.executable, "-c", LOAD], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(
        json.loads(done.stdout), [np.concatenate(model.step(state, inputs))] * 5, atol=1e-11
    )
    card = json.loads((tmp_path / "m.pt.json").read_text())
    assert (card["dt"], card["outputs"][0]["unit"], card["inputs"][0]["delay"]) == (0.05, "bar", 2)


def test_a_refused_export_leaves_the_old_file(tmp_path):
    path = tmp_path / "m.pt"
    path.write_text("old")
    with pytest.raises(LumenError, match="torch, casadi"):
        export(build("linear"), path, to="fortran")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
