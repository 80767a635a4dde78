"""Control of the built-in engine's public envelope, by controllers that `design` makes from noisy logs."""

import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks._table import Table
from benchmarks.loops._designing import designed
from lumen_id.control import DesignedController, Task, run_episode
from lumen_id.datasets import Runs
from lumen_id.engine import engine_task, make_env, simulate
from lumen_id.evaluation import Evaluation, evaluate
from lumen_id.evaluation._engine_knowledge import MINUTES
from lumen_id.evaluation._knowledge import TRAINING_SEED, as_logged
from lumen_id.reports._page import plot

EPISODES, LOG_MINUTES, LOG_CASES = 50, (1, 3, 8, 10, 60), (1, 2, 5)
OURS, ORACLE = "adaptive-mpc", "oracle-mpc"
ERRORS = ["mape_p_cc", "mape_r_of"]
FIGURE = Path(__file__).parents[2] / "docs" / "images" / "minutes.png"
SETUP = (
    f"Seeds 0 to {EPISODES - 1}, with full sensor noise. Nothing was tuned on them. Errors are in percent of "
    "the set point, on the true outputs, as p_cc / r_of. These are our engine's figures, not LUMEN's."
)


def run(data: Path) -> list[Table]:
    result = evaluate(range(1, 8), ["pi", "mpc", OURS, ORACLE], episodes=EPISODES, envelope="public")
    return [errors(result, "public"), _quality(result), _losses(result), _worth(result), _minutes(result)]


def _ordinary(result: Evaluation, case: int, controller: str) -> pd.DataFrame:
    rows = result.episodes
    return rows[(rows["case"] == case) & (rows["controller"] == controller) & (rows["kind"] == "ordinary")]


def pair(values: object) -> str:
    return " / ".join(f"{value:.2f}" for value in np.asarray(values))


def settling(rows: pd.DataFrame) -> np.ndarray:
    return np.concatenate(rows["settling_s"].tolist())


def breaches(rows: pd.DataFrame) -> str:
    return f"{(rows['violation_s'] > 0).sum()}, {rows['violation_s'].max():.2f} s"


def errors(result: Evaluation, envelope: str) -> Table:
    arms, rows = result.episodes["controller"].unique().tolist(), []
    for case in range(1, 8):
        means = {arm: _ordinary(result, case, arm)[ERRORS].mean() for arm in arms}
        ratios = means[OURS] / means["pi"], means[OURS] / means[ORACLE]
        rows.append([case, len(_ordinary(result, case, OURS)), *map(pair, [*means.values(), *ratios])])
    method = (
        f"`lumen-id evaluate`, whose controllers are designed with defaults from {MINUTES} minutes of noisy "
        f"open-loop logs. {SETUP} In case 1 the MPCs and the oracle know the profile. Episodes with a stuck valve "
        "or a set point out of reach are left out."
    )
    header = ["Case", "Episodes", *arms, f"{OURS} over pi", "Over the oracle"]
    return Table(f"Tracking error on the {envelope} envelope", method, header, rows)


def _quality(result: Evaluation) -> Table:
    rows = []
    for case in range(1, 8):
        ours, _, pi = arms = [_ordinary(result, case, arm) for arm in (OURS, ORACLE, "pi")]
        rows.append(
            [
                case,
                pair(ours[[f"settled_{name}" for name in ERRORS]].mean()),
                breaches(ours),
                float(ours["oscillation"].max()),
                float(ours["valve_travel"].mean() / pi["valve_travel"].mean()),
                ", ".join(f"{100 * np.mean(settling(own) < 1):.0f}" for own in arms),
                ", ".join(f"{100 * np.mean(own['recovery_s'] <= 2):.0f}" for own in arms) if case > 5 else "",
            ]
        )
    header = ["Case", "Settled error", "Episodes over a limit, longest", "Largest oscillation (%)"]
    header += [
        "Travel over the PI's",
        "Steps settled in 1 s (%): adaptive, oracle, PI",
        "Back within 2 % in 2 s (%), likewise",
    ]
    return Table(f"`{OURS}` in detail", "The same episodes. control.md defines the figures.", header, rows)


def _losses(result: Evaluation) -> Table:
    rows = []
    episodes = result.episodes
    for (case, kind), part in episodes[episodes["kind"] != "ordinary"].groupby(["case", "kind"]):
        ours, oracle, pi = (part[part["controller"] == arm].set_index("seed") for arm in (OURS, ORACLE, "pi"))
        holdable, delays = oracle["violation_s"] == 0, ours["flag_delay_s"].dropna()
        rows.append(
            [case, kind, f"{100 * len(ours) / EPISODES:.0f}"]
            + [pair(own[ERRORS].mean()) for own in (pi, ours, oracle)]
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
    steps = {("mpc", OURS): "adapting", (OURS, ORACLE): "knowing"}
    rows = []
    for name, cases in {"1 to 3": (1, 2, 3), "4": (4,), "5": (5,), "6 and 7": (6, 7)}.items():
        part = replace(result, episodes=result.episodes[result.episodes["case"].isin(cases)])
        for _, after, before, mean, tail in part.difference_table(kind="ordinary", pooled=True)[1]:
            if (before, after) in steps:
                rows.append([name, f"{steps[before, after]}: {after} less {before}", mean, tail])
    method = "Paired differences in the summed error on the public envelope, in points, with 95 % intervals."
    return Table(
        "What adapting and knowing are worth",
        method,
        ["Cases", "Step", "Mean", "90th percentile"],
        rows,
    )


def engine_logs(minutes: int) -> Runs:
    return as_logged(simulate("excitation", runs=minutes, envelope="public", seed=TRAINING_SEED))


def task_tables(task: Task) -> dict[str, dict[str, list[float]]]:
    """What a user would write in the task's file."""
    ranges = np.transpose([task.references.low, task.references.high]).tolist()
    return {
        "commands": {command.name: [command.low, command.high] for command in task.commands},
        "track": dict(zip(task.tracked, ranges, strict=True)),
        "limits": {limit.name: [limit.low, limit.high] for limit in task.enforced},
    }


def _minutes(result: Evaluation) -> Table:
    """It also draws the figure."""
    task, found = engine_task(envelope="public"), {MINUTES: (result, "", "")}
    for minutes in LOG_MINUTES:
        logs, tables = engine_logs(minutes), task_tables(task)
        start, controller = time.process_time(), designed(logs, tables)
        seconds = time.process_time() - start
        with TemporaryDirectory() as folder:
            controller.save(path := Path(folder, "controller.nc"))
            own = evaluate(LOG_CASES, {OURS: path}, episodes=EPISODES, envelope="public")
        found[minutes] = own, f"{seconds:.0f}", step_times(controller)
    means = {
        m: np.array([_ordinary(found[m][0], case, OURS)[ERRORS].mean() for case in LOG_CASES])
        for m in sorted(found)
    }
    with plot(FIGURE, 1, 2, row_height=2.8) as axes:
        for j, (axis, name) in enumerate(zip(axes[0], task.tracked, strict=True)):
            for k, case in enumerate(LOG_CASES):
                axis.loglog(list(means), [own[k, j] for own in means.values()], "o-", label=f"case {case}")
                axis.axhline(_ordinary(result, case, "pi")[ERRORS[j]].mean(), color=f"C{k}", linestyle=":")
            axis.set(
                xlabel="minutes of logs",
                ylabel=f"{name} error, %",
                xticks=list(means),
                xticklabels=list(means),
            )
            axis.yaxis.set_major_formatter("{x:g}")
            axis.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
        axes[0, 0].legend()
    rows = [
        [m, *map(pair, own), f"{(own / means[MINUTES]).max():.2f}", *found[m][1:]] for m, own in means.items()
    ]
    method = (
        f"`lumen-id design` with defaults on one set of noisy logs, cut to each length, and then `{OURS}` on "
        "the same episodes. Times are CPU times. Steps include the monitor, and are those of 20 episodes of "
        "case 7 with their first samples. The dotted lines are the PI's.\n\n"
        f"![Error against minutes of logs](images/{FIGURE.name})"
    )
    header = [
        "Minutes",
        *(f"Case {case}" for case in LOG_CASES),
        f"Worst over {MINUTES} minutes",
        "Design, s",
    ]
    return Table(
        "Error against minutes of logs", method, [*header, "Step: median, 99.9 %, longest, µs"], rows
    )


def step_times(controller: DesignedController) -> str:
    times, env = timed(controller, "step"), make_env(7, envelope="public")
    for seed in range(20):
        run_episode(env, controller, seed=seed)
    return ", ".join(f"{1e6 * value:.0f}" for value in np.quantile(times, [0.5, 0.999, 1]))


def timed(owner: object, method: str) -> list[float]:
    """The list that will hold the duration of each call of a method."""
    times, original = [], getattr(owner, method)

    def wrapper(*arguments: object, **options: object) -> object:
        start = time.thread_time()
        result = original(*arguments, **options)
        times.append(time.thread_time() - start)
        return result

    setattr(owner, method, wrapper)
    return times
