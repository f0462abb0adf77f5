"""Estimation of the share of the residual variance that is per-channel noise.

Noise is uncorrelated both in time and across channels. Half the mean square successive difference
(von Neumann 1941) estimates the serially uncorrelated variance. It is computed for the residuals,
and for the errors of predicting each channel from all others. Both overestimate the noise, so the
smaller is used.
"""

import msgspec
import numpy as np

from sensorpca.pca.online.model import Model
from sensorpca.pca.scoring.scores import Scores
from sensorpca.util.arrays import FloatArray, IntArray

# One pair of consecutive intervals is sampled per stride. It is prime, so that the pairs cover all
# times of day.
_SAMPLING_STRIDE = 11
_MIN_PAIR_COUNT = 5
_SUBSAMPLING_PAIR_COUNT = 250  # above this, the stride is squared
# cap relative to the mean pair, so that one blockage cannot dominate
_MAX_PAIR_RATIO = 10
_VARIANCE_TOLERANCE = 1e-20  # relative to a channel's variance


class _IntervalErrors(msgspec.Struct, frozen=True):
    """The errors of one interval, in the basis's scale. NaN where there was no usable value."""

    time: int
    basis_number: int
    residuals: FloatArray  # (channels,)
    leave_one_out_errors: FloatArray  # (channels,): each value minus its prediction from the others


class NoiseEstimator(msgspec.Struct):
    pair_count: int = 0
    residual_squares: float = 0  # summed over both intervals of each pair
    residual_difference_squares: float = 0  # of the differences within pairs
    leave_one_out_difference_squares: float = 0
    pending_errors: _IntervalErrors | None = None  # the first interval of the incomplete pair

    @property
    def share(self) -> float | None:
        """Noise as a share of the residual variance. None below `_MIN_PAIR_COUNT` pairs."""
        if self.pair_count < _MIN_PAIR_COUNT:
            return None
        return (
            min(
                self.residual_difference_squares,
                self.leave_one_out_difference_squares,
                self.residual_squares,
            )
            / self.residual_squares
        )

    def add(self, times: IntArray, rows: FloatArray, scores: Scores, model: Model) -> None:
        """Accumulate raw rows (rows, model channels) and their scores, before they are learned."""
        basis = model.basis
        assert basis is not None
        for row_index in np.flatnonzero(times // model.step % _SAMPLING_STRIDE < 2).tolist():
            time = times.item(row_index)
            cycle, phase = divmod(time // model.step, _SAMPLING_STRIDE)
            is_skipped = (
                self.pair_count >= _SUBSAMPLING_PAIR_COUNT and cycle % _SAMPLING_STRIDE != 0
            )
            if is_skipped or np.isnan(scores.spe[row_index]):
                continue
            predicted, _ = model.get_filler().predict_leave_one_out(rows[row_index])
            leave_one_out_errors = basis.standardise(rows[row_index]) - basis.standardise(predicted)
            errors = _IntervalErrors(
                time, basis.number, scores.residuals[row_index].copy(), leave_one_out_errors
            )
            first = self.pending_errors
            self.pending_errors = None if phase else errors
            if first and (first.time + model.step, first.basis_number) == (time, basis.number):
                self._add_pair(first, errors)

    def _add_pair(self, first: _IntervalErrors, second: _IntervalErrors) -> None:
        error_difference = second.leave_one_out_errors - first.leave_one_out_errors
        usable_mask = ~np.isnan(error_difference)
        first_residuals = first.residuals[usable_mask]
        second_residuals = second.residuals[usable_mask]
        pair_squares = float(
            first_residuals @ first_residuals + second_residuals @ second_residuals
        )
        if pair_squares > _VARIANCE_TOLERANCE * len(usable_mask):
            weight = _SAMPLING_STRIDE if self.pair_count >= _SUBSAMPLING_PAIR_COUNT else 1.0
            if self.pair_count:
                subsampled_count = max(self.pair_count - _SUBSAMPLING_PAIR_COUNT, 0)
                total_weight = self.pair_count + (_SAMPLING_STRIDE - 1) * subsampled_count
                weight *= min(
                    _MAX_PAIR_RATIO * self.residual_squares / total_weight / pair_squares, 1
                )
            self.pair_count += 1
            self.residual_squares += weight * pair_squares
            residual_difference = second_residuals - first_residuals
            self.residual_difference_squares += weight * float(np.square(residual_difference).sum())
            self.leave_one_out_difference_squares += weight * float(
                np.square(error_difference[usable_mask]).sum()
            )
