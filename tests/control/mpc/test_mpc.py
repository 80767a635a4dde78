from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize

from lumen_id import LumenError, Workers
from lumen_id.control import (
    PI,
    AdaptiveMpc,
    Command,
    Fault,
    Limit,
    ModelScenario,
    Mpc,
    MpcSettings,
    Profile,
    RandomReferences,
    ScenarioMpc,
    Task,
    TrackingEnv,
    run_episode,
    tune_pi,
)
from lumen_id.control._mpc._planner import Planner
from lumen_id.diagnosis import fit_diagnoser
from lumen_id.evaluation import OracleMpc, episode_metrics
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._families._network import Weights

GAINS = [[4.0, 2.0], [-2.0, 3.0], [5.0, 0.0]]


def plant(gains=GAINS, *, delays=(1, 2, 0), noise=0.005):
    """Lags from commands around 0.5 to the outputs a, b, c around 10. The health input `load` adds to a."""
    m, count = np.shape(gains)
    rates = np.linspace(0.25, 0.15, m)[:, None]
    f = np.hstack([np.diag(1 - rates[:, 0]), rates * gains, rates * np.eye(m, 1), np.zeros((m, 1))])
    none = np.zeros((m, 0)), np.zeros((0, f.shape[1]))
    ports = Ports(
        dt=0.1,
        commands=Channels(Channel(name=f"u_{i}", nominal=0.5, delay=delays[i]) for i in range(count)),
        outputs=Channels(
            Channel(
                name="abcd"[j], nominal=10.0, noise=noise, error=0.005, error_time=5.0, delay=3 * (j == 1)
            )
            for j in range(m)
        ),
        health=Channels([Channel(name="load")]),
    )
    return Network(ports, Weights(f, *none, np.eye(m, f.shape[1]), *none))


def task_for(model, values=((10, 10), (10, 10), (11, 10.3)), times=(0, 2, 2), **options):
    commands = tuple(Command(name, 0.0, 1.0) for name in model.ports.commands.names)
    references = Profile(times, values)
    return Task(
        **{"commands": commands, "tracked": ("a", "b"), "references": references, "duration": 20} | options
    )


def play(truth, task, controller, **options):
    return run_episode(TrackingEnv(ModelScenario(truth, task, **options)), controller)


def final(run, name):
    return float(run[f"{name}_true"][-20:].mean())


@pytest.mark.parametrize("kind", [Mpc, PI])
def test_no_steady_error_on_a_plant_that_differs_from_the_model(kind):
    model, truth = plant(), plant(np.multiply(GAINS, [1.4, 0.7]), delays=(2, 2))
    run = play(truth, task_for(model), kind(model, task_for(model)), faults=[Fault("load", 0.4, onset=6)])
    assert (final(run, "a"), final(run, "b")) == pytest.approx((11, 10.3), abs=0.01)
    assert not run["degraded"][-20:].any()


def test_the_step_is_the_optimum_of_the_simulated_cost():
    model = plant()
    planner = Planner(model, task_for(model), MpcSettings(horizon=1.2))
    state = model.step(model.step(model.rest_state(), [0.6, 0.4])[0], [0.55, 0.45])[0]
    planner.reset(np.array([0.55, 0.45]))
    planner.set_estimate(state)
    steps, knots = planner.steps, planner.problem.moves.knots

    def cost(flat):
        plan = flat.reshape(-1, 2)
        commands = np.column_stack([np.interp(np.arange(steps + 3), knots, column) for column in plan.T])
        outputs = model.simulate(commands, state)
        errors = np.column_stack([outputs[:-3, 0], outputs[3:, 1]]) - (10.5, 10.2)
        moves = np.diff(plan, axis=0, prepend=[[0.55, 0.45]]) ** 2 / np.diff(knots, prepend=-1)[:, None]
        return (
            np.sum(planner.problem.objective.weights * errors**2) + planner.problem.moves.weight * moves.sum()
        )

    best = minimize(cost, np.full(planner.state.plan.size, 0.5), tol=1e-10).x
    assert planner.step((10.5, 10.2))
    np.testing.assert_allclose(planner.state.commands, best[:2], atol=1e-4)


def test_commands_keep_their_bounds_and_rates():
    model = plant()
    task = task_for(model, ((10, 10), (10, 10), (14, 10)))
    run = play(model, task, Mpc(model, task, settings=MpcSettings(rate={"u_0": 0.2})))
    assert np.abs(np.diff(run["u_0"])).max() == pytest.approx(0.02)
    assert np.abs(np.diff(run["u_1"])).max() > 0.05
    assert run["u_0"].max() == pytest.approx(1.0)


def test_limits_come_first_then_the_priority_and_the_loss_is_flagged():
    model = plant()
    task = task_for(model, limits=(Limit("c", high=10.5),))
    run = play(model, task, Mpc(model, task, settings=MpcSettings(priority=["b"])))
    assert 10.4 < run["c_true"].max() <= 10.5
    assert final(run, "b") == pytest.approx(10.3, abs=0.01)
    assert final(run, "a") < 10.8
    assert not run["degraded"][:20].any()
    assert run["degraded"][30:].all()


def test_a_large_step_within_reach_raises_no_flag():
    model = plant()
    task = task_for(model, ((8.5, 10), (8.5, 10), (11.5, 10)))
    run = play(model, task, Mpc(model, task, settings=MpcSettings(rate=0.2)))
    assert final(run, "a") == pytest.approx(11.5, abs=0.01)
    assert not run["degraded"].any()


def test_a_ramp_is_followed_without_lag():
    model = plant(noise=0.0)
    task = task_for(model, ((10, 10), (11.5, 10), (11.5, 10)), (0, 10, 20))
    run = play(model, task, Mpc(model, task))
    assert np.abs(run["a_true"] - run["a_ref"])[30:70].max() < 0.1 * 0.015


def test_a_spare_command_lowers_the_output_to_minimise_as_far_as_the_limits_allow():
    model = plant([[4.0, 2.0, 1.0], [-2.0, 3.0, 0.0], [1.0, 1.0, 3.0], [0.0, 0.0, 2.0]])
    task = task_for(model, minimise="c", limits=(Limit("d", low=9.5),))
    run = play(model, task, Mpc(model, task))
    assert (final(run, "a"), final(run, "b")) == pytest.approx((11, 10.3), abs=0.01)
    assert final(run, "d") == pytest.approx(9.5 * 1.005, abs=0.02)
    assert final(run, "c") < final(play(model, task, Mpc(model, replace(task, minimise=None))), "c") - 0.5


def test_a_failed_solve_follows_the_plan_then_holds_and_recovers(monkeypatch):
    model = plant()
    controller = Mpc(model, task_for(model))
    controller.reset([0.5, 0.5])
    controller.step([10, 10, 10], [11, 10])
    with monkeypatch.context() as patch:
        patch.setattr("daqp.solve", lambda hessian, *_: (np.full(len(hessian), np.nan), np.nan, 1, {}))
        commands = np.array([controller.step([10, 10, 10], [11, 10]) for _ in range(8)])
    assert controller.failures == 8
    assert controller.degraded
    assert (commands[0] != commands[1]).any()
    assert (commands[4:] == commands[4]).all()
    controller.step([10, 10, 10], [11, 10])
    assert controller.failures == 8


@pytest.mark.parametrize("kind", [Mpc, PI])
def test_missing_and_absurd_values_never_reach_the_commands(kind):
    model = plant()
    controller = kind(model, task_for(model))
    controller.reset([0.5, 0.5])
    controller.step([10, 10, 10], [10, 10])
    for readings, setpoint in [([np.nan] * 3, [10, 10]), ([10, np.inf, 10], [np.nan, 10])] * 20:
        assert controller.step(readings, setpoint) == pytest.approx([0.5, 0.5], abs=0.01)
    with pytest.raises(LumenError, match="a, b"):
        controller.step([10, 10, 10], [10])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"move_weight": 0}, "move_weight"),
        ({"horizon": 1e6}, "horizon"),
        ({"rate": {"u_9": 1}}, "u_9"),
        ({"priority": ["c"]}, "tracked output"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(LumenError, match=message):
        Mpc(plant(), task_for(plant()), settings=MpcSettings(**settings))


def test_a_limit_that_the_model_cannot_see_is_refused():
    with pytest.raises(LumenError, match="'d', which the model does not predict"):
        Mpc(plant(), task_for(plant(), limits=(Limit("d", high=1),)))


def test_the_pi_does_not_wind_up_and_takes_over_without_a_bump():
    model = plant()
    task = task_for(model, ((10, 10), (15, 10), (15, 10), (10, 10)), (0, 0.5, 30, 30), duration=36)
    controller = PI(model, task)
    assert final(play(model, task, controller), "a") == pytest.approx(10, abs=0.2)
    controller.reset([0.3, 0.8])
    assert controller.step([10, 10, 10], [10, 10]) == pytest.approx([0.3, 0.8])
    controller.follow([0.4, 0.4])
    assert controller.step([10, 10, 10], [10, 10]) == pytest.approx([0.4, 0.4])


def test_the_default_pi_is_stable_on_a_plant_that_rings():
    f, none = np.array([[1.87, -0.95, 0.32, 0], [1, 0, 0, 0]]), (np.zeros((2, 0)), np.zeros((0, 4)))
    ports = Ports(
        dt=0.1,
        commands=Channels([Channel(name="u_0", nominal=0.5, delay=1)]),
        outputs=Channels([Channel(name="a", nominal=10.0, noise=0.005, error=0.005, error_time=5.0)]),
    )
    model = Network(ports, Weights(f, *none, np.eye(1, 4), none[0][:1], none[1]))
    task = task_for(model, ((10,), (10,), (10.5,)), tracked=("a",), duration=60)
    np.testing.assert_allclose(play(model, task, PI(model, task))["a_true"][-50:], 10.5, atol=0.02)


WANDERING = RandomReferences((9.3, 9.6), (10.7, 10.4))


def test_tuning_improves_the_pi_on_other_episodes(monkeypatch):
    monkeypatch.setattr("lumen_id.control._pi._tuning._TRIALS", 60)
    model = plant()
    task = task_for(model, references=WANDERING)
    gains = tune_pi(model, ModelScenario(model, task), episodes=4)
    tuned, plain = (episode_metrics(play(model, task, PI(model, task, gains=g)), task) for g in (gains, None))
    assert tuned["mape_a"] + tuned["mape_b"] < 0.8 * (plain["mape_a"] + plain["mape_b"])


@pytest.fixture(scope="module")
def diagnoser():
    model = plant([*GAINS, [0.0, 4.0]])
    task = task_for(model, references=WANDERING)
    env, controller = TrackingEnv(ModelScenario(model, task)), Mpc(model, task)
    logs = [run_episode(env, controller, seed=100 + seed) for seed in range(15)]
    return fit_diagnoser(logs, model=model, workers=Workers(1))


@pytest.mark.parametrize("kind", [AdaptiveMpc, ScenarioMpc])
def test_a_faulty_sensor_misleads_only_the_fixed_mpc(diagnoser, kind):
    model, task, faults = diagnoser.model, task_for(diagnoser.model), [Fault("sensor_b", 0.05, onset=8)]
    assert final(play(model, task, kind(diagnoser, task), faults=faults), "b") == pytest.approx(
        10.3, abs=0.03
    )
    assert final(play(model, task, Mpc(model, task), faults=faults), "b") < 9.9


def test_with_a_stuck_valve_the_priority_is_kept_and_the_flag_goes_up(diagnoser):
    model, settings = diagnoser.model, MpcSettings(priority=["b"])
    task = task_for(model, times=(0, 6, 6))
    env = TrackingEnv(ModelScenario(model, task, faults=[Fault("stuck_0", onset=4)]))
    for controller in (
        AdaptiveMpc(diagnoser, task, settings=settings),
        OracleMpc(env, task, settings=settings),
    ):
        run = run_episode(env, controller)
        assert final(run, "b") == pytest.approx(10.3, abs=0.02)
        assert not run["degraded"][:40].any()
        assert run["degraded"][70:].all()


def test_uncertain_health_keeps_the_scenario_mpc_further_from_a_limit(diagnoser):
    from lumen_id.diagnosis import Monitor

    task = task_for(diagnoser.model, limits=(Limit("a", high=10.3),))
    context = Monitor(diagnoser, feedback=True).step([0.5, 0.5], [10.0] * 4)
    context = context._replace(health_covariance=np.array([[0.3**2]]))
    pushes = []
    for kind in (AdaptiveMpc, ScenarioMpc):
        controller = kind(diagnoser, task)
        controller.reset([0.5, 0.5])
        pushes.append(controller.step([10.0] * 4, [11, 10], context) @ GAINS[0])
        with pytest.raises(LumenError, match="context"):
            controller.step([10.0] * 4, [11, 10], context._replace(state=np.zeros(99)))
    assert pushes[1] < pushes[0] - 0.05


def test_given_no_context_the_adaptive_mpc_makes_the_one_that_the_loop_would(diagnoser):
    task = task_for(diagnoser.model)
    controller = AdaptiveMpc(diagnoser, task)
    env = TrackingEnv(ModelScenario(diagnoser.model, task, faults=[Fault("sensor_b", 0.05, onset=8)]))
    run = run_episode(env, controller)
    assert run["diagnosis"][-1] == "sensor_b"
    controller.reset(env.episode.commands)
    rows = np.column_stack([run[name] for name in env.observation_names])
    commands = [controller.step(row[:4], row[4:])[0] for row in rows[:-1]]
    np.testing.assert_array_equal(commands, run["u_0"][:-1])


def test_the_oracle_acts_before_a_disturbance_but_not_before_a_set_point():
    model = plant(noise=0.0)
    task = task_for(model, times=(0, 10, 10))
    env = TrackingEnv(ModelScenario(model, task, faults=[Fault("load", 0.5, onset=3)]))
    commands = run_episode(env, OracleMpc(env, task))["u_0"].values
    assert commands[29] < commands[0] - 0.02
    assert np.ptp(commands[80:100]) < 1e-4
    assert commands[100] > commands[99] + 0.02


def test_a_mode_slower_than_the_training_runs_sets_neither_trim_nor_horizon():
    """Within 100 samples the gain is about 4.2. A spurious mode doubles that after thousands."""
    f, none = np.array([[0.7, 0, 1.2, 0], [0, 0.9995, 0.002, 0]]), (np.zeros((2, 0)), np.zeros((0, 4)))
    outputs = Channels([Channel(name="a", nominal=10.0, noise=0.005, error=0.005, error_time=5.0)])
    ports = Ports(dt=0.1, commands=Channels([Channel(name="u_0", nominal=0.5)]), outputs=outputs)
    model = Network(ports, Weights(f, *none, np.array([[1.0, 1, 0, 0]]), np.zeros((1, 0)), none[1]))
    moves = np.linspace(-0.4, 0.4, 200)
    visited = np.column_stack([4 * moves, 0 * moves, 0.5 + moves])
    short = model.replace(summary={"runs": 10, "samples": 1000}, visited=visited)
    task = task_for(model, values=((11,),), times=(0,), tracked=("a",))
    trims = [ModelScenario(own, task).draw(0).commands[0] for own in (model, short)]
    assert trims == pytest.approx([0.5 + 1 / 8, 0.5 + 1 / 4.2], abs=0.005)
    assert Mpc(short, task).planner.steps < 15
