"""Joining the files of several loggers that recorded one test."""

from dataclasses import replace
from functools import partial

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets._logs._clocks._timeline import common_origin
from lumen_id.datasets._recording import Recording, Table, unused
from lumen_id.datasets._resampling._resample import pace
from lumen_id.datasets._resampling._stamps import DAY, TIME_OF_DAY
from lumen_id.datasets._run import pick

_MAX_POINTS = 2**21


def shifted(recording: Recording, seconds: float) -> Recording:
    """The recording with ``seconds`` added to its clock."""
    if not seconds:
        return recording
    tables = [replace(table, time=table.time + seconds) for table in recording.tables]
    return replace(recording, tables=tables, notes=[*recording.notes, f"added {seconds:.6g} s to the clock"])


def merge(logs: list[Recording], align: str | None) -> Recording:
    """One recording, named after the first. With ``align``, that shared channel sets the clock offsets."""
    origins = [table.origin for log in logs for table in log.tables if table.origin is not None]
    if origins and min(origins) < TIME_OF_DAY:  # a logger that knows only the time of day
        logs = [replace(log, tables=list(map(_time_of_day, log.tables))) for log in logs]
    tables = iter(common_origin([table for log in logs for table in log.tables]))
    logs = [replace(log, tables=[next(tables) for _ in log.tables]) for log in logs]
    if align:
        logs[1:] = [shifted(log, _offset(logs[0], log, align)) for log in logs[1:]]
    spans = [(min(t.time[0] for t in log.tables), max(t.time[-1] for t in log.tables)) for log in logs]
    for log, (start, end) in zip(logs[1:], spans[1:], strict=True):
        if start > spans[0][1] or end < spans[0][0]:
            raise LumenError(
                f"'{log.name}' covers {start:.6g} to {end:.6g} s, and '{logs[0].name}' {spans[0][0]:.6g} to "
                f"{spans[0][1]:.6g} s. Pass --clock-offset {log.name}=SECONDS, or --align CHANNEL."
            )
    notes = [f"{log.name}: {note}" for log in logs for note in log.notes]
    taken: set[str] = set()
    for log in logs:
        for _, column in log.columns():
            if column.name in taken:
                notes.append(f"{log.name}: renamed '{column.name}' to '{log.name}.{column.name}'")
                column.name = unused(f"{log.name}.{column.name}", taken)
            taken.add(column.name)
    sources = [{key: log.metadata.get(key) for key in ("source", "source_sha256")} for log in logs]
    notes.append(f"merged {', '.join(log.name for log in logs)}")
    clocks = "; ".join(f"{log.name}: {log.time_source}" for log in logs)
    metadata = {**logs[0].metadata, "merged": sources, "time_source": clocks}
    return Recording([table for log in logs for table in log.tables], metadata, notes, logs[0].name)


def _time_of_day(table: Table) -> Table:
    return table if table.origin is None else replace(table, origin=table.origin % DAY)


def _signal(log: Recording, name: str) -> tuple[np.ndarray, np.ndarray]:
    name = pick(name, log.names, f"'{log.name}'")
    table, column = next(pair for pair in log.columns() if pair[1].name == name)
    if column.text or (known := np.isfinite(column.values)).sum() < 10 or not np.ptp(column.values[known]):
        raise LumenError(f"'{name}' does not vary in '{log.name}'. Align on a channel that does.")
    return table.time[known], column.values[known]


def _offset(reference: Recording, other: Recording, name: str) -> float:
    """The seconds to add to the other clock, from the peak of the correlation over the overlap."""
    from scipy.signal import correlate, correlation_lags

    signals = [_signal(log, name) for log in (reference, other)]
    longest = max(time[-1] - time[0] for time, _ in signals)
    step = max(min(pace(time).step for time, _ in signals) / 2, longest / _MAX_POINTS)
    one, two = (np.interp(np.arange(t[0], t[-1], step), t, (v - v.mean()) / v.std()) for t, v in signals)

    overlap = partial(correlate, method="fft")
    ones, twos = np.ones(len(one)), np.ones(len(two))
    count, sum_one, sum_two = np.round(overlap(ones, twos)), overlap(one, twos), overlap(ones, two)
    spread_one = overlap(one**2, twos) - sum_one**2 / count
    spread_two = overlap(ones, two**2) - sum_two**2 / count
    # An overlap counts only if it holds much of the variation of one of the two.
    telling = (spread_one > 0.5 * len(one)) | (spread_two > 0.5 * len(two))
    scale = np.sqrt(np.maximum(spread_one, 1e-3) * np.maximum(spread_two, 1e-3))
    correlation = np.where(telling, (overlap(one, two) - sum_one * sum_two / count) / scale, 0)
    peak = int(correlation.argmax())
    lags = signals[0][0][0] - signals[1][0][0] + step * correlation_lags(len(one), len(two))
    if correlation[peak] < 0.8:
        raise LumenError(
            f"'{name}' in '{other.name}' does not resemble that in '{reference.name}' at any offset. "
            "Align on another channel, or pass --clock-offset."
        )
    hills = np.cumsum(correlation < 0.5 * correlation[peak])
    rival = int(np.where(hills != hills[peak], correlation, 0).argmax())
    if hills[rival] != hills[peak] and correlation[rival] > 0.98 * correlation[peak]:
        raise LumenError(
            f"'{name}' fits with {lags[peak]:.6g} s or with {lags[rival]:.6g} s added to the clock of "
            f"'{other.name}'. Choose one with --clock-offset {other.name}=SECONDS, in place of --align."
        )
    return float(lags[peak])
