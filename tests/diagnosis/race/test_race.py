"""The race between detectors, on plants where a free-running model is not enough."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from lumen_id import LumenError, Workers, fit, watch
from lumen_id.cli import main
from lumen_id.datasets import channel_matrix, make_run, write_table
from lumen_id.diagnosis import (
    Monitor,
    diagnose,
    diagnose_runs,
    fit_diagnoser,
    load_diagnoser,
    score,
    status,
    update_diagnoser,
    verdict,
)
from lumen_id.diagnosis._detectors._regression import Regression
from lumen_id.diagnosis._detectors._table import DETECTORS
from lumen_id.diagnosis._panel._panel import Panel
from lumen_id.diagnosis._training import _calibration

ALONE, SENSORS = Workers(1), ["flow", "head", "power", "casing"]


def wander(rng, samples, pole):
    return lfilter([(1 - pole**2) ** 0.5], [1, -pole], rng.standard_normal(samples), zi=[rng.normal()])[0]


def station(seed, fault="", size=0.0, speeds=(0.5, 1.0), inlet=0.0, samples=400):
    """A pump whose demand nobody measures, and whose casing drifts. A fault begins halfway."""
    rng, late = np.random.default_rng(seed), np.arange(samples) >= samples // 2
    speed = np.repeat(rng.uniform(*speeds, samples // 10), 10)
    warmth = 290 + inlet + 2 * wander(rng, samples, 0.9)
    flow = 10 * speed * (1 + 0.15 * wander(rng, samples, 0.9))
    head = 50 * speed**2 * (1 - size * late * (fault == "wear")) - 0.1 * flow**2
    readings = [
        flow,
        head,
        2 * speed * flow + 0.2 * (warmth - 290),
        warmth + 30 + 3 * wander(rng, samples, 0.998),
    ]
    channels = {
        name: values + rng.normal(0, 0.04, samples) for name, values in zip(SENSORS, readings, strict=True)
    }
    if fault in channels:
        channels[fault] *= 1 + size * late
    channels |= {"u_speed": speed, "inlet": warmth, "echo": 100 * speed, "spare": np.zeros(samples)}
    channels["fault"] = np.where(late & bool(fault), f"f_{fault}", "healthy")
    return make_run(0.5 * np.arange(samples), channels, name=f"day_{seed}", units={"head": "m"})


@pytest.fixture(scope="module")
def model():
    runs = [station(seed) for seed in range(3)]
    return fit(runs, inputs=["u_speed", "inlet"], outputs=SENSORS, family="linear", order=2, workers=ALONE)


@pytest.fixture(scope="module")
def diagnoser(model):
    return fit_diagnoser([station(seed) for seed in range(5)], model=model, conditions="inlet", workers=ALONE)


def test_other_sensors_show_a_fault_that_the_commands_cannot(diagnoser):
    assert not diagnoser.filter_leads and "filter" not in diagnoser.summary["detectors"]
    result = diagnose(diagnoser, station(20, "head", 0.1))
    assert not result["alarm"][:200].any() and result["alarm"][220:].mean() > 0.95
    assert (result["fault"][220:] == "sensor_head").mean() > 0.9
    assert ((result["score"] > 1) == result["alarm"]).all()


def test_an_alarm_says_what_was_measured_and_what_was_expected(diagnoser):
    run, monitor = station(21, "head", 0.2), Monitor(diagnoser)
    for row in channel_matrix(run, [*diagnoser.inputs, *SENSORS]):
        context = monitor.step(row[:2], row[2:])
    head = next(part for part in context.why if part.channel == "head")
    assert (head.measured, head.unit) == (pytest.approx(row[3]), "m")
    assert head.expected == pytest.approx(row[3] / 1.2, rel=0.05)
    result = diagnose(diagnoser, run)
    assert str(head) in result["why"].to_numpy()[-1] and "head reads" in verdict(result)
    assert not any(result["why"][:200].to_numpy())


def test_a_drifting_sensor_raises_no_alarm_and_the_rate_is_within_its_interval(diagnoser):
    results = diagnose_runs(diagnoser, [station(seed) for seed in range(30, 50)], workers=ALONE)
    rate, (low, high) = np.mean([r["alarm"] for r in results]), diagnoser.summary["false_alarm_interval"]
    assert rate < 0.005 and low <= rate <= high


def test_the_smallest_fault_is_as_stated(diagnoser):
    smallest = diagnoser.summary["smallest_faults"]["sensor_power"]["bias"]
    shares = []
    for size in (0.3, 2):
        run = station(22)
        run["power"][100:] += size * smallest
        shares.append(float(diagnose(diagnoser, run)["alarm"][250:].mean()))
    assert shares[0] < 0.1 and shares[1] > 0.9


@pytest.mark.parametrize(
    ("change", "cause"), [({"speeds": (1.15, 1.25)}, "u_speed"), ({"inlet": 18}, "inlet")]
)
def test_outside_the_healthy_conditions_only_a_plain_fault_is_an_alarm(diagnoser, change, cause):
    result = diagnose(diagnoser, station(23, **change))
    assert (result["fault"] == "undecided").mean() > 0.99
    assert status(result) == "not assessed" and f"undecided: {cause} is outside" in verdict(result)
    broken = station(23, "head", -0.9, **change)
    assert diagnose(diagnoser, broken)["alarm"][210:].all()


def test_between_a_few_operating_points_the_answer_is_undecided(model):
    points = [station(seed, speeds=(speed, speed + 0.005)) for seed, speed in enumerate([0.5, 1.0] * 2)]
    found = fit_diagnoser(points, model=model, conditions="inlet", workers=ALONE)
    known, between = (diagnose(found, station(26, speeds=(s, s + 0.005))) for s in (1.0, 0.75))
    assert (known["fault"] == "healthy").mean() > 0.9
    assert (between["fault"][60:] == "undecided").all()


def test_a_sensor_that_has_drifted_away_is_undecided_and_the_others_are_still_tested():
    def day(seed, samples, start=0.0, bias=0.0):
        rng = np.random.default_rng(seed)
        readings = 20 + np.outer(wander(rng, samples, 0.8), [1, 2, -1]) + rng.normal(0, 0.1, (samples, 3))
        readings[samples // 2 :, 0] += bias
        room = 25 + start + np.cumsum(rng.normal(0.002, 0.01, samples))
        return make_run(np.arange(float(samples)), dict(zip("abc", readings.T, strict=True)) | {"room": room})

    found = fit_diagnoser(day(0, 1500), workers=ALONE)
    result = diagnose(found, day(1, 400, start=-12, bias=1.5))
    assert (result["fault"][:200] == "undecided").all() and (result["fault"][220:] == "sensor_a").all()
    assert "room drifts" in result.attrs["not_capable"]
    assert diagnose(found, day(1, 400, start=-298))["alarm"][10:].all()


def test_an_undecided_faulty_sample_is_missed(diagnoser):
    scores = score(diagnoser, station(24, "head", 0.001, speeds=(1.15, 1.25)), label="fault", workers=ALONE)
    assert scores.undecided_share > 0.9 and scores.detection_rate == scores.false_alarm_rate == 0
    assert scores.confusion.sel(true="f_head", diagnosed="undecided") > 180


def test_a_condition_is_not_under_test(diagnoser):
    assert diagnoser.inputs == ["u_speed", "inlet"] and not [
        name for name in diagnoser.labels if "inlet" in name
    ]


def test_the_file_a_copy_and_a_control_loop_give_the_same(diagnoser, tmp_path):
    run = station(25, "flow", -0.1)
    diagnoser.save(tmp_path / "d.nc")
    result = diagnose(diagnoser, run)
    assert diagnose(load_diagnoser(tmp_path / "d.nc"), run).identical(result)
    assert diagnose(diagnoser, run.isel(time=slice(230))).equals(result.isel(time=slice(230)))
    monitor, rows, scores = (
        Monitor(diagnoser, feedback=True),
        channel_matrix(run, diagnoser.inputs + SENSORS),
        [],
    )
    for k, row in enumerate(rows):
        monitor = pickle.loads(pickle.dumps(monitor)) if k == 210 else monitor
        scores.append(monitor.step(rows[max(k - 1, 0), :2], row[2:]).score)
    np.testing.assert_allclose(scores[101:], result["score"][100:-1], rtol=0.1)  # a sample later


def test_a_new_detector_is_one_row(model, monkeypatch, tmp_path):
    class FromInputs(Regression):
        from_sensors = False

    monkeypatch.setitem(DETECTORS, "from inputs", FromInputs)
    runs = [station(seed) for seed in range(3)]
    fit_diagnoser(runs, model=model, label="fault", workers=ALONE).save(tmp_path / "d.nc")
    assert isinstance(load_diagnoser(tmp_path / "d.nc").panel.detectors["from inputs"], FromInputs)


def test_a_detector_that_this_release_lacks_is_refused(diagnoser, tmp_path, monkeypatch):
    diagnoser.save(tmp_path / "d.nc")
    monkeypatch.delitem(DETECTORS, name := next(iter(diagnoser.panel.detectors)))
    with pytest.raises(LumenError, match=f"'{name}'.*Upgrade"):
        load_diagnoser(tmp_path / "d.nc")


def test_one_run_of_each_fault_names_other_sizes_and_signs(diagnoser):
    examples = [station(60, "flow", 0.1), station(61, "power", -0.1)]
    labelled = update_diagnoser(diagnoser, examples, label="fault", workers=ALONE)
    test = [station(62, "flow", -0.2), station(63, "power", 0.15)]
    scores = score(labelled, test, label="fault", workers=ALONE)
    assert scores.detection_rate > 0.9 and scores.isolation_accuracy > 0.9
    assert diagnose(labelled, station(64, "head", 0.2))["fault"][-1] == "sensor_head"


def test_a_run_that_is_marked_healthy_widens_what_is_known(diagnoser, tmp_path, capsys):
    diagnoser.save(stored := str(tmp_path / "d.nc"))
    write_table([station(seed, speeds=(1.0, 1.3)) for seed in (70, 71)], log := str(tmp_path / "more.csv"))
    assert main(["fit-diagnoser", log, "--update", stored, "--out", log + ".nc", "--workers", "1"]) == 0
    assert "The healthy data support" in capsys.readouterr().out
    updated, run = load_diagnoser(log + ".nc"), station(72, speeds=(1.15, 1.25))
    assert updated.summary["healthy_samples"] == 2800 and updated.conditions == ("inlet",)
    assert [(diagnose(d, run)["fault"] == "healthy").mean() > 0.9 for d in (diagnoser, updated)] == [
        False,
        True,
    ]
    assert main(["fit-diagnoser", log, "--update", stored, "--seed", "1", "--out", log + ".nc"]) != 0
    with pytest.raises(LumenError, match="holds none of its runs"):
        update_diagnoser(replace(diagnoser, archive=None), run)


def test_constant_channels_and_copies_of_a_command_are_left_out(model, monkeypatch):
    monkeypatch.setattr("lumen_id.fitting.fit", lambda *_, **__: model)
    found = fit_diagnoser([station(seed) for seed in range(3)], conditions=["inlet", "spare"], workers=ALONE)
    assert found.inputs == ["u_speed", "inlet"] and found.panel.signals.outputs == SENSORS


def test_a_command_that_was_constant_takes_the_plant_outside_when_it_moves(model, monkeypatch, tmp_path):
    def day(seed, later=2.0):
        run = station(seed, "head", 0.1 * (later != 2))
        return run.assign(u_bypass=("time", np.where(np.arange(400) < 200, 2.0, later)))

    monkeypatch.setattr("lumen_id.fitting.fit", lambda *_, **__: model)
    inputs = ["u_speed", "u_bypass"]
    found = fit_diagnoser([day(seed) for seed in range(3)], inputs=inputs, conditions="inlet", workers=ALONE)
    found.save(path := tmp_path / "d.nc")
    result = diagnose(path, run := day(20, later=3.0))
    assert (result["fault"][:200] == "healthy").mean() > 0.9 and (result["fault"][200:] == "undecided").all()
    assert "u_bypass is outside" in result.attrs["not_capable"]
    assert diagnose(found, run.drop_vars("u_bypass"))["alarm"][220:].all()
    live = watch(path, run.to_dataframe().to_csv().splitlines())
    assert [answer["fault"] for answer in live] == result["fault"].to_numpy().tolist()
    assert update_diagnoser(found, station(5), workers=ALONE).constants == found.constants
    with pytest.raises(LumenError, match="constants are u_bypass"):
        Monitor(found).step([0.7, 290], np.ones(4), constants=[1, 2])


def test_dead_times_that_leave_nothing_to_fit_on_are_dropped(model, monkeypatch):
    def fit_without_dead_times(*_, delays=None, **__):
        if delays is None or any(delays.values()):
            raise LumenError("The runs are too short to fit.")
        return model

    monkeypatch.setattr("lumen_id.fitting.fit", fit_without_dead_times)
    assert (
        fit_diagnoser([station(seed) for seed in range(3)], conditions="inlet", workers=ALONE).model is model
    )


def steady_day(seed, samples=500, offset=0.0, step=0.0, warming=3e-4):
    """A rig at one operating point, whose oil warms up. ``step`` is added to the flow halfway."""
    rng = np.random.default_rng(seed)
    flow = 32 * (1 + offset + step * (np.arange(samples) >= samples // 2)) + rng.normal(0, 0.1, samples)
    oil = 40 + warming * np.arange(samples) + rng.normal(0, 0.02, samples)
    channels = {"flow": flow, "current": 5 + rng.normal(0, 0.2, samples), "oil": oil}
    return make_run(np.arange(float(samples)), channels, name=f"day_{seed}")


@pytest.fixture(scope="module")
def from_one_day():
    return fit_diagnoser(steady_day(0, 2000), workers=ALONE)


def test_an_offset_that_another_day_explains_is_undecided_and_a_change_from_it_is_an_alarm(from_one_day):
    result = diagnose(from_one_day, steady_day(1, offset=0.02, step=0.01))
    assert (result["fault"][50:250] == "undecided").all() and (result["fault"][270:] == "sensor_flow").all()
    assert diagnose(from_one_day, steady_day(2, offset=0.1))["alarm"][30:].all()


def test_a_sensor_may_drift_on_at_its_healthy_rate_and_no_faster(from_one_day):
    assert not diagnose(from_one_day, steady_day(3, 6000))["alarm"].any()
    assert diagnose(from_one_day, steady_day(3, 1000, warming=5e-3))["alarm"][-200:].all()


def test_a_panel_of_the_first_format_keeps_its_limits(from_one_day):
    header, arrays = from_one_day.panel.pack()
    first = {name: array for name, array in arrays.items() if name != "chart_offsets"}
    old = replace(from_one_day, panel=Panel.unpack(header, first | {"drifts": arrays["drifts"][:2]}))
    assert diagnose(old, steady_day(1, offset=0.02))["alarm"][100:].all()
    assert not diagnose(old, steady_day(1))["alarm"].any()


def tank(seed, rate, leak=0.0, seconds=150):
    """Three sensors on a smooth swell with a time scale of about a second."""
    rng, pole = np.random.default_rng(seed), np.exp(-1 / 400)
    swell = lfilter([1 - pole], [1, -pole], wander(rng, 400 * (seconds + 10), pole))[4000 :: 400 // rate]
    readings = 20 + np.outer(swell, [1, 2, -1]) + rng.normal(0, 0.1, (len(swell), 3))
    readings[len(swell) // 2 :, 1] += leak
    return make_run(
        np.arange(len(swell)) / rate, dict(zip("abc", readings.T, strict=True)), name=f"tank_{seed}"
    )


def test_the_time_step_and_the_delay_do_not_depend_on_the_sample_rate():
    steps, delays = [], []
    for rate in (10, 100, 400):
        found = fit_diagnoser([tank(seed, rate) for seed in range(3)], false_alarms_per_hour=1, workers=ALONE)
        result = diagnose(found, run := tank(9, rate, leak=0.8))
        assert found.dt == pytest.approx(1 / rate) and result.sizes == run.sizes
        assert found.summary["false_alarm_rate"] == pytest.approx(found.model.ports.dt / 3600)
        assert not result["alarm"].sel(time=slice(74.99)).any() and status(result) == "fault"
        assert pd.Series(result["fault"].sel(time=slice(80, None))).mode()[0] == "sensor_b"
        steps.append(found.model.ports.dt)
        delays.append(float(result["time"][result["alarm"].to_numpy().argmax()]) - 75)
    assert (
        steps[1] == pytest.approx(steps[2]) and 0.05 <= steps[1] <= 0.2 and max(delays[1:]) <= delays[0] + 0.2
    )
    monitor, part = Monitor(found), slice(2000)
    online = [monitor.step([], row).score for row in channel_matrix(run, list("abc"))[part]]
    np.testing.assert_allclose(online, result["score"][part])
    with pytest.raises(LumenError, match="rate"):
        diagnose(found, tank(9, 100))


def test_a_filter_that_diverges_in_training_does_not_blind_the_detectors(model, monkeypatch):
    plain = _calibration._statistics

    def diverging(monitor, context):
        tests, evidence, residuals = plain(monitor, context)
        return tests, evidence * (np.nan if monitor.pipeline.filter.now > 300 else 1.0), residuals

    monkeypatch.setattr(_calibration, "_statistics", diverging)
    runs = [station(seed) for seed in range(5)]
    diagnoser = fit_diagnoser(runs, model=model, conditions="inlet", workers=ALONE)
    assert diagnose(diagnoser, station(20, "head", 0.1))["alarm"][220:].mean() > 0.95
