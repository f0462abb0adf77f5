"""Snaps jittered timestamps to a grid, before they are assigned to intervals.

Otherwise 07:04:59 and 07:00:01 would share an interval and leave the next one empty. The coarse
grid has whole minutes, and the fine grid multiples of ten seconds. A channel is snapped only while
nearly all its timestamps are near grid points, and no two near the same one, so that per-vehicle
and high-rate timestamps are unchanged.
"""

from collections.abc import Callable

import msgspec
import numpy as np

from sensorpca.stream.readings import MAX_JITTER, SnapGrids
from sensorpca.util.arrays import IntArray
from sensorpca.util.compiled import compiled

# A channel has one score per grid. A timestamp near a grid point adds 1, and any other subtracts
# `_MISS_PENALTY`. Snapping requires the grid's entry in `_SNAP_THRESHOLDS`: one outlier does not
# disable the coarse grid, while half of all times are near a fine grid point by chance.
_MIN_SCORE = -24
_MAX_SCORE = 12
_MISS_PENALTY = 4
_SNAP_THRESHOLDS = (-_MISS_PENALTY, 1)

GridScores = tuple[int, int]


class Snapper(msgspec.Struct):
    """For a live feed, whose timestamps arrive in any order."""

    scores: dict[str, GridScores] = {}  # of the channels that have had an off-grid timestamp
    # Snapped time by channel and timestamp, while the channel's scores are below `_MAX_SCORE`. It
    # distinguishes a duplicate from a second vehicle.
    snapped_times: dict[str, dict[int, int]] = {}

    def snap_timestamp(
        self, timestamp: int, channel: str, grids: SnapGrids, has_value: Callable[[int, str], bool]
    ) -> int:
        """Return the snapped time. `has_value(time, channel)` detects a collision."""
        snapped_times = self.snapped_times.get(channel, {})
        if timestamp in snapped_times:
            return snapped_times[timestamp]
        previous_scores = self.scores.get(channel, (0, 0))
        time, scores = _snap_to_grid(timestamp, grids, previous_scores)
        if max(previous_scores) == _MAX_SCORE:
            self.snapped_times.pop(channel, None)
        elif time in snapped_times.values() or (time != timestamp and has_value(time, channel)):
            time = timestamp + (time == timestamp)
            scores = _MIN_SCORE, _MIN_SCORE
        if (
            time != timestamp
            and max(previous_scores) < _MAX_SCORE
            and len(snapped_times) < 2 * _MAX_SCORE
        ):
            self.snapped_times[channel] = snapped_times | {timestamp: time}
        self.scores[channel] = scores
        return time

    def remove_channel(self, channel: str) -> None:
        self.scores.pop(channel, None)
        self.snapped_times.pop(channel, None)


class OrderedSnapper:
    """For a log, whose timestamps are sorted and deduplicated."""

    def __init__(self, channel_count: int, grids: SnapGrids) -> None:
        self._grids = grids
        self._scores = np.zeros((channel_count, 2), np.int64)
        self._last_times = np.full(channel_count, -1)

    def snap_timestamps(self, timestamps: IntArray, columns: IntArray) -> IntArray:
        times = timestamps.copy()
        _snap_in_place(times, columns, self._grids, self._scores, self._last_times)
        return times


@compiled
def _snap_to_grid(timestamp: int, grids: SnapGrids, scores: GridScores) -> tuple[int, GridScores]:
    """Return the grid point for `timestamp`, or else `timestamp`, and the updated `scores`.

    A grid's score rises when a timestamp is near it and falls otherwise. It snaps when high.
    """
    time = timestamp
    coarse_score, fine_score = scores
    for grid_index in range(2):
        spacing, score = grids[grid_index], scores[grid_index]
        grid_time = (timestamp + spacing // 2) // spacing * spacing
        if abs(timestamp - grid_time) <= min(spacing // 4, MAX_JITTER):
            time = grid_time if score >= _SNAP_THRESHOLDS[grid_index] else time
            score = min(score + 1, _MAX_SCORE)
        else:
            score = max(score - _MISS_PENALTY, _MIN_SCORE)
        coarse_score, fine_score = (coarse_score, score) if grid_index else (score, fine_score)
    return time, (coarse_score, fine_score)


@compiled
def _snap_in_place(
    times: IntArray, columns: IntArray, grids: SnapGrids, scores: IntArray, last_times: IntArray
) -> None:
    """Snap `times`, and update `scores` (channels, 2) and `last_times` (channels,), in place."""
    for index in range(len(times)):
        timestamp, column = times[index], columns[index]
        previous_scores = scores[column, 0], scores[column, 1]
        time, new_scores = timestamp, previous_scores
        if timestamp % grids[1] or previous_scores != (0, 0):
            time, new_scores = _snap_to_grid(timestamp, grids, previous_scores)
        if time == last_times[column] and max(previous_scores[0], previous_scores[1]) < _MAX_SCORE:
            time = timestamp + (time == timestamp)
            new_scores = _MIN_SCORE, _MIN_SCORE
        times[index] = last_times[column] = time
        scores[column, 0], scores[column, 1] = new_scores
