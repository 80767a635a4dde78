"""Functions that compiled code calls by address. It is then compiled once for all of them."""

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
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """The number that the function at ``address`` returns for a tuple of floats, or of records."""
    if all(isinstance(kind, types.Number) for kind in arguments):
        arguments = types.UniTuple(types.float64, len(arguments))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code, given = values[0], cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.DoubleType(), [argument.type for argument in given])
        return builder.call(builder.inttoptr(code, kind.as_pointer()), given)

    return types.float64(types.int64, arguments), generate
