"""Functions of a few numbers, which compiled code calls by address. It is then compiled once for all of them."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lumen_id._compiled._jit import callback


def address(function: Callable[..., float] | None) -> int:
    """Where `call` finds ``function`` in this process, or 0 for none."""
    return _compiled(function).address if function else 0


@cache
def _compiled(function: Any) -> Any:
    return callback(function, types.float64(*[types.float64] * function.__code__.co_argcount))


@intrinsic
def call(typing: Any, address: Any, numbers: Any) -> Any:
    """The value of the function at ``address``, for a tuple of floats."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()] * len(numbers))
        return builder.call(
            builder.inttoptr(values[0], kind.as_pointer()), cgutils.unpack_tuple(builder, values[1])
        )

    return types.float64(types.int64, types.UniTuple(types.float64, len(numbers))), generate
