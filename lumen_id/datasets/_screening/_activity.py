"""Where a run moves, and thinning the long idling in between."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from lumen_id._arguments import name_list
from lumen_id._progress import log
from lumen_id.datasets._run import channel_matrix, channels_with_role, describe, has_channel, stretches_of
from lumen_id.datasets._runs import Runs

_BLOCK = 50  # samples whose extremes stand for them
_MARGIN = 5  # blocks of rest that are kept at least beside each movement, enough to measure the noise
_LONG = 8  # margins: a shorter rest is not idling. That is also more than the longest dead time of a model
_BAND = 0.02  # of a channel's range: a smaller change is no movement
_NOISE_BAND = 2.5  # nor is one within this many times a sensor's range in a quiet block
_TRAVEL = 10  # bands that the channels travel for each idle span. With less, they are only creeping


def cut_idle(runs: Runs, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None) -> Runs:
    """Keep every span in which the inputs or outputs move, with rest on both sides, and thin long idling.

    The middle of a long rest is cut out, which splits the run there. About as much rest stays as there is
    movement. A run that never moves stays whole. The channels default to the commands and the sensors.
    """
    result = []
    for index, (run, length) in enumerate(zip(runs.lazily(), runs.lengths, strict=True)):
        spans = _spans(run, inputs, outputs) if length > _LONG * _MARGIN * _BLOCK else []
        if not spans:
            result.append(runs[index : index + 1])
            continue
        pieces, time = [run.isel(time=slice(*span)).load() for span in spans], run.variables["time"].values
        listed = ", ".join(f"{time[start]:.6g} to {time[stop - 1]:.6g} s" for start, stop in spans[:5])
        kept = sum(stop - start for start, stop in spans)
        log.info(
            f"Thinned the idling in {describe(run)}: kept {kept:,} of {length:,} samples, {listed}"
            + (", ..." if len(spans) > 5 else ".")
        )
        result.append(Runs(pieces))
    return Runs.join(result)


def _spans(
    run: xr.Dataset, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> list[tuple[int, int]]:
    """The first sample and the end of each span to keep, or none if all is kept."""
    length, extremes, bands = run.sizes["time"], [], []
    starts = np.arange(0, length, _BLOCK)
    for role, given in (("command", inputs), ("sensor", outputs)):
        for name in channels_with_role(run, role) if given is None else name_list(given):
            values = channel_matrix(run, [name])[:, 0] if has_channel(run, name) else np.full(length, np.nan)
            low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
            if (extent := np.fmax.reduce(high) - np.fmin.reduce(low)) > 0:
                # What looks like noise in a command is excitation.
                noise = np.nanquantile(high - low, 0.1) if role == "sensor" else 0.0
                extremes.append((low, high))
                bands.append(max(_BAND * extent, _NOISE_BAND * noise))
    if not bands:
        return []
    rests, travel = _rests(*(np.array(extremes) / np.array(bands)[:, None, None]).transpose(1, 2, 0))
    rests = rests[np.argsort(-np.diff(rests)[:, 0], kind="stable")]
    sizes, counts = np.diff(rests)[:, 0], 1 + np.arange(len(rests))
    margins = np.maximum(_MARGIN, (len(starts) - sizes.cumsum()) // (2 * counts))
    idle = np.flatnonzero((sizes > _LONG * margins) & (counts * _TRAVEL <= travel))
    if not len(idle):
        return []
    margin, keep = margins[idle[-1]], np.ones(len(starts), bool)
    for first, end in rests[: idle[-1] + 1]:
        keep[first + margin * (first > 0) : end - margin * (end < len(starts))] = False
    edges = stretches_of(keep) * _BLOCK
    return [(start, min(stop, length)) for start, stop in edges.tolist()]


def _rests(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, float]:
    """Divide the blocks into stretches in which every channel stays within its band, which is 1.

    Returns the first block and the end of each, and how many bands the channels travel in all.
    """
    restless = (high - low > 1).any(axis=1)
    rests, start, travel = [], 0, float(np.fmax.reduce(high - low, axis=1)[restless].sum())
    calm = np.flatnonzero(~restless)
    while (place := np.searchsorted(calm, start)) < len(calm):
        start, reach = int(calm[place]), 2 * _MARGIN
        while True:  # look further and further ahead, so that the cost is in proportion to the rest
            ahead = slice(start, start + reach)
            extent = np.fmax.reduce(np.fmax.accumulate(high[ahead]) - np.fmin.accumulate(low[ahead]), axis=1)
            if (extent > 1).any() or start + reach >= len(low):
                break
            reach *= 4
        size = int(np.argmax(np.r_[extent > 1, True]))
        rests.append((start, start + size))
        start += size
        travel += float(extent[size]) if start < len(low) and not restless[start] else 0.0
    return np.array(rests, int).reshape(-1, 2), travel
