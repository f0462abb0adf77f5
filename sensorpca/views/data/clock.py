"""Time formatting, and the time buckets that downsample long series. Times are in milliseconds."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from sensorpca.formats.times import TimeParser
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.durations import DAY, HOUR, MINUTE, SECOND, WEEK
from sensorpca.util.errors import UserError

# Divisors and multiples of a day, which do not alias with the daily cycle.
_BUCKET_WIDTHS = (MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 2 * HOUR, DAY, 2 * DAY, WEEK)


@dataclass(frozen=True)
class DisplayClock:
    """The time grid of an area's history, and conversions between its times and text."""

    timezone: str
    step: int  # the duration of an interval
    history_start: int
    history_end: int  # the end of the last interval
    has_row_numbers: bool  # the table had no time column, so the times are row numbers

    def parse_time(self, text: str) -> int:
        if (time := TimeParser(self.timezone).parse_time(text)) is None:
            raise UserError(f"{text!r} is not a time such as 2024-01-08T06:00")
        return time

    def to_datetime(self, time: int) -> datetime:
        return datetime.fromtimestamp(time / SECOND, ZoneInfo(self.timezone))

    def to_axis_value(self, time: int) -> str | int:
        """Return an x coordinate as text: Plotly would show a number in the browser's timezone."""
        if self.has_row_numbers:
            return time
        return self.to_datetime(time).isoformat(" ")[: 19 if self.step % MINUTE else 16]

    def format_time(self, time: int) -> str:
        if self.has_row_numbers:
            return f"row {time}"
        local_time = self.to_datetime(time)
        return f"{local_time:%a} {local_time.day} {local_time:%b %Y, %H:%M}"


class Extrema(NamedTuple):
    minimum: FloatArray
    maximum: FloatArray


class TimeBuckets:
    """Divides [start, end) into at most about `max_count` equal buckets, multiples of `step`."""

    def __init__(
        self, clock: DisplayClock, start: int, end: int, step: int, max_count: int
    ) -> None:
        # Intervals are aligned to the first interval, and hours to the epoch.
        start -= (start - (clock.history_start if step == clock.step else 0)) % step
        min_width = -(-(end - start) // (max_count * step)) * step
        candidates = (step,) if clock.has_row_numbers else (step, *_BUCKET_WIDTHS)
        self.width = next(
            (width for width in candidates if width >= min_width and not width % step), min_width
        )
        self.is_downsampled = self.width > step
        if self.is_downsampled:
            utc_offset = clock.to_datetime(start).utcoffset() or timedelta()
            start -= (start + utc_offset // timedelta(milliseconds=1)) % self.width
        self.starts = range(start, end, self.width)
        self.axis_values = _to_axis_values(clock, self.starts)

    def get_indices(self, times: IntArray) -> IntArray:
        return (times - self.starts.start) // self.width

    def compute_extrema(self, times: IntArray, values: FloatArray) -> Extrema:
        """Reduce `values`, shape (time_count, ...), to shape (bucket_count, ...).

        `times` must be sorted. A bucket without values gives NaN.
        """
        minimum, maximum = np.full((2, len(self.starts), *values.shape[1:]), np.nan)
        if len(times):
            indices = self.get_indices(times)
            first_rows = np.flatnonzero(np.diff(indices, prepend=-1))
            minimum[indices[first_rows]] = np.fmin.reduceat(values, first_rows)
            maximum[indices[first_rows]] = np.fmax.reduceat(values, first_rows)
        return Extrema(minimum, maximum)


@lru_cache(maxsize=16)
def _to_axis_values(clock: DisplayClock, times: range) -> list[str | int]:
    return [clock.to_axis_value(time) for time in times]


def format_rough_duration(duration: int) -> str:
    """Round down to the largest unit that fits at least twice.

    >>> [format_rough_duration(duration) for duration in (40 * SECOND, 100 * MINUTE, 9 * DAY)]
    ['40 s', '100 min', '9 days']
    """
    for unit, name in ((DAY, "days"), (HOUR, "h"), (MINUTE, "min")):
        if duration >= 2 * unit:
            return f"{duration // unit} {name}"
    return f"{max(duration, 0) // SECOND} s"
