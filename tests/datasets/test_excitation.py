import numpy as np
import pytest

from lumen_id import LumenError
from lumen_id.datasets import excite

LIMITS = {"a": (0.2, 0.8), "b": (-30.0, 5.0), "c": (0.0, 1.0)}


@pytest.mark.parametrize("signal", ["aprbs", "multisine", "chirp"])
@pytest.mark.parametrize("max_rate", [None, 0.02, 0.5, 100])
def test_limits_hold_and_the_test_starts_and_ends_at_rest(signal, max_rate):
    run = excite(LIMITS, signal=signal, max_rate=max_rate, start={"a": 0.2})
    assert run.sizes["time"] == 1200
    for name, rest in ("a", 0.2), ("b", -12.5):
        values = run[name].values
        assert LIMITS[name][0] <= values.min() < values.max() <= LIMITS[name][1]
        assert abs(np.diff(values)).max() * 20 <= (max_rate or np.inf) * (1 + 1e-9)
        np.testing.assert_allclose(values[[0, -1]], rest)


@pytest.mark.parametrize("signal", ["aprbs", "multisine", "chirp"])
@pytest.mark.parametrize("max_rate", [None, 0.5])
def test_inputs_use_their_range_and_are_not_collinear(signal, max_rate):
    run = excite(dict.fromkeys("abc", (0, 1)), signal=signal, duration=200, max_rate=max_rate)
    values = run.to_dataarray().values
    assert np.ptp(values, axis=1).min() > 0.85
    assert abs(np.corrcoef(values) - np.eye(3)).max() < 0.3


def test_multisine_has_a_low_crest_and_keeps_to_its_band():
    values = excite({"a": (-1, 1)}, signal="multisine", band=(0.5, 2), rest=0).a.values
    power, frequency = abs(np.fft.rfft(values)) ** 2, np.fft.rfftfreq(1200, 0.05)
    assert power[(frequency >= 0.49) & (frequency <= 2.01)].sum() > 0.99 * power.sum()
    assert abs(values).max() / values.std() < 1.9


def test_the_seed_decides():
    assert excite(LIMITS, seed=1).identical(excite(LIMITS, seed=1))
    assert not excite(LIMITS, seed=1).equals(excite(LIMITS, seed=2))


@pytest.mark.parametrize(
    "options",
    [
        {"band": (1, 11)},
        {"duration": 1e9},
        {"duration": 0.1},
        {"max_rate": 0},
        {"start": {"a": 2}},
        {"max_rate": {"z": 1}},
    ],
)
def test_impossible_requests_are_refused(options):
    with pytest.raises(LumenError):
        excite(LIMITS, **options)
