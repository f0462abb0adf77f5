"""The stored history: deduplication, time shifts, retention and schema checks."""

import math
import sqlite3
from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from sensorpca.monitor.drift.daily import Daily
from sensorpca.monitor.incidents import Event
from sensorpca.pca.basis import Basis
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.files.output_directory import export_store
from sensorpca.store.records.history import History
from sensorpca.store.records.retention import AreaProgress, RetentionSettings, prune_store
from sensorpca.stream.records import iter_records
from sensorpca.stream.results import FIGURES, Availability, Forecast, Results
from sensorpca.util.durations import DAY, HOUR, Duration
from sensorpca.util.timestamps import TimeShift

TIMEZONE = "Europe/Prague"


@pytest.fixture
def database(tmp_path):
    with open_for_writing(tmp_path / FILE_NAME, "run") as database:
        database.put("timezone", TIMEZONE)
        yield database


def store_output(history: History, output):
    """Store the new part of `output`, as the daemon does, and return that part."""
    if (unstored := history.select_unstored("a", output)) is not None:
        history.add_output("a", unstored)
    return unstored


def get_march_midnight(day):
    return int(datetime(2027, 3, day, tzinfo=ZoneInfo(TIMEZONE)).timestamp()) * 1000


def build_daily(day, coverage=1.0):
    return Daily(get_march_midnight(day), day / 100, math.nan, 3, coverage)


def test_daily_record_with_highest_coverage_is_retained(database):
    history = History(database)
    assert [
        bool(store_output(history, build_daily(1, coverage))) for coverage in (0.2, 0.2, 0.7, 0.2)
    ] == [1, 0, 1, 0]
    assert [day.coverage for day in history.load_daily("a")] == [0.7]


@pytest.mark.parametrize(
    ("clock_error", "stored_days", "expected_days"),
    [(2 * HOUR, (20, 21, 22), (20, 21, 22)), (7 * DAY + HOUR, (20, 28, 29), (20, 21, 22))],
)
def test_time_shift_aligns_daily_records_to_local_midnight(
    database, clock_error, stored_days, expected_days
):
    history = History(database)
    for day in stored_days:
        store_output(history, build_daily(day))
    store_output(history, TimeShift(get_march_midnight(21) + HOUR + clock_error, -clock_error))
    assert [day.start for day in history.load_daily("a")] == [
        get_march_midnight(day) for day in expected_days
    ]
    assert [day.explained for day in history.load_daily("a")] == [day / 100 for day in stored_days]


def test_expired_daily_records_are_pruned(database):
    history = History(database)
    for day in range(1, 11):
        store_output(history, build_daily(day))
    settings = RetentionSettings(history=Duration(3 * DAY))
    prune_store(database, settings, {"a": AreaProgress(get_march_midnight(11), 10 * DAY)}, 0, 0)
    assert [day.start for day in history.load_daily("a")] == [
        get_march_midnight(8),
        get_march_midnight(9),
        get_march_midnight(10),
    ]


def test_events_are_deduplicated(database):
    history = History(database)
    opened = Event(incident="x", kind="detector", cause="low", severity="info", since=0, time=5)
    escalated = replace(opened, state="updated", severity="warning")
    events = [
        opened,
        escalated,
        replace(escalated, cause="silent"),
        replace(escalated, message="Worse."),
    ]
    assert [store_output(history, event) for event in events * 2] == events + [None] * 4


def test_reopened_incident_is_not_pruned(database):
    history = History(database)
    for name, states in {
        "closed": ["open", "closed"],
        "reopened": ["open", "closed", "open"],
    }.items():
        for day, state in enumerate(states, 1):
            fault = Event(
                incident=name, kind="detector", cause="low", since=0, time=get_march_midnight(day)
            )
            store_output(history, replace(fault, state=state))
    settings = RetentionSettings(history=Duration(DAY))
    prune_store(database, settings, {"a": AreaProgress(get_march_midnight(11), 10 * DAY)}, 0, 0)
    assert [event.incident for _, event in history.iter_events()] == ["reopened"] * 3


def test_availability_is_compacted_by_day_without_loss(database):
    history = History(database)
    rng = np.random.default_rng(0)
    times = get_march_midnight(1) + HOUR * np.arange(60)
    read = rng.random((60, 11)) < 0.7
    trusted = read & (rng.random((60, 11)) < 0.7)
    for row in [*range(40), *range(30, 60)]:  # a restart reprocesses rows 30 to 39
        rows = slice(row, row + 1)
        store_output(
            history, Availability(times[rows], tuple("ABCDEFGHIJK"), read[rows], trusted[rows])
        )
    stored = list(History(database).iter_records(Availability, "a"))
    assert [len(record.times) for record in stored] == [1, 24, 24, *[1] * 11]
    for name, expected in {"times": times, "read": read, "trusted": trusted}.items():
        assert np.array_equal(
            np.concatenate([getattr(record, name) for record in stored]), expected
        )


def build_forecast(hours, channels, components):
    rng = np.random.default_rng(hours[0])
    shape = (len(hours), 2, 3)
    times = get_march_midnight(1) + HOUR * np.array(hours)
    ahead = np.array([HOUR, 3 * HOUR])
    virtual = rng.random((*shape, components))
    values = rng.random((*shape, len(channels)))
    return Forecast(times, ahead, 1, virtual, channels, values)


def test_forecasts_are_deduplicated_and_time_shifted(database):
    history = History(database)
    original = build_forecast([0, 1, 7, 8], ("A",), 1)
    store_output(
        history,
        replace(
            original,
            times=original.times[:1],
            virtual=original.virtual[:1],
            values=original.values[:1],
        ),
    )
    assert (
        len(store_output(history, original).times) == 3 and store_output(history, original) is None
    )
    store_output(history, TimeShift(get_march_midnight(1) + 7 * HOUR, -5 * HOUR))
    stored = list(history.iter_records(Forecast, "a"))
    assert [
        (time - get_march_midnight(1)) / HOUR for record in stored for time in record.times
    ] == [0, 1, 2, 3]
    assert np.array_equal(np.concatenate([record.values for record in stored]), original.values)


def test_forecast_files_match_published_messages(database, tmp_path):
    history = History(database)
    ones = np.ones(2)
    forecasts = [build_forecast([0, 1], ("B.count",), 1), build_forecast([2], ("B.count", "=A"), 2)]
    basis = Basis(1, 0, ("B.count", "=A"), ones, ones, np.eye(2), ones, np.eye(2), ones)
    for output in basis, *forecasts:
        store_output(history, output)
    database.put("summary", {"areas": {"a": {}, "b": {}}})
    database.commit()
    export_store(tmp_path, tmp_path / "out", filled=False, journal=False)
    messages = [
        message for record in forecasts for _, message in iter_records("a", record, TIMEZONE)
    ]
    assert (messages[1]["time"], messages[1]["ahead"]) == ("2027-03-01T03:00:00+01:00", 10_800)
    assert messages[1]["high"]["values"] == {"B.count": forecasts[0].values[0, 1, 2, 0]}
    names = {"forecast-a.csv": None, "forecast_low-a.csv": "low", "forecast_high-a.csv": "high"}
    assert {path.name for path in (tmp_path / "out").glob("forecast*")} == names.keys()
    for name, band_key in names.items():
        rows = pl.read_csv(tmp_path / "out" / name).rows()
        for row, message in zip(rows, messages, strict=True):
            section = message[band_key] if band_key else message
            expected_values = (
                section["vd1"],
                section.get("vd2"),
                section["values"].get("=A"),
                section["values"]["B.count"],
            )
            assert row == (message["time"], message["ahead"], *expected_values)


def build_records_by_table():
    start = get_march_midnight(1)
    ones = np.ones(1)
    identity = np.eye(1)
    return {
        "results": Results(
            np.array([start]), np.ones(1, int), 1, np.ones((1, len(FIGURES))), identity
        ),
        "bases": Basis(1, start, ("A",), ones, ones, identity, ones, identity, ones),
        "events": Event(incident="x", kind="detector", cause="low", since=start, time=start),
        "daily": build_daily(1),
        "forecasts": build_forecast([0], ("A",), 1),
    }


def load_records(history: History, table):
    loaders = {
        "results": lambda: history.iter_results("a"),
        "bases": lambda: history.load_current_bases("a"),
        "events": history.iter_events,
        "daily": lambda: history.load_daily("a"),
        "forecasts": lambda: history.iter_records(Forecast, "a"),
    }
    return list(loaders[table]())


@pytest.mark.parametrize("table", build_records_by_table())
def test_record_with_an_unknown_field_is_rejected(database, table):
    """Otherwise a field that is renamed without a migration would load as its default."""
    history = History(database)
    history.add_output("a", build_records_by_table()[table])
    assert len(load_records(history, table)) == 1
    (data,) = database.execute(f"SELECT data FROM {table}").fetchone()
    fields = msgspec.msgpack.decode(data) | {"former_name": 1}
    database.execute(f"UPDATE {table} SET data = ?", (msgspec.msgpack.encode(fields),))
    with pytest.raises(sqlite3.DatabaseError, match="unknown field `former_name`"):
        load_records(history, table)
