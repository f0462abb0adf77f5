"""Reconstructs channels from virtual detectors, and measures the reconstruction error."""

from collections.abc import Callable

import msgspec
import numpy as np

from sensorpca.analysis.data.channel_stats import ChannelStats
from sensorpca.analysis.data.table import Table
from sensorpca.analysis.queries.score_source import ScoreSource
from sensorpca.pca.block import Block, Channels, reindex_columns
from sensorpca.util.arrays import FloatArray
from sensorpca.util.errors import UserError


class ReconstructionLoss(msgspec.Struct, frozen=True):
    """The reconstruction error against the original readings, in the channels' units."""

    reading_count: int
    rmse: float
    explained: float  # 1 − squared error over the original's variance
    channel_rmse: FloatArray  # shape (channel_count,); NaN for a channel that the original lacks


class Restoration(msgspec.Struct, frozen=True):
    channels: Channels
    interval_count: int
    value_count: int  # restored
    stored_number_count: int  # numbers in the virtual detectors and in their bases
    loss: ReconstructionLoss | None

    @property
    def compression(self) -> float:
        return self.value_count / self.stored_number_count


def restore_channels(
    score_source: ScoreSource, original: Table | None, on_block: Callable[[Block], object]
) -> Restoration:
    """Call `on_block` with each restored block. All blocks have the same channels."""
    names: dict[str, None] = {}
    basis_sizes: dict[int, int] = {}
    for basis, _, _ in score_source.iter_chunks():
        if basis.number not in basis_sizes:
            names |= dict.fromkeys(basis.channels)
            basis_sizes[basis.number] = basis.loadings.size + 2 * len(basis.channels)
    if not (channels := tuple(names)):
        raise UserError("there are no virtual detectors yet")
    interval_count = 0
    value_count = 0
    stored_number_count = sum(basis_sizes.values())
    squared_errors = np.zeros(len(channels))
    stats = ChannelStats.from_rows(np.zeros((0, len(channels))))
    for basis, times, virtual in score_source.iter_chunks():
        restored = reindex_columns(basis.restore(virtual), basis.channels, channels)
        on_block(Block(times, channels, restored))
        interval_count += len(times)
        stored_number_count += virtual.size
        value_count += len(times) * len(basis.channels)
        if original:
            observed = np.where(np.isnan(restored), np.nan, original.load_rows_at(times, channels))
            squared_errors += np.nansum((observed - restored) ** 2, axis=0)
            stats.merge(ChannelStats.from_rows(observed))
    return Restoration(
        channels,
        interval_count,
        value_count,
        stored_number_count,
        _compute_loss(squared_errors, stats) if original else None,
    )


def _compute_loss(squared_errors: FloatArray, stats: ChannelStats) -> ReconstructionLoss:
    if not (reading_count := int(stats.counts.sum())):
        raise UserError("the original has no reading of the restored channels at their times")
    channel_rmse = np.sqrt(squared_errors / np.where(stats.counts > 0, stats.counts, np.nan))
    explained = 1 - squared_errors.sum() / (stats.sum_of_squares.sum() or 1)
    return ReconstructionLoss(
        reading_count,
        float(np.sqrt(squared_errors.sum() / reading_count)),
        float(explained),
        channel_rmse,
    )
