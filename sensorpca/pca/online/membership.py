"""Admission and retirement of the model's channels. Both happen only at a refresh.

- A channel retires when it has had no value for `retire_after`, or has been dropped.
- A channel joins on rows in which the admitted channels are observed too, not only imputed.
- If there has been no such row for a whole warm-up, and enough other channels report, the new
  channels cannot be related to the old, and the model is reinitialised.
"""

import math
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.pca.block import Block, Channels, reindex_columns
from sensorpca.pca.imputation.filler import has_min_coverage
from sensorpca.pca.online.row_buffer import WINDOW_ROW_COUNT, RowBuffer, find_observed_channels
from sensorpca.util.arrays import BoolArray, FloatArray


class MembershipThresholds(NamedTuple):
    """Limits for admission and retirement. Lengths are in rows."""

    min_row_count: float  # observations that a channel needs to be admitted
    warm_up_row_count: int
    retirement_row: float  # channels last observed at or before this row retire
    min_coverage: float


class Initialization(NamedTuple):
    """The rows from which the moments are initialised or reinitialised."""

    rows: Block
    replaces_window: bool = False  # whether to discard the recent rows before these


class ChannelChange(NamedTuple):
    channels: Channels  # all channels after the change
    joining_rows: Block
    existing_rows: FloatArray  # (rows of `joining_rows`, channels before the change), with gaps


class Membership(msgspec.Struct):
    # (admitted channels,): the sequence number of the last row in which each had a value
    last_observed_row: FloatArray = msgspec.field(default_factory=lambda: np.zeros(0))
    candidates: set[str] = set()  # not admitted, but observed since the last refresh
    pending_removals: set[str] = set()  # applied at the next refresh

    def record_candidates(self, block: Block, admitted: Channels) -> None:
        if block.channels != admitted:
            self.candidates |= set(find_observed_channels(block)).difference(admitted)

    def mark_observed(self, usable_mask: BoolArray, last_row_number: int) -> None:
        """`usable_mask` is (rows, admitted channels), and ends at row `last_row_number`."""
        latest = last_row_number - usable_mask[::-1].argmax(axis=0)
        self.last_observed_row = np.where(usable_mask.any(axis=0), latest, self.last_observed_row)

    def mark_all_observed(self, row_number: int) -> None:
        self.last_observed_row[:] = row_number

    def reindex_channels(
        self, old_channels: Channels, new_channels: Channels, row_number: int
    ) -> None:
        self.last_observed_row = reindex_columns(
            self.last_observed_row, old_channels, new_channels, row_number
        )

    def compute_change(
        self, admitted: Channels, recent: RowBuffer, thresholds: MembershipThresholds
    ) -> Initialization | ChannelChange | None:
        """Return the membership change, if any, and clear the candidates and pending removals."""
        retained_mask = self.last_observed_row > thresholds.retirement_row
        if self.pending_removals:
            retained_mask &= np.array(
                [name not in self.pending_removals for name in admitted], dtype=bool
            )
        candidates = self.candidates - self.pending_removals
        self.candidates = set()
        self.pending_removals = set()
        if not candidates and retained_mask.all():
            return None
        window_channels = recent.channels
        retained_channels = tuple(compress(admitted, retained_mask))
        ordered_candidates = tuple(name for name in window_channels if name in candidates)
        joining_rows = _drop_sparse_channels(recent.select_channels(ordered_candidates), thresholds)
        if not retained_channels:
            return _choose_initial_rows(joining_rows, thresholds) if joining_rows.channels else None
        existing_rows = np.zeros((0, 0))
        if joining_rows.channels:
            existing_rows = recent.select_channels(admitted).values
            coverage_mask = has_min_coverage(existing_rows, thresholds.min_coverage)
            outage_row_count = (
                len(existing_rows) - 1 - int(np.flatnonzero(coverage_mask).max(initial=-1))
            )
            if outage_row_count >= min(thresholds.warm_up_row_count, WINDOW_ROW_COUNT):
                outage = recent.select_channels(retained_channels + joining_rows.channels)[
                    -outage_row_count:
                ]
                outage_rows = _drop_sparse_channels(outage, thresholds)
                # A few unknown channels during an outage must not reinitialise the model.
                joining_count = len(set(joining_rows.channels).intersection(outage_rows.channels))
                if joining_count >= max(thresholds.min_coverage * len(admitted), 1):
                    return Initialization(outage_rows, replaces_window=True)
            row_indices = np.flatnonzero(coverage_mask & ~np.isnan(joining_rows.values).all(axis=1))
            joining_rows = _drop_sparse_channels(joining_rows[row_indices], thresholds)
            existing_rows = existing_rows[row_indices]
        if not joining_rows.channels and retained_mask.all():
            return None
        members = {*joining_rows.channels, *retained_channels}
        channels = tuple(
            name for name in dict.fromkeys(window_channels + admitted) if name in members
        )
        return ChannelChange(channels, joining_rows, existing_rows)


def _choose_initial_rows(rows: Block, thresholds: MembershipThresholds) -> Initialization:
    """Use all `rows`, unless some channels ended before those of the last rows began."""
    current_channels = find_observed_channels(rows[-math.ceil(thresholds.min_row_count) :])
    first_index = (
        int(
            has_min_coverage(
                rows.select_channels(current_channels), thresholds.min_coverage
            ).argmax()
        )
        if current_channels
        else 0
    )
    later_rows = _drop_sparse_channels(rows[first_index:], thresholds)
    has_fewer_channels = 0 < len(later_rows.channels) < len(rows.channels)
    is_successor = first_index >= thresholds.min_row_count and has_fewer_channels
    return (
        Initialization(later_rows, replaces_window=True) if is_successor else Initialization(rows)
    )


def _drop_sparse_channels(block: Block, thresholds: MembershipThresholds) -> Block:
    channels = find_observed_channels(block, thresholds.min_row_count)
    return Block(block.times, channels, block.select_channels(channels))
