import numpy as np
import pytest

from lumen_id._errors import LumenError
from lumen_id.datasets import make_run
from lumen_id.estimators import fit_fleet, load_fleet, remaining_life

LIMITS = {"eta": 0.85}
AGES = np.arange(1.0, 500.0)


def wear(random, kind):
    """The share of the allowed wear at each age, and the age at which it is used up."""
    used = AGES / (100 * np.exp(0.25 * random.normal()))
    curves = {
        "straight": used,
        "exponential": np.expm1(3 * used) / np.expm1(3),
        "square": used**2,
        "random": used + 0.015 * random.normal(size=len(AGES)).cumsum(),
    }
    return curves[kind], np.interp(1, np.maximum.accumulate(curves[kind]), AGES)


def history(random, curve, count, name="unit"):
    eta = 1 - 0.15 * curve[:count] + 0.003 * random.normal(size=count)
    return make_run(AGES[:count], {"eta": eta}, name=name)


def sensed(random, count=None, name="unit"):
    """A unit known by six sensors, one of them constant, and its life. Two modes of wear share the damage."""
    curve, life = wear(random, "exponential")
    count, share = int(life * (count or 1)), random.uniform(0.3, 0.7)
    modes = np.outer(curve[:count], [share, 1 - share]) + 0.03 * random.normal(size=2)
    values = 50 + modes @ [[5, 1, -3, 0, 2], [0, 4, 2, -5, 1]] + 0.4 * random.normal(size=(count, 5))
    channels = {f"s{i}": column for i, column in enumerate(values.T)} | {"fixed": np.ones(count)}
    return make_run(AGES[:count], channels, name=name), int(life) - count


def judge(predict, random, kind, trials):
    """The coverage of the 90 % intervals, their median width, and the median error."""
    results = []
    for _ in range(trials):
        curve, life = wear(random, kind)
        count = int(life * random.uniform(0.4, 0.9))
        remaining = predict(history(random, curve, count))
        low, high = remaining.interval()
        results.append((low <= life - count <= high, high - low, abs(remaining.median - life + count)))
    covered, widths, errors = np.transpose(results)
    return covered.mean(), np.median(widths), np.median(errors)


def own_trend(run):
    return remaining_life(run, limits=LIMITS)


def fleet_of(random, kind, units, count):
    runs = [history(random, wear(random, kind)[0], count, f"unit{i}") for i in range(units)]
    return fit_fleet(runs, limits=LIMITS)


@pytest.mark.parametrize(
    ("kind", "error"), [("straight", 2), ("exponential", 7), ("square", 10), ("random", 12)]
)
def test_a_trend_is_accurate_and_its_intervals_cover(kind, error):
    coverage, _, found = judge(own_trend, np.random.default_rng(1), kind, 30)
    assert coverage >= 0.8
    assert found < error


def test_a_fleet_narrows_the_intervals_and_still_covers():
    random = np.random.default_rng(2)
    coverage, width, _ = judge(
        fleet_of(random, "exponential", 6, 170).remaining_life, random, "exponential", 100
    )
    assert coverage >= 0.85
    assert width < judge(own_trend, random, "exponential", 15)[1] / 2


def test_units_still_in_service_keep_the_fleet_from_looking_short_lived():
    fleet = fleet_of(np.random.default_rng(3), "straight", 60, 95)
    assert (fleet.lives > 95).mean() > 0.4
    assert np.median(fleet.lives) == pytest.approx(100, abs=8)


@pytest.fixture(scope="module")
def sensor_fleet():
    random = np.random.default_rng(4)
    return fit_fleet([sensed(random, name=f"unit{i}")[0] for i in range(60)])


def test_run_to_failure_intervals_cover_nine_in_ten(sensor_fleet):
    random = np.random.default_rng(5)
    units = [sensed(random, random.uniform(0.3, 0.95)) for _ in range(300)]
    intervals = np.array([sensor_fleet.remaining_life(run).interval() for run, _ in units])
    truth = np.array([left for _, left in units])
    assert 0.85 <= ((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])).mean() <= 0.96
    assert np.median(np.diff(intervals)) < np.ptp(np.quantile(sensor_fleet.lives, [0.05, 0.95])) / 2
    assert "fixed" not in sensor_fleet.channels


def test_gaps_and_a_dead_sensor_only_widen_the_answer(sensor_fleet):
    run, left = sensed(np.random.default_rng(6), 0.8)
    whole = sensor_fleet.remaining_life(run).interval()
    run["s0"][:], run["s1"][::2], run["s3"][20:50] = np.nan, np.nan, np.inf
    low, high = sensor_fleet.remaining_life(run).interval()
    assert low <= left <= high
    assert high - low > whole[1] - whole[0]


def test_a_stored_fleet_predicts_the_same(sensor_fleet, tmp_path):
    sensor_fleet.save(tmp_path / "fleet.nc")
    run = sensed(np.random.default_rng(7), 0.6)[0]
    stored = load_fleet(tmp_path / "fleet.nc").remaining_life(run)
    np.testing.assert_allclose(stored.samples, sensor_fleet.remaining_life(run).samples)


def test_a_steady_unit_has_no_end_in_sight_and_a_worn_one_no_life():
    random = np.random.default_rng(8)
    assert own_trend(history(random, 0 * AGES, 60)).quantile(0.1) > 120
    worn = history(random, AGES / 50, 60)
    assert own_trend(worn).quantile(0.99) == 0
    assert fleet_of(random, "straight", 5, 170).remaining_life(worn).quantile(0.99) == 0


def test_the_first_of_several_limits_ends_the_life_whichever_way_it_lies():
    run = history(np.random.default_rng(9), AGES / 100, 50)
    run["leak"] = ("time", AGES[:50] / 1000)
    remaining = remaining_life(run, limits={"ETA": 0.85, "leak": 0.07})
    assert remaining.median == pytest.approx(20, abs=0.1)
    assert remaining.by_limit["eta"].median == pytest.approx(50, abs=5)
    assert remaining.probability_within(19) < 0.01 < 0.99 < remaining.probability_within(21)


def test_the_answer_does_not_depend_on_the_units_of_time_or_health():
    run = history(np.random.default_rng(10), AGES / 100, 50)
    scaled = make_run(60 * AGES[:50], {"eta": 100 * run["eta"].values})
    found = remaining_life(scaled, limits={"eta": 85}).interval()
    np.testing.assert_allclose(found, 60 * np.array(own_trend(run).interval()), rtol=1e-4)


def test_what_cannot_be_predicted_is_refused():
    random = np.random.default_rng(11)
    with pytest.raises(LumenError, match="at least 5 values of 'eta'"):
        own_trend(history(random, AGES / 100, 3))
    with pytest.raises(LumenError, match="no values"):
        own_trend(history(random, AGES * np.nan, 30))
    with pytest.raises(LumenError, match="0 of these 6"):
        fleet_of(random, "straight", 6, 20)
    with pytest.raises(LumenError, match="one unit's history"):
        own_trend(2 * [history(random, AGES / 100, 30)])
