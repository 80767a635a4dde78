"""The default fit, and health tracking on it, for variants of our engine with other dead times and nozzle areas."""

import time
from pathlib import Path

import numpy as np

from benchmarks._table import Table
from benchmarks.models._arx import fit_arx
from lumen_id import fit, track
from lumen_id.control import Fault
from lumen_id.datasets import Runs, channel_matrix
from lumen_id.engine import PARAMETERS, simulate

INPUTS, OUTPUTS, FACTORS = ["u_tfv", "u_tov"], ["p_cc", "r_of"], ["eta_ft", "eta_ot", "wall_heat"]
SENSORS = [*OUTPUTS, "m_lox", "m_lng", "t_rc", "t_lng", "n_otp", "n_ftp", "p_rc", "x_tfv", "x_tov"]
# The valves' and the flow meters' dead times in seconds, and factors on the two turbines' nozzle areas.
VARIANTS = ((0.1, 0.1, 1.08, 0.93), (0.15, 0.3, 0.94, 1.06))
SEEDS, WARMUP, SETTLED = (0, 1), 40, 100  # the last two in samples


def _logs(campaign: str, variant: tuple[float, ...], runs: int, seed: int, **options: object) -> Runs:
    dead_time, flow_delay, *factors = variant
    areas = dict(zip(("ftp_nozzle_area", "otp_nozzle_area"), factors, strict=True))
    parameters = {name: factor * PARAMETERS[name].value for name, factor in areas.items()}
    parameters |= {"dead_time": dead_time, "flow_delay": flow_delay}
    return simulate(campaign, runs=runs, seed=seed, envelope="public", parameters=parameters, **options)


def _surrogates(variant: tuple[float, ...]) -> list[list[object]]:
    train = [run[INPUTS + SENSORS] for run in _logs("excitation", variant, 8, 0)]
    tests = _logs("excitation", variant, 4, 1, noise=0.0)
    pairs = [(channel_matrix(run, INPUTS), channel_matrix(run, OUTPUTS)) for run in tests]

    def error(predicted: list[np.ndarray]) -> str:
        shares = [np.abs(own / y - 1).mean(axis=0) for own, (_, y) in zip(predicted, pairs, strict=True)]
        return " / ".join(f"{100 * share:.2f}" for share in np.mean(shares, axis=0))

    arx = fit_arx([(channel_matrix(run, INPUTS), channel_matrix(run, OUTPUTS)) for run in train], WARMUP)
    simple, rows = error([arx.free_run(u, y, WARMUP) for u, y in pairs]), []
    for seed in SEEDS:
        started = time.process_time()
        model = fit(train, inputs=INPUTS, outputs=OUTPUTS, seed=seed)
        seconds = time.process_time() - started
        rows.append([_name(variant), seed, error([model.simulate(u) for u, _ in pairs]), simple, seconds])
    return rows


def _tracking(variant: tuple[float, ...]) -> list[object]:
    train = _logs("health", variant, 30, 2, duration=40.0, health=FACTORS)
    model, random, errors = (
        fit(train, inputs=INPUTS, outputs=SENSORS, health=FACTORS),
        np.random.default_rng(3),
        [],
    )
    for seed in range(3, 9):
        ageing = [Fault(name, random.uniform(-0.08, -0.02), ramp=60.0) for name in FACTORS]
        [run] = _logs("excitation", variant, 1, seed, ageing=ageing)
        estimates = track(model, run[INPUTS + SENSORS])
        errors.append((channel_matrix(estimates, FACTORS) - channel_matrix(run, FACTORS))[SETTLED:])
    return [_name(variant), *(100 * np.sqrt(np.mean(np.vstack(errors) ** 2, axis=0))).tolist()]


def _name(variant: tuple[float, ...]) -> str:
    return "{:g} s, {:g} s, {:g}, {:g}".format(*variant)


def run(data: Path) -> list[Table]:
    return [
        Table(
            "Surrogates",
            "Each variant has other dead times of the valves and the flow meters, and factors on the fuel and the "
            "oxidiser turbine's nozzle areas. Eight noisy runs of 60 s train. Mean absolute error of the free run "
            "from rest on four other runs, against readings without noise. ARX starts from 40 of those readings.",
            ["Variant", "Seed", "p_cc / R_OF (%)", "ARX (%)", "Fit (s of one core)"],
            [row for variant in VARIANTS for row in _surrogates(variant)],
        ),
        Table(
            "Health",
            "A default fit of 11 sensors on 30 runs of 40 s, then `track` on six runs of 60 s in which each factor "
            "falls by 2 to 8 points. RMS error in points after the first 5 s.",
            ["Variant", *FACTORS],
            [_tracking(variant) for variant in VARIANTS],
        ),
    ]
