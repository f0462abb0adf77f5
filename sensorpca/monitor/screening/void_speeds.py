"""Speeds of zero that stand for no measurement.

A detector that has lost its loops may send zero in every measure. The test of its count takes an
hour or two, while a speed of zero is such an outlier that even one would distort the model.
"""

import numpy as np

from sensorpca.monitor import thresholds as th
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import BoolArray, FloatArray, StructArray
from sensorpca.util.compiled import compiled


class VoidSpeedFilter(PerChannel):
    nonzero_count: FloatArray = per_channel()
    zero_run_count: FloatArray = per_channel()  # runs of rows with only zeros from the detector
    is_in_zero_run: FloatArray = per_channel()

    def find_void_speeds(self, values: FloatArray, channel_info: StructArray) -> BoolArray | None:
        """Mask the speeds of detectors that read all zeros and seldom do. None if none do."""
        is_void = np.zeros(values.shape, dtype=bool)
        _find_void_speeds(
            self.nonzero_count,
            self.zero_run_count,
            self.is_in_zero_run,
            values,
            channel_info,
            is_void,
        )
        return is_void if np.count_nonzero(is_void) else None


@compiled
def _find_void_speeds(
    nonzero_count: FloatArray,
    zero_run_count: FloatArray,
    is_in_zero_run: FloatArray,
    values: FloatArray,
    channel_info: StructArray,
    mask_out: BoolArray,
) -> None:
    for column in range(len(channel_info)):
        for row in range(len(values) if channel_info[column].is_speed else 0):
            speed = values[row, column]
            if np.isnan(speed):
                continue
            is_all_zero = speed == 0 and _has_only_zeros(values[row], channel_info, column)
            nonzero_count[column] += speed != 0
            zero_run_count[column] += is_all_zero and not is_in_zero_run[column]
            is_in_zero_run[column] = is_all_zero
            is_rare = zero_run_count[column] * th.MIN_SPEEDS_PER_ZERO_RUN <= nonzero_count[column]
            mask_out[row, column] = is_all_zero and is_rare


@compiled
def _has_only_zeros(row: FloatArray, channel_info: StructArray, speed_column: int) -> bool:
    """Whether the detector of `speed_column` has a count, and only zeros in `row`.

    Channels are sorted, so those of one detector are adjacent.
    """
    detector_index = channel_info[speed_column].detector_index
    first_column = speed_column
    while first_column and channel_info[first_column - 1].detector_index == detector_index:
        first_column -= 1
    has_count = False
    for column in range(first_column, len(channel_info)):
        if channel_info[column].detector_index != detector_index:
            break
        if abs(row[column]) > 0:
            return False
        has_count |= channel_info[column].counts_vehicles and row[column] == 0
    return has_count
