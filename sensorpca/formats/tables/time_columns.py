"""Infers a table's time columns when the layout does not specify them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from sensorpca.formats import headings as heading_rules
from sensorpca.formats.errors import AuxiliaryTableError, LayoutError, LayoutKeys, NoTimeColumnError
from sensorpca.formats.headings import MAX_KEY_COLUMNS, Row, find_column
from sensorpca.formats.layouts import ColumnReference
from sensorpca.formats.times.date_formats import (
    CLOCK_PATTERN,
    COMPACT_DATE,
    EPOCH_DIGITS,
    convert_serial_date,
    is_date,
    split_time,
)

_DATE_HEADINGS = ("date|datum|fecha", *heading_rules.DAY_HEADINGS)
_AM_PM = ({"AM"}, {"PM"}, {"AM", "PM"})
_SHORT_DATE_FORMATS = ("%y%m%d", "%d%m%y", "%m%d%y")


def get_column_reference(headings: Row, index: int) -> ColumnReference:
    """Return a layout's reference to a column: its heading if unambiguous, else `index + 1`."""
    pattern = re.escape(heading_rules.normalize_heading(headings[index]))
    is_unambiguous = headings[index] and find_column(headings, [pattern]) == (index,)
    return headings[index] if is_unambiguous else index + 1


def infer_time_columns(headings: Row, rows: Sequence[Row]) -> tuple[int, ...]:
    """Return the indices of the time columns, in the order that `TimeJoiner` expects."""

    def get_cells(index: int) -> list[str]:
        return [row[index] for row in rows if index < len(row) and row[index]]

    def has_time_of_day(index: int) -> bool:
        return any(map(CLOCK_PATTERN.fullmatch, get_cells(index)))

    headings = headings[:MAX_KEY_COLUMNS]
    all_indices = range(len(headings))
    time_heading_indices = tuple(
        index for name in heading_rules.TIME_HEADINGS for index in find_column(headings, [name])
    )

    def append_clock_columns(*date_indices: int) -> tuple[int, ...]:
        """Return `date_indices`, followed by the indices of any time-of-day columns."""
        if clock_indices := [
            index
            for index in (*time_heading_indices, *all_indices)
            if index not in date_indices and has_time_of_day(index)
        ]:
            am_pm_indices = [
                index for index in all_indices if {*map(str.upper, get_cells(index))} in _AM_PM
            ]
            return *date_indices, clock_indices[0], *am_pm_indices[:1]
        if hour_indices := find_column(headings, heading_rules.HOUR_HEADINGS):
            minute_indices = (
                ()
                if find_column(headings, ["max"])
                else find_column(headings, heading_rules.MINUTE_HEADINGS)
            )
            return *date_indices, *hour_indices, *minute_indices
        other_indices = [
            index
            for index in time_heading_indices
            if index not in date_indices and get_cells(index) and not is_date(get_cells(index)[0])
        ]
        return *date_indices, *other_indices[:1]

    date_index = next(
        (
            index
            for index in (*time_heading_indices, *all_indices)
            if any(map(is_date, get_cells(index)[:5]))
        ),
        None,
    )
    if date_index is None:
        date_index = next(
            (
                index
                for index in time_heading_indices
                if _matches_first_cells(COMPACT_DATE, get_cells(index))
            ),
            None,
        )
    if date_index is None:
        if time_heading_indices and _matches_first_cells(
            EPOCH_DIGITS, get_cells(time_heading_indices[0])
        ):
            return time_heading_indices[:1]
        for index in find_column(headings, _DATE_HEADINGS):
            if (
                any(map(convert_serial_date, get_cells(index)[:1]))
                and len(indices := append_clock_columns(index)) > 1
            ):
                return indices
        date_indices, keys = _find_numeric_date(
            headings, [get_cells(index) for index in all_indices], time_heading_indices
        )
        if date_indices:
            has_clock = len(date_indices) == 1 and len(get_cells(date_indices[0])[0]) > len(
                "yyyymmdd"
            )
            time_indices = date_indices if has_clock else append_clock_columns(*date_indices)
            if (
                keys
                and time_indices[len(date_indices) + 1 :]
                == find_column(headings, heading_rules.MINUTE_HEADINGS)
                != ()
            ):
                keys["time_format"] += " %H %M"  # `clock` describes only one column
            elif keys and time_indices != date_indices:
                keys["clock"] = "auto"
            # An unsorted column without a date heading may be a variable of a plain table.
            date_cells = get_cells(date_indices[0])
            is_ordered = date_cells in (sorted(date_cells), sorted(date_cells, reverse=True))
            is_time = (
                is_ordered
                or len(date_indices) > 1
                or date_indices == find_column(headings, _DATE_HEADINGS)
            )
            error_type = (
                LayoutError
                if time_heading_indices
                else AuxiliaryTableError
                if is_time
                else NoTimeColumnError
            )
            raise error_type(*_describe_numeric_times(headings, time_indices, keys))
        if not time_heading_indices:
            raise NoTimeColumnError(
                "no column holds times; name it with --set layout.time=HEADING, or use --format"
            )
    if date_index is None or (
        time_heading_indices
        and date_index not in time_heading_indices
        and not has_time_of_day(time_heading_indices[0])
    ):
        return time_heading_indices[:1]
    if time_heading_indices and has_time_of_day(time_heading_indices[0]):
        return append_clock_columns(date_index)
    if any(
        split_time(cell)[1] or (cell.isdigit() and len(cell) > 8) for cell in get_cells(date_index)
    ):
        return (date_index,)
    return append_clock_columns(date_index)


def _describe_numeric_times(
    headings: Row, time_indices: tuple[int, ...], keys: LayoutKeys
) -> tuple[str, LayoutKeys]:
    """Return the message and the suggested layout keys for times that are bare numbers."""
    names = [get_column_reference(headings, index) for index in time_indices]
    stamp_keys = (
        {"stamp": "end"} if heading_rules.is_end_time_heading(headings[time_indices[0]]) else {}
    )
    return (
        f"the times seem to be bare numbers, in {', '.join(map(repr, names))} "
        "(for a table without times, layout.time is [])",
        {"time": names if len(names) > 1 else names[0], **keys, **stamp_keys},
    )


def _matches_first_cells(pattern: re.Pattern[str], cells: list[str]) -> bool:
    return bool(cells) and all(map(pattern.fullmatch, cells[:5]))


def _find_numeric_date(
    headings: Row, columns: list[list[str]], time_heading_indices: tuple[int, ...]
) -> tuple[tuple[int, ...], LayoutKeys]:
    """Return candidate date columns and the layout keys they need. Ids can match too."""
    part_indices = tuple(
        index for part in heading_rules.DATE_PART_HEADINGS for index in find_column(headings, part)
    )
    if len(part_indices) == 3 and _matches_first_cells(
        re.compile(r"\d{4}(\.0)?"), columns[part_indices[0]]
    ):
        return part_indices, {}
    if len(part_indices) == 3 and _matches_first_cells(
        re.compile(r"\d\d"), columns[part_indices[0]]
    ):
        return part_indices, {"time_format": "%y %m %d"}
    for index in find_column(headings, _DATE_HEADINGS):
        spans = {}
        for date_format in (
            _SHORT_DATE_FORMATS
            if _matches_first_cells(re.compile(r"\d{6}"), columns[index])
            else ()
        ):
            with suppress(ValueError):
                days = [datetime.strptime(cell, date_format) for cell in columns[index]]
                spans[date_format] = max(days) - min(days)
        if spans:  # adjacent rows are close in time, so the shortest span wins
            return (index,), {"time_format": min(spans, key=spans.__getitem__)}
    for index, cells in enumerate(columns):
        if not time_heading_indices and (
            _matches_first_cells(COMPACT_DATE, cells) or _matches_first_cells(EPOCH_DIGITS, cells)
        ):
            return (index,), {}
    return (), {}
