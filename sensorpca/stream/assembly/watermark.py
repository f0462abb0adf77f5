"""The watermark of a live feed: the time up to which its intervals may close.

There are three clocks, all in milliseconds. The *feed clock* is event time, from the readings'
timestamps. *Arrival time* is the server clock. *Listening time* advances only while the daemon is
connected, so that messages that the broker queues during an outage are not late afterwards. A feed
is *live* if its feed clock lags arrival time by less than `silence_timeout`.

1. An interval closes when the feed clock is `wait_for_late` past its end. With unaligned detectors
   it closes one interval later, because the feed clock then leads some of them.
2. On a live feed it also closes `wait_for_late` of listening time after the feed clock reached its
   end and the unaligned detectors were expected to. They delay it by at most one interval.
3. After `silence_timeout` without readings, the intervals that the feed clock has entered close. A
   live feed continues with blind intervals, `silence_timeout` behind the server clock.
4. No rule closes an interval while, by the server clock, a reading sent on time may still arrive.
"""

from collections.abc import Container
from functools import cached_property

import msgspec

from sensorpca.stream.assembly.feed_clock import FeedClock
from sensorpca.stream.readings import SnapGrids, compute_snap_grids
from sensorpca.util.timestamps import TimeShift, Timestamp, shift_timestamps


class TimingSettings(msgspec.Struct, frozen=True, dict=True):
    interval: int
    period: int | None
    wait_for_late: int
    silence_timeout: int

    @cached_property
    def grids(self) -> SnapGrids:
        return compute_snap_grids(self.period or self.interval)


class Watermark(msgspec.Struct):
    timing: TimingSettings
    feed_clock: FeedClock
    closed_until: Timestamp = 0
    feed_time: Timestamp = 0  # last value of the feed clock
    last_arrival_time: int = 0  # of the last accepted reading
    # The remaining times are listening times.
    last_accepted_at: int = 0
    last_advanced_at: int = 0  # when the feed clock last changed
    # On a live feed: (end of an open interval, when the feed clock reached it).
    reached_ends: list[tuple[int, int]] = []

    @classmethod
    def from_timing(cls, timing: TimingSettings) -> Watermark:
        return cls(timing, FeedClock(timing.interval, timing.period))

    def reconfigure(self, timing: TimingSettings) -> None:
        self.timing = timing
        self.feed_clock.period = timing.period

    @property
    def max_clock_lead(self) -> int:
        """The most by which the feed clock can lead a detector that sends on time."""
        has_unaligned = self.feed_clock.last_unaligned_time >= max(
            self.closed_until - self.timing.interval, 1
        )
        return self.timing.interval * has_unaligned

    @property
    def is_live(self) -> bool:
        return self.last_arrival_time - self.feed_time < self.timing.silence_timeout

    def compute_event_time_end(self, feed_time: int) -> int:
        """Return the time up to which intervals close at `feed_time` (rule 1)."""
        wait = self.timing.wait_for_late
        # With a wait of 0, the slower half of the detectors would always be late.
        end = min(feed_time - self.max_clock_lead - max(wait, 1), self.last_arrival_time - wait)
        return end - end % self.timing.interval

    def compute_timeout_end(
        self, listening_time: int, open_starts: Container[int], is_first_interval: bool
    ) -> int | None:
        """Return the time up to which timeouts close intervals (rules 2 and 3), or None."""
        timing = self.timing
        candidate_ends = []
        cutoff = listening_time - timing.wait_for_late
        for end, reached_at in self.reached_ends:
            if cutoff >= reached_at:
                # Until the first interval closes, the unaligned detectors are unknown.
                expected_at = (
                    reached_at + self.max_clock_lead
                    if is_first_interval
                    else self.feed_clock.estimate_completion_time(end)
                )
                if cutoff >= min(expected_at, reached_at + timing.interval):
                    candidate_ends.append(end)
        if self.feed_time and listening_time - self.last_accepted_at >= timing.silence_timeout:
            server_time = self.estimate_server_time(listening_time)
            end = self.feed_time + -self.feed_time % timing.interval
            if end in open_starts:
                end += self.max_clock_lead
            if self.is_live:
                end = max(end, server_time - timing.silence_timeout)
            candidate_ends.append(min(end, self.compute_complete_end(server_time)))
        end = max(candidate_ends, default=0)
        end -= end % timing.interval
        return end if end > self.closed_until else None

    def estimate_server_time(self, listening_time: int) -> int:
        """Extrapolate the last arrival time by the listening time since."""
        return self.last_arrival_time + listening_time - self.last_accepted_at

    def compute_complete_end(self, server_time: int) -> int:
        """Return the time up to which all on-time readings have arrived or timed out."""
        return (
            server_time
            - self.max_clock_lead
            - min(self.timing.wait_for_late, self.timing.silence_timeout)
        )

    def get_silence_duration(self, listening_time: int) -> int:
        """Return the listening time since the last reading.

        It is 0 unless the feed is live and all its complete intervals have closed.
        """
        is_drained = self.feed_time - self.closed_until < self.timing.interval
        return listening_time - self.last_accepted_at if self.is_live and is_drained else 0

    def record_feed_time(self, feed_time: int, listening_time: int) -> None:
        if feed_time != self.feed_time:
            self.feed_time = feed_time
            self.last_advanced_at = listening_time
        end = feed_time - feed_time % self.timing.interval
        while self.reached_ends and self._get_last_reached_end() > end:
            self.reached_ends.pop()  # additional votes moved the clock back
        if end > self._get_last_reached_end() and self.is_live:
            # A reading timestamped when it is sent votes for an end in the future.
            self.reached_ends.append(
                (end, listening_time + max(end - self.estimate_server_time(listening_time), 0))
            )

    def record_close(self, end: int) -> None:
        self.closed_until = end
        self.reached_ends = [
            (time, reached_at) for time, reached_at in self.reached_ends if time > end
        ]

    def shift_timestamps(self, time_shift: TimeShift) -> None:
        shift_timestamps(self, time_shift)
        self.feed_clock = FeedClock(self.timing.interval, self.timing.period)
        self.reached_ends = []

    def _get_last_reached_end(self) -> int:
        if not self.reached_ends:
            return self.closed_until
        end, _ = self.reached_ends[-1]
        return end
