"""Detects conflicts: readings with the same channel and time but different values.

Isolated conflicts are corrections. Frequent ones mean that several detectors share a channel.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np
import polars as pl

from sensorpca.logs.read_report import Batch, ReadReport, find_first_occurrences
from sensorpca.logs.spill import MAX_TIME, Spill
from sensorpca.util.timezones import convert_to_local

# Conflicts tolerated per channel: min(this, _MAX_CHANNEL_SHARE * its readings), and at least 1.
_MAX_ISOLATED_CONFLICTS = 10
# Further conflicts are tolerated up to these shares of the channel's and of the log's readings.
_MAX_CHANNEL_SHARE = 0.2
_MAX_LOG_SHARE = 0.02
_RELATIVE_TOLERANCE = 1e-6  # covers rounding to single precision
_READINGS_PER_SPAN = 1 << 18
_SAMPLE_TIME_COUNT = 24


class Conflict(msgspec.Struct, frozen=True):
    """The conflicting readings of one channel in some span of time."""

    channel: str
    conflict_count: int
    may_be_dst_fold: bool  # at a time when daylight saving time ends in some time zone
    start: int  # `start` and `end` bound a sample of the conflicts, for the diagnosis
    end: int


class Conflicts(msgspec.Struct):
    reading_counts: Counter[str] = msgspec.field(default_factory=Counter)  # of checked channels
    entries: list[Conflict] = []
    # Duplicates with equal values. Zeros are excluded, as any two detectors agree on an empty road.
    agreement_counts: Counter[str] = msgspec.field(default_factory=Counter)

    @property
    def conflict_count(self) -> int:
        return sum(conflict.conflict_count for conflict in self.entries)

    def select_significant(self) -> list[Conflict]:
        """Return the conflicts of channels above the tolerance, largest first, or []."""
        candidates = [conflict for conflict in self.entries if not conflict.may_be_dst_fold]
        conflict_counts: Counter[str] = Counter()
        for conflict in candidates:
            conflict_counts[conflict.channel] += conflict.conflict_count
        shares = {
            channel: count / self.reading_counts[channel]
            for channel, count in conflict_counts.items()
            if count
            > max(
                1, min(_MAX_ISOLATED_CONFLICTS, _MAX_CHANNEL_SHARE * self.reading_counts[channel])
            )
        }
        is_widespread = (
            sum(conflict_counts[name] for name in shares)
            > _MAX_LOG_SHARE * self.reading_counts.total()
        )
        if not (is_widespread or max(shares.values(), default=0) > _MAX_CHANNEL_SHARE):
            return []
        return sorted(
            (conflict for conflict in candidates if conflict.channel in shares),
            key=lambda conflict: -conflict.conflict_count,
        )

    def are_duplicate_exports(self) -> bool:
        """Whether most duplicates in the affected channels agree, as in two exports of one log."""
        significant = self.select_significant()
        agreement_count = sum(
            self.agreement_counts[name] for name in {conflict.channel for conflict in significant}
        )
        return agreement_count > sum(conflict.conflict_count for conflict in significant)

    def format_notes(self) -> list[str]:
        if not self.conflict_count:
            return []
        note = (
            f"the first value counts where {self.conflict_count:,} readings repeat a time "
            "with another value"
        )
        if any(conflict.may_be_dst_fold for conflict in self.entries):
            note += "; if the clocks went back then, check timezone"
        return [note]


def find_conflicts(spill: Spill, report: ReadReport, timezone: str) -> Conflicts:
    if spill.has_row_ids:  # rows of one channel and time are summed
        return Conflicts()
    checked_channels = spill.channel_counts.keys() - report.captured_channels
    conflicts = Conflicts(
        Counter(
            {report.channel_names[index]: spill.channel_counts[index] for index in checked_channels}
        )
    )
    boundaries = (
        spill.compute_boundaries(_READINGS_PER_SPAN).tolist()
        if checked_channels and not spill.is_ordered
        else []
    )
    for start, end in pairwise([*boundaries, MAX_TIME]):
        span_conflicts = _find_span_conflicts(
            spill.read_span(start, end), report.channel_names, timezone, spill.resolution
        )
        conflicts.entries += [
            conflict
            for conflict in span_conflicts.entries
            if conflict.channel in conflicts.reading_counts
        ]
        conflicts.agreement_counts += span_conflicts.agreement_counts
    return conflicts


def _find_span_conflicts(
    batch: Batch, channel_names: Sequence[str], timezone: str, step: int
) -> Conflicts:
    """`batch` must contain all readings of its times, in file order within each time."""
    keys = batch.compute_sort_keys(len(channel_names), step)
    if (first_indices := find_first_occurrences(keys)) is None or len(first_indices) == len(keys):
        return Conflicts()
    order = keys.argsort(kind="stable")
    keys, values = keys[order], batch.values[order]
    is_first = np.r_[True, keys[1:] != keys[:-1]]
    is_conflict = ~np.isclose(
        values, values[is_first][is_first.cumsum() - 1], _RELATIVE_TOLERANCE, 0
    )
    counts = np.bincount(batch.channels[order[~is_first & ~is_conflict & (values != 0)]])
    agreement_counts = Counter(
        {channel_names[index]: int(counts[index]) for index in counts.nonzero()[0].tolist()}
    )
    if not is_conflict.any():
        return Conflicts(agreement_counts=agreement_counts)
    batch = batch[order[is_conflict]]
    # The configured time zone may be wrong, so accept 00:00-04:00 of any Sunday in these months.
    local_time = pl.from_epoch(pl.Series(convert_to_local(batch.times, timezone)), "ms").dt
    may_be_dst_fold = (
        local_time.month().is_in([4, 10, 11])
        & (local_time.weekday() == 7)
        & (local_time.hour() < 4)
    )
    times = pl.col("time").unique().sort()
    sample_times = times.tail(times.len() // 2 + _SAMPLE_TIME_COUNT // 2).head(_SAMPLE_TIME_COUNT)
    groups = (
        pl.DataFrame(
            {"time": batch.times, "channel": batch.channels, "may_be_dst_fold": may_be_dst_fold}
        )
        .group_by("channel", "may_be_dst_fold", maintain_order=True)
        .agg(pl.len(), start=sample_times.min(), end=sample_times.max())
    )
    entries = [
        Conflict(channel_names[index], conflict_count, is_fold, start, end)
        for index, is_fold, conflict_count, start, end in groups.rows()
    ]
    return Conflicts(entries=entries, agreement_counts=agreement_counts)
