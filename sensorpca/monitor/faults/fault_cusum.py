"""An hourly CUSUM for each fault cause and channel.

A channel with an active test other than `silent` is *suspect*. It is quarantined: the model does
not learn from it, and the virtual detectors are computed without it.
"""

import numpy as np

from sensorpca.expectation.expectation import HourExpectation, TrainingMasks
from sensorpca.expectation.hours import Hour
from sensorpca.monitor import thresholds as th
from sensorpca.monitor.cusum import update_cusum
from sensorpca.monitor.faults.scores import (
    CAUSE_COUNT,
    CAUSE_NAMES,
    CAUSE_TESTS,
    ERRATIC,
    HIGH,
    LOW,
    SILENT,
    Cause,
    compute_detector_flags,
    score_hard_faults,
    score_inconsistencies,
)
from sensorpca.pca.block import reindex_columns
from sensorpca.pca.online.recalibration import Recalibration
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import BoolArray, FloatArray, StructArray
from sensorpca.util.compiled import compiled
from sensorpca.util.timestamps import FloatTimestampArray

HARD_FAULTS = slice(0, LOW)
INCONSISTENCIES = slice(LOW, CAUSE_COUNT)
SILENCE = slice(SILENT, SILENT + 1)
_REGRESSION_DECAY = 0.99  # per hour


class FaultCusum(PerChannel):
    # The rows of the next three arrays. They are stored, so that a new cause needs no migration.
    cause_names: tuple[str, ...] = CAUSE_NAMES
    evidence: FloatArray = per_channel(CAUSE_COUNT)
    onset: FloatTimestampArray = per_channel(CAUSE_COUNT)
    active_hours: FloatArray = per_channel(CAUSE_COUNT)
    reported_hours: FloatArray = per_channel()
    nonzero_hours: FloatArray = per_channel()
    last_constant_value: FloatArray = per_channel(
        fill_value=np.nan
    )  # NaN if the last hour's values varied
    last_expected_value: FloatArray = per_channel(fill_value=np.nan)
    steady_level: FloatArray = per_channel(
        fill_value=np.nan
    )  # which the hourly means have stayed close to
    # While a channel is inconsistent, decaying sums for the regression of observed means y on
    # expected values x. The rows are 1, x, y, x², xy and y².
    regression_sums: FloatArray = per_channel(6)
    gain: FloatArray = per_channel(fill_value=1)  # its accepted level over its original one

    def __post_init__(self) -> None:
        arrays = self.evidence, self.onset, self.active_hours
        has_row_per_name = all(len(array) == len(self.cause_names) for array in arrays)
        if self.cause_names != CAUSE_NAMES and has_row_per_name:  # else the shape check raises
            self.evidence, self.onset, self.active_hours = (
                reindex_columns(array.T, self.cause_names, CAUSE_NAMES, 0).T.copy()
                for array in arrays
            )
            self.cause_names = CAUSE_NAMES
        super().__post_init__()

    def get_active_mask(self, causes: slice, min_hours: float = 0.0) -> BoolArray:
        """The channels for which any of `causes` has been active for more than `min_hours`."""
        return _find_columns_above(self.active_hours[causes], min_hours)

    def get_suspect_mask(self) -> BoolArray:
        """Silence makes no channel suspect, since its next value is as good as any."""
        return _find_columns_above(self.active_hours[SILENT + 1 :], 0.0)

    def get_established_fault_mask(self) -> BoolArray:
        """The channels whose fault cannot be part of a drift: it is hard, or has lasted."""
        return _find_established_faults(self.active_hours)

    def update(
        self,
        hour: Hour,
        expectation: HourExpectation,
        channel_info: StructArray,
        is_suspect: BoolArray,
        is_paused: BoolArray,
    ) -> TrainingMasks:
        """Add an hour's scores to the evidence, except for the channels with `is_paused`."""
        is_repeat, is_trusted, is_usable = _update_evidence(
            self.evidence,
            self.onset,
            self.active_hours,
            self.reported_hours,
            self.nonzero_hours,
            self.last_constant_value,
            self.last_expected_value,
            self.steady_level,
            self.regression_sums,
            hour.observed,
            expectation.expected,
            channel_info,
            is_suspect,
            is_paused,
            hour.start,
            hour.row_count,
            expectation.dispersion,
            expectation.is_holiday,
        )
        return TrainingMasks(is_repeat, is_trusted, is_usable)

    def activate_tests(self, mask: BoolArray, cause: Cause) -> None:
        self.evidence[cause, mask] = 1
        self.active_hours[cause, mask] = self.active_hours[cause, mask].clip(min=1)

    def reset_tests(self, mask: BoolArray, causes: slice = slice(None)) -> None:
        self.evidence[causes, mask] = self.active_hours[causes, mask] = 0

    def reset_channels(self, mask: BoolArray) -> None:
        """If these channels report again, they are tested as new ones."""
        self.reset_tests(mask)
        self.reported_hours[mask] = self.nonzero_hours[mask] = 0

    @property
    def regression_hours(self) -> FloatArray:
        """The weight of the hours from which each inconsistent channel's level is estimated."""
        hours: FloatArray = self.regression_sums[0]
        return hours

    def estimate_level_ratios(self) -> FloatArray:
        """Each inconsistent channel's recent observed total over its expected one; else NaN."""
        _, expected_sum, observed_sum, *_ = self.regression_sums
        ratios: FloatArray = observed_sum / np.where(expected_sum, expected_sum, np.nan)
        return ratios

    def get_reverted_mask(self) -> BoolArray:
        """The channels that were accepted at a new level, and are back at their original one."""
        was_recalibrated = np.abs(self.gain - 1) > th.ORIGINAL_LEVEL_TOLERANCE
        total_gain = self.estimate_level_ratios() * self.gain
        is_reverted: BoolArray = was_recalibrated & (
            np.abs(total_gain - 1) < th.ORIGINAL_LEVEL_TOLERANCE
        )
        return is_reverted & self.get_active_mask(
            INCONSISTENCIES, float(th.MIN_RECALIBRATION_HOURS)
        )

    def fit_recalibration(self, column: int) -> Recalibration:
        """Regress an inconsistent channel's observed means y on its expected values x."""
        weight, *sums = self.regression_sums[:, column]
        mean_x, mean_y, mean_xx, mean_xy, mean_yy = np.array(sums) / max(weight, 1e-9)
        variance = mean_xx - mean_x * mean_x
        covariance = mean_xy - mean_x * mean_y
        # Where x hardly varies, the slope is shrunk towards the ratio of the means.
        prior_gain = abs(mean_y / mean_x) if mean_x else 1
        penalty = 0.01 * mean_x * mean_x + 1e-200
        gain = float(np.clip((covariance + penalty * prior_gain) / (variance + penalty), 1e-3, 1e3))
        noise = max(mean_yy - mean_y * mean_y - 2 * gain * covariance + gain**2 * variance, 0)
        offset = float(mean_y - gain * mean_x)
        return Recalibration(self.channels[column], gain, offset, float(noise))


@compiled
def _find_columns_above(table: FloatArray, threshold: float) -> BoolArray:
    """The columns of `table` that have any value above `threshold`."""
    mask = np.zeros(table.shape[1], np.bool_)
    for row in range(len(table)):
        for column in range(len(mask)):
            mask[column] |= table[row, column] > threshold
    return mask


@compiled
def _find_established_faults(active_hours: FloatArray) -> BoolArray:
    mask = _find_columns_above(active_hours[LOW:], float(th.ESTABLISHED_FAULT_HOURS))
    has_hard_fault = _find_columns_above(active_hours[:LOW], 0.0)
    for column in range(len(mask)):
        mask[column] |= has_hard_fault[column]
    return mask


@compiled
def _update_evidence(
    evidence: FloatArray,
    onset: FloatArray,
    active_hours: FloatArray,
    reported_hours: FloatArray,
    nonzero_hours: FloatArray,
    last_constant_value: FloatArray,
    last_expected_value: FloatArray,
    steady_level: FloatArray,
    regression_sums: FloatArray,
    observed: StructArray,
    expected: StructArray,
    channel_info: StructArray,
    is_suspect: BoolArray,
    is_paused: BoolArray,
    hour_start: int,
    row_count: int,
    dispersion: float,
    is_holiday: bool,
) -> tuple[BoolArray, BoolArray, BoolArray]:
    """Score the hour and update the tests. Returns the fields of `TrainingMasks`."""
    channel_count = len(observed)
    scores = np.empty(evidence.shape)
    is_repeat = np.zeros(channel_count, np.bool_)
    detector_flags = compute_detector_flags(observed, expected, channel_info)
    score_hard_faults(
        observed,
        expected,
        channel_info,
        detector_flags,
        row_count,
        evidence,
        reported_hours,
        nonzero_hours,
        last_constant_value,
        last_expected_value,
        steady_level,
        scores,
        is_repeat,
    )
    score_inconsistencies(expected, channel_info, detector_flags, dispersion, is_suspect, scores)
    for cause in range(len(scores)):
        parameters = CAUSE_TESTS[cause]
        max_score = 0.0 if is_holiday and cause >= LOW else np.inf
        for column in range(channel_count):
            old_evidence, old_hours = evidence[cause, column], active_hours[cause, column]
            score = np.minimum(scores[cause, column], max_score)
            # A name that has appeared in only one hour may be a typing error.
            is_tested = reported_hours[column] >= 2 and not is_paused[column]
            if (score > 0 or old_evidence > 0) and is_tested:
                evidence[cause, column], is_active = update_cusum(
                    parameters, old_evidence, old_hours > 0, score
                )
                onset[cause, column] = onset[cause, column] if old_evidence else hour_start
                active_hours[cause, column] = (old_hours + 1) * is_active

    has_hard_fault = _find_columns_above(active_hours[:LOW], 0.0)
    is_inconsistent = _find_columns_above(active_hours[LOW:], 0.0)
    is_beyond_routine = _find_columns_above(active_hours[:LOW], float(th.MAX_ROUTINE_HOURS))
    is_trusted = np.zeros(channel_count, np.bool_)
    is_usable = np.zeros(channel_count, np.bool_)
    for column in range(channel_count):
        if is_paused[column]:
            continue
        inconsistency = evidence[LOW, column] + evidence[HIGH, column] + evidence[ERRATIC, column]
        is_faulty = has_hard_fault[column] or is_inconsistent[column]
        is_doubtful = inconsistency >= th.UNTRUSTED_EVIDENCE
        is_trusted[column] = reported_hours[column] > 0 and not (is_faulty or is_doubtful)
        is_usable[column] = reported_hours[column] > 0 and not is_beyond_routine[column]
        if is_inconsistent[column] or regression_sums[0, column]:
            x, y = expected[column].value, observed[column].mean
            is_skipped = np.isnan(x + y) or has_hard_fault[column]
            terms = 1.0, x, y, x * x, x * y, y * y
            for row in range(len(terms)):
                total = _REGRESSION_DECAY * regression_sums[row, column]
                total += 0.0 if is_skipped else terms[row]
                regression_sums[row, column] = total * is_inconsistent[column]
    return is_repeat, is_trusted, is_usable
