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
    """Yields ``work(run)`` as each is ready, so that the results need not fit in memory together.

    A run that fails is reported and left out, unless all do. ``mapper`` is ``map`` or `Workers.map`.
    """

    def __init__(
        self, runs: "Runs", work: Callable[[Any], Any], mapper: Callable[..., Iterator[Any]] = map
    ) -> None:
        self._runs, self._outcomes = runs, mapper(partial(_attempt, work), runs)
        self._failures = 0

    def __iter__(self) -> Iterator[Any]:
        for outcome in self._outcomes:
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
