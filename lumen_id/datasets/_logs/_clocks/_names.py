"""The names that people give to time. A name makes a column a candidate, and never more."""

import re

_UNIT = r"s|secs?|seconds|ms|msec|millis|milliseconds|[uμµ]s|micros|microseconds|ns"
_TIME = (
    r"(elapsed|rel|relative|abs|absolute|unix|epoch|test|sim)?(times?|timestamps?|datetime|zeit|temps|tiempo)"
)
_CLEAR = re.compile(rf"{_TIME}({_UNIT}|min|h|utc)?\d*|xvalue|tout|zeitstempel|datenum|stamp")
_LIKELY = re.compile(
    rf"t({_UNIT})?|elapsed({_UNIT})?|epoch({_UNIT})?|secs?|seconds|ms|millis|micros|utc|date|uhrzeit"
)


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def says_time(name: str) -> bool:
    """Whether a name means time and nothing else. ``T_out`` is a temperature, and ``tout`` Simulink's time."""
    if plain(name) == "tout":
        return name == "tout"
    return any(_CLEAR.fullmatch(plain(part)) for part in (name, name.rpartition(".")[2]))


def is_time_name(name: str) -> bool:
    return says_time(name) or bool(_LIKELY.fullmatch(plain(name)))


def is_symbol(name: str) -> bool:
    """Whether a name is as common for a temperature as for time."""
    return name.casefold() in ("t", "ts", "t_s")
