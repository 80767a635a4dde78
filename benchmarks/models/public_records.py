"""The nonlinearbenchmark.org and DaISy records, against the best published results."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks._table import Table
from benchmarks.models import _physics, _records
from lumen_id import fit, predict
from lumen_id.fitting import fit_greybox
from lumen_id.models import Model

THOROUGH, NARX = {"effort": "thorough"}, {"family": "narx"}
# Each record's reader, unit, best published errors, and the settings to try beside the default.
RECORDS: dict[str, tuple[Any, str, str, list[dict[str, Any]]]] = {
    "Silverbox": (_records.silverbox, "mV", "0.23 / 0.26 / 0.23", [THOROUGH, NARX]),
    "Wiener-Hammerstein": (_records.wiener_hammerstein, "mV", "0.241", [{"seed": 1}, {"seed": 2}]),
    "Cascaded Tanks": (_records.cascaded_tanks, "V", "0.306", [THOROUGH, NARX]),
    "EMPS": (_records.emps, "mm", "2.64", [THOROUGH, {"family": "linear"}]),
    "Coupled drives": (_records.coupled_drives, "V", "0.096 / 0.074", [THOROUGH, NARX]),
}


def _errors(model: Model, benchmark: _records.Benchmark) -> str:
    errors = []
    for run in benchmark.tests:
        predicted = predict(model, run, warmup=benchmark.warmup)
        for name in benchmark.channels("y_"):
            misses = (predicted[name].values - run[name].values)[benchmark.warmup :]
            errors.append(benchmark.factor * np.sqrt(np.mean(misses**2)))
    return " / ".join(f"{error:.3g}" for error in errors)


def _fit(benchmark: _records.Benchmark, options: dict[str, Any]) -> tuple[Model, float]:
    start = time.perf_counter()
    model = fit(benchmark.train, inputs=benchmark.channels("u_"), outputs=benchmark.channels("y_"), **options)
    return model, time.perf_counter() - start


def _black_boxes(folder: Path) -> Iterator[list[object]]:
    for name, (reader, unit, published, settings) in RECORDS.items():
        benchmark = reader(folder)
        fits = [_fit(benchmark, options) for options in ({}, *settings)]
        chosen = np.argmin([model.summary["held_out"]["y_0"] for model, _ in fits])
        for i, (options, (model, seconds)) in enumerate(zip(({}, *settings), fits, strict=True)):
            words = [f"seed {value}" if key == "seed" else value for key, value in options.items()]
            label = (", ".join(words) or "default") + " (chosen)" * int(i == chosen)
            yield [
                f"{name}, {unit}" * (i == 0),
                label,
                _errors(model, benchmark),
                published * (i == 0),
                seconds,
            ]


def _grey_boxes(folder: Path) -> Iterator[list[object]]:
    for name, record, published in (
        ("Cascaded Tanks, V", "cascaded_tanks", "0.191"),
        ("EMPS, mm", "emps", "2.64"),
    ):
        benchmark, start = getattr(_records, record)(folder), time.perf_counter()
        model = fit_greybox(benchmark.train, getattr(_physics, record)(), effort="thorough").model
        seconds = time.perf_counter() - start
        yield [name, "grey box", _errors(model, benchmark), published, seconds]


def _daisy(folder: Path) -> Iterator[list[object]]:
    for name, file, inputs, dt in (
        ("pH", "pHdata.dat", 2, 10.0),
        ("Steam generator", "steamgen.dat", 4, 3.0),
    ):
        benchmark = _records.daisy(folder / "daisy" / file, inputs, dt)
        yield [
            name,
            *(_errors(_fit(benchmark, options)[0], benchmark) for options in ({}, {"family": "linear"})),
        ]


def run(data: Path) -> list[Table]:
    folder = data / "identification"
    return [
        Table(
            "Against the best published results",
            "RMS error of the free run on each test record, after the prescribed warm-up. Silverbox's three "
            "are the multisine, the whole arrow, and the arrow without extrapolation. Each fit sees only the "
            'training record, and "chosen" marks the setting with the least error on the part of it that was '
            "held out. Test errors were in view while the general defaults were designed. Published figures: "
            "Champneys et al. 2024 (arXiv:2405.10779), and second-hand from arXiv:2611.25274 for Silverbox's "
            "first and last. The data are by Wigren, Schoukens, Noël, Suykens, Ljung, Janot, Gautier and Brunot.",
            ["Record", "Setting", "Error", "Best published", "Fit (s)"],
            [*_black_boxes(folder), *_grey_boxes(folder)],
        ),
        Table(
            "DaISy",
            "RMS error of each output's free run on the last third, after 50 samples of warm-up. The data are "
            "from De Moor's DaISy collection, contributed by Espinosa.",
            ["Record", "Default", "Linear"],
            list(_daisy(folder)),
        ),
    ]
