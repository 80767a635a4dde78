"""Where a model's episodes begin, if not at rest: where logged runs began."""

from typing import NamedTuple

import numpy as np

from lumen_id.datasets import Data, read
from lumen_id.estimators.internal import estimate_state, naming
from lumen_id.models import Model
from lumen_id.models.internal import input_matrix, output_matrix

_MOST_RUNS, _WINDOW = 64, 50  # runs that are used, and the samples of each that a state is fitted to


class Starts(NamedTuple):
    """For each run, a model's undelayed state and the commands at the first sample."""

    states: np.ndarray
    commands: np.ndarray


def as_starts(model: Model, runs: Data | Starts) -> Starts:
    """Of many runs, it takes some that are spread evenly over all."""
    if isinstance(runs, Starts):
        return runs
    ports, states, commands = model.ports, [], []
    logs = read(runs)
    for run in logs[:: -(-len(logs) // _MOST_RUNS)]:
        with naming(run):
            inputs, outputs = input_matrix(ports, run, health=False), output_matrix(ports, run)
        states.append(estimate_state(model, inputs[:_WINDOW], outputs[:_WINDOW])[: model.order])
        commands.append(inputs[0, : len(ports.commands)])
    return Starts(np.array(states), np.array(commands))
