"""Estimates each channel's readings per interval, for feeds without a configured `period`."""

import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.durations import SECOND

# Cap on `vote_margin`: this many readings change a long-established cadence.
_MAX_VOTE_MARGIN = 8
_MAX_RELATIVE_JITTER = 0.2  # of a gap, in steps
_MAX_SPARSITY = 8  # expected readings per observed reading
_MIN_GAP_COUNT = 4
_MAX_TIMESTAMP_ERROR = 4 * SECOND  # sum over the first and the last timestamp


class Cadence(PerChannel):
    """A weighted Boyer–Moore majority vote for each channel. Each interval with readings votes."""

    readings_per_interval: FloatArray = per_channel(fill_value=1)
    vote_margin: FloatArray = per_channel()
    last_time: FloatArray = per_channel(fill_value=-np.inf)  # time of the last reading

    def estimate_reading_counts(
        self,
        interval: int,
        channels: Channels,
        observed_counts: FloatArray,
        times: IntArray,
        cell_indices: IntArray,
    ) -> FloatArray | float:
        """Update the votes, and return the expected reading count of each cell.

        `observed_counts` and the result have shape (intervals, channels); the result is the scalar
        1 if all cells expect one reading. `times` and `cell_indices` (flat) have one entry per
        reading.
        """
        self.reindex_channels(channels)
        last_times = self.last_time.copy()
        columns = cell_indices % len(channels)
        np.maximum.at(self.last_time, columns, times.astype(float))
        if observed_counts.max() <= 1 and self.readings_per_interval.max() == 1:
            self.vote_margin = np.minimum(
                self.vote_margin + observed_counts.sum(axis=0), _MAX_VOTE_MARGIN
            )
            return 1

        order = np.argsort(columns, kind="stable")
        times = times[order]
        columns = columns[order]
        cell_indices = cell_indices[order]
        previous_times = np.where(
            np.diff(columns, prepend=-1), last_times[columns], np.roll(times, 1)
        )
        gaps = times.astype(float) - previous_times
        is_short_gap = gaps < interval
        votes = _infer_readings_per_interval(
            interval, gaps[is_short_gap], cell_indices[is_short_gap], observed_counts.size
        )
        expected = np.empty_like(observed_counts)
        for row_index, vote in enumerate(votes.reshape(observed_counts.shape)):
            row_counts = observed_counts[row_index]
            # A single reading is no evidence against one reading per interval.
            vote = np.where((row_counts == 1) & (self.readings_per_interval == 1), 1, vote)
            vote_weight = np.where(vote > 1, np.maximum(row_counts - 1, 1), 1) * (row_counts > 0)
            margin = self.vote_margin + np.where(
                vote == self.readings_per_interval, vote_weight, -vote_weight
            )
            is_outvoted = (margin <= 0) & (row_counts > 0)
            self.readings_per_interval = expected[row_index] = np.where(
                is_outvoted, vote, self.readings_per_interval
            )
            self.vote_margin = np.minimum(
                np.where(is_outvoted, vote_weight, margin), _MAX_VOTE_MARGIN
            )
        return expected


def _infer_readings_per_interval(
    interval: int, gaps: FloatArray, cell_indices: IntArray, cell_count: int
) -> FloatArray:
    """Return `interval / step` per cell if all its gaps are multiples of a step, else 1."""
    min_gaps = np.full(cell_count, np.inf)
    np.minimum.at(min_gaps, cell_indices, gaps)
    steps_per_gap = (gaps / min_gaps[cell_indices]).round()
    gap_sums = np.bincount(cell_indices, gaps, cell_count)
    step_counts = np.bincount(cell_indices, steps_per_gap, cell_count)
    step = np.where(step_counts > 0, gap_sums / np.maximum(step_counts, 1), interval)
    irregular_counts = np.bincount(
        cell_indices,
        np.abs(gaps / step[cell_indices] - steps_per_gap) > _MAX_RELATIVE_JITTER,
        cell_count,
    )
    # Far more expected than observed readings indicates two close timestamps by chance.
    is_sparse = interval / step > _MAX_SPARSITY * (
        np.bincount(cell_indices, minlength=cell_count) + 1
    )
    # A few gaps are always multiples of some step, so with few gaps require a round period.
    period = interval / np.maximum((interval / step).round(), 1)
    is_round = ((period % (5 * SECOND) == 0) | (period < 5 * SECOND)) & (
        np.abs(step - period) * step_counts <= _MAX_TIMESTAMP_ERROR
    )
    is_coincidence = (np.bincount(cell_indices, minlength=cell_count) < _MIN_GAP_COUNT) & ~is_round
    return np.where(
        (irregular_counts > 0) | is_sparse | is_coincidence, 1, (interval / step).round()
    )
