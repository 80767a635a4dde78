"""Natural mistakes with tasks, controllers, environments and campaigns get an answer and no traceback."""

import numpy as np
import pytest

from lumen_id import LumenError
from lumen_id.control import (
    PI,
    AdaptiveMpc,
    Command,
    Fault,
    FaultRange,
    Limit,
    ModelScenario,
    Mpc,
    MpcSettings,
    PolicyDesign,
    Profile,
    Randomisation,
    RandomReferences,
    Reward,
    ScenarioMpc,
    Supervisor,
    Task,
    TrackingEnv,
    TrackingVectorEnv,
    model_task,
    record,
    run_episode,
    train_policy,
    tune_pi,
)
from lumen_id.diagnosis import fit_diagnoser
from lumen_id.engine import (
    Engine,
    case_logs,
    engine_task,
    make_env,
    make_vector_env,
    simulate,
    write_campaign,
)
from lumen_id.evaluation import OracleMpc, engine_briefing, episode_metrics, evaluate


@pytest.fixture(scope="module")
def model(heater):
    return heater.model("linear")


@pytest.fixture(scope="module")
def task(model):
    return model_task(model, {"pressure": (3.4, 4.4)})


@pytest.fixture(scope="module")
def diagnoser(heater, model):
    return fit_diagnoser(heater.runs(range(6)), model=model, workers=1)


def test_a_path_stands_for_what_its_file_holds(model, diagnoser, task, tmp_path):
    model.save(file := str(tmp_path / "model.nc"))
    diagnoser.save(tmp_path / "diagnoser.nc")
    assert model_task(file, {"pressure": (3.4, 4.4)}).commands == task.commands
    env = TrackingEnv(ModelScenario(file, task))
    for kind, made in (PI, model), (Mpc, model), (AdaptiveMpc, diagnoser), (ScenarioMpc, diagnoser):
        path = file if made is model else tmp_path / "diagnoser.nc"
        first, second = (run_episode(env, kind(source, task), seed=1.0) for source in (made, path))
        np.testing.assert_array_equal(first["u_valve"], second["u_valve"])
    for wrong in (
        lambda: PI(diagnoser, task),
        lambda: Mpc(tmp_path / "diagnoser.nc", task),
        lambda: AdaptiveMpc(model, task),
        lambda: ScenarioMpc(file, task),
        lambda: evaluate(2, "mpc", model=diagnoser),
    ):
        with pytest.raises(LumenError, match=r"model|diagnoser"):
            wrong()


def test_one_thing_stands_for_a_list_and_none_for_an_open_side(model):
    task = Task(
        commands=Command("u", 0, 1),
        tracked="y",
        references=RandomReferences(1, 2),
        limits=Limit("y", None, 3),
    )
    assert (task.tracked, task.references.high, task.limits) == (("y",), (2,), (Limit("y", -1e200, 3),))
    task = model_task(model, {"pressure": 4}, limits={"temperature": (None, 330)})
    assert task.limits == (Limit("temperature", high=330),) and task.references.low == (4,)
    assert Mpc(model, task, settings=MpcSettings(priority="pressure", linearisations=2.0)).sensors
    scenario = ModelScenario(model, task, health={"wear": 0.9}, faults=Fault("stuck_valve", onset=1))
    env = TrackingEnv(scenario, observation="pressure")
    assert env.reset(seed=2.0)[1]["truth"]["wear"] == 0.9 and env.observation_names == ["pressure"]
    assert TrackingVectorEnv(scenario, 2.0).reset(seed=1.0)[0].shape == (2, 3)
    assert FaultRange("wear").names == ("wear",) and Profile([0, 1], [3, 4]).high == [4]
    assert repr((PolicyDesign(stack=2.0).stack, Randomisation(delay=2.0).delay)) == "(2, 2)"


def test_the_engine_takes_whole_numbers_as_floats_and_one_name_for_a_list():
    natural = simulate("health", runs=2.0, seed=1.0, valves=2.0, health="eta_ft", duration=2, workers=2)
    exact = simulate("health", runs=2, seed=1, health=["eta_ft"], duration=2)
    assert natural[1].identical(exact[1])
    assert case_logs(4.0, 1.0, duration=2, log_seed=1.0)[0].identical(
        case_logs(4, 1, duration=2, log_seed=1)[0]
    )
    assert Engine(valves=5.0, health="eta_ft", outputs="p_cc", substeps=4.0).ports.outputs.names == ["p_cc"]
    env = make_env(2.0, valves=2.0, duration=1, faults=Fault("stuck_tov"))
    assert env.reset(seed=0, options={"faults": Fault("stuck_tfv")})[1]["fault"] == "stuck_tfv"
    assert len(record(env, episodes=2.0, steps=3.0, seed=1.0)) == 2
    assert len(evaluate(2.0, "oracle-mpc", episodes=1.0, seed=1.0, valves=2.0, workers=1).episodes) == 1


REFUSED = {
    "swapped": [
        lambda model, task: PI(task, model),
        lambda model, task: Mpc(model, model),
        lambda model, task: Mpc(model, task, settings={"rate": 1}),
        lambda model, task: PI(model, task, gains=[1, 2]),
        lambda model, task: ModelScenario(task, model),
        lambda model, task: TrackingEnv(model),
        lambda model, task: tune_pi(model, task),
        lambda model, task: train_policy(task, model),
        lambda model, task: run_episode(PI(model, task), make_env()),
        lambda model, task: run_episode(make_env(), "policy.nc"),
        lambda model, task: record(make_env(), PI(model, task)),
        lambda model, task: Supervisor(PI(model, task), PI(model, task), model),
        lambda model, task: OracleMpc(model, task),
        lambda model, task: episode_metrics(task, model),
        lambda model, task: write_campaign("runs.nc", "health"),
        lambda model, task: evaluate(env=make_env()),
        lambda model, task: engine_briefing(model=task),
    ],
    "negative seed": [
        lambda model, task: run_episode(make_env(), PI(model, task), seed=-1),
        lambda model, task: make_env().reset(seed=-1),
        lambda model, task: make_vector_env(2, 2).reset(seed=[0, -1]),
        lambda model, task: record(make_env(), seed=-1),
        lambda model, task: tune_pi(model, ModelScenario(model, task), seed=-1),
        lambda model, task: train_policy(model, task, seed=-1),
        lambda model, task: simulate("health", seed=-1),
        lambda model, task: case_logs(4, -1),
        lambda model, task: evaluate(seed=-1),
    ],
    "1e200": [
        lambda model, task: model_task(model, {"pressure": (0, 1e200)}),
        lambda model, task: model_task(model, {"pressure": 4}, commands={"u_valve": (0, 1e200)}),
        lambda model, task: Limit("y", 1e200),
        lambda model, task: Profile([0], [[1e200]]),
        lambda model, task: Reward(sharpness=1e200),
        lambda model, task: MpcSettings(move_weight=1e200),
        lambda model, task: Fault("wear", onset=1e200),
        lambda model, task: ModelScenario(model, task, health={"wear": 1e200}),
        lambda model, task: make_env(noise=1e200),
        lambda model, task: make_vector_env(2, 1e200),
        lambda model, task: engine_task(duration=1e200, references="known"),
        lambda model, task: simulate("health", runs=1e200),
        lambda model, task: train_policy(model, task, steps=1e200),
        lambda model, task: evaluate(episodes=1e200),
    ],
    "other": [
        lambda model, task: model_task(model, "pressure"),
        lambda model, task: model_task(model, {"pressure": (None, 4)}),
        lambda model, task: model_task(model, {"pressure": 4}, limits={"temperature": 330}),
        lambda model, task: model_task(model, {"pressure": 4}, commands={"u_valve": (None, 1)}),
        lambda model, task: Task(commands={"u": (0, 1)}, tracked="y", references=RandomReferences(1, 2)),
        lambda model, task: Engine(health={"eta_ft": 0.9}),
        lambda model, task: simulate("health", health={"eta_ft": 0.9}),
        lambda model, task: make_env(ageing={"eta_ft": 0.9}),
    ],
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_has_no_meaning_is_refused_in_words(kind, model, task):
    for call in REFUSED[kind]:
        with pytest.raises(LumenError):
            call(model, task)
