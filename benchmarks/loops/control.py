"""Closed-loop control of the built-in engine, and the MPC's step against CasADi with IPOPT.

The first run also fits three models, which takes several minutes more.
"""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks._table import Table
from benchmarks.loops._ipopt import IpoptPlanner
from lumen_id.control import AdaptiveMpc, Briefing, Controller, Mpc, TrackingEnv, run_episode
from lumen_id.diagnosis import Monitor
from lumen_id.engine import make_env
from lumen_id.evaluation import Evaluation, OracleMpc, engine_briefing, episode_metrics, evaluate

EPISODES = 50
OURS, ORACLE, UNTUNED = "adaptive-mpc", "oracle-mpc", "mpc, untuned filter"
ERRORS = ["mape_p_cc", "mape_r_of"]
SETUP = (
    f"Seeds 0 to {EPISODES - 1}, with full sensor noise. Nothing was tuned on them. Errors are in percent of "
    "the set point, on the true outputs, as p_cc / r_of. These are our engine's figures, not LUMEN's."
)


def run(data: Path) -> list[Table]:
    common = ["pi", {UNTUNED: untuned_mpc}, "mpc", OURS]
    arms = {"public": [*common, "scenario-mpc", ORACLE], "full": [*common, ORACLE]}
    results = {
        name: evaluate(range(1, 8), own, episodes=EPISODES, envelope=name) for name, own in arms.items()
    }
    public = results["public"]
    return [
        _errors(results),
        _quality(public),
        _ratios(results),
        _losses(results),
        _worth(public),
        _floors(),
        _five_valves(),
        _against_ipopt(),
        _speed(),
    ]


def untuned_mpc(briefing: Briefing) -> Mpc:
    """Its filter has the noise levels that follow from the fit alone."""
    return Mpc(briefing.model, briefing.task, settings=briefing.settings)


def _ordinary(result: Evaluation, case: int, controller: str) -> pd.DataFrame:
    rows = result.episodes
    return rows[(rows["case"] == case) & (rows["controller"] == controller) & (rows["kind"] == "ordinary")]


def _pair(values: object) -> str:
    return " / ".join(f"{value:.2f}" for value in np.asarray(values))


def _settling(rows: pd.DataFrame) -> np.ndarray:
    return np.concatenate(rows["settling_s"].tolist())


def _breaches(rows: pd.DataFrame) -> str:
    return f"{(rows['violation_s'] > 0).sum()}, {rows['violation_s'].max():.2f} s"


def _errors(results: dict[str, Evaluation]) -> Table:
    arms = results["public"].episodes["controller"].unique().tolist()
    rows = [
        [envelope, case, len(_ordinary(result, case, OURS))]
        + [_pair(own[ERRORS].mean()) if len(own := _ordinary(result, case, arm)) else "" for arm in arms]
        for envelope, result in results.items()
        for case in range(1, 8)
    ]
    method = (
        f"{SETUP} Each filter's noise levels are tuned on training episodes, unless its column says otherwise. "
        "Episodes with a stuck valve or a set point out of reach are scored further down."
    )
    return Table("Tracking error", method, ["Envelope", "Case", "Episodes", *arms], rows)


def _quality(result: Evaluation) -> Table:
    rows = []
    for case in range(1, 8):
        ours, _, pi = arms = [_ordinary(result, case, arm) for arm in (OURS, ORACLE, "pi")]
        rows.append(
            [
                case,
                _pair(ours[[f"settled_{name}" for name in ERRORS]].mean()),
                _breaches(ours),
                float(ours["oscillation"].max()),
                float(ours["valve_travel"].mean() / pi["valve_travel"].mean()),
                ", ".join(f"{100 * np.mean(_settling(own) < 1):.0f}" for own in arms),
                ", ".join(f"{100 * np.mean(own['recovery_s'] <= 2):.0f}" for own in arms) if case > 5 else "",
            ]
        )
    header = ["Case", "Settled error", "Episodes over a limit, longest", "Largest oscillation (%)"]
    header += [
        "Travel over the PI's",
        "Steps settled in 1 s (%): adaptive, oracle, PI",
        "Back within 2 % in 2 s (%), likewise",
    ]
    return Table(
        f"`{OURS}` on the public envelope", "The same episodes. control.md defines the figures.", header, rows
    )


def _ratios(results: dict[str, Evaluation]) -> Table:
    rows = []
    for envelope, result in results.items():
        for case in range(1, 8):
            ours, pi, untuned, fixed, oracle = (
                _ordinary(result, case, arm)[ERRORS].mean() for arm in (OURS, "pi", UNTUNED, "mpc", ORACLE)
            )
            sums = [f"{ours.sum() / other.sum():.2f}" for other in (untuned, fixed)]
            rows.append([envelope, case, _pair(ours / pi), _pair(oracle / pi), *sums, _pair(ours / oracle)])
    header = [
        "Envelope",
        "Case",
        "Over `pi`",
        "Oracle over `pi`",
        "Sum over `mpc`, untuned filter",
        "Sum over `mpc`",
        "Over oracle",
    ]
    return Table(f"The error of `{OURS}` over that of the others", "The same episodes.", header, rows)


def _losses(results: dict[str, Evaluation]) -> Table:
    rows = []
    for envelope, result in results.items():
        episodes = result.episodes
        for (case, kind), part in episodes[episodes["kind"] != "ordinary"].groupby(["case", "kind"]):
            ours, oracle, pi = (
                part[part["controller"] == arm].set_index("seed") for arm in (OURS, ORACLE, "pi")
            )
            holdable, delays = oracle["violation_s"] == 0, ours["flag_delay_s"].dropna()
            rows.append(
                [envelope, case, kind, f"{100 * len(ours) / EPISODES:.0f}"]
                + [_pair(own[ERRORS].mean()) for own in (pi, ours, oracle)]
                + [f"{(ours['violation_s'][holdable] == 0).sum()} of {holdable.sum()}"]
                + [f"{np.max(ours['violation_s'][holdable].to_numpy(), initial=0):.2f}"]
                + [f"{(delays <= 1).sum()} of {len(delays)}"]
            )
    method = (
        f"The last three columns are for `{OURS}`: the episodes in which it keeps every limit, of those in "
        "which the oracle does; its longest time over a limit in those; and how often its flag is up within "
        "1 s of the oracle's first losing a set point."
    )
    header = [
        "Envelope",
        "Case",
        "Kind",
        "Share (%)",
        "pi",
        OURS,
        ORACLE,
        "Limits kept",
        "Longest (s)",
        "Flag in 1 s",
    ]
    return Table("Stuck valves and set points out of reach", method, header, rows)


def _worth(result: Evaluation) -> Table:
    steps = {("mpc", OURS): "adapting", (OURS, "scenario-mpc"): "hedging", (OURS, ORACLE): "knowing"}
    rows = []
    for name, cases in {"1 to 3": (1, 2, 3), "4": (4,), "5": (5,), "6 and 7": (6, 7)}.items():
        part = replace(result, episodes=result.episodes[result.episodes["case"].isin(cases)])
        for _, after, before, mean, tail in part.difference_table(kind="ordinary", pooled=True)[1]:
            if (before, after) in steps:
                rows.append([name, f"{steps[before, after]}: {after} less {before}", mean, tail])
    method = "Paired differences in the summed error on the public envelope, in points, with 95 % intervals."
    return Table(
        "What adapting, hedging and knowing are worth",
        method,
        ["Cases", "Step", "Mean", "90th percentile"],
        rows,
    )


def _floors() -> Table:
    briefing, rows = engine_briefing(envelope="public"), []

    def add(label: str, env: TrackingEnv, controller: Controller) -> None:
        runs = (run_episode(env, controller, seed=seed) for seed in range(10))
        rows.append(
            [label, _pair(pd.DataFrame(episode_metrics(run, env.task) for run in runs)[ERRORS].mean())]
        )

    env = make_env(1, envelope="public")
    for weight in (1.0, 0.4, 0.1, 0.03):
        settings = replace(briefing.settings, weights={"r_of": weight})
        add(f"Case 1, oracle, weight {weight:g} on r_of", env, OracleMpc(env, env.task, settings=settings))
    controller = AdaptiveMpc(briefing.diagnoser, briefing.task, settings=briefing.settings)
    for label, noise in (("full", 1.0), ("a tenth of the", 0.1)):
        add(f"Case 2, {OURS}, {label} noise", env := make_env(2, envelope="public", noise=noise), controller)
    add("Case 2, oracle", env, OracleMpc(env, env.task, settings=briefing.settings))
    method = (
        "Ten episodes on the public envelope. The fuel shaft is slow, so the pressure can follow a step sooner "
        "only at the mixture ratio's cost. The oracle reads no sensor, while that of r_of has 3 % noise."
    )
    return Table("What bounds the error", method, ["Setting", "Error"], rows)


def fixed_opening_mpc(briefing: Briefing) -> Mpc:
    """Its target stays as near the envelope's typical openings as set points and limits allow."""
    task = replace(briefing.task, minimise=None)
    controller = Mpc(briefing.model, task, settings=briefing.settings, noise=briefing.noise)
    typical = make_env(valves=5).scenario.ports.commands.array("nominal")
    controller.planner.problem.objective.training_commands[:] = typical[:, None]
    return controller


def _five_valves() -> Table:
    arms = ["mpc", {"mpc, fixed-opening target": fixed_opening_mpc}, OURS, ORACLE]
    episodes = evaluate(2, arms, episodes=EPISODES, valves=5).episodes
    rows: list[list[object]] = []
    for label, own in episodes.groupby("controller", sort=False):
        times, vented = _settling(own), float(own["total_m_vent"].mean())
        settling = f"{100 * np.mean(times < 1.5):.0f} %, {times.mean():.2f} s, {times.max():.2f} s"
        rows.append([label, _pair(own[ERRORS].mean()), settling, _breaches(own), vented])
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


def _against_ipopt() -> Table:
    briefing, env = engine_briefing(envelope="public"), make_env(2, envelope="public")
    rows: list[list] = []
    for name, hessian in (
        ("lumen_id", None),
        ("IPOPT, exact Hessian", "exact"),
        ("IPOPT, Gauss-Newton", "gauss-newton"),
    ):
        controller, cost = Mpc(briefing.model, briefing.task, settings=briefing.settings), 0.0
        if hessian:
            controller.planner = IpoptPlanner(briefing.model, briefing.task, briefing.settings, hessian)
        planner = controller.planner
        times = planner.times if hessian else _timed(planner, "step")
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
        "`mpc` on ten episodes of case 2. IPOPT solves the same horizon problem, warm-started, to a "
        "tolerance of 1e-5, and only its own call is timed. Ours is the whole optimisation, with the target "
        "selector. The cost is the MPC's own, summed along the true closed loop."
    )
    return Table(
        "One MPC step", method, ["Solver", "Median CPU time (µs)", "Times ours", "Closed-loop cost (%)"], rows
    )


def _timed(owner: object, method: str) -> list[float]:
    """The list that will hold the duration of each call of a method."""
    times, original = [], getattr(owner, method)

    def wrapper(*arguments: object) -> object:
        start = time.thread_time()
        result = original(*arguments)
        times.append(time.thread_time() - start)
        return result

    setattr(owner, method, wrapper)
    return times


def _speed() -> Table:
    briefing, env = engine_briefing(envelope="public"), make_env(7, envelope="public")
    controller, times = AdaptiveMpc(briefing.diagnoser, briefing.task, settings=briefing.settings), []
    monitor = Monitor(briefing.diagnoser, feedback=True)
    for seed in range(21):
        (observation, info), ended = env.reset(seed=seed), False
        monitor.reset()
        controller.reset(info["commands"])
        while not ended:
            start = time.perf_counter()
            context = monitor.step(info["commands"], observation[:-2])
            commands = controller.step(observation[:-2], observation[-2:], context)
            times += [1e6 * (time.perf_counter() - start)] * (seed > 0)
            observation, _, *ends, info = env.step(commands)
            ended = any(ends)
    rows = [
        ["Monitor and adaptive MPC, median (µs)", float(np.median(times))],
        ["The same, 99.9th percentile (µs)", float(np.quantile(times, 0.999))],
        ["The same, slowest step (µs)", max(times)],
    ]
    return Table(
        "Speed", "Steps are timed over 20 episodes of case 7, first samples included.", ["", "Value"], rows
    )
