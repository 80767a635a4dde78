"""Phases from commands, from the burn, and as the user names them."""

import numpy as np
import pytest

from lumen_id.datasets import find_phases, make_run
from tests.firings import firing


def starts(run, **options):
    phases = find_phases(run, **options)
    assert [phase.samples.start for phase in phases] == [0, *(phase.samples.stop for phase in phases[:-1])]
    assert phases[-1].samples.stop == run.sizes["time"]
    return {phase.name: phase.start_s for phase in phases}


@pytest.mark.parametrize("rate", [10, 100, 2000])
@pytest.mark.parametrize("noise", [0, 0.003])
def test_commands_give_the_same_phases_at_any_rate(rate, noise):
    run = firing(0, rate=rate, throttle=True)
    run["u_ox"].values[:] += np.random.default_rng(0).normal(0, noise, run.sizes["time"])
    expected = {
        "idle": 0,
        "start": 2,
        "hold_1": 2.7,
        "ramp_1": 10,
        "hold_2": 12.1,
        "shutdown": 16,
        "idle_2": 16.5,
    }
    assert starts(run) == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize("name", ["p_cc", "PT_301"])
def test_without_commands_the_burn_tells_whatever_its_name(name):
    run = firing(0, commands=False)[["p_cc", "t_wall"]].rename(p_cc=name)
    expected = {"idle": 0, "start": 2.1, "hold_1": 2.65, "shutdown": 10, "idle_2": 10.5}
    assert starts(run) == pytest.approx(expected, abs=0.25)


def test_a_restart_has_its_own_phases():
    first = firing(0)
    twice = make_run(np.arange(1300) / 50, {name: np.tile(first[name], 2) for name in ("u_ox", "p_cc")})
    found = starts(twice)
    assert [found[name] for name in ("start", "shutdown", "start_2", "shutdown_2")] == [2, 10, 15, 23]


def test_a_plant_that_is_running_has_only_holds_and_ramps():
    running = firing(0, throttle=True).isel(time=slice(200, 750))
    assert list(starts(running)) == ["hold_1", "ramp_1", "hold_2"]
    assert list(starts(running.drop_vars("u_ox"))) == ["hold_1"]


def test_a_ramp_that_is_commanded_in_stairs_is_one_ramp():
    run = firing(0, throttle=True)
    run["u_ox"].values[:] = np.round(run["u_ox"].values * 50) / 50
    assert list(starts(run)) == ["idle", "start", "hold_1", "ramp_1", "hold_2", "shutdown", "idle_2"]


def test_the_user_names_phases_by_times_events_or_a_column():
    run = firing(0)
    events = {
        "lit": {"channel": "p_cc", "above": 10},
        "out": {"channel": "p_cc", "below": 10, "after": "lit + 1"},
    }
    events["never"] = {"channel": "p_cc", "above": 99}
    phases = {"chill": 1, "burn": "lit - 0.1", "abort": "never", "purge": "out"}
    expected = {"idle": 0, "chill": 1, "burn": 2.28, "purge": 10.18}
    assert starts(run, events=events, phases=phases) == pytest.approx(expected, abs=0.05)
    column = np.where(run["time"] < 2, "wait", np.where(run["time"] < 10, "burn", "wait"))
    assert starts(run.assign(Phase=("time", column))) == {"wait": 0, "burn": 2, "wait_2": 10}
