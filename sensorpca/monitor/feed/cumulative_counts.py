"""Counts that only rise: cumulative counters that the config does not declare."""

import numpy as np

from sensorpca.monitor import thresholds as th
from sensorpca.monitor.channel_metadata import ChannelMetadata
from sensorpca.monitor.incidents import Condition, IncidentTracker
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.compiled import compiled
from sensorpca.util.durations import HOUR
from sensorpca.util.text import format_list

_KEY = "cumulative counts"


class CumulativeCountMonitor(PerChannel):
    last_value: FloatArray = per_channel(fill_value=np.nan)
    run_length: FloatArray = per_channel()  # rows since the last decrease
    rise_count: FloatArray = per_channel()  # increases in those rows
    is_cumulative: FloatArray = per_channel()

    def add_rows(
        self, values: FloatArray, metadata: ChannelMetadata, interval: int, lane_capacity: float
    ) -> None:
        _update_runs(
            self.last_value,
            self.run_length,
            self.rise_count,
            self.is_cumulative,
            values,
            metadata.counts_vehicles,
            th.COUNTER_MIN_DURATION / interval,
            lane_capacity * interval / HOUR,
        )

    def report_condition(
        self, now: int, interval: int, metadata: ChannelMetadata, tracker: IncidentTracker
    ) -> None:
        if not np.count_nonzero(self.is_cumulative):
            tracker.clear_condition(_KEY, now, "The counts rise and fall again.")
            return
        mask: BoolArray = self.is_cumulative > 0
        channels = metadata.to_channels(mask)
        if _KEY in tracker.open and set(channels) <= set(tracker.open[_KEY].channels):
            return
        condition = Condition(
            kind="feed",
            cause="cumulative",
            since=now - interval * int(self.run_length[mask].max()),
            time=now,
            channels=channels,
            message=(
                f"The counts of {format_list(metadata.get_detector_labels(channels))} only rise,"
                " so they seem to be running totals; set `cumulative: true` in their payload"
                " mapping or layout."
            ),
        )
        tracker.report_condition(_KEY, condition)


@compiled
def _update_runs(
    last_value: FloatArray,
    run_length: FloatArray,
    rise_count: FloatArray,
    is_cumulative: FloatArray,
    values: FloatArray,
    counts_vehicles: BoolArray,
    min_run_length: float,
    capacity: float,
) -> None:
    # Branch-free, since whether a count rises or falls is unpredictable.
    for row in range(len(values)):
        for column in range(len(last_value)):
            value, previous = values[row, column], last_value[column]
            is_count = counts_vehicles[column] & (value >= 0)
            has_fallen = is_count & (value < previous)
            is_refuted = has_fallen & (rise_count[column] < th.COUNTER_MIN_RISES_PER_RESET)
            length = 0.0 if has_fallen else run_length[column] + (is_count & (value >= previous))
            rises = 0.0 if has_fallen else rise_count[column] + (is_count & (value > previous))
            rose_all_day = (length >= min_run_length) & (rises >= th.COUNTER_MIN_RISES)
            rose_over_capacity = (value > capacity) & (rises >= th.COUNTER_MIN_RISES_OVER_CAPACITY)
            is_confirmed = is_count & (rose_all_day | rose_over_capacity)
            previous_flag = 0.0 if is_refuted else is_cumulative[column]
            is_cumulative[column] = 1.0 if is_confirmed else previous_flag
            last_value[column] = value if is_count else previous
            run_length[column] = length
            rise_count[column] = rises
