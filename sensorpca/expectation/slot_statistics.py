"""Each channel's prediction error, and its rates of repeats, zeros and absence, by calendar slot.

Each statistic is an exponentially weighted mean. A slot has few visits, so its mean is shrunk
towards those of the adjacent slots, of the most similar day type, and of all hours.
"""

from functools import cache

import numpy as np

from sensorpca.expectation.calendar import (
    FIRST_SATURDAY_SLOT,
    SLOT_COUNT,
    get_adjacent_slots,
    get_similar_slot,
)
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import BoolArray, FloatArray, StructArray
from sensorpca.util.compiled import compiled

# The statistics: the mean error of the cross-channel prediction, the variance about that mean, and
# the shares of hours in which the channel repeats one value, reads zero, or has no reading.
BIAS, VARIANCE, REPEAT_SHARE, ZERO_SHARE, ABSENCE_SHARE = range(5)
_STATISTIC_COUNT = 5
OUTLIER_Z = 3.0  # errors are clipped at this many standard errors

_ALL_HOURS = -1  # the row after the last slot
_SLOT_DECAY = 0.5 ** (1 / 10)  # per visit: a half-life of two working weeks
_ALL_HOURS_DECAY = _SLOT_DECAY ** (1 / 12)  # five days
_PRIOR_SHARE = 0.02


class SlotStatistics(PerChannel):
    weights: FloatArray = per_channel(SLOT_COUNT + 1, _STATISTIC_COUNT)
    weighted_sums: FloatArray = per_channel(SLOT_COUNT + 1, _STATISTIC_COUNT)

    @property
    def learned_hours(self) -> FloatArray:
        """Each channel's total weight of learned hours, which converges to about 170."""
        hours: FloatArray = self.weights[_ALL_HOURS, ZERO_SHARE]
        return hours

    def estimate_means(self, slot: int, prior_std_error: FloatArray, row_count: int) -> FloatArray:
        """The statistics for an hour of `row_count` rows, shape (statistic_count, channel_count).

        `prior_std_error` is the standard error of one row's prediction.
        """
        previous_slot, next_slot, similar_slot = _get_related_slots(slot)
        return _estimate_means(
            self.weights,
            self.weighted_sums,
            slot,
            previous_slot,
            next_slot,
            similar_slot,
            prior_std_error,
            row_count,
        )

    def learn_hour(
        self,
        slot: int,
        observed: StructArray,
        expected: StructArray,
        is_repeat: BoolArray,
        is_trusted: BoolArray,
        is_usable: BoolArray,
    ) -> None:
        """Learn the errors where `is_trusted`, and the three shares where `is_usable`."""
        _learn_hour(
            self.weights,
            self.weighted_sums,
            slot,
            observed,
            expected,
            is_repeat,
            is_trusted,
            is_usable,
        )

    def reset_channel(self, channel: str, variance: float) -> None:
        """Discard all but the absence share of a channel that has a new level."""
        column = self.channels.index(channel)
        weights, weighted_sums = self.weights[..., column], self.weighted_sums[..., column]
        weights[:, :ABSENCE_SHARE] = weighted_sums[:, :ABSENCE_SHARE] = 0
        weights[_ALL_HOURS, VARIANCE] = 24
        weighted_sums[_ALL_HOURS, VARIANCE] = 24 * variance
        # The new level may make zeros and repeats common, so their shares start at one half.
        weights[_ALL_HOURS, [REPEAT_SHARE, ZERO_SHARE]] = 4
        weighted_sums[_ALL_HOURS, [REPEAT_SHARE, ZERO_SHARE]] = 2

    def inflate_variance(self, variance: FloatArray) -> None:
        """Add `variance`, shape (channel_count,), in every slot. It decays with learning."""
        self.weighted_sums[:, VARIANCE] += self.weights[:, VARIANCE] * variance


@cache
def _get_related_slots(slot: int) -> tuple[int, int, int]:
    return *get_adjacent_slots(slot), get_similar_slot(slot)


@compiled
def _learn_hour(
    weights: FloatArray,
    weighted_sums: FloatArray,
    slot: int,
    all_observed: StructArray,
    all_expected: StructArray,
    is_repeat: BoolArray,
    is_trusted: BoolArray,
    is_usable: BoolArray,
) -> None:
    for column in range(len(all_observed)):
        observed, expected = all_observed[column], all_expected[column]
        error = np.minimum(np.maximum(expected.z_score, -OUTLIER_Z), OUTLIER_Z) * expected.std_error
        bias = expected.value - expected.cross_prediction + error if is_trusted[column] else np.nan
        # A NaN sample is skipped. Multiplying by zero passes a NaN on.
        one_if_observed = 0 * observed.mean + 1
        samples = (
            bias,
            error**2 + 0 * bias,
            one_if_observed * is_repeat[column],
            one_if_observed * (observed.mean == 0),
            1.0 - observed.has_reading,
        )
        for statistic in range(len(samples) if is_usable[column] else 0):
            if np.isnan(samples[statistic]):
                continue
            for row, decay in ((slot, _SLOT_DECAY), (_ALL_HOURS, _ALL_HOURS_DECAY)):
                weights[row, statistic, column] = decay * weights[row, statistic, column] + 1
                decayed_sum = decay * weighted_sums[row, statistic, column]
                weighted_sums[row, statistic, column] = decayed_sum + samples[statistic]


@compiled
def _estimate_means(
    weights: FloatArray,
    weighted_sums: FloatArray,
    slot: int,
    previous_slot: int,
    next_slot: int,
    similar_slot: int,
    prior_std_error: FloatArray,
    row_count: int,
) -> FloatArray:
    means = np.empty((_STATISTIC_COUNT, len(prior_std_error)))
    averaging_factor = 1 / np.sqrt(row_count)  # only part of a row's error averages out
    for statistic in range(_STATISTIC_COUNT):
        adjacent_weight = 0.5
        similar_weight = 0.1 if slot < FIRST_SATURDAY_SLOT else 0.5
        overall_weight = 2.0 - (statistic == VARIANCE)
        if statistic == BIAS:  # it changes from hour to hour, and is zero overall
            adjacent_weight, similar_weight, overall_weight = 0.25, 0.0, 3.0
        for column in range(len(prior_std_error)):
            prior_variance = prior_std_error[column] * prior_std_error[column] * averaging_factor
            prior = np.fmax(prior_variance, 0.0) if statistic == VARIANCE else _PRIOR_SHARE
            overall_mean = (weighted_sums[_ALL_HOURS, statistic, column] + 2 * prior) / (
                weights[_ALL_HOURS, statistic, column] + 2
            )
            weight = weights[slot, statistic, column] + adjacent_weight * (
                weights[previous_slot, statistic, column] + weights[next_slot, statistic, column]
            )
            weight += similar_weight * weights[similar_slot, statistic, column]
            total = weighted_sums[slot, statistic, column] + adjacent_weight * (
                weighted_sums[previous_slot, statistic, column]
                + weighted_sums[next_slot, statistic, column]
            )
            similar_total = similar_weight * weighted_sums[similar_slot, statistic, column]
            total += similar_total + overall_weight * overall_mean * (statistic != BIAS)
            means[statistic, column] = total / (weight + overall_weight)
    return means
