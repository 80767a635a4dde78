"""The filter under glitches, frozen sensors, lost commands and starts in motion."""

from dataclasses import replace

import numpy as np
import pytest

from lumen_id.estimators import Filter
from lumen_id.estimators._filter._gate import GLITCH
from lumen_id.models import Channels, Network

BAD = (0.0, -9999.0, 1e30, -1e200, np.inf, np.nan)
MODES = {
    "health": {},
    "no jumps": {"jumps": False},
    "generic": {"factors": "generic"},
    "no factors": {"factors": "none", "jumps": False},
    "in a loop": {"factors": "none", "jumps": False, "feedback": True},
}


def ranged(model):
    """The model with training ranges, as a fit leaves them."""
    commands, outputs = (
        Channels(replace(c, low=c.nominal - 2 * c.scale, high=c.nominal + 2 * c.scale) for c in group)
        for group in (model.ports.commands, model.ports.outputs)
    )
    return Network(replace(model.ports, commands=commands, outputs=outputs), model.weights)


def apart(trace, clean, model):
    """How far each sample's estimated outputs are from those of the clean run, in the sensors' noise."""
    return np.abs((trace.outputs - clean.outputs) / model.ports.outputs.array("noise")).max(axis=1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sensors", [[0], [1, 3], [0, 1, 2, 3]])
def test_a_glitch_is_not_followed(plant, series, mode, sensors):
    model = plant(bend=0.1)
    tracker, (commands, readings) = Filter(model, **MODES[mode]), series(model, 300, 0)
    spikes = readings + 60 * model.ports.outputs.array("noise")
    for length in (1, 2, GLITCH):
        rows = np.ix_(np.r_[140 : 140 + length, 300 - length : 300], sensors)
        missing, spoiled = readings.copy(), readings.copy()
        missing[rows] = np.nan
        expected = tracker.run(commands, missing)
        for value in (*BAD, spikes[rows]):
            spoiled[rows] = value
            np.testing.assert_allclose(tracker.run(commands, spoiled).state, expected.state, atol=1e-12)


@pytest.mark.parametrize("length", [1, 3, 40])
def test_bad_first_readings_leave_no_trace(plant, series, length):
    for model in (plant(bend=0.1), ranged(plant(bend=0.1))):
        tracker, (commands, readings) = Filter(model), series(model, 300, 1)
        spikes = [1.15 * readings[:length]] if length < GLITCH else []
        zeros = [0.0] if length < GLITCH or np.isfinite(model.ports.outputs[0].low) else []
        for value in (*zeros, *BAD[1:], *spikes):
            spoiled = readings.copy()
            spoiled[:length] = value
            trace = tracker.run(commands, spoiled)
            assert not trace.jumps
            assert (np.abs(trace.health - 1) < 4 * trace.health_std)[length + 15 :].all()


@pytest.mark.parametrize("mode", ["health", "no factors"])
def test_a_lasting_jump_costs_a_short_delay_and_no_information(plant, series, mode):
    model, health = plant(bend=0.1), np.ones((300, 2))
    health[140:, 0] = 0.65
    commands, readings = series(model, 300, 2, health)
    gated, plain = (
        Filter(model, **MODES[mode], glitches=glitches).run(commands, readings) for glitches in (True, False)
    )
    held = np.isnan(gated.whitened).any(axis=1)
    assert held[140:145].any() and not held[160:].any()
    assert apart(gated, plain, model)[155:].max() < 0.5
    assert [jump.onset for jump in gated.jumps] == [jump.onset for jump in plain.jumps]


def test_a_dropout_to_zero_is_never_believed_and_the_sensor_is_taken_back(plant, series):
    model = plant()
    commands, readings = series(model, 400, 3)
    readings[100:300, 0] = 0.0
    for mode in ("health", "no factors"):
        unused = np.isnan(Filter(model, **MODES[mode]).run(commands, readings).whitened[:, 0])
        assert unused[100:300].all() and not unused[300:].any()


@pytest.mark.parametrize("value", [np.nan, -9999.0, 1e200, np.inf, "percent"])
def test_an_unknown_command_widens_the_estimate_and_is_no_jump(plant, series, value):
    model = plant(bend=0.1)
    tracker, (commands, readings) = Filter(model), series(model, 500, 4)
    clean, spoiled = tracker.run(commands, readings), commands.copy()
    spoiled[140:340, 0] = 100 * commands[140:340, 0] if value == "percent" else value
    trace = tracker.run(spoiled, readings)
    assert not trace.jumps and (np.abs(trace.health - 1) < 3 * trace.health_std).all()
    assert trace.health_std[335, 0] > 1.5 * clean.health_std[335, 0]
    assert np.nanmax(np.abs(trace.whitened[140:])) < 4.5 and apart(trace, clean, model)[400:].max() < 0.5


def test_a_row_of_zeros_spares_the_commands_too_but_a_real_move_out_of_range_is_taken(plant, series):
    model = ranged(plant())
    tracker, (commands, readings) = Filter(model), series(model, 300, 5)
    clean = tracker.run(commands, readings)
    spoiled = np.c_[commands, readings]
    spoiled[140:143] = 0.0
    trace = tracker.run(spoiled[:, :2], spoiled[:, 2:])
    assert not trace.jumps and np.abs(trace.health - clean.health).max() < 0.003
    moved = commands.copy()
    moved[140:, 0] = 0.95
    trace = tracker.run(moved, readings + model.simulate(moved) - model.simulate(commands))
    assert not trace.jumps and np.abs(trace.health - 1)[140:].max() < 0.01
    assert not tracker.ekf.sample.command_gaps.any()


def test_a_command_logged_at_a_lower_rate_still_shows_health(plant, series):
    model = plant()
    tracker, (commands, readings) = Filter(model), series(model, 600, 6)
    clean = tracker.run(commands, readings)
    commands[np.arange(600) % 3 > 0] = np.nan
    trace = tracker.run(commands, readings)
    assert not trace.jumps and (trace.health_std[-1] < 1.5 * clean.health_std[-1]).all()


@pytest.mark.parametrize("factors", ["health", "generic"])
def test_a_log_that_begins_in_motion_has_no_jump(plant, series, factors):
    model = plant(bend=0.1, command_delays=(1, 8))
    tracker = Filter(model, factors=factors)
    for seed in range(25):
        trace = tracker.run(*(values[50 + seed :] for values in series(model, 250, seed)))
        assert not trace.jumps and (np.abs(trace.health - 1) < 4 * trace.health_std).all()


@pytest.mark.parametrize("mode", MODES)
def test_any_mixture_of_bad_values_gives_finite_results_that_rejoin_the_clean_run(plant, series, mode):
    model = ranged(plant(bend=0.1))
    tracker = Filter(model, **MODES[mode])
    for seed in range(20):
        rng, (commands, readings) = np.random.default_rng(seed), series(model, 600, seed)
        if "feedback" in MODES[mode]:
            commands = np.r_[commands[:1], commands[:-1]]
        clean, spoiled = tracker.run(commands, readings), np.c_[commands, readings]
        for first in [0] * (seed % 2) + list(rng.integers(0, 300, 15)):
            rows, columns = slice(first, first + rng.choice([1, 2, 4, 20])), rng.random(6) < 0.4
            value = rng.choice([*BAD, 100.0])
            spoiled[rows, columns] = 100 * spoiled[rows, columns].clip(-1e9, 1e9) if value == 100 else value
        trace = tracker.run(spoiled[:, :2], spoiled[:, 2:])
        for name in ("state", "offsets", "outputs", "health", "health_std"):
            assert np.isfinite(getattr(trace, name)).all()
        assert apart(trace, clean, model)[500:].max() < 1
        assert (np.abs(trace.health - clean.health) <= 2 * trace.health_std)[-1].all()
