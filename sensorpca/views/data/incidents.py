"""The state of an incident, derived from its events up to a cutoff time."""

from collections.abc import Iterable
from typing import NamedTuple

from sensorpca.monitor.incidents import Event
from sensorpca.stream.incident_ranking import (
    SEVERITIES,
    estimate_affected_vehicles,
    get_priority_key,
)
from sensorpca.stream.records import Record, build_event_record
from sensorpca.util.durations import HOUR


class IncidentView(NamedTuple):
    id: str  # as published, with the area's prefix
    events: list[Event]
    cutoff_time: int  # an open incident is known to last until this time
    acknowledgement: Record | None = None

    @property
    def last_event(self) -> Event:
        return self.events[-1]

    @property
    def is_open(self) -> bool:
        return self.last_event.state != "closed"

    @property
    def last_open_event(self) -> Event:
        """The last event that describes the problem. A closing event describes the recovery."""
        open_events = (event for event in self.events[::-1] if event.state != "closed")
        return next(open_events, self.last_event)

    @property
    def severity(self) -> str:
        """The current severity while open, and the highest of all events once closed."""
        if self.acknowledgement:
            return "info"
        if self.is_open:
            return self.last_event.severity
        return get_max_severity(event.severity for event in self.events)

    @property
    def is_informational(self) -> bool:
        """Whether no event required action, as with a jam or an unconfirmed fault."""
        return all(event.severity == "info" for event in self.events)

    @property
    def since(self) -> int:
        return self.last_event.since

    @property
    def until(self) -> int:
        """When the problem ended. The incident closes later, once the recovery is confirmed."""
        if self.is_open:
            return max(self.cutoff_time, self.last_event.time)
        if (duration_hours := self.last_event.evidence.get("lasted")) is None:
            return self.last_event.time
        return min(self.since + round(duration_hours * HOUR), self.last_event.time)

    @property
    def evidence(self) -> dict[str, float]:
        """The last event's evidence, with `vehicles_affected` extrapolated to `cutoff_time`.

        The key `lasted` is omitted, since `until` gives the duration.
        """
        values = {key: value for key, value in self.last_event.evidence.items() if key != "lasted"}
        vehicles = estimate_affected_vehicles(
            build_event_record("", self.last_event, "UTC"), self.cutoff_time
        )
        return values if vehicles is None else values | {"vehicles_affected": round(vehicles)}


def get_max_severity(severities: Iterable[str]) -> str:
    return min(severities, key=SEVERITIES.index, default="info")


def sort_by_priority(incidents: Iterable[IncidentView]) -> list[IncidentView]:
    """Sort the most severe first, open or not: a period's most severe incident may be closed."""

    def get_sort_key(incident: IncidentView) -> tuple[float, ...]:
        record = build_event_record("", incident.last_event, "UTC") | {
            "severity": incident.severity
        }
        return get_priority_key(record, incident.cutoff_time)[
            1:
        ]  # without the leading open/closed flag

    return sorted(incidents, key=get_sort_key)
