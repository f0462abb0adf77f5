"""Parses ISO 8601 and epoch times, and converts local times to UTC."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from sensorpca.util.durations import MINUTE, SECOND
from sensorpca.util.errors import UserError

QUARTER_HOUR = 15 * MINUTE  # clocks change only at multiples of this
MAX_TIMESTAMP = 10**14  # exclusive, in epoch milliseconds: the year 5138
NUMBER_PATTERN = re.compile(r"\d+(\.\d*)?([eE]\+?\d+)?")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_MAX_CACHED_TIMES = 1 << 17
_MAX_TEXT_LENGTH = 80  # characters


def infer_epoch_unit(number: float) -> int:
    """Return the unit of `number` in ms: seconds, unless that would reach `MAX_TIMESTAMP`."""
    return SECOND if number < MAX_TIMESTAMP // SECOND else 1


def convert_epoch_time(number: float) -> int | None:
    return round(number * infer_epoch_unit(number)) if 0 <= number < MAX_TIMESTAMP else None


def has_full_date(time_format: str) -> bool:
    """Whether a `strptime` format is valid, and holds a year, a month and a day."""
    sample = datetime(2011, 9, 15, tzinfo=UTC)
    try:
        return datetime.strptime(sample.strftime(time_format), time_format).date() == sample.date()
    except ValueError, re.error:
        return False


class AmbiguousTime(int):
    """The first occurrence of a local time in a DST fold, in epoch milliseconds."""

    second_occurrence: int  # the second occurrence


class TimeParser:
    """Parses times to epoch milliseconds. Times without a UTC offset are in `timezone`.

    A local time in a DST gap is invalid. One in a DST fold is parsed as its first occurrence, and
    `fold_offsets` records how much later the second occurrence is.
    """

    def __init__(self, timezone: str, time_format: str | None = None) -> None:
        try:
            self.zone = ZoneInfo(timezone)
        except KeyError, ValueError, OSError:
            raise UserError(f"{timezone!r} is not a time zone such as Europe/Berlin") from None
        self.fold_offsets: dict[int, int] = {}  # quarter-hour index -> milliseconds
        self._format = time_format
        self._has_end_timestamps = False
        self._cache: dict[str, int | None] = {}

    def set_end_timestamps(self, has_end_timestamps: bool) -> None:
        """If timestamps mark period ends, the first local time of a DST gap is valid."""
        if has_end_timestamps != self._has_end_timestamps:
            self._has_end_timestamps = has_end_timestamps
            self._cache.clear()

    def parse_time(self, text: str) -> int | None:
        if text in self._cache:
            return self._cache[text]
        if len(text) > _MAX_TEXT_LENGTH:
            return None
        try:
            time = self._parse_uncached(text.strip())
        except UserError:
            raise
        except ValueError, OverflowError:
            time = None
        if (
            time is not None and not 0 <= time < MAX_TIMESTAMP
        ):  # sentinels such as 0001-01-01 mean "unset"
            time = None
        if len(self._cache) >= _MAX_CACHED_TIMES:
            self._cache.clear()
        self._cache[text] = time
        return time

    def _parse_uncached(self, text: str) -> int | None:
        if self._format:
            return self._to_timestamp(datetime.strptime(text, self._format))
        if NUMBER_PATTERN.fullmatch(text):
            return convert_epoch_time(float(text))
        start = text.partition("/")[0]  # ISO 8601 writes an interval as start/end
        return self._to_timestamp(datetime.fromisoformat(start.upper()))

    def _to_timestamp(self, parsed: datetime) -> int | None:
        if parsed.tzinfo:
            return (parsed - _EPOCH) // _MILLISECOND
        first, second = _compute_fold_timestamps(parsed, self.zone)
        if second < first and self._has_end_timestamps:
            is_gap_start = len(set(_compute_fold_timestamps(parsed - _MILLISECOND, self.zone))) == 1
            return first if is_gap_start else None
        if second <= first:
            return first if second == first else None
        self.fold_offsets[first // QUARTER_HOUR] = second - first
        time = AmbiguousTime(first)
        time.second_occurrence = second
        return time


@lru_cache(maxsize=1 << 14)
def get_utc_offset(zone: ZoneInfo, start: int, duration: int) -> int | None:
    """Return the UTC offset in ms during a span of local time, or None if it changes.

    `start` is in milliseconds since 1970-01-01 00:00 local time. `duration` is in milliseconds, and
    at most one day.
    """
    endpoints = [_EPOCH + local * _MILLISECOND for local in (start, start + duration - 1)]
    first, *others = (
        time for endpoint in endpoints for time in _compute_fold_timestamps(endpoint, zone)
    )
    is_constant = others == [first, first + duration - 1, first + duration - 1]
    return start - first if is_constant else None


def _compute_fold_timestamps(local: datetime, zone: ZoneInfo) -> tuple[int, int]:
    """Return epoch ms for fold 0 and 1 (PEP 495): normally equal, and reversed in a DST gap."""
    first = (local.replace(tzinfo=zone) - _EPOCH) // _MILLISECOND
    second = (local.replace(tzinfo=zone, fold=1) - _EPOCH) // _MILLISECOND
    return first, second
