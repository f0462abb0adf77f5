"""The calendar profile: each channel's baseline for each quarter hour of each day type.

The mean is a recursive Huber estimate (Huber 1964): each error is clipped at a few mean absolute
deviations, so that one festival does not become next Sunday's baseline. `deviation` is the mean
absolute error of a tick, clipped likewise.
"""

import numpy as np

from sensorpca.expectation.calendar import (
    QUARTER,
    QUARTER_COUNT,
    QUARTERS_PER_DAY,
    Calendar,
    get_calendar_position,
)
from sensorpca.expectation.hours import get_hour_length, get_tick_count
from sensorpca.expectation.seasonal_table import SeasonalTable, interpolate_mean, shift_position
from sensorpca.pca.online.recalibration import Recalibration
from sensorpca.pca.per_channel import per_channel
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.compiled import compiled

_MAX_VISIT_COUNTS = (15.0, 6.0, 6.0)  # by day type: three weeks, and six for the weekend's
_MEAN_CLIP = 1.9  # in deviations
_DEVIATION_CLIP = 3.0
_WIDE_CLIP_VISITS = 4.0  # the clips start wide, since the first day may be a holiday
_CONFLICT_SHARE = 0.4  # of the mean: two visits this far to each side of it are unlike days
_PRIOR_DEVIATION = 0.12  # of the mean, with the weight of one visit
_ADJACENT_WEIGHT = 0.25  # of the adjacent quarters' deviations


class Profile(SeasonalTable):
    interval: int
    deviation: FloatArray = per_channel(QUARTER_COUNT)

    @property
    def tick_length(self) -> float:
        """In quarters."""
        return get_hour_length(self.interval) / get_tick_count(self.interval) / QUARTER

    def get_baseline(self, time: int, calendar: Calendar) -> FloatArray:
        """Each channel's baseline for the interval that starts at `time`. NaN if unknown."""
        return self.look_up(get_calendar_position(time, calendar), self.interval / QUARTER)

    def learn_hour(self, position: float, tick_means: FloatArray, is_trusted: BoolArray) -> None:
        """Learn `tick_means` (tick_count, channel_count) of the hour that starts at `position`."""
        _learn_hour(
            self.mean,
            self.deviation,
            self.visit_count,
            self.tick_length,
            position,
            tick_means,
            is_trusted,
        )

    def recalibrate_channel(self, recalibration: Recalibration) -> None:
        column = self.channels.index(recalibration.channel)
        self.mean[:, column] = recalibration.offset + recalibration.gain * self.mean[:, column]
        self.deviation[:, column] *= recalibration.gain

    def reset_visit_counts(self, mask: BoolArray) -> None:
        """Give the next visit of the channels in `mask` the weight of all their earlier ones."""
        self.visit_count[:, mask] = self.visit_count[:, mask].clip(max=1)


@compiled
def smooth_deviation(
    mean: FloatArray,
    deviation: FloatArray,
    visit_count: FloatArray,
    tick_length: float,
    position: float,
) -> FloatArray:
    """Each channel's deviation at `position`, shrunk towards the adjacent ones and the prior."""
    quarter = int(position)
    distance = max(tick_length, 1.0)
    previous = int(shift_position(position, -distance))
    following = int(shift_position(position, distance))
    values = np.empty(mean.shape[1])
    for column in range(len(values)):
        # The first visit gives no error.
        weight = max(visit_count[quarter, column] - 1, 0.0)
        previous_weight = _ADJACENT_WEIGHT * max(visit_count[previous, column] - 1, 0.0)
        following_weight = _ADJACENT_WEIGHT * max(visit_count[following, column] - 1, 0.0)
        total = _PRIOR_DEVIATION * abs(mean[quarter, column]) + weight * deviation[quarter, column]
        total += previous_weight * deviation[previous, column]
        total += following_weight * deviation[following, column]
        values[column] = total / (1 + weight + previous_weight + following_weight)
    return values


@compiled
def _learn_hour(
    mean: FloatArray,
    deviation: FloatArray,
    visit_count: FloatArray,
    tick_length: float,
    start_position: float,
    tick_means: FloatArray,
    is_trusted: BoolArray,
) -> None:
    weight = min(tick_length, 1.0)
    max_visits = _MAX_VISIT_COUNTS[int(start_position) // QUARTERS_PER_DAY]
    for tick in range(len(tick_means)):
        position = shift_position(start_position, tick * tick_length + 1e-9)
        baseline = interpolate_mean(mean, position, tick_length)
        smoothed = smooth_deviation(mean, deviation, visit_count, tick_length, position)
        quarter_mean = mean[int(position)]
        quarter_deviation = deviation[int(position)]
        quarter_visits = visit_count[int(position)]
        # Branch-free, so that LLVM vectorises it.
        for column in range(len(is_trusted)):
            value = tick_means[tick, column]
            old_mean, old_deviation = quarter_mean[column], quarter_deviation[column]
            visits = min(quarter_visits[column] + weight, max_visits)
            is_first_visit = visits <= 1 + 1e-9
            prior_mean = value if np.isnan(old_mean) else old_mean
            error = value - prior_mean
            widening = _WIDE_CLIP_VISITS / visits
            # A channel that has always read zero has no deviation to clip by.
            clip_unit = max(smoothed[column], 0.02 * abs(value)) * (1 + widening * widening)
            clipped_error = min(max(error, -_MEAN_CLIP * clip_unit), _MEAN_CLIP * clip_unit)
            mean_step = (error if is_first_visit else clipped_error) * weight / visits
            absolute_error = min(abs(value - baseline[column]), _DEVIATION_CLIP * clip_unit)
            deviation_step = (absolute_error - old_deviation) * min(weight / (visits - 1), 1.0)
            # If one of the first two visits was a holiday, take the median of three instead.
            half_range = old_deviation / 2
            is_third_visit = (visits > 2 + 1e-9) & (visits <= 3 + 1e-9)
            use_median = is_third_visit & (half_range > _CONFLICT_SHARE * abs(prior_mean))
            mean_step = min(max(error, -half_range), half_range) if use_median else mean_step
            is_skipped = np.isnan(value) | (not is_trusted[column])
            keeps_deviation = is_skipped | is_first_visit | use_median
            quarter_visits[column] = quarter_visits[column] if is_skipped else visits
            quarter_deviation[column] = old_deviation + (0.0 if keeps_deviation else deviation_step)
            quarter_mean[column] = old_mean if is_skipped else prior_mean + mean_step
