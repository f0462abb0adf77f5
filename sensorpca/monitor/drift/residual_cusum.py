"""Large residuals in many channels at once: a CUSUM for each channel, and one for their share."""

import numpy as np

from sensorpca.expectation.expectation import HourExpectation
from sensorpca.expectation.hours import Hour
from sensorpca.monitor import thresholds as th
from sensorpca.monitor.cusum import update_cusum
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import BoolArray, FloatArray, StructArray
from sensorpca.util.compiled import compiled
from sensorpca.util.timestamps import FloatTimestampArray

_BUFFER_HOURS = 24
_ERROR_MEMORY_HOURS = 8
_PENDING_EVIDENCE = 0.6


class ResidualCusum(PerChannel):
    evidence: FloatArray = per_channel()
    is_active: FloatArray = per_channel()
    onset: FloatTimestampArray = per_channel()
    mean_squared_error: FloatArray = per_channel()
    recent_means: FloatArray = per_channel(
        _BUFFER_HOURS, fill_value=np.nan
    )  # a ring buffer of hours
    hour_count: int = 0
    area_evidence: float = 0  # that the large residuals are widespread
    is_pending: bool = False  # many channels have evidence, but drift is not confirmed yet

    def update(
        self,
        hour: Hour,
        expectation: HourExpectation,
        channel_info: StructArray,
        is_excluded: BoolArray,
    ) -> bool:
        """Add an hour, except where `is_excluded`. Returns whether drift is confirmed."""
        buffer_row = self.recent_means[self.hour_count % _BUFFER_HOURS]
        self.hour_count += 1
        self.area_evidence, is_confirmed, self.is_pending = _update_residual_tests(
            self.evidence,
            self.is_active,
            self.onset,
            self.mean_squared_error,
            float(self.area_evidence),
            hour.observed,
            expectation.expected,
            channel_info,
            is_excluded,
            expectation.dispersion,
            expectation.is_holiday,
            hour.start,
            buffer_row,
        )
        return is_confirmed

    @property
    def active_mask(self) -> BoolArray:
        mask: BoolArray = self.is_active > 0
        return mask

    @property
    def median_onset(self) -> int:
        return int(np.median(self.onset[self.active_mask]))

    @property
    def active_squared_errors(self) -> FloatArray:
        """`mean_squared_error` of the channels with an active test, and zero for the others."""
        return np.where(self.active_mask, self.mean_squared_error, 0)

    def reset_tests(self) -> None:
        self.evidence[:] = self.is_active[:] = self.onset[:] = self.mean_squared_error[:] = 0
        self.area_evidence = 0
        self.is_pending = False


@compiled
def _update_residual_tests(
    evidence: FloatArray,
    is_active: FloatArray,
    onset: FloatArray,
    mean_squared_error: FloatArray,
    area_evidence: float,
    observed: StructArray,
    all_expected: StructArray,
    channel_info: StructArray,
    is_excluded: BoolArray,
    dispersion: float,
    is_holiday: bool,
    hour_start: int,
    means_out: FloatArray,
) -> tuple[float, bool, bool]:
    """Returns the new `area_evidence`, whether drift is confirmed, and whether it is pending."""
    is_tested = np.zeros(len(observed), np.bool_)
    is_tested_and_active = np.zeros(len(observed), np.bool_)
    has_evidence = np.zeros(len(observed), np.bool_)
    rising_minus_falling = 0  # among the active tests
    for column in range(len(observed)):
        expected, mean = all_expected[column], observed[column].mean
        means_out[column] = np.nan if is_excluded[column] else mean
        if is_excluded[column]:
            evidence[column] = is_active[column] = 0
        elif not np.isnan(expected.z_score + expected.cross_prediction):
            # The error must be large against both predictors, its standard error and its range.
            error = np.fmin(abs(mean - expected.value), 2 * abs(mean - expected.baseline))
            score = error / (expected.std_error * dispersion) - th.RESIDUAL_ALLOWANCE
            if is_holiday or error < th.MIN_RESIDUAL_SIZE * expected.std:
                score = min(score, 0.0)
            onset[column] = onset[column] if evidence[column] else hour_start
            evidence[column], is_tested_and_active[column] = update_cusum(
                th.RESIDUAL_TEST, evidence[column], is_active[column] > 0, score
            )
            is_active[column] = is_tested_and_active[column]
            is_tested[column] = True
            step = (mean - expected.value) ** 2 - mean_squared_error[column]
            mean_squared_error[column] += step / _ERROR_MEMORY_HOURS
            has_evidence[column] = evidence[column] > _PENDING_EVIDENCE
            rising_minus_falling += is_tested_and_active[column] * (2 * (score > 0) - 1)
    if is_holiday or not _is_widespread(is_tested_and_active, is_tested, channel_info):
        area_score = -np.inf
        is_pending = _is_widespread(has_evidence, is_tested, channel_info)
    else:
        # If most residuals are small again, the active tests may be left over from a jam.
        area_score = np.inf if rising_minus_falling >= 0 else 0.0
        is_pending = True
    area_evidence, is_confirmed = update_cusum(
        th.WIDESPREAD_RESIDUAL_TEST, area_evidence, False, area_score
    )
    return area_evidence, is_confirmed, is_pending


@compiled
def _is_widespread(mask: BoolArray, is_tested: BoolArray, channel_info: StructArray) -> bool:
    """Whether `mask` has enough detectors, and enough of the tested channels of one measure."""
    masked_by_measure = np.zeros(len(channel_info), np.int64)
    tested_by_measure = np.zeros(len(channel_info), np.int64)
    masked_by_detector = np.zeros(len(channel_info), np.int64)
    detector_count = 0
    for column in range(len(channel_info)):
        info = channel_info[column]
        masked_by_measure[info.measure_index] += mask[column]
        tested_by_measure[info.measure_index] += is_tested[column]
        detector_count += mask[column] and not masked_by_detector[info.detector_index]
        masked_by_detector[info.detector_index] += mask[column]
    has_enough_channels = False
    for measure in range(len(channel_info)):
        min_count = th.DRIFT_CHANNEL_SHARE * max(tested_by_measure[measure], 10)
        has_enough_channels |= masked_by_measure[measure] >= min_count
    return has_enough_channels and detector_count >= th.MIN_PATTERN_DETECTORS
