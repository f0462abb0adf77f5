"""One area of a live feed: assembly, aggregation and reduction, with retry after a failure."""

from collections.abc import Iterator

import msgspec
import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.stream.aggregation.combiner import Combiner
from sensorpca.stream.aggregation.counters import CounterDifferencer
from sensorpca.stream.aggregation.resends import ResendFilter
from sensorpca.stream.aggregation.revisions import LateReading, Revision, has_partial_readings
from sensorpca.stream.assembly.assembler import Assembler
from sensorpca.stream.assembly.channel_index import ChannelActivity
from sensorpca.stream.readings import Readings
from sensorpca.stream.reducer import Reducer
from sensorpca.stream.results import Output
from sensorpca.util.durations import MINUTE
from sensorpca.util.register import Register
from sensorpca.util.timestamps import TimeShift

# Queue limit of an area that keeps failing. A reading takes 24 bytes, in memory and in every
# checkpoint.
MAX_WAITING_READINGS = 5_000_000
_RETRY_DELAY = 10 * MINUTE

LiveOutput = Output | Revision


class ClosedBatch(msgspec.Struct, frozen=True):
    """The readings of the intervals that closed together, ready to be reduced."""

    time_shift: TimeShift | None
    readings: Readings
    blind_until: int | None
    raw_readings: Readings | None = None  # with the counters' totals, if there are counters
    late_readings: list[LateReading] = []
    skipped_span: tuple[int, int] | None = None  # by a forward step of the server's clock

    @property
    def reading_count(self) -> int:
        raw_count = len(self.raw_readings.times) if self.raw_readings else 0
        return len(self.readings.times) + raw_count + len(self.late_readings)


class LiveArea(msgspec.Struct):
    """The combiner and reducer that replay also uses, fed by an `Assembler`."""

    assembler: Assembler
    combiner: Combiner
    reducer: Reducer
    channels: Channels = ()
    failure: str | None = None
    last_result_at: int = 0  # in listening time
    counter_differencer: CounterDifferencer = msgspec.field(default_factory=CounterDifferencer)
    pending_batches: list[ClosedBatch] = []  # not yet reduced
    # After a failure: (listening time, pending batch count). Reaching either triggers a retry.
    retry_thresholds: tuple[int, int] = (0, 0)
    activity: ChannelActivity = msgspec.field(default_factory=ChannelActivity)
    # The span that the server's clock has skipped, until the feed clock is past it too.
    skipped_span: tuple[int, int] | None = None
    resend_filter: ResendFilter = msgspec.field(default_factory=ResendFilter)

    def record_clock_step(self, start: int, end: int) -> None:
        """The server's clock was set forward from `start` to `end`."""
        self.skipped_span = _extend_span(self.skipped_span, start, end)

    def collect_closed(self, arrival_time: int, listening_time: int) -> Iterator[Output]:
        """Queue the intervals that have closed, and yield the events about dropped readings."""
        assembler = self.assembler
        blind_until = assembler.close_timed_out(listening_time)
        if (
            assembler.closed_values
            or assembler.time_shift
            or blind_until
            or assembler.late_readings
        ):
            self.pending_batches.append(self._pop_closed_batch(blind_until))
        assembler.drop_monitor.evaluate_window(
            assembler.timing.interval,
            arrival_time,
            listening_time,
            closed_until=assembler.watermark.closed_until,
            accepted_count=assembler.get_reading_counts().used,
        )
        yield from assembler.drop_monitor.incidents.pop_events()

    def reduce_pending(
        self, listening_time: int, processed_batches: list[ClosedBatch]
    ) -> Iterator[LiveOutput]:
        """Reduce the pending batches, and append them to `processed_batches` for `roll_back`."""
        retry_at, retry_batch_count = self.retry_thresholds
        if (
            self.failure
            and listening_time < retry_at
            and len(self.pending_batches) < retry_batch_count
        ):
            return
        batches, self.pending_batches = self.pending_batches, []
        processed_batches += batches
        yield from self.reducer.run_pending_refresh()
        for batch in batches:
            yield from self._reduce_batch(batch)
        monitor, tracker = self.reducer.monitor, self.reducer.incident_tracker
        if self._has_new_outage(listening_time):
            monitor.outage.record_silence(
                self._get_silence_end(listening_time), monitor.schedule, tracker
            )
        if self.reducer.end_time is not None:
            yield from tracker.pop_events()
        self.failure = None

    def roll_back(
        self, checkpoint: LiveArea, processed_batches: list[ClosedBatch], listening_time: int
    ) -> int:
        """Restore the state of `checkpoint`, and queue `processed_batches` again.

        Returns the number of readings discarded to stay within `MAX_WAITING_READINGS`.
        """
        self.combiner = checkpoint.combiner
        self.reducer = checkpoint.reducer
        self.pending_batches = [*processed_batches, *self.pending_batches]
        processed_batches.clear()
        total_count = retained_count = sum(batch.reading_count for batch in self.pending_batches)
        while retained_count > MAX_WAITING_READINGS and len(self.pending_batches) > 1:
            retained_count -= self.pending_batches.pop(0).reading_count
        self.retry_thresholds = listening_time + _RETRY_DELAY, 2 * len(self.pending_batches)
        return total_count - retained_count

    def remove_channels(self, channels: set[str]) -> None:
        """Remove `channels` from the area permanently."""
        self.assembler.remove_channels(channels)
        self.reducer.drop_channels(channels)
        self.channels = tuple(name for name in self.channels if name not in channels)

    def has_pending_work(self, listening_time: int) -> bool:
        if self.assembler.get_timeout_end(listening_time):
            return True
        if self.failure:
            retry_at, _ = self.retry_thresholds
            return listening_time >= retry_at
        has_events = self.reducer.end_time is not None and bool(
            self.reducer.incident_tracker.events
        )
        return (
            self.reducer.model.is_refresh_pending
            or has_events
            or self._has_new_outage(listening_time)
        )

    def _pop_closed_batch(self, blind_until: int | None) -> ClosedBatch:
        assembler = self.assembler
        timing = assembler.timing
        closed_until = assembler.watermark.closed_until
        if assembler.closed_values:
            self._expire_retired_channels()
            self.channels = assembler.refresh_channels()
        readings = self._drop_resends(assembler.pop_closed_readings(self.channels))
        raw_readings = None
        self.activity.update(readings, closed_until)
        if assembler.late_readings:
            self.activity.mark_active(
                {reading.channel for reading in assembler.late_readings}, closed_until
            )
            blind_until = closed_until  # every closed interval needs its row before a revision
        assembler.channel_index.idle_count = len(self.activity.find_silent(assembler.idle_cutoff))
        if self.counter_differencer.channels:
            self.counter_differencer.reindex_channels(self.channels)
        if assembler.counter_channels:
            raw_readings = readings
            is_counter = np.array(
                [name in assembler.counter_channels for name in self.channels], bool
            )
            readings = self.counter_differencer.convert_to_counts(
                readings, is_counter, timing.period, timing.interval
            )
        batch = ClosedBatch(
            time_shift=assembler.time_shift,
            readings=readings,
            blind_until=blind_until,
            raw_readings=raw_readings,
            late_readings=assembler.late_readings,
            skipped_span=self._pop_skipped_span(),
        )
        assembler.time_shift = None
        assembler.late_readings = []
        return batch

    def _drop_resends(self, readings: Readings) -> Readings:
        retained_readings = self.resend_filter.drop_resends(
            readings, self.assembler.timing.interval
        )
        resend_count = len(readings.times) - len(retained_readings.times)
        self.assembler.reading_counts.used -= resend_count
        self.assembler.reading_counts.duplicate += resend_count
        return retained_readings

    def _pop_skipped_span(self) -> tuple[int, int] | None:
        """Return the skipped span once the feed clock has passed it.

        A feed with its own timestamps does not skip the span, and may have an outage in it.
        """
        if not (span := self.skipped_span):
            return None
        _, span_end = span
        watermark = self.assembler.watermark
        if watermark.feed_time < span_end - watermark.timing.interval:
            return None
        self.skipped_span = None
        return span

    def _expire_retired_channels(self) -> None:
        if self.pending_batches:  # the reducer has not seen their last readings yet
            return
        cutoff = self.assembler.watermark.closed_until - self.reducer.model.settings.retire_after
        if silent_channels := self.activity.find_silent(cutoff):
            register = self.combiner.register or Register()
            reducer_channels = self._get_reducer_channels()
            self.assembler.expire_channels(
                {
                    channel
                    for channel in silent_channels
                    if register.resolve_channel(channel) not in reducer_channels
                }
            )

    def _get_reducer_channels(self) -> set[str]:
        return {*self.reducer.model.channels, *self.reducer.monitor.channels}

    def _reduce_batch(self, batch: ClosedBatch) -> Iterator[LiveOutput]:
        feed = self.reducer.monitor.outage
        if batch.skipped_span:
            feed.skipped_span = _extend_span(feed.skipped_span, *batch.skipped_span)
        if batch.time_shift:
            feed.skipped_span = None
            self.combiner.shift_timestamps(batch.time_shift)
            yield from self.reducer.correct_clock(batch.time_shift)
        for block in self.combiner.iter_blocks(batch.readings):
            yield from self.reducer.process_without_refresh(block)
        if batch.blind_until and (channels := batch.readings.channels):
            for block in self.combiner.iter_blind_blocks(batch.blind_until, channels):
                yield from self.reducer.process_without_refresh(block)
        if revision := self._build_revision(batch):
            yield revision

    def _build_revision(self, batch: ClosedBatch) -> Revision | None:
        on_time = batch.raw_readings
        if on_time is None and has_partial_readings(batch.readings, self.combiner):
            on_time = batch.readings
        if on_time and not len(on_time.times):
            on_time = None
        if not (on_time or batch.late_readings):
            return None
        counter_channels = frozenset(self.assembler.counter_channels)
        return Revision(
            on_time,
            batch.late_readings,
            counter_channels,
            self.combiner,
            self.reducer.monitor,
            self.reducer.expectation.newest_predictor,
            self.resend_filter,
        )

    def _has_new_outage(self, listening_time: int) -> bool:
        """Unlike blind intervals, the outage incident does not wait for `silence_timeout`."""
        monitor = self.reducer.monitor
        now = self._get_silence_end(listening_time)
        return bool(
            monitor.outage.find_new_outage(now, monitor.schedule, self.reducer.incident_tracker)
        )

    def _get_silence_end(self, listening_time: int) -> int:
        """Return the event time up to which the feed is known to have sent nothing."""
        silence_duration = self.assembler.watermark.get_silence_duration(listening_time)
        return (
            (self.reducer.monitor.outage.alive_until or 0)
            + silence_duration
            - self.assembler.timing.wait_for_late
        )


def _extend_span(span: tuple[int, int] | None, start: int, end: int) -> tuple[int, int]:
    """The clock may step again before the reducer has passed the earlier `span`."""
    previous_start, _ = span or (start, end)
    return min(previous_start, start), end
