"""The run-wise model in a diagnoser."""

import numpy as np
import pytest

from lumen_id import Monitor, Workers, diagnose, fit, fit_diagnoser, load_diagnoser
from lumen_id.datasets import channel_matrix
from lumen_id.diagnosis import status, verdict
from lumen_id.diagnosis._sequences._judge import Judge
from lumen_id.diagnosis._sequences._run_wise import RunWise
from lumen_id.diagnosis._sequences._samples import Samples
from tests.firings import batch, changed, firing

FAULTS = {"healthy": {}, "late": {"late": 0.3}, "weak": {"burn": 0.85}}
CHANNELS = ["u_ox", "p_cc", "p_feed", "m_ox", "thrust", "t_wall"]


def labelled(seed, name, **options):
    run = firing(seed, **{"rate": 20, "hold": 4} | FAULTS[name] | options)
    return run.assign(fault=("time", np.full(run.sizes["time"], name)))


@pytest.fixture(scope="module")
def motor(tmp_path_factory):
    names = ["healthy"] * 20 + ["late", "weak"] * 4
    runs = [labelled(seed, name) for seed, name in enumerate(names)]
    options = {"family": "linear", "effort": "quick", "workers": Workers(1)}
    model = fit(runs[:4], inputs=CHANNELS[:1], outputs=CHANNELS[1:], **options)
    path = tmp_path_factory.mktemp("motor") / "diagnoser.nc"
    fit_diagnoser(runs, label="fault", model=model, workers=Workers(1)).save(path)
    return load_diagnoser(path)


def test_labelled_faults_are_named_when_their_phase_ends(motor):
    assert motor.run_wise.leads
    assert [status(diagnose(motor, labelled(seed, "healthy", wait=seed / 9))) for seed in range(50, 55)] == [
        "healthy"
    ] * 5
    for name in "late", "weak":
        result = diagnose(motor, labelled(60, name))
        alarm = result["alarm"].values > 0
        assert result["time"][alarm][0] == pytest.approx(6, abs=0.2) and alarm[alarm.argmax() :].all()
        assert set(result["fault"].values[alarm]) == {name} and result["onset"][-1] == pytest.approx(
            2.4, abs=0.2
        )
        assert verdict(result).startswith(f"Fault {name} from 2.") and " reads " in verdict(result)


def test_it_is_causal_and_the_same_online(motor):
    run = labelled(61, "weak")
    whole, monitor = diagnose(motor, run), Monitor(motor)
    for end in 100, 121, 150:
        part = diagnose(motor, run.isel(time=slice(end)))
        for column in "score", "alarm", "fault":
            np.testing.assert_array_equal(part[column], whole[column][:end])
    online = [monitor.step(row[:1], row[1:]).score for row in channel_matrix(run, CHANNELS)]
    np.testing.assert_array_equal(online, whole["score"])


def test_what_it_has_not_judged_is_not_healthy(motor):
    cut_short = diagnose(motor, labelled(62, "healthy").isel(time=slice(100)))
    assert status(cut_short) == "not assessed" and "ends before its sequence" in verdict(cut_short)
    assert status(diagnose(motor, labelled(62, "healthy", burn=0.1))) == "fault"
    lost = diagnose(motor, changed(labelled(62, "healthy"), "thrust", 3, 9, lambda values, _: np.nan))
    assert lost["fault"].sel(time=5.0, method="nearest") == "sensor_thrust"
    other = diagnose(motor, changed(labelled(62, "healthy"), "t_wall", 0, 9, lambda values, _: values + 12))
    assert (status(other), other["fault"][-1], other["alarm"].sum()) == ("not assessed", "undecided", 0)


def test_a_batch_needs_no_command_or_label():
    diagnoser = fit_diagnoser([batch(seed) for seed in range(50)], workers=Workers(1))
    alarms = [diagnose(diagnoser, batch(seed))["alarm"].any() for seed in range(100, 130)]
    found = [status(diagnose(diagnoser, batch(200 + j, offset=j, size=2.5))) for j in range(8)]
    assert sum(alarms) <= 2 and found == ["fault"] * 8


def samples(run):
    return Samples(channel_matrix(run, CHANNELS), 0.05)


def test_healthy_runs_with_ramps_and_other_waits_are_seldom_accused():
    def run(seed):
        return samples(firing(seed, rate=20, throttle=True, wait=1 + seed % 7, hold=3 + seed % 3))

    options = {"lead": 1, "rate": 0.01, "whole": True, "seed": 0}
    judge = Judge(
        RunWise.fit([run(seed) for seed in range(20)], ["healthy"] * 20, list(range(6)), 1, **options)
    )
    accused = 0
    for seed in range(100, 160):
        judge.reset()
        for row in run(seed).values.tolist():
            judge.step(row)
        assert judge.complete and judge.on_sequence
        accused += judge.opinion.score > 1
    assert accused <= 2


def test_runs_that_do_not_repeat_get_no_run_wise_model(heater):
    runs = [Samples(channel_matrix(run, ["u_valve", "u_power", "pressure"]), 0.1) for run in heater.runs()]
    assert RunWise.fit(runs, ["healthy"] * 12, [0, 1, 2], 2, lead=None, rate=0.01, whole=True, seed=0) is None
