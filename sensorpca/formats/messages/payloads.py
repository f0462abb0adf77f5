"""Decodes message payloads, and the lines of JSON logs, into readings."""

import json
from collections.abc import Collection
from functools import lru_cache
from reprlib import repr as short_repr
from typing import Any

import msgspec

from sensorpca.formats.mappings import ARRIVAL_TIME, PayloadMapping, get_field
from sensorpca.formats.measures import (
    KNOWN_MEASURES,
    NULL_MARKERS,
    UNIT_FACTORS,
    parse_channel_name,
)
from sensorpca.formats.times import TimeParser, convert_epoch_time
from sensorpca.stream.readings import MAX_MAGNITUDE, Convention, Reading
from sensorpca.util.channels import MAX_NAME_LENGTH, split_channel

MAX_PAYLOAD_BYTES = 16 << 20
# Each parsed value takes 30 to 250 bytes, however short its text. A maximum-size payload of the
# shortest real messages stays below both limits.
MAX_CONTAINERS = 500_000
MAX_VALUES = 1_500_000
MAX_NEW_NAMES = 100_000  # uncached channel or field names per payload

_decode_json = msgspec.json.Decoder().decode
# JSON has null for an absent value, so NaN is a failed measurement.
_JSON_NULL_MARKERS = NULL_MARKERS - {"nan"}
_TIME_KEYS = ("time", "timestamp", "ts")
_MAX_CACHED_PAYLOAD_BYTES = 2000  # the key roles of larger payloads are not cached
_MAX_CACHED_CHANNELS = 1 << 17
_MAX_DISTINCT_FAILURES = 10_000  # per payload; further failures reuse the last object


class _TooManyNamesError(Exception):
    pass


class DecodeFailure(str):
    """The reason why a reading is invalid."""

    channel: str | None = None
    is_data_loss = True  # False if the sender only signals that there was nothing to measure


def _append_failure(
    failures: list[DecodeFailure],
    reason: str,
    channel: str | None = None,
    is_missing_code: bool = False,
) -> None:
    failure = DecodeFailure(reason) if len(failures) < _MAX_DISTINCT_FAILURES else failures[-1]
    failure.channel = channel
    # Without a vehicle there is no speed.
    failure.is_data_loss = not (is_missing_code and split_channel(channel or "")[1] == "speed")
    failures.append(failure)


class _KeyRoles(msgspec.Struct, frozen=True):
    """A message's original key for each role, or None if the message has no such key."""

    time: str | None
    detector: str | None
    measure: str | None
    value: str | None
    values: str | None
    other_keys: tuple[str, ...]


def _find_roles(keys: tuple[str, ...]) -> _KeyRoles:
    original_keys = {key.strip().lower(): key for key in keys}
    time_keys = [original_keys.pop(name) for name in _TIME_KEYS if name in original_keys]
    detector = original_keys.pop("detector", None)
    values = original_keys.pop("values", None)
    measure = original_keys.get("measure")
    value = original_keys.get("value")
    return _KeyRoles(
        next(iter(time_keys), None), detector, measure, value, values, (*original_keys.values(),)
    )


_find_roles_cached = lru_cache(maxsize=256)(_find_roles)


class PayloadDecoder:
    """Decodes flat messages, whole vectors, bare numbers and lists, or what a mapping describes.

    >>> payload = b'{"time": 60, "detector": 7, "count": 12, "speed": "?"}'
    >>> PayloadDecoder("UTC").decode_payload(payload)
    ([(60000, '7.count', 12.0)], ["'speed' is not a number: '?'"])
    """

    def __init__(
        self, timezone: str, mapping: PayloadMapping | None = None, config_key: str = "payload"
    ) -> None:
        """`config_key` is the name of `mapping` in the config, for error messages."""
        self._config_key = config_key
        self._is_mapped = mapping is not None
        self._mapping = mapping = mapping or PayloadMapping()
        self.time_parser = TimeParser(mapping.timezone or timezone, mapping.time_format)
        self.time_parser.set_end_timestamps(
            Convention.from_settings(mapping.stamp, mapping.cumulative).has_end_timestamps
        )
        self._selected_measures = mapping.get_selected_measures()
        self._channel_cache: dict[tuple[str | None, str], tuple[str | None, float]] = {}
        self._new_name_count = 0  # in the current payload

    def decode_payload(
        self,
        payload: bytes,
        arrival_time: int | None = None,
        detector: str | None = None,
        measure: str | None = None,
    ) -> tuple[list[Reading], list[DecodeFailure]]:
        """Return the valid readings, and a failure for each invalid one. Never raises.

        `arrival_time` (epoch milliseconds) is used if the payload has no time. `detector` and
        `measure` are the names captured from the topic.
        """
        if len(payload) > MAX_CONTAINERS and (exceeded_limit := _find_exceeded_limit(payload)):
            return [], [DecodeFailure(f"the payload has over {exceeded_limit}")]
        try:
            document = _parse_json(payload)
        except ValueError:
            reason = "the payload is neither JSON nor a number" if payload else "no payload"
            return [], [DecodeFailure(reason)]
        except RecursionError:
            return [], [DecodeFailure("the payload is nested too deeply")]
        if self._mapping.records:
            records = get_field(document, self._mapping.records)
            document = document if records is None else records
        self._new_name_count = 0
        try:
            return self._decode_document(
                document, len(payload) < _MAX_CACHED_PAYLOAD_BYTES, arrival_time, detector, measure
            )
        except _TooManyNamesError:
            return [], [DecodeFailure(f"the payload has over {MAX_NEW_NAMES:,} new names")]

    def _decode_document(
        self,
        document: Any,
        is_cacheable: bool,
        arrival_time: int | None,
        detector: str | None,
        measure: str | None,
    ) -> tuple[list[Reading], list[DecodeFailure]]:
        readings: list[Reading] = []
        failures: list[DecodeFailure] = []
        find_roles = _find_roles_cached if is_cacheable else _find_roles
        for message in document if type(document) is list else (document,):
            if type(message) is dict:
                if len(message) > MAX_NEW_NAMES:
                    raise _TooManyNamesError
                if self._is_mapped:
                    message = self._normalize_message(message, measure is not None)
                    if message is None:
                        _append_failure(
                            failures, f"it has none of the fields in {self._config_key}.measures"
                        )
                        continue
            elif detector is None or type(document) is list:
                _append_failure(
                    failures, "not a JSON object; a bare number needs {detector} in the topic"
                )
                continue
            else:
                message = {
                    "value": message,
                    "measure": measure or next(iter(self._selected_measures), ""),
                }
            roles = find_roles(tuple(message))
            self._decode_message(
                message, roles, arrival_time, detector, measure, readings, failures
            )
        return readings, failures

    def _normalize_message(
        self, message: dict[str, Any], has_topic_measure: bool
    ) -> dict[str, Any] | None:
        """Convert `message` to the default field names. None if it has no mapped measure."""
        mapping = self._mapping
        normalized = {key.strip().lower(): value for key, value in message.items()}
        paths = {"time": mapping.time, "measure": mapping.measure, "value": mapping.value}
        mapped_fields = {role: get_field(message, path) for role, path in paths.items() if path}
        if mapping.detector_paths:
            parts = [_coerce_name(get_field(message, path)) for path in mapping.detector_paths]
            mapped_fields["detector"] = "_".join(map(str, parts)) if all(parts) else None
        for path in (*paths.values(), *mapping.detector_paths):
            normalized.pop((path or "").lower(), None)  # such a field is no measure
        normalized |= mapped_fields
        if mapping.time == ARRIVAL_TIME:
            normalized = {key: value for key, value in normalized.items() if key not in _TIME_KEYS}
        if "value" in normalized and (has_topic_measure or "measure" in normalized):
            normalized.pop("values", None)
        elif mapping.value:
            normalized["values"] = {next(iter(self._selected_measures), ""): normalized["value"]}
        elif self._selected_measures and type(normalized.get("values")) is not dict:
            if not any(
                path in normalized or path.partition(".")[0] in normalized
                for path in self._selected_measures
            ):
                return None
            normalized["values"] = {path: get_field(message, path) for path in mapping.measures}
        return normalized

    def _decode_message(
        self,
        message: dict[str, Any],
        roles: _KeyRoles,
        time: int | None,
        detector: str | None,
        measure: str | None,
        readings: list[Reading],
        failures: list[DecodeFailure],
    ) -> None:
        """Append to `readings` and `failures`. `time` applies if `message` has no time field."""
        raw_time = None
        if roles.time is not None:
            raw_time = message[roles.time]
            time = (
                self.time_parser.parse_time(raw_time)
                if type(raw_time) is str
                else self._parse_numeric_time(raw_time)
            )
        if detector is None and roles.detector is not None:
            detector = _coerce_name(message[roles.detector])

        keys: Collection[str]
        if roles.values is not None and message[roles.values] is not None:
            keys = message = message[roles.values]
            if type(message) is not dict:
                _append_failure(failures, "`values` is not an object")
                return
        elif roles.value is not None and (measure is not None or roles.measure is not None):
            measure = measure or _coerce_name(message[roles.measure or ""])
            detector = "" if measure is None else detector or ""
            keys = message = {measure or "": message[roles.value]}
        else:
            keys = roles.other_keys
            detector = detector or ""

        channel_cache = self._channel_cache
        missing_codes = self._mapping.missing
        initial_failure_count = len(failures)
        for key in keys:
            value = message[key]
            value_type = type(value)
            if value is None or (value_type is str and value.strip().lower() in _JSON_NULL_MARKERS):
                continue
            channel, factor = channel_cache.get((detector, key)) or self._resolve_channel(
                detector, key
            )
            if not factor:
                continue
            if (
                value_type is not int
                and value_type is not float
                and (value := _parse_number(value)) is None
            ):
                # In an arbitrary top-level field, text is a label.
                if keys is message or key.strip().lower() in KNOWN_MEASURES:
                    _append_failure(
                        failures,
                        f"{short_repr(key)} is not a number: {short_repr(message[key])}",
                        channel,
                    )
            elif time is None:
                _append_failure(failures, _format_time_error(raw_time, self._config_key), channel)
            elif channel is None:
                _append_failure(
                    failures,
                    f"no usable name: detector {short_repr(detector)}, measure {short_repr(key)}",
                )
            elif value in missing_codes:
                _append_failure(
                    failures,
                    f"{channel} has the missing-value code {value}",
                    channel,
                    is_missing_code=True,
                )
            elif -MAX_MAGNITUDE <= value <= MAX_MAGNITUDE:
                readings.append((time, channel, value * factor))
            else:
                reason = f"{channel} is out of range: {short_repr(value)}"
                _append_failure(failures, reason, channel, is_missing_code=value != value)
        # A message without a time is invalid even if it has no numeric field.
        if time is None and len(failures) == initial_failure_count:
            _append_failure(failures, _format_time_error(raw_time, self._config_key))

    def _parse_numeric_time(self, raw_time: Any) -> int | None:
        if self._mapping.time_format:
            return self.time_parser.parse_time(_coerce_name(raw_time) or "")
        return convert_epoch_time(raw_time) if type(raw_time) in (int, float) else None

    def _resolve_channel(self, detector: str | None, key: str) -> tuple[str | None, float]:
        """Return the channel name and the unit factor, which is 0 for an unselected measure."""
        self._new_name_count += 1
        if self._new_name_count > MAX_NEW_NAMES:
            raise _TooManyNamesError
        measure = self._selected_measures.get(key.strip().lower())
        if measure:
            name = (
                parse_channel_name(detector.strip() + measure.suffix, measure.name)
                if detector
                else None
            )
            entry = name, UNIT_FACTORS[measure.unit]
        else:
            name = (
                parse_channel_name(key) if detector is None else parse_channel_name(detector, key)
            )
            entry = name, float(not self._selected_measures)
        if len(detector or "") + len(key) <= MAX_NAME_LENGTH:
            if len(self._channel_cache) >= _MAX_CACHED_CHANNELS:
                self._channel_cache.clear()
            self._channel_cache[detector, key] = entry
        return entry


def _find_exceeded_limit(payload: bytes) -> str | None:
    """Return a description of the size limit that `payload` exceeds, or None."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        return f"{MAX_PAYLOAD_BYTES >> 20} MiB"
    if payload.count(b"{") + payload.count(b"[") > MAX_CONTAINERS:
        return f"{MAX_CONTAINERS:,} objects and lists"
    return f"{MAX_VALUES:,} values" if payload.count(b",") >= MAX_VALUES else None


def _format_time_error(raw_time: Any, config_key: str) -> str:
    if raw_time is None:
        return f"no time; name its field with {config_key}.time"
    return f"not a time: {short_repr(raw_time)}"


def _parse_json(payload: bytes) -> Any:
    try:
        return _decode_json(payload)
    except msgspec.DecodeError:
        # Slower, but accepts a bare NaN, a huge number or a byte-order mark.
        return json.loads(payload, parse_int=_parse_integer)


def _parse_integer(digits: str) -> float:
    return int(digits) if len(digits) < 100 else float(digits)


def _coerce_name(value: Any) -> str | None:
    if type(value) is str:
        return value
    return str(value) if type(value) is int and value.bit_length() < 256 else None


def _parse_number(value: Any) -> float | None:
    try:
        return float(value) if type(value) is str and "_" not in value else None
    except ValueError:
        return None
