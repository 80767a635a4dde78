"""A fitted classifier as plain arrays, which predicts in compiled code and needs no scikit-learn."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._compiled import Record, inline, jit
from lumen_id._errors import LumenError
from lumen_id._files import Packed

CLASSIFIER_FORMAT = 1
IDENTITY, RELU, TANH, LOGISTIC = range(4)
STORABLE = (
    "ExtraTreesClassifier, RandomForestClassifier, DecisionTreeClassifier, GradientBoostingClassifier, "
    "HistGradientBoostingClassifier, LogisticRegression, LinearDiscriminantAnalysis and MLPClassifier, "
    "alone or in a Pipeline after StandardScaler, RobustScaler, MinMaxScaler, MaxAbsScaler or PCA"
)
_LARGEST = 1e30  # trees compare in single precision, so larger values would overflow
_FACTOR, _OFFSET = range(2)  # the rows of `Program.scaling`
_INPUTS, _OUTPUTS, _ACTIVATION = range(3)  # the columns of `Program.layers`
FEATURE, LEFT, _RIGHT = range(3)  # those of `Program.nodes`
_SHARPNESS, _FLOOR, _BIASES = range(3)  # where each starts in a calibration
_ARRAYS = dict.fromkeys(("scaling", "weights", "thresholds", "votes", "base"), "f8")
_ARRAYS |= {"layers": "i8", "roots": "i4", "nodes": "i4", "voted": "i4"}


@dataclass(eq=False, kw_only=True)
class Program(Record):
    """Scaling, then dense layers, then trees if there are any."""

    scaling: np.ndarray  # a column per feature
    layers: np.ndarray  # a row per layer
    weights: np.ndarray  # each layer's matrix (outputs by inputs) and then its bias, end to end
    roots: np.ndarray  # the first node of each tree
    nodes: np.ndarray  # a row per node. A leaf has feature -1, and in place of children a range of the votes
    thresholds: np.ndarray  # for each node, the largest value that goes left
    voted: np.ndarray  # the class of each vote,
    votes: np.ndarray  # and the amount that it adds
    base: np.ndarray  # to this
    single: bool  # whether features are rounded to single precision before the trees see them
    logits: bool  # whether the result still needs a softmax

    def __post_init__(self) -> None:
        self.single, self.logits = bool(self.single), bool(self.logits)
        for name, kind in _ARRAYS.items():
            setattr(self, name, np.array(getattr(self, name), kind, order="C"))

    def suits(self, n_features: int, n_classes: int) -> bool:
        """Whether compiled code, which checks no index, can run it and come to an end."""
        if not self.layers.shape[1:] == self.nodes.shape[1:] == (3,):
            return False
        (inputs, outputs, _), features, children = self.layers.T, self.nodes[:, FEATURE], self.nodes[:, LEFT:]
        widths, leaf, count = np.r_[n_features, outputs], features < 0, len(features)
        checks = [
            self.scaling.shape == (2, n_features) and self.base.shape == (n_classes,),
            (inputs == widths[:-1]) & (outputs > 0),
            self.weights.shape == (((inputs + 1) * outputs).sum(),),
            len(self.roots) or widths[-1] == n_classes,
            self.thresholds.shape == (count,) and self.voted.shape == self.votes.shape,
            (self.roots >= 0) & (self.roots < count),
            features < widths[-1],
            (children[~leaf] > np.flatnonzero(~leaf)[:, None]) & (children[~leaf] < count),
            (children[leaf] >= 0) & (children[leaf] <= len(self.votes)),
            (self.voted >= 0) & (self.voted < n_classes),
        ]
        return all(np.all(check) for check in checks)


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
        elif not _predict_one(self.program, self.fill, self.calibration, features, out):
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
        _predict_many(self.program, self.fill, self.calibration, table, out)
        return out

    def pack(self) -> Packed:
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
        program = Program(
            **{name: arrays[name] for name in _ARRAYS}, single=header["single"], logits=header["logits"]
        )
        classes = list(header["classes"])
        if calibration.shape != (_BIASES + len(classes),) or not program.suits(len(fill), len(classes)):
            raise LumenError("The stored classifier is damaged. Restore it from a copy, or fit it again.")
        return cls(classes, fill, calibration, program)

    def _wrong_shape(self, shape: tuple[int, ...]) -> LumenError:
        return LumenError(
            f"The classifier maps {len(self.fill)} features to {len(self.classes)} probabilities, "
            f"but got features of shape {shape}. Compute them as for training."
        )


def filled(table: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """``table`` with stand-ins for its missing values, as the compiled code sees it."""
    return np.where(np.isnan(table), fill, np.clip(table, -_LARGEST, _LARGEST))


def calibrated(raw: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """An estimator's own probabilities, samples by classes, after calibration."""
    result = np.array(raw, np.float64, order="C")
    for row in result:
        _calibrate(row, calibration)
    return result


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
        values[c] = (
            calibration[_SHARPNESS] * np.log(values[c] + calibration[_FLOOR]) + calibration[_BIASES + c]
        )
    _softmax(values)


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
            feature = nodes[node, FEATURE]
            if feature < 0:
                active -= 1
                reached[t], reached[active] = reached[active], node
            else:
                reached[t] = nodes[node, LEFT + (values[feature] > thresholds[node])]
    return reached


@jit
def _predict_one(
    program: Program, fill: np.ndarray, calibration: np.ndarray, features: np.ndarray, out: np.ndarray
) -> bool:
    """False if ``features`` or ``out`` has the wrong length."""
    if len(features) != len(fill) or len(out) != len(program.base):
        return False
    values, layers, nodes, start = np.empty(len(fill)), program.layers, program.nodes, 0
    for i in range(len(fill)):
        value = fill[i] if np.isnan(features[i]) else min(max(features[i], -_LARGEST), _LARGEST)
        values[i] = value * program.scaling[_FACTOR, i] + program.scaling[_OFFSET, i]
    for layer in range(len(layers)):
        values = _dense(values, program.weights[start:], layers[layer, _OUTPUTS], layers[layer, _ACTIVATION])
        start += (layers[layer, _INPUTS] + 1) * layers[layer, _OUTPUTS]
    for c in range(len(out)):
        out[c] = program.base[c] if len(program.roots) else values[c]
    if program.single:
        for i in range(len(values)):
            values[i] = np.float32(values[i])
    for leaf in _leaves(values, program.roots, nodes, program.thresholds):
        for entry in range(nodes[leaf, LEFT], nodes[leaf, _RIGHT]):
            out[program.voted[entry]] += program.votes[entry]
    if program.logits:
        _softmax(out)
    _calibrate(out, calibration)
    return True


@jit
def _predict_many(
    program: Program, fill: np.ndarray, calibration: np.ndarray, table: np.ndarray, out: np.ndarray
) -> None:
    for k in range(len(table)):
        _predict_one(program, fill, calibration, table[k], out[k])
