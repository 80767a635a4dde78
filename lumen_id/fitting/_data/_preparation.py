"""Runs made ready for fitting: screened, checked, standardised and put in a fixed order."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from lumen_id import datasets
from lumen_id._arguments import name_list
from lumen_id._errors import LumenError
from lumen_id.datasets import Runs, channel_matrix, channel_name, check_sample_time, describe, has_channel
from lumen_id.datasets.internal import TRAIN, check_memory, common_filtering, filtering
from lumen_id.fitting._data._training import FOLDS, Segment, Training
from lumen_id.models import Channel, Channels, Ports
from lumen_id.models.internal import hold_gaps, like_training

MIN_SAMPLES, MAX_CHANNELS = 50, 200
_STEP = 0.3  # of an input's standard deviation: the timing of a smaller step hardly matters
_UNSURE = 20  # samples left out after a step of unknown timing, while that is under a quarter of a run
_BLOCK = 2**18  # samples that are converted at a time
_NEAR_RANGE = 0.25  # of a health factor's range: 1 or 0 is its healthy value if it lies this near
_MOSTLY_AT_REST = 0.6  # of the runs
_HELD = 0.03  # of a command's standard deviation: smaller moves count as a hold
_SHORTEST_HOLD, _LONGEST_HOLD = 5, 200  # samples that show a run to be at rest, and that are looked at
_LENGTH_PER_HOLD, _SURE_HOLD = 60, 100  # With few runs the hold must be this part of a run, or these samples.
_TREND_Z, _LEAST_TREND = 4.5, 0.05  # a trend that counts, in standard errors and in standard deviations
_EMPTY = (0, 0.0, 0.0, np.inf, -np.inf)  # the count, mean, variance, least and largest of no values


def screened(
    runs: Runs, inputs: Sequence[str], outputs: Sequence[str], *, keep_idle: bool = False
) -> tuple[Runs, dict[str, Any]]:
    """The span that is learned from and judged on, without its bad samples, and the account of those."""
    runs, outliers = datasets.drop_outliers(runs, inputs, outputs)
    return runs if keep_idle else datasets.cut_idle(runs, inputs, outputs), outliers


def prepare(
    runs: Runs,
    inputs: Sequence[str],
    outputs: Sequence[str],
    health: Sequence[str] = (),
    *,
    keep_idle: bool = False,
) -> Training:
    """Check the named channels, screen them, and standardise them."""
    return prepared(runs, inputs, outputs, health, keep_idle=keep_idle)[1]


def prepared(
    runs: Runs, inputs: Sequence[str], outputs: Sequence[str], health: Sequence[str], *, keep_idle: bool
) -> tuple[Runs, Training]:
    """The screened runs, and what `prepare` makes of them."""
    inputs, outputs, health = check_names(inputs, outputs, health)
    samples, channels = sum(runs.lengths), len(inputs) + len(outputs) + len(health)
    check_memory(samples * (4 * channels + 1), f"Fitting {samples:,} samples", "Fit on fewer of the runs.")
    runs, outliers = screened(runs, [*inputs, *health], outputs, keep_idle=keep_idle)
    return runs, replace(standardise(runs, _ports(runs, inputs, outputs, health)), outliers=outliers)


def prepare_for(ports: Ports, runs: Runs, *, keep_idle: bool = False) -> Training:
    """`prepare` for a model that exists. A channel that states no range gets the data's."""
    runs, outliers = screened(runs, ports.inputs.names, ports.outputs.names, keep_idle=keep_idle)
    return replace(standardise(runs, _on_data_scale(ports, runs)), outliers=outliers)


def _ports(runs: Runs, inputs: Sequence[str], outputs: Sequence[str], health: Sequence[str]) -> Ports:
    wanted, n_inputs = (*inputs, *health, *outputs), len(inputs) + len(health)
    units, summaries = [""] * len(wanted), np.empty((len(wanted), len(_EMPTY), len(runs)))
    manners = [set[str]() for _ in wanted]
    for index, run in enumerate(runs.lazily()):
        if not index:
            first, names, dt = run, [channel_name(run, name) for name in wanted], datasets.sample_time(run)
        check_sample_time(run, dt)
        for j, name in enumerate(names):
            units[j] = units[j] or _unit(run, name)
            manners[j].add(filtering(run, name))
            summaries[j, :, index] = _summarise(_column(run, name, units[j], hold=j < n_inputs))
    where = describe(first) if len(runs) == 1 else f"all {len(runs)} runs, from {describe(first)} on"
    channels = [
        replace(_channel(name, unit, summary, where), filtering=common_filtering(manner))
        for name, unit, summary, manner in zip(names, units, summaries, manners, strict=True)
    ]
    commands, sensors = Channels(channels[: len(inputs)]), Channels(channels[n_inputs:])
    factors = Channels(_as_healthy(c, first[c.name].attrs) for c in channels[len(inputs) : n_inputs])
    return Ports(dt=dt, commands=commands, health=factors, outputs=sensors)


def _on_data_scale(ports: Ports, runs: Runs) -> Ports:
    """``ports`` with the data's units, level and range for each channel that states no range of its own."""

    def scaled(channel: Channel, *, hold: bool) -> Channel:
        if np.isfinite(channel.high - channel.low):
            return channel
        columns = [_column(run, channel.name, channel.unit, hold=hold) for run in runs.lazily()]
        _, mean, variance, low, high = map(float, _summarise(np.concatenate(columns)))
        if not variance:
            return channel
        unit = channel.unit or _unit(next(runs.lazily()), channel.name)
        return replace(channel, unit=unit, nominal=mean, scale=variance**0.5, low=low, high=high)

    commands = Channels(scaled(channel, hold=True) for channel in ports.commands)
    return replace(ports, commands=commands, outputs=Channels(scaled(c, hold=False) for c in ports.outputs))


def standardise(runs: Runs, ports: Ports) -> Training:
    """The runs on the scale of ``ports``, in an order that depends only on their contents."""
    segments = [_segment(index, run, ports, len(runs)) for index, run in enumerate(runs.lazily())]
    if (count := sum(int(np.isfinite(s.outputs).any(axis=1).sum()) for s in segments)) < MIN_SAMPLES:
        raise LumenError(
            f"There are {count} measured samples from {describe(runs[0])} on, and a fit needs at least "
            f"{MIN_SAMPLES}. Record for longer, or add runs."
        )
    if sum(segment.at_rest for segment in segments) > _MOSTLY_AT_REST * len(segments):
        # Such a campaign's other runs only lack a first hold. The fit frees any that prove to be moving.
        segments = [replace(segment, at_rest=True) for segment in segments]
    if len(segments) > 1:  # Rounding keeps the order the same in other units.
        segments.sort(key=lambda s: (len(s), *s.inputs.mean(0).round(3), *np.nansum(s.outputs, 0).round(1)))
    return Training(ports, tuple(segments))


def _unit(run: xr.Dataset, name: str) -> str:
    return str(run.variables[channel_name(run, name)].attrs.get("units", ""))


def _column(run: xr.Dataset, name: str, unit: str, *, hold: bool) -> np.ndarray:
    """One channel. Reading them in turn, a long run is never copied whole in double precision."""
    values = channel_matrix(run, [name], [unit])
    return (hold_gaps(values, [name], run) if hold else values)[:, 0]


def _segment(index: int, run: xr.Dataset, ports: Ports, runs: int) -> Segment:
    check_sample_time(run, ports.dt)
    run, groups = like_training(Channels(ports.commands + ports.outputs), run), (ports.inputs, ports.outputs)
    inputs, outputs = (np.zeros((run.sizes["time"], len(group)), np.float32) for group in groups)
    for start in range(0, len(inputs), _BLOCK):
        rows = slice(start, start + _BLOCK)
        block = run.isel(time=rows) if len(inputs) > _BLOCK else run
        for matrix, group in zip((inputs[rows], outputs[rows]), groups, strict=True):
            for target, channel in zip(matrix.T, group, strict=True):
                if channel.name not in ports.health.names or has_channel(run, channel.name):
                    values = channel_matrix(block, [channel.name], [channel.unit])[:, 0]
                    target[:] = (values - channel.nominal) / channel.scale
            matrix[np.isinf(matrix)] = np.nan
    ends, columns = np.nonzero(np.isnan(inputs[:-1]) & ~np.isnan(inputs[1:]))
    hold_gaps(inputs, ports.inputs.names, run)
    # If an input stepped while it was missing, nobody knows when, and the response would mislead.
    steps = ends[np.abs(inputs[ends + 1, columns] - inputs[ends, columns]) > _STEP]
    for row in steps if 4 * _UNSURE * len(steps) < len(inputs) else ():
        outputs[row : row + _UNSURE] = np.nan
    at_rest = _starts_at_rest(inputs[:, : len(ports.commands)], outputs, runs)
    name, first = run.attrs.get("name", "run"), float(run.variables["time"].values[0])
    return Segment(index, inputs, outputs, np.full(len(inputs), TRAIN, np.int8), at_rest, name, first)


def check_names(
    inputs: Sequence[str], outputs: Sequence[str], health: Sequence[str]
) -> tuple[list[str], list[str], list[str]]:
    inputs, outputs, health = map(name_list, (inputs, outputs, health))
    if not inputs or not outputs:
        raise LumenError(
            "A fit needs at least one input and one output. Name them with --inputs and --outputs."
        )
    names = [name.casefold() for name in (*inputs, *outputs, *health)]
    if len(names) > MAX_CHANNELS:
        raise LumenError(
            f"{len(names)} channels are past the limit of {MAX_CHANNELS}. Fit the outputs in groups."
        )
    for name in (*inputs, *outputs, *health):
        if names.count(name.casefold()) > 1:
            raise LumenError(f"Channel '{name}' is named twice. List it once, as input, output or health.")
    return inputs, outputs, health


def _summarise(values: np.ndarray) -> tuple[float, ...]:
    if not (known := np.isfinite(values)).all():
        values = values[known]
    return (len(values), values.mean(), values.var(), values.min(), values.max()) if known.any() else _EMPTY


def _channel(name: str, unit: str, summary: np.ndarray, where: str) -> Channel:
    """From each run's `_summarise`."""
    counts, means, variances, lows, highs = summary
    count, low, high = counts.sum(), float(lows.min()), float(highs.max())
    if count < MIN_SAMPLES:
        raise LumenError(
            f"Channel '{name}' has {count:.0f} values in {where}, and a fit needs at least {MIN_SAMPLES}. "
            "Record for longer, or add runs."
        )
    if high - low <= 1e-12 * max(abs(low), abs(high)):
        raise LumenError(
            f"Channel '{name}' is constant ({low:g}) in {where}, so nothing can be learned about it. "
            "Leave it out, or add runs in which it varies."
        )
    mean = math.fsum(counts * means) / count
    scale = math.sqrt(math.fsum(counts * (variances + (means - mean) ** 2)) / count)
    return Channel(name=name, unit=unit, nominal=float(mean), scale=scale, low=low, high=high)


def _as_healthy(channel: Channel, attributes: dict) -> Channel:
    """A health factor with its stated ``nominal``; else 1 for a multiplier, 0 for a size, or its mean."""
    margin = _NEAR_RANGE * (channel.high - channel.low)
    near = [value for value in (1.0, 0.0) if channel.low - margin <= value <= channel.high + margin]
    guess = min(near, key=lambda value: abs(value - channel.nominal), default=channel.nominal)
    return replace(channel, nominal=float(attributes.get("nominal", guess)))


def _starts_at_rest(commands: np.ndarray, outputs: np.ndarray, runs: int) -> bool:
    """Whether the commands open with a hold, during which no output has a trend.

    With few runs a wrong "yes" costs most and a free initial state least, so the hold must be longer.
    """
    moved = np.abs(commands[:_LONGEST_HOLD] - commands[0]).max(axis=1) > _HELD
    hold = int(moved.argmax()) if moved.any() else len(moved)
    if hold < max(_SHORTEST_HOLD, (runs < FOLDS) * min(len(commands) / _LENGTH_PER_HOLD, _SURE_HOLD)):
        return False
    for column in outputs[:hold].T:
        if len(time := np.flatnonzero(np.isfinite(column))) >= _SHORTEST_HOLD:
            change = np.polyfit(time / hold, column[time], 1)[0]
            noise = np.std(np.diff(column[time])) / math.sqrt(2)
            # The standard error of a line's slope through evenly spread points.
            if abs(change) > max(_TREND_Z * noise * math.sqrt(12 / len(time)), _LEAST_TREND):
                return False
    return True
