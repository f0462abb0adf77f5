"""Expectation-maximisation (EM) of each class's moments, for a table with missing values."""

from collections.abc import Iterator
from functools import partial
from itertools import compress

import msgspec
import numpy as np

from sensorpca.analysis.batch_pca.classes import (
    Classifier,
    assign_single_class,
    combine_moments,
    group_by_class,
)
from sensorpca.analysis.batch_pca.sparse_channels import (
    ObservedSums,
    SparseRegression,
    fit_sparse_regressions,
    is_sparse,
)
from sensorpca.analysis.data.channel_stats import ChannelStats, compute_channel_stats
from sensorpca.analysis.data.table import Table
from sensorpca.pca.block import Block, Channels
from sensorpca.pca.covariance.gram import RowMoments
from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.covariance.spectrum import Spectrum
from sensorpca.pca.imputation.em import (
    compute_expected_moments,
    create_independent_filler,
    run_m_step,
)
from sensorpca.pca.imputation.filler import MAX_FILLER_RANK, Filler, has_min_coverage
from sensorpca.pca.settings import ModelSettings
from sensorpca.pca.transforms import IDENTITY, Transform, select_transform_columns
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.errors import UserError

_MAX_PASSES = 12
# The summed change of the leading eigenvalues at convergence, as a share of the total variance.
_EIGENVALUE_TOLERANCE = 1e-3
# One channel hardly affects the eigenvalues, so the covariances of the channel with the lowest
# coverage must also be within this relative error. Each pass multiplies that error by the channel's
# share of missing values.
_COVARIANCE_TOLERANCE = 0.02


class Estimate(msgspec.Struct, frozen=True):
    """The result of an M-step for one class."""

    moments: Moments
    correlation: Spectrum  # has at least the components that `filler` uses
    filler: Filler


def drop_empty_channels(table: Table) -> tuple[Table, ChannelStats]:
    """Return the table without channels that have under two values, and its statistics."""
    stats = compute_channel_stats(table)
    if not (stats.minimum < stats.maximum).any():
        raise UserError("there is nothing to analyse: no channel has two different values")
    if (stats.counts > 1).all():
        return table, stats
    return drop_empty_channels(table.select_channels(compress(table.channels, stats.counts > 1)))


def estimate_moments(
    table: Table,
    stats: ChannelStats,
    settings: ModelSettings,
    transform: Transform = IDENTITY,
    classify: Classifier = assign_single_class,
) -> dict[str, Estimate]:
    """Run EM until it converges, and return the estimates by class label.

    `stats` is of the untransformed table. Without missing values, one pass gives the exact result.
    """
    if transform != IDENTITY:
        stats = compute_channel_stats(table, transform)
    if stats.counts.min() == stats.observed_row_count:
        coverage = np.ones(len(table.channels))
    else:
        coverage = _compute_coverage(table, settings.min_coverage)
    dense_mask = ~is_sparse(coverage)
    dense_channels = tuple(compress(table.channels, dense_mask))
    dense_transform = select_transform_columns(transform, dense_mask)
    e_step = _EStep(
        channels=table.channels,
        dense_mask=dense_mask,
        classify=classify,
        min_coverage=settings.min_coverage,
        use_row_moments=stats.observed_row_count < len(table.channels),
    )
    run_m_step = partial(
        _run_m_step, dense_channels, settings.effective_scale_floor, dense_transform
    )
    initial_filler = create_independent_filler(
        stats.mean[dense_mask], stats.variance[dense_mask], dense_transform
    )
    max_missing_share = 1 - coverage[dense_mask].min()

    estimates: dict[str, Estimate] = {}
    for pass_count in range(1, 1 + (_MAX_PASSES if max_missing_share else 1)):
        previous = estimates
        fillers = {label: estimate.filler for label, estimate in previous.items()}
        class_moments = table.aggregate_by_key(partial(e_step.run, fillers, initial_filler))
        _check_row_counts(class_moments, settings.min_coverage)
        estimates = {
            label: run_m_step(moments, previous.get(label))
            for label, moments in class_moments.items()
        }
        if (
            previous
            and all(_has_converged(previous[label], estimates[label]) for label in estimates)
            and max_missing_share**pass_count < _COVARIANCE_TOLERANCE
        ):
            break
    if dense_mask.all():
        return estimates

    dense_moments = {label: estimate.moments for label, estimate in estimates.items()}
    total_moments = combine_moments(dense_moments, None, keep_means=True)
    total_estimate = run_m_step(total_moments, next(iter(estimates.values())))
    sparse_step = _SparseStep(
        e_step=e_step,
        fillers={label: estimate.filler for label, estimate in estimates.items()},
        spectrum=total_estimate.correlation.truncate(MAX_FILLER_RANK),
        transform=transform,
        sparse_means=stats.mean[~dense_mask],
    )
    class_sums = table.aggregate_by_key(sparse_step.compute_sums)
    regressions = fit_sparse_regressions(class_sums, len(dense_channels))
    class_moments = table.aggregate_by_key(partial(sparse_step.compute_moments, regressions))
    return {
        label: _run_m_step(table.channels, settings.effective_scale_floor, transform, moments, None)
        for label, moments in class_moments.items()
    }


def _check_row_counts(class_moments: dict[str, Moments], min_coverage: float) -> None:
    small_classes = [label for label, moments in class_moments.items() if moments.weight < 2]
    if class_moments and not small_classes:
        return
    label = small_classes[0] if small_classes else ""
    raise UserError(
        f"{f'the class {label!r}' if label else 'the table'} has under two intervals in which"
        f" {min_coverage:.0%} of the channels (model.min_coverage) have a value"
    )


def _compute_coverage(table: Table, min_coverage: float) -> FloatArray:
    """Return the share of non-blind rows in which each channel has a value."""
    row_counts, value_counts = zip(
        *table.map(partial(_count_values, table.channels, min_coverage)), strict=True
    )
    coverage: FloatArray = np.sum(value_counts, axis=0) / max(sum(row_counts), 1)
    return coverage


def _count_values(channels: Channels, min_coverage: float, block: Block) -> tuple[int, IntArray]:
    """Return the number of non-blind rows, and each channel's number of values in them."""
    values = block.select_channels(channels)
    rows = values[has_min_coverage(values, min_coverage)]
    return len(rows), (rows == rows).sum(axis=0)


class _EStep(msgspec.Struct, frozen=True):
    """The picklable E-step over one block."""

    channels: Channels
    dense_mask: BoolArray  # the channels that EM estimates
    classify: Classifier
    min_coverage: float
    use_row_moments: bool  # if there are fewer rows than channels

    def run(
        self, fillers: dict[str, Filler], initial_filler: Filler, block: Block
    ) -> dict[str, Moments]:
        """Return each class's expected moments. One without a filler uses `initial_filler`."""
        class_moments = {}
        for label, rows in self.iter_class_rows(block):
            filled, variance = self.fill_dense_channels(fillers.get(label, initial_filler), rows)
            class_moments[label] = self.compute_moments(filled, variance)
        return class_moments

    def iter_class_rows(self, block: Block) -> Iterator[tuple[str, FloatArray]]:
        """Yield each class label with its non-blind rows, if it has any."""
        values = block.select_channels(self.channels)
        covered_mask = has_min_coverage(values, self.min_coverage)
        for label, row_indices in group_by_class(self.classify, block):
            if len(rows := values[row_indices[covered_mask[row_indices]]]):
                yield label, rows

    def fill_dense_channels(
        self, filler: Filler, rows: FloatArray
    ) -> tuple[FloatArray, FloatArray | None]:
        """Return the conditional mean and variance of each cell, shape (rows, dense channels)."""
        dense_rows = rows if self.dense_mask.all() else rows.compress(self.dense_mask, axis=1)
        return filler.compute_conditional_moments(dense_rows)

    def compute_moments(self, filled: FloatArray, variance: FloatArray | None) -> Moments:
        if self.use_row_moments:
            return RowMoments.from_unweighted_rows(filled)
        return compute_expected_moments(filled, variance, np.ones(len(filled)))


class _SparseStep(msgspec.Struct, frozen=True):
    """The two passes that extend the dense channels' moments to the sparse channels."""

    e_step: _EStep
    fillers: dict[str, Filler]
    spectrum: Spectrum  # of the dense channels, over all classes
    transform: Transform
    sparse_means: FloatArray  # subtracted to avoid cancellation in the sums of squares

    def compute_sums(self, block: Block) -> dict[str, ObservedSums]:
        """First pass: the sufficient statistics of the regressions."""
        class_sums = {}
        for label, rows in self.e_step.iter_class_rows(block):
            filled, _ = self.e_step.fill_dense_channels(self.fillers[label], rows)
            scores = self.spectrum.compute_scores(filled)
            class_sums[label] = ObservedSums.from_rows(scores, self._centre_sparse_channels(rows))
        return class_sums

    def compute_moments(
        self, regressions: dict[str, SparseRegression], block: Block
    ) -> dict[str, Moments]:
        """Second pass: the moments of all channels, with the sparse ones imputed."""
        dense_mask = self.e_step.dense_mask
        class_moments = {}
        for label, rows in self.e_step.iter_class_rows(block):
            filled, dense_variance = self.e_step.fill_dense_channels(self.fillers[label], rows)
            complete = np.empty(rows.shape)
            complete[:, dense_mask] = filled
            complete[:, ~dense_mask] = self.sparse_means + regressions[label].impute_columns(
                self.spectrum.compute_scores(filled), self._centre_sparse_channels(rows)
            )
            variance = np.zeros(rows.shape)
            if dense_variance is not None:
                variance[:, dense_mask] = dense_variance
            class_moments[label] = self.e_step.compute_moments(complete, variance)
        return class_moments

    def _centre_sparse_channels(self, rows: FloatArray) -> FloatArray:
        return self.transform.forward(rows)[:, ~self.e_step.dense_mask] - self.sparse_means


def _run_m_step(
    channels: Channels,
    scale_floor: float,
    transform: Transform,
    moments: Moments,
    previous: Estimate | None,
) -> Estimate:
    """Fit a filler to `moments`. The eigenvectors of `previous` warm-start the decomposition."""
    initial_vectors = (
        previous.correlation.truncate(MAX_FILLER_RANK + MAX_FILLER_RANK // 4).eigenvectors
        if previous
        else None
    )
    correlation, filler = run_m_step(
        moments, channels, scale_floor, initial_vectors, MAX_FILLER_RANK, transform
    )
    return Estimate(moments, correlation, filler)


def _has_converged(previous: Estimate, current: Estimate) -> bool:
    change = np.abs(
        current.correlation.eigenvalues[:MAX_FILLER_RANK]
        - previous.correlation.eigenvalues[:MAX_FILLER_RANK]
    ).sum()
    return bool(change <= _EIGENVALUE_TOLERANCE * current.correlation.total_variance)
