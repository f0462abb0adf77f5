import numpy as np
from monitored import (
    DAY_15_ROW,
    ReducerRun,
    simulate_hourly_counts,
    simulate_traffic_block,
    to_elapsed_hours,
)
from support import MONDAY

from sensorpca.expectation.calendar import Calendar
from sensorpca.monitor.feed.outage import FeedSchedule, OutageMonitor
from sensorpca.monitor.incidents import IncidentTracker
from sensorpca.pca.block import Block
from sensorpca.util.durations import DAY, HOUR, MINUTE

NOON_ROW = (DAY_15_ROW + 12) * 12  # in rows of five minutes


def simulate_junction(measure):
    """Return a mutable 5-minute block, and the mask of the `measure` channels of J001."""
    block, _ = simulate_traffic_block(40, 16, 5 * MINUTE)
    mask = [name.startswith("J001") and name.endswith(measure) for name in block.channels]
    return Block(block.times, block.channels, block.values.copy()), np.array(mask)


def test_a_crash_is_one_local_incident_within_a_quarter_hour():
    block, speed_mask = simulate_junction("speed")
    block.values[NOON_ROW : NOON_ROW + 18, speed_mask | simulate_junction("count")[1]] *= 0.2
    run = ReducerRun(block)
    event = run.get_only_opening()
    assert (event.kind, event.cause, event.groups) == ("traffic", "spe", ("J001",))
    assert (
        to_elapsed_hours(event.time) <= 12.25 and run.get_closing(event).evidence["lasted"] == 1.5
    )


def test_a_short_queue_with_normal_flow_opens_no_incident():
    block, speed_mask = simulate_junction("speed")
    block.values[NOON_ROW : NOON_ROW + 6, speed_mask] *= 0.2
    assert ReducerRun(block).events == []


def test_an_area_wide_drop_to_a_tenth_for_a_week_is_one_warning():
    block, _ = simulate_hourly_counts()
    week = slice(DAY_15_ROW + 8, DAY_15_ROW + 8 + 6 * 24)
    block.values[week] = np.random.default_rng(0).poisson(block.values[week] / 10)
    run = ReducerRun(block)
    event = run.get_only_opening()
    assert (event.kind, event.cause, event.severity) == ("traffic", "t2", "warning")
    assert (
        to_elapsed_hours(event.time) <= 8 + 3
        and to_elapsed_hours(run.get_closing(event).time) > 8 + 6 * 24
    )


def test_a_feed_that_is_off_every_night_has_outages_only_by_day():
    block, _ = simulate_hourly_counts()
    block.values[np.arange(len(block)) % 24 < 5] = np.nan
    block.values[DAY_15_ROW + 10 : DAY_15_ROW + 14] = np.nan
    (event,) = (
        event for event in ReducerRun(block).openings if to_elapsed_hours(event.since, 3 * 24) > 0
    )
    assert (event.kind, event.severity, to_elapsed_hours(event.since)) == ("feed", "critical", 10)


def test_silence_is_expected_only_at_routine_times():
    schedule, monitor = FeedSchedule(HOUR, Calendar()), OutageMonitor()
    times = MONDAY + HOUR * np.arange(72)
    is_alive = times % DAY >= 5 * HOUR
    monitor.add_rows(times.tolist(), is_alive, np.zeros(72, bool), schedule, IncidentTracker())
    starts = MONDAY + 3 * DAY + HOUR * np.arange(24)
    is_expected = [
        monitor.is_silence_expected(start, start + HOUR, schedule, IncidentTracker())
        for start in starts.tolist()
    ]
    assert is_expected == [True] * 5 + [False] * 19


def test_a_surge_in_the_first_night_causes_no_later_traffic_incident():
    block, _ = simulate_hourly_counts()
    block.values[:5] *= 8
    assert [event for event in ReducerRun(block).openings if event.kind == "traffic"] == []
