"""Detects each file's format, and reads it as batches of readings."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sensorpca.formats.errors import (
    AuxiliaryTableError,
    LayoutError,
    NotALogError,
    NoTimeColumnError,
)
from sensorpca.formats.layouts import NAME_SOURCES, Layout
from sensorpca.formats.messages.subscriptions import Subscription
from sensorpca.formats.tables.columns import (
    ColumnRoles,
    detect_table_structure,
    find_matching_format,
)
from sensorpca.formats.times.date_formats import DateParser, MonthFirstError
from sensorpca.logs.decoding.csv_conversion import CONVERTED_LAYOUT, iter_xml_chunks
from sensorpca.logs.decoding.files import READ_ERRORS, iter_text_chunks, open_decompressed
from sensorpca.logs.decoding.tables import Table, TextTable, open_binary_tables
from sensorpca.logs.duplicates.summation import EmptyPeriodTracker
from sensorpca.logs.parsing.message_reader import MessageReader, is_json_capture
from sensorpca.logs.parsing.table_reader import BatchObserver, TableReader
from sensorpca.logs.parsing.times import TableTimeReader, resolve_dst_folds
from sensorpca.logs.read_report import Batch, ReadReport
from sensorpca.util.durations import MINUTE
from sensorpca.util.errors import UserError

Progress = Callable[[int, int], None]

_PRECHECK_COLUMN_COUNT = 25_000  # above the default of max_channels
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_LOG_SUFFIXES = {".csv", ".tsv", ".parquet", ".xlsx", *_JSON_SUFFIXES}


class LogReader:
    """Reads the files of one log, skipping and reporting those that are not logs."""

    def __init__(
        self,
        layout: Layout,
        subscriptions: Sequence[Subscription],
        date_reader: DateParser,
        report: ReadReport,
        observer: BatchObserver | None = None,
    ) -> None:
        self._observer = observer
        self._layout = layout
        self._date_reader = date_reader
        self._report = report
        self._time_reader = TableTimeReader(date_reader, report, layout)
        self._table_reader = TableReader(
            self._time_reader, report, observer, layout.duplicates == "sum"
        )
        self._empty_periods = EmptyPeriodTracker()
        self._message_reader = MessageReader(subscriptions, date_reader.zone.key, report, layout)

    def read_files(self, paths: Sequence[Path], progress: Progress) -> Iterator[Batch]:
        report = self._report
        bytes_read = 0
        total_bytes = sum(path.stat().st_size for path in paths)
        errors = []
        for path in paths:
            report.path = path
            report.sheet_label = report.sheet_name = ""
            report.line_number = 0
            file_size = path.stat().st_size
            try:
                with path.open("rb") as file:
                    for batch in self._read_file(path, file):
                        report.check_batch_channels(batch)
                        yield batch
                        with suppress(ValueError):  # the file is closed once it is fully read
                            progress(bytes_read + file.tell(), total_bytes)
            except MonthFirstError:
                raise
            except UserError as error:
                has_log_suffix = bool(_get_suffixes(path) & _LOG_SUFFIXES)
                if not isinstance(error, AuxiliaryTableError if has_log_suffix else NotALogError):
                    raise self._add_error_location(error) from None
                errors.append((not has_log_suffix, self._add_error_location(error)))
                report.guessed_encodings.pop(path, None)
                report.record_ignored("files that are not logs", [path.name])
            except READ_ERRORS as error:
                cause = str(error).partition("\n")[0]
                raise UserError(f"{path} cannot be read: {cause}") from None
            bytes_read += file_size
            progress(bytes_read, total_bytes)
        if errors and not report.format_counts:
            # Prefer the error of the first file that has a log's suffix.
            _, first_error = min(errors, key=itemgetter(0))
            raise first_error
        if zero_counts := self._empty_periods.create_zero_counts():
            yield zero_counts
        report.has_end_timestamps |= self._time_reader.joiner.has_end_timestamps
        if self._date_reader.ambiguous_date:
            raise UserError(
                f"{self._time_reader.ambiguous_date_location}: nothing in the log tells whether "
                f"{self._date_reader.ambiguous_date!r} has the day or the month first; "
                f"say so with --set layout.day_first=true or false{self._format_hint_suffix()}"
            )

    def _add_error_location(self, error: UserError) -> UserError:
        cause, keys = (
            (error.cause, error.suggested_keys) if isinstance(error, LayoutError) else (error, {})
        )
        if self._report.format_hint:
            return UserError(
                f"{self._report.format_location()}: {cause}{self._format_hint_suffix()}"
            )
        error_type = NoTimeColumnError if isinstance(error, NoTimeColumnError) else LayoutError
        return error_type(f"{self._report.format_location()}: {cause}", keys)

    def _format_hint_suffix(self) -> str:
        return self._report.format_hint and f" ({self._report.format_hint})"

    def _read_file(self, path: Path, file: BinaryIO) -> Iterator[Batch]:
        layout = self._layout
        report = self._report
        stream, head = open_decompressed(file)
        unicode_encoding = json.detect_encoding(head)
        head_text = head.decode(unicode_encoding, "ignore").lstrip()
        if tables := open_binary_tables(stream, head, layout, report):
            yield from self._read_tables(tables)
        elif re.match(r"<(\?xml|!--|detector\b)", head_text):
            report.sheet_label = "table of <interval>"
            yield from self._read_tables(
                [TextTable(iter_xml_chunks(stream), CONVERTED_LAYOUT, report, "XML")]
            )
        elif (is_json := is_json_capture(head_text)) or (
            layout.capture and head_text[:1] not in "{["
        ):
            report.format_counts[f"captured by mosquitto_sub {'-F %j' if is_json else '-v'}"] += 1
            # Binary payloads are captured verbatim, and must not fail the whole file's decoding.
            chunks = iter_text_chunks(
                stream, layout.encoding or unicode_encoding, report, "surrogateescape"
            )
            for batch in self._message_reader.read_capture(chunks, is_json):
                report.captured_channels.update(np.unique(batch.channels).tolist())
                yield batch
        else:
            yield from self._read_text(path, iter_text_chunks(stream, layout.encoding, report))

    def _read_text(self, path: Path, chunks: Iterator[str]) -> Iterator[Batch]:
        first_chunk = next(chunks, "")
        chunks = chain([first_chunk], chunks)
        if not first_chunk or first_chunk.isspace():
            self._report.record_ignored("empty files", [path.name])
        elif _get_suffixes(path) & _JSON_SUFFIXES or re.match(r"[\s\[]*\{", first_chunk):
            if self._layout.per_vehicle:
                raise UserError("layout.per_vehicle applies to tables, not to JSON")
            self._report.format_counts["JSON messages"] += 1
            self._update_detector_prefix()
            batches = map(self._notify_observer, self._message_reader.read_json_lines(chunks))
            yield from resolve_dst_folds(
                batches, self._message_reader.payload_decoder.time_parser.fold_offsets
            )
        else:
            yield from self._read_tables([TextTable(chunks, self._layout, self._report)])

    def _notify_observer(self, batch: Batch) -> Batch:
        if self._observer:
            column = Batch(batch.times[:, None], batch.channels[:, None], batch.values[:, None])
            self._observer(column, None)
        return batch

    def _update_detector_prefix(self) -> None:
        parts = []
        for origin in filter(self._layout.get_name_pattern, NAME_SOURCES):
            name = self._report.get_origin_names()[origin]
            match = re.search(self._layout.get_name_pattern(origin) or "", name)
            if not (match and match[1]):
                raise UserError(f"layout.detector_in_{origin}_name finds no detector in {name!r}")
            parts.append(match[1])
        self._report.detector_prefix = "_".join(parts)

    def _read_tables(self, tables: list[Table]) -> Iterator[Batch]:
        """Read a file's tables, skipping those that are not logs. Raises NotALog if none is."""
        report = self._report
        errors = []
        for table in tables:
            self._set_current_sheet(table)
            try:
                header_index, columns = self._find_columns(table)
            except NotALogError as error:
                errors.append(error)
                report.record_ignored("sheets that are not logs", filter(None, [table.sheet]))
                continue
            report.format_counts[f"{table.kind}: {columns.describe_roles()}"] += 1
            report.has_end_timestamps |= columns.has_end_timestamps
            self._update_detector_prefix()
            batches = self._table_reader.read_table(table, header_index, columns)
            is_per_vehicle = bool(columns.layout.per_vehicle)
            rounding_minutes = columns.layout.rounding_minutes
            for batch in resolve_dst_folds(batches, self._date_reader.fold_offsets, is_per_vehicle):
                if is_per_vehicle and rounding_minutes:
                    self._empty_periods.add_vehicles(
                        batch, report.channel_names, rounding_minutes * MINUTE
                    )
                yield batch
        if len(errors) == len(tables):
            self._set_current_sheet(tables[0])
            raise errors[0]

    def _set_current_sheet(self, table: Table) -> None:
        if name := table.sheet:
            report = self._report
            report.sheet_label = f"sheet {name!r}"
            report.sheet_name = name
            report.line_number = 0

    def _find_columns(self, table: Table) -> tuple[int, ColumnRoles]:
        """Return the header's row index and the column roles."""
        report = self._report
        rows = table.read_head_rows()
        should_suggest_format = isinstance(table, TextTable) and not (
            self._layout.values or report.format_counts
        )
        if should_suggest_format and (name := find_matching_format(rows, table.titles)):
            report.format_hint = f"the header of {report.path.name} fits --format {name}"
        if (
            max(map(len, rows), default=0) > 2 * _PRECHECK_COLUMN_COUNT
        ):  # assigning all roles is slow
            with suppress(LayoutError):
                left_rows = [row[:_PRECHECK_COLUMN_COUNT] for row in rows]
                _, columns = detect_table_structure(
                    left_rows, self._layout, table.titles, table.header
                )
                self._table_reader.check_header(columns)
        return detect_table_structure(rows, self._layout, table.titles, table.header)


def _get_suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}
