"""What attributes, remarks and LabVIEW's waveforms say about time, and how much that counts."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from lumen_id.datasets._logs._clocks._names import plain
from lumen_id.datasets._recording import Axis
from lumen_id.datasets._run import attribute_value
from lumen_id.datasets._units import SECONDS, normalise

_RATE = r"sampl(e|ing)[ _]?(rate|frequency)([ _]?hz)?|rate_hz"
_STEP = r"(sampl(e|ing)|time)[ _]?(interval|period|step)|sampl(e|ing)[ _]?time|(wf_|x[ _]?)?increment"
_FIRST = r"wf_start_offset|t0|start|x[ _]?(start|origin|zero)"
# The power that makes each a step. FS and dT mean other things.
_SYMBOLS = {"fs": -1, "Fs": -1, "dt": 1, "Ts": 1}
_HERTZ = {"Hz": 1.0, "kHz": 1e3, "MHz": 1e6, "S/s": 1.0, "kS/s": 1e3, "MS/s": 1e6, "GS/s": 1e9}
_REMARK = re.compile(
    r"[#%\s]*(?P<key>[A-Za-z][A-Za-z_ 0]*?) *(?:[\[(](?P<stated>[^\])]*)[\])])?[ :=,;\t]+"
    r"(?P<number>[-+]?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?)[ ,;\t]*(?P<unit>[A-Za-zµμ/]*)[ ,;\t]*"
)
_YEAR_1971 = 365 * 86400.0  # a start before it is a zero: LabVIEW's is in 1904, and others' in 1970


def real_start(unix_time: float | None) -> float | None:
    return unix_time if unix_time is not None and unix_time > _YEAR_1971 else None


def waveform_axis(source: str, step: float, first: float, unit: str, start: float | None, block: Any) -> Axis:
    """The axis of a LabVIEW waveform, which was written ``block`` samples at a time.

    LabVIEW writes a step of 1 s when it knows none. Such a step is believed only of a waveform that was
    acquired in blocks, at a real time.
    """
    unit, origin = normalise(unit) or "s", real_start(start)
    if step != 1 or unit != "s":
        return Axis(source, step=step, first=first, unit=unit, origin=origin)
    standing: Any = "stated" if origin is not None and block != 1 else "placeholder"
    return Axis(source, step=step, first=first, origin=origin, standing=standing)


def _step(number: float, unit: str, *, rate: bool) -> float | None:
    """The seconds between samples, from a rate or a step in this unit. None if it is no such unit."""
    if rate:
        hertz = _HERTZ.get(normalise(unit.replace("Sa", "S")) or "Hz")
        return hertz and 1 / (number * hertz)
    seconds = SECONDS.get(normalise(unit) or "s")
    return seconds and number * seconds


def unit_beside(key: str, attributes: Mapping[str, Any]) -> str:
    """The text of an attribute such as ``time_unit`` or ``sampleRateUnits``."""
    wanted = plain(key) + "unit"
    found = (value for name, value in attributes.items() if plain(str(name)).removesuffix("s") == wanted)
    return str(attribute_value(next(found, "")))


def attribute_axis(attributes: Mapping[str, Any]) -> Axis | None:
    """The step that a free attribute or a scalar gives."""
    values = {str(key): attribute_value(value) for key, value in attributes.items()}
    numbers = {key: float(value) for key, value in values.items() if isinstance(value, int | float)}
    first = next((numbers[key] for key in ("wf_start_offset", "t0") if key in numbers), 0.0)
    positive = {key: value for key, value in numbers.items() if value > 0}
    for key, value in positive.items():
        rate = bool(re.fullmatch(_RATE, key, re.IGNORECASE))
        if rate or (re.fullmatch(_STEP, key, re.IGNORECASE) and key.casefold() != "increment"):
            time_unit = unit_beside("time", values)
            unit = unit_beside(key, values) or ("" if rate else time_unit)
            if step := _step(value, unit, rate=rate):
                first *= SECONDS.get(normalise(time_unit), 1)
                return Axis(f"the attribute '{key}'", step=step, first=first, standing="stated")
    for key in filter(positive.__contains__, _SYMBOLS):
        return Axis(f"'{key}' = {positive[key]:g}", step=positive[key] ** _SYMBOLS[key], standing="symbol")
    return None


def remark_axis(lines: Iterable[str]) -> Axis | None:
    """The step in a line above a table, such as ``Sample Interval,1e-4`` or ``Sample rate: 2 kHz``."""
    first, found = 0.0, []
    for match in filter(None, (_REMARK.fullmatch(line[:200]) for line in lines)):
        key, number = match["key"].casefold(), float(match["number"].replace(",", "."))
        unit, rate = match["stated"] or match["unit"], bool(re.fullmatch(_RATE, key))
        if re.fullmatch(_FIRST, key):
            first = _step(number, unit, rate=False) or 0.0
        elif (rate or re.fullmatch(_STEP, key)) and number > 0 and (step := _step(number, unit, rate=rate)):
            sure = bool(unit) or (not rate and number < 1)  # a bare 10 is as often milliseconds
            found.append((sure, match["key"], step))
    if not found:
        return None
    sure, key, step = max(reversed(found), key=lambda remark: remark[0])
    return Axis(f"the line '{key}'", step=step, first=first, standing="stated" if sure else "symbol")
