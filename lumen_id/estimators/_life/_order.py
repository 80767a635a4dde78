"""The order of a unit's firings: by recorded time, else by the dates and numbers in their file names."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, time
from pathlib import PurePath
from typing import Any, NamedTuple

ORDERS = ("auto", "given")

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_YEAR, _PART, _APART = r"(?P<year>(?:19|20)\d\d)", r"(?P<{}>\d\d?)", r"[-_. /]"
_NAMED = rf"(?<![a-z])(?P<month>{'|'.join(_MONTHS)})[a-z]*"
_DAY, _MONTH = _PART.format("day"), _PART.format("month")
_CLEAR = (
    f"{_YEAR}{_APART}{_MONTH}{_APART}{_DAY}",
    rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)(?:\d{{4}}|\d{{6}})?",
    f"{_DAY}{_APART}?{_NAMED}{_APART}?{_YEAR}",
    f"{_NAMED}{_APART}?{_DAY},?{_APART}{_YEAR}",
    f"{_YEAR}{_APART}?{_NAMED}{_APART}?{_DAY}",
)
# All the names are read in one way: the first of these that gives each of them a date.
_DATE_FORMS = {
    "": _CLEAR,
    ", read as day first": (f"{_DAY}{_APART}{_MONTH}{_APART}{_YEAR}", *_CLEAR),
    ", read as month first": (f"{_MONTH}{_APART}{_DAY}{_APART}{_YEAR}", *_CLEAR),
}


class Order(NamedTuple):
    """The firings' ``positions``, oldest first, and in words the ``basis`` for that."""

    positions: list[int]
    basis: str


def firing_order(attributes: Sequence[Mapping[Any, Any]]) -> Order:
    """The order of the runs with these attributes. What nothing dates keeps the order that it was given in."""
    starts = [_recorded(str(own.get("start", ""))) for own in attributes]
    dated = [start if isinstance(start, datetime) else None for start in starts]
    positions, basis = _by_name([str(own.get("source", "")) for own in attributes], dated)
    if not basis and all(isinstance(start, time) for start in starts) and len(set(starts)) > 1:
        return Order(sorted(positions, key=lambda i: str(starts[i])), "their recorded times of day")
    basis = basis or "the order given"
    if len(set(dated) - {None}) > 1:
        timed = iter(sorted((i for i in positions if dated[i]), key=lambda i: str(dated[i])))
        positions = [next(timed) if dated[i] else i for i in positions]
        basis = "their recorded times" + (
            "" if all(dated) else f" where they have one, and otherwise {basis}"
        )
    return Order(positions, basis)


def _recorded(text: str) -> datetime | time | None:
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    with suppress(ValueError):
        return time.fromisoformat(text) if ":" in text else None
    return None


def _by_name(sources: list[str], recorded: list[datetime | None]) -> Order:
    """The basis is empty if the files' paths show no order."""
    given = list(range(len(sources)))
    if not all(sources) or len(set(sources)) < 2:
        return Order(given, "")
    paths = [PurePath(source.casefold()).with_suffix("").as_posix() for source in sources]
    # Text and numbers alternate, so like is always compared with like.
    words = [[int(w) if i % 2 else w for i, w in enumerate(re.split(r"(\d+)", path))] for path in paths]
    differing = next((i for i, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1), 0)
    numbered = differing % 2 == 1
    positions = sorted(given, key=words.__getitem__) if numbered else given
    for reading, forms in _DATE_FORMS.items():
        named = [_date(path, forms) for path in paths]
        dates = [date or start for date, start in zip(named, recorded, strict=True)]
        if all(dates) and any(named) and len(set(dates)) > 1:
            by_date = sorted(positions, key=lambda i: (str(dates[i]), words[i]))
            return Order(by_date, f"the dates in their file names{reading}")
    return Order(positions, "the numbers in their file names" * numbered)


def _date(path: str, forms: Sequence[str]) -> datetime | None:
    """The first date in the innermost part of a path that has one."""
    found = []
    for form in forms:
        for match in re.finditer(rf"(?<!\d)(?={form}(?!\d))", path):
            month = _MONTHS.index(match["month"]) + 1 if match["month"].isalpha() else int(match["month"])
            with suppress(ValueError):  # no such day
                date = datetime(int(match["year"]), month, int(match["day"]))
                found.append((path.count("/", 0, match.end("year")), -match.start(), date))
    return max(found)[2] if found else None
