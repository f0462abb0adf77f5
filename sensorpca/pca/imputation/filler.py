"""Imputation of missing values from the observed channels of the same row."""

from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from sensorpca.pca.covariance.spectrum import Spectrum
from sensorpca.pca.imputation.conditioning import (
    Gaussian,
    fill_gaps,
    pack_gaussian,
    predict_leave_one_out,
)
from sensorpca.pca.imputation.small_matrices import compute_inverse_cholesky
from sensorpca.pca.transforms import IDENTITY, Transform, convert_to_raw_units
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.threads import run_in_parallel

MAX_FILLER_RANK = 40  # the maximum number of factors
_MIN_PARALLEL_CELL_COUNT = 50_000
_NO_VARIANCE = np.zeros((0, 0))


class Filler(msgspec.Struct, frozen=True, dict=True):
    """A Gaussian with low-rank plus diagonal covariance, which imputes conditional means.

    The low-rank part is that of probabilistic PCA (Tipping and Bishop 1999). As in factor analysis,
    each channel has its own noise variance.

    For y = (transform(x) − mean) / noise_std, the Woodbury identity gives the precision matrix I −
    U U′, with U = `factors`. At rank r, a row with m of its n channels missing then costs O(nr + m
    r min(m, r)).
    """

    mean: FloatArray  # (channels,)
    noise_std: FloatArray  # (channels,)
    factors: FloatArray  # (channels, rank)
    unique_variance: FloatArray  # (channels,): not explained by other channels
    transform: Transform = IDENTITY

    @classmethod
    def from_spectrum(
        cls, correlation: Spectrum, row_count: float, transform: Transform = IDENTITY
    ) -> Self:
        """Fit to the leading eigenpairs of a correlation matrix estimated from `row_count` rows."""
        channel_count = len(correlation.diagonal)
        rank = max(min(MAX_FILLER_RANK, channel_count - 1, int(row_count / 3)), 0)
        eigenvalues = correlation.eigenvalues[:rank]
        mean_discarded_eigenvalue = max(correlation.total_variance - eigenvalues.sum(), 0) / (
            channel_count - rank
        )
        loadings = correlation.eigenvectors[:, :rank] * np.sqrt(
            np.maximum(eigenvalues - mean_discarded_eigenvalue, 0)
        )
        # Zero the loadings of constant channels: scaling would amplify their rounding error.
        loadings[correlation.diagonal == 0] = 0
        unique_variance = np.maximum(correlation.diagonal - (loadings**2).sum(axis=1), 0)
        # Regularise: a small sample overstates how well channels predict each other.
        noise_std = np.sqrt(unique_variance + max(rank / row_count, 1e-6))
        loadings /= noise_std[:, None]
        factors = loadings @ compute_inverse_cholesky(np.eye(rank) + loadings.T @ loadings)
        scale = correlation.scale
        return cls(
            correlation.centre, noise_std * scale, factors, unique_variance * scale**2, transform
        )

    def fill(self, rows: FloatArray, min_coverage: float = 0) -> FloatArray:
        """Return a copy of the raw `rows` with gaps imputed; all NaN below `min_coverage`."""
        filled = self.transform.forward(rows).copy()
        self._fill_gaps(
            filled, _NO_VARIANCE, _compute_min_value_count(min_coverage, len(self.mean))
        )
        if self.transform != IDENTITY:
            filled = np.where(np.isnan(rows + filled), self.transform.inverse(filled), rows)
        return filled

    def compute_conditional_moments(
        self, raw_rows: FloatArray
    ) -> tuple[FloatArray, FloatArray | None]:
        """Return transformed rows with conditional means in the gaps, and each cell's variance.

        Both have shape (rows, channels). The variance is None if there are no gaps.
        """
        rows = self.transform.forward(raw_rows)
        if not np.isnan(rows).any():
            return rows, None
        filled = rows.copy()
        variance = np.zeros(rows.shape)
        self._fill_gaps(filled, variance, 0.0)
        return filled, variance

    def predict_leave_one_out(self, raw_row: FloatArray) -> FloatArray:
        """Predict each value from all others. Returns (2, channels): prediction, standard error."""
        row = np.ascontiguousarray(self.transform.forward(raw_row))
        result = predict_leave_one_out(self._gaussian, row)
        if self.transform == IDENTITY:
            return result
        predicted, standard_error = result
        return np.array(convert_to_raw_units(self.transform, centre=predicted, std=standard_error))

    def _fill_gaps(self, rows: FloatArray, variance: FloatArray, min_value_count: float) -> None:
        gaussian = self._gaussian
        half = len(rows) // 2
        if rows.size < _MIN_PARALLEL_CELL_COUNT:
            fill_gaps(gaussian, rows, variance, min_value_count)
            return
        halves = slice(half), slice(half, None)
        run_in_parallel(
            lambda row_slice: fill_gaps(
                gaussian, rows[row_slice], variance[row_slice], min_value_count
            ),
            halves,
        )

    @cached_property
    def _gaussian(self) -> Gaussian:
        return pack_gaussian(self.mean, self.noise_std, self.factors, self.unique_variance)


def _compute_min_value_count(min_coverage: float, channel_count: int) -> float:
    return max(float(min_coverage) * channel_count, 1.0)


def has_min_coverage(rows: FloatArray, min_coverage: float) -> BoolArray:
    """Return the mask, shape (rows,), of the rows with enough values to impute the rest."""
    mask: BoolArray = (rows == rows).sum(axis=1) >= _compute_min_value_count(
        min_coverage, rows.shape[1]
    )
    return mask
