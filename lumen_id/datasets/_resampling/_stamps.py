"""Time stamps of any kind, as seconds."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lumen_id._errors import LumenError
from lumen_id.datasets._recording import UNNAMED_STAMP, Column, encode_text
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import SECONDS, normalise

_STAMP = (
    r"^(?:(?P<date>.*?[^:\d].*?\d),?[ T_]+)?(?P<first>\d+):(?P<second>\d\d)(?::(?P<third>\d\d))?"
    r"(?:[.,:](?P<fraction>\d+))? ?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|GMT)?"
    r"(?:(?P<zone>[+-]\d\d):?(?P<zone_minutes>\d\d)?)?$"
)
DAY = SECONDS["d"]
TIME_OF_DAY = 2 * DAY  # an origin before this Unix time has no date
YEAR = 3.2e7  # seconds; no test is longer
YEAR_1904 = -2_082_844_800.0  # LabVIEW's zero, as Unix time
_LABVIEW = (3e9, 5e9)  # its seconds from 1999 to 2062, which as Unix time would be after 2065
_EPOCH = (6e8, 4e9)  # Unix time from 1989 to 2096
# Counts of days: the range in which they are dates, and the count on 1 January 1970.
_DATENUM = (7.2e5, 7.6e5, 719529.0)  # MATLAB
_SERIAL = (25569.0, 55000.0, 25569.0)  # spreadsheets
_JULIAN = (2.44e6, 2.48e6, 2440587.5)


def typical_step(time: np.ndarray) -> float:
    """The median step forward, or NaN if there is none."""
    steps = np.diff(time[np.isfinite(time)] if len(time) < 2**20 else time[: 2**20])
    steps = steps[steps > 0]
    return float(np.median(steps)) if len(steps) else np.nan


def to_seconds(
    column: Column, settings: Settings, dates: Column | None = None
) -> tuple[np.ndarray, float | None]:
    """Seconds, NaN where unreadable, and the Unix time of second zero if the stamps are absolute."""
    if column.text:
        return _from_text(column, settings, dates)
    if column.values.dtype.kind == "M":
        return _from_dates(column.values)
    unit, _, since = column.unit.partition(" since ")
    if unit not in ("", "1", *SECONDS) and not settings.time_unit:
        raise LumenError(
            f"The time column '{column.name}' is in {unit}. Name its true unit with --time-unit."
        )
    scale = stated_scale(column, settings) or _guess_scale(column)
    values = column.values
    known = values[np.isfinite(values[:1000]).nonzero()]
    middle = np.median(known) if len(known) else np.nan
    zero = _reference(since) if since else _implied_zero(middle, scale)
    if not len(known) or (zero is None and scale != DAY):
        return values if scale == 1 else values / round(1 / scale) if scale < 1 else values * scale, None
    first = known[np.argmax(np.abs(known - middle) * scale < YEAR)]
    seconds = (values - first) * scale
    # A large count resolves only some microseconds, and one of days is often printed with too few digits.
    digits = min(9, int(np.ceil(-np.log10(4 * np.spacing(abs(middle) + 1e-9) * scale))) - 1)
    step = typical_step(seconds[:1000])
    if scale == DAY and (step > 0.1 or (step > 4e-3 and abs(step - round(step, 3)) < 1e-4)):
        digits = min(digits, 3)
    return np.round(seconds, digits), None if zero is None else round(zero + float(first * scale), digits)


def stated_scale(column: Column, settings: Settings) -> float | None:
    """The seconds in the unit that the user, the column or the end of its name gives."""
    suffix = re.split(r"[\s_]|(?<=[a-z])(?=[A-Z])", column.name)[-1]
    stated = (settings.time_unit or "", column.unit.partition(" since ")[0], suffix)
    return next((SECONDS[unit] for unit in map(normalise, stated) if unit in SECONDS), None)


def unix_time(date: np.datetime64) -> float:
    return float((date - np.datetime64("1970-01-01")) / np.timedelta64(1, "s"))


def unix_scale(count: float) -> float | None:
    """The seconds in a unit of this count, if it has the size of Unix time in s, ms, us or ns."""
    return next((scale for scale in (1.0, 1e-3, 1e-6, 1e-9) if _EPOCH[0] < count * scale < _EPOCH[1]), None)


def _reference(text: str) -> float | None:
    """The Unix time of the date in "days since 2024-5-1 10:00 +02:00". One such as "ignition" has none."""
    match = re.fullmatch(r"(\d{1,4})[-/](\d\d?)[-/](\d\d?)(?:[ T]+(.*))?", text.strip())
    if match is None:
        return None
    # The date may lie outside the range of pandas, so only its time of day and zone go there.
    clock = re.sub(r"(?<=\d) +(?=\d)", " +", match[4] or "00:00")  # a zone may lack its plus sign
    time_of_day = pd.to_datetime(f"1970-01-01 {clock}", errors="coerce", utc=True)
    try:
        day = np.datetime64(f"{match[1]:0>4}-{match[2]:0>2}-{match[3]:0>2}")
    except ValueError:
        return None
    return None if pd.isna(time_of_day) else unix_time(day) + time_of_day.timestamp()


def _implied_zero(count: float, scale: float) -> float | None:
    """The Unix time of count zero, where the count is too large to be elapsed time."""
    if scale == DAY:
        return next(
            (-day * scale for low, high, day in (_DATENUM, _SERIAL, _JULIAN) if low < count < high), None
        )
    if scale == 1 and _LABVIEW[0] < count < _LABVIEW[1]:
        return YEAR_1904
    return 0.0 if unix_scale(count * scale) == 1 else None


def _is_round(value: float) -> bool:
    return abs(float(f"{value:.2g}") / value - 1) < 2e-4


def _guess_scale(column: Column) -> float:
    """The unit of bare numbers: Unix time shows in their size; others are seconds if that is plausible."""
    values = column.values[: 2**16]
    step = typical_step(values)
    if np.isnan(step):
        return 1.0
    middle = np.nanmedian(values)
    if (scale := unix_scale(middle)) and scale < 1:
        return scale
    datenum = any(low < middle < high for low, high, _ in (_DATENUM, _JULIAN))
    # Their few digits make the steps uneven, so take the mean of the usual ones.
    steps = np.diff(values)
    step = float(steps[abs(steps / step - 1) < 0.5].mean()) if datenum and step in steps else step
    odd = not _is_round(step)
    if datenum and step < 1e-3 and odd and not _is_round(1 / step) and _is_round(step * DAY):
        return DAY
    uneven_counts = step >= 4 and np.all(steps[steps > 0] % 1 == 0) and np.mean(steps == step) < 0.9
    # Whole numbers are as often milliseconds, except under the names that this package gives to seconds.
    counts = step >= 2 and step % 1 == 0 and column.name.casefold() not in ("time", "t")
    slow = step in (30, 3600, DAY) or (step % 60 == 0 and step < 2000)  # as a historian logs
    usual = (step < 20 and not uneven_counts and not counts) or (slow and column.name != UNNAMED_STAMP)
    serial = 20_000 < middle < 80_000 and step < 0.05 and odd and _is_round(round(step * DAY, 3) or np.pi)
    in_minutes = step < 1 and odd and _is_round(step * 1440)
    days = serial or (datenum and (step == 1 or step < 1e-3 or in_minutes))
    if (usual or (scale == 1 and step < 100)) and not days:
        return 1.0
    other = "d" if days else "ms" if step < 2000 else "us"
    raise LumenError(
        f"The time column '{column.name}' has no unit, and steps by {step:.6g}. That could be seconds "
        f"({1 / step:.4g} Hz) or {other} ({1 / step / SECONDS[other]:.4g} Hz). "
        f"Pass --time-unit s or --time-unit {other}."
    )


def _from_dates(dates: np.ndarray) -> tuple[np.ndarray, float | None]:
    first = dates[np.argmin(np.isnat(dates))]
    if np.isnat(first):
        return np.full(len(dates), np.nan), None
    return (dates - first) / np.timedelta64(1, "s"), unix_time(first)


def _arrow(values: Any) -> Any:
    return pa.chunked_array([pa.array(values, pa.string())]) if isinstance(values, np.ndarray) else values


def _from_text(column: Column, settings: Settings, dates: Column | None) -> tuple[np.ndarray, float | None]:
    text = _arrow(column.values)
    if dates is not None:
        text = pc.binary_join_element_wise(_arrow(dates.values), text, " ")
    if settings.time_format:
        parsed = pd.to_datetime(text.to_pandas(), format=settings.time_format, errors="coerce", utc=True)
        return _from_dates(parsed.dt.tz_convert(None).to_numpy())
    for zone in (None, "UTC"):
        try:
            text[:10].cast(pa.timestamp("ns", zone))
            return _from_dates(text.cast(pa.timestamp("ns", zone)).to_numpy())
        except pa.ArrowInvalid:
            continue
    # A spreadsheet leaves the time of day out at midnight.
    text = pc.replace_substring_regex(text, r"^(\d{1,4}[-/. ]\w+[-/. ]\d{2,4})$", r"\1 0:00:00")
    parts = pc.extract_regex(text, _STAMP)

    def part(name: str) -> Any:
        cells = pc.struct_field(parts, name)
        return pc.if_else(pc.equal(cells, ""), None, cells)

    seconds, period = _time_of_day(part, column.name, settings)
    if part("date").null_count == len(text):
        known = np.flatnonzero(np.isfinite(seconds))
        steps = np.diff(seconds[known])
        seconds[known[1:]] += period * np.cumsum((steps < -0.9 * period) * 1.0 - (steps > 0.9 * period))
        return np.round(seconds - seconds[known[:1]].sum(), 9), float(seconds[known[:1]].sum())
    return _with_dates(seconds, part("date"), column.name)


def _time_of_day(part: Any, name: str, settings: Settings) -> tuple[np.ndarray, float]:
    """Seconds since midnight, and after how many this clock turns over."""
    first, second, third, zone, zone_minutes = (
        part(key).cast("float64").to_numpy() for key in ("first", "second", "third", "zone", "zone_minutes")
    )
    fraction = np.nan_to_num(part("fraction").cast("float64").to_numpy())
    digits = np.nan_to_num(pc.utf8_length(part("fraction")).to_numpy())
    whole_seconds = len(np.unique(np.nan_to_num(third)))
    if np.all(digits[digits > 0] == 4) and 500 < fraction.max() < 1000 and whole_seconds > 2:
        digits = np.minimum(digits, 3)  # milliseconds, padded to four digits
    fraction = fraction / 10.0**digits
    if np.isfinite(first).any() and np.isnan(third).all() and part("date").null_count == len(first):
        unit = "s" if digits.any() else normalise(settings.time_unit or "")
        if unit not in ("s", "min"):
            raise LumenError(
                f"'{name}' could hold minutes and seconds, or hours and minutes. "
                "Pass --time-unit s for the first, or --time-unit min."
            )
        if unit == "s":
            return 60 * first + second + fraction, 3600.0
    half = pc.utf8_lower(part("half")).fill_null("").to_numpy()
    hours = np.where(half == "", first, first % 12 + 12 * (half == "pm"))
    shift = np.nan_to_num(3600 * zone + np.copysign(60 * np.nan_to_num(zone_minutes), zone))
    return 3600 * hours + 60 * second + np.nan_to_num(third) + fraction - shift, DAY


def _with_dates(seconds: np.ndarray, dates: Any, name: str) -> tuple[np.ndarray, float | None]:
    """Add the dates, read with the day or the month first: whichever makes one unbroken log."""
    codes, texts = encode_text(dates)
    readings = []
    for day_first in (True, False):
        days = np.array([*(_date(text, day_first) for text in texts), np.nan])[codes]
        known = np.flatnonzero(np.isfinite(days + seconds))
        if len(known):
            time = np.round((days - days[known[0]]) + (seconds - seconds[known[0]]), 9)
            readings.append((len(known), time, float(days[known[0]] + seconds[known[0]])))
    if not readings:
        return np.full(len(seconds), np.nan), None
    readings = [reading for reading in readings if reading[0] == max(other[0] for other in readings)]
    if not np.array_equal(readings[0][1], readings[-1][1], equal_nan=True):
        readings = [
            r for r in readings if np.nanmax(np.abs(np.diff(r[1]))) < max(DAY, 2 * typical_step(r[1]))
        ]
        if len(readings) != 1:
            raise LumenError(
                f"Dates in '{name}' such as {texts[0]} could have the day or the month first. Say which, "
                "as in --time-format '%d/%m/%Y %H:%M:%S' or --time-format '%m/%d/%Y %H:%M:%S'."
            )
    _, time, origin = readings[0]
    # Where the date is open but elapsed time is not, keep only the time of day.
    dotted = "." in texts[0]
    return time, origin if dotted or origin == readings[-1][2] else origin % DAY


def _date(text: str, day_first: bool) -> float:
    """Midnight as Unix time, or NaN."""
    if match := re.fullmatch(r"(\d\d?)[-/.](\d\d?)[-/.](\d\d|\d{4})", text):
        day, month = (match[1], match[2]) if day_first else (match[2], match[1])
        year = f"20{match[3]}"[-4:]
        date = pd.to_datetime(f"{year}-{month}-{day}", format="%Y-%m-%d", errors="coerce")
    else:
        date = pd.to_datetime(text, format="mixed", errors="coerce")
    return np.nan if pd.isna(date) else date.timestamp()
