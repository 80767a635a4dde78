"""Arguments as people naturally give them: one name for a list, 2.0 for 2, a path for what it holds."""

import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

from lumen_id._errors import LumenError

Kind = TypeVar("Kind")

MAX_SEED = 2**63 - 1
LARGEST = 1e30  # beyond any physical quantity, yet its powers in a cost stay finite


def name_list(names: str | Iterable[str] | None) -> list[str]:
    """One name, several or none, as a list."""
    given = tuple(names) if isinstance(names, Mapping) else listed(names)
    if not all(isinstance(name, str) for name in given):
        raise LumenError(f'Give names as text, such as ["p_cc", "r_of"], not {names!r:.60}.')
    return [str(name) for name in given]


def whole_number(option: str, value: Any, low: int, high: int | None = None) -> int:
    """``value`` as an int, if it is a whole number from ``low`` to ``high``."""
    if issubclass(type(value), Real) and value % 1 == 0:
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise LumenError(f"The option '{option}' must be a whole number {allowed}, not {value!r:.60}.")


def as_seed(seed: Any) -> int:
    return whole_number("seed", seed, 0, MAX_SEED)


def opened(value: Any, kind: type[Kind], load: Callable[[Any], Kind], word: str) -> Kind:
    """``value`` if it is of this kind, or what its file holds if it is a path."""
    if isinstance(value, kind):
        return value
    if isinstance(value, str | os.PathLike):
        return load(value)
    raise LumenError(
        f"A {word} or the path of its file is needed here, not a {type(value).__name__}. "
        "Check the order of the arguments."
    )


def store(frozen: object, **fields: Any) -> None:
    """Set fields of a frozen dataclass to their checked form, in its ``__post_init__``."""
    vars(frozen).update(fields)


def number(what: str, value: Any, low: float = -LARGEST, high: float = LARGEST) -> float:
    """``value``, if it is a number from ``low`` to ``high``."""
    plain: Any = value.item() if getattr(value, "size", None) == 1 else value
    if not (issubclass(type(plain), Real) and low <= plain <= high):
        raise LumenError(f"{what} must be a finite number from {low:g} to {high:g}, not {value!r:.60}.")
    return plain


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
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        return tuple(values)
    return () if values is None else (values,)


def instance(what: str, value: Any, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise LumenError(f"{what} must be a {kind.__name__}, not a {type(value).__name__}.")
    return value
