"""The gas-generator engine's start-up: our MPC and policy against a tuned PID, TD3 and hindsight.

The PID, the policies and the optima in hindsight are kept where the topic `policies` keeps its own.
Delete one to make it again.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks._table import Table
from benchmarks.loops import _hindsight, _pid, _td3
from benchmarks.loops.policies import policy_folder
from lumen_id.control import Controller, Mpc, Policy, Reward, load_policy, run_episode, train_policy
from lumen_id.engine import START_FAULTS, make_start_up_env, start_up_task
from lumen_id.engine._gas_generator._sequence import HAND_OVER
from lumen_id.engine._gas_generator._signals import DT
from lumen_id.evaluation import OracleMpc, episode_metrics, start_up_briefing
from lumen_id.evaluation._start_up_knowledge import CLOSED_LOOP, OPEN_LOOP

EPISODES, SEEDS = 50, range(2)
_REWARD = Reward(sharpness=4, shutdown=50)
_TASK, _PID = start_up_task(), "tuned PID"
_STEPS = (OPEN_LOOP + CLOSED_LOOP) * round((HAND_OVER + _TASK.duration) / DT)


def _kept(name: str, train: Callable[[], Policy]) -> Policy:
    if not (path := policy_folder() / f"start-up-{name}.nc").exists():
        start, policy = time.process_time(), train()
        replace(policy, summary=policy.summary | {"seconds": time.process_time() - start}).save(path)
    return load_policy(path)


def _tuned_pid() -> Controller:
    if not (path := policy_folder() / "start-up-pid.npz").exists():
        pairing, settings = _pid.tune()
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, pairing=pairing, settings=settings)
    with np.load(path) as stored:
        return _pid.Pid(_TASK, tuple(stored["pairing"]), stored["settings"])


def _figures(runs: Iterable[xr.Dataset]) -> pd.DataFrame:
    table = pd.DataFrame([episode_metrics(run, _TASK) for run in runs])
    return table.assign(error=sum(table[f"mape_{output}"] for output in _TASK.tracked))


def _in_hindsight() -> pd.DataFrame:
    """Each episode's better optimum, of those from the PID's commands and from the oracle's."""
    if not (path := policy_folder() / "start-up-hindsight.csv").exists():
        env = make_start_up_env()
        first, second = (
            _figures(
                _hindsight.best_run(env, seed, run_episode(env, arm, seed=seed)) for seed in range(EPISODES)
            )
            for arm in (_tuned_pid(), OracleMpc(env, _TASK))
        )
        first.where(first["error"] < second["error"], second, axis=0).to_csv(path)
    return pd.read_csv(path)


def _row(name: str, steps: object, own: pd.DataFrame, pid: pd.DataFrame) -> list[object]:
    ratio = own["error"].mean() / pid["error"].mean()
    half = 1.96 * (own["error"] - ratio * pid["error"]).sem() / pid["error"].mean()
    return [
        name,
        steps,
        " / ".join(f"{own[f'mape_{output}'].mean():.2f}" for output in _TASK.tracked),
        "1" if name == _PID else f"{ratio:.3f} ± {half:.3f}",
        f"{own['iae_p_cc'].mean() / pid['iae_p_cc'].mean():.2f}",
        f"{sum(own[f'settled_mape_{output}'].mean() for output in _TASK.tracked):.2f}",
        f"{own['valve_travel'].mean():.1f}",
        f"{own['violation_s'].mean():.2f}",
        int(own["shutdown"].sum()),
    ]


def run(data: Path) -> list[Table]:
    told, env, steps = start_up_briefing(), make_start_up_env(), f"{_STEPS:,}"
    train = partial(train_policy, told.model, _TASK, starts=told.knowledge.open_loop_logs())
    ours = [_kept(f"ours-{seed}", partial(train, seed=seed)) for seed in SEEDS]
    td3 = _kept("td3", partial(_td3.train, _REWARD))
    arms = {
        _PID: ("any number", _tuned_pid()),
        "`pi`": (steps, told.controller("pi")),
        "TD3": (f"{_td3.STEPS:,}", td3.controller()),
        "`mpc`": (steps, told.controller("mpc")),
        "`Mpc` with default settings": (steps, Mpc(told.model, _TASK)),
        **{
            f"our policy, seed {seed}": (steps, own.controller())
            for seed, own in zip(SEEDS, ours, strict=True)
        },
        "`oracle-mpc`": ("", OracleMpc(env, _TASK, settings=told.knowledge.oracle_settings)),
    }
    tables = {
        name: _figures(run_episode(env, arm, seed=seed) for seed in range(EPISODES))
        for name, (_, arm) in arms.items()
    }
    tables["`hindsight`"] = _in_hindsight()
    rows = [_row(name, arms.get(name, ("",))[0], table, tables[_PID]) for name, table in tables.items()]
    minutes = np.mean([own.summary["seconds"] for own in ours]) / 60
    td3_minutes = td3.summary["seconds"] / 60
    method = (
        f"The [gas-generator engine](gas-generator.md) (not a real one), on {EPISODES} unseen start-ups. "
        "The integral error sums the three relative errors over the 4 s from the hand-over. Intervals are "
        f"95 %, paired by episode. Our steps are {OPEN_LOOP + CLOSED_LOOP} start-ups from rest, the "
        "sequencer's part included, for one model. Our policies take the defaults of `train_policy` with "
        f"`starts`, run under their supervisor, and took {minutes:.1f} minutes of CPU each. How our "
        "controllers take over a plant in motion was designed with other start-ups of this engine in "
        "view. The PID has three loops, with a bias that follows the set point. Differential evolution "
        "chose its pairing and 18 settings on the engine itself, for this error. "
        "TD3 is stable-baselines3's, with one seed, a gradient step for each engine step, two layers "
        f"of 128 and a reward sharpness of {_REWARD.sharpness:g}. It took {td3_minutes:.0f} minutes. It "
        "sees every sensor and moves the valves by rates, since with absolute actions it had not beaten "
        "constant openings after 40,000 steps. `hindsight` optimises each episode's commands on the true "
        "engine, without noise or limits. It is the better of two local optima, and shows how much of the "
        "error is the rise itself. The paper's TD3 had 0.82 of its PID's error in `p_cc`, on another "
        "engine."
    )
    header = ["Controller", "Engine steps", "Error p_cc / r_of / r_gg, %", "Integral error over the PID's"]
    header += ["The same, p_cc alone", "Summed error in the last 2 s, %", "Valve travel", "Over a limit, s"]
    header += ["Shutdowns"]
    faulty = make_start_up_env(faults=START_FAULTS)
    del arms["`oracle-mpc`"]
    tables = {
        name: _figures(run_episode(faulty, arm, seed=seed) for seed in range(EPISODES))
        for name, (_, arm) in arms.items()
    }
    return [
        Table("From ignition to a set point", method, header, rows),
        Table(
            "With a fault of the start",
            "The same controllers and episodes, each with a late ignition, a slow valve or a weak starter. None of "
            "them has met such a fault before.",
            header,
            [_row(name, arms[name][0], table, tables[_PID]) for name, table in tables.items()],
        ),
    ]
