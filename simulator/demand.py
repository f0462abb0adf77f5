"""Weekly demand profiles. The demand of each traffic source is a weighted sum of them."""

import numpy as np

from .scenario import HOUR, FloatArray, Scenario

_HOURS_PER_WEEK = 7 * 24
_EPOCH_HOUR_OF_WEEK = 3 * 24  # 1970-01-01 was a Thursday
_COMMUTING_AMPLITUDES = (1.0, 1.0, 1.0, 1.0, 0.92, 0.08, 0.04)

# A profile has one Gaussian peak per day:
# (peak hour, standard deviation in hours, amplitudes from Monday to Sunday).
_PROFILE_PARAMETERS = (
    (7.0, 0.9, _COMMUTING_AMPLITUDES),
    (8.3, 1.0, _COMMUTING_AMPLITUDES),
    (16.3, 1.2, _COMMUTING_AMPLITUDES),
    (17.7, 1.1, _COMMUTING_AMPLITUDES),
    (13.5, 4.0, (1.0, 1.0, 1.0, 1.0, 1.05, 1.1, 0.8)),  # daytime trips
    (20.5, 2.4, (0.8, 0.85, 0.9, 1.0, 1.4, 1.5, 0.7)),  # evening leisure trips
    (12.0, 12.0, (0.8,) * 7),  # nearly constant: sets the minimum demand at night
)

# Shape (sides, profiles), with the sides in the order N, W, S, E. Main roads carry inbound (N) and
# outbound (S) commuters; cross streets (W, E) carry more daytime trips.
PROFILE_WEIGHTS = np.array(
    [
        [0.50, 0.45, 0.08, 0.10, 0.38, 0.10, 0.02],
        [0.15, 0.25, 0.05, 0.08, 0.65, 0.25, 0.02],
        [0.13, 0.13, 0.36, 0.42, 0.38, 0.14, 0.02],
        [0.05, 0.10, 0.12, 0.20, 0.62, 0.35, 0.02],
    ]
)

_SAMPLE_HOURS = np.arange(0, _HOURS_PER_WEEK, 0.25)


def _compute_profile(peak_hour: float, std: float, amplitudes: tuple[float, ...]) -> FloatArray:
    hours_since_peak = (_SAMPLE_HOURS[:, None] - peak_hour - 24 * np.arange(7)) % _HOURS_PER_WEEK
    circular_distance = np.minimum(hours_since_peak, _HOURS_PER_WEEK - hours_since_peak)
    profile: FloatArray = np.exp(-0.5 * (circular_distance / std) ** 2) @ amplitudes
    return profile


# Shape (quarter hours of the week, profiles).
WEEKLY_PROFILES = np.column_stack(
    [_compute_profile(hour, std, amplitudes) for hour, std, amplitudes in _PROFILE_PARAMETERS]
)


def interpolate_profiles(scenario: Scenario, times: FloatArray) -> FloatArray:
    """Evaluate each profile at the local time of week. Returns shape (times, profiles)."""
    # UTC offsets change only on quarter hours, so one lookup per quarter hour is enough.
    quarters, quarter_indices = np.unique(times // (HOUR / 4), return_inverse=True)
    utc_offsets = np.array(
        [scenario.to_local_datetime(quarter * HOUR / 4).utcoffset() for quarter in quarters],
        "m8[ms]",
    )
    hours = (times + utc_offsets.astype(float)[quarter_indices]) / HOUR + _EPOCH_HOUR_OF_WEEK
    return np.column_stack(
        [
            np.interp(hours, _SAMPLE_HOURS, profile, period=_HOURS_PER_WEEK)
            for profile in WEEKLY_PROFILES.T
        ]
    )
