import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lumen_id._errors import LumenError
from lumen_id.cli import main
from lumen_id.datasets import Runs, make_run, write_table
from lumen_id.estimators import fit_fleet, health_history, life, remaining_life, track
from lumen_id.estimators._life._order import firing_order
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._families._network import Weights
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


def collapsed(model, count, samples, level):
    """Firings whose last ``samples`` have ``eta`` at ``level``."""
    runs = firings(model, count)
    drop = np.where(
        np.arange(SAMPLES) < SAMPLES - samples, 0.0, level - (1 - 0.15 * count * SAMPLES * DT / 200)
    )
    zero = np.zeros(SAMPLES)
    effect = model.simulate(np.c_[zero, 1 + drop, 1 + zero]) - model.simulate(np.c_[zero, 1 + zero, 1 + zero])
    runs[-1] = runs[-1].assign(p=runs[-1]["p"] + effect[:, 0], n=runs[-1]["n"] + effect[:, 1])
    return runs


@pytest.mark.parametrize("clock", ["seconds", "firings"])
@pytest.mark.parametrize(
    ("count", "samples", "level"), [(6, 20, 0.6), (6, 10, 0.3), (6, 200, 0.7), (2, 40, 0.83)]
)
def test_a_unit_that_collapses_past_its_limit_has_no_life_left(model, clock, count, samples, level):
    result = life(model, collapsed(model, count, samples, level), limits={"eta": 0.85}, clock=clock)
    assert result.status == "worn out" and result.remaining.interval()[1] == 0


def test_the_command_and_its_report_say_what_was_found(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.nc")
    blind, untracked, glitched = (firings(model, 6) for _ in range(3))
    for name in ("p", "n"):
        blind[-1][name][60:] = blind[-1][name][60]
        glitched[-1][name][-3:] = -9.0
    untracked[-1] = untracked[-1].drop_vars("p")
    for runs, words, colour in [
        (collapsed(model, 6, 20, 0.6), "No life remains", " bad"),
        (blind, "Not assessed. The last firing, firing05, does not show", " unassessed"),
        (untracked, "Not assessed. The last firing could not be tracked", " unassessed"),
        (glitched, "About 1", ""),
    ]:
        Runs(runs).save("runs.nc")
        assert main(["life", "model.nc", "runs.nc", "--limit", "eta=0.85", "--report", "life.html"]) == bool(
            colour
        )
        assert capsys.readouterr().out.startswith(words)
        assert f'class="verdict{colour}">{words}' in (tmp_path / "life.html").read_text()


def test_a_limit_that_its_factor_cannot_reach_is_refused(model):
    health = Channels(replace(factor, low=0.8, high=1.05) for factor in model.ports.health)
    ranged, runs = Network(replace(model.ports, health=health), model.weights), firings(model, 3)
    for limit in (85, 1.15, 1.02, 0, -0.85, 1e200, np.nan, np.inf, "low", (0.8, 1.2)):
        with pytest.raises(LumenError, match="worn out"):
            life(ranged, runs, limits={"eta": limit})
    assert life(ranged, runs, limits={"eta": (0.6, None), "idle": None}).limits == {"eta": 0.6}


@pytest.mark.parametrize(
    ("names", "basis"),
    [
        (["firing_2", "firing_9_repeat", "firing_10"], "numbers"),
        (["hot_2025-12-30", "cold_20260102", "cold_2026_1_15"], "dates"),
        (["t_30.12.2025", "t_02.01.2026_9", "t_02.01.2026_10", "t_01.02.2026"], "day first"),
        (["12-30-2025", "01-02-2026", "02-01-2026"], "month first"),
        (["9 Dec 2025", "January_3_2026", "1feb2026"], "dates"),
        (["2025-12-30/log", "2026-01-02/log", "2026-01-10/log"], "dates"),
    ],
)
def test_file_names_are_read_as_numbers_and_dates(names, basis):
    found = firing_order([{"source": f"campaign_7/{name}.csv"} for name in reversed(names)])
    assert found.positions == list(reversed(range(len(names)))) and basis in found.basis


def test_recorded_times_come_first_and_what_nothing_dates_stays_as_given():
    starts = ["2026-03-02T09:00:00", None, "2026-03-01T23:00:00", "2026-03-02T09:30:00+01:00"]
    logs = [{"source": f"f{i}.csv"} | ({"start": start} if start else {}) for i, start in enumerate(starts)]
    assert firing_order(logs).positions == [2, 1, 3, 0]
    assert firing_order([{"source": "b.csv", "start": "14:00:00"}, {"source": "a.csv", "start": "09:00:00"}])[
        0
    ] == [1, 0]
    for given in (
        [{"source": "shakedown.csv"}, {"source": "final.csv"}],
        [{"name": "run_9"}, {"name": "run_2"}],
    ):
        assert firing_order(given) == ([0, 1], "the order given")


def test_the_command_orders_logs_by_their_clocks_and_shows_it(model, tmp_path, capsys):
    model.save(tmp_path / "model.nc")
    for day, (name, run) in enumerate(zip("dacb", firings(model, 4, lasts=60), strict=True)):
        table = run.to_dataframe()
        table.index = (pd.Timestamp(2026, 3, 1 + day) + pd.to_timedelta(table.index, "s")).rename("time")
        table.to_csv(tmp_path / f"{name}.csv")
    command = [
        "life",
        str(tmp_path / "model.nc"),
        *map(str, sorted(tmp_path.glob("*.csv"))),
        "--limit",
        "eta=0.85",
    ]
    assert main(command) == 0
    assert "by their recorded times: d, a, c, b." in capsys.readouterr().out
    main([*command, "--order", "given", "--json"])
    assert json.loads(capsys.readouterr().out)["order"] == {
        "basis": "the order given",
        "firings": list("abcd"),
    }


def test_natural_mistakes_get_an_answer(model, tmp_path):
    runs, limits = firings(model, 3), {"eta": 0.85}
    model.save(path := tmp_path / "model.nc")
    result = life(path, runs, limits=limits, seed=2.0)
    assert result.status == "good"
    for mistake, message in [
        (lambda: life(runs, model, limits=limits), "order of the arguments"),
        (lambda: life(model, runs, limits=0.85), "by factor"),
        (lambda: life(model, runs, limits={"eta": None}), "needs a limit"),
        (lambda: life(model, runs, limits=limits, seed=-1), "seed"),
        (lambda: life(model, runs, limits=limits, fleet=model), "fleet"),
        (lambda: remaining_life(result.history, limits={"eta": 1e200}), "worn out"),
        (lambda: fit_fleet(result.history, channels="eta", in_service="other"), "called other"),
        (lambda: life_report(tmp_path / "life.html", result), "then a path"),
    ]:
        with pytest.raises(LumenError, match=message):
            mistake()
