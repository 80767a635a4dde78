"""Keeping a filter for the next run, since making one costs more than a short run does."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

Thing = TypeVar("Thing")


class PerThread(threading.local, Generic[Thing]):
    """Calling it gives this thread's own result of ``make``. A copy, as for another process, starts without any."""

    def __init__(self, make: Callable[[], Thing]) -> None:
        self._make, self._once = make, cache(make)  # this runs anew in each thread

    def __call__(self) -> Thing:
        return self._once()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._make,)
