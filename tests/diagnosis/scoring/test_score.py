import json

import numpy as np
import pytest
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.cli._options import print_json
from lumen_id.datasets import make_run
from lumen_id.diagnosis import score_diagnoses
from lumen_id.reports._score import score_report

NAMES = {".": "healthy", "l": "leak", "w": "<wear>", "?": "unknown", " ": "", "b": "leak+<wear>"}


def pair(truth, said, size=None, **columns):
    """A run and its diagnosis, written with a letter for each half second."""
    time, faults = 0.5 * np.arange(len(truth)), [{"name": "leak", "size": size}] if size else []
    run = make_run(time, {"fault": [NAMES[c] for c in truth]}, metadata={"faults": faults})
    columns |= {"alarm": [int(c != ".") for c in said], "fault": [NAMES[c] for c in said]}
    return xr.Dataset({name: ("time", values) for name, values in columns.items()}), run


def scored(*pairs, **options):
    return score_diagnoses(*zip(*pairs, strict=True), label="fault", **options)


def test_the_figures_match_a_count_by_hand():
    scores = scored(pair("....llllll", ".l....?lll"), pair("......wwww", ".........."))
    assert (scores.false_alarm_rate, scores.detection_rate, scores.isolation_accuracy) == (0.1, 0.4, 0.75)
    assert scores.total == scores.dx_total == pytest.approx((0.9 + 0.4 + 0.75) / 3)
    assert scores.false_alarms_per_hour == pytest.approx(720)
    leak, wear = scores.events
    assert (leak.onset, leak.delay, leak.naming_delay, leak.verdict, leak.right) == (2, 1, 1.5, "leak", True)
    assert not wear.detected
    assert scores.confusion.sel(true="leak").values.tolist() == [2, 0, 3, 1]
    assert scores.confusion.sum() == 20


def test_never_alarming_scores_a_third():
    scores = scored(pair("..ll", "...."))
    assert scores.dx_total == pytest.approx(1 / 3)
    assert scores.overall.median_delay == np.inf
    assert scores.false_alarms_per_hour_bound == pytest.approx(-np.log(0.05) * 3600)


def test_the_dx_total_uses_the_probability_of_the_true_fault():
    columns = {"p_healthy": [1, 0.5, 0], "p_leak": [0, 0.4, 0.6], "p_unknown": [0, 0.1, 0.4]}
    assert scored(pair(".ll", ".ll", **columns)).isolation_probability == pytest.approx(0.7)


def test_an_alarm_from_before_the_onset_earns_no_delay_and_a_lingering_one_is_not_new():
    scores = scored(pair("...ll...", ".llllll."))
    assert np.isnan(scores.events[0].delay)
    assert scores.counts["false_alarms"] == 1


def test_groups_joint_labels_and_unlabelled_samples():
    misnamed = pair(".ll", ".ww", group=["", "<wear>|leak", "<wear>"])
    assert (scored(misnamed).isolation_accuracy, scored(misnamed).group_accuracy) == (0, 0.5)
    assert scored(misnamed, same=[["leak", "<wear>"]]).isolation_accuracy == 1
    assert scored(pair(". bb", ".?lw")).total == 1


def test_the_smallest_detectable_size_is_not_a_lucky_hit():
    said = {0.01: ".lll", 0.02: "....", -0.04: "...l", 0.08: ".lll"}
    pairs = [pair(".lll", text, size) for size, text in said.items()]
    assert scored(*pairs).by_fault["leak"].smallest_detectable_size == 0.04
    assert scored(*pairs, within=0.5).by_fault["leak"].smallest_detectable_size == 0.08
    assert np.isnan(scored(pair(".l", ".l")).by_fault["leak"].smallest_detectable_size)


@pytest.mark.parametrize("case", [("....", "..l."), ("llww", "ll.."), ("..ll", "....")])
def test_json_and_report_cope_with_figures_that_do_not_exist(case, tmp_path, capsys):
    scores = scored(pair(*case, 0.1))
    print_json(scores.to_json())
    assert json.loads(capsys.readouterr().out)["runs"] == 1
    score_report(scores, tmp_path / "score.html")
    assert "<wear>" not in (tmp_path / "score.html").read_text()


def test_what_cannot_be_scored_is_refused():
    with pytest.raises(LumenError, match="No sample has a label"):
        scored(pair("  ", ".."))
    with pytest.raises(LumenError, match="for every sample"):
        scored(pair("...", ".."))
    with pytest.raises(LumenError, match="holds numbers"):
        score_diagnoses(pair("..", "..")[0], make_run([0, 1], {"fault": [0, 1]}), label="fault")
