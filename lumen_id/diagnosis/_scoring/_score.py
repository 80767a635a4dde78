"""Scoring diagnoses against the labels of a campaign."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import listed, name_list, number
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._progress import log, with_progress
from lumen_id._workers import Workers
from lumen_id.datasets import Data, channel_matrix, channel_name, describe, read, sample_time
from lumen_id.datasets.internal import HEALTHY, encode_labels
from lumen_id.diagnosis._labels import SEPARATOR, UNDECIDED, run_labels
from lumen_id.diagnosis._offline._diagnose import diagnosing, workers_for
from lumen_id.diagnosis._offline._diagnoser import Diagnoser
from lumen_id.diagnosis._scoring._result import FaultEvent, Scores


@dataclass(frozen=True)
class _Rules:
    label: str
    size: str | None
    same: Sequence[Collection[str]]

    def accepted(self, truth: str) -> set[str]:
        """The names that are right under this label, which joins simultaneous faults with ``+``."""
        parts = {truth, *truth.split("+")}
        return parts.union(*(group for group in self.same if parts.intersection(group)))


def score(
    diagnoser: Diagnoser | PathLike,
    data: Data,
    *,
    label: str,
    size: str | None = None,
    same: Sequence[Collection[str]] = (),
    within: float | None = None,
    workers: Workers | None = None,
) -> Scores:
    """Diagnose labelled runs, and compare the result with their labels.

    A run that cannot be diagnosed is reported in ``skipped``, and the rest go on.

    Args:
        label: The channel with each sample's true fault, or ``healthy``. Empty labels are not scored.
        size: A channel with each fault's true size. By default sizes come from the ``faults`` metadata that
            simulated runs carry.
        same: Sets of fault names that count as one, such as those that no sensor tells apart.
        within: Seconds in which a fault must be detected to count towards the smallest detectable size.
    """
    task = partial(_diagnose_and_tally, diagnosing(diagnoser), _Rules(label, size, _groups(same)))
    runs, within = read(data), _seconds(within)
    chosen = workers_for(workers, sum(runs.lengths))
    return _join(with_progress("Scoring", chosen.map(task, runs), len(runs)), label, within)


def score_diagnoses(
    diagnoses: Iterable[xr.Dataset],
    data: Data,
    *,
    label: str,
    size: str | None = None,
    same: Sequence[Collection[str]] = (),
    within: float | None = None,
) -> Scores:
    """Like `score`, for diagnoses that any method made: one Dataset for each run, in order.

    Each needs ``alarm`` and ``fault`` for every sample, and may have ``p_LABEL`` and ``group``.
    """
    several = isinstance(diagnoses, Iterable) and not isinstance(diagnoses, xr.Dataset)
    runs, results = read(data), list(diagnoses) if several else [diagnoses]
    if not all(isinstance(result, xr.Dataset) for result in results):
        raise LumenError(
            "The diagnoses must be Datasets with 'alarm' and 'fault'. For a diagnoser, call score."
        )
    if len(results) != len(runs):
        raise LumenError(f"There are {len(results)} diagnoses for {len(runs)} runs. Give one for each run.")
    return _join(
        map(partial(_tally, _Rules(label, size, _groups(same))), results, runs), label, _seconds(within)
    )


def _groups(same: Any) -> list[list[str]]:
    """Sets of names. A flat list of names is one set."""
    groups = list(listed(same))
    return [groups] if all(isinstance(group, str) for group in groups) else [name_list(g) for g in groups]


def _seconds(within: Any) -> float:
    return np.inf if within is None else float(number("The option 'within', in seconds,", within, 0, np.inf))


def _diagnose_and_tally(
    diagnose: Callable[[Data], xr.Dataset], rules: _Rules, run: xr.Dataset
) -> Scores | str:
    try:
        channel_name(run, rules.label)
        return _tally(rules, diagnose(run), run)
    except LumenError as error:
        return str(error)


def _join(parts: Iterable[Scores | str], label: str, within: float) -> Scores:
    whole = Scores(Counter(), Counter(), [], within)
    for part in parts:
        if isinstance(part, str):
            whole.skipped.append(part)
        else:
            whole.counts.update(part.counts)
            whole.pairs.update(part.pairs)
            whole.events.extend(part.events)
    if not whole.pairs:
        empty = f"No sample has a label in '{label}'. Label each with its fault, or '{HEALTHY}'."
        raise LumenError(whole.skipped[0] if whole.skipped else empty)
    for message in whole.skipped:
        log.warning(f"Not scored: {message}")
    return whole


def _tally(rules: _Rules, diagnosis: xr.Dataset, run: xr.Dataset) -> Scores:
    truths = run_labels(run, rules.label)
    if "alarm" not in diagnosis or "fault" not in diagnosis or diagnosis["alarm"].shape != truths.shape:
        raise LumenError(f"The diagnosis of {describe(run)} needs 'alarm' and 'fault' for every sample.")
    if diagnosis["alarm"].isnull().any():
        raise LumenError(
            f"The diagnosis of {describe(run)} has NaN in 'alarm'. Give 0 or 1 for every sample."
        )
    dt, time, alarm = sample_time(run), run["time"].values, diagnosis["alarm"].values > 0
    undecided = ~alarm & (diagnosis["fault"].values.astype(object) == UNDECIDED)
    named, names = encode_labels(np.where(alarm | undecided, diagnosis["fault"].values, HEALTHY))
    rising = alarm & ~np.r_[False, alarm[:-1]]
    counts: Any = Counter(runs=1)  # some of the sums are not whole numbers
    result = Scores(counts, Counter(), [])
    edges = np.flatnonzero(np.r_[True, truths[1:] != truths[:-1], True]).tolist()
    for part in [slice(start, stop) for start, stop in pairwise(edges) if truths[start]]:
        truth, said = truths[part.start], np.bincount(named[part], minlength=len(names))
        result.pairs.update({(truth, name): int(n) for name, n in zip(names, said, strict=True) if n})
        length, up = part.stop - part.start, alarm[part]
        counts["undecided_healthy" if truth == HEALTHY else "undecided_faulty"] += int(undecided[part].sum())
        if truth == HEALTHY:
            counts.update(
                healthy_samples=length,
                healthy_seconds=length * dt,
                false_samples=int(up.sum()),
                false_alarms=int(rising[part].sum()),
            )
            continue
        accepted = rules.accepted(truth)
        right = np.array([name in accepted for name in names])[named[part]] & up
        counts.update(
            faulty_samples=length,
            detected_samples=int(up.sum()),
            named_samples=int(right.sum()),
            grouped_samples=int((right | up & _in_group(diagnosis, part, accepted)).sum()),
            probability=float(_probability(diagnosis, part, accepted, right)[up].sum()),
        )
        verdict = names[np.bincount(named[part][up]).argmax()] if up.any() else HEALTHY
        early = up[0] and not rising[part.start]
        event = FaultEvent(
            run=run.attrs.get("name", "run"),
            fault=truth,
            onset=float(time[part.start]),
            size=_true_size(run, rules.size, truth, part),
            delay=np.nan if early else _first(up, dt),
            naming_delay=_first(right, dt),
            verdict=verdict,
            right=verdict in accepted,
        )
        result.events.append(event)
    return result


def _first(flags: np.ndarray, dt: float) -> float:
    return round(float(flags.argmax() * dt), 12) if flags.any() else np.inf


def _in_group(diagnosis: xr.Dataset, part: slice, accepted: set[str]) -> np.ndarray:
    if "group" not in diagnosis:
        return np.zeros(part.stop - part.start, bool)
    codes, groups = encode_labels(diagnosis["group"].values[part])
    return np.array([not accepted.isdisjoint(group.split(SEPARATOR)) for group in groups])[codes]


def _probability(diagnosis: xr.Dataset, part: slice, accepted: set[str], right: np.ndarray) -> np.ndarray:
    """The probability of the true fault, given that there is one. Without any, the named fault has it all."""
    columns = {
        str(name)[2:]: diagnosis.variables[name].values[part]
        for name in diagnosis.data_vars
        if str(name).startswith("p_") and name != f"p_{HEALTHY}" and not _is_factor(diagnosis, str(name))
    }
    total = sum(columns.values(), np.zeros(len(right)))
    true = sum((values for name, values in columns.items() if name in accepted), np.zeros(len(right)))
    return np.divide(true, total, out=right.astype(float), where=total > 0)


def _is_factor(diagnosis: xr.Dataset, name: str) -> bool:
    return f"{name.removesuffix('_std')}_std" in diagnosis


def _true_size(run: xr.Dataset, channel: str | None, truth: str, part: slice) -> float:
    if channel:
        return float(np.fmax.reduce(np.abs(channel_matrix(run, [channel])[part, 0])))
    faults = run.attrs.get("faults")
    stated = [f for f in faults if isinstance(f, dict)] if isinstance(faults, list) else []
    return next((abs(float(f.get("size", np.nan))) for f in stated if f.get("name") == truth), np.nan)
