"""Compares runs with planned work against runs without work and with undeclared work."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from feeds import Feed
from hourly_runs import replay_table, run_daemon_session
from support import MONDAY, read_events, read_summary, run_cli

from sensorpca.analysis.batch_pca.fitting import FitOptions
from sensorpca.batch.fit import fit_logs
from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.monitor.incidents import Event
from sensorpca.pca.block import Block, concatenate_blocks, reindex_columns
from sensorpca.stream.records import format_iso_time
from sensorpca.stream.results import Filled, Hourly
from sensorpca.util.durations import DAY, HOUR, MINUTE
from sensorpca_simulator import Scenario, Simulation

INTERVAL = 15 * MINUTE
MEASURES = ["count", "occupancy", "speed"]
SITE = "J001_N"
# Both lie inside an interval.
WORK_START_DAY = 9.3
WORK_END_DAY = 13.6
WORK_DAYS = WORK_START_DAY, WORK_END_DAY


def format_work_setting(kind, days=WORK_DAYS, detectors=SITE):
    start, end = (format_iso_time(MONDAY + round(day * 1440) * MINUTE, "UTC") for day in days)
    return f"planned=[{{detectors: '{detectors}', from: '{start}', until: '{end}', kind: {kind}}}]"


@cache
def simulate_block():
    messages = pl.concat(Simulation(Scenario(16, 17, 3, INTERVAL)).messages()).sort(
        "time", "detector"
    )
    names = messages["detector"].unique().sort()
    channels = tuple(f"{name}.{measure}" for name in names for measure in MEASURES)
    values = messages.select(MEASURES).to_numpy().reshape(-1, len(channels))
    return Block(MONDAY + INTERVAL * np.arange(len(values)), channels, values)


def build_work_mask(days=WORK_DAYS, prefix=SITE):
    start_day, end_day = days
    times = simulate_block().times - MONDAY
    channels = simulate_block().channels
    rows = (times + INTERVAL > start_day * DAY) & (times < end_day * DAY)
    return np.outer(rows, [name.startswith(prefix) for name in channels])


def build_block_with(value, mask=None):
    mask = build_work_mask() if mask is None else mask
    return Block(
        simulate_block().times,
        simulate_block().channels,
        np.where(mask, value, simulate_block().values),
    )


class ReducerRun:
    def __init__(self, table, *settings, batch_size=10_000):
        config = load_config(None, ["model.retire_after=2d", *settings])
        self.reducer = create_reducer(config, INTERVAL, "UTC", True)
        batches = (table[start : start + batch_size] for start in range(0, len(table), batch_size))
        outputs = [output for batch in batches for output in self.reducer.process_block(batch)]
        events = [output for output in outputs if isinstance(output, Event)]
        self.events = [event for event in events if event.kind != "model"]
        self.hours = [output for output in outputs if isinstance(output, Hourly)]
        filled = [output for output in outputs if isinstance(output, Filled)]
        self.values = concatenate_blocks([output.block for output in filled], table.channels).values
        self.estimated = np.concatenate(
            [
                reindex_columns(output.estimated, output.block.channels, table.channels, 0)
                for output in filled
            ]
        )

    @property
    def alarms(self):
        """The events other than the congestion incidents of the unmodified data."""
        return [event for event in self.events if event.incident not in find_congestion_incidents()]


@cache
def find_congestion_incidents():
    return {
        event.incident for event in ReducerRun(simulate_block()).events if event.kind == "traffic"
    }


def test_maintenance_readings_are_ignored_and_imputed():
    outliers, silent = (
        ReducerRun(build_block_with(value), format_work_setting("maintenance"))
        for value in (777, np.nan)
    )
    np.testing.assert_array_equal(outliers.values, silent.values)
    assert outliers.events == silent.events and not outliers.alarms
    assert ReducerRun(build_block_with(np.nan)).alarms
    # The channels stay in the model, although the work lasts longer than `retire_after`.
    assert (
        outliers.estimated[build_work_mask()].all()
        and outliers.reducer.model.channels == simulate_block().channels
    )
    count_mask = build_work_mask() & [name.endswith("count") for name in simulate_block().channels]
    error = np.abs(outliers.values - simulate_block().values)[count_mask]
    assert error.sum() < 0.2 * simulate_block().values[count_mask].sum()


def test_closed_road_is_published_unchanged_and_not_learned():
    table = build_block_with(0)
    mask = build_work_mask()
    row, column = np.argwhere(mask)[500]
    table.values[row, column] = np.nan
    table.values[row + 1, column] = -5
    closed = ReducerRun(table, format_work_setting("closed"))
    maintenance = ReducerRun(table, format_work_setting("maintenance"))
    published = np.where(table.values >= 0, table.values, np.nan)
    np.testing.assert_array_equal(closed.values[mask], published[mask])
    assert not closed.estimated[mask].any() and not closed.alarms
    assert closed.hours[11 * 24].values[0, column] == 0
    np.testing.assert_array_equal(closed.values[~mask], maintenance.values[~mask])
    for get_parameter in (
        lambda run: run.reducer.expectation.profile.mean,
        lambda run: run.reducer.model.basis.mean,
    ):
        np.testing.assert_array_equal(get_parameter(closed), get_parameter(maintenance))
    assert (
        np.nansum(ReducerRun(table).values[mask]) > 1000
    )  # undeclared: imputed as if the road were open


def test_results_do_not_depend_on_batch_size():
    single_batch, small_batches = (
        ReducerRun(build_block_with(0), format_work_setting("closed"), batch_size=batch_size)
        for batch_size in (10_000, 3)
    )
    np.testing.assert_allclose(single_batch.values, small_batches.values)
    np.testing.assert_allclose(
        *([hour.values for hour in run.hours] for run in (single_batch, small_batches)), 1e-4, 1e-4
    )
    assert single_batch.events == small_batches.events


def test_faults_before_and_after_work_are_reported():
    earlier_fault = ReducerRun(
        build_block_with(np.nan, build_work_mask((8, 10.5))),
        format_work_setting("maintenance", (9.3, 10.5)),
    )
    close_events = [event for event in earlier_fault.alarms if event.state == "closed"]
    assert [event.since for event in close_events] == [MONDAY + 8 * DAY] * 2  # one for each lane
    assert all(0 < event.time - (MONDAY + 10.5 * DAY) <= 12 * HOUR for event in close_events)
    first_alarm = ReducerRun(
        build_block_with(np.nan, build_work_mask((9.3, 99))), format_work_setting("maintenance")
    ).alarms[0]
    assert first_alarm.cause == "silent" and 0 <= first_alarm.since - (MONDAY + 13.6 * DAY) <= HOUR


@pytest.mark.parametrize("lacks_rows", [False, True])
def test_area_wide_work_suppresses_outage_until_it_ends(lacks_rows):
    def run_with_outage(silent_until):
        table = build_block_with(
            np.nan, mask := build_work_mask((WORK_START_DAY, silent_until), "")
        )
        table = table[np.flatnonzero(~mask[:, 0])] if lacks_rows else table
        return ReducerRun(table, format_work_setting("maintenance", detectors="."))

    assert not run_with_outage(WORK_END_DAY).alarms
    outage = run_with_outage(14).alarms[0]
    assert (
        outage.severity == "critical"
        and 0 <= outage.since - (MONDAY + WORK_END_DAY * DAY) < INTERVAL
    )


def test_live_silence_during_work_is_not_an_outage():
    feed = Feed("interval=5m", format_work_setting("maintenance", (1 / 24, 4 / 24), "."))
    for time in range(MONDAY, MONDAY + HOUR, 5 * MINUTE):
        feed.wait_until(time + 5 * MINUTE, MINUTE)
        feed.send(*({"time": time, "detector": name, "count": 9} for name in "ABC"))
    feed.wait_until(MONDAY + 4 * HOUR + 10 * MINUTE, MINUTE)
    assert not feed.get_events()
    feed.wait_until(MONDAY + 5 * HOUR, MINUTE)
    assert [(event.cause, event.since) for event in feed.get_events()] == [
        ("silent", MONDAY + 4 * HOUR)
    ]


@cache
def simulate_closure(prefix=SITE):
    """Hourly messages, in which a site's lanes read zero from day 5 to day 9."""
    table = pl.concat(Simulation(Scenario(8, 11, interval=HOUR)).messages()).drop("sent")
    is_closed = pl.col("detector").str.starts_with(prefix)
    is_closed &= ((pl.col("time") - MONDAY) / DAY).is_between(5, 9, closed="left")
    return table.with_columns(
        pl.when(is_closed).then(0).otherwise(measure).alias(measure) for measure in MEASURES
    )


def test_live_run_with_restarts_matches_replay(tmp_path):
    work_setting = format_work_setting("closed", (5, 9))
    expected = replay_table(tmp_path / "replay", simulate_closure(), work_setting)
    run_daemon_session(tmp_path, simulate_closure(), (0, 4))
    run_daemon_session(tmp_path, simulate_closure(), (4, 6.5), work_setting)
    run_daemon_session(tmp_path, simulate_closure(), (6.5, 10), work_setting)
    actual = run_daemon_session(
        tmp_path, simulate_closure(), (10, 11)
    )  # finished work may be removed from the config
    tables = [
        pl.read_csv(directory / "filled.csv").head(260).drop("time")
        for directory in (actual, expected)
    ]
    np.testing.assert_allclose(*tables, rtol=1e-4)
    assert read_events(actual) == read_events(expected)


@pytest.mark.parametrize("prefix", [SITE, "J"], ids=["site", "area"])
def test_retroactive_work_closes_its_incident(tmp_path, prefix):
    def read_open_incidents(output_directory):
        return read_summary(output_directory)["areas"]["default"]["incidents"]

    assert read_open_incidents(run_daemon_session(tmp_path, simulate_closure(prefix), (0, 7)))
    output_directory = run_daemon_session(
        tmp_path, simulate_closure(prefix), (7, 8), format_work_setting("closed", (5, 9), prefix)
    )
    assert (
        not read_open_incidents(output_directory)
        and "under planned work" in read_events(output_directory)[-1]["message"]
    )
    listing = run_cli("detectors", tmp_path / "state", "--out", table := tmp_path / "repairs.csv")
    assert "Fixed this week: none" in listing.stdout
    lanes = pl.read_csv(table).filter(pl.col("detector").str.starts_with(prefix))
    assert set(lanes.select("state", "cause", "incidents").rows()) == {("planned", "closed", 0)}


def test_fit_excludes_planned_work(tmp_path, caplog):
    simulate_closure().write_csv(log := tmp_path / "log.csv")
    config = load_config(None, ["interval=1h", format_work_setting("closed", (5, 9))])
    _, fits = fit_logs([str(log)], config, FitOptions(), tmp_path / "out")
    basis = fits["default"].main_model.basis
    speeds = simulate_closure().filter(pl.col("detector") == f"{SITE}1", pl.col("speed") > 0)[
        "speed"
    ]
    mean = basis.mean[basis.channels.index(f"{SITE}1.speed")]
    assert mean == pytest.approx(speeds.mean(), rel=0.05) and "planned" not in caplog.text


def test_unmatched_detector_pattern_logs_warning(tmp_path, caplog):
    replay_table(
        tmp_path / "a",
        simulate_closure().head(100),
        format_work_setting("closed", detectors="^J01_"),
    )
    assert "planned: no detector that has been heard matches '^J01_'" in caplog.text
