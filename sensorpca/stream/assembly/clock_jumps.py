"""Distinguishes a correction of the server clock from ordinary late readings.

A feed timestamped by arrival follows a forward jump of the clock, which leaves a span without
readings. When the clock is set back, the times since the jump can be shifted back into that span.
"""

import msgspec

from sensorpca.util.durations import WEEK
from sensorpca.util.timestamps import TimeShift, Timestamp, shift_timestamps

_MAX_SPANS = 16


class ClockJumpTracker(msgspec.Struct):
    data_end: Timestamp = 0  # of the last closed interval with readings
    empty_spans: dict[int, int] = {}  # end by start, of recent spans without readings

    def record_close(self, starts: list[int], end: int, interval: int) -> None:
        """Record that intervals closed up to `end`, and that those at `starts` had readings."""
        for start in [*starts, end]:
            if start > self.data_end:
                self.empty_spans[self.data_end] = start
            if start < end:
                self.data_end = start + interval
        if len(self.empty_spans) > _MAX_SPANS:
            older_starts = list(self.empty_spans)[:-1]
            del self.empty_spans[
                min(older_starts, key=lambda start: self.empty_spans[start] - start)
            ]

    def roll_back_jump(
        self, backward_step: int, closed_until: int, interval: int
    ) -> TimeShift | None:
        """Return the shift that reverses the forward jump matching `backward_step`, or None.

        `backward_step` is in milliseconds, and a multiple of `interval`.
        """
        for start, end in reversed(self.empty_spans.items()):
            slack = end - start - backward_step  # the jump may have split an interval
            if slack >= -interval and (slack <= 2 * interval or closed_until - end <= WEEK):
                time_shift = TimeShift(end, -backward_step)
                shift_timestamps(self, time_shift)
                self.empty_spans = {}
                return time_shift
        return None
