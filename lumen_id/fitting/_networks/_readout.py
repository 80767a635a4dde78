"""The sensors that took no part in a race, regressed on the winner's free run. The cost is linear in their number."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import RACE_FOLDS, Training
from lumen_id.fitting._data._windows import shifted_rows
from lumen_id.fitting._networks._growth import add_units
from lumen_id.fitting._networks._reduction import state_readout
from lumen_id.fitting._networks._regression import regress
from lumen_id.fitting._networks._structure import Form, NetworkStructure, weights_of
from lumen_id.fitting._optimiser._estimate import Estimate, assess
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._cross_validation import jackknife
from lumen_id.fitting._search._score import CrossValidation
from lumen_id.fitting._search._search import Search
from lumen_id.models import Channels, Network
from lumen_id.models.internal import Weights, network_kernel, rollout

_ROWS, _UNIT_ROWS = 30_000, 6000  # the most samples of the regression, and of the fit of its hidden units
_BLOCK = 30_000  # samples that are simulated at a time
_UNITS = 20  # further hidden units, which these sensors share
_RIDGES = (1e-6, 1e-4, 1e-2, 1e2)  # per sample, on the units' weights. The first is also on the linear ones.
_STEP = 1e-3  # of a deviation, for a finite difference


class _Solution(NamedTuple):
    """By sensor: the weights on `_basis` without each fold and then with all, and the sums of squared errors."""

    weights: np.ndarray
    held_out: np.ndarray  # by fold
    counts: np.ndarray  # likewise
    fitted: np.ndarray  # the mean square in training

    @property
    def log_error(self) -> float:
        return float(0.5 * np.log(self.held_out.sum(axis=0) + 1e-12).mean())


def _rows(training: Training) -> list[np.ndarray]:
    """Of each segment, the samples that the regression uses."""
    stride = 1 + training.samples // _ROWS
    return [np.arange(segment.first, len(segment), stride) for segment in training.segments]


def _points(estimate: Estimate, training: Training) -> np.ndarray:
    """``z = [x, u, 1]`` at those samples of a free run."""
    kernel, points = network_kernel(state_readout(weights_of(estimate))), []
    starts = assess(estimate, training).initial_states
    for state, segment, rows in zip(starts, training.segments, _rows(training), strict=True):
        for begin in range(segment.first, len(segment), _BLOCK):
            block = np.arange(begin, min(begin + _BLOCK, len(segment)))
            inputs = shifted_rows(segment.inputs, block, -training.ports.inputs.delays).astype(np.float64)
            rollout(kernel, state, inputs, states := np.empty((len(block), len(state))))
            points.append(np.column_stack([states, inputs, np.ones(len(block))])[np.isin(block, rows)])
    return np.vstack(points)


def _basis(estimate: Estimate, points: np.ndarray) -> np.ndarray:
    """What the output equation is linear in. An input that may have no feedthrough is left at zero."""
    weights = weights_of(estimate)
    sums = points @ weights.vh.T
    return np.hstack([points * weights.unflatten(estimate.structure.free).h[0], sums / np.sqrt(1 + sums**2)])


def _solve(basis: np.ndarray, linear: int, readings: np.ndarray, folds: np.ndarray) -> _Solution:
    """Ridge regression of each sensor, with the penalty on all but the ``linear`` columns that suits its folds."""
    members = [folds == fold for fold in range(RACE_FOLDS)]
    members.append(~np.any(members, axis=0))
    whole, found = np.array([basis[rows].T @ basis[rows] for rows in members]), []
    ridges = np.where(np.arange(basis.shape[1]) < linear, _RIDGES[0], np.array(_RIDGES)[:, None])
    penalties = len(basis) * ridges[:, None, None] * np.eye(basis.shape[1])
    for column, missing in zip(np.nan_to_num(readings).T, np.isnan(readings).T, strict=True):
        moments = whole - [basis[rows & missing].T @ basis[rows & missing] for rows in members]
        products, squares = (members * column) @ basis, members @ column**2
        left_out = np.r_[np.ones(RACE_FOLDS), 0.0][:, None]
        matrices = moments.sum(axis=0) - left_out[..., None] * moments + penalties
        options = np.linalg.solve(matrices, (products.sum(axis=0) - left_out * products)[..., None])[..., 0]
        errors = squares + np.einsum(
            "rfi,rfi->rf", options, np.einsum("fij,rfj->rfi", moments, options) - 2 * products
        )
        best, counts = errors[:, :-1].sum(axis=1).argmin(), np.sum(members & ~missing, axis=1)
        fitted = np.sum((column - basis @ options[best, -1]) ** 2, where=~missing) / max(counts.sum(), 1)
        found.append((options[best], errors[best, :-1].clip(0), counts[:-1], fitted))
    weights, held_out, counts, fitted = map(np.array, zip(*found, strict=True))
    return _Solution(weights.transpose(1, 0, 2), held_out.T, counts.T, fitted)


@dataclass(frozen=True)
class Readout:
    """Gives a network of the ``raced`` outputs all those of ``whole``, whose ports have the first dead times."""

    whole: Training
    raced: np.ndarray

    @property
    def others(self) -> np.ndarray:
        return np.delete(np.arange(len(self.whole.ports.outputs)), self.raced)

    def completed(self, search: Search, candidate: Candidate) -> Candidate:
        """``candidate`` with every output, fitted to the training samples of its own data."""
        own = (
            candidate.training
            if len(candidate.training.segments[0].fold)
            else candidate.training.with_folds()
        )
        estimate, training = _as_network(search, candidate), self._with_every_output(own)
        points, (readings, folds) = _points(estimate, own), self._readings(training)
        solution = _solve(_basis(estimate, points), points.shape[1], readings, folds)
        if search.family in (None, "wiener", "neural") and not search.hidden:
            wider = _with_units(search, estimate, points, readings, solution)
            trial = _solve(_basis(wider, points), points.shape[1], readings, folds)
            if trial.log_error < solution.log_error - search.trainer.effort.worthwhile:
                estimate, solution = wider, trial
        weights, structure = self._joined(weights_of(estimate), solution.weights[-1]), estimate.structure
        assert isinstance(structure, NetworkStructure)
        structure = NetworkStructure(weights, structure.form, structure.increments)
        complete = Candidate.start(
            structure, weights.flatten(), training, initial_states=estimate.initial_states
        )
        known = candidate.validation and self._validation(candidate, estimate, own, points, solution)
        return replace(complete, estimate=assess(complete.estimate, training), validation=known)

    def _with_every_output(self, own: Training) -> Training:
        """The segments of ``own``. The other sensors' dead times make up for any that its commands have lost."""
        ports, runs = self.whole.ports, {segment.index: segment for segment in self.whole.segments}
        lost = int((ports.commands.delays - own.ports.commands.delays).min())
        outputs = [replace(channel, delay=max(channel.delay + lost, 0)) for channel in ports.outputs]
        for place, channel in zip(self.raced, own.ports.outputs, strict=True):
            outputs[place] = channel
        segments = (
            replace(s, outputs=runs[s.index].outputs[s.offset : s.offset + len(s)]) for s in own.segments
        )
        return Training(replace(own.ports, outputs=Channels(outputs)), tuple(segments), own.outliers)

    def _readings(self, training: Training) -> tuple[np.ndarray, np.ndarray]:
        """The other sensors' training samples at `_rows`, moved back by their dead times, and the rows' folds."""
        readings, folds, delays = [], [], training.ports.outputs.delays[self.others]
        for segment, rows in zip(training.segments, _rows(training), strict=True):
            later = np.minimum(rows[:, None] + delays, len(segment) - 1)
            usable = (segment.part[later] == TRAIN) & (later == rows[:, None] + delays)
            readings.append(np.where(usable, segment.outputs[later, self.others], np.nan))
            folds.append(segment.fold[rows])
        return np.vstack(readings).astype(np.float64), np.concatenate(folds)

    def _in_order(self, raced: np.ndarray, others: np.ndarray, axis: int = 0) -> np.ndarray:
        return np.concatenate([raced, others], axis).take(np.argsort(np.r_[self.raced, self.others]), axis)

    def _joined(self, weights: Weights, others: np.ndarray) -> Weights:
        h, wh = np.split(others, [weights.h.shape[1]], axis=1)
        return replace(weights, h=self._in_order(weights.h, h), wh=self._in_order(weights.wh, wh))

    def _validation(
        self, candidate: Candidate, estimate: Estimate, own: Training, points: np.ndarray, solution: _Solution
    ) -> CrossValidation:
        """The race's, and the regression's beside it. The errors of single samples are not carried on."""
        known = candidate.validation
        assert known is not None and isinstance(candidate.model, Network)
        both = (np.stack([sums, sums]) for sums in (solution.held_out, solution.counts))
        squares, counts = (
            self._in_order(*pair, axis=2)
            for pair in zip((known.score.squares, known.score.counts), both, strict=True)
        )
        excess = solution.held_out.sum(axis=0) / np.maximum(solution.counts.sum(axis=0), 1) - solution.fitted
        excess, fitted = (
            self._in_order(np.broadcast_to(old, self.raced.shape), new)
            for old, new in ((known.excess, excess), (known.fitted, solution.fitted))
        )
        # Where the race's weights deviate, the regression would follow them. Its own jackknife comes on top.
        shape, basis, deviations = weights_of(estimate), _basis(estimate, points), []
        added = len(shape.vh) - len(candidate.model.weights.vh)
        inverse = np.linalg.inv(basis.T @ basis + _RIDGES[0] * len(basis) * np.eye(basis.shape[1]))
        for row in () if known.deviations is None else known.deviations:
            change = candidate.model.weights.unflatten(row)
            change = replace(
                change, wh=np.pad(change.wh, ((0, 0), (0, added))), vh=np.pad(change.vh, ((0, added), (0, 0)))
            )
            moved = replace(estimate, parameters=estimate.parameters + _STEP * change.flatten())
            slopes = (_basis(moved, _points(moved, own)) - basis) / _STEP
            deviations.append(
                self._joined(change, -solution.weights[-1] @ slopes.T @ basis @ inverse).flatten()
            )
        still = shape.unflatten(np.zeros(len(estimate.parameters)))
        deviations += [self._joined(still, move).flatten() for move in jackknife(solution.weights[:-1])]
        score = replace(known.score, squares=squares, counts=counts)
        return replace(known, score=score, deviations=np.array(deviations), excess=excess, fitted=fitted)


def _as_network(search: Search, candidate: Candidate) -> Estimate:
    """Its free run, with every weight free that the plant allows."""
    assert isinstance(candidate.model, Network)
    weights, integrators = candidate.model.weights, int(candidate.estimate.structure.integrates)
    sample = candidate.training
    form = Form("neural", sample.typical_length, health=len(sample.ports.health), indirect=search.indirect)
    structure = NetworkStructure(weights, replace(form, integrators=integrators), np.ones(len(weights.f)))
    states = candidate.estimate.initial_states
    return Candidate.start(structure, weights.flatten(), sample, initial_states=states).estimate


def _with_units(
    search: Search, estimate: Estimate, points: np.ndarray, readings: np.ndarray, without: _Solution
) -> Estimate:
    """With further units in the output equation, fitted to what the present ones leave of the ``readings``."""
    rows = np.flatnonzero(np.isfinite(readings).any(axis=1))
    rows, wider = (
        rows[:: 1 + len(rows) // _UNIT_ROWS],
        add_units(estimate, [0, _UNITS], search.trainer.random),
    )
    basis, weights = _basis(estimate, points[rows]), weights_of(wider)
    targets = np.where(np.isnan(readings[rows]), basis @ without.weights[-1].T, readings[rows])
    hidden, fed = weights.vh.copy(), weights.unflatten(wider.structure.free).vh[-1]
    spread = weights.unflatten(wider.structure.precision**-0.5).vh[-1, fed]
    hidden[-_UNITS:, fed] = regress(points[rows][:, fed], basis, targets, hidden[-_UNITS:, fed], spread)[2]
    return replace(wider, parameters=replace(weights, vh=hidden).flatten())
