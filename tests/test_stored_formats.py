"""Files of format 1 must open, and give the same results, in every later release.

Never rewrite a released fixture. Running this file writes those that are missing, with their results.
They are kept gzipped, since most of a small netCDF file is padding.

results.json is what the release gave. A filter allows for a start in motion and holds back outliers, which the
release's did not, so revised.json has the exact results of the files that hold one. Their decisions stay the same.
"""

import gzip
import json
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from lumen_id import Workers, diagnose, fit_diagnoser, load_diagnoser, load_model, predict, read
from lumen_id._families import FAMILIES, learned_families
from lumen_id.control import load_policy, model_task, train_policy
from lumen_id.control._pi._pi import rule_of_thumb
from lumen_id.datasets import Runs, channel_matrix, make_run
from lumen_id.diagnosis._capability._capability import fit_capability, load_capability
from lumen_id.engine import Engine, GasGeneratorEngine
from lumen_id.estimators import fit_fleet, load_fleet
from lumen_id.models import GreyBox, Parameter

FOLDER = Path(__file__).parent / "fixtures" / "format-1"
INPUTS, OUTPUTS = ["u_valve", "u_power"], ["pressure", "temperature"]


def opened(kind, use, source=FOLDER):
    with TemporaryDirectory() as folder:
        path = Path(folder, f"{kind}.nc")
        path.write_bytes(gzip.decompress((source / f"{kind}.nc.gz").read_bytes()))
        return use(path)


def probe():
    """A run whose pressure sensor fails halfway."""
    return opened("runs", read)[0]


def sampled(run, names):
    return channel_matrix(run, names)[::20]


def free_run(path):
    return sampled(predict(load_model(path), probe(), interval=0.95), [*OUTPUTS, "pressure_high"])


def heater_step(x, u, p):
    flow, heat = x[0] + p[0] * (4 * u[0] ** 0.5 - x[0]), x[1] + 1.5 * u[1] - (p[1] + 0.03 * x[0]) * x[1]
    return (flow, heat), (2 + x[0] ** 2 / 4, 300 + x[1])


def engine_response(path):
    engine = load_model(path)
    inputs = np.tile(engine.ports.inputs.array("nominal"), (40, 1))
    inputs[10:, 0] += 0.1
    return engine.simulate(inputs)[::13]


def diagnosis(path):
    return sampled(diagnose(load_diagnoser(path), probe()), ["score", "alarm", "p_drift", "p_leak", "wear"])


def policy_commands(path):
    controller = load_policy(path).controller(supervised=False)
    controller.reset([0.5, 2.0])
    return [controller.step(readings, [4.0]).copy() for readings in channel_matrix(probe(), OUTPUTS)[:8]]


def history(life, share=1.0):
    ages = np.linspace(0, share * life, 30)
    noise = 0.002 * np.random.default_rng(int(life)).normal(size=30)
    return make_run(ages, {"eta": 1 - 0.2 * (ages / life) ** 1.5 + noise}, name=f"unit_{life}")


RESULTS = {
    "runs": lambda path: sampled(read(path)[0], [*INPUTS, *OUTPUTS]),
    **dict.fromkeys(learned_families(), free_run),
    "greybox": lambda path: sampled(predict(load_model(path, function=heater_step), probe()), OUTPUTS),
    "engine": engine_response,
    "gas-generator": engine_response,
    "diagnoser": diagnosis,
    "capability": lambda path: sampled(load_capability(path).assess(probe()), ["score"]),
    "fleet": lambda path: load_fleet(path).remaining_life(history(100, 0.5)).interval(),
    "policy": policy_commands,
}


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@pytest.mark.parametrize("kind", RESULTS)
def test_a_stored_file_gives_its_stored_results(kind):
    expected = (stored("results") | stored("revised"))[kind]
    np.testing.assert_allclose(opened(kind, RESULTS[kind]), expected, rtol=1e-4, atol=1e-6)


def test_files_that_hold_a_filter_decide_as_the_release_did():
    released, now = np.array(stored("results")["diagnoser"]), opened("diagnoser", diagnosis)
    np.testing.assert_allclose(now[:, 1:4], released[:, 1:4], rtol=1e-4, atol=1e-6)  # alarms and names
    np.testing.assert_allclose(now[1:, 4], released[1:, 4], atol=0.002)  # health, after the first sample
    np.testing.assert_allclose(opened("policy", policy_commands), stored("results")["policy"], rtol=0.01)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_diagnoser_of_a_later_format_gives_its_stored_results(version):
    folder = FOLDER.with_name(f"format-{version}")
    expected = json.loads((folder / "diagnoser.json").read_text())
    np.testing.assert_allclose(opened("diagnoser", diagnosis, folder), expected, rtol=1e-4, atol=1e-6)


def test_every_model_family_has_a_fixture():
    assert FAMILIES.keys() <= RESULTS.keys()


def write_missing():
    from conftest import Heater

    heater, alone = Heater(), Workers(1)

    @cache
    def model(family):
        fitted = heater.fit(family=family, order=2, hidden=None if family in ("linear", "narx") else 3)
        return fitted.replace(visited=fitted.visited[::8])

    def faulty(seed, name):
        run = heater.run(seed)
        late = run["time"].values > 15
        run["pressure" if name == "leak" else "temperature"].values[late] -= 0.5 if name == "leak" else 3
        return run.assign(fault=("time", np.where(late, name, "healthy"), {"units": "", "role": "label"}))

    def diagnoser():
        healthy = [run.assign(fault=("time", ["healthy"] * 300)) for run in heater.runs(range(20, 26))]
        examples = [faulty(30 + index, name) for index, name in enumerate(["leak", "drift"] * 3)]
        return fit_diagnoser(healthy + examples, label="fault", model=model("neural"), workers=alone)

    def policy():
        task = model_task(model("linear"), {"pressure": (3.0, 5.0)})
        return train_policy(model("linear"), task, steps=1000, gains=rule_of_thumb(model("linear"), task))

    parameters = {"speed": Parameter(0.35, 0, 1), "loss": Parameter(0.05, 0, 1)}
    makers = {
        "runs": lambda: Runs([faulty(50, "leak")]),
        **{family: partial(model, family) for family in learned_families()},
        "greybox": lambda: GreyBox(
            heater_step, dt=0.1, inputs=INPUTS, outputs=OUTPUTS, parameters=parameters, state=[3.0, 20.0]
        ),
        "engine": Engine,
        "gas-generator": GasGeneratorEngine,
        "diagnoser": diagnoser,
        "capability": lambda: fit_capability(heater.runs(), inputs=INPUTS, outputs=OUTPUTS),
        "fleet": lambda: fit_fleet([history(life) for life in range(70, 150, 9)]),
        "policy": policy,
    }
    results = stored("results")
    for kind, make in makers.items():
        if not (path := FOLDER / f"{kind}.nc.gz").exists():
            make().save(path)
            path.write_bytes(gzip.compress(path.read_bytes(), mtime=0))
            results[kind] = np.array(opened(kind, RESULTS[kind])).tolist()
            lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in results.items())
            (FOLDER / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_missing()
