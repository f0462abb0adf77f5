"""Running means by time of day and day type, with one fallback rule for unvisited day types."""

from typing import Self

import numpy as np

from sensorpca.expectation.calendar import DAY_TYPE_COUNT, QUARTER_COUNT, QUARTERS_PER_DAY
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import FloatArray
from sensorpca.util.compiled import compiled

# For each day type, the order in which day types are tried: itself, then the most similar.
_FALLBACK_ORDER = ((0, 1, 2), (1, 2, 0), (2, 1, 0))


class SeasonalTable(PerChannel, kw_only=True):
    """A row for each calendar quarter, and a column for each channel or area-wide statistic."""

    mean: FloatArray = per_channel(QUARTER_COUNT, fill_value=np.nan)  # NaN until the first visit
    visit_count: FloatArray = per_channel(QUARTER_COUNT)

    @classmethod
    def create_scalar(cls, initial_mean: float = np.nan) -> Self:
        """A table with one column."""
        table = cls(channels=("",))
        table.mean[:] = initial_mean
        return table

    def look_up(self, position: float, length: float = 1.0) -> FloatArray:
        """Each column's mean over `length` quarters from a calendar `position`.

        Another day type substitutes for one without visits. NaN if none has any.
        """
        return _look_up_with_fallback(self.mean, position, length)

    def get_all_day_types(self, quarter: int) -> FloatArray:
        """The means at this time of day, shape (day_type_count, column_count)."""
        return self.mean[quarter % QUARTERS_PER_DAY :: QUARTERS_PER_DAY]

    def update_scalar(self, quarter: int, value: float, weight: float) -> None:
        """Move the first column's mean towards `value` by `weight`. A first visit sets it."""
        visit_count = self.visit_count.item(quarter, 0)
        mean = self.mean.item(quarter, 0) if visit_count else value
        self.mean[quarter, 0] = mean + weight * (value - mean)
        self.visit_count[quarter, 0] = visit_count + 1


@compiled
def shift_position(position: float, quarters: float) -> float:
    """Move a calendar position, wrapping around within its day type."""
    return position - position % QUARTERS_PER_DAY + (position + quarters) % QUARTERS_PER_DAY


@compiled
def replace_day_type(position: float, day_type: int) -> float:
    return position % QUARTERS_PER_DAY + day_type * QUARTERS_PER_DAY


@compiled
def interpolate_mean(mean: FloatArray, position: float, length: float) -> FloatArray:
    """Each column's value over `length` quarters, linear between the two nearest quarters."""
    quarter = int(position)
    offset = position - quarter + length / 2 - 0.5 if length < 1 else 0.0
    adjacent_quarter = int(shift_position(float(quarter), 1.0 if offset > 0 else -1.0))
    values = np.empty(mean.shape[1])
    for column in range(len(values)):
        slope = mean[adjacent_quarter, column] - mean[quarter, column]
        values[column] = mean[quarter, column] + (0.0 if np.isnan(slope) else abs(offset) * slope)
    return values


@compiled
def _look_up_with_fallback(mean: FloatArray, position: float, length: float) -> FloatArray:
    day_types = _FALLBACK_ORDER[int(position) // QUARTERS_PER_DAY]
    values = interpolate_mean(mean, position, length)
    for rank in range(1, DAY_TYPE_COUNT):
        fallback = interpolate_mean(mean, replace_day_type(position, day_types[rank]), length)
        for column in range(len(values)):
            values[column] = fallback[column] if np.isnan(values[column]) else values[column]
    return values
