"""A fitted classifier as plain arrays, which predicts in compiled code and needs no scikit-learn."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._compiled import inline, jit
from lumen_id._errors import LumenError

CLASSIFIER_FORMAT = 1
IDENTITY, RELU, TANH, LOGISTIC = range(4)
STORABLE = (
    "ExtraTreesClassifier, RandomForestClassifier, DecisionTreeClassifier, GradientBoostingClassifier, "
    "HistGradientBoostingClassifier, LogisticRegression, LinearDiscriminantAnalysis and MLPClassifier, "
    "alone or in a Pipeline after StandardScaler, RobustScaler, MinMaxScaler, MaxAbsScaler or PCA"
)
# Trees compare in single precision, so larger values would overflow.
_LARGEST = 1e30


class Program(NamedTuple):
    """Scaling, then dense layers, then trees if there are any.

    Attributes:
        scaling: Rows of factors and offsets, a column per feature.
        layers: A row per layer: inputs, outputs, activation.
        weights: Each layer's matrix (outputs by inputs) and then its bias, end to end.
        roots: The first node of each tree.
        nodes: Rows of feature, left child, right child. A leaf has feature -1 and a range of ``votes``.
        thresholds: For each node, the largest value that goes left.
        voted, votes: The class, and the amount, that each leaf entry adds to ``base``.
        single: Whether features are rounded to single precision before the trees see them.
        logits: Whether the result still needs a softmax.
    """

    scaling: np.ndarray
    layers: np.ndarray
    weights: np.ndarray
    roots: np.ndarray
    nodes: np.ndarray
    thresholds: np.ndarray
    voted: np.ndarray
    votes: np.ndarray
    base: np.ndarray
    single: bool
    logits: bool


_ARRAYS = dict(
    zip(Program._fields, ("f8", "i8", "f8", "i4", "i4", "f8", "i4", "f8", "f8"), strict=False),
)


@dataclass(frozen=True)
class CompiledClassifier:
    """Calibrated class probabilities, one sample at a time. `FaultClassifier.fit` makes it.

    Attributes:
        classes: The labels, in the order of the probabilities.
        fill: What stands in for each feature when it is missing.
        calibration: Sharpness, floor, then a bias per class.
        program: The compiled form, or None for an estimator that has none.
        estimator: That estimator, which then predicts by itself, slowly.
    """

    classes: list[str]
    fill: np.ndarray
    calibration: np.ndarray
    program: Program | None
    estimator: Any = None

    @property
    def storable(self) -> bool:
        return self.program is not None

    def predict_into(self, features: np.ndarray, out: np.ndarray) -> None:
        """Write one sample's probabilities to ``out``. Both are contiguous float64 vectors."""
        if self.program is None:
            out[:] = self.predict_proba(features[None])[0]
        elif not _predict_one(features, out, self.fill, self.calibration, *self.program):
            raise self._wrong_shape(features.shape)

    def predict_proba(self, features: ArrayLike) -> np.ndarray:
        """Probabilities, samples by classes."""
        table = np.require(features, np.float64, ["C", "W"])
        if table.ndim != 2 or table.shape[1] != len(self.fill):
            raise self._wrong_shape(table.shape)
        if self.program is None:
            raw = self.estimator.predict_proba(filled(table, self.fill))
            return calibrated(raw, self.calibration)
        out = np.empty((len(table), len(self.classes)))
        _predict_many(table, out, self.fill, self.calibration, *self.program)
        return out

    def pack(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """JSON values and arrays; `unpack` undoes it."""
        if self.program is None:
            raise LumenError(
                f"{type(self.estimator).__name__} works in memory, but cannot be stored without pickle, "
                f"which would let a file run code. These can be stored: {STORABLE}."
            )
        header = {"classes": self.classes, "single": self.program.single, "logits": self.program.logits}
        arrays = {name: getattr(self.program, name) for name in _ARRAYS}
        return header, arrays | {"fill": self.fill, "calibration": self.calibration}

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        fill, calibration = (np.array(arrays[name], np.float64) for name in ("fill", "calibration"))
        program = make_program(arrays, single=header["single"], logits=header["logits"])
        classes = list(header["classes"])
        if calibration.shape != (len(classes) + 2,) or not _consistent(program, len(fill), len(classes)):
            raise LumenError("The stored classifier is damaged. Restore it from a copy, or fit it again.")
        return cls(classes, fill, calibration, program)

    def _wrong_shape(self, shape: tuple[int, ...]) -> LumenError:
        return LumenError(
            f"The classifier maps {len(self.fill)} features to {len(self.classes)} probabilities, "
            f"but got features of shape {shape}. Compute them as for training."
        )


def make_program(arrays: dict[str, Any], *, single: bool, logits: bool) -> Program:
    """A `Program` whose arrays have the types that the compiled code takes."""
    typed: list[Any] = [np.array(arrays[name], kind, order="C") for name, kind in _ARRAYS.items()]
    return Program._make([*typed, bool(single), bool(logits)])


def filled(table: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """``table`` with stand-ins for its missing values, as the compiled code sees it."""
    return np.where(np.isnan(table), fill, np.clip(table, -_LARGEST, _LARGEST))


def calibrated(raw: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """An estimator's own probabilities, samples by classes, after calibration."""
    result = np.array(raw, np.float64, order="C")
    _calibrate_many(result, calibration)
    return result


def _consistent(program: Program, n_features: int, n_classes: int) -> bool:
    """Whether compiled code, which checks no index, can run ``program`` and come to an end."""
    layers, nodes = program.layers, program.nodes
    widths = np.r_[n_features, layers[:, 1]]
    leaf, count = nodes[:, 0] < 0, len(nodes)
    checks = [
        program.scaling.shape == (2, n_features) and program.base.shape == (n_classes,),
        layers.shape[1:] == (3,) and nodes.shape[1:] == (3,),
        (layers[:, 0] == widths[:-1]) & (layers[:, 1] > 0),
        program.weights.shape == (((layers[:, 0] + 1) * layers[:, 1]).sum(),),
        len(program.roots) or widths[-1] == n_classes,
        program.thresholds.shape == (count,) and program.voted.shape == program.votes.shape,
        (program.roots >= 0) & (program.roots < count),
        nodes[:, 0] < widths[-1],
        (nodes[~leaf, 1:] > np.flatnonzero(~leaf)[:, None]) & (nodes[~leaf, 1:] < count),
        (nodes[leaf, 1:] >= 0) & (nodes[leaf, 1:] <= len(program.votes)),
        (program.voted >= 0) & (program.voted < n_classes),
    ]
    return all(np.all(check) for check in checks)


@inline
def _softmax(values: np.ndarray) -> None:
    largest, total = -np.inf, 0.0
    for value in values:
        largest = max(largest, value)
    for c in range(len(values)):
        values[c] = np.exp(values[c] - largest)
        total += values[c]
    for c in range(len(values)):
        values[c] /= total


@inline
def _calibrate(values: np.ndarray, calibration: np.ndarray) -> None:
    for c in range(len(values)):
        values[c] = calibration[0] * np.log(values[c] + calibration[1]) + calibration[2 + c]
    _softmax(values)


@jit
def _calibrate_many(table: np.ndarray, calibration: np.ndarray) -> None:
    for row in table:
        _calibrate(row, calibration)


@inline
def _dense(values: np.ndarray, weights: np.ndarray, size: int, activation: int) -> np.ndarray:
    result, width = np.empty(size), len(values)
    for j in range(size):
        row, total = weights[j * width : (j + 1) * width], weights[size * width + j]
        for i in range(width):
            total += row[i] * values[i]
        if activation == RELU:
            total = max(total, 0.0)
        elif activation == TANH:
            total = np.tanh(total)
        elif activation == LOGISTIC:
            total = 1.0 / (1.0 + np.exp(-total))
        result[j] = total
    return result


@inline
def _leaves(values: np.ndarray, roots: np.ndarray, nodes: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """The leaf that each tree reaches. The trees descend side by side, so that their memory reads overlap."""
    reached, active = np.empty(len(roots), np.int32), len(roots)
    for t in range(active):
        reached[t] = roots[t]
    while active:
        for t in range(active - 1, -1, -1):
            node = reached[t]
            feature = nodes[node, 0]
            if feature < 0:
                active -= 1
                reached[t], reached[active] = reached[active], node
            else:
                reached[t] = nodes[node, 1 + (values[feature] > thresholds[node])]
    return reached


@jit
def _predict_one(
    features: np.ndarray,
    out: np.ndarray,
    fill: np.ndarray,
    calibration: np.ndarray,
    scaling: np.ndarray,
    layers: np.ndarray,
    weights: np.ndarray,
    roots: np.ndarray,
    nodes: np.ndarray,
    thresholds: np.ndarray,
    voted: np.ndarray,
    votes: np.ndarray,
    base: np.ndarray,
    single: bool,
    logits: bool,
) -> bool:
    """The program's fields come one by one, because numba takes microseconds to recognise a named tuple."""
    if len(features) != len(fill) or len(out) != len(base):
        return False
    values = np.empty(len(fill))
    for i in range(len(fill)):
        value = fill[i] if np.isnan(features[i]) else min(max(features[i], -_LARGEST), _LARGEST)
        values[i] = value * scaling[0, i] + scaling[1, i]
    start = 0
    for layer in range(len(layers)):
        values = _dense(values, weights[start:], layers[layer, 1], layers[layer, 2])
        start += (layers[layer, 0] + 1) * layers[layer, 1]
    for c in range(len(out)):
        out[c] = base[c] if len(roots) else values[c]
    if single:
        for i in range(len(values)):
            values[i] = np.float32(values[i])
    for leaf in _leaves(values, roots, nodes, thresholds):
        for entry in range(nodes[leaf, 1], nodes[leaf, 2]):
            out[voted[entry]] += votes[entry]
    if logits:
        _softmax(out)
    _calibrate(out, calibration)
    return True


@jit
def _predict_many(table: np.ndarray, out: np.ndarray, *arguments: Any) -> None:
    for k in range(len(table)):
        _predict_one(table[k], out[k], *arguments)
