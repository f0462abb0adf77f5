"""Sends an immediate alert for critical incidents, and a daily digest of all notices.

- A notice is committed with its event. A destination's cursor advances only after the destination
  has accepted the message, so delivery is at least once.
- A message contains all notices after the cursor, so no queue grows during a failure.
- An attempt is committed before it is made, so the rate limits hold in a crash loop.
- Only sending runs in a thread. The store is accessed from the daemon's main loop.
"""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from datetime import date
from typing import NamedTuple

import msgspec

from sensorpca.config.schema import Config
from sensorpca.monitor.incidents import Condition, Event, IncidentTracker
from sensorpca.notify import texts
from sensorpca.notify.destinations import Destination, Notification
from sensorpca.store.acks import Record, apply_acks, list_open_incidents
from sensorpca.store.database import Database
from sensorpca.store.health import load_problems
from sensorpca.store.notices import NoticeQueue
from sensorpca.store.records.history import History
from sensorpca.stream.records import build_event_record
from sensorpca.util.durations import HOUR, MINUTE, SECOND, Duration

log = logging.getLogger(__name__)

# Alerts are rate-limited by a token bucket.
_BUCKET_CAPACITY = 6
_REFILL_PERIOD = HOUR  # per token
_MIN_RETRY_DELAY = 10 * SECOND
_MAX_RETRY_DELAY = HOUR
SEND_TIMEOUT_SECONDS = 300  # for a server that keeps the connection open and never responds
_BROKER_OUTAGE_TIMEOUT = 15 * MINUTE  # without a broker, before an incident opens


class DeliveryCursor(msgspec.Struct, forbid_unknown_fields=True):
    """The delivery state of alerts or of digests at one destination. Stored as JSON."""

    told: int  # the sequence number of the last delivered notice
    tries: int = 0  # attempts since the last success
    retry_at: int = 0
    failure: str | None = None


class DestinationState(msgspec.Struct, forbid_unknown_fields=True):
    """The state of one destination. Stored as JSON.

    It is identified by its index in the URL list, since even a hash could reveal a secret URL.
    """

    alerts: DeliveryCursor
    digests: DeliveryCursor
    digest_day: date | None
    tried: int = 0  # the sequence number of the last critical notice in an attempted alert
    full_at: int = 0  # the time at which the token bucket will be full


class NotifierState(msgspec.Struct, forbid_unknown_fields=True):
    destinations: list[DestinationState] = []
    book: IncidentTracker = msgspec.field(default_factory=IncidentTracker)  # tracks broker outages


class _Delivery(NamedTuple):
    future: Future[str | None]  # resolves to the error message, or None on success
    start_time: float
    cursor: DeliveryCursor
    last_sequence_number: int
    digest_day: date | None  # None for an alert


class Notifier:
    def __init__(
        self, config: Config, destinations: Sequence[Destination], database: Database, now: int
    ) -> None:
        assert config.notify
        self._timezone = config.timezone
        self._areas = list(config.all_areas)
        self._settings = config.notify
        self._destinations = destinations
        self._database = database
        self._notices = NoticeQueue(database)
        self._state = msgspec.convert(database.get("notifier", {}), NotifierState)
        self._deliveries: dict[int, _Delivery] = {}
        self._saved_json = b""
        self._last_connected_time = now
        states = self._state.destinations
        last_sequence_number = self._notices.last_sequence_number
        del states[len(destinations) :]
        for _ in destinations[len(states) :]:
            day = config.notify.get_last_digest_date(now, self._timezone)
            states.append(
                DestinationState(
                    DeliveryCursor(last_sequence_number), DeliveryCursor(last_sequence_number), day
                )
            )
        self._save_state()

    def record_event(self, area: str, event: Event, now: int) -> None:
        record = build_event_record(area, event, self._timezone)
        self._notices.record_event(apply_acks(record, self._database.get("acks", {}), now), now)

    def dispatch_notifications(self, now: int) -> None:
        """Start the deliveries that are due, without blocking on any destination."""
        self._collect_results(now)
        self._check_broker_outage(now)
        open_records = self._load_open_incidents(now)
        self._notices.sync_open_incidents(open_records, now)
        for index, state in enumerate(self._state.destinations):
            if index not in self._deliveries:
                self._start_next_delivery(index, state, open_records, now)
        self._save_state()

    def wait_for_deliveries(self, timeout: float, now: int) -> None:
        """Wait up to `timeout` seconds for pending deliveries, which a restart would repeat."""
        wait([delivery.future for delivery in self._deliveries.values()], timeout)
        self._collect_results(now)
        self._save_state()

    def _load_open_incidents(self, now: int) -> list[Record]:
        records = list_open_incidents(self._database.get("summary"))
        acks = self._database.get("acks", {})
        records += map(self._build_daemon_record, self._state.book.open.values())
        return [apply_acks(record, acks, now) for record in records]

    def _check_broker_outage(self, now: int) -> None:
        """Open or close the incident for a broker outage.

        No interval closes without a broker, so the areas cannot report the outage themselves.
        """
        state = self._state
        if self._database.get("health")["connected"]:
            self._last_connected_time = now
            for key in list(state.book.open):
                state.book.clear_condition(key, now, "The daemon is listening again.")
        elif (
            now - (since := self._last_connected_time) >= _BROKER_OUTAGE_TIMEOUT
            and not state.book.open
        ):
            problems = self._load_problem_texts()
            message = " ".join(["The daemon cannot hear its broker.", *problems[:1]])
            condition = Condition(
                kind="feed",
                cause="broker",
                severity="critical",
                since=since,
                time=now,
                message=message,
            )
            state.book.report_condition("broker outage", condition)
        for event in state.book.pop_events():
            self._notices.record_event(self._build_daemon_record(event), now)

    def _load_problem_texts(self) -> list[str]:
        return [problem.text for problem in load_problems(self._database)]

    def _build_daemon_record(self, event: Event) -> Record:
        return build_event_record("daemon", event, self._timezone) | {"area": ""}

    def _start_next_delivery(
        self, index: int, state: DestinationState, open_records: list[Record], now: int
    ) -> None:
        alerts = state.alerts
        digests = state.digests
        last_critical = self._notices.get_last_critical_number()
        day = self._settings.get_last_digest_date(now, self._timezone)
        _clamp_future_times(state, now, day)
        can_send_new_alert = (
            last_critical > state.tried
            and state.full_at - now <= (_BUCKET_CAPACITY - 1) * _REFILL_PERIOD
        )
        if last_critical > alerts.told and (
            can_send_new_alert or (alerts.tries and now >= alerts.retry_at)
        ):
            if can_send_new_alert:
                state.full_at = max(state.full_at, now) + _REFILL_PERIOD
            state.tried = last_critical
            message = texts.build_alert(
                self._notices.list_undelivered(alerts.told, now, only_critical=True)
            )
            self._start_delivery(index, message, alerts, None, now)
        elif day and day > (state.digest_day or date.min) and now >= digests.retry_at:
            history = History(self._database)
            problems = self._load_problem_texts()
            notices = self._notices.list_undelivered(digests.told, now, only_critical=False)
            daily_records = {area: history.load_latest_daily(area) for area in self._areas}
            message = texts.build_digest(
                day, notices, open_records, daily_records, problems, self._timezone
            )
            self._start_delivery(index, message, digests, day, now)

    def _start_delivery(
        self,
        index: int,
        message: Notification,
        cursor: DeliveryCursor,
        digest_day: date | None,
        now: int,
    ) -> None:
        cursor.retry_at = now + get_retry_delay(cursor.tries)
        cursor.tries += 1
        self._save_state()
        future = self._destinations[index].send_in_background(message)
        self._deliveries[index] = _Delivery(
            future, time.monotonic(), cursor, self._notices.last_sequence_number, digest_day
        )

    def _collect_results(self, now: int) -> None:
        """Record the results of the deliveries that have completed or timed out."""
        for index, delivery in list(self._deliveries.items()):
            future, start_time, cursor, last_sequence_number, day = delivery
            if not future.done() and time.monotonic() - start_time < SEND_TIMEOUT_SECONDS:
                continue
            del self._deliveries[index]
            description = "the digest" if day else "an alert"
            name = self._destinations[index].name
            if reason := future.result() if future.done() else "the server does not finish":
                cursor.failure = f"Could not send {description} to {name}: {reason}."
                retry_delay = Duration(max(cursor.retry_at - now, 0) // SECOND * SECOND)
                log.warning("%s Trying again in %s", cursor.failure, retry_delay)
                continue
            log.info("Sent %s to %s", description, name)
            cursor.told = last_sequence_number
            cursor.tries = cursor.retry_at = 0
            cursor.failure = None
            state = self._state.destinations[index]
            state.digest_day = day or state.digest_day

    def _save_state(self) -> None:
        if (encoded := msgspec.json.encode(self._state)) != self._saved_json:
            cursors = [
                cursor
                for state in self._state.destinations
                for cursor in (state.alerts, state.digests)
            ]
            self._database.put(
                "notify_failures", [cursor.failure for cursor in cursors if cursor.failure]
            )
            self._database.put("notifier", msgspec.to_builtins(self._state))
            self._saved_json = encoded
        self._database.commit()


def get_retry_delay(failure_count: int) -> int:
    """Milliseconds from an attempt to the next, after `failure_count` earlier failures."""
    return int(min(_MIN_RETRY_DELAY * 3 ** min(failure_count, 9), _MAX_RETRY_DELAY))


def _clamp_future_times(state: DestinationState, now: int, day: date | None) -> None:
    """Clamp times set while the clock was ahead, which would otherwise block deliveries."""
    state.full_at = min(state.full_at, now + _BUCKET_CAPACITY * _REFILL_PERIOD)
    for cursor in (state.alerts, state.digests):
        cursor.retry_at = min(cursor.retry_at, now + _MAX_RETRY_DELAY)
    if day and state.digest_day and (state.digest_day - day).days > 1:
        state.digest_day = day
