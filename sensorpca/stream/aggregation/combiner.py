"""Aggregates the readings of complete intervals into rows, for both logs and live feeds.

Counts are summed, speed is averaged with the detector's count as weight, and other measures are
averaged. A count with missing readings is scaled up, or is NaN if more than half are missing.

The former and the current id of a renamed detector are aggregated separately and then merged into
one column. So they may overlap, at any phase and with separate counters, without double counting.
"""

from collections.abc import Iterator
from functools import lru_cache

import msgspec
import numpy as np

from sensorpca.pca.block import Block, Channels, get_column_indices
from sensorpca.stream.aggregation.cadence import Cadence
from sensorpca.stream.readings import Readings
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.channels import ADDITIVE_MEASURES, split_channel
from sensorpca.util.durations import DAY
from sensorpca.util.register import Register
from sensorpca.util.timestamps import TimeShift, Timestamp, shift_timestamps

# A longer gap gets no rows; otherwise one wrong date could generate years of them.
MAX_BLIND_GAP = DAY
_MAX_BLOCK_CELLS = 1 << 20


class Combiner(msgspec.Struct):
    interval: int
    period: int | None
    cadence: Cadence = msgspec.field(default_factory=Cadence)
    next_start: Timestamp | None = None  # of the first interval that has no row yet
    data_end: Timestamp = 0  # of the last interval with readings
    register: Register | None = None

    def iter_blocks(self, readings: Readings) -> Iterator[Block]:
        """Yield rows up to the last reading's, including blind rows for gaps.

        `readings` must be in time order.
        """
        if not len(readings.times):
            return
        starts = readings.times // self.interval * self.interval
        gap_indices = np.flatnonzero(np.diff(starts) - self.interval > MAX_BLIND_GAP) + 1
        for run_starts in np.split(starts, gap_indices):
            if self.next_start is None or run_starts[0] - self.data_end > MAX_BLIND_GAP:
                self.next_start = int(run_starts[0])
            self.data_end = int(run_starts[-1]) + self.interval
            for times in self._iter_row_times(self.data_end, readings.channels):
                selection = slice(*starts.searchsorted([times[0], times[-1] + 1]))
                yield self._build_block(
                    times, readings.channels, self._aggregate_rows(times, readings, selection)
                )

    def iter_blind_blocks(self, end: int, channels: Channels) -> Iterator[Block]:
        """Yield all-NaN rows up to `end`, unless the gap exceeds `MAX_BLIND_GAP`."""
        if end - self.data_end > MAX_BLIND_GAP:
            return
        for times in self._iter_row_times(end, channels):
            yield self._build_block(times, channels, np.full((len(times), len(channels)), np.nan))

    def shift_timestamps(self, time_shift: TimeShift) -> None:
        shift_timestamps(self, time_shift)
        self.cadence.last_time[:] = -np.inf

    def _build_block(self, times: IntArray, channels: Channels, values: FloatArray) -> Block:
        """Merge renamed channels: the former id's value is used where the current id has none."""
        if not (self.register and self.register.renames):
            return Block(times, channels, values)
        current_channels, former_columns, target_columns = _map_renamed_columns(
            channels, self.register
        )
        rows = Block(times, channels, values).select_channels(current_channels)
        current_values = rows[:, target_columns]
        rows[:, target_columns] = np.where(
            np.isnan(current_values), values[:, former_columns], current_values
        )
        return Block(times, current_channels, rows)

    def _iter_row_times(self, end: int, channels: Channels) -> Iterator[IntArray]:
        max_duration = max(_MAX_BLOCK_CELLS // len(channels), 1) * self.interval
        while self.next_start is not None and self.next_start < end:
            times = np.arange(
                self.next_start, min(self.next_start + max_duration, end), self.interval
            )
            self.next_start = int(times[-1]) + self.interval
            yield times

    def _aggregate_rows(self, times: IntArray, readings: Readings, selection: slice) -> FloatArray:
        """Aggregate `readings[selection]` into shape (len(times), channels)."""
        channels = readings.channels
        shape = len(times), len(channels)
        reading_times = readings.times[selection]
        columns = readings.columns[selection]
        values = readings.values[selection]
        cell_indices = (reading_times - times[0]) // self.interval * shape[1] + columns

        def sum_by_cell(terms: FloatArray | None) -> FloatArray:
            sums = np.bincount(cell_indices, terms, shape[0] * shape[1])
            return sums.reshape(shape).astype(float, copy=False)

        observed_counts = sum_by_cell(None)
        sums = sum_by_cell(values)
        expected_counts: FloatArray | float = (
            self.interval / self.period
            if self.period
            else self.cadence.estimate_reading_counts(
                self.interval, channels, observed_counts, reading_times, cell_indices
            )
        )
        if observed_counts.max() <= 1 and np.all(expected_counts == 1):
            return np.where(observed_counts > 0, sums, np.nan)

        observed_counts[observed_counts == 0] = np.nan
        is_additive, weight_columns = _get_aggregation_rules(channels)
        scaled_sums = np.where(
            2 * observed_counts >= expected_counts,
            sums * np.maximum(expected_counts / observed_counts, 1),
            np.nan,
        )
        weights = _compute_speed_weights(reading_times, columns, values, weight_columns)
        weight_sums = sum_by_cell(weights)
        means = sums / observed_counts
        np.divide(
            sum_by_cell(weights * values),
            weight_sums,
            out=means,
            where=(weight_sums > 0) & (observed_counts > 1),
        )
        return np.where(is_additive, scaled_sums, means)


@lru_cache(maxsize=32)
def _map_renamed_columns(
    channels: Channels, register: Register
) -> tuple[Channels, IntArray, IntArray]:
    """Return the current channels, the columns of former ids, and their target columns."""
    current_channels = register.resolve_channels(channels)
    current_names = tuple(map(register.resolve_channel, channels))
    former_columns = np.flatnonzero(
        [name != current_name for name, current_name in zip(channels, current_names, strict=True)]
    )
    return (
        current_channels,
        former_columns,
        get_column_indices(current_channels, current_names)[former_columns],
    )


def _get_aggregation_rules(channels: Channels) -> tuple[IntArray, IntArray]:
    """Return per channel whether it is additive, and its weight column (−1 for none)."""
    split_channels = [split_channel(channel) for channel in channels]
    count_columns = {
        detector: column
        for measures in (("flow",), ADDITIVE_MEASURES)  # a count takes precedence over a flow
        for column, (detector, measure) in enumerate(split_channels)
        if measure in measures
    }
    return (
        np.array([measure in ADDITIVE_MEASURES for _, measure in split_channels]),
        np.array(
            [
                count_columns.get(name, -1) if measure == "speed" else -1
                for name, measure in split_channels
            ]
        ),
    )


def _compute_speed_weights(
    reading_times: IntArray, columns: IntArray, values: FloatArray, weight_columns: IntArray
) -> FloatArray:
    """Return per reading the detector's simultaneous count if it is a speed, else 0."""
    weights = np.zeros(len(values))
    speed_indices = np.flatnonzero(weight_columns[columns] >= 0)
    if len(speed_indices):
        keys = (reading_times - reading_times[0]) * len(weight_columns) + columns
        weight_keys = (
            keys[speed_indices] - columns[speed_indices] + weight_columns[columns[speed_indices]]
        )
        weight_indices = np.minimum(keys.searchsorted(weight_keys), len(keys) - 1)
        weights[speed_indices] = np.where(
            keys[weight_indices] == weight_keys, np.maximum(values[weight_indices], 0), 0
        )
    return weights
