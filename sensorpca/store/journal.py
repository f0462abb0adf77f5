"""A daemon's persistent queues: received messages (journal) and unconfirmed ones (outbox)."""

from collections.abc import Iterator
from typing import NamedTuple

from sensorpca.store.codec import decode, encode
from sensorpca.store.database import Database
from sensorpca.stream.readings import Message


class JournalEntry(NamedTuple):
    """The messages of one read from the broker. An empty entry only advances the listening time."""

    id: int
    arrival_time: int  # wall clock, in epoch milliseconds
    listening_time: int  # cumulative milliseconds connected to the broker
    messages: list[Message]
    clock_step: int = 0  # milliseconds by which the wall clock was set forward just before


class Journal:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def append(
        self, arrival_time: int, listening_time: int, messages: list[Message], clock_step: int = 0
    ) -> int:
        row = (arrival_time, listening_time, encode(messages))
        entry_id = self._execute("INSERT INTO journal VALUES (NULL, ?, ?, ?)", row).lastrowid or 0
        if clock_step:
            self._execute("INSERT INTO clock_steps VALUES (?, ?)", (entry_id, clock_step))
        return entry_id

    def load_next_entry(self, entry_id: int) -> JournalEntry | None:
        query = (
            "SELECT id, arrival, listening, messages, coalesce(step, 0) FROM journal"
            " LEFT JOIN clock_steps ON entry = id WHERE id > ? ORDER BY id LIMIT 1"
        )
        if (row := self._execute(query, (entry_id,)).fetchone()) is None:
            return None
        next_id, arrival_time, listening_time, messages, clock_step = row
        return JournalEntry(
            next_id, arrival_time, listening_time, decode(messages, list[Message]), clock_step
        )

    def strip_large_payloads(self, entry: JournalEntry, max_bytes: int) -> JournalEntry:
        """Replace each payload larger than `max_bytes` by a placeholder, in the store too."""
        messages = [
            (
                topic,
                data if len(data) <= max_bytes else b"(%d bytes, too large)" % len(data),
                is_retained,
            )
            for topic, data, is_retained in entry.messages
        ]
        self._execute("UPDATE journal SET messages = ? WHERE id = ?", (encode(messages), entry.id))
        return entry._replace(messages=messages)

    def iter_entries(self) -> Iterator[JournalEntry]:
        entry = self.load_next_entry(0)
        while entry:
            yield entry
            entry = self.load_next_entry(entry.id)

    def get_last_position(self) -> tuple[int, int]:
        """Return the last entry's id and listening time, or (0, 0) if there is none."""
        query = "SELECT id, listening FROM journal ORDER BY id DESC LIMIT 1"
        return self._execute(query).fetchone() or (0, 0)


class Outbox:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def add(self, message: Message) -> None:
        self._execute("INSERT INTO outbox VALUES (NULL, ?, ?, ?)", message)

    def iter_after(self, message_id: int, limit: int) -> Iterator[tuple[int, Message]]:
        query = "SELECT * FROM outbox WHERE id > ? ORDER BY id LIMIT ?"
        for row_id, topic, payload, retain in self._execute(query, (message_id, limit)).fetchall():
            yield row_id, (topic, payload, bool(retain))

    def get_last_id(self) -> int:
        return self._execute("SELECT max(id) FROM outbox").fetchone()[0] or 0

    def remove(self, message_id: int) -> None:
        self._execute("DELETE FROM outbox WHERE id = ?", (message_id,))
