"""A compiled parser for blocks of nothing but short decimals, which is what most large logs hold."""

from typing import Any

import numba
import numpy as np
import pyarrow as pa

from lumen_id._compiled import inline, jit

# A whole number of up to 15 digits and a power of ten up to 1e22 are both exact in float64. Their product or
# quotient is then the correctly rounded value (Clinger's fast path), so it equals what any other parser gives.
_DIGITS = 15
_POWERS = np.array([float(10**power) for power in range(23)])
_NEWLINE, _PLUS, _MINUS, _ZERO, _LOWER_E, _UPPER_E = b"\n+-0eE"


@numba.njit(fastmath=False, error_model="numpy")  # a division may not become a product with the reciprocal
def _scaled(digits: int, power: int) -> float:
    return digits / _POWERS[-power] if power < 0 else digits * _POWERS[power]


@inline
def _digits(text: np.ndarray, at: Any, number: int) -> tuple[int, int, Any]:
    """``number`` with the digits at ``at`` appended, how many those are, and the position after them."""
    count = 0
    while text[at] >= _ZERO and text[at] <= _ZERO + 9:
        number, count, at = 10 * number + (np.int64(text[at]) - _ZERO), count + 1, at + np.uint64(1)  # type: ignore[assignment]
    return number, count, at


@jit
def _fill(text: np.ndarray, delimiter: int, mark: int, numbers: np.ndarray) -> int:
    """Parse into columns by rows. Gives the number of empty cells, or -1 for any other kind of cell or row."""
    width, rows = numbers.shape
    one, at, empty = (
        np.uint64(1),
        np.uint64(0),
        0,
    )  # an unsigned index needs no test for counting from the end
    for row in range(rows):
        empty_before = empty
        for column in range(width):
            start, negative = at, text[at] == _MINUS
            at += np.uint64(negative or text[at] == _PLUS)
            digits, count, at = _digits(text, at, 0)
            power = 0
            if text[at] == mark:
                digits, places, at = _digits(text, at + one, digits)
                count, power = count + places, -places
            if text[at] == _LOWER_E or text[at] == _UPPER_E:
                sign = -1 if text[at + one] == _MINUS else 1
                exponent, places, at = _digits(
                    text, at + one + np.uint64(sign < 0 or text[at + one] == _PLUS), 0
                )
                count, power = count * (0 < places < 4), power + sign * exponent
            if text[at] != (_NEWLINE if column == width - 1 else delimiter):
                return -1
            if at == start:
                numbers[column, row], empty = np.nan, empty + 1
            elif 0 < count <= _DIGITS and abs(power) < len(_POWERS):
                numbers[column, row] = _scaled(-digits if negative else digits, power)
            else:
                return -1
            at += one
        if empty - empty_before == width:
            return -1
    return empty


def parse_decimals(block: bytes, width: int, delimiter: str, mark: str) -> list[Any] | None:
    """The block as Arrow columns, or None if it holds anything but full rows of short decimals."""
    if not block.endswith(b"\n") or delimiter == mark:  # the last line end is what stops every loop
        return None
    text = np.frombuffer(block, np.uint8)
    numbers = np.empty((width, np.count_nonzero(text == _NEWLINE)))
    empty = _fill(text, ord(delimiter), ord(mark), numbers)
    return None if empty < 0 else [pa.array(column, from_pandas=empty > 0) for column in numbers]
