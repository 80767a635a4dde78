"""The few lines and the table that a notebook shows of each kind of result."""

from functools import singledispatch
from typing import Any

from lumen_id.control import DesignedController
from lumen_id.datasets import Runs
from lumen_id.datasets.internal import counted
from lumen_id.diagnosis import Diagnoser, Review, Scores
from lumen_id.diagnosis.internal import support_lines
from lumen_id.estimators import Life
from lumen_id.evaluation import Evaluation
from lumen_id.fitting import Comparison, Validation
from lumen_id.models import Model
from lumen_id.reports._design_text import design_lines, design_table
from lumen_id.reports._dynamics._verdict import add_fit_verdict
from lumen_id.reports._life_text import life_summary, life_table
from lumen_id.reports._page import STAND_IN, Page
from lumen_id.reports._score_text import score_summary, score_tables

_LISTED = 10


def summary_html(result: Any) -> str:
    """A fragment of HTML, in which the user's names stay text."""
    _add(result, page := Page(""))
    return page.fragment()


@singledispatch
def _add(result: Any, page: Page) -> None:
    for line in repr(result).splitlines():
        page.text(line)


@_add.register
def _(runs: Runs, page: Page) -> None:
    more = f" The first {_LISTED} follow." * (len(runs) > _LISTED)
    page.text(f"{counted(len(runs), 'run')}, with {sum(runs.lengths):,} samples.{more}")
    rows = [
        [run.attrs["name"], run.sizes["time"], float(run["time"][-1] - run["time"][0]), len(run.data_vars)]
        for run in runs[:_LISTED]
    ]
    page.table(["run", "samples", "duration (s)", "channels"], rows)
    for run in runs[:1]:
        page.text(f"The channels of the first: {', '.join(map(str, run.data_vars))}.")
    for message in runs.skipped[:_LISTED]:
        page.text(f"Skipped: {message}")


@_add.register
def _(model: Model, page: Page) -> None:
    _add.dispatch(object)(model, page)
    add_fit_verdict(page, model.summary, {c.name: c.unit for c in model.ports.outputs}, warned=False)


@_add.register
def _(diagnoser: Diagnoser, page: Page) -> None:
    _add.dispatch(object)(diagnoser, page)
    lines = support_lines(diagnoser)
    for line in (line for line in lines if not line.startswith(" ")):
        page.text(line)
        if line.endswith(":"):
            page.table(
                ["fault", "size"], [own.strip().rsplit(": ", 1) for own in lines if own.startswith(" ")]
            )


@_add.register
def _(controller: DesignedController, page: Page) -> None:
    _add.dispatch(object)(controller, page)
    if controller.summary:
        page.table(*design_table(controller))
        for line in (*design_lines(controller), *controller.summary["advice"]):
            page.text(line)


@_add.register
def _(validation: Validation, page: Page) -> None:
    for warning in validation.warnings[:_LISTED]:
        page.text(warning)
    page.table(*validation.table())


@_add.register
def _(comparison: Comparison, page: Page) -> None:
    page.table(*comparison.table())
    for family, reason in comparison.failures.items():
        page.text(f"Not ranked: {family}. {reason}")


@_add.register
def _(scores: Scores, page: Page) -> None:
    page.text(score_summary(scores))
    for table in score_tables(scores):
        page.table(*table)


@_add.register
def _(review: Review, page: Page) -> None:
    page.table(["firing", "verdict", "why"], [(run.name, run.verdict, run.reason) for run in review.runs])
    for trend in review.trends[:_LISTED]:
        page.text(trend.text)


@_add.register
def _(life: Life, page: Page) -> None:
    page.text(life_summary(life))
    if life.limits:
        page.table(*life_table(life))


@_add.register
def _(result: Evaluation, page: Page) -> None:
    page.text(f"Controllers on {result.plant}." + f" {STAND_IN}" * result.plant.startswith("the built-in"))
    page.table(*result.table())
