"""Statistics for `inspect`: a log's time span, its gaps and its suspicious channels."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sensorpca.logs.log import Log
from sensorpca.util.arrays import IntArray
from sensorpca.util.channels import get_measures, split_channel

TOTALS_DESCRIPTION = "totals of other channels"

_TOTAL_NAME_PATTERN = re.compile(
    r"(?<![a-z])(total|sum|all|summe|gesamt|alle|celkem)(?![a-z])", re.IGNORECASE
)
_MAX_SUM_SEARCH_CHANNELS = 3000
_OUTLIER_MEAN_RATIO = 5
_MIN_COUNTER_INCREASE_RATIO = 15  # increases per decrease; about 22 if hourly and reset daily
_MIN_INTERVAL_COUNT = 24


class Inspection:
    """Statistics from one pass. Arrays have shape (channel_count,), except `interval_starts`."""

    def __init__(self, log: Log, interval: int) -> None:
        self.channels = log.channels
        self.interval = interval
        channel_count = len(log.channels)
        self.observed_interval_counts = np.zeros(
            channel_count, dtype=np.int64
        )  # intervals with a reading
        self.min_values = np.full(channel_count, np.inf)
        self.max_values = np.full(channel_count, -np.inf)
        # A linear hash: each value times a random number for its time, summed modulo 2**64.
        # So the fingerprint of a total is the sum of its parts' fingerprints.
        self._fingerprints = np.zeros(channel_count, dtype=np.uint64)
        rng = np.random.default_rng(0)
        self._increase_counts = np.zeros(channel_count)
        self._decrease_counts = np.zeros(channel_count)
        starts = []
        sums = np.zeros(channel_count)
        counts = np.zeros(channel_count)
        for partition in log.iter_partitions(interval):
            np.minimum.at(self.min_values, partition.columns, partition.values)
            np.maximum.at(self.max_values, partition.columns, partition.values)
            time_indices = np.r_[0, (np.diff(partition.times) > 0).cumsum()]
            weights = rng.integers(1 << 63, size=time_indices[-1] + 1, dtype=np.uint64)[
                time_indices
            ]
            thousandths = np.rint(partition.values * 1000).astype(np.int64).view(np.uint64)
            np.add.at(self._fingerprints, partition.columns, weights * thousandths)
            order = partition.columns.argsort(kind="stable")
            columns = partition.columns[order]
            changes = np.diff(partition.values[order])
            changes *= columns[1:] == columns[:-1]
            self._increase_counts += np.bincount(columns[1:], changes > 0, channel_count)
            self._decrease_counts += np.bincount(columns[1:], changes < 0, channel_count)
            interval_indices = partition.times // interval
            cell_keys = np.sort(interval_indices * channel_count + partition.columns, kind="stable")
            self.observed_interval_counts += np.bincount(
                _deduplicate_sorted(cell_keys) % channel_count, None, channel_count
            )
            starts.append(_deduplicate_sorted(interval_indices) * interval)
            sums += np.bincount(partition.columns, partition.values, channel_count)
            counts += np.bincount(partition.columns, None, channel_count)
        self._means = sums / counts
        self.interval_starts = np.concatenate(starts)  # of the intervals with any reading

    def find_gaps(self) -> list[tuple[int, int]]:
        """Return (start, duration) in milliseconds of each gap in all channels, longest first."""
        durations = np.diff(self.interval_starts) - self.interval
        order = np.argsort(-durations, kind="stable")[: np.count_nonzero(durations)]
        return [
            (int(self.interval_starts[index]) + self.interval, int(durations[index]))
            for index in order
        ]

    def find_suspicious_channels(self) -> dict[str, list[str]]:
        """Return the names of suspicious channels, keyed by a description of the anomaly."""
        names = np.array(self.channels)
        measures = get_measures(self.channels)
        has_enough_data = self.observed_interval_counts >= _MIN_INTERVAL_COUNT
        is_constant = has_enough_data & (self.min_values == self.max_values)
        varying_indices = np.flatnonzero(has_enough_data & ~is_constant)
        distinct_indices = varying_indices[
            np.unique(self._fingerprints[varying_indices], return_index=True)[1]
        ]
        is_total = np.array(
            [
                bool(_TOTAL_NAME_PATTERN.search(split_channel(channel)[0]))
                for channel in self.channels
            ]
        )
        is_large = np.zeros(len(names), dtype=bool)
        for measure in set(measures):
            measure_mask = measures == measure
            upper_quartile = np.quantile(self._means[measure_mask], 0.75)
            is_large |= (
                measure_mask
                & (self._means > _OUTLIER_MEAN_RATIO * upper_quartile)
                & (upper_quartile > 0)
            )
            measure_indices = np.sort(distinct_indices[measures[distinct_indices] == measure])
            is_total[
                measure_indices[list(_find_sum_channels(self._fingerprints[measure_indices]))]
            ] = True
        is_occupancy = measures == "occupancy"
        selections = {
            TOTALS_DESCRIPTION: is_total,
            "far larger than the others (totals, or faults?)": is_large,
            "copies of another channel": np.setdiff1d(varying_indices, distinct_indices),
            "hardly ever falling (running totals? set layout.cumulative)": self._increase_counts
            >= _MIN_COUNTER_INCREASE_RATIO * np.maximum(self._decrease_counts, 1),
            "never changing": is_constant,
            "absent more than half the time": 2 * self.observed_interval_counts
            < len(self.interval_starts),
            "negative at times (a code for layout.missing?)": self.min_values < 0,
            "occupancy above 100%": is_occupancy & (self.max_values > 100),
            "occupancy never above 1 (unit: fraction?)": is_occupancy
            & (0 < self.max_values[is_occupancy].max(initial=0) <= 1),
        }
        return {
            description: names[selection].tolist()
            for description, selection in selections.items()
            if names[selection].size
        }


def _deduplicate_sorted(sorted_values: IntArray) -> IntArray:
    return sorted_values[np.r_[True, sorted_values[1:] != sorted_values[:-1]]]


def _find_sum_channels(fingerprints: NDArray[np.uint64]) -> Iterator[int]:
    """Yield the index of each channel that is the sum of consecutive others, in name order."""
    for index in range(len(fingerprints) if len(fingerprints) <= _MAX_SUM_SEARCH_CHANNELS else 0):
        prefix_sums = np.r_[np.uint64(0), np.delete(fingerprints, index).cumsum()]
        if np.intersect1d(prefix_sums + fingerprints[index], prefix_sums, assume_unique=True).size:
            yield index
