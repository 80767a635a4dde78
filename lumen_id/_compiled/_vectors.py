"""The loops and vector instructions that the matrix kernels are emitted from."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

INDEX = ir.IntType(64)


def cover(builder: Any, length: Any, sizes: tuple[int, ...]) -> Iterator[tuple[int, Any]]:
    """Yield each size and a start, inside loops that together cover ``length``."""
    done = INDEX(0)
    for size in sizes:
        blocks = builder.udiv(builder.sub(length, done), INDEX(size))
        with cgutils.for_range(builder, blocks) as block:
            yield size, builder.add(done, builder.mul(block.index, INDEX(size)))
        done = builder.add(done, builder.mul(blocks, INDEX(size)))


def shuffled(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(places))(places))


def spread(builder: Any, number: Any, lanes: int) -> Any:
    if not isinstance(number.type, ir.VectorType):
        number = builder.bitcast(number, ir.VectorType(number.type, 1))
    return shuffled(builder, number, number, [0] * lanes)


def fused(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return builder.fadd(builder.fmul(x, y, flags=["contract"]), z, flags=["contract"])
