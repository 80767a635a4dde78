"""Where limits bind: `scenario-mpc` at several probabilities, against `adaptive-mpc` at several margins."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks._table import Table
from benchmarks.loops._designing import designed
from benchmarks.loops.control import engine_logs, pair, step_times, task_tables
from lumen_id.control import DesignedController, Limit, TrackingEnv, run_episode
from lumen_id.datasets import channel_matrix
from lumen_id.engine import case_scenario, engine_task

MINUTES, CASES, SEEDS = 10, (2, 3, 4, 5), range(12)
CAPS = {"p_cc": 46.0, "r_of": 3.6}
MARGINS, PROBABILITIES = (0.0, 0.0025, 0.005, 0.01, 0.02), (0.8, 0.9, 0.95, 0.99)
_START = 40  # samples that are left out, since an episode may begin beyond a cap
TASK = replace(engine_task(envelope="public"), limits=tuple(Limit(n, high=cap) for n, cap in CAPS.items()))


def measure(controller: DesignedController) -> tuple[np.ndarray, float, np.ndarray]:
    """In percent: each output's error, the time over a cap, and that time by output where its cap binds."""
    caps, tables = list(CAPS.values()), []
    for case in CASES:
        env = TrackingEnv(replace(case_scenario(case, envelope="public"), task=TASK))
        names = [*(f"{name}_true" for name in CAPS), *TASK.reference_names]
        tables += [channel_matrix(run_episode(env, controller, seed=seed), names)[_START:] for seed in SEEDS]
    truth, setpoints = np.hsplit(np.vstack(tables), 2)
    errors, over = np.abs(truth / np.minimum(setpoints, caps) - 1), truth > caps
    return (
        100 * errors.mean(axis=0),
        100 * over.any(axis=1).mean(),
        100 * over.mean(0, where=setpoints >= caps),
    )


def compare(adaptive: DesignedController, scenario: DesignedController) -> list[list[object]]:
    plan, other, rows, frontier = adaptive.blueprint, scenario.blueprint, [], []
    for margin in sorted({*MARGINS, plan.tuning.margin}):
        errors, over, binding = measure(
            DesignedController(replace(plan, tuning=replace(plan.tuning, margin=margin)))
        )
        name = f"`adaptive-mpc`, margin {100 * margin:g} %" + " (as designed)" * (
            margin == plan.tuning.margin
        )
        rows.append([name, pair(errors), over, pair(binding), ""])
        frontier.append((errors.sum(), np.log(over)))
    for probability in PROBABILITIES:
        asked = replace(other.asked, probability=probability)
        errors, over, binding = measure(DesignedController(replace(other, asked=asked)))
        alike = np.exp(np.interp(errors.sum(), *np.transpose(sorted(frontier))))
        name = f"`scenario-mpc`, probability {probability}" + " (default)" * (asked == other.asked)
        rows.append([name, pair(errors), over, pair(binding), f"{over / alike:.2f}"])
    return rows


def run(data: Path) -> list[Table]:
    logs, tables = engine_logs(MINUTES), task_tables(TASK)
    adaptive = designed(logs, tables)
    scenario, pi = (designed(logs, tables, kind, adaptive.model) for kind in ("scenario-mpc", "pi"))
    errors, over, binding = measure(pi)
    rows = [
        ["`pi`, which knows no limit", pair(errors), over, pair(binding), ""],
        *compare(adaptive, scenario),
    ]
    method = (
        f"The public envelope, with `p_cc` capped at {CAPS['p_cc']:g} bar and `r_of` at {CAPS['r_of']}, so that a "
        f"quarter of each one's set points lie beyond. `lumen-id design` on {MINUTES} minutes of noisy logs, and "
        f"{len(SEEDS)} unseen episodes of each of cases {CASES[0]} to {CASES[-1]}. Errors are from the set point or "
        "its cap, as p_cc / r_of. The last column compares with `adaptive-mpc` at the same summed error, "
        f"interpolated between its margins. A step of `scenario-mpc` takes {step_times(scenario)} µs (median, "
        "99.9th percentile, longest)."
    )
    header = ["Controller", "Error, %", "Time over a cap, %", "The same where each cap binds"]
    return [Table("Hedging", method, [*header, "Over that of `adaptive-mpc`"], rows)]
