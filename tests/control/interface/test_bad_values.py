"""No reading, set point or starting command poisons a controller."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from lumen_id import LumenError, Workers
from lumen_id._errors import DivergenceError
from lumen_id.control import (
    PI,
    AdaptiveMpc,
    Fault,
    ModelScenario,
    Mpc,
    Policy,
    PolicyDesign,
    Profile,
    ScenarioMpc,
    Supervisor,
    TrackingEnv,
    model_task,
    run_episode,
)
from lumen_id.control._interface._screen import PERSISTENCE
from lumen_id.control._policy._policy import Actor
from lumen_id.diagnosis import Monitor, fit_capability, fit_diagnoser

MIDDLE = np.array([3.9, 323.0])  # pressure and temperature
BAD = [np.nan, np.inf, -np.inf, -9999.0, 1e30, -1e200, 0.0, "percent"]
KINDS = [
    *("pi", "mpc", "adaptive", "scenario", "policy", "plain policy", "correction", "diagnosed policy"),
    *("supervised policy", "supervised plain policy", "supervised diagnosed policy"),
]


class Rig:
    """The heater's linear model as a plant, and every kind of controller for it."""

    def __init__(self, model):
        self.model, self.scale = model, model.ports.outputs.array("scale")
        self.task = model_task(model, {"pressure": (3.4, 4.4), "temperature": (319, 327)})
        env, mpc = TrackingEnv(ModelScenario(model, self.task)), Mpc(model, self.task)
        logs = [run_episode(env, mpc, seed=100 + seed) for seed in range(6)]
        self.diagnoser = fit_diagnoser(logs, model=model, workers=Workers(1))
        self.capability = fit_capability(logs, model=model)

    def policy(self, kind):
        """A network of one layer, which moves each command by the error of one output."""
        action = "correction" if "correction" in kind else "rate"
        policy = Policy(
            actor=Actor((), "tanh", False),
            design=PolicyDesign(action=action, context="plain" not in kind),
            task=self.task,
            sensors=self.model.ports.outputs,
            dt=self.model.ports.dt,
            model=self.model,
            diagnoser=self.diagnoser if "diagnosed" in kind else None,
            capability=self.capability,
        )
        layer = np.zeros((policy.interface().width + 1, 2), np.float32)
        ahead = 20 + 2 * (action == "correction")  # the errors that the model predicts
        layer[[3, 8] if "plain" in kind else [ahead, ahead + 1], [0, 1]] = 0.04
        return replace(policy, actor=Actor((layer,), "tanh", False))

    def controller(self, kind):
        if kind in ("pi", "mpc"):
            return {"pi": PI, "mpc": Mpc}[kind](self.model, self.task)
        if kind in ("adaptive", "scenario"):
            return {"adaptive": AdaptiveMpc, "scenario": ScenarioMpc}[kind](self.diagnoser, self.task)
        return self.policy(kind).controller(supervised="supervised" in kind)

    def env(self, seconds, faults=()):
        references = Profile((0, 3, 3), (MIDDLE, MIDDLE, MIDDLE + np.array([0.3, -2])))
        task = replace(self.task, references=references, duration=seconds)
        return TrackingEnv(ModelScenario(self.model, task, faults=faults))

    def play(self, controller, spoil=None, *, seconds=60, start=None, faults=()):
        """Commands, true outputs and flags in a user's loop. ``spoil`` edits readings and set points."""
        env, rows = self.env(seconds, faults), []
        seen, info = env.reset(seed=0)
        monitor = Monitor(self.diagnoser, feedback=True) if isinstance(controller, AdaptiveMpc) else None
        controller.reset(info["commands"] if start is None else start)
        for sample in range(round(seconds / env.dt)):
            if spoil:
                spoil(sample, seen)
            context = monitor and monitor.step(info["commands"], seen[:2])
            commands = controller.step(seen[:2], seen[2:], context)
            assert ((self.task.low <= commands) & (commands <= self.task.high)).all()
            seen, _, _, _, info = env.step(commands)
            rows.append(
                [*commands, info["truth"]["pressure"], info["truth"]["temperature"], controller.degraded]
            )
        return np.split(np.array(rows), [2, 4], axis=1)


@pytest.fixture(scope="module")
def rig(heater):
    return Rig(heater.model("linear"))


def mixture(seed):
    """Bursts of bad values in the first 200 samples, the very first included."""
    random, plan = np.random.default_rng(seed), {}
    for start in (0, *random.integers(0, 160, 7)):
        columns, bad = np.flatnonzero(random.random(4) < 0.4), random.integers(len(BAD))
        for sample in range(start, start + random.choice([1, 1, 3, 10, 40])):
            plan[sample] = columns, BAD[random.integers(len(BAD)) if seed % 3 == 0 else bad]

    def spoil(sample, seen):
        if sample in plan:
            columns, value = plan[sample]
            seen[columns] = 100 * seen[columns] if value == "percent" else value

    return spoil


@pytest.mark.parametrize("kind", KINDS)
def test_any_mixture_of_bad_values_gives_bounded_commands_and_rejoins_the_clean_run(rig, kind):
    controller = rig.controller(kind)
    _, clean, flags = rig.play(controller)
    assert not flags[-100:].any() and (np.abs(clean[-1] - MIDDLE - [0.3, -2]) < 0.1 * rig.scale).all()
    for seed, start in enumerate([None, [np.nan, np.inf], [55.0, 200.0], [-9999.0, 1e200], None, None]):
        _, outputs, flags = rig.play(controller, mixture(seed), start=start)
        assert (np.abs(outputs - clean)[-100:] < 0.05 * rig.scale).all(), seed
        assert not flags[-100:].any(), seed


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("column", "value"), [(0, np.nan), (1, -9999.0), (1, 0.0), (0, 390.0), (2, 1e30)])
def test_the_flag_is_up_while_a_controller_is_blind_and_the_plant_stays_put(rig, kind, column, value):
    def spoil(sample, seen):
        seen[column] = value if 150 <= sample < 250 else seen[column]

    _, outputs, flags = rig.play(rig.controller(kind), spoil, seconds=26)
    assert flags[150:250].all() and not flags[130:150].any()
    assert (np.ptp(outputs[150:], axis=0) < 0.3 * rig.scale).all()


@pytest.mark.parametrize("length", [1, 5, 3 * PERSISTENCE])
@pytest.mark.parametrize("first", [0, 10])
def test_nothing_stays_in_the_pi_even_if_the_loop_is_open(rig, first, length):
    pi = rig.controller("pi")
    for column in range(4):
        for value in [*BAD, 12.0 if column % 2 == 0 else 900.0]:
            pi.reset([0.5, 2.0])
            for sample in range(first + length + 3):
                seen = np.tile(MIDDLE, 2)
                if first <= sample < first + length:
                    seen[column] = 100 * seen[column] if value == "percent" else value
                commands = pi.step(seen[:2], seen[2:])
            assert commands == pytest.approx([0.5, 2.0]) and not pi.degraded, (column, value)


@pytest.mark.parametrize("kind", ["pi", "mpc", "policy", "supervised plain policy"])
def test_a_real_excursion_and_a_set_point_out_of_reach_are_acted_on(rig, kind):
    def excursion(sample, seen):
        seen[0] += 12.0 * (sample >= 50)

    def demand(sample, seen):
        seen[2] = 20.0 if sample >= 50 else seen[2]

    controller = rig.controller(kind)
    assert rig.play(controller, excursion, seconds=25)[0][-1, 0] < rig.task.low[0] + 0.05
    assert rig.play(controller, demand, seconds=25)[0][-1, 0] > rig.task.high[0] - 0.05


def test_a_plant_at_a_standstill_is_started(rig):
    pi = rig.controller("pi")
    pi.reset(rig.task.low)
    commands = [pi.step([0.0, 323.0], MIDDLE) for _ in range(3 * PERSISTENCE)]
    assert commands[-1][0] > 0.5 and pi.degraded


def test_an_error_code_is_never_followed_even_where_it_is_no_large_number(rig):
    pi = rig.controller("pi")
    for readings, setpoint in ([3.9, -999.0], MIDDLE), (MIDDLE, [3.9, -999.0]):
        pi.reset([0.5, 2.0])
        pi.step(MIDDLE, MIDDLE)
        for _ in range(3 * PERSISTENCE):
            assert pi.step(readings, setpoint) == pytest.approx([0.5, 2.0]) and pi.degraded


@pytest.mark.parametrize("kind", ["adaptive", "diagnosed policy"])
def test_the_flag_is_up_when_the_monitor_uses_no_sensor(rig, kind):
    controller, context = rig.controller(kind), Monitor(rig.diagnoser, feedback=True).step([0.5, 2.0], MIDDLE)
    for usable in True, False:
        controller.reset([0.5, 2.0])
        controller.step(MIDDLE, MIDDLE, context._replace(usable_sensors=np.array([usable, False])))
        assert controller.degraded != usable


@pytest.mark.parametrize("kind", ["pi", "mpc", "policy", "plain policy"])
def test_a_frozen_sensor_is_flagged_and_winds_nothing_up(rig, kind):
    faults = [Fault("sensor_pressure", onset=2.5, mode="frozen")]
    commands, _, flags = rig.play(rig.controller(kind), seconds=20, faults=faults)
    assert flags[32:].all() and not flags[:25].any()
    assert commands[:, 0].max() < rig.task.high[0] - 0.1


@pytest.mark.parametrize("sensor", ["coarse", "held", "exact", "single precision"])
def test_a_sensor_that_repeats_by_nature_is_not_taken_for_frozen(rig, sensor):
    held, env = np.zeros(2), rig.env(60)
    if sensor in ("exact", "single precision"):
        env = TrackingEnv(replace(env.scenario, noise=0.0))
    pi, (seen, info) = rig.controller("pi"), env.reset(seed=0)
    pi.reset(info["commands"])
    for sample in range(600):
        held = seen[:2] if sample % 8 == 0 or sensor != "held" else held
        changed = {"coarse": np.round(held / [0.02, 0.1]) * [0.02, 0.1], "single precision": np.float32(held)}
        seen = env.step(pi.step(changed.get(sensor, held), seen[2:]))[0]
        assert not pi.degraded


@pytest.mark.parametrize("kind", ["policy", "plain policy", "diagnosed policy"])
@pytest.mark.parametrize("onset", [0.0, 2.5])
def test_the_supervisor_does_not_hand_a_frozen_sensor_to_the_pi(rig, kind, onset):
    faults = [Fault("sensor_pressure", onset=onset, mode="frozen")]
    supervised, bare = (
        rig.play(rig.controller(name), seconds=20, faults=faults)[0] for name in (f"supervised {kind}", kind)
    )
    np.testing.assert_allclose(supervised, bare, atol=0.02)


@pytest.mark.parametrize(("resume", "handed_over"), [(1000, False), (None, True)])
def test_the_pi_gives_charge_back_when_its_sensor_fails_unless_it_is_latched(rig, resume, handed_over):
    policy = rig.policy("policy")
    supervisor = Supervisor(policy.controller(supervised=False), policy.pi(), rig.capability, resume=resume)

    def spoil(sample, seen):
        assert supervisor.handed_over or sample != 100
        seen[1] += 8.0 * (sample >= 40)
        seen[0] = np.nan if sample >= 100 else seen[0]

    assert rig.play(supervisor, spoil, seconds=12)[2][100:].all()
    assert supervisor.handed_over == handed_over


@pytest.mark.parametrize("kind", ["mpc", "adaptive", "scenario", "policy", "supervised diagnosed policy"])
def test_a_filter_that_diverges_neither_raises_nor_stays_lost(rig, kind, monkeypatch):
    from lumen_id.estimators import Filter

    env, controller, step = rig.env(40), rig.controller(kind), Filter.step
    clean = run_episode(env, controller)

    def diverging(self, *arguments):
        if env.sample < 3 or 50 <= env.sample < 60:
            raise DivergenceError("The filter diverged.")
        step(self, *arguments)

    monkeypatch.setattr(Filter, "step", diverging)
    run = run_episode(env, controller)
    assert run["degraded"][50:60].all() and not run["degraded"][-50:].any()
    assert float(abs(run["pressure_true"] - clean["pressure_true"])[-50:].max()) < 0.05 * rig.scale[0]


@pytest.mark.parametrize("kind", ["adaptive", "scenario", "diagnosed policy"])
@pytest.mark.parametrize("value", [np.nan, 1e30, -9999.0])
def test_a_poisoned_context_leaves_nothing_behind(rig, kind, value):
    class Poisoned:
        def __init__(self, controller):
            self.diagnoser, self.reset, self.inner = rig.diagnoser, controller.reset, controller

        def step(self, measurements, setpoint, context):
            if 50 <= env.sample < 90:
                names = ("state", "offsets", "outputs", "health", "measurements", "stuck_at")
                name = names[env.sample % len(names)]
                context = context._replace(**{name: np.full_like(getattr(context, name), value)})
            return self.inner.step(measurements, setpoint, context)

    env, controller = rig.env(40), rig.controller(kind)
    clean, run = run_episode(env, controller), run_episode(env, Poisoned(controller))
    assert float(abs(run["pressure_true"] - clean["pressure_true"])[-50:].max()) < 0.05 * rig.scale[0]


def test_a_controller_holds_until_it_has_a_set_point(rig):
    for kind in ("pi", "mpc", "policy"):
        controller = rig.controller(kind)
        controller.reset([0.3, 1.5])
        for _ in range(5):
            assert controller.step(MIDDLE, [np.nan, 1e30]).tolist() == [0.3, 1.5] and controller.degraded


def test_a_copy_of_a_running_controller_goes_on_alike(rig):
    pi = rig.controller("pi")
    pi.step(MIDDLE + 0.1, MIDDLE)
    other = pickle.loads(pickle.dumps(pi))
    for readings in (MIDDLE + 0.2, [0.0, 323.0], MIDDLE):
        assert other.step(readings, MIDDLE).tolist() == pi.step(readings, MIDDLE).tolist()
    with pytest.raises(LumenError, match="one number each"):
        pi.reset([0.5])
