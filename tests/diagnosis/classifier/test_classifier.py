import subprocess
import sys

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

from lumen_id._errors import LumenError
from lumen_id._files import load_arrays, save_arrays
from lumen_id._workers import Workers
from lumen_id.diagnosis._classifier._classifier import FaultClassifier
from lumen_id.diagnosis._classifier._program import CompiledClassifier, calibrated

LABELS = np.array(["healthy", "leak", "wear"])
ALONE = Workers(1)


def campaign(runs, *, classes=3, length=20, seed=0):
    """Each run has one label and its own offset, so its samples are near copies of each other."""
    random = np.random.default_rng(seed)
    groups = np.repeat(np.arange(runs), length)
    codes = groups % classes
    features = 1.5 * np.eye(5)[codes] + random.normal(size=(runs, 5))[groups]
    return 100 + features + 0.1 * random.normal(size=features.shape), LABELS[codes], groups


STORABLE = [
    ExtraTreesClassifier(8, min_samples_leaf=4),
    make_pipeline(RobustScaler(), RandomForestClassifier(8, class_weight="balanced")),
    make_pipeline(PCA(3), DecisionTreeClassifier(max_depth=4)),
    GradientBoostingClassifier(n_estimators=4),
    HistGradientBoostingClassifier(max_iter=4),
    make_pipeline(StandardScaler(), PCA(4, whiten=True), LogisticRegression()),
    LinearDiscriminantAnalysis(),
    *(
        make_pipeline(MinMaxScaler(), MLPClassifier((6, 4), activation=activation, max_iter=5))
        for activation in ("relu", "tanh", "logistic")
    ),
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("estimator", STORABLE)
def test_the_stored_form_predicts_what_scikit_learn_does(estimator, classes, tmp_path):
    fitted = FaultClassifier(estimator, workers=ALONE).fit(*campaign(18, classes=classes))
    save_arrays(tmp_path / "c.nc", "classifier", 1, *fitted.compiled_.pack())
    loaded = CompiledClassifier.unpack(*load_arrays(tmp_path / "c.nc", "classifier", 1))
    new = campaign(12, seed=1)[0]
    expected = calibrated(fitted.estimator_.predict_proba(new), loaded.calibration)
    np.testing.assert_allclose(loaded.predict_proba(new), expected, atol=1e-8)
    single = np.empty(classes)
    loaded.predict_into(new[7], single)
    np.testing.assert_allclose(single, expected[7], atol=1e-8)


def test_another_estimator_works_in_memory_and_says_why_it_is_not_stored():
    features, labels, groups = campaign(18)
    fitted = FaultClassifier(GaussianNB(), workers=ALONE).fit(features, labels, groups)
    single = np.empty(3)
    fitted.compiled_.predict_into(features[0], single)
    np.testing.assert_allclose(single, fitted.predict_proba(features)[0])
    assert not fitted.compiled_.storable
    with pytest.raises(LumenError, match=r"GaussianNB.*ExtraTreesClassifier"):
        fitted.compiled_.pack()


@pytest.mark.parametrize("estimator", [None, KNeighborsClassifier()])
def test_confidence_matches_accuracy_on_new_runs(estimator):
    fitted = FaultClassifier(estimator, workers=ALONE).fit(*campaign(300, length=10))
    features, labels, _ = campaign(3000, length=1, seed=1)
    confidence, right = fitted.predict_proba(features).max(axis=1), fitted.predict(features) == labels
    for part in np.array_split(np.argsort(confidence, kind="stable"), 3):
        assert confidence[part].mean() == pytest.approx(right[part].mean(), abs=0.08)


def test_held_out_probabilities_come_from_other_runs():
    features, _, groups = campaign(90)
    shuffled = np.random.default_rng(2).choice(LABELS, 90)[groups]
    fitted = FaultClassifier(workers=ALONE).fit(features, shuffled, groups)
    assert (fitted.estimator_.predict(features) == np.searchsorted(LABELS, shuffled)).mean() > 0.99
    assert (fitted.classes_[fitted.held_out_.argmax(axis=1)] == shuffled).mean() < 0.5


def test_thinning_leaves_the_class_shares_in_the_probabilities():
    random = np.random.default_rng(0)
    labels = random.choice(LABELS[:2], 4000, p=[0.9, 0.1])
    features = random.normal(size=(4000, 2))
    fitted = FaultClassifier(LogisticRegression(), max_samples=400, workers=ALONE).fit(features, labels)
    assert fitted.predict_proba(features)[:, 0].mean() == pytest.approx(0.9, abs=0.02)


def test_missing_and_infinite_features_give_probabilities():
    features, labels, groups = campaign(18)
    features[::7, 1], features[:, 4], features[3, 0] = np.nan, np.nan, np.inf
    probabilities = FaultClassifier(workers=ALONE).fit(features, labels, groups).predict_proba(features)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_a_fault_that_only_one_run_shows_is_still_learned():
    features, labels, groups = campaign(20, classes=2)
    labels[groups == 3], features[groups == 3, 2] = "wear", 110
    fitted = FaultClassifier(workers=ALONE).fit(features, labels, groups)
    assert set(fitted.predict(features[groups == 3])) == {"wear"}


def test_the_result_does_not_depend_on_the_workers():
    data = campaign(18)
    one, two = (FaultClassifier(RandomForestClassifier(5), workers=Workers(n)).fit(*data) for n in (1, 2))
    np.testing.assert_array_equal(one.predict_proba(data[0]), two.predict_proba(data[0]))


def test_it_follows_the_scikit_learn_conventions():
    check_estimator(FaultClassifier(DecisionTreeClassifier()), on_skip=None)
    features, labels, groups = campaign(60)
    classifier = FaultClassifier(LinearDiscriminantAnalysis(), workers=ALONE)
    scores = cross_val_score(classifier, features, labels, groups=groups, cv=GroupKFold(4))
    assert scores.mean() > 0.55


def test_bad_input_is_refused():
    features, labels, groups = campaign(6)
    with pytest.raises(LumenError, match="one class, 'healthy'"):
        FaultClassifier().fit(features, np.full(len(labels), "healthy"))
    with pytest.raises(LumenError, match="LinearSVC has no predict_proba"):
        FaultClassifier(LinearSVC()).fit(features, labels)
    compiled = FaultClassifier(workers=ALONE).fit(features, labels, groups).compiled_
    with pytest.raises(LumenError, match="5 features"):
        compiled.predict_into(np.zeros(4), np.zeros(3))
    header, arrays = compiled.pack()
    with pytest.raises(LumenError, match="damaged"):
        CompiledClassifier.unpack(header, arrays | {"nodes": arrays["nodes"][:-5]})


def test_the_compiled_form_does_not_import_scikit_learn():
    code = "import sys, lumen_id.diagnosis._classifier._program; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
