"""The one incident lifecycle. Monitors report conditions, and the tracker turns them into events.

A monitor identifies each of its conditions by a *key* of its own choice. The tracker holds at most
one open incident for each key, and `_TRANSITIONS` says which events a report produces.
"""

import enum
import math
import zlib
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec.structs import replace

from sensorpca.pca.block import Channels
from sensorpca.util.timestamps import Timestamp

IncidentKind = Literal["feed", "detector", "traffic", "drift", "model"]
Severity = Literal["info", "warning", "critical"]  # only critical should wake anyone
EventState = Literal["open", "updated", "closed"]


class Event(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A change to an incident. An open incident is represented by its latest event."""

    incident: str = ""
    state: EventState = "open"
    kind: IncidentKind
    cause: str
    severity: Severity = "warning"
    since: Timestamp  # the onset
    time: Timestamp  # of detection
    channels: Channels = ()
    groups: tuple[str, ...] = ()
    evidence: dict[str, float] = {}
    message: str = ""


# What a monitor observes: an event whose `incident` and `state` the tracker has yet to set.
Condition = Event


class _Report(enum.Enum):
    UNCHANGED = enum.auto()
    CHANGED = enum.auto()
    CLEARED = enum.auto()


# The event to emit, by whether the key has an open incident and by what is reported.
_TRANSITIONS: dict[tuple[bool, _Report], EventState | None] = {
    (False, _Report.CHANGED): "open",
    (False, _Report.CLEARED): None,
    (True, _Report.UNCHANGED): None,
    (True, _Report.CHANGED): "updated",
    (True, _Report.CLEARED): "closed",
}
_INSTANT_KEY = "instant"


class IncidentTracker(msgspec.Struct, forbid_unknown_fields=True):
    open: dict[str, Event] = {}  # by key
    events: list[Event] = []  # emitted, and not yet popped
    key_count: int = 0

    def create_key(self) -> str:
        """A new key, for a monitor that has any number of conditions."""
        self.key_count += 1
        return f"condition {self.key_count}"

    def report_condition(self, key: str, condition: Condition, *, force: bool = False) -> None:
        """Report that `condition` holds.

        An open incident keeps its onset. It is updated only if the cause, severity or channels
        differ, or with `force`.
        """
        current = self.open.get(key)
        is_changed = force or current is None or _get_identity(current) != _get_identity(condition)
        self._apply_transition(key, _Report.CHANGED if is_changed else _Report.UNCHANGED, condition)

    def clear_condition(
        self, key: str, time: int, message: str, evidence: dict[str, float] | None = None
    ) -> None:
        """Report that the condition of `key` does not hold. `evidence` extends the incident's."""
        condition = self.open.get(key)
        if condition:
            evidence = condition.evidence | (evidence or {})
            condition = replace(condition, time=time, message=message, evidence=evidence)
        self._apply_transition(key, _Report.CLEARED, condition)

    def report_instant(self, condition: Condition, closing_message: str | None = None) -> None:
        """Report an occurrence without duration: its incident opens and closes at once."""
        self.report_condition(_INSTANT_KEY, condition)
        self.clear_condition(_INSTANT_KEY, condition.time, closing_message or condition.message)

    def repeat_open_events(self) -> None:
        """Replace the pending events by an `open` for each open incident, for a new history."""
        self.events = [replace(event, state="open") for event in self.open.values()]

    def pop_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def _apply_transition(self, key: str, report: _Report, condition: Condition | None) -> None:
        current = self.open.get(key)
        state = _TRANSITIONS[current is not None, report]
        if state is None:
            return
        assert condition is not None
        event = replace(
            condition,
            incident=current.incident if current else self._create_incident_id(condition),
            state=state,
            since=(current or condition).since,
            evidence=_round_evidence(condition.evidence),
        )
        self.events.append(event)
        self.open[key] = event
        if state == "closed":
            del self.open[key]

    def _create_incident_id(self, condition: Condition) -> str:
        """The id depends on the data alone, so every run gives the same."""
        timestamp = datetime.fromtimestamp(condition.time // 1000, UTC).strftime("%Y%m%d-%H%M%S")
        checksum = zlib.crc32(repr((condition.cause, condition.channels)).encode())
        open_ids = {event.incident for event in self.open.values()}
        while (incident_id := f"{condition.kind}-{timestamp}-{checksum % 16**4:04x}") in open_ids:
            checksum += 1
        return incident_id


def _get_identity(event: Event) -> tuple[str, Severity, Channels]:
    return event.cause, event.severity, event.channels


def _round_evidence(evidence: dict[str, float]) -> dict[str, float]:
    """Keep the finite values, at four significant digits so that rounding errors do not show."""
    return {
        name: float(f"{round(value, 9):.4g}")
        for name, value in evidence.items()
        if math.isfinite(value)
    }
