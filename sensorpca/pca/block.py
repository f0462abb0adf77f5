from collections.abc import Sequence
from functools import lru_cache

import msgspec
import numpy as np

from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.timestamps import TimestampArray

Channels = tuple[str, ...]


class Block(msgspec.Struct, frozen=True):
    """One row per interval, in time order. NaN marks a missing or unusable value."""

    times: TimestampArray  # (intervals,)
    channels: Channels
    values: FloatArray  # (intervals, channels)

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: slice | IntArray) -> Block:
        return Block(self.times[rows], self.channels, self.values[rows])

    def select_channels(self, channels: Channels) -> FloatArray:
        """Return the values of `channels` in that order, with NaN for those not in the block."""
        return reindex_columns(self.values, self.channels, channels)


def concatenate_blocks(blocks: Sequence[Block], channels: Channels) -> Block:
    times = np.concatenate([block.times for block in blocks])
    return Block(
        times, channels, np.concatenate([block.select_channels(channels) for block in blocks])
    )


def reindex_columns(
    values: FloatArray,
    source_channels: Channels,
    target_channels: Channels,
    fill_value: float = np.nan,
) -> FloatArray:
    """Reindex the last axis from `source_channels` to `target_channels`.

    Channels that are not in the source get `fill_value`. May return `values` itself, not a copy.
    """
    if source_channels is target_channels or source_channels == target_channels:
        return values
    if not source_channels:
        return np.full((*values.shape[:-1], len(target_channels)), fill_value, dtype=float)
    indices = get_column_indices(source_channels, target_channels)
    result = values.take(indices, axis=-1)
    result[..., indices < 0] = fill_value
    return result


@lru_cache(maxsize=32)
def get_column_indices(source_channels: Channels, target_channels: Channels) -> IntArray:
    """Return the index of each target channel in `source_channels`, or −1. The array is cached."""
    index_by_channel = {channel: column for column, channel in enumerate(source_channels)}
    return np.array(
        [index_by_channel.get(channel, -1) for channel in target_channels], dtype=np.int64
    )
