"""Moments of sparse channels: those observed in few rows, such as a two-day-old detector's.

EM converges on a channel's covariances at a rate equal to its coverage, so these would need
hundreds of passes. Instead, each is regressed on the dense channels' scores over its observed rows,
and the regression is extrapolated to all rows: the factored likelihood of Anderson (1957).

The streaming model does the same for joining channels, from its buffered rows. A table is read one
partition at a time, so here the regression is computed from sums of products.
"""

from typing import Self

import msgspec
import numpy as np

from sensorpca.pca.regression import RidgePath
from sensorpca.util.arrays import BoolArray, FloatArray

# Candidate ridge penalties, to be multiplied by the number of dense channels. A smaller penalty
# would overfit the slopes of components with little variance in the observed rows.
_PENALTIES = np.logspace(-1.5, 2, 8)
_MIN_OBSERVED_ROWS = 20
_CONSTANT_INDEX = 0  # the products of the constant term are the row count and the plain sums


def is_sparse(coverage: FloatArray) -> BoolArray:
    """Mark the channels with a coverage far below the median or the maximum.

    The second test applies if most channels are new, and EM would not converge in its passes.
    """
    sparse_mask: BoolArray = coverage < max(np.median(coverage) / 2, coverage.max() / 4)
    return sparse_mask


class ObservedSums(msgspec.Struct):
    """For each sparse channel, the Gram matrix of (1, scores, value) over its observed rows."""

    row_count: int  # of all rows, observed or not
    products: FloatArray  # (sparse channels, components + 2, components + 2)

    @classmethod
    def from_rows(cls, scores: FloatArray, values: FloatArray) -> Self:
        """`scores` has shape (rows, components), and `values` (rows, sparse channels)."""
        regressors = np.column_stack([np.ones(len(scores)), scores])
        term_count = regressors.shape[1] + 1
        products = np.empty((values.shape[1], term_count, term_count))
        for channel_index, series in enumerate(values.T):
            observed_mask = ~np.isnan(series)
            terms = np.column_stack([regressors[observed_mask], series[observed_mask]])
            products[channel_index] = terms.T @ terms
        return cls(len(scores), products)

    def merge(self, other: Self) -> None:
        self.row_count += other.row_count
        self.products = self.products + other.products


class SparseRegression(msgspec.Struct, frozen=True):
    """Each sparse channel's ridge regression on the scores."""

    intercepts: FloatArray  # (sparse channels,)
    slopes: FloatArray  # (components, sparse channels)
    # Factors that scale a channel's observed residuals to the sum of squares of all rows.
    residual_scales: FloatArray

    def impute_columns(self, scores: FloatArray, values: FloatArray) -> FloatArray:
        """Return complete columns with the moments that the channels would have over all rows."""
        predicted = self.intercepts + scores @ self.slopes
        residuals = np.where(np.isnan(values), 0, self.residual_scales * (values - predicted))
        return predicted + residuals


def fit_sparse_regressions(
    class_sums: dict[str, ObservedSums], dense_channel_count: int
) -> dict[str, SparseRegression]:
    """Fit each class. Where a channel has under `_MIN_OBSERVED_ROWS` in one, pool all classes."""
    pooled_row_count = sum(sums.row_count for sums in class_sums.values())
    pooled_products = np.asarray(sum(sums.products for sums in class_sums.values()))
    regressions = {}
    for label, sums in class_sums.items():
        fits = [
            _fit_ridge(products, sums.row_count, dense_channel_count)
            if products[_CONSTANT_INDEX, _CONSTANT_INDEX] >= _MIN_OBSERVED_ROWS
            else _fit_ridge(pooled, pooled_row_count, dense_channel_count)
            for products, pooled in zip(sums.products, pooled_products, strict=True)
        ]
        intercepts, slopes, residual_scales = map(np.array, zip(*fits, strict=True))
        regressions[label] = SparseRegression(intercepts, slopes.T, residual_scales)
    return regressions


def _fit_ridge(
    products: FloatArray, row_count: int, dense_channel_count: int
) -> tuple[float, FloatArray, float]:
    """Return one channel's intercept, slopes and residual scale, from its Gram matrix."""
    observed_count = max(products[_CONSTANT_INDEX, _CONSTANT_INDEX], 1)
    # In `means` and `scatter`, the scores come first and the channel's value last.
    means = products[_CONSTANT_INDEX, 1:] / observed_count
    scatter = products[1:, 1:] - observed_count * np.outer(means, means)
    ridge = RidgePath(scatter[:-1, :-1], scatter[-1, :-1], dense_channel_count * _PENALTIES)
    slopes, degrees_of_freedom = ridge.select_by_gcv(observed_count, scatter[-1, -1])
    residual_scale = np.sqrt(1 + (row_count - observed_count) / max(degrees_of_freedom, 1))
    return means[-1] - means[:-1] @ slopes, slopes, residual_scale
