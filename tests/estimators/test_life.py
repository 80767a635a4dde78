import json

import numpy as np
import pandas as pd
import pytest

from lumen_id._errors import LumenError
from lumen_id.cli import main
from lumen_id.datasets import Runs, make_run, write_table
from lumen_id.estimators import health_history, life, track
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._network import Weights
from lumen_id.reports._life import life_report, plot_history

DT, SAMPLES = 0.05, 200


@pytest.fixture(scope="module")
def model():
    """A lag whose two sensors show ``eta``. Nothing depends on ``idle``."""
    health = Channels(Channel(name=name, nominal=1, scale=0.05) for name in ("eta", "idle"))
    outputs = Channels(Channel(name=name, noise=0.1, error=0.01, error_time=1) for name in ("p", "n"))
    none = np.zeros((0, 5))
    weights = Weights(
        np.array([[0.8, 0.2, 0.2, 0, 0]]),
        np.zeros((1, 0)),
        none,
        np.array([[1.0, 0, 0, 0, 0], [0.5, 0, 0.5, 0, 0]]),
        np.zeros((2, 0)),
        none,
    )
    return Network(
        Ports(dt=DT, commands=Channels([Channel(name="u_a")]), outputs=outputs, health=health), weights
    )


def firings(model, count, *, lasts=200.0, seed=0, samples=SAMPLES):
    """``eta`` falls in a straight line, and reaches 0.85 after ``lasts`` seconds of firing."""
    random, time, runs = np.random.default_rng(seed), DT * np.arange(samples), []
    for number in range(count):
        eta = 1 - 0.15 * (time + number * samples * DT) / lasts
        command = np.repeat(random.normal(size=samples // 20), 20)
        outputs = model.simulate(np.column_stack([command, eta, np.ones(samples)]))
        p, n = (outputs + 0.1 * random.normal(size=outputs.shape)).T
        runs.append(make_run(time, {"u_a": command, "p": p, "n": n}, name=f"firing{number:02}"))
    return runs


def test_life_follows_the_health_and_finds_the_time_left(model):
    result = life(model, firings(model, 12), limits={"ETA": 0.85})
    history = result.history
    np.testing.assert_allclose(history["eta"], 1 - 0.15 * history["time"] / 200, atol=0.004)
    low, high = result.remaining.interval()
    assert 40 < low < 80 < high < 160
    assert result.to_json()["remaining_firings"]["median"] == pytest.approx(8, abs=0.6)


def test_the_clock_can_count_firings(model):
    result = life(model, firings(model, 12), limits={"eta": 0.85}, clock="firings")
    assert result.history["time"].values.tolist() == list(range(1, 13))
    assert result.remaining.median == pytest.approx(8, abs=0.8)


def test_each_firing_starts_from_the_last_estimate(model):
    runs = firings(model, 12, samples=20, lasts=20)
    runs[-1]["p"][2:], runs[-1]["n"][2:] = np.nan, np.nan
    carried = health_history(model, runs, clock="firings")
    assert carried["eta_std"][-1] < track(model, runs[-1])["eta_std"][-1]
    earlier = health_history(model, runs[:5], clock="firings")
    np.testing.assert_array_equal(earlier["eta"], carried["eta"][:5])


def test_a_bad_firing_is_reported_and_still_counts_towards_the_age(model):
    runs = firings(model, 12)
    runs[4] = runs[4].drop_vars("p")
    result = life(model, runs, limits={"eta": 0.85})
    assert "firing04" in result.skipped[0]
    assert result.remaining.age == pytest.approx(120)
    assert result.remaining.median == pytest.approx(80, abs=8)


def test_a_unit_that_was_already_worn_has_no_life_left(model):
    assert life(model, firings(model, 12, lasts=100)[-1], limits={"eta": 0.85}).remaining.median == 0


def test_limits_that_say_nothing_are_refused(model):
    runs = firings(model, 3)
    for limits, message in [
        ({"idle": 0.9}, "do not show idle"),
        ({"etta": 0.9}, "'eta'"),
        ({"eta": 1}, "worn out"),
    ]:
        with pytest.raises(LumenError, match=message):
            life(model, runs, limits=limits)


@pytest.mark.parametrize("lasts", [50, 200, np.inf])
def test_the_report_keeps_names_as_text(model, lasts, tmp_path):
    runs = firings(model, 8, lasts=lasts)
    runs[0].attrs["name"] = "<script>"
    result = life(model, runs, limits={"eta": 0.85})
    life_report(result, tmp_path / "life.html")
    page = (tmp_path / "life.html").read_text()
    assert "&lt;script&gt;" in page
    assert ("No life remains" in page) == (lasts == 50)
    plot_history(result.history, tmp_path / "history.png", limits=result.limits, remaining=result.remaining)
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_writes_histories_that_make_a_fleet(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.nc")
    Runs(firings(model, 10)).save("runs.nc")
    command = ["life", "model.nc", "runs.nc", "--limit", "eta=0.85"]
    assert main([*command, "--history", "own.csv"]) == 0
    assert "of firing remain" in capsys.readouterr().out
    assert {"time", "eta", "eta_std", "firing"} <= set(pd.read_csv("own.csv"))
    for seed, lasts in enumerate([150, 180, 210, 240, 270], 1):
        write_table(
            health_history(model, firings(model, 30, lasts=lasts, seed=seed)), f"fleet/unit{seed}.csv"
        )
    assert main([*command, "--fleet", "fleet", "--json", "--report", "life.html"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["remaining"]["low"] < 100 < found["remaining"]["high"] < 150
    assert len(found["firings"]) == 10
    assert main([*command, "--fleet", "fleet", "--clock", "firings"]) == 1
    assert "the fleet's counts seconds" in capsys.readouterr().err
