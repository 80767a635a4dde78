"""`fit`: from runs to a model."""

from collections.abc import Mapping, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from lumen_id._errors import check_choice
from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.datasets import Data, read
from lumen_id.fitting._delays import declared_delays, find_delays
from lumen_id.fitting._feedback import has_feedback
from lumen_id.fitting._growth import weights_of
from lumen_id.fitting._noise import record_noise
from lumen_id.fitting._optimiser import assess
from lumen_id.fitting._passes import HELD_OUT
from lumen_id.fitting._search import EFFORTS, SHARES, Search
from lumen_id.fitting._training import prepare
from lumen_id.models import Model, Network


def fit(
    data: Data,
    *,
    inputs: Sequence[str],
    outputs: Sequence[str],
    health: Sequence[str] = (),
    family: str = "neural",
    effort: str = "normal",
    order: int | None = None,
    hidden: int | None = None,
    delays: Mapping[str, float] | None = None,
    feedback: bool | None = None,
    seed: int = 0,
    device: str = "cpu",
    workers: Workers | None = None,
) -> Model:
    """Fit."""
    check_choice("effort", effort, EFFORTS)
    check_choice("model family", family, [*SHARES, "ensemble"])
    with threadpool_limits(1):
        training = prepare(read(data), inputs, outputs, health)
        sample = training.subset(EFFORTS[effort].samples)
        feedback = has_feedback(sample) if feedback is None else feedback
        found = find_delays(sample, feedback=feedback, declared=delays)
        log.info("Dead times %s", found)
        if family == "ensemble":
            from lumen_id.fitting._ensemble import fit_ensemble

            return fit_ensemble(training.with_delays(found), seed=seed, effort=effort, device=device)
        search = Search(
            family, EFFORTS[effort], seed=seed, feedback=feedback, order=order, hidden=hidden,
            movable=np.isnan(declared_delays(sample, delays)), workers=workers or Workers(),
        )
        best = search.run(sample.with_delays(found).split())
        final = search.finish(best, training)
        model = Network(final.training.ports, weights_of(final.estimate))
        residuals: list[np.ndarray] = []
        assess(final.estimate, final.training, residuals)
        held = best.estimate.variances(HELD_OUT)
        record_noise(model, residuals, held)
        errors = np.sqrt(held) * model.ports.outputs.array("scale")
        model.summary = {"held_out": dict(zip(model.ports.outputs.names, errors.tolist(), strict=True)), "work": search.spent}
        return model
