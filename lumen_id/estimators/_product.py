"""A matrix product for a filter's small matrices.

BLAS spends longer on packing matrices of this size than on multiplying them, and may wake its threads in the
middle of a control step. This one keeps a tile of the result in registers and reads its operands in place.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lumen_id._jit import jit

_HEIGHTS, _LANES = (4, 3, 2, 1), {types.float64: (8, 4, 1), types.float32: (16, 4, 1)}


@jit
def product(c: np.ndarray, a: np.ndarray, b: np.ndarray, transposed: float, sign: float) -> None:
    """``c = a b`` if ``sign`` is 0, and otherwise ``c += sign a b``, on contiguous matrices of one type.

    ``a`` is taken ``transposed`` if that is 1, and ``b`` may have spare rows at its end.
    """
    rows, columns = a.shape
    depth, row_step, depth_step = (rows, 1, columns) if transposed else (columns, columns, 1)
    _tiles(c, a, b, depth, row_step, depth_step, sign)


@intrinsic
def _tiles(typing: Any, c: Any, a: Any, b: Any, depth: Any, row_step: Any, depth_step: Any, sign: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result, left, right = (
            context.make_array(signature.args[i])(context, builder, values[i]) for i in range(3)
        )
        count, by_row, by_depth, factor = values[3:]
        height, width = cgutils.unpack_tuple(builder, result.shape)
        integer, add, times = height.type, builder.add, builder.mul

        def tile(rows: int, lanes: int, top: Any, first: Any) -> None:
            vector = ir.VectorType(factor.type, lanes)

            def part(matrix: Any, row: Any) -> Any:
                return builder.bitcast(
                    builder.gep(matrix.data, [add(times(row, width), first)]), vector.as_pointer()
                )

            def spread(number: Any) -> Any:
                lone = builder.insert_element(vector(ir.Undefined), number, ir.IntType(32)(0))
                return builder.shuffle_vector(lone, lone, ir.VectorType(ir.IntType(32), lanes)(None))

            def fused(x: Any, y: Any, z: Any) -> Any:
                return builder.fadd(builder.fmul(x, y, flags=["contract"]), z, flags=["contract"])

            totals = {add(top, integer(r)): cgutils.alloca_once(builder, vector) for r in range(rows)}
            for total in totals.values():
                builder.store(vector(None), total)
            with cgutils.for_range(builder, count) as k:
                source = builder.load(part(right, k.index), align=4)
                for row, total in totals.items():
                    weight = builder.load(
                        builder.gep(left.data, [add(times(row, by_row), times(k.index, by_depth))])
                    )
                    builder.store(fused(spread(weight), source, builder.load(total)), total)
            with builder.if_then(builder.fcmp_ordered("!=", factor, factor.type(0))):
                for row, total in totals.items():
                    before = builder.load(part(result, row), align=4)
                    builder.store(fused(spread(factor), builder.load(total), before), total)
            for row, total in totals.items():
                builder.store(builder.load(total), part(result, row), align=4)

        def cover(length: Any, sizes: tuple[int, ...]) -> Any:
            """Yield each size and a start, inside loops that together cover ``length``."""
            done = integer(0)
            for size in sizes:
                blocks = builder.sdiv(builder.sub(length, done), integer(size))
                with cgutils.for_range(builder, blocks) as block:
                    yield size, add(done, times(block.index, integer(size)))
                done = add(done, times(blocks, integer(size)))

        for lanes, first in cover(width, _LANES[c.dtype]):
            for rows, top in cover(height, _HEIGHTS):
                tile(rows, lanes, top, first)
        return context.get_dummy_value()

    if any(matrix != c.dtype[:, ::1] for matrix in (a, b, c)):
        return None
    return types.void(c, a, b, types.int64, types.int64, types.int64, c.dtype), generate
