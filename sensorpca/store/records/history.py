"""The reducers' stored outputs, by area. Times are epoch milliseconds, and ranges half-open."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, cast

import msgspec
import numpy as np

from sensorpca.expectation.calendar import get_day_bounds
from sensorpca.monitor.drift.daily import Daily
from sensorpca.monitor.incidents import Event
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Block, Channels
from sensorpca.store.codec import decode, encode
from sensorpca.store.database import Database
from sensorpca.store.records.rows import (
    TABLE_NAMES,
    RowRecord,
    get_row_times,
    pack_record,
    select_rows,
    unpack_record,
)
from sensorpca.stream.readings import Readings
from sensorpca.stream.results import (
    Availability,
    Filled,
    Forecast,
    Hourly,
    Output,
    Results,
    concatenate_by_day,
)
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.durations import DAY
from sensorpca.util.errors import UserError
from sensorpca.util.timestamps import TimeShift, shift_timestamps

TimedTable = Literal["results", "hourly"]

_MAX_TIME = 2**63 - 1
_DAY_FILTER = f"WHERE area = ?1 AND start BETWEEN ?2 AND ?2 + {DAY - 1} ORDER BY start"


def get_inherited_key(area: str) -> str:
    """Return the key of the history that `area` got from a warm start. It is no valid area name."""
    return f"{area}/inherited"


class History:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._get_metadata = database.get
        # Caches, keyed by (table, area).
        self._channel_list_cache: dict[tuple[str, str], tuple[Channels, int]] = {}
        self._last_times: dict[tuple[str, str], int] = {}

    def add_output(self, area: str, output: Output) -> None:
        match output:
            case Results() | Filled() | Forecast():
                self._add_rows(area, output)
            case Availability(times=times):
                if (day := self._get_last_time(Availability, area) // DAY) < times[0] // DAY:
                    self._compact_availability(area, day * DAY)
                self._add_rows(area, output)
            case Basis(number=number, components=components):
                self._execute(
                    "INSERT INTO bases VALUES (?, ?, ?, ?, ?)",
                    (area, number, output.since, components, encode(output)),
                )
            case Hourly(start, channels, values):
                self._execute(
                    "INSERT INTO hourly VALUES (?, ?, ?, ?)",
                    (
                        area,
                        start,
                        self._get_channel_list_id("hourly", area, channels),
                        encode(values),
                    ),
                )
            case Daily(start=start):
                self._execute("REPLACE INTO daily VALUES (?, ?, ?)", (area, start, encode(output)))
            case Event(incident=incident, state=state, time=time):
                self._execute(
                    "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)",
                    (area, incident, state, time, encode(output)),
                )
                if state == "closed" and output.evidence.get("accepted"):
                    self.add_accepted_event(area, output)
            case TimeShift():
                self._shift_timestamps(area, output)
                self._last_times.clear()
                self._channel_list_cache.clear()

    def add_accepted_event(self, area: str, event: Event) -> None:
        row = area, event.time, encode(event)
        self._execute("INSERT INTO accepted VALUES (NULL, ?, ?, ?)", row)

    def add_readings(self, area: str, start: int, readings: Readings) -> bool:
        """Store the on-time readings of the intervals from `start`. False if already stored."""
        data = encode((readings.times, readings.columns, readings.values))
        row = area, start, self._get_channel_list_id("readings", area, readings.channels), data
        return self._execute("INSERT OR IGNORE INTO readings VALUES (?, ?, ?, ?)", row).rowcount > 0

    def load_readings(self, area: str, start: int, end: int) -> Iterator[Readings]:
        """Yield the stored on-time readings with times from `start` until `end`."""
        for channels, data in self._load_records("readings", area, start, end):
            times, columns, values = decode(data, tuple[IntArray, IntArray, FloatArray])
            rows = slice(*times.searchsorted([start, end]))
            yield Readings(times[rows], columns[rows], values[rows], channels)

    def load_filled_row(self, area: str, start: int) -> Filled:
        """Return the row of the interval at `start`, which has no channels if none is stored."""
        record = self.load_latest_record(Filled, area, start + 1)
        if record and (row := select_rows(record, get_row_times(record) == start)):
            return cast(Filled, row)
        return Filled(Block(np.array([start]), (), np.zeros((1, 0))), np.zeros((1, 0), bool))

    def replace_filled_row(self, area: str, row: Filled) -> None:
        """Store one interval's row, splitting the record that holds it."""
        start = row.block.times.item(0)
        if (record := self.load_latest_record(Filled, area, start + 1)) and get_row_times(record)[
            -1
        ] >= start:
            times = get_row_times(record)
            self._execute("DELETE FROM filled WHERE area = ? AND start = ?", (area, times.item(0)))
            for remainder in filter(
                None, (select_rows(record, times < start), select_rows(record, times > start))
            ):
                self._add_rows(area, remainder)
        self._add_rows(area, row)
        del self._last_times["filled", area], self._channel_list_cache["filled", area]

    def select_unstored(self, area: str, output: Output) -> Output | None:
        """Return the part of `output` that is not stored, or None. Reprocessing repeats outputs."""
        match output:
            case Results() | Filled() | Availability() | Forecast():
                is_new = get_row_times(output) > self._get_last_time(type(output), area)
                return output if is_new.all() else select_rows(output, is_new)
            case Basis(number=number):
                query, key = "FROM bases WHERE area = ? AND number >= ?", (number,)
            case Hourly(start=start):
                query, key = "FROM hourly WHERE area = ? AND start = ?", (start,)
            case Daily(start=start, coverage=coverage):
                # A clock correction can end a day twice. The record with more coverage wins.
                stored = self.load_daily(area, start, start + 1)
                return None if stored and stored[0].coverage >= coverage else output
            case Event(time=time):
                query = "SELECT data FROM events WHERE area = ? AND time = ?"
                concurrent_events = (
                    decode(data, Event) for (data,) in self._execute(query, (area, time))
                )
                return (
                    None
                    if any(_is_duplicate_event(output, event) for event in concurrent_events)
                    else output
                )
            case _:
                return output
        return None if self._execute(f"SELECT 1 {query}", (area, *key)).fetchone() else output

    def clear_area(self, area: str) -> None:
        """Delete the history of an area without intervals, so that it can adopt another model."""
        self._last_times.clear()
        for table in ("results", "bases", "events", "accepted"):
            self._execute(
                f"DELETE FROM {table} WHERE area IN (?, ?)", (area, get_inherited_key(area))
            )

    def iter_records[R: RowRecord](
        self, record_type: type[R], area: str, start: int = -_MAX_TIME, end: int = _MAX_TIME
    ) -> Iterator[R]:
        """Yield the records that may overlap `start` until `end`, untrimmed and in time order."""
        for channels, data in self._load_records(TABLE_NAMES[record_type], area, start, end):
            yield cast(R, unpack_record(record_type, channels, data))

    def _load_records(
        self, table: str, area: str, start: int, end: int
    ) -> Iterator[tuple[Channels, bytes]]:
        preceding_start = f"SELECT max(start) FROM {table} WHERE area = ?1 AND start <= ?2"
        query = (
            f"SELECT {'NULL' if table == 'results' else 'channel_list'}, data FROM {table}"
            f" WHERE area = ?1 AND start >= coalesce(({preceding_start}), -{_MAX_TIME})"
            " AND start < ?3 ORDER BY start"
        )
        load_channels = lru_cache(1)(self._load_channel_list)
        for list_id, data in self._execute(query, (area, start, end)):
            yield load_channels(list_id) if list_id else (), data

    def get_time_range(self, record_type: type[RowRecord], area: str) -> tuple[int, int] | None:
        """Return the times of the first and last row, or None if there is no row."""
        query = f"SELECT min(start) FROM {TABLE_NAMES[record_type]} WHERE area = ?"
        (first,) = self._execute(query, (area,)).fetchone()
        return None if first is None else (first, self._get_last_time(record_type, area))

    def load_latest_record[R: RowRecord](
        self, record_type: type[R], area: str, until: int = _MAX_TIME
    ) -> R | None:
        """Return the last record that starts before `until`."""
        return next(self.iter_records(record_type, area, until - 1, until), None)

    def list_channels(self, record_type: type[Filled | Forecast], area: str) -> Channels:
        """Return the sorted union of the channels of all records."""
        query = f"SELECT DISTINCT channel_list FROM {TABLE_NAMES[record_type]} WHERE area = ?"
        channel_lists = (
            self._load_channel_list(list_id) for (list_id,) in self._execute(query, (area,))
        )
        return tuple(sorted(set().union(*channel_lists)))

    def iter_results(self, area: str) -> Iterator[Results]:
        return self.iter_records(Results, area)

    def iter_filled(self, area: str) -> Iterator[Filled]:
        return self.iter_records(Filled, area)

    def count_records_by_day(
        self, area: str, table: TimedTable, start: int, end: int
    ) -> list[tuple[int, int]]:
        """Return (day start, record count) of each UTC day that may overlap `start` until `end`."""
        preceding_start = f"SELECT max(start) FROM {table} WHERE area = :area AND start <= :start"
        first = f"coalesce(({preceding_start}), :start) / {DAY} * {DAY}"
        query = (
            f"SELECT start / {DAY} * {DAY} AS day, count(*) FROM {table} WHERE area = :area"
            f" AND start >= {first} AND start < :end / {DAY} * {DAY} + {DAY} GROUP BY day"
        )
        return self._execute(query, {"area": area, "start": start, "end": end - 1}).fetchall()

    def load_day_results(self, area: str, day: int) -> list[Results]:
        rows = self._execute(f"SELECT data FROM results {_DAY_FILTER}", (area, day))
        return [decode(data, Results) for (data,) in rows]

    def load_day_hourly(self, area: str, day: int) -> list[Hourly]:
        query = "SELECT start, json, data FROM hourly JOIN channel_lists ON id = channel_list"
        rows = self._execute(f"{query} {_DAY_FILTER}", (area, day))
        return [
            Hourly(time, _parse_channel_list(names), decode(data, FloatArray))
            for time, names, data in rows
        ]

    def load_daily(self, area: str, start: int = 0, end: int = _MAX_TIME) -> list[Daily]:
        """Return the records of the local days that start from `start` until `end`, in order."""
        query = "SELECT data FROM daily WHERE area = ? AND start >= ? AND start < ? ORDER BY start"
        return [decode(data, Daily) for (data,) in self._execute(query, (area, start, end))]

    def load_latest_daily(self, area: str) -> Daily | None:
        query = "SELECT data FROM daily WHERE area = ? ORDER BY start DESC LIMIT 1"
        row = self._execute(query, (area,)).fetchone()
        return decode(row[0], Daily) if row else None

    def load_extent(self, area: str) -> tuple[int, IntArray] | None:
        """Return the first interval's start, and the interval starts of the last 8 records."""
        first_row = self._execute(
            "SELECT min(start) FROM results WHERE area = ?", (area,)
        ).fetchone()
        query = "SELECT data FROM results WHERE area = ? ORDER BY start DESC LIMIT 8"
        recent_times = [decode(data, Results).times for (data,) in self._execute(query, (area,))]
        return (first_row[0], np.concatenate(recent_times[::-1])) if recent_times else None

    def find_basis_at(self, area: str, time: int) -> Basis | None:
        query = "SELECT data FROM bases WHERE area = ? AND since <= ? ORDER BY number DESC LIMIT 1"
        row = self._execute(query, (area, time)).fetchone()
        return decode(row[0], Basis) if row else None

    def load_latest_basis(self, area: str) -> Basis | None:
        query = "SELECT data FROM bases WHERE area = ? ORDER BY number DESC LIMIT 1"
        row = self._execute(query, (area,)).fetchone()
        return decode(row[0], Basis) if row else None

    def load_basis(self, area: str, number: int) -> Basis:
        query = "SELECT data FROM bases WHERE area = ? AND number = ?"
        if row := self._execute(query, (area, number)).fetchone():
            return decode(row[0], Basis)
        raise UserError(f"the store no longer has basis {number} of the area {area}")

    def load_current_bases(self, area: str) -> list[Basis]:
        """Return the latest basis, or for a fit with classes one per class (with equal `since`)."""
        latest = "SELECT since FROM bases WHERE area = ?1 ORDER BY number DESC LIMIT 1"
        query = f"SELECT data FROM bases WHERE area = ?1 AND since = ({latest}) ORDER BY number"
        return [decode(data, Basis) for (data,) in self._execute(query, (area,))]

    def get_max_component_count(self, area: str) -> int:
        query = "SELECT max(components) FROM bases WHERE area = ?"
        return self._execute(query, (area,)).fetchone()[0] or 0

    def iter_events(self) -> Iterator[tuple[str, Event]]:
        rows = self._execute("SELECT area, data FROM events ORDER BY id")
        return ((area, decode(data, Event)) for area, data in rows)

    def load_accepted_events(self, area: str) -> list[Event]:
        """Return the events that closed an incident by accepting a new level as the baseline.

        They are exempt from retention and are copied at a warm start, since the level persists too.
        """
        query = "SELECT data FROM accepted WHERE area = ? ORDER BY id"
        return [decode(data, Event) for (data,) in self._execute(query, (area,))]

    def _add_rows(self, area: str, rows: RowRecord) -> None:
        table, times = TABLE_NAMES[type(rows)], get_row_times(rows)
        if isinstance(rows, Results):
            row = area, int(times[0]), encode(rows)
            self._execute("INSERT INTO results VALUES (?, ?, ?)", row)
        else:
            channels, data = pack_record(rows)
            self._execute(
                f"INSERT INTO {table} VALUES (?, ?, ?, ?)",
                (area, int(times[0]), self._get_channel_list_id(table, area, channels), data),
            )
        self._last_times[table, area] = int(times[-1])

    def _compact_availability(self, area: str, day: int) -> None:
        """Merge per-interval records into daily ones, which compress better and load faster."""
        (record_count,) = self._execute(
            f"SELECT count(*) FROM availability {_DAY_FILTER}", (area, day)
        ).fetchone()
        if record_count > 1:
            records = self.iter_records(Availability, area, day, day + DAY)
            merged_records = list(
                concatenate_by_day(record for record in records if record.times[0] >= day)
            )
            self._execute("DELETE FROM availability WHERE area = ? AND start >= ?", (area, day))
            for record in merged_records:
                self._add_rows(area, cast(Availability, record))

    def _shift_timestamps(self, area: str, shift: TimeShift) -> None:
        """Apply `shift`. The shifted rows replace the empty rows of the skipped time range."""
        execute = self._execute
        cutoff = shift.since + shift.offset
        for record_type, table in TABLE_NAMES.items():
            preceding_start = f"SELECT max(start) FROM {table} WHERE area = ?1 AND start <= ?2"
            first_start = f"coalesce(({preceding_start}), 0)"
            query = f"SELECT start FROM {table} WHERE area = ?1 AND start >= {first_start}"
            for (start,) in execute(f"{query} ORDER BY start", (area, cutoff)).fetchall():
                rows: RowRecord = next(self.iter_records(record_type, area, start, start + 1))
                execute(f"DELETE FROM {table} WHERE area = ? AND start = ?", (area, start))
                times = get_row_times(rows)
                for mask, offset in (times < cutoff, 0), (times >= shift.since, shift.offset):
                    if selected_rows := select_rows(rows, mask, offset):
                        self._add_rows(area, selected_rows)
        parameters = {"area": area, "cut": cutoff, "since": shift.since, "by": shift.offset}
        for table in ("readings", "late_readings"):
            execute(f"DELETE FROM {table} WHERE area = :area AND start >= :cut", parameters)
        execute(
            "DELETE FROM hourly WHERE area = :area AND start >= :cut AND start < :since", parameters
        )
        query = "SELECT start FROM hourly WHERE area = :area AND start >= :since ORDER BY start"
        for (start,) in execute(query, parameters).fetchall():
            statement = "UPDATE hourly SET start = ? WHERE area = ? AND start = ?"
            execute(statement, (start + shift.offset, area, start))
        self._shift_daily_records(area, shift)
        shifted_since = "iif(since >= :since, since + :by, :cut)"
        execute(
            f"UPDATE bases SET since = {shifted_since} WHERE area = :area AND since > :cut",
            parameters,
        )
        for table in ("events", "accepted"):
            query = f"SELECT id, data FROM {table} WHERE area = :area AND time > :cut"
            for event_id, data in execute(query, parameters).fetchall():
                event = shift_timestamps(decode(data, Event), shift)
                row = event.time, encode(event), event_id
                execute(f"UPDATE {table} SET time = ?, data = ? WHERE id = ?", row)

    def _shift_daily_records(self, area: str, shift: TimeShift) -> None:
        """Move each daily record to the local date of its shifted noon."""
        first_start = shift.since + shift.offset - DAY
        timezone = self._get_metadata("timezone", "UTC")
        days = self.load_daily(area, first_start)
        self._execute("DELETE FROM daily WHERE area = ? AND start >= ?", (area, first_start))
        for day in days:
            start, _ = get_day_bounds(shift.shift_time(day.start + DAY // 2), timezone)
            if shifted_day := self.select_unstored(area, msgspec.structs.replace(day, start=start)):
                self.add_output(area, shifted_day)

    def _get_last_time(self, record_type: type[RowRecord], area: str) -> int:
        if (TABLE_NAMES[record_type], area) in self._last_times:
            return self._last_times[TABLE_NAMES[record_type], area]
        latest = self.load_latest_record(record_type, area)
        return int(get_row_times(latest)[-1]) if latest else -1

    def _get_channel_list_id(self, table: str, area: str, channels: Channels) -> int:
        """Return the id of `channels`. Lists are stored once, being larger than a row's values."""
        if (cached := self._channel_list_cache.get((table, area))) and cached[0] == channels:
            return cached[1]
        parameters = (json.dumps(channels),)
        self._execute("INSERT OR IGNORE INTO channel_lists VALUES (NULL, ?)", parameters)
        (list_id,) = self._execute(
            "SELECT id FROM channel_lists WHERE json = ?", parameters
        ).fetchone()
        self._channel_list_cache[table, area] = channels, list_id
        return int(list_id)

    def _load_channel_list(self, list_id: int) -> Channels:
        query = "SELECT json FROM channel_lists WHERE id = ?"
        return _parse_channel_list(self._execute(query, (list_id,)).fetchone()[0])


def _is_duplicate_event(event: Event, other: Event) -> bool:
    """Compare two events of equal time. An incident opens and closes once, but updates repeat."""
    if event.state == "updated":
        return event == other
    return (event.incident, event.state) == (other.incident, other.state)


@lru_cache(maxsize=8)
def _parse_channel_list(channel_list: str) -> Channels:
    return tuple(json.loads(channel_list))
