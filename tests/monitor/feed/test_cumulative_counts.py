import numpy as np
import pytest
from monitored import build_metadata
from support import MONDAY

from sensorpca.monitor.feed.cumulative_counts import CumulativeCountMonitor
from sensorpca.monitor.incidents import IncidentTracker
from sensorpca.util.durations import HOUR, MINUTE

LANE_CAPACITY = 3000.0


def compute_flags(values, interval=HOUR, channel="a.count"):
    """Return `is_cumulative` after each of one channel's `values`."""
    monitor, metadata = CumulativeCountMonitor(channels=(channel,)), build_metadata([channel])
    flags = []
    for value in values:
        monitor.add_rows(np.array([[value]], float), metadata, interval, LANE_CAPACITY)
        flags.append(bool(monitor.is_cumulative.item()))
    return flags


def compute_flags_by_brute_force(values, interval):
    flags, run, is_cumulative = [], [], False
    for value in values:
        if value >= 0:
            if run and value < run[-1]:
                is_cumulative &= np.count_nonzero(np.diff(run)) >= 6
                run = []
            run.append(value)
            rise_count = np.count_nonzero(np.diff(run))
            is_cumulative |= (len(run) - 1) * interval >= 23 * HOUR and rise_count >= 12
            is_cumulative |= value > LANE_CAPACITY * interval / HOUR and rise_count >= 24
        flags.append(is_cumulative)
    return flags


@pytest.mark.parametrize("interval", [5 * MINUTE, HOUR])
def test_flags_match_a_brute_force_version(interval):
    generator = np.random.default_rng(0)
    runs = [
        np.cumsum(generator.poisson(generator.choice([0.3, 30]), generator.choice([3, 8, 20, 50])))
        for _ in range(80)
    ]
    values = np.concatenate(runs).astype(float)
    values[generator.random(len(values)) < 0.05] = np.nan
    values[generator.random(len(values)) < 0.02] = -1
    expected = compute_flags_by_brute_force(values, interval)
    assert np.count_nonzero(np.diff(expected)) > 6
    assert compute_flags(values, interval) == expected


def test_a_counter_with_a_daily_reset_is_flagged_from_the_end_of_the_first_day():
    assert compute_flags(np.arange(72) % 24) == [False] * 23 + [True] * 49


def test_constant_counts_and_rising_speeds_are_not_flagged():
    assert not any(compute_flags([5] * 72) + compute_flags(range(72), channel="a.speed"))


def test_the_incident_is_updated_only_for_new_channels_and_closes_with_the_last():
    channels = ("a.count", "b.count")
    monitor, metadata = CumulativeCountMonitor(channels=channels), build_metadata(channels)
    tracker = IncidentTracker()
    values = np.tile([[9.0], [3.0]], (40, 2))
    values[:50, 0] = 100 + np.arange(50)
    values[10:60, 1] = 100 + np.arange(50)
    for row in range(len(values)):
        monitor.add_rows(values[[row]], metadata, HOUR, LANE_CAPACITY)
        monitor.report_condition(MONDAY + row * HOUR, HOUR, metadata, tracker)
    events = tracker.pop_events()
    # The first decrease after a long run may be a reset, so only the second clears the flag.
    assert [(event.state, (event.time - MONDAY) // HOUR, event.channels) for event in events] == [
        ("open", 23, channels[:1]),
        ("updated", 32, channels),
        ("closed", 61, channels),
    ]
    assert {(event.cause, event.since) for event in events} == {("cumulative", MONDAY)}
