"""The MPC's step against a compiled real-time iteration in CasADi."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks._table import Table
from benchmarks.loops._casadi_rti import COMPILER, CasadiPlanner
from benchmarks.loops.control import timed
from lumen_id.control import Mpc, run_episode
from lumen_id.engine import make_env
from lumen_id.evaluation import engine_briefing


def run(data: Path) -> list[Table]:
    briefing, env = engine_briefing(envelope="public"), make_env(2, envelope="public")
    rows: list[list] = []
    for name, peer in (("lumen_id", False), ("CasADi, generated C", True)):
        controller, cost = Mpc(briefing.model, briefing.task, settings=briefing.settings), 0.0
        if peer:
            with TemporaryDirectory() as folder:
                controller.planner = CasadiPlanner(
                    briefing.model, briefing.task, briefing.settings, Path(folder)
                )
        planner = controller.planner
        times = planner.times if peer else timed(planner, "step")
        for seed in range(10):
            log = run_episode(env, controller, seed=seed)
            errors = np.column_stack([log[f"{name}_true"] - log[f"{name}_ref"] for name in env.task.tracked])
            moves = (
                np.diff(np.column_stack([log[name] for name in env.task.command_names]), axis=0)
                / planner.problem.moves.span
            )
            cost += np.sum(
                errors**2 * planner.problem.objective.weights
            ) + planner.problem.moves.weight * np.sum(moves**2)
        rows.append([name, 1e6 * float(np.median(times)), float(cost)])
    rows = [
        [name, step, step / rows[0][1], f"{100 * (cost / rows[0][2] - 1):+.2f}"] for name, step, cost in rows
    ]
    method = (
        f"`Mpc` on ten episodes of case 2, with a model of order {briefing.model.order} and {planner.steps} "
        "predicted samples. The peer takes one Gauss-Newton step on the same condensed problem, with an exact "
        f"Jacobian at each sample, built by `{COMPILER}`. Only its C and its call of DAQP are timed. Ours is the "
        "whole optimisation, with the target selector. The cost is the MPC's own, summed along the true closed "
        "loop. acados is left out, since PyPI does not have it."
    )
    header = ["Solver", "Median CPU time (µs)", "Times ours", "Closed-loop cost (%)"]
    return [Table("One MPC step", method, header, rows)]
