import json
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from scipy import signal
from scipy.linalg import block_diag
from scipy.stats import t as student

from lumen_id import LumenError, dynamics, validate
from lumen_id.cli import main
from lumen_id.datasets import make_run
from lumen_id.models import Channel, Channels, Narx, Network, Ports
from lumen_id.models._families._network import Weights
from lumen_id.models.internal import Terms, interval, static_gains
from lumen_id.reports import dynamics_report, validation_report

DT = 0.1
mul = np.polymul


def linear(a, b, c, d=0.0, *, delay=0):
    a, b, c = (np.array(matrix, float) for matrix in (a, b, c))
    (n, m), p = b.shape, len(c)
    f, h = np.c_[a, b, np.zeros(n)], np.c_[c, np.zeros((p, m)) + d, np.zeros(p)]
    none = np.zeros((0, n + m + 1))
    commands = Channels(Channel(name=f"u{i}", delay=delay, low=-2, high=2) for i in range(m))
    outputs = Channels(Channel(name=f"y{j}", noise=0.01) for j in range(p))
    weights = Weights(f, np.zeros((n, 0)), none, h, np.zeros((p, 0)), none)
    return Network(Ports(dt=DT, commands=commands, outputs=outputs), weights)


def sampled(numerator, denominator, delay=0):
    return linear(*signal.cont2discrete(signal.tf2ss(numerator, denominator), DT)[:4], delay=delay)


def uncertain(model, size, free=None, rows=30):
    """With independent deviations of about ``size`` in the ``free`` weights: by default those that are not 0."""
    weights = model.weights.flatten()
    noise = np.random.default_rng(0).normal(size=(rows, len(weights))) / np.sqrt(rows)
    return model.replace(deviations=size * noise * (weights != 0 if free is None else free))


def squared(output="y"):
    """y[k] = 0.5 y[k-1] + 0.1 y[k-1]² + 0.2 u[k-1], which has no equilibrium beyond u = 3.125."""
    ports = Ports(
        dt=DT,
        commands=Channels([Channel(name="Valve", unit="%", low=-1, high=2)]),
        outputs=Channels([Channel(name=output, unit="kg/s", low=-1, high=2, noise=0.01)]),
    )
    terms = Terms(1, 1, (0, 0, 0), (((0, 1),), ((0, 1), (0, 1)), ((1, 1),)))
    return Narx(ports, terms, np.array([0.5, 0.1, 0.2]))


def only(model, **options):
    return dynamics(model, **options).isel(output=0, input=0)


def printed(capsys, tmp_path, model, *options):
    model.save(tmp_path / "model.nc")
    assert main(["dynamics", str(tmp_path / "model.nc"), *options]) == 0
    return capsys.readouterr().out


KNOWN = [
    ("static", [3], [0.001, 1], {"static_gain": 3}),
    ("first order", [2], [10, 1], {"static_gain": 2, "time_constant": 10}),
    ("first order", [2], [1e4, 1], {"time_constant": 1e4}),
    ("second order", [-2], mul([10, 1], [2, 1]), {"time_constant": 10, "second_time_constant": 2}),
    ("second order", [1], mul([2, 1], [2, 1]), {"damping": 1, "natural_frequency": 0.5}),
    ("second order", [9], [1, 1.2, 9], {"natural_frequency": 3, "damping": 0.2, "overshoot": 0.526}),
    ("second order", [9], [1, 0.018, 9], {"damping": 0.003, "resonance": 3}),
    ("first order with zero", [6, 1], [2, 1], {"time_constant": 2, "zero_time_constant": 6}),
    ("second order with zero", [-3, 1], [4, 5, 1], {"zero_time_constant": -3, "undershoot": 0.329}),
    ("second order with zero", [6, 0], [4, 5, 1], {"static_gain": 0, "time_constant": 4}),
    ("second order with zero", [500, 1], mul([1000, 1], [0.3, 1]), {"second_time_constant": 0.3}),
    ("integrator", [0.5], [1, 0], {"integrating_gain": 0.5, "static_gain": np.nan}),
    ("integrator and lag", [0.5], [3, 1, 0], {"integrating_gain": 0.5, "time_constant": 3}),
    ("integrator with zero", [4, 0.5], [1, 0], {"zero_time_constant": 8}),
    ("integrator and lag with zero", [-4, 0.5], [3, 1, 0], {"zero_time_constant": -8, "time_constant": 3}),
    ("integrator and second order", [0.5], [1, 0.4, 1, 0], {"natural_frequency": 1, "damping": 0.2}),
    ("double integrator", [0.5], [1, 0, 0], {"integrating_gain": 0.5}),
    ("unstable", [0.5], [1, 0, -1], {"static_gain": np.nan, "time_constant": np.nan}),
]


@pytest.mark.parametrize("delay", [0, 400])
@pytest.mark.parametrize(("form", "numerator", "denominator", "figures"), KNOWN)
def test_a_sampled_plant_gives_back_its_figures(form, numerator, denominator, figures, delay):
    model = sampled(numerator, denominator, delay)
    found = only(model)
    assert found["form"] == form
    assert {name: found[name].item() for name in figures} == pytest.approx(figures, rel=0.01, nan_ok=True)
    assert found["dead_time"] == pytest.approx(DT * (delay + (form == "static")), abs=0.01)
    assert found["dead_time_low"].isnull()

    samples = np.round(found["time"].values[:1000] / DT).astype(int)
    samples = samples[samples < 5000]
    steps = model.simulate(np.ones(samples[-1] + 1), model.augment(np.zeros(model.order)))[samples, 0]
    shown = found["step"].values[: len(samples)]
    assert np.isfinite(shown[: delay + 10]).all()
    np.testing.assert_allclose(shown, np.where(np.isnan(shown), np.nan, steps), atol=1e-6)


def test_a_fraction_of_a_sample_counts_as_dead_time():
    pole, part = np.exp(-DT / 0.5), np.exp(-0.7 * DT / 0.5)
    found = only(linear(*signal.tf2ss([1 - part, part - pole], [1, -pole, 0]), delay=2))
    assert found["form"] == "first order"
    assert [found["time_constant"], found["dead_time"]] == pytest.approx([0.5, 0.23], rel=1e-3)


def test_a_dead_time_within_the_state_is_found_and_the_phase_follows_it():
    taps = np.r_[np.zeros(60), 0.3 * 0.7 ** np.arange(30)]
    found = only(linear(np.eye(90, k=-1), np.eye(90, 1), [taps], delay=5))
    assert [found["time_constant"], found["dead_time"]] == pytest.approx([-DT / np.log(0.7), 6.5], rel=1e-3)
    angles = found["frequency"].values * DT
    lag = 0.3 / (np.exp(1j * angles) - 0.7)
    np.testing.assert_allclose(found["magnitude"], np.abs(lag), rtol=1e-3)
    np.testing.assert_allclose(found["phase"], np.degrees(np.unwrap(np.angle(lag)) - 65 * angles), atol=0.1)


def test_a_resonance_on_a_lag_is_not_passed_off_as_a_lag(capsys, tmp_path):
    mode = [1 / 25, 0.02, 1]
    model = sampled(np.polyadd(mode, mul([0.15], [5, 1])), mul([5, 1], mode), delay=30)
    found = only(model)
    assert found["form"] == "higher order" and found["misfit"] > 0.05
    assert found["time_constant"].isnull() and found["step_fit"].isnull().all()
    assert [found["static_gain"], found["resonance"], found["dead_time"]] == pytest.approx([1.15, 5, 3], 0.01)
    assert "no first- or second-order model fits" in printed(capsys, tmp_path, model)


def test_many_lags_are_summed_up_with_their_misfit():
    found = only(sampled([1], np.poly([-1] * 5)))
    assert found["form"] == "second order"
    error = abs(found["step"] - found["step_fit"]).max()
    assert found["misfit"] == pytest.approx(error.item(), rel=1e-3)
    assert 0.01 < found["misfit"] < 0.05


def test_each_pair_has_its_own_form(capsys, tmp_path):
    mixing = np.random.default_rng(0).normal(size=(3, 3))
    a, back = mixing @ np.diag([1, 0.9, 1.1]) @ np.linalg.inv(mixing), np.linalg.inv(mixing)
    model = linear(a, mixing @ [[0.2, 0], [0.1, 0], [0, 1]], back)
    result = dynamics(model)
    none = "no response"
    assert result["form"].values.tolist() == [["integrator", none], ["first order", none], [none, "unstable"]]
    assert [result["integrating_gain"][0, 0], result["static_gain"][1, 0]] == pytest.approx([2, 1])
    assert result["pole_magnitude"].values == pytest.approx([1.1])
    assert "Unstable pole at |z| = 1.1: its mode doubles every 0.727 s" in printed(capsys, tmp_path, model)


def test_a_pole_that_may_be_stable_says_so(capsys, tmp_path):
    model = uncertain(linear([[1.001]], [[0.1]], [[1]]), 0.002)
    assert dynamics(model)["pole_magnitude_low"] < 1
    assert "cannot say whether the plant is unstable" in printed(capsys, tmp_path, model)


def test_forty_states_and_a_hundred_channels(tmp_path):
    times = np.geomspace(0.3, 30, 40)
    poles = np.exp(-DT / times)
    model = uncertain(
        linear(np.diag(poles), np.eye(40, 50) * (1 - poles)[:, None], np.eye(50, 40)), 1e-5, rows=5
    )
    result = dynamics(model)
    assert (result["form"] == "first order").sum() == 40 and (result["form"] == "no response").sum() == 2460
    np.testing.assert_allclose(np.diag(result["time_constant"])[:40], times, rtol=1e-4)
    dynamics_report(result, tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 3e6


def test_units_and_dead_times_are_the_channels_own():
    model = sampled([2], [1, 1])
    commands = Channels([Channel(name="u", unit="rpm", delay=2, nominal=3e4, scale=1e4)])
    outputs = Channels([Channel(name="y", unit="m", delay=3, nominal=1e-3, scale=1e-7)])
    found = only(model.replace(ports=Ports(dt=60.0, commands=commands, outputs=outputs)))
    figures = [found[name].item() for name in ("static_gain", "time_constant", "dead_time")]
    assert figures == pytest.approx([2e-11, 600, 300], rel=1e-4, abs=0)
    assert (found["input_unit"], found["output_unit"], found["output_value"]) == ("rpm", "m", 1e-3)


def test_the_operating_point_sets_the_figures():
    found = only(squared(), at={"valve": 2})  # y = 1, where the pole is 0.7
    assert [found["static_gain"], found["time_constant"]] == pytest.approx(
        [0.2 / 0.3, -DT / np.log(0.7)], 1e-4
    )
    assert only(squared())["static_gain"] == pytest.approx(0.4)
    assert not found.attrs["warnings"]
    assert "outside the training data: 'Valve' is 3" in dynamics(squared(), at={"Valve": 3}).attrs["warnings"]
    assert "no steady state" in dynamics(squared(), at={"Valve": 4}).attrs["warnings"]


def test_a_combination_that_the_data_never_had_is_outside():
    together = np.linspace(-2, 2, 200)[:, None] * [0, 1, 1]
    model = linear([[0.5]], [[0.1, 0.1]], [[1e-3]]).replace(visited=together)
    assert not dynamics(model, at={"u0": 1, "u1": 1}).attrs["warnings"]
    assert "never had these values together" in dynamics(model, at={"u0": 1, "u1": -1}).attrs["warnings"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": {"valv": 1}}, "no input 'valv' in the model.*Did you mean 'Valve'"),
        ({"at": {"Valve": np.nan}}, "'Valve' must be a finite number"),
        ({"at": [1.0]}, "by name"),
        ({"outputs": "z"}, "no output 'z'"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(LumenError, match=message):
        dynamics(squared(), **options)


def test_intervals_are_those_of_the_formulas():
    model = squared().replace(deviations=np.random.default_rng(0).normal(0, 1e-3, (20, 3)))
    found = only(model, at={"Valve": 2})

    def pole(m):
        return m.coefficients[0] + 2 * m.coefficients[1] * m.equilibrium([2]).outputs[0]

    def response(m):
        value = m.coefficients[2] / (np.exp(1j * DT * found["frequency"].values) - pole(m))
        return np.r_[np.abs(value), np.degrees(np.angle(value))]

    def width(name):
        return (found[f"{name}_high"] - found[name]).values

    assert width("static_gain") == pytest.approx(static_gains(model, [2]).half_width.item(), rel=1e-3)
    expected = interval(model, lambda m: np.log(-1 / np.log(pole(m)))).half_width
    assert np.log(found["time_constant_high"] / found["time_constant"]) == pytest.approx(expected, rel=1e-2)
    expected = interval(model, lambda m: m.coefficients[2] * (1 + pole(m))).half_width
    assert width("step")[2] == pytest.approx(expected, rel=1e-3)
    expected = interval(model, response).half_width
    np.testing.assert_allclose(np.r_[width("magnitude"), width("phase")], expected, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    ("numerator", "denominator", "names"),
    [
        ([-3, 1], [4, 5, 1], ["time_constant", "second_time_constant", "zero_time_constant", "dead_time"]),
        ([9], [1, 1.2, 9], ["natural_frequency", "damping", "static_gain"]),
    ],
)
def test_intervals_match_the_scatter_of_refitting(numerator, denominator, names):
    model = uncertain(sampled(numerator, denominator, delay=3), 1e-5, rows=8)
    found, factor = only(model), student.ppf(0.975, 7)
    refitted = [only(model.shifted(row).replace(deviations=None)) for row in model.deviations]
    for name in names:
        scatter = np.linalg.norm([other[name] - found[name] for other in refitted])
        assert found[f"{name}_high"] - found[name] == pytest.approx(factor * scatter, rel=0.1, abs=1e-6), name


def test_equal_lags_have_finite_intervals():
    found = only(uncertain(sampled([1], mul([2, 1], [1.99, 1])), 1e-5))
    assert 1.5 < found["second_time_constant_low"] < 1.99 and 2 < found["time_constant_high"] < 2.6


def test_what_lies_within_the_uncertainty_is_not_claimed(capsys, tmp_path):
    # y0 is a lag with a ripple, y1 hardly responds, and y2 is a lag that hardly sees the integrator.
    a = block_diag(0.9, [[0.6, 0.6], [-0.6, 0.6]], 1.0)
    model = linear(a, [[0.1], [1], [0], [0.1]], [[1, 0.08, 0, 0], [0.01, 0, 0, 0], [1, 0, 0, 1e-4]])
    free = np.zeros((3, 6))
    free[0, 1], free[1, 0], free[2, 3] = 1, 1, 0.01
    doubtful = uncertain(model, 0.1, np.r_[np.zeros(24), free.ravel()])
    assert dynamics(model)["form"].values.ravel().tolist()[:2] != ["first order", "undetermined"]
    assert dynamics(doubtful)["form"].values.ravel().tolist() == [
        "first order",
        "undetermined",
        "first order",
    ]
    text = printed(capsys, tmp_path, doubtful)
    assert "the data cannot say whether it also drifts" in text and "no intervals" not in text


def test_a_fitted_model_claims_no_dynamics_that_its_data_lack(heater):
    model = heater.model("neural")
    for result in dynamics(model), dynamics(model.replace(deviations=None)):
        assert result["form"].sel(output="pressure", input="u_power") in ("negligible", "undetermined")
        assert (result["form"].sel(input="wear") == "health factor").all()
        assert result["time_constant"].sel(input="wear").isnull().all()
        flow = result.sel(output="pressure", input="u_valve")
        assert [flow["static_gain"], flow["time_constant"]] == pytest.approx(
            [4, -DT / np.log(0.65)], rel=0.05
        )
        assert flow["dead_time"] == pytest.approx(0.2, abs=0.02)


def test_the_command_prints_a_table_and_json(capsys, tmp_path):
    text = printed(capsys, tmp_path, squared(), "--at", "valve=2")
    assert (
        "Linearised at Valve = 2 %." in text
        and "0.6667 (kg/s)/%" in text
        and "There are no intervals" in text
    )
    found = json.loads(printed(capsys, tmp_path, squared(), "--json", "--at", "Valve=3", "--outputs", "Y"))
    assert found["at"] == {"Valve": 3} and "outside the training data" in found["warnings"][0]
    assert (found["pairs"][0]["form"], found["pairs"][0]["time_constant_low"]) == ("first order", None)


def test_the_result_can_be_stored(tmp_path):
    result = dynamics(uncertain(sampled([2], [1, 1]), 1e-3))
    result.to_netcdf(tmp_path / "result.nc", engine="h5netcdf")
    stored = xr.load_dataset(tmp_path / "result.nc", engine="h5netcdf")
    xr.testing.assert_equal(stored, result)
    dynamics_report(stored, tmp_path / "report.html")


@pytest.mark.parametrize(
    ("verdict", "words", "style"),
    [("good", "good", ""), ("poor", "poor", " bad"), ("undecided", "the data cannot say", " unassessed")],
)
def test_both_reports_show_the_verdict(verdict, words, style, tmp_path):
    name, reason = "<y>", "This is why."
    summary = {
        "verdict": verdict,
        "reason": reason,
        "problems": [reason] * (verdict == "poor"),
        "held_out": {name: 0.0123},
        "held_out_interval": {name: [0.0101, 0.0156]},
        "arx": {name: 0.0456},
        "winner": "the first",
        "runner_up": "the second",
        "undetermined_gains": [[name, "Valve"]],
    }
    model = squared(name).replace(summary=summary)
    random = np.random.default_rng(0)
    valve = np.repeat(random.uniform(0, 1, 30), 10)
    flow = model.simulate(valve)[:, 0] + random.normal(0, 0.01, 300)
    validation = validate(model, make_run(DT * np.arange(300), {"Valve": valve, name: flow}))
    path = tmp_path / "report.html"
    for write, result in ((dynamics_report, dynamics(model)), (validation_report, validation)):
        write(result, path)
        page = path.read_text("utf-8")
        assert f'<p class="verdict{style}">The fit&#x27;s verdict: {words}. {reason}' in page
        assert page.count(reason) == 1 and name not in page
        assert ('<p class="verdict">' in page) == (verdict == "good")
        for part in (
            "0.0101 to 0.0156",
            "0.0456",
            "the second",
            "do not determine",
            "first order",
            "Frequency resp",
        ):
            assert part in page
    dynamics_report(dynamics(model, at={"Valve": 3}), path)
    validation_report(replace(validation, failures=("A run failed.",)), other := tmp_path / "other.html")
    assert '<p class="verdict">' not in path.read_text("utf-8") + other.read_text("utf-8")
