"""Out-of-sample statistics of rows under a frozen basis.

Hotelling's T² (Hotelling 1931) is a row's squared Mahalanobis distance within the components. SPE,
the squared prediction error or Q (Jackson and Mudholkar 1979), is its squared distance from them.
"""

from typing import Self

import msgspec
import numpy as np

from sensorpca.pca.basis import Basis
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.compiled import compiled_fastmath

# Column indices of `Scores.statistics`. UNEXPLAINED and SIGNAL are the sums of the usable channels'
# squared residuals and squared scaled values; SPE is extrapolated to all channels.
T2, SPE, COVERAGE, EXPLAINED, USABLE, UNEXPLAINED, SIGNAL = range(7)


def compute_explained_share(
    residual_sum_of_squares: float, total_sum_of_squares: float
) -> float | None:
    """Return the explained share of variance, or None if the total is zero."""
    return (
        float(1 - residual_sum_of_squares / total_sum_of_squares) if total_sum_of_squares else None
    )


class Scores(msgspec.Struct, frozen=True):
    """Per-row results. Rows below `min_coverage` are NaN, except for COVERAGE and USABLE."""

    virtual: FloatArray  # (rows, components)
    scaled: FloatArray  # (rows, channels); zero where not usable
    residuals: FloatArray  # (rows, channels), scaled; zero where not usable
    statistics: FloatArray  # (rows, 7): the columns named above

    @classmethod
    def from_rows(cls, basis: Basis, filled: FloatArray, usable_mask: BoolArray) -> Self:
        """Score imputed raw rows (rows, channels). `usable_mask` marks the observed cells."""
        scaled = np.ascontiguousarray(basis.standardise(filled))
        virtual = scaled.dot(basis.loadings)
        residuals = virtual.dot(basis.loadings.T)
        statistics = np.empty((len(scaled), SIGNAL + 1))
        whitened = virtual.dot(basis.whitening)
        usable_mask = np.ascontiguousarray(usable_mask)
        _compute_statistics(
            scaled, residuals, whitened, usable_mask, basis.residual_shares, statistics
        )
        return cls(virtual, scaled, residuals, statistics)

    @property
    def t2(self) -> FloatArray:
        return self.statistics[:, T2]

    @property
    def spe(self) -> FloatArray:
        return self.statistics[:, SPE]

    def compute_min_spe(self, row_index: int, basis: Basis, usable_mask: BoolArray) -> float:
        """Return a row's SPE, minimised over the values in its gaps.

        With exactly collinear channels, the imputation error would otherwise dominate the SPE.
        """
        if np.count_nonzero(usable_mask) == len(usable_mask):
            return self.statistics.item(row_index, SPE)
        axes = basis.loadings[usable_mask]
        residual = self.residuals[row_index, usable_mask]
        residual = residual - axes @ np.linalg.lstsq(axes.T @ axes, residual @ axes, rcond=1e-12)[0]
        return float(residual @ residual / max(basis.residual_shares[usable_mask].sum(), 1e-9))

    def compute_contributions(self, row_index: int, basis: Basis) -> FloatArray:
        """Return each channel's share of one row's T² and SPE, shape (2, channels)."""
        gradient = basis.loadings @ (basis.whitening @ (self.virtual[row_index] @ basis.whitening))
        contributions = np.array(
            [np.maximum(self.scaled[row_index] * gradient, 0), self.residuals[row_index] ** 2]
        )
        shares: FloatArray = contributions / (contributions.sum(axis=1, keepdims=True) + 1e-300)
        return shares


@compiled_fastmath
def _compute_statistics(
    scaled: FloatArray,
    reconstructed: FloatArray,
    whitened: FloatArray,
    usable_mask: BoolArray,
    residual_shares: FloatArray,
    out: FloatArray,
) -> None:
    """Overwrite `reconstructed` with residuals, zero the unusable cells, and fill `out`."""
    for row in range(len(scaled)):
        usable_count = usable_share = unexplained = signal = t2 = 0.0
        for column in range(len(residual_shares)):
            weight = 1.0 * usable_mask[row, column]
            value = scaled[row, column] * weight
            residual = value - reconstructed[row, column] * weight
            scaled[row, column] = value
            reconstructed[row, column] = residual
            usable_count += weight
            usable_share += weight * residual_shares[column]
            unexplained += residual * residual
            signal += value * value
        for axis in range(whitened.shape[1]):
            t2 += whitened[row, axis] * whitened[row, axis]
        out[row, T2] = np.nan if np.isnan(signal) else t2
        out[row, SPE] = unexplained / max(usable_share, 1e-9)
        out[row, COVERAGE] = usable_count / len(residual_shares)
        out[row, USABLE] = usable_count
        out[row, UNEXPLAINED] = unexplained
        out[row, SIGNAL] = signal
        # A row exactly at the mean counts as fully explained.
        out[row, EXPLAINED] = 1.0 if signal == 0 else 1 - unexplained / signal
