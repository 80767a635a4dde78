"""The other sensors of a log, as auxiliary targets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lumen_id.datasets import Runs, channel_matrix, channel_name, has_channel
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import columns, least_squares, windows
from lumen_id.models import Channel, Channels

_OFFERED, _KEPT = 40, 10  # the most sensors that are looked at, and that are used
_LAGS, _WINDOWS = 10, 3000
_EXPLAINED = 0.5  # of a sensor's variance, by the recent past of the named channels
_WILD = 8.0  # standard deviations, beyond which a reading counts as missing


def other_sensors(runs: Runs, named: Sequence[str]) -> list[str]:
    """The channels of the first run whose role is a sensor's, but for those ``named``."""
    run = next(runs.lazily())
    taken = {channel_name(run, name) for name in named if has_channel(run, name)}
    sensors = (str(name) for name, values in run.data_vars.items() if values.attrs.get("role") == "sensor")
    return [name for name in sensors if name not in taken and run[name].dtype.kind in "fiu"][:_OFFERED]


def auxiliary_targets(runs: Runs, sample: Training, names: Sequence[str]) -> Training | None:
    """Those of the sensors ``names`` that move with the plant, as the outputs of the segments of ``sample``."""
    blocks = []
    for segment in sample.segments if names else ():
        run = runs[segment.index].isel(time=slice(segment.offset, segment.offset + len(segment)))
        absent = np.full((len(segment), 1), np.nan)
        blocks.append(np.hstack([channel_matrix(run, [n]) if has_channel(run, n) else absent for n in names]))
    if not blocks:
        return None
    table = np.vstack(blocks)
    known = np.where(np.isfinite(table).any(axis=0), np.where(np.isfinite(table), table, np.nan), 0.0)
    low, centre, high = np.nanpercentile(known, [2.5, 50, 97.5], axis=0)
    table = (table - centre) / np.where(high > low, (high - low) / 4, np.nan)
    table[~(np.abs(table) < _WILD)] = np.nan
    parts = np.split(table.astype(np.float32), sample.lengths.cumsum()[:-1])
    pairs = list(zip(sample.segments, parts, strict=True))
    joint = sample.with_segments(
        replace(s, outputs=np.nan_to_num(np.hstack([s.outputs, part]))) for s, part in pairs
    )
    described = Channels(Channel(name=name) for name in names)
    joint = replace(joint, ports=replace(sample.ports, outputs=Channels((*sample.ports.outputs, *described))))
    inputs, outputs = windows(joint, _LAGS, _WINDOWS)
    if len(inputs) < 4 * _LAGS * len(sample.ports.delays):
        return None
    past, now = (
        columns(inputs, outputs[..., : -len(names)], np.ones(len(inputs))),
        columns(outputs[:, -1, -len(names) :]),
    )
    left = (now - past @ least_squares(past, now).T).var(axis=0) / (now.var(axis=0) + 1e-30)
    useful = (left < 1 - _EXPLAINED) & (np.isnan(table).mean(axis=0) < 1 - _EXPLAINED)
    if not len(kept := np.sort([j for j in np.argsort(left) if useful[j]][:_KEPT]).astype(int)):
        return None
    ports = replace(sample.ports, outputs=Channels(described[j] for j in kept))
    return Training(ports, tuple(replace(segment, outputs=part[:, kept]) for segment, part in pairs))
