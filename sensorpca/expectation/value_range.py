"""The range to which estimates and forecasts are clipped."""

from functools import lru_cache

import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.util.arrays import FloatArray
from sensorpca.util.channels import ADDITIVE_MEASURES, get_measures

_NON_NEGATIVE_MEASURES = (*ADDITIVE_MEASURES, "flow", "speed", "occupancy")


def get_value_range(channels: Channels, minimum: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The lower and upper bounds, each of shape (channel_count,).

    Traffic is never negative and occupancy never above 100%, whatever a detector has sent. Any
    other channel is bounded by zero unless its observed `minimum` is negative.
    """
    lower, upper = _get_measure_range(channels)
    return np.where(minimum < 0, lower, 0.0), upper


@lru_cache(maxsize=32)
def _get_measure_range(channels: Channels) -> tuple[FloatArray, FloatArray]:
    measures = get_measures(channels)
    lower = np.where(np.isin(measures, _NON_NEGATIVE_MEASURES), 0.0, -np.inf)
    return lower, np.where(measures == "occupancy", 100.0, np.inf)
