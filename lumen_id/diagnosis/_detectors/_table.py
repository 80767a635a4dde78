"""The detectors in the race. To add one, subclass `Detector` and give it a row, by the name that a file stores.

Of two that find the same faults, the earlier is kept.
"""

from lumen_id.diagnosis._detector import Detector
from lumen_id.diagnosis._detectors._free_run import FREE_RUN, FreeRun
from lumen_id.diagnosis._detectors._projection import CanonicalVariates, PrincipalComponents
from lumen_id.diagnosis._detectors._regression import InputRegression, NonlinearRegression, Regression

DETECTORS: dict[str, type[Detector]] = {
    FREE_RUN: FreeRun,
    "linear regression": Regression,
    "nonlinear regression": NonlinearRegression,
    "regression on inputs": InputRegression,
    "principal components": PrincipalComponents,
    "canonical variates": CanonicalVariates,
}
