"""Server clock steps, unmatched topics and retired channels in the live pipeline."""

import pytest
from feeds import Feed
from support import MONDAY

from sensorpca.store.codec import encode
from sensorpca.util.durations import DAY, HOUR, MINUTE

ARRIVAL_TIMED = "mqtt.subscribe=[{topic: 'traffic/{detector}/{measure}'}]"


def send_intervals(feed, interval_count, clock_error=None, detectors="ABC"):
    """Send a reading per detector every 5 minutes, timed by arrival if `clock_error` is None."""
    for _ in range(interval_count):
        feed.wait_until(feed.now + 5 * MINUTE, 30_000)
        for detector in detectors:
            if clock_error is None:
                feed.send(7, topic=f"traffic/{detector}/level")
            else:
                time = feed.now - clock_error - 5 * MINUTE
                feed.send({"time": time, "detector": detector, "level": 7})


@pytest.mark.parametrize("step", [35 * MINUTE, 427 * MINUTE, 500 * DAY])
@pytest.mark.parametrize("clock_error", [None, 0])
def test_forward_clock_step_neither_causes_nor_masks_outage(step, clock_error):
    feed = Feed("interval=5m", *[ARRIVAL_TIMED] * (clock_error is None))
    send_intervals(feed, 20, clock_error)
    feed.shift_clock(step)
    send_intervals(feed, 20, clock_error)
    assert not feed.get_events("feed")
    feed.wait_until(feed.now + HOUR, 30_000)
    assert [event.cause for event in feed.get_events("feed")] == ["silent"]


@pytest.mark.parametrize("settings", [(), (ARRIVAL_TIMED,)])
def test_outage_starting_at_clock_step_is_reported(settings):
    feed = Feed("interval=5m", *settings)
    send_intervals(feed, 20, None if settings else 0)
    feed.shift_clock(500 * DAY)
    feed.wait_until(feed.now + HOUR, 30_000)
    assert [event.cause for event in feed.get_events("feed")] == ["silent"]


@pytest.mark.parametrize("settings", [(), (ARRIVAL_TIMED,)])
def test_drop_incident_closes_after_onset_when_clock_is_set_back(settings):
    feed = Feed("interval=5m", *settings)
    send_intervals(feed, 20, None if settings else 0)
    feed.shift_clock(500 * DAY)
    for _ in range(20):
        send_intervals(feed, 1, None if settings else 500 * DAY)
        feed.send(*["garbage"] * 20, topic="traffic/A/level")
    feed.shift_clock(-500 * DAY)
    send_intervals(feed, 40, None if settings else 0)
    closed = [event for event in feed.get_events("feed") if event.cause == "invalid"][-1]
    assert closed.state == "closed" and MONDAY < closed.since < closed.time <= feed.now


def test_unmatched_topic_is_counted_and_listed_as_rejected():
    feed = Feed("interval=5m", "mqtt.subscribe=[{topic: 'v1.1/{detector}'}]")
    feed.send(7, topic="v1/1/A")
    (rejection,) = feed.pipeline.state.rejections
    assert (feed.readings["read"], feed.readings["invalid"], rejection.topic) == (1, 1, "v1/1/A")
    assert "mqtt.subscribe" in rejection.reason and "RabbitMQ" in rejection.reason


def send_rotating_ids(feed, hours):
    """Send jittered counter totals of five detectors, one of whose ids changes every 3 days."""
    for hour in hours:
        names = [*"ABCD", f"rotating{hour // 72:02}"]
        values = {f"{name}.count": hour * 100 + hour * len(name) % 7 for name in names}
        feed.send({"time": MONDAY + hour * HOUR + 1000, "values": values})


def test_retired_channels_are_removed_from_assembly_state():
    subscription = "mqtt.subscribe=[{topic: 'traffic/#', payload: {cumulative: true}}]"
    feed = Feed(
        "interval=1h",
        "model.warm_up=1d",
        "model.retire_after=2d",
        subscription,
        now=MONDAY + 99 * DAY,
    )
    area = feed.area
    send_rotating_ids(feed, range(15 * 24))
    area.assembler.recent_intervals.clear()  # bounded by its own limit
    state = encode(
        [area.assembler, area.combiner, area.counter_differencer, area.activity, area.channels]
    )
    assert [index for index in range(5) if b"rotating%02d" % index in state] == [2, 3, 4]
    assert feed.readings["used"] == feed.readings["read"]


def test_idle_channels_are_exempt_from_max_channels():
    feed = Feed("interval=1h", "model.warm_up=1d", "max_channels=6", now=MONDAY + 99 * DAY)
    send_rotating_ids(feed, range(15 * 24))
    assert feed.readings["used"] == feed.readings["read"]
    flood = {f"new{index}.count": 1 for index in range(50)}
    feed.send({"time": MONDAY + 15 * DAY, "values": flood})
    assert feed.readings["invalid"] == 49
