"""The sensors that took no part in a race, regressed on what the winner predicts for those that did.

They are not regressed on its states. A network may have states that its outputs hardly show, and that are therefore
free to stray on new data. The cost is linear in the number of sensors.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import RACE_FOLDS, Training
from lumen_id.fitting._data._windows import shifted_rows
from lumen_id.fitting._networks._reduction import activation, outputs_at, state_readout
from lumen_id.fitting._networks._regression import regress
from lumen_id.fitting._networks._structure import Form, NetworkStructure
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._cross_validation import jackknife
from lumen_id.fitting._search._score import CrossValidation
from lumen_id.fitting._search._search import Search
from lumen_id.models import Channels, Network
from lumen_id.models.internal import Weights, network_kernel, rollout

_ROWS, _UNIT_ROWS = 30_000, 6000  # the most samples of the regression, and of the fit of its hidden units
_BLOCK = 30_000  # samples that are simulated at a time
_UNITS, _UNIT_PRIOR = 32, 0.15  # hidden units that these sensors share, and the spread of their weights
# Per sample, on the units' output weights. The first is also on the inputs'.
_RIDGES = (1e-6, 1e-4, 1e-2, 1e2)
_STEP = 1e-6  # of a deviation, for a finite difference


class _Layer(NamedTuple):
    """The regressors: a network's outputs, the entries ``direct`` of its ``z``, and further hidden units.

    Those units take the same entries, and the outputs as they are with the network's units at their mean ``slopes``.
    """

    direct: np.ndarray
    slopes: np.ndarray
    hidden: np.ndarray

    def unit_inputs(self, raced: Weights) -> np.ndarray:
        """As rows that multiply ``z``."""
        return np.vstack([raced.h + raced.wh * self.slopes @ raced.vh, self.direct])

    def basis(self, raced: Weights, points: np.ndarray) -> np.ndarray:
        units = activation(points @ (self.hidden @ self.unit_inputs(raced)).T)
        return np.hstack([outputs_at(raced, points), points @ self.direct.T, units])

    def joined(self, raced: Weights, coefficients: np.ndarray, order: np.ndarray) -> Weights:
        """The network with a further output for each row of ``coefficients``, and all outputs in this ``order``."""
        shares, direct, mixing = np.split(coefficients, np.cumsum([len(raced.h), len(self.direct)]), axis=1)
        h = np.vstack([raced.h, shares @ raced.h + direct @ self.direct])
        wh = np.block([[raced.wh, np.zeros((len(raced.h), len(self.hidden)))], [shares @ raced.wh, mixing]])
        vh = np.vstack([raced.vh, self.hidden @ self.unit_inputs(raced)])
        return replace(raced, h=h[order], wh=wh[order], vh=vh)


class _Solution(NamedTuple):
    """By sensor: the coefficients without each fold and then with all, and the sums of squared errors."""

    coefficients: np.ndarray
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


def _points(weights: Weights, training: Training, starts: np.ndarray) -> np.ndarray:
    """``z = [x, u, 1]`` at those samples of a free run from each segment's initial state."""
    kernel, points = network_kernel(state_readout(weights)), []
    for state, segment, rows in zip(starts.copy(), training.segments, _rows(training), strict=True):
        for begin in range(segment.first, len(segment), _BLOCK):
            block = np.arange(begin, min(begin + _BLOCK, len(segment)))
            inputs = shifted_rows(segment.inputs, block, -training.ports.inputs.delays).astype(np.float64)
            rollout(kernel, state, inputs, states := np.empty((len(block), len(state))))
            points.append(np.column_stack([states, inputs, np.ones(len(block))])[np.isin(block, rows)])
    return np.vstack(points)


def _solve(basis: np.ndarray, ridge: np.ndarray, readings: np.ndarray, folds: np.ndarray) -> _Solution:
    """Ridge regression of each sensor. Beyond the columns of ``ridge``, it takes the penalty that suits its folds."""
    members = [folds == fold for fold in range(RACE_FOLDS)]
    members.append(~np.any(members, axis=0))
    whole, found = np.array([basis[rows].T @ basis[rows] for rows in members]), []
    ridges = [np.pad(ridge, (0, basis.shape[1] - len(ridge)), constant_values=rest) for rest in _RIDGES]
    penalties = len(basis) * np.array(list(map(np.diag, ridges)))[:, None]
    left_out = np.r_[np.ones(RACE_FOLDS), 0.0][:, None]
    for column, missing in zip(np.nan_to_num(readings).T, np.isnan(readings).T, strict=True):
        moments = whole - [basis[rows & missing].T @ basis[rows & missing] for rows in members]
        products, squares = (members * column) @ basis, members @ column**2
        matrices = moments.sum(axis=0) - left_out[..., None] * moments + penalties
        options = np.linalg.solve(matrices, (products.sum(axis=0) - left_out * products)[..., None])[..., 0]
        errors = squares + np.sum(options * ((moments @ options[..., None])[..., 0] - 2 * products), axis=2)
        best, counts = errors[:, :-1].sum(axis=1).argmin(), np.sum(members & ~missing, axis=1)
        fitted = np.sum((column - basis @ options[best, -1]) ** 2, where=~missing) / max(counts.sum(), 1)
        found.append((options[best], errors[best, :-1].clip(0), counts[:-1], fitted))
    coefficients, held_out, counts, fitted = map(np.array, zip(*found, strict=True))
    return _Solution(coefficients.transpose(1, 0, 2), held_out.T, counts.T, fitted)


def _regressed(
    search: Search,
    raced: Weights,
    known: CrossValidation,
    points: np.ndarray,
    readings: np.ndarray,
    folds: np.ndarray,
) -> tuple[_Layer, _Solution]:
    """With hidden units, if the family may have them and they pay on the folds."""
    order, width = raced.f.shape
    direct = np.delete(np.eye(width)[order:], search.indirect, axis=0)
    slopes = np.mean((1 + (points @ raced.vh.T) ** 2) ** -1.5, axis=0)
    plain = _Layer(direct, slopes, np.empty((0, len(raced.h) + len(direct))))
    # The predictions have errors of their own, which no sensor should lean on: a ridge of their variance.
    ridge = np.r_[known.score.free_run**2 * known.score.own_share, np.zeros(len(direct))] + _RIDGES[0]
    linear = _solve(basis := plain.basis(raced, points), ridge, readings, folds)
    if search.family not in (None, "wiener", "neural") or search.hidden:
        return plain, linear
    rows = np.flatnonzero(np.isfinite(readings).any(axis=1))
    rows, spread = rows[:: 1 + len(rows) // _UNIT_ROWS], np.full(len(ridge), _UNIT_PRIOR)
    spread[-1] = 1.0  # of the biases
    targets = np.where(np.isnan(readings[rows]), basis[rows] @ linear.coefficients[-1].T, readings[rows])
    first = spread * search.trainer.random.normal(size=(_UNITS, len(spread)))
    hidden = regress(points[rows] @ plain.unit_inputs(raced).T, basis[rows], targets, first, spread)[2]
    bent = plain._replace(hidden=hidden)
    curved = _solve(bent.basis(raced, points), ridge, readings, folds)
    pays = curved.log_error < linear.log_error - search.trainer.effort.worthwhile
    return (bent, curved) if pays else (plain, linear)


@dataclass(frozen=True)
class Readout:
    """Gives a network of the ``raced`` outputs all those of ``whole``, whose ports have the first dead times."""

    whole: Training
    raced: np.ndarray

    @property
    def others(self) -> np.ndarray:
        return np.delete(np.arange(len(self.whole.ports.outputs)), self.raced)

    @property
    def order(self) -> np.ndarray:
        """Where each output is, among the raced ones and then the others."""
        return np.argsort(np.r_[self.raced, self.others])

    def completed(self, search: Search, candidate: Candidate) -> Candidate:
        """A scored ``candidate`` with every output, fitted to the training samples of its own data."""
        model, known, own = candidate.model, candidate.validation, candidate.training
        assert isinstance(model, Network) and known is not None
        own = own if len(own.segments[0].fold) else own.with_folds()
        training, starts = self._with_every_output(own), assess(candidate.estimate, own).initial_states
        points = _points(model.weights, own, starts)
        layer, solution = _regressed(search, model.weights, known, points, *self._readings(training))
        weights = layer.joined(model.weights, solution.coefficients[-1], self.order)
        form = Form("neural", own.typical_length, integrators=int(candidate.estimate.structure.integrates))
        structure = NetworkStructure(weights, form, np.ones(model.order))
        start = Candidate.start(structure, weights.flatten(), training, initial_states=starts)
        validation = self._validation(known, model.weights, layer, solution)
        return replace(start, estimate=assess(start.estimate, training), validation=validation)

    def _with_every_output(self, own: Training) -> Training:
        """The segments of ``own``. The other sensors' dead times make up for any that its commands have lost."""
        ports, runs = self.whole.ports, {segment.index: segment for segment in self.whole.segments}
        lost = int((ports.commands.delays - own.ports.commands.delays).min())
        outputs = [replace(channel, delay=max(channel.delay + lost, 0)) for channel in ports.outputs]
        for place, channel in zip(self.raced, own.ports.outputs, strict=True):
            outputs[place] = channel
        segments = (replace(s, outputs=runs[s.index].outputs[s.offset :][: len(s)]) for s in own.segments)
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

    def _validation(
        self, known: CrossValidation, raced: Weights, layer: _Layer, own: _Solution
    ) -> CrossValidation:
        """The race's, and the regression's beside it. The errors of single samples are not carried on."""

        def both(old: np.ndarray | float, new: np.ndarray) -> np.ndarray:
            old = np.broadcast_to(old, (*new.shape[:-1], len(self.raced)))
            return np.concatenate([old, new], axis=-1)[..., self.order]

        def flat(weights: Weights, coefficients: np.ndarray) -> np.ndarray:
            return layer.joined(weights, coefficients, self.order).flatten()

        *folds, final = own.coefficients
        rows = () if known.deviations is None else known.deviations
        moved = [flat(raced.unflatten(raced.flatten() + _STEP * row), final) for row in rows]
        moved += [flat(raced, final + _STEP * move) for move in jackknife(np.array(folds))]
        squares = both(known.score.squares, np.stack([own.held_out] * 2))
        counts = both(known.score.counts, np.stack([own.counts] * 2))
        excess = own.held_out.sum(axis=0) / np.maximum(own.counts.sum(axis=0), 1) - own.fitted
        return replace(
            known,
            score=replace(known.score, squares=squares, counts=counts),
            deviations=(np.array(moved) - flat(raced, final)) / _STEP,
            excess=both(known.excess, excess),
            fitted=both(known.fitted, own.fitted),
        )
