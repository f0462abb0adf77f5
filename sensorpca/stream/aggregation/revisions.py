"""Recomputes the channel values of closed intervals from their on-time and late readings.

Only stored channel values are revised. The reducer never sees a late reading.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.expectation.cross_channel import CrossChannelPredictor
from sensorpca.monitor.channel_metadata import get_channel_metadata
from sensorpca.monitor.monitor import Monitor
from sensorpca.monitor.screening.impossible_values import find_impossible_values
from sensorpca.pca.block import Block
from sensorpca.stream.aggregation.combiner import Combiner
from sensorpca.stream.aggregation.counters import CounterDifferencer
from sensorpca.stream.aggregation.resends import ResendFilter
from sensorpca.stream.readings import Readings
from sensorpca.util.arrays import BoolArray

ValuesByChannel = dict[str, dict[int, float]]  # by channel, then by time


class LateReading(NamedTuple):
    time: int
    channel: str
    value: float
    unsnapped_time: int  # an earlier copy of the reading may have been stored at this time


class Revision(msgspec.Struct, frozen=True):
    """Readings for the store, and the area's rules for turning them into channel values."""

    on_time: Readings | None  # None if the stored rows imply them
    late: list[LateReading]
    counter_channels: frozenset[str]
    combiner: Combiner
    monitor: Monitor
    predictor: CrossChannelPredictor | None
    resend_filter: ResendFilter

    def get_current_name(self, channel: str) -> str:
        register = self.combiner.register
        return register.resolve_channel(channel) if register else channel

    def combine_interval(self, start: int, values: ValuesByChannel) -> dict[str, float]:
        """Return the finite values of the interval at `start`, by current channel name.

        For counter channels, `values` must include the preceding readings.
        """
        interval = self.combiner.interval
        period = self.combiner.period
        readings = self.resend_filter.copy_steps().drop_resends(_build_readings(values), interval)
        if not self.counter_channels.isdisjoint(values):
            is_counter = np.array([name in self.counter_channels for name in readings.channels])
            readings = CounterDifferencer().convert_to_counts(
                readings, is_counter, period, interval
            )
        selection = slice(*readings.times.searchsorted([start, start + interval]))
        readings = Readings(
            readings.times[selection],
            readings.columns[selection],
            readings.values[selection],
            readings.channels,
        )
        # A copy, so that the live cadence does not learn from late readings.
        cadence = msgspec.structs.replace(self.combiner.cadence)
        cadence.reindex_channels(readings.channels)
        cadence.last_time = np.full(len(readings.channels), -np.inf)
        combiner = Combiner(interval, period, cadence, register=self.combiner.register)
        return {
            channel: value
            for block in combiner.iter_blocks(readings)
            for channel, value in zip(block.channels, block.values[0].tolist(), strict=True)
            if not np.isnan(value)
        }

    def find_rejected(self, block: Block) -> BoolArray:
        """Mark impossible values and those under maintenance, shape (intervals, channels)."""
        monitor = self.monitor
        is_rejected = monitor.settings.quarantine & find_impossible_values(
            block.values,
            get_channel_metadata(block.channels, monitor.register),
            self.predictor,
            monitor.interval,
            monitor.settings.lane_capacity,
        )
        if work_masks := monitor.planned_work.get_masks(block, monitor.interval):
            is_rejected |= work_masks.is_hidden & ~work_masks.is_closed
        return is_rejected


def has_partial_readings(readings: Readings, combiner: Combiner) -> bool:
    """Whether any reading covers only a part of its interval."""
    if combiner.period:
        return combiner.period < combiner.interval
    if combiner.cadence.readings_per_interval.max(initial=1) > 1:
        return True
    cell_indices = readings.times // combiner.interval * len(readings.channels) + readings.columns
    return bool((np.diff(np.sort(cell_indices, kind="stable")) == 0).any())


def select_values(readings: Readings, channels: Collection[str]) -> ValuesByChannel:
    selected = readings.select_channels(np.array([name in channels for name in readings.channels]))
    values: ValuesByChannel = {}
    for time, column, value in zip(
        selected.times.tolist(), selected.columns.tolist(), selected.values.tolist(), strict=True
    ):
        values.setdefault(selected.channels[column], {})[time] = value
    return values


def _build_readings(values: ValuesByChannel) -> Readings:
    channels = tuple(sorted(values))
    entries = sorted(
        (time, column, value)
        for column, channel in enumerate(channels)
        for time, value in values[channel].items()
    )
    times, columns, reading_values = zip(*entries, strict=True)
    return Readings(np.array(times), np.array(columns), np.array(reading_values, float), channels)
