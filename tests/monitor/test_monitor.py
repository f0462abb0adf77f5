from datetime import datetime

import msgspec
import numpy as np
import pytest
from monitored import (
    DAY_15_ROW,
    ReducerRun,
    simulate_hourly_counts,
    simulate_traffic_block,
    to_elapsed_hours,
)
from support import read_events, read_virtual, run_cli

from sensorpca.util.durations import HOUR, MINUTE


@pytest.mark.parametrize(("interval", "days"), [(HOUR, 42), (5 * MINUTE, 21), (20_000, 9)])
@pytest.mark.slow
def test_ordinary_traffic_opens_no_incident_and_rarely_exceeds_the_limits(interval, days):
    run = ReducerRun(simulate_traffic_block(40, days, interval)[0], "model.components=0.9")
    assert [event for event in run.events if event.kind != "model"] == []
    for name in ("t2", "spe"):
        is_scored = ~np.isnan(run.figures[name])
        assert 0.002 < (run.figures[name] > run.figures[f"{name}_limit"])[is_scored].mean() < 0.03


@pytest.mark.parametrize(
    ("cause", "inject_fault"),
    [
        ("silent", lambda x: x * np.nan),
        ("impossible", lambda x: x * 0 - 1),
        ("impossible", lambda x: x * 0 + 65535),
        ("zero", lambda x: x * 0),
        ("frozen", lambda x: x * 0 + x[0]),
        ("low", lambda x: (0.6 * x).round()),
        ("high", lambda x: x + 400),
        ("erratic", lambda x: np.where(np.arange(len(x)) % 2, 3 * x + 50, 1)),
    ],
)
def test_a_fault_is_named_quarantined_and_released(cause, inject_fault):
    block, columns_by_volume = simulate_hourly_counts()
    clean = ReducerRun(simulate_hourly_counts()[0])
    rows = slice(DAY_15_ROW + 8, DAY_15_ROW + 56)
    block.values[rows, columns_by_volume[5]] = inject_fault(
        block.values[rows, columns_by_volume[5]]
    )
    run = ReducerRun(block)
    event = run.get_only_opening()
    assert (event.kind, event.cause, event.channels) == (
        "detector",
        cause,
        (block.channels[columns_by_volume[5]],),
    )
    assert 7 <= to_elapsed_hours(event.since) <= 9 and to_elapsed_hours(event.time) <= 8 + 10
    assert 56 < to_elapsed_hours(run.get_closing(event).time) <= 56 + 24
    assert run.figures["coverage"][DAY_15_ROW + 30] == 39 / 40
    assert run.figures["coverage"][DAY_15_ROW + 70] == 1
    assert np.abs(run.virtual - clean.virtual)[DAY_15_ROW + 20 : DAY_15_ROW + 56, 0].max() < 0.2


def test_without_quarantine_a_fault_is_reported_but_not_excluded():
    block, columns_by_volume = simulate_hourly_counts()
    block.values[DAY_15_ROW:, columns_by_volume[:2]] *= 0
    enabled = ReducerRun(block)
    disabled = ReducerRun(block, "monitor.quarantine=false")
    clean = ReducerRun(simulate_hourly_counts()[0])
    assert (
        {e.channels for e in disabled.openings} == {e.channels for e in enabled.openings} != set()
    )
    errors = [
        np.linalg.norm((run.virtual - clean.virtual)[DAY_15_ROW:]) for run in (enabled, disabled)
    ]
    assert errors[0] < errors[1] / 4
    assert (
        disabled.figures["spe_limit"][DAY_15_ROW + 72]
        < 1.5 * clean.figures["spe_limit"][DAY_15_ROW + 72]
    )


def test_a_persistent_new_level_is_accepted_without_moving_the_virtual_detectors():
    block, columns_by_volume = simulate_hourly_counts(35)
    clean = ReducerRun(simulate_hourly_counts(35)[0])
    block.values[DAY_15_ROW:, columns_by_volume[5]] *= 0.5
    run = ReducerRun(block)
    closing = run.get_closing(run.get_only_opening())
    assert "taken as normal" in closing.message and 168 <= to_elapsed_hours(closing.time) <= 192
    assert run.figures["coverage"][-1] == 1
    assert np.abs(run.virtual - clean.virtual)[-100:, 0].max() < 0.1


@pytest.mark.parametrize(
    ("cause", "level"), [("zero", [0]), ("constant", [1200, 1201]), ("impossible", [9000, 8000])]
)
def test_a_fault_from_the_first_day_is_detected(cause, level):
    block, columns_by_volume = simulate_hourly_counts()
    block.values[:, columns_by_volume[5]] = np.resize(level, len(block))
    assert (
        ReducerRun(block).get_only_opening().cause,
        ReducerRun(block).get_only_opening().channels,
    ) == (
        cause,
        (block.channels[columns_by_volume[5]],),
    )


def test_a_lane_that_is_idle_at_night_and_at_weekends_is_no_fault():
    block, columns_by_volume = simulate_hourly_counts()
    row = np.arange(len(block))
    block.values[(row % 24 < 6) | (row % 168 >= 120), columns_by_volume[20]] = 0
    assert ReducerRun(block).events == []


@pytest.mark.parametrize("grouped", [True, False])
def test_a_silent_junction_is_one_incident(grouped):
    block, _ = simulate_hourly_counts()
    junction = [channel.startswith("J001") for channel in block.channels]
    block.values[DAY_15_ROW : DAY_15_ROW + 30, junction] = np.nan
    run = ReducerRun(block, *["detectors.group=null"] * (not grouped))
    event = run.get_only_opening()
    assert (event.kind, event.severity, len(event.channels)) == ("feed", "info", sum(junction))
    assert [update.severity for update in run.events] == ["info", "warning", "warning"]
    assert 30 < to_elapsed_hours(run.get_closing(event).time) < 34


@pytest.mark.parametrize(("cause", "value"), [("silent", np.nan), ("zero", 0)])
def test_an_area_outage_is_one_critical_incident(cause, value):
    block, _ = simulate_hourly_counts()
    block.values[DAY_15_ROW + 8 : DAY_15_ROW + 20] = value
    run = ReducerRun(block)
    event = run.get_only_opening()
    assert (event.kind, event.cause, event.severity) == ("feed", cause, "critical")
    assert (
        to_elapsed_hours(event.time) <= 10
        and 20 < to_elapsed_hours(run.get_closing(event).time) <= 22
    )
    assert np.isnan(run.virtual[DAY_15_ROW + 10 : DAY_15_ROW + 20]).all()


def test_a_jam_is_traffic_and_reaches_the_virtual_detectors():
    block, truth = simulate_traffic_block(40, 21, 5 * MINUTE, incidents=1)
    baseline_block, _ = simulate_traffic_block(40, 21, 5 * MINUTE)
    run, unaffected = (
        ReducerRun(source, "model.components=30") for source in (block, baseline_block)
    )
    start = 1000 * datetime.fromisoformat(truth[0]["since"]).timestamp()
    event = run.openings[0]
    assert 0 < event.time - start <= HOUR
    # The queue reaches the junction upstream too.
    assert all(e.kind == "traffic" and e.channels[0] in truth[0]["channels"] for e in run.openings)
    assert run.get_closing(event).time - start < 6 * HOUR
    detection_row = block.times.searchsorted(event.time)
    assert run.figures["coverage"][detection_row : detection_row + 24].min() > 0.95
    assert np.abs(run.virtual - unaffected.virtual)[detection_row].max() > 1


def test_large_residuals_in_many_channels_are_one_drift():
    block, columns_by_volume = simulate_hourly_counts(42)
    shifted_columns = columns_by_volume[2:26:3]
    block.values[DAY_15_ROW:, shifted_columns] = block.values[DAY_15_ROW - 3 : -3, shifted_columns]
    run = ReducerRun(block)
    (event,) = (e for e in run.openings if e.kind != "traffic")
    assert event.kind == "drift" and to_elapsed_hours(event.time) <= 24
    assert set(event.channels) == {block.channels[column] for column in shifted_columns}
    assert event.evidence["explained_after"] < event.evidence["explained_before"] - 0.05
    assert event.evidence["angle"] > 10 and event.groups
    assert "has adapted" in run.get_closing(event).message


@pytest.mark.slow
def test_slow_drift_is_detected_against_the_reference():
    block, columns_by_volume = simulate_hourly_counts(150)
    shifted_columns = columns_by_volume[1:31:3]
    share = np.clip(np.arange(len(block)) / 24 - 21, 0, 110)[:, None] / 110
    delayed_values = np.roll(block.values[:, shifted_columns], 6, axis=0)
    block.values[:, shifted_columns] = (
        (1 - share) * block.values[:, shifted_columns] + share * delayed_values
    ).round()
    event = next(e for e in ReducerRun(block).openings if e.kind == "drift")
    assert event.cause == "slow"
    assert set(event.channels) <= {block.channels[column] for column in shifted_columns}


def test_noise_that_rises_everywhere_is_drift():
    block, _ = simulate_hourly_counts()
    noise = np.random.default_rng(0).normal(size=block.values[DAY_15_ROW:].shape)
    block.values[DAY_15_ROW:] *= np.exp(0.35 * noise)
    assert [event.kind for event in ReducerRun(block).openings if event.kind != "traffic"] == [
        "drift"
    ]


def test_holidays_and_new_channels_cause_no_warning():
    block, columns_by_volume = simulate_hourly_counts()
    block.values[DAY_15_ROW + 72 : DAY_15_ROW + 120] = np.tile(block.values[144:168], (2, 1)) + 1
    block.values[:DAY_15_ROW, columns_by_volume[:8]] = np.nan
    actual = [
        (e.kind, e.severity, to_elapsed_hours(e.time) // 24) for e in ReducerRun(block).openings
    ]
    assert actual == [("traffic", "info", day) for day in (3, 4)]


def test_incidents_do_not_depend_on_batches_or_restarts():
    block, _ = simulate_traffic_block(
        24, 12, 15 * MINUTE, faults=7, dropouts=2, incidents=2, lost=0.03
    )
    split_rows = np.sort(
        np.random.default_rng(0).choice(np.arange(1, len(block)), 60, replace=False)
    )
    single_batch, restarted = ReducerRun(block), ReducerRun(block, split_rows=split_rows)
    assert len(single_batch.openings) >= 7
    assert msgspec.to_builtins(restarted.events) == msgspec.to_builtins(single_batch.events)
    np.testing.assert_allclose(
        restarted.figures["spe_limit"], single_batch.figures["spe_limit"], rtol=1e-9
    )


def has_incident(events, channel_substring, kind, first_day, last_day):
    """Whether such an incident began from `first_day` to `last_day` (MM-DD) of 2015.

    An empty `channel_substring` matches only incidents without channels.
    """
    return any(
        event["kind"] == kind
        and f"2015-{first_day}" <= event["since"][:10] <= f"2015-{last_day}"
        and (
            any(channel_substring in channel for channel in event["channels"])
            if channel_substring
            else not event["channels"]
        )
        for event in events
    )


def test_the_known_events_of_muenster_2015(shared_data, tmp_path):
    run_cli("replay", shared_data / "muenster", "--format", "muenster", "--out", tmp_path)
    events = read_events(tmp_path)
    opened = [event for event in events if event["state"] == "open"]
    assert len(opened) / 365 <= 5
    for known_incident in [
        ("MQ_01230_FV1_G", "detector", "01-01", "01-02"),
        ("MQ_03070", "feed", "02-16", "02-22"),
        ("MQ_01100", "feed", "02-19", "02-25"),
        ("MQ_03050_FV3_R", "detector", "01-11", "01-17"),
        ("MQ_08065_FV1_G", "detector", "10-02", "10-08"),
        ("MQ_08063", "detector", "02-14", "02-20"),
        ("MQ_08120", "detector", "03-11", "03-17"),
        *(("", "feed", day, day) for day in ("05-14", "05-19", "11-15", "12-10")),
    ]:
        assert has_incident(events, *known_incident), known_incident
    drifts = [(e["since"][5:10], e["time"][5:10]) for e in opened if e["kind"] == "drift"]
    special_days = "01-01 03-29 04-03 04-06 05-01 05-25 06-04 10-02 10-03 10-25 11-01 12-25 12-26"
    assert len(drifts) <= 12 and not set(special_days.split()) & {
        day for pair in drifts for day in pair
    }
    rows = read_virtual(tmp_path).drop_nulls("spe")
    for name in ("t2", "spe"):
        assert 0.003 <= (rows[name] > rows[f"{name}_limit"]).mean() <= 0.03


def test_darmstadts_stuck_loops_are_reported_within_three_hours(shared_data, tmp_path):
    lines = (shared_data / "darmstadt/hourly_A028.csv").read_text().splitlines(keepends=True)
    winter = [line for line in lines if "2022-01-15" < line < "2022-02-22"]
    (tmp_path / "winter.csv").write_text("".join([lines[0], *winter]))
    run_cli("replay", tmp_path / "winter.csv", "--format", "darmstadt-hourly", "--out", tmp_path)
    stuck = [e for e in read_events(tmp_path) if e["cause"] == "stuck" and e["state"] == "open"]
    reported_channels = {
        c for e in stuck if "2022-02-10T14" < e["time"] <= "2022-02-10T17:01" for c in e["channels"]
    }
    assert reported_channels >= {"D31.occupancy", "D32.occupancy"}
