"""The one way in which this package compiles code.

numba's cache notices edits only in the file of the function that it caches. docs/architecture.md says
when to delete it. Models are called through `models._kernel.evaluate`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Every fast-math flag except those that would make NaN and infinity undetectable.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "arcp", "nsz"}}


def cached(
    compiler: Callable[..., Any], function: Callable[..., Any], *signature: Any, **options: Any
) -> Any:
    """Compile with a cache on disk, or without one where nothing is writable."""
    try:
        return compiler(*signature, cache=True, **OPTIONS, **options)(function)
    except RuntimeError:
        return compiler(*signature, **OPTIONS, **options)(function)


def jit(function: Function) -> Function:
    """Compile ``function`` at its first call. It runs without the GIL."""
    return cached(numba.njit, function, nogil=True)


def inline(function: Function) -> Function:
    """Like `jit`, for a small helper of a hot loop: its body is copied into each caller."""
    return cached(numba.njit, function, nogil=True, forceinline=True)


def pasted(function: Function) -> Function:
    """Like `inline`, but it is copied before it is typed, and so is never compiled apart from its callers."""
    return cast(Function, numba.njit(inline="always")(function))
