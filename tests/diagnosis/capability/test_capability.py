import pickle

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id._errors import LumenError
from lumen_id.datasets import channel_matrix, make_run
from lumen_id.diagnosis import Capability, fit_capability, load_capability
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._families._network import Weights

SAMPLES, ONSET = 600, 300
INPUTS, OUTPUTS = ["u_a", "u_b"], ["speed", "flow", "pressure"]
AFTER = np.arange(SAMPLES) >= ONSET


def plant(seed, *, loss=0.0, noise=1.0, commands=None):
    """Two lagged drives, whose commands stay near each other, and three sensors. Events start mid-run."""
    random = np.random.default_rng(seed)
    held = random.uniform(0.3, 0.7, (SAMPLES // 50, 1)) + random.uniform(-0.08, 0.08, (SAMPLES // 50, 2))
    u = np.repeat(held, 50, axis=0)
    if commands:
        u[AFTER] = commands
    drive = u * np.column_stack([1 - loss * AFTER, np.ones(SAMPLES)])
    a, b = (drive[0] + lfilter([0, 0.2], [1, -0.8], drive - drive[0], axis=0)).T
    clean = np.column_stack([1000 * np.sqrt(a), 4 * b + a, 100 * a * b + 20])
    y = clean * (1 + 0.004 * np.where(AFTER, noise, 1)[:, None] * random.normal(size=clean.shape))
    channels = dict(zip([*INPUTS, *OUTPUTS, "p_ref"], [*u.T, *y.T, 100 * u[:, 0]], strict=True))
    return make_run(0.05 * np.arange(SAMPLES), channels, name=f"run{seed}")


@pytest.fixture(scope="module")
def normal():
    return [plant(seed) for seed in range(30)]


@pytest.fixture(scope="module")
def capability(normal):
    return fit_capability(normal)


def flagged(capability, runs):
    return np.array([~capability.assess(run)["capable"].values for run in runs])


@pytest.mark.parametrize("rate", [0.02, 0.001])
def test_new_normal_runs_are_flagged_at_about_the_stated_rate(rate):
    found = []
    for first in range(0, 500, 100):
        capability = fit_capability(map(plant, range(first, first + 30)), false_alarm_rate=rate)
        found.append(flagged(capability, map(plant, range(first + 30, first + 100))).mean())
    assert rate / 3 < np.mean(found) < 2 * rate


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ({"loss": 0.05}, "response"),
        ({"noise": 2}, "noise"),
        ({"commands": (0.9, 0.9)}, "range: u_"),
    ],
)
def test_each_kind_of_event_is_flagged_for_as_long_as_it_lasts(capability, event, reason):
    results = [capability.assess(plant(seed, **event)) for seed in range(100, 110)]
    assert np.mean([~result["capable"].values[ONSET + 40 :] for result in results]) > 0.9
    reasons = np.concatenate([result["reason"].values[ONSET + 40 :] for result in results])
    assert np.mean([text.startswith(reason) for text in reasons]) > 0.75


def test_a_new_combination_of_usual_commands_is_flagged(capability):
    assert flagged(capability, [plant(100, commands=(0.35, 0.65))])[0, ONSET + 40 :].all()


def test_a_set_point_outside_the_range_is_flagged_at_once(normal):
    run = plant(100)
    run["p_ref"][ONSET:] = 95
    result = fit_capability(normal, references=["p_ref"]).assess(run)
    assert result["reason"].values[ONSET - 1 : ONSET + 1].tolist() == ["", "range: p_ref"]


def test_the_range_of_a_model_counts_too(normal):
    commands = Channels([Channel(name="u_a", low=0.2, high=0.5), Channel(name="u_b")])
    ports = Ports(dt=0.05, commands=commands, outputs=Channels([Channel(name="flow")]))
    row, none = np.zeros((1, 4)), np.zeros((0, 4))
    model = Network(ports, Weights(row, np.zeros((1, 0)), none, row, np.zeros((1, 0)), none))
    run = plant(100)
    found = flagged(fit_capability(normal, model=model), [run])[0]
    assert found[run["u_a"] > 0.52].all()
    assert found[run["u_a"] < 0.5].mean() < 0.05


def test_it_works_without_commands_and_with_a_constant_channel(normal):
    def with_switch(run, value):
        return run.assign(switch=("time", np.where(AFTER, value, 1.0)))

    capability = fit_capability(
        [with_switch(run, 1) for run in normal], inputs=[], outputs=[*OUTPUTS, "switch"]
    )
    assert flagged(capability, [with_switch(plant(100), 1)]).mean() < 0.02
    assert flagged(capability, [with_switch(plant(100), 0)])[0, ONSET + 5 :].all()


def test_a_missing_value_never_reads_as_capable_and_leaves_no_trace(capability):
    run = plant(100)
    run["flow"][120:125], run["u_a"][230] = np.nan, np.inf
    result = capability.assess(run)
    assert set(result["reason"].values[120:125]) == {"missing: flow"}
    assert result["reason"][230] == "missing: u_a"
    assert result["capable"][240:].mean() > 0.98


def test_gaps_that_the_training_runs_had_are_normal():
    runs = [plant(seed) for seed in range(21)]
    for run in runs:
        run["flow"][1::2] = np.nan
    capability = fit_capability(runs[:20])
    assert flagged(capability, runs[20:]).mean() < 0.02
    runs[20]["flow"][ONSET:] = np.nan
    assert flagged(capability, runs[20:])[0, ONSET + 2 :].all()


def test_stepping_storing_and_feedback_timing_agree(capability, tmp_path):
    run = plant(100, loss=0.1)
    whole, (u, y) = capability.assess(run), (channel_matrix(run, names) for names in (INPUTS, OUTPUTS))
    capability.save(tmp_path / "capability.nc")
    monitor = load_capability(tmp_path / "capability.nc").monitor()
    stepped = [monitor.update(list(commands), readings) for commands, readings in zip(u, y, strict=True)]
    np.testing.assert_allclose(stepped, whole["score"], atol=1e-9)
    assert monitor.reason == whole["reason"][-1] != ""
    monitor.reset()
    np.testing.assert_allclose(monitor.update_many(u[:50], y[:50]), whole["score"][:50], atol=1e-9)
    in_loop = capability.monitor(feedback=True).update_many(np.vstack([u[:1], u[:-1]]), y)
    held = np.r_[True, (u[1:] == u[:-1]).all(axis=1)]  # the range of a new command is seen a sample later
    np.testing.assert_allclose(in_loop[held], whole["score"][held], atol=1e-9)


def test_a_pickled_monitor_goes_on_where_it_was(capability):
    u, y = (channel_matrix(plant(100, loss=0.1), names) for names in (INPUTS, OUTPUTS))
    monitor = capability.monitor()
    monitor.update_many(u[:-1], y[:-1])
    assert pickle.loads(pickle.dumps(monitor)).update(u[-1], y[-1]) == monitor.update(u[-1], y[-1]) > 1


def test_bad_input_is_refused(capability, normal):
    with pytest.raises(LumenError, match="needs 100 samples"):
        fit_capability(normal[0].isel(time=slice(50)))
    with pytest.raises(LumenError, match="'speed', 'flow', 'pressure'"):
        capability.monitor().update([0.5, 0.5], [1.0])
    with pytest.raises(LumenError, match="sample rate"):
        capability.assess(normal[0].isel(time=slice(None, None, 2)))
    header, arrays = capability.pack()
    with pytest.raises(LumenError, match="damaged"):
        Capability.unpack(header, arrays | {"weights": arrays["weights"][:, :-1]})
