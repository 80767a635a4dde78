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
