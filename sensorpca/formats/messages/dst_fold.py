"""Resolves ambiguous local times in the DST fold, the hour that repeats when clocks go back.

The first matching rule selects the occurrence:

1. The first, if the second would imply a lag that is implausibly short for this feed.
2. The one that directly follows the channel's latest timestamp, as in a backlog or a batch.
3. The one that matches the feed's last lag, as after an outage.
4. The second if the channel's local time has stopped increasing, otherwise the first.
"""

import msgspec

from sensorpca.formats.times import AmbiguousTime
from sensorpca.stream.readings import Reading
from sensorpca.util.durations import HOUR, MINUTE

_CLOCK_TOLERANCE = 3 * MINUTE
_LAG_TOLERANCE = 10 * MINUTE
_MIN_GAP_TOLERANCE = 20 * MINUTE
_MAX_LIVE_LAG = 2 * HOUR
_MAX_CHANNEL_COUNT = 100_000


class DstFoldResolver(msgspec.Struct):
    """The checkpointed state of one subscription. Times and durations are in milliseconds."""

    last_time: int = 0  # timestamp of the last message outside the fold
    last_step: int = 0  # its increase over the preceding timestamp
    last_lag: int = 0  # its arrival time minus its timestamp
    latest_by_channel: dict[str, int] = {}  # latest resolved timestamp inside the fold

    def record_time(self, time: int, arrival_time: int) -> None:
        """Update the step and the lag from an unambiguous `time`."""
        if 0 < time - self.last_time <= HOUR:
            self.last_step = time - self.last_time
        self.last_time = time
        self.last_lag = arrival_time - time

    def resolve_readings(self, readings: list[Reading], arrival_time: int) -> list[Reading]:
        """Return `readings` with each `AmbiguousTime` replaced by one of its occurrences."""
        if not any(type(time) is AmbiguousTime for time, _, _ in readings):
            self.record_time(readings[-1][0], arrival_time)
            return readings
        return [
            (self._resolve_time(time, channel, arrival_time), channel, value)
            for time, channel, value in readings
        ]

    def _resolve_time(self, time: int, channel: str, arrival_time: int) -> int:
        if not isinstance(time, AmbiguousTime):
            self.record_time(time, arrival_time)
            return time
        first, second = candidates = int(time), time.second_occurrence
        latest = self.latest_by_channel.get(channel, 0)
        if latest < first - HOUR:  # the channel's first reading in this year's fold
            latest = min(self.last_time, first - 1)
        consecutive = [
            candidate
            for candidate in candidates
            if 0 < candidate - latest <= max(self.last_step, _MIN_GAP_TOLERANCE)
        ]
        matching_lag = [
            candidate
            for candidate in candidates
            if abs(arrival_time - candidate - self.last_lag) <= _LAG_TOLERANCE
        ]
        if arrival_time - second < min(self.last_lag, self.last_step) - _CLOCK_TOLERANCE:
            resolved = first
        elif consecutive:
            resolved = consecutive[0]
        elif matching_lag and self.last_lag < _MAX_LIVE_LAG:
            resolved = matching_lag[0]
        else:
            resolved = second if first <= latest else first
        if len(self.latest_by_channel) >= _MAX_CHANNEL_COUNT:
            self.latest_by_channel.clear()
        self.latest_by_channel[channel] = max(latest, resolved)
        return resolved
