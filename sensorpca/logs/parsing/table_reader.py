"""Converts table cells to readings.

Arrays have shape (row_count, value_column_count), or broadcast to it.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl

from sensorpca.formats.headings import MAX_KEY_COLUMNS
from sensorpca.formats.measures import NULL_MARKERS, parse_channel_name
from sensorpca.formats.tables.columns import ColumnRoles
from sensorpca.formats.tables.time_columns import get_column_reference
from sensorpca.logs.decoding.tables import RowChunk, Table, TextTable, factorize_rows
from sensorpca.logs.duplicates.summation import create_row_ids, hash_columns
from sensorpca.logs.parsing.numbers import AmbiguousNumberError, NumberReader
from sensorpca.logs.parsing.times import NO_TIME, TableTimeReader
from sensorpca.logs.read_report import EXCLUDED_CHANNEL, UNNAMED_CHANNEL, Batch, ReadReport
from sensorpca.stream.readings import MAX_MAGNITUDE
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray

_MIN_ROWS_PER_DETECTOR = 4  # mean rows per name; rarer names may be row ids
_SAMPLE_ROW_COUNT = 1000
_NON_MEASURES_CATEGORY = (
    "columns that are not traffic measures (to keep one, list it in layout.extra_values)"
)

# Called with a batch of shape (row_count, value_column_count), and its source columns and cells.
BatchObserver = Callable[[Batch, tuple[ColumnRoles, pl.DataFrame] | None], None]


class _TextCellSummary(NamedTuple):
    """The non-numeric cells of one value column."""

    cell_count: int
    first_location: str
    first_text: object


class TableReader:
    """Reads the tables of one log, and accounts for every non-empty cell in the report."""

    def __init__(
        self,
        time_reader: TableTimeReader,
        report: ReadReport,
        observer: BatchObserver | None,
        should_sum_rows: bool,
    ) -> None:
        self._should_sum_rows = should_sum_rows
        self._time_reader = time_reader
        self._report = report
        self._observer = observer
        self._get_channel_index = lru_cache(maxsize=1 << 16)(
            lambda *arguments: report.register_channel(_build_channel_name(*arguments))
        )

    def read_table(self, table: Table, header_index: int, columns: ColumnRoles) -> Iterator[Batch]:
        """Yield the readings of the rows below row `header_index`."""
        self._columns = columns
        self._layout = columns.layout
        self.check_header(columns)
        self._number_reader = NumberReader(
            table.decimal,
            table.separator,
            converts_units=not any(value.unit for value in self._layout.values),
        )
        self._report.per_vehicle_settings.add(self._layout.per_vehicle)
        # A column is text only if it has no number at all, so text cells are reported at the end.
        self._has_numbers = np.array([not value.may_be_text for value in columns.value_columns])
        self._text_cells: dict[int, _TextCellSummary] = {}  # by value column index
        candidate_positions = (
            [] if self._report.detector_prefix else columns.candidate_detector_indices
        )
        value_only_positions = {value.column_index for value in columns.value_columns}
        value_only_positions -= {*columns.key_indices, *columns.flag_indices, *candidate_positions}
        needs_text = self._observer or self._should_sum_rows or self._layout.per_vehicle
        for chunk in table.iter_row_chunks(header_index, columns):
            batch = self._build_batch(chunk)
            if isinstance(table, TextTable) and not needs_text:
                table.plain_number_columns = (
                    value_only_positions if self._number_reader.was_last_read_plain else set()
                )
            for position in candidate_positions:
                self._record_detector_candidates(
                    chunk.frame.to_series(position),
                    get_column_reference(columns.headings, position),
                )
            self._record_unused_columns(chunk.frame)
            yield batch
        for index, (count, location, example) in self._text_cells.items():
            if self._has_numbers[index]:
                self._report.record_invalid(count, "not a number", location, example)
            else:
                heading = columns.headings[columns.value_columns[index].column_index]
                self._report.record_ignored("columns of text", [heading])

    def check_header(self, columns: ColumnRoles) -> None:
        """Raises UserError if the header of a very wide table names too many channels."""
        if len(columns.value_columns) > MAX_KEY_COLUMNS and not (
            columns.detector_indices or columns.measure_indices
        ):
            pattern = columns.layout.detector_pattern
            prefix = self._report.detector_prefix
            headings = {(value.detector, value.measure) for value in columns.value_columns}
            names = {
                _build_channel_name((), False, heading, pattern, prefix) for heading in headings
            }
            self._report.check_header_channels(filter(None, names))

    def _record_unused_columns(self, frame: pl.DataFrame) -> None:
        columns = self._columns
        non_measures = set(columns.non_measure_indices)
        for position in columns.unused_indices:
            if len(cells := frame.to_series(position).drop_nulls().head(_SAMPLE_ROW_COUNT)):
                category = "columns"
                if position in non_measures:
                    has_numbers = cells.cast(pl.String).str.contains(r"^\W*\d[\d\W]*$").any()
                    category = _NON_MEASURES_CATEGORY if has_numbers else "columns of text"
                self._report.record_ignored(
                    category, [columns.headings[position] or f"#{position + 1}"]
                )

    def _record_detector_candidates(self, cells: pl.Series, column: str | int) -> None:
        """Record up to two names from an unused column that may identify detectors."""
        names = cells.drop_nulls().unique().cast(pl.String)
        has_repeated_names = _MIN_ROWS_PER_DETECTOR * len(names) <= cells.count()
        # A column headed "Loop" may hold that loop's counts.
        is_label = str(column).lower().endswith("id") or names.str.contains(r"\p{L}").all()
        if has_repeated_names and is_label:
            self._report.detector_candidates.setdefault(column, set()).update(names.head(2))

    def _build_batch(self, chunk: RowChunk) -> Batch:
        frame = chunk.frame
        columns = self._columns
        values, is_text = self._parse_values(frame)
        channels = np.broadcast_to(self._compute_channel_indices(frame), values.shape)
        times, fills_day = self._time_reader.read_times(chunk, columns)
        is_valid = ~np.isnan(values)  # updated by each check below
        if not self._has_numbers.all():
            self._has_numbers |= is_valid.any(axis=0)
        is_excluded = channels == EXCLUDED_CHANNEL
        self._report.counts.excluded += int(
            np.count_nonzero(is_excluded & (is_valid | (is_text & self._has_numbers)))
        )
        is_valid &= ~is_excluded
        self._count_text_cells(frame, is_text & ~is_excluded)

        def reject_cells(
            invalid_mask: BoolArray, cause: str, example_positions: tuple[int, ...] | None = None
        ) -> None:
            if invalid_mask.any() and (rejected_mask := is_valid & invalid_mask).any():
                row_index, column_index = divmod(int(rejected_mask.argmax()), values.shape[1])
                example_positions = example_positions or (
                    columns.value_columns[column_index].column_index,
                )
                example = " ".join(
                    str(frame[row_index, position])
                    for position in example_positions
                    if frame[row_index, position] is not None
                )
                self._report.record_invalid(
                    int(rejected_mask.sum()),
                    cause,
                    self._report.format_location(row_index),
                    example,
                )
                is_valid[rejected_mask] = False

        if chunk.overlong_mask is not None:
            reject_cells(
                chunk.overlong_mask[:, None], "more cells than the header has", columns.key_indices
            )
        reject_cells(~fills_day, "the row's values do not fill its day", columns.key_indices)
        reject_cells(
            times == NO_TIME,
            f"not a time in {self._time_reader.dates.zone.key}",
            columns.time_indices,
        )
        reject_cells(
            channels == UNNAMED_CHANNEL, "no usable detector name", columns.detector_indices
        )
        for position, codes in zip(
            columns.flag_indices, self._layout.invalid_if.values(), strict=True
        ):
            cause = f"the row's {columns.headings[position]!r} says that it is no measurement"
            reject_cells(
                _match_codes(frame.to_series(position), codes)[:, None], cause, (position,)
            )
        missing_codes = [
            self._layout.missing + value.missing_codes for value in columns.value_columns
        ]
        for code in sorted(set().union(*missing_codes)):
            column_mask = np.array([code in codes for codes in missing_codes])
            reject_cells((values == code) & column_mask, "a code for a missing value")
        reject_cells(np.abs(values) > MAX_MAGNITUDE, "too large a number")

        values[~is_valid] = np.nan
        if any(value.divisor != 1 for value in columns.value_columns):
            values /= [value.divisor for value in columns.value_columns]
        times = np.broadcast_to(times, values.shape)
        if self._observer:
            self._observer(Batch(times, channels, values), (columns, frame))
        has_time_and_channel = (channels >= 0) & (times != NO_TIME)
        if self._should_sum_rows or self._layout.per_vehicle:
            row_ids, label_ids = (
                ids.repeat(values.shape[1]) for ids in self._compute_row_ids(frame, is_text)
            )
            batch = Batch(times.ravel(), channels.ravel(), values.ravel(), row_ids, label_ids)
            return batch[has_time_and_channel.ravel()]
        if has_time_and_channel.all():
            return Batch(times.ravel(), channels.ravel(), values.ravel())
        return Batch(
            times[has_time_and_channel],
            channels[has_time_and_channel],
            values[has_time_and_channel],
        )

    def _compute_row_ids(
        self, frame: pl.DataFrame, is_text: BoolArray
    ) -> tuple[IntArray, IntArray]:
        """Returns `Batch.row_ids` and `Batch.label_ids`, each of shape (row_count,)."""
        columns = self._columns
        unique_ids = create_row_ids(len(frame))
        if self._layout.per_vehicle:
            # Equal rows of one file are several vehicles, and those of two files are an overlap.
            hashes = pl.DataFrame({"hash": hash_columns(frame, range(len(columns.headings)))})
            copies = hashes.with_columns(copy=pl.int_range(pl.len()).over("hash"))
            return hash_columns(copies, [0, 1]), unique_ids
        has_label = is_text[:, ~self._has_numbers].any(axis=1)
        for position in columns.unused_indices:
            has_label |= frame.to_series(position).is_not_null().to_numpy()
        positions = np.array([value.column_index for value in columns.value_columns])
        label_hashes = hash_columns(
            frame, [*columns.unused_indices, *positions[~self._has_numbers].tolist()]
        )
        # Where the measure is a column, a class's count and speed are two rows and share an id.
        row_hashes = (
            label_hashes
            if columns.measure_indices
            else hash_columns(frame, [*columns.unused_indices, *positions.tolist()])
        )
        # Without a label, such as the vehicle class, equal rows may be equal parts of a total.
        row_ids = np.where(has_label, row_hashes, unique_ids)
        label_ids = np.where(has_label, label_hashes, unique_ids)
        return row_ids, label_ids

    def _parse_values(self, frame: pl.DataFrame) -> tuple[FloatArray, BoolArray]:
        """Return the values (NaN if absent) and the mask of cells with non-numeric text."""
        series = frame.get_columns()
        cells = [series[value.column_index] for value in self._columns.physical_value_columns]
        values = np.empty((len(frame), len(self._columns.value_columns)))
        values[:, len(cells) :] = 1  # the vehicle count of `layout.per_vehicle`
        is_text = np.zeros(values.shape, dtype=bool)
        is_numeric = np.array([column.dtype.is_numeric() for column in cells], dtype=bool)
        # Concatenate the columns, so that the number of parser calls does not grow with them.
        for indices, dtype in (
            (is_numeric.nonzero()[0], pl.Float64),
            ((~is_numeric).nonzero()[0], pl.String),
        ):
            if indices.size:
                selected = (cells[index] for index in indices)
                concatenated = pl.concat(
                    [column if column.dtype == dtype else column.cast(dtype) for column in selected]
                )
                try:
                    numbers, text_mask = self._number_reader.parse_cells(concatenated)
                except AmbiguousNumberError as error:
                    self._report.line_number += error.index % len(frame)
                    raise
                values[:, indices] = numbers.reshape(len(indices), -1).T
                is_text[:, indices] = text_mask.reshape(len(indices), -1).T
        return values, is_text

    def _count_text_cells(self, frame: pl.DataFrame, is_text: BoolArray) -> None:
        for index in np.flatnonzero(is_text.any(axis=0)).tolist() if is_text.any() else ():
            row = int(is_text[:, index].argmax())
            text = frame[row, self._columns.value_columns[index].column_index]
            summary = self._text_cells.get(
                index, _TextCellSummary(0, self._report.format_location(row), text)
            )
            cell_count = summary.cell_count + int(is_text[:, index].sum())
            self._text_cells[index] = summary._replace(cell_count=cell_count)

    def _compute_channel_indices(self, frame: pl.DataFrame) -> IntArray:
        """Return each cell's channel index, computed once per distinct row key and heading."""
        columns = self._columns
        keys, codes = factorize_rows(frame, columns.detector_indices + columns.measure_indices)
        headings = [(value.detector, value.measure) for value in columns.value_columns]
        heading_indices = {heading: index for index, heading in enumerate(dict.fromkeys(headings))}
        channel_indices = [
            self._get_channel_index(
                key,
                bool(columns.measure_indices),
                heading,
                self._layout.detector_pattern,
                self._report.detector_prefix,
            )
            for key in keys
            for heading in heading_indices
        ]
        lookup_table = np.array(channel_indices).reshape(len(keys), -1)[
            :, [heading_indices[heading] for heading in headings]
        ]
        return lookup_table.take(codes, axis=0)


def _build_channel_name(
    cells: tuple[str, ...],
    has_measure_cell: bool,
    heading: tuple[str, str],
    pattern: str | None,
    prefix: str,
) -> str | None:
    """Build a channel name from a row's key `cells` and a column's (detector, measure) `heading`.

    With `has_measure_cell`, the last cell is the measure. Returns None if the name is unusable.
    """
    parts = ["" if cell.strip().lower() in NULL_MARKERS else cell for cell in cells]
    last_part, measure = heading
    measure = parts.pop() if has_measure_cell else measure
    parts += [last_part] if last_part else []
    # pandas writes integers as 1345.0 if their column has a missing value.
    normalized_parts = (re.sub(r"^(\d+)\.0$", r"\1", part.strip()) for part in parts)
    detector = "_".join(normalized_parts) if all(parts) else ""
    if pattern and (match := re.search(pattern, detector)):
        detector = match[1] or ""
    if prefix and (detector or not parts):
        detector = f"{prefix}_{detector}" if parts else prefix
    return parse_channel_name(detector, measure)


def _match_codes(cells: pl.Series, codes: tuple[float | str, ...]) -> BoolArray:
    """Return the mask of cells that equal one of `codes`, as a number or as caseless text."""
    texts = cells.cast(pl.String).str.strip_chars().str.to_lowercase()
    numbers = texts.str.strip_chars_end(" %").str.replace(",", ".").cast(pl.Float64, strict=False)
    mask = texts.is_in([code.lower() for code in codes if isinstance(code, str)])
    mask |= numbers.is_in([float(code) for code in codes if not isinstance(code, str)])
    return mask.fill_null(False).to_numpy()
