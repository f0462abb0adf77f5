import msgspec

from sensorpca.stream.readings import MAX_JITTER


class FeedClock(msgspec.Struct):
    """The event time that a majority of detectors has reached, robust to single wrong clocks.

    A detector's vote is the end time of its latest reading. A detector is *unaligned* if its
    timestamps are not multiples of the period. Its vote is then an estimate, so the clock also
    tracks when its next reading is expected.
    """

    interval: int
    period: int | None
    # By detector, of its latest reading: (end time, time, gap since the previous reading).
    votes: dict[str, tuple[int, int, int]] = {}
    vote_counts: dict[int, int] = {}  # by end time
    vote_slack: int = 0  # this many further votes cannot move the clock
    # By detector: (time up to which it has reported, listening time of that report).
    unaligned_detectors: dict[str, tuple[int, int]] = {}
    last_period: int = 0
    last_unaligned_time: int = 0  # of a reading that was unaligned or had another period

    def record_vote(self, detector: str, time: int, listening_time: int) -> bool:
        """Replace the vote of `detector`. Returns whether the feed clock may have moved."""
        period = self.period or self.interval
        gap = self.interval
        if previous_vote := self.votes.get(detector):
            end, last_time, previous_gap = previous_vote
            if time <= last_time:
                return False
            gap = time - last_time
            if not self.period and (step := min(gap, previous_gap)) < period:
                period //= round(period / step)
            self._remove_vote(end)
        start = time - time % self.interval
        phase = (time - start) % period
        end = min(time - phase + period, start + self.interval)
        self.votes[detector] = (end, time, gap)
        self.vote_counts[end] = self.vote_counts.get(end, 0) + 1
        if 0 < phase < period - 1:
            # A gap of several periods is regular too: the readings between were lost.
            jitter = abs(gap - max(round(gap / period), 1) * period) if previous_vote else 0
            is_regular = jitter <= min(period // 8, MAX_JITTER)
            self.record_unaligned(detector, end if is_regular else time, listening_time)
        elif detector in self.unaligned_detectors:
            self.unaligned_detectors[detector] = end, listening_time
        # A decrease alone also occurs while the periods are being learned.
        if 0 < self.last_period < period:
            self.last_unaligned_time = max(self.last_unaligned_time, time)
        self.last_period = period
        self.vote_slack -= 1
        return self.vote_slack < 0

    def record_unaligned(self, detector: str, reported_until: int, listening_time: int) -> None:
        """Record that an unaligned detector has reported up to `reported_until`."""
        self.unaligned_detectors[detector] = reported_until, listening_time
        self.last_unaligned_time = max(self.last_unaligned_time, reported_until)

    def compute_time(self) -> int:
        """Return the median vote, or 0 without votes, and update `vote_slack`."""
        behind_count = len(self.votes)
        for end in sorted(self.vote_counts, reverse=True):
            behind_count -= self.vote_counts[end]
            if 2 * behind_count < len(self.votes):
                ahead_count = len(self.votes) - behind_count - self.vote_counts[end]
                self.vote_slack = len(self.votes) // 2 - max(ahead_count, behind_count + 1)
                return end
        return 0

    def estimate_completion_time(self, end: int) -> int:
        """Return the listening time by which unaligned detectors should report up to `end`."""
        entries = self.unaligned_detectors.values()
        return max(
            (
                reported_at + end - reported_until
                for reported_until, reported_at in entries
                if reported_until < end
            ),
            default=0,
        )

    def expire_votes(self, start: int) -> None:
        """Remove the votes of the detectors that have not reported since `start`."""
        self.vote_slack = 0
        for detector, (end, last_time, _) in list(self.votes.items()):
            if last_time < start:
                del self.votes[detector]
                self._remove_vote(end)
        self.unaligned_detectors = {
            detector: (reported_until, reported_at)
            for detector, (reported_until, reported_at) in self.unaligned_detectors.items()
            if reported_until > start
        }

    def _remove_vote(self, end: int) -> None:
        self.vote_counts[end] -= 1
        if not self.vote_counts[end]:
            del self.vote_counts[end]
