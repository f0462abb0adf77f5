"""Deletes expired data. SQLite reuses the freed pages, so the file stops growing."""

from typing import NamedTuple

import msgspec

from sensorpca.store.database import Database
from sensorpca.util.durations import DAY, Duration

_CHANNEL_TABLES = ("filled", "hourly", "availability", "forecasts", "readings")
# Retention of the readings that a channel value was combined from, for revision by late ones.
_READINGS_RETENTION = 7 * DAY


class RetentionSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Retention periods, measured back from an area's latest interval. None is unlimited."""

    journal: Duration | None = Duration(7 * DAY)
    filled: Duration | None = Duration(90 * DAY)
    forecasts: Duration | None = Duration(7 * DAY)
    history: Duration | None = Duration(400 * DAY)


class AreaProgress(NamedTuple):
    """An area's position in its feed."""

    end_time: int  # end of the last interval, in epoch milliseconds
    covered_duration: int  # total length of all processed intervals, in milliseconds


class _JournalMark(NamedTuple):
    """A journal position with both clocks at that point. Stored as a JSON array."""

    entry_id: int
    data_time: int  # 0 if no interval had ended
    listening_time: int


def prune_store(
    database: Database,
    settings: RetentionSettings,
    areas: dict[str, AreaProgress],
    entry_id: int,
    listening_time: int,
) -> None:
    """Delete expired data. `areas` is the progress at the checkpoint of entry `entry_id`."""
    end_times = _advance_end_times(database, areas)
    for area, end in end_times.items():
        for table, retention in ("filled", settings.filled), ("forecasts", settings.forecasts):
            if retention is not None:
                _delete_before(database, table, area, end - retention)
        if settings.history is not None:
            _prune_history(database, area, end - settings.history)
        _prune_readings(database, area, end - _READINGS_RETENTION)
    latest_end = max(end_times.values(), default=0)
    _prune_channel_lists(database, latest_end // DAY)
    if settings.journal is not None:
        _prune_journal(database, settings.journal, latest_end, entry_id, listening_time)


def _prune_readings(database: Database, area: str, cutoff: int) -> None:
    _delete_before(database, "readings", area, cutoff)
    database.execute("DELETE FROM late_readings WHERE area = ? AND received < ?", (area, cutoff))


def _prune_channel_lists(database: Database, day: int) -> None:
    """Delete the unreferenced lists once per `day`, since finding them scans every record."""
    if database.get("channel_lists_pruned_day") != day:
        used = " UNION ".join(f"SELECT channel_list FROM {table}" for table in _CHANNEL_TABLES)
        database.execute(f"DELETE FROM channel_lists WHERE id NOT IN ({used})")
        database.put("channel_lists_pruned_day", day)


def _advance_end_times(database: Database, areas: dict[str, AreaProgress]) -> dict[str, int]:
    """Return each area's end time, limited to advance twice as fast as its covered duration.

    A forward clock jump therefore cannot expire the whole history, while the limit still catches up
    after a real gap.
    """
    previous = database.get("retention_ends", {})
    end_times = {}
    for area, (end, covered) in areas.items():
        previous_end, previous_covered = previous.get(area) or (
            _get_first_start(database, area, end),
            0,
        )
        end_times[area] = min(end, previous_end + 2 * (covered - previous_covered))
    database.put(
        "retention_ends", {area: (end_times[area], areas[area].covered_duration) for area in areas}
    )
    return end_times


def _get_first_start(database: Database, area: str, default: int) -> int:
    query = "SELECT coalesce(min(start), ?) FROM results WHERE area = ?"
    return int(database.execute(query, (default, area)).fetchone()[0])


def _prune_journal(
    database: Database, retention: int, data_time: int, entry_id: int, listening_time: int
) -> None:
    """Delete entries once `data_time` or `listening_time` has advanced by `retention`."""
    marks = [
        _JournalMark(mark_id, mark_time, min(mark_listening_time, listening_time))
        for mark_id, mark_time, mark_listening_time in database.get("journal_marks", [])
    ]
    if (
        not marks
        or max(data_time - marks[-1].data_time, listening_time - marks[-1].listening_time)
        >= retention // 50
    ):
        marks.append(_JournalMark(entry_id, data_time, listening_time))

    def is_expired(mark: _JournalMark) -> bool:
        data_age = data_time - mark.data_time if mark.data_time else 0
        return max(data_age, listening_time - mark.listening_time) >= retention

    last_expired_id = max((mark.entry_id for mark in marks if is_expired(mark)), default=-1)
    # Retain the last entry, from which a restart reads the listening time.
    database.execute(
        "DELETE FROM journal WHERE id <= ? AND id < (SELECT max(id) FROM journal)",
        (last_expired_id,),
    )
    database.execute("DELETE FROM clock_steps WHERE entry <= ?", (last_expired_id,))
    database.put("journal_marks", [mark for mark in marks if mark.entry_id > last_expired_id])


def _prune_history(database: Database, area: str, cutoff: int) -> None:
    for table in ("results", "hourly", "daily", "availability"):
        _delete_before(database, table, area, cutoff)
    active_basis = "SELECT max(number) FROM bases WHERE area = :area AND since <= :cut"
    # An incident may reopen, so only its last event determines whether it has expired.
    last_event_ids = "SELECT max(id) FROM events WHERE area = :area GROUP BY incident"
    expired_incidents = (
        f"SELECT incident FROM events WHERE id IN ({last_event_ids})"
        " AND state = 'closed' AND time < :cut"
    )
    for statement in (
        f"DELETE FROM bases WHERE area = :area AND number < ({active_basis})",
        f"DELETE FROM events WHERE area = :area AND incident IN ({expired_incidents})",
    ):
        database.execute(statement, {"area": area, "cut": cutoff})


def _delete_before(database: Database, table: str, area: str, cutoff: int) -> None:
    # A record holds several intervals, so retain the one that may contain `cutoff`.
    preceding_start = f"SELECT max(start) FROM {table} WHERE area = :area AND start <= :cut"
    statement = f"DELETE FROM {table} WHERE area = :area AND start < ({preceding_start})"
    database.execute(statement, {"area": area, "cut": cutoff})
