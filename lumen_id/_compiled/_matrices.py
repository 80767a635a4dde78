"""Products, row sums, transposes and linear solves for small matrices.

BLAS spends longer on packing matrices of this size than on multiplying them, and may wake its threads in the
middle of a control step. numba vectorises only long loops. These functions keep a tile of the result in
registers and read their operands in place. The entries of a row must be adjacent, except in a product's left
factor. Nothing checks shapes. Rows are fastest when padded to whole vectors of `VECTOR` bytes.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lumen_id._compiled._jit import cached, inline, jit, pasted
from lumen_id._compiled._vectors import INDEX, cover, fused, shuffled, spread

VECTOR = 32
BLOCK = 4  # `transpose` needs both sides to be multiples of this
# The heights of tiles, by their width in vectors. Only AVX-512 has the registers for the widest.
_HEIGHTS = {4: (6, 4, 2, 1), 2: (6, 5, 4, 3, 2, 1), 1: (6, 3, 2, 1)}


@pasted
def multiply(c: np.ndarray, a: np.ndarray, b: np.ndarray, terms: np.ndarray) -> None:
    """``c = a[:, terms] @ b[terms]``, as far as ``c`` reaches. A vector counts as one row."""
    _product(_matrix(c), _matrix(a), _matrix(b), terms, 0.0, 0)


@pasted
def multiply_lower(c: np.ndarray, a: np.ndarray, b: np.ndarray, terms: np.ndarray) -> None:
    """`multiply` for an ``a`` that is zero above its diagonal, and ``terms`` that count from zero."""
    _product(_matrix(c), _matrix(a), _matrix(b), terms, 0.0, 1)


@pasted
def accumulate(c: np.ndarray, sign: float, a: np.ndarray, b: np.ndarray, terms: np.ndarray) -> None:
    """`multiply`, but add the product times ``sign``, which is not zero, to ``c``."""
    _product(_matrix(c), _matrix(a), _matrix(b), terms, sign, 0)


@partial(cached, forceinline=False)  # or it would take that option from its callers
def _product(c: np.ndarray, a: np.ndarray, b: np.ndarray, terms: np.ndarray, sign: float, lower: int) -> None:
    _tiles(c, a, b, terms, sign, lower)


@inline
def transpose(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(0, len(source), BLOCK):
        for j in range(0, source.shape[1], BLOCK):
            _turn(target, source, i, j, False)


@inline
def transpose_in_place(square: np.ndarray) -> None:
    for i in range(0, len(square), BLOCK):
        for j in range(0, i + 1, BLOCK):
            _turn(square, square, i, j, True)


@jit
def solve(matrix: np.ndarray, vector: np.ndarray) -> None:
    """Overwrite ``vector`` with the solution of a small system. ``matrix`` is destroyed.

    LAPACK would add seconds of compilation and is no faster at this size.
    """
    n = len(vector)
    for c in range(n):
        pivot = c
        for r in range(c + 1, n):
            if abs(matrix[r, c]) > abs(matrix[pivot, c]):
                pivot = r
        for j in range(c, n):
            matrix[c, j], matrix[pivot, j] = matrix[pivot, j], matrix[c, j]
        vector[c], vector[pivot] = vector[pivot], vector[c]
        for r in range(c + 1, n):
            factor = matrix[r, c] / matrix[c, c]
            for j in range(c + 1, n):
                matrix[r, j] -= factor * matrix[c, j]
            vector[r] -= factor * vector[c]
    for c in range(n - 1, -1, -1):
        for j in range(c + 1, n):
            vector[c] -= matrix[c, j] * vector[j]
        vector[c] /= matrix[c, c]


class _Operand:
    """Emits the loads and stores of a vector's or a matrix's entries."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self.builder, self.data, self.item = builder, array.data, context.get_value_type(kind.dtype)
        self.height, self.width = [INDEX(1), *cgutils.unpack_tuple(builder, array.shape)][-2:]
        self.strides = [INDEX(0), *cgutils.unpack_tuple(builder, array.strides)][-2:]
        self.lanes = VECTOR // context.get_abi_sizeof(self.item)

    def at(self, row: Any, column: Any, lanes: int) -> Any:
        builder, vector = self.builder, ir.VectorType(self.item, lanes)
        start = builder.bitcast(self.data, ir.IntType(8).as_pointer())
        start = builder.gep(start, [builder.mul(row, self.strides[0])])
        if lanes > 1:
            start = builder.gep(builder.bitcast(start, self.item.as_pointer()), [column])
        else:
            start = builder.gep(start, [builder.mul(column, self.strides[1])])
        return builder.bitcast(start, vector.as_pointer())

    def load(self, row: Any, column: Any, lanes: int) -> Any:
        return self.builder.load(self.at(row, column, lanes), align=4)

    def store(self, row: Any, column: Any, vector: Any) -> None:
        self.builder.store(vector, self.at(row, column, vector.type.count), align=4)


@intrinsic
def _matrix(typing: Any, array: Any) -> Any:
    """Any vector or matrix as one type, so that `_product` is compiled once."""
    kind = types.Array(array.dtype, 2, "A")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        entries, view = (
            _Operand(context, builder, array, values[0]),
            context.make_array(kind)(context, builder),
        )
        shape, size = [entries.height, entries.width], context.get_abi_sizeof(entries.item)
        context.populate_array(
            view, data=entries.data, shape=shape, strides=entries.strides, itemsize=size, meminfo=None
        )
        return view._getvalue()

    return kind(array), generate


@intrinsic
def _tiles(typing: Any, c: Any, a: Any, b: Any, terms: Any, sign: Any, lower: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result, left, right, listed = (
            _Operand(context, builder, kind, value)
            for kind, value in zip(signature.args[:4], values, strict=False)
        )
        builder.function.attributes.add("noinline")  # a copy in every caller is slow to compile
        factor, triangular = values[4], cgutils.is_true(builder, values[5])

        def tile(height: int, lanes: int, top: Any, first: Any) -> None:
            rows, zero = (
                [builder.add(top, INDEX(r)) for r in range(height)],
                ir.VectorType(factor.type, lanes)(None),
            )
            totals = [cgutils.alloca_once_value(builder, zero) for _ in rows]
            depth = builder.select(triangular, builder.add(top, INDEX(height)), listed.width)
            with cgutils.for_range(builder, depth) as term:
                k = builder.load(builder.gep(listed.data, [term.index]))
                source = right.load(k, first, lanes)
                for row, total in zip(rows, totals, strict=True):
                    weight = spread(builder, left.load(row, k, 1), lanes)
                    builder.store(fused(builder, weight, source, builder.load(total)), total)
            with builder.if_then(builder.fcmp_ordered("!=", factor, factor.type(0))):
                for row, total in zip(rows, totals, strict=True):
                    scaled = spread(builder, factor, lanes), builder.load(total)
                    builder.store(fused(builder, *scaled, result.load(row, first, lanes)), total)
            for row, total in zip(rows, totals, strict=True):
                result.store(row, first, builder.load(total))

        widest = 4 if "+avx512f" in context.codegen().magic_tuple()[2] else 2
        heights = {width * result.lanes: own for width, own in _HEIGHTS.items() if width <= widest} | {
            1: (1,)
        }
        for lanes, first in cover(builder, result.width, tuple(heights)):
            for height, top in cover(builder, result.height, heights[lanes]):
                tile(height, lanes, top, first)
        return context.get_dummy_value()

    return (types.void(c, a, b, terms, c.dtype, lower), generate) if a == b == c else None


@intrinsic
def combine(typing: Any, target: Any, x: Any, a: Any, y: Any, b: Any) -> Any:
    """``target = x a + y b`` for numbers ``x`` and ``y``, and vectors of which ``target`` may be one."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result, first, second = (_Operand(context, builder, signature.args[i], values[i]) for i in (0, 2, 4))
        for lanes, start in cover(builder, result.width, (2 * result.lanes, result.lanes, 1)):
            x, y = (spread(builder, values[i], lanes) for i in (1, 3))
            part = builder.fmul(x, first.load(INDEX(0), start, lanes))
            result.store(INDEX(0), start, fused(builder, y, second.load(INDEX(0), start, lanes), part))
        return context.get_dummy_value()

    number = target.dtype
    return (types.void(target, number, a, number, b), generate) if a.dtype == b.dtype == number else None


@intrinsic
def add_moments(typing: Any, sums: Any, squares: Any, weights: Any, matrix: Any) -> Any:
    """Add ``weights @ matrix`` to ``sums``, and the columns' sums of squares to ``squares``.

    ``matrix`` is in single precision, and the rest in double.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        *results, factors, rows = (
            _Operand(context, builder, *pair) for pair in zip(signature.args, values, strict=True)
        )
        for lanes, first in cover(builder, results[0].width, (2 * rows.lanes, factors.lanes, 1)):
            totals = [
                cgutils.alloca_once_value(builder, part.load(INDEX(0), first, lanes)) for part in results
            ]
            with cgutils.for_range(builder, rows.height) as row:
                entries = builder.fpext(
                    rows.load(row.index, first, lanes), ir.VectorType(factors.item, lanes)
                )
                weight = spread(builder, factors.load(INDEX(0), row.index, 1), lanes)
                for total, other in zip(totals, (weight, entries), strict=True):
                    builder.store(fused(builder, other, entries, builder.load(total)), total)
            for part, total in zip(results, totals, strict=True):
                part.store(INDEX(0), first, builder.load(total))
        return context.get_dummy_value()

    return types.void(sums, squares, weights, matrix), generate


@intrinsic(prefer_literal=True)
def _turn(typing: Any, target: Any, source: Any, row: Any, column: Any, both: Any) -> Any:
    """Transpose the block of ``source`` at ``row`` and ``column``, and with ``both`` the one opposite too."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result, given = (_Operand(context, builder, signature.args[i], values[i]) for i in range(2))
        corners = [values[2:4], values[3:1:-1]][: 1 + both.literal_value]
        blocks = [[given.load(builder.add(i, INDEX(r)), j, BLOCK) for r in range(BLOCK)] for i, j in corners]
        for (i, j), rows in zip(corners, blocks, strict=True):
            upper, under = (shuffled(builder, rows[r], rows[r + 1], list(range(8))) for r in (0, 2))
            for r in range(BLOCK):
                turned = shuffled(builder, upper, under, list(range(r, BLOCK**2, BLOCK)))
                result.store(builder.add(j, INDEX(r)), i, turned)
        return context.get_dummy_value()

    return (
        (types.void(target, source, row, column, both), generate) if isinstance(both, types.Literal) else None
    )
