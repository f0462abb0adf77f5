"""Reads a daemon's health record, by which other processes check that it is working."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from sensorpca.store.database import Database

_HEARTBEAT_TIMEOUT_SECONDS = 30


class FeedStatus(NamedTuple):
    """The arrival status of an area's readings. Times are in milliseconds."""

    last_arrival_time: int  # the arrival time of the last accepted reading, or 0
    max_gap: int  # a longer gap means that the next reading is overdue
    is_live: bool  # the readings' timestamps keep up with the server's clock
    is_gap_expected: bool = False  # the feed is usually off now, or under planned work


class Problem(NamedTuple):
    """A failed health check. Stored as the JSON array [text, area]."""

    text: str  # for display only
    area: str | None = None  # None if it concerns the whole daemon


def get_wall_time() -> int:
    """Return the milliseconds since the Unix epoch."""
    return round(time.time() * 1000)


def check_health(database: Database, now: int, area: str | None = None) -> list[str]:
    """Return the texts of the daemon's problems at `now`; none for a batch run's store.

    If `area` is given, the problems of other areas are omitted.
    """
    health = database.get("health")
    if health is None:
        return []
    if (age_seconds := (now - health["time"]) // 1000) > _HEARTBEAT_TIMEOUT_SECONDS:
        return [
            f"The daemon has not reported for {age_seconds} s: it is stopped, stuck or out of disk."
        ]
    return [
        problem.text
        for problem in load_problems(database)
        if not area or problem.area in (None, area)
    ]


def load_problems(database: Database) -> list[Problem]:
    """Return the problems in the health record, regardless of its age."""
    health = database.get("health", {})
    return [
        _parse_legacy_problem(stored, health.get("feeds", ()))
        if isinstance(stored, str)
        else Problem(*stored)
        for stored in health.get("problems", ())
    ]


def _parse_legacy_problem(text: str, areas: Iterable[str]) -> Problem:
    """Convert a problem stored by version 0.2.0, which has the area only in its text."""
    area = next((name for name in areas if text.startswith(f"The area {name} ")), None)
    return Problem(text, area)


def load_feed_statuses(database: Database) -> dict[str, FeedStatus]:
    """Return the feed status by area; empty for a batch run's store."""
    stored = database.get("health", {}).get("feeds", {})
    return {area: FeedStatus(*fields) for area, fields in stored.items()}
