"""Trends over a campaign, the life that they leave, and the command."""

import json

import numpy as np
import pytest

from lumen_id import life, review
from lumen_id.cli import main
from lumen_id.datasets import write_table
from lumen_id.diagnosis import Metric
from lumen_id.diagnosis._review._trends import find_trends, history_of
from tests.firings import firing


def trends_of(table):
    metrics = [[Metric("hold_1", f"x{j}.mean", value, "bar") for j, value in enumerate(row)] for row in table]
    return find_trends(history_of([f"f{k}" for k in range(len(table))], metrics), 0.01)


def test_scatter_alone_seldom_shows_a_trend():
    tables = np.random.default_rng(0).normal(20, 0.2, (200, 12, 8))
    assert sum(bool(trends_of(table)) for table in tables) <= 5


def test_a_drift_a_change_and_one_bad_firing_are_told_apart():
    table = np.random.default_rng(1).normal(20, 0.1, (20, 4))
    table[:, 0] -= 0.1 * np.arange(20)
    table[12:, 1] += 1
    table[[5, 5, 19], [0, 2, 3]] = 3
    found = {trend.metric: trend for trend in trends_of(table)}
    drift, change = found.pop("hold_1.x0.mean"), found.pop("hold_1.x1.mean")
    assert not found and (drift.kind, change.kind, change.firing) == ("drift", "change", 13)
    assert (drift.before, drift.after, change.after) == pytest.approx((20, 18.1, 21), abs=0.15)


def ageing(number):
    return firing(number, burn=1 - 0.01 * number, rate=20)


def test_the_trends_give_the_life_that_remains():
    result = review([ageing(number) for number in range(10, 20)], baseline=[ageing(n) for n in range(10)])
    assert "hold_1.p_cc.mean" in [trend.metric for trend in result.trends if trend.kind == "drift"]
    remaining = life(None, result.history, limits={"hold_1.p_cc.mean": 14}).remaining
    low, high = remaining.interval()
    assert low < (20 - 14) / 0.18 - 19 < high < 100


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number in range(1, 13):
        write_table(ageing(number), f"earlier/firing_{number}.csv", units=True)
    write_table(firing(0, burn=0.1, rate=20), "firing_13.csv", units=True)
    line = ["review", "firing_13.csv", "--baseline", "earlier"]
    assert main([*line, "--json", "--report", "review.html"]) == 0
    (run,) = (printed := json.loads(capsys.readouterr().out))["runs"]
    assert (run["name"], run["verdict"]) == ("firing_13", "abnormal")
    assert [phase["name"] for phase in run["phases"]] == ["idle", "start", "hold_1", "shutdown", "idle_2"]
    assert {"kind", "channel", "start_s", "end_s", "text"} <= run["findings"][0].keys()
    assert run["metrics"]["hold_1"]["m_ox.mean"] == pytest.approx(0.5, rel=0.05)
    assert printed["firings"] == [f"firing_{number}" for number in range(1, 14)]

    assert main([*line, "--strict"]) == 1
    assert "firing_13: abnormal." in capsys.readouterr().out
    assert (
        main(["review", "earlier/firing_6.csv", "--baseline", "earlier", "--strict", "--history", "h.csv"])
        == 0
    )
    assert (
        main(["life", "metrics", "h.csv", "--limit", "hold_1.thrust.mean=700", "--report", "life.html"]) == 0
    )
    assert "firings remain" in capsys.readouterr().out
    assert main(["life", "metrics", "h.csv", "--limit", "thrust=700"]) == 1
    assert main([*line, "--history", "earlier/firing_1.csv"]) == 1
