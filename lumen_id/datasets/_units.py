"""Units as logs spell them, and conversion through pint, which loads only when it is needed."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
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

# To pint almost any short word is a unit: "in", "cc", "at", "rod". In a header, only these symbols count.
_SYMBOL = re.compile(
    r"[μumkMG]?(m|g|s|[lL]|N|Pa|bar|V|A|W|J|Wh|Ah|VA|Hz|Ω|[oO]hms?|mol|K|rad)|n[mA]|h|ft|gal|gpm|pp[mb]|mph|ksi"
    r"|dB[AmW]?|counts?|(mm|cm|in)(Hg|H2O)|rev|rps|hp|BTU|cP|cSt|delta_deg[CF]|inch(es)?|feet|degrees?|radians?"
    r"|(milli|centi|kilo)?(met(er|re)|gram|lit(er|re)|newton|pascal|watt|joule|amp(ere)?|volt)s?|hertz"
)
_ONLY_IN_COMPOUNDS = ("in", "cc", "t")  # in/s, cc/min, t/h


def _common(text: str) -> str | None:
    text = unicodedata.normalize("NFKC", text).replace(" ", "")
    return _EXACT.get(text) or _KNOWN.get(text.casefold())


def normalise(text: str) -> str:
    """One spelling for a unit, with or without its brackets. An unknown unit stays as it is."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1].strip()
    unit, since, origin = re.sub(r"(?i)\s+since\s+", " since ", text).partition(" since ")
    return (_common(unit) or unit) + since + origin


def looks_like_unit(text: str) -> bool:
    """Whether a header cell is a common unit, or is all in brackets."""
    return _common(text) is not None or text[:1] + text[-1:] in ("[]", "()")


def _is_unit(text: str) -> bool:
    """Whether text is a common unit, or a product of powers of engineering symbols."""
    if _common(text):
        return True
    factors = re.split(r"[/*·. ]+", unicodedata.normalize("NFKC", text).replace("**", "^"))
    symbols = [re.sub(r"(?<=\D)\^?[-−]?\d$", "", factor) for factor in factors]
    return text != "N/A" and all(
        _SYMBOL.fullmatch(symbol)
        or ((len(symbol) > 1 or not symbol.isalpha()) and _common(symbol))
        or (len(symbols) > 1 and symbol in _ONLY_IN_COMPOUNDS)
        for symbol in symbols
    )


def split_header(header: str) -> tuple[str, str]:
    """The name and unit in ``p [bar]``, ``p (bar)``, ``p / bar`` or ``p in bar``."""
    if (match := _BRACKETED.fullmatch(header)) and match[1]:
        name, square, unit = match[1], match[2] is not None, (match[2] or match[3] or "").strip()
        index = re.fullmatch(r"\d[\d, ]*", unit) and (unit != "1" or header[len(name)] != " " or not square)
        if not index and (square or _is_unit(unit)):
            return name, normalise(unit)
    if (match := re.fullmatch(r"(.+?)(?: / | in |, )(\S+)", header)) and (common := _common(match[2])):
        # One letter counts only as an SI symbol: "O / F" is a mixture ratio, and not in Fahrenheit.
        return (match[1], common) if len(match[2]) > 1 or common in (match[2], "deg") else (header, "")
    return header, ""


def split_headers(headers: Sequence[str]) -> list[tuple[str, str]]:
    """Each name and unit. Beside ``p (B)`` or ``T (max)``, ``p (A)`` and ``T (min)`` are whole names."""
    split = [split_header(header) for header in headers]
    qualified = {name.rpartition("(")[0].strip() for name, unit in split if not unit and name.endswith(")")}
    return [
        (header, "") if name in qualified and re.search(r"\(([A-Za-z]|[Mm]in)\)$", header) else (name, unit)
        for header, (name, unit) in zip(headers, split, strict=True)
    ]


def only_unit(name: str, spellings: Iterable[str | None]) -> str:
    """The unit that the rows of a channel state, or "". They may spell it in several ways."""
    units = sorted({normalise(str(text)) for text in spellings if text})
    if len(units) > 1:
        raise LumenError(f"'{name}' is given in {' and in '.join(units)}. Export it in one unit.")
    return "".join(units)


@cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()


def _parse(unit: str) -> Any:
    """The pint unit, or None. pint evaluates powers, so only small ones are passed to it."""
    unit = re.sub(r"(?<=[A-Za-z])(-?\d)\b", r"^\1", unit).replace("**", "^")
    unit = re.sub(r"(?<=[\w)])\.(?=[A-Za-z(])", "*", unit)  # Modelica writes J/(kg.K)
    if len(unit) > 40 or re.search(r"\d\d\d|\d[\s)]*\^", unit):
        return None
    try:
        return _registry().parse_units(unit)
    except Exception:  # pint's parser raises errors of many types
        return None


def _angle_factor(source: Any, target: Any) -> float | None:
    """What pint's factor lacks, or None for two kinds of quantity. To pint, angles and counts are numbers."""
    quantity = _registry().Quantity
    roots = [dict(quantity(1.0, side).to_root_units().unit_items()) for side in (source, target)]
    extra = {name: roots[1].get(name, 0) - roots[0].get(name, 0) for name in {*roots[0], *roots[1]}}
    extra = {name: power for name, power in extra.items() if power}
    if not extra:
        return 1.0
    if len(extra) > 1 or (name := next(iter(extra))) not in ("radian", "count"):
        return None
    # A frequency counts turns or events: a shaft at 1 Hz turns once a second, not by one radian.
    plain = dict(quantity(1.0, target if name in roots[0] else source).unit_items())
    of_time = all(set(quantity(1.0, part).dimensionality) == {"[time]"} for part in plain)
    hertz = any(part.endswith("hertz") for part in plain)
    if abs(extra[name]) != 1 or not (hertz or (of_time and source.dimensionality["[time]"] < 0)):
        return None
    return (2 * np.pi) ** extra[name] if name == "radian" else 1.0


@cache
def linear_map(unit: str, wanted: str) -> tuple[float, float] | None:
    """The scale and offset from one unit to another, or None if there are none."""
    import pint

    source, target = (_parse(_GAUGE.get(name, (name,))[0]) for name in (unit, wanted))
    if source is None or target is None:
        return None
    points = np.array([0.0, 1.0, 2.0**20])
    try:
        with np.errstate(all="ignore"):
            zero, one, far = _registry().Quantity(points, source).to(target).magnitude
            scale, factor = (far - zero) / points[2], _angle_factor(source, target)
    except pint.PintError:  # another dimension, or a temperature against a difference of temperatures
        return None
    if factor is None or not np.isfinite(scale) or not np.isclose(one, zero + scale, rtol=1e-9, atol=0):
        return None  # decibels are not linear, and do not say whether they compare powers or amplitudes
    scale *= factor
    before, after = (_ATMOSPHERE / _GAUGE[name][1] if name in _GAUGE else 0.0 for name in (unit, wanted))
    return float(scale), float(zero + before * scale - after)


def conversion(unit: str, wanted: str, what: str) -> tuple[float, float]:
    """The scale and offset that `convert` applies."""
    if unit == wanted or not unit or not wanted or normalise(unit) == normalise(wanted):
        return 1.0, 0.0
    linear = linear_map(normalise(unit), normalise(wanted))
    if linear is None:
        raise LumenError(
            f"{what} is in {unit}, which cannot be converted to {wanted}. "
            "Check that it is the right channel, or correct its unit in a channel map."
        )
    return linear


def convert(values: np.ndarray, unit: str, wanted: str, what: str) -> np.ndarray:
    """Convert values where both units are known. Gauge pressure counts from the standard atmosphere."""
    scale, offset = conversion(unit, wanted, what)
    return values if (scale, offset) == (1, 0) else np.asarray(values, np.float64) * scale + offset
