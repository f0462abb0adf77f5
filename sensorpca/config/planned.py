"""Parsing of the `planned` entries of the config. See docs/planned-work.md."""

import re
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec

from sensorpca.util.channels import MAX_NAME_LENGTH, is_valid_name
from sensorpca.util.durations import SECOND
from sensorpca.util.planned_work import PlannedWork, WorkKind

_DATE = r"\d{4}-\d\d-\d\d"
_TIME_OF_DAY = r"[T ]\d\d:\d\d(:\d\d)? ?(Z|[+-]\d\d:\d\d)?"
_EXAMPLE = "{detectors: '^D1', from: 2027-03-01, until: 2027-03-12, kind: closed}"


class PlannedSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # YAML reads an unquoted id such as 0170 as octal. `int` is accepted only for a clearer error.
    detectors: str | int = ""
    start: str | int = msgspec.field(default="", name="from")
    until: str | int = ""
    kind: str = ""
    note: str | int | None = None

    def __post_init__(self) -> None:
        values = {"detectors": self.detectors, "from": self.start, "until": self.until}
        if missing := [key for key, value in (values | {"kind": self.kind}).items() if value == ""]:
            raise ValueError(f"this entry has no `{missing[0]}`; one looks like {_EXAMPLE}")

    def to_planned_work(self, timezone: str) -> PlannedWork:
        """Validate the entry, and resolve its local times in `timezone`. Raises ValueError."""
        start = _parse_time("from", self.start, timezone)
        end = _parse_time("until", self.until, timezone)
        if end <= start:
            raise ValueError(f"until {self.until} is not after from {self.start}")
        return PlannedWork(
            _validate_pattern(self.detectors),
            start,
            end,
            _parse_kind(self.kind),
            _normalize_note(self.note),
        )


def _parse_time(key: str, value: str | int, timezone: str) -> int:
    """Return epoch milliseconds. A date alone means the day's start, or for `until` its end."""
    text = str(value).strip()
    with suppress(ValueError, OverflowError):
        if match := re.fullmatch(f"{_DATE}({_TIME_OF_DAY})?", text):
            local_time = datetime.fromisoformat(text)
            local_time = local_time.replace(tzinfo=local_time.tzinfo or ZoneInfo(timezone))
            if key == "until" and not match[1]:
                # Add a second to 23:59:59, since 9999-12-31 has no next day.
                last_second = local_time.replace(hour=23, minute=59, second=59, fold=1)
                return (int(last_second.timestamp()) + 1) * SECOND
            return int(local_time.timestamp()) * SECOND
    raise ValueError(f"{key} {text!r} is no date like 2027-03-12, or time like 2027-03-12 05:30")


def _validate_pattern(value: str | int) -> str:
    if not isinstance(value, str):
        raise ValueError("detectors is a number: put it in quotes, as in '^0970'")
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"detectors is not a regular expression: {error}") from None
    return value


def _parse_kind(value: str) -> WorkKind:
    match value.strip().lower():
        case "closed":
            return "closed"
        case "maintenance":
            return "maintenance"
    raise ValueError(
        f"kind is {value!r}: give closed if the road is, or maintenance if only the readings are"
        " wrong"
    )


def _normalize_note(value: str | int | None) -> str | None:
    note = "" if value is None else " ".join(str(value).split())
    if note and not is_valid_name(note):
        raise ValueError(f"note has a control character, or over {MAX_NAME_LENGTH} characters")
    return note or None
