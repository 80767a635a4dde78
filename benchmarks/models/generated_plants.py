"""The default fit on 200 generated plants, beside ARX and a fit that is told each plant's structure."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks._table import Table
from benchmarks.models._arx import fit_arx, relative_error
from benchmarks.models._plants import CURVATURES, TROUBLES, Plant
from lumen_id import LumenError, Workers, fit, predict
from lumen_id.datasets import channel_matrix
from lumen_id.models import Model
from lumen_id.models.internal import static_gains

SEEDS = range(1008, 1208)  # The defaults were developed on seeds below 100.
WARMUP = 40  # samples, beyond any long dead time
GOOD, TIMES_TOLD = 0.02, 4


def _free_run(model: Model, run: xr.Dataset, warmup: int) -> np.ndarray:
    try:
        return channel_matrix(predict(model, run, warmup=warmup), model.ports.outputs.names)
    except LumenError:
        return np.full((run.sizes["time"], len(model.ports.outputs)), np.inf)


def _closed_loop(
    plant: Plant, setpoints: np.ndarray, step: Callable[[float], float], first: float
) -> np.ndarray:
    """The outputs of a model under the plant's controller. ``step`` takes a command and gives the next output."""
    (proportional, integrating), outputs, integral = plant.loop[0], [first], 0.0
    with np.errstate(all="ignore"):
        for setpoint in setpoints[:-1, 0]:
            integral += integrating * (setpoint - outputs[-1])
            outputs.append(step(proportional * (setpoint - outputs[-1]) + integral))
    return np.array(outputs)[:, None]


def _stepper(model: Model) -> Callable[[float], float]:
    state = model.rest_state([0.0])

    def step(command: float) -> float:
        state[:] = model.step(state, [command])[0]
        return model.step(state, [command])[1][0]

    return step


def measured(seed: int) -> dict[str, object]:
    plant = Plant(seed)
    train, (test, clean, drive), fresh = (
        plant.record(0)[0],
        plant.record(1, disturbed=False),
        plant.record(2)[0],
    )
    warmup, started = WARMUP + int(plant.delays.max()), time.process_time()
    model = fit(train, inputs=plant.inputs, outputs=plant.sensors, workers=1)
    found = {"trouble": plant.trouble, "curvature": plant.curvature, "seconds": time.process_time() - started}
    found |= {"verdict": model.summary["verdict"], "arx": np.nan, "stated": np.nan, "covered": 0, "gains": 0}
    told, (u, y) = (
        plant.told_fit(train),
        (channel_matrix(test, names) for names in (plant.inputs, plant.sensors)),
    )
    if plant.trouble == "unstable":
        clean = plant.response(drive, None, plant.loop)[1]
        ours, theirs = (
            _closed_loop(plant, drive, _stepper(model), 0.0),
            plant.response(drive, None, plant.loop, told)[1],
        )
    else:
        ours, theirs = _free_run(model, test, warmup), plant.response(u, parameters=told)[1]
        arx = fit_arx([(channel_matrix(train, plant.inputs), channel_matrix(train, plant.sensors))], WARMUP)
        misses = (_free_run(model, fresh, warmup) - channel_matrix(fresh, plant.sensors))[warmup:]
        ratios = np.array([*model.summary["held_out"].values()]) / np.sqrt(np.mean(misses**2, axis=0))
        found |= {
            "arx": relative_error(arx.free_run(u, y, warmup), clean, warmup),
            "stated": ratios.prod() ** (1 / len(ratios)),
        }
    if plant.trouble not in ("unstable", "integrator"):
        gains, true = static_gains(model), plant.gains(model.complete_inputs(None))
        found |= {
            "covered": np.sum(np.abs(gains.value - true) <= gains.half_width),
            "gains": np.isfinite(gains.half_width).sum(),
        }
    return found | {
        "error": relative_error(ours, clean, warmup),
        "told": relative_error(theirs, clean, warmup),
    }


def _row(name: str, plants: pd.DataFrame) -> list[object]:
    missed, stated = (
        plants["error"] > np.maximum(GOOD, TIMES_TOLD * plants["told"]),
        plants["stated"].dropna(),
    )
    good, gains = plants["verdict"] == "good", plants["gains"].sum()
    medians = [
        100 * plants[key].median() if plants[key].notna().any() else "" for key in ("error", "arx", "told")
    ]
    return [
        name,
        *medians,
        f"{(~missed).sum()} of {len(plants)}",
        f"{(good & missed).sum()} of {good.sum()}",
        f"{stated.between(0.5, 2).mean():.0%}" if len(stated) else "",
        f"{plants['covered'].sum() / gains:.0%}" if gains else "",
        plants["seconds"].median(),
    ]


def table(plants: pd.DataFrame) -> Table:
    groups = [(name, plants[plants["trouble"] == name]) for name in TROUBLES]
    groups += [(name, plants[plants["curvature"] == name]) for name in CURVATURES]
    return Table(
        "Default fits",
        f"{len(plants)} plants of benchmarks/models/_plants.py, from seeds that development did not use. Each has "
        "one or two inputs and outputs, one trouble, and one run to fit. The error is the RMS error of a free run "
        f"on a new run after a warm-up of {WARMUP} samples, against the outputs without noise, in percent of their "
        "spread. An unstable plant's model runs under the plant's controller. The told fit knows the equations, "
        "the dead times and the noise spectrum, and starts from the true values. A fit is close if its error is "
        f"under {GOOD:.0%}, or within {TIMES_TOLD} times the told fit's. The stated error is compared with that on "
        "another noisy run. The intervals are those of the static gains at the mean inputs. The linear plants lie "
        "within our linear families, so their figures flatter us.",
        [
            "Plants",
            "Median error",
            "ARX",
            "Told",
            "Close",
            "Not close, of those called good",
            "Stated error within a factor of 2",
            "95 % intervals hold",
            "Median fit (s of one core)",
        ],
        [_row("all", plants), *(_row(name, group) for name, group in groups if len(group))],
    )


def run(data: Path) -> list[Table]:
    with Workers() as workers:
        return [table(pd.DataFrame(workers.map(measured, SEEDS)))]
