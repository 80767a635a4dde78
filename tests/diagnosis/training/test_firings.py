"""Whole firings of a rough motor, and what a verdict may claim."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id import LumenError, Workers
from lumen_id.cli import main
from lumen_id.datasets import make_run, write_table
from lumen_id.diagnosis import (
    CapabilityMonitor,
    Monitor,
    diagnose,
    diagnose_runs,
    fit_capability,
    fit_diagnoser,
    score,
    status,
    verdict,
)
from lumen_id.diagnosis._diagnoser._limits import DISTANCE
from lumen_id.fitting import fit
from lumen_id.reports import diagnosis_report

ALONE = Workers(1)


def firing(seed, burn=1.0, dt=0.05):
    """Rest, a burn of about eight seconds whose strength wanders and differs between firings, and rest."""
    rng, time = np.random.default_rng(seed), np.arange(0, 14, dt)

    def lag(values, seconds):
        return lfilter([0, 1 - np.exp(-dt / seconds)], [1, -np.exp(-dt / seconds)], values)

    valve = 1.0 * ((time > 2.5) & (time < rng.uniform(10, 11)))
    flow = lag(valve, 0.15)
    wander = lag(rng.normal(0, 0.06 * (2 * 1.5 / dt) ** 0.5, len(time)), 1.5)
    heat = burn * lag(flow, 0.25) * (rng.normal(1, 0.05) + wander)
    noise = rng.standard_normal((5, len(time)))
    channels = {
        "u_valve": valve,
        "flow": 80 * flow * (1 + 0.02 * noise[0]) + 0.3 * noise[1],
        "p_cc": 1 + 2 * flow + 18 * heat * (1 + 0.06 * noise[2]) + 0.03 * noise[3],
        "thrust": 300 * heat * (1 + 0.15 * noise[4]) + 2 * noise[1, ::-1],
    }
    return make_run(time, channels, name=f"firing_{seed}")


@pytest.fixture(scope="module")
def motor():
    runs = [firing(seed) for seed in range(4)]
    model = fit(
        runs[:3], inputs="u_valve", outputs=["flow", "p_cc", "thrust"], family="linear", workers=ALONE
    )
    return fit_diagnoser(runs, model=model, workers=ALONE)


def test_a_misfire_is_a_fault_and_good_firings_are_not(motor):
    for burn in (0.0, 0.25):
        result = diagnose(motor, firing(20, burn))
        assert result["alarm"].mean() > 0.4 and status(result) == "fault"
        assert "Sensor" not in verdict(result)
    good = diagnose_runs(motor, [firing(seed) for seed in range(10, 16)], workers=1)
    assert not any(result["alarm"].any() for result in good)


def test_limits_that_swallow_a_misfire_are_a_failed_fit(motor, monkeypatch):
    runs = [firing(seed) for seed in range(4)]
    monkeypatch.setattr("lumen_id.diagnosis._training._training.DETECTORS", {})
    assert np.isfinite(motor.limits.tests[DISTANCE])
    assert motor.summary["notices_misfire"]
    with pytest.raises(LumenError, match="does not respond to u_valve would pass as healthy"):
        fit_diagnoser(runs, model=motor.model, false_alarm_rate=1e-300, workers=ALONE)


def test_long_idling_does_not_change_what_is_learned(motor):
    def waiting(run):
        rest = run.isel(time=np.r_[np.random.default_rng(0).integers(45, size=5000), : run.sizes["time"]])
        return rest.assign_coords(time=0.05 * np.arange(rest.sizes["time"]))

    diagnoser = fit_diagnoser([waiting(firing(seed)) for seed in range(4)], model=motor.model, workers=ALONE)
    assert diagnoser.summary["healthy_samples"] < 4000
    assert diagnose(diagnoser, firing(20, 0.1))["alarm"].mean() > 0.4
    assert status(diagnose(diagnoser, waiting(firing(10)))) != "fault"


def test_a_worn_unit_is_no_alarm_when_its_wear_first_shows(rig, rig_diagnoser):
    for fault in (("cooling", 0, -0.06), ("drive", 0, -0.08), ("drive", 200, -0.008)):
        assert status(diagnose(rig_diagnoser, rig(140, faults=[fault]))) != "fault", fault


def unassessed_runs(rig):
    unread, lost = rig(141, name="unread"), rig(142, name="lost")
    for name in ("x_a", "x_b", "speed", "flow", "heat", "pressure", "level"):
        unread[name][:] = np.nan
    lost["u_b"][200:] = np.nan
    return {
        "too short": rig(144, 5, name="short"),
        "no reading of flow": rig(145, 45, faults=[("sensor_flow", 0, 0, "missing")], name="brief"),
        "Command u_b": lost,
        "outside what the healthy data covered": rig(143, 1000, ageing=0.12, name="aged"),
        "no reading of x_a": unread,
    }


def test_what_was_not_assessed_says_why(rig, rig_diagnoser):
    for reason, run in unassessed_runs(rig).items():
        words = verdict(diagnose(rig_diagnoser, run))
        assert words.startswith("Not assessed.") and reason in words and "No fault found" not in words


def test_colour_and_exit_status_follow_the_verdict(rig, rig_diagnoser, tmp_path):
    rig_diagnoser.save(stored := str(tmp_path / "d.nc"))
    healthy, short, faulty = rig(146, 200), rig(147, 5), rig(148, 200, faults=[("cooling", 100, -0.15)])
    log, out, page = (str(tmp_path / name) for name in ("log.nc", "out.csv", "page.html"))
    for runs, colour, exit_status in (
        ([healthy], "", 0),
        ([healthy, short], " unassessed", 1),
        ([faulty], " bad", 0),
    ):
        write_table(runs, log)
        assert main(["diagnose", stored, log, "--out", out, "--report", page]) == exit_status
        assert f'class="verdict{colour}"' in (tmp_path / "page.html").read_text()


def test_a_diagnoser_on_a_model_with_problems_says_so(rig, model_of_rig, rig_diagnoser):
    model = model_of_rig().replace(summary={"problems": ["It explains little."]})
    proven = replace(rig_diagnoser, model=model)
    assert (
        verdict(diagnose(proven, rig(149, 200)))
        == "No fault found. The model has problems: It explains little."
    )
    unproven = replace(proven, summary={"notices_misfire": None})
    assert verdict(diagnose(unproven, rig(149, 200))).startswith("Not assessed. The model is too poor,")
    assert status(diagnose(unproven, rig(149, 200, faults=[("sensor_flow", 100, 0.1)]))) == "fault"


def test_natural_mistakes_get_an_answer(rig, rig_diagnoser, tmp_path):
    run, stored, model = rig(150, 250), tmp_path / "d.nc", tmp_path / "model.nc"
    rig_diagnoser.save(stored)
    rig_diagnoser.model.save(model)
    assert diagnose(stored, run).equals(diagnose(rig_diagnoser, run))
    assert score(stored, run, label="fault", same=["a", "b"], within=None, workers=1).false_alarm_rate == 0
    assert fit_capability(run, inputs="u_a", outputs="speed", model=model, seed=1.0).outputs == ["speed"]
    assert fit_diagnoser(run, model=model, valves={"main": "u_a"}, workers=1).valves[0].name == "main"
    for mistake in (
        lambda: diagnose(rig_diagnoser.model, run),
        lambda: diagnose(model, run),
        lambda: diagnose(run, rig_diagnoser),
        lambda: Monitor(rig_diagnoser.model),
        lambda: fit_diagnoser(run, model=rig_diagnoser),
        lambda: fit_diagnoser(run, seed=-1),
        lambda: fit_diagnoser(run, false_alarm_rate=None),
        lambda: fit_diagnoser(run, model=model, valves=["u_a"]),
        lambda: fit_capability(run, seed=-1),
        lambda: rig_diagnoser.capability.monitor().update("open", [1.0]),
        lambda: verdict(rig_diagnoser),
        lambda: CapabilityMonitor(stored),
        lambda: diagnosis_report(rig_diagnoser, run, tmp_path / "page.html"),
    ):
        with pytest.raises(LumenError):
            mistake()
