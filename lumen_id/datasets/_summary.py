"""A first look at logs as they were recorded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, as_path, atomic
from lumen_id.datasets._logs._maps import derive, is_kept
from lumen_id.datasets._logs._sources import Data, Source, recordings
from lumen_id.datasets._notes import count_note, counted
from lumen_id.datasets._read import clock_start, each_source
from lumen_id.datasets._recording import Column, Recording, unused
from lumen_id.datasets._resampling._resample import gap_limit
from lumen_id.datasets._run import encode_labels
from lumen_id.datasets._screening._burn import burn_channels, find_burns
from lumen_id.datasets._screening._checks import problems
from lumen_id.datasets._settings import ChannelMap, Settings, load_settings

_OUTLINE_BINS = 500


@dataclass(frozen=True)
class ChannelSummary:
    """One channel as recorded. Times are seconds after the run's first sample; a label's numbers are NaN.

    Attributes:
        missing: How many of its rows have no value.
        gaps: How often it goes without a value for much longer than usual.
        problems: Why it seems dead, frozen or clipped.
        labels: The first distinct values of a label.
        outline: Times and values that keep its extremes, for plotting.
    """

    unit: str
    role: str
    samples: int
    missing: int
    rate_hz: float
    min: float
    max: float
    max_at_s: float
    gaps: int
    longest_gap_s: float
    problems: list[str]
    labels: list[str]
    outline: np.ndarray = field(repr=False, compare=False)


@dataclass(frozen=True)
class RunSummary:
    """One run as recorded.

    Attributes:
        samples: Its rows, with those that were dropped for a corrupt stamp.
        time_source: Where its time axis came from.
    """

    name: str
    source: str
    source_sha256: str
    start: str | None
    samples: int
    duration_s: float
    burns: list[tuple[float, float]]
    notes: list[str]
    channels: dict[str, ChannelSummary]
    time_source: str

    def headline(self) -> str:
        parts = [f"{counted(self.samples, 'row')} over {self.duration_s:.7g} s"]
        parts += [counted(len(self.channels), "channel"), f"time from {self.time_source}"]
        parts += [f"clock zero at {self.start}"] * bool(self.start)
        return ", ".join(parts + [f"burn from {start:.6g} to {end:.6g} s" for start, end in self.burns[:5]])

    def table(self) -> tuple[list[str], list[list[object]]]:
        """The header and rows of a table of the channels."""
        rows: list[list[object]] = []
        for name, channel in self.channels.items():
            numbers = (channel.rate_hz, channel.min, channel.max, channel.max_at_s)
            cells = [f"{number:.6g}" if np.isfinite(number) else "" for number in numbers]
            gaps = f"{channel.gaps}, up to {channel.longest_gap_s:.4g} s" if channel.gaps else ""
            remarks = "; ".join(channel.problems) or ", ".join(filter(None, channel.labels))[:60]
            rows.append([name, channel.unit, channel.role, *cells, channel.missing, gaps, remarks])
        return ["channel", "unit", "role", "Hz", "min", "max", "max at s", "missing", "gaps", "remarks"], rows


@dataclass(frozen=True)
class Summary:
    """What `summarize` found, and the messages of the logs that it could not read."""

    runs: list[RunSummary]
    skipped: list[str]
    settings: Settings = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        def plain(channel: ChannelSummary) -> dict[str, Any]:
            return {key: value for key, value in vars(channel).items() if key != "outline"}

        runs = [vars(run) | {"channels": {n: plain(c) for n, c in run.channels.items()}} for run in self.runs]
        return {"runs": runs, "skipped": self.skipped}

    def write_map(self, path: PathLike) -> None:
        """Write a first draft of a channel map to a new file."""
        if as_path(path).exists():
            raise LumenError(
                f"{path} exists already, and a draft would replace its edits. Choose another name."
            )
        if self.settings.channels:
            raise LumenError("A draft starts from the log's own names. Leave out the channel map.")
        with atomic(path) as scratch:
            scratch.write_text("\n".join(_draft_of_map(self)), "utf-8")


def _draft_of_map(summary: Summary) -> Iterator[str]:
    import tomli_w

    yield "# A draft of a channel map. Rename the tables, check units and roles, then pass it with --map."
    chosen = {
        key: value for key, value in vars(summary.settings).items() if value != getattr(Settings(), key)
    }
    yield tomli_w.dumps(chosen)
    taken = {"time"}
    for source in summary.runs[0].channels:
        seen = [run.channels[source] for run in summary.runs if source in run.channels]
        if len(seen) < len(summary.runs):
            yield f"# {source!r} is not in every log, so it is left as it is.\n"
            continue
        others = summary.runs[0].channels.keys() - {source}
        name = unused(re.sub(r"\W+", "_", source).strip("_") or "channel", taken | others)
        taken.add(name)
        channel = seen[0]
        rule = {"source": source, "role": channel.role}
        rule |= {} if channel.labels or not channel.unit else {"to": channel.unit}
        lines = [tomli_w.dumps({"channels": {name: rule}}).rstrip()]
        if not channel.labels:
            lines += ['# unit = ""'] * (not channel.unit)
            low, high = np.fmin.reduce([c.min for c in seen]), np.fmax.reduce([c.max for c in seen])
            lines.append(f"# valid = [{low:.6g}, {high:.6g}]  # the recorded range")
        lines += [
            f"# {problem}" for problem in dict.fromkeys(p for other in seen[:20] for p in other.problems)
        ]
        yield "\n".join([*lines, ""])
    yield '# [channels.r_of]\n# formula = "m_lox / m_lng"\n'


def summarize(
    data: Data, *, channel_map: ChannelMap | None = None, rate: float | None = None, skip_bad: bool = False
) -> Summary:
    """Describe logs before any resampling: units, rates, ranges, gaps, burns and suspect sensors.

    The options are those of `read`. Here ``rate`` only serves logs without a time column.
    """
    settings = load_settings(channel_map, rate=rate)
    skipped: list[str] = []

    def work(group: list[Source]) -> list[RunSummary]:
        return [_summarize_run(recording, settings) for recording in recordings(group, settings)]

    runs = [run for found in each_source(data, settings, skipped, skip_bad, work) for run in found]
    return Summary(runs, skipped, settings)


def _summarize_run(recording: Recording, settings: Settings) -> RunSummary:
    tables, notes = recording.tables, [*recording.metadata.get("processing", ()), *recording.notes]
    if len(tables) == 1:
        tables = [replace(tables[0], columns=derive(tables[0].columns, settings, notes))]
    first = min(table.time[0] for table in tables)
    series = {}
    for table in tables:
        time = table.time - first
        series.update({column.name: (time, column) for column in table.columns if is_kept(column, settings)})
        notes += count_note((np.diff(time) == 0).sum(), "repeated time stamp", "{}")
    sensors = [name for name, (_, column) in series.items() if column.role == "sensor" and not column.text]
    names = [settings.burn] if settings.burn in sensors else burn_channels(sensors)
    burns = (
        find_burns(series[name][0], series[name][1].values, settings.burn_threshold)
        for name in map(str, names)
    )
    return RunSummary(
        name=recording.name,
        source=recording.metadata.get("source", ""),
        source_sha256=recording.metadata.get("source_sha256", ""),
        start=clock_start(recording).get("start", recording.metadata.get("start")),
        samples=max(len(table) + table.dropped for table in tables),
        duration_s=round(float(max(table.time[-1] for table in tables) - first), 9),
        burns=next(filter(None, burns), []),
        notes=notes,
        channels={name: _summarize_channel(*pair) for name, pair in series.items()},
        time_source=recording.time_source,
    )


def _summarize_channel(time: np.ndarray, column: Column) -> ChannelSummary:
    known = column.values != "" if column.text else np.isfinite(column.values)
    stamps = time if known.all() else time[known]
    steps, limit = np.diff(stamps), gap_limit(stamps)
    gaps, pauses = steps[steps > limit], steps[steps > 10 * limit]
    span = steps.sum() - pauses.sum()
    codes, labels = encode_labels(column.values) if column.text else (None, [])
    numeric = not column.text and known.any()
    values = column.values if codes is None else codes.astype(float)
    peak = np.nanargmax(values) if numeric else None
    return ChannelSummary(
        unit=column.unit,
        role=column.role,
        samples=len(time),
        missing=int((~known).sum()),
        rate_hz=float(f"{(len(steps) - len(pauses)) / span:.9g}") if span > 0 else np.nan,
        min=float(np.nanmin(values)) if numeric else np.nan,
        max=float(values[peak]) if numeric else np.nan,
        max_at_s=round(float(time[peak]), 9) if numeric else np.nan,
        gaps=len(gaps),
        longest_gap_s=float(gaps.max(initial=0)),
        problems=problems(time, column),
        labels=labels[:20],
        outline=_outline(stamps, values[known], limit),
    )


def _outline(time: np.ndarray, values: np.ndarray, gap: float) -> np.ndarray:
    """The lowest and highest value in each of a few hundred bins, with NaN in the longest gaps."""
    if not len(time):
        return np.empty((2, 0))
    limit = max(gap, 3 * (time[-1] - time[0]) / _OUTLINE_BINS)
    if len(time) > 2 * _OUTLINE_BINS:
        starts = np.unique(np.searchsorted(time, np.linspace(time[0], time[-1], _OUTLINE_BINS)))
        extremes = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        time, values = np.repeat(time[starts], 2), np.ravel(extremes, order="F")
    return np.insert(np.array([time, values]), np.flatnonzero(np.diff(time) > limit) + 1, np.nan, axis=1)
