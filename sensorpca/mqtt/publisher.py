"""Publishing of recorded or simulated readings at a given speed."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import msgspec
import numpy as np

from sensorpca.mqtt.connection import Connection
from sensorpca.mqtt.errors import BrokerError
from sensorpca.mqtt.limits import SAFE_PACKET_BYTES, estimate_packet_size
from sensorpca.mqtt.settings import MqttSettings
from sensorpca.stream.readings import Readings
from sensorpca.stream.records import format_iso_time
from sensorpca.util.channels import is_valid_name
from sensorpca.util.errors import UserError

# The send time (epoch milliseconds on the clock of the data) and an encoded JSON object.
TimedPayload = tuple[int, bytes]

# Brokers limit their queues by message count, so a backlog is sent as a few long JSON arrays.
_MAX_MESSAGE_BYTES = 100_000
_MAX_VECTOR_VALUES = 1000


def iter_vector_payloads(readings: Readings) -> Iterator[TimedPayload]:
    """Encode `readings` as vector payloads: one per timestamp and `_MAX_VECTOR_VALUES` values."""
    names = np.array(readings.channels, dtype=object)[readings.columns].tolist()
    values = readings.values.tolist()
    row_starts = np.flatnonzero(np.diff(readings.times, prepend=-1)).tolist()
    for row_start, row_end in pairwise([*row_starts, len(values)]):
        timestamp = int(readings.times[row_start])
        for start in range(row_start, row_end, _MAX_VECTOR_VALUES):
            chunk = slice(start, min(start + _MAX_VECTOR_VALUES, row_end))
            vector = dict(zip(names[chunk], values[chunk], strict=True))
            payload = msgspec.json.encode(
                {"time": format_iso_time(timestamp, "UTC"), "values": vector}
            )
            yield timestamp, payload


def publish_payloads(
    items: Iterable[TimedPayload], settings: MqttSettings, topic: str | None, speed: float
) -> int:
    """Publish `items` at `speed` times real time (0: no delay). Returns the message count."""
    topic = topic or settings.filters[0].replace("#", "log").replace("+", "log")
    if not is_valid_name(topic) or {"+", "#"} & set(topic):
        raise UserError(f"cannot publish to the topic {topic!r}")
    publisher = _BatchPublisher(settings, topic)
    start_time = time.monotonic()
    first_send_time = None
    batches = _iter_batches(items, speed > 0, lambda: publisher.max_payload_bytes)
    try:
        for send_time, payloads in batches:
            first_send_time = send_time if first_send_time is None else first_send_time
            offset_seconds = (send_time - first_send_time) / 1000
            while speed and (delay := start_time + offset_seconds / speed - time.monotonic()) > 0:
                publisher.poll_connection(min(delay, 1))
            publisher.send_batch(payloads)
        while publisher.connection.in_flight:
            publisher.poll_connection(1)
    finally:
        publisher.connection.close()
    return publisher.sent_count


class _BatchPublisher:
    """Publishes arrays of JSON objects to one topic, within the broker's packet limit."""

    def __init__(self, settings: MqttSettings, topic: str) -> None:
        self._settings = settings
        self._topic = topic
        self.connection = Connection.open(settings)
        self.sent_count = 0
        broker_limit = self.connection.limits.max_packet_bytes - estimate_packet_size(
            (topic, b"", False)
        )
        self.max_payload_bytes = min(broker_limit, _MAX_MESSAGE_BYTES)

    def send_batch(self, payloads: list[bytes]) -> None:
        json_array = b"[%b]" % b",".join(payloads)
        message = self._topic, json_array, False
        if len(json_array) > self.max_payload_bytes:
            for half in _split_batch(payloads, self.connection.name):
                self.send_batch(half)
            return
        while not self.connection.can_publish(message):
            self.poll_connection(1)
        self.connection.publish(message)
        while self.connection.size_probe and not self.connection.disconnect_reason:
            self.connection.receive_messages(1)
        if not self.connection.size_probe:
            self.sent_count += 1
            self._check_connection()
        elif estimate_packet_size(message) <= SAFE_PACKET_BYTES:
            raise BrokerError(
                f"{self.connection.name} hangs up on what is published to {self._topic};"
                " check its access list, and that it allows QoS 1"
            )
        else:  # a broker that reports no limit disconnects on an oversized packet
            self.connection.close()
            self.connection = Connection.open(self._settings)
            self.max_payload_bytes = len(json_array) * 2 // 3
            self.send_batch(payloads)

    def poll_connection(self, timeout: float) -> None:
        self.connection.receive_messages(timeout)
        self._check_connection()

    def _check_connection(self) -> None:
        connection = self.connection
        connection.pop_confirmed_packets()
        if rejection := connection.pop_rejection():
            raise BrokerError(rejection)
        if connection.disconnect_reason:
            raise BrokerError(
                f"lost {connection.name} ({connection.disconnect_reason})"
                f" after {self.sent_count} messages"
            )


def _split_batch(payloads: list[bytes], broker_name: str) -> list[list[bytes]]:
    """Split `payloads` into two batches. A single vector is split by its values."""
    if middle := len(payloads) // 2:
        return [payloads[:middle], payloads[middle:]]
    vector = msgspec.json.decode(payloads[0])
    values = list(vector.get("values", {}).items())
    if not (middle := len(values) // 2):
        raise BrokerError(
            f"{broker_name} takes no packet that holds a reading of {len(payloads[0])} bytes"
        )
    halves = values[:middle], values[middle:]
    return [[msgspec.json.encode(vector | {"values": dict(half)})] for half in halves]


def _iter_batches(
    items: Iterable[TimedPayload], is_paced: bool, get_max_bytes: Callable[[], int]
) -> Iterator[tuple[int, list[bytes]]]:
    """Yield (send time, payloads) within the size limit. If `is_paced`, a batch has one time."""
    payloads: list[bytes] = []
    size = 0
    batch_time = 0
    max_bytes = get_max_bytes() - 2  # less the brackets
    for send_time, payload in items:
        if payloads and (size + len(payload) > max_bytes or (is_paced and send_time != batch_time)):
            yield batch_time, payloads
            payloads = []
            size = 0
            max_bytes = get_max_bytes() - 2
        payloads.append(payload)
        size += len(payload) + 1
        batch_time = send_time
    if payloads:
        yield batch_time, payloads
