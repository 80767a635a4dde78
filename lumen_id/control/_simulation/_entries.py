"""Gymnasium's observations, actions and infos as flat numbers and text, each under a name."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from lumen_id._arguments import name_list
from lumen_id._errors import LumenError

Entries: TypeAlias = dict[str, float | str]
Names: TypeAlias = str | Sequence[str] | Mapping[str, str] | None


def entries(value: Any, prefix: str = "") -> Entries:
    """Each number or text in a nest of dictionaries, tuples and arrays, with its path as its name."""
    found: Entries = {}
    for name, entry in _walk(value, "" if isinstance(value, Mapping) else prefix):
        found[unused(name, "_", found)] = entry
    return found


def unused(name: str, suffix: str, taken: Container[str]) -> str:
    while name in taken:
        name += suffix
    return name


def _walk(value: Any, name: str) -> Iterator[tuple[str, float | str]]:
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(part, f"{name}_{key}" if name else str(key))
    elif isinstance(value, str):
        yield name, value
    elif (array := _numbers(value)) is not None:
        for i, entry in enumerate(array.ravel().tolist()):
            yield f"{name}_{i}" if array.ndim else name, float(entry)
    elif isinstance(value, list | np.ndarray):
        for i, part in enumerate(value.ravel() if isinstance(value, np.ndarray) else value):
            if not isinstance(part, list | str):
                yield from _walk(part, f"{name}_{i}")


def _numbers(value: Any) -> np.ndarray | None:
    with suppress(ValueError):  # a ragged list
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    return None


class Naming:
    """The user's names for the entries of every observation, or of every action.

    The first value settles which entry has which name, since the order of a dictionary may change from one
    to the next: ``spaces.Dict`` sorts its keys, and an environment or a policy need not. A name that is a
    key goes to that key, and the others go in order.
    """

    def __init__(self, what: str, prefix: str, names: Names) -> None:
        self._what, self._prefix = what, prefix
        self._keys = list(map(str, names)) if isinstance(names, Mapping) else None
        self._names = (
            None if names is None else name_list(names.values() if isinstance(names, Mapping) else names)
        )
        self._places: dict[str, str] = {}

    def __call__(self, value: Any) -> Entries:
        """The entries of ``value``, in the order of the names."""
        found = entries(value, self._prefix)
        if self._names is None:
            return found
        if not self._places or found.keys() != set(self._places.values()):
            self._places = self._match(self._names, list(found), keyed=isinstance(value, Mapping))
        return {name: found[place] for name, place in self._places.items()}

    def _match(self, names: list[str], places: list[str], *, keyed: bool) -> dict[str, str]:
        if not len(names) == len(set(names)) == len(places):
            raise LumenError(
                f"The {self._what} has {len(places)} entries. Give that many different names for it."
            )
        # A key that holds an array of one number stands for that number.
        by_key = {p.removesuffix("_0"): p for p in places if f"{p.removesuffix('_0')}_1" not in places}
        by_key = by_key | {place: place for place in places} if keyed else {}
        keys = self._keys or names
        matched = {name: by_key[key] for name, key in zip(names, keys, strict=True) if key in by_key}
        left = [place for place in places if place not in matched.values()]
        stems = list(dict.fromkeys(re.sub(r"(_\d+)+$", "", place) for place in left))
        # Actions are often drawn from their space, which has lost the order in which they were declared.
        resorted = keyed and self._what == "action" and len(stems) > 1 and stems == sorted(stems)
        if resorted or (left and self._keys) or len(left) + len(matched) != len(names):
            raise LumenError(
                f"The names {', '.join(names)} do not say which of the {self._what}'s entries "
                f"{', '.join(places)} each belongs to, and Gymnasium sorts a dictionary's keys. Use the keys "
                f"as names, or give a name for each key, as in {{'{places[0]}': 'NAME', ...}}."
            )
        return {name: matched.get(name) or left.pop(0) for name in names}
