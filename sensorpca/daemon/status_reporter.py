"""Reports the daemon's status message, its health record and its broker session incidents."""

import logging
import time
from collections.abc import Callable
from itertools import product

import msgspec

from sensorpca.daemon import systemd
from sensorpca.daemon.broker.broker_connection import BrokerConnection
from sensorpca.daemon.event_publisher import EventPublisher
from sensorpca.daemon.pipeline import Pipeline, Rejection
from sensorpca.monitor.incidents import Condition, IncidentTracker
from sensorpca.store.acks import apply_acks_to_summary
from sensorpca.store.database import Database
from sensorpca.store.health import FeedStatus, Problem, get_wall_time
from sensorpca.stream.records import Record, build_event_record
from sensorpca.stream.results import Output
from sensorpca.util.durations import MINUTE, Duration

log = logging.getLogger(__name__)

_MAX_LAG = 5 * MINUTE
_STATUS_PERIOD_SECONDS = 1
_HEARTBEAT_PERIOD_SECONDS = 5


class StatusReporter:
    def __init__(
        self,
        database: Database,
        pipeline: Pipeline,
        connection: BrokerConnection,
        event_publisher: EventPublisher,
        store_output: Callable[[str, Output], None],
    ) -> None:
        """`store_output(area, output)` stores and publishes an output."""
        self.last_message_time: int | None = database.get("health", {}).get("last_message")
        self.lag = 0  # milliseconds that the current entry waited in the journal
        self._database = database
        self._pipeline = pipeline
        self._connection = connection
        self._event_publisher = event_publisher
        self._store_output = store_output
        self._report_time = self._heartbeat_time = time.monotonic()
        self._has_connected = False
        self._incident_tracker = msgspec.convert(
            database.get("session_incidents", {}), IncidentTracker
        )
        self._last_rejection: Rejection | None = None
        self._last_status = b""
        self._last_problems: list[Problem] | None = None

    @property
    def needs_report(self) -> bool:
        return time.monotonic() - self._report_time >= _STATUS_PERIOD_SECONDS

    def build_summary(self) -> Record:
        """Return the pipeline's summary, with the open session incidents added to every area."""
        summary = self._pipeline.build_summary()
        timezone = self._pipeline.state.routing.timezone
        for name, area in summary["areas"].items():
            area["incidents"] += [
                build_event_record(name, event, timezone)
                for event in self._incident_tracker.open.values()
            ]
        return summary

    def handle_connect(self, listening_time: int) -> None:
        """After subscribing, republish the bases if necessary and report a lost session."""
        areas = self._pipeline.state.areas
        now = get_wall_time()
        for name, area in areas.items():
            # The broker may be new, or may have lost its retained messages with the session.
            if (basis := area.reducer.model.basis) and (
                self._connection.is_session_lost or not self._has_connected
            ):
                self._event_publisher.publish_output(name, basis, now)
        if self._connection.is_session_lost:
            message = (
                "The broker has forgotten this daemon's session, so whatever was sent since the"
                " last message is lost, and leaves a gap; turn on the broker's persistence."
            )
            onset = self.last_message_time or now
            condition = Condition(
                kind="feed", cause="session-lost", since=onset, time=now, message=message
            )
            self._incident_tracker.report_instant(condition, "The broker has a new session.")
        self._connection.is_session_lost = False
        self._has_connected = True
        self._last_status = b""
        self.report_status(listening_time)

    def report_status(self, listening_time: int, is_online: bool = True) -> None:
        """Commit the summary and the health record, and publish the status if it changed."""
        self._report_session_conflict()
        database = self._database
        summary = self.build_summary()
        now = get_wall_time()
        self._event_publisher.expire_acks(summary, now)
        status = msgspec.json.encode(
            {"online": is_online, **apply_acks_to_summary(database, summary, now)}
        )
        if has_changed := status != self._last_status:
            database.put("summary", summary)
            self._report_rejections()
        problems = (
            self._find_problems(listening_time)
            if is_online
            else [Problem("The daemon has been stopped.")]
        )
        needs_heartbeat = time.monotonic() - self._heartbeat_time >= _HEARTBEAT_PERIOD_SECONDS
        if has_changed or needs_heartbeat or problems != self._last_problems:
            health = {
                "time": now,
                "connected": is_online and self._connection.is_ready,
                "problems": problems,
                "last_message": self.last_message_time,
                "lag": self.lag,
                "feeds": self._build_feed_statuses(),
            }
            database.put("health", health)
            self._heartbeat_time = time.monotonic()
        database.commit()
        if has_changed:
            self._connection.publish_status(status)
        self._last_status = status
        self._last_problems = problems
        self._report_time = time.monotonic()
        systemd.notify("WATCHDOG=1")

    def _build_feed_statuses(self) -> dict[str, FeedStatus]:
        feeds = {}
        for name, area in self._pipeline.state.areas.items():
            deadlines = area.assembler.watermark
            timing = area.assembler.timing
            max_gap = timing.interval + timing.wait_for_late
            monitor = area.reducer.monitor
            now = get_wall_time()
            is_gap_expected = deadlines.is_live and monitor.outage.is_silence_expected(
                now - max_gap, now, monitor.schedule, area.reducer.incident_tracker
            )
            feeds[name] = FeedStatus(
                deadlines.last_arrival_time, max_gap, deadlines.is_live, is_gap_expected
            )
        return feeds

    def _report_session_conflict(self) -> None:
        tracker = self._incident_tracker
        session = self._connection.session
        now = get_wall_time()
        if session.is_contested and not tracker.open:
            message = (
                "Another client has been taking over this daemon's session"
                f" {session.client_id}, and whatever it acknowledges is missing here. A daemon"
                " started on a copy of this state gives way by itself; stop any other, or give it"
                " its own mqtt.client_id."
            )
            condition = Condition(
                kind="feed", cause="session-taken", since=now, time=now, message=message
            )
            tracker.report_condition("session conflict", condition)
        elif self._connection.is_ready and not session.is_contested:
            for key in list(tracker.open):
                tracker.clear_condition(key, now, "The daemon has its session to itself again.")
        if events := tracker.pop_events():
            for area, event in product(self._pipeline.state.areas, events):
                self._store_output(area, event)
            self._database.put("session_incidents", msgspec.to_builtins(tracker))

    def _report_rejections(self) -> None:
        rejections = self._pipeline.state.rejections
        if rejections and (latest := rejections[-1]) is not self._last_rejection:
            self._database.put("rejections", msgspec.to_builtins(rejections))
            if get_wall_time() - latest.arrival < MINUTE:
                log.warning("Rejected a message on %r: %s", latest.topic, latest.reason)
            self._last_rejection = latest

    def _find_problems(self, listening_time: int) -> list[Problem]:
        problems = (
            []
            if self._connection.is_ready
            else [Problem(f"Not listening: {self._connection.problem}.")]
        )
        if self._connection.session.is_contested:
            problems.append(Problem("Another client is taking over the daemon's session."))
        if self.lag > _MAX_LAG:
            text = f"The daemon is {self.lag // MINUTE} minutes behind its messages."
            problems.append(Problem(text))
        for name, area in self._pipeline.state.areas.items():
            timing = area.assembler.timing
            timeout = Duration(timing.silence_timeout + timing.wait_for_late + 2 * timing.interval)
            if area.failure:
                problems.append(Problem(f"The area {name} fails: {area.failure}.", area=name))
            elif listening_time - area.last_result_at > timeout:
                text = f"The area {name} has closed no interval for over {timeout}."
                problems.append(Problem(text, area=name))
        return problems
