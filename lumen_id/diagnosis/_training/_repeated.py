"""The run-wise model's entry in `fit_diagnoser`."""

from collections import Counter

import numpy as np
import xarray as xr

from lumen_id.datasets import Runs
from lumen_id.datasets.internal import HEALTHY, Firing
from lumen_id.diagnosis._averaging import averaged
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._labels import run_labels
from lumen_id.diagnosis._sequences._limits import FEWEST_RUNS
from lumen_id.diagnosis._sequences._run_wise import RunWise
from lumen_id.diagnosis._sequences._samples import Samples, cleaned
from lumen_id.estimators.internal import logged_signals

_MOST_RUNS, _MOST_VALUES = 400, 20_000_000  # that it learns from, spread evenly over the data


def learn_run_wise(
    design: MonitorDesign, runs: Runs, label: str | None, rate: float, seed: int
) -> RunWise | None:
    """From whole runs as they were logged, if they repeat one sequence. ``rate`` is that of false alarms in a step.

    A model's health inputs declare wear that is no fault. A family would take it for one, so there is none then.
    """
    ports, lengths = design.model.ports, np.array(runs.lengths) // design.stride
    if len(runs) < FEWEST_RUNS or ports.health:
        return None
    names = [*design.inputs, *ports.outputs.names]
    columns = [j for j, name in enumerate(names) if name not in design.conditions]
    commands = len(design.inputs) - len(design.conditions)
    count = int(min(len(runs), _MOST_RUNS, max(_MOST_VALUES / (lengths.mean() * len(names)), FEWEST_RUNS)))
    samples, labels, whole, lead = [], [], True, None
    for k in np.linspace(0, len(runs) - 1, count).round().astype(int).tolist():
        if lengths[k] < 2:
            continue
        run = averaged(runs[k], design.stride)
        name, throughout = _label_of(run, label)
        if not name:
            continue
        samples.append(
            Samples(cleaned(np.hstack(logged_signals(design.model, run))[:, columns], commands), ports.dt)
        )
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
