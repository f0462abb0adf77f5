"""Header detection: the header is the row above the data with the most non-empty cells.

Title rows may precede it and a row of units may follow it. Data rows are recognised by their
timestamps in a log, and by their numbers in a plain table.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sensorpca.formats.errors import NotALogError
from sensorpca.formats.headings import (
    MAX_KEY_COLUMNS,
    TIME_HEADINGS,
    Row,
    find_column,
    normalize_heading,
)
from sensorpca.formats.layouts import Layout, to_column_tuple
from sensorpca.formats.times.date_formats import is_date
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.errors import UserError

_NUMBER = re.compile(r"-?[\d.,]+")
_UNIT = re.compile(r"\[.*\]|\(.*\)|-|%|mph|\w+/(h|s|min)|.*hh:mm.*", re.IGNORECASE)
_MIN_CELLS_FOR_ID_CHECK = 30


class AmbiguousHeaderError(UserError):
    def __init__(self, row_index: int) -> None:
        super().__init__(
            "this row may be the header or data; say whether there is a header "
            "with --set layout.header=true or false"
        )
        self.row_index = row_index


def find_log_header(rows: Sequence[Row], layout: Layout) -> int:
    """Return the header's row index in a log, whose data start at the first timestamped row."""
    time_patterns = [
        re.escape(normalize_heading(name))
        for name in to_column_tuple(layout.time)
        if isinstance(name, str)
    ]
    time_heading = "|".join(time_patterns or TIME_HEADINGS)
    # A title may hold a date and a number too, but not with the most common signature.
    date_indices = [*map(_find_date_column, rows)]
    signatures = [
        _compute_row_signature(row, date_index, layout)
        for row, date_index in zip(rows, date_indices, strict=True)
    ]
    dated_row_kinds = Counter(filter(None, reversed(signatures))).most_common(1)
    data_start = signatures.index(dated_row_kinds[0][0]) if dated_row_kinds else len(rows)
    candidates = [
        row
        for row, date_index in zip(rows[:data_start], date_indices, strict=False)
        if any(row) and date_index is None
    ]
    if not candidates:  # the only formatted date may be in a title row
        candidates = [row for row in rows if find_column(row, [time_heading])][:1]

    def score_header(row: Row) -> tuple[bool, int, bool]:
        row = row[:MAX_KEY_COLUMNS]
        cells = set(row) - {""}
        has_names = not all(map(_UNIT.fullmatch, cells))
        if layout.date_in_header and not time_patterns:
            has_date = re.search(layout.date_in_header, " ".join(row), re.IGNORECASE)
            return bool(has_date), len(cells), has_names
        # Without dated rows, only non-numeric cells distinguish the header from the data.
        filled_count = sum(bool(dated_row_kinds) or not _NUMBER.fullmatch(cell) for cell in cells)
        return len(cells) > 1 and bool(find_column(row, [time_heading])), filled_count, has_names

    if not candidates:
        raise NotALogError("there is no header", {"header": False} if dated_row_kinds else None)
    return rows.index(max(reversed(candidates), key=score_header))


def _find_date_column(row: Row) -> int | None:
    return next((index for index, cell in enumerate(row[:MAX_KEY_COLUMNS]) if is_date(cell)), None)


def _compute_row_signature(
    row: Row, date_index: int | None, layout: Layout
) -> tuple[int, str] | None:
    """Return the time's column index and format pattern, or None if `row` is not a data row."""
    time_indices = [
        column - 1
        for column in to_column_tuple(layout.time)
        if isinstance(column, int) and 0 < column <= len(row)
    ]
    if date_index is None:
        candidates = [index for index in time_indices if row[index][:1].isdigit()]
    else:
        candidates = [date_index]
    for index in candidates:
        if any(_NUMBER.fullmatch(cell) and not is_date(cell) for cell in row):
            return index, re.sub(r"\w+", "0", row[index])
    return None


def find_plain_table_header(
    values: FloatArray, text_mask: BoolArray, layout: Layout
) -> tuple[int, int | None]:
    """Return the row indices of a plain table's first data row and of its header, if any.

    `values` and `text_mask` have shape (row_count, numeric_column_count). The data start at the
    first row with more numbers than text cells.
    """
    if layout.header is False:
        return 0, None
    number_counts = (~np.isnan(values)).sum(axis=1)
    text_counts = text_mask.sum(axis=1)
    filled_counts = number_counts + text_counts
    if data_start := int((number_counts > text_counts).argmax()):
        header_index = max(
            range(data_start),
            key=lambda row_index: (filled_counts[row_index], text_counts[row_index]),
        )
        if 2 * filled_counts[header_index] > values.shape[1] or layout.header:
            return data_start, header_index
    first_row = values[data_start]
    other_rows = values[data_start + 1 :]
    # pandas labels unnamed columns 0, 1, 2, ….
    if layout.header or (len(first_row) > 2 and (first_row == np.arange(len(first_row))).all()):
        return data_start + 1, data_start
    # Distinct integers, each outside the range of its column, may be detector ids.
    out_of_range_mask = ~(first_row >= other_rows).any(axis=0)
    out_of_range_mask |= ~(first_row <= other_rows).any(axis=0)
    are_ids = (
        (first_row == first_row.round()).all()
        and len(set(first_row)) == len(first_row) > 2
        and out_of_range_mask.all()
    )
    if text_counts[data_start] or (are_ids and other_rows.size >= _MIN_CELLS_FOR_ID_CHECK):
        raise AmbiguousHeaderError(data_start)
    return data_start, None
