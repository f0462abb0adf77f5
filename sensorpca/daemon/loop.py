"""The daemon's main loop: broker to journal, journal to outputs, outbox to broker.

- A message is acknowledged only after the commit that adds it to the journal.
- Outputs are committed together with their outbox messages and the id of the journal entry that
  produced them. A restart replays the entries since the checkpoint, and stores only the outputs
  that are missing from the store.
- The journal is also the work queue. Receiving has priority, since a broker drops messages that
  wait too long, until the backlog exceeds `_MAX_BACKLOG_ENTRIES`.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence

from sensorpca.config.schema import Config
from sensorpca.config.wiring import save_config_metadata, warn_of_unknown_ids
from sensorpca.daemon.broker.broker_connection import BrokerConnection
from sensorpca.daemon.event_publisher import EventPublisher
from sensorpca.daemon.notifier import Notifier
from sensorpca.daemon.pipeline import EntryAborted, PendingWrites, Pipeline
from sensorpca.daemon.status_reporter import StatusReporter
from sensorpca.monitor.incidents import Event
from sensorpca.notify.destinations import Destination
from sensorpca.pca.basis import Basis
from sensorpca.store.checkpoint import save_checkpoint
from sensorpca.store.database import Database
from sensorpca.store.health import get_wall_time
from sensorpca.store.journal import Journal, JournalEntry
from sensorpca.store.records.history import History, get_inherited_key
from sensorpca.store.records.renaming import rename_history
from sensorpca.store.records.retention import AreaProgress, prune_store
from sensorpca.store.records.revisions import RevisionWriter
from sensorpca.stream.aggregation.revisions import Revision
from sensorpca.stream.live import LiveOutput
from sensorpca.util.durations import SECOND, Duration
from sensorpca.util.timestamps import TimeShift

log = logging.getLogger(__name__)

_LARGE_PAYLOAD_BYTES = 1 << 20
_MAX_ATTEMPTS = 2  # to process an entry with a large payload
_POLL_TIMEOUT_SECONDS = 0.1
_TIME_SLICE_SECONDS = 0.02
_CATCH_UP_SECONDS = 2
_MAX_BACKLOG_ENTRIES = 1000  # each holds at most about 1 MB
_SHUTDOWN_TIMEOUT_SECONDS = 3
# Longer than the processing in the last `run_iteration` plus that in `stop`, so that only a slow
# entry is aborted.
_ABORT_SECONDS = 2 * _CATCH_UP_SECONDS + 0.5
_ID_CHECK_INTERVAL_COUNT = 12  # before configured ids that never reported are logged
# The processing time between checkpoints, and so the replay time after a restart. It is extended to
# four times the duration of a checkpoint if that is longer.
_MAX_REPLAY_SECONDS = 1.5
_MAX_CHECKPOINT_AGE_SECONDS = 3600
_MIN_CLOCK_STEP = 5 * SECOND


def build_abort_check(should_stop: Callable[[], bool]) -> Callable[[], bool]:
    """Return a predicate that is true from `_ABORT_SECONDS` after it first sees `should_stop()`."""
    deadline = math.inf

    def should_abort() -> bool:
        nonlocal deadline
        if should_stop():
            deadline = min(deadline, time.monotonic() + _ABORT_SECONDS)
        return time.monotonic() > deadline

    return should_abort


def _measure_clock_offset() -> int:
    """Return wall time minus monotonic time, in milliseconds."""
    return get_wall_time() - round(time.monotonic() * SECOND)


class MainLoop:
    def __init__(
        self,
        config: Config,
        database: Database,
        pipeline: Pipeline,
        destinations: Sequence[Destination] = (),
    ) -> None:
        self.connection = BrokerConnection(config.mqtt, config.status_topic, database)
        self._config = config
        self._database = database
        self._pipeline = pipeline
        self._journal = Journal(database)
        self._history = History(database)
        self._revision_writer = RevisionWriter(database, self._history)
        self._event_publisher = EventPublisher(config, database)
        self._notifier = None
        if destinations:
            self._notifier = Notifier(config, destinations, database, get_wall_time())
        else:
            database.put("notify_failures", [])
        self._status_reporter = StatusReporter(
            database, pipeline, self.connection, self._event_publisher, self._store_output
        )
        self._last_entry_id, self._listening_time = self._journal.get_last_position()
        self._last_poll_time = time.monotonic()
        self._clock_offset = _measure_clock_offset()
        # Forces a checkpoint after the first new entry, which also saves the replayed entries.
        self._unsaved_work_seconds = _MAX_REPLAY_SECONDS
        self._checkpoint_seconds = 0.0
        self._checkpoint_time = time.monotonic()
        self._has_checked_ids = False
        save_config_metadata(database, config)
        self._apply_pending_writes(pipeline.pending_writes)
        self._status_reporter.report_status(self._listening_time)

    def _apply_pending_writes(self, pending: PendingWrites) -> None:
        """Write the changes that recovery left pending to the store."""
        while pending.outputs:
            self._store_output(*pending.outputs.pop(0))
        while pending.inherited_outputs:
            area, outputs = pending.inherited_outputs.popitem()
            self._history.clear_area(area)
            for output in outputs:
                self._history.add_output(get_inherited_key(area), output)
            for event in pending.accepted_events[area]:
                self._history.add_accepted_event(area, event)
        if pending.acks:
            self._database.put("acks", pending.acks | self._database.get("acks", {}))
        for area, names in pending.channel_renames.items():
            rename_history(self._database, area, names)
        if pending.needs_checkpoint:
            self._write_checkpoint()

    @property
    def _backlog_size(self) -> int:
        return self._last_entry_id - self._pipeline.state.last_entry_id

    def run_iteration(self, can_process: bool) -> None:
        """Receive, process and publish once.

        If `can_process` is false, entries are processed only when the backlog exceeds its limit.
        """
        is_paused = self.connection.is_congested or not can_process
        self._receive_messages(0 if self._backlog_size and not is_paused else _POLL_TIMEOUT_SECONDS)
        if self._backlog_size > _MAX_BACKLOG_ENTRIES:
            self._process_backlog(_CATCH_UP_SECONDS)
        elif not is_paused and self.connection.is_connected == self.connection.is_ready:
            # Processing pauses while subscribing, and during congestion to bound the outbox.
            self._process_backlog(_TIME_SLICE_SECONDS)
        self.connection.publish_pending()
        if self._unsaved_work_seconds > max(_MAX_REPLAY_SECONDS, 4 * self._checkpoint_seconds) or (
            time.monotonic() - self._checkpoint_time > _MAX_CHECKPOINT_AGE_SECONDS
        ):
            self._write_checkpoint()
        if self._status_reporter.needs_report:
            self._status_reporter.report_status(self._listening_time)
            self._check_detector_ids()
            if self._notifier:
                self._notifier.dispatch_notifications(get_wall_time())

    def _check_detector_ids(self) -> None:
        """Warn of configured ids that never reported: once per start, after enough intervals."""
        areas = self._pipeline.state.areas.values()
        if not self._has_checked_ids and all(
            area.reducer.interval_count >= _ID_CHECK_INTERVAL_COUNT for area in areas
        ):
            observed_ids = (
                name for area in areas for name in area.assembler.channel_index.detectors
            )
            warn_of_unknown_ids(self._config, observed_ids)
            self._has_checked_ids = True

    def stop(self) -> None:
        self._process_backlog(_CATCH_UP_SECONDS)
        self._write_checkpoint()
        self._status_reporter.report_status(self._listening_time, is_online=False)
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        self.connection.publish_pending()
        while self.connection.has_unconfirmed_packets and time.monotonic() < deadline:
            self._receive_messages(_POLL_TIMEOUT_SECONDS)
            self.connection.publish_pending()
        self._database.commit()
        self.connection.disconnect(graceful=True)
        if self._notifier:
            self._notifier.wait_for_deliveries(_SHUTDOWN_TIMEOUT_SECONDS, get_wall_time())

    def _receive_messages(self, timeout: float) -> None:
        """Receive for up to `timeout` seconds, commit a journal entry, and then acknowledge."""
        messages = self.connection.receive_messages(timeout)
        now = round(time.monotonic(), 3)
        if self.connection.is_connected:
            # The cap excludes time spent processing or suspended from the listening time.
            self._listening_time += round(
                1000 * min(now - self._last_poll_time, 5 * _POLL_TIMEOUT_SECONDS)
            )
        self._last_poll_time = now
        clock_step = self._detect_clock_step()
        if (
            messages
            or clock_step
            or (not self._backlog_size and self._pipeline.needs_tick(self._listening_time))
        ):
            self._last_entry_id = self._journal.append(
                get_wall_time(), self._listening_time, messages, clock_step
            )
            self._database.commit()
            if messages:
                self._status_reporter.last_message_time = get_wall_time()
        if self.connection.acknowledge_messages():
            self._status_reporter.handle_connect(self._listening_time)

    def _detect_clock_step(self) -> int:
        """Return the milliseconds by which the wall clock was set forward since the last call."""
        previous_offset, self._clock_offset = self._clock_offset, _measure_clock_offset()
        if (step := self._clock_offset - previous_offset) < _MIN_CLOCK_STEP:
            return 0
        log.warning("The server's clock was set forward by %s", Duration(round(step, -3)))
        return step

    def _process_backlog(self, budget_seconds: float) -> None:
        """Process journal entries until none is left or `budget_seconds` have elapsed."""
        start_time = time.monotonic()
        state = self._pipeline.state
        needs_commit = False
        self._status_reporter.lag = 0
        while self._backlog_size and time.monotonic() - start_time < budget_seconds:
            entry = self._journal.load_next_entry(state.last_entry_id)
            assert entry is not None
            self._status_reporter.lag = get_wall_time() - entry.arrival_time
            if is_large := any(
                len(payload) > _LARGE_PAYLOAD_BYTES for _, payload, _ in entry.messages
            ):
                entry = self._record_attempt(entry)
            try:
                for area, output in self._pipeline.process_entry(entry):
                    self._store_output(area, output)
                    needs_commit = True
            except EntryAborted:
                self._database.rollback()
                self._database.put("tries", (0, 0))  # a requested stop is not a crash
                self._database.commit()
                raise
            if is_large:
                self._database.put("tries", (0, 0))
                needs_commit = True
            self._unsaved_work_seconds += time.monotonic() - start_time
            budget_seconds -= time.monotonic() - start_time
            start_time = time.monotonic()
        if needs_commit:
            self._database.put("published_record", state.last_entry_id)
            self._database.put("summary", self._status_reporter.build_summary())
            if self._checkpoint_time == -math.inf:
                self._write_checkpoint()
            self._database.commit()

    def _record_attempt(self, entry: JournalEntry) -> JournalEntry:
        """Count an attempt at `entry`, and strip its large payloads after too many.

        This ends a crash loop in which the system kills the daemon for lack of memory.
        """
        entry_id, attempt_count = self._database.get("tries", (0, 0))
        attempt_count = attempt_count + 1 if entry_id == entry.id else 1
        self._database.put("tries", (entry.id, attempt_count))
        if attempt_count > _MAX_ATTEMPTS:
            log.error(
                "Skipping a large message, at which the daemon has died %d times", attempt_count - 1
            )
            entry = self._journal.strip_large_payloads(entry, _LARGE_PAYLOAD_BYTES)
        self._database.commit()
        return entry

    def _store_output(self, area: str, output: LiveOutput) -> None:
        """Store and publish the part of `output` that the history does not contain yet."""
        if isinstance(output, Revision):
            self._revision_writer.apply_revision(area, output)
            return
        if (unsaved := self._history.select_unstored(area, output)) is None:
            return
        # Force a checkpoint: the dashboard and --warm-start read the first model from it, and the
        # entries before a time shift must never be replayed.
        if isinstance(unsaved, TimeShift) or (isinstance(unsaved, Basis) and unsaved.number == 1):
            self._checkpoint_time = -math.inf
        self._history.add_output(area, unsaved)
        self._event_publisher.publish_output(area, unsaved, get_wall_time())
        if self._notifier and isinstance(unsaved, Event):
            self._notifier.record_event(area, unsaved, get_wall_time())

    def _write_checkpoint(self) -> None:
        start_time = time.monotonic()
        state = self._pipeline.state
        progress = {
            name: AreaProgress(reducer.end_time, reducer.interval_count * reducer.model.step)
            for name, area in state.areas.items()
            if (reducer := area.reducer).end_time
        }
        prune_store(
            self._database,
            self._config.retention,
            progress,
            state.last_entry_id,
            self._listening_time,
        )
        save_checkpoint(self._database, state)
        self._database.commit()
        self._pipeline.handle_checkpoint()
        self._checkpoint_time = time.monotonic()
        self._unsaved_work_seconds = 0
        self._checkpoint_seconds = self._checkpoint_time - start_time
