import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import block_diag

from lumen_id import DivergenceError, LumenError
from lumen_id.estimators import Filter, default_noise
from lumen_id.estimators._filter._generic import GenericFactors
from lumen_id.models._kernel import differentiate


def test_matches_the_exact_kalman_filter_with_dense_noise_and_missing_sensors(plant, series):
    model, rng = plant(), np.random.default_rng(0)
    scale = np.r_[np.ones(3), model.ports.outputs.array("scale")]
    q, r = rng.standard_normal((7, 7)) * scale[:, None], rng.standard_normal((4, 4)) * scale[3:, None]
    noise = replace(
        default_noise(model), process=1e-4 * q @ q.T, sensor=1e-3 * r @ r.T, sensor_motion=np.zeros(4),
        rate_start=np.zeros(2), rate_walk=np.zeros(2), health_walk=np.full(2, 1e-4),
        stirred=np.zeros((2, 7, 7)), offset_decay=np.full(4, 0.9),
    )  # fmt: skip
    commands, readings = series(model, 1500, 1)
    readings[rng.random(readings.shape) < 0.2] = np.nan
    trace = Filter(model, noise=noise, jumps=False).run(commands, readings)

    # The textbook filter, on the model's own delay-augmented form, then health, then offsets.
    linear, rest = model.linearize(), model.equilibrium()
    n = len(linear.a)
    a = block_diag(linear.a, np.eye(2), np.diag(noise.offset_decay))
    a[:n, n : n + 2] = linear.b[:, 2:]
    c = np.c_[linear.c, linear.d[:, 2:], np.eye(4)]
    process, noisy = np.zeros_like(a), np.r_[0:3, n + 2 : n + 6]
    process[np.ix_(noisy, noisy)] = noise.process
    process[n : n + 2, n : n + 2] = np.diag(noise.health_walk)
    mean, covariance = np.zeros(len(a)), np.eye(len(a))
    for u, y in zip(commands - 0.5, readings - rest.outputs, strict=True):
        seen = np.isfinite(y)
        spread = (c @ covariance @ c.T + noise.sensor)[np.ix_(seen, seen)]
        gain = covariance @ c[seen].T @ np.linalg.inv(spread)
        filtered = mean + gain @ (y - c @ mean)[seen]
        posterior = covariance - gain @ spread @ gain.T
        mean = a @ filtered + np.r_[linear.b[:, :2] @ u, np.zeros(6)]
        covariance = a @ posterior @ a.T + process
        covariance = (covariance + covariance.T) / 2
    # The two start from different priors, which they have forgotten by now.
    np.testing.assert_allclose(trace.state[-1], rest.state + filtered[:n], atol=1e-6)
    np.testing.assert_allclose(trace.health[-1], 1 + filtered[n : n + 2], atol=1e-7)
    np.testing.assert_allclose(trace.offsets[-1], filtered[n + 2 :], atol=1e-6)
    np.testing.assert_allclose(trace.health_std[-1] ** 2, np.diag(posterior)[n : n + 2], rtol=1e-6)


def jumping_health(samples):
    health = np.ones((samples, 2))
    health[samples // 2 :, 0] = 0.85
    return health


def test_a_whole_run_equals_single_steps_also_across_a_copy(plant, series):
    model = plant(bend=0.1)
    commands, readings = series(model, 400, 2, jumping_health(400))
    readings[50:60, 1] = np.nan
    trace, stepper = Filter(model).run(commands, readings), Filter(model)
    assert len(trace.jumps) == 1
    for k in range(400):
        stepper = pickle.loads(pickle.dumps(stepper)) if k == 205 else stepper
        stepper.step(commands[k], readings[k])
        for name in ("state", "health", "health_std", "offsets", "whitened"):
            np.testing.assert_allclose(getattr(stepper, name), getattr(trace, name)[k], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("delays", [(1, 2), (0, 0)])
def test_feedback_timing_gives_the_estimates_of_the_log(plant, series, delays):
    model = plant(command_delays=delays)
    commands, readings = series(model, 200, 3)
    logged = Filter(model).run(commands, readings)
    looped = Filter(model, feedback=True).run(np.r_[commands[:1], commands[:-1]], readings)
    np.testing.assert_allclose(looped.state, logged.state, atol=1e-8)


def test_the_state_is_the_models_own(plant, series):
    model = plant(bend=0.1)
    commands, _ = series(model, 300, 4)
    clean = model.simulate(commands)
    trace = Filter(model, factors="none").run(commands, clean)
    np.testing.assert_allclose(model.simulate(commands[110:], trace.state[110]), clean[110:], rtol=1e-6)


def test_innovations_are_white_with_unit_variance(plant, series):
    model = plant(bend=0.1)
    noise = replace(default_noise(model), sensor_motion=np.zeros(4))
    whitened = Filter(model, noise=noise).run(*series(model, 6000, 5)).whitened
    np.testing.assert_allclose(whitened.std(axis=0), 1, atol=0.05)
    assert np.abs(np.mean(whitened[1:] * whitened[:-1], axis=0)).max() < 0.05


def test_a_jump_is_found_and_followed_at_once_but_ageing_is_no_jump(plant, series):
    model = plant(bend=0.1)
    commands, readings = series(model, 600, 6, jumping_health(600))
    trace = Filter(model).run(commands, readings)
    (jump,) = trace.jumps
    assert abs(jump.onset - 300) <= 1 and jump.shares[0] > 0.99
    assert np.abs(trace.health[308:, 0] - 0.85).max() < 0.02
    assert abs(Filter(model, jumps=False).run(commands, readings).health[308, 0] - 0.85) > 0.05
    ageing = np.c_[np.linspace(1, 0.9, 1200), np.linspace(1, 1.06, 1200)]
    assert not Filter(model).run(*series(model, 1200, 7, ageing)).jumps


def test_a_spike_or_a_sentinel_value_does_not_move_health(plant, series):
    model = plant()
    commands, readings = series(model, 400, 8)
    clean = Filter(model).run(commands, readings)
    readings[200, 0] += 30
    readings[300:310, 2] = -9999.0
    trace = Filter(model).run(commands, readings)
    assert not trace.jumps
    assert np.abs(trace.health - clean.health).max() < 0.003


def test_the_covariance_stays_definite_and_bounded_through_a_long_hold(plant):
    model, samples = plant(twin=True), 100_000
    commands = np.full((samples, 2), 0.5)
    commands[-200:] = 0.6
    rng = np.random.default_rng(9)
    readings = model.simulate(commands) + rng.standard_normal((samples, 4)) * model.ports.outputs.array(
        "noise"
    )
    readings[20_000:40_000] = np.nan
    tracker = Filter(model, jumps=False)
    trace = tracker.run(commands, readings)
    deviations = np.sqrt(np.diag(tracker.ekf.covariance))
    assert np.linalg.eigvalsh(tracker.ekf.covariance / np.outer(deviations, deviations)).min() > 0
    assert trace.health_std.max() < 0.2
    assert np.abs(trace.whitened[-200:]).max() < 5


def test_drifting_offsets_remove_a_steady_error(plant, series):
    model = plant()
    commands, readings = series(model, 400, 10)
    tracker = Filter(model, factors="none", noise=default_noise(model, offset_drift=0.01))
    trace = tracker.run(commands, readings + np.array([5.0, 0, 0, 0]))
    assert trace.offsets[-100:, 0].mean() == pytest.approx(5, abs=0.2)
    assert (tracker.health == 1).all()


@pytest.mark.parametrize("positions", [(), ("flow",)])
def test_generic_factors_have_the_right_jacobian_and_leave_positions_alone(plant, positions):
    inner = plant(bend=0.2, health=())
    model = GenericFactors(inner, gains=True, positions=positions)
    point = np.random.default_rng(0).uniform(0.5, 1, model.order + 8)
    values, jacobians = differentiate(
        model.kernel, point + np.r_[[np.zeros(len(point))], 1e-6 * np.eye(len(point))]
    )
    np.testing.assert_allclose((values[1:] - values[0]).T / 1e-6, jacobians[0], rtol=1e-4, atol=1e-4)
    weak = model.equilibrium([0.5, 0.5, 1, 0.8, 1, 1, 1, 1]).outputs
    assert weak[2] == pytest.approx(inner.equilibrium([0.5, 0.5 if positions else 0.4]).outputs[2])


def test_bad_input_is_refused_clearly(plant):
    model = plant()
    with pytest.raises(LumenError, match="speed, heat, flow, pressure"):
        Filter(model).step([0.5, 0.5], [1.0])
    with pytest.raises(LumenError, match="no health inputs"):
        Filter(plant(health=()), factors="health")
    with pytest.raises(LumenError, match="Unknown health factor"):
        Filter(model, initial={"wear": (1, 0.1)})
    with pytest.raises(LumenError, match="noise level"):
        Filter(model, noise=default_noise(plant(twin=True)))


def test_an_unstable_model_without_readings_diverges_with_a_clear_error(plant):
    commands = np.r_[np.full((1, 2), 0.5), np.full((3000, 2), 0.6)]
    with pytest.raises(DivergenceError, match="diverged"):
        Filter(plant(pole=2.0)).run(commands, np.full((3001, 4), np.nan))
