"""Daily peaks and dips of the virtual detectors, from the profile projected on the basis."""

from typing import NamedTuple

import numpy as np

from sensorpca.expectation.calendar import DAY_TYPE_COUNT, DEFAULT_WEEKEND, SLOT_COUNT, Weekend
from sensorpca.expectation.profile import Profile
from sensorpca.pca.block import reindex_columns
from sensorpca.pca.online.model import Model
from sensorpca.util.arrays import FloatArray
from sensorpca.util.durations import HOUR

# the share of a virtual detector's variance that its daily shape must explain
_MIN_DAILY_VARIANCE_SHARE = 1 / 3
_SLOT_WEIGHTS = [1.0] * 24 + [0.8] * 48  # rarer day types need a higher peak
_DAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_DAY_PART_BY_END_HOUR = {
    4.5: "night",
    6.5: "early morning",
    11: "morning",
    14: "midday",
    18: "afternoon",
    23: "evening",
    24: "night",
}
_RUSH_HOURS = {"morning peak": (6.5, 9.5), "evening peak": (15.5, 19)}
_MAX_RUSH_HOURS = 5
_MAX_DAY_PART_HOURS = 7


class Peak(NamedTuple):
    """The hours around an extremum of a daily shape in which it has at least half its height."""

    height: float  # negative for a dip
    day_types: tuple[int, ...]  # 0: working days, 1: the weekend but its last day, 2: that day
    start_hour: int  # negative if it is before midnight
    end_hour: int
    weekend: Weekend = DEFAULT_WEEKEND

    @property
    def hours(self) -> set[int]:
        return {hour % 24 for hour in range(self.start_hour, self.end_hour)}

    @property
    def day_label(self) -> str:
        *first_days, last_day = (_DAY_NAMES[day] for day in self.weekend)
        labels: dict[tuple[int, ...], str] = {(0, 1, 2): "", (1, 2): "weekend "}
        labels |= {(1,): f"{' and '.join(first_days)} ", (2,): f"{last_day} "}
        if not first_days:
            labels[0, 2] = ""
        return labels.get(self.day_types, "working-day ")

    @property
    def name(self) -> str:
        """
        >>> Peak(1, (0,), 6, 9).name, Peak(1, (2,), 6, 9).name, Peak(1, (0,), -2, 3).name
        ('morning peak', 'morning', 'night')
        """
        midpoint = (self.start_hour + self.end_hour) / 2 % 24
        duration = self.end_hour - self.start_hour
        if duration == 24:
            return "whole day"
        if duration > _MAX_DAY_PART_HOURS and 9 <= midpoint <= 18:
            return "daytime"
        for rush_name, (earliest, latest) in _RUSH_HOURS.items():
            if (
                0 in self.day_types
                and duration <= _MAX_RUSH_HOURS
                and earliest <= midpoint <= latest
            ):
                return rush_name
        return next(day_part for end, day_part in _DAY_PART_BY_END_HOUR.items() if midpoint < end)

    @property
    def hour_range(self) -> str:
        return f"{self.start_hour % 24:02}–{(self.end_hour - 1) % 24 + 1:02} h"


def compute_daily_shapes(model: Model, profile: Profile) -> FloatArray:
    """Return each virtual detector's baseline, shape (components, slots); NaN where unknown."""
    basis = model.basis
    assert basis is not None
    quarter_hour_values = np.full((len(profile.mean), basis.components), np.nan)
    known_mask = ~np.isnan(profile.mean).all(axis=1)
    if known_mask.any() and model.step <= HOUR:
        levels = reindex_columns(profile.mean[known_mask], profile.channels, basis.channels)
        quarter_hour_values[known_mask] = basis.project(model.fill(levels)[0])
    by_slot = quarter_hour_values.T.reshape(basis.components, SLOT_COUNT, -1)
    counts = (~np.isnan(by_slot)).sum(axis=2)
    shapes: FloatArray = np.nansum(by_slot, axis=2) / np.where(counts, counts, np.nan)
    return shapes


def find_peaks(
    shapes: FloatArray, variances: FloatArray, weekend: Weekend
) -> list[list[Peak] | None]:
    """Return each virtual detector's main peak or dip, and a second one if it is prominent.

    The list is empty without a daily pattern, and None if fewer than 12 slots are known.
    """
    known_mask = ~np.isnan(shapes[0])
    if np.count_nonzero(known_mask) < 12:
        return [None] * len(shapes)
    day_counts = np.repeat([7 - len(weekend), len(weekend) - 1, 1], 24)
    weights = day_counts * known_mask / (day_counts @ known_mask)
    shapes = np.where(known_mask, shapes, 0)
    centred = shapes - (shapes @ weights)[:, None]
    periodic_mask = centred**2 @ weights > _MIN_DAILY_VARIANCE_SHARE * variances + 1e-12
    return [
        [peak._replace(weekend=weekend) for peak in _find_shape_peaks(shape)] if is_periodic else []
        for shape, is_periodic in zip(shapes.tolist(), periodic_mask.tolist(), strict=True)
    ]


def _find_shape_peaks(shape: list[float]) -> list[Peak]:
    magnitudes = [abs(value) * weight for value, weight in zip(shape, _SLOT_WEIGHTS, strict=True)]
    main_peak = _find_highest_peak(shape, magnitudes)
    hours = main_peak.hours
    for slot in (24 * day_type + hour for day_type in range(DAY_TYPE_COUNT) for hour in hours):
        magnitudes[slot] *= shape[slot] * main_peak.height <= 0
    second_peak = _find_highest_peak(shape, magnitudes)
    is_distinct = second_peak.height * main_peak.height < 0 or hours.isdisjoint(second_peak.hours)
    return (
        [main_peak, second_peak]
        if is_distinct and abs(second_peak.height) >= abs(main_peak.height) / 2
        else [main_peak]
    )


def format_peaks(peaks: list[Peak]) -> str:
    """Describe `peaks`, of which at least one must be positive unless there are none.

    >>> format_peaks([Peak(9, (0,), 7, 9), Peak(-6, (0,), 16, 19)])
    'working-day morning peak (07–09 h) against evening peak (16–19 h)'
    >>> format_peaks([Peak(9, (1, 2), 4, 7), Peak(6, (0, 1, 2), 19, 23)])
    'weekend early morning (04–07 h) and every evening (19–23 h)'
    """
    if not peaks:
        return "no daily pattern"
    first, *others = sorted(peaks, key=lambda peak: peak.height < 0)
    text = f"{first.day_label}{first.name} ({first.hour_range})"
    for peak in others:
        day_label = "" if peak.day_label == first.day_label else peak.day_label or "every "
        name = peak.name.replace("daytime", "day") if day_label == "every " else peak.name
        peak_text = (
            f"{day_label}{name} ({peak.hour_range})"
            if day_label or name != first.name
            else peak.hour_range
        )
        text += f" {'and' if peak.height > 0 else 'against'} {peak_text}"
    return text


def _find_highest_peak(shape: list[float], magnitudes: list[float]) -> Peak:
    """Uses lists, because NumPy's call overhead would exceed the cost of looping over a day."""
    day_type, hour = divmod(magnitudes.index(max(magnitudes)), 24)
    height = shape[24 * day_type + hour]
    half_height_mask = [value * height >= height * height / 2 for value in shape]
    start = hour
    end = hour + 1
    while end - start < 24 and half_height_mask[24 * day_type + (start - 1) % 24]:
        start -= 1
    while end - start < 24 and half_height_mask[24 * day_type + end % 24]:
        end += 1
    if end - start == 24:
        start = 0
        end = 24
    overlap_hours = (
        sum([half_height_mask[day_offset + peak_hour % 24] for peak_hour in range(start, end)])
        for day_offset in range(0, SLOT_COUNT, 24)
    )
    matching_day_types = (
        other_day_type
        for other_day_type, hour_count in enumerate(overlap_hours)
        if 2 * hour_count > end - start
    )
    return Peak(height, tuple(matching_day_types), start, end)
