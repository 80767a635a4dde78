"""`design`: from logs and a task to a tuned controller."""

from dataclasses import replace

from lumen_id._arguments import as_seed
from lumen_id._errors import check_choice
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._threads import one_thread
from lumen_id._workers import Workers
from lumen_id.control._design._assessment import assess
from lumen_id.control._design._controller import KINDS, Blueprint, DesignedController
from lumen_id.control._design._model import fit_model, given_model, spelled_as_in
from lumen_id.control._design._specification import Specification, TaskOption
from lumen_id.control._design._tuning import SHARES, tune, tuned_gains
from lumen_id.datasets import Data, read
from lumen_id.models import Model
from lumen_id.models.internal import as_model

_ONLY_MIDDLE = (
    "On the model the loop keeps its margins only in the middle {:.0%} of the set points' range. Record more near "
    "the ends of that range before using it there."
)


def design(
    data: Data,
    task: TaskOption,
    *,
    controller: str = "adaptive-mpc",
    model: Model | PathLike | None = None,
    predict: bool = True,
    effort: str = "normal",
    seed: int = 0,
    workers: Workers | int | None = None,
) -> DesignedController:
    """Fit a model to a plant's logs, and tune a controller and its monitor on simulated episodes of that.

    The loop settles on the model with 30 % more gain and 100 ms more dead time. Logs or a model that are too poor
    to control with are refused. The controller's ``summary`` has what the design predicts, and its advice::

        task = {"commands": {"valve": (0, 1)}, "track": {"level": (4, 6)}}
        design("logs/", task).save("controller.nc")

    Args:
        data: Anything that `lumen_id.read` takes, from open or closed loop.
        task: A TOML file, a dictionary of its tables, or a `Task`. docs/design.md lists the tables.
        controller: ``pi``, ``mpc``, ``adaptive-mpc`` or ``scenario-mpc``.
        model: A model or its file, in place of a fit. It is checked on ``data``.
        predict: Without this it skips the predictions, and so there is no report.
        effort, workers: Of the fit.
    """
    check_choice("controller", controller, KINDS)
    asked, seed, given = Specification.load(task), as_seed(seed), None if model is None else as_model(model)
    runs = read(data)
    if given is None:
        asked, fitted, advice = fit_model(runs, asked, effort, seed, workers)
    else:
        asked, advice = spelled_as_in(given, asked), []
        fitted = given_model(given, runs, asked)
    with one_thread():
        blueprint = Blueprint(kind=controller, asked=asked, model=fitted)
        if predict or controller == "pi":
            blueprint = replace(blueprint, gains=tuned_gains(blueprint, seed))
        baseline, (blueprint, trials) = replace(blueprint, kind="pi"), tune(blueprint, seed)
        if trials.share < SHARES[0]:
            advice.insert(0, _ONLY_MIDDLE.format(trials.share))
            log.warning(advice[0])
        if not predict:
            return DesignedController(blueprint)
        log.info("Trying it with faults, and finding its margins")
        return DesignedController(blueprint, assess(blueprint, baseline, trials, advice) | {"seed": seed})
