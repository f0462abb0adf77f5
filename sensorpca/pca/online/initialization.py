"""Initial moments of channels that have none, estimated from the window of recent rows."""

import msgspec
import numpy as np

from sensorpca.pca.block import Block
from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.covariance.spectrum import Spectrum, create_random_vectors
from sensorpca.pca.imputation.em import (
    compute_expected_moments,
    create_independent_filler,
    run_m_step,
)
from sensorpca.pca.imputation.filler import MAX_FILLER_RANK
from sensorpca.pca.regression import RidgePath
from sensorpca.util.arrays import FloatArray

_EM_ITERATION_COUNT = 6
_RIDGE_PENALTIES = np.logspace(-4, 2, 7)  # multiplied by the number of existing channels


def estimate_initial_moments(window: Block, weights: FloatArray, scale_floor: float) -> Moments:
    """Estimate moments with a fixed number of EM iterations. Exact if `window` has no gaps."""
    rows = window.values
    if not np.isnan(rows).any():
        return Moments.from_rows(rows, weights)
    origin, offset, variance = _compute_observed_moments(rows)
    filler = create_independent_filler(origin + offset, variance)
    vectors = create_random_vectors(len(origin), MAX_FILLER_RANK)
    for _ in range(_EM_ITERATION_COUNT):
        moments = compute_expected_moments(
            *filler.compute_conditional_moments(rows), weights, origin
        )
        correlation, filler = run_m_step(
            moments, window.channels, scale_floor, vectors, MAX_FILLER_RANK // 4
        )
        vectors = correlation.truncate(MAX_FILLER_RANK).eigenvectors
        del moments, correlation  # two scatter matrices may not fit in memory
    return compute_expected_moments(*filler.compute_conditional_moments(rows), weights, origin)


def append_joining_channels(
    moments: Moments, correlation: Spectrum, existing_rows: FloatArray, joining_rows: FloatArray
) -> Moments:
    """Extend `moments` by regressing the joining channels on the existing channels' components.

    `existing_rows` (rows, existing channels) is complete; `joining_rows` (rows, joining channels)
    may contain NaN. A joining channel is modelled as a linear combination of the existing ones plus
    a residual. This keeps the scatter matrix positive semi-definite, and extrapolates a few days of
    rows to the long-run moments. It is the factored likelihood of Anderson (1957), with a ridge
    regression.
    """
    scores = correlation.compute_scores(existing_rows)
    penalties = existing_rows.shape[1] * _RIDGE_PENALTIES
    origin, offset, _ = _compute_observed_moments(joining_rows)
    slopes = np.zeros((scores.shape[1], joining_rows.shape[1]))
    residuals = np.zeros_like(joining_rows)
    for column, values in enumerate((joining_rows - origin - offset).T):
        observed_mask = ~np.isnan(values)
        score_mean = scores[observed_mask].mean(axis=0)
        inputs = scores[observed_mask] - score_mean
        target = values[observed_mask]
        ridge = RidgePath(inputs.T @ inputs, target @ inputs, penalties)
        slopes[:, column], held_out_errors = ridge.select_by_leave_one_out(inputs, target)
        offset[column] -= score_mean @ slopes[:, column]
        residuals[observed_mask, column] = held_out_errors / np.sqrt(observed_mask.sum() - 1)
    # (existing channels, joining channels)
    coefficients = correlation.eigenvectors / correlation.scale[:, None] @ slopes
    cross_scatter = moments.scatter @ coefficients
    joining_scatter = coefficients.T @ cross_scatter + moments.divisor * (residuals.T @ residuals)
    return msgspec.structs.replace(
        moments,
        origin=np.concatenate([moments.origin, origin]),
        mean_offset=np.concatenate([moments.mean_offset, offset]),
        scatter=np.block(
            [
                [moments.scatter, cross_scatter],
                [cross_scatter.T, (joining_scatter + joining_scatter.T) / 2],
            ]
        ),
    )


def _compute_observed_moments(rows: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each column's first non-NaN value, its mean minus that value, and its variance."""
    origin = rows[np.isnan(rows).argmin(axis=0), np.arange(rows.shape[1])]
    return origin, np.nanmean(rows - origin, axis=0), np.nanvar(rows - origin, axis=0)
