"""Leaving bad samples out of the runs that something is learned from."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import name_list
from lumen_id._progress import log
from lumen_id.datasets._notes import counted
from lumen_id.datasets._run import channel_matrix, channel_name, has_channel
from lumen_id.datasets._runs import Runs
from lumen_id.datasets._screening._arx import Stretches
from lumen_id.datasets._screening._checks import no_reading
from lumen_id.datasets._screening._glitches import sensor_glitches
from lumen_id.datasets._screening._input_glitches import input_glitches

_BATCH = 2**16  # samples that are screened together, which bounds the memory
_ABSURD = 1e9  # times a channel's usual size, or 1: no instrument has that span
_SHOWN = 5  # bad samples of a channel that are listed

Piece = tuple[int, xr.Dataset, slice]


def drop_outliers(runs: Runs, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[Runs, dict[str, Any]]:
    """The runs with NaN in place of spikes, dropouts and sentinel values, and an account of those.

    They are found by their residual from the channel's own past and the inputs. Real transients stay: those
    that build up or ring down, that have rough neighbours, or that recur when an input moves.

    Returns:
        The runs, and for each channel with bad samples their ``count`` and the ``first`` few, each with its
        ``run``, ``time`` and ``value``.
    """
    inputs, outputs = name_list(inputs), name_list(outputs)
    runs = runs if isinstance(runs, Runs) else Runs(runs)
    bad: dict[int, dict[str, list[np.ndarray]]] = {}
    for batch in _batches(runs):
        edges = np.cumsum([0, *(rows.stop - rows.start for _, _, rows in batch)])
        for name, marks in zip([*inputs, *outputs], _screen(batch, inputs, outputs), strict=True):
            for (index, _, rows), start, stop in zip(batch, edges, edges[1:], strict=False):
                if marks[start:stop].any():
                    own = rows.start + np.flatnonzero(marks[start:stop])
                    bad.setdefault(index, {}).setdefault(name, []).append(own)
    if not bad:
        return runs, {}
    account: dict[str, Any] = {}
    cleaned = [
        Runs([without_rows(run, bad[index], account)]) if index in bad else runs[index : index + 1]
        for index, run in enumerate(runs.lazily())
    ]
    for name, found in account.items():
        log.info("%s", describe_outliers(name, found))
    return Runs.join(cleaned), account


def add_to_account(
    account: dict[str, Any], channel: str, run: str, times: np.ndarray, values: np.ndarray
) -> None:
    found = account.setdefault(channel, {"count": 0, "first": []})
    found["count"] += len(times)
    shown = slice(_SHOWN - len(found["first"]))
    pairs = zip(times[shown].tolist(), values[shown].tolist(), strict=True)
    found["first"] += [{"run": run, "time": time, "value": value} for time, value in pairs]


def describe_outliers(channel: str, found: dict[str, Any]) -> str:
    """One channel's entry in the account of `drop_outliers`, as a sentence."""
    listed = [
        f"{sample['value']:.6g} at {sample['time']:.6g} s in '{sample['run']}'" for sample in found["first"]
    ]
    more = ", ..." if found["count"] > len(listed) else "."
    return f"Left out {counted(found['count'], 'bad sample')} of '{channel}': {', '.join(listed)}{more}"


def _batches(runs: Runs) -> Iterator[list[Piece]]:
    """Short runs together and long ones in parts, in an order that does not depend on that of the runs."""
    lengths = runs.lengths
    batch: list[Piece] = []
    size = 0
    for index in sorted(range(len(runs)), key=list(zip(lengths, runs.names, strict=True)).__getitem__):
        run = next(runs[index : index + 1].lazily())
        edges = np.linspace(0, lengths[index], 1 - (-lengths[index] // _BATCH)).astype(int).tolist()
        for start, stop in pairwise(edges):
            if size + stop - start > 2 * _BATCH:
                yield batch
                batch, size = [], 0
            batch.append((index, run, slice(start, stop)))
            size += stop - start
    if batch:
        yield batch


def _column(batch: list[Piece], name: str) -> np.ndarray:
    """A channel over the batch, in the unit of its first run. It is NaN in a run that lacks it."""
    parts, unit = [], ""
    for _, run, rows in batch:
        if not has_channel(run, name):
            parts.append(np.full(rows.stop - rows.start, np.nan))
            continue
        unit = unit or run.variables[channel_name(run, name)].attrs.get("units", "")
        whole = rows.stop - rows.start == run.sizes["time"]
        parts.append(channel_matrix(run if whole else run.isel(time=rows), [name], [unit])[:, 0])
    return np.concatenate(parts)


def _screen(batch: list[Piece], inputs: list[str], outputs: list[str]) -> np.ndarray:
    """Which samples are bad, a row for each input and output."""
    stretches = Stretches(np.array([rows.stop - rows.start for _, _, rows in batch]))
    values = np.array([_column(batch, name) for name in (*inputs, *outputs)])
    bad = np.array([_impossible(row) for row in values], bool)
    values[bad] = np.nan
    commands, sensors = values[: len(inputs)], values[len(inputs) :]
    for row in commands:  # on one scale, for the regression
        if not np.isnan(row).all():
            row -= np.nanmedian(row)
            row /= np.nanquantile(np.abs(row), 0.98) or np.nanmax(np.abs(row)) or 1.0

    def screen_sensors() -> np.ndarray:
        known = stretches.each_extended(commands)[:, stretches.rows]
        found = [sensor_glitches(row, known, stretches) for row in sensors]
        return np.array(found, bool).reshape(sensors.shape)

    glitches = screen_sensors()
    if len(inputs):
        spoiled = input_glitches(commands, list(np.where(glitches, np.nan, sensors)), stretches)
        if spoiled.any():  # the sensors had seemed to disobey them
            commands[spoiled] = np.nan
            bad[: len(inputs)] |= spoiled
            glitches = screen_sensors()
    bad[len(inputs) :] |= glitches
    return bad


def _impossible(values: np.ndarray) -> np.ndarray:
    """Infinities, absurd magnitudes, and what loggers write for "no reading"."""
    sizes = np.abs(values[np.isfinite(values)])
    usual = max(float(np.median(sizes)), 1.0) if len(sizes) else 1.0
    bad = np.abs(values) > min(_ABSURD * usual, float(np.finfo(np.float32).max))
    return bad | (values == no_reading(values[~bad]))


def without_rows(run: xr.Dataset, bad: dict[str, list[np.ndarray]], account: dict[str, Any]) -> xr.Dataset:
    """A copy of ``run`` with NaN at these rows, which are added to ``account``."""
    cleaned, time = run.copy(), run.variables["time"].values
    for given, parts in bad.items():
        name, rows = channel_name(run, given), np.concatenate(parts)
        values = np.array(run.variables[name].values, np.result_type(run.variables[name].dtype, np.float32))
        add_to_account(account, name, run.attrs.get("name", "run"), time[rows], values[rows])
        values[rows] = np.nan
        cleaned[name] = xr.Variable(("time",), values, run.variables[name].attrs)
    return cleaned
