"""Formats open incidents as terminal text."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sensorpca.stream.incident_ranking import (
    SEVERITIES,
    IncidentRecord,
    estimate_affected_vehicles,
    get_priority_key,
    parse_iso_milliseconds,
)
from sensorpca.util.channels import split_channel
from sensorpca.util.text import format_list

if TYPE_CHECKING:
    from sensorpca.util.register import Register


def format_incident_counts(records: list[IncidentRecord]) -> str:
    """Summarise incident records by severity.

    >>> format_incident_counts([{"severity": name} for name in ("info", "warning", "info")])
    '3 open incidents (1 warning, 2 info)'
    """
    counts = Counter(record["severity"] for record in records)
    parts = ", ".join(f"{counts[name]} {name}" for name in SEVERITIES if counts[name])
    return f"{len(records)} open incident{'s' * (len(records) > 1)} ({parts})"


def format_open_incidents(summary: IncidentRecord, registers: dict[str, Register]) -> Iterator[str]:
    """Yield the lines for the open incidents of all areas, in priority order.

    Informational incidents come last, one line each, unless they are acknowledged.
    """
    incidents = [
        (record, parse_iso_milliseconds(area["until"]) if area["until"] else 0)
        for area in summary["areas"].values()
        for record in area.get("incidents", ())
    ]
    info_lines = []
    for record, area_time in sorted(incidents, key=lambda pair: get_priority_key(*pair)):
        heading = f"{record['incident']}  {record['severity']} since {record['since']}"
        message = record["message"] + _format_location_suffix(record, registers[record["area"]])
        ack = record.get("acknowledged")
        if record["severity"] == "info" and not ack:
            info_lines.append(f"{heading}  {message}")
            continue
        vehicles = estimate_affected_vehicles(record, area_time)
        yield f"\n{heading}" + (f", {vehicles:,.0f} vehicles affected" if vehicles else "")
        yield f"  {message}"
        if ack:
            yield f"  Acknowledged until {ack['until']}. {ack['note']}"
    if info_lines:
        yield "\nFor information:"
        yield from info_lines


def _format_location_suffix(record: IncidentRecord, register: Register) -> str:
    """Return " At <detector names>." if the message has none, as when it predates the register."""
    detectors = (split_channel(channel)[0] for channel in record["channels"])
    labels = [
        register.format_label(detector) for detector in detectors if register.get_name(detector)
    ]
    if not labels or any(name in record["message"] for name in (*labels, *record["groups"])):
        return ""
    return f" At {format_list(labels)}."
