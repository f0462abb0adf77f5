"""The priority order of incidents. It has no heavy imports, so that `status` starts quickly.

An incident is represented by the published JSON record of its latest event.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from sensorpca.util.durations import DAY

SEVERITIES = ("critical", "warning", "info")
# For these causes the fault is in the feed or the config; the channels are only the most affected.
_FEED_WIDE_CAUSES = ("late", "invalid", "cumulative")

IncidentRecord = dict[str, Any]


def sort_by_priority(records: Iterable[IncidentRecord], now: str | None) -> list[IncidentRecord]:
    """Sort with the highest priority first. `now` is the ISO time `until` of the area's summary."""
    time = parse_iso_milliseconds(now) if now else 0
    return sorted(records, key=lambda record: get_priority_key(record, time))


def get_priority_key(record: IncidentRecord, now: int) -> tuple[float, ...]:
    """Return the sort key: open first, then by severity, area-wide first, most vehicles first.

    Ties, as when the vehicle count is unknown, are broken by channel count × duration.
    """
    end = parse_iso_milliseconds(record["time"]) if record["state"] == "closed" else now
    return (
        record["state"] == "closed",
        SEVERITIES.index(record["severity"]),
        is_detector_fault(record),
        -(estimate_affected_vehicles(record, now) or 0),
        -max(len(record["channels"]), 1) * (end - parse_iso_milliseconds(record["since"])),
    )


def is_detector_fault(record: IncidentRecord) -> bool:
    """Whether the incident reports its channels as faulty."""
    is_local_feed = record["kind"] == "feed" and record["cause"] not in _FEED_WIDE_CAUSES
    return bool(record["channels"]) and (record["kind"] == "detector" or is_local_feed)


def estimate_affected_vehicles(record: IncidentRecord, now: int) -> float | None:
    """Return the vehicles miscounted since the onset, or None if unknown.

    An open incident is extrapolated to `now` (epoch milliseconds) at its daily rate.
    """
    evidence: dict[str, float] = record["evidence"]
    if "vehicles_affected" not in evidence:
        return None
    elapsed = (
        0 if record["state"] == "closed" else max(now - parse_iso_milliseconds(record["time"]), 0)
    )
    return evidence["vehicles_affected"] + evidence.get("vehicles_a_day", 0) * elapsed / DAY


def parse_iso_milliseconds(iso_time: str) -> int:
    return round(datetime.fromisoformat(iso_time).timestamp() * 1000)
