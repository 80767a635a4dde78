import numpy as np
import pytest

from lumen_id.diagnosis._threshold import alarm_threshold, heavy_tailed_threshold, power_law_threshold


@pytest.mark.parametrize("rate", [0.1, 1e-3, 1e-6])
def test_an_exponential_tail_is_met_within_the_data_and_beyond(rate):
    values = np.random.default_rng(0).exponential(size=20_000)
    assert alarm_threshold(values, rate) == pytest.approx(-np.log(rate), rel=0.1)


def test_few_events_make_a_heavy_tailed_threshold_cautious():
    squares = np.random.default_rng(0).normal(size=20_000) ** 2
    scattered, in_one_burst = (heavy_tailed_threshold(values, 1e-5) for values in (squares, np.sort(squares)))
    assert 19.5 < scattered < in_one_burst  # the exact quantile


def test_a_power_law_is_met_and_one_burst_hardly_moves_it():
    values = 1 + np.random.default_rng(0).pareto(5, size=20_000)
    assert power_law_threshold(values, 1e-5) == pytest.approx(10, rel=0.2)
    values[:20] = 1000
    assert power_law_threshold(values, 2e-3) == pytest.approx(500**0.2, rel=0.2)
