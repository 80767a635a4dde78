"""How to read a log: the TOML channel map, and the options that override it."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeAlias, get_args

from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id.datasets._run import ROLES
from lumen_id.datasets._units import SECONDS, normalise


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
        if not all(isinstance(value, int | float) for value in (*(self.valid or ()), *(self.missing or ()))):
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
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise LumenError(f"The {name.replace('_', ' ')} must be a positive number, not {value}.")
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


def load_settings(channel_map: ChannelMap | None, overrides: Mapping[str, Any]) -> Settings:
    """Read and check a channel map. Overrides that are not None replace its values."""
    if isinstance(channel_map, Settings):
        settings = channel_map
    elif channel_map is None or isinstance(channel_map, Mapping):
        settings = _build(channel_map or {})
    else:
        try:
            settings = _build(tomllib.loads(Path(channel_map).read_text("utf-8-sig")))
        except (OSError, ValueError) as error:
            raise LumenError(f"Cannot use the channel map {channel_map}: {error}") from error
    return replace(settings, **{key: value for key, value in overrides.items() if value is not None})


def _build(content: Mapping[str, Any]) -> Settings:
    settings = Settings(**_checked(Settings, content, "the channel map"))
    for pattern, changes in settings.files.items():
        for key in _checked(Settings, changes, f"[files.{pattern}]"):
            check_choice(f"key in [files.{pattern}]:", key, (*_PER_FILE, "clock_offset"))
    rules = {
        name: ChannelRule(**_checked(ChannelRule, rule, f"[channels.{name}]"))
        for name, rule in settings.channels.items()
    }
    return replace(settings, channels=rules)


def _checked(kind: type, content: Any, where: str) -> Mapping[str, Any]:
    """Refuse misspelt keys and values of the wrong type."""
    if not isinstance(content, Mapping):
        raise LumenError(f"{where} must be a table of keys and values, not {content!r}.")
    types: dict[str, Any] = {entry.name: get_args(entry.type) or (entry.type,) for entry in fields(kind)}
    for key, value in content.items():
        check_choice(f"key in {where}:", key, types)
        if not isinstance(
            value, types[key] + (int,) * (float in types[key]) + (tuple,) * (list in types[key])
        ):
            raise LumenError(f"'{key}' in {where} must be a {types[key][0].__name__}, not {value!r}.")
    return content
