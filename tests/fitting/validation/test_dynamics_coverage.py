import numpy as np

from benchmarks.models.dynamics import default_figures, plant


def test_the_intervals_of_a_default_fit_hold_the_true_time_constants_and_dead_times():
    covered = {"dead_time": [], "lags": []}
    for run, truth in map(plant, range(12)):
        names = [name for name in truth if name != "static_gain"]
        for name, (value, low, high) in zip(names, default_figures(run, names), strict=True):
            covered.get(name, covered["lags"]).append(low <= truth[name] <= high)
            assert not high - low > (2 if name == "dead_time" else value), name  # not by being wide
    # True 95 % intervals fall short of this on about 2 % of such sets of plants.
    assert all(np.mean(hits) > 0.8 for hits in covered.values()), covered
