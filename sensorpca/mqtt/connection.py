"""One connection to a broker, driven by the caller's loop, without a thread of its own.

A lost connection is never reopened. A new one gets a new paho client, so that no acknowledgement or
partly sent message carries over.
"""

import secrets
import select
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from sensorpca.mqtt.client import BulkClient
from sensorpca.mqtt.errors import (
    BrokerConfigError,
    BrokerError,
    ConnectionClosedError,
    ProtocolVersionError,
    WillRejectedError,
    create_connack_error,
    create_transport_error,
)
from sensorpca.mqtt.limits import SESSION_EXPIRY_SECONDS, BrokerLimits, estimate_packet_size
from sensorpca.mqtt.settings import MqttSettings
from sensorpca.stream.readings import Message

# Values of `Connection.disconnect_reason`.
CLOSED = "closed"
TAKEN_OVER = "session taken over"
TOO_LARGE = "packet too large"

_KEEPALIVE_SECONDS = 30
_RESPONSE_TIMEOUT_SECONDS = 5
# A large receive window drains a burst before it overflows the broker's queue.
_RECEIVE_MAXIMUM = 30_000
# Some brokers ignore the receive window, so the inbox size is limited here.
_MAX_INBOX_BYTES = 1 << 20
_MAX_FILTERS_PER_PACKET = 8  # the limit of AWS IoT


class _Will(NamedTuple):
    topic: str
    payload: bytes
    qos: int
    retain: bool


class SentPacket(NamedTuple):
    token: int  # an identifier that the caller passed to `publish`
    topic: str
    size: int  # in bytes
    retain: bool


def generate_client_id() -> str:
    return f"sensorpca-{secrets.token_hex(6)}"


class Connection:
    @classmethod
    def open(cls, settings: MqttSettings, session: str = "", will: Message | None = None) -> Self:
        """Connect. A non-empty `session` is the client id of a persistent session."""
        if settings.protocol != "3.1.1":
            try:
                return cls._open_with_will_fallback(settings, session, will, is_mqtt5=True)
            except ProtocolVersionError:
                if settings.protocol != "auto":
                    raise
        return cls._open_with_will_fallback(settings, session, will, is_mqtt5=False)

    @classmethod
    def _open_with_will_fallback(
        cls, settings: MqttSettings, session: str, will: Message | None, is_mqtt5: bool
    ) -> Self:
        """Connect with `will`, retrying without retain, with QoS 0, and finally without a will.

        The will is sent in CONNECT, before the broker's limits are known.
        """
        if will is None:
            return cls(settings, session, None, is_mqtt5)
        topic, payload, is_retained = will
        preferred_will, *fallback_wills = (
            _Will(topic, payload, qos, retain) for qos in (1, 0) for retain in (is_retained, False)
        )
        will_errors = (
            WillRejectedError
            if is_mqtt5 and settings.protocol == "auto"
            else (WillRejectedError, ConnectionClosedError)
        )
        try:
            return cls(settings, session, preferred_will, is_mqtt5)
        except will_errors as error:
            first_error = error
        for candidate in (*fallback_wills, None):
            with suppress(WillRejectedError, ConnectionClosedError):
                connection = cls(settings, session, candidate, is_mqtt5)
                break
        else:
            raise first_error
        # A broker that is starting up also closes the connection, so retry the preferred will.
        if isinstance(first_error, ConnectionClosedError):
            with suppress(BrokerError):
                fallback_connection = connection
                connection = cls(settings, session, preferred_will, is_mqtt5)
                fallback_connection.close(graceful=False)
        return connection

    def __init__(
        self, settings: MqttSettings, session: str, will: _Will | None, is_mqtt5: bool
    ) -> None:
        address = settings.parse_address()
        self.name = f"the broker at {address.host}:{address.port}"
        self.version = "5" if is_mqtt5 else "3.1.1"
        self.disconnect_reason: str | None = None
        self.session_present = False
        self.limits = BrokerLimits()
        self.in_flight: dict[int, SentPacket] = {}  # by packet id
        self._max_confirmed_bytes: Counter[str] = Counter()  # by topic
        self._confirmed: list[SentPacket] = []
        self._connack_code: ReasonCode | None = None
        self._will = will
        self._rejection: str | None = None
        self._pending_filters: dict[int | None, Sequence[str]] = {}  # filters by SUBSCRIBE id
        self._suback_codes: dict[str, ReasonCode] = {}
        self._client = client = BulkClient(
            CallbackAPIVersion.VERSION2,
            session or generate_client_id(),
            clean_session=None if is_mqtt5 else not session,
            protocol=paho.MQTTv5 if is_mqtt5 else paho.MQTTv311,
            reconnect_on_failure=False,
            transport="websockets" if address.websocket_path else "tcp",
        )
        client.on_connect = self._on_connect
        client.on_disconnect = self._on_disconnect
        client.on_subscribe = self._on_subscribe
        client.on_publish = self._on_publish
        client.on_unsubscribe = self._on_unsubscribe
        client.on_socket_open = self._on_socket_open
        client.username_pw_set(*settings.read_credentials())
        if address.uses_tls:
            client.tls_set_context(settings.tls.create_ssl_context())
        if address.websocket_path:
            client.ws_set_options(address.websocket_path)
        if will:
            client.will_set(*will)
        options: dict[str, Any] = {}
        if is_mqtt5:
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.ReceiveMaximum = _RECEIVE_MAXIMUM
            properties.SessionExpiryInterval = SESSION_EXPIRY_SECONDS if session else 0
            options = {"clean_start": not session, "properties": properties}
        self._connect(address.host, address.port, options)

    def _connect(self, host: str, port: int, options: dict[str, Any]) -> None:
        client = self._client
        log_lines: list[str] = []
        # TLS 1.3 rejects a client certificate after the handshake, which paho only logs.
        client.on_log = lambda _, __, ___, text: log_lines.append(text)
        try:
            client.connect(host, port, _KEEPALIVE_SECONDS, **options)
        except (OSError, paho.WebsocketConnectionError) as error:
            raise create_transport_error(self.name, error) from None
        self._wait_until(lambda: self._connack_code is not None)
        client.on_log = None
        if (reason_code := self._connack_code) is not None and not reason_code.is_failure:
            return
        self._socket.close()
        if alert := next((text for text in log_lines if "ALERT" in text), None):
            raise BrokerConfigError(
                f"{self.name} refuses the client certificate ({alert}); check mqtt.tls"
            )
        raise create_connack_error(
            self.name, self.version, reason_code, is_closed=bool(self.disconnect_reason)
        )

    def subscribe(self, filters: Sequence[str], obsolete_filters: Sequence[str] = ()) -> None:
        """Subscribe to `filters` with QoS 1, and unsubscribe from `obsolete_filters`."""
        if not self.limits.supports_wildcards and (
            wildcard_filters := [topic for topic in filters if {"+", "#"} & set(topic)]
        ):
            raise BrokerConfigError(
                f"{self.name} takes no wildcards, as in {wildcard_filters[0]}: list each topic"
            )
        for topic in obsolete_filters:
            self._client.unsubscribe(topic)
        for start in range(0, len(filters), _MAX_FILTERS_PER_PACKET):
            batch = filters[start : start + _MAX_FILTERS_PER_PACKET]
            _, packet_id = self._client.subscribe([(topic, 1) for topic in batch])
            self._pending_filters[packet_id] = batch

    @property
    def is_subscribed(self) -> bool:
        """Whether all SUBACKs have arrived, which may be after a backlog of messages.

        Raises BrokerConfigError if a subscription was rejected.
        """
        for topic, reason_code in self._suback_codes.items():
            if reason_code.is_failure:
                raise BrokerConfigError(
                    f"{self.name} refuses the subscription to {topic}: {reason_code}"
                )
        return bool(self._suback_codes) and not self._pending_filters

    def list_limitations(self) -> list[str]:
        """Return a warning for each delivery guarantee that this broker cannot support."""
        limitations = self.limits.list_limitations()
        qos0_filters = [
            topic for topic, reason_code in self._suback_codes.items() if not reason_code.value
        ]
        if self.limits.max_qos and qos0_filters:
            limitations.append(
                f"grants only QoS 0 for {', '.join(qos0_filters)}, so its messages can be lost"
            )
        return [f"{self.name} {text}" for text in limitations]

    @property
    def is_possible_takeover(self) -> bool:
        """Whether the disconnect is consistent with another client connecting under the same id.

        Only some MQTT 5 brokers report a takeover. The others close the socket between two packets.
        """
        return self.disconnect_reason == TAKEN_OVER or (
            self.disconnect_reason == CLOSED
            and not self._client.has_partial_packet
            and not self.size_probe
        )

    def poll_and_buffer(self, timeout: float) -> None:
        """Keep the connection alive, and buffer incoming messages for `receive_messages`."""
        if self._client.inbox_bytes < _MAX_INBOX_BYTES:
            self._poll_socket(timeout)
        else:
            time.sleep(timeout)
            self._client.loop_misc()

    def receive_messages(self, timeout: float) -> list[Message]:
        """Do network I/O for up to `timeout` seconds, and return the messages received.

        Call `acknowledge_messages` once they are stored durably.
        """
        client = self._client
        self._poll_socket(0 if client.inbox else timeout)
        messages = client.inbox
        client.inbox = []
        client.inbox_bytes = 0
        return messages

    def acknowledge_messages(self) -> None:
        self._client.acknowledge_messages()

    @property
    def size_probe(self) -> SentPacket | None:
        """The packet in flight, if it is larger than any confirmed on its topic.

        No other packet is sent with it, so that a disconnect can be attributed to its size.
        """
        oldest = next(iter(self.in_flight.values()), None)
        return oldest if oldest and oldest.size > self._max_confirmed_bytes[oldest.topic] else None

    def can_publish(self, message: Message) -> bool:
        topic, _, _ = message
        return not self.in_flight or (
            len(self.in_flight) < self.limits.max_in_flight
            and estimate_packet_size(message) <= self._max_confirmed_bytes[topic]
            and not self.size_probe
        )

    def publish(self, message: Message, token: int = 0) -> None:
        topic, payload, retain = message
        retain = retain and self.limits.supports_retain
        packet_id = self._client.publish(topic, payload, self.limits.max_qos, retain).mid
        if not self.limits.max_qos:
            # QoS 0 has no PUBACK. The UNSUBACK of a no-op UNSUBSCRIBE sent next confirms delivery.
            packet_id = self._client.unsubscribe(topic)[1] or packet_id
        self.in_flight[packet_id] = SentPacket(token, topic, estimate_packet_size(message), retain)

    def enqueue_in_session(self, topic: str, payload: bytes) -> None:
        """Leave an unacknowledged message for the next client that connects to this session."""
        self._client.subscribe(topic, 1)
        self.publish((topic, payload, False))
        self._wait_until(lambda: not self.in_flight)

    def pop_confirmed_packets(self) -> list[SentPacket]:
        """Return the packets that the broker has confirmed since the last call."""
        confirmed, self._confirmed = self._confirmed, []
        return confirmed

    def pop_rejection(self) -> str | None:
        """Return and clear the error message of the latest rejected PUBLISH, if any."""
        rejection, self._rejection = self._rejection, None
        return rejection

    def close(self, graceful: bool = True) -> None:
        """If `graceful`, send DISCONNECT first. Otherwise the broker publishes the will."""
        if graceful and not self.disconnect_reason:
            self._client.disconnect()
            self._wait_until(lambda: False)
        self._socket.close()

    def _wait_until(self, predicate: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _RESPONSE_TIMEOUT_SECONDS
        while not predicate() and not self.disconnect_reason and time.monotonic() < deadline:
            self._client.inbox_bytes = 0
            self._poll_socket(0.1)

    def _poll_socket(self, timeout: float) -> None:
        client = self._client
        if self.disconnect_reason:
            return
        if not client.read_socket() and client.socket() is not None:
            # Wait only after an empty read, since `select` cannot see data buffered by TLS.
            writers = [self._socket] if client.want_write() else []
            select.select([self._socket], writers, [], timeout)
        while (
            client.inbox_bytes < _MAX_INBOX_BYTES
            and client.socket() is not None
            and client.read_socket()
        ):
            pass
        if client.want_write():
            client.loop_write()
        client.loop_misc()
        if client.socket() is None:
            self.disconnect_reason = self.disconnect_reason or CLOSED

    def _on_socket_open(self, _: Any, __: Any, opened_socket: Any) -> None:
        self._socket: socket.socket = opened_socket
        # Use a duplicate descriptor, since the WebSocket wrapper has no `setsockopt`.
        with socket.fromfd(opened_socket.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
            duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _on_connect(
        self, _: Any, __: Any, flags: Any, reason_code: ReasonCode, properties: Any
    ) -> None:
        self._connack_code = reason_code
        self.session_present = flags.session_present
        self.limits = BrokerLimits.from_connack(properties, supports_will=self._will is not None)
        # MQTT 3.1.1 reports no limits, so infer them from the will that was accepted.
        if self._will and self.version != "5":
            self.limits.max_qos = self._will.qos
            self.limits.supports_retain = self._will.retain

    def _on_disconnect(self, _: Any, __: Any, ___: Any, reason: ReasonCode, ____: Any) -> None:
        self.disconnect_reason = self.disconnect_reason or (
            CLOSED if reason == "Unspecified error" else str(reason).lower()
        )

    def _on_subscribe(
        self, _: Any, __: Any, packet_id: int, reason_codes: list[ReasonCode], ___: Any
    ) -> None:
        self._suback_codes.update(
            zip(self._pending_filters.pop(packet_id, ()), reason_codes, strict=False)
        )

    def _on_unsubscribe(self, _: Any, __: Any, packet_id: int, ___: Any, ____: Any) -> None:
        self._confirm_packet(packet_id)

    def _on_publish(
        self, _: Any, __: Any, packet_id: int, reason_code: ReasonCode, ___: Any
    ) -> None:
        if not self.limits.max_qos:
            return
        self._confirm_packet(packet_id)
        if reason_code.is_failure:
            self._rejection = f"{self.name} rejects what is published: {reason_code}"

    def _confirm_packet(self, packet_id: int) -> None:
        if packet := self.in_flight.pop(packet_id, None):
            self._confirmed.append(packet)
            max_bytes = self._max_confirmed_bytes
            max_bytes[packet.topic] = max(max_bytes[packet.topic], packet.size)
