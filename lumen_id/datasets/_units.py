"""Units as logs spell them, and conversion through pint, which loads only when it is needed."""

import re
import unicodedata
from functools import cache
from typing import Any

import numpy as np

from lumen_id._errors import LumenError

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}

# Each line has a unit's name, then other spellings. Letter case matters only where it tells two apart.
_SPELLINGS = """
s sec secs second seconds | ms msec millis millisecond milliseconds | ns nanos nanosecond nanoseconds
us μs usec micros microsecond microseconds | min mins minute minutes | h hr hour hours | d day days
bar bara bar(a) bar_a barabs | barg bar(g) bar_g barü | mbar | psi psia psi(a) | psig psi(g)
Pa | hPa | kPa kpaa kpa(a) | kPag kpa(g) | MPa mpa(a) | MPag mpa(g) | atm | torr
K kelvin °k degk | degC °c oc c celsius deg_c degree_celsius degrees_c | degF °f f fahrenheit deg_f | degR °r
kg | g | lb lbs lbm | kg/s kg/sec | g/s | kg/h kg/hr | lb/s lbm/s lbs/s
l/min lpm | l/s | m^3/s m3/s | m^3/h m3/h
N | kN | lbf | kgf | N*m n·m n.m n-m | rpm rev/min u/min | Hz | kHz | 1/min | 1/s | rad/s | rad | deg °
V volt volts | mV | A | mA | W | kW | MW | J | kJ | m | mm | cm | m/s | m/s^2 m/s2 | % percent pct | 1 - –
"""
_KNOWN = {
    spelling.casefold(): group.split()[0]
    for group in re.split(r"[|\n]", _SPELLINGS)
    for spelling in group.split()
}
_EXACT = {"mW": "mW", "mPa": "mPa", "Nm": "N*m", "kNm": "kN*m", "MV": "MV", "H": "H"}
_GAUGE = {"barg": ("bar", 1e5), "psig": ("psi", 6894.757293168), "kPag": ("kPa", 1e3), "MPag": ("MPa", 1e6)}
_ATMOSPHERE = 101325.0
_BRACKETED = re.compile(r"(.*?)[\s_]*(?:\[([^\[\]]*)\]|\(((?:[^()]|\(\w\))*)\))")


def _common(text: str) -> str | None:
    text = unicodedata.normalize("NFKC", text).replace(" ", "")
    return _EXACT.get(text) or _KNOWN.get(text.casefold())


def normalise(text: str) -> str:
    """One spelling for a unit, with or without its brackets. An unknown unit stays as it is."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1].strip()
    unit, since, origin = text.partition(" since ")
    return (_common(unit) or unit) + since + origin


def looks_like_unit(text: str) -> bool:
    """Whether a header cell is a common unit, or is all in brackets."""
    return _common(text) is not None or text[:1] + text[-1:] in ("[]", "()")


def split_header(header: str) -> tuple[str, str]:
    """The name and unit in ``p [bar]``, ``p (bar)``, ``p / bar`` or ``p in bar``."""
    if (match := _BRACKETED.fullmatch(header)) and match[1]:
        name, square, unit = match[1], match[2] is not None, (match[2] or match[3] or "").strip()
        index = unit.isdigit() and (unit != "1" or header[len(name)] != " " or not square)
        if not index and (square or _common(unit) or (len(unit) > 1 and _parse(unit) is not None)):
            return name, normalise(unit)
    if (match := re.fullmatch(r"(.+?)(?: / | in |, )(\S+)", header)) and _common(match[2]):
        return match[1], normalise(match[2])
    return header, ""


@cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()


def _parse(unit: str) -> Any:
    """The pint unit, or None. pint evaluates powers, so only small ones are passed to it."""
    unit = re.sub(r"(?<=[A-Za-z])(-?\d)\b", r"^\1", unit).replace("**", "^")
    if len(unit) > 40 or re.search(r"\d\d\d|\d[\s)]*\^", unit):
        return None
    try:
        return _registry().parse_units(unit)
    except Exception:  # pint's parser raises errors of many types
        return None


@cache
def _linear(unit: str, wanted: str) -> tuple[float, float] | None:
    """The scale and offset from one unit to another, or None if there are none."""
    source, target = (_parse(_GAUGE.get(name, (name,))[0]) for name in (unit, wanted))
    if source is None or target is None or source.dimensionality != target.dimensionality:
        return None
    quantity = _registry().Quantity
    zero, far = (quantity(value, source).to(target).magnitude for value in (0.0, 2.0**20))
    scale = (far - zero) / 2.0**20
    if source.dimensionality == {"[time]": -1}:  # a shaft at 1 Hz turns once a second, not by one radian
        angles = ["radian" in str(quantity(1.0, side).to_root_units().units) for side in (source, target)]
        scale *= (2 * np.pi) ** (angles[1] - angles[0])
    before, after = (_ATMOSPHERE / _GAUGE[name][1] if name in _GAUGE else 0.0 for name in (unit, wanted))
    return scale, zero + before * scale - after


def convert(values: np.ndarray, unit: str, wanted: str, what: str) -> np.ndarray:
    """Convert values where both units are known. Gauge pressure counts from the standard atmosphere."""
    if unit == wanted or not unit or not wanted or normalise(unit) == normalise(wanted):
        return values
    linear = _linear(normalise(unit), normalise(wanted))
    if linear is None:
        raise LumenError(
            f"{what} is in {unit}, which cannot be converted to {wanted}. "
            "Check that it is the right channel, or correct its unit in a channel map."
        )
    return np.asarray(values, np.float64) * linear[0] + linear[1]
