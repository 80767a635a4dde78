import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

from lumen_id import Workers
from lumen_id.diagnosis import Monitor, diagnose, diagnose_runs, fit_diagnoser, verdict
from lumen_id.estimators.internal import logged_signals
from lumen_id.models import Network
from lumen_id.models._families._network import Weights


def last(result, name):
    return result[name].to_numpy()[-1]


def contexts(diagnoser, run, flags=None):
    monitor = Monitor(diagnoser)
    commands, readings = logged_signals(diagnoser.model, run)
    return [
        monitor.step(u, y, flag=flags is not None and flags[k])
        for k, (u, y) in enumerate(zip(commands, readings, strict=True))
    ]


@pytest.mark.parametrize(
    ("fault", "size", "mode", "found_size", "delay"),
    [
        ("sensor_pressure", 0.08, "gain", 0.08, 1),
        ("sensor_flow", -0.3, "bias", -0.3, 1),
        ("sensor_x_a", 0.05, "bias", 0.05, 1),
        ("sensor_heat", 0.15, "drift", 0.15 * 296, 40),
        ("sensor_level", 0, "frozen", np.nan, 6),
        ("sensor_speed", 0, "missing", np.nan, 6),
        ("cooling", -0.15, "jump", -0.15, 6),
    ],
)
def test_a_fault_is_named_sized_and_dated_without_examples(
    rig, rig_diagnoser, fault, size, mode, found_size, delay
):
    result = diagnose(rig_diagnoser, rig(100, faults=[(fault, 200, size, mode)]))
    alarm = result["alarm"].to_numpy()
    assert not alarm[:200].any() and alarm[200 + delay :].all()
    assert (result["fault"][220 + delay :] == fault).all()
    assert last(result, "mode") == mode
    assert last(result, "size") == pytest.approx(found_size, rel=0.15, nan_ok=True)
    assert last(result, "onset") == pytest.approx(10, abs=0.5)
    assert last(result, f"p_{fault}") > 0.9
    np.testing.assert_allclose(sum(result[f"p_{label}"] for label in rig_diagnoser.labels), 1)
    assert ((result["score"] > 1) == alarm).all()


def test_a_faulty_sensor_is_dropped_and_replaced_by_its_estimate(rig, rig_diagnoser):
    seen, clean = contexts(rig_diagnoser, rig(101, faults=[("sensor_speed", 200, 0.2)])), rig(101)
    assert all(c.usable_sensors.tolist() == [True, True, False, True, True, True, True] for c in seen[200:])
    replaced = np.array([c.measurements[2] for c in seen])
    assert np.abs(replaced - clean["speed"].to_numpy())[200:].max() < 3
    assert max(abs(c.health[0] - c.health[1]) for c in seen[200:]) < 0.03


def test_a_stuck_valve_is_located_worked_around_and_seen_to_come_free(rig, rig_diagnoser):
    run = rig(102, 700, faults=[("stuck_b", 203, 0.0, "", 450)])
    seen = contexts(rig_diagnoser, run)
    for context in seen[230:450]:
        assert context.faults == ("stuck_b",) and context.usable_valves.tolist() == [True, False]
        assert context.stuck_at[1] == pytest.approx(float(run["x_b"][210:440].mean()), abs=0.005)
    assert not any(context.alarm or not context.usable_valves.all() for context in seen[490:])


def test_a_slow_valve_stays_usable(rig, rig_diagnoser):
    context = contexts(rig_diagnoser, rig(103, faults=[("slow_a", 200, 0.2)]))[-1]
    assert context.faults == ("slow_a",) and context.usable_valves.all()


def test_faults_that_act_alike_are_listed_together_and_health_follows_at_once(rig, rig_diagnoser):
    result = diagnose(rig_diagnoser, rig(104, faults=[("drive", 200, -0.15)]))
    assert set(last(result, "group").split("|")) == {"drive", "friction"}
    assert last(result, "p_drive") == pytest.approx(0.5, abs=0.1)
    assert np.abs((result["drive"] - result["friction"])[206:] + 0.15).max() < 0.02
    assert "cannot tell it from" in verdict(result)


def test_a_fault_that_fits_nothing_is_unknown(rig, rig_diagnoser):
    result = diagnose(rig_diagnoser, rig(105, faults=[("leak", 200, 0.1)]))
    assert (result["fault"][210:] == "unknown").all()


def test_a_second_fault_is_found_after_the_first(rig, rig_diagnoser):
    result = diagnose(rig_diagnoser, rig(106, faults=[("cooling", 150, -0.15), ("sensor_flow", 320, 0.1)]))
    assert result["faults"].to_numpy()[300] == "cooling"
    assert last(result, "faults") == "cooling|sensor_flow" and last(result, "fault") == "sensor_flow"
    assert [round(f["onset"], 1) for f in json.loads(result.attrs["findings"])] == pytest.approx(
        [7.5, 16], abs=0.2
    )


@pytest.mark.parametrize(
    "fault",
    [
        ("sensor_flow", 0.1, "gain"),
        ("sensor_flow", 0, "frozen"),
        ("sensor_flow", 0, "missing"),
        ("cooling", -0.15, ""),
    ],
)
def test_the_alarm_ends_when_the_fault_does(rig, rig_diagnoser, fault):
    alarm = diagnose(rig_diagnoser, rig(107, 700, faults=[(fault[0], 150, *fault[1:], 300)]))["alarm"]
    assert alarm[160:300].all() and not alarm[400:480].any()


def test_slow_ageing_is_tracked_without_an_alarm(rig, rig_diagnoser):
    result = diagnose(rig_diagnoser, rig(108, 1000, ageing=0.12))
    assert not result["alarm"].any()
    assert last(result, "drive") - last(result, "friction") == pytest.approx(-0.12, abs=0.01)


def test_a_spike_alarms_once_and_no_readings_never_look_healthy(rig, rig_diagnoser):
    run = rig(109)
    run["flow"][100] += 2
    for name in rig_diagnoser.model.ports.outputs.names:
        run[name][300:303] = np.nan
    result = diagnose(rig_diagnoser, run)
    assert np.flatnonzero(result["alarm"]).tolist() == [100, 300, 301, 302]
    assert result["fault"][100] == "sensor_flow" and result["fault"][301] == "unknown"
    assert np.isfinite(result["score"]).all()


def test_an_external_flag_raises_the_alarm_and_lowers_the_evidence_needed(rig, rig_diagnoser):
    flags = np.arange(500) >= 200
    assert [c.alarm for c in contexts(rig_diagnoser, rig(110), flags)] == flags.tolist()
    run = rig(110, faults=[("sensor_heat", 200, 0.02, "drift")])
    flagged, alone = ([c.fault for c in contexts(rig_diagnoser, run, f)] for f in (flags, None))
    assert flagged.index("sensor_heat") < alone.index("sensor_heat")


def test_diagnose_is_causal_ignores_labels_and_equals_the_monitor(rig, rig_diagnoser):
    run = rig(111, faults=[("cooling", 200, -0.1)])
    whole = diagnose(rig_diagnoser, run)
    assert diagnose(rig_diagnoser, run.isel(time=slice(220)).drop_vars("fault")).equals(
        whole.isel(time=slice(220))
    )
    monitor, (commands, readings) = Monitor(rig_diagnoser), logged_signals(rig_diagnoser.model, run)
    for attempt in range(2):
        monitor.reset()
        for k in range(500):
            monitor = pickle.loads(pickle.dumps(monitor)) if attempt and k == 210 else monitor
            assert monitor.step(commands[k], readings[k]).score == pytest.approx(
                whole["score"].to_numpy()[k], rel=1e-6
            )


def test_in_a_control_loop_it_takes_the_previous_commands(rig, rig_diagnoser):
    run = rig(112, faults=[("stuck_a", 200, 0.0)])
    monitor, (commands, readings) = (
        Monitor(rig_diagnoser, feedback=True),
        logged_signals(rig_diagnoser.model, run),
    )
    scores = [monitor.step(commands[max(k - 1, 0)], readings[k]).score for k in range(500)]
    np.testing.assert_allclose(scores, diagnose(rig_diagnoser, run)["score"], rtol=1e-6)


def test_missing_commands_are_flagged_and_never_taken_from_the_future(rig, rig_diagnoser):
    run = rig(113)
    run["u_a"][100:103] = np.nan
    capable = diagnose(rig_diagnoser, run)["capable"].to_numpy()
    monitor, readings = Monitor(rig_diagnoser), logged_signals(rig_diagnoser.model, run)[1]
    online = [
        monitor.step(u, y).capable for u, y in zip(np.c_[run["u_a"], run["u_b"]], readings, strict=True)
    ]
    assert not capable[100:103].any() and capable.tolist() == online

    run["u_a"][:8] = np.nan
    other = run.copy(deep=True)
    other["u_a"][8:] += 0.1
    first, second = (diagnose(rig_diagnoser, one).isel(time=slice(8)) for one in (run, other))
    assert first.equals(second) and not first["capable"].any()
    assert first["fault"].to_numpy().tolist() == 5 * ["healthy"] + 3 * ["command_u_a"]
    run["flow"][200:] += 1
    result = diagnose(rig_diagnoser, run)
    assert not result["alarm"][8:200].any() and last(result, "onset") == pytest.approx(10)


def test_a_run_is_diagnosed_alike_whatever_came_before(rig, rig_diagnoser):
    faults = [("cooling", 200, -0.15), ("leak", 200, 0.1), ("stuck_a", 200, 0.0), ("sensor_flow", 200, 0.1)]
    runs = [rig(114 + i, 300, faults=[fault]) for i, fault in enumerate(faults)]
    for result, run in zip(diagnose_runs(rig_diagnoser, runs, workers=Workers(1)), runs, strict=True):
        assert result.identical(diagnose(rig_diagnoser, run))


def test_a_drift_that_a_fault_of_the_plant_resembles_is_answered_with_their_group(rig, rig_diagnoser):
    assert rig_diagnoser.rivals == {} and rig_diagnoser.summary["inseparable"] == [["drive", "friction"]]
    alike = replace(rig_diagnoser, rivals={"heat": ["cooling"]})
    context = contexts(alike, rig(100, faults=[("sensor_heat", 200, 0.15, "drift")]))[-1]
    assert {"cooling", "sensor_heat"} <= set(context.group) and context.usable_sensors.all()
    context = contexts(alike, rig(100, faults=[("sensor_heat", 200, 0.1)]))[-1]
    assert context.group == ("sensor_heat",) and not context.usable_sensors[4]


@pytest.mark.parametrize("speed", [0.35, 0.05])
def test_a_slow_valve_is_named_whatever_its_lag(rig, rig_diagnoser, speed):
    assert contexts(rig_diagnoser, rig(103, faults=[("slow_a", 200, speed)]))[-1].faults == ("slow_a",)


def test_a_jump_that_the_model_begins_wrongly_is_named_by_its_lasting_effect(rig, model_of_rig):
    """A fast state cancels a direct path, as in a model that has seen only slow changes of health."""
    model = model_of_rig()
    f, h = (np.insert(block, 5, 0.0, axis=1) for block in (model.weights.f, model.weights.h))
    f = np.r_[f, [0.5 * (np.eye(f.shape[1])[5] + np.eye(f.shape[1])[-2])]]
    h[6, 5], h[6, -2] = -0.6, 0.6
    none = np.zeros((0, f.shape[1]))
    spiky = Network(model.ports, Weights(f, np.zeros((6, 0)), none, h, np.zeros((7, 0)), none))
    found = fit_diagnoser([rig(seed) for seed in range(6)], model=spiky, workers=Workers(1))
    last = contexts(found, rig(110, faults=[("cooling", 200, -0.15)]))[-1]
    assert last.faults == ("cooling",) and last.size == pytest.approx(-0.15, rel=0.2)
    assert last.health[2] == pytest.approx(0.85, abs=0.02)
