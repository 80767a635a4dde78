"""`fit`: from runs to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from lumen_id._errors import LumenError, check_choice
from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.datasets import Data, cut_idle, read
from lumen_id.fitting._candidates import EFFORTS, Candidate, Trials, on_all
from lumen_id.fitting._committee import SHORT, fit_committee
from lumen_id.fitting._delays import declared_delays, find_delays
from lumen_id.fitting._feedback import has_feedback
from lumen_id.fitting._findings import record_findings
from lumen_id.fitting._growth import structure_of, weights_of, whiten
from lumen_id.fitting._narx import search_narx, terms_of
from lumen_id.fitting._optimiser import assess
from lumen_id.fitting._search import ORDERS, SHARES, Search
from lumen_id.fitting._training import Training, prepare
from lumen_id.models import Model, Narx, Network

MAX_HIDDEN = 64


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
    keep_idle: bool = False,
    seed: int = 0,
    device: str = "cpu",
    workers: Workers | None = None,
) -> Model:
    """Fit a model that predicts ``outputs`` from ``inputs`` over whole runs.

    Scaling, dead times, order and size are found on held-out data. Missing outputs are skipped, and a
    missing command keeps its last value.

    Args:
        data: Anything that `lumen_id.read` takes.
        inputs: The commands.
        outputs: The sensors to predict.
        health: Health factors that these runs log, and that `lumen_id.track` will estimate.
        family: "linear", "wiener", "hammerstein", "neural", "narx" or "ensemble".
        effort: "quick", "normal" or "thorough". Each takes several times as long as the one before.
        order: Fixes the number of states, or for NARX the longest lag.
        hidden: Fixes the number of hidden units.
        delays: Known dead times in seconds, by input or output.
        feedback: Whether a controller set the commands. By default this is detected.
        keep_idle: Learn from the idling before and after a burn too.
        seed: The same seed gives the same model, with any ``workers``.
        device: Where torch trains an ensemble, such as "cuda".
    """
    check_choice("model family", family, [*SHARES, *_OTHER_FAMILIES])
    check_choice("effort", effort, EFFORTS)
    for name, value, low, high in (
        ("order", order, 1, ORDERS[-1]),
        ("hidden", hidden, 1, MAX_HIDDEN),
        ("seed", seed, 0, 2**63),
    ):
        if value is not None and not low <= value <= high:
            raise LumenError(f"The option '{name}' must be from {low} to {high}, not {value}.")
    runs = read(data)
    with threadpool_limits(1):
        training = prepare(runs if keep_idle else cut_idle(runs), inputs, outputs, health)
        sample = training.subset(EFFORTS[effort].samples)
        feedback = has_feedback(sample) if feedback is None else feedback
        if feedback:
            log.info("The commands react to the outputs, so the fit minimises the one-step prediction error.")
        sample = sample.with_delays(find_delays(sample, feedback=feedback, declared=delays)).split()
        trials = Trials(EFFORTS[effort], seed, workers or Workers())
        search = Search(family, trials, feedback, order, hidden, np.isnan(declared_delays(sample, delays)))
        if family in SHARES:
            return _fit_network(search, sample, training)
        return _OTHER_FAMILIES[family](search, sample, training, device)


def _fit_network(search: Search, sample: Training, training: Training) -> Network:
    linear = search.linear_models(sample)
    single = search.family == "linear" or search.order or search.feedback
    if training.samples <= SHORT and not single and not structure_of(linear[0].estimate).form.integrators:
        best, final = fit_committee(search, linear, training)
    else:
        best = search.run(linear)
        final = _finish_network(search, best, training)
    return record_findings(Network(final.training.ports, weights_of(final.estimate)), final, best)


def _finish_network(search: Search, best: Candidate, training: Training) -> Candidate:
    final = search.trials.finish(best, training)
    return replace(final, estimate=whiten(final.estimate, final.training))


def _fit_ensemble(search: Search, sample: Training, training: Training, device: str) -> Model:
    from lumen_id.fitting._ensemble import fit_ensemble
    from lumen_id.fitting._likelihood import check_device

    check_device(device)
    search, trials = replace(search, family="neural"), search.trials
    best = search.run(search.linear_models(sample))
    final = _finish_network(search, best, training)
    network = record_findings(Network(final.training.ports, weights_of(final.estimate)), final, best)
    effort = next(name for name, level in EFFORTS.items() if level is trials.effort)
    seed = int(trials.random.integers(2**30))
    return fit_ensemble(
        network,
        final.estimate,
        final.training,
        seed=seed,
        effort=effort,
        device=device,
        workers=trials.workers,
    )


def _fit_narx(search: Search, sample: Training, training: Training, device: str) -> Model:
    denoised = None if search.feedback else _denoise(search, sample)
    best = search_narx(sample, denoised, search.trials, lags=search.order, feedback=search.feedback)
    final = search.trials.finish(best, training)
    return record_findings(
        Narx(final.training.ports, terms_of(final.estimate), final.estimate.parameters), final, best
    )


def _denoise(search: Search, sample: Training) -> Training:
    """``sample`` with the outputs of a quick neural fit in place of the measured ones."""
    trials = Trials(EFFORTS["quick"], int(search.trials.random.integers(2**30)), search.trials.workers)
    quick = replace(search, family="neural", trials=trials, order=None, movable=np.zeros_like(search.movable))
    teacher, residuals = on_all(quick.run(quick.linear_models(sample)), sample), list[np.ndarray]()
    assess(teacher.estimate, teacher.training, residuals)
    pairs = zip(sample.records, residuals, strict=True)
    return replace(
        sample, records=tuple(replace(r, outputs=(r.outputs - e).astype(np.float32)) for r, e in pairs)
    )


_OTHER_FAMILIES = {"narx": _fit_narx, "ensemble": _fit_ensemble}
