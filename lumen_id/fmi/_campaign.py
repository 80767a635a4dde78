"""Campaigns on an FMU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed, whole_number
from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id._progress import log, with_progress
from lumen_id._workers import Workers, as_workers
from lumen_id.control.internal import MAX_EPISODES, stream
from lumen_id.datasets import Runs, channel_matrix, save_parts, save_runs
from lumen_id.datasets.internal import check_memory
from lumen_id.fmi._recipe import Recipe, RecipeOption, load_recipe
from lumen_id.fmi._simulator import Simulator, SimulatorError
from lumen_id.fmi._trial import Trial

_LEFT_OUT = {
    "excitation": ("health", "faults", "ageing"),
    "health": ("faults", "ageing"),
    "faults": ("health",),
}
_JOB_SAMPLES = 100_000  # at most, unless one run has more. Each job starts a process, which its runs share
_JOBS_PER_WORKER = 2


def simulate(
    fmu: PathLike,
    recipe: RecipeOption,
    *,
    runs: int = 1,
    seed: int = 0,
    campaign: str | None = None,
    duration: float | None = None,
    workers: Workers | int | None = None,
) -> Runs:
    """Run a campaign on a co-simulation FMU. An FMU is a program: run only one that you trust.

    Args:
        recipe: A TOML file, or a dictionary with the same keys.
        campaign: Only a part of the recipe: ``health`` has no faults, ``faults`` has nominal health, and
            ``excitation`` has neither. The default is all of it.
        duration: Seconds a run, in place of the recipe's.

    Returns:
        The runs. One in which the simulator crashed, hung or failed is left out, and listed in ``skipped``.
    """
    plan, skipped = load_recipe(fmu, recipe, duration=duration), list[str]()
    channels = len(plan.inputs) + 2 * len(plan.outputs) + len(plan.health) + 2
    check_memory(8 * channels * len(plan.time) * _count(runs), f"A campaign of {runs:,} runs")
    made = Runs(campaign_runs(plan, campaign, runs, seed, as_workers(workers), skipped))
    made.skipped = tuple(skipped)
    return made


def write_campaign(
    path: PathLike, recipe: Recipe, campaign: str | None, runs: int, seed: int, workers: Workers
) -> list[str]:
    """Simulate straight to a ``.nc`` file or to a folder of parts. Returns the messages of the runs that failed."""
    suffix, skipped = Path(path).suffix.lower(), list[str]()
    if suffix not in ("", ".nc"):
        raise LumenError(f"Cannot store runs as {path}. Give a name that ends in .nc, or a folder.")
    (save_runs if suffix else save_parts)(campaign_runs(recipe, campaign, runs, seed, workers, skipped), path)
    return skipped


def campaign_runs(
    recipe: Recipe, campaign: str | None, runs: int, seed: int, workers: Workers, skipped: list[str]
) -> Iterator[xr.Dataset]:
    """The runs as they are made. A run that fails adds its message to ``skipped``."""
    runs, seed = _count(runs), as_seed(seed)
    if campaign is not None:
        check_choice("campaign", campaign, _LEFT_OUT)
        recipe = replace(recipe, **{part: type(getattr(recipe, part))() for part in _LEFT_OUT[campaign]})
    size = max(1, min(-(-runs // (_JOBS_PER_WORKER * workers.count)), _JOB_SAMPLES // len(recipe.time)))
    jobs = [range(start, min(start + size, runs)) for start in range(0, runs, size)]
    # The work is in the simulators' own processes, so threads are enough to attend to them.
    made = workers.map(partial(_run_job, recipe, seed), jobs, compiled=True)
    for results in with_progress("Simulating", made, len(jobs)):
        for result in results:
            if isinstance(result, str):
                skipped.append(result)
                log.warning("%s", result)
            else:
                yield result
    if len(skipped) == runs:
        raise LumenError(f"No run of {recipe.fmu.name} came to its end. {skipped[0]}")


def _count(runs: int) -> int:
    return whole_number("runs", runs, 1, MAX_EPISODES)


def _run_job(recipe: Recipe, seed: int, indices: range) -> list[xr.Dataset | str]:
    results: list[xr.Dataset | str] = []
    with Simulator(recipe.fmu, recipe.timeout) as simulator:
        for index in indices:
            name, own = f"run_{index:04d}", int(stream(seed, f"run {index}").integers(2**62))
            commands = channel_matrix(recipe.sequence(own), [command.name for command in recipe.commands])
            try:
                trial = Trial(recipe, simulator, own, _levels(len(recipe.health), seed, index))
                trial.advance(commands[:-1])
                results.append(trial.to_run(name))
            except SimulatorError as error:
                results.append(f"Left out {name} of {recipe.fmu.name}. {error}")
    return results


def _levels(factors: int, seed: int, index: int) -> list[float]:
    """A point of a shifted Kronecker sequence, so that even a few runs cover the health ranges evenly."""
    ratio = 2.0
    for _ in range(50):  # the generalised golden ratio: the root of x^(factors + 1) = x + 1
        ratio = (1 + ratio) ** (1 / (factors + 1))
    steps = ratio ** -np.arange(1.0, factors + 1)
    return ((stream(seed, "levels").random(factors) + index * steps) % 1).tolist()
