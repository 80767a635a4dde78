"""The race: who wins, what it says of itself, and whether its claims hold."""

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id import LumenError, fit, load_model, predict
from lumen_id.datasets import Runs, make_run
from lumen_id.fitting._checks._feedback import find_feedback
from lumen_id.fitting._data._preparation import prepare
from lumen_id.fitting._data._training import TEST
from lumen_id.models.internal import static_gains, unpack_model


def as_run(**channels):
    return make_run(np.arange(len(channels["u"])), channels)


def quick(run, **options):
    return fit(run, **{"inputs": "u", "outputs": "y", "effort": "quick", "workers": 1} | options)


def steps(random, samples, hold):
    return np.repeat(random.uniform(-1, 1, samples // hold), hold)


def lag(u, pole=0.9, gain=2.0):
    return lfilter([0, gain * (1 - pole)], [1, -pole], u)


def disturbed(seed, size=0.03, samples=900):
    random = np.random.default_rng(seed)
    u = steps(random, samples, 45)
    drift = lfilter([size], [1, -0.995], random.normal(size=samples))
    return as_run(u=u, y=lag(u) + drift + 0.02 * random.normal(size=samples))


def under_control(seed, a, b, proportional, integral, drift, samples=1500):
    random = np.random.default_rng(seed)
    setpoints, walk = steps(random, samples, 150), drift * random.normal(size=samples).cumsum()
    x, total, log = 0.0, 0.0, []
    for setpoint, disturbance in zip(setpoints, walk, strict=True):
        y = x + disturbance + 0.01 * random.normal()
        total += integral * (setpoint - y)
        log.append((proportional * (setpoint - y) + total, y))
        x = a * x + b * log[-1][0]
    u, y = np.array(log).T
    return as_run(u=u, y=y)


def test_intervals_and_stated_errors_hold_under_a_slow_disturbance():
    covered, widths, ratios = [], [], []
    for seed in range(20):
        model = quick(disturbed(seed), family="linear")
        gain, width = np.ravel(static_gains(model))
        misses = (predict(model, new := disturbed(100 + seed), warmup=40)["y"] - new["y"])[40:]
        covered.append(abs(gain - 2) <= width)
        widths.append(width)
        ratios.append(model.summary["held_out"]["y"] / float(np.sqrt((misses**2).mean())))
    assert sum(covered) >= 17 and np.median(widths) < 0.3
    assert 0.67 < np.median(ratios) < 1.5


def test_a_drifting_plant_under_pi_control_keeps_its_gain():
    model = quick(under_control(0, 0.9, 0.2, 0.3, 0.03, 0.02))
    gain, width = np.ravel(static_gains(model))
    assert model.summary["feedback"] and abs(gain - 2) < width < 0.5
    assert model.ports.outputs[0].error_time > 50


def test_an_unstable_plant_gets_its_unstable_model_and_says_so(tmp_path):
    quick(under_control(1, 1.1, 0.2, 2.0, 0.05, 0.0)).save(tmp_path / "model.nc")
    model = load_model(tmp_path / "model.nc")
    assert np.abs(np.linalg.eigvals(model.linearize().a)).max() == pytest.approx(1.1, abs=0.005)
    assert model.summary["unstable"] and "unstable" in repr(model)


def test_a_pole_that_only_chance_makes_unstable_gives_no_unstable_model():
    random = np.random.default_rng(0)
    u, names = steps(random, 240, 40), [f"y_{j}" for j in range(8)]
    drifts = np.cumsum(random.normal(size=(8, 240)).cumsum(axis=1), axis=1) / 500
    readings = lag(u) + drifts + 0.01 * random.normal(size=(8, 240))
    model = quick(as_run(u=u, **dict(zip(names, readings, strict=True))), outputs=names, feedback=True)
    assert not model.summary["unstable"]


def test_a_direct_path_against_the_response_is_no_controller():
    random = np.random.default_rng(0)
    u = random.choice([-1.0, 1.0], 1500) * (1 + 0.02 * random.normal(size=1500))
    run = as_run(u=u, y=lag(u, 0.7) - 0.5 * u + 0.1 * random.normal(size=1500))
    assert not find_feedback(prepare(Runs([run]), ["u"], ["y"])).instant.any()
    assert quick(run).linearize().d[0, 0] == pytest.approx(-0.5, abs=0.02)


def test_a_stable_plant_gets_no_integrator_and_a_good_verdict():
    random = np.random.default_rng(0)
    u = steps(random, 1000, 40)
    model = quick(as_run(u=u, y=lag(lag(u, 0.94), 0.78, 1.0) + 0.01 * random.normal(size=1000)))
    summary = model.summary
    assert model.settles() and (summary["verdict"], summary["undetermined_gains"]) == ("good", [])
    low, high = summary["held_out_interval"]["y"]
    assert low < 0.01 < high and summary["held_out"]["y"] <= summary["arx"]["y"]
    assert summary["winner"] != summary["runner_up"] != ""


def test_the_test_samples_neither_train_nor_choose_the_model_that_they_score():
    run = disturbed(0, size=0.0)
    spoiled, [segment] = run.copy(deep=True), prepare(Runs([run]), ["u"], ["y"]).split().with_folds().segments
    spoiled["y"].values[segment.fold == TEST] *= 1.3
    honest, misled = (quick(one, family="linear").summary for one in (run, spoiled))
    shift = np.sqrt(np.mean((spoiled["y"] - run["y"]).values[segment.fold == TEST] ** 2))
    assert honest["held_out"]["y"] < 0.025
    assert misled["held_out"]["y"] == pytest.approx(shift, rel=0.05) and misled["verdict"] != "good"


def test_gains_of_inputs_that_move_together_are_not_determined():
    random = np.random.default_rng(0)
    u = steps(random, 600, 30)
    v = u + 0.002 * steps(random, 600, 20)
    summary = quick(
        as_run(u=u, v=v, y=lag(u - 0.5 * v) + 0.05 * random.normal(size=600)), inputs=["u", "v"]
    ).summary
    assert summary["verdict"] == "undecided" and summary["undetermined_gains"] == [["y", "u"], ["y", "v"]]


def test_intervals_widen_where_the_plant_integrates():
    def record(seed):
        random = np.random.default_rng(seed)
        u = steps(random, 1500, 15)
        return as_run(u=u, y=0.1 * np.cumsum(lag(u, 0.7) + 0.1 * random.normal(size=1500)))

    model, inside = quick(record(0), family="linear"), []
    for seed in range(1, 11):
        run = predict(model, new := record(seed), warmup=30, interval=0.95)
        inside.append(((run["y_low"] < new["y"]) & (new["y"] < run["y_high"])).values[30:].mean())
    width = (run["y_high"] - run["y"]).values
    assert model.summary["integrating"] and width[-1] > 2 * width[40] and np.mean(inside) > 0.85


def test_a_warm_up_carries_its_disturbance_on():
    model, run = quick(disturbed(0, size=0.05), family="linear"), disturbed(1, size=0.0)
    run["y"].values[:] += 0.5
    assert abs(predict(model, run, warmup=100)["y"] - run["y"]).values[100:110].mean() < 0.2


@pytest.mark.parametrize("order", [1, 2])
def test_the_process_family_finds_each_pair_s_dead_time(order):
    random = np.random.default_rng(0)
    u, v = steps(random, 1200, 40), steps(random, 1200, 30)
    late = [np.r_[np.zeros(delay), signal[:-delay]] for signal, delay in ((u, 2), (v, 9), (u, 7), (v, 3))]
    clean = np.array([lag(late[0]) - lag(late[1], 0.8), lag(late[2], 0.95) + lag(late[3], 0.85)])
    y, z = clean + 0.05 * random.normal(size=clean.shape)
    model = quick(
        as_run(u=u, v=v, y=y, z=z), inputs=["u", "v"], outputs=["y", "z"], family="process", order=order
    )
    assert model.family == "process" and ("first", "second")[order - 1] in model.summary["winner"]
    assert np.std(model.simulate(np.c_[u, v], model.rest_state([0, 0])) - clean.T) < 0.02


def test_a_named_family_is_honoured_on_a_linear_plant():
    assert quick(disturbed(0, size=0.0), family="wiener").family == "wiener"
    with pytest.raises(LumenError, match="1 or 2"):
        quick(disturbed(0), family="process", order=3)


def test_other_sensors_pin_the_states_and_are_not_needed_to_run():
    def record(seed):
        random = np.random.default_rng(seed)
        u = steps(random, 1500, 15)
        first = lag(np.tanh(2 * u), 0.8, 1.0)
        second = lag(first**2, 0.9, 1.0)
        noise = random.normal(size=(4, 1500))
        sensors = {"first": first + 0.003 * noise[0], "second": second + 0.003 * noise[1], "idle": noise[3]}
        return as_run(u=u, y=first - second + 0.15 * noise[2], **sensors), first - second

    (run, _), (new, clean) = record(0), record(1)
    helped, alone = (quick(run, family="neural", auxiliary=names) for names in (None, []))
    errors = [np.std((predict(m, new[["u"]])["y"].values - clean)[50:]) for m in (helped, alone)]
    assert helped.ports.outputs.names == ["y"] and errors[0] < 0.8 * errors[1]
    with pytest.raises(LumenError, match="third"):
        quick(run, auxiliary="third")


def test_a_short_run_in_motion_with_dead_times_is_fitted_to_its_noise():
    random = np.random.default_rng(0)
    u = steps(random, 260, 10)
    y = lag(np.r_[np.zeros(4), u[:-4]], 0.7)
    cut = slice(62, None)  # The dead time then holds an input that the log does not show.
    model = quick(as_run(u=u[cut], y=y[cut] + 0.002 * random.normal(size=198)), family="linear")
    assert np.std((model.simulate(u) - y[:, None])[30:]) < 0.002


def test_a_warm_up_carries_a_run_s_offset_to_its_end():
    model, run = quick(disturbed(0, size=0.05), family="process", order=1), disturbed(1, size=0.0)
    model = unpack_model(*model.pack())
    shifted = run.assign(y=run["y"] + 0.5)
    carried = (predict(model, shifted, warmup=100) - predict(model, run, warmup=100))["y"].values
    assert model.ports.outputs[0].offset > 0 and 0.15 < carried[-1] < 0.5
