import gc
import json
import subprocess
import sys
from types import FunctionType, ModuleType

import gymnasium
import numpy as np
import pandas as pd
import pytest

from lumen_id import LumenError, Workers, fit
from lumen_id._controllers import CONTROLLERS
from lumen_id.cli import main
from lumen_id.control import PI, Controller, Episode, Profile, TrackingEnv, run_episode
from lumen_id.engine import Engine, make_env, simulate
from lumen_id.evaluation import _cache, engine_briefing, evaluate
from lumen_id.evaluation._controllers import make_controller
from lumen_id.evaluation._engine_knowledge import EngineKnowledge

SMALL = {"envelope": "public", "episodes": 2, "workers": Workers(1)}


@pytest.fixture(scope="module", autouse=True)
def _little_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lumen_id.control._pi._tuning._TRIALS", 30)
        patch.setattr("lumen_id.evaluation._engine_knowledge.MINUTES", 2)
        patch.setattr("lumen_id.control._design._tuning._EPISODES", 2)
        patch.setattr("lumen_id.evaluation._foreign._EXCITATION", 1000)
        yield


@pytest.fixture(scope="module")
def model():
    logs = simulate("excitation", runs=4, envelope="public", workers=Workers(1))
    outputs = ["p_cc", "r_of", "n_otp", "n_ftp"]
    return fit(logs, inputs=["u_tfv", "u_tov"], outputs=outputs, effort="quick", workers=Workers(1))


class Hold(Controller):
    def reset(self, commands):
        self.commands = commands

    def step(self, measurements, setpoint, context=None):
        return self.commands


def test_the_arms_rank_as_their_knowledge_does(model):
    result = evaluate(5, [Hold, "pi", "mpc", "oracle-mpc"], model=model, **SMALL)
    errors = [sum(entry["mape"].values()) for entry in result.summary()]
    assert errors == sorted(errors, reverse=True)
    assert errors[2] < 2
    assert "oracle-mpc" in result._repr_html_() and result.plot().axes[0].has_data()


def test_results_do_not_depend_on_the_workers_or_the_company(model):
    alone = evaluate([3, 7], "mpc", model=model, **SMALL).episodes
    shared = evaluate([3, 7], ["pi", "mpc"], model=model, **SMALL | {"workers": Workers(2)}).episodes
    pd.testing.assert_frame_equal(
        alone, shared[shared["controller"] == "mpc"].reset_index(drop=True), check_exact=True
    )


def reachable(*roots):
    """Every object that attributes, containers and closures lead to."""
    seen, queue = {}, list(roots)
    while queue:
        item = queue.pop()
        if (
            id(item) in seen
            or isinstance(item, type | ModuleType)
            or type(item).__module__.startswith("numba")
        ):
            continue
        seen[id(item)] = item
        if isinstance(item, np.ndarray):
            queue.append(item.base)
        else:
            queue += (item.__closure__ or ()) if isinstance(item, FunctionType) else gc.get_referents(item)
    return list(seen.values())


def test_no_controller_but_the_oracle_can_reach_the_plant(model):
    from lumen_id.evaluation import OracleMpc

    env = make_env(1, envelope="public", duration=1.0)
    briefing = EngineKnowledge("public", 2, model, Workers(1)).briefing(env)

    def leaks(controller):
        given, step, reset = [], controller.step, controller.reset
        controller.step = lambda *arguments, **told: (
            given.append((arguments, told)) or step(*arguments, **told)
        )
        controller.reset = lambda commands: given.append(commands) or reset(commands)
        run_episode(env, controller)
        secrets = [
            a for a in reachable(env) if isinstance(a, np.ndarray) and a.flags.writeable and a.size > 20
        ]
        return [
            type(item).__name__
            for item in reachable(controller, briefing, given)
            if isinstance(item, Engine | Episode | TrackingEnv | Profile)
            or (isinstance(item, np.ndarray) and any(np.may_share_memory(item, secret) for secret in secrets))
        ]

    for name in CONTROLLERS:
        assert leaks(make_controller(name, briefing, None)) == []
    assert "Episode" in leaks(OracleMpc(env, briefing.task))


def test_commands_do_not_depend_on_future_set_points(model):
    briefing = engine_briefing(envelope="public", model=model, workers=Workers(1))
    for name in CONTROLLERS:
        commands = []
        for later in (38, 48):
            references = Profile([0, 1, 1], [[43, 3.4], [43, 3.4], [later, 3.4]])
            env = make_env(2, envelope="public", duration=2, references=references)
            commands.append(run_episode(env, make_controller(name, briefing, None))["u_tfv"].values)
        assert np.flatnonzero(commands[0] != commands[1])[0] == 20


def test_the_profile_is_told_in_case_1_only(model):
    told = []

    class Listening(Hold):
        informed = True

        def step(self, measurements, setpoint, context, *, flag, future):
            told.append(future is not None)
            return self.commands

    evaluate([1, 2], Listening, **SMALL | {"episodes": 1})
    assert told == [True] * 600 + [False] * 600


def test_a_new_controller_takes_one_file_and_one_row(tmp_path, monkeypatch, capsys):
    (tmp_path / "midway.py").write_text(
        "class Midway:\n"
        "    def __init__(self, briefing):\n"
        "        self.commands = (briefing.task.low + briefing.task.high) / 2\n"
        "    def step(self, measurements, setpoint, context):\n"
        "        return self.commands\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(CONTROLLERS, "halfway", "midway:Midway")
    run = evaluate(2, "halfway", **SMALL).examples[2]["halfway"]
    np.testing.assert_allclose(run["u_tfv"], 0.4)
    assert main(["evaluate", "--controller", "halfway", "--episodes", "1", "--workers", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["controller"] == "halfway"
    with pytest.raises(SystemExit):
        main(["evaluate", "--help"])
    assert "halfway" in capsys.readouterr().out
    with pytest.raises(LumenError, match="halfway"):
        evaluate(2, "no such", **SMALL)


def test_the_command_takes_a_users_class_and_writes_json_and_a_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my_valves.py").write_text(
        "class Fixed:\n    def step(self, measurements, setpoint, context):\n        return [0.33, 0.24]\n"
    )
    options = "--case 2,7 --controller my_valves:Fixed,oracle-mpc --episodes 2 --envelope public --workers 1"
    assert main(["evaluate", *options.split(), "--json", "--report", "report.html"]) == 0
    entries = json.loads(capsys.readouterr().out)
    assert [(e["case"], e["controller"]) for e in entries[:2]] == [(2, "my_valves:Fixed"), (2, "oracle-mpc")]
    assert entries[1]["mape"]["p_cc"] < 1.5 < entries[0]["mape"]["p_cc"]
    assert entries[1]["valve_travel"] > entries[0]["valve_travel"] == 0
    assert entries[1]["differences"][0]["mean"] == pytest.approx(
        entries[1]["mape"]["p_cc"] - entries[0]["mape"]["p_cc"]
    )
    assert "my_valves:Fixed" in (tmp_path / "report.html").read_text()


class Tank(gymnasium.Env):
    """A tank with a square-root outflow. It knows nothing of lumen_id."""

    action_space = gymnasium.spaces.Box(0.0, 2.0, (1,), np.float32)
    observation_space = gymnasium.spaces.Box(0.0, 10.0, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target = 1.0, self.np_random.uniform(0.6, 2.5)
        return np.array([self.level, self.target]), {}

    def step(self, action):
        self.level = max(self.level + 0.2 * (float(action[0]) - self.level**0.5), 0.0)
        return np.array([self.level + 0.003 * self.np_random.normal(), self.target]), 0.0, False, False, {}


def test_another_gymnasium_plant_is_identified_and_controlled(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry,
        "Tank-v0",
        gymnasium.envs.registration.EnvSpec("Tank-v0", Tank, max_episode_steps=100),
    )
    options = {"env": "Tank-v0", "dt": 1.0, "episodes": 2, "workers": Workers(1)}
    for entry in evaluate(None, ["pi", "mpc"], observations=["level", "level_ref"], **options).summary():
        assert entry["settled_mape"]["level"] < 0.5
    troubled = evaluate(
        [2, 4, 5, 6], [Hold, "mpc"], observations=["level", "level_ref"], **options | {"episodes": 6}
    )
    rows = troubled.episodes.set_index(["controller", "case", "seed"]).sort_index()
    assert {name.split("_")[0] for name in rows.loc["mpc", 6]["fault"]} >= {"stuck", "sensor"}
    assert troubled.examples[6]["mpc"]["fault_flag"].values[[0, -1]].tolist() == [0, 1]
    for case in (4, 5):  # they move a plant that is left alone, and feedback rejects them
        assert (rows.loc["Hold", case]["mape_level"] != rows.loc["Hold", 2]["mape_level"]).all()
        assert rows.loc["mpc", case]["settled_mape_level"].max() < 2
    with pytest.raises(LumenError, match="X_ref"):
        evaluate(None, "mpc", **options)
    with pytest.raises(LumenError, match="true model"):
        evaluate(None, "oracle-mpc", observations=["level", "level_ref"], **options)


NOTEBOOK = """
import os, time, gymnasium, numpy as np
from lumen_id.evaluation import evaluate

class Plant(gymnasium.Env):
    action_space = gymnasium.spaces.Box(0.0, 1.0, (1,))
    observation_space = gymnasium.spaces.Dict({n: gymnasium.spaces.Box(0, 9, (1,)) for n in ("y_ref", "y")})
    dt = 0.5
    seen = {"y_ref": np.float32([2]), "y": np.float32([1])}

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, 0.0, False, False, {}

class Twice(gymnasium.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)

class Waiting:
    def step(self, measurements, setpoint, context):
        if os.getpid() != CALLER:
            open("joined", "w").close()
        while not os.path.exists("joined") and time.monotonic() < DEADLINE:
            time.sleep(0.05)
        return [0.5]

CALLER, DEADLINE = os.getpid(), time.monotonic() + 60
twice = gymnasium.envs.registration.WrapperSpec("Twice", "__main__:Twice", {})
gymnasium.register("Plant-v0", "__main__:Plant", max_episode_steps=8, additional_wrappers=(twice,))
result = evaluate(None, Waiting, env="Plant-v0", observations=["y_ref", "y"], episodes=8, workers=2)
print(os.path.exists("joined"), *{*result.episodes["mape_y"]}, result.task.duration)
"""


def test_a_plant_that_a_notebook_registers_is_known_to_the_workers(tmp_path):
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["True", "50.0", "4.0"], done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controllers": "lqr"}, "adaptive-mpc"),
        ({"controllers": "no_such_module:Class"}, "no_such_module"),
        ({"controllers": ["pi", "pi"]}, "twice"),
        ({"controllers": lambda: 3}, "step"),
        ({"cases": 8}, "case"),
        ({"episodes": 0}, "episodes"),
        ({"env": "Nothing-v0"}, "Nothing"),
        ({"model": "absent.nc"}, "absent.nc"),
    ],
)
def test_bad_requests_are_refused_before_any_fit(options, message):
    with pytest.raises(LumenError, match=message):
        evaluate(**options)


def test_a_bad_command_names_its_controller_and_episode():
    class Broken(Hold):
        def step(self, measurements, setpoint, context=None):
            return [np.nan, 0.2]

    with pytest.raises(LumenError, match=r"'Broken', case 2, seed 5.*NaN"):
        evaluate(2, Broken, seed=5, **SMALL)


def test_a_model_of_another_plant_is_refused(heater):
    with pytest.raises(LumenError, match=r"every 0\.1 s"):
        evaluate(2, "mpc", model=heater.model("linear"), **SMALL)
    with pytest.raises(LumenError, match="u_tfv"):
        PI(heater.model("linear"), make_env().task)


def test_the_cache_is_reused_but_never_when_stale_damaged_or_unwritable(model, tmp_path, monkeypatch):
    from lumen_id import load_model

    made = []

    def fetch(recipe):
        _cache.cached("model", recipe, lambda: made.append(recipe) or model, type(model).save, load_model)
        return len(made)

    monkeypatch.setenv("LUMEN_ID_CACHE", str(tmp_path))
    assert [fetch("a"), fetch("a")] == [1, 1]
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(b"damaged")
    assert [fetch("a"), fetch("a"), fetch("b")] == [2, 2, 3]
    monkeypatch.setattr(_cache, "_package", lambda: "edited")
    assert fetch("a") == 4
    monkeypatch.setenv("LUMEN_ID_CACHE", str(stored / "below a file"))
    assert fetch("a") == 5
