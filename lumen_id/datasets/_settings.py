"""How to read a log: the TOML channel map, and the options that override it."""

import codecs
import math
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatch
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias, get_args

import numpy as np

from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id.datasets._run import ROLES
from lumen_id.datasets._units import SECONDS, normalise

_EXTREME = 1e15  # Hz or seconds: past any instrument, and far from overflow


@dataclass(frozen=True)
class ChannelRule:
    """One ``[channels.NAME]`` table. Its steps apply in the order of these fields."""

    source: str | None = None
    formula: str | None = None
    drop: bool = False
    missing: list | None = None
    scale: float = 1.0
    offset: float = 0.0
    unit: str | None = None
    to: str | None = None
    valid: list | None = None
    role: str | None = None

    def __post_init__(self) -> None:
        if self.role is not None:
            check_choice("role", self.role, ROLES)
        if self.valid is not None and len(self.valid) == 2:  # None leaves a limit open
            limits = zip(self.valid, (-math.inf, math.inf), strict=True)
            object.__setattr__(self, "valid", [open_ if limit is None else limit for limit, open_ in limits])
        if not all(isinstance(value, Real) for value in (*(self.valid or ()), *(self.missing or ()))):
            raise LumenError("'valid' and 'missing' must be lists of numbers.")
        if self.valid is not None and not (len(self.valid) == 2 and self.valid[0] <= self.valid[1]):
            raise LumenError(f"'valid' must be [lowest, highest], not {self.valid}.")


@dataclass(frozen=True)
class Settings:
    """A whole channel map. docs/logs.md explains each key."""

    layout: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    time: str | None = None
    time_unit: str | None = None
    time_format: str | None = None
    recorded_rate: float | None = None
    clock_offset: float = 0.0
    merge: bool = False
    align: str | None = None
    rate: float | None = None
    max_gap: float | None = None
    causal: bool = True
    burn: bool | str = False
    burn_threshold: float | None = None
    burn_margin: float | None = None
    only_mapped: bool = False
    channels: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("rate", "recorded_rate", "max_gap"):
            if (value := getattr(self, name)) is not None and not 1 / _EXTREME < value < _EXTREME:
                raise LumenError(
                    f"The {name.replace('_', ' ')} must be a positive number, between {1 / _EXTREME:g} and "
                    f"{_EXTREME:g}, not {value}."
                )
        if not math.isfinite(self.clock_offset):
            raise LumenError(f"The clock offset must be a number of seconds, not {self.clock_offset}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError as error:
            raise LumenError(
                f"There is no encoding '{self.encoding}'. Name one such as utf-8 or cp1251."
            ) from error
        check_choice("layout", self.layout or "columns", ("columns", "rows"))
        check_choice("decimal mark", self.decimal or "point", ("point", "comma"))
        check_choice("time unit", normalise(self.time_unit or "s"), SECONDS)

    def for_file(self, path: Path) -> "Settings":
        """These settings with the ``[files.PATTERN]`` tables that match a file applied."""
        settings = self
        for pattern, changes in self.files.items():
            if names_file(pattern, path):
                settings = replace(settings, **changes)
        return settings

    def is_label(self, column: str) -> bool:
        """Whether the map makes this column of the log a label."""
        sources = (rule.source or name for name, rule in self.channels.items() if rule.role == "label")
        return column.casefold() in map(str.casefold, sources)


ChannelMap: TypeAlias = PathLike | Mapping[str, Any] | Settings
_PER_FILE = ("layout", "decimal", "encoding", "sheet", "time", "time_unit", "time_format", "recorded_rate")


def names_file(pattern: str, path: Path) -> bool:
    return any(name == pattern or fnmatch(name, pattern) for name in (path.name, path.stem, str(path)))


def load_settings(channel_map: ChannelMap | None, **overrides: Any) -> Settings:
    """Read and check a channel map. Overrides that are not None replace its values."""
    if isinstance(channel_map, Settings):
        settings = channel_map
    elif channel_map is None or isinstance(channel_map, Mapping):
        settings = _build(channel_map or {})
    elif not isinstance(channel_map, str | os.PathLike):
        raise LumenError(f"A channel map is a TOML file or a dictionary, not {channel_map!r:.60}.")
    else:
        try:
            settings = _build(tomllib.loads(Path(channel_map).read_text("utf-8-sig")))
        except (OSError, ValueError) as error:
            raise LumenError(f"Cannot use the channel map {channel_map}: {error}") from error
    return replace(settings, **_checked(Settings, overrides, "the options"))


def _build(content: Mapping[str, Any]) -> Settings:
    settings = Settings(**_checked(Settings, content, "the channel map"))
    files = {}
    for pattern, changes in settings.files.items():
        files[str(pattern)] = _checked(Settings, changes, f"[files.{pattern}]")
        for key in files[str(pattern)]:
            check_choice(f"key in [files.{pattern}]:", key, (*_PER_FILE, "clock_offset"))
    rules = {
        name: ChannelRule(**_checked(ChannelRule, rule, f"[channels.{name}]"))
        for name, rule in settings.channels.items()
    }
    return replace(settings, channels=rules, files=files)


def _checked(kind: type, content: Any, where: str) -> Mapping[str, Any]:
    """The keys that have a value. Misspelt keys and values of the wrong type are refused."""
    if not isinstance(content, Mapping):
        raise LumenError(f"{where} must be a table of keys and values, not {content!r}.")
    types: dict[str, Any] = {entry.name: get_args(entry.type) or (entry.type,) for entry in fields(kind)}
    checked = {}
    for key, value in content.items():
        check_choice(f"key in {where}:", key, types)
        if value is None:
            continue
        value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        if list in types[key] and isinstance(value, tuple | int | float):
            value = list(value) if isinstance(value, tuple) else [value]
        elif bool in types[key] and isinstance(value, int):
            value = bool(value)
        if not isinstance(value, types[key] + (int,) * (float in types[key])):
            raise LumenError(f"'{key}' in {where} must be a {types[key][0].__name__}, not {value!r:.60}.")
        checked[key] = value
    return checked
