"""Renames channels in the learned state and in the stored history."""

import json
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sensorpca.monitor.incidents import Event
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Block, Channels, get_column_indices
from sensorpca.store.codec import decode, encode
from sensorpca.store.database import Database
from sensorpca.store.records.history import get_inherited_key
from sensorpca.store.records.rows import TABLE_NAMES, pack_record, unpack_record
from sensorpca.stream.results import Availability, Filled, Forecast, Hourly, Results
from sensorpca.util.arrays import BoolArray, FloatArray

NameMapping = dict[str, str]  # old name to new name

# Record types by table, for the tables with a column per channel.
_CHANNEL_TABLES = {
    table: record_type for record_type, table in TABLE_NAMES.items() if record_type is not Results
} | {"hourly": Hourly}


def replace_names(value: Any, names: NameMapping) -> Any:
    """Return a copy of `value` with `names` applied to every nested string. Arrays are shared."""
    match value:
        case str():
            return names.get(value, value)
        case msgspec.Struct():
            return msgspec.structs.replace(
                value,
                **{
                    key: replace_names(getattr(value, key), names)
                    for key in value.__struct_fields__
                },
            )
        case dict():
            return {
                replace_names(key, names): replace_names(entry, names)
                for key, entry in value.items()
            }
        case tuple() | list() | set() | frozenset():
            constructor = getattr(value, "_make", type(value))  # named tuples need `_make`
            return constructor(replace_names(entry, names) for entry in value)
    return value


def rename_history(database: Database, area: str, names: NameMapping) -> None:
    """Apply `names` to an area's history. If a record has both names, the old fills gaps."""
    execute = database.execute
    for table in _CHANNEL_TABLES:
        used_lists = f"SELECT channel_list FROM {table} WHERE area = ?"
        query = f"SELECT id, json FROM channel_lists WHERE id IN ({used_lists})"
        for list_id, channels in execute(query, (area,)).fetchall():
            _rename_columns(database, table, area, list_id, tuple(json.loads(channels)), names)
    for table, record_type in (("bases", Basis), ("events", Event), ("accepted", Event)):
        query = f"SELECT rowid FROM {table} WHERE area IN (?, ?)"
        for (row_id,) in execute(query, (area, get_inherited_key(area))).fetchall():
            (data,) = execute(f"SELECT data FROM {table} WHERE rowid = ?", (row_id,)).fetchone()
            stored: Any = decode(data, record_type)
            channels = _rename_unique(stored.channels, names)
            # A basis with both names is left unchanged, since it needs one name per row.
            can_rename = record_type is Event or len(channels) == len(stored.channels)
            if can_rename and channels != stored.channels:
                data = encode(msgspec.structs.replace(stored, channels=channels))
                execute(f"UPDATE {table} SET data = ? WHERE rowid = ?", (data, row_id))
    acks = database.get("acks", {})
    for ack in acks.values():
        if ack["area"] == area:
            ack["channels"] = _rename_unique(ack["channels"], names)
    database.put("acks", acks)


def _rename_unique(channels: tuple[str, ...], names: NameMapping) -> tuple[str, ...]:
    return tuple(dict.fromkeys(replace_names(channels, names)))


def _rename_columns(
    database: Database, table: str, area: str, list_id: int, channels: Channels, names: NameMapping
) -> None:
    """Rename the columns of the records of `area` that use the channel list `list_id`."""
    if names.keys().isdisjoint(channels):
        return
    execute = database.execute
    where = "WHERE area = ? AND channel_list = ?"
    merged = _rename_unique(channels, names)
    if len(merged) < len(channels):
        for (row_id,) in execute(f"SELECT rowid FROM {table} {where}", (area, list_id)).fetchall():
            (data,) = execute(f"SELECT data FROM {table} WHERE rowid = ?", (row_id,)).fetchone()
            data = _merge_record_columns(_CHANNEL_TABLES[table], data, channels, names)
            execute(f"UPDATE {table} SET data = ? WHERE rowid = ?", (data, row_id))
    channels_json = json.dumps(merged)
    execute("INSERT OR IGNORE INTO channel_lists VALUES (NULL, ?)", (channels_json,))
    id_query = "SELECT id FROM channel_lists WHERE json = ?"
    execute(
        f"UPDATE {table} SET channel_list = ({id_query}) {where}", (channels_json, area, list_id)
    )


def _merge_record_columns(
    record_type: type, data: bytes, channels: Channels, names: NameMapping
) -> bytes:
    """Re-encode a record with one column per new name. Its channel list is stored separately."""
    merged = _rename_unique(channels, names)
    old_names = {new_name: old_name for old_name, new_name in names.items()}
    new_indices = get_column_indices(channels, merged)
    old_indices = get_column_indices(channels, replace_names(merged, old_names))
    new_indices, old_indices = (
        np.where(new_indices < 0, old_indices, new_indices),
        np.where(old_indices < 0, new_indices, old_indices),
    )

    def merge_columns(table: NDArray[Any], gap_mask: BoolArray) -> NDArray[Any]:
        return np.where(
            gap_mask[..., new_indices], table[..., old_indices], table[..., new_indices]
        )

    if record_type is Hourly:
        hourly_values = decode(data, FloatArray)
        return encode(merge_columns(hourly_values, np.isnan(hourly_values[0])))
    match rows := unpack_record(record_type, channels, data):
        case Filled(Block(times, _, values), estimated):
            gaps = np.isnan(values)
            rows = Filled(
                Block(times, merged, merge_columns(values, gaps)), merge_columns(estimated, gaps)
            )
        case Availability(times, _, read, trusted):
            rows = Availability(
                times, merged, merge_columns(read, ~read), merge_columns(trusted, ~read)
            )
        case Forecast(values=values):
            rows = msgspec.structs.replace(rows, values=merge_columns(values, np.isnan(values)))
        case _:
            raise NotImplementedError(record_type)
    return pack_record(rows)[1]
