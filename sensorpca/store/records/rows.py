"""Serialisation of the outputs that have a row per interval. A record holds one or more rows."""

import zlib

import numpy as np
from msgspec.structs import replace

from sensorpca.pca.block import Block, Channels
from sensorpca.store.codec import decode, encode
from sensorpca.stream.results import ROW_FIELDS, Availability, Filled, Forecast, Results
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray

RowRecord = Results | Filled | Availability | Forecast

TABLE_NAMES: dict[type, str] = {
    Results: "results",
    Filled: "filled",
    Availability: "availability",
    Forecast: "forecasts",
}


def get_row_times(rows: RowRecord) -> IntArray:
    return rows.block.times if isinstance(rows, Filled) else rows.times


def select_rows(rows: RowRecord, mask: BoolArray, offset: int = 0) -> RowRecord | None:
    """Return the rows in `mask` (shape (row_count,)) shifted by `offset` ms, or None if none."""
    if not mask.any():
        return None
    times = get_row_times(rows)[mask] + offset
    if isinstance(rows, Filled):
        block = Block(times, rows.block.channels, rows.block.values[mask])
        return Filled(block, rows.estimated[mask])
    fields = {name: getattr(rows, name)[mask] for name in ROW_FIELDS[type(rows)]}
    return replace(rows, **fields | {"times": times})


def pack_record(rows: Filled | Availability | Forecast) -> tuple[Channels, bytes]:
    """Return the channels and the encoded rest. Channel lists are large, and stored separately."""
    match rows:
        case Filled(block, estimated):
            return block.channels, encode((block.times, block.values, estimated))
        case Availability(times, channels, read, trusted):
            return channels, zlib.compress(encode((times, np.packbits([read, trusted]))), 1)
        case Forecast(channels=channels):
            return channels, encode(replace(rows, channels=()))


def unpack_record(record_type: type, channels: Channels, data: bytes) -> RowRecord:
    if record_type is Filled:
        times, values, estimated = decode(data, tuple[IntArray, FloatArray, BoolArray])
        return Filled(Block(times, channels, values), estimated)
    if record_type is Availability:
        times, bits = decode(zlib.decompress(data), tuple[IntArray, IntArray])
        shape = 2, len(times), len(channels)
        read, trusted = np.unpackbits(bits.view("u1"), count=np.prod(shape)).reshape(shape) > 0
        return Availability(times, channels, read, trusted)
    if record_type is Forecast:
        return replace(decode(data, Forecast), channels=channels)
    return decode(data, Results)
