"""What attributes, remarks and LabVIEW's waveforms say about time, and how much that counts."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from lumen_id.datasets._recording import Axis
from lumen_id.datasets._run import attribute_value
from lumen_id.datasets._units import SECONDS, normalise

_RATE = r"sampl(e|ing)[ _]?(rate|frequency)([ _]?hz)?|rate_hz"
_STEP = (
    r"(sampl(e|ing)|time)[ _]?(interval|period|step)|sampl(e|ing)[ _]?time|(wf_|x[ _]?)?increment|hresolution"
)
_FIRST = r"wf_start_offset|t0|start|x[ _]?(start|origin|zero)|hoffset"
_SYMBOLS = {
    "fs": -1,
    "Fs": -1,
    "dt": 1,
    "Ts": 1,
}  # the power that makes each a step; FS and dT mean other things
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


def attribute_axis(attributes: Mapping[str, Any]) -> Axis | None:
    """The step that a free attribute or a scalar gives."""
    values = {str(key): attribute_value(value) for key, value in attributes.items()}
    numbers = {key: float(value) for key, value in values.items() if isinstance(value, int | float)}
    first = next((numbers[key] for key in ("wf_start_offset", "t0") if key in numbers), 0.0)
    positive = {key: value for key, value in numbers.items() if value > 0}
    for key, value in positive.items():
        rate = re.fullmatch(_RATE, key, re.IGNORECASE)
        if rate or (re.fullmatch(_STEP, key, re.IGNORECASE) and key.casefold() != "increment"):
            return Axis(
                f"the attribute '{key}'", step=1 / value if rate else value, first=first, standing="stated"
            )
    for key in filter(positive.__contains__, _SYMBOLS):
        return Axis(f"'{key}' = {positive[key]:g}", step=positive[key] ** _SYMBOLS[key], standing="symbol")
    return None


def remark_axis(lines: Iterable[str]) -> Axis | None:
    """The step in a line above a table, such as ``Sample Interval,1e-4`` or ``Sample rate: 2 kHz``."""
    first, step = 0.0, None
    for match in filter(None, (_REMARK.fullmatch(line[:200]) for line in lines)):
        key, number = match["key"].casefold(), float(match["number"].replace(",", "."))
        unit = match["stated"] or match["unit"]
        seconds, hertz = (
            SECONDS.get(normalise(unit) or "s"),
            _HERTZ.get(normalise(unit.replace("Sa", "S")) or "Hz"),
        )
        if re.fullmatch(_FIRST, key) and seconds:
            first = number * seconds
        elif re.fullmatch(_STEP, key) and seconds and number > 0:
            # A bare 10 is as often milliseconds.
            step = match["key"], number * seconds, bool(unit) or number < 1
        elif re.fullmatch(_RATE, key) and hertz and number > 0:
            step = match["key"], 1 / (number * hertz), bool(unit)
    if step is None:
        return None
    return Axis(
        f"the line '{step[0]}'", step=step[1], first=first, standing="stated" if step[2] else "symbol"
    )
