"""`design` on a mixer whose equations no model shares, closed around that mixer."""

import io
import json
import pickle
from collections import deque
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import lumen_id
from lumen_id import LumenError, design, load_controller
from lumen_id.cli import main
from lumen_id.control import DesignedController
from lumen_id.control._design._model import given_model
from lumen_id.control._design._signals import choose_signals
from lumen_id.control._design._specification import Specification
from lumen_id.datasets import Runs, make_run
from lumen_id.models import Channels

DT = 0.05
TASK = {"commands": {"hot": (0.0, 1.0), "cold": (0.0, 1.0)}, "track": {"flow": (8, 10), "heat": (46, 54)}}
NOISE = {"flow": 0.03, "heat": 0.4, "left": 0.01, "right": 0.01, "stem": 0.001}
QUICK = {"effort": "quick", "workers": 1}


class Mixer:
    """Two valves feed a mixing pipe. ``supply`` warms the hot line, after a dead time."""

    def __init__(self, seed, commands=(0.5, 0.5), gain=1.0, late=0):
        self.random, self.gain, self.sent = np.random.default_rng(seed), gain, deque([commands] * (1 + late))
        self.efficiency, self.stuck, self.supplies = np.ones(2), np.zeros(2, bool), deque([0.0] * 6)
        self.openings, self.flows, self.heat = np.array(commands), np.full(2, 4.5), 50.0
        for _ in range(150):
            self.step(commands)

    def step(self, commands, supply=0.0):
        self.sent.append(np.array(commands))
        self.supplies.append(supply)
        asked = np.clip(0.5 + self.gain * (np.array(self.sent.popleft()) - 0.5), 0.01, 1.2)
        self.openings = self.openings + 0.5 * (asked - self.openings) * ~self.stuck
        self.flows = self.flows + 0.15 * (7.8 * self.efficiency * self.openings**0.8 - self.flows)
        self.heat += self.flows @ ([80 + self.supplies.popleft(), 20] - np.full(2, self.heat)) / 80

    @property
    def truth(self):
        values = self.flows.sum(), self.heat, *self.flows, self.openings[0]
        return dict(zip(NOISE, values, strict=True))

    def read(self):
        return {name: value + NOISE[name] * self.random.normal() for name, value in self.truth.items()}


@cache
def logs(supplied=False, worn=False):
    runs = []
    for seed in range(5):
        random, rows = np.random.default_rng(seed), []
        hot, cold, supply = (
            np.repeat(random.uniform(0.3, 0.7, 500), random.integers(8, 50, 500))[:500] for _ in range(3)
        )
        supply, wear = (
            supplied * 50 * (supply - 0.5),
            1 - worn * random.uniform(0, 0.3) * np.linspace(0, 1, 500),
        )
        plant = Mixer(seed, (hot[0], cold[0]))
        for k in range(500):
            rows.append(plant.read())
            plant.efficiency[0] = wear[k]
            plant.step((hot[k], cold[k]), supply[k])
        channels = {name: np.array([row[name] for row in rows]) for name in NOISE}
        others = {"supply": supply, "wear": wear, "counter": np.arange(500.0), "echo": 2 * hot}
        others["hum"] = random.normal(size=500)
        runs.append(
            make_run(DT * np.arange(500), {"hot": hot, "cold": cold} | channels | others, name=f"r{seed}")
        )
    return Runs(runs)


@pytest.fixture(scope="module", autouse=True)
def _brief_pi_tuning():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lumen_id.control._pi._tuning._TRIALS", 40)
        yield


@pytest.fixture(scope="module")
def controller():
    return design(logs(), TASK, **QUICK)


def test_a_controller_shows_itself_in_a_notebook(controller):
    assert "as logged" in controller._repr_html_() and controller.plot().axes[0].has_data()


SETPOINTS = np.repeat([[9, 50], [9.8, 47], [8.3, 52], [9.2, 53]], 120, axis=0)


def episode(controller, plant=None, trouble=None, setpoints=SETPOINTS, preview=False):
    """The errors in percent, and the commands. ``trouble(k, plant, readings)`` may return a supply."""
    plant, errors, sent = plant or Mixer(99), [], []
    controller.reset([0.5, 0.5])
    for k, setpoint in enumerate(setpoints):
        readings = plant.read()
        readings["supply"] = (trouble and trouble(k, plant, readings)) or 0.0
        errors.append(100 * ([plant.truth[name] for name in controller.tracked] / setpoint - 1))
        future = setpoints[k + 1 :] if preview else None
        sent.append(controller.step([readings[name] for name in controller.sensors], setpoint, future=future))
        plant.step(sent[-1], readings["supply"])
    return np.array(errors), np.array(sent)


def settled(errors):
    """The largest mean error over the last third of a hold."""
    return np.abs(errors.reshape(-1, 120, errors.shape[1])[:, 80:]).mean(axis=1).max()


def test_it_uses_the_sensors_that_answer_the_commands(controller):
    assert controller.sensors == list(NOISE)


def test_a_logged_health_factor_is_found():
    assert choose_signals(logs(worn=True), Specification.load(TASK)) == (list(NOISE), ["wear"])


@pytest.mark.parametrize("drops_out", [False, True])
def test_a_clean_reading_that_answers_a_command_is_no_health_factor(drops_out):
    """The commands leave much of it unexplained, and that part tells of the flow."""

    def metered(run):
        other = np.arange(500) % 25 < 2 if drops_out else np.arange(500) > 100 * int(run.attrs["name"][1])
        meter = run["echo"].copy(data=run["hot"].values - 0.4 * other)
        return run.assign(echo=meter, flow=run["flow"].copy(data=run["flow"] + 5 * meter))

    assert choose_signals(Runs(map(metered, logs())), Specification.load(TASK))[1] == []


def test_a_large_slow_drift_is_left_to_feedback(controller):
    drifting = [
        run.assign(heat=run["heat"] + 12 * np.sin(np.arange(500) / 400 + 2 * k))
        for k, run in enumerate(logs())
    ]
    outputs = Channels(replace(channel, error_time=20.0) for channel in controller.model.ports.outputs)
    model = controller.model.replace(ports=replace(controller.model.ports, outputs=outputs))
    assert given_model(model, Runs(drifting), Specification.load(TASK)).order == model.order
    with pytest.raises(LumenError, match="it misses 'heat'"):
        given_model(
            model, Runs(run.rename(hot="cold", cold="hot") for run in drifting), Specification.load(TASK)
        )


def test_set_points_that_the_model_cannot_reach_are_refused(controller):
    task = TASK | {"commands": {"hot": (0.0, 0.33), "cold": (0.0, 0.33)}}
    with pytest.raises(LumenError, match="leaves 'flow' further from its set points"):
        design(logs(), task, model=controller.model, predict=False)


def test_it_beats_its_pi_and_raises_no_alarm(controller):
    errors = episode(controller)[0]
    assert settled(errors) < 0.3
    assert not controller.context.alarm and not controller.degraded
    pi = design(logs(), TASK, controller="pi", model=controller.model)
    assert np.abs(errors).mean() < 0.9 * np.abs(episode(pi)[0]).mean()
    assert settled(episode(pi, Mixer(99, gain=1.3, late=2))[0]) < 1 and pi.context is None


def test_it_settles_with_more_gain_and_dead_time(controller):
    assert settled(episode(controller, Mixer(99, gain=1.3, late=2))[0]) < 0.5
    assert controller.context.usable_sensors[:2].all() and controller.context.usable_valves.all()


@pytest.mark.parametrize("valve", range(2))
def test_a_sudden_loss_leaves_no_offset(controller, valve):
    def lose(k, plant, _):
        plant.efficiency[valve] = 0.85 if k > 150 else 1.0

    assert settled(episode(controller, trouble=lose)[0]) < 0.6
    assert controller.context.alarm and controller.context.usable_sensors[:2].all()


@pytest.mark.parametrize("sensor", ["flow", "heat"])
def test_a_sensor_that_jumps_is_given_up_until_it_agrees(controller, sensor):
    faults = []

    def misread(k, _, readings):
        readings[sensor] *= 1.1 if 170 < k < 380 else 1.0
        faults.append(controller.context and controller.context.fault)

    assert settled(episode(controller, trouble=misread)[0]) < 0.7
    assert faults[170] == faults[-1] == "healthy" and set(faults[200:380]) == {f"sensor_{sensor}"}


@pytest.mark.parametrize("valve", range(2))  # only the first has a position sensor
def test_a_stuck_valve_is_found_and_so_is_its_release(controller, valve):
    found = []

    def stick(k, plant, _):
        plant.stuck[valve] = 100 < k < 300
        found.append((controller.context and controller.context.fault, controller.degraded))

    errors = episode(controller, trouble=stick)[0]
    assert found[290] == (f"stuck_{controller.commands[valve]}", True)
    assert controller.context.usable_valves.all() and settled(errors[360:]) < 0.6


def test_future_set_points_halve_the_error(controller):
    ahead, blind = (np.abs(episode(controller, preview=preview)[0]).mean() for preview in (True, False))
    assert ahead < 0.65 * blind
    assert np.isfinite(controller.step(np.full(5, np.nan), [9, 50], future=[[9, 50], [np.nan, 1e9]])).all()
    with pytest.raises(LumenError, match="rows of one number each for flow, heat"):
        controller.step(np.ones(5), [9, 50], future=[1, 2, 3])


def test_a_measured_disturbance_is_fed_forward(controller):
    told = design(logs(supplied=True), TASK | {"signals": {"disturbances": "supply", "sensors": []}}, **QUICK)
    assert told.sensors == ["flow", "heat", "supply"]
    steady = SETPOINTS[:1].repeat(300, axis=0)
    fed, unfed = (episode(c, None, lambda k, *_: 8.0 * (k // 60 % 2), steady)[0] for c in (told, controller))
    assert np.abs(fed[:, 1]).mean() < 0.3 * np.abs(unfed[:, 1]).mean()


def test_scenarios_keep_a_limit_with_the_stated_probability(controller):
    capped, beyond = TASK | {"limits": {"heat": (-np.inf, 51)}}, np.tile([9.0, 53.0], (1500, 1))
    plan = design(logs(), capped, controller="scenario-mpc", model=controller.model, predict=False).blueprint
    shares, distances = [], []
    for probability in (0.5, 0.8, 0.99):
        own = DesignedController(replace(plan, asked=replace(plan.asked, probability=probability)))
        heat = 53 * (1 + episode(own, setpoints=beyond)[0][100:, 1] / 100)
        shares.append(np.mean(heat > 51))
        distances.append(51 - heat.mean())
    assert shares[0] > 0.2 > shares[1] and shares[2] < 0.01
    assert distances == sorted(distances) and distances[-1] < 0.5


def test_two_sensors_that_jump_in_turn_are_a_change_of_the_plant(controller):
    def misread(k, _, readings):
        readings["left"] *= 1.1 if k > 170 else 1.0
        readings["flow"] *= 1.1 if k > 180 else 1.0
        dropped.append(controller.context and int((~controller.context.usable_sensors).sum()))

    dropped = []
    episode(controller, trouble=misread)
    assert max(dropped[1:]) == 1 and dropped[-1] == 0


def test_a_hidden_disturbance_in_the_logs_makes_the_filter_quicker(controller):
    unseen = [run[["hot", "cold", "flow", "heat"]] for run in logs(supplied=True)]
    assert design(unseen, TASK, predict=False, **QUICK).blueprint.tuning.rejection > 1
    assert controller.blueprint.tuning.rejection == 1


def test_a_set_point_that_wanders_is_not_taken_for_ramps(controller):
    wandering = SETPOINTS[0] + np.cumsum(np.random.default_rng(0).normal(0, [0.02, 0.1], (300, 2)), axis=0)
    errors, commands = episode(controller, setpoints=wandering)
    assert np.abs(errors[50:]).mean() < 0.45
    assert np.abs(np.diff(commands[50:], axis=0)).sum() < 4  # following every slope takes over 6


def test_commands_stay_where_the_logs_were_unless_the_task_says_otherwise(controller):
    wide, beyond = TASK | {"track": {"flow": (8, 13), "heat": 50}}, np.tile([12.6, 50.0], (120, 1))
    kept = design(logs(), wide, model=controller.model)
    assert episode(kept, setpoints=beyond)[1].max() < 0.75 and kept.degraded
    assert "outside the logs" in kept.summary["advice"][0] and "lumen-id excite" in kept.summary["advice"][0]
    free = design(logs(), wide | {"options": {"extrapolate": True}}, model=controller.model)
    assert settled(episode(free, setpoints=beyond)[0]) < 1


def test_a_file_or_a_copy_gives_the_same_commands_in_every_episode(controller, tmp_path):
    controller.save(tmp_path / "controller.nc")
    opened, first = load_controller(tmp_path / "controller.nc"), episode(controller)[1]
    assert opened.summary == json.loads(json.dumps(controller.summary))
    episode(opened, trouble=lambda k, plant, _: plant.stuck.fill(k > 50))
    for other in (opened, pickle.loads(pickle.dumps(controller))):
        np.testing.assert_allclose(episode(other)[1], first, atol=1e-9)


def test_the_commands_design_report_and_watch(controller, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    logs().save("logs.nc")
    controller.model.save("model.nc")
    (tmp_path / "task.toml").write_text(
        "[commands]\nCold = [0, 1]\nhot = [0, 1]\n[track]\nflow = [8, 10]\nheat = [46, 54]\n"
        "[limits]\nleft = [-inf, 4.8]\n[rates]\nhot = 1.0\n"
    )
    line = "design logs.nc --task task.toml --model model.nc --report r.html --out c.nc --json"
    assert main(line.split()) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["margins"]["gain"] >= 1.3 and summary["margins"]["dead_time_s"] >= 0.1
    assert {point["status"] for point in summary["setpoints"]} == {"reached", "beyond a limit"}
    assert "sensor_flow" in (tmp_path / "r.html").read_text()
    rows = "".join(f"{DT * k:.2f},9,50,4.5,4.5,0.5,8.2,50,0.5,0.5\n" for k in range(3))
    stream = io.StringIO(f"time,{','.join(NOISE)},flow_ref,heat_ref,hot,cold\n{rows}")
    answers = list(lumen_id.watch("c.nc", stream))
    assert [answer["hot"] for answer in answers[:2]] == pytest.approx([0.45, 0.4])  # at its rate
    assert answers[-1]["fault"] == "healthy"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"track": {}}, r"needs \[commands\] and \[track\]"),
        ({"limit": {}}, "Unknown table 'limit'"),
        ({"options": {"speed": 2}}, "Unknown key of"),
        ({"options": {"probability": 95}}, "'probability'"),
        ({"track": {"flow": (10, 8)}}, "low <= high"),
        ({"track": {"flux": (8, 10)}}, "flux"),
        ({"track": {"hot": (0, 1)}}, "two roles"),
        ({"limits": {"flow": (1, 2)}}, "beyond its limits"),
        ({"rates": {"flow": 1}}, r"command in \[rates\]"),
        ({"commands": {"hot": (0, 1), "supply": (0, 1)}}, "'supply' never changes"),
        ({"commands": {"hot": (0, 1), "echo": (0, 2)}}, "cannot be told apart"),
        ({"track": {"hum": (-1, 1)}, "signals": {"sensors": []}}, "too poor to control with"),
    ],
)
def test_a_bad_task_or_poor_logs_are_refused(change, message):
    with pytest.raises(LumenError, match=message):
        design(logs(), TASK | change, **QUICK)


def test_a_given_model_is_checked(controller):
    for change, message in (
        ({"track": {"flow": (800, 1000)}}, "Check the units"),
        ({"commands": {"hot": (0, 1)}}, "The model takes hot, cold"),
        ({"limits": {"hum": (0, 1)}}, "does not predict 'hum'"),
    ):
        with pytest.raises(LumenError, match=message):
            design(logs(), TASK | change, model=controller.model)
    swapped = [run.rename(hot="cold", cold="hot") for run in logs()]
    with pytest.raises(LumenError, match="too poor to control with: it misses 'heat'"):
        design(swapped, TASK, model=controller.model)
