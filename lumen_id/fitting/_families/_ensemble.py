"""Fitting a probabilistic ensemble.

Adam alone would take minutes to get as close as Levenberg-Marquardt does in seconds. So each member starts
from the fitted network, is refitted to its own share of the data, and only then goes to torch.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lumen_id._progress import log
from lumen_id.fitting._data._training import Record, Training
from lumen_id.fitting._families._likelihood import Series, Trainer, check_device
from lumen_id.fitting._families._network import fit_single
from lumen_id.fitting._optimiser._optimiser import Estimate, assess, improve
from lumen_id.fitting._optimiser._passes import GAP, TRAIN
from lumen_id.fitting._search._candidates import EFFORTS, is_stable
from lumen_id.fitting._search._findings import finished_model
from lumen_id.fitting._search._growth import add_units, structure_of, weights_of, whiten, with_weights
from lumen_id.fitting._search._search import Search
from lumen_id.models import Channels, Ensemble, Ports
from lumen_id.models.internal import MemberNoise, Weights

MEMBERS = 5
# By effort: Levenberg-Marquardt steps that set the members apart, and then steps of Adam.
_STEPS = {EFFORTS["quick"]: (8, 100), EFFORTS["normal"]: (25, 300), EFFORTS["thorough"]: (80, 1500)}
_NOISE_UNITS = 6
_WINDOW = 64
_REFRESHES = 5


def _part(index: int, length: int, start: int, block: int) -> np.ndarray:
    """Which samples of a record member ``index`` learns from: it leaves out every fifth block."""
    return np.where((start + np.arange(length)) // block % MEMBERS == index, GAP, TRAIN).astype(np.int8)


def _start_member(base: Estimate, training: Training, iterations: int, seed: int, index: int) -> Estimate:
    """``base`` with new units of its own, refitted to its share of the data."""
    random, block = np.random.default_rng([seed, index]), max(1, min(400, training.samples // (8 * MEMBERS)))
    starts = np.cumsum([0, *map(len, training.records)])
    records = [
        replace(record, part=_part(index, len(record), start, block))
        for record, start in zip(training.records, starts, strict=False)
    ]
    member = add_units(base, 2, 2, random)
    # Pulled towards its own draw from the prior, a member differs from the rest wherever the data is silent.
    structure = member.structure
    structure.centre = (
        0.5 * random.normal(size=len(structure.centre)) / np.sqrt(structure.precision.clip(1.0))
    )
    refitted = improve(member, replace(training, records=tuple(records)), iterations, seed=seed)
    member = assess(member, training)
    return assess(whiten(_approach(member, refitted, 4 * member.variances(), training), training), training)


def _approach(member: Estimate, target: Estimate, limits: np.ndarray, training: Training) -> Estimate:
    """``member`` moved as far towards ``target`` as leaves it stable, with error variances within ``limits``.

    Part of the data may not show a slow mode that drifts away, so whole runs have the last word.
    """
    for share in (1.0, 0.5, 0.25, 0.1):
        moved = {
            name: share * getattr(target, name) + (1 - share) * getattr(member, name)
            for name in ("parameters", "gain", "starts")
        }
        trial = assess(replace(member, **moved), training)
        if (trial.variances() < limits).all() and is_stable(trial, training):
            return trial
    return member


def _rates(member: Estimate) -> Weights:
    """Adam jostles every weight, so its steps must be small beside the errors left, and each state's pace."""
    structure = structure_of(member)
    rates = structure.shape.unflatten(5e-3 * np.exp(member.score(TRAIN)) * structure.free)
    for block in (rates.f, rates.wf):
        block *= structure.paces[:, None].clip(max=1.0)
    return rates


def _start_noise(members: list[Estimate], random: np.random.Generator) -> MemberNoise:
    n, width = weights_of(members[0]).f.shape
    levels = np.log([member.variances() for member in members])
    count, p = levels.shape
    hidden = random.normal(size=(count, _NOISE_UNITS, width)) / np.sqrt(width)
    gain = np.array([member.gain if len(member.gain) else np.zeros((n, p)) for member in members])
    return MemberNoise(gain, np.hstack([levels, levels - 2]), np.zeros((count, 2 * p, _NOISE_UNITS)), hidden)


def _series(training: Training) -> Series:
    ports, lengths = training.ports, [len(record) for record in training.records]
    inputs = [record.delayed_inputs(ports) for record in training.records]
    return Series(
        np.pad(np.concatenate(inputs), ((0, 0), (0, 1)), constant_values=1.0),
        np.concatenate([record.outputs for record in training.records]),
        np.repeat(np.cumsum(lengths), lengths),
        ports.outputs.delays,
    )


def _standardised(ports: Ports) -> Ports:
    groups = {
        name: Channels(replace(channel, nominal=0.0, scale=1.0) for channel in getattr(ports, name))
        for name in ("commands", "health", "outputs")
    }
    return Ports(dt=ports.dt, **groups)


def _at_start(model: Ensemble, training: Training, starts: np.ndarray) -> Iterator[tuple[Record, np.ndarray]]:
    """Each record with the members' states at its start. ``starts`` holds x by record and member."""
    for record, xs in zip(training.records, starts, strict=True):
        yield record, model.divide(model.augment(xs.ravel(), record.inputs[0]), record.inputs[0])


def _filtered(model: Ensemble, training: Training, starts: np.ndarray) -> np.ndarray:
    """Each member's corrected x at every sample."""
    records = _at_start(model, training, starts)
    return np.concatenate([model.filtered_states(r.inputs, r.outputs, states) for r, states in records])


def _calibrate(model: Ensemble, training: Training, starts: np.ndarray, expected: np.ndarray) -> MemberNoise:
    """The noise models, with what a long free run adds scaled so that 95 % intervals hold over whole runs.

    Errors on the training data are first raised to the variances ``expected`` on new data.
    """
    pieces, stride = [], -(-training.samples // 100_000)
    for record, states in _at_start(model, training, starts):
        runs, near, far = (part[::stride] for part in model.free_runs(record.inputs, states))
        error, fixed = (
            record.outputs[::stride] - runs.mean(axis=1),
            near.mean(axis=1) + runs.var(axis=1, ddof=1),
        )
        pieces.append([error**2, fixed, far.mean(axis=1)])
    squares, fixed, far = np.concatenate(pieces, axis=1)
    squares *= np.maximum(1.0, expected / np.nanmean(squares, axis=0))
    needed = np.nanquantile((squares / 1.96**2 - fixed) / far, 0.95, axis=0)
    shift = np.log(np.fmax(needed, 0.1))
    return replace(model.noise, level=model.noise.level + np.r_[np.zeros_like(shift), shift])


def fit_ensemble(search: Search, sample: Training, training: Training) -> Ensemble:
    device, search, trials = check_device(search.device), replace(search, family="neural"), search.trials
    best, final = fit_single(search, search.linear_models(sample), training)
    network, base = finished_model(final, best), final.estimate
    (iterations, steps), seed = _STEPS[trials.effort], int(trials.random.integers(2**30))
    training = replace(final.training, ports=network.ports)
    log.info("Ensemble: setting %d members apart.", MEMBERS)
    members = list(
        trials.workers.map(
            partial(_start_member, base, training, iterations, seed), range(MEMBERS), compiled=True
        )
    )
    random, series, unit_ports = np.random.default_rng(seed), _series(training), _standardised(training.ports)
    starts = np.stack([member.starts for member in members], axis=1)
    weights, noise = [weights_of(member) for member in members], _start_noise(members, random)
    length, batch = _WINDOW + int(series.delays.max()), 32
    trainer = Trainer(
        weights,
        noise,
        series,
        shape=(MEMBERS, batch, length),
        rates=list(map(_rates, members)),
        feedback=bool(len(base.gain)),
        device=device,
        random=random,
    )
    limits = [1.1 * member.variances() for member in members]
    trained = Ensemble(unit_ports, weights, noise)
    states = _filtered(trained, training, starts)
    for stretch in np.array_split(np.arange(steps), _REFRESHES):
        log.info("Ensemble: step %d of %d.", stretch[0], steps)
        for step in stretch:
            first = random.integers(training.samples, size=(MEMBERS, batch))
            cuts = random.integers(length // 8, length // 2, size=first.shape)
            pace = min(1.0, (step + 1) / 10) * (1 + np.cos(np.pi * step / steps)) / 2
            trainer.step(first, cuts, states[first, np.arange(MEMBERS)[:, None]], pace)
        weights, noise = trainer.result()
        members = [
            _approach(member, with_weights(member, own), limit, training)
            for member, own, limit in zip(members, weights, limits, strict=True)
        ]
        weights, starts = list(map(weights_of, members)), np.stack([m.starts for m in members], axis=1)
        for _ in range(20):
            trained = Ensemble(unit_ports, weights, noise)
            states = _filtered(trained, training, starts)
            overcorrected = ~(np.abs(states).max(axis=(0, 2)) < 100)
            if not overcorrected.any():
                break
            noise.gain[overcorrected] *= 0.5
        trainer.assign(weights, noise.gain)
    expected = (network.noise_model.free_run / network.ports.outputs.array("scale")) ** 2
    model = Ensemble(network.ports, weights, _calibrate(trained, training, starts, expected))
    picked = np.linspace(0, training.samples - 1, min(training.samples, 1000)).astype(int)
    inputs = series.inputs[picked, :-1] * model.ports.inputs.array("scale") + model.ports.inputs.array(
        "nominal"
    )
    visited = np.column_stack([states[picked].reshape(len(picked), -1), inputs])
    summary = network.summary | {"members": MEMBERS}
    return model.replace(summary=summary, error_covariance=network.error_covariance, visited=visited)
