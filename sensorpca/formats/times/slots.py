"""Tables with one row per day, and one column (slot) for each equal period of the day."""

import re
from collections.abc import Sequence
from itertools import pairwise

from sensorpca.formats.headings import Row, normalize_heading
from sensorpca.formats.layouts import Layout
from sensorpca.formats.times.date_formats import is_date, split_time
from sensorpca.formats.times.parts import DAILY_SLOT_COUNTS, TimeJoiner

_MINUTES_PER_DAY = 1440
_CLOCK = r"(\d\d?)(?:[:.](\d\d))? ?"
_SLOT_HEADING = re.compile(
    r".*\d(:\d\d| ?[ap]\.?m\b).*|(v|h|hr|hour|stunde)?[ _]?\d{1,4}(-\d{1,4})? ?(h|uhr)?"
)


def list_slot_starts(times: Sequence[str], slot_count: int) -> list[str]:
    """Return the local start time of each slot, for the date of each of `times` in order.

    >>> list_slot_starts(["4.1.2027 0:00"], 2)
    ['4.1.2027 0:00', '4.1.2027 12:00']
    """
    clocks = [divmod(slot * _MINUTES_PER_DAY // slot_count, 60) for slot in range(slot_count)]
    days = [split_time(time)[0] for time in times]
    return [f"{day} {hour}:{minute:02}" for day in days for hour, minute in clocks]


def are_daily_rows(rows: Sequence[Row], time_indices: tuple[int, ...], layout: Layout) -> bool:
    """Whether the columns at `time_indices` hold only dates, or dates at midnight."""
    cells = [
        tuple(row[index] for index in time_indices) for row in rows if max(time_indices) < len(row)
    ]
    times = TimeJoiner().join_cells(cells, layout)
    clocks = [
        split_time(text)[1] for text in times if is_date(text) or len(text) == len("yyyymmdd")
    ]
    return bool(clocks) and all(re.match(r"$|0?0:00|12:00\S* AM", clock or "") for clock in clocks)


def find_slot_columns(headings: Row, candidates: Sequence[int]) -> list[int]:
    """Return the `candidates` headed by times of day or slot numbers, if they fill a day."""
    slot_indices = [
        index for index in candidates if _SLOT_HEADING.fullmatch(normalize_heading(headings[index]))
    ]
    if len(slot_indices) not in DAILY_SLOT_COUNTS:
        return []
    first_numbers = sorted(_extract_integers(headings[index])[0] for index in slot_indices)
    return (
        slot_indices
        if first_numbers[0] <= 1 and first_numbers[-1] <= max(len(slot_indices), 2359)
        else []
    )


def sort_slot_indices(headings: Row) -> list[int]:
    """Return the indices of `headings` in time order, or in file order if that is ambiguous.

    >>> sort_slot_indices(["V10", "V2", "V1"]), sort_slot_indices(["11-12AM", "12-1AM", "11-12PM"])
    ([2, 1, 0], [1, 2, 0])
    """
    keys = [_parse_twelve_hour_clock(heading) for heading in headings]
    if not any(keys):
        keys = [_extract_integers(heading) for heading in headings]
    ends_at_midnight = not any(keys[-1]) and all(a < b for a, b in pairwise(keys[:-1]))
    if ends_at_midnight or not all(keys) or len(set(keys)) < len(keys):
        return list(range(len(keys)))
    return sorted(range(len(keys)), key=keys.__getitem__)


def _extract_integers(heading: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", heading)))


def _parse_twelve_hour_clock(heading: str) -> tuple[int, ...]:
    """Return `(minutes since midnight,)`, or `()` if `heading` has no AM or PM.

    For a range this is its end, since the start may omit AM or PM.
    """
    clocks = re.findall(rf"{_CLOCK}([ap])\.?m(?![a-z])", heading.lower())
    if not clocks:
        return ()
    hour, minute, meridiem = clocks[-1]
    minutes = 60 * (int(hour) % 12 + 12 * (meridiem == "p")) + int(minute or 0)
    is_range = len(re.findall(_CLOCK, heading)) > 1
    return (minutes or _MINUTES_PER_DAY * is_range,)
