"""A model as one MATLAB function, which Octave runs too."""

import re
import textwrap

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.models._export._c import filled
from lumen_id.models._export._card import problems, quoted, summary_of
from lumen_id.models._export._trace import Operand, Program, Row, first_of_range, whole_step
from lumen_id.models._model import Model

_SPARSE = 0.25  # a matrix with a smaller share of entries that are not zero is written without its zeros
_TAKEN = """
break case catch classdef continue do else elseif end endfor endfunction endif endswitch endwhile for function
global if otherwise parfor persistent return spmd switch try until while
c constants description double error full inputs isempty nargin native2unicode numel outputs reshape result
sparse sqrt state uint8 zeros
"""  # the keywords, and the names that the file itself uses


def matlab_source(model: Model, name: str) -> str:
    """The text of NAME.m."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,62}", name) or name in _TAKEN.split():
        raise LumenError(
            f"The file's name, '{name}', also names its function, and MATLAB does not allow that one. "
            "Choose one such as plant_model.m, of letters, digits and underscores."
        )
    ports, body = model.ports, _Equations(whole_step(model))
    groups, lines = {"input": ports.inputs, "output": ports.outputs}, []
    rest, nominal = model.rest_state(), model.complete_inputs(None)
    fields = {"dt": repr(float(ports.dt))}
    for group, channels in groups.items():
        lines += [f"%   {group}s({i}): {summary_of(model, c)}" for i, c in enumerate(channels, 1)]
        for field in ("names", "units"):
            fields[f"{group}_{field}"] = "{" + "; ".join(map(_string, getattr(channels, field))) + "}"
    columns = {"rest_state": rest, "nominal_inputs": nominal, "rest_outputs": model.step(rest, nominal)[1]}
    fields |= {field: f"{_matrix(values)}.'" for field, values in columns.items()}
    fields |= {field.upper(): _matrix(values) for field, values in vars(model.linearize(rest)).items()}
    return filled(
        "model.m.in",
        name=name,
        family=quoted(model.family),
        channels="\n".join(lines + [f"%   Problem: {quoted(problem)}" for problem in problems(model)]),
        states=len(rest),
        inputs=len(nominal),
        equations="\n".join(body.lines),
        constants="\n".join(f"{field} = {value};" for field, value in body.constants.items()),
        description="\n".join(f"model.{field} = {value};" for field, value in fields.items()),
    )


class _Equations:
    """A program as statements. A result gets a variable if it is used twice, or if columns are picked from it."""

    def __init__(self, program: Program) -> None:
        self.constants: dict[str, str] = {}
        self.lines: list[str] = []
        self._program, self._variables = program, {row: name for name, row in program.arguments.items()}
        results = [self._term(row) for row in program.results]
        self.lines += [f"{name} = {row}.';" for name, row in zip(("result", "outputs"), results, strict=True)]

    def _variable(self, row: Row) -> str:
        if row not in self._variables:
            value = self._expression(row)
            self._variables[row] = name = f"value_{len(self.lines) + 1}"
            self.lines.append(f"{name} = {value[1:-1] if value.startswith('(') else value};")
        return self._variables[row]

    def _term(self, operand: Operand) -> str:
        if isinstance(operand, float):
            return repr(operand) if operand >= 0 else f"({operand!r})"
        if isinstance(operand, np.ndarray):
            return self._constant(operand, operand)
        once = self._program.uses[operand] == 1 and operand.operation != "argument"
        return self._expression(operand) if once else self._variable(operand)

    def _expression(self, row: Row) -> str:
        if row.operation == "pick":
            source, columns = row.operands
            first = first_of_range(columns)
            chosen = (
                self._constant(columns, columns + 1) if first is None else f"{first + 1}:{first + row.width}"
            )
            return f"{self._variable(source)}(:, {chosen})"
        terms = [self._term(operand) for operand in row.operands]
        if row.operation == "join":
            return f"[{', '.join(terms)}]"
        if row.operation == "sqrt":
            return f"sqrt({terms[0]})"
        operator = {"product": "*", "+": "+", "-": "-"}.get(row.operation, f".{row.operation}")
        return f"({terms[0]} {operator} {terms[1]})"

    def _constant(self, array: np.ndarray, values: np.ndarray) -> str:
        name = f"c.c_{self._program.name(array)}"
        self.constants[name] = _matrix(values)
        return name


def _matrix(values: np.ndarray) -> str:
    """A literal. A vector becomes a row."""
    matrix = np.atleast_2d(values)
    (rows, columns), shape = np.nonzero(matrix), ", ".join(map(str, matrix.shape))
    if not len(rows):
        return f"zeros({shape})"
    if len(matrix) > 1 and len(rows) < _SPARSE * matrix.size:
        parts = ", ...\n    ".join(map(_matrix, (rows + 1, columns + 1, matrix[rows, columns])))
        return f"full(sparse({parts}, {shape}))"
    texts = (", ".join(map(repr, row)) for row in matrix.tolist())
    wrapped = (" ...\n    ".join(textwrap.wrap(text, 100, break_on_hyphens=False)) for text in texts)
    return "[" + "; ...\n    ".join(wrapped) + "]"


def _string(text: str) -> str:
    """Text as characters. Bytes keep it the same whichever encoding MATLAB assumes for the file."""
    if text.isascii() and text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return f"native2unicode(uint8({list(text.encode(errors='replace'))}), 'UTF-8')"
