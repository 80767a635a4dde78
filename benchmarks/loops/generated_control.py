"""`design` on generated plants, beside a PI that is tuned on each true plant."""

from pathlib import Path

import numpy as np

from benchmarks._table import Table
from benchmarks.loops._designing import designed
from benchmarks.loops._plants import RUNS, SAMPLES, SITUATIONS, Plant
from lumen_id.control import PI, TrackingEnv, run_episode, tune_pi
from lumen_id.evaluation import episode_metrics

SEEDS, EPISODES, TUNING_EPISODES = range(20, 40), 6, 4
GOAL, SWING = 0.7, 2.0  # of the PI's error, and the percent from which an oscillation counts
NAMES = {
    "nominal": "nominal",
    "shifted": "other parameters, a sample more dead time",
    "ageing": "ageing by 6 to 12 %",
    "component": "a component loses 15 %",
    "sensor": "a tracked sensor 10 % off",
    "stuck": "a stuck valve",
    "margins": "30 % more gain, 100 ms more dead time",
}


def measure(seed: int) -> np.ndarray:
    """By situation, for the design and then the PI: both outputs' mean errors, and the episodes that swing."""
    plant = Plant(seed)
    own, tuning = designed(plant.logs(), plant.task), plant.scenario("ageing")
    pi = PI(own.model, tuning.task, gains=tune_pi(own.model, tuning, episodes=TUNING_EPISODES))
    figures = np.zeros((len(SITUATIONS), 2, 3))
    for situation, rows in zip(SITUATIONS, figures, strict=True):
        env = TrackingEnv(plant.scenario(situation))
        for controller, row in zip((own, pi), rows, strict=True):
            for episode in range(EPISODES):
                found = episode_metrics(run_episode(env, controller, seed=episode), env.task)
                swings = found["oscillation"] > SWING or found["shutdown"]
                row += found["mape_y0"] / EPISODES, found["mape_y1"] / EPISODES, swings
    return figures


def run(_: Path) -> list[Table]:
    figures, rows = np.array([measure(seed) for seed in SEEDS]), []
    for name, own in zip(NAMES.values(), figures.swapaxes(0, 1), strict=True):
        errors, swings = own[:, :, :2], (own[:, :, 2] > 0).sum(axis=0)
        ratios = errors[:, 0].sum(axis=1) / errors[:, 1].sum(axis=1)
        medians = [" / ".join(f"{x:.2f}" for x in np.median(errors[:, k], axis=0)) for k in range(2)]
        growth = " / ".join(f"{x:.1f}" for x in (errors[:, 0] / figures[:, 0, 0, :2]).max(axis=0))
        spread = f"{np.median(ratios):.2f}, {ratios.max():.2f}"
        rows.append(
            [name, *medians, spread, int((ratios <= GOAL).sum()), growth, f"{swings[0]}, {swings[1]}"]
        )
    method = (
        f"`lumen-id design` with defaults, on {RUNS} noisy open-loop runs of {SAMPLES:,} samples from each of "
        f"{len(SEEDS)} plants with two commands and two to nine sensors. `benchmarks/loops/_plants.py` has their "
        "equations, which no model shares. The design was developed on other seeds. The PI has the same model, "
        f"and gains that are optimised on the true plant. Errors are in percent, over {EPISODES} episodes, "
        "as first / second output. The second has up to 3 % of noise. A plant swings if any episode oscillates "
        f"by {SWING:g} % for three cycles."
    )
    header = ["Situation", "Median error", "The PI's", "Summed error over the PI's: median, worst"]
    header += [f"Plants at {GOAL} or less", "Worst growth from nominal", "Plants that swing: design, PI"]
    return [Table("Designed controllers", method, header, rows)]
