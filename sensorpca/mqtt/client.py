"""A paho client that parses incoming PUBLISH packets in bulk.

paho makes three or more system calls and builds an object per message, which costs several times as
much as all other processing of a reading. So PUBLISH packets are parsed here from large reads, and
every other packet is forwarded to paho. This depends on the private `_sock_recv` and
`_packet_queue`, so paho is pinned to one minor version.
"""

from typing import Any

from paho.mqtt import client as paho

from sensorpca.formats.messages.payloads import MAX_PAYLOAD_BYTES
from sensorpca.stream.readings import Message

_READ_BYTES = 1 << 18
_MAX_HEADER_BYTES = 1 << 20  # topic and properties


class BulkClient(paho.Client):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.inbox: list[Message] = []
        self.inbox_bytes = 0
        self._puback_ids: list[bytes] = []
        self._pubrec_ids: list[bytes] = []  # QoS 2; paho answers the PUBREL that follows
        self._read_buffer = bytearray()
        self._paho_buffer = bytearray()
        self._required_bytes = 0  # buffer size at which parsing can continue
        self._bytes_to_skip = 0  # the remainder of an oversized packet
        self._is_closed = False

    @property
    def has_partial_packet(self) -> bool:
        return bool(self._read_buffer or self._bytes_to_skip)

    def read_socket(self) -> bool:
        """Read the socket once. Returns False if it has no data or is closed."""
        try:
            data = super()._sock_recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except OSError as error:
            self._easy_log(paho.MQTT_LOG_ERR, "%s", error)
            data = b""
        self._is_closed = not data
        skipped_bytes = min(self._bytes_to_skip, len(data))
        self._bytes_to_skip -= skipped_bytes
        self._read_buffer += data[skipped_bytes:]
        self.inbox_bytes += len(data) - skipped_bytes
        if len(self._read_buffer) >= self._required_bytes:
            self._parse_packets()
        while (self._paho_buffer or self._is_closed) and self.socket() is not None:
            self.loop_read()
        return self.socket() is not None

    def acknowledge_messages(self) -> None:
        """Acknowledge all messages read so far, in arrival order, with one write per QoS level."""
        for packet_type, packet_ids in (
            (paho.PUBACK, self._puback_ids),
            (paho.PUBREC, self._pubrec_ids),
        ):
            if packet_ids and self.socket() is not None:
                header = bytes((packet_type, 2))
                self._packet_queue(packet_type, header + header.join(packet_ids), 0, 1)
            packet_ids.clear()

    def _sock_recv(self, bufsize: int) -> bytes:
        """Serve paho's reads from `_paho_buffer` instead of the socket."""
        if not (self._paho_buffer or self._is_closed):
            raise BlockingIOError
        data = bytes(self._paho_buffer[:bufsize])
        del self._paho_buffer[:bufsize]
        return data

    def _parse_packets(self) -> None:
        """Consume `_read_buffer`: PUBLISH packets go to `inbox`, all others to `_paho_buffer`.

        A payload over `MAX_PAYLOAD_BYTES` is replaced by a placeholder, and the part of it that has
        not arrived yet is discarded on later reads.
        """
        data = bytes(self._read_buffer)
        size = len(data)
        start = 0
        has_properties = self.protocol == paho.MQTTv5
        append_message = self.inbox.append
        append_puback_id = self._puback_ids.append
        self._required_bytes = 0
        try:
            while start < size:
                header = data[start]
                length = data[start + 1]
                offset = start + 2
                if length > 127:
                    length, offset = _decode_varint(data, start + 1)
                end = offset + length
                if end > size and size - offset < min(
                    length, MAX_PAYLOAD_BYTES + _MAX_HEADER_BYTES
                ):
                    self._required_bytes = (
                        min(end, offset + MAX_PAYLOAD_BYTES + _MAX_HEADER_BYTES) - start
                    )
                    break
                if header & 0xF0 != 0x30:  # not PUBLISH
                    self._paho_buffer += data[start:end]
                else:
                    topic_end = offset + 2 + (data[offset] << 8 | data[offset + 1])
                    topic = data[offset + 2 : topic_end].decode(errors="replace")
                    offset = topic_end
                    if header & 2:  # QoS 1
                        append_puback_id(data[offset : offset + 2])
                        offset += 2
                    elif header & 4:  # QoS 2
                        self._pubrec_ids.append(data[offset : offset + 2])
                        offset += 2
                    if has_properties:
                        offset = sum(_decode_varint(data, offset)) if data[offset] else offset + 1
                    is_within_limit = end - offset <= MAX_PAYLOAD_BYTES
                    payload = (
                        data[offset:end]
                        if is_within_limit
                        else b"(%d bytes, too large)" % (end - offset)
                    )
                    append_message((topic, payload, header & 1 == 1))
                start = end
        except IndexError:
            # An incomplete fixed header has at most 5 bytes. Anything longer is a malformed packet.
            self._is_closed |= size - start > 5
        self._bytes_to_skip += max(start - size, 0)
        del self._read_buffer[:start]


def _decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Decode an MQTT variable byte integer (1 to 4 bytes). Returns (value, end offset)."""
    value = 0
    for shift in (0, 7, 14, 21):
        value |= (data[offset] & 127) << shift
        offset += 1
        if data[offset - 1] < 128:
            break
    return value, offset
