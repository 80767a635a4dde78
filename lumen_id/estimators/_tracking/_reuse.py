"""Keeping a filter for the next run, since making one costs more than a short run does."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Thing = TypeVar("Thing")


class PerThread(Generic[Thing]):
    """Calling it gives this thread's own result of ``make``. A copy, as for another process, starts without any."""

    def __init__(self, make: Callable[[], Thing]) -> None:
        self._make, self._local = make, threading.local()

    def __call__(self) -> Thing:
        if not hasattr(self._local, "thing"):
            self._local.thing = self._make()
        return self._local.thing

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._make,)
