"""The run-wise model's entry in `fit_diagnoser`."""

from collections import Counter

import numpy as np
import xarray as xr

from lumen_id.datasets import Runs, channel_matrix, channel_name, sample_time
from lumen_id.datasets.internal import HEALTHY, Firing
from lumen_id.diagnosis._averaging import averaged
from lumen_id.diagnosis._labels import run_labels
from lumen_id.diagnosis._sequences._limits import FEWEST_RUNS
from lumen_id.diagnosis._sequences._run_wise import RunWise
from lumen_id.diagnosis._sequences._samples import Samples, cleaned
from lumen_id.diagnosis._training._selection import HealthyData
from lumen_id.estimators.internal import logged_signals
from lumen_id.models import Model

_MOST_RUNS, _MOST_VALUES = 400, 20_000_000  # that it learns from, spread evenly over the data


def learn_run_wise(
    healthy: HealthyData, given: Model | None, runs: Runs, label: str | None, rate: float, seed: int
) -> RunWise | None:
    """From whole runs as they were logged, if they repeat one sequence. ``rate`` is that of false alarms in a step.

    A model's health inputs declare wear that is no fault. A family would take it for one, so there is none then.
    """
    if len(runs) < FEWEST_RUNS or (given and given.ports.health):
        return None
    names, first = [*healthy.inputs, *healthy.outputs], healthy.stretches[0]
    units, lengths = (
        [first[channel_name(first, n)].attrs.get("units", "") for n in names],
        np.array(runs.lengths) // healthy.stride,
    )
    columns = [j for j, name in enumerate(names) if name not in healthy.conditions]
    commands = len(healthy.inputs) - len(healthy.conditions)
    count = int(min(len(runs), _MOST_RUNS, max(_MOST_VALUES / (lengths.mean() * len(names)), FEWEST_RUNS)))
    samples, labels, whole, lead = [], [], True, None
    for k in np.linspace(0, len(runs) - 1, count).round().astype(int).tolist():
        if lengths[k] < 2:
            continue
        run = averaged(runs[k], healthy.stride)
        name, throughout = _label_of(run, label)
        if not name:
            continue
        values = np.hstack(logged_signals(given, run)) if given else channel_matrix(run, names, units)
        samples.append(Samples(cleaned(values[:, columns], commands), sample_time(first)))
        labels.append(name)
        whole &= throughout
        lead = Firing.of(run).lead if lead is None and name == HEALTHY else lead
    kept = [names[j] for j in columns]
    place, per_run = kept.index(lead) if lead in kept else None, rate * float(np.median(lengths))
    return RunWise.fit(samples, labels, columns, commands, lead=place, rate=per_run, whole=whole, seed=seed)


def _label_of(run: xr.Dataset, label: str | None) -> tuple[str, bool]:
    """A run's one fault, or ``healthy``, and whether every sample has that label. Empty if it has no one label."""
    counts = Counter(run_labels(run, label).tolist() if label else [HEALTHY])
    faults = [name for name in counts if name not in (HEALTHY, "")]
    return faults[0] if len(faults) == 1 else HEALTHY * (list(counts) == [HEALTHY]), len(counts) == 1
