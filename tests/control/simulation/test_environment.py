from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lumen_id import LumenError
from lumen_id.control import (
    Command,
    Fault,
    FaultRange,
    Limit,
    ModelScenario,
    Profile,
    RandomReferences,
    Reward,
    Task,
    TrackingEnv,
    TrackingVectorEnv,
)
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._families._network import Weights


def heater(pole=0.8):
    """A level that follows the command plus the wear, and a flow that is twice its deviation."""
    ports = Ports(
        dt=0.1,
        commands=Channels([Channel(name="u_heat", delay=2)]),
        health=Channels([Channel(name="wear")]),
        outputs=Channels(
            [
                Channel(name="level", nominal=10, noise=0.05, delay=1),
                Channel(name="flow", nominal=4, noise=0.2),
            ]
        ),
    )
    f, h = np.array([[pole, 0.2, 0.2, 0]]), np.array([[1.0, 0, 0, 0], [2, 0, 0, 0]])
    return Network(
        ports, Weights(f, np.zeros((1, 0)), np.zeros((0, 4)), h, np.zeros((2, 0)), np.zeros((0, 4)))
    )


TASK = Task(
    commands=(Command("u_heat", -3, 3),),
    tracked=("level",),
    references=RandomReferences([9], [11]),
    limits=(Limit("flow", high=7, penalty=0.4), Limit("level", high=11, enforced=False)),
    duration=6,
)
SCENARIO = ModelScenario(heater(), TASK, health={"wear": (-0.5, 0.5)})


def play(env, seed, actions, options=None):
    env.reset(seed=seed, options=options)
    return [env.step([action]) for action in actions], env.to_run()


@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|not having a spec)")
@pytest.mark.parametrize("normalise", [False, True])
def test_gymnasiums_checker_passes(normalise):
    check_env(TrackingEnv(SCENARIO, normalise=normalise))


def test_the_environment_is_the_model_plus_its_noise():
    actions = np.random.default_rng(0).uniform(-2, 2, 2000)
    env = TrackingEnv(replace(SCENARIO, task=replace(TASK, duration=200)))
    _, info = env.reset(seed=3)
    assert info["truth"]["level"] == pytest.approx(info["setpoint"]["level"])
    start, wear = env.state, info["truth"]["wear"]
    steps, run = play(env, 3, actions)
    expected = heater().simulate(np.column_stack([actions, np.full(2000, wear)]), start)
    np.testing.assert_allclose(run["flow_true"][:-1], expected[:, 1])
    noise = np.array([step[0][:2] for step in steps[:-1]]) - expected[1:]
    assert noise.std(axis=0) == pytest.approx([0.05, 0.2], rel=0.05)
    assert [step[3] for step in steps] == [False] * 1999 + [True]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0.0])


def test_health_is_randomised_and_ages():
    scenario = replace(SCENARIO, ageing={"wear": (-0.2, -0.1)})
    courses = np.array([scenario.draw(seed).conditions[[0, -1], 0] for seed in range(50)])
    assert -0.5 <= courses[:, 0].min() < -0.4 < 0.4 < courses[:, 0].max() <= 0.5
    assert np.abs(np.diff(courses) + 0.15).max() <= 0.05


def test_the_reward_is_dlrs_and_can_be_replaced():
    steps, _ = play(TrackingEnv(SCENARIO, reward=Reward(travel=2)), 0, [1.0] + [9.0] * 20)
    _, reward, _, _, info = steps[-1]
    tracking = np.exp(-12 * abs(info["truth"]["level"] / info["setpoint"]["level"] - 1)) - 1
    assert info["violations"] == {"flow": True, "level": True} and info["commands"] == [3]
    assert reward == pytest.approx(tracking - 0.4)
    assert steps[1][1] < -4
    steps, _ = play(TrackingEnv(SCENARIO, reward=lambda info: info["time"]), 0, [0.0, 0.0])
    assert steps[1][1] == pytest.approx(0.2)


def test_observations_can_be_chosen_and_normalised():
    names = ["level_error", "u_heat", "level", "level_ref"]
    plain = play(TrackingEnv(SCENARIO, observation=names), 0, [1.5])[0][0][0]
    scaled = play(TrackingEnv(SCENARIO, observation=names, normalise=True), 0, [0.5])[0][0][0]
    assert plain[:2] == pytest.approx([plain[3] - plain[2], 1.5])
    assert scaled[1:] == pytest.approx([0.5, plain[2] - 10, plain[3] - 10], abs=1e-6)
    with pytest.raises(LumenError, match="Unknown observation 'wear'"):
        TrackingEnv(SCENARIO, observation=["wear"])


@pytest.mark.parametrize("mode", ["gain", "bias", "drift", "frozen"])
def test_sensor_faults(mode):
    env, actions = TrackingEnv(replace(SCENARIO, noise=0)), np.sin(np.arange(60))
    _, run = play(env, 0, actions, {"faults": [Fault("sensor_flow", 0.1, onset=2, mode=mode)]})
    true, age = run["flow_true"].values, run["time"].values - 2
    expected = {"gain": 1.1 * true, "bias": true + 0.4, "drift": true + 0.04 * age, "frozen": true[19]}[mode]
    np.testing.assert_allclose(run["flow"], np.where(np.arange(61) < 20, true, expected))
    assert run["fault"].values[19:21].tolist() == ["healthy", "sensor_flow"]


def test_the_vector_environment_repeats_single_ones_across_resets():
    scenario = replace(
        SCENARIO, random_faults=[FaultRange(["wear", "stuck_heat", "sensor_flow"], 0.2, 0.5)], flag=True
    )
    ours = TrackingVectorEnv(scenario, 3)
    theirs = gymnasium.vector.SyncVectorEnv([lambda: TrackingEnv(scenario)] * 3)
    np.testing.assert_allclose(ours.reset(seed=4)[0], theirs.reset(seed=4)[0])
    for actions in np.random.default_rng(0).uniform(-3, 3, (130, 3, 1)):
        mine, other = ours.step(actions), theirs.step(actions)
        for a, b in zip(mine[:4], other[:4], strict=True):
            np.testing.assert_allclose(a, b)
        np.testing.assert_allclose(mine[4]["truth"]["flow"], other[4]["truth"]["flow"])
        assert mine[4]["fault"].tolist() == other[4]["fault"].tolist()


def test_a_diverging_model_ends_the_episode_with_finite_values():
    env, terminated = TrackingEnv(ModelScenario(heater(pole=1.5), TASK)), False
    env.reset(seed=0)
    while not terminated:
        observation, reward, terminated, _, info = env.step([3.0])
    assert info["shutdown"] and np.isfinite([*observation, reward]).all()


def test_a_scenario_can_be_replaced_between_episodes():
    env = TrackingEnv(SCENARIO)
    env.scenario = replace(
        SCENARIO, task=replace(TASK, references=Profile([0, 1, 1], [[9], [9], [11]]), duration=2)
    )
    steps, run = play(env, 0, np.zeros(20))
    assert steps[-1][3] and run["level_ref"].values == pytest.approx([9] * 10 + [11] * 11)
    env.scenario = replace(SCENARIO, flag=True)
    with pytest.raises(LumenError, match="other observations"):
        env.reset()


def test_random_references_stay_in_their_region():
    references = RandomReferences([0, 0], [1, 1], np.array([[True, True], [True, False]]))
    drawn = references.draw(np.random.default_rng(0), np.arange(0, 2000, 0.05))
    assert drawn.min(axis=1).max() < 0.52 and drawn.max(axis=0).min() > 0.95


def test_bad_input_is_refused():
    env = TrackingEnv(SCENARIO)
    env.reset(seed=0)
    for action, message in ([np.nan], "NaN"), ([1, 2], "shape"):
        with pytest.raises(LumenError, match=message):
            env.step(action)
    assert env.sample == 0
    with pytest.raises(LumenError, match="Unknown model output 'depth'"):
        TrackingEnv(ModelScenario(heater(), replace(TASK, tracked=("depth",))))
    with pytest.raises(LumenError, match="but the model takes u_heat"):
        TrackingEnv(ModelScenario(heater(), replace(TASK, commands=(Command("u", 0, 1),))))
    with pytest.raises(LumenError, match="Cannot hold"):
        TrackingVectorEnv(SCENARIO, 10**8)
