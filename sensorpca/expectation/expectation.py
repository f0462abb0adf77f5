"""Each channel's expected mean for an hour, and its standard error.

Two predictors are combined. The cross-channel predictor is a day or two old, so it has not yet
learned a fault that is being tested for. The profile gives a seasonal baseline. Holidays need no
list: they are the hours that fit a day type with less traffic.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.expectation.calendar import DAY_TYPE_COUNT, QUARTERS_PER_DAY, SLOT_COUNT
from sensorpca.expectation.cross_channel import CrossChannelPredictor
from sensorpca.expectation.hours import Hour
from sensorpca.expectation.profile import Profile
from sensorpca.expectation.seasonal_table import interpolate_mean, replace_day_type, shift_position
from sensorpca.expectation.slot_statistics import (
    ABSENCE_SHARE,
    BIAS,
    OUTLIER_Z,
    REPEAT_SHARE,
    VARIANCE,
    ZERO_SHARE,
    SlotStatistics,
)
from sensorpca.pca.block import Channels, reindex_columns
from sensorpca.pca.online.model import Model
from sensorpca.pca.online.recalibration import Recalibration
from sensorpca.util.arrays import BoolArray, FloatArray, StructArray, create_struct_dtype
from sensorpca.util.compiled import compiled

_UNDELAYED_HOURS = 168  # until then the newest predictor is used, since each is much better
_MIN_HISTORY_HOURS = 110  # of its own past, to test a channel that is not in the model
_MAX_DISTANCE_RATIO = 0.8  # another day type must fit this much better than the calendar's
_HOLIDAY_LOG_RATIO = 0.25  # of the area's traffic to its baseline
_NOMINAL_MEDIAN_Z = 0.6  # of |z_score| in an ordinary hour

# One channel's expectation for one hour.
EXPECTED_DTYPE = create_struct_dtype(
    cross_prediction=float,  # from the other channels; NaN if there is none
    value=float,  # `cross_prediction` corrected for its bias; without one, `baseline`
    baseline=float,  # the profile's, on the best-fitting day type, scaled to the area's traffic
    calendar_baseline=float,  # the profile's, on the calendar's day type
    std_error=float,
    z_score=float,  # (observed mean − value) / std_error
    std=float,  # of the channel over all times; NaN if it is not in the model
    repeat_probability=float,
    zero_probability=float,
    absence_probability=float,
    is_reliable=bool,  # `value` rests on a cross prediction, or on a week of the channel's past
)


class HourExpectation(NamedTuple):
    slot: int  # on the day type that fits the hour best
    is_holiday: bool  # the area as a whole deviates from its calendar
    dispersion: float  # the median |z_score| over its nominal value
    expected: StructArray  # (channel_count,) of EXPECTED_DTYPE


class TrainingMasks(NamedTuple):
    """What may be learned from an hour. Each has the shape (channel_count,)."""

    is_repeat: BoolArray  # the channel repeated one value
    is_trusted: BoolArray  # its mean may be learned
    is_usable: BoolArray  # its absence, zero or repeat may be learned, since it could be routine


class Expectation(msgspec.Struct):
    profile: Profile
    slot_statistics: SlotStatistics = msgspec.field(default_factory=SlotStatistics)
    slot_visit_counts: list[int] = msgspec.field(default_factory=lambda: [0] * SLOT_COUNT)
    predictors: list[CrossChannelPredictor] = []  # the one in use, then its successor
    hour_count: int = 0

    @property
    def channels(self) -> Channels:
        return self.profile.channels

    @property
    def newest_predictor(self) -> CrossChannelPredictor | None:
        return self.predictors[-1] if self.predictors else None

    def reindex_channels(self, channels: Channels) -> None:
        self.slot_statistics.reindex_channels(channels)
        self.profile.reindex_channels(channels)

    def update_predictors(self, model: Model) -> None:
        """Call once an hour. Takes a snapshot of `model` daily, and hourly in the first week."""
        self.hour_count += 1
        is_undelayed = self.hour_count <= _UNDELAYED_HOURS or not self.predictors
        is_scheduled = is_undelayed or self.hour_count % 24 == 0
        if is_scheduled and model.basis and model.filler and model.correlation:
            snapshot = CrossChannelPredictor(model.channels, model.filler, model.correlation.scale)
            self.predictors = [snapshot] if is_undelayed else [self.predictors[-1], snapshot]

    def estimate_bias(self, slot: int) -> FloatArray:
        """Each channel's mean of observed minus cross prediction in a calendar `slot`."""
        bias: FloatArray = self.slot_statistics.estimate_means(
            slot, np.zeros(len(self.channels)), 1
        )[BIAS]
        return bias

    def predict_hour(
        self, hour: Hour, position: float, channel_info: StructArray, is_suspect: BoolArray
    ) -> HourExpectation:
        """The expectation for `hour`, which starts at the calendar `position`.

        Channels with `is_suspect` get an expectation, but do not contribute to those of others.
        """
        predictor = self.predictors[0] if self.predictors else None
        channels = self.channels
        expected = np.empty(len(channels), EXPECTED_DTYPE)
        all_nan = _get_nan_array(len(channels))
        std = reindex_columns(predictor.std, predictor.channels, channels) if predictor else all_nan
        day_type_offset, is_holiday, inputs = _compute_baselines(
            self.profile.mean,
            self.profile.tick_length,
            position,
            hour.tick_means,
            hour.observed,
            channel_info,
            std,
            is_suspect,
            expected,
        )
        slot = int(position) // 4 + 24 * day_type_offset
        prediction = predictor.predict_row(inputs, channels) if predictor else None
        cross_prediction, row_std_error = (all_nan, all_nan) if prediction is None else prediction
        slot_means = self.slot_statistics.estimate_means(slot, row_std_error, hour.row_count)

        def compute_errors(cross_prediction: FloatArray) -> tuple[float, bool]:
            return _compute_errors(
                cross_prediction,
                slot_means,
                self.slot_statistics.learned_hours,
                float(_MIN_HISTORY_HOURS) if predictor else np.inf,
                self.slot_visit_counts[slot],
                hour.row_count,
                hour.observed,
                channel_info,
                inputs,
                expected,
            )

        median_z, has_outlier = compute_errors(cross_prediction)
        # An outlier biases its neighbours' predictions, so they are made again without it.
        if (
            has_outlier
            and predictor
            and (refit := predictor.predict_row(inputs, channels)) is not None
        ):
            cross_prediction, _ = refit
            median_z, _ = compute_errors(cross_prediction)
        return HourExpectation(slot, is_holiday, max(median_z / _NOMINAL_MEDIAN_Z, 0.8), expected)

    def learn_errors(self, hour: Hour, expectation: HourExpectation, masks: TrainingMasks) -> None:
        self.slot_statistics.learn_hour(
            expectation.slot,
            hour.observed,
            expectation.expected,
            masks.is_repeat,
            masks.is_trusted,
            masks.is_usable,
        )
        self.slot_visit_counts[expectation.slot] += 1

    def recalibrate_channel(self, recalibration: Recalibration) -> None:
        self.slot_statistics.reset_channel(recalibration.channel, recalibration.noise_variance)
        self.profile.recalibrate_channel(recalibration)
        self.predictors = [
            predictor.with_recalibration(recalibration) for predictor in self.predictors
        ]

    def inflate_variance(self, variance: FloatArray) -> None:
        """Add `variance` to the expected errors, and relearn the profile where it is positive."""
        self.slot_statistics.inflate_variance(variance)
        self.profile.reset_visit_counts(variance > 0)


@lru_cache(maxsize=32)
def _get_nan_array(length: int) -> FloatArray:
    return np.full(length, np.nan)


@compiled
def _select_median(values: FloatArray, default: float) -> float:
    """The upper median by Hoare's selection, in place. Numba's own takes seconds to compile."""
    low, high, middle = 0, len(values) - 1, len(values) // 2
    while low < high:
        pivot, left, right = values[middle], low, high
        while left <= right:
            while values[left] < pivot:
                left += 1
            while pivot < values[right]:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left += 1
                right -= 1
        if right < middle:
            low = left
        if middle < left:
            high = right
    return float(values[middle]) if len(values) else default


@compiled
def _compute_hour_baseline(
    profile_mean: FloatArray, tick_length: float, position: float, tick_means: FloatArray
) -> FloatArray:
    """Each channel's mean baseline over the ticks in which it reported; if none, over all."""
    totals = np.zeros(tick_means.shape[1])
    weights = np.zeros(tick_means.shape[1])
    for tick in range(len(tick_means)):
        tick_position = shift_position(position, tick * tick_length + 1e-9)
        baseline = interpolate_mean(profile_mean, tick_position, tick_length)
        for column in range(len(totals)):
            weight = 1e-9 if np.isnan(tick_means[tick, column]) else 1.0
            is_known = not np.isnan(baseline[column])
            totals[column] += weight * baseline[column] if is_known else 0.0
            weights[column] += weight if is_known else 0.0
    for column in range(len(totals)):
        totals[column] /= weights[column]
    return totals


@compiled
def _compute_baselines(
    profile_mean: FloatArray,
    tick_length: float,
    position: float,
    tick_means: FloatArray,
    observed: StructArray,
    channel_info: StructArray,
    stds: FloatArray,
    is_suspect: BoolArray,
    expected_out: StructArray,
) -> tuple[int, bool, FloatArray]:
    """Set `std`, `calendar_baseline` and `baseline` in `expected_out`.

    Returns the best-fitting day type minus the calendar's, whether the hour is a holiday, and the
    observed means with NaN for suspect channels.
    """
    day_type = int(position) // QUARTERS_PER_DAY
    calendar_baseline = _compute_hour_baseline(profile_mean, tick_length, position, tick_means)
    best_baseline, best_offset, best_ratio = calendar_baseline, 0, _MAX_DISTANCE_RATIO
    for candidate in range(day_type + 1, DAY_TYPE_COUNT):
        candidate_position = replace_day_type(position, candidate)
        baseline = _compute_hour_baseline(profile_mean, tick_length, candidate_position, tick_means)
        distance = calendar_distance = 0.0
        for column in range(len(observed)):
            mean, std = observed[column].mean, stds[column]
            if not np.isnan(mean + std + baseline[column] + calendar_baseline[column]):
                distance += min(abs(mean - baseline[column]) / std, 2.0)
                calendar_distance += min(abs(mean - calendar_baseline[column]) / std, 2.0)
        if distance < best_ratio * calendar_distance:
            best_baseline = baseline
            best_offset = candidate - day_type
            best_ratio = distance / calendar_distance
    ratios = np.empty(len(observed))
    ratio_count = lower_count = 0
    for column in range(len(observed)):
        expected, mean = expected_out[column], observed[column].mean
        expected.std = stds[column]
        expected.calendar_baseline = calendar_baseline[column]
        expected.baseline = best_baseline[column]
        if channel_info[column].counts_vehicles and expected.baseline > 0 and mean > 0:
            ratios[ratio_count] = mean / expected.baseline
            ratio_count += 1
            lower_count += expected.baseline < expected.calendar_baseline
    traffic_ratio = _select_median(ratios[:ratio_count], 1.0)
    inputs = np.empty(len(observed))
    for column in range(len(observed)):
        expected_out[column].baseline *= 1.0 if channel_info[column].is_speed else traffic_ratio
        inputs[column] = np.nan if is_suspect[column] else observed[column].mean
    max_log_ratio = _HOLIDAY_LOG_RATIO + 0.6 / math.sqrt(ratio_count + 1)
    is_holiday = abs(math.log(traffic_ratio)) > max_log_ratio or 2 * lower_count > ratio_count
    return best_offset, is_holiday, inputs


@compiled
def _compute_errors(
    cross_prediction: FloatArray,
    slot_means: FloatArray,
    learned_hours: FloatArray,
    min_learned_hours: float,
    slot_visit_count: int,
    row_count: int,
    observed: StructArray,
    channel_info: StructArray,
    inputs: FloatArray,
    expected_out: StructArray,
) -> tuple[float, bool]:
    """Set the remaining fields of `expected_out`, and set outliers in `inputs` to NaN.

    Returns the median |z_score|, and whether there was an outlier.
    """
    absolute_z = np.empty(len(observed))
    z_count = 0
    has_outlier = False
    for column in range(len(observed)):
        expected, info = expected_out[column], channel_info[column]
        expected.repeat_probability = slot_means[REPEAT_SHARE, column]
        expected.zero_probability = slot_means[ZERO_SHARE, column]
        expected.absence_probability = slot_means[ABSENCE_SHARE, column]
        expected.cross_prediction = cross_prediction[column]
        expected.is_reliable = True
        value = expected.cross_prediction + slot_means[BIAS, column]
        # The variance of a slot with few visits is uncertain, so it is inflated.
        variance = slot_means[VARIANCE, column] * (1 + 2 / (1 + 2 * slot_visit_count))
        if np.isnan(expected.cross_prediction):
            value = expected.baseline
            variance += np.fmax((expected.baseline / 4) ** 2, 0.0)
            has_history = learned_hours[column] > min_learned_hours
            expected.is_reliable = np.isnan(expected.std) and has_history
        expected.value = np.maximum(value, 0.0) if info.is_traffic else value
        poisson_variance = info.is_count * (expected.value + 1 / row_count) / row_count
        variance = np.fmax(np.fmax(variance, (expected.std / 50) ** 2), poisson_variance)
        expected.std_error = np.sqrt(variance) + 1e-100
        z_score = (observed[column].mean - expected.value) / expected.std_error
        expected.z_score = np.minimum(np.maximum(z_score, -1e3), 1e3)
        absolute_z[z_count] = abs(expected.z_score)
        z_count += not np.isnan(expected.cross_prediction + expected.z_score)
        if abs(expected.z_score) > OUTLIER_Z and not np.isnan(inputs[column]):
            inputs[column] = np.nan
            has_outlier = True
    return _select_median(absolute_z[:z_count], 0.0), has_outlier
