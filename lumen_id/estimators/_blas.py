"""BLAS's matrix product for compiled code.

Unlike ``np.dot`` it can add to its result and read a leading block of its right operand, so a filter step
needs no temporary arrays.
"""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic


@cache
def product_address() -> int:
    """Where this process holds ``dgemm``."""
    return get_cython_function_address("scipy.linalg.cython_blas", "dgemm")


@intrinsic(prefer_literal=True)
def product(typing: Any, address: Any, form: Any, alpha: Any, a: Any, b: Any, beta: Any, c: Any) -> Any:
    """``c = alpha a b + beta c`` on contiguous matrices. ``form`` marks transposes: "nn", "tn" or "nt"."""
    if not isinstance(form, types.StringLiteral) or any(matrix.layout != "C" for matrix in (a, b, c)):
        return None
    left, right = form.literal_value

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays = [context.make_array(signature.args[i])(context, builder, values[i]) for i in (3, 4, 6)]
        shapes = [cgutils.unpack_tuple(builder, array.shape) for array in arrays]

        def pointer(value: Any) -> Any:
            return cgutils.alloca_once_value(builder, value)

        def size(matrix: int, axis: int) -> Any:
            return pointer(builder.trunc(shapes[matrix][axis], ir.IntType(32)))

        # BLAS is column-major, so it is given the transposed problem.
        arguments = [pointer(ir.IntType(8)(ord(flag))) for flag in (right, left)]
        arguments += [size(2, 1), size(2, 0), size(0, int(left == "n")), pointer(values[2])]
        arguments += [arrays[1].data, size(1, 1), arrays[0].data, size(0, 1)]
        arguments += [pointer(values[5]), arrays[2].data, size(2, 1)]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), arguments)
        return context.get_dummy_value()

    return types.void(types.int64, form, types.float64, a, b, types.float64, c), generate
