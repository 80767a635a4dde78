"""Adapting a fitted model to a short log of a changed plant, with the old fit as the prior.

A real change is simple: a part is weaker, a sensor reads high, a valve is later. So a few such factors are
fitted first. Only then may every weight move, by as much as held-out data supports.
"""

from dataclasses import replace

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._families import FAMILIES
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._threads import one_thread
from lumen_id._workers import Workers
from lumen_id.datasets import Data, read
from lumen_id.datasets.internal import HELD_OUT, TRAIN
from lumen_id.fitting._checks._feedback import find_feedback
from lumen_id.fitting._data._preparation import prepare_for
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._estimate import Structure, assess
from lumen_id.fitting._optimiser._optimiser import LOOSE, MODERATE
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._report import announced, finished_model
from lumen_id.fitting._search._trainer import FINAL_SHARE, Trainer
from lumen_id.models import Ensemble, Kernel, Model, Network, Ports
from lumen_id.models.internal import Weights, as_model, network_kernel, spectral_radius

# The factors' prior standard deviations, on standardised signals. An output's serves for its gain and its offset.
_COMMAND_GAIN, _HEALTH_GAIN, _COMMAND_OFFSET, _HEALTH_OFFSET, _OUTPUT, _SPEED = 0.1, 1e-3, 0.2, 1.0, 0.03, 0.1
_FACTOR_FREEDOMS = (0.02, 1.0)  # multiples of those
_FREEDOMS = (0.001, 0.004, 0.015, 0.06)  # how far the weights may move, as shares of the prior of a fresh fit
_CHANCE = 0.125  # of a log error, per root of the number of independent held-out errors
_SHARE = 0.5  # of the budget, for the weights
_SLOWEST = 1 - 1e-6  # the pole radius up to which the factors may slow a model
_DELAY_TRIALS, _DELAY_ITERATIONS, _DELAY_GAIN = 6, 4, 0.005  # the last as a share of the training error


class Factors(Structure):
    """A gain and an offset for each input and output of a network, and a speed for each state."""

    def __init__(self, weights: Weights, ports: Ports, freedom: float = 1.0) -> None:
        self.weights, inputs = weights, (len(ports.commands), len(ports.health))
        spreads = (_COMMAND_GAIN, _HEALTH_GAIN, _COMMAND_OFFSET, _HEALTH_OFFSET, _OUTPUT, _SPEED)
        spread = freedom * np.repeat(spreads, [*inputs, *inputs, 2 * len(ports.outputs), len(weights.f)])
        super().__init__(np.zeros(len(spread)), spread**-2)

    def applied(self, parameters: np.ndarray) -> Weights:
        weights, n, p = self.weights, len(self.weights.f), len(self.weights.h)
        m = weights.f.shape[1] - n - 1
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
        old, new = (spectral_radius(w.f[:, : len(w.f)]) for w in (self.weights, self.applied(parameters)))
        return np.full(int(new > max(old + 1e-9, _SLOWEST)), np.inf), np.zeros((0, len(parameters)))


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
    trainer, model = Trainer(effort, seed, workers), as_model(model)
    first, *others = map(model.member, range(model.members)) if isinstance(model, Ensemble) else [model]
    prior_of(first, 1.0)  # refuse before any reading
    runs = read(data)
    with one_thread():
        training = prepare_for(model.ports, runs, keep_idle=keep_idle)
        feedback = find_feedback(training, feedback).found
        first = _adapt(first, training, trainer, feedback, delays=True)
        if not others:
            return announced(first)
        training = replace(training, ports=first.ports)
        members = [first, *(_adapt(member, training, trainer, feedback) for member in others)]
    weights = [member.weights for member in members if isinstance(member, Network)]
    found = {"summary": model.summary | first.summary, "error_covariance": first.error_covariance}
    return announced(model.replace(ports=first.ports, weights=weights, **found))


def _adapt(model: Model, training: Training, trainer: Trainer, feedback: bool, delays: bool = False) -> Model:
    """``delays`` lets the dead times change."""
    sample, iterations = training.subset(trainer.effort.samples).split(), trainer.effort.iterations
    given = {"gain": np.zeros((model.order * feedback, len(model.ports.outputs)))}
    if isinstance(model, Network):
        options = [Factors(model.weights, model.ports, freedom) for freedom in _FACTOR_FREEDOMS]
        starts = [Candidate.start(factors, factors.centre, sample) for factors in options]
        best = _least_free(trainer.train(starts, iterations, LOOSE))
        while delays and (moved := _better_delays(best, trainer)):
            best = moved
        log.info("Gains, offsets and dead times: %s", best.describe())
        model = model.replace(weights=options[0].applied(best.estimate.parameters))
        sample, given["initial_states"] = best.training, best.estimate.initial_states
    priors = [prior_of(model, freedom, feedback=feedback) for freedom in _FREEDOMS]
    starts = [Candidate.start(prior, prior.centre, sample, **given) for prior in priors]
    best = _least_free(trainer.train(starts, iterations, MODERATE, share=_SHARE))
    log.info("All weights: %s", best.describe())
    [final] = trainer.train([best.on_all(training)], iterations // 2, MODERATE, share=FINAL_SHARE)
    adapted = finished_model(final, best, feedback=feedback)
    if (old := model.visited) is None or (new := adapted.visited) is None:
        return adapted
    return adapted.replace(visited=np.vstack([old[::4], new[::4], old[2::4]]))  # two parts old, one part new


def _least_free(candidates: list[Candidate]) -> Candidate:
    """The first candidate whose held-out error is the least but for chance."""
    scores = np.array([candidate.estimate.log_error() + (not candidate.stable) for candidate in candidates])
    if not np.isfinite(scores).any():
        raise LumenError("The model diverges on the new runs. Fit a new one instead of adapting it.")
    best = candidates[scores.argmin()].estimate
    independent = max(best.errors.counts[HELD_OUT].sum(), 1) / best.autocorrelation_time
    return candidates[np.argmax(scores <= scores.min() + _CHANCE / np.sqrt(independent))]


def _better_delays(candidate: Candidate, trainer: Trainer) -> Candidate | None:
    """The candidate after the one-sample change of dead time that helps most, if any helps."""
    estimate, training, ports = candidate.estimate, candidate.training, candidate.training.ports
    single, commands = np.eye(len(ports.delays), dtype=np.int64), len(ports.commands)
    moves = [*single[:commands], single[:commands].sum(axis=0), *single[len(ports.inputs) :]]
    options = [ports.delays + sign * move for move in moves for sign in (1, -1)]
    options = [new for new in options if new.min() >= 0 and new.max() < training.typical_length / 2]
    starts = [Candidate(estimate, training.with_delays(delays)) for delays in options]
    starts.sort(key=lambda moved: assess(estimate, moved.training).log_error(TRAIN))
    trained = trainer.train(starts[:_DELAY_TRIALS], _DELAY_ITERATIONS)
    best = min(trained, key=lambda moved: moved.estimate.log_error(TRAIN))
    needed = assess(estimate, training).log_error(TRAIN) - _DELAY_GAIN
    return best if best.estimate.log_error(TRAIN) < needed else None
