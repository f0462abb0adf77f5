"""Values that no working detector gives, by their measure and by the model."""

from functools import lru_cache

import numpy as np

from sensorpca.expectation.cross_channel import CrossChannelPredictor
from sensorpca.monitor import thresholds as th
from sensorpca.monitor.channel_metadata import ChannelMetadata
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.compiled import compiled
from sensorpca.util.durations import HOUR


def find_impossible_values(
    values: FloatArray,
    metadata: ChannelMetadata,
    predictor: CrossChannelPredictor | None,
    interval: float,
    lane_capacity: float,
) -> BoolArray:
    """Mask the impossible `values`, shape (row_count, channel_count).

    `lane_capacity` is in vehicles per hour. A `predictor` adds its plausible range.
    """
    physical_range, capacity = _get_bounds(metadata, interval, lane_capacity)
    model_range = predictor.get_plausible_range(metadata.channels) if predictor else physical_range
    is_impossible = np.empty(values.shape, dtype=bool)
    if not _mark_out_of_range(values, physical_range, model_range, capacity, is_impossible):
        return is_impossible
    # A station of several lanes exceeds one lane's capacity, but then so do others of its measure.
    exceeds_capacity = values > capacity
    for measure_mask in (metadata.is_count, metadata.is_flow):
        rows, columns = (exceeds_capacity & measure_mask).nonzero()
        if len(rows):
            cells = values[rows, columns]
            is_code = (cells[:, None] == th.SENTINELS).any(axis=1)
            is_code &= cells > th.MAX_PEER_RATIO * capacity[columns]
            deciles = _compute_upper_deciles(values[:, measure_mask])
            is_impossible[rows, columns] |= (cells > th.MAX_PEER_RATIO * deciles[rows]) | is_code
    return is_impossible


def _compute_upper_deciles(values: FloatArray) -> FloatArray:
    """Each row's ninth decile, ignoring NaN, which sorts last."""
    indices = ((values == values).sum(axis=1) - 1) * 9 // 10
    deciles: FloatArray = np.sort(values)[np.arange(len(values)), indices]
    return deciles


@compiled
def _mark_out_of_range(
    values: FloatArray,
    physical_range: FloatArray,
    model_range: FloatArray,
    capacity: FloatArray,
    mask_out: BoolArray,
) -> bool:
    """Mask the values outside either range. Returns whether any value exceeds `capacity`."""
    physical_min, physical_max = physical_range[0], physical_range[1]
    model_min, model_max = model_range[0], model_range[1]
    exceeds_capacity = False
    for row in range(len(values)):
        for column in range(values.shape[1]):
            value = values[row, column]
            is_low = (value < physical_min[column]) | (value < model_min[column])
            is_high = (value > physical_max[column]) | (value > model_max[column])
            mask_out[row, column] = is_low | is_high
            exceeds_capacity |= value > capacity[column]
    return exceeds_capacity


@lru_cache(maxsize=64)
def _get_bounds(
    metadata: ChannelMetadata, interval: float, lane_capacity: float
) -> tuple[FloatArray, FloatArray]:
    """Each channel's minimum and maximum, shape (2, channel_count), and its lane capacity."""
    minimum = np.where(metadata.is_traffic, 0, -np.inf)
    maximum = np.select(
        [metadata.is_speed, metadata.is_occupancy], [th.MAX_SPEED, th.MAX_OCCUPANCY], np.inf
    )
    mean_count = lane_capacity * interval / HOUR
    max_count = mean_count + 3 * mean_count**0.5  # with Poisson noise
    capacity = np.select([metadata.is_count, metadata.is_flow], [max_count, lane_capacity], np.inf)
    return np.array([minimum, maximum]), capacity
