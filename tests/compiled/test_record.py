"""Records, which Python and compiled code share."""

import copy

import numba
import numpy as np
import pytest

from lumen_id._compiled import Record, array, entry_point, variable


class State(Record):
    total: np.ndarray = array("sensors", 2, initial=1.0)
    samples: int = variable(0)
    peak: float = variable(-np.inf)
    high: bool = variable(False)


class Meter(Record):
    gain: float
    state: State

    def __init__(self):
        self.gain, self.state = 2.0, State(sensors=3)


@numba.njit
def take(meter, value):
    state = meter.state
    state.total[0, 1] += meter.gain * value
    state.samples += 1
    state.peak = max(state.peak, value)
    state.high = state.high or value > 4
    return state.samples


def test_both_sides_see_each_others_changes():
    meter = Meter()
    assert take(meter, 3.0) == 1
    assert (meter.state.peak, meter.state.high, meter.state.total[0, 1]) == (3.0, False, 7.0)
    meter.state.samples = 10
    assert entry_point(take, meter, 5.0)(meter, 5.0) == 11
    assert meter.state.high is True
    meter.state.clear()
    assert (meter.state.samples, meter.state.peak, meter.state.total.sum()) == (0, -np.inf, 6.0)


def test_a_copy_goes_on_by_itself():
    meter = Meter()
    take(meter, 1.0)
    other = copy.deepcopy(meter)
    assert [take(other, 1.0), take(other, 1.0), meter.state.samples] == [2, 3, 1]


def test_compiled_code_cannot_assign_to_a_setting():
    @numba.njit
    def retune(meter):
        meter.gain = 3.0

    with pytest.raises(Exception, match="'gain' is not one"):
        retune(Meter())
