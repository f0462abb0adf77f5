"""Reads tables with no time column: one observation per row, one variable per column."""

import csv
import logging
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from sensorpca.formats.headings import ROW_NUMBER_HEADING
from sensorpca.formats.layouts import Layout
from sensorpca.formats.tables.header_detection import AmbiguousHeaderError, find_plain_table_header
from sensorpca.logs.decoding.files import (
    READ_ERRORS,
    find_files,
    iter_text_chunks,
    open_decompressed,
)
from sensorpca.logs.decoding.tables import (
    ParquetTable,
    TextTable,
    find_separator,
    open_binary_tables,
)
from sensorpca.logs.parsing.numbers import AmbiguousNumberError, NumberReader
from sensorpca.logs.read_report import ReadReport
from sensorpca.stream.readings import MAX_MAGNITUDE, DetectorSettings
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.errors import UserError

log = logging.getLogger(__name__)


class PlainTable(NamedTuple):
    names: tuple[str, ...]  # of the numeric columns
    rows: FloatArray  # shape (row_count, len(names)); NaN is missing
    texts: dict[str, list[str]]  # the non-numeric columns, by name


_ROWS_PER_CHUNK = 10_000


def read_plain_table(sources: Sequence[str], layout: Layout) -> PlainTable:
    """Read and concatenate files by column name. Without a header, names are `x1`, `x2`, …."""
    tables = []
    report = ReadReport(DetectorSettings())
    for report.path in find_files(sources):
        report.line_number = 0
        try:
            tables.append(_read_file(report.path, layout, report))
        except (UserError, csv.Error, *READ_ERRORS) as error:
            raise UserError(f"{report.format_location()}: {error}".partition("\n")[0]) from None
        if set(tables[-1].names) != set(tables[0].names):
            raise UserError(f"{report.path} has other columns of numbers than the first file")
    for note in report.format_notes():
        log.warning("%s", note)

    names = tables[0].names
    rows = np.vstack([table.rows[:, np.argsort(table.names)] for table in tables])
    rows = rows[:, np.argsort(names).argsort()]
    rows[np.isin(rows, layout.missing) | (np.abs(rows) > MAX_MAGNITUDE)] = np.nan
    texts = {
        name: [cell for table in tables for cell in table.texts.get(name, [""] * len(table.rows))]
        for name in dict.fromkeys(name for table in tables for name in table.texts)
    }
    return PlainTable(names, rows, texts)


def _read_file(path: Path, layout: Layout, report: ReadReport) -> PlainTable:
    with path.open("rb") as file:
        stream, head = open_decompressed(file)
        tables = open_binary_tables(stream, head, layout, report)
        table = tables[0] if tables else _open_text_table(stream, layout, report)
        if isinstance(table, ParquetTable):
            return _convert_typed_frame(table.scan.collect())
        return _CellGrid(table, layout, report).to_plain_table()


def _open_text_table(stream: BinaryIO, layout: Layout, report: ReadReport) -> TextTable:
    text = "".join(iter_text_chunks(stream, layout.encoding, report))
    if not layout.separator:
        # A space-separated table may have a title with a comma, so detect from the last lines.
        last_lines = text[-(1 << 16) :].rstrip().split("\n")[-20:]
        separator = find_separator(last_lines[-1:]) and find_separator(last_lines)
        layout = replace(layout, separator=separator or " ")
    return TextTable(iter([text]), layout, report)


def _convert_typed_frame(frame: pl.DataFrame) -> PlainTable:
    columns = [column for column in frame if not ROW_NUMBER_HEADING.fullmatch(column.name)]
    numeric = [column for column in columns if column.dtype.is_numeric()]
    if not numeric:
        raise UserError("no column holds numbers")
    texts = {
        column.name: ["" if cell is None else str(cell) for cell in column.to_list()]
        for column in columns
        if not column.dtype.is_numeric()
    }
    rows = np.array([column.to_numpy() for column in numeric], dtype=float).T
    return PlainTable(tuple(column.name for column in numeric), rows, texts)


def _find_numeric_columns(has_number: BoolArray, is_text_cell: BoolArray) -> BoolArray:
    """Return the mask of columns with at least one number, and no more text cells than numbers.

    Both arguments have shape (row_count, column_count).
    """
    return np.asarray(has_number.sum(axis=0) >= np.maximum(is_text_cell.sum(axis=0), 1))


class _CellGrid:
    """A table's cells in one series, since 100,000 short series are far slower than one long one.

    `_cell_indices`, of shape (row_count, column_count), has each cell's index in that series.
    """

    def __init__(self, table: TextTable, layout: Layout, report: ReadReport) -> None:
        self._layout = layout
        self._report = report
        self._separator = table.separator
        rows = table.iter_nonempty_rows()
        chunks = []
        lengths = []
        self._line_numbers: list[int] = []
        while chunk_rows := list(islice(rows, _ROWS_PER_CHUNK)):
            self._line_numbers += [line_number for line_number, _ in chunk_rows]
            lengths += [len(row) for _, row in chunk_rows]
            chunks.append(pl.Series([*chain.from_iterable(row for _, row in chunk_rows)]))
        if not chunks:
            raise UserError("there is no table here")
        self._cells = pl.concat([*chunks, pl.Series([""])])
        self._row_lengths = np.array(lengths)
        # A short row is padded with the empty cell at the end.
        column_indices = np.arange(self._row_lengths.max())
        row_offsets = self._row_lengths.cumsum() - self._row_lengths
        padding_index = len(self._cells) - 1
        self._cell_indices = np.where(
            column_indices < self._row_lengths[:, None],
            row_offsets[:, None] + column_indices,
            padding_index,
        )
        if layout.transposed:
            self._check_row_lengths(0, self._row_lengths != lengths[0])
            self._cell_indices = self._cell_indices.T
            self._row_lengths = np.full(len(column_indices), len(lengths))
            self._line_numbers = [0] * len(column_indices)

    def to_plain_table(self) -> PlainTable:
        try:
            numbers, text_mask = NumberReader(self._layout.decimal, self._separator).parse_cells(
                self._cells
            )
        except AmbiguousNumberError as error:
            self._report.line_number = self._line_numbers[
                np.argwhere(self._cell_indices == error.index)[0, 0]
            ]
            raise
        values = numbers[self._cell_indices]
        is_text_cell = text_mask[self._cell_indices]
        has_number = ~np.isnan(values)
        is_nonempty = has_number | is_text_cell
        # Classify by the lower half first, so that title rows do not make a column non-numeric.
        is_numeric = _find_numeric_columns(
            has_number[len(values) // 2 :], is_text_cell[len(values) // 2 :]
        )
        if not is_numeric.any():
            raise UserError("no column holds numbers; check layout.separator")
        try:
            first_row_index, header_index = find_plain_table_header(
                values[:, is_numeric], is_text_cell[:, is_numeric], self._layout
            )
        except AmbiguousHeaderError as error:
            self._report.line_number = self._line_numbers[error.row_index]
            raise
        is_numeric = _find_numeric_columns(
            has_number[first_row_index:], is_text_cell[first_row_index:]
        )

        lengths = self._row_lengths[first_row_index:]
        headings = (
            []
            if header_index is None
            else self._get_texts(
                self._cell_indices[header_index, : self._row_lengths[header_index]]
            )
        )
        if (
            len(headings) + 1 == lengths.min()
            and is_nonempty[first_row_index:, len(headings)].any()
        ):
            headings.insert(0, "")  # R gives its column of row names no heading
        if self._separator == " " or not headings:  # a missing cell cannot be located
            self._check_row_lengths(first_row_index, lengths != np.bincount(lengths).argmax())
        if headings:
            self._check_row_lengths(
                first_row_index, is_nonempty[first_row_index:, len(headings) :].sum(axis=1) > 0
            )
            is_numeric[0] &= not ROW_NUMBER_HEADING.fullmatch(headings[0].lower())
        headings += [""] * (len(is_numeric) - len(headings))
        names = np.array([heading or f"x{index}" for index, heading in enumerate(headings, 1)])
        if len(set(names)) < len(names):
            raise UserError(
                f"two columns are headed {Counter(names.tolist()).most_common(1)[0][0]!r}"
            )

        for row, column in np.argwhere(is_invalid := is_text_cell[first_row_index:] & is_numeric)[
            :1
        ]:
            self._report.line_number = self._line_numbers[first_row_index + row]
            cause = (
                f"{is_invalid.sum()} cells of text among numbers are taken as gaps, the first being"
            )
            example = self._cells[int(self._cell_indices[first_row_index + row, column])]
            self._report.record_invalid(0, cause, self._report.format_location(), example)
        is_text_column = is_text_cell[first_row_index:].any(axis=0) & ~is_numeric
        mixed_columns = names[is_text_column & has_number[first_row_index:].any(axis=0)].tolist()
        self._report.record_ignored("columns with more text than numbers", mixed_columns)
        texts = {
            str(names[index]): self._get_texts(self._cell_indices[first_row_index:, index])
            for index in is_text_column.nonzero()[0]
        }
        return PlainTable(
            tuple(names[is_numeric].tolist()), values[first_row_index:, is_numeric], texts
        )

    def _check_row_lengths(self, first_row_index: int, has_wrong_length: BoolArray) -> None:
        if has_wrong_length.any():
            self._report.line_number = self._line_numbers[
                first_row_index + int(has_wrong_length.argmax())
            ]
            raise UserError("this row has more or fewer cells than the others; write NA for a gap")

    def _get_texts(self, indices: IntArray) -> list[str]:
        return self._cells.gather(indices).str.strip_chars().to_list()
