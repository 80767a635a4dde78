"""A scikit-learn classifier for samples that come in runs, with calibrated probabilities."""

from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from lumen_id._arguments import as_seed, whole_number
from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id._workers import Workers, as_workers
from lumen_id.datasets.internal import deal
from lumen_id.diagnosis._classifier._convert import convert
from lumen_id.diagnosis._classifier._program import CompiledClassifier, calibrated, filled

_CALIBRATION_ROWS = 20_000
_OBSERVATIONS_PER_RUN = 10  # that count as independent
# The calibration's prior: the floor, then the precisions and the bounds of the logarithms of sharpness and floor.
_FLOOR, _PRECISIONS, _BOUNDS = 0.003, (2.0, 0.25), ((-3, 3), (-20, 0))
# The compiled form must match the estimator on this share of so many samples, this closely.
_MATCHING, _PROBES, _TOLERANCE = 0.95, 500, 1e-6


class FaultClassifier(ClassifierMixin, BaseEstimator):
    """Any scikit-learn classifier, cross-validated by run and calibrated on the runs that it did not see.

    Neighbouring samples of a run are near copies. A split by sample therefore tests a classifier on what it
    has memorised, and calibrating on such a split gives false confidence.

    Args:
        estimator: A classifier with ``predict_proba``. The default is extra trees.
        folds: How many groups of runs are held out in turn.
        max_samples: The most samples that the estimator is fitted on. The commonest classes are thinned
            first, and calibration restores their share.
        seed: For that thinning, and for any ``random_state`` of the estimator that is None.
        workers: Where the folds are fitted.

    Attributes:
        classes_: The labels, sorted.
        estimator_: The estimator, fitted on all runs. Its classes are positions in ``classes_``.
        held_out_: Each training sample's calibrated probabilities, from a fit that did not see its run.
        compiled_: The form that predicts single samples in microseconds, and can be stored.
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        folds: int = 3,
        max_samples: int = 30_000,
        seed: int = 0,
        workers: Workers | None = None,
    ) -> None:
        self.estimator = estimator
        self.folds = folds
        self.max_samples = max_samples
        self.seed = seed
        self.workers = workers

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit to features ``X`` (NaN where missing) and labels ``y``. ``groups`` gives each sample's run.

        With fewer than two runs, each class is held out in consecutive blocks instead.
        """
        table, labels = validate_data(self, X, y, dtype=np.float64, ensure_all_finite=False)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        runs = np.zeros(len(codes), int) if groups is None else np.unique(groups, return_inverse=True)[1]
        self._check(codes, runs)
        folds = whole_number("folds", self.folds, 2)
        most = whole_number("max_samples", self.max_samples, len(self.classes_))
        n_classes, random = len(self.classes_), np.random.default_rng(as_seed(self.seed))
        fill = np.array([np.median(c[np.isfinite(c)]) if np.isfinite(c).any() else 0.0 for c in table.T])
        table = filled(table, fill)
        kept, fold = _thin(codes, most, random), _assign_folds(codes, runs, folds)

        held = [fold == number for number in np.unique(fold)]
        tasks = [(kept, np.zeros_like(kept)), *((kept & ~rows, rows) for rows in held)]
        task = partial(_fit_and_predict, self._template(), table, codes)
        (self.estimator_, _), *results = as_workers(self.workers).map(task, tasks, compiled=True)
        raw, known = np.empty((len(codes), n_classes)), np.empty(len(codes), bool)
        for rows, (_, probabilities) in zip(held, results, strict=True):
            raw[rows], known[rows] = probabilities, np.isin(codes[rows], codes[kept & ~rows])
        if not known.all():
            lonely = ", ".join(map(str, self.classes_[np.unique(codes[~known])]))
            log.info(f"No second run shows {lonely}, so cross-validation could not test that.")

        rows = random.permutation(np.flatnonzero(known))[:_CALIBRATION_ROWS]
        thinning = np.log(np.bincount(codes) / np.bincount(codes[kept]))
        independent = min(len(codes), _OBSERVATIONS_PER_RUN * (runs.max() + 1) if runs.max() else np.inf)
        calibration = _fit_calibration(raw[rows], codes[rows], thinning, independent)
        self.held_out_ = calibrated(raw, calibration)
        self.compiled_ = self._compile(fill, calibration, table[:: max(1, len(table) // _PROBES)])
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Calibrated probabilities, samples by ``classes_``."""
        check_is_fitted(self)
        table = validate_data(self, X, dtype=np.float64, ensure_all_finite=False, reset=False)
        return self.compiled_.predict_proba(table)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable label of each sample."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _check(self, codes: np.ndarray, runs: np.ndarray) -> None:
        if len(self.classes_) < 2:
            raise LumenError(
                f"The labels hold one class, '{self.classes_[0]}', and a classifier needs two. "
                "Add runs with faults, or leave out the labels."
            )
        if runs.shape != codes.shape:
            raise LumenError(f"There are {len(codes)} samples but {runs.size} groups. Give each its run.")
        if self.estimator is not None and not hasattr(self.estimator, "predict_proba"):
            raise LumenError(
                f"{type(self.estimator).__name__} has no predict_proba. Choose a classifier that gives "
                "probabilities, or wrap it in sklearn.calibration.CalibratedClassifierCV."
            )

    def _template(self) -> Any:
        default = ExtraTreesClassifier(n_estimators=64, min_samples_leaf=2)
        template = default if self.estimator is None else clone(self.estimator)
        unseeded = [k for k, v in template.get_params().items() if k.endswith("random_state") and v is None]
        return template.set_params(**dict.fromkeys(unseeded, as_seed(self.seed) % 2**32))

    def _compile(self, fill: np.ndarray, calibration: np.ndarray, probe: np.ndarray) -> CompiledClassifier:
        """The compiled form if it reproduces the estimator on ``probe``, and otherwise the estimator."""
        classes = [str(label) for label in self.classes_]
        plain = CompiledClassifier(classes, fill, calibration, None, self.estimator_)
        program = convert(self.estimator_, len(fill), len(classes))
        if program is None:
            return plain
        compiled = CompiledClassifier(classes, fill, calibration, program)
        difference = np.abs(compiled.predict_proba(probe) - plain.predict_proba(probe)).max(axis=1)
        # Rounding in a scaler can send a sample that lies on a tree's threshold the other way.
        return compiled if np.quantile(difference, _MATCHING) < _TOLERANCE else plain


def _thin(codes: np.ndarray, limit: int, random: np.random.Generator) -> np.ndarray:
    """A mask of at most ``limit`` samples, which leaves the rare classes whole."""
    counts, kept = np.bincount(codes), np.zeros(len(codes), bool)
    for place, code in enumerate(np.argsort(counts, kind="stable")):
        share = min(counts[code], limit // (len(counts) - place))
        kept[random.choice(np.flatnonzero(codes == code), share, replace=False)] = True
        limit -= share
    return kept


def _assign_folds(codes: np.ndarray, runs: np.ndarray, folds: int) -> np.ndarray:
    """Each sample's fold. Runs that share their rarest class are dealt out to different folds."""
    if runs.max() == 0:
        fold = np.empty(len(codes), int)
        for code, count in enumerate(np.bincount(codes)):
            fold[codes == code] = (np.arange(count) * min(folds, count) // count + code) % folds
        return fold
    present = np.zeros((runs.max() + 1, codes.max() + 1), bool)
    present[runs, codes] = True
    rarest = np.where(present, present.sum(axis=0), np.inf).argmin(axis=1)
    return deal(rarest, folds)[runs]


def _fit_and_predict(
    template: Any, table: np.ndarray, codes: np.ndarray, split: tuple[np.ndarray, np.ndarray]
) -> tuple[Any, np.ndarray]:
    """Fit on the first mask. Return the probabilities on the second, or if that is empty the fit."""
    train, test = split
    seen, probabilities = np.unique(codes[train]), np.zeros((test.sum(), codes.max() + 1))
    if len(seen) < 2:
        probabilities[:, seen] = 1.0
        return None, probabilities
    estimator = clone(template).fit(table[train], codes[train])
    if not test.any():
        return estimator, probabilities
    probabilities[:, seen] = estimator.predict_proba(table[test])
    return None, probabilities


def _fit_calibration(raw: np.ndarray, codes: np.ndarray, bias: np.ndarray, independent: float) -> np.ndarray:
    """Fit ``softmax(sharpness * log(raw + floor) + bias)`` to held-out predictions: temperature scaling.

    A prior, worth one of the ``independent`` observations, keeps a few runs that are all classified rightly
    from being read as certainty.
    """
    start = np.r_[0.0, np.log(_FLOOR), bias]
    truth = np.eye(raw.shape[1])[codes]
    weight = np.r_[_PRECISIONS, np.ones(len(bias))] / independent

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        sharpness, floor = np.exp(parameters[:2])
        logs = np.log(raw + floor)
        fitted = log_softmax(sharpness * logs + parameters[2:], axis=1)
        slope = (np.exp(fitted) - truth) / len(codes)
        shape = sharpness * (slope * logs).sum(), sharpness * floor * (slope / (raw + floor)).sum()
        pull = weight * (parameters - start)
        value = -(fitted * truth).sum() / len(codes) + pull @ (parameters - start) / 2
        return value, np.r_[shape, slope.sum(axis=0)] + pull

    bounds = [*_BOUNDS, *[(None, None)] * len(bias)]
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x if len(codes) else start
    return np.r_[np.exp(best[:2]), best[2:]]
