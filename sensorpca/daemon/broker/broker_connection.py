"""The daemon's broker connection, with reconnection and subscription."""

import logging
import re
import time

from sensorpca.daemon.broker.outbox_publisher import OutboxPublisher
from sensorpca.daemon.broker.session import TAKEOVER_SUFFIX, Session
from sensorpca.mqtt.connection import Connection
from sensorpca.mqtt.errors import BrokerConfigError, BrokerError
from sensorpca.mqtt.settings import MqttSettings
from sensorpca.store.database import Database
from sensorpca.stream.readings import Message
from sensorpca.util.errors import UserError

log = logging.getLogger(__name__)

# Linear backoff: the first retry is immediate, and each failure within the window adds one step.
# That allows at most 25 attempts per minute.
_RETRY_STEP_SECONDS = 0.1
_RETRY_WINDOW_SECONDS = 60
# Gives the session's owner time to subscribe and detect the takeover.
_PROBATION_RETRY_SECONDS = 0.3
_OUTPUT_TOPIC_PATTERN = re.compile(
    r"/(status|virtual|daily|forecast|events|filled|basis)(/part/\d+)?$"
)
_TAKEOVER_TOPIC_SUFFIX = f"status{TAKEOVER_SUFFIX}"


class BrokerConnection:
    def __init__(self, settings: MqttSettings, status_topic: str, database: Database) -> None:
        self._status_topic = status_topic
        self.is_ready = False  # connected and subscribed
        self.session = Session(settings, status_topic, database)
        self.is_session_lost = False
        self.problem = "connecting to the broker"
        self._settings = settings
        self._database = database
        self._outbox_publisher = OutboxPublisher(database)
        self._connection: Connection | None = None
        self._probation_end: float | None = None
        self._was_ready = False
        self._retry_time = 0.0
        self._failure_times: list[float] = []
        self._limitations: list[str] = []

    @property
    def is_connected(self) -> bool:
        """Whether messages can be exchanged. False during the session's probation."""
        return self._connection is not None and self._probation_end is None

    @property
    def has_unconfirmed_packets(self) -> bool:
        return self._connection is not None and bool(self._connection.in_flight)

    @property
    def is_congested(self) -> bool:
        """Whether outbox messages are waiting for the broker to confirm earlier ones."""
        return self.has_unconfirmed_packets and self._outbox_publisher.has_backlog

    def receive_messages(self, timeout: float) -> list[Message]:
        """Connect if necessary, and return the messages that arrive within `timeout` seconds."""
        if self._connection is None and time.monotonic() >= self._retry_time:
            self._connect()
        if self._connection and self._probation_end is not None:
            self._poll_during_probation(self._connection, self._probation_end, timeout)
            return []
        if self._connection is None:
            time.sleep(timeout)
            return []
        # A wildcard filter such as # also matches the daemon's own output topics.
        output_prefix = self._settings.publish + "/"
        messages = []
        for message in self._connection.receive_messages(timeout):
            topic, payload, _ = message
            if topic.endswith(_TAKEOVER_TOPIC_SUFFIX):
                self.session.handle_takeover_notice(payload)
            elif not (topic.startswith(output_prefix) and _OUTPUT_TOPIC_PATTERN.search(topic)):
                messages.append(message)
        return messages

    def acknowledge_messages(self) -> bool:
        """Acknowledge all received messages, which the caller must have committed.

        Returns True if the connection has just become ready.
        """
        if (connection := self._connection) is None or not self.is_connected:
            return False
        connection.acknowledge_messages()
        if connection.disconnect_reason:
            self._handle_disconnect(connection)
            return False
        try:
            if self.is_ready or not connection.is_subscribed:
                return False
        except BrokerConfigError as error:
            self._handle_broker_error(error)
            return False
        filters = self._settings.filters
        limitations = connection.list_limitations()
        for limitation in limitations if limitations != self._limitations else ():
            log.warning("%s", _format_sentence(limitation))
        log.info("Listening to %s on %s", ", ".join(filters), connection.name)
        self._database.put("filters", filters)
        self.session.confirm_ownership()
        self.is_ready = self._was_ready = True
        self.problem = ""
        self._limitations = limitations
        return True

    def publish_pending(self) -> None:
        """Publish as many outbox messages as the send window allows."""
        if self._connection and self.is_ready:
            self._outbox_publisher.publish_pending(self._connection)

    def publish_status(self, payload: bytes) -> None:
        if self.is_ready:
            self._outbox_publisher.pending_status = self._build_status_message(payload)
            self.publish_pending()

    def disconnect(self, graceful: bool = False) -> None:
        if self._connection:
            self._connection.close(graceful)
        self._connection = None
        self._probation_end = None
        self.is_ready = False

    def _connect(self) -> None:
        will = self._build_status_message(b'{"online":false}')
        try:
            connection = Connection.open(self._settings, self.session.client_id, will)
        except (UserError, OSError) as error:  # includes a password or key file being replaced
            self.session.handle_connect_failure()
            self._handle_broker_error(error)
            return
        self.is_session_lost |= (
            bool(self._database.get("filters")) and not connection.session_present
        )
        probation_seconds = self.session.handle_connect(connection)
        self._connection = connection
        self._probation_end = time.monotonic() + probation_seconds
        if probation_seconds:
            self.problem = (
                f"making sure for {probation_seconds} s that no other daemon uses the session"
            )
            log.info("%s", _format_sentence(self.problem))

    def _poll_during_probation(
        self, connection: Connection, end_time: float, timeout: float
    ) -> None:
        if (remaining_seconds := end_time - time.monotonic()) > 0:
            connection.poll_and_buffer(min(timeout, remaining_seconds))
            if connection.disconnect_reason:
                self._handle_disconnect(connection)
                self._retry_time = max(
                    self._retry_time, time.monotonic() + _PROBATION_RETRY_SECONDS
                )
            return
        self._probation_end = None
        filters = self._settings.filters
        # The session retains earlier configs' filters.
        previous_filters = self._database.get("filters", [])
        try:
            connection.subscribe(
                filters, [topic for topic in previous_filters if topic not in filters]
            )
        except BrokerConfigError as error:
            self._handle_broker_error(error)

    def _handle_disconnect(self, connection: Connection) -> None:
        problem = f"lost {connection.name} ({connection.disconnect_reason})"
        if self.is_connected and not self.is_ready:
            problem += " before it granted the subscriptions"  # how some brokers reject a filter
        else:
            self.session.handle_disconnect(connection)
        self._schedule_reconnect(f"{problem}; reconnecting")

    def _handle_broker_error(self, error: Exception) -> None:
        """Schedule a reconnection, or raise `error` if it indicates a configuration error."""
        # A rejection at startup is a configuration error. A later one may be transient.
        is_transient = isinstance(error, BrokerError) and not isinstance(error, BrokerConfigError)
        if not (is_transient or self._was_ready):
            raise error
        self._schedule_reconnect(f"{error}; waiting for it")

    def _schedule_reconnect(self, problem: str) -> None:
        """Disconnect, record `problem`, and set the time of the next connection attempt."""
        if self._connection:
            problem = self._outbox_publisher.handle_disconnect(self._connection) or problem
        if problem != self.problem:
            log.warning("%s", _format_sentence(problem))
        self.disconnect()
        self.problem = problem
        now = time.monotonic()
        recent_failures = [
            failure_time
            for failure_time in self._failure_times
            if now - failure_time < _RETRY_WINDOW_SECONDS
        ]
        self._failure_times = [*recent_failures, now]
        self._retry_time = now + _RETRY_STEP_SECONDS * len(recent_failures)

    def _build_status_message(self, payload: bytes) -> Message:
        return self._status_topic, payload, True


def _format_sentence(text: str) -> str:
    return text[0].upper() + text[1:]
