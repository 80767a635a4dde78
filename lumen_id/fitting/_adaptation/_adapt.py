"""Adapting a fitted model to a short log of a changed plant, with the old fit as the prior.

A real change is simple: a part is weaker, a sensor reads high, a valve is later. So a few such factors are
fitted first. Only then may every weight move, by as much as held-out data supports.
"""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from lumen_id._errors import LumenError, check_choice
from lumen_id._families import FAMILIES
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._workers import Workers, as_workers
from lumen_id.datasets import Data, read
from lumen_id.fitting._checks._feedback import has_feedback
from lumen_id.fitting._data._preparation import prepare_for
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import typical_length
from lumen_id.fitting._optimiser._optimiser import Estimate, Structure, assess
from lumen_id.fitting._optimiser._passes import TRAIN
from lumen_id.fitting._search._candidates import EFFORTS, Candidate, Trials, on_all, release_moving
from lumen_id.fitting._search._findings import finished_model
from lumen_id.models import Ensemble, Kernel, Model, Network, Ports
from lumen_id.models.internal import Weights, as_model, network_kernel

# How far the weights may move, as shares of the prior of a fresh fit.
FREEDOMS = (0.001, 0.004, 0.015, 0.06)


class Factors(Structure):
    """A gain and an offset for each input and output of a network, and a speed for each state."""

    def __init__(self, weights: Weights, ports: Ports, freedom: float = 1.0) -> None:
        self.weights = weights
        commands, health, outputs = len(ports.commands), len(ports.health), len(ports.outputs)
        spreads = [
            (0.1, commands),
            (1e-3, health),
            (0.2, commands),
            (1.0, health),
            (0.03, 2 * outputs),
            (0.1, len(weights.f)),
        ]
        spread = freedom * np.concatenate([np.full(count, value) for value, count in spreads])
        super().__init__(np.zeros(len(spread)), spread**-2)

    def applied(self, parameters: np.ndarray) -> Weights:
        weights = self.weights
        n, m, p = weights.layout[:3]
        input_gain, input_offset, gain, offset, speed = np.split(parameters, np.cumsum([m, m, p, p]))
        felt, hold = np.eye(n + m + 1), np.eye(n, n + m + 1)
        felt[n:-1, n:-1] += np.diag(input_gain)
        felt[n:-1, -1] = input_offset
        gain, speed = np.exp(gain)[:, None], np.exp(speed)[:, None]
        h = gain * weights.h @ felt
        h[:, -1] += offset
        f = hold + speed * (weights.f @ felt - hold)
        return Weights(f, speed * weights.wf, weights.vf @ felt, h, gain * weights.wh, weights.vh @ felt)

    def kernel(self, parameters: np.ndarray) -> Kernel:
        return network_kernel(self.applied(parameters))

    def model(self, parameters: np.ndarray, ports: Ports) -> Network:
        return Network(ports, self.applied(parameters))

    def violations(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        n = len(self.weights.f)
        old, new = (
            np.abs(np.linalg.eigvals(w.f[:, :n])).max() for w in (self.weights, self.applied(parameters))
        )
        return np.full(int(new > max(old + 1e-9, 1 - 1e-6)), np.inf), np.zeros((0, len(parameters)))


def prior_of(model: Model, freedom: float, *, feedback: bool = False) -> Structure:
    """The model's structure, centred on its present parameters."""
    prior = FAMILIES[model.family].load("prior") if model.family in FAMILIES else None
    if prior is None:
        other = "adapt" if isinstance(model, Ensemble) else "fit"
        other = "fit_greybox" if hasattr(model, "parameter_bounds") else other
        raise LumenError(f"The {model.family} family cannot be adapted in this way. Use `{other}`.")
    return prior(model, freedom, feedback)


def adapt(
    model: Model | PathLike,
    data: Data,
    *,
    effort: str = "normal",
    feedback: bool | None = None,
    keep_idle: bool = False,
    seed: int = 0,
    workers: Workers | int | None = None,
) -> Model:
    """A copy of ``model`` fine-tuned on ``data``. Where the new data is silent, it stays as it was.

    Health factors that ``data`` does not log are taken as nominal, so nominal now means the changed plant.
    The options are those of `fit`.
    """
    check_choice("effort", effort, EFFORTS)
    model = as_model(model)
    prior_of(model.member(0) if isinstance(model, Ensemble) else model, 1.0)  # refuse before any reading
    runs, trials = read(data), Trials(EFFORTS[effort], seed, as_workers(workers))
    with threadpool_limits(1):
        training = prepare_for(model.ports, runs, keep_idle=keep_idle)
        feedback = has_feedback(training) if feedback is None else feedback
        if not isinstance(model, Ensemble):
            return _adapt(model, training, trials, feedback, move_delays=True)
        first = _adapt(model.member(0), training, trials, feedback, move_delays=True)
        training = replace(training, ports=first.ports)
        members = [
            first,
            *(_adapt(model.member(i), training, trials, feedback) for i in range(1, model.members)),
        ]
        return model.replace(
            ports=first.ports,
            weights=[member.weights for member in members if isinstance(member, Network)],
            summary=model.summary | first.summary,
            error_covariance=first.error_covariance,
        )


def _adapt(
    model: Model, training: Training, trials: Trials, feedback: bool, *, move_delays: bool = False
) -> Model:
    sample, iterations = training.subset(trials.effort.samples).split(), trials.effort.iterations
    starts, outputs = np.zeros((len(sample.records), model.order)), len(model.ports.outputs)
    gain, old = np.zeros((model.order * feedback, outputs)), model
    if isinstance(model, Network):
        options = [Factors(model.weights, model.ports, freedom) for freedom in (0.02, 1.0)]
        field = [
            Candidate(Estimate(factors, factors.centre, gain[:0], starts), sample) for factors in options
        ]
        best = release_moving(_least_free(trials.train(field, iterations, 1e-3)))
        while move_delays and (moved := _better_delays(best, trials)) is not None:
            best = moved
        log.info("Gains, offsets and dead times: %s", best.describe())
        model = model.replace(weights=options[0].applied(best.estimate.parameters))
        sample, starts = best.training, best.estimate.starts
    priors = [prior_of(model, freedom, feedback=feedback) for freedom in FREEDOMS]
    field = [Candidate(Estimate(prior, prior.centre, gain, starts), sample) for prior in priors]
    best = _least_free(trials.train(field, trials.affordable(field, iterations, 0.5), 1e-4))
    log.info("All weights: %s", best.describe())
    whole = on_all(best, training)
    final = trials.train([whole], trials.affordable([whole], iterations // 2, 0.3), 1e-4)[0]
    adapted = finished_model(final, best)
    if old.visited is None or adapted.visited is None:
        return adapted
    return adapted.replace(visited=np.vstack([old.visited[::4], adapted.visited[::4], old.visited[2::4]]))


def _least_free(field: list[Candidate]) -> Candidate:
    """The first candidate whose held-out error is as low as any, as far as the data can tell."""
    scores = np.array([candidate.estimate.score() + (not candidate.stable) for candidate in field])
    if not np.isfinite(scores).any():
        raise LumenError("The model diverges on the new runs. Fit a new one instead of adapting it.")
    return field[np.argmax(scores <= scores.min() + field[scores.argmin()].doubt / 2)]


def _better_delays(candidate: Candidate, trials: Trials) -> Candidate | None:
    """The candidate after the one-sample change of dead time that helps most, if any helps."""
    training, ports = candidate.training, candidate.training.ports
    single, commands = np.eye(len(ports.delays), dtype=np.int64), len(ports.commands)
    moves = [*single[:commands], single[:commands].sum(axis=0), *single[len(ports.inputs) :]]
    options = [ports.delays + sign * move for move in moves for sign in (1, -1)]
    shifted = [
        training.with_delays(d) for d in options if d.min() >= 0 and d.max() < typical_length(training) / 2
    ]
    shifted.sort(key=lambda moved: assess(candidate.estimate, moved).score(TRAIN))
    field = trials.train([Candidate(candidate.estimate, moved) for moved in shifted[:6]], 4)
    best = min(field, key=lambda moved: moved.estimate.score(TRAIN))
    return (
        best
        if best.estimate.score(TRAIN) < assess(candidate.estimate, training).score(TRAIN) - 0.005
        else None
    )
