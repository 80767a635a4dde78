from itertools import cycle

import gymnasium
import numpy as np
import pytest

from lumen_id import LumenError, read
from lumen_id.control import Recorder, record
from lumen_id.engine import make_env


class Tank(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        {name: gymnasium.spaces.Box(-99, 99, ()) for name in ("level", "level_ref")}
    )
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.level = self.steps = 0
        return {"level": 0, "level_ref": 2}, {}

    def step(self, action):
        self.level, self.steps = self.level + action, self.steps + 1
        info = {"level": self.level + 0.5, "valve": {"state": "open"}, "junk": [object(), [1]]}
        return {"level": self.level, "level_ref": 2}, -1.0, self.steps == 4, False, info


def test_a_row_holds_an_observation_and_its_answer(tmp_path):
    runs = record(Tank(), lambda observation: int(observation["level"] < 2), episodes=2, dt=0.5)
    runs.save(tmp_path / "runs.nc")
    run = read(tmp_path / "runs.nc")[1]
    assert run["time"].values.tolist() == [0, 0.5, 1, 1.5, 2]
    assert run["level"].values.tolist() == [0, 1, 2, 2, 2] and run["u"].values.tolist() == [1, 1, 0, 0, 0]
    np.testing.assert_array_equal(run["level_info"], [np.nan, 1.5, 2.5, 2.5, 2.5])
    assert {name: run[name].attrs["role"] for name in run.data_vars} == {
        **{"level": "sensor", "level_ref": "reference", "u": "command"},
        **{"reward": "truth", "level_info": "truth", "valve_state": "label"},
    }


def test_a_stock_environment_is_recorded_with_names_and_repeatably():
    first, second = (
        record(
            gymnasium.make("Pendulum-v1"),
            steps=30,
            observations=["x", "y", "speed"],
            units={"speed": "rad/s"},
        )[0]
        for _ in range(2)
    )
    assert first.identical(second) and first["time"][-1] == pytest.approx(1.5)
    assert first["speed"].attrs["units"] == "rad/s" and first["u_0"].std() > 0.5
    with pytest.raises(LumenError, match="3 entries"):
        record(gymnasium.make("Pendulum-v1"), observations=["x"])
    with pytest.raises(LumenError, match="sample time"):
        Recorder(Tank())


def test_our_own_environment_is_recorded_in_plant_units():
    runs = record(make_env(2, duration=1, normalise=True), lambda _: np.array([-0.4, -0.4]), episodes=2)
    assert runs.names == ["episode_0000", "episode_0001"]
    assert runs[0]["u_tfv"][3] == pytest.approx(0.37) and runs[0]["p_cc"].attrs["units"] == "bar"


class Integrator(gymnasium.Env):
    """Adds up its action, and ends after ``length`` steps."""

    observation_space = action_space = gymnasium.spaces.Box(-1.0, 1.0, (1,), np.float64)
    dt = 0.1

    def __init__(self, length=4):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.total, self.steps = 0.0, 0
        return np.array([0.0]), {}

    def step(self, action):
        self.total, self.steps = self.total + float(action[0]), self.steps + 1
        noise = self.np_random.uniform(-1, 1)
        return np.array([self.total]), 0.0, self.steps == self.length, False, {"noise": noise, "reward": 7}


def test_random_actions_are_independent_of_the_plants_noise():
    run = record(Integrator(400))[0]
    assert abs(np.corrcoef(run["u_0"][:-1], run["noise"][1:])[0, 1]) < 0.2


@pytest.mark.parametrize("action", [[np.float32(0.5)], [np.array(0.5)], (np.float16(0.5),)])
def test_numpy_scalars_in_a_list_are_recorded_and_info_overwrites_nothing(action):
    run = record(Integrator(), lambda _: action)[0]
    assert run["u_0"].values.tolist() == [0.5] * 5
    assert (run["reward"][1], run["reward_info"][1]) == (0, 7)


class Mixer(gymnasium.Env):
    """Its keys are not in alphabetical order, which changes besides, and it reads back one of its valves."""

    action_space = gymnasium.spaces.Dict(
        {"valve": gymnasium.spaces.Box(10, 11, (1,)), "pump": gymnasium.spaces.Box(20, 21, (1,))}
    )
    observation_space = gymnasium.spaces.Dict(
        {name: gymnasium.spaces.Box(0, 9, (1,)) for name in ("valve", "flow")}
    )
    dt = 1.0

    def reset(self, *, seed=None, options=None):
        return {"valve": np.ones(1), "flow": np.full(1, 2.0)}, {}

    def step(self, action):
        return {"flow": np.full(1, 2.0), "valve": np.ones(1)}, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({}, {"valve_0": 10, "pump_0": 20, "valve_0_observed": 1, "flow_0": 2}),
        (
            {"actions": ["valve", "pump"], "observations": ["flow", "valve"]},
            {"valve": 10, "pump": 20, "valve_observed": 1, "flow": 2},
        ),
        (
            {"actions": {"valve": "u_a", "pump": "u_b"}, "observations": ["x", "q"]},
            {"u_a": 10, "u_b": 20, "x": 1, "q": 2},
        ),
    ],
)
def test_the_entries_of_dictionaries_keep_their_own_channels(names, expected):
    run = record(Mixer(), steps=3, **names)[0]
    for name, value in expected.items():
        assert (np.floor(run[name]) == value).all()
        assert run[name].attrs["role"] == ("command" if value >= 10 else "sensor")


def test_names_in_order_are_refused_for_actions_whose_order_is_lost():
    with pytest.raises(LumenError, match="sorts"):
        record(Mixer(), steps=3, actions=["u_valve", "u_pump"])


class ResetAtOnce(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info, observation = {"final_obs": observation}, self.env.reset()[0]
        return observation, reward, terminated, truncated, info


@pytest.mark.parametrize(("wrapper", "steps"), [(gymnasium.wrappers.Autoreset, 14), (ResetAtOnce, 12)])
def test_a_wrapper_that_resets_by_itself_starts_a_new_run(wrapper, steps):
    plain, own = Recorder(wrapper(Integrator())), Recorder(wrapper(make_env(2, duration=0.2)))
    for recorder, action in (plain, [0.25]), (own, [0.4, 0.3]):
        recorder.reset(seed=0)
        for _ in range(steps):
            recorder.step(action)
        assert [run.sizes["time"] for run in recorder.runs] == [5, 5, 5]
        assert "step" not in vars(recorder.unwrapped)
    assert all(run["y_0"].values.tolist() == [0, 0.25, 0.5, 0.75, 1] for run in plain.runs)


class Repeat(gymnasium.Wrapper):
    def __init__(self, env, counts=(3,)):
        super().__init__(env)
        self.counts = cycle(counts)

    def step(self, action):
        for _ in range(next(self.counts)):
            if (result := self.env.step(action))[2]:
                break
        return result


def test_a_wrapper_that_repeats_actions_lengthens_the_time_step():
    for run in record(Repeat(Integrator(10)), lambda _: [0.1], episodes=2):
        np.testing.assert_allclose([run["time"], run["y_0"]], [[0, 0.3, 0.6, 0.9]] * 2)
    for counts in (3, 2), (2, 3):
        with pytest.raises(LumenError, match="varying"):
            record(Repeat(Integrator(20), counts))
