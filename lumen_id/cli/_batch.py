"""The same work on each run, for the commands that write a result per run."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lumen_id import datasets
from lumen_id._errors import LumenError
from lumen_id._progress import log, with_progress


def write_each(
    runs: "datasets.Runs",
    work: Callable[[Any], Any],
    path: str,
    *,
    mapper: Callable[..., Iterator[Any]] = map,
    note: Callable[[Any], None] = lambda result: None,
) -> int:
    """Write ``work(run)`` of each run as it is ready, so that all need not fit in memory, and ``note`` it.

    A run that fails is reported and left out, unless all do. Returns how many did.
    """
    failures = 0

    def results() -> Iterator[Any]:
        nonlocal failures
        for outcome in with_progress("Runs", mapper(partial(_attempt, work), runs), len(runs)):
            if not isinstance(outcome, LumenError):
                note(outcome)
                yield outcome
            elif (failures := failures + 1) == len(runs):
                raise outcome
            else:
                log.warning("Skipped: %s", outcome)

    datasets.write_table(results(), path)
    return failures


def _attempt(work: Callable[[Any], Any], run: Any) -> Any:
    try:
        return work(run)
    except LumenError as error:
        return error
