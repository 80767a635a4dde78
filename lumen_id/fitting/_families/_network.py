"""Fitting the four network families, and the prior under which one is adapted."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._optimiser import Structure
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._committee import fit_committee
from lumen_id.fitting._search._findings import finished_model
from lumen_id.fitting._search._growth import Form, NetworkStructure, structure_of, whiten
from lumen_id.fitting._search._search import SHORT, Search
from lumen_id.models import Model, Network
from lumen_id.models.internal import differentiate


def fit_network(search: Search, sample: Training, training: Training) -> Model:
    linear = search.linear_models(sample)
    single = search.family == "linear" or search.order or search.feedback
    if training.samples <= SHORT and not single and not structure_of(linear[0].estimate).form.integrators:
        best, final = fit_committee(search, linear, training)
    else:
        best, final = fit_single(search, linear, training)
    return finished_model(final, best)


def fit_single(
    search: Search, linear: Sequence[Candidate], training: Training
) -> tuple[Candidate, Candidate]:
    """The best network on the held-out data, and the same one refined on all of ``training``."""
    best = search.run(linear)
    final = search.trials.finish(best, training)
    return best, replace(final, estimate=whiten(final.estimate, final.training))


def network_prior(model: Network, freedom: float, feedback: bool) -> Structure:
    weights, n = model.weights, model.order
    seen = np.r_[np.ones(n), model.complete_inputs(None)][None] if model.visited is None else model.visited
    moves = differentiate(model.kernel, seen.copy())[0][:, :n] - seen[:, :n]
    paces = np.sqrt(np.mean(moves**2, axis=0)).clip(1e-4)
    integrators = int(np.allclose(weights.f[:, 0], np.eye(n)[0], rtol=0, atol=1e-9))
    form = Form(model.family, 20_000, indirect=len(model.ports.commands) * feedback, integrators=integrators)
    structure = NetworkStructure(weights, form, paces)
    spread = weights.unflatten(structure.precision**-0.5)
    spread.f[...], spread.h[...] = paces[:, None], 1.0
    structure.centre, structure.precision = weights.flatten(), (freedom * spread.flatten()) ** -2
    return structure
