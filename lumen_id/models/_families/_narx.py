"""Polynomial NARX models with several inputs and outputs."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from lumen_id.models._kernel import Kernel, StepFunction
from lumen_id.models._model import Join, Model, PortableStep
from lumen_id.models._ports import Ports

Factor = tuple[int, int]
# A kernel's layout: five sizes, each next state's source, then each term's output and factors.
_STATES, _WIDTH, _OUTPUTS, _TERMS, _DEGREE, _SOURCES = range(6)


@dataclass(frozen=True)
class Terms:
    """Which products make up each output.

    A factor is ``(signal, lag)``, where signals count the outputs and then the inputs. Lags are on top of the
    dead times. The state holds each signal's past values, newest first, as far back as any term reaches.
    """

    n_outputs: int
    n_inputs: int
    outputs: tuple[int, ...]
    products: tuple[tuple[Factor, ...], ...]

    @cached_property
    def memory(self) -> list[Factor]:
        """What each state holds."""
        depth = [1] * self.n_outputs + [0] * self.n_inputs
        for signal, lag in (factor for product in self.products for factor in product):
            depth[signal] = max(depth[signal], lag)
        return [(signal, lag) for signal, deepest in enumerate(depth) for lag in range(1, deepest + 1)]

    @cached_property
    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Each term's factors, and each next state, as positions in ``[x, u, 1, y]``."""
        now = [(self.n_outputs + i, 0) for i in range(self.n_inputs)]
        order = [*self.memory, *now, None, *((j, 0) for j in range(self.n_outputs))]
        place, degree = {factor: i for i, factor in enumerate(order)}, max(1, *map(len, self.products))
        factors = [
            [place[f] for f in (*product, *[None] * (degree - len(product)))] for product in self.products
        ]
        return np.array(factors, np.int64), np.array([place[s, lag - 1] for s, lag in self.memory], np.int64)


@StepFunction
def _step(
    parameters: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int
) -> None:
    # parameters: offset and inverse scale of z, offset and scale of y, then the coefficients.
    n, m, p, count, degree = (
        layout[_STATES],
        layout[_WIDTH],
        layout[_OUTPUTS],
        layout[_TERMS],
        layout[_DEGREE],
    )
    y, scale, coefficients = m + 1, 2 * m + p, 2 * m + 2 * p
    for i in range(m):
        work[i] = (z[i] - parameters[i]) * parameters[m + i]
    work[m] = 1.0
    for j in range(p):
        work[y + j] = 0.0
    for i in range((n + p) * m if differentiate else 0):
        jacobian[i] = 0.0
    for t in range(count):
        term = _SOURCES + n + t * (degree + 1)
        value = 1.0
        for a in range(degree):
            value *= work[layout[term + 1 + a]]
        work[y + p + t] = value  # The fitter reads these: they are the derivatives by the coefficients.
        work[y + layout[term]] += parameters[coefficients + t] * value
        for a in range(degree if differentiate else 0):
            column = layout[term + 1 + a]
            if column < m:
                slope = parameters[coefficients + t] * parameters[m + column]
                for b in range(degree):
                    if b != a:
                        slope *= work[layout[term + 1 + b]]
                jacobian[(n + layout[term]) * m + column] += slope
    for i in range(n):
        source = layout[_SOURCES + i]
        out[i] = work[source]
        if differentiate and source < m:
            jacobian[i * m + source] = parameters[m + source]
        elif differentiate:
            for c in range(m):
                jacobian[i * m + c] = jacobian[(n + source - y) * m + c]
    for j in range(p):
        out[n + j] = parameters[2 * m + j] + parameters[scale + j] * work[y + j]
        for c in range(m if differentiate else 0):
            jacobian[(n + j) * m + c] *= parameters[scale + j]


def narx_kernel(terms: Terms, coefficients: np.ndarray, ports: Ports | None = None) -> Kernel:
    """The kernel: in the units of ``ports``, or on standardised signals without them."""
    factors, sources = terms.indices
    n, m, p = len(sources), len(sources) + terms.n_inputs, terms.n_outputs
    centre, inverse, offset, scale = np.zeros(m), np.ones(m), np.zeros(p), np.ones(p)
    if ports is not None:
        centre[n:], inverse[n:] = ports.inputs.array("nominal"), 1 / ports.inputs.array("scale")
        offset, scale = ports.outputs.array("nominal"), ports.outputs.array("scale")
    layout = np.concatenate(
        [[n, m, p, *factors.shape], sources, np.column_stack([terms.outputs, factors]).ravel()]
    )
    parameters = np.concatenate([centre, inverse, offset, scale, coefficients])
    return Kernel(
        _step.address, parameters, layout.astype(np.int64), n, terms.n_inputs, p, m + 1 + p + len(factors)
    )


def _portable_step(constants: Mapping[str, Any], z: Any, join: Join) -> Any:
    known = join([z, 0 * z[:, :1] + 1])
    products = math.prod(
        known[:, columns] for name, columns in constants.items() if name.startswith("factor")
    )
    outputs = products @ constants["coefficients"]
    return join([join([known, outputs])[:, constants["sources"]], outputs])


class Narx(Model):
    """Each output is a polynomial in past outputs and in present and past inputs. See `equations`."""

    family = "narx"

    def __init__(self, ports: Ports, terms: Terms, coefficients: np.ndarray) -> None:
        super().__init__(ports, np.zeros(len(terms.memory)), np.ones(len(terms.memory)))
        self.terms, self.coefficients = terms, coefficients

    def equations(self) -> str:
        """The model as text. Lags include the dead times, and ``'`` marks a standardised signal."""
        signals = (*self.ports.outputs, *self.ports.inputs)
        lines = [f"{c.name}' = ({c.name} {-c.nominal:+.8g}) / {c.scale:.8g}" for c in signals]
        shifts = [*-self.ports.outputs.delays, *self.ports.inputs.delays]
        for j, output in enumerate(self.ports.outputs):
            lines += ["", f"{output.name}'[k] ="]
            for owner, product, value in zip(
                self.terms.outputs, self.terms.products, self.coefficients, strict=True
            ):
                if owner == j:
                    factors = [
                        f"{signals[s].name}'[k{-(lag + shifts[s] + output.delay):+d}]".replace("k+0", "k")
                        + (f"^{power}" if power > 1 else "")
                        for (s, lag), power in Counter(product).items()
                    ]
                    lines.append(" ".join([f"    {value:+.8g}", *factors]))
        return "\n".join(lines)

    def make_kernel(self) -> Kernel:
        return narx_kernel(self.terms, self.coefficients, self.ports)

    def shifted(self, change: np.ndarray) -> Self:
        return self.replace(coefficients=self.coefficients + change)

    def portable_step(self) -> tuple[PortableStep, dict[str, np.ndarray]]:
        factors, sources = self.terms.indices
        coefficients = self.coefficients[:, None] * np.eye(self.terms.n_outputs)[list(self.terms.outputs)]
        columns = {f"factor_{place}": column for place, column in enumerate(factors.T)}
        return _portable_step, columns | {"coefficients": coefficients, "sources": sources}

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {"outputs": self.terms.outputs, "products": self.terms.products}, {
            "coefficients": self.coefficients
        }

    @classmethod
    def from_stored(cls, ports: Ports, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        products = tuple(tuple((int(s), int(lag)) for s, lag in product) for product in settings["products"])
        terms = Terms(len(ports.outputs), len(ports.inputs), tuple(settings["outputs"]), products)
        coefficients = arrays["coefficients"].astype(np.float64)
        known = set(terms.outputs) <= set(range(terms.n_outputs))
        if not known or not len(products) == len(terms.outputs) == len(coefficients):
            raise ValueError("its terms do not match its channels")
        return cls(ports, terms, coefficients)
