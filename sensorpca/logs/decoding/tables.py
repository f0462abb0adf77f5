"""Reads the cells of text and Parquet tables, for logs and plain tables. Assigns no roles."""

import csv
import gzip
import io
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, starmap
from typing import Any, BinaryIO

import msgspec
import numpy as np
import polars as pl

from sensorpca.formats.errors import NotALogError, NoTimeColumnError
from sensorpca.formats.headings import MAX_KEY_COLUMNS, Row
from sensorpca.formats.layouts import Layout
from sensorpca.formats.tables.columns import ColumnRoles
from sensorpca.logs.decoding.csv_conversion import (
    CONVERTED_LAYOUT,
    WORKBOOK_SIGNATURES,
    read_workbook_sheets,
)
from sensorpca.logs.read_report import ReadReport
from sensorpca.util.arrays import BoolArray, IntArray
from sensorpca.util.errors import UserError
from sensorpca.util.threads import prefetch

_SEPARATORS = ",;\t|"
_HEAD_ROW_COUNT = 50
_SNIFF_CHARACTER_COUNT = 1 << 13  # the time to sniff grows with the sample
_CELLS_PER_FRAME = 1 << 20
_MAX_TITLE_CHARACTERS = 10_000  # per sheet


class RowChunk(msgspec.Struct, frozen=True):
    """Consecutive rows of a table, with the columns named by position."""

    frame: pl.DataFrame
    overlong_mask: BoolArray | None = None  # rows with more cells than the header
    cell_counts: IntArray | None = None  # per row; only with `layout.gaps_unmarked`


def open_binary_tables(
    stream: BinaryIO, head: bytes, layout: Layout, report: ReadReport
) -> list[Table]:
    """Return the tables of a Parquet file or workbook, or [] for any other file."""
    if head.startswith(b"PAR1"):
        return [ParquetTable(stream, layout, report)]
    if head.startswith(WORKBOOK_SIGNATURES):
        sheets = read_workbook_sheets(stream)
        titles = "\n".join(text[:_MAX_TITLE_CHARACTERS] for text in sheets.values())
        if not (names := [name for name in sheets if layout.sheet in (None, name)]):
            raise NotALogError(f"no sheet to read among {list(sheets)}; check layout.sheet")
        return [
            TextTable(iter([sheets[name]]), CONVERTED_LAYOUT, report, "workbook", name, titles)
            for name in names
        ]
    return []


class TextTable:
    """Delimited text, in chunks of complete lines. Only the dialect keys of `layout` apply.

    For a workbook, `sheet` is the sheet's name and `titles` the leading text of all its sheets.
    """

    header: int | None = None  # the header's row index; None means that it must be detected

    def __init__(
        self,
        chunks: Iterator[str],
        layout: Layout,
        report: ReadReport,
        kind: str = "",
        sheet: str = "",
        titles: str = "",
    ) -> None:
        self.sheet = sheet
        self.titles = titles
        self._report = report
        self._lines = next(chunks).split("\n", _HEAD_ROW_COUNT)
        self._chunks = chunks
        self._known_separator = layout.separator or find_separator(self._lines[:_HEAD_ROW_COUNT])
        self.separator = self._known_separator or ","
        self._is_quoted = layout.quoted
        self.kind = kind or f"text separated by {self.separator!r}"
        self.decimal = layout.decimal
        # Columns with only plain numbers in the last chunk. Parsing these as floats is faster.
        self.plain_number_columns: set[int] = set()

    def read_head_rows(self) -> list[Row]:
        """Return the first rows, which include the header."""
        return [[cell.strip() for cell in row] for _, row in self._head_rows]

    @cached_property
    def _head_rows(self) -> list[tuple[int, list[str]]]:
        try:
            return list(self._split_rows(self._lines[:_HEAD_ROW_COUNT]))
        except csv.Error as error:
            raise (NotALogError if self._known_separator else NoTimeColumnError)(
                f"it is no log: {error}"
            ) from None

    def iter_nonempty_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield (line number, cells) for each non-empty row. Consecutive spaces count as one."""
        lines: Iterable[str] = chain.from_iterable(map(io.StringIO, self._iter_text_from(0)))
        rows = self._split_rows(
            map(str.strip, lines) if self.separator == " " else lines, skip_initial_space=True
        )
        return ((line_number, row) for line_number, row in rows if any(map(str.strip, row)))

    def _split_rows(
        self, lines: Iterable[str], skip_initial_space: bool = False
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield (1-based number of the last line, cells) for each row."""
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self._is_quoted else csv.QUOTE_NONE,
            skipinitialspace=skip_initial_space,
        )
        return ((reader.line_num, row) for row in reader)

    def _iter_text_from(self, line_index: int) -> Iterator[str]:
        return chain(["\n".join(self._lines[line_index:])], self._chunks)

    def iter_row_chunks(self, header_index: int, columns: ColumnRoles) -> Iterator[RowChunk]:
        """Yield the rows below row `header_index`, in chunks of bounded size."""
        header_line_count = self._head_rows[header_index][0] if header_index >= 0 else 0
        self._parser_line_number = header_line_count + 1  # runs ahead of `report.line_number`
        try:
            for line_number, chunk in prefetch(
                self._parse_chunks(self._iter_text_from(header_line_count), columns)
            ):
                self._report.line_number = line_number
                yield chunk
        except UserError:
            self._report.line_number = self._parser_line_number
            raise

    def _parse_chunks(
        self, chunks: Iterator[str], columns: ColumnRoles
    ) -> Iterator[tuple[int, RowChunk]]:
        remainder = ""
        for chunk in chunks:
            text, remainder = remainder + chunk, ""
            if self._is_quoted and '"' in text and text.count('"') % 2:
                # A quoted line break may straddle two chunks.
                split_index = text.rfind("\n", 0, text.rfind('"')) + 1
                if not split_index and len(text) > len(chunk):
                    raise self._create_quote_error(text)
                text, remainder = text[:split_index], text[split_index:]
            if text:
                rows = self._parse_chunk(text, columns)
                yield self._parser_line_number, rows
                self._parser_line_number += text.count("\n") if '"' in text else len(rows.frame)
        if remainder:
            raise self._create_quote_error(remainder)

    def _parse_chunk(self, text: str, columns: ColumnRoles) -> RowChunk:
        column_count = len(columns.headings)  # one extra column detects overlong rows
        # Names, dates and hours repeat, so categoricals save memory. Full timestamps may not.
        categorical_positions = {
            index for index in columns.key_indices if (index,) != columns.time_indices
        }
        schema = {
            str(index): pl.Categorical(pl.Categories.random())
            if index in categorical_positions
            else pl.String
            for index in range(column_count + 1)
        }
        frame = None
        data = text.encode()
        if float_positions := self.plain_number_columns:
            frame = self._read_csv(
                data, schema | {str(index): pl.Float64 for index in float_positions}
            )
        if frame is None and (frame := self._read_csv(data, schema)) is None:
            raise self._create_quote_error(text)
        overlong_mask = cell_counts = None
        if frame[str(column_count)].count():
            overlong_mask = (
                (frame[str(column_count)].str.strip_chars() != "").fill_null(False).to_numpy()
            )
        if columns.layout.gaps_unmarked:
            # A trailing separator does not count as a cell.
            rows = self._split_rows(io.StringIO(text))
            cell_counts = np.array([len(row) - (row[-1:] == [""]) for _, row in rows])
        return RowChunk(frame, overlong_mask, cell_counts)

    def _read_csv(self, data: bytes, schema: dict[str, Any]) -> pl.DataFrame | None:
        """Return None if a cell does not match its type in `schema`, or a quote is unbalanced."""
        try:
            return pl.read_csv(
                data,
                has_header=False,
                separator=self.separator,
                quote_char='"' if self._is_quoted else None,
                schema=schema,
                truncate_ragged_lines=True,
                extra_columns="ignore",
                missing_columns="insert",
                raise_if_empty=False,
            )
        except pl.exceptions.ComputeError:
            return None

    def _create_quote_error(self, text: str) -> UserError:
        lines = enumerate(text.split("\n"))
        self._parser_line_number += next((index for index, line in lines if line.count('"') % 2), 0)
        return UserError(
            "unbalanced quote in this line or a later one; "
            "if quotes are literal text in this log, use --set layout.quoted=false"
        )


def find_separator(lines: list[str]) -> str | None:
    """The delimiter that CleverCSV detects in `lines`, or None if they have no common one."""
    import clevercsv  # slow to import

    text = "\n".join(line for line in lines if line.strip())
    sample = text[:_SNIFF_CHARACTER_COUNT].replace("\0", "")
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=_SEPARATORS)
    if dialect is None:
        raise NotALogError("its separator is unclear; name it, as in --set 'layout.separator=;'")
    return dialect.delimiter or None


class ParquetTable:
    """A Parquet file. Row numbers are reported as line numbers."""

    kind = "Parquet"
    header = 0
    separator = sheet = titles = ""

    def __init__(self, stream: BinaryIO, layout: Layout, report: ReadReport) -> None:
        self._report = report
        self.decimal = layout.decimal
        source = stream if isinstance(stream, gzip.GzipFile) else report.path
        # Polars panics on a zone such as +05:30 unless this is set. The stored instants are UTC.
        os.environ["POLARS_IGNORE_TIMEZONE_PARSE_ERROR"] = "1"
        scan = pl.scan_parquet(source, glob=False, hive_partitioning=False)
        conversions = starmap(_convert_column, enumerate(scan.collect_schema().dtypes()))
        self.scan = scan.with_columns(
            conversion for conversion in conversions if conversion is not None
        )
        self._schema = self.scan.collect_schema()

    def read_head_rows(self) -> list[Row]:
        """The header and the first rows."""
        rows = (
            self._select_columns(MAX_KEY_COLUMNS)
            .head(_HEAD_ROW_COUNT)
            .cast(pl.String)
            .fill_null("")
            .collect()
        )
        return [[name.strip() for name in self._schema], *rows.rows()]

    def _select_columns(self, column_count: int) -> pl.LazyFrame:
        dtypes = enumerate(self._schema.dtypes()[:column_count])
        return self.scan.select(
            _convert_unsupported_type(pl.nth(index), dtype).alias(str(index))
            for index, dtype in dtypes
        )

    def iter_row_chunks(self, header_index: int, columns: ColumnRoles) -> Iterator[RowChunk]:
        self._report.line_number = 1
        rows_per_frame = max(1, _CELLS_PER_FRAME // len(columns.headings))
        for frame in self._select_columns(len(self._schema)).collect_batches(
            chunk_size=rows_per_frame
        ):
            if len(frame):
                yield RowChunk(frame)
            self._report.line_number += len(frame)


Table = TextTable | ParquetTable


def _convert_column(index: int, dtype: pl.DataType) -> pl.Expr | None:
    """An expression for a Parquet column that cannot be cast to text as it is."""
    if isinstance(dtype, pl.Datetime) and (dtype.time_zone or "").startswith(("+", "-")):
        return pl.nth(index).dt.convert_time_zone("UTC")
    if dtype == pl.Binary:
        return pl.nth(index).map_batches(_decode_binary_column, pl.String, is_elementwise=True)
    return None


def _decode_binary_column(cells: pl.Series) -> pl.Series:
    distinct = cells.drop_nulls().unique()
    texts = pl.Series(map(_decode_binary_cell, distinct), dtype=pl.String)
    return cells.replace_strict(distinct, texts, default=None, return_dtype=pl.String)


def _decode_binary_cell(cell: bytes) -> str:
    """Printable UTF-8 as it is, and any other bytes, such as a UUID's, in hexadecimal."""
    text = cell.rstrip(b"\0").decode(errors="surrogateescape")
    return text if text and text.isprintable() else cell.hex()


def _convert_unsupported_type(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Replace cells of unsupported types, such as lists, by "?": neither a name nor a number."""
    if dtype.is_numeric() or dtype in (pl.Datetime, pl.Date, pl.Time):
        return column
    is_text = dtype in (pl.String, pl.Categorical, pl.Enum, pl.Boolean)
    return column.cast(pl.String) if is_text else pl.when(column.is_not_null()).then(pl.lit("?"))


def factorize_rows(
    frame: pl.DataFrame, positions: tuple[int, ...]
) -> tuple[list[tuple[str, ...]], IntArray]:
    """Return the distinct tuples of cells in the columns at `positions`, and each row's code."""
    keys: list[tuple[str, ...]] = [()]
    codes = np.zeros(len(frame), dtype=np.int64)
    for position in positions:
        cells, column_codes = factorize_column(frame.to_series(position))
        texts = cells.cast(pl.String).fill_null("").to_list()
        if keys == [()]:
            keys, codes = list(zip(texts)), column_codes
        else:
            pairs, codes = factorize_column(pl.Series(codes * len(texts) + column_codes))
            keys = [(*keys[pair // len(texts)], texts[pair % len(texts)]) for pair in pairs]
    return keys, codes


def factorize_column(column: pl.Series) -> tuple[pl.Series, IntArray]:
    """Return the distinct cells and each row's index into them, like `pandas.factorize`."""
    if isinstance(column.dtype, pl.Categorical):
        cells = column.dtype.categories.to_series()
        codes = column.to_physical().fill_null(len(cells))
        cells = cells.extend_constant(None, int(column.has_nulls()))
    else:
        cells = column.unique(maintain_order=True)
        codes = column.replace_strict(cells, pl.int_range(len(cells), eager=True))
    return cells, codes.to_numpy().astype(np.int64)
