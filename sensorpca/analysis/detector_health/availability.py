"""The share of intervals in which each detector had a reading, and a trusted reading."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.store.records.history import History
from sensorpca.stream.results import Availability
from sensorpca.util.arrays import BoolArray, IntArray
from sensorpca.util.channels import ADDITIVE_MEASURES, split_channel
from sensorpca.util.register import Register

COUNTING_MEASURES = (*ADDITIVE_MEASURES, "flow")


class AvailabilityShares(NamedTuple):
    """Shares of the intervals in a time range."""

    availability: float  # with a reading
    usable: float  # with a trusted reading


class _DetectorGrouping(NamedTuple):
    """Channels grouped by detector."""

    detectors: list[str]
    order: IntArray  # the column indices, sorted by detector
    start_indices: IntArray  # each detector's first index in `order`
    # The channels that determine `usable`: a detector's counting channels, or all if it has none.
    primary_mask: BoolArray

    def reduce_any(self, mask: BoolArray) -> BoolArray:
        """Reduce (intervals, channels) to (intervals, detectors) by logical or."""
        return np.logical_or.reduceat(mask[:, self.order], self.start_indices, axis=1)


def resolve_detector(channel: str, register: Register) -> str:
    """Return the current id of the channel's detector, so that a renamed one keeps its history."""
    detector, _ = split_channel(register.resolve_channel(channel))
    return detector


def is_counting_channel(channel: str) -> bool:
    _, measure = split_channel(channel)
    return measure in COUNTING_MEASURES


class AvailabilityStats:
    """Queries an area's stored `Availability` records by detector. Ranges are [start, end)."""

    def __init__(self, history: History, area: str, register: Register) -> None:
        self._history = history
        self._area = area
        self._register = register
        time_range = history.get_time_range(Availability, area)
        # None without any records, which store formats 1 and 2 did not have.
        self.first_time = time_range[0] if time_range else None
        self._get_grouping = lru_cache(8)(self._group_channels)

    def list_detectors(self, until: int) -> list[str]:
        """Return the detectors of the latest record at `until`, including silent ones."""
        record = self._history.load_latest_record(Availability, self._area, until)
        return self._get_grouping(record.channels).detectors if record else []

    def compute_shares(self, start: int, end: int, step: int) -> dict[str, AvailabilityShares]:
        """Return the shares by detector. Intervals without a stored row count as missing."""
        if self.first_time is None or (start := max(start, self.first_time)) >= end:
            return {}
        observed_counts = Counter[str]()
        trusted_counts = Counter[str]()
        for record in self._history.iter_records(Availability, self._area, start, end):
            grouping = self._get_grouping(record.channels)
            rows = _find_row_slice(record, start, end)
            usable_mask = record.trusted[rows] & grouping.primary_mask
            for totals, mask in (observed_counts, record.read[rows]), (trusted_counts, usable_mask):
                counts = grouping.reduce_any(mask).sum(axis=0).tolist()
                totals.update(dict(zip(grouping.detectors, counts, strict=True)))
        # Intervals start at multiples of `step` from `first_time`.
        aligned_start = start + (self.first_time - start) % step
        interval_count = max(len(range(aligned_start, end, step)), 1)
        return {
            detector: AvailabilityShares(
                availability=observed_count / interval_count,
                usable=trusted_counts[detector] / interval_count,
            )
            for detector, observed_count in observed_counts.items()
        }

    def find_first_readings(self, detectors: set[str], start: int, end: int) -> dict[str, int]:
        """Return the time of each detector's first reading in the range, if it has one."""
        first_times: dict[str, int] = {}
        for record in self._history.iter_records(Availability, self._area, start, end):
            grouping = self._get_grouping(record.channels)
            rows = _find_row_slice(record, start, end)
            observed_mask = grouping.reduce_any(record.read[rows])
            for column in np.flatnonzero(observed_mask.any(axis=0)).tolist():
                detector = grouping.detectors[column]
                if detector in detectors and detector not in first_times:
                    first_row = observed_mask[:, column].argmax()
                    first_times[detector] = int(record.times[rows][first_row])
            if len(first_times) == len(detectors):
                break
        return first_times

    def _group_channels(self, channels: Channels) -> _DetectorGrouping:
        detector_ids = np.array(
            [resolve_detector(name, self._register) for name in channels], object
        )
        counting_mask = np.array([is_counting_channel(name) for name in channels], bool)
        counting_detectors = set(detector_ids[counting_mask])
        fallback_mask = np.array([name not in counting_detectors for name in detector_ids], bool)
        order = detector_ids.argsort()
        detectors, start_indices = np.unique(detector_ids[order], return_index=True)
        return _DetectorGrouping(
            detectors.tolist(), order, start_indices, primary_mask=counting_mask | fallback_mask
        )


def _find_row_slice(record: Availability, start: int, end: int) -> slice:
    return slice(*record.times.searchsorted([start, end]))
