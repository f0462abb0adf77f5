import numpy as np
import pytest
from numpy.testing import assert_allclose

from sensorpca.pca.imputation.conditioning import fill_gaps, pack_gaussian, predict_leave_one_out
from sensorpca.pca.imputation.small_matrices import compute_inverse_cholesky


@pytest.mark.parametrize("size", [0, 1, 3, 4, 7, 8, 9, 33, 40])
def test_inverse_cholesky_equals_numpy(size):
    rows = np.random.default_rng(size).normal(size=(60, size))
    matrix = rows.T @ rows
    assert_allclose(
        compute_inverse_cholesky(matrix), np.linalg.inv(np.linalg.cholesky(matrix)).T, atol=1e-12
    )


@pytest.mark.parametrize(("channel_count", "rank"), [(2, 0), (2, 1), (9, 4), (30, 13), (61, 40)])
def test_conditioning_equals_dense_precision_matrix_for_every_gap_count(channel_count, rank):
    rng = np.random.default_rng(0)
    factors = 0.9 * np.linalg.qr(rng.normal(size=(channel_count, channel_count)))[0][:, :rank]
    precision = np.eye(channel_count) - factors @ factors.T
    gaussian = pack_gaussian(
        np.zeros(channel_count), np.ones(channel_count), factors, np.zeros(channel_count)
    )
    # Each gap pattern appears twice, to exercise the reuse of its Cholesky factor.
    gap_masks = np.array(
        [rng.permutation(channel_count) < gap_count for gap_count in range(channel_count)]
    )
    gap_masks = gap_masks.repeat(2, axis=0)
    rows = np.where(gap_masks, np.nan, rng.normal(size=gap_masks.shape))
    filled = rows.copy()
    filled_without_variance = rows.copy()
    variance = np.zeros(rows.shape)
    fill_gaps(gaussian, filled, variance, 0.0)
    fill_gaps(gaussian, filled_without_variance, np.zeros((0, 0)), 0.0)
    assert_allclose(filled_without_variance, filled, atol=1e-12)

    def compute_conditional(row, gap_mask):
        covariance = np.linalg.inv(precision[np.ix_(gap_mask, gap_mask)])
        return -covariance @ precision[np.ix_(gap_mask, ~gap_mask)] @ row[~gap_mask], covariance

    for row_index, (row, gap_mask) in enumerate(zip(rows, gap_masks, strict=True)):
        mean, covariance = compute_conditional(row, gap_mask)
        assert_allclose(filled[row_index, gap_mask], mean, atol=1e-12)
        assert_allclose(variance[row_index, gap_mask], covariance.diagonal() - 1, atol=1e-12)
        column = (~gap_mask).argmax()  # the first observed column
        mean, covariance = compute_conditional(row, gap_mask | (np.arange(channel_count) == column))
        expected = mean[column], covariance[column, column] ** 0.5
        assert_allclose(predict_leave_one_out(gaussian, row)[:, column], expected, atol=1e-12)
