"""From a fitted scikit-learn estimator to the arrays of a `Program`."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from lumen_id.diagnosis._classifier._program import FEATURE, IDENTITY, LEFT, LOGISTIC, RELU, TANH, Program

_AFFINE = (StandardScaler, RobustScaler, MinMaxScaler, MaxAbsScaler, PCA)
_ACTIVATIONS = {"identity": IDENTITY, "relu": RELU, "tanh": TANH, "logistic": LOGISTIC}


class _Layer(NamedTuple):
    matrix: np.ndarray  # outputs by inputs
    bias: np.ndarray
    activation: int = IDENTITY


class _Tree(NamedTuple):
    nodes: np.ndarray  # feature (-1 in a leaf), left child, right child
    thresholds: np.ndarray
    votes: np.ndarray  # nodes by classes


def convert(estimator: Any, n_features: int, n_classes: int) -> Program | None:
    """The program that gives ``estimator``'s probabilities, or None if it is of a kind that has none."""
    *front, last = [step for _, step in estimator.steps] if type(estimator) is Pipeline else [estimator]
    if any(type(step) not in _AFFINE or getattr(step, "clip", False) for step in front):
        return None
    scaling, layers = _affine(front, n_features)
    trees: list[_Tree] = []
    kind, base = type(last), np.zeros(n_classes)
    voting = kind in (ExtraTreesClassifier, RandomForestClassifier, DecisionTreeClassifier)
    if voting:
        members = [member.tree_ for member in getattr(last, "estimators_", [last])]
        trees = [_tree(member, member.value[:, 0] / len(members)) for member in members]
    elif kind is GradientBoostingClassifier and last.init is None and last.loss == "log_loss":
        trees, base = _boosted(last, n_classes)
    elif kind is HistGradientBoostingClassifier and last.is_categorical_ is None:
        trees, base = _histogram_boosted(last, n_classes)
    elif kind in (LogisticRegression, LinearDiscriminantAnalysis):
        bias = np.broadcast_to(last.intercept_, len(last.coef_))
        layers.append(_logits(last.coef_, bias, n_classes))
    elif kind is MLPClassifier:
        *hidden, final = zip(last.coefs_, last.intercepts_, strict=True)
        layers += [_Layer(matrix.T, bias, _ACTIVATIONS[last.activation]) for matrix, bias in hidden]
        layers.append(_logits(final[0].T, final[1], n_classes))
    else:
        return None
    return Program(
        scaling=scaling,
        layers=np.reshape([(*layer.matrix.shape[::-1], layer.activation) for layer in layers], (-1, 3)),
        weights=np.concatenate([[], *(np.r_[layer.matrix.ravel(), layer.bias] for layer in layers)]),
        **_join(trees),
        base=base,
        single=voting or kind is GradientBoostingClassifier,
        logits=not voting,
    )


def _affine(steps: list[Any], n_features: int) -> tuple[np.ndarray, list[_Layer]]:
    """Affine steps as a scaling if they mix no features, and otherwise as one layer."""
    image = np.vstack([np.zeros(n_features), np.eye(n_features)])
    for step in steps:
        image = step.transform(image)
    matrix = (image[1:] - image[0]).T
    if np.array_equal(matrix, np.diag(np.diag(matrix))):
        return np.array([np.diag(matrix), image[0]]), []
    return np.array([np.ones(n_features), np.zeros(n_features)]), [_Layer(matrix, image[0])]


def _logits(matrix: np.ndarray, bias: np.ndarray, n_classes: int) -> _Layer:
    """With two classes scikit-learn keeps one logit. The other is zero."""
    missing = n_classes - len(bias)
    return _Layer(np.pad(matrix, ((missing, 0), (0, 0))), np.pad(bias, (missing, 0)))


def _tree(tree: Any, votes: np.ndarray) -> _Tree:
    feature = np.where(tree.children_left < 0, -1, tree.feature)
    return _Tree(np.column_stack([feature, tree.children_left, tree.children_right]), tree.threshold, votes)


def _boosted(estimator: Any, n_classes: int) -> tuple[list[_Tree], np.ndarray]:
    columns = np.eye(n_classes)[-estimator.estimators_.shape[1] :]
    trees = [
        _tree(member.tree_, estimator.learning_rate * member.tree_.value[:, 0] * column)
        for stage in estimator.estimators_
        for member, column in zip(stage, columns, strict=True)
    ]
    return trees, np.log(estimator.init_.class_prior_)


def _histogram_boosted(estimator: Any, n_classes: int) -> tuple[list[_Tree], np.ndarray]:
    columns = np.eye(n_classes)[-estimator.n_trees_per_iteration_ :]
    trees = []
    for stage in estimator._predictors:
        for member, column in zip(stage, columns, strict=True):
            table = member.nodes
            feature = np.where(table["is_leaf"], -1, table["feature_idx"])
            nodes = np.column_stack([feature, table["left"], table["right"]])
            trees.append(_Tree(nodes, table["num_threshold"], np.outer(table["value"], column)))
    return trees, estimator._baseline_prediction[0] @ columns


def _join(trees: list[_Tree]) -> dict[str, np.ndarray]:
    """All trees in one table, with only the votes that are not zero."""
    parts: dict[str, list[Any]] = {name: [np.empty(0)] for name in ("roots", "thresholds", "voted", "votes")}
    parts["nodes"] = [np.empty((0, 3))]
    first_node = first_vote = 0
    for tree in trees:
        leaf = tree.nodes[:, FEATURE] < 0
        owner, voted = np.nonzero(tree.votes[leaf])
        bounds = first_vote + np.searchsorted(owner, np.arange(leaf.sum() + 1))
        nodes = tree.nodes + np.array([0, first_node, first_node])
        nodes[leaf, LEFT:] = np.column_stack([bounds[:-1], bounds[1:]])
        values = ([first_node], tree.thresholds, voted, tree.votes[leaf][owner, voted], nodes)
        for part, value in zip(parts.values(), values, strict=True):
            part.append(value)
        first_node, first_vote = first_node + len(nodes), bounds[-1]
    return {name: np.concatenate(part) for name, part in parts.items()}
