"""Keeping the numerical libraries to one thread."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from threadpoolctl import ThreadpoolController


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit the libraries that are loaded, in a block or a decorated function. Parallel work is for `Workers`.

    Our matrices are too small to gain from BLAS threads, which wait for each other. With another program on one
    core, that waiting makes a solve over ten times slower.
    """
    with _libraries(len(sys.modules)).limit(limits=1):
        yield


@lru_cache(maxsize=1)
def _libraries(modules: int) -> ThreadpoolController:
    """The search takes milliseconds, so it is repeated only after an import."""
    return ThreadpoolController()
