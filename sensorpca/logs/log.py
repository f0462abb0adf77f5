"""A parsed log in temporary storage, which yields its readings in time order."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import polars as pl

from sensorpca.formats.errors import LayoutError
from sensorpca.formats.headings import find_measure
from sensorpca.logs.duplicates.summation import RowSummer
from sensorpca.logs.read_report import Batch, ReadReport, find_first_occurrences
from sensorpca.logs.spill import MAX_TIME, Spill
from sensorpca.stream.aggregation.counters import CounterDifferencer
from sensorpca.stream.readings import (
    MAX_JITTER,
    MAX_RESEND_DELAY,
    Convention,
    Readings,
    compute_snap_grids,
)
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import SECOND

PARTITION_READINGS = 1 << 18

_TIME_STEP_SAMPLE_COUNT = 8
_MIN_PERIODIC_RESOLUTION = 10 * SECOND  # multiples of this are not per-vehicle times
_MAX_STEP_JITTER = 4000  # milliseconds: two readings, each with up to 2 s of jitter
_ROUNDING_UNITS = (60_000, 10_000, 5000, 1000, 100, 1)
_MIN_GAP_COUNT = 20
_MIN_SHORT_GAP_SHARE = 0.12  # a Poisson process has 0.29, and a periodic one none


class Log:
    """The readings of a log's files. Use `open_log` to create one."""

    def __init__(
        self, spill: Spill, report: ReadReport, convention: Convention, period: int | None
    ) -> None:
        channel_indices = sorted(spill.channel_counts, key=report.channel_names.__getitem__)
        self.channels = tuple(report.channel_names[index] for index in channel_indices)
        self.reading_count = spill.reading_count
        self.counts = report.counts
        self.notes = report.format_notes()
        self.format_counts = report.format_counts
        self.areas = report.areas
        self._spill = spill
        self._period = period
        conventions = {name: report.conventions.get(name, convention) for name in self.channels}
        self._has_end_timestamps = np.array(
            [channel_convention.has_end_timestamps for channel_convention in conventions.values()]
        )
        self._is_counter = np.array(
            [
                channel_convention.is_counter(name)
                for name, channel_convention in conventions.items()
            ]
        )
        self._column_by_channel = np.zeros(len(report.channel_names), dtype=np.int64)
        self._column_by_channel[channel_indices] = np.arange(len(channel_indices))

        boundaries = spill.compute_boundaries(max(1 << 15, 16 * len(channel_indices)))
        spans = list(pairwise([*boundaries.tolist(), MAX_TIME]))
        sampled_spans = spans[:: -(-len(spans) // _TIME_STEP_SAMPLE_COUNT)]
        self.time_step = estimate_time_step(
            spill.read_span(start, end) for start, end in sampled_spans
        )
        self._row_summer = (
            RowSummer(self.channels, True in report.per_vehicle_settings)
            if spill.has_row_ids
            else None
        )
        if None in report.per_vehicle_settings and spill.resolution < _MIN_PERIODIC_RESOLUTION:
            start, end = spans[0]
            self._reject_vehicle_rows(spill.read_span(start, end))

    def _reject_vehicle_rows(self, sample: Batch) -> None:
        """Raises LayoutError for a log of single vehicles' speeds, whose counts would be lost."""
        measures = {
            find_measure(measure or name) for name, measure in map(split_channel, self.channels)
        }
        if measures - {None} == {"speed"} and has_random_arrivals(sample):
            raise LayoutError(
                "the log has speeds at irregular times and no counts, so each row seems to be one "
                "vehicle (if not, layout.per_vehicle is false)",
                {"per_vehicle": True},
            )

    def iter_partitions(self, interval: int) -> Iterator[Readings]:
        """Yield partitions of complete intervals (`interval` ms), sorted by time and column.

        Of duplicate readings, the first is retained. Each pass resets and recomputes `counts.used`
        and `counts.duplicate`.
        """
        self.counts.used = self.counts.duplicate = 0
        counters = CounterDifferencer()
        for readings in self._drop_resends(self._iter_aligned_partitions(interval), interval):
            self.counts.used += len(readings.times)
            if self._is_counter.any():
                readings = counters.convert_to_counts(
                    readings, self._is_counter, self._period, self.time_step or 0
                )
            if len(readings.times):
                yield readings

    def shift_to_period_starts(self, readings: Readings) -> Readings:
        """Shift end-of-period timestamps to the period's start, which receivers assume."""
        if (
            not self.time_step
            or not (has_end_timestamp := self._has_end_timestamps[readings.columns]).any()
        ):
            return readings
        step = np.gcd.reduce(readings.times[has_end_timestamp] + 1, initial=self.time_step)
        times = np.where(has_end_timestamp, readings.times + 1 - step, readings.times)
        return self._sort_and_deduplicate(Batch(times, readings.columns, readings.values))

    def _drop_resends(self, partitions: Iterator[Readings], interval: int) -> Iterator[Readings]:
        if self._spill.resolution >= min(interval, MAX_RESEND_DELAY):  # too coarse for resends
            yield from partitions
            return
        from sensorpca.stream.aggregation.resends import ResendFilter  # Numba is slow to import

        resend_filter = ResendFilter()
        for readings in partitions:
            retained = resend_filter.drop_resends(readings, interval)
            self.counts.duplicate += len(readings.times) - len(retained.times)
            yield retained

    def _read_span(self, start: int, end: int) -> Batch:
        """Read [start, end), with channel indices mapped to columns, and rows summed if set."""
        batch = self._spill.read_span(start, end)
        batch = Batch(
            batch.times, self._column_by_channel[batch.channels], batch.values, batch.row_ids
        )
        if not self._row_summer:
            return batch
        sums, duplicate_count = self._row_summer.sum_rows(batch)
        self.counts.duplicate += duplicate_count
        # `iter_partitions` counts one reading per sum, so count the other summands here.
        self.counts.used += len(batch.times) - duplicate_count - len(sums.times)
        return sums

    def _iter_aligned_partitions(self, interval: int) -> Iterator[Readings]:
        """Yield partitions with jitter removed, and end timestamps moved 1 ms into the period."""
        boundaries = np.unique(
            self._spill.compute_boundaries(PARTITION_READINGS) // interval * interval
        )
        grids = compute_snap_grids(self.time_step or 1)
        snapper = None
        if self._spill.resolution % grids[1]:
            from sensorpca.stream.aggregation.snapping import (
                OrderedSnapper,
            )  # Numba is slow to import

            snapper = OrderedSnapper(len(self.channels), grids)
        pending: list[Batch] = []
        for start, end in pairwise([*boundaries.tolist(), MAX_TIME]):
            readings = self._sort_and_deduplicate(
                self._read_span(start, end), self._spill.resolution
            )
            if snapper is None and not self._has_end_timestamps.any():
                yield readings
                continue
            columns = readings.columns
            times = snapper.snap_timestamps(readings.times, columns) if snapper else readings.times
            batch = Batch(times - self._has_end_timestamps[columns], columns, readings.values)
            batch = Batch.concatenate([*pending, batch])
            # Timestamps of the next span may still be moved back into the last interval.
            is_complete = batch.times < (end - MAX_JITTER - 1) // interval * interval
            pending = [batch[~is_complete]]
            if is_complete.any():
                yield self._sort_and_deduplicate(batch[is_complete])

    def _sort_and_deduplicate(self, batch: Batch, step: int = 1) -> Readings:
        """Sort a batch whose channels are column indices. Drop and count the duplicates."""
        if (
            first_indices := find_first_occurrences(
                batch.compute_sort_keys(len(self.channels), step)
            )
        ) is not None:
            self.counts.duplicate += len(batch.times) - len(first_indices)
            batch = batch[first_indices]
        return Readings(batch.times, batch.channels, batch.values, self.channels)


def has_random_arrivals(sample: Batch) -> bool:
    """Whether many gaps are far below their channel's median, as those between vehicles are."""
    gap = pl.col("gap")
    gaps = (
        pl.DataFrame({"time": sample.times, "channel": sample.channels})
        .sort("time")
        .with_columns(gap=pl.col("time").diff().over("channel"))
        .filter(gap > 0)
    )
    short_count: int = gaps.select((gap < gap.median().over("channel") / 2).sum()).item()
    return len(gaps) >= _MIN_GAP_COUNT and short_count >= _MIN_SHORT_GAP_SHARE * len(gaps)


def estimate_time_step(samples: Iterable[Batch]) -> int | None:
    """Return the modal step between a channel's readings in ms, or None for a single time.

    Each sample must contain all readings of a time span.
    """
    channel_steps = []
    distinct_times = []
    for sample in samples:
        order = np.lexsort((sample.times, sample.channels))
        steps = np.diff(sample.times[order])
        channel_steps.append(steps[(steps > 0) & (np.diff(sample.channels[order]) == 0)])
        distinct_times.append(np.unique(sample.times))
    steps = np.sort(np.concatenate(channel_steps))
    if not steps.size:  # no channel reports twice
        steps = np.sort(np.diff(np.unique(np.concatenate(distinct_times))))
    if not steps.size:
        return None

    # Gaps produce multiples of the step, so use the densest cluster and not the overall median.
    centres = np.unique(steps)
    radius = np.minimum(centres * 0.3, _MAX_STEP_JITTER)
    low = steps.searchsorted(centres - radius)
    high = steps.searchsorted(centres + radius, "right")
    densest = (high - low).argmax()
    cluster = steps[low[densest] : high[densest]]
    step = float(np.median(cluster))
    # Round to the coarsest unit that the cluster's standard deviation allows.
    tolerance = max(float(cluster.std()), min(step / 100, _MAX_STEP_JITTER), 0.5)
    rounded = (round(step / unit) * unit for unit in _ROUNDING_UNITS)
    return next(candidate for candidate in rounded if abs(candidate - step) <= tolerance)
