from itertools import pairwise

import numpy as np
import pytest

from sensorpca.monitor.control_limit import ControlLimit

ROWS_PER_HOUR = 12


def add_hours(limit, values, model_mean=1.0):
    """Add `values` (hour_count, row_count), and return their limits in the same shape."""
    hour_count, row_count = values.shape
    hour_stops = row_count * np.arange(1, hour_count + 1)
    limits = limit.update(values.ravel(), model_mean, hour_stops, np.full(hour_count, row_count))
    return limits.reshape(values.shape)


def create_trained_limit(hour_count):
    """Return a limit that has learned values around 1, and has no recent exceedances."""
    limit = ControlLimit()
    add_hours(limit, np.random.default_rng(0).lognormal(0, 0.5, (hour_count, ROWS_PER_HOUR)))
    limit.exceedance_hours = 0.0
    return limit


@pytest.mark.parametrize("row_count", [1, ROWS_PER_HOUR])
@pytest.mark.parametrize(
    ("distribution", "parameters"), [("chisquare", (5,)), ("lognormal", (3, 0.7)), ("f", (10, 8))]
)
def test_the_exceedance_rate_is_one_percent(distribution, parameters, row_count):
    shape = (60_000 // row_count, row_count)
    values = getattr(np.random.default_rng(0), distribution)(*parameters, shape)
    limits = add_hours(ControlLimit(), values)
    settled = slice(21 * 24, None)
    assert (values > limits)[settled].mean() == pytest.approx(0.01, abs=0.003)
    assert np.median(limits[settled]) == pytest.approx(np.quantile(values, 0.99), rel=0.07)


def test_the_level_is_the_mean_log_value_during_the_first_three_days():
    values = np.random.default_rng(0).uniform(2, 3, (72, ROWS_PER_HOUR))
    add_hours(limit := ControlLimit(), values)
    assert limit.log_level == pytest.approx(np.log(values).mean())


def test_values_do_not_affect_the_limit_of_their_own_hour():
    low, high = (
        add_hours(create_trained_limit(48), np.full((2, ROWS_PER_HOUR), value))
        for value in (0.5, 1.2)
    )
    np.testing.assert_array_equal(low[0], high[0])
    assert (low[1] != high[1]).all()


def test_the_limit_is_proportional_to_the_model_mean():
    values = np.random.default_rng(0).chisquare(5, (100, ROWS_PER_HOUR))
    scaled_limits = add_hours(ControlLimit(), 8 * values, model_mean=8)
    np.testing.assert_allclose(scaled_limits, 8 * add_hours(ControlLimit(), values))


@pytest.mark.parametrize(("age_hours", "frozen_hours"), [(24, 27), (100, 103), (500, 168)])
def test_adaptation_is_frozen_for_the_age_of_the_limit_up_to_a_week(age_hours, frozen_hours):
    limits = add_hours(create_trained_limit(age_hours), np.full((1000, ROWS_PER_HOUR), 100.0))[:, 0]
    # The exceedance sum is 1, 1.96, 2.88, 3.76, so 3 hours precede the freeze. Their values are
    # rejected as outliers. The first hour after the freeze is learned, and changes the next limit.
    assert np.flatnonzero(limits != limits[0])[0] == 3 + frozen_hours + 1
    assert limits[-1] > 100


def test_a_frozen_limit_ignores_moderate_exceedances_and_the_model_mean():
    limit = create_trained_limit(500)
    initial_limit = add_hours(limit, np.full((4, ROWS_PER_HOUR), 100.0))[0, 0]
    limits = add_hours(limit, np.full((48, ROWS_PER_HOUR), 1.1 * initial_limit), model_mean=5)
    assert (limits == initial_limit).all()


def test_the_freeze_ends_when_the_exceedances_have_decayed():
    limit = create_trained_limit(500)
    add_hours(limit, np.full((24, ROWS_PER_HOUR), 100.0))
    # 24 (1 - d**24) d**n with d = 23/24 is 3.05 for n = 38, and 2.92 for n = 39.
    add_hours(limit, np.ones((38, ROWS_PER_HOUR)))
    assert limit.frozen_hours == 21 + 38
    add_hours(limit, np.ones((1, ROWS_PER_HOUR)))
    assert limit.frozen_hours == 0


def test_hours_of_nan_are_not_learned():
    limit = create_trained_limit(48)
    limits = add_hours(limit, np.full((10, ROWS_PER_HOUR), np.nan))
    assert limit.age_hours == 48 and (limits == limits[0, 0]).all()


def test_limits_do_not_depend_on_batching():
    generator = np.random.default_rng(0)
    values = generator.chisquare(5, (200, ROWS_PER_HOUR))
    values[100:130] *= 20
    values[generator.random(values.shape) < 0.1] = np.nan
    expected = add_hours(ControlLimit(), values).ravel()
    split_rows = np.unique(generator.integers(1, values.size, 300))
    limit, batches = ControlLimit(), []
    for start, stop in pairwise([0, *split_rows, values.size]):
        hour_stops = np.flatnonzero(np.arange(start + 1, stop + 1) % ROWS_PER_HOUR == 0) + 1
        row_counts = np.full(len(hour_stops), ROWS_PER_HOUR)
        batches.append(limit.update(values.ravel()[start:stop], 1.0, hour_stops, row_counts))
    np.testing.assert_array_equal(np.concatenate(batches), expected)
