"""Writes outputs to the outbox and events to the log, except updates of acknowledged incidents."""

import logging

import msgspec

from sensorpca.config.schema import Config
from sensorpca.store.acks import apply_acks, list_open_incidents
from sensorpca.store.database import Database
from sensorpca.store.journal import Outbox
from sensorpca.stream.incident_ranking import is_detector_fault
from sensorpca.stream.records import Record, iter_records
from sensorpca.stream.results import Filled, Output

log = logging.getLogger(__name__)

_MAX_PAYLOAD_BYTES = 999_000_000  # SQLite's row size limit is 1 GB
_LOG_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "critical": logging.ERROR}


class EventPublisher:
    def __init__(self, config: Config, database: Database) -> None:
        self._config = config
        self._database = database
        self._outbox = Outbox(database)
        # By open incident: its last log level and faulty channels, to detect an escalation.
        self._incident_states = {
            record["incident"]: _get_incident_state(record)
            for record in list_open_incidents(database.get("summary"))
        }

    def publish_output(self, area: str, output: Output, now: int) -> None:
        if self._config.mqtt.publish_filled or not isinstance(output, Filled):
            for subtopic, record in iter_records(area, output, self._config.timezone):
                if subtopic == "events":
                    self._publish_event(record, now)
                else:
                    self._enqueue_record(subtopic, record)

    def expire_acks(self, summary: Record, now: int) -> None:
        """Delete expired acknowledgements, and republish their incidents that are still open."""
        if any(ack["until"] <= now for ack in self._database.get("acks", {}).values()):
            self._database.put("acks_checked", now)  # acquires the write lock before rereading
            acks = self._database.get("acks")
            unexpired_acks = {name: ack for name, ack in acks.items() if ack["until"] > now}
            self._database.put("acks", unexpired_acks)
            for record in list_open_incidents(summary):
                if apply_acks(record, acks, 0) is not record:
                    self._incident_states.pop(record["incident"], None)
                    self._publish_event(record | {"state": "updated"}, now)

    def _publish_event(self, record: Record, now: int) -> None:
        record = apply_acks(record, self._database.get("acks", {}), now)
        level = self._update_log_level(record)
        if not ("acknowledged" in record and record["state"] == "updated"):
            log.log(level, "%s %s: %s", record["incident"], record["state"], record["message"])
            self._enqueue_record("events", record)

    def _update_log_level(self, record: Record) -> int:
        """Return the severity's log level if the incident is new or has escalated, else INFO."""
        previous_level, previous_channels = self._incident_states.pop(
            record["incident"], (0, set())
        )
        if record["state"] == "closed":
            return logging.INFO
        level, channels = self._incident_states[record["incident"]] = _get_incident_state(record)
        has_escalated = (
            record["state"] == "open" or level > previous_level or channels - previous_channels
        )
        return level if has_escalated else logging.INFO

    def _enqueue_record(self, subtopic: str, record: Record) -> None:
        topic = f"{self._config.mqtt.publish}/{record['area']}/{subtopic}"
        if len(payload := msgspec.json.encode(record)) <= _MAX_PAYLOAD_BYTES:
            self._outbox.add((topic, payload, subtopic == "basis"))
        else:
            log.warning("%d bytes are too many to publish to %s; use `export`", len(payload), topic)


def _get_incident_state(record: Record) -> tuple[int, set[str]]:
    """Return the log level of an incident's severity, and the channels it reports as faulty."""
    faulty_channels = record["channels"] if is_detector_fault(record) else ()
    return _LOG_LEVELS[record["severity"]], set(faulty_channels)
