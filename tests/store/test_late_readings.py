"""Late readings replace estimates in the stored channel values, and change no result."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
from feeds import Feed
from support import MONDAY

from sensorpca.daemon.loop import MainLoop
from sensorpca.pca.block import concatenate_blocks
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.records.history import History
from sensorpca.store.records.retention import AreaProgress, RetentionSettings, prune_store
from sensorpca.stream.results import Results
from sensorpca.util.durations import DAY, HOUR, MINUTE

DETECTORS = "ABCDEFG"


class StoredFeed(Feed):
    """A backlog at an interval of one hour, whose outputs are stored as by the daemon."""

    def __init__(self, database, *settings):
        defaults = "interval=1h", "model.warm_up=1d", "model.components=2"
        super().__init__(*defaults, *settings, now=MONDAY + 99 * DAY)
        self.database = database
        self.loop = MainLoop(self.config, database, self.pipeline)

    def process_entry(self, messages, clock_step=0):
        stored_count = len(self.outputs)
        super().process_entry(messages, clock_step)
        for output in self.outputs[stored_count:]:
            self.loop._store_output("default", output)

    def load_filled(self):
        """Return the value and the estimate flag of each non-empty cell, by channel and hour."""
        return {
            (channel, (time - MONDAY) // HOUR): (value, flag)
            for record in History(self.database).iter_filled("default")
            for time, values, flags in zip(
                record.block.times.tolist(), record.block.values, record.estimated, strict=True
            )
            for channel, value, flag in zip(record.block.channels, values, flags, strict=True)
            if not np.isnan(value)
        }


@pytest.fixture
def create_feed(tmp_path_factory):
    def create_stored_feed(*settings):
        path = tmp_path_factory.mktemp("state") / FILE_NAME
        return StoredFeed(exit_stack.enter_context(open_for_writing(path, "run")), *settings)

    with ExitStack() as exit_stack:
        yield create_stored_feed


def compute_count(detector, minute):
    return 40 + minute // 60 % 24 * 3 + (minute // 5 * ord(detector)) % 11


def build_messages(hours, step=60, offset_minutes=0, is_cumulative=False):
    """Return (minute, message) pairs, with one count per detector every `step` minutes."""
    totals = dict.fromkeys(DETECTORS, 0)
    messages = []
    for minute in range(0, hours * 60, step):
        for detector in DETECTORS:
            totals[detector] = totals[detector] * is_cumulative + compute_count(detector, minute)
            time = MONDAY + (minute + offset_minutes) * MINUTE
            message = {"time": time, "detector": detector, "count": totals[detector]}
            messages.append((minute, message))
    return messages


def send_on_time(feed, messages, is_late):
    """Send the messages that are not late, and return the others."""
    late = [message for minute, message in messages if is_late(minute, message["detector"])]
    on_time = [message for minute, message in messages if not is_late(minute, message["detector"])]
    for index in range(0, len(on_time), 50):
        feed.send(*on_time[index : index + 50])
    return late


def assert_true_counts(feed, detectors, hours, step=60):
    filled = feed.load_filled()
    for detector in detectors:
        for hour in hours:
            minutes = range(hour * 60, hour * 60 + 60, step)
            expected = sum(compute_count(detector, minute) for minute in minutes)
            assert filled[f"{detector}.count", hour] == (expected, False)


def build_subscription_setting(payload):
    return f"mqtt.subscribe=[{{topic: 'traffic/#', payload: {json.dumps(payload)}}}]"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("step", "payload", "settings"),
    [
        (60, {}, ()),
        (15, {}, ()),
        (15, {}, ("period=15m",)),
        (60, {"stamp": "end"}, ()),
        (15, {"stamp": "end"}, ()),
        (60, {"cumulative": True}, ()),
        (15, {"cumulative": True}, ()),
    ],
)
def test_late_readings_replace_estimates(create_feed, step, payload, settings, order):
    feed = create_feed(build_subscription_setting(payload), *settings)
    messages = build_messages(50, step, step * bool(payload), "cumulative" in payload)
    # With four readings an interval, the first hour lacks one and the last lacks three.
    late = send_on_time(feed, messages, lambda minute, name: name in "AB" and 2205 <= minute < 2565)
    assert feed.load_filled()["A.count", 40][1]
    before = feed.load_filled()
    result_count = len(feed.get_outputs(Results))
    for message in late[::order]:
        feed.send(message)
    assert_true_counts(feed, DETECTORS, range(30, 48), step)
    assert (feed.readings["late"], len(feed.get_outputs(Results))) == (len(late), result_count)
    revised = feed.load_filled()
    assert {
        channel for channel, hour in before if before[channel, hour] != revised[channel, hour]
    } == {
        "A.count",
        "B.count",
    }
    feed.send(*({**message, "count": message["count"] + 1} for _, message in messages[:-100]))
    assert feed.load_filled() == revised


def test_late_readings_do_not_change_results(create_feed):
    feeds = [create_feed(), create_feed()]
    messages = build_messages(60, 15)
    for feed in feeds:
        late = send_on_time(
            feed, messages[:1300], lambda minute, name: name == "A" and 2200 < minute < 2600
        )
        feed.send(*late * (feed is feeds[0]))
        feed.send(*(message for _, message in messages[1300:]))
    actual, expected = (
        [part.virtual for part in feed.get_outputs(Results) if part.basis] for feed in feeds
    )
    np.testing.assert_array_equal(np.vstack(actual), np.vstack(expected))


def test_a_counter_resumes_from_a_total_that_came_late(create_feed):
    feed = create_feed(build_subscription_setting({"cumulative": True}))
    messages = build_messages(50, 60, 60, is_cumulative=True)
    split_index = 43 * len(DETECTORS)
    late = send_on_time(
        feed, messages[:split_index], lambda minute, name: name == "A" and 36 <= minute / 60 < 42
    )
    feed.send(*late)
    feed.send(*(message for _, message in messages[split_index:]))
    assert_true_counts(feed, "A", range(30, 48))


def test_a_late_speed_is_weighted_by_its_counts(create_feed):
    feed = create_feed("period=30m")
    messages = build_messages(40, 30)
    for _, message in messages:
        message["speed"] = 100 - message["count"] / 2
    (late,) = send_on_time(feed, messages, lambda minute, name: (minute, name) == (1830, "A"))
    feed.send(late | {"speed": 80})
    counts = [compute_count("A", minute) for minute in (1800, 1830)]
    expected = np.average([100 - counts[0] / 2, 80], weights=counts)
    assert feed.load_filled()["A.speed", 30] == (pytest.approx(expected), False)


@pytest.mark.parametrize("gap_hours", [6, 40])
def test_late_readings_fill_empty_intervals(create_feed, gap_hours):
    feed = create_feed()
    late = send_on_time(
        feed, build_messages(80), lambda minute, _: 0 <= minute / 60 - 30 < gap_hours
    )
    assert ("A.count", 32) not in feed.load_filled()
    feed.send(*late)
    assert_true_counts(feed, DETECTORS, range(79))
    blocks = [record.block for record in History(feed.database).iter_filled("default")]
    assert concatenate_blocks(blocks, ()).times.tolist() == list(
        range(MONDAY, MONDAY + 79 * HOUR, HOUR)
    )


def test_a_late_reading_under_a_former_id_fills_the_current_channel(create_feed, tmp_path):
    (tmp_path / "register.csv").write_text("detector,was\nZ,A\n")
    feed = create_feed(f"detectors.register={tmp_path}/register.csv")
    (late,) = send_on_time(feed, build_messages(40), lambda *key: key == (1800, "A"))
    feed.send(late)
    filled = feed.load_filled()
    assert filled["Z.count", 30] == (late["count"], False) and ("A.count", 30) not in filled


@pytest.mark.parametrize("count", [-5, 65535])
def test_an_impossible_late_reading_leaves_the_estimate(create_feed, count):
    feed = create_feed()
    (late,) = send_on_time(feed, build_messages(40), lambda *key: key == (1800, "A"))
    before = feed.load_filled()
    feed.send(late | {"count": count})
    assert feed.load_filled() == before and before["A.count", 30][1]


def test_a_late_reading_during_maintenance_leaves_the_estimate(create_feed):
    work = "{detectors: A, from: '2024-01-09 06:00', until: '2024-01-09 07:00', kind: maintenance}"
    feed = create_feed(f"planned=[{work}]")
    late = send_on_time(feed, build_messages(40), lambda *key: key in ((1800, "A"), (1920, "A")))
    feed.send(*late)
    assert [feed.load_filled()["A.count", hour][1] for hour in (30, 32)] == [True, False]


def test_readings_are_pruned_and_older_estimates_are_still_replaced(create_feed):
    feed = create_feed()
    messages = build_messages(240, 30)
    late = send_on_time(feed, messages, lambda minute, name: name == "A" and 30 <= minute / 60 < 32)
    progress = {"default": AreaProgress(feed.area.reducer.end_time, 239 * HOUR)}
    prune_store(feed.database, RetentionSettings(), progress, 0, 0)
    assert not any(
        len(record.times)
        for record in History(feed.database).load_readings("default", 0, MONDAY + 2 * DAY)
    )
    feed.send(*late, *(message for minute, message in messages if minute == 33 * 60))
    assert_true_counts(feed, DETECTORS, range(28, 36), 30)
    progress = {"default": AreaProgress(feed.area.reducer.end_time + 8 * DAY, 20 * DAY)}
    prune_store(feed.database, RetentionSettings(), progress, 0, 0)
    assert feed.database.execute("SELECT count(*) FROM late_readings").fetchone() == (0,)
