"""Date and time formats in tables: `15.9.2011 0:00`, `9/15/11 7:05 PM`, `15 Sep 2011`."""

import re
from datetime import date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache

from dateutil import parser  # type: ignore[import-untyped]

from sensorpca.formats.times.instants import NUMBER_PATTERN, TimeParser, convert_epoch_time
from sensorpca.util.durations import DAY, SECOND
from sensorpca.util.errors import UserError

CLOCK_PATTERN = re.compile(r"\d{1,2}:\d\d.*")
COMPACT_DATE = re.compile(r"((?:19|20)\d{6})(\d{4}|\d{6})?")  # yyyymmdd, perhaps with hhmm(ss)
EPOCH_DIGITS = re.compile(r"1\d{9}(\d{3})?")  # seconds or milliseconds, from 2001 to 2033

_DATE_AND_CLOCK = re.compile(rf"(.*?)(?:[\sT,_]+({CLOCK_PATTERN.pattern}))?", re.DOTALL)
_NUMERIC_DATE = re.compile(r"(\d{4}|\d\d?)([-./_]) ?(\d\d?)\2 ?(\d{4}|\d\d?)\.?")
_NAMED_DATE = re.compile(r"(?=.*[a-z]{3})([a-z ,./-]*\d{1,4}(?!\d)){2}[a-z .]*", re.IGNORECASE)
_DOTTED_CLOCK = re.compile(r"(?<= )\d\d?\.\d\d(\.\d\d)?$")
# In 7-8 and 7:00-8:00 both ends have the same format. In 7:00-08 the second is an offset.
_CLOCK_RANGE = re.compile(r"(\d\d?)([:.]\d\d)? ?[-–] ?\d\d?(?(2)[:.]\d\d)")
_MIN_EPOCH_TIME = 1e8  # smaller numbers are row numbers or serial dates
_UNSET = datetime(1, 1, 1)
# A serial date is a spreadsheet's count of days. The pattern covers 1982 to 2119.
_SERIAL_DATE = re.compile(r"[3-7]\d{4}(?:[.,](\d+))?")
_SERIAL_EPOCH = datetime(1899, 12, 30)
_MIN_SERIAL_DECIMALS = 5  # only a long fraction distinguishes one from a count of seconds


class MonthFirstError(UserError):
    """A date disproved the assumed day-first order. The caller must parse the log again."""


class DateParser(TimeParser):
    """Parses a log's times, and infers whether the day or the month comes first.

    If `day_first` is None, day-first is assumed, and `ambiguous_date` holds the first date that is
    valid in both orders until another date determines the order. `is_inferred` means that
    `day_first` comes from the log and not from the user, so that a date in the other order is an
    error.
    """

    def __init__(self, timezone: str, day_first: bool | None, is_inferred: bool = False) -> None:
        super().__init__(timezone)
        self.ambiguous_date: str | None = None
        self.day_first = day_first is not False
        self._is_order_configured = day_first is not None and not is_inferred
        self.is_order_known = day_first is not None
        self._has_serials = False

    def detect_serial_dates(self, texts: list[str]) -> None:
        """Decide from the times that are about to be read whether numbers are serial dates."""
        if not self._has_serials and any(map(_SERIAL_DATE.fullmatch, texts[:3])):
            serials = [_SERIAL_DATE.fullmatch(text) for text in texts if text[:1].isdigit()]
            decimal_count = max(len(serial[1] or "") for serial in serials if serial)
            self._has_serials = all(serials) and decimal_count >= _MIN_SERIAL_DECIMALS

    def _parse_uncached(self, text: str) -> int | None:
        if self._has_serials and _SERIAL_DATE.fullmatch(text):
            return self._to_timestamp(_parse_serial_date(text))
        if digits := COMPACT_DATE.fullmatch(text):
            text = f"{digits[1]}T{digits[2] or '00'}"
        elif NUMBER_PATTERN.fullmatch(text):
            return convert_epoch_time(float(text)) if float(text) >= _MIN_EPOCH_TIME else None
        text = _replace_clock_dots(text)
        try:
            parsed = datetime.fromisoformat(text.upper())
        except ValueError:
            day, clock = split_time(text)
            since_midnight, zone = _parse_clock(clock or "0:00")
            parsed = datetime.combine(self._parse_date(day), _UNSET.time(), zone) + since_midnight
        return self._to_timestamp(parsed)

    def _parse_date(self, text: str) -> date:
        match = _NUMERIC_DATE.fullmatch(text)
        if not match:
            return _parse_named_date(text)
        first, second, last = int(match[1]), int(match[3]), int(match[4])
        if len(match[1]) == 4:
            return date(first, second, last)
        year = last if last > 99 else last + (2000 if last < 70 else 1900)
        if max(first, second) > 12:
            date(year, min(first, second), max(first, second))  # an impossible date raises here
            self._record_date_order(day_first=first > 12, text=text)
        elif not self.is_order_known and first != second and match[2] != ".":
            self.ambiguous_date = (
                self.ambiguous_date or text
            )  # dots are only written with the day first
        return date(year, second, first) if self.day_first else date(year, first, second)

    def _record_date_order(self, day_first: bool, text: str) -> None:
        if day_first != self.day_first and not self._is_order_configured:
            raise (UserError if self.is_order_known else MonthFirstError)(
                f"{text!r} has day and month in another order than earlier dates; "
                "say which is right with --set layout.day_first=true or false"
            )
        self.is_order_known, self.ambiguous_date = True, None


def convert_serial_date(text: str) -> str | None:
    """Convert an integer serial date to ISO 8601. `text` must not be a count of seconds."""
    return (
        f"{_parse_serial_date(text):%Y-%m-%d}"
        if text.isdigit() and _SERIAL_DATE.fullmatch(text)
        else None
    )


def normalize_clock(text: str) -> str:
    """Normalise a standalone time of day to the format that follows a date.

    >>> [normalize_clock(text) for text in ("7.30", "7 PM", "7-8", "07:15 - 07:30")]
    ['7:30', '7:00 PM', '7:00', '07:15']
    """
    if range_match := _CLOCK_RANGE.fullmatch(text):
        text = range_match[1] + (range_match[2] or ":00")
    text = re.sub(r"^(\d\d?)(?= ?[AaPp][Mm]$)", r"\1:00", text)
    return _replace_clock_dots(f" {text}").lstrip()


def split_time(text: str) -> tuple[str, str | None]:
    """Return the date, and the time of day or None."""
    match = _DATE_AND_CLOCK.fullmatch(text)
    assert match
    return match[1], match[2]


@lru_cache(maxsize=1 << 12)
def is_date(text: str) -> bool:
    """Whether `text` is a date in either day/month order. A bare number is not."""
    if not 6 <= len(text) <= 64 or NUMBER_PATTERN.fullmatch(text.lstrip("-")):
        return False
    day = split_time(_replace_clock_dots(text))[0]
    try:
        return bool(_NUMERIC_DATE.fullmatch(day) or _parse_named_date(day))
    except ValueError, OverflowError:
        return re.match(r"\d{8}T\d\d|\d{4}-\d\d-\d\dT\d\d", text) is not None


def _replace_clock_dots(text: str) -> str:
    return _DOTTED_CLOCK.sub(lambda clock: clock[0].replace(".", ":"), text)


def _parse_serial_date(text: str) -> datetime:
    return _SERIAL_EPOCH + timedelta(seconds=round(float(text.replace(",", ".")) * (DAY // SECOND)))


@lru_cache(maxsize=1 << 12)
def _parse_named_date(text: str) -> date:
    # dateutil fills absent fields with defaults, so require a month name, a day and a year.
    if not _NAMED_DATE.fullmatch(text):
        raise ValueError(text)
    day: date = parser.parse(text, default=_UNSET, dayfirst=True, ignoretz=True).date()
    if day.year == _UNSET.year:
        raise ValueError(text)
    return day


@lru_cache(maxsize=1 << 17)
def _parse_clock(text: str) -> tuple[timedelta, tzinfo | None]:
    """Return the time since midnight, which may be 24 hours, and the time zone if present."""
    days = int(text.startswith("24:"))
    # dateutil would parse UTC+1 with the POSIX sign, as one hour behind UTC.
    text = re.sub(r"(UTC|GMT)(?=[+-])", "", "0" + text[2:] if days else text)
    parsed = parser.parse(text, default=_UNSET, tzinfos=_resolve_timezone)
    if parsed.date() != _UNSET.date():
        raise ValueError(text)
    return parsed.replace(tzinfo=None) - _UNSET + timedelta(days), parsed.tzinfo


def _resolve_timezone(name: str | None, offset: int | None) -> tzinfo | None:
    if name and offset is None:
        raise ValueError(f"{name} stands for several time zones")
    return None if offset is None else timezone(timedelta(seconds=offset))
