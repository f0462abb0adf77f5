"""Publishes the outbox and the status, in packets within the broker's size limit."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Iterator

import msgspec

from sensorpca.mqtt.connection import TAKEN_OVER, TOO_LARGE, Connection
from sensorpca.mqtt.limits import (
    MAX_IN_FLIGHT,
    MAX_PACKET_BYTES,
    SAFE_PACKET_BYTES,
    estimate_packet_size,
)
from sensorpca.mqtt.multipart import MultipartMessage, format_part_topic
from sensorpca.store.database import Database
from sensorpca.store.journal import Outbox
from sensorpca.stream.readings import Message

log = logging.getLogger(__name__)

_STATUS_TOKEN = 0  # outbox ids, the other tokens, start at 1
_MAX_PART_BYTES = 1 << 20
_MAX_DISCONNECTS = 3  # on one packet, before it is considered the cause
_INFERRED_LIMIT_TTL_SECONDS = 86_400  # inferred limits expire, in case the broker's were raised


class OutboxPublisher:
    def __init__(self, database: Database) -> None:
        self.pending_status: Message | None = None  # sent first; a newer one replaces it
        self._database = database
        self._outbox = Outbox(database)
        self._current_id = 0  # the last message read from the outbox
        self._prefetched: deque[tuple[int, Message]] = deque()  # read in one query
        self._packets: Iterator[Message] = iter(())
        self._next_packet: Message | None = None
        # Limits inferred from disconnects, for a broker that does not advertise them.
        self._disconnect_counts: Counter[str] = Counter()  # by topic
        self._max_packet_size = MAX_PACKET_BYTES
        self._supports_retain = True
        self._inference_time = -math.inf

    @property
    def has_backlog(self) -> bool:
        return self._next_packet is not None or self._outbox.get_last_id() > self._current_id

    def publish_pending(self, connection: Connection) -> None:
        self._remove_confirmed(connection)
        if time.monotonic() - self._inference_time > _INFERRED_LIMIT_TTL_SECONDS:
            self._max_packet_size = MAX_PACKET_BYTES
            self._supports_retain = True
        max_size = min(connection.limits.max_packet_bytes, self._max_packet_size)
        if self.pending_status:
            if not connection.can_publish(status := _shorten_status(self.pending_status, max_size)):
                return
            self._publish_packet(connection, status, _STATUS_TOKEN)
            self.pending_status = None
        while (packet := self._peek_packet(max_size)) and connection.can_publish(packet):
            self._publish_packet(connection, packet, self._current_id)
            self._next_packet = next(self._packets, None)

    def handle_disconnect(self, connection: Connection) -> str | None:
        """Rewind to the oldest unconfirmed message, and infer limits from repeated disconnects.

        Returns a description of the problem if no smaller or unretained packet can avoid it.
        """
        self._remove_confirmed(connection)
        self.pending_status = None
        self._current_id = 0
        self._next_packet = None
        self._prefetched.clear()
        if not (packet := connection.size_probe) or connection.disconnect_reason == TAKEN_OVER:
            return None
        self._disconnect_counts[packet.topic] += (
            _MAX_DISCONNECTS if connection.disconnect_reason == TOO_LARGE else 1
        )
        if self._disconnect_counts[packet.topic] < _MAX_DISCONNECTS:
            return None
        self._inference_time = time.monotonic()
        if packet.size > SAFE_PACKET_BYTES:
            self._max_packet_size = packet.size - 1
            log.warning(
                "The broker does not take %d bytes for %s, so it gets less at a time from now on",
                packet.size,
                packet.topic,
            )
            return None
        self._max_packet_size = MAX_PACKET_BYTES
        self._supports_retain = not packet.retain
        if packet.retain:
            log.warning("The broker hangs up on retained messages; trying without retain")
            return None
        return (
            f"{connection.name} hangs up on what is published to {packet.topic};"
            " check its access list, and that it allows QoS 1"
        )

    def _remove_confirmed(self, connection: Connection) -> None:
        """Remove the outbox messages whose packets have all been confirmed."""
        if confirmed := connection.pop_confirmed_packets():
            pending_tokens = {sent.token for sent in connection.in_flight.values()}
            pending_tokens.add(self._current_id if self._next_packet else _STATUS_TOKEN)
            for sent in confirmed:
                del self._disconnect_counts[sent.topic]
                if sent.token not in pending_tokens:
                    self._outbox.remove(sent.token)
        if rejection := connection.pop_rejection():
            log.warning("Results are being lost: %s", rejection)

    def _peek_packet(self, max_size: int) -> Message | None:
        if self._next_packet is None:
            if not self._prefetched:
                self._prefetched.extend(self._outbox.iter_after(self._current_id, MAX_IN_FLIGHT))
            if self._prefetched:
                self._current_id, message = self._prefetched.popleft()
                self._packets = self._iter_packets(message, max_size)
                self._next_packet = next(self._packets)
        return self._next_packet

    def _iter_packets(self, message: Message, max_size: int) -> Iterator[Message]:
        """Yield `message`, split into parts if its packet exceeds `max_size` bytes."""
        topic, _, retain = message
        # Use half of `max_size`, since an inferred limit is only an upper bound.
        part_size = min(max(max_size // 2, min(max_size, SAFE_PACKET_BYTES)), _MAX_PART_BYTES)
        parts = (
            MultipartMessage(message, part_size) if estimate_packet_size(message) > max_size else ()
        )
        key = f"retained parts of {topic}"
        retained_part_count = self._database.get(key, 0) if retain else 0
        for part_number, packet in enumerate(parts or [message], 1):
            # Update the count per part: if a part is too large, no later one is sent.
            if retain and retained_part_count < part_number <= len(parts):
                self._database.put(key, part_number)
            yield packet
        if retained_part_count > len(parts):
            for part_number in range(len(parts) + 1, retained_part_count + 1):
                yield format_part_topic(topic, part_number), b"", True  # clears the retained part
            self._database.put(key, len(parts))

    def _publish_packet(self, connection: Connection, packet: Message, token: int) -> None:
        topic, payload, retain = packet
        connection.publish((topic, payload, retain and self._supports_retain), token)


def _shorten_status(status: Message, max_size: int) -> Message:
    """Fit `status` into `max_size` bytes: replace lists by their lengths, or omit the areas."""
    if estimate_packet_size(status) <= max_size:
        return status
    topic, payload, _ = status
    record = msgspec.json.decode(payload) | {"shortened": True}
    for area in record["areas"].values():
        for key in [key for key, value in area.items() if isinstance(value, list)]:
            area[f"{key}_count"] = len(area.pop(key))
    if estimate_packet_size(shortened := (topic, msgspec.json.encode(record), True)) <= max_size:
        return shortened
    del record["areas"]
    return topic, msgspec.json.encode(record), True
