"""Prediction intervals on held-out runs, the ensemble beside the neural model, and the cost of validating."""

import time
from pathlib import Path

import numpy as np
import xarray as xr

import lumen_id
from benchmarks._table import Table, best_time
from lumen_id.datasets import Runs, make_run
from lumen_id.fitting import advise
from lumen_id.models import Model, to_casadi, to_torch

ENGINE = {"inputs": ["u_tfv", "u_tov"], "outputs": ["p_cc", "r_of"]}
SINGLE = {"inputs": ["u"], "outputs": ["y"]}


def _oscillator(seed: int, samples: int = 1000) -> xr.Dataset:
    """A Duffing oscillator, shaken by a force that is not logged."""
    random = np.random.default_rng(seed)
    u = np.repeat(np.r_[0, random.uniform(-1, 1, samples // 10 - 1)], 10)
    position, speed, y = 0.0, 0.0, np.empty(samples)
    for k, force in enumerate(u + random.normal(0, 0.05, samples)):
        y[k] = position
        speed += 0.1 * (4 * force - 4 * position - position**3 - 0.8 * speed)
        position += 0.1 * speed
    return make_run(
        0.1 * np.arange(samples), {"u": u, "y": y + random.normal(0, 0.01, samples)}, name=f"run{seed}"
    )


def _silverbox(data: Path) -> tuple[Runs, Runs]:
    from scipy.io import loadmat

    record = loadmat(data / "identification" / "silverbox.mat")
    u, y = record["V1"].ravel(), 1e3 * record["V2"].ravel()
    whole = make_run(np.arange(len(u)) / 610.35, {"u": u, "y": y})
    return Runs([whole.isel(time=slice(40650, 105712))]), Runs([whole.isel(time=slice(105712, 127400))])


def _mape(model: Model, runs: Runs) -> list[float]:
    ratios = [
        [lumen_id.predict(model, run)[n] / run[f"{n}_clean"] for n in ENGINE["outputs"]] for run in runs
    ]
    return (100 * np.abs(np.concatenate(ratios, axis=1) - 1).mean(axis=1)).tolist()


def run(data: Path) -> list[Table]:
    engine = [lumen_id.read(data / "outside-engine" / "excitation" / part) for part in ("train", "test")]
    oscillator = Runs(map(_oscillator, range(6))), Runs(map(_oscillator, range(100, 110)))
    plants = [
        ("Outside engine", *engine, ENGINE, "normal"),
        ("Shaken oscillator", *oscillator, SINGLE, "normal"),
        ("Silverbox multisine, mV", *_silverbox(data), SINGLE, "quick"),
    ]
    coverage, models = [], {}
    for name, train, test, channels, effort in plants:
        for family in ("linear", "neural", "ensemble"):
            start = time.perf_counter()
            model = lumen_id.fit(train, **channels, family=family, effort=effort)
            seconds, errors = time.perf_counter() - start, lumen_id.validate(model, test).errors
            rmse = " / ".join(f"{value:.3g}" for value in errors["rmse"].values)
            covered = " / ".join(f"{100 * value:.1f}" for value in errors["coverage"].values)
            coverage.append([name, family, rmse, covered, seconds])
            if channels is ENGINE:
                models[family] = model

    steps, inputs = [], np.tile(models["neural"].complete_inputs(None), (20_000, 1))
    for family, model in models.items():
        state, function, module = model.rest_state(), to_casadi(model).mapaccum(2000), to_torch(model)
        batch = module.rest_state.repeat(1000, 1), module.nominal_inputs.repeat(1000, 20, 1)
        own = best_time(lambda: model.simulate(inputs, state)) / len(inputs)  # noqa: B023
        in_casadi = best_time(lambda: function(state, inputs[:2000].T)) / 2000  # noqa: B023
        in_torch = best_time(lambda: module.simulate(*batch)) / 20_000  # noqa: B023
        steps.append([family, *_mape(model, engine[1]), 1e6 * own, in_casadi / own, in_torch / own])

    fitted, sizes = lumen_id.fit(oscillator[0], **SINGLE, effort="quick"), (20_000, 200_000)
    calls = {
        "predict, warm-up of 50": lambda log: lumen_id.predict(fitted, log, warmup=50),
        "validate": lambda log: lumen_id.validate(fitted, log),
        "advise": lambda log: advise(log, **SINGLE),
    }
    logs, scaling = [_oscillator(200, size) for size in sizes], []
    for name, call in calls.items():
        small, large = (best_time(lambda: call(log)) for log in logs)  # noqa: B023
        scaling.append([name, 1e3 * small, 1e3 * large, large / small])

    return [
        Table(
            "Prediction intervals",
            "Share of held-out measurements inside the 95 % interval of the free run, from `validate`. "
            "The outside engine's columns are p_cc (bar) / R_OF. Defaults, except quick effort on Silverbox. "
            "The allowance that widens the intervals was chosen with the outside engine's test runs in view; "
            "the other two plants check it.",
            ["Plant", "Family", "RMS error", "Coverage, %", "Fit, s"],
            coverage,
        ),
        Table(
            "The ensemble, and the cost of a step",
            "Outside engine: free-run mean absolute percentage error against the noise-free columns. "
            "Time per sample of `simulate`, and of the same model in CasADi (`mapaccum`) and torch "
            "(batches of 1000).",
            ["Family", "p_cc, %", "R_OF, %", "Step, µs", "CasADi / ours", "torch / ours"],
            steps,
        ),
        Table(
            "Time against length",
            "One run of the shaken oscillator, best of three calls.",
            ["Call", "20,000 samples, ms", "200,000 samples, ms", "Ratio"],
            scaling,
        ),
    ]
