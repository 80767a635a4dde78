"""Numbers, ranges and lists of a task or scenario, as people naturally give them."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from lumen_id._errors import LumenError

Kind = TypeVar("Kind")

LARGEST = 1e30  # beyond any physical quantity, yet its powers in a cost stay finite


def store(frozen: object, **fields: Any) -> None:
    """Set fields of a frozen dataclass to their checked form, in its ``__post_init__``."""
    vars(frozen).update(fields)


def number(what: str, value: Any, low: float = -LARGEST, high: float = LARGEST) -> float:
    """``value``, if it is a number from ``low`` to ``high``."""
    plain: Any = value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
    checked: float = plain
    if not (issubclass(type(plain), Real) and low <= checked <= high):
        raise LumenError(f"{what} must be a finite number from {low:g} to {high:g}, not {value!r:.60}.")
    return checked


def bound(what: str, value: Any, sign: int) -> float:
    """A lower (``sign`` -1) or upper bound. None, or a number beyond any other, leaves that side open."""
    if value is None or (issubclass(type(value), Real) and sign * value >= LARGEST):
        return sign * math.inf
    return number(what, value)


def ranges(what: str, given: Any, *, single: bool = False) -> dict[str, tuple[Any, Any]]:
    """A low and a high value by name. With ``single``, one number stands for both."""
    if not isinstance(given, Mapping | None):
        raise LumenError(f'Give the {what} by name, as in {{"level": (4, 6)}}, not {given!r:.60}.')
    pairs = {}
    for name, value in (given or {}).items():
        ends = listed(value)
        if len(ends) != 2 and not (single and len(ends) == 1):
            raise LumenError(f"Give the {what} of '{name}' as (low, high), not {value!r:.60}.")
        pairs[name] = ends[0], ends[-1]
    return pairs


def listed(values: Any) -> tuple[Any, ...]:
    """One thing, several or none, as a tuple."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        return tuple(values)
    return () if values is None else (values,)


def instance(what: str, value: Any, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise LumenError(f"{what} must be a {kind.__name__}, not a {type(value).__name__}.")
    return value
