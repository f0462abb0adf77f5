"""Expected T² and SPE of a held-out row.

A basis fits its training rows better than new ones, and with more channels than rows it may fit
them exactly. This is leave-one-out cross-validation for an average row, computed from the
eigenvalues alone.
"""

from typing import Self

import msgspec
import numpy as np

from sensorpca.pca.basis import Basis

# The in-sample mean is used if the held-out mean is within this factor of it.
_MIN_CORRECTION_RATIO = 1.15


class HeldOutMeans(msgspec.Struct, frozen=True):
    basis: Basis  # truncated to the rank of its training rows
    t2: float
    spe: float

    @classmethod
    def from_basis(cls, basis: Basis, row_count: float, standardised: bool) -> Self:
        """Estimate the means for a basis that was fitted to `row_count` rows."""
        basis = basis.nondegenerate
        rank = max(round(row_count) - 1, 1)
        basis = basis.truncate(rank) if rank < basis.components else basis
        t2, spe = _estimate_means(basis, row_count, standardised)
        return cls(basis, t2, spe)


def _estimate_means(basis: Basis, row_count: float, standardised: bool) -> tuple[float, float]:
    component_count = basis.components
    residual_variance = float(basis.residual_variance.sum())
    training_count = max(row_count - 1, 1)
    tolerance = 1e-12 * basis.eigenvalues.sum()
    discarded_count = min(training_count, len(basis.channels)) - component_count
    # The average row's squared score on each axis, plus one axis for its residual. The discarded
    # axes are assumed to have equal variances.
    squared_scores = variances = basis.eigenvalues
    if discarded_count >= 1 and residual_variance > tolerance:
        variances = np.append(variances, residual_variance / discarded_count)
        squared_scores = np.append(squared_scores, residual_variance)
        residual_variance = 0
    # Removing the row from the moments is a rank-one downdate.
    average_row = np.sqrt(squared_scores)
    eigenvalues, axes = np.linalg.eigh(
        np.diag(variances) - np.outer(average_row, average_row) / training_count
    )
    retained_mask = (np.arange(len(eigenvalues)) >= len(eigenvalues) - component_count) & (
        eigenvalues > tolerance
    )
    held_out_squares = (average_row @ axes) ** 2 * row_count / training_count
    if standardised:  # the scale s is an estimate, and E[1 / s²] > 1 / σ²
        held_out_squares *= training_count / max(row_count - 3, 1)
    t2 = (
        float((held_out_squares[retained_mask] / eigenvalues[retained_mask]).sum())
        or component_count
    )
    spe = (
        float(held_out_squares[~retained_mask].sum() + residual_variance + tolerance)
        or basis.mean_spe
    )
    return _choose_mean(t2, component_count), _choose_mean(spe, basis.mean_spe)


def _choose_mean(held_out: float, in_sample: float) -> float:
    return (
        in_sample
        if 1 / _MIN_CORRECTION_RATIO < held_out / in_sample < _MIN_CORRECTION_RATIO
        else held_out
    )
