"""An out-of-core table: a list of time partitions that any process can load."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol, Self

import msgspec
import numpy as np

from sensorpca.pca.block import Block, Channels, concatenate_blocks
from sensorpca.stream.records import format_iso_time
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.errors import UserError
from sensorpca.util.executors import Executor, execute_locally

PARTITION_CELL_COUNT = 1 << 20  # the target size of a partition, in rows × channels
_MAX_TIME = 1 << 62


class Mergeable(Protocol):
    def merge(self, other: Self) -> None: ...


class Partition(msgspec.Struct, frozen=True):
    """A lazily loaded block. All its rows lie between `first_time` and `last_time`, inclusive."""

    load: Callable[[], Block]
    first_time: int
    last_time: int


class Table(msgspec.Struct, frozen=True):
    """Partitions in time order. Times are epoch milliseconds, or row numbers from 1.

    A loaded block may have more columns than `channels`, so select its columns by name.
    """

    channels: Channels
    partitions: list[Partition]
    step: int  # the time from one row to the next
    timezone: str | None  # None if the times are row numbers
    # The categories of each text column. Blocks hold indices into them.
    categories: dict[str, tuple[str, ...]] = {}
    executor: Executor = execute_locally
    impossible_counts: dict[
        str, int
    ] = {}  # by channel, the count of readings dropped as impossible

    @classmethod
    def from_block(cls, block: Block, step: int = 1, timezone: str | None = None) -> Table:
        partitions = []
        for row_slice in split_rows(len(block), len(block.channels)):
            chunk = block[row_slice]
            load = partial(Block, chunk.times, chunk.channels, chunk.values)
            partitions.append(Partition(load, int(chunk.times[0]), int(chunk.times[-1])))
        return cls(block.channels, partitions, step, timezone)

    def map[R](self, function: Callable[[Block], R]) -> Iterator[R]:
        """Apply `function` to each partition on the executor, and yield results in time order."""
        return self.executor(partial(_load_and_apply, function), self.partitions)

    def aggregate[M: Mergeable](self, function: Callable[[Block], M]) -> M:
        """Map `function` over the partitions, and merge its results."""
        return self.aggregate_by_key(partial(_apply_with_empty_key, function))[""]

    def aggregate_by_key[M: Mergeable](
        self, function: Callable[[Block], dict[str, M]]
    ) -> dict[str, M]:
        """Map `function` over the partitions, and merge its results key by key.

        They are merged in time order, so the totals do not depend on the executor.
        """
        totals: dict[str, M] = {}
        for results in self.map(function):
            for key, result in results.items():
                if totals.setdefault(key, result) is not result:
                    totals[key].merge(result)
        return dict(sorted(totals.items()))

    def select_channels(self, channels: Iterable[str]) -> Table:
        return msgspec.structs.replace(self, channels=tuple(channels))

    def slice_times(self, first_time: int = -_MAX_TIME, last_time: int = _MAX_TIME) -> Table:
        """Return the rows from `first_time` to `last_time`, inclusive."""
        partitions = [
            Partition(
                partial(_load_time_range, partition, first_time, last_time),
                max(partition.first_time, first_time),
                min(partition.last_time, last_time),
            )
            for partition in self.partitions
            if partition.last_time >= first_time and partition.first_time <= last_time
        ]
        return msgspec.structs.replace(self, partitions=partitions)

    def load_rows_at(self, times: IntArray, channels: Channels) -> FloatArray:
        """Return the rows at ascending `times`, shape (times, channels), with NaN where absent."""
        partitions = self.slice_times(int(times[0]), int(times[-1])).partitions
        return _load_rows_at(partitions, times, channels)

    def join_text_columns(self, other: Table) -> Table:
        """Left-join the text columns of `other` on time."""
        joined = self._add_shifted_columns(other, tuple(other.categories), {0: 0})
        return msgspec.structs.replace(joined, categories=self.categories | other.categories)

    def add_lagged_columns(self, channels: Channels, lags: Sequence[int]) -> Table:
        """Add a copy of `channels` for each non-zero lag, in rows. A negative lag is a lead.

        The copies are named by `format_lagged_name`, and are not added to `self.channels`.
        """
        delay_by_lag = {lag: lag * self.step for lag in lags if lag}
        return self._add_shifted_columns(self, channels, delay_by_lag) if delay_by_lag else self

    def _add_shifted_columns(
        self, source: Table, channels: Channels, delay_by_lag: dict[int, int]
    ) -> Table:
        """Add a copy of the `channels` of `source` for each lag, shifted in time by its delay."""
        partitions = []
        for partition in self.partitions:
            overlapping = source.slice_times(
                partition.first_time - max(delay_by_lag.values()),
                partition.last_time - min(delay_by_lag.values()),
            ).partitions
            load = partial(
                _load_with_shifted_columns, partition, overlapping, channels, delay_by_lag
            )
            partitions.append(Partition(load, partition.first_time, partition.last_time))
        return msgspec.structs.replace(self, partitions=partitions)

    def with_lags(self, max_lag: int) -> Table:
        """Add lags 1 to `max_lag` of every channel as channels, and drop the incomplete rows."""
        if max_lag < 0:
            raise UserError(f"lags is {max_lag}, and cannot be negative")
        first_time = self.partitions[0].first_time + max_lag * self.step
        if first_time > self.partitions[-1].last_time:
            raise UserError(f"the table is too short for {max_lag} lags")
        lags = range(max_lag + 1)
        names = [format_lagged_name(channel, lag) for lag in lags for channel in self.channels]
        if len(set(names)) < len(names):
            raise UserError("a channel is named like another's lagged copy, NAME_lag1: rename it")
        lagged = self.add_lagged_columns(self.channels, lags)
        return lagged.slice_times(first_time).select_channels(names)

    def resolve_column(self, name: str) -> str:
        """Return the column that a user's `name` means, or raise an error with close matches.

        Letter case and the measure suffix may differ, if the match is unique.
        """
        columns = (*self.channels, *self.categories)
        if name in columns:
            return name
        matches = [
            column
            for column in columns
            if name.lower() in (column.lower(), column.rpartition(".")[0].lower())
        ]
        if len(matches) == 1:
            return matches[0]
        suggestions = difflib.get_close_matches(name, columns, n=3) or columns[:3]
        raise UserError(
            f"there is no column {name!r}; there are, for instance, {', '.join(suggestions)}"
        )


def split_rows(row_count: int, channel_count: int) -> list[slice]:
    """Return the row slice of each partition.

    A full partition has at least `channel_count` rows. With fewer, merging its scatter matrix
    would cost more than computing it.
    """
    partition_size = max(PARTITION_CELL_COUNT // channel_count, channel_count)
    return [slice(start, start + partition_size) for start in range(0, row_count, partition_size)]


def format_lagged_name(channel: str, lag: int) -> str:
    return f"{channel}_lag{lag}" if lag else channel


def format_row_time(time: int, timezone: str | None) -> str:
    """Format a row's time as ISO 8601, or as "row N" if `timezone` is None."""
    return format_iso_time(time, timezone) if timezone else f"row {time}"


def _load_and_apply[R](function: Callable[[Block], R], partition: Partition) -> R:
    return function(partition.load())


def _apply_with_empty_key[M: Mergeable](
    function: Callable[[Block], M], block: Block
) -> dict[str, M]:
    return {"": function(block)}


def _load_time_range(partition: Partition, first_time: int, last_time: int) -> Block:
    block = partition.load()
    return block[slice(*block.times.searchsorted([first_time, last_time + 1]))]


def _load_rows_at(partitions: list[Partition], times: IntArray, channels: Channels) -> FloatArray:
    rows = np.full((len(times), len(channels)), np.nan)
    if partitions:
        block = concatenate_blocks([partition.load() for partition in partitions], channels)
        _, target_indices, source_indices = np.intersect1d(
            times, block.times, assume_unique=True, return_indices=True
        )
        rows[target_indices] = block.values[source_indices]
    return rows


def _load_with_shifted_columns(
    partition: Partition, sources: list[Partition], channels: Channels, delay_by_lag: dict[int, int]
) -> Block:
    block = partition.load()
    shifted = [
        _load_rows_at(sources, block.times - delay, channels) for delay in delay_by_lag.values()
    ]
    names = tuple(format_lagged_name(channel, lag) for lag in delay_by_lag for channel in channels)
    return Block(block.times, block.channels + names, np.hstack([block.values, *shifted]))
