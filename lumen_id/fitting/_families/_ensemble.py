"""Fitting a probabilistic ensemble.

Adam alone would take minutes to get as close as Levenberg-Marquardt does in seconds. So each member starts
from the fitted network, is refitted to its own share of the data, and only then goes to torch.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lumen_id._progress import log, with_progress
from lumen_id.datasets.internal import TRAIN, interleaved_folds
from lumen_id.fitting._data._training import Segment, Training
from lumen_id.fitting._data._windows import delayed_inputs
from lumen_id.fitting._families._likelihood import LikelihoodTrainer, check_device
from lumen_id.fitting._networks._growth import add_units, whiten
from lumen_id.fitting._networks._nonlinear import network_starts, refit_networks, train_networks
from lumen_id.fitting._networks._structure import structure_of, weights_of, with_weights
from lumen_id.fitting._optimiser._estimate import FREE_RUN, INNOVATIONS, Estimate, assess
from lumen_id.fitting._optimiser._optimiser import improve
from lumen_id.fitting._search._candidates import Candidate, is_stable
from lumen_id.fitting._search._report import REGION_POINTS
from lumen_id.fitting._search._search import CandidateKind, Search
from lumen_id.fitting._search._trainer import ROUND_SHARE
from lumen_id.models import Ensemble, Model
from lumen_id.models.internal import MemberNoise, Weights

Members = list[Estimate]

_MEMBERS = 5
# By effort: Levenberg-Marquardt steps that set the members apart, and then steps of Adam.
_ITERATIONS = {"quick": (8, 100), "normal": (25, 300), "thorough": (80, 1500)}
_BLOCKS, _LONGEST_BLOCK = 8, 400  # the fewest that a member leaves out, and the most samples in each
_OWN_UNITS, _NOISE_UNITS = 2, 6  # hidden units that a member adds to each equation, and for its noise
_PRIOR_DRAW = 0.5  # standard deviations of the prior
_APART, _REFINED = 4, 1.1  # how far a member's error variances may rise: as it is set apart, and under Adam
_SHARES = (1.0, 0.5, 0.25, 0.1)  # of a move, tried in turn
_RATE = 5e-3  # Adam's peak step, per unit of RMS error
_FIRST_GROWTH = -2  # the logarithm of the variance that a free run adds, per unit of the one-step variance
_BATCH, _WARM_UP = 32, 10  # windows per member and step, and steps to the peak rate
_REFRESHES = 5  # of the states that the windows start from
_OVERCORRECTED, _HALVINGS = 100, 20  # A filtered state beyond this halves its member's gain.
_CALIBRATION_SAMPLES, _LEVEL, _Z = 100_000, 0.95, 1.96
_LEAST_FACTOR = 0.1  # by which calibration may scale what a free run adds


def _starts(search: Search) -> list[Candidate]:
    check_device(search.device)  # before the long search
    return network_starts(search)


def _ensemble(search: Search, final: Candidate, network: Model) -> Ensemble:
    # The members' likelihood knows a free run and a predictor's gain, but no disturbance.
    criterion, (iterations, steps) = (
        INNOVATIONS if search.feedback.found else FREE_RUN,
        _ITERATIONS[search.trainer.level],
    )
    final = replace(final, estimate=whiten(final.estimate, final.training).with_criterion(criterion))
    [final] = search.trainer.train([final], iterations, share=ROUND_SHARE, scored=False)
    training, seed = replace(final.training, ports=network.ports), search.trainer.new_seed()
    log.info("Ensemble: setting %d members apart.", _MEMBERS)
    start = partial(_start_member, final.estimate, training, iterations, seed)
    members = list(search.trainer.workers.map(start, range(_MEMBERS), compiled=True))
    model, members, states = _maximise_likelihood(members, training, steps, seed, search.device)
    noise, inputs = _calibrate(model, members, training, network), network.ports.inputs
    picked = np.linspace(0, training.samples - 1, min(training.samples, REGION_POINTS)).astype(int)
    felt = delayed_inputs(training)[picked] * inputs.array("scale") + inputs.array("nominal")
    visited = np.column_stack([states[picked].reshape(len(picked), -1), felt])
    found = {"summary": network.summary | {"members": _MEMBERS}, "error_covariance": network.error_covariance}
    return model.replace(ports=network.ports, noise=noise, visited=visited, **found)


CANDIDATES = [CandidateKind(_starts, train_networks, refit_networks, _ensemble)]


def _start_member(base: Estimate, training: Training, iterations: int, seed: int, index: int) -> Estimate:
    """``base`` with new units of its own, refitted without one fold of the data."""
    block = max(1, min(_LONGEST_BLOCK, training.samples // (_BLOCKS * _MEMBERS)))
    own = training.with_parts(interleaved_folds(training.lengths, _MEMBERS, block)[index].parts())
    member = add_units(base, [_OWN_UNITS, _OWN_UNITS], random := np.random.default_rng([seed, index]))
    # Randomised MAP sampling: pulled towards its own draw from the prior, a member differs where data is scarce.
    precision = member.structure.precision
    centre = _PRIOR_DRAW * random.normal(size=len(precision)) / np.sqrt(precision.clip(1.0))
    member = assess(replace(member, structure=member.structure.with_prior(centre, precision)), training)
    target, limits = improve(member, own, iterations, seed=seed), _APART * member.variances()
    return assess(whiten(_approach(member, target, limits, training), training), training)


def _approach(member: Estimate, target: Estimate, limits: np.ndarray, training: Training) -> Estimate:
    """``member`` moved as far towards ``target`` as leaves it stable, with error variances within ``limits``.

    Part of the data may not show a slow mode that drifts away, so whole runs have the last word.
    """
    names = ("parameters", "gain", "initial_states")
    for share in _SHARES:
        moved = {name: share * getattr(target, name) + (1 - share) * getattr(member, name) for name in names}
        trial = assess(replace(member, **moved), training)
        if (trial.variances() < limits).all() and is_stable(trial, training):
            return trial
    return member


def _maximise_likelihood(
    members: Members, training: Training, steps: int, seed: int, device: str
) -> tuple[Ensemble, Members, np.ndarray]:
    """The ensemble on standardised signals, its members, and their filtered states at every sample."""
    ports = training.with_channels(lambda channel: replace(channel, nominal=0.0, scale=1.0)).ports
    random = np.random.default_rng(seed)
    model = Ensemble(ports, list(map(weights_of, members)), _start_noise(members, random))
    trainer = LikelihoodTrainer(model, list(map(_rates, members)), training, members[0].one_step, device)
    limits, states = [_REFINED * m.variances() for m in members], _filtered(model, members, training)
    for stretch in with_progress(
        "Training the ensemble", np.array_split(np.arange(steps), _REFRESHES), _REFRESHES
    ):
        for step in stretch:
            first = random.integers(training.samples, size=(_MEMBERS, _BATCH))
            rate = min(1.0, (step + 1) / _WARM_UP) * (1 + np.cos(np.pi * step / steps)) / 2  # cosine decay
            trainer.step(first, states[first, np.arange(_MEMBERS)[:, None]], rate, random)
        weights, noise = trainer.result()
        moves = zip(members, weights, limits, strict=True)
        members = [_approach(old, with_weights(old, new), limit, training) for old, new, limit in moves]
        for _ in range(_HALVINGS):
            model = Ensemble(ports, list(map(weights_of, members)), noise)
            states = _filtered(model, members, training)
            if not (overcorrected := ~(np.abs(states).max(axis=(0, 2)) < _OVERCORRECTED)).any():
                break
            noise.gain[overcorrected] *= 0.5
        trainer.assign(model)
    return model, members, states


def _rates(member: Estimate) -> Weights:
    """Adam jostles every weight, so its steps must be small beside the errors left, and each state's increments."""
    structure = structure_of(member)
    rates = structure.shape.unflatten(_RATE * np.exp(member.log_error(TRAIN)) * structure.free)
    for block in (rates.f, rates.wf):
        block *= structure.increments[:, None].clip(max=1.0)
    return rates


def _start_noise(members: Members, random: np.random.Generator) -> MemberNoise:
    (n, width), levels = weights_of(members[0]).f.shape, np.log([member.variances() for member in members])
    hidden, p = random.normal(size=(_MEMBERS, _NOISE_UNITS, width)) / np.sqrt(width), levels.shape[1]
    gain = np.array([member.gain if member.one_step else np.zeros((n, p)) for member in members])
    levels = np.hstack([levels, levels + _FIRST_GROWTH])
    return MemberNoise(gain, levels, np.zeros((*levels.shape, _NOISE_UNITS)), hidden)


def _at_start(model: Ensemble, members: Members, training: Training) -> Iterator[tuple[Segment, np.ndarray]]:
    """Each segment with the members' delay-augmented states at its start."""
    for segment, x in zip(training.segments, np.hstack([m.initial_states for m in members]), strict=True):
        yield segment, model.divide(model.augment(x, segment.inputs[0]), segment.inputs[0])


def _filtered(model: Ensemble, members: Members, training: Training) -> np.ndarray:
    """Each member's corrected x at every sample."""
    segments = _at_start(model, members, training)
    return np.concatenate([model.filtered_states(s.inputs, s.outputs, states) for s, states in segments])


def _calibrate(model: Ensemble, members: Members, training: Training, network: Model) -> MemberNoise:
    """The noise models, with what a long free run adds scaled so that 95 % intervals hold over whole runs.

    Errors on the training data are first raised to those that ``network`` expects on new data.
    """
    pieces, stride = [], -(-training.samples // _CALIBRATION_SAMPLES)
    for segment, states in _at_start(model, members, training):
        runs, near, far = (part[::stride] for part in model.free_runs(segment.inputs, states))
        error = segment.outputs[::stride] - runs.mean(axis=1)
        pieces.append([error**2, near.mean(axis=1) + runs.var(axis=1, ddof=1), far.mean(axis=1)])
    squares, fixed, far = np.concatenate(pieces, axis=1)
    expected = (network.noise_model.free_run / network.ports.outputs.array("scale")) ** 2
    squares *= np.maximum(1.0, expected / np.nanmean(squares, axis=0))
    shift = np.log(np.fmax(np.nanquantile((squares / _Z**2 - fixed) / far, _LEVEL, axis=0), _LEAST_FACTOR))
    return replace(model.noise, level=model.noise.level + np.r_[np.zeros_like(shift), shift])
