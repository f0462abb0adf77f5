"""Regression on principal components: truncated (PCR), or shrunk (ridge)."""

from typing import Self

import msgspec
import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.pca.covariance.gram import compute_spectrum, get_scatter_column
from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.covariance.spectrum import Spectrum, compute_channel_stds
from sensorpca.pca.settings import ModelSettings
from sensorpca.util.arrays import FloatArray


class ComponentRegression(msgspec.Struct, frozen=True):
    """The regression of a target on each principal component, valid for any component count."""

    spectrum: Spectrum
    slopes: FloatArray  # (the rank of the inputs,)
    baseline: float  # the prediction without any component

    @classmethod
    def from_moments(
        cls, joint_moments: Moments, inputs: Channels, settings: ModelSettings
    ) -> Self:
        """Fit to `joint_moments`, whose columns are `inputs` followed by the target."""
        moments = joint_moments.select(np.arange(len(inputs)))
        std = compute_channel_stds(moments, inputs, settings.effective_scale_floor)
        spectrum = compute_spectrum(moments, settings.matrix, std)
        cross_covariance = get_scatter_column(joint_moments, -1)[:-1]
        baseline = float(joint_moments.mean[-1])
        if settings.matrix == "autocorrelation":
            cross_covariance = cross_covariance / joint_moments.weight + baseline * moments.mean
            baseline = 0
        else:
            cross_covariance = cross_covariance / joint_moments.divisor
        rank = int((spectrum.eigenvalues > 1e-12 * spectrum.eigenvalues[0]).sum())
        slopes = (
            (cross_covariance / spectrum.scale)
            @ spectrum.eigenvectors[:, :rank]
            / spectrum.eigenvalues[:rank]
        )
        return cls(spectrum, slopes, baseline)

    def compute_coefficients(self, component_count: int) -> tuple[FloatArray, float]:
        """Return the coefficients, in the inputs' raw units, and the intercept."""
        slopes = self.slopes[:component_count]
        spectrum = self.spectrum
        coefficients = spectrum.eigenvectors[:, : len(slopes)] @ slopes / spectrum.scale
        return coefficients, self.baseline - float(spectrum.centre @ coefficients)

    def predict_for_all_counts(self, rows: FloatArray) -> FloatArray:
        """Return the predictions with 0, 1, 2, … components, shape (rows, rank + 1)."""
        increments = self.spectrum.compute_scores(rows, len(self.slopes)) * self.slopes
        return np.cumsum(np.column_stack([np.full(len(rows), self.baseline), increments]), axis=1)


class RidgePath:
    """Ridge regression (Hoerl and Kennard 1970) for several penalties, from one decomposition.

    `scatter` is X′X and `cross` is X′y, for centred inputs X and a centred target y. Both
    `select_by` methods return the slopes of the best-predicting penalty, shape (inputs,).
    """

    def __init__(self, scatter: FloatArray, cross: FloatArray, penalties: FloatArray) -> None:
        self._eigenvalues, self._eigenvectors = np.linalg.eigh(scatter)
        self._cross = cross @ self._eigenvectors
        # Both have shape (penalties, inputs), in the eigenbasis.
        self._shrinkage = 1 / (self._eigenvalues + penalties[:, None])
        self._slopes = self._cross * self._shrinkage

    def select_by_leave_one_out(
        self, inputs: FloatArray, target: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the slopes, and each row's leave-one-out error."""
        rotated = inputs @ self._eigenvectors
        leverage = np.minimum(self._shrinkage @ (rotated**2).T + 1 / len(target), 1 - 1e-9)
        errors = (target - self._slopes @ rotated.T) / (1 - leverage)
        best_index = (errors**2).sum(axis=1).argmin()
        return self._eigenvectors @ self._slopes[best_index], errors[best_index]

    def select_by_gcv(
        self, row_count: float, target_sum_of_squares: float
    ) -> tuple[FloatArray, float]:
        """Return the slopes, and the residual degrees of freedom.

        Generalised cross-validation (Golub, Heath and Wahba 1979) needs only sums, not the rows.
        """
        explained = (self._shrinkage * (2 - self._eigenvalues * self._shrinkage)) @ self._cross**2
        degrees_of_freedom = np.maximum(row_count - 1 - self._shrinkage @ self._eigenvalues, 1e-9)
        errors = np.maximum(target_sum_of_squares - explained, 0) / degrees_of_freedom**2
        # With two rows all penalties tie; use the largest, so that rounding does not decide.
        best_index = errors.argmin() if row_count > 2 else -1
        return self._eigenvectors @ self._slopes[best_index], degrees_of_freedom[best_index]
