"""Buffers the readings of a live feed until their interval closes.

The state is a pure function of the journal. `Watermark` has the timing rules. In addition:

1. A reading with a timestamp before 2000, or more than `wait_for_late` after its arrival time, is
   invalid. A reading for a closed interval is late. Of duplicates, the first is used.
2. At first start, leading intervals that at most half the detectors reported count as late.
3. If readings arrive but the feed clock stalls for `silence_timeout`, or the buffer exceeds
   `max_buffered_count`, the oldest intervals close, up to but excluding that of the incoming
   reading. Above twice that count, the newest interval is discarded as invalid.
"""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.stream.aggregation.revisions import LateReading
from sensorpca.stream.aggregation.snapping import Snapper
from sensorpca.stream.assembly.channel_index import LiveChannelIndex
from sensorpca.stream.assembly.clock_jumps import ClockJumpTracker
from sensorpca.stream.assembly.dropped_readings import DroppedReadingMonitor, DropReason
from sensorpca.stream.assembly.watermark import TimingSettings, Watermark
from sensorpca.stream.readings import (
    DEFAULT_CONVENTION,
    Convention,
    Reading,
    ReadingCounts,
    Readings,
)
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import DAY
from sensorpca.util.timestamps import TimeShift

MIN_TIMESTAMP = 946_684_800_000  # 2000-01-01: an unset clock reads less
MAX_BUFFERED_READINGS = 2_000_000
# After a disconnect the broker redelivers unacknowledged messages, possibly days of backlog.
_MAX_RECENT_INTERVALS = 1000
_MAX_RECENT_READINGS = 100_000
# Within this many intervals, a reading sent again with another value does not count as a drop.
_DUPLICATE_WINDOW_INTERVALS = 12

ValuesByTime = dict[int, dict[str, float]]  # one interval, by time and then by channel


class Assembler(msgspec.Struct):
    watermark: Watermark
    max_buffered_count: int = MAX_BUFFERED_READINGS
    reading_counts: ReadingCounts = msgspec.field(default_factory=ReadingCounts)
    channel_index: LiveChannelIndex = msgspec.field(default_factory=LiveChannelIndex)
    open_intervals: dict[int, ValuesByTime] = {}  # by interval start
    buffered_count: int = 0  # readings in open intervals
    # (time, values by channel), until `pop_closed_readings`.
    closed_values: list[tuple[int, dict[str, float]]] = []
    snapper: Snapper = msgspec.field(default_factory=Snapper)
    drop_monitor: DroppedReadingMonitor = msgspec.field(default_factory=DroppedReadingMonitor)
    clock_jumps: ClockJumpTracker = msgspec.field(default_factory=ClockJumpTracker)
    time_shift: TimeShift | None = None  # pending, for the intervals already closed
    # The last closed intervals, to distinguish a redelivery from a dropped reading.
    recent_intervals: dict[int, ValuesByTime] = {}
    counter_channels: set[str] = set()  # declared cumulative
    late_readings: list[LateReading] = []  # of known channels; the caller clears it

    @property
    def timing(self) -> TimingSettings:
        return self.watermark.timing

    def add_readings(
        self,
        readings: Sequence[Reading],
        arrival_time: int,
        listening_time: int,
        convention: Convention = DEFAULT_CONVENTION,
    ) -> DropReason | None:
        """Buffer the readings of one message. Returns the last drop reason, if any was dropped."""
        watermark = self.watermark
        is_end_timestamp = convention.has_end_timestamps
        timing = watermark.timing
        interval = timing.interval
        grids = timing.grids
        max_timestamp = arrival_time + timing.wait_for_late
        detectors = self.channel_index.detectors
        snap_scores = self.snapper.scores
        buffered_count = self.buffered_count
        min_time = max_timestamp
        drop_reason = last_voter = current_time = None
        may_advance = False
        channel_values: dict[str, float] = {}
        for timestamp, channel, value in readings:
            time = timestamp - is_end_timestamp
            if timestamp % grids[1] or channel in snap_scores:
                has_value = (
                    self._has_recent_value_before if is_end_timestamp else self._has_recent_value
                )
                time = (
                    self.snapper.snap_timestamp(timestamp, channel, grids, has_value)
                    - is_end_timestamp
                )
            if time != current_time and not (
                MIN_TIMESTAMP <= timestamp <= max_timestamp
                and (
                    time >= watermark.closed_until
                    or self._roll_back_clock_jump(time, arrival_time, listening_time)
                )
            ):
                if timestamp > max_timestamp:
                    reason = DropReason.FUTURE
                elif timestamp < MIN_TIMESTAMP:
                    reason = DropReason.BEFORE_2000
                else:
                    reason = DropReason.LATE
                    self._queue_late_reading(
                        LateReading(time, channel, value, timestamp - is_end_timestamp),
                        arrival_time,
                    )
                drop_reason = self._reject_reading(
                    reason, (time, channel, value), arrival_time, listening_time
                )
                continue
            detector = detectors.get(channel) or self.channel_index.admit_channel(channel, time)
            if detector is None:
                reason = DropReason.CHANNEL_LIMIT
                drop_reason = self._reject_reading(
                    reason, (time, channel, value), arrival_time, listening_time
                )
                continue
            if time != current_time:
                values_by_time = self.open_intervals.setdefault(time - time % interval, {})
                channel_values = values_by_time.setdefault(time, {})
                min_time = min(min_time, time)
                last_voter = None
                current_time = time
            if channel in channel_values:
                self.reading_counts.duplicate += 1
                continue
            channel_values[channel] = value
            buffered_count += 1
            if detector == last_voter:
                continue
            # Unconfirmed channels do not vote, so that spurious names cannot move the clock.
            if not (self.reading_counts.used and channel in self.channel_index.unconfirmed):
                may_advance |= watermark.feed_clock.record_vote(
                    last_voter := detector, time, listening_time
                )
            elif (time + is_end_timestamp) % interval:
                watermark.feed_clock.record_unaligned(
                    detector, time - time % interval + interval, listening_time
                )
        if buffered_count > self.buffered_count:
            if convention.is_cumulative or self.counter_channels:
                known_channels = {channel for _, channel, _ in readings if channel in detectors}
                self.counter_channels -= known_channels
                self.counter_channels.update(filter(convention.is_counter, known_channels))
            self.buffered_count = buffered_count
            watermark.last_accepted_at = listening_time
            watermark.last_arrival_time = arrival_time
            if may_advance:
                self._close_by_feed_clock(listening_time)
            if (
                buffered_count > self.max_buffered_count
                or listening_time - watermark.last_advanced_at >= timing.silence_timeout
            ):
                self._force_close(min_time, listening_time)
        return drop_reason

    def get_timeout_end(self, listening_time: int) -> int | None:
        """Return the time up to which `close_timed_out` would close intervals, or None."""
        return self.watermark.compute_timeout_end(
            listening_time, self.open_intervals, is_first_interval=not self.reading_counts.used
        )

    def close_timed_out(self, listening_time: int) -> int | None:
        """Close the intervals whose timeout has expired. Returns their end time, or None."""
        if end := self.get_timeout_end(listening_time):
            self._close_until(end)
            self._close_by_feed_clock(listening_time)  # expired votes may have moved the clock
        return end

    def pop_closed_readings(self, channels: Channels) -> Readings:
        """Remove and return the readings of closed intervals, sorted by time and column."""
        closed_values, self.closed_values = self.closed_values, []
        column_indices = {channel: column for column, channel in enumerate(channels)}
        times = np.repeat(
            [time for time, _ in closed_values],
            [len(channel_values) for _, channel_values in closed_values],
        )
        columns = np.array(
            [
                column_indices[channel]
                for _, channel_values in closed_values
                for channel in channel_values
            ],
            dtype=np.int64,
        )
        values = np.array(
            [value for _, channel_values in closed_values for value in channel_values.values()],
            dtype=float,
        )
        order = np.lexsort((columns, times))
        return Readings(times[order].astype(np.int64), columns[order], values[order], channels)

    def refresh_channels(self) -> Channels:
        """Expire idle provisional channels and return the remaining channels.

        Call it before `pop_closed_readings`.
        """
        if self.channel_index.provisional:
            self.expire_channels(self.channel_index.find_provisional(self.idle_cutoff))
        return self.channel_index.get_channels()

    @property
    def idle_cutoff(self) -> int:
        """A channel whose last reading is before this time is idle."""
        return self.watermark.closed_until - max(DAY, 10 * self.timing.interval)

    def expire_channels(self, channels: set[str]) -> None:
        """Delete all state of `channels`, except of those with buffered readings."""
        if not channels:
            return
        closed_values = (values for _, values in self.closed_values)
        channels = channels.difference(*self._iter_open_values(), *closed_values)
        self.channel_index.expired_count += len(channels)
        self.remove_channels(channels)

    def get_reading_counts(self) -> ReadingCounts:
        """Return the counts, with the readings of open intervals counted as used."""
        return msgspec.structs.replace(
            self.reading_counts, used=self.reading_counts.used + self.buffered_count
        )

    def remove_channels(self, channels: set[str]) -> None:
        """Delete all state of `channels`. Their readings in open intervals count as excluded."""
        for channel_values in self._iter_open_values():
            for channel in channels & channel_values.keys():
                del channel_values[channel]
                self.buffered_count -= 1
                self.reading_counts.excluded += 1
        self.channel_index.remove_channels(channels)
        self.counter_channels -= channels
        for channel in channels:
            self.snapper.remove_channel(channel)

    def _iter_open_values(self) -> Iterator[dict[str, float]]:
        for values_by_time in self.open_intervals.values():
            yield from values_by_time.values()

    def _get_value(self, time: int, channel: str) -> float | None:
        start = time - time % self.timing.interval
        return (
            (self.open_intervals.get(start) or self.recent_intervals.get(start, {}))
            .get(time, {})
            .get(channel)
        )

    def _has_recent_value(self, time: int, channel: str) -> bool:
        is_recent = (
            time >= self.watermark.closed_until - _DUPLICATE_WINDOW_INTERVALS * self.timing.interval
        )
        return is_recent and self._get_value(time, channel) is not None

    def _is_duplicate(self, time: int, channel: str, value: float) -> bool:
        return self._get_value(time, channel) == value or self._has_recent_value(time, channel)

    def _has_recent_value_before(self, grid_time: int, channel: str) -> bool:
        return self._has_recent_value(grid_time - 1, channel)

    def _queue_late_reading(self, reading: LateReading, arrival_time: int) -> None:
        # While the server's clock is behind, arrival times repeat those already used.
        if (
            arrival_time >= self.watermark.closed_until
            and reading.channel in self.channel_index.detectors
            and self._get_value(reading.time, reading.channel) is None
        ):
            self.late_readings.append(reading)

    def _reject_reading(
        self, reason: DropReason, reading: Reading, arrival_time: int, listening_time: int
    ) -> DropReason:
        """Count a dropped reading, and return `reason`."""
        time, channel, value = reading
        timing = self.timing
        clock = self.watermark.feed_clock
        is_late = reason is DropReason.LATE
        self.reading_counts.late += is_late
        self.reading_counts.invalid += not is_late
        if channel not in self.channel_index.detectors:
            self.snapper.remove_channel(channel)
        if is_late and self._is_duplicate(time, channel, value):
            return reason
        self.drop_monitor.record_drop(reason, channel)
        # A period that starts inside an interval ends after it, so such a reading was sent on time.
        is_on_time = (
            time % timing.interval
            and 0 <= arrival_time - time <= timing.interval + timing.wait_for_late
        )
        if (
            is_late
            and is_on_time
            and len(clock.unaligned_detectors) < self.channel_index.max_channel_count
        ):
            end = time - time % timing.interval + timing.interval
            clock.record_unaligned(split_channel(channel)[0], end, listening_time)
        return reason

    def _roll_back_clock_jump(self, time: int, arrival_time: int, listening_time: int) -> bool:
        """Shift the state back if `time` closed only because the server clock was ahead.

        Returns whether `time` is open afterwards.
        """
        interval = self.timing.interval
        watermark = self.watermark
        closed_until = watermark.closed_until
        if (
            arrival_time >= closed_until
            or arrival_time - time > interval + self.timing.wait_for_late
        ):
            return False
        backward_step = (
            watermark.estimate_server_time(listening_time) // interval - arrival_time // interval
        ) * interval
        self.clock_jumps.record_close([], min(self.open_intervals, default=closed_until), interval)
        if backward_step <= 0 or not (
            time_shift := self.clock_jumps.roll_back_jump(backward_step, closed_until, interval)
        ):
            return False
        self.open_intervals = {
            time_shift.shift_time(start): {
                time_shift.shift_time(time): channel_values
                for time, channel_values in values_by_time.items()
            }
            for start, values_by_time in self.open_intervals.items()
        }
        watermark.shift_timestamps(time_shift)
        self.drop_monitor.shift_timestamps(time_shift)
        self.time_shift = time_shift
        self.recent_intervals = {}
        return time >= watermark.closed_until

    def _close_by_feed_clock(self, listening_time: int) -> None:
        watermark = self.watermark
        while True:
            end = watermark.compute_event_time_end(feed_time := watermark.feed_clock.compute_time())
            if (
                end <= watermark.closed_until
                or not self.open_intervals
                or min(self.open_intervals) >= end
            ):
                break
            self._close_until(end)
        watermark.record_feed_time(feed_time, listening_time)

    def _force_close(self, incoming_time: int, listening_time: int) -> None:
        """Close intervals until the buffer fits and the votes that stall the clock expire.

        The interval that contains `incoming_time` is not closed by force.
        """
        watermark = self.watermark
        is_stalled = listening_time - watermark.last_advanced_at >= self.timing.silence_timeout
        while is_stalled or self.buffered_count > self.max_buffered_count:
            end = min(self.open_intervals, default=incoming_time) + self.timing.interval
            is_early = end > watermark.compute_complete_end(watermark.last_arrival_time)
            if end > incoming_time or (is_early and self.buffered_count <= self.max_buffered_count):
                break
            self._close_until(end)
            is_stalled = is_stalled and watermark.feed_clock.compute_time() <= end
        self._close_by_feed_clock(listening_time)
        while self.buffered_count > 2 * self.max_buffered_count:
            self.reading_counts.invalid += self._discard_interval(max(self.open_intervals))

    def _close_until(self, end: int) -> None:
        starts = sorted(start for start in self.open_intervals if start < end)
        # Unaligned detectors appear one by one, so the first intervals may be sparse.
        retain_from = end - 3 * self.watermark.max_clock_lead
        while (
            starts
            and not self.reading_counts.used
            and starts[0] < retain_from
            and self._is_sparse(starts[0])
        ):
            self.reading_counts.late += self._discard_interval(starts.pop(0))
        for start in starts:
            values_by_time, reading_count = self._pop_interval(start)
            self.closed_values += sorted(values_by_time.items())
            self.reading_counts.used += reading_count
            self.channel_index.confirm_channels(values_by_time.values(), start)
            max_recent_count = min(
                _MAX_RECENT_INTERVALS, _MAX_RECENT_READINGS // (reading_count + 1) + 1
            )
            self.recent_intervals[start] = values_by_time
            while len(self.recent_intervals) > max_recent_count:
                del self.recent_intervals[next(iter(self.recent_intervals))]
        if starts:
            self.watermark.feed_clock.expire_votes(starts[-1])
        self.clock_jumps.record_close(starts, end, self.timing.interval)
        self.watermark.record_close(end)

    def _is_sparse(self, start: int) -> bool:
        """Whether at most half of the voting detectors reported in the interval at `start`."""
        detectors = self.channel_index.detectors
        reporting_detectors = {
            detectors[channel]
            for channel_values in self.open_intervals[start].values()
            for channel in channel_values
        }
        return 2 * len(reporting_detectors) <= len(self.watermark.feed_clock.votes)

    def _discard_interval(self, start: int) -> int:
        _, reading_count = self._pop_interval(start)
        return reading_count

    def _pop_interval(self, start: int) -> tuple[ValuesByTime, int]:
        """Remove an open interval. Returns its values and its reading count."""
        values_by_time = self.open_intervals.pop(start)
        reading_count = sum(map(len, values_by_time.values()))
        self.buffered_count -= reading_count
        return values_by_time, reading_count
