import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id import LumenError, Workers, fit, load_model, predict
from lumen_id.cli import main
from lumen_id.datasets import Runs, make_run, write_table
from lumen_id.datasets.internal import GAP, HELD_OUT, TRAIN
from lumen_id.fitting._data._preparation import prepare


def single(u, y):
    return make_run(np.arange(len(u)), {"u": u, "y": y})


def quick_fit(runs, **options):
    return fit(runs, inputs=["u"], outputs=["y"], **({"effort": "quick", "workers": Workers(1)} | options))


def relative_error(model, u, y, warmup=30):
    return np.std(y) ** -1 * np.sqrt(
        np.mean((predict(model, single(u, y), warmup=warmup)["y"].values - y)[warmup:] ** 2)
    )


def steps(random, samples, hold=10):
    return np.repeat(random.uniform(-1, 1, samples // hold), hold)


def test_nonlinear_families_beat_the_linear_one(heater):
    linear = heater.error(heater.model("linear"))
    assert (heater.error(heater.model("neural")) < np.minimum(0.02, linear / 4)).all()
    for family in ("wiener", "hammerstein", "narx"):
        assert heater.error(heater.model(family)).sum() < 0.8 * linear.sum()


def test_dead_times_noise_and_nominal_health_are_found(heater):
    ports = heater.model().ports
    valve, power, _, pressure, temperature = ports.delays
    assert (valve + pressure, power + temperature) == (2, 5)
    np.testing.assert_allclose(ports.outputs.array("noise"), [0.01, 0.05], rtol=0.25)
    assert ports.health[0].nominal == 1


def test_a_declared_sensor_delay_is_taken_from_the_inputs(heater):
    ports = heater.fit(family="linear", delays={"pressure": 0.1}).ports
    assert ports.outputs[0].delay == 1
    assert ports.commands[0].delay == 1


def test_missing_samples_are_masked(heater):
    random, runs = np.random.default_rng(0), [run.copy(deep=True) for run in heater.runs()]
    for run in runs:
        run["pressure"].values[random.random(300) < 0.2] = np.nan
        run["temperature"].values[100:140] = np.nan
    runs[3]["temperature"].values[:] = np.nan
    assert (heater.error(heater.fit(runs)) < 0.03).all()


def test_a_seed_matters(heater):
    assert not np.array_equal(
        heater.fit(family="neural", seed=1).weights.flatten(), heater.model().weights.flatten()
    )


def test_whole_runs_or_gapped_blocks_are_held_out(heater):
    names = (["u_valve"], ["pressure"])
    parts = [set(segment.part) for segment in prepare(heater.runs(), *names).split().segments]
    assert parts.count({HELD_OUT}) == 3 and parts.count({TRAIN}) == 9
    part = prepare(heater.runs([0], samples=1000), *names).split().segments[0].part
    assert part[np.r_[0, np.flatnonzero(np.diff(part)) + 1]].tolist() == [
        TRAIN,
        GAP,
        HELD_OUT,
        GAP,
        TRAIN,
        GAP,
        HELD_OUT,
    ]


def test_a_resonant_plant_that_is_not_at_rest():
    random = np.random.default_rng(0)
    u = random.normal(size=(2, 4200))
    y = np.tanh(0.05 * lfilter([0, 1], [1, -1.7, 0.96], u))
    model = quick_fit(single(u[0, 200:], y[0, 200:] + 0.002 * random.normal(size=4000)), family="wiener")
    assert relative_error(model, u[1, 200:], y[1, 200:]) < 0.01


def test_an_integrating_plant():
    random = np.random.default_rng(1)
    u = np.array([steps(random, 2000), steps(random, 2000)])
    y = lfilter([0, 0.02], np.poly([1, 0.8]), u)
    model = quick_fit(single(u[0], y[0] + 0.01 * random.normal(size=2000)), family="linear")
    assert np.abs(np.linalg.eigvals(model.linearize().a)).max() == pytest.approx(1, abs=1e-9)
    assert relative_error(model, u[1], y[1]) < 0.02


def test_a_very_short_record():
    random = np.random.default_rng(2)
    u = np.array([steps(random, 120, 4), steps(random, 120, 4)])
    y = lfilter([0, 0.3], [1, -0.7], u + 0.4 * u**2)
    assert relative_error(quick_fit(single(u[0], y[0] + 0.005 * random.normal(size=120))), u[1], y[1]) < 0.1


def test_a_long_dead_time():
    random = np.random.default_rng(3)
    u = steps(random, 4000, 5)
    y = lfilter([0] * 61 + [0.3], [1, -0.7], u) + 0.01 * random.normal(size=4000)
    assert quick_fit(single(u, y), family="linear").ports.commands[0].delay == 60


def test_no_input_can_make_a_network_diverge(heater):
    wild = np.random.default_rng(0).normal(size=(5000, 2)) * 100
    assert np.abs(heater.model().simulate(wild)).max() < 1e6


def closed_loop(seed, samples=4000):
    """A plant of static gain 2 under PI control, with a strong slow disturbance."""
    random = np.random.default_rng(seed)
    reference, disturbance = (
        steps(random, samples, 40),
        lfilter([0.1], [1, -0.95], random.normal(size=samples)),
    )
    x, integral, log = 0.0, 0.0, []
    for k in range(samples):
        y = x + disturbance[k] + 0.02 * random.normal()
        integral += 0.1 * (reference[k] - y)
        log.append((0.6 * (reference[k] - y) + integral, y))
        x = 0.8 * x + 0.4 * log[-1][0]
    return single(*np.array(log).T)


@pytest.mark.parametrize("family", ["linear", None])
def test_feedback_is_detected_and_does_not_bias_the_gain(family):
    runs = Runs([closed_loop(seed) for seed in range(4)])
    model = quick_fit(runs, family=family, effort="normal" if family == "linear" else "quick")
    assert model.summary["feedback"]
    assert model.linearize().static_gain()[0, 0] == pytest.approx(2, rel=0.03)
    assert quick_fit(runs, family="linear", feedback=False).linearize().static_gain()[0, 0] < 1.8


def test_open_loop_data_is_not_taken_for_feedback(heater):
    assert not heater.model().summary["feedback"]


def test_narx_finds_the_true_terms_in_data_that_starts_at_zero():
    u, y = np.random.default_rng(0).uniform(-1, 1, 1500), np.zeros(1500)
    u[:5] = 0
    for k in range(2, 1500):
        y[k] = 0.5 * y[k - 1] + 0.8 * u[k - 2] + 0.3 * u[k - 1] * y[k - 1]
    model = quick_fit(single(u, y), family="narx", order=2)
    assert relative_error(model, u, y) < 1e-3
    assert "y'[k-1] u'[k-1]" in model.equations()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda run: run, {"outputs": ["presure"]}, r"presure.*run_0"),
        (lambda run: run.assign(u_valve=0 * run["u_valve"]), {}, "'u_valve' is constant"),
        (lambda run: run.isel(time=slice(3)), {}, "at least 50"),
        (lambda run: run, {"outputs": ["u_valve"]}, "named twice"),
        (lambda run: run, {"family": "wienner"}, "Choose from"),
        (lambda run: run, {"order": 500}, "from 1 to"),
        (lambda run: run, {"delays": {"flow": 1.0}}, "'flow'"),
        (lambda run: run.isel(time=slice(None, None, 1 + (run.attrs["name"] == "run_2"))), {}, "run_2"),
    ],
)
def test_bad_input_gets_one_clear_error(heater, change, options, message):
    with pytest.raises(LumenError, match=message):
        heater.fit([change(run) for run in heater.runs()], **options)


def test_the_command_fits_adapts_and_keeps_the_file_on_failure(heater, tmp_path, capsys):
    write_table(heater.runs(), logs := tmp_path / "runs.nc")
    out = tmp_path / "model.nc"
    common = ["fit", str(logs), "--effort", "quick", "--workers", "1", "--out", str(out)]
    assert main([*common, "--inputs", "u_valve,u_power", "--outputs", "pressure", "--model", "linear"]) == 0
    printed = capsys.readouterr()
    assert (
        "held-out RMS error" in printed.out and "The fit chose: " in printed.out and "verdict" in printed.out
    )
    assert main([*common, "--from", str(out)]) == 0
    assert load_model(out).family == "linear"
    before = out.read_bytes()
    assert main([*common, "--inputs", "u_valve", "--outputs", "thrust"]) == 1
    assert "thrust" in capsys.readouterr().err
    assert out.read_bytes() == before


def test_a_long_stored_run_is_fitted_from_disk_to_the_same_model(heater, tmp_path, monkeypatch):
    run = heater.run(1, samples=34_000)
    run["u_valve"].values[[0, 1, *range(9_990, 10_020)]] = np.nan
    options = {"family": "linear", "order": 2, "health": []}
    expected = heater.fit(Runs([run]), **options)
    Runs([run]).save(tmp_path / "run.nc")
    monkeypatch.setattr("lumen_id.datasets._read.STORED_IN_MEMORY", 0)
    monkeypatch.setattr("lumen_id.fitting._data._preparation._BLOCK", 10_000)
    # Too little memory for the run, and enough for the fit's copy.
    monkeypatch.setattr("lumen_id.datasets._limits._container_memory", lambda: 1_000_000)
    found = heater.fit(tmp_path / "run.nc", **options)
    np.testing.assert_array_equal(found.weights.flatten(), expected.weights.flatten())


def test_runs_with_rows_taken_out_or_none_at_all_are_refused(heater):
    with pytest.raises(LumenError, match="uniform grid"):
        heater.fit(Runs(run.drop_isel(time=range(100, 150)) for run in heater.runs()))
    with pytest.raises(LumenError, match="No data"):
        heater.fit(Runs())
