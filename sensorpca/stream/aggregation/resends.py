"""Drops readings that were sent again under a later timestamp, in both logs and live feeds.

A reading is a resend if its channel has a regular step, and it repeats the previous value within
half a step. Per-vehicle and unevenly spaced channels have no regular step, so they lose nothing.
"""

import numpy as np

from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.stream.readings import MAX_RESEND_DELAY, Readings
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.compiled import compiled
from sensorpca.util.durations import SECOND

_STEP_UNIT = 10 * SECOND  # a regular step is a multiple of this
_STEP_TOLERANCE = 0.01  # relative to the gap
# Consecutive equal gaps that establish a step, in general and at the start of a channel.
_MIN_RUN_LENGTH, _MIN_INITIAL_RUN_LENGTH = 6, 2


class ResendFilter(PerChannel):
    last_time: FloatArray = per_channel(fill_value=np.nan)  # of the last retained reading
    last_value: FloatArray = per_channel(fill_value=np.nan)
    last_gap: FloatArray = per_channel(fill_value=np.nan)  # 0 if it was no multiple of `_STEP_UNIT`
    run_length: FloatArray = per_channel()  # consecutive gaps equal to `last_gap`
    step: FloatArray = per_channel()  # 0 while the channel has no regular step

    def copy_steps(self) -> ResendFilter:
        """A filter with these steps and no last readings, for a past interval's readings."""
        return ResendFilter(channels=self.channels, step=self.step.copy())

    def drop_resends(self, readings: Readings, interval: int) -> Readings:
        """`readings` must be in time order. Readings `interval` or more apart are retained."""
        self.reindex_channels(readings.channels)
        is_retained = np.ones(len(readings.times), dtype=np.bool_)
        _mark_resends(
            readings.times,
            readings.columns,
            readings.values,
            min(interval, MAX_RESEND_DELAY),
            self.last_time,
            self.last_value,
            self.last_gap,
            self.run_length,
            self.step,
            is_retained,
        )
        if is_retained.all():
            return readings
        times = readings.times[is_retained]
        columns = readings.columns[is_retained]
        return Readings(times, columns, readings.values[is_retained], readings.channels)


@compiled
def _mark_resends(
    times: IntArray,
    columns: IntArray,
    values: FloatArray,
    max_delay: int,
    last_time: FloatArray,
    last_value: FloatArray,
    last_gap: FloatArray,
    run_length: FloatArray,
    step: FloatArray,
    is_retained: BoolArray,
) -> None:
    """Clear `is_retained` for each resend, and update the per-channel arrays in place."""
    for index in range(len(times)):
        column, value = columns[index], values[index]
        gap = times[index] - last_time[column]
        if value == last_value[column] and 0 < gap < min(step[column] / 2, max_delay):
            is_retained[index] = False
            continue
        last_time[column], last_value[column] = times[index], value
        if np.isnan(gap):
            continue
        rounded_gap = np.rint(gap / _STEP_UNIT) * _STEP_UNIT
        if abs(gap - rounded_gap) > _STEP_TOLERANCE * gap:
            rounded_gap = 0.0
        if rounded_gap == last_gap[column]:
            run_length[column] = min(run_length[column] + 1, _MIN_RUN_LENGTH)
        elif np.isnan(last_gap[column]) and value != 1:  # a count of 1 may be a single vehicle
            run_length[column] = 1 + _MIN_RUN_LENGTH - _MIN_INITIAL_RUN_LENGTH
        else:
            run_length[column] = 1
        last_gap[column] = rounded_gap
        if run_length[column] == _MIN_RUN_LENGTH or rounded_gap == 0:
            step[column] = rounded_gap
        elif step[column] and rounded_gap % step[column]:  # a multiple only means lost readings
            step[column] = 0
