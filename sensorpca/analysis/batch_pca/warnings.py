"""Warnings about data that makes a fit unreliable."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from sensorpca.analysis.batch_pca.decomposition import Decomposition
from sensorpca.analysis.batch_pca.scoring import ScoreStats
from sensorpca.analysis.data.channel_stats import ChannelStats
from sensorpca.analysis.data.table import format_row_time
from sensorpca.pca.block import Channels
from sensorpca.pca.covariance.gram import RowMoments
from sensorpca.pca.covariance.moments import Moments
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.text import format_list

# A warning is given beyond each of these limits.
_MIN_ROWS = 50
_MIN_COVERAGE = 0.1
_MIN_CORRELATION = 0.3
_MAX_VARIANCE_SHARE = 0.5  # of one channel
_MAX_LEVERAGE = 0.2  # one row's share of a component's variance


def iter_channel_warnings(
    channels: Channels, stats: ChannelStats, moments: Moments, score_stats: list[ScoreStats]
) -> Iterator[str]:
    """Warn of constant, sparse, duplicate and uncorrelated channels."""
    varying_mask = stats.minimum < stats.maximum
    if not varying_mask.all():
        yield f"Constant, so they tell nothing: {format_list(compress(channels, ~varying_mask))}."
    if (sparse_mask := stats.counts < _MIN_COVERAGE * stats.observed_row_count).any():
        yield (
            f"Mostly estimates, with values in under {_MIN_COVERAGE:.0%} of the intervals:"
            f" {format_list(compress(channels, sparse_mask))}."
        )
    channel_sums = np.sum([class_stats.channel_sums for class_stats in score_stats], axis=0)
    if duplicates := _find_duplicates(channels, varying_mask, channel_sums):
        groups = format_list(" = ".join(names[:4]) for names in duplicates)
        yield f"Duplicates, which count more than once: {groups}."
    # With fewer rows than channels, every channel correlates with some other by chance.
    if not isinstance(moments, RowMoments) and varying_mask.sum() > 1:
        has_variance = varying_mask & (moments.variance > 0)
        norms = np.sqrt(np.where(has_variance, moments.scatter.diagonal(), np.inf))
        correlation = np.abs(moments.scatter) / norms / norms[:, None]
        np.fill_diagonal(correlation, 0)
        uncorrelated_mask = varying_mask & (correlation.max(axis=0) < _MIN_CORRELATION)
        if uncorrelated_mask.any():
            yield (
                f"Uncorrelated with every other channel (|r| < {_MIN_CORRELATION}), so they"
                f" cannot be reduced: {format_list(compress(channels, uncorrelated_mask))}."
            )


def iter_model_warnings(
    model: Decomposition, stats: ScoreStats, timezone: str | None
) -> Iterator[str]:
    """Warn of too few rows, a dominant channel, and rows with high leverage."""
    if model.row_count < _MIN_ROWS:
        yield (
            f"Only {model.row_count} intervals: with fewer than {_MIN_ROWS} the axes are"
            " unreliable."
        )
    variances = model.spectrum.diagonal
    total_variance = model.spectrum.total_variance
    if len(variances) > 2 and variances.max() > _MAX_VARIANCE_SHARE * total_variance:
        yield (
            f"{model.channels[variances.argmax()]} has {variances.max() / total_variance:.0%} of"
            " all variance and dominates the analysis; the correlation matrix weighs channels"
            " alike."
        )
    # In a small table every row has high leverage, so T² must also be far above its mean.
    t2_limit = max(_MAX_LEVERAGE * model.row_count, 3 * model.components + 12)
    t2_extremes, _ = stats.extremes
    if outliers := [extreme for extreme in t2_extremes if extreme.value > t2_limit]:
        descriptions = format_list(
            f"{format_row_time(row.time, timezone)} ({row.channel})" for row in outliers
        )
        yield f"Outlying intervals bend the basis: {descriptions}."


def _find_duplicates(
    channels: Channels, varying_mask: BoolArray, channel_sums: FloatArray
) -> list[list[str]]:
    """Group the channels that are equal up to scale.

    Hashing their normalised random projections avoids a pairwise comparison. `channel_sums` is as
    in `ScoreStats`.
    """
    _, sum_of_squares, *projections = channel_sums
    fingerprints = (np.abs(projections) / np.sqrt(sum_of_squares + 1e-300)).round(7).T.tolist()
    groups: dict[tuple[float, ...], list[str]] = {}
    for channel, fingerprint in compress(
        zip(channels, fingerprints, strict=True), varying_mask & (sum_of_squares > 0)
    ):
        groups.setdefault(tuple(fingerprint), []).append(channel)
    return [names for names in groups.values() if len(names) > 1]
