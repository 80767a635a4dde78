"""A model's equations as a list of operations, from which C, MATLAB and ONNX are written.

`Row` stands in for an array library. A family's `portable_step` runs on it once, and each operation is noted.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.models._export._card import distinct, identifier
from lumen_id.models._export._equations import equations
from lumen_id.models._model import Model

Operation = Literal["argument", "+", "-", "*", "/", "^", "sqrt", "product", "pick", "join"]
Operand: TypeAlias = "Row | np.ndarray | float"

ELEMENTWISE = ("+", "-", "*", "/", "^", "sqrt")


def width(operand: Operand) -> int:
    return operand.width if isinstance(operand, Row) else int(np.size(operand))


def _elementwise(operation: Operation, *, swapped: bool = False) -> Callable[["Row", Operand], "Row"]:
    def apply(row: "Row", other: Operand) -> "Row":
        other = other if isinstance(other, Row) or np.ndim(other) else float(other)
        if operation == "^" and not swapped and isinstance(other, float) and other == 0.5:
            return Row("sqrt", (row,), row.width)
        (size,) = np.broadcast_shapes(row.width, width(other))
        return Row(operation, (other, row) if swapped else (row, other), size)

    return apply


@dataclass(frozen=True, eq=False)
class Row:
    """``width`` numbers, as the result of one operation.

    A ``product`` has a row and a matrix as its operands, and a ``pick`` a row and a vector of its columns.
    """

    operation: Operation
    operands: tuple[Any, ...]
    width: int

    __array_ufunc__ = None  # so that numpy leaves ``array * row`` to the row
    __add__, __radd__ = _elementwise("+"), _elementwise("+", swapped=True)
    __sub__, __rsub__ = _elementwise("-"), _elementwise("-", swapped=True)
    __mul__, __rmul__ = _elementwise("*"), _elementwise("*", swapped=True)
    __truediv__, __rtruediv__ = _elementwise("/"), _elementwise("/", swapped=True)
    __pow__, __rpow__ = _elementwise("^"), _elementwise("^", swapped=True)

    def __neg__(self) -> "Row":
        return Row("*", (-1.0, self), self.width)

    def __matmul__(self, matrix: np.ndarray) -> "Row":
        return Row("product", (self, matrix), matrix.shape[1])

    def __getitem__(self, key: tuple[slice, slice | np.ndarray]) -> "Row":
        columns = key[1]
        if isinstance(columns, slice) or np.min(columns, initial=0) < 0:
            columns = np.arange(self.width)[columns]
        return Row("pick", (self, np.asarray(columns)), len(columns))


def _join(parts: Sequence[Row]) -> Row:
    return Row("join", tuple(part for part in parts if part.width), sum(part.width for part in parts))


def first_of_range(columns: np.ndarray) -> int | None:
    """Where the columns start, if they are neighbours in order."""
    return int(columns[0]) if len(columns) and (np.diff(columns) == 1).all() else None


class Program:
    """The operations that lead from named arguments to results.

    Attributes:
        rows: Every operation, after those whose results it uses.
        uses: How often each one's result is used.
    """

    def __init__(
        self, arguments: dict[str, Row], results: Sequence[Row], constants: Mapping[str, np.ndarray]
    ) -> None:
        self.arguments, self.results = arguments, results
        self.rows: list[Row] = []
        self.uses = Counter[Row]()
        for result in results:
            self._visit(result)
        arrays = {id(a): a for row in self.rows for a in row.operands if isinstance(a, np.ndarray)}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise LumenError("This model has a parameter that is NaN or infinite. Fit it again.")
        given = {id(array): identifier(name) for name, array in constants.items()}
        names = distinct(given.get(key) or f"constant_{place}" for place, key in enumerate(arrays))
        self._names = dict(zip(arrays, names, strict=True))

    def _visit(self, row: Row) -> None:
        self.uses[row] += 1
        if self.uses[row] == 1:
            for operand in row.operands:
                if isinstance(operand, Row):
                    self._visit(operand)
            self.rows.append(row)

    def name(self, constant: np.ndarray) -> str:
        """The family's own name for an array."""
        return self._names[id(constant)]


def whole_step(model: Model) -> Program:
    """From ``state`` and ``inputs`` to the next state and the measured outputs."""
    written = equations(model)
    state = Row("argument", (), int(model.delay_lines[-1]))
    inputs = Row("argument", (), len(model.ports.inputs))
    results = written.step(written.constants, state, inputs, _join)
    return Program({"state": state, "inputs": inputs}, results, written.constants)


def undelayed_step(model: Model) -> Program:
    """From ``z`` to the next ``x`` and the outputs, for a target that keeps the delay lines itself."""
    written, z = equations(model), Row("argument", (), model.order + len(model.ports.inputs))
    return Program({"z": z}, [written.undelayed(written.constants, z, _join)], written.constants)
