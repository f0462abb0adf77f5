"""The 99% control limit of a statistic, from its own past out-of-sample values.

The textbook limits assume independent Gaussian rows and a known basis; traffic has neither. Here
the limit is the statistic's recent level times the 99th percentile of its ratio to that level. The
level adapts within days, and the percentile within weeks.
"""

import math

import msgspec
import numpy as np

from sensorpca.util.arrays import (
    FloatArray,
    IntArray,
    StructArray,
    StructScalar,
    create_struct_dtype,
)
from sensorpca.util.compiled import compiled, compiled_fastmath

_BIN_WIDTH = 0.02
_BIN_EDGES = np.arange(-300, 501) * _BIN_WIDTH  # of the log ratio
_PRIOR_HISTOGRAM = np.diff(1 / (1 + np.exp((0.3 - _BIN_EDGES) / 0.35)))
_LEVEL_MEMORY_HOURS = 72
_UNCLIPPED_HOURS = 3  # at the start
_CLIP_LOG_RATIO = 0.25  # beyond the limit: larger values are clipped to it
_REJECT_LOG_RATIO = 1.1  # beyond the limit, which is three times it: larger values are ignored
_HISTOGRAM_DECAY = 0.5 ** (1 / (24 * 21))  # per hour
_MAX_EXCEEDANCE_HOURS = 3  # per day. More indicates a fault, and freezes adaptation
_MAX_FROZEN_HOURS = 168  # after which the new level is learned

# The scalar fields of `ControlLimit`, as one record for compiled code.
_STATE_DTYPE = create_struct_dtype(
    model_mean=float,
    log_level=float,
    log_margin=float,
    age_hours=np.int64,
    exceedance_hours=float,
    frozen_hours=np.int64,
)
_STATE_FIELDS = _STATE_DTYPE.names or ()


class ControlLimit(msgspec.Struct):
    """Works on the statistic over its mean under the model, which is steady as the basis grows."""

    hour_values: list[float] = []  # of the current hour, over `model_mean`
    histogram: FloatArray = msgspec.field(default_factory=lambda: np.zeros(len(_PRIOR_HISTOGRAM)))
    model_mean: float = 1
    log_level: float = 0
    log_margin: float = 1.9  # the 99th percentile of the log ratio to the level
    age_hours: int = 0
    exceedance_hours: float = 0  # over the limit, decaying within a day
    frozen_hours: int = 0  # for which `exceedance_hours` has been above its maximum

    def update(
        self, values: FloatArray, model_mean: float, hour_stops: IntArray, hour_row_counts: IntArray
    ) -> FloatArray:
        """Return the limit for each of `values`, and learn from each hour that ends among them.

        For each such hour, `hour_stops` is the index after its last value, and `hour_row_counts`
        its number of live rows.
        """
        state = np.array([tuple(getattr(self, name) for name in _STATE_FIELDS)], _STATE_DTYPE)
        buffer = np.empty(len(self.hour_values) + len(values))
        buffer[: len(self.hour_values)] = self.hour_values
        limits = np.empty(len(values))
        buffered_count = _update_limit(
            state,
            self.histogram,
            buffer,
            len(self.hour_values),
            values.copy(),  # contiguous
            float(model_mean),
            hour_stops,
            hour_row_counts,
            limits,
        )
        self.hour_values = buffer[:buffered_count].tolist()
        for name, value in zip(_STATE_FIELDS, state.item(0), strict=True):
            setattr(self, name, value)
        return limits


@compiled
def _update_limit(
    state_array: StructArray,
    histogram: FloatArray,
    buffer: FloatArray,
    buffered_count: int,
    values: FloatArray,
    model_mean: float,
    hour_stops: IntArray,
    hour_row_counts: IntArray,
    limits_out: FloatArray,
) -> int:
    """`buffer[:buffered_count]` holds the current hour's values. Returns their new count."""
    state = state_array[0]
    start = 0
    for hour in range(len(hour_stops) + 1):
        stop = hour_stops[hour] if hour < len(hour_stops) else len(values)
        # A model that learns from a fault has a higher mean, which must not raise the limit.
        if stop > start and not (state.frozen_hours and _can_freeze(state)):
            state.model_mean = model_mean
        limit = state.model_mean * math.exp(state.log_level + state.log_margin)
        for row in range(start, stop):
            limits_out[row] = limit
            buffer[buffered_count] = values[row] / state.model_mean
            buffered_count += not np.isnan(values[row])
        if hour < len(hour_stops) and buffered_count:
            _learn_hour(state, histogram, buffer[:buffered_count], hour_row_counts[hour])
            buffered_count = 0
        start = stop
    return buffered_count


@compiled
def _can_freeze(state: StructScalar) -> bool:
    """Freeze for at most the limit's age before the freeze, so that a poor first limit recovers."""
    return bool(state.frozen_hours <= min(_MAX_FROZEN_HOURS, state.age_hours - state.frozen_hours))


@compiled
def _learn_hour(
    state: StructScalar, histogram: FloatArray, values: FloatArray, row_count: int
) -> None:
    """Overwrites `values` with their log ratios to the level."""
    margin = state.log_margin
    exceedance_count = 0
    for row in range(len(values)):
        values[row] = math.log(max(values[row], 1e-12)) - state.log_level
        exceedance_count += values[row] > margin
    state.age_hours += 1
    state.exceedance_hours += exceedance_count / row_count - state.exceedance_hours / 24
    is_exceeded = state.exceedance_hours > _MAX_EXCEEDANCE_HOURS
    state.frozen_hours = state.frozen_hours + 1 if is_exceeded else 0
    is_robust = state.age_hours > _UNCLIPPED_HOURS and _can_freeze(state)
    count, total = 0, 0.0
    for log_ratio in values:
        if not is_robust or log_ratio < margin + _REJECT_LOG_RATIO:
            values[count] = min(log_ratio, margin + _CLIP_LOG_RATIO) if is_robust else log_ratio
            total += values[count]
            count += 1
    if not count or (is_robust and state.frozen_hours):
        return
    level_step = total / count / min(state.age_hours, _LEVEL_MEMORY_HOURS)
    state.log_level += level_step
    # A wide prior substitutes for the tail until enough values have been seen.
    prior_weight = 6 * 0.5 ** (state.age_hours / 24)
    state.log_margin = _update_percentile(
        histogram, values[:count], level_step, row_count, prior_weight
    )


@compiled_fastmath
def _update_percentile(
    histogram: FloatArray,
    log_ratios: FloatArray,
    level_step: float,
    row_count: int,
    prior_weight: float,
) -> float:
    """Add an hour's `log_ratios` to `histogram`, and return its 99th percentile."""
    total = 0.0
    for index in range(len(histogram)):
        histogram[index] *= _HISTOGRAM_DECAY
        total += histogram[index] + prior_weight * _PRIOR_HISTOGRAM[index]
    for log_ratio in log_ratios:
        index = math.ceil((log_ratio - level_step - _BIN_EDGES[1]) / _BIN_WIDTH)
        histogram[min(max(index, 0), len(histogram) - 1)] += 1 / row_count
    tail_weight = 0.01 * (total + len(log_ratios) / row_count)
    for index in range(len(histogram) - 1, 0, -1):
        weight = histogram[index] + prior_weight * _PRIOR_HISTOGRAM[index]
        if tail_weight < weight:
            return float(_BIN_EDGES[index + 1] - _BIN_WIDTH * tail_weight / weight)
        tail_weight -= weight
    return float(_BIN_EDGES[1])
