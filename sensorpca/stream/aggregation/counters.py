"""Converts cumulative counters to counts by differencing consecutive readings."""

import numpy as np

from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.stream.readings import Readings
from sensorpca.util.arrays import BoolArray, FloatArray

# In steps of the channel. A difference over a longer gap includes the vehicles of lost readings,
# which cannot be assigned to an interval.
_MAX_GAP_STEPS = 1.5


class CounterDifferencer(PerChannel):
    last_time: FloatArray = per_channel(fill_value=np.nan)  # of the last reading
    last_total: FloatArray = per_channel(fill_value=np.nan)
    last_gap: FloatArray = per_channel(fill_value=np.nan)  # before the last reading
    second_last_gap: FloatArray = per_channel(fill_value=np.nan)

    def convert_to_counts(
        self, readings: Readings, is_counter: BoolArray, period: int | None, default_step: int
    ) -> Readings:
        """Replace the totals of the channels in `is_counter`, shape (channels,), by counts.

        Drops a counter's first reading, and its first after a gap or a reset. A channel's step is
        `period`, else the shorter of its last two gaps, else `default_step`.
        """
        self.reindex_channels(readings.channels)
        indices = np.flatnonzero(is_counter[readings.columns])
        indices = indices[readings.columns[indices].argsort(kind="stable")]
        columns = readings.columns[indices]
        is_first = np.diff(columns, prepend=-1) > 0
        is_last = np.diff(columns, append=-1) != 0

        def shift_series(series: FloatArray, last_values: FloatArray) -> FloatArray:
            """Lag `series` by one reading per channel, and update `last_values` in place."""
            lagged = np.where(is_first, last_values[columns], np.roll(series, 1))
            last_values[columns[is_last]] = series[is_last]
            return lagged

        times = readings.times[indices].astype(float)
        totals = readings.values[indices]
        gaps = times - shift_series(times, self.last_time)
        counts = totals - shift_series(totals, self.last_total)
        previous_gaps = shift_series(gaps, self.last_gap)
        observed_steps = np.fmin(previous_gaps, shift_series(previous_gaps, self.second_last_gap))
        steps = period or np.nan_to_num(observed_steps, nan=default_step)
        values = readings.values.copy()
        values[indices] = np.where((counts >= 0) & (gaps <= _MAX_GAP_STEPS * steps), counts, np.nan)
        is_valid = ~np.isnan(values)
        return Readings(
            readings.times[is_valid], readings.columns[is_valid], values[is_valid], self.channels
        )
