"""The learned state as MessagePack. Large arrays are stored out of band, to avoid copies."""

import sqlite3
import zlib

from sensorpca.store.codec import decode_plain, encode_with_buffers, from_plain
from sensorpca.store.database import FORMAT_VERSION, Database
from sensorpca.store.migrations import migrate_checkpoint
from sensorpca.store.migrations.plain_checkpoint import PlainCheckpoint
from sensorpca.stream.reducer import Reducer

# SQLite limits a blob to 1 GB, which the moments exceed at about 11,000 channels.
_MAX_PART_BYTES = 1 << 24


def save_checkpoint(database: Database, state: object) -> None:
    """Write `state` and FORMAT_VERSION in one transaction, so that a migration is atomic."""
    buffers: list[memoryview] = []
    document = encode_with_buffers(state, buffers)
    database.execute("DELETE FROM checkpoint")
    checksum = 0
    for buffer_index, data in enumerate([memoryview(document), *buffers]):
        for start in range(0, len(data), _MAX_PART_BYTES):
            part = data[start : start + _MAX_PART_BYTES]
            checksum = zlib.crc32(part, checksum)
            database.execute("INSERT INTO checkpoint VALUES (NULL, ?, ?)", (buffer_index, part))
    database.put("checkpoint_crc", checksum)
    if database.format_version != FORMAT_VERSION:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def load_checkpoint[T](database: Database, state_type: type[T]) -> T | None:
    tree, _, buffers = _load_plain_checkpoint(database)
    return from_plain(tree, buffers, state_type) if tree else None


def load_reducers(database: Database) -> dict[str, Reducer]:
    """Load each area's reducer from the last checkpoint of a daemon, a replay or a fit."""
    checkpoint = _load_plain_checkpoint(database)
    return from_plain(checkpoint.reducers, checkpoint.large_buffers, dict[str, Reducer])


def _load_plain_checkpoint(database: Database) -> PlainCheckpoint:
    """Load the checkpoint as plain data. An older format is migrated in memory only."""
    buffers_by_index: dict[int, bytearray] = {}
    checksum = 0
    for buffer_index, part in database.execute("SELECT piece, data FROM checkpoint ORDER BY part"):
        buffers_by_index.setdefault(buffer_index, bytearray()).extend(part)
        checksum = zlib.crc32(part, checksum)
    if checksum != database.get("checkpoint_crc", 0):
        raise sqlite3.DatabaseError("the checkpoint does not match its checksum")
    if not buffers_by_index:
        return PlainCheckpoint({}, database.get("owner"), [])
    document, *buffers = buffers_by_index.values()
    checkpoint = PlainCheckpoint(decode_plain(document), database.get("owner"), buffers)
    migrate_checkpoint(checkpoint, database.format_version)
    return checkpoint
