"""The rules that admit or bar a candidate by a property of the data, and not by its score."""

import numpy as np

from lumen_id.fitting._networks._structure import structure_of, weights_of
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._search import Search

_SHORT = 3000  # samples that cannot say which of two networks is better
_MANY_SENSORS = 5
_LONG = 20_000  # samples, from which a second subspace horizon is not worth its cost
_BLIND = 0.9  # of the outputs' spread: a linear model's error, beyond which it says nothing of the order
_SAME_INPUT = 0.5  # standard deviations
_SETTLED = 10  # time constants in a run, with which a pole is plainly no integrator
_INTEGRATOR_MARGIN, _INTEGRATOR_ERROR = 0.02, 0.3  # how much worse its score may be, and its largest error


def takes_committee(search: Search, linear: Candidate) -> bool:
    """Whether a mean of small networks stands in for a single one."""
    return search.training.samples <= _SHORT and not search.order and _plain(search, linear)


def takes_regression_starts(search: Search, linear: Candidate) -> bool:
    """Whether there are sensors enough to read a nonlinear plant's state from its recent past."""
    sample = search.sample
    return len(sample.ports.outputs) >= _MANY_SENSORS and sample.samples >= _SHORT and _plain(search, linear)


def _plain(search: Search, linear: Candidate) -> bool:
    return not search.feedback and not structure_of(linear.estimate).form.integrators


def takes_second_horizon(search: Search) -> bool:
    return search.trainer.effort.starts > 2 and search.sample.samples < _LONG


def takes_largest_orders(search: Search, linear: Candidate) -> bool:
    """Whether linear models explain too little to judge the order, as with a rectified output."""
    return search.family != "linear" and linear.estimate.log_error() > np.log(_BLIND)


def may_integrate(linear: Candidate) -> bool:
    """Whether the data cannot tell the slowest pole from an integrator, which rests under one input only."""
    slowest = np.abs(np.linalg.eigvals(weights_of(linear.estimate).f[:, : linear.estimate.order]) - 1).min()
    resting = [segment.inputs[0] for segment in linear.training.segments if segment.at_rest]
    varied = len(resting) > 1 and np.ptp(resting, axis=0).max() > _SAME_INPUT
    return not varied and slowest * linear.training.typical_length <= _SETTLED


def takes_integrator(integrating: Candidate, stable: Candidate) -> bool:
    """Whether the model with an integrator replaces the stable one, though it may score worse."""
    allowed = stable.score + _INTEGRATOR_MARGIN + 2 * stable.standard_error
    return integrating.score <= min(allowed, np.log(_INTEGRATOR_ERROR))
