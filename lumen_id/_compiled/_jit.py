"""The one way in which this package compiles code. Models are called through `models.internal.evaluate`."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.ccallback import CFunc
from numba.core.sigutils import normalize_signature

from lumen_id._compiled._cache import LazyCache
from lumen_id._compiled._dispatcher import Dispatcher, OptimisingDispatcher, compiling

Function = TypeVar("Function", bound=Callable[..., Any])

# Every fast-math flag except those that assume away NaN and infinity. Test for those with `finite`.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "arcp", "nsz"}}


def cached(function: Function, **options: Any) -> Function:
    """Compile ``function`` at its first call, with numba's ``options`` and a cache on disk."""
    return cast(Function, Dispatcher(function, {}, OPTIONS | options))


def callback(function: Callable[..., Any], signature: Any) -> Any:
    """Compile ``function`` now as a C function, which has an ``address``."""
    compiled = CFunc(function, normalize_signature(signature), {}, dict(OPTIONS))
    compiled._cache = LazyCache(function)
    with compiling():
        compiled.compile()
    return compiled


def jit(function: Function) -> Function:
    """Compile ``function`` at its first call. It runs without the GIL."""
    return cached(function, nogil=True)


def apart(function: Function) -> Function:
    """Like `jit`, but optimised before its callers are, so that they have less say in how it rounds."""
    return cast(Function, OptimisingDispatcher(function, {}, OPTIONS | {"nogil": True}))


def inline(function: Function) -> Function:
    """Like `jit`, for a small helper of a hot loop: its body is copied into each caller."""
    return cached(function, nogil=True, forceinline=True)


def pasted(function: Function) -> Function:
    """Like `inline`, but it is copied before it is typed, and so is never compiled apart from its callers."""
    return cast(Function, numba.njit(inline="always")(function))


@pasted
def finite(value: float) -> bool:
    """``np.isfinite`` for compiled code.

    numba tests ``value - value`` for NaN, which reassociation folds to 0 when ``value`` is a sum.
    """
    return abs(value) < math.inf
