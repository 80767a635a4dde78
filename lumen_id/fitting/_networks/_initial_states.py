"""The initial states of a candidate, by one Gauss-Newton step, which is exact for a linear one."""

from dataclasses import replace

import numpy as np

from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._optimiser._disturbance import Disturbance
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.models.internal import linearised

_SAMPLES = 256  # that a state is fitted to
_RIDGE = 1e-4  # the ratio of the errors' variance to a state's


def with_initial_states(candidate: Candidate) -> Candidate:
    """The candidate with the states that best explain the start of each segment that is not at rest."""
    estimate, training = candidate.estimate, candidate.training
    if all(segment.at_rest for segment in training.segments):
        return candidate
    heads = training.with_segments(
        segment.piece(slice(0, segment.first + _SAMPLES)) for segment in training.segments
    )
    plain = replace(estimate, disturbance=Disturbance.none())
    states = assess(plain, heads, residuals := list[np.ndarray]()).initial_states
    linear = linearised(estimate.kernel, states[0], training.segments[0].inputs[0])
    power, seen = linear.a - estimate.gain @ linear.c if estimate.one_step else linear.a, linear.c[None]
    while len(seen) < _SAMPLES:
        seen, power = np.concatenate([seen, seen @ power]), power @ power
    for state, segment, errors in zip(states, heads.segments, residuals, strict=True):
        samples, outputs = np.nonzero(np.isfinite(errors) & (segment.part == TRAIN)[:, None])
        rows = seen[samples - segment.first - training.ports.outputs.delays[outputs], outputs]
        if not segment.at_rest and np.isfinite(rows).all():
            moments = rows.T @ rows
            ridge = (_RIDGE + 1e-12 * moments.trace()) * np.eye(len(state))
            state += np.linalg.solve(moments + ridge, errors[samples, outputs] @ rows - ridge @ state)
    return replace(candidate, estimate=replace(estimate, initial_states=states))
