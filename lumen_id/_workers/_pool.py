"""What every place to run work offers. The plain one is a pool of threads."""

import threading
from collections.abc import Callable
from typing import Any

_inside = threading.local()


def inside_task() -> bool:
    return getattr(_inside, "task", False)


def run_task(function: Callable[[Any], Any], task: Any) -> Any:
    _inside.task = True
    try:
        return function(task)
    finally:
        _inside.task = False


class Pool:
    """Runs tasks, ``width`` at a time. `submit` gives a ticket for `result` or `cancel`."""

    def __init__(self, executor: Any, width: int) -> None:
        self.executor, self.width = executor, width

    def submit(self, function: Callable[[Any], Any], task: Any) -> Any:
        return self.executor.submit(run_task, function, task)

    def result(self, ticket: Any) -> Any:
        return ticket.result()

    def cancel(self, ticket: Any) -> None:
        ticket.cancel()

    def interrupt(self) -> None:
        """Stop the tasks that are running, where that is possible."""
