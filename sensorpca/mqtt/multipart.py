"""Splitting of a JSON message that exceeds the broker's packet limit. See docs/outputs.md."""

import hashlib
from collections.abc import Iterator
from itertools import pairwise

import msgspec

from sensorpca.mqtt.limits import estimate_packet_size
from sensorpca.stream.readings import Message

_ID_DIGITS = 16
_MAX_PART_NUMBER = 9_999_999  # a placeholder that reserves digits for the part number
_MIN_TEXT_BYTES = 8  # enough for any one escaped character


def format_part_topic(topic: str, part_number: int) -> str:
    return f"{topic}/part/{part_number}"


class MultipartMessage:
    """Yields the parts, and then the index message that replaces the original on its topic."""

    def __init__(self, message: Message, max_packet_bytes: int) -> None:
        """Each part's packet fits `max_packet_bytes`, unless that is too small for any text."""
        self._topic, self._payload, self._retain = message
        self._id = hashlib.sha256(self._payload).hexdigest()[:_ID_DIGITS]
        max_text_bytes = max_packet_bytes - estimate_packet_size(
            self._build_part(_MAX_PART_NUMBER, _MAX_PART_NUMBER, b"")
        )
        self._offsets = _find_split_offsets(self._payload, max(max_text_bytes, _MIN_TEXT_BYTES))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[Message]:
        for part_number, (start, end) in enumerate(pairwise(self._offsets), 1):
            yield self._build_part(part_number, len(self), self._payload[start:end])
        yield self._topic, msgspec.json.encode({"id": self._id, "parts": len(self)}), self._retain

    def _build_part(self, part_number: int, part_count: int, text: bytes) -> Message:
        record = {"id": self._id, "part": part_number, "parts": part_count, "text": text.decode()}
        return (
            format_part_topic(self._topic, part_number),
            msgspec.json.encode(record),
            self._retain,
        )


def _find_split_offsets(payload: bytes, max_bytes: int) -> list[int]:
    """Return offsets that split compact JSON into pieces of at most `max_bytes` once escaped."""
    offsets = [0]
    while (start := offsets[-1]) < len(payload):
        end = min(start + max_bytes, len(payload))
        escape_count = payload.count(b'"', start, end) + payload.count(b"\\", start, end)
        end = min(end, start + max(max_bytes - escape_count, max_bytes // 2))
        while end < len(payload) and payload[end] & 0xC0 == 0x80:  # inside a UTF-8 character
            end -= 1
        offsets.append(end)
    return offsets
