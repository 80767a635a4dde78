"""``simulate --fmu``."""

import argparse

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.cli._options import workers

_ENGINE_OPTIONS = ("plant", "case", "envelope", "valves", "scatter", "health", "noise", "style")


def simulate_fmu(arguments: argparse.Namespace) -> int:
    from lumen_id.fmi.internal import load_recipe, write_campaign

    if not arguments.recipe:
        raise LumenError("An FMU needs --recipe, which names its inputs and outputs. See docs/simulators.md.")
    if given := [f"--{name}" for name in _ENGINE_OPTIONS if getattr(arguments, name) is not None]:
        raise LumenError(f"With an FMU, the recipe takes the place of {', '.join(given)}. Leave that out.")
    recipe = load_recipe(arguments.fmu, arguments.recipe, duration=arguments.duration)
    runs = 1 if arguments.runs is None else arguments.runs
    with workers(arguments) as pool:
        failed = write_campaign(arguments.out, recipe, arguments.campaign, runs, arguments.seed or 0, pool)
    log.info("Wrote %d of %d run%s to %s.", runs - len(failed), runs, "s" * (runs > 1), arguments.out)
    return int(bool(failed))
