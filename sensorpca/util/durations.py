"""Durations, stored as integer milliseconds and written like `90s` or `1h30m`."""

import re
from typing import Self

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY

_UNIT_MILLISECONDS = {
    "w": WEEK,
    "d": DAY,
    "h": HOUR,
    "min": MINUTE,
    "ms": 1,
    "m": MINUTE,
    "s": SECOND,
}
_TERM_PATTERN = rf"(\d{{1,12}}(?:\.\d+)?) *({'|'.join(_UNIT_MILLISECONDS)}) *"


class Duration(int):
    @classmethod
    def parse(cls, text: object) -> Self:
        """
        >>> Duration.parse("1h30m") == 90 * MINUTE
        True
        """
        normalised = "0s" if text in (0, "0") else str(text).strip().lower()
        if not re.fullmatch(f"(?:{_TERM_PATTERN})+", normalised):
            raise ValueError(f"{text!r} is not a duration: give a unit, as in 20s, 5m, 1h or 14d")
        terms = re.findall(_TERM_PATTERN, normalised)
        milliseconds = round(
            sum(float(number) * _UNIT_MILLISECONDS[unit] for number, unit in terms)
        )
        if milliseconds > 100_000 * DAY:
            raise ValueError(f"{text!r} is longer than 100000d")
        return cls(milliseconds)

    def __str__(self) -> str:
        unit = next(
            unit for unit in ("d", "h", "m", "s", "ms") if self % _UNIT_MILLISECONDS[unit] == 0
        )
        return f"{self // _UNIT_MILLISECONDS[unit]}{unit}" if self else "0s"
