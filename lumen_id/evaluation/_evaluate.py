"""`evaluate`: every controller on the same episodes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lumen_id._arguments import as_seed, listed, whole_number
from lumen_id._controllers import ORACLE
from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id._progress import log, with_progress
from lumen_id._workers import Workers, as_workers
from lumen_id.control import DesignedController, run_episode
from lumen_id.control.internal import MAX_EPISODES
from lumen_id.engine import make_env, make_start_up_env
from lumen_id.engine.internal import PLANTS
from lumen_id.evaluation._controllers import Choice, Choices, make_controller, name_controllers
from lumen_id.evaluation._engine_knowledge import EngineKnowledge
from lumen_id.evaluation._fmu_knowledge import FmuKnowledge
from lumen_id.evaluation._foreign import ForeignKnowledge, ForeignPlant
from lumen_id.evaluation._knowledge import TRAINING_SEED, Learned, ModelOption
from lumen_id.evaluation._metrics import episode_metrics, first_loss, flag_delay
from lumen_id.evaluation._result import Case, Evaluation
from lumen_id.evaluation._start_up_knowledge import StartUpKnowledge
from lumen_id.fmi.internal import FmuEnv, RecipeOption, load_recipe

_LARGEST_JOB, _JOBS_PER_WORKER = 10, 16  # the first in seeds


@dataclass(frozen=True)
class _Job:
    """Some seeds of one case, for one worker."""

    case: Case
    make_env: Callable[[], Any]
    seeds: range


def evaluate(
    cases: int | Iterable[int] | None = None,
    controllers: Choices = ("pi", "mpc", "adaptive-mpc"),
    *,
    plant: str = "lumen",
    episodes: int = 20,
    seed: int = 0,
    envelope: str = "full",
    valves: int = 2,
    model: ModelOption = None,
    env: str | None = None,
    observations: Sequence[str] | None = None,
    dt: float | None = None,
    fmu: PathLike | None = None,
    recipe: RecipeOption | None = None,
    workers: Workers | int | None = None,
) -> Evaluation:
    """Run each controller on the episodes of seeds ``seed, seed + 1, ...`` of each case.

    Args:
        cases: Of the LUMEN-like engine, 1 to 7. The default is 2. In case 1, a designed controller is told
            the set points to come.
        controllers: Each is ``pi``, ``mpc``, ``adaptive-mpc``, ``scenario-mpc``, ``oracle-mpc``, the path of
            a saved controller or policy, ``module:Class``, or a callable that makes a `Controller` from a
            `Briefing`. A mapping gives them labels. Every episode has a new controller.
        plant: ``lumen``, or ``gas-generator``, whose one case is its start-up.
        envelope, valves: As for `make_env`.
        model: A model or its file. The default is learned from the plant's logs, once, and cached.
        env: The Gymnasium id of another plant. ``cases`` from 2 on then add their troubles to it.
        observations, dt: That plant's observation names and sample time, unless it states them itself. The
            set point of ``X`` is ``X_ref``.
        fmu, recipe: A co-simulation FMU as the plant, and a recipe as for `simulate`, with a table ``track``.
    """
    episodes, seed = whole_number("episodes", episodes, 1, MAX_EPISODES), as_seed(seed)
    if seed > TRAINING_SEED - episodes:
        raise LumenError(
            f"Choose a seed from 0 to {TRAINING_SEED - MAX_EPISODES:,}, not {seed}. "
            "Larger ones are kept for training."
        )
    named, workers = name_controllers(controllers), as_workers(workers)
    knowledge: Learned
    makers: dict[Case, Callable[[], Any]]
    check_choice("plant", plant, PLANTS)
    if fmu is not None or recipe is not None:
        if fmu is None or recipe is None or (cases, env, plant, dt) != (None, None, "lumen", None):
            raise LumenError("Give an FMU together with its recipe, and without cases, plant, env and dt.")
        plan = load_recipe(fmu, recipe)
        makers, knowledge = {plan.fmu.name: partial(FmuEnv, plan)}, FmuKnowledge(plan, model, workers)
        plant_name = plan.fmu.name
    elif plant == "gas-generator":
        if (cases, env, envelope, valves) != (None, None, "full", 2):
            raise LumenError(
                "The gas-generator engine has one task, its start-up. Leave out cases, envelope, valves and env."
            )
        makers, knowledge = {"start-up": make_start_up_env}, StartUpKnowledge(model, workers)
        plant_name = "the gas-generator engine"
    elif env is None:
        valves = whole_number("valves", valves, 2, 6)
        if not (
            chosen := [whole_number("cases", case, 1, 7) for case in listed(2 if cases is None else cases)]
        ):
            raise LumenError("Name at least one case, from 1 to 7.")
        makers = {case: partial(make_env, case, envelope=envelope, valves=valves) for case in chosen}
        knowledge = EngineKnowledge(envelope, valves, model, workers)
        plant_name = f"the built-in engine, {f'{envelope} envelope' if valves == 2 else f'{valves} valves'}"
    else:
        foreign, plant_name = ForeignPlant(env, observations, dt), env
        makers = {whole_number("cases", case, 2, 7): partial(foreign.make, case) for case in listed(cases)}
        makers, knowledge = makers or {env: foreign.make}, ForeignKnowledge(foreign, model, workers)
    envs = {case: make() for case, make in makers.items()}
    first = next(iter(envs.values()))
    # Making each controller once fits whatever it needs here, so that no worker has to.
    made = [make_controller(choice, knowledge.briefing(first), first) for choice in named.values()]
    if model is not None and any(
        isinstance(controller, DesignedController) and controller.kind != "pi" for controller in made
    ):
        known = knowledge.model.ports.outputs.names
        if unseen := [limit.name for limit in first.task.enforced if limit.name not in known]:
            log.warning(f"The model has no {', '.join(unseen)}, so no MPC on it can keep those limits.")

    size = int(np.clip(episodes * len(makers) // (_JOBS_PER_WORKER * workers.count), 1, _LARGEST_JOB))
    seeds = range(seed, seed + episodes)
    jobs = [
        _Job(case, make, seeds[start : start + size])
        for case, make in makers.items()
        for start in range(0, episodes, size)
    ]
    rows, examples = [], {}
    results = workers.map(partial(_run_job, named, knowledge, seed), jobs)
    for job, (own, runs) in zip(jobs, with_progress("Evaluating", results, len(jobs)), strict=True):
        rows += own
        if job.seeds[0] == seed:
            examples[job.case] = runs
        if job.seeds[-1] == seeds[-1]:
            log.info(f"Finished {'case ' * isinstance(job.case, int)}{job.case}")
    return Evaluation(plant=plant_name, task=first.task, episodes=pd.DataFrame(rows), examples=examples)


def _run_job(
    controllers: dict[str, Choice], knowledge: Learned, first_seed: int, job: _Job
) -> tuple[list[dict[str, Any]], dict[str, xr.Dataset]]:
    """A row of figures per seed and controller, and the runs of ``first_seed`` if it is among them."""
    env = job.make_env()
    briefing, rows, kept = knowledge.briefing(env), [], dict[str, xr.Dataset]()
    oracle = next((label for label, choice in controllers.items() if choice == ORACLE), None)
    for seed in job.seeds:
        runs = {}
        for label, choice in controllers.items():
            try:
                runs[label] = run_episode(
                    env, make_controller(choice, briefing, env), seed=seed, preview=job.case == 1
                )
            except LumenError as error:
                raise LumenError(f"Controller '{label}', case {job.case}, seed {seed}: {error}") from error
        loss = None if oracle is None else first_loss(runs[oracle], env.task)
        for label, run in runs.items():
            faults = [fault["name"] for fault in run.attrs.get("faults", ())]
            stuck = any(name.startswith("stuck_") for name in faults)
            rows.append(
                {"case": job.case, "controller": label, "seed": seed, "fault": "+".join(faults)}
                | {"kind": "stuck" if stuck else "ordinary" if loss is None else "unreachable"}
                | episode_metrics(run, env.task)
                | {"flag_delay_s": np.nan if loss is None else flag_delay(run, loss)}
            )
        if seed == first_seed:
            kept = runs
    return rows, kept
