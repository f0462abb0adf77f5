"""With any sender timing, on-time readings are used and dropped readings are reported."""

import json
from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from feeds import Feed
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MONDAY

from sensorpca.store.codec import decode, encode
from sensorpca.util.durations import DAY, HOUR, MINUTE, SECOND, Duration
from sensorpca_simulator import Scenario, Simulation

WAIT_FOR_LATE = 90 * SECOND
START_TIME = MONDAY + 9 * HOUR
NO_MESSAGES = pl.DataFrame(schema={"count": pl.Int64})
NO_QUARANTINE = "monitor.quarantine=false"
END_TIMESTAMPS = "mqtt.subscribe=[{topic: traffic/#, payload: {stamp: end}}]"


def create_scenario(interval, interval_count=12, detectors=9, **options):
    return Scenario(
        detectors, interval_count * interval / DAY, interval=interval, start=START_TIME, **options
    )


def play_scenario(scenario, *settings, backlog=False):
    feed = Feed(
        f"interval={Duration(scenario.interval)}",
        NO_QUARANTINE,
        *settings,
        now=scenario.start + 30 * DAY * backlog,
    )
    feed.replay_simulation(Simulation(scenario), backlog)
    feed.wait_until(feed.now + 3 * scenario.interval + 2 * HOUR, MINUTE)
    return feed


def compute_true_counts(scenario):
    regular = Scenario(
        scenario.detectors, scenario.days, scenario.seed, scenario.interval, scenario.start
    )
    table = pl.concat(Simulation(regular).messages()).pivot(
        "detector", index="time", values="count"
    )
    return table.select(sorted(table.columns[1:])).to_numpy()


def get_count_columns(feed):
    rows = feed.get_observed_block()
    return rows.select_channels(tuple(name for name in rows.channels if name.endswith(".count")))


@settings(max_examples=80)
@given(
    interval=st.sampled_from([20 * SECOND, MINUTE, 5 * MINUTE, HOUR]),
    seed=st.integers(0, 1000),
    detectors=st.sampled_from([1, 3, 9]),
    phased=st.sampled_from([0, 0.3, 1]),
    fast=st.sampled_from([0, 0.3, 0.7]),
    per_vehicle=st.sampled_from([0, 0.3, 1]),
    jitter=st.sampled_from([0, 2 * SECOND]),
    delay=st.sampled_from([0, 5 * SECOND, 80 * SECOND]),
    stamp=st.sampled_from(["start", "end", "end, declared"]),
    backlog=st.booleans(),
    period_is_given=st.booleans(),
)
def test_on_time_readings_are_not_late_and_totals_are_conserved(
    interval, stamp, backlog, period_is_given, **options
):
    options["per_vehicle"] *= interval < HOUR  # too slow for hourly intervals
    options["jitter"] *= interval > MINUTE or not options["fast"]
    scenario = create_scenario(interval, 8, stamp=stamp.removesuffix(", declared"), **options)
    is_summed = options["per_vehicle"] or period_is_given
    period = f"period={Duration(interval) if is_summed else 'null'}"
    feed = Feed(
        f"interval={Duration(interval)}", period, NO_QUARANTINE, *[END_TIMESTAMPS] * ("," in stamp)
    )
    feed.now = scenario.start + 30 * DAY * backlog
    feed.replay_simulation(simulation := Simulation(scenario), backlog)
    feed.wait_until(feed.now + 3 * interval + 2 * HOUR, MINUTE)
    readings = feed.readings
    sent = pl.concat([NO_MESSAGES, *simulation.messages()], how="diagonal")
    # The watermark cannot wait for an unknown detector whose periods end after the others'.
    for rejection in feed.pipeline.state.rejections:
        message = json.loads(rejection.payload)
        is_detector = pl.col("detector") == message["detector"]
        assert (
            stamp == "start"
            and options["phased"] + options["fast"] > 0
            and message["time"] % interval
        )
        assert message["time"] == sent.filter(is_detector)["time"].min()
        sent = sent.filter(~is_detector | (pl.col("time") != message["time"]))
    assert readings["duplicate"] == readings["invalid"] == 0
    # Without `period`, a fast detector's first and last interval are partial, and scaled up.
    if len(sent) and (is_summed or not options["fast"]):
        open_values = (
            channel_values
            for values_by_time in feed.area.assembler.open_intervals.values()
            for channel_values in values_by_time.values()
        )
        buffered_total = sum(
            count
            for channel_values in open_values
            for name, count in channel_values.items()
            if name.endswith(".count")
        )
        assert np.nansum(get_count_columns(feed)) + buffered_total == sent["count"].sum()


@pytest.mark.parametrize("interval", [5 * MINUTE, HOUR])
@pytest.mark.parametrize(
    "options", [{"phased": 1}, {"fast": 0.4}, {"phased": 1, "fast": 0.6, "delay": 5 * SECOND}]
)
def test_close_delay_is_bounded_by_wait_for_late(interval, options):
    feed = play_scenario(create_scenario(interval, stamp="end", **options))
    assert feed.readings["late"] == 0
    for start, close_time in list(feed.get_result_times().items())[2:10]:
        assert WAIT_FOR_LATE <= close_time - start - interval <= WAIT_FOR_LATE + 20 * SECOND


def test_constant_lag_causes_no_late_readings():
    scenario = create_scenario(5 * MINUTE, phased=1, stamp="end")
    feed = Feed("interval=5m", now=scenario.start)
    for message in pl.concat(Simulation(scenario).messages()).iter_rows(named=True):
        feed.wait_until(message.pop("sent") + 12 * MINUTE)
        feed.send(message)
    assert feed.readings["late"] == 0


@pytest.mark.parametrize("backlog", [False, True])
@pytest.mark.parametrize("stamp", ["start", "end"])
@pytest.mark.parametrize("fast", [0, 0.5])
def test_jittered_timestamps_give_exact_counts(stamp, fast, backlog):
    scenario = create_scenario(
        5 * MINUTE, 30, jitter=2 * SECOND, stamp=stamp, fast=fast, repeats=0.05
    )
    feed = play_scenario(scenario, *[END_TIMESTAMPS] * (stamp == "end"), backlog=backlog)
    assert feed.get_observed_block().times[0] == scenario.start
    np.testing.assert_array_equal(get_count_columns(feed)[:30], compute_true_counts(scenario))
    assert not [event for event in feed.get_events() if event.cause in ("late", "invalid")]


def test_per_vehicle_readings_are_counted_in_their_interval():
    scenario = create_scenario(5 * MINUTE, per_vehicle=1, delay=30 * SECOND)
    counts = get_count_columns(play_scenario(scenario, "period=5m"))[:12]
    np.testing.assert_array_equal(np.nan_to_num(counts), compute_true_counts(scenario))


def test_cumulative_counts_are_detected_unless_declared():
    scenario = create_scenario(5 * MINUTE, 60, cumulative=True, stamp="end")
    cumulative_events = [
        event for event in play_scenario(scenario).get_events("feed") if event.cause == "cumulative"
    ]
    assert (
        "cumulative: true" in cumulative_events[0].message
        and len(cumulative_events[-1].channels) >= 6
    )
    declared = play_scenario(
        scenario, "mqtt.subscribe=[{topic: traffic/#, payload: {cumulative: true}}]"
    )
    np.testing.assert_array_equal(
        get_count_columns(declared)[1:60], compute_true_counts(scenario)[1:]
    )
    assert "cumulative" not in {event.cause for event in declared.get_events()}


def send_intervals(feed, interval_indices, transform=lambda name, message: message):
    for interval_index in interval_indices:
        feed.wait_until(MONDAY + (interval_index + 1) * 5 * MINUTE)
        for name in map("D{}".format, range(20)):
            message = {
                "time": MONDAY + interval_index * 5 * MINUTE,
                "detector": name,
                "count": interval_index % 7,
            }
            feed.send(transform(name, message | {"speed": 50 + interval_index % 3}))


def create_time_shifter(offset):
    return lambda message: message | {"time": message["time"] + offset}


@pytest.mark.parametrize(
    ("corrupt", "cause", "expected_text"),
    [
        (
            create_time_shifter(-20 * MINUTE),
            "late",
            "D3 and D7 came after their interval had closed",
        ),
        (create_time_shifter(HOUR), "invalid", "D3 and D7 are dated in the future"),
        (
            lambda message: message | {"time": "noon"},
            "invalid",
            "D3 and D7 are invalid (not a time",
        ),
        (lambda _: "junk", "invalid", "the topic 'traffic/x' are invalid"),
    ],
)
def test_drop_incident_names_sources_and_reason(corrupt, cause, expected_text):
    feed = Feed("interval=5m")
    send_intervals(feed, range(12))
    send_intervals(
        feed,
        range(12, 72),
        lambda name, message: corrupt(message) if name in ("D3", "D7") else message,
    )
    (opened,) = feed.get_events("feed")
    assert opened.cause == cause and expected_text in opened.message
    assert feed.pipeline.build_summary()["areas"]["default"]["incidents"][-1]["cause"] == cause
    feed.pipeline.state.areas["default"] = decode(encode(feed.area), type(feed.area))
    feed.pipeline.reload_routing()
    send_intervals(feed, range(72, 110))
    assert [event.state for event in feed.get_events("feed")] == ["open", "closed"]


def test_redeliveries_and_missing_speeds_raise_no_incident():
    feed = Feed("interval=5m", "mqtt.subscribe=[{topic: traffic/#, payload: {missing: [-1]}}]")

    def append_previous_three(_, message):
        return [
            create_time_shifter(-index * 5 * MINUTE)(message) | {"speed": -1} for index in range(4)
        ]

    send_intervals(feed, range(3))
    send_intervals(feed, range(3, 60), append_previous_three)
    assert feed.readings["late"] > 1000 < feed.readings["invalid"]
    assert not feed.get_events("feed")


@pytest.mark.parametrize("interval", [5 * MINUTE, HOUR])
@pytest.mark.parametrize("delivery", ["at the end", "when stamped", "backlog", "outage", "batches"])
def test_local_times_keep_repeated_dst_hour(interval, delivery):
    start_time = 1_729_980_000_000  # 2024-10-27T00:00+02:00
    wait_setting = f"wait_for_late={'65m' if delivery == 'batches' else '90s'}"
    feed = Feed(
        f"interval={Duration(interval)}", "timezone=Europe/Berlin", wait_setting, now=start_time
    )
    starts = range(start_time, start_time + 7 * HOUR, interval)
    feed.now += DAY * (delivery == "backlog")
    for interval_index, start in enumerate(starts):
        send_time = start + interval * (delivery != "when stamped")
        if delivery == "outage" and 130 * MINUTE <= send_time - start_time < 200 * MINUTE:
            feed.now = start_time + 200 * MINUTE  # the daemon is down, so listening time stops
        feed.wait_until(send_time + -send_time % HOUR * (delivery == "batches") + SECOND, MINUTE)
        local_time = datetime.fromtimestamp(start / 1000, ZoneInfo("Europe/Berlin")).replace(
            tzinfo=None
        )
        feed.send(
            *(
                {"time": str(local_time), "detector": name, "count": interval_index % 9}
                for name in "ABC"
            )
        )
    assert feed.readings["used"] == 3 * len(starts)
    assert not feed.get_events()
    feed.wait_until(feed.now + 3 * HOUR, MINUTE)
    assert get_count_columns(feed)[: len(starts), 0].tolist() == [
        index % 9 for index in range(len(starts))
    ]


def test_irregular_senders_conserve_simulated_totals():
    regular = create_scenario(5 * MINUTE)
    irregular = replace(regular, phased=0.5, fast=0.3, per_vehicle=0.3, jitter=2000, delay=9000)
    messages = pl.concat(Simulation(irregular).messages())
    totals = messages.group_by("detector").agg(pl.sum("count")).sort("detector")["count"]
    assert totals.to_list() == compute_true_counts(regular).sum(axis=0).tolist()
    assert messages["sent"].is_sorted() and (messages["time"] % SECOND > 0).any()


@pytest.mark.parametrize("outlier_index", [0, 2])
def test_single_outlier_timestamp_does_not_disable_snapping(outlier_index):
    feed = Feed("interval=1h", NO_QUARANTINE)
    jitter = np.random.default_rng(0).integers(-2, 3, (30, 5))
    jitter[outlier_index] = 15
    for interval_index, errors in enumerate((SECOND * jitter).tolist()):
        feed.wait_until(MONDAY + (interval_index + 1) * HOUR + 20 * SECOND, MINUTE)
        for name, error in enumerate(errors):
            feed.send(
                {
                    "time": MONDAY + interval_index * HOUR + error,
                    "detector": name,
                    "count": interval_index % 9,
                }
            )
    assert get_count_columns(feed).tolist() == [
        [interval_index % 9] * 5 for interval_index in range(29)
    ]


def test_constant_offset_and_missing_readings_do_not_delay_results():
    feed = Feed("interval=1h")
    rng = np.random.default_rng(0)
    for interval_index in range(12):
        feed.wait_until(MONDAY + (interval_index + 1) * HOUR + 5 * SECOND, 10 * SECOND)
        for name in np.flatnonzero(rng.random(40) > 0.1).tolist():
            feed.send(
                {"time": MONDAY + interval_index * HOUR + 25 * SECOND, "detector": name, "count": 5}
            )
    delays = [close_time - start - HOUR for start, close_time in feed.get_result_times().items()]
    assert len(delays) == 11 and max(delays[1:]) <= WAIT_FOR_LATE + 15 * SECOND


def test_redelivered_backlog_raises_no_incident():
    feed = Feed("interval=5m", now=MONDAY + 2 * DAY)
    for batch_start in range(0, 400, 80):
        feed.send(
            *(
                {
                    "time": MONDAY + interval_index * 5 * MINUTE,
                    "detector": name,
                    "count": interval_index % 7,
                }
                for interval_index in range(max(batch_start - 80, 0), batch_start + 80)
                for name in "abc"
            )
        )
    assert feed.readings["late"] > 900
    assert not feed.get_events("feed")


def test_sender_clock_set_back_raises_late_incident():
    feed = Feed("interval=5m")
    shift_back = create_time_shifter(-3 * HOUR)
    send_intervals(feed, range(48))
    send_intervals(
        feed,
        range(48, 66),
        lambda name, message: shift_back(message) if name in ("D3", "D7") else message,
    )
    assert [event.cause for event in feed.get_events("feed")] == ["late"]
