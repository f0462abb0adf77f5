"""The notification queue. It has one row per incident, which bounds its size.

An incident is *raised* when it first becomes a warning, and again when it becomes critical. Raising
and closing each take the next sequence number, so a recipient's position is one number.
"""

import json
from typing import NamedTuple

from sensorpca.store.acks import Record
from sensorpca.store.database import Database
from sensorpca.stream.incident_ranking import get_priority_key
from sensorpca.util.durations import WEEK

_RETENTION = WEEK  # after the incident has closed


class Notice(NamedTuple):
    record: Record  # the last event while the incident was open
    closing_record: Record | None
    is_new: bool  # raised after the recipient's position


class NoticeQueue:
    def __init__(self, database: Database) -> None:
        self._database, self._execute = database, database.execute

    def record_event(self, record: Record, now: int) -> None:
        """Update the queue with the event `record`. Idempotent."""
        incident_id = record["incident"]
        is_critical = record["severity"] == "critical"
        query = "SELECT is_critical, ended, record FROM notices WHERE incident = ?"
        was_critical, closing_number, stored_json = self._execute(
            query, (incident_id,)
        ).fetchone() or (0, 0, None)
        record_json = json.dumps(record)
        if closing_number or record_json == stored_json:
            return
        if "acknowledged" in record:
            self._remove_incident(incident_id)  # it is raised again if the acknowledgement expires
        elif record["state"] == "closed":
            statement = "UPDATE notices SET ended = ?, ended_at = ?, ending = ? WHERE incident = ?"
            if stored_json:
                self._execute(
                    statement, (self._allocate_sequence_number(), now, record_json, incident_id)
                )
                self._execute("DELETE FROM notices WHERE ended_at < ?", (now - _RETENTION,))
        elif is_critical > was_critical or (not stored_json and record["severity"] == "warning"):
            row = incident_id, is_critical, self._allocate_sequence_number(), record_json
            self._execute("REPLACE INTO notices VALUES (?, ?, ?, 0, NULL, ?, NULL)", row)
        elif stored_json:
            self._execute(
                "UPDATE notices SET record = ? WHERE incident = ?", (record_json, incident_id)
            )

    def sync_open_incidents(self, open_records: list[Record], now: int) -> None:
        """Apply changes without an event: acknowledgements, and incidents that predate `notify`."""
        queued_ids = {
            incident_id
            for (incident_id,) in self._execute("SELECT incident FROM notices WHERE NOT ended")
        }
        for incident_id in queued_ids - {record["incident"] for record in open_records}:
            self._remove_incident(incident_id)
        for record in open_records:
            if record["incident"] in queued_ids or "acknowledged" not in record:
                self.record_event(record, now)

    @property
    def last_sequence_number(self) -> int:
        return int(self._database.get("last_notice", 0))

    def get_last_critical_number(self) -> int:
        query = "SELECT max(max(raised, ended)) FROM notices WHERE is_critical"
        return self._execute(query).fetchone()[0] or 0

    def list_undelivered(
        self, delivered_number: int, now: int, only_critical: bool
    ) -> list[Notice]:
        """Return the notices with a sequence number above `delivered_number`, sorted by rank."""
        query = (
            "SELECT record, ending, raised > ?1 FROM notices"
            " WHERE max(raised, ended) > ?1 AND is_critical >= ?2 ORDER BY raised"
        )
        notices = (
            Notice(json.loads(record), closing_json and json.loads(closing_json), bool(is_new))
            for record, closing_json, is_new in self._execute(
                query, (delivered_number, only_critical)
            )
        )
        return sorted(
            notices,
            key=lambda notice: get_priority_key(notice.closing_record or notice.record, now),
        )

    def _allocate_sequence_number(self) -> int:
        self._database.put("last_notice", number := self.last_sequence_number + 1)
        return number

    def _remove_incident(self, incident_id: str) -> None:
        self._execute("DELETE FROM notices WHERE incident = ?", (incident_id,))
