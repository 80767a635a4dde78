import numpy as np
import pytest

from lumen_id import LumenError
from lumen_id._errors import DivergenceError
from lumen_id.control import Command, Fault, ModelScenario, RandomReferences, Task, TrackingEnv
from lumen_id.diagnosis import ContextObservation


def rig_env(model, **options):
    commands = (Command("u_a", 0.35, 0.65), Command("u_b", 0.35, 0.65))
    task = Task(
        commands=commands,
        tracked=("speed", "flow"),
        references=RandomReferences((95, 4.8), (105, 5.2)),
        duration=5.0,
    )
    return TrackingEnv(ModelScenario(model, task, faults=[Fault("sensor_heat", 0.1, onset=2)]), **options)


def test_the_context_joins_the_observation(rig_diagnoser):
    inner = rig_env(rig_diagnoser.model)
    env = ContextObservation(inner, rig_diagnoser)
    for _ in range(2):
        _, info = env.reset(seed=0)
        assert not info["context"].alarm
        for _ in range(60):
            observation, _, _, _, info = env.step(info["commands"])
        assert info["context"].fault == "sensor_heat" and observation in env.observation_space
        np.testing.assert_array_equal(
            observation[inner.observation_space.shape[0] :], info["context"].vector()
        )


def test_a_monitor_that_diverges_gives_an_alarm_and_then_recovers(rig_diagnoser, monkeypatch):
    def diverging(*arguments, **options):
        raise DivergenceError("The filter diverged.")

    env = ContextObservation(rig_env(rig_diagnoser.model), rig_diagnoser)
    commands = env.reset(seed=0)[1]["commands"]
    with monkeypatch.context() as patch:
        patch.setattr(type(env.monitor), "step", diverging)
        observation, *_, info = env.step(commands)
    assert observation in env.observation_space
    assert info["context"].alarm and not info["context"].usable_sensors.any()
    assert not env.step(commands)[-1]["context"].alarm


def test_normalised_observations_are_refused(rig_diagnoser):
    with pytest.raises(LumenError, match="plant's units"):
        ContextObservation(rig_env(rig_diagnoser.model, normalise=True), rig_diagnoser)
