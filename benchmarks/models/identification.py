"""Surrogates of the outside engine, beside sysidentpy, SIPPY and jax-sysid."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sysidentpy.basis_function import Polynomial
from sysidentpy.model_structure_selection import FROLS
from sysidentpy.parameter_estimation import LeastSquares

from benchmarks._environment import interpreter
from benchmarks._table import Table, best_time
from lumen_id import fit, read
from lumen_id.datasets import channel_matrix
from lumen_id.models import Channel, Channels, Narx, Ports
from lumen_id.models._families._narx import Terms

INPUTS, OUTPUTS, CLEAN = ["u_tfv", "u_tov"], ["p_cc", "r_of"], ["p_cc_clean", "r_of_clean"]
COMMAND_DELAY, SENSOR_DELAYS = 1, (2, 4)  # the true ones, in samples, which only the peers are told


def _stack(folder: Path, names: list[str]) -> np.ndarray:
    return np.array([channel_matrix(run, names) for run in read(folder)])


def _score(predicted: np.ndarray, folder: Path) -> list[float]:
    clean = _stack(folder / "test", CLEAN)
    return (100 * np.abs(np.reshape(predicted, clean.shape) / clean - 1).mean(axis=(0, 1))).tolist()


def _command(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("lumen-id"), *map(str, arguments)], check=True, capture_output=True
    )
    return time.perf_counter() - start


def _ours(folder: Path, scratch: Path) -> Iterator[list[object]]:
    model, out = scratch / "model.nc", scratch / "predicted.csv"
    fitting = [
        "fit",
        folder / "train",
        "--inputs",
        ",".join(INPUTS),
        "--outputs",
        ",".join(OUTPUTS),
        "--out",
        model,
    ]
    _command(*fitting, "--effort", "quick", "--model", "narx")  # compiles
    settings = [
        "",
        *(f"--seed {seed}" for seed in range(1, 5)),
        "--no-auxiliary",
        *(f"--model {f}" for f in ("wiener", "hammerstein", "linear", "process", "narx", "ensemble")),
    ]
    for options in settings:
        seconds = _command(*fitting, *options.split())
        _command("predict", model, folder / "test", "--out", out)
        yield [
            f"`lumen-id fit {options}`".replace(" `", "`"),
            *_score(pd.read_csv(out)[OUTPUTS].to_numpy(), folder),
            seconds,
        ]
    train, tests = read(folder / "train"), _stack(folder / "test", INPUTS)
    for label, options in (("quick", {}), ("quick, order 5, 7 hidden units", {"order": 5, "hidden": 7})):
        fits = []
        seconds = best_time(
            lambda fits=fits, o=options: fits.append(
                fit(train, inputs=INPUTS, outputs=OUTPUTS, effort="quick", **o)
            )
        )
        yield [
            f"`fit` in Python, {label}",
            *_score(np.array([fits[0].simulate(u) for u in tests]), folder),
            seconds,
        ]


def _foreign(folder: Path, scratch: Path) -> Iterator[list[object]]:
    inputs, outputs, tests = (
        _stack(folder / "train", INPUTS),
        _stack(folder / "train", OUTPUTS),
        _stack(folder / "test", INPUTS),
    )
    (u_mean, u_scale), (y_mean, y_scale) = (
        (a.mean(axis=(0, 1)), a.std(axis=(0, 1))) for a in (inputs, outputs)
    )

    def shifted(values: np.ndarray, delays: object) -> np.ndarray:
        rows = (np.arange(values.shape[1])[:, None] - np.broadcast_to(delays, 2)).clip(0, values.shape[1] - 1)
        return np.take_along_axis(values, rows[None], axis=1)

    np.savez(
        scratch / "runs.npz",
        inputs=(shifted(inputs, COMMAND_DELAY) - u_mean) / u_scale,
        outputs=(shifted(outputs, np.negative(SENSOR_DELAYS)) - y_mean) / y_scale,
        tests=(shifted(tests, COMMAND_DELAY) - u_mean) / u_scale,
    )
    python = interpreter("peers", "jax-sysid==1.1.0 sippy_unipi==1.0.1")
    command = [python, "-P", str(Path(__file__).with_name("_peer_fits.py")), str(scratch / "runs.npz")]
    for name, result in json.loads(
        subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1]
    ).items():
        predicted = shifted(np.array(result["outputs"]), SENSOR_DELAYS) * y_scale + y_mean
        yield [name, *_score(predicted, folder), result["seconds"]]


def _sysidentpy(folder: Path) -> tuple[list[object], Table]:
    inputs, outputs = (np.concatenate(_stack(folder / "train", names)) for names in (INPUTS, OUTPUTS))
    tests, clean, lags = _stack(folder / "test", INPUTS), _stack(folder / "test", CLEAN), 20
    start, peers = time.perf_counter(), []
    for j in range(len(OUTPUTS)):
        peer = FROLS(
            ylag=lags, xlag=[list(range(1, lags + 1))] * 2, n_terms=40, order_selection=False,
            estimator=LeastSquares(), basis_function=Polynomial(degree=2),
        )  # fmt: skip
        peers.append(peer.fit(X=inputs, y=outputs[:, j : j + 1]))
    seconds = time.perf_counter() - start
    predicted = [
        np.hstack([peer.predict(X=u, y=y[:lags, j : j + 1]) for j, peer in enumerate(peers)])
        for u, y in zip(tests, clean, strict=True)
    ]
    row = ["sysidentpy FROLS, degree 2, 20 lags, 40 terms", *_score(np.array(predicted), folder), seconds]
    return row, _simulation_speed(peers[0], inputs, outputs[:, :1])


def _simulation_speed(peer: FROLS, inputs: np.ndarray, outputs: np.ndarray) -> Table:
    products = tuple(
        tuple((int(c) // 1000 - 1, int(c) % 1000) for c in term if c) for term in peer.final_model
    )
    terms, lags = Terms(1, 2, (0,) * len(products), products), peer.max_lag
    ports = Ports(
        dt=0.05, commands=Channels(Channel(name=n) for n in INPUTS), outputs=Channels([Channel(name="p_cc")])
    )
    ours, signals = Narx(ports, terms, peer.theta.ravel()), np.hstack([outputs, inputs])
    state = [signals[lags - lag, signal] for signal, lag in terms.memory]
    np.testing.assert_allclose(
        ours.simulate(inputs[lags:], state), peer.predict(X=inputs, y=outputs)[lags:], rtol=1e-6
    )
    calls = (lambda: ours.simulate(inputs[lags:], state), lambda: peer.predict(X=inputs, y=outputs))
    mine, theirs = (1e6 * best_time(call, 5) / len(inputs) for call in calls)
    return Table(
        "Simulating a NARX model",
        "sysidentpy's 40-term model of `p_cc` above, run freely by both over 9,600 samples, with equal results.",
        ["lumen_id (µs a sample)", "sysidentpy (µs a sample)", "Ratio"],
        [[mine, theirs, theirs / mine]],
    )


def run(data: Path) -> list[Table]:
    folder = data / "outside-engine" / "excitation"
    with tempfile.TemporaryDirectory() as scratch:
        rows = [*_ours(folder, Path(scratch)), *_foreign(folder, Path(scratch))]
    row, speed = _sysidentpy(folder)
    method = (
        "Eight training runs of 60 s. Mean absolute error of the free run from rest on four test runs, against "
        "the readings without noise. A command's time is the whole process; the other times are the fit alone, "
        "without jax's tracing and compilation. SIPPY and jax-sysid (1,000 Adam and 2,000 L-BFGS "
        "steps) are told the dead times, and sysidentpy gets 20 noise-free samples to start from."
    )
    return [
        Table("The outside engine", method, ["Fit", "p_cc (%)", "R_OF (%)", "Time (s)"], [*rows, row]),
        speed,
    ]
