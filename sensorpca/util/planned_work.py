"""Planned work: periods in which some detectors' readings are known to be abnormal."""

import re
from functools import lru_cache
from typing import Any, Literal

import msgspec
import numpy as np

from sensorpca.util.arrays import BoolArray, IntArray
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import HOUR

WorkKind = Literal["closed", "maintenance"]

# Onsets have hourly resolution, and low night traffic makes a closure appear to start earlier.
_ONSET_TOLERANCE = 3 * HOUR


class PlannedWork(msgspec.Struct, frozen=True):
    """Work that applies to every interval overlapping [`start`, `end`), in epoch milliseconds."""

    detectors: str  # a regular expression, searched for in a detector's present id
    start: int
    end: int  # exclusive
    kind: WorkKind
    note: str | None = None

    def matches_detector(self, detector: str) -> bool:
        return re.search(self.detectors, detector) is not None

    def has_overlap(self, start: int, end: int) -> bool:
        return self.start < end and start < self.end

    def get_channel_mask(self, channels: tuple[str, ...]) -> BoolArray:
        return _compute_channel_mask(self, channels)

    def contains_onset(self, onset: Any) -> Any:
        """Whether a fault's `onset` (a timestamp or an array) is attributable to the work."""
        return (self.start - _ONSET_TOLERANCE <= onset) & (onset < self.end)

    @property
    def label(self) -> str:
        """The text for display.

        >>> PlannedWork("^D1", 0, 1, "closed", "resurfacing").label
        'closed: resurfacing'
        """
        return f"{self.kind}: {self.note}" if self.note else self.kind


WorkPlan = tuple[PlannedWork, ...]


def select_active_work(plan: WorkPlan, start: int, end: int) -> WorkPlan:
    return tuple(work for work in plan if work.has_overlap(start, end))


def compute_work_mask(
    plan: WorkPlan, channels: tuple[str, ...], start_times: IntArray, interval: int
) -> BoolArray:
    """Return the mask (intervals, channels) of cells that any work in `plan` overlaps."""
    mask = np.zeros((len(start_times), len(channels)), bool)
    for work in plan and select_active_work(
        plan, start_times.item(0), start_times.item(-1) + interval
    ):
        mask[(work.start < start_times + interval) & (start_times < work.end)] |= (
            work.get_channel_mask(channels)
        )
    return mask


@lru_cache(maxsize=256)
def _compute_channel_mask(work: PlannedWork, channels: tuple[str, ...]) -> BoolArray:
    return np.array([work.matches_detector(split_channel(name)[0]) for name in channels], bool)
