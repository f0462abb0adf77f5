"""Turns journal entries into outputs. It is deterministic, so a restart can replay the journal."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec

from sensorpca.formats.messages.dst_fold import DstFoldResolver
from sensorpca.formats.messages.payloads import DecodeFailure
from sensorpca.formats.messages.subscriptions import MessageDecoder, Routing
from sensorpca.monitor.incidents import Event
from sensorpca.store.journal import JournalEntry
from sensorpca.stream.aggregation.revisions import Revision
from sensorpca.stream.assembly.dropped_readings import REJECTION_TEXTS, DropReason
from sensorpca.stream.live import ClosedBatch, LiveArea, LiveOutput
from sensorpca.stream.readings import DEFAULT_CONVENTION, Convention, Reading, ReadingCounts
from sensorpca.stream.records import build_event_record
from sensorpca.stream.results import Output
from sensorpca.stream.summary import build_summary, summarise_reducer

log = logging.getLogger(__name__)

_MAX_REJECTION_COUNT = 100
_MAX_EXCERPT_LENGTH = 300


class EntryAborted(Exception):
    """An entry was partly processed. The state must be discarded and recovered from the store."""


class Rejection(msgspec.Struct):
    arrival: int
    topic: str
    payload: str  # truncated to _MAX_EXCERPT_LENGTH bytes
    reason: str


class DaemonState(msgspec.Struct):
    """The root of a daemon's checkpoint."""

    routing: Routing = msgspec.field(default_factory=Routing)
    last_entry_id: int = 0  # the id of the last processed journal entry
    unrouted_counts: ReadingCounts = msgspec.field(
        default_factory=ReadingCounts
    )  # readings that were routed to no area
    areas: dict[str, LiveArea] = {}
    rejections: list[Rejection] = []
    dst_resolvers: dict[str, DstFoldResolver] = {}  # by subscription


class PendingWrites(msgspec.Struct):
    """Changes for the main loop to write, since recovery opens the store read-only."""

    # True if replaying the journal from the stored checkpoint would not reproduce the state.
    needs_checkpoint: bool = False
    outputs: list[tuple[str, Output]] = []  # (area, output) from the replay, missing in the store
    inherited_outputs: dict[str, list[Output]] = {}  # by warm-started area: its source's history
    acks: dict[str, Any] = {}  # inherited in a warm start
    accepted_events: dict[
        str, list[Event]
    ] = {}  # inherited, by area: closing events at a new level
    channel_renames: dict[str, dict[str, str]] = {}  # by area: new channel names by old name


class Pipeline:
    def __init__(self, state: DaemonState, load_saved_area: Callable[[str], LiveArea]) -> None:
        """`load_saved_area(name)` returns an area's state at the last checkpoint."""
        self.state = state
        self._load_saved_area = load_saved_area
        self.pending_writes = PendingWrites()
        self.should_abort: Callable[[], bool] = lambda: False  # polled after each output
        self._consumed_intervals: dict[str, list[ClosedBatch]] = defaultdict(
            list
        )  # consumed since the checkpoint
        self.reload_routing()

    def reload_routing(self) -> None:
        """Rebuild the decoder and the routing cache from `state.routing`."""
        state = self.state
        routing = self.state.routing
        self._decoder = MessageDecoder(routing.subscribe, routing.timezone, state.dst_resolvers)
        self._find_area = lru_cache(maxsize=1 << 17)(routing.find_area)
        self._single_area = state.areas.get("default") if routing.is_unfiltered else None

    def process_entry(self, entry: JournalEntry) -> Iterator[tuple[str, LiveOutput]]:
        """Decode and route the messages of `entry`, and yield (area, output) pairs."""
        state = self.state
        decode_message = self._decoder.decode_message
        single_area = self._single_area
        _, arrival, listening_time, messages, clock_step = entry
        if clock_step:
            for live_area in state.areas.values():
                live_area.record_clock_step(arrival - clock_step, arrival)
        for topic, payload, is_retained in messages:
            try:
                readings, faults, subscription_area, convention = decode_message(
                    topic, payload, arrival
                )
            except MemoryError:
                readings = []
                subscription_area = None
                convention = DEFAULT_CONVENTION
                faults = [DecodeFailure("there is not enough memory for the payload")]
            if not (readings or faults):
                faults = self._decoder.check_topic(topic)
            if is_retained:  # the broker resends these at each subscription, at any age
                state.unrouted_counts.excluded += len(readings) + len(faults)
                continue
            if single_area:
                loss_reason = single_area.assembler.add_readings(
                    readings, arrival, listening_time, convention
                )
            else:
                loss_reason = self._dispatch_readings(
                    readings, subscription_area, arrival, listening_time, convention
                )
            if faults:
                self._record_faults(faults, topic[:_MAX_EXCERPT_LENGTH], subscription_area)
            if reason := str(faults[0]) if faults else loss_reason and REJECTION_TEXTS[loss_reason]:
                text = payload[:_MAX_EXCERPT_LENGTH].decode(errors="backslashreplace")
                state.rejections.append(
                    Rejection(arrival, topic[:_MAX_EXCERPT_LENGTH], text, reason)
                )
        del state.rejections[:-_MAX_REJECTION_COUNT]
        for name, live_area in state.areas.items():
            for output in chain(
                live_area.collect_closed(arrival, listening_time),
                self._advance_area(name, listening_time),
            ):
                yield name, output
                if self.should_abort():
                    raise EntryAborted
        state.last_entry_id = entry.id

    def handle_checkpoint(self) -> None:
        """Discard the intervals retained for a rollback. Call after saving the state."""
        self._consumed_intervals.clear()

    def _advance_area(self, name: str, listening_time: int) -> Iterator[LiveOutput]:
        """Process an area's closed intervals.

        On an exception the area is rolled back to its checkpoint, so no partial update is saved.
        """
        live_area = self.state.areas[name]
        consumed = self._consumed_intervals[name]
        try:
            for output in live_area.reduce_pending(listening_time, consumed):
                if not isinstance(output, Revision):
                    live_area.last_result_at = listening_time
                yield output
            return
        except Exception as error:  # no failure may stop the other areas
            live_area.failure = f"{type(error).__name__}: {error}"
            log.exception("The area %s failed; its intervals wait for another try", name)
        live_area.reducer.model.release_moments()  # avoids holding two models in memory
        if lost_count := live_area.roll_back(self._load_saved_area(name), consumed, listening_time):
            log.error(
                "The area %s gave up %d readings, which only the journal has", name, lost_count
            )

    def needs_tick(self, listening_time: int) -> bool:
        """Whether an entry without messages at `listening_time` would change any area."""
        return any(area.has_pending_work(listening_time) for area in self.state.areas.values())

    def build_summary(self) -> dict[str, Any]:
        areas = self.state.areas
        counts = sum(
            (area.assembler.get_reading_counts() for area in areas.values()),
            self.state.unrouted_counts,
        )
        summaries = {}
        for name, area in areas.items():
            observed_channels = area.assembler.channel_index.count_channels(area.combiner.register)
            summaries[name] = summarise_reducer(name, area.reducer, observed_channels)
            summaries[name].incidents += [
                build_event_record(name, event, self.state.routing.timezone)
                for event in area.assembler.drop_monitor.incidents.open.values()
            ]
        return build_summary(counts, summaries)

    def _record_faults(
        self, faults: list[DecodeFailure], topic: str, subscription_area: str | None
    ) -> None:
        """Count `faults` as invalid readings, and record the losses in their areas.

        A fault without a channel is attributed to `subscription_area`, or else to the first area.
        """
        areas = self.state.areas
        self.state.unrouted_counts.invalid += len(faults)
        for fault in faults:
            name = (
                self._find_area(fault.channel, subscription_area)
                if fault.channel
                else subscription_area or next(iter(areas))
            )
            if fault.is_data_loss and name in areas:
                areas[name].assembler.drop_monitor.record_unreadable(
                    str(fault), fault.channel, topic
                )

    def _dispatch_readings(
        self,
        readings: list[Reading],
        subscription_area: str | None,
        arrival: int,
        listening_time: int,
        convention: Convention,
    ) -> DropReason | None:
        """Add each reading to its area's assembler. Returns the last rejection reason, if any."""
        readings_by_area: dict[str | None, list[Reading]] = {}
        for reading in readings:
            readings_by_area.setdefault(self._find_area(reading[1], subscription_area), []).append(
                reading
            )
        loss_reason = None
        for name, area_readings in readings_by_area.items():
            if name is None:
                self.state.unrouted_counts.excluded += len(area_readings)
            else:
                assembler = self.state.areas[name].assembler
                loss_reason = (
                    assembler.add_readings(area_readings, arrival, listening_time, convention)
                    or loss_reason
                )
        return loss_reason
