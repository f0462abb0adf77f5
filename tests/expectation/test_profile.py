import numpy as np
import pytest
from support import MONDAY

from sensorpca.expectation import calendar
from sensorpca.expectation.hours import HourAccumulator, get_hour_length
from sensorpca.expectation.profile import Profile, smooth_deviation
from sensorpca.util.durations import DAY, HOUR, MINUTE


def learn_profile(values, interval):
    """Return the profile of one channel with these `values`, the first at `MONDAY`."""
    profile = Profile(interval, channels=("a",))
    accumulator = HourAccumulator(channels=("a",))
    rows_per_hour = get_hour_length(interval) // interval
    for hour_index, hour in enumerate(np.reshape(values, (-1, rows_per_hour, 1)).astype(float)):
        start = MONDAY + hour_index * rows_per_hour * interval
        accumulator.add_rows(
            start, interval, hour, np.zeros(hour.shape, bool), np.ones(rows_per_hour, bool)
        )
        tick_means = accumulator.pop_hour(start + rows_per_hour * interval, interval).tick_means
        position = calendar.get_calendar_position(start, calendar.Calendar())
        profile.learn_hour(position, tick_means, np.ones(1, bool))
    return profile


def compute_daily_wave(times):
    return 100 + 80 * np.sin(2 * np.pi * (times - MONDAY) / DAY)


@pytest.mark.parametrize("interval", [MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR])
def test_the_profile_estimates_a_daily_wave_and_its_noise(interval):
    times = np.arange(MONDAY, MONDAY + 21 * DAY, interval)
    noise = np.random.default_rng(0).normal(0, 10, len(times))
    profile = learn_profile(compute_daily_wave(times) + noise, interval)
    day_times = times[times < MONDAY + DAY]
    errors = [
        profile.get_baseline(time + 21 * DAY, calendar.Calendar())[0] - compute_daily_wave(time)
        for time in day_times.tolist()
    ]
    assert np.std(errors) < 3.5
    deviations = [
        smooth_deviation(
            profile.mean,
            profile.deviation,
            profile.visit_count,
            profile.tick_length,
            float(quarter),
        )[0]
        for quarter in range(0, 96, 4)
    ]
    expected_deviation = 10 * np.sqrt(2 / np.pi * min(interval / (5 * MINUTE), 1))
    assert np.mean(deviations) == pytest.approx(expected_deviation, rel=0.35)


def test_one_outlying_sunday_barely_moves_the_baseline():
    values = np.random.default_rng(0).poisson(30, 35 * 24)
    values[-24:] = 600
    sunday_noon = MONDAY + 41 * DAY + 12 * HOUR
    assert learn_profile(values, HOUR).get_baseline(sunday_noon, calendar.Calendar())[0] < 40


def test_an_unvisited_day_type_falls_back_to_another():
    profile = learn_profile(np.arange(12), HOUR)
    assert profile.get_baseline(MONDAY + 6 * DAY + 5 * HOUR, calendar.Calendar())[0] == 5
    assert np.isnan(profile.get_baseline(MONDAY + 13 * HOUR, calendar.Calendar())[0])


@pytest.mark.parametrize("interval", [20_000, 61_000, 7 * MINUTE, HOUR])
def test_every_tick_is_completed_once_when_rows_are_added_one_by_one(interval):
    accumulator = HourAccumulator(channels=("a",))
    rows_per_hour = get_hour_length(interval) // interval
    values, start = np.arange(rows_per_hour, dtype=float)[:, None], 1000 * rows_per_hour * interval
    is_impossible, is_alive = np.zeros((1, 1), bool), np.ones(1, bool)
    completed_ticks = [
        accumulator.add_rows(
            start + row * interval, interval, values[[row]], is_impossible, is_alive
        )
        for row in range(rows_per_hour)
    ]
    hour = accumulator.pop_hour(start + rows_per_hour * interval, interval)
    assert [tick for ticks in completed_ticks for tick in ticks] == list(
        range(len(hour.tick_means))
    )
    assert hour.observed["mean"][0] == pytest.approx(values.mean())
