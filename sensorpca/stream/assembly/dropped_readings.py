"""The `feed` incident for an area that keeps dropping readings as late or invalid.

A clipped CUSUM of the dropped readings above a tolerated share, with one step per window. A single
window cannot open the incident, so the broker's redeliveries after a restart do not.
"""

import enum

import msgspec

from sensorpca.monitor.cusum import CusumParameters, update_cusum
from sensorpca.monitor.incidents import Condition, IncidentTracker
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import MINUTE, SECOND
from sensorpca.util.text import format_list
from sensorpca.util.timestamps import TimeShift, Timestamp, shift_timestamps


class DropReason(enum.StrEnum):
    """The values are stored in checkpoints."""

    LATE = "late"
    FUTURE = "future"
    BEFORE_2000 = "before_2000"
    CHANNEL_LIMIT = "channel_limit"
    UNREADABLE = "unreadable"


# For display only: in `sensorpca rejected`, and in the incident's message.
REJECTION_TEXTS = {
    DropReason.LATE: "late: its interval has closed",
    DropReason.FUTURE: "dated in the future",
    DropReason.BEFORE_2000: "dated before 2000",
    DropReason.CHANNEL_LIMIT: "too many new channels",
}
_EXPLANATIONS = {
    DropReason.LATE: (
        "came after their interval had closed; check the senders' clocks, or raise wait_for_late"
    ),
    DropReason.FUTURE: (
        "are dated in the future; check the clocks and time zones of senders and server"
    ),
    DropReason.BEFORE_2000: "are dated before 2000; set the senders' clocks",
    DropReason.CHANNEL_LIMIT: (
        "are of new channels, for which there is no room; check the names, and max_channels"
    ),
    DropReason.UNREADABLE: "are invalid ({example}); `sensorpca rejected` shows them",
}
_TOLERATED_SHARE = 0.03
_MIN_EXCESS_COUNT = 10  # dropped readings above that share, to open the incident
_KEY = "dropped readings"
_CUSUM_TEST = CusumParameters(1.0, 2.0, 8.0)  # at least 2 windows to open, and 8 to close
_MAX_SOURCES = 1000


class DroppedReadingMonitor(msgspec.Struct):
    incidents: IncidentTracker = msgspec.field(default_factory=IncidentTracker)
    # In the current window: by reason, then by channel or topic ("" above `_MAX_SOURCES`).
    drop_counts: dict[DropReason, dict[str, int]] = {}
    topics: set[str] = set()  # the sources that are topics
    example_error: str = ""
    # (listening time, `closed_until`, accepted reading count) at the start of the window.
    window_start: tuple[int, int, int] | None = None
    evidence: float = 0
    onset_time: Timestamp = 0

    def record_drop(self, reason: DropReason, channel: str) -> None:
        sources = self.drop_counts.setdefault(reason, {})
        source = channel if channel in sources or len(sources) < _MAX_SOURCES else ""
        sources[source] = sources.get(source, 0) + 1

    def record_unreadable(self, error_message: str, channel: str | None, topic: str) -> None:
        self.record_drop(DropReason.UNREADABLE, channel or topic)
        self.example_error = error_message
        if channel is None and len(self.topics) < _MAX_SOURCES:
            self.topics.add(topic)

    def shift_timestamps(self, time_shift: TimeShift) -> None:
        shift_timestamps(self, time_shift)
        self.window_start = None

    def evaluate_window(
        self,
        interval: int,
        arrival_time: int,
        listening_time: int,
        closed_until: int,
        accepted_count: int,
    ) -> None:
        """If the window has ended, update the CUSUM and the incident, and start a new window.

        A window ends after its duration in listening time or, in a backlog, in event time.
        `accepted_count` is cumulative.
        """
        duration = max(min(15 * MINUTE, 5 * interval), interval)
        progress = listening_time, closed_until, accepted_count
        self.window_start = self.window_start or progress
        start_listening_time, start_closed_until, start_accepted_count = self.window_start
        has_elapsed = listening_time - start_listening_time >= duration
        if not has_elapsed and closed_until - start_closed_until < duration:
            return
        is_live = has_elapsed or arrival_time - closed_until < 2 * duration
        time = arrival_time if is_live else closed_until
        time -= time % SECOND
        if time < self.onset_time:  # the server clock was set back, and no interval was shifted
            self.shift_timestamps(TimeShift(self.onset_time, time - duration - self.onset_time))
        counts = {reason: sum(sources.values()) for reason, sources in self.drop_counts.items()}
        dropped_count = sum(counts.values())
        if total_count := dropped_count + max(accepted_count - start_accepted_count, 0):
            self.onset_time = self.onset_time if self.evidence else time - duration
            score = _compute_score(dropped_count, total_count)
            # An int argument would make Numba compile another signature.
            self.evidence, _ = update_cusum(_CUSUM_TEST, float(self.evidence), False, score)
            if self.evidence == 1:
                main_reason = max(counts, key=counts.__getitem__)
                self._report_incident(main_reason, dropped_count / total_count, time)
            elif not self.evidence:
                self.incidents.clear_condition(_KEY, time, "Hardly any readings are lost any more.")
        self.drop_counts = {}
        self.topics = set()
        self.window_start = progress

    def _report_incident(self, reason: DropReason, dropped_share: float, time: int) -> None:
        counts = self.drop_counts[reason]
        sources = sorted(filter(None, counts), key=lambda name: (-counts[name], name))
        channels = tuple(name for name in sources if name not in self.topics)
        source_labels = (
            f"the topic {name!r}" if name in self.topics else split_channel(name)[0]
            for name in sources
        )
        message = (
            f"{dropped_share:.0%} of the readings are being lost."
            f" Those of {format_list(source_labels)}"
            f" {_EXPLANATIONS[reason].format(example=self.example_error)}."
        )
        cause = "late" if reason is DropReason.LATE else "invalid"
        event = self.incidents.open.get(_KEY)
        if event is None or event.cause != cause or dropped_share > 2 * event.evidence["lost"]:
            condition = Condition(
                kind="feed",
                cause=cause,
                since=self.onset_time,
                time=time,
                channels=channels,
                evidence={"lost": dropped_share},
                message=message,
            )
            self.incidents.report_condition(_KEY, condition, force=True)


def _compute_score(dropped_count: int, total_count: int) -> float:
    """Return a window's CUSUM score. A window without drops takes the largest step down."""
    if not dropped_count:
        return -1.0
    tolerated_count = _TOLERATED_SHARE * total_count
    return (dropped_count - tolerated_count) / max(2 * tolerated_count, _MIN_EXCESS_COUNT)
