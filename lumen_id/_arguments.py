"""Arguments as people naturally give them: one name for a list, 2.0 for 2, a path for what it holds."""

import os
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, TypeVar

from lumen_id._errors import LumenError

Kind = TypeVar("Kind")

MAX_SEED = 2**63 - 1


def name_list(names: str | Iterable[str] | None) -> list[str]:
    """One name, several or none, as a list."""
    if isinstance(names, str):
        return [names]
    listed = list(names) if isinstance(names, Iterable) else [] if names is None else [names]
    if not all(isinstance(name, str) for name in listed):
        raise LumenError(f'Give names as text, such as ["p_cc", "r_of"], not {names!r:.60}.')
    return [str(name) for name in listed]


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
