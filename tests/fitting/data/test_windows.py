import numpy as np
import pytest

from lumen_id.fitting._data._preparation import prepare
from lumen_id.fitting._data._windows import shifted_rows, windows


@pytest.mark.parametrize("shifts", [[0, 0, 0], [-2, -2, -2], [1, -3, 1]])
def test_each_channel_is_shifted_by_its_own_delay(shifts):
    values, rows = np.arange(30.0).reshape(10, 3), np.array([[-1, 0], [4, 8]])
    expected = [
        [[values[max(k + shift, 0), j] for j, shift in enumerate(shifts)] for k in row] for row in rows
    ]
    np.testing.assert_array_equal(shifted_rows(values, rows, np.array(shifts)), expected)


def test_a_window_with_a_gap_is_left_out_even_if_only_its_end_is_wanted(heater):
    training = prepare(heater.runs(range(1)), ["u_valve"], ["pressure", "temperature"], keep_idle=True)
    before, _ = windows(training, 10, 10_000)
    training.segments[0].outputs[150, 1] = np.nan
    (inputs, outputs), (same, ends) = (windows(training, 10, 10_000, recent=recent) for recent in (0, 2))
    assert len(inputs) == len(before) - 10 and np.isfinite(outputs).all()
    np.testing.assert_array_equal(same, inputs)
    np.testing.assert_array_equal(ends, outputs[:, -2:])
