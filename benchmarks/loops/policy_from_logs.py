"""A policy that knows no more than the model-free SAC of the topic `policies`: the sensors, and nothing else."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w

from benchmarks._cost import command
from benchmarks._table import Table
from benchmarks.loops._model_free import CASES
from benchmarks.loops._surrogate import STEPS
from benchmarks.loops.control import ERRORS, pair, task_tables
from benchmarks.loops.policies import EPISODES
from lumen_id.control import Briefing, Controller, Policy, load_policy
from lumen_id.engine import engine_task, simulate
from lumen_id.evaluation import evaluate
from lumen_id.evaluation._knowledge import TRAINING_SEED, as_logged

SEEDS, _RUN_STEPS = range(1), 1200


def _trained(seed: int) -> Policy:
    with TemporaryDirectory() as folder:
        logs = simulate("excitation", runs=STEPS // _RUN_STEPS, seed=TRAINING_SEED + seed)
        as_logged(logs).save(f"{folder}/logs.nc")
        Path(folder, "task.toml").write_text(tomli_w.dumps(task_tables(engine_task())))
        command(
            f"train-policy {folder}/logs.nc --task {folder}/task.toml --seed {seed} --out {folder}/policy.nc"
        )
        return load_policy(f"{folder}/policy.nc")


def _bare(policy: Policy, _: Briefing) -> Controller:
    return policy.controller(supervised=False)


def run(data: Path) -> list[Table]:
    policies = [_trained(seed) for seed in SEEDS]
    arms = {f"policy, seed {seed}": partial(_bare, own) for seed, own in zip(SEEDS, policies, strict=True)}
    episodes = evaluate(CASES, arms | {"its PI": policies[0].pi}, episodes=EPISODES).episodes
    rows = [
        [
            case,
            name,
            pair(own[ERRORS].mean()),
            pair([own[ERRORS].mean().sum()]),
            f"{own['violation_s'].mean():.2f}",
            f"{own['valve_travel'].mean():.1f}",
            int(own["shutdown"].sum()),
        ]
        for (case, name), own in episodes.groupby(["case", "controller"], sort=False)
    ]
    method = (
        f"`lumen-id train-policy` with defaults, from a task file and {STEPS:,} steps of noisy open-loop logs of the "
        "nominal engine. It has no logged health, no declared dead time, no supervisor and no flag. The episodes "
        "are those of [Policies](#policies), so compare it with the SAC's rows there. That SAC knows more in "
        "training: it has ten times the steps, meets the tested cases, and is rewarded on the true outputs."
    )
    header = ["Case", "Controller", "Error p_cc / r_of, %", "Their sum", "Over a limit, s", "Valve travel"]
    return [Table("With equal information", method, [*header, "Shutdowns"], rows)]
