"""Compare fault classifiers by cross-validation over runs, and score the better one on a new campaign."""

import numpy as np
import xarray as xr
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier

from lumen_id.control import FaultRange
from lumen_id.datasets import channel_matrix
from lumen_id.diagnosis import FaultClassifier, score_diagnoses
from lumen_id.engine import Engine, simulate
from lumen_id.reports import score_report

FAULTS = [FaultRange(["leak_lng", "leak_lox"], 0.02, 0.12), FaultRange(["eta_ft", "eta_ot"], -0.15, -0.02)]
training = simulate("faults", runs=40, seed=0, duration=15, faults=FAULTS)
campaign = simulate("faults", runs=30, seed=1, duration=15, faults=FAULTS)

# The healthy engine's equations serve as the model here. With real logs, use a model from lumen_id.fit.
model = Engine()


def features(run: xr.Dataset) -> np.ndarray:
    """Each sensor's relative distance from the model's free run, smoothed causally over two spans."""
    expected = model.simulate(channel_matrix(run, model.ports.commands.names))
    residuals = run[model.ports.outputs.names].to_pandas() / expected - 1
    return np.hstack([residuals.ewm(span=span).mean() for span in (4, 16)])


table = np.concatenate([features(run) for run in training])
labels = np.concatenate([run["fault"] for run in training])
groups = np.repeat(training.names, [run.sizes["time"] for run in training])

fitted = {}
for estimator in (ExtraTreesClassifier(30), LinearDiscriminantAnalysis()):
    classifier = FaultClassifier(estimator).fit(table, labels, groups)
    accuracy = np.mean(classifier.classes_[classifier.held_out_.argmax(axis=1)] == labels)
    fitted[accuracy] = classifier
    print(f"{type(estimator).__name__}: {accuracy:.1%} right on held-out runs")

diagnoses = []
for run in campaign:
    named = fitted[max(fitted)].predict(features(run))
    diagnoses.append(xr.Dataset({"fault": ("time", named), "alarm": ("time", named != "healthy")}))
scores = score_diagnoses(diagnoses, campaign, label="fault")
print(f"New campaign: total {scores.total:.3f}, median delay {scores.overall.median_delay:.2f} s")
score_report(scores, "scores.html")
