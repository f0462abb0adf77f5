"""Joins a time from several cells: a date, whole or in parts, and a time of day in any unit."""

import math
import re
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from functools import lru_cache

from sensorpca.formats.errors import LayoutError
from sensorpca.formats.layouts import ClockUnit, Layout
from sensorpca.formats.times.date_formats import convert_serial_date, normalize_clock, split_time

TimeCells = tuple[str, ...]

DAILY_SLOT_COUNTS = (24, 48, 96, 144, 288)  # hours, and periods of 30, 15, 10 and 5 minutes

_INTEGER = re.compile(r"(\d{1,6})(?:\.0)?")
_DECIMAL = re.compile(r"\d\d?[.,]\d+")
_YEAR = re.compile(r"(19|20)\d\d(\.0)?")
_SECONDS_PER_UNIT = {"hours": 3600, "minutes": 60, "seconds": 1}
_SECONDS_PER_DAY = 86_400


class TimeJoiner:
    """Joins time cells into strings for `DateParser`, and infers the time of day's unit."""

    def __init__(self) -> None:
        self._numeric_clocks: set[str] = set()  # the times of day that were bare numbers
        self._midnight_hours: set[str] = set()  # the observed hours of midnight: "0", "24"

    @property
    def has_end_timestamps(self) -> bool:
        """Whether hour 24 occurs and hour 0 does not, so that times mark period ends."""
        return self._midnight_hours == {"24"}

    def join_cells(self, rows: Sequence[TimeCells], layout: Layout) -> list[str]:
        """Return one string per row of time cells, which is empty if the time of day is missing."""
        split_rows = [
            _split_date_cells(cells, layout.time_format, bool(layout.clock)) for cells in rows
        ]
        distinct_cells = {cells for _, cells in split_rows if cells}
        unit = layout.clock or "auto"
        if unit == "auto":
            _reject_decimal_clocks(
                [cells[0].strip() for cells in distinct_cells if len(cells) == 1]
            )
            integer_matches = (
                _INTEGER.fullmatch(cells[0].strip()) for cells in distinct_cells if len(cells) == 1
            )
            self._numeric_clocks.update(match[1] for match in integer_matches if match)
            if (unit := infer_clock_unit(self._numeric_clocks)) not in ("hours", "hhmm"):
                example = max(self._numeric_clocks, key=int)
                raise LayoutError(
                    f"the time of day is a bare number, such as {example}, "
                    f"that seems to count {describe_clock_unit(unit)}",
                    {"clock": unit},
                )
        clocks = {cells: _format_clock(cells, unit) for cells in distinct_cells}
        midnights = (re.fullmatch(r"0?(0|24):00(:00)?", clock) for clock in clocks.values())
        self._midnight_hours.update(match[1] for match in midnights if match)
        return [
            clocks[cells] and f"{split_time(date)[0]} {clocks[cells]}" if cells else date
            for date, cells in split_rows
        ]


def infer_clock_unit(texts: Collection[str]) -> ClockUnit:
    """Infer the unit of a time-of-day column from its distinct integer `texts`.

    >>> [infer_clock_unit(text.split()) for text in ("1 2 24", "0 15 30 45 100", "0 300 600")]
    ['hours', 'hhmm', 'seconds']
    """
    numbers = sorted(set(map(int, texts)))
    if any(len(text) > 2 and text[0] == "0" for text in texts):
        return "hhmm"
    if 3 * sum(number > 24 for number in numbers) <= len(numbers):
        return "hours"
    step = math.gcd(*numbers)
    maximum = numbers[-1]
    if step == 1 and (slot_count := maximum + maximum % 2) in DAILY_SLOT_COUNTS:  # numbered periods
        return _SECONDS_PER_DAY // slot_count
    invalid_hhmm_mask = [number % 100 >= 60 or number > 2400 for number in numbers]
    if 20 * sum(invalid_hhmm_mask) <= len(numbers) and (step % 300 or len(numbers) == 1):
        return "hhmm"
    return "minutes" if maximum <= 1440 and (step <= 15 or maximum >= 1380) else "seconds"


def describe_clock_unit(unit: ClockUnit) -> str:
    if unit == "hhmm":
        return "hours and minutes"
    return f"{unit if isinstance(unit, str) else f'steps of {unit} seconds'} since midnight"


def _reject_decimal_clocks(clocks: list[str]) -> None:
    """Raise `LayoutError` if the times of day are decimal numbers and not `H.MM`.

    7.30 is 07:30, but 7.5 and 7.75 are hours, and 0.3125 is a fraction of a day.
    """
    decimals = sorted(filter(_DECIMAL.fullmatch, clocks))
    fractions = [re.split("[.,]", clock)[1] for clock in decimals]
    non_minute_count = sum(not re.fullmatch(r"0|[0-5]\d", fraction) for fraction in fractions)
    # A single outlier is not enough. Half hours written as .50 look like minutes.
    if (non_minute_count > 1 and 5 * non_minute_count >= len(decimals)) or set(fractions) == {
        "00",
        "50",
    }:
        is_day_fraction = all(float(clock.replace(",", ".")) <= 1 for clock in decimals)
        raise LayoutError(
            f"the time of day is a decimal number, such as {decimals[-1]}, "
            f"that seems to count {'days' if is_day_fraction else 'hours'}",
            {"clock": _SECONDS_PER_DAY if is_day_fraction else _SECONDS_PER_UNIT["hours"]},
        )


def _split_date_cells(
    cells: TimeCells, time_format: str | None, has_clock: bool
) -> tuple[str, TimeCells]:
    """Return the date as one string, and the remaining time-of-day cells."""
    if time_format:
        clock_index = len(cells) - has_clock
        return _convert_to_iso(" ".join(map(_strip_cell, cells[:clock_index])), time_format), cells[
            clock_index:
        ]
    if len(cells) > 2 and _YEAR.fullmatch(cells[0].strip()):
        year, month, day = map(_strip_cell, cells[:3])
        return f"{year}-{month}-{day}" if month.isdigit() else f"{day} {month} {year}", cells[3:]
    return convert_serial_date(_strip_cell(cells[0])) or cells[0].strip(), cells[1:]


def _strip_cell(cell: str) -> str:
    """Strip whitespace, and the `.0` that pandas appends to an integer."""
    return match[1] if (match := _INTEGER.fullmatch(cell.strip())) else cell.strip()


@lru_cache(maxsize=1 << 16)
def _convert_to_iso(text: str, time_format: str) -> str:
    # strptime rejects hour 24.
    for hour, days in ("%H", 0), ("24", 1):
        try:
            return (
                datetime.strptime(text, time_format.replace("%H", hour)) + timedelta(days)
            ).isoformat()
        except ValueError, OverflowError:
            continue
    return ""


@lru_cache(maxsize=1 << 17)
def _format_clock(cells: TimeCells, unit: ClockUnit) -> str:
    """Return the time of day as one string, which is empty if any cell is empty."""
    clock, *extra_cells = map(_strip_cell, cells)
    if not (clock and all(extra_cells)):
        return ""
    if extra_cells:  # minutes and seconds, or AM and PM
        clock += "".join(f":{cell:0>2}" for cell in extra_cells if cell.isdigit())
        clock += ":00" * (":" not in clock)
        return " ".join([clock, *(cell for cell in extra_cells if not cell.isdigit())])
    if _INTEGER.fullmatch(clock):
        if unit == "hhmm" or (unit == "hours" and len(clock) > 2):
            digits = clock.zfill(4 if len(clock) <= 4 else 6)
            return ":".join(re.findall("..", digits))
        return _format_seconds(int(clock) * (_SECONDS_PER_UNIT.get(str(unit)) or int(unit)))
    if isinstance(unit, int) and _DECIMAL.fullmatch(clock):
        return _format_seconds(round(float(clock.replace(",", ".")) * unit))
    return normalize_clock(clock)


def _format_seconds(seconds: int) -> str:
    minutes, second = divmod(seconds, 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"
