import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from lumen_id import LumenError, Workers
from lumen_id._files import save_arrays
from lumen_id.cli import main
from lumen_id.datasets import make_run, write_table
from lumen_id.diagnosis import diagnose, diagnose_runs, fit_diagnoser, load_diagnoser
from lumen_id.diagnosis._race._cross_fit import splits

ALONE = Workers(1)


def process(seed, samples, shift_from=None):
    """Five sensors on two slow hidden causes, with no known input."""
    rng, causes = np.random.default_rng(seed), np.zeros((samples + 100, 2))
    for k in range(1, len(causes)):
        causes[k] = [0.9, 0.7] * causes[k - 1] + rng.standard_normal(2)
    readings = (
        50 + causes[100:] @ [[1, 0.5, 0, 1, -1], [0, 1, 1, -1, 0.5]] + 0.2 * rng.standard_normal((samples, 5))
    )
    if shift_from:
        readings[shift_from:, 3] += 3
    return make_run(
        np.arange(samples, dtype=float), dict(zip("abcde", readings.T, strict=True)), name=f"day{seed}"
    )


@pytest.fixture(scope="module")
def labelled(rig, model_of_rig):
    """A model without health inputs, so that only the examples can name a leak or lost cooling."""
    faults = [("leak", 0.06), ("leak", 0.12), ("cooling", -0.1), ("cooling", -0.2), ("sensor_flow", 0.1)] * 2
    runs = [rig(200 + i, 450, faults=[(name, 250, size)]) for i, (name, size) in enumerate(faults)]
    return fit_diagnoser(
        [*runs, *(rig(seed) for seed in range(3))],
        label="fault",
        model=model_of_rig(with_health=False),
        classifier=LogisticRegression(max_iter=300),
        workers=ALONE,
    )


@pytest.mark.parametrize(
    "fault", [("leak", 0.09), ("cooling", -0.15), ("sensor_flow", -0.1), ("sensor_heat", 0.1)]
)
def test_labels_name_what_they_showed_and_hypotheses_name_the_rest(rig, labelled, fault):
    result = diagnose(labelled, rig(300, faults=[(fault[0], 200, fault[1])]))
    assert (result["fault"][230:] == fault[0]).all() and not result["alarm"][:200].any()


def test_a_fault_unlike_any_example_does_not_get_a_label(rig, labelled):
    result = diagnose(labelled, rig(301, faults=[("drive", 200, -0.15)]))
    assert result["fault"].to_numpy()[-1] in ("effectiveness_u_a", "unknown")


def test_a_saved_diagnoser_gives_the_same_diagnosis(rig, labelled, tmp_path):
    run = rig(302, faults=[("leak", 200, 0.1)])
    labelled.save(tmp_path / "d.nc")
    assert diagnose(load_diagnoser(tmp_path / "d.nc"), run).equals(diagnose(labelled, run))
    assert labelled.features(run).shape == (500, 22)
    (tmp_path / "cut.nc").write_bytes((tmp_path / "d.nc").read_bytes()[:5000])
    with pytest.raises(LumenError, match="damaged"):
        load_diagnoser(tmp_path / "cut.nc")
    labelled.model.save(tmp_path / "model.nc")
    with pytest.raises(LumenError, match="diagnoser file is needed"):
        load_diagnoser(tmp_path / "model.nc")


def test_the_false_alarm_rate_is_the_stated_one_less_the_allowances():
    diagnoser = fit_diagnoser(process(0, 6000), false_alarm_rate=0.02, workers=ALONE)
    results = diagnose_runs(diagnoser, [process(seed, 3000) for seed in range(1, 5)], workers=ALONE)
    measured, (low, high) = (
        np.mean([r["alarm"].mean() for r in results]),
        diagnoser.summary["false_alarm_interval"],
    )
    within_allowances = np.mean([(r["fault"] == "undecided").mean() for r in results])
    assert measured > 0 and 0.002 < measured + within_allowances < 0.02 and low <= measured <= high < 0.1


def test_the_default_rate_is_kept_beyond_what_the_data_show(rig, rig_diagnoser):
    results = diagnose_runs(rig_diagnoser, [rig(seed, 2000) for seed in range(400, 412)], workers=ALONE)
    assert np.mean([result["alarm"].mean() for result in results]) <= 1e-4


@pytest.mark.parametrize("part", ["model", "capability", "examples", "classifier"])
def test_a_part_from_a_later_release_is_refused(labelled, part, tmp_path):
    header, arrays = labelled.pack()
    (header["examples"] if part == "classifier" else header)["formats"][part] += 1
    save_arrays(tmp_path / "later.nc", "diagnoser", 2, header, arrays)
    with pytest.raises(LumenError, match=rf"later\.nc .* {part} has format 2.*Upgrade"):
        load_diagnoser(tmp_path / "later.nc")


def test_held_out_data_are_whole_runs_or_blocks_with_a_gap():
    for split in splits([100] * 6, list("abcdef"), 3):
        assert len(split.held_out) == 2 and len(split.training) == 4
    for lengths in ([900], [450, 450]):  # too few runs are one record, end to end
        folds = splits(lengths, list("ab")[: len(lengths)], 3)
        assert [sum(rows.stop - rows.start for _, rows in split.held_out) for split in folds] == [300] * 3
        assert folds[0].training[0].rows.start > 305


def test_bad_input_is_refused_clearly(rig, model_of_rig):
    run = rig(0)
    refusals = {
        "at least 200 healthy samples": {"data": rig(0, faults=[("leak", 100, 0.1)]), "label": "fault"},
        "nonesuch": {"data": run, "outputs": ["nonesuch"]},
        "no sensor that varies": {"data": run.assign(flow=run["flow"] * 0), "outputs": ["flow"]},
        "no input 'heat'": {"data": run, "conditions": ["heat"], "model": model_of_rig()},
        "whole number of samples": {"data": run, "time_step": 0.07},
        "alarms per hour": {"data": run, "false_alarms_per_hour": 0},
        "named twice": {"data": run, "inputs": ["u_a"], "outputs": ["u_a"]},
        "The model's outputs": {"data": run, "outputs": ["flow"], "model": model_of_rig()},
        "position of valve": {"data": run, "model": model_of_rig(), "valves": {"main": ("u_a", "x_c")}},
        "false-alarm rate": {"data": run, "false_alarm_rate": 5},
    }
    for message, options in refusals.items():
        with pytest.raises(LumenError, match=message):
            fit_diagnoser(**options, workers=ALONE)


def test_the_commands_work_on_one_plain_record_without_inputs_model_or_labels(tmp_path, capsys):
    write_table(process(0, 1500).rename(d="<b>d"), tmp_path / "normal.csv")
    write_table(process(1, 400, shift_from=200).rename(d="<b>d"), tmp_path / "today.csv")
    normal, today, stored, out, page = (
        str(tmp_path / n) for n in ("normal.csv", "today.csv", "d.nc", "o.csv", "r.html")
    )
    assert main(["fit-diagnoser", normal, "--out", stored, "--workers", "1"]) == 0
    assert "Outputs: a, b, c, <b>d, e" in capsys.readouterr().out
    assert main(["diagnose", stored, today, "--out", out, "--report", page]) == 0
    assert "Sensor <b>d reads" in capsys.readouterr().out
    table = pd.read_csv(out)
    assert {
        "time",
        "score",
        "alarm",
        "fault",
        "p_healthy",
        "p_unknown",
        "size",
        "onset",
        "group",
        "capable",
    } <= set(table)
    assert not table["alarm"][:200].any() and (table["fault"][200:] == "sensor_<b>d").all()
    assert "<b>d" not in (tmp_path / "r.html").read_text()


def test_the_command_fits_its_own_model_and_takes_declared_valves(rig, tmp_path, capsys):
    names = {"u_a": "demand", "x_a": "lift"}
    write_table([rig(seed, 250).rename(names) for seed in range(3)], tmp_path / "healthy.nc")
    options = [
        "--inputs",
        "demand,u_b",
        "--outputs",
        "lift,speed",
        "--valve",
        "main=demand:lift",
        "--workers",
        "1",
    ]
    assert (
        main(["fit-diagnoser", str(tmp_path / "healthy.nc"), *options, "--out", str(tmp_path / "d.nc")]) == 0
    )
    result = diagnose(load_diagnoser(tmp_path / "d.nc"), rig(9, faults=[("stuck_a", 200, 0.0)]).rename(names))
    assert not result["alarm"][:200].any() and (result["fault"][250:] == "stuck_main").all()


def test_a_sensor_that_one_healthy_run_lacks_may_not_go_missing_unnoticed(rig, model_of_rig):
    runs = [rig(seed, 300) for seed in range(4)]
    runs[1]["level"][:] = np.nan
    diagnoser = fit_diagnoser(runs, model=model_of_rig(), workers=ALONE)
    result = diagnose(diagnoser, rig(10, faults=[("sensor_level", 200, 0, "missing")]))
    assert (result["fault"][210:] == "sensor_level").all()
