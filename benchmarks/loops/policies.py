"""A policy from a surrogate against a model-free SAC with ten times the engine steps.

Trained policies are kept in the folder that LUMEN_ID_POLICIES names, or else in the user's cache folder.
Delete one to train it again. Ours take minutes each. The baseline takes minutes on a GPU, and hours without.
"""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import platformdirs
import torch

from benchmarks._table import Table
from benchmarks.loops import _model_free, _sac, _surrogate
from benchmarks.loops._model_free import CASES, Setting
from lumen_id.control import Briefing, Controller, Policy, load_policy, train_policy
from lumen_id.diagnosis import Diagnoser
from lumen_id.engine import engine_task
from lumen_id.evaluation import evaluate

SEEDS, EPISODES = range(3), 50
BASELINE = Setting("rate", stack=8, discount=0.95)
_TRIED = "six settings (rate or absolute actions, 4 or 8 samples, discounts of 0.9 to 0.98)"
OURS, SAC = "ours", "model-free SAC"


def _noted(policy: Policy, device: str, seconds: float) -> Policy:
    where = "one CPU core" if device == "cpu" else torch.cuda.get_device_name()
    return replace(policy, summary=policy.summary | {"device": where, "seconds": seconds})


def train_ours(diagnoser: Diagnoser, seed: int, device: str = "cpu") -> Policy:
    """With every default. On the CPU the time is that of the one core which it uses."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    start = clock()
    policy = train_policy(diagnoser, engine_task(), seed=seed, device=device)
    return _noted(policy, device, clock() - start)


def policy_folder() -> Path:
    return Path(os.environ.get("LUMEN_ID_POLICIES") or platformdirs.user_cache_path("lumen_id") / "policies")


def _policies() -> dict[tuple[str, int], Policy]:
    folder = policy_folder()
    paths = {
        (kind, seed): folder / f"{name}-{seed}.nc"
        for kind, name in ((OURS, "ours"), (SAC, "sac"))
        for seed in SEEDS
    }
    for seed in SEEDS:
        if not paths[OURS, seed].exists():
            train_ours(_surrogate.calibrate(_surrogate.fit_surrogate(seed), seed), seed).save(
                paths[OURS, seed]
            )
    if missing := [seed for seed in SEEDS if not paths[SAC, seed].exists()]:
        device, start = "cuda" if torch.cuda.is_available() else "cpu", time.perf_counter()
        for seed, policy in zip(
            missing, _model_free.train([(BASELINE, seed) for seed in missing], device), strict=True
        ):
            _noted(policy, device, time.perf_counter() - start).save(paths[SAC, seed])
    return {key: load_policy(path) for key, path in paths.items()}


def _controller(policy: Policy, briefing: Briefing) -> Controller:
    return policy.controller()


def _episodes(policies: dict[tuple[str, int], Policy]) -> pd.DataFrame:
    controllers = {f"{kind}:{seed}": partial(_controller, own) for (kind, seed), own in policies.items()}
    rows = evaluate(CASES, controllers, episodes=EPISODES).episodes
    rows[["method", "training"]] = rows["controller"].str.split(":", expand=True)
    return rows.assign(error=rows["mape_p_cc"] + rows["mape_r_of"])


def run(data: Path) -> list[Table]:
    policies = _policies()
    episodes, rows = _episodes(policies), []
    for case, own in episodes.groupby("case"):
        baseline = own[own["method"] == SAC].groupby("seed")["error"].mean()
        for name in (OURS, SAC):
            part = own[own["method"] == name]
            change = part.groupby("seed")["error"].mean() - baseline
            rows.append(
                [
                    case,
                    name,
                    f"{part['mape_p_cc'].mean():.2f} / {part['mape_r_of'].mean():.2f}",
                    ", ".join(f"{error:.2f}" for error in part.groupby("training")["error"].mean()),
                    "" if name == SAC else f"{change.mean():+.2f} ± {1.96 * change.sem():.2f}",
                    f"{part['violation_s'].mean():.2f}",
                    f"{part['valve_travel'].mean():.1f}",
                    int(part["shutdown"].sum()),
                ]
            )
    header = [
        "Case",
        "Policy",
        "Error p_cc / r_of, %",
        "Their sum, by seed",
        "Sum less SAC's",
        "Over a limit, s",
    ]
    method = (
        f"The built-in engine (not LUMEN), `full` envelope, {EPISODES} unseen episodes a case, three seeds "
        "each. Stuck valves are included. Intervals are 95 %, paired by episode. Each of our seeds has its "
        f"own {_surrogate.STEPS:,} engine steps: {_surrogate.HEALTH_RUNS} runs of the health campaign, with "
        f"health logged and the nominal dead times declared, for the model, and {_surrogate.SERVICE_RUNS} "
        "episodes of case 3 for the diagnoser. It then takes the defaults of `train_policy`, runs under "
        f"its supervisor, and its monitor gets case 6's flag. The SAC has {_model_free.STEPS:,} engine "
        "steps, drawn evenly from these five cases and rewarded on the true outputs, and a gradient step "
        "for each. It sees all sensors and the same set-point and error inputs as ours, but no flag. It "
        f"has {BASELINE.action} actions, stacks {BASELINE.stack} samples, and has a discount of "
        f"{BASELINE.discount}, two layers of {_sac.HIDDEN[0]}, batches of {_sac.BATCH}, automatic entropy "
        f"and a rate that falls from {_sac.LEARNING_RATE:g}. That was the best, on other episodes, of "
        f"{_TRIED}. A test holds its update equal to that of stable-baselines3."
    )
    training = [
        [
            kind,
            seed,
            _surrogate.STEPS if kind == OURS else _model_free.STEPS,
            own.summary["device"],
            own.summary["seconds"] / 60,
        ]
        for (kind, seed), own in policies.items()
    ]
    return [
        Table("With more information than the SAC", method, [*header, "Valve travel", "Shutdowns"], rows),
        Table(
            "Training",
            "Our time includes the tuning of the PI and the capability monitor, but not the fit. On the "
            "CPU it is processor time. On a GPU it is wall time, with other learners running beside it.",
            ["Policy", "Seed", "Engine steps", "Networks trained on", "Minutes"],
            training,
        ),
    ]
