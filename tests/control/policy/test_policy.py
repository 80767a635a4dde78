"""Training a policy in a surrogate, its file, and its supervisor."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from lumen_id import LumenError
from lumen_id._files import load_arrays, save_arrays
from lumen_id.cli import main
from lumen_id.control import (
    PI,
    Briefing,
    Command,
    Fault,
    ModelScenario,
    PolicyDesign,
    Randomisation,
    Supervisor,
    TrackingEnv,
    load_policy,
    model_task,
    record,
    run_episode,
    train_policy,
)
from lumen_id.control._pi._pi import rule_of_thumb
from lumen_id.control._policy._file import policy_controller
from lumen_id.control._policy._policy import POLICY_FORMAT, Actor
from lumen_id.control._rl._batch import TrainingBatch
from lumen_id.control._rl._episodes import SETPOINTS, SurrogateScenario
from lumen_id.datasets import Runs, channel_matrix
from lumen_id.diagnosis import fit_diagnoser
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._families._network import Weights

sb3 = pytest.importorskip("stable_baselines3")


@pytest.fixture(scope="module")
def model():
    """A pump fills a tank. Its efficiency is a health input."""
    sensor = {"scale": 1.0, "noise": 0.01, "error": 0.01, "error_time": 2.0}
    ports = Ports(
        dt=0.1,
        commands=Channels([Channel(name="u_pump", delay=1, nominal=0.5, scale=0.2, low=0.0, high=1.0)]),
        outputs=Channels(
            [
                Channel(name="flow", nominal=4.0, **sensor),
                Channel(name="level", unit="m", delay=2, nominal=5.0, **sensor),
            ]
        ),
        health=Channels([Channel(name="efficiency", nominal=1.0, scale=0.05, low=0.85, high=1.05)]),
    )
    f, h = np.array([[0.5, 0, 0.5, 0.1, 0], [0.15, 0.85, 0, 0, 0]]), np.eye(2, 5)
    return Network(
        ports, Weights(f, np.zeros((2, 0)), np.zeros((0, 5)), h, np.zeros((2, 0)), np.zeros((0, 5)))
    )


@pytest.fixture(scope="module")
def task(model):
    return replace(model_task(model, {"level": (4.0, 6.0)}, limits={"flow": (0.0, 7.0)}), duration=25.0)


@pytest.fixture(scope="module")
def policy(model, task):
    return train_policy(model, task, steps=40_000, discount=0.9, gains=rule_of_thumb(model, task))


def brief(model, task, **options):
    return train_policy(model, task, steps=1000, gains=rule_of_thumb(model, task), **options)


def error(env, controller, seeds=range(4)):
    runs = [run_episode(env, controller, seed=seed) for seed in seeds]
    return float(np.mean([abs(run["level_true"] / run["level_ref"] - 1).mean() for run in runs]))


def test_a_policy_tracks_better_than_pi_on_a_worn_plant(model, task, policy):
    env = TrackingEnv(ModelScenario(model, task, faults=[Fault("efficiency", -0.1, onset=5)]))
    assert error(env, policy.controller(supervised=False)) < error(env, PI(model, task))


def test_a_saved_policy_gives_the_same_commands_without_torch(model, task, policy, tmp_path):
    policy.save(tmp_path / "policy.nc")
    script = (
        "import sys; sys.modules['torch'] = sys.modules['stable_baselines3'] = None\n"
        "from lumen_id.control import load_policy\n"
        "controller = load_policy(sys.argv[1]).controller(); controller.reset([0.5])\n"
        "print(*(controller.step([4.0, 5.0], [5.2])[0] for _ in range(5)))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "policy.nc"], capture_output=True, text=True
    )
    controller = policy.controller()
    controller.reset([0.5])
    expected = [controller.step([4.0, 5.0], [5.2])[0] for _ in range(5)]
    assert expected[0] > 0.5
    assert [float(word) for word in result.stdout.split()] == pytest.approx(expected), result.stderr


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3"])
def test_the_stored_network_acts_as_the_agent_does(algorithm, model, task):
    from lumen_id.control._rl._agents import actor_of

    env = TrackingEnv(ModelScenario(model, task), normalise=True)
    agent = getattr(sb3, algorithm.upper())("MlpPolicy", env, seed=0, device="cpu")
    observations = 3 * np.random.default_rng(0).standard_normal((20, 3)).astype(np.float32)
    np.testing.assert_allclose(
        actor_of(agent)(observations), agent.predict(observations, deterministic=True)[0], atol=1e-5
    )


@pytest.mark.parametrize(
    ("algorithm", "design"),
    [
        ("sac", PolicyDesign(action="absolute", stack=3, context=False)),
        ("td3", PolicyDesign(action="rate", bound=0.02)),
        ("ppo", PolicyDesign(action="correction", bound=0.05)),
    ],
)
def test_every_design_trains_and_survives_its_file(algorithm, design, model, task, tmp_path):
    trained = brief(model, task, algorithm=algorithm, design=design)
    trained.save(tmp_path / "policy.nc")
    env = TrackingEnv(ModelScenario(model, task))
    first, second = (
        run_episode(env, own.controller()) for own in (trained, load_policy(tmp_path / "policy.nc"))
    )
    np.testing.assert_array_equal(first["u_pump"], second["u_pump"])
    assert first["u_pump"].std() > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 40_000), ("sac", 20_000), ("td3", 20_000)])
def test_a_policy_learns_on_a_gpu_and_runs_without_one(algorithm, steps, model, task):
    gains = rule_of_thumb(model, task)
    trained = train_policy(
        model, task, algorithm=algorithm, steps=steps, discount=0.9, gains=gains, device="cuda"
    )
    env = TrackingEnv(ModelScenario(model, task, faults=[Fault("efficiency", -0.1, onset=5)]))
    assert error(env, trained.controller(supervised=False)) < error(env, PI(model, task))


def test_the_same_seed_gives_the_same_policy(model, task):
    first, again, other = (brief(model, task, seed=seed).actor.layers[0] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def constant(policy, value, **design):
    changed = replace(policy, design=PolicyDesign(**design))
    layer = np.zeros((changed.interface().width + 1, 1), np.float32)
    layer[-1] = value
    controller = replace(changed, actor=Actor((layer,), "tanh", False)).controller(supervised=False)
    controller.reset([0.5])
    return controller


def test_actions_keep_their_bounds(policy):
    rate = constant(policy, 50.0, action="rate", bound=0.2)
    assert [rate.step([4, 5], [5])[0] for _ in range(4)] == pytest.approx([0.7, 0.9, 1.0, 1.0])
    correction, pi = constant(policy, -50.0, action="correction", bound=0.05), policy.pi()
    pi.reset([0.5])
    for _ in range(5):
        assert correction.step([4, 5], [5.3]) == pytest.approx(pi.step([4, 5], [5.3]) - 0.05)


@pytest.mark.parametrize(
    "design", [PolicyDesign(), PolicyDesign(action="correction", stack=3, context=False)]
)
def test_training_and_service_see_the_same(design, model, task, policy):
    changed = replace(policy, design=design)
    layer = 0.1 * np.random.default_rng(0).standard_normal((changed.interface().width + 1, 1))
    changed = replace(changed, actor=Actor((layer.astype(np.float32),), "tanh", False))
    scenario = ModelScenario(model, task)
    batch = TrainingBatch(scenario, 1, changed)
    observations, commands = batch.reset(stagger=False), []
    seed = batch._batch.simulator.episodes[0].metadata["seed"]
    for _ in range(100):
        observations = batch.step(changed.actor(observations)).observations
        commands.append(batch.snapshot().commands[0, 0])
    run = run_episode(TrackingEnv(scenario), changed.controller(supervised=False), seed=seed)
    np.testing.assert_allclose(run["u_pump"][:100], commands, atol=1e-5)


def test_missing_readings_and_set_points_give_finite_commands(policy):
    for controller in (policy.controller(), policy.controller(supervised=False)):
        controller.reset([0.5])
        samples = [([np.nan, np.nan], 5.0), ([4, 5], np.nan), ([np.inf, 5], 5.0), *[([4, 5], 5.5)] * 3]
        commands = np.array([controller.step(readings, [setpoint]) for readings, setpoint in samples])
        assert ((commands >= 0) & (commands <= 1)).all()
        assert commands[-1] > commands[1]


def test_the_curriculum_brings_in_envelope_then_randomisation_then_noise(model, task):
    def spreads(progress):
        scenario = SurrogateScenario(model, task, Randomisation(model_error=0), progress=progress)
        episodes = [scenario.draw(seed) for seed in range(30)]
        tables = [(e.metadata[SETPOINTS], e.conditions, e.offset) for e in episodes]
        return np.array([np.std(group) for group in zip(*tables, strict=True)])

    full = spreads(1.0)
    assert full.min() > 0.005
    for progress, shares in ((0.0, (0.3, 0, 0.2)), (0.1, (1, 0, 0.2)), (0.25, (1, 1, 0.2))):
        assert spreads(progress) / full == pytest.approx(shares, abs=1e-6)


def test_randomised_health_stays_within_the_training_range(model, task):
    scenario = SurrogateScenario(model, task, Randomisation(health=1, faults=1))
    health = np.array([scenario.draw(seed).conditions for seed in range(40)])
    assert (health.min(), health.max()) == pytest.approx((0.85, 1.05), abs=0.01)


def test_the_supervisor_hands_over_only_beyond_the_capability(model, task, policy):
    supervisor = policy.controller()
    for seed in range(10):
        run_episode(
            TrackingEnv(ModelScenario(model, task, health={"efficiency": (0.95, 1.02)})),
            supervisor,
            seed=seed,
        )
        assert not supervisor.handed_over
    broken = TrackingEnv(ModelScenario(model, task, faults=[Fault("sensor_flow", 1.0, onset=5)]))
    assert error(broken, supervisor) < error(broken, policy.controller(supervised=False))
    assert supervisor.handed_over and supervisor.reason


def test_the_supervisor_hands_over_when_health_leaves_the_training_range(model, task, policy):
    supervisor = policy.controller()
    env = TrackingEnv(ModelScenario(model, task, ageing={"efficiency": (-0.3, -0.3)}))
    run_episode(env, supervisor)
    assert supervisor.handed_over and supervisor.reason == "health: efficiency"


def test_the_hand_over_is_bumpless_and_can_be_undone(model, task, policy):
    supervisor = Supervisor(
        policy.controller(supervised=False), policy.pi(), policy.capability, patience=3, resume=20
    )
    env = TrackingEnv(ModelScenario(model, task))
    observation, info = env.reset(seed=0)
    supervisor.reset(info["commands"])
    commands, handed = [], []
    for sample in range(250):
        readings = [np.nan, observation[1]] if 10 <= sample < 25 else observation[:2]
        commands.append(supervisor.step(readings, observation[2:]))
        handed.append(supervisor.handed_over)
        observation = env.step(commands[-1])[0]
    first = handed.index(True)
    assert 12 <= first < 25 and not handed[-1]
    assert commands[first] == pytest.approx(commands[first - 1], abs=0.005)


def test_a_policy_carries_its_diagnoser(model, task, tmp_path):
    env, pi = TrackingEnv(ModelScenario(model, task)), PI(model, task)
    healthy = record(env, lambda seen: pi.step(seen[:2], seen[2:]), episodes=8)
    fit_diagnoser(healthy, model=model).save(tmp_path / "diagnoser.nc")
    options = ["--track", "level=4:6", "--limit", "flow=:7", "--command", "u_pump=0.1:0.9", "--steps", "1000"]
    assert (
        main(["train-policy", str(tmp_path / "diagnoser.nc"), *options, "--out", str(tmp_path / "p.nc")]) == 0
    )
    loaded = load_policy(tmp_path / "p.nc")
    assert loaded.task.commands == (Command("u_pump", 0.1, 0.9),) and loaded.task.limits[0].high == 7
    run = run_episode(env, loaded.controller(), options={"faults": [Fault("sensor_flow", 0.2, onset=5)]})
    assert run["diagnosis"][-1] == "sensor_flow"
    alone = loaded.controller()
    alone.reset(env.episode.commands)
    replayed = [
        alone.step(row[:2], row[2:])[0] for row in channel_matrix(run, ["flow", "level", "level_ref"])
    ]
    np.testing.assert_allclose(replayed[:-1], run["u_pump"][:-1], atol=1e-9)


def test_a_policy_is_refused_on_another_task(model, task, policy, tmp_path):
    policy.save(path := tmp_path / "policy.nc")
    briefing = Briefing(task=task, dt=0.1, sensors=model.ports.outputs, knowledge=None)
    assert isinstance(policy_controller(path, briefing), Supervisor)
    narrow = replace(task, commands=(Command("u_pump", 0, 0.5),))
    feet = Channels(replace(channel, unit="ft") for channel in model.ports.outputs)
    for change in ({"dt": 0.2}, {"task": narrow}, {"sensors": feet}):
        with pytest.raises(LumenError, match="was trained with"):
            policy_controller(path, replace(briefing, **change))


def test_damaged_and_foreign_files_are_refused(model, policy, tmp_path):
    policy.save(path := tmp_path / "policy.nc")
    header, arrays = load_arrays(path, "policy", POLICY_FORMAT)
    save_arrays(path, "policy", POLICY_FORMAT, header | {"design": header["design"] | {"stack": 2}}, arrays)
    with pytest.raises(LumenError, match="damaged"):
        load_policy(path)
    save_arrays(path, "policy", POLICY_FORMAT + 1, header, arrays)
    with pytest.raises(LumenError, match="Upgrade"):
        load_policy(path)
    for part in ("model", "capability"):
        save_arrays(path, "policy", POLICY_FORMAT, header | {"formats": {part: 99}}, arrays)
        with pytest.raises(LumenError, match=f"Its {part} has format 99"):
            load_policy(path)
    model.save(path)
    with pytest.raises(LumenError, match="a policy file is needed"):
        load_policy(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--track"),
        (["--track", "level=4:6", "--task", "task.toml"], "Leave out --track"),
        (["--track", "depth=4:6"], "Unknown model output"),
        (["--track", "level=4:"], "finite range"),
        (["--track", "level=4:6", "--steps", "0"], "steps"),
        (["--track", "level=4:6", "--stack", "0"], "stack"),
        (["--track", "level=4:6", "--device", "abacus"], "device"),
        (["--track", "level=4:6", "--out", "."], "Cannot write"),
    ],
)
def test_bad_options_fail_before_training(options, message, model, tmp_path, capsys):
    model.save(tmp_path / "model.nc")
    assert main(["train-policy", str(tmp_path / "model.nc"), "--out", str(tmp_path / "p.nc"), *options]) == 1
    assert message in capsys.readouterr().err


def test_it_trains_from_the_logs_and_task_file_of_a_design(model, task, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lumen_id.control._pi._tuning._TRIALS", 20)
    steps = iter(np.random.default_rng(0).uniform(0.1, 0.9, 100).repeat(12))
    env = TrackingEnv(ModelScenario(model, replace(task, limits=())))
    runs = record(env, lambda _: [next(steps)], episodes=3)
    Runs(run[["u_pump", "flow", "level"]] for run in runs).save("logs.nc")
    (tmp_path / "task.toml").write_text("[commands]\nu_pump = [0, 1]\n[track]\nlevel = [4, 6]\n")
    training = [
        "train-policy",
        "logs.nc",
        "--steps",
        "1000",
        "--effort",
        "quick",
        "--workers",
        "1",
        "--out",
        "p.nc",
    ]
    assert main(training) == 1 and "--task" in capsys.readouterr().err
    assert main([*training, "--task", "task.toml"]) == 0
    policy = load_policy("p.nc")
    assert policy.sensors.names == ["level", "flow"] and policy.task.commands == (Command("u_pump", 0, 1),)
    assert run_episode(env, policy.controller())["u_pump"].notnull().all()
    with pytest.raises(LumenError, match=r"neither \[rates\]"):
        train_policy(model, {"commands": {"u_pump": (0, 1)}, "track": {"level": 5}, "rates": {"u_pump": 1}})
