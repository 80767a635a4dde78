"""A register-blocked product for small matrices.

numba vectorises only long loops, and a BLAS call costs more than a product of this size.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic(prefer_literal=True)
def add_combination(
    typing: Any,
    lanes: Any,
    target: Any,
    at: Any,
    factors: Any,
    first: Any,
    count: Any,
    source: Any,
    start: Any,
    stride: Any,
) -> Any:
    """For each ``i < lanes``: ``target[at+i] += Σ_j factors[first+j] * source[start + j*stride + i]``.

    ``j`` runs below ``count``. ``lanes`` is a constant. The arrays are pointers or contiguous, of one
    floating type, and indexed flat. Nothing checks their bounds, so the caller pads them.
    """
    if not isinstance(lanes, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def element(argument: int, index: Any) -> Any:
            kind, value = signature.args[argument], values[argument]
            data = (
                value
                if isinstance(kind, types.CPointer)
                else context.make_array(kind)(context, builder, value).data
            )
            return builder.gep(data, [index])

        vector = ir.VectorType(context.get_value_type(target.dtype), lanes.literal_value)
        destination = builder.bitcast(element(1, values[2]), vector.as_pointer())
        total = cgutils.alloca_once_value(builder, builder.load(destination, align=4))
        with cgutils.for_range(builder, values[5]) as loop:
            factor = builder.load(element(3, builder.add(values[4], loop.index)))
            spread = builder.shuffle_vector(
                builder.insert_element(vector(ir.Undefined), factor, ir.IntType(32)(0)),
                vector(ir.Undefined),
                ir.VectorType(ir.IntType(32), vector.count)(None),
            )
            row = element(6, builder.add(values[7], builder.mul(loop.index, values[8])))
            product = builder.fmul(
                spread, builder.load(builder.bitcast(row, vector.as_pointer()), align=4), flags=["contract"]
            )
            builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        builder.store(builder.load(total), destination, align=4)
        return context.get_dummy_value()

    index = types.int64
    return types.void(lanes, target, index, factors, index, index, source, index, index), generate
