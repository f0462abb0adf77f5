"""Aggregates rows into ticks and hours, so that the same rules hold for any interval.

An *hour* is the whole number of intervals nearest to 60 minutes. A *tick* is a twelfth of it, or
one interval if that is longer.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from sensorpca.expectation.calendar import Calendar, get_calendar_position
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import BoolArray, FloatArray, StructArray, create_struct_dtype
from sensorpca.util.compiled import compiled
from sensorpca.util.durations import HOUR

_MAX_TICK_COUNT = 12
# One channel's readings in one hour.
OBSERVED_DTYPE = create_struct_dtype(
    mean=float,  # of the valid values; NaN if under a quarter of the rows have one
    impossible_share=float,  # of all its values
    last_impossible=float,  # NaN if there was none
    is_constant=bool,  # all valid values are equal
    has_reading=bool,  # valid or not
)


@cache
def get_hour_length(interval: int) -> int:
    return max(round(HOUR / interval), 1) * interval


def get_hour_end(time: int, interval: int) -> int:
    hour_length = get_hour_length(interval)
    return (time // hour_length + 1) * hour_length


@cache
def get_tick_count(interval: int) -> int:
    """The number of ticks in an hour."""
    return min(get_hour_length(interval) // interval, _MAX_TICK_COUNT)


class HourSlice(NamedTuple):
    """The rows of a span that lie in one hour."""

    rows: slice
    first_time: int
    hour_end: int
    calendar_position: float  # of the hour's start
    completes_hour: bool


def split_by_hour(time: int, row_count: int, interval: int, calendar: Calendar) -> list[HourSlice]:
    """Split `row_count` consecutive rows, the first at `time`, at the ends of hours."""
    hour_length = get_hour_length(interval)
    slices = []
    start = 0
    while start < row_count:
        hour_end = get_hour_end(time, interval)
        stop = start - (time - hour_end) // interval
        position = get_calendar_position(hour_end - hour_length, calendar)
        rows = slice(start, min(stop, row_count))
        slices.append(HourSlice(rows, time, hour_end, position, stop <= row_count))
        time += (stop - start) * interval
        start = stop
    return slices


class Hour(NamedTuple):
    start: int
    end: int
    row_count: int  # of rows in which the feed was alive
    observed: StructArray  # (channel_count,) of OBSERVED_DTYPE
    tick_means: FloatArray  # (tick_count, channel_count); NaN where a tick had no valid value


class HourAccumulator(PerChannel):
    """Running sums of the current hour. Rows are added one by one, so batching has no effect."""

    row_count: int = 0
    tick_sums: FloatArray = per_channel(_MAX_TICK_COUNT)  # of the valid values
    tick_counts: FloatArray = per_channel(_MAX_TICK_COUNT)
    impossible_count: FloatArray = per_channel()
    minimum: FloatArray = per_channel(fill_value=np.nan)
    maximum: FloatArray = per_channel(fill_value=np.nan)
    last_impossible: FloatArray = per_channel(fill_value=np.nan)

    def add_rows(
        self,
        time: int,
        interval: int,
        values: FloatArray,
        is_impossible: BoolArray,
        is_alive: BoolArray,
    ) -> range:
        """Add consecutive rows of one hour, the first at `time`. Returns the ticks they complete.

        `values` and `is_impossible` have the shape (row_count, channel_count). Rows for which
        `is_alive` is false are skipped.
        """
        rows_per_hour = get_hour_length(interval) // interval
        tick_count = get_tick_count(interval)
        first_row = time // interval % rows_per_hour
        self.row_count += _add_rows(
            self.tick_sums,
            self.tick_counts,
            self.impossible_count,
            self.minimum,
            self.maximum,
            self.last_impossible,
            values,
            is_impossible,
            is_alive,
            first_row,
            tick_count,
            rows_per_hour,
        )
        stop_row = first_row + len(values)
        return range(
            first_row * tick_count // rows_per_hour, stop_row * tick_count // rows_per_hour
        )

    def pop_hour(self, end: int, interval: int) -> Hour:
        """Return the statistics of the hour that ends at `end`, and reset the sums."""
        observed = np.empty(len(self.channels), OBSERVED_DTYPE)
        tick_means = np.empty((get_tick_count(interval), len(observed)))
        hour = Hour(end - get_hour_length(interval), end, self.row_count, observed, tick_means)
        self.row_count = 0
        _summarise_and_reset(
            self.tick_sums,
            self.tick_counts,
            self.impossible_count,
            self.minimum,
            self.maximum,
            self.last_impossible,
            hour.row_count,
            observed,
            tick_means,
        )
        return hour


@compiled
def _add_rows(
    tick_sums: FloatArray,
    tick_counts: FloatArray,
    impossible_count: FloatArray,
    minimum: FloatArray,
    maximum: FloatArray,
    last_impossible: FloatArray,
    values: FloatArray,
    is_impossible: BoolArray,
    is_alive: BoolArray,
    first_row: int,
    tick_count: int,
    rows_per_hour: int,
) -> int:
    """Returns the number of rows added. `first_row` is the first one's index in its hour."""
    added_count = 0
    for row in range(len(values)):
        if not is_alive[row]:
            continue
        added_count += 1
        tick = (first_row + row) * tick_count // rows_per_hour
        # Branch-free, so that LLVM vectorises both loops.
        for column in range(len(minimum)):
            value, is_invalid = values[row, column], is_impossible[row, column]
            last_impossible[column] = value if is_invalid else last_impossible[column]
            impossible_count[column] += is_invalid
        for column in range(len(minimum)):
            value = np.nan if is_impossible[row, column] else values[row, column]
            tick_sums[tick, column] += 0.0 if np.isnan(value) else value
            tick_counts[tick, column] += not np.isnan(value)
            minimum[column] = np.fmin(minimum[column], value)
            maximum[column] = np.fmax(maximum[column], value)
    return added_count


@compiled
def _summarise_and_reset(
    tick_sums: FloatArray,
    tick_counts: FloatArray,
    impossible_count: FloatArray,
    minimum: FloatArray,
    maximum: FloatArray,
    last_impossible: FloatArray,
    row_count: int,
    observed_out: StructArray,
    tick_means_out: FloatArray,
) -> None:
    hour_sums = np.zeros(len(observed_out))
    valid_counts = np.zeros(len(observed_out))
    for tick in range(len(tick_means_out)):
        for column in range(len(observed_out)):
            tick_means_out[tick, column] = tick_sums[tick, column] / tick_counts[tick, column]
            hour_sums[column] += tick_sums[tick, column]
            valid_counts[column] += tick_counts[tick, column]
            tick_sums[tick, column] = tick_counts[tick, column] = 0
    for column in range(len(observed_out)):
        observed, valid_count = observed_out[column], valid_counts[column]
        reading_count = valid_count + impossible_count[column]
        observed.is_constant = minimum[column] == maximum[column]
        observed.has_reading = reading_count > 0
        mean = minimum[column] if observed.is_constant else hour_sums[column] / valid_count
        observed.mean = mean if 4 * valid_count >= row_count else np.nan
        observed.impossible_share = impossible_count[column] / max(reading_count, 1.0)
        observed.last_impossible = last_impossible[column]
        impossible_count[column] = 0
        minimum[column] = maximum[column] = last_impossible[column] = np.nan
