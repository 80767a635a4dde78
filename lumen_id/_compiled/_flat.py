"""Products on pointers or contiguous arrays of one floating type, indexed flat. Nothing checks their bounds."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lumen_id._compiled._vectors import INDEX, cover, fused, spread

_HEIGHTS, _WIDTHS = (4, 1), (8, 4, 2, 1)  # of tiles


class _Flat:
    """Emits the loads and stores of ``lanes`` adjacent entries, from the sum of some offsets on."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        pointer = isinstance(kind, types.CPointer)
        self.data = value if pointer else context.make_array(kind)(context, builder, value).data
        self.builder, self.item = builder, context.get_value_type(kind.dtype)

    def at(self, lanes: int, *offsets: Any) -> Any:
        place = self.data
        for offset in offsets:
            place = self.builder.gep(place, [offset])
        return self.builder.bitcast(place, ir.VectorType(self.item, lanes).as_pointer())

    def load(self, lanes: int, *offsets: Any) -> Any:
        return self.builder.load(self.at(lanes, *offsets), align=4)

    def store(self, vector: Any, *offsets: Any) -> None:
        self.builder.store(vector, self.at(vector.type.count, *offsets), align=4)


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

    ``j`` runs below ``count``. ``lanes`` is a constant, so the caller pads the arrays.
    """
    if not isinstance(lanes, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result, weights, rows = (_Flat(context, builder, signature.args[i], values[i]) for i in (1, 3, 6))
        width, (at, first, count, start, stride) = lanes.literal_value, (values[i] for i in (2, 4, 5, 7, 8))
        total = cgutils.alloca_once_value(builder, result.load(width, at))
        with cgutils.for_range(builder, count) as loop:
            weight = spread(builder, weights.load(1, first, loop.index), width)
            row = rows.load(width, start, builder.mul(loop.index, stride))
            builder.store(fused(builder, weight, row, builder.load(total)), total)
        result.store(builder.load(total), at)
        return context.get_dummy_value()

    index = types.int64
    return types.void(lanes, target, index, factors, index, index, source, index, index), generate


@intrinsic
def chain_rule(
    typing: Any,
    target: Any,
    at: Any,
    shape: Any,
    source: Any,
    starts: Any,
    strides: Any,
    slopes: Any,
    first: Any,
) -> Any:
    """A layer's Jacobian ``direct + outer.T @ diag(slopes[first:]) @ inner``, row by row to ``target[at:]``.

    ``shape`` is its rows, its columns and the number of slopes. ``starts`` and ``strides`` place the rows of
    ``direct``, ``outer`` and ``inner`` in ``source``.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result, blocks, scales = (_Flat(context, builder, signature.args[i], values[i]) for i in (0, 3, 6))
        (rows, columns, count), starts, strides = (
            cgutils.unpack_tuple(builder, values[i]) for i in (2, 4, 5)
        )

        def load(block: int, row: Any, column: Any, lanes: int) -> Any:
            return blocks.load(lanes, starts[block], builder.mul(row, strides[block]), column)

        for height, top in cover(builder, rows, _HEIGHTS):
            for lanes, left in cover(builder, columns, _WIDTHS):
                tile = [builder.add(top, INDEX(r)) for r in range(height)]
                totals = [cgutils.alloca_once_value(builder, load(0, row, left, lanes)) for row in tile]
                with cgutils.for_range(builder, count) as unit:
                    slope, inner = scales.load(1, values[7], unit.index), load(2, unit.index, left, lanes)
                    for row, total in zip(tile, totals, strict=True):
                        weight = spread(builder, builder.fmul(load(1, unit.index, row, 1), slope), lanes)
                        builder.store(fused(builder, weight, inner, builder.load(total)), total)
                for row, total in zip(tile, totals, strict=True):
                    result.store(builder.load(total), values[1], builder.mul(row, columns), left)
        return context.get_dummy_value()

    index, three = types.int64, types.UniTuple(types.int64, 3)
    return types.void(target, index, three, source, three, three, slopes, index), generate
