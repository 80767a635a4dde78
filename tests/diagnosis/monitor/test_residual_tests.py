"""A new residual test is one class and one row."""

import numpy as np
import pytest

from lumen_id import LumenError, Workers
from lumen_id._compiled import array
from lumen_id._files import load_arrays, save_arrays
from lumen_id.diagnosis import diagnose, fit_diagnoser, load_diagnoser
from lumen_id.diagnosis._monitor._tests._base import ResidualTest
from lumen_id.diagnosis._monitor._tests._table import TESTS
from lumen_id.diagnosis.internal import DIAGNOSER_FORMAT

WEIGHT = 0.02


class Ripple(ResidualTest):
    """The innovations' power at half the sample rate."""

    amplitudes: np.ndarray = array("sensors")

    @staticmethod
    def update(test, residuals):
        amplitudes, total = test.amplitudes, 0.0
        for j in range(len(amplitudes)):
            amplitudes[j] = WEIGHT * residuals.whitened[j] - (1 - WEIGHT) * amplitudes[j]
            total += amplitudes[j] ** 2 * (2 - WEIGHT) / WEIGHT - 1
        return total / np.sqrt(2 * len(amplitudes))


def test_a_new_test_is_calibrated_stored_and_run(rig, model_of_rig, rig_diagnoser, tmp_path, monkeypatch):
    rig_diagnoser.save(tmp_path / "old.nc")
    monkeypatch.setitem(TESTS, "ripple", Ripple)
    fitted = fit_diagnoser([rig(seed) for seed in range(6)], model=model_of_rig(), workers=Workers(1))
    fitted.save(tmp_path / "new.nc")
    old, new = load_diagnoser(tmp_path / "old.nc"), load_diagnoser(tmp_path / "new.nc")
    assert new.limits.tests == fitted.limits.tests and 4 < new.limits.tests["ripple"] < 40
    assert old.limits.tests == rig_diagnoser.limits.tests

    run = rig(140)
    run["flow"][200:] += 0.02 * (-1) ** np.arange(300)  # a little more than its noise
    alarm = diagnose(new, run)["alarm"]
    assert not alarm[:200].any() and alarm[300:].mean() > 0.9
    assert diagnose(old, run)["alarm"].mean() < 0.1

    monkeypatch.delitem(TESTS, "ripple")
    with pytest.raises(LumenError, match="'ripple' test"):
        diagnose(new, run)


def test_a_file_that_lists_no_tests_has_the_first_six(rig_diagnoser, tmp_path):
    rig_diagnoser.save(path := tmp_path / "d.nc")
    header, arrays = load_arrays(path, "diagnoser", DIAGNOSER_FORMAT)
    del header["tests"]
    save_arrays(path, "diagnoser", 2, header, arrays)
    assert arrays["limit_transform"].shape == (2, 7)
    assert load_diagnoser(path).limits.tests == rig_diagnoser.limits.tests
