"""Input features of the network, normalised per channel so that all channels share one network.

- deviation: a reading minus the profile's baseline.
- peer deviation: the deviation that the filler predicts for a channel from all the others.
- scale: a channel's mean absolute deviation.
"""

from datetime import datetime
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from sensorpca.expectation.calendar import Calendar
from sensorpca.expectation.profile import Profile
from sensorpca.expectation.value_range import get_value_range
from sensorpca.pca.block import reindex_columns
from sensorpca.pca.online.model import Model
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import BoolArray, Float32Array, FloatArray, IntArray
from sensorpca.util.channels import get_measures
from sensorpca.util.durations import HOUR, WEEK

# Indices of the exponentially decayed sums. Those from _PEER_OBSERVED on are derived from the other
# channels.
(
    _OBSERVED,
    _DEVIATION,
    _CHANGE,
    _BASELINE_PRODUCT,
    _BASELINE_SQUARED,
    _PEER_OBSERVED,
    _PEER_DEVIATION,
    _AREA_DEVIATION,
) = range(8)
_TERM_COUNT = 8
_HALF_LIVES = np.array([0.25, 0.8, 2.5, 7, 24, 96])  # in intervals
_DECAY_FACTORS = 0.5 ** (1 / _HALF_LIVES[:, None])
_WEEK_HOURS = WEEK // HOUR
_WEEKLY_HALF_LIFE = 6  # in weeks
_MAX_DEVIATION = 15  # in scales
_MAX_WEEKLY_DEVIATION = 4
# The probability that an example simulates a gap, and, given that, that the gap is long and that it
# covers the whole area.
_GAP_PROBABILITIES = np.array([[0.1], [0.3], [0.3]])
# Row counts of the table in `compute_features`.
_FIXED_FEATURE_COUNT = 31
_FEATURES_PER_HORIZON = 8


class CalendarFeatures(NamedTuple):
    """Calendar inputs. The `times` axis is the last observed interval, then each horizon."""

    # (times, channels); the channel's last value where the profile has none
    baseline: FloatArray
    # (times, channels): the mean of the adjacent baselines, minus `baseline`
    curvature: FloatArray
    profile_mask: BoolArray  # (times, channels): where the profile has a value
    # (times,): the interval's midpoint, in local hours since Monday 00:00
    week_hours: FloatArray
    is_weekend: bool  # at the last horizon

    @classmethod
    def from_profile(
        cls,
        levels: FloatArray,
        previous_values: FloatArray,
        values: FloatArray,
        times: IntArray,
        calendar: Calendar,
    ) -> Self:
        """`levels` (times, 3, channels) is the profile just before, at and just after each time."""
        before, baseline, after = levels.swapaxes(0, 1)
        profile_mask = baseline == baseline
        latest_values = np.where(values == values, values, previous_values)
        fallback = [
            np.where(previous_values == previous_values, previous_values, values),
            *[latest_values] * (len(baseline) - 1),
        ]
        curvature = np.nan_to_num((before + after) / 2 - baseline)
        hours = np.array([get_hour_of_week(time, calendar.timezone) for time in times.tolist()])
        return cls(
            np.where(profile_mask, baseline, fallback),
            curvature,
            profile_mask,
            hours,
            hours[-1] // 24 in calendar.weekend,
        )


def get_hour_of_week(time: int, timezone: str) -> float:
    """
    >>> get_hour_of_week(1_799_134_200_000, "Europe/Berlin")  # a Tuesday, 08:30
    32.5
    """
    local_time = datetime.fromtimestamp(time / 1000, ZoneInfo(timezone))
    return 24 * local_time.weekday() + local_time.hour + local_time.minute / 60


class ChannelHistory(PerChannel):
    """Running statistics per channel, as of the last interval that had any value."""

    decayed_sums: FloatArray = per_channel(_TERM_COUNT, len(_HALF_LIVES))
    # `decayed_sums` as if the channel had stopped reporting a few intervals ago. Examples built
    # from it train the network for gaps even on a feed that has had none.
    stale_sums: FloatArray = per_channel(_TERM_COUNT, len(_HALF_LIVES))
    # The profile pools all working days, so this holds the residual pattern by hour of the week:
    # decayed sums of 1, the deviation, its absolute value and the peer deviation.
    weekly_sums: FloatArray = per_channel(_WEEK_HOURS, 4)
    # The last two hours are buffered here, so that `weekly_sums` reflects only earlier weeks.
    pending_hour_sums: FloatArray = per_channel(2, 4)
    pending_hours: list[int] = msgspec.field(default_factory=lambda: [0, 1])
    reading_count: FloatArray = per_channel()
    level: FloatArray = per_channel()  # the mean absolute baseline
    mean_abs_deviation: FloatArray = per_channel()  # in raw units
    last_value: FloatArray = per_channel(fill_value=np.nan)
    last_deviation: FloatArray = per_channel()
    min_value: FloatArray = per_channel(fill_value=np.nan)
    # consecutive intervals in which only other channels had values
    missing_interval_count: FloatArray = per_channel()

    @property
    def scale(self) -> FloatArray:
        """The mean absolute deviation plus a positive floor, at first a tenth of the level."""
        scale: FloatArray = (
            self.mean_abs_deviation + self.level * (0.01 + 0.1 / (self.reading_count + 1)) + 1e-9
        )
        return scale

    @property
    def sample_weight(self) -> FloatArray:
        """Loss weights, larger on busy lanes, where an error of one scale is more vehicles."""
        _, measure_indices = np.unique(get_measures(self.channels), return_inverse=True)
        mean_scales = np.bincount(measure_indices, self.scale) / np.bincount(measure_indices)
        return np.clip(self.scale / mean_scales[measure_indices], 0.2, 5)

    @property
    def value_range(self) -> tuple[FloatArray, FloatArray]:
        return get_value_range(self.channels, self.min_value)

    def init_unobserved(self, is_unobserved: BoolArray, profile: Profile, model: Model) -> None:
        """Initialise channels that join without a reading from the profile and the model's mean."""
        if not (spectrum := model.correlation):
            return
        mean, std = reindex_columns(
            np.array([spectrum.centre, spectrum.scale]), model.channels, self.channels
        )
        profile_std, visit_counts = (
            reindex_columns(table, profile.channels, self.channels, fill_value=0)
            for table in (profile.deviation, profile.visit_count)
        )
        # The model's standard deviation is a prior with the weight of one visit.
        weighted_sum = (profile_std * visit_counts).sum(axis=0) + std
        mean_abs_deviation = weighted_sum / (visit_counts.sum(axis=0) + 1)
        is_new = is_unobserved & np.isnan(self.last_value) & ~np.isnan(mean)
        self.last_value[is_new] = self.min_value[is_new] = mean[is_new]
        self.level[is_new] = np.abs(mean[is_new])
        self.mean_abs_deviation[is_new] = mean_abs_deviation[is_new]

    def compute_decayed_sums(self, interval_count: int) -> FloatArray:
        """Return `decayed_sums` after `interval_count` further intervals without a value."""
        decayed: FloatArray = self.decayed_sums * _DECAY_FACTORS**interval_count
        return decayed

    def learn(
        self,
        elapsed_intervals: int,
        values: FloatArray,
        peer_deviation: FloatArray,
        calendar_features: CalendarFeatures,
        interval: int,
        averaging_window: int,
    ) -> None:
        """Update the statistics with one row; `values` and `peer_deviation` are (channels,).

        `interval` is in milliseconds. The level and the scale average over `averaging_window` rows.
        """
        observed_mask = values == values
        peer_mask = peer_deviation == peer_deviation
        baseline = calendar_features.baseline[0]
        deviation = np.where(observed_mask, values - baseline, 0)
        self.reading_count += observed_mask
        rate = observed_mask / np.clip(self.reading_count, 1, averaging_window)
        self.level += rate * (np.abs(np.where(observed_mask, baseline, 0)) - self.level)
        abs_deviation = np.minimum(np.abs(deviation), self._get_deviation_cap(values))
        self.mean_abs_deviation += rate * (abs_deviation - self.mean_abs_deviation)
        scale = self.scale
        deviation = (deviation / scale).clip(-_MAX_DEVIATION, _MAX_DEVIATION)
        peer_deviation = np.where(peer_mask, peer_deviation / scale, 0)
        peer_deviation = peer_deviation.clip(-_MAX_DEVIATION, _MAX_DEVIATION)
        relative_baseline = np.where(observed_mask, baseline, 0) / (self.level + scale)
        terms = np.empty((_TERM_COUNT, len(values)))
        terms[_OBSERVED] = observed_mask
        terms[_DEVIATION] = deviation
        terms[_CHANGE] = observed_mask * np.abs(deviation - self.last_deviation)
        terms[_BASELINE_PRODUCT] = deviation * relative_baseline
        terms[_BASELINE_SQUARED] = relative_baseline**2
        terms[_PEER_OBSERVED] = peer_mask
        terms[_PEER_DEVIATION] = peer_deviation
        terms[_AREA_DEVIATION] = peer_mask * deviation.sum() / observed_mask.sum()
        self.decayed_sums = (
            self.compute_decayed_sums(elapsed_intervals) + (1 - _DECAY_FACTORS) * terms[:, None]
        )
        self.stale_sums *= _DECAY_FACTORS**elapsed_intervals

        clipped, clipped_peer = np.clip(
            [deviation, peer_deviation], -_MAX_WEEKLY_DEVIATION, _MAX_WEEKLY_DEVIATION
        )
        terms = (
            np.array([observed_mask, clipped, np.abs(clipped), clipped_peer])
            * observed_mask
            * calendar_features.profile_mask[0]
        )
        self._accumulate_weekly(
            int(calendar_features.week_hours[0]), min(interval / HOUR, 1) * terms
        )

        self.last_value = np.where(observed_mask, values, self.last_value)
        self.last_deviation = np.where(observed_mask, deviation, self.last_deviation)
        self.min_value = np.fmin(self.min_value, values)
        self.missing_interval_count = np.where(observed_mask, 0, self.missing_interval_count + 1)

    def _accumulate_weekly(self, hour: int, terms: FloatArray) -> None:
        sums = self.pending_hour_sums[hour % 2]
        pending_hour = self.pending_hours[hour % 2]
        if pending_hour != hour:
            observed_hours = sums[0]
            decay = 0.5 ** (observed_hours / _WEEKLY_HALF_LIFE)
            self.weekly_sums[pending_hour] = self.weekly_sums[pending_hour] * decay + sums
            sums[:] = 0
            self.pending_hours[hour % 2] = hour
        sums += terms

    def _get_deviation_cap(self, values: FloatArray) -> FloatArray:
        """Return the cap on a deviation's contribution to the scale; |value| at level zero."""
        return np.where(self.level > 0, _MAX_DEVIATION * self.scale, np.nan_to_num(np.abs(values)))

    def simulate_gaps(self, columns: IntArray, rng: np.random.Generator) -> FloatArray:
        """Return `decayed_sums` of `columns`, with short or long gaps simulated in a few.

        Also refreshes `stale_sums` for a random quarter of the channels.
        """
        decayed_sums = self.decayed_sums[..., columns]
        stale_sums = self.stale_sums[..., columns]
        is_in_gap, is_long, is_area_wide = rng.random((3, len(columns))) < _GAP_PROBABILITIES
        own_term_mask = np.arange(_TERM_COUNT)[:, None, None] < _PEER_OBSERVED
        refresh_mask = rng.random(len(self.channels)) < 0.25
        self.stale_sums[..., refresh_mask] = self.decayed_sums[..., refresh_mask]
        return np.where(
            is_in_gap & (own_term_mask | is_area_wide), stale_sums * ~is_long, decayed_sums
        )

    def compute_features(
        self,
        decayed_sums: FloatArray,
        calendar_features: CalendarFeatures,
        columns: IntArray | slice,
    ) -> Float32Array:
        """Return the features of `columns`, shape (channels, features), from their decayed sums."""
        scale = self.scale[columns]
        level = self.level[columns]
        baseline = calendar_features.baseline[:, columns]
        curvature = calendar_features.curvature[:, columns]
        observed_weight = decayed_sums[_OBSERVED] + 0.01
        peer_weight = decayed_sums[_PEER_OBSERVED] + 0.01
        deviation, change = decayed_sums[_DEVIATION : _CHANGE + 1] / observed_weight
        peer_deviation, area_deviation = decayed_sums[_PEER_DEVIATION:] / peer_weight
        relative_baseline = baseline / (level + scale)
        # A busy day adds more at the peak than at night, so regress the deviation on the baseline.
        gain = decayed_sums[_BASELINE_PRODUCT, [2, 4]] / (
            decayed_sums[_BASELINE_SQUARED, [2, 4]] + 0.05
        )
        earlier_hour, fraction = np.divmod(calendar_features.week_hours - 0.5, 1)
        hours = (earlier_hour.astype(int) + np.array([[0], [1]])) % _WEEK_HOURS
        before, after = self.weekly_sums[hours][..., columns]
        interpolated = (before + fraction[:, None, None] * (after - before)).swapaxes(0, 1)
        observed_hours, weekly_deviation, weekly_abs, weekly_peer = interpolated
        weekly = [weekly_deviation, weekly_abs - observed_hours, weekly_peer]
        angle = calendar_features.week_hours[0] * 2 * np.pi / 24
        is_weekend = calendar_features.is_weekend
        # Every feature is near zero in ordinary traffic, and all have similar magnitudes.
        # Index lists such as [2, 4] select entries of _HALF_LIVES.
        table = np.vstack(
            [
                np.outer([2, np.sin(angle), np.cos(angle), is_weekend], np.ones(len(scale))),
                deviation,
                change[[2, 4]] - 1,
                peer_deviation[[0, 2, 4]],
                area_deviation[[0, 3]],
                decayed_sums[_OBSERVED, [0, 2, 4]] - 1,
                decayed_sums[_PEER_OBSERVED, [0, 2]] - 1,
                calendar_features.profile_mask[[0, -1]][:, columns] - 1.0,
                np.log1p(level / scale) - 2,
                2 * (baseline[0] + deviation[0] * scale) / (level + scale) - 2,
                *(gain[:, None] * relative_baseline[1:]),
                (baseline[1:] - baseline[0]) / scale,
                (baseline - level) / scale / 4,
                curvature / scale,
                *(weekly / (observed_hours + 2)),
            ]
        )
        # Rounding removes subnormal numbers, on which products are very slow.
        features: Float32Array = (table / 2).clip(-8, 8).round(4).T.astype(np.float32)
        return features


def create_initial_weights(horizon_count: int) -> Float32Array:
    """Return the initial linear forecast, in which two thirds of the recent deviation persist.

    The shape is (features, horizons, quantiles).
    """
    weights = np.zeros(
        (_FIXED_FEATURE_COUNT + _FEATURES_PER_HORIZON * horizon_count, horizon_count, 3), np.float32
    )
    weights[0] = 0, -1.5, 1.5  # the constant feature sets the width of the band
    weights[4:7] = 0.45  # the three fastest deviation averages, which enter halved
    return weights
