"""The whole area being silent or reading zero, at a time when that is not routine."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.expectation.calendar import QUARTER, Calendar, get_quarter
from sensorpca.expectation.seasonal_table import SeasonalTable
from sensorpca.monitor import thresholds as th
from sensorpca.monitor.incidents import Condition, IncidentTracker
from sensorpca.util.arrays import BoolArray
from sensorpca.util.durations import HOUR, WEEK, Duration
from sensorpca.util.timestamps import Timestamp

OUTAGE_KEY = "feed outage"
_MESSAGES = {
    "silent": "The area has gone quiet: check the gateway, the network and the broker.",
    "zero": "The whole area reads zero: check the gateway and its link to the detectors.",
}

Periods = tuple[tuple[int, int], ...]  # (start, end) pairs in time order


class FeedSchedule(NamedTuple):
    """When readings are expected: at all times except `pauses`."""

    interval: int
    calendar: Calendar
    pauses: Periods = ()

    @property
    def min_outage(self) -> int:
        """The shortest silence that is an outage, in whole intervals."""
        return max(2, -(-th.MIN_OUTAGE // self.interval)) * self.interval

    def iter_quarters(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield (start, end, calendar quarter) by quarter hour or longer interval."""
        step = max(self.interval, QUARTER)
        for pause_start, pause_end in (*self.pauses, (end, end)):
            time, period_end = start, min(pause_start, end)
            while time < period_end:
                stop = min(time - time % step + step, period_end)
                yield time, stop, get_quarter(time, self.calendar)
                time = stop
            start = max(start, pause_end)


class OutageMonitor(msgspec.Struct):
    alive_until: Timestamp | None = None
    # The share of the recent visits to each quarter in which the feed was silent.
    silence_shares: SeasonalTable = msgspec.field(default_factory=SeasonalTable.create_scalar)
    skipped_span: tuple[int, int] | None = None  # by a step of the server's clock, so not silence

    def add_rows(
        self,
        times: list[int],
        is_alive: BoolArray,
        is_zero: BoolArray,
        schedule: FeedSchedule,
        tracker: IncidentTracker,
    ) -> None:
        """Add consecutive rows, which start at `times`."""
        if self.alive_until == times[0] and np.count_nonzero(is_alive) == len(is_alive):
            self._record_alive(times[0], times[-1] + schedule.interval, schedule, tracker)
            return
        for row, time in enumerate(times):
            end = time + schedule.interval
            if is_alive[row]:
                self._record_alive(time, end, schedule, tracker)
            else:
                self.record_silence(end, schedule, tracker, "zero" if is_zero[row] else "silent")

    def find_new_outage(
        self, now: int, schedule: FeedSchedule, tracker: IncidentTracker
    ) -> tuple[int, int] | None:
        """The onset and the detection time of an outage that has not been reported yet.

        Times at which silence is routine do not count towards `schedule.min_outage`.
        """
        if OUTAGE_KEY in tracker.open or self.alive_until is None:
            return None
        if now < self.alive_until + schedule.min_outage:
            return None
        onset, duration = None, 0
        for start, end, quarter in self._iter_elapsed_quarters(self.alive_until, now, schedule):
            if not self._is_silence_routine(quarter) or start >= self.alive_until + WEEK:
                onset = start if onset is None else onset
                duration += end - start
                if duration >= schedule.min_outage:
                    return onset, end - (duration - schedule.min_outage)
        return None

    def is_silence_expected(
        self, start: int, end: int, schedule: FeedSchedule, tracker: IncidentTracker
    ) -> bool:
        """Whether no outage is open, and part of the period is paused or routinely silent."""
        active_duration = sum(
            quarter_end - quarter_start
            for quarter_start, quarter_end, quarter in schedule.iter_quarters(start, end)
            if not self._is_silence_routine(quarter)
        )
        return OUTAGE_KEY not in tracker.open and active_duration < end - start

    def record_silence(
        self, now: int, schedule: FeedSchedule, tracker: IncidentTracker, cause: str = "silent"
    ) -> None:
        """Record that there has been no usable row from `alive_until` to `now`."""
        if outage := self.find_new_outage(now, schedule, tracker):
            onset, time = outage
            condition = Condition(
                kind="feed",
                cause=cause,
                severity="critical",
                since=onset,
                time=time,
                message=_MESSAGES[cause],
            )
            tracker.report_condition(OUTAGE_KEY, condition)

    def suppress_planned(self, time: int, schedule: FeedSchedule, tracker: IncidentTracker) -> None:
        """Clear an outage that began in the pause that contains the row at `time`."""
        event = tracker.open.get(OUTAGE_KEY)
        if event and any(start <= event.since <= time < end for start, end in schedule.pauses):
            now = max(time + schedule.interval, event.time)
            tracker.clear_condition(OUTAGE_KEY, now, "The area is under planned work.")

    def _iter_elapsed_quarters(
        self, start: int, end: int, schedule: FeedSchedule
    ) -> Iterator[tuple[int, int, int]]:
        """As `schedule.iter_quarters`, without `skipped_span`."""
        skip_start, skip_end = self.skipped_span or (end, end)
        yield from schedule.iter_quarters(start, min(skip_start, end))
        yield from schedule.iter_quarters(max(start, skip_end), end)

    def _is_silence_routine(self, quarter: int) -> bool:
        return bool(self.silence_shares.look_up(float(quarter)).item() > th.ROUTINE_SILENCE_SHARE)

    def _record_alive(
        self, start: int, end: int, schedule: FeedSchedule, tracker: IncidentTracker
    ) -> None:
        self.record_silence(start, schedule, tracker)
        if event := tracker.open.get(OUTAGE_KEY):
            duration = Duration(max(start - event.since, 0))
            tracker.clear_condition(
                OUTAGE_KEY,
                max(start + schedule.interval, event.time),
                f"Readings are coming again; {duration} of them are missing.",
                {"lasted": duration / HOUR},
            )
        gap_start = start if self.alive_until is None else self.alive_until
        if start >= gap_start + schedule.min_outage:
            # A long outage counts once for each quarter, or it would make silence routine.
            gap = self._iter_elapsed_quarters(gap_start, min(start, gap_start + WEEK), schedule)
            self._learn_visits({quarter for _, _, quarter in gap}, is_silent=True)
        # A quarter counts as alive once, at its start.
        step = max(schedule.interval, QUARTER)
        alive = schedule.iter_quarters(start + -start % step, end)
        self._learn_visits([quarter for _, _, quarter in alive], is_silent=False)
        self.alive_until = end
        if self.skipped_span and end >= self.skipped_span[1]:
            self.skipped_span = None

    def _learn_visits(self, quarters: Iterable[int], is_silent: bool) -> None:
        table = self.silence_shares
        for quarter in quarters:
            visit_count = min(table.visit_count.item(quarter, 0) + 1, th.SILENCE_MEMORY_VISITS)
            table.update_scalar(quarter, is_silent, weight=1 / visit_count)
