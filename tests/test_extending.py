"""A model family, a candidate, an engine fault and a log format each take their own code and one row of a table."""

import json

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id import LumenError, Workers, fit, load_model, read
from lumen_id._families import FAMILIES, Family
from lumen_id.cli import main
from lumen_id.datasets import make_run
from lumen_id.datasets._logs._formats import READERS
from lumen_id.datasets._recording import Column, Recording, Table
from lumen_id.engine import HEALTH, Engine, fault_ranges, simulate
from lumen_id.engine._plant._conditions import FAULT_KINDS
from lumen_id.fitting._families._table import LINEAR
from lumen_id.fitting._optimiser._estimate import Structure
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._search import CandidateKind
from lumen_id.models import Kernel, Model, StepFunction, to_torch


@StepFunction
def lag_step(parameters, layout, z, out, jacobian, work, differentiate):
    """Each state has a row of parameters: its pole, a gain for each input, an offset, and two to read it."""
    n, m = layout[0], layout[0] + layout[1]
    for i in range(2 * n * m if differentiate else 0):
        jacobian[i] = 0.0
    for j in range(n):
        row = j * (m - n + 4)
        end = row + m - n + 1
        out[j] = parameters[row] * z[j] + parameters[end]
        out[n + j] = parameters[end + 1] * z[j] + parameters[end + 2]
        for i in range(n, m):
            out[j] += parameters[row + 1 + i - n] * z[i]
            if differentiate:
                jacobian[j * m + i] = parameters[row + 1 + i - n]
        if differentiate:
            jacobian[j * m + j], jacobian[(n + j) * m + j] = parameters[row], parameters[end + 1]


def lag_kernel(rows, scale=1.0, nominal=0.0):
    n, inputs = len(rows), rows.shape[1] - 2
    parameters = np.column_stack([rows, np.ones(n) * scale, np.ones(n) * nominal]).ravel()
    return Kernel(lag_step.address, parameters, np.array([n, inputs]), n, inputs, n, 1)


class Lags(Model):
    """Each output is a first-order lag. ``rows`` act on standardised signals."""

    family = "lags"

    def __init__(self, ports, rows):
        super().__init__(ports, np.zeros(len(rows)), np.ones(len(rows)))
        self.rows = rows

    def make_kernel(self):
        rows, inputs, outputs = self.rows.copy(), self.ports.inputs, self.ports.outputs
        rows[:, 1:-1] /= inputs.array("scale")
        rows[:, -1] -= rows[:, 1:-1] @ inputs.array("nominal")
        return lag_kernel(rows, outputs.array("scale"), outputs.array("nominal"))

    def portable_step(self):
        def step(constants, z, join):
            return join([z @ constants["matrix"] + constants["offset"], z[:, : self.order]])

        return step, {
            "matrix": np.c_[np.diag(self.rows[:, 0]), self.rows[:, 1:-1]].T,
            "offset": self.rows.T[-1:],
        }

    def to_stored(self):
        return {}, {"rows": self.rows}

    @classmethod
    def from_stored(cls, ports, settings, arrays):
        return cls(ports, arrays["rows"])


class LagStructure(Structure):
    def __init__(self, rows, spread):
        super().__init__(rows.ravel(), np.full(rows.size, spread**-2))
        self.shape = rows.shape

    def kernel(self, parameters):
        return lag_kernel(parameters.reshape(self.shape))

    def model(self, parameters, ports):
        return Lags(ports, parameters.reshape(self.shape))


def propose_lags(search):
    n, inputs = len(search.sample.ports.outputs), len(search.sample.ports.inputs)
    structure = LagStructure(np.c_[np.full(n, 0.5), np.zeros((n, inputs + 1))], 10.0)
    return [Candidate.start(structure, structure.centre, search.sample)]


LAGS = [CandidateKind(propose_lags)]


def lags_prior(model, freedom, feedback):
    return LagStructure(model.rows, freedom)


def test_a_new_family_reaches_every_command(heater, tmp_path, monkeypatch, capsys):
    row = Family(f"{__name__}:Lags", fit=f"{__name__}:LAGS", prior=f"{__name__}:lags_prior")
    monkeypatch.setitem(FAMILIES, "lags", row)
    monkeypatch.chdir(tmp_path)
    heater.runs().save("runs.nc")
    options = "--inputs u_valve,u_power --outputs pressure,temperature --health wear --effort quick"
    for command in (
        f"fit runs.nc {options} --model lags --out lags.nc",
        "fit runs.nc --from lags.nc --effort quick --out adapted.nc",
        "track adapted.nc runs.nc --out health.nc",
        f"compare runs.nc {options} --models lags,linear --json",
    ):
        capsys.readouterr()
        assert main(command.split()) == 0
    scores = {entry["family"]: entry["score"] for entry in json.loads(capsys.readouterr().out)["ranking"]}
    assert scores["lags"] < 1.5 * scores["linear"]
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    assert "ensemble, lags" in " ".join(capsys.readouterr().out.split())

    model = load_model("lags.nc")
    module = to_torch(model)
    _, outputs = module(module.rest_state[None], module.nominal_inputs[None])
    np.testing.assert_allclose(outputs[0], model.equilibrium().outputs)
    monkeypatch.delitem(FAMILIES, "lags")
    with pytest.raises(LumenError, match="does not know the model family 'lags'"):
        load_model("lags.nc")


def test_a_new_candidate_wins_where_it_scores_best_and_only_there(monkeypatch):
    def winner(denominator):
        random = np.random.default_rng(0)
        u = np.repeat(random.uniform(-1, 1, 200), 5)
        y = lfilter([0, 0.3], denominator, u) + 0.01 * random.normal(size=len(u))
        run = make_run(np.arange(len(u)), {"u": u, "y": y})
        return fit(run, inputs="u", outputs="y", family="linear", order=4, effort="quick", workers=1).family

    assert winner([1, -0.7]) == "linear"
    monkeypatch.setattr("lumen_id.fitting._families._table.LINEAR", [*LINEAR, CandidateKind(propose_lags)])
    assert winner([1, -0.7]) == "lags"
    assert winner([1, -1.5, 0.8]) == "linear"


@pytest.mark.parametrize("kind", FAULT_KINDS, ids=lambda kind: kind.names[0])
def test_each_kind_of_engine_fault_has_a_term_and_is_in_the_campaigns(kind):
    engine = Engine()
    run = simulate("health", duration=5, workers=Workers(1))[0]
    assert kind.names in [drawn.names for drawn in fault_ranges(every_kind=True)]
    for name in kind.names:
        inputs = engine.complete_inputs(None)
        inputs[len(engine.ports.commands) + HEALTH.index(name)] += kind.sizes[1]
        change = engine.equilibrium(inputs).outputs / engine.equilibrium().outputs - 1
        assert np.abs(change).max() > 0.005
        assert run[name].attrs["role"] == "truth"


def test_a_new_log_format_gets_clocks_units_and_folders(tmp_path, monkeypatch):
    def read_json(path, settings):
        channels = json.loads(path.read_text("utf-8"))
        return Recording(
            [Table([Column(c["name"], np.array(c["data"], float), c["unit"]) for c in channels])]
        )

    monkeypatch.setitem(READERS, ".json", read_json)
    clock = {"name": "time", "unit": "ms", "data": [0, 50, 100, 200, 250]}
    (tmp_path / "a.json").write_text(
        json.dumps([clock, {"name": "p", "unit": "bar", "data": [1.5, 2, 3, 4, 5]}])
    )
    (tmp_path / "b.json").write_text("{")
    runs = read(tmp_path, channel_map={"channels": {"p": {"to": "kPa"}}}, skip_bad=True)
    np.testing.assert_allclose(runs["a"]["p"], [150, 200, 300, np.nan, 400, 500])
    assert "b.json" in runs.skipped[0]
