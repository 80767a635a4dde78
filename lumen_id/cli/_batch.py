"""The same work on each run, for the commands that write a result per run."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.cli._reading import exit_status

if TYPE_CHECKING:
    from lumen_id.datasets import Runs


class Batch:
    """``work(run)`` for each run. A run that fails is reported and left out, unless all do."""

    def __init__(self, runs: "Runs", work: Callable[[Any], Any]) -> None:
        self._runs, self._work, self._failures = runs, work, 0

    def results(self, mapper: Callable[..., Iterator[Any]] = map) -> Iterator[Any]:
        """Each as it is ready, so that all need not fit in memory. ``mapper`` may be `Workers.map`."""
        for outcome in mapper(partial(_attempt, self._work), self._runs):
            if not isinstance(outcome, LumenError):
                yield outcome
                continue
            self._failures += 1
            if self._failures == len(self._runs):
                raise outcome
            log.warning("Skipped: %s", outcome)

    def exit_status(self) -> int:
        return exit_status(self._runs) or int(self._failures > 0)


def _attempt(work: Callable[[Any], Any], run: Any) -> Any:
    try:
        return work(run)
    except LumenError as error:
        return error
