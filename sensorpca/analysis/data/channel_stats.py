"""Each channel's count, mean, variance and range, ignoring missing values."""

from functools import partial
from typing import Self

import msgspec
import numpy as np

from sensorpca.analysis.data.table import Table
from sensorpca.pca.block import Block, Channels
from sensorpca.pca.transforms import IDENTITY, Transform
from sensorpca.util.arrays import FloatArray, IntArray


class ChannelStats(msgspec.Struct):
    """Mergeable statistics. All arrays have shape (channels,)."""

    row_count: int
    observed_row_count: int  # rows with at least one value
    counts: IntArray
    mean: FloatArray
    sum_of_squares: FloatArray  # the sum of squared deviations from the mean
    minimum: FloatArray
    maximum: FloatArray

    @classmethod
    def from_rows(cls, rows: FloatArray) -> Self:
        observed_mask = ~np.isnan(rows)
        counts = observed_mask.sum(axis=0)
        mean = rows.sum(axis=0, where=observed_mask) / np.maximum(counts, 1)
        return cls(
            row_count=len(rows),
            observed_row_count=int(observed_mask.any(axis=1).sum()),
            counts=counts,
            mean=mean,
            sum_of_squares=((rows - mean) ** 2).sum(axis=0, where=observed_mask),
            minimum=np.fmin.reduce(rows, initial=np.inf),
            maximum=np.fmax.reduce(rows, initial=-np.inf),
        )

    @property
    def variance(self) -> FloatArray:
        variance: FloatArray = self.sum_of_squares / np.maximum(self.counts, 1)
        return variance

    def merge(self, other: Self) -> None:
        """Add `other` in place by Chan's pairwise update, as `Moments` does."""
        mean_difference = other.mean - self.mean
        other_share = other.counts / np.maximum(self.counts + other.counts, 1)
        between_squares = mean_difference**2 * self.counts * other_share
        self.sum_of_squares = self.sum_of_squares + other.sum_of_squares + between_squares
        self.mean = self.mean + mean_difference * other_share
        self.counts = self.counts + other.counts
        self.minimum = np.minimum(self.minimum, other.minimum)
        self.maximum = np.maximum(self.maximum, other.maximum)
        self.row_count += other.row_count
        self.observed_row_count += other.observed_row_count


def compute_channel_stats(table: Table, transform: Transform = IDENTITY) -> ChannelStats:
    """Compute the statistics of the transformed values, in one pass."""
    return table.aggregate(partial(_compute_block_stats, table.channels, transform))


def _compute_block_stats(channels: Channels, transform: Transform, block: Block) -> ChannelStats:
    return ChannelStats.from_rows(transform.forward(block.select_channels(channels)))
