"""Logs of messages: JSON lines, and what `mosquitto_sub` writes with `-F %j` or `-v`."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec
import numpy as np

from sensorpca.formats.errors import LayoutError
from sensorpca.formats.layouts import Layout
from sensorpca.formats.mappings import PayloadMapping
from sensorpca.formats.measures import parse_channel_name
from sensorpca.formats.messages.mapping_inference import infer_mapping
from sensorpca.formats.messages.payloads import MAX_PAYLOAD_BYTES, PayloadDecoder
from sensorpca.formats.messages.subscriptions import MessageDecoder, Subscription
from sensorpca.formats.times import TimeParser
from sensorpca.logs.duplicates.summation import create_row_ids
from sensorpca.logs.read_report import EXCLUDED_CHANNEL, Batch, ReadReport
from sensorpca.stream.readings import DEFAULT_CONVENTION, Convention, Reading
from sensorpca.util.arrays import IntArray

# A topic may have spaces, so the payload is taken to be JSON or else the last word.
_VERBOSE_LINE_PATTERN = re.compile(r'([^\s{}\[\]"].*?) ([{\["].*|\S*) *')
_READINGS_PER_BATCH = 1 << 17
_SAMPLE_LINE_COUNT = 5000

# Mosquitto does not escape control characters.
_decode_leniently = json.JSONDecoder(strict=False).decode

CapturedMessage = tuple[str, str, int | None, bool]  # topic, payload, arrival time, retain flag


def is_json_capture(head: str) -> bool:
    return bool(re.search(r'(?m)^ *\{(?=.*"topic" *:).*"payload(len)?" *:', head))


class MessageReader:
    """Decodes the message files of one log into batches."""

    def __init__(
        self,
        subscriptions: Sequence[Subscription],
        timezone: str,
        report: ReadReport,
        layout: Layout,
    ):
        self.payload_decoder = PayloadDecoder(timezone, layout.payload, "layout.payload")
        self._layout = layout
        self._decoder = MessageDecoder(subscriptions or [Subscription("#")], timezone)
        self._arrival_time_reader = TimeParser(timezone)
        self._report = report

    def read_json_lines(self, chunks: Iterable[str]) -> Iterator[Batch]:
        report = self._report
        for chunk in chunks:
            readings = []
            # An indented document is one message, and so must fit one chunk.
            is_document = not report.line_number and re.match(r"\s*(\[|\[?\{) *\n", chunk)
            lines = [chunk] if is_document else chunk.removesuffix("\n").split("\n")
            for line in lines:
                report.line_number += 1
                if line.strip():
                    decoded, errors = self.payload_decoder.decode_payload(line.encode())
                    readings += decoded
                    if errors:
                        report.record_invalid(
                            len(errors), "an invalid message", report.format_location(), errors[0]
                        )
            if not (readings or report.channel_names or self._layout.payload):
                self._check_needs_mapping(lines)
            if prefix := report.detector_prefix:
                readings = [
                    (time, parse_channel_name(f"{prefix}_{name}") or name, value)
                    for time, name, value in readings
                ]
            if (mapping := self._layout.payload) and (mapping.stamp or mapping.cumulative):
                convention = Convention.from_settings(mapping.stamp, mapping.cumulative)
                report.conventions |= {channel: convention for _, channel, _ in readings}
            yield from self._iter_batches(readings, has_row_ids=self._layout.duplicates == "sum")

    def _check_needs_mapping(self, lines: list[str]) -> None:
        """Raises LayoutError with an inferred `layout.payload`, if that gives readings."""
        lines = [line for line in lines[:_SAMPLE_LINE_COUNT] if len(line) <= MAX_PAYLOAD_BYTES]
        documents = []
        for line in lines:
            with suppress(ValueError, RecursionError):
                documents.append(_decode_leniently(line.strip()))
        try:
            mapping = msgspec.convert(keys := infer_mapping(documents), PayloadMapping)
        except msgspec.ValidationError:
            return
        decoder = PayloadDecoder(self._arrival_time_reader.zone.key, mapping)
        if keys and any(decoder.decode_payload(line.encode())[0] for line in lines):
            self._report.line_number = 0
            raise LayoutError("the JSON fields need a mapping", {"payload": keys})

    def read_capture(self, chunks: Iterable[str], is_json: bool) -> Iterator[Batch]:
        """Decode the output of `mosquitto_sub`: `-F %j` if `is_json`, else `-v`."""
        report = self._report
        lines = (line for chunk in chunks for line in chunk.removesuffix("\n").split("\n"))
        readings: list[Reading] = []
        parse_capture = self._parse_json_capture if is_json else self._parse_verbose_capture
        for topic, text, arrival, is_retained in parse_capture(lines):
            payload = text.encode(errors="surrogatepass")
            decoded, errors, area, convention = self._decoder.decode_message(
                topic, payload, arrival
            )
            if is_retained:  # the broker resends these at each subscription, at any age
                report.counts.excluded += len(decoded) + len(errors)
                continue
            if errors:
                cause = "a message that mqtt.subscribe does not describe"
                report.record_invalid(len(errors), cause, report.format_location(), errors[0])
            if area:
                report.areas |= {channel: area for _, channel, _ in decoded}
            if convention != DEFAULT_CONVENTION:
                report.conventions |= {channel: convention for _, channel, _ in decoded}
            readings += decoded
            if len(readings) >= _READINGS_PER_BATCH:
                yield from self._iter_batches(readings)
                readings = []
        yield from self._iter_batches(readings)

    def _parse_json_capture(self, lines: Iterable[str]) -> Iterator[CapturedMessage]:
        report = self._report
        for report.line_number, line in enumerate(lines, 1):
            try:
                record = _decode_leniently(line)
                payload = record.get("payload")
                if not isinstance(payload, str | None):  # -F %J
                    payload = json.dumps(payload)
                # Mosquitto 2.0.11 puts a Z between local time and its offset.
                arrival = self._arrival_time_reader.parse_time(
                    re.sub("Z(?=[+-])", "", str(record.get("tst")))
                )
                yield str(record["topic"]), payload or "", arrival, record.get("retain") in (1, "1")
            except ValueError, KeyError, AttributeError, RecursionError:
                if line.strip():
                    report.record_invalid(
                        1, "not a line of mosquitto_sub -F %j", report.format_location(), line
                    )

    def _parse_verbose_capture(self, lines: Iterable[str]) -> Iterator[CapturedMessage]:
        topic = ""
        payload_lines: list[str] = []
        for line_number, line in enumerate(lines, 1):
            if match := _VERBOSE_LINE_PATTERN.fullmatch(line):
                if topic:
                    yield topic, "\n".join(payload_lines), None, False
                self._report.line_number = line_number
                topic = match[1]
                payload_lines = [match[2]]
            else:
                payload_lines.append(line)
        if topic:
            yield topic, "\n".join(payload_lines), None, False

    def _iter_batches(self, readings: list[Reading], has_row_ids: bool = False) -> Iterator[Batch]:
        """Yield one batch with the selected channels' readings, or none if `readings` is empty."""
        if readings:
            times, names, values = zip(*readings, strict=True)
            channels = np.array([self._report.register_channel(name) for name in names])
            is_selected = channels != EXCLUDED_CHANNEL
            self._report.counts.excluded += int(np.count_nonzero(~is_selected))
            row_ids = _assign_row_ids(readings) if has_row_ids else None
            yield Batch(np.array(times), channels, np.array(values), row_ids)[is_selected]


def _assign_row_ids(readings: list[Reading]) -> IntArray:
    """The nth readings of all channels at one time share an id, like a row's count and speed."""
    counts: Counter[tuple[int, str]] = Counter()
    occurrences = []
    for time, channel, _ in readings:
        occurrences.append(counts[time, channel])
        counts[time, channel] += 1
    return create_row_ids(len(readings))[occurrences]
