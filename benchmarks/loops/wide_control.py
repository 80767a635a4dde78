"""Closed-loop control of the built-in engine on the full envelope, and with five valves."""

from pathlib import Path

import numpy as np

from benchmarks._table import Table
from benchmarks.loops.control import EPISODES, ERRORS, ORACLE, OURS, SETUP, breaches, errors, pair, settling
from lumen_id.evaluation import evaluate


def run(data: Path) -> list[Table]:
    return [errors(evaluate(range(1, 8), ["pi", OURS, ORACLE], episodes=EPISODES), "full"), _five_valves()]


def _five_valves() -> Table:
    arms = [OURS, ORACLE]
    episodes = evaluate(2, arms, episodes=EPISODES, valves=5).episodes
    rows: list[list[object]] = []
    for label, own in episodes.groupby("controller", sort=False):
        times, vented = settling(own), float(own["total_m_vent"].mean())
        settled = f"{100 * np.mean(times < 1.5):.0f} %, {times.mean():.2f} s, {times.max():.2f} s"
        rows.append([label, pair(own[ERRORS].mean()), settled, breaches(own), vented])
    rows.append(
        [
            "DLR's MPC, on its own model and profile",
            "1.4 / 0.6",
            "-, 1.5 s, 3.0 s",
            "coolant flow, 22 steps",
            "",
        ]
    )
    method = f"Case 2 with five valves, 35 to 80 bar and all limits. {SETUP} DLR's row is second-hand."
    header = [
        "Controller",
        "Error",
        "Settling: under 1.5 s, mean, longest",
        "Episodes over a limit, longest",
        "Vented (kg)",
    ]
    return Table("DLR's five-valve task", method, header, rows)
