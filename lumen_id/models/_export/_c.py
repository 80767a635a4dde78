"""A model as C99."""

import re
import textwrap
from collections.abc import Iterable
from importlib import resources
from string import Template

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.models._export._card import busy_point, distinct, identifier, problems, quoted, summary_of
from lumen_id.models._export._trace import (
    ELEMENTWISE,
    Operand,
    Program,
    Row,
    first_of_range,
    undelayed_step,
    width,
)
from lumen_id.models._model import Model

_TEST_STEPS, _TEST_TOLERANCE = 4, 1e-9
_SPARSE = 0.5  # a matrix with a smaller share of entries that are not zero is stored without its zeros

_HELPERS = {
    "multiply": """
// result = matrix vector, for a matrix that is stored row by row.
static void multiply(const double *matrix, int rows, int columns, const double *vector, double *result)
{
    for (int r = 0; r < rows; r++) {
        double sum = 0.0;
        for (int c = 0; c < columns; c++) sum += matrix[r * columns + c] * vector[c];
        result[r] = sum;
    }
}
""",
    "multiply_sparse": """
// result = matrix vector, for a matrix in compressed sparse rows.
static void multiply_sparse(const double *values, const int *columns, const int *starts, int rows,
                            const double *vector, double *result)
{
    for (int r = 0; r < rows; r++) {
        double sum = 0.0;
        for (int k = starts[r]; k < starts[r + 1]; k++) sum += values[k] * vector[columns[k]];
        result[r] = sum;
    }
}
""",
    "delay": """
// Push a value into a delay line, newest first, and return the one that leaves it.
static double delay(double *line, int samples, double value)
{
    for (int i = 0; i < samples; i++) {
        const double older = line[i];
        line[i] = value;
        value = older;
    }
    return value;
}
""",
}


def filled(template: str, **parts: object) -> str:
    """A file of the folder ``_templates``, with its placeholders replaced."""
    text = (resources.files(__package__) / "_templates" / template).read_text("utf-8")
    return Template(text).substitute(parts)


def c_name(stem: str) -> str:
    """The prefix of the functions in a file of this name."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_. -]*", stem):
        raise LumenError(
            f"The file's name, '{stem}', also names its C functions. Begin it with a letter, and use only "
            "the letters a to z, digits and underscores."
        )
    return re.sub(r"\W", "_", stem)


def c_sources(model: Model, stem: str) -> tuple[str, str]:
    """The texts of STEM.c and STEM.h."""
    name, ports, body = c_name(stem), model.ports, _Equations(undelayed_step(model))
    title = f"A model of the family {quoted(model.family)}, of order {model.order}."
    groups = {"input": ports.inputs, "output": ports.outputs}
    places = [(group, i, c) for group, channels in groups.items() for i, c in enumerate(channels)]
    labels = distinct(f"{name}_{group.upper()}_{identifier(c.name) or i}" for group, i, c in places)
    header = filled(
        "model.h.in",
        name=name,
        title=title,
        problems="".join(f"// Problem: {quoted(problem)}\n" for problem in problems(model)),
        dt=repr(float(ports.dt)),
        states=model.delay_lines[-1],
        inputs=len(ports.inputs),
        outputs=len(ports.outputs),
        channels="\n".join(
            f"    {label} = {i}, // {summary_of(model, channel)}"
            for label, (_, i, channel) in zip(labels, places, strict=True)
        ),
    )
    lists = [
        _definition(
            f"const char *const {name}_{group}_{field}", [*map(_string, getattr(channels, field)), "0"]
        )
        for group, channels in groups.items()
        for field in ("names", "units")
    ]
    helpers = [*body.helpers, *["delay"] * bool(ports.delays.any())]
    source = filled(
        "model.c.in",
        name=name,
        title=title,
        header=f"{stem}.h",
        lists="\n".join(
            [*lists, _array(f"{name}_nominal_inputs", ports.inputs.array("nominal"), storage="")]
        ),
        constants="\n".join(body.constants.values()),
        helpers="".join(text for helper, text in _HELPERS.items() if helper in helpers),
        equations=textwrap.indent("\n".join(body.lines), "    "),
        step=textwrap.indent("\n".join(_step(model)), "    "),
        rest=_array("rest_state", model.rest_state()),
        vectors=_test_vectors(model),
        test_steps=_TEST_STEPS,
        tolerance=_TEST_TOLERANCE,
        floor=f"{min(1.0, *ports.inputs.array('scale'), *ports.outputs.array('scale')):.3e}",
    )
    return source, header


def _step(model: Model) -> list[str]:
    """The body of the step: the delay lines around the equations."""
    n, ports = model.order, model.ports
    inputs, outputs = len(ports.inputs), len(ports.outputs)
    moves = [(f"z[{n + i}]", f"inputs[{i}]") for i in range(inputs)]
    moves += [(f"outputs[{j}]", f"out[{n + j}]") for j in range(outputs)]
    lines = []
    for (target, value), channel, start in zip(
        moves, (*ports.inputs, *ports.outputs), model.delay_lines, strict=False
    ):
        value = f"delay(state + {start}, {channel.delay}, {value})" if channel.delay else value
        lines.append(f"{target} = {value}; // {quoted(channel.name)}")
    return [
        f"double z[{n + inputs}], out[{n + outputs}];",
        *["(void)inputs;"] * (not inputs),
        _loop(n, "z[i] = state[i]") if n else "(void)state;",
        *lines[:inputs],
        "equations(z, out);",
        *[_loop(n, "state[i] = out[i]")] * (n > 0),
        *lines[inputs:],
    ]


def _test_vectors(model: Model) -> str:
    """They start from a state in motion, so that a few steps pass through even the longest dead time."""
    start, inputs = busy_point(model, _TEST_STEPS)
    end, outputs = start, []
    for row in inputs:
        end, measured = model.step(end, row)
        outputs.append(measured)
    vectors = {"start": start, "inputs": inputs, "outputs": np.array(outputs), "end": end}
    return "\n".join(_array(f"test_{name}", values) for name, values in vectors.items())


class _Equations:
    """A program as statements. Elementwise operations and picks are merged into the loop that uses them."""

    def __init__(self, program: Program) -> None:
        self.constants: dict[str, str] = {}
        self.helpers: set[str] = set()
        self.lines: list[str] = []
        self._program, self._arrays = program, {row: name for name, row in program.arguments.items()}
        self._store(program.results[0], "out")

    def _array_of(self, row: Row) -> str:
        if row not in self._arrays:
            kind = {"join": "joined", "pick": "picked", "product": "product"}.get(row.operation, "value")
            self._store(row, f"{kind}_{{}}")
        return self._arrays[row]

    def _store(self, row: Row, name: str) -> None:
        """Compute a row into an array. A ``{}`` in its name makes it a new one."""
        if row.operation == "product":
            statements = [self._product(*row.operands)]
        elif row.operation == "join":
            starts = np.cumsum([0, *(part.width for part in row.operands)])
            statements = [
                _loop(part.width, f"@[{_offset(start)}] = {_bare(self._element(part))}")
                for part, start in zip(row.operands, starts, strict=False)
            ]
        else:
            statements = [_loop(row.width, f"@[i] = {_bare(self._expression(row))}")]
        self._arrays[row] = array = name.format(len(self._arrays))
        self.lines += [f"double {array}[{row.width}];"] * (array != name)
        self.lines += [statement.replace("@", array) for statement in statements]

    def _product(self, row: Row, matrix: np.ndarray) -> str:
        vector, name, stored = self._array_of(row), self._program.name(matrix), matrix.T
        rows, columns = np.nonzero(stored)
        if len(rows) >= _SPARSE * stored.size:
            self.helpers.add("multiply")
            return f"multiply({self._constant(f'{name}_matrix', stored)}, {len(stored)}, {row.width}, {vector}, @);"
        self.helpers.add("multiply_sparse")
        starts = np.searchsorted(rows, np.arange(len(stored) + 1))
        parts = {"values": stored[rows, columns], "columns": columns, "starts": starts}
        arrays = ", ".join(self._constant(f"{name}_{part}", values) for part, values in parts.items())
        return f"multiply_sparse({arrays}, {len(stored)}, {vector}, @);"

    def _element(self, operand: Operand) -> str:
        """Entry ``i`` of an operand."""
        if isinstance(operand, float):
            return repr(operand) if operand >= 0 else f"({operand!r})"
        index = "i" if width(operand) > 1 else "0"
        if isinstance(operand, np.ndarray):
            return f"{self._constant(self._program.name(operand), operand)}[{index}]"
        if operand.operation in (*ELEMENTWISE, "pick") and self._program.uses[operand] == 1:
            return self._expression(operand)
        return f"{self._array_of(operand)}[{index}]"

    def _expression(self, row: Row) -> str:
        if row.operation == "pick":
            source, columns = row.operands
            if (first := first_of_range(columns)) is not None:
                return f"{self._array_of(source)}[{_offset(first) if row.width > 1 else first}]"
            return f"{self._array_of(source)}[{self._constant(self._program.name(columns), columns)}[i]]"
        terms = [self._element(operand) for operand in row.operands]
        if function := {"sqrt": "sqrt", "^": "pow"}.get(row.operation):
            return f"{function}({', '.join(map(_bare, terms))})"
        return f"({terms[0]} {row.operation} {terms[1]})"

    def _constant(self, name: str, values: np.ndarray) -> str:
        name = f"c_{name}"  # so that no family's name is one of libm's
        self.constants[name] = _array(name, values)
        return name


def _offset(start: int) -> str:
    return f"{start} + i" if start else "i"


def _bare(expression: str) -> str:
    """Without its outer brackets. Only a sum or the like begins with one."""
    return expression[1:-1] if expression.startswith("(") else expression


def _loop(count: int, statement: str) -> str:
    return f"for (int i = 0; i < {count}; i++) {statement};"


def _array(name: str, values: np.ndarray, storage: str = "static ") -> str:
    if not np.isfinite(values).all():
        raise LumenError("This model gives NaN or infinity near its nominal inputs. Fit it again.")
    kind = "int" if values.dtype.kind in "iu" else "double"
    # C has no empty arrays.
    return _definition(f"{storage}const {kind} {name}", list(map(repr, values.ravel().tolist())) or ["0"])


def _definition(declaration: str, items: Iterable[str]) -> str:
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) > 100:
            lines.append("")
        lines[-1] += f" {item},"
    body = "".join(f"   {line}\n" for line in lines)
    return f"{declaration}[] = {{\n{body}}};"


def _string(text: str) -> str:
    """A literal of UTF-8. A question mark could begin a trigraph."""
    encoded = text.encode(errors="replace")
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in encoded)
    return f'"{"".join(plain)}"'
