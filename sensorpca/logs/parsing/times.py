"""Vectorised parsing of time columns, with the rules of `sensorpca.formats.times`.

A log sorted by detector has as many times as rows, which is too many to parse individually. Polars
parses the common formats, and `DateParser` parses each distinct remaining time.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from sensorpca.formats.layouts import Layout
from sensorpca.formats.tables.columns import ColumnRoles
from sensorpca.formats.times.date_formats import DateParser
from sensorpca.formats.times.instants import (
    MAX_TIMESTAMP,
    NUMBER_PATTERN,
    QUARTER_HOUR,
    get_utc_offset,
    infer_epoch_unit,
)
from sensorpca.formats.times.parts import TimeJoiner
from sensorpca.formats.times.slots import list_slot_starts
from sensorpca.logs.decoding.tables import RowChunk, factorize_column, factorize_rows
from sensorpca.logs.read_report import Batch, ReadReport
from sensorpca.util.arrays import BoolArray, IntArray
from sensorpca.util.durations import DAY, MINUTE, SECOND
from sensorpca.util.errors import UserError

NO_TIME = np.iinfo(np.int64).min

_COMMON_FORMAT_PATTERN = re.compile(
    r"(\d{4}(?P<after_year>[-/.])\d\d?[-/.]\d\d?|\d\d?(?P<before_year>[-/.])\d\d?[-/.]\d{4})"
    r"(?P<between>[T ])\d\d?:\d\d(?P<seconds>:\d\d(\.(?P<fraction>\d+))?)?"
    r"(?P<zone>Z|(?P<hours>[+-][01]\d)(:?(?P<minutes>[0-5]\d))?)?"
)
_EPOCH_LENGTHS = (10, 13)  # no compact date has so many digits
_RUN_SAMPLE_ROW_COUNT = 16  # rows sampled to decide on run-length encoding
_MAX_FORMAT_COUNT = 4  # two UTC offsets, each with and without fractional seconds
_MAX_ELAPSED_SECONDS = 1e10  # since `layout.origin`


class TableTimeReader:
    """Reads the times of one log's tables."""

    def __init__(self, date_reader: DateParser, report: ReadReport, layout: Layout) -> None:
        self._layout = layout
        self.dates = date_reader
        self.joiner = TimeJoiner()
        self.ambiguous_date_location = ""  # the file and line of `dates.ambiguous_date`
        self._report = report

    def read_times(self, chunk: RowChunk, columns: ColumnRoles) -> tuple[IntArray, BoolArray]:
        """Return the times in epoch milliseconds, and the mask of rows with a valid cell count.

        The times have shape (row_count, layout.slots or 1). The mask broadcasts to (row_count, 1).
        """
        layout = columns.layout
        cells, codes = self._extract_time_cells(chunk.frame, columns)
        has_end_timestamps = (
            self._layout.cumulative or columns.has_end_timestamps or self.joiner.has_end_timestamps
        )
        has_end_timestamps = (
            self._layout.stamp == "end" if self._layout.stamp else has_end_timestamps
        )
        self.dates.set_end_timestamps(
            has_end_timestamps and not (layout.slots or layout.per_vehicle)
        )
        parsed_times = (
            np.full(len(cells), NO_TIME) if layout.origin else parse_time_column(cells, self.dates)
        )
        self._parse_remaining_cells(parsed_times, cells, codes, layout)
        if minutes := layout.rounding_minutes:
            parsed_times -= (parsed_times != NO_TIME) * (parsed_times % (minutes * MINUTE))
        times = parsed_times.reshape(-1, layout.slots or 1).take(codes, axis=0)
        if chunk.cell_counts is None:
            return times, np.ones((1, 1), dtype=bool)

        # A row needs a value per slot of the header or, when DST starts, per slot that exists.
        value_counts = chunk.cell_counts - min(
            value.column_index for value in columns.value_columns
        )
        is_valid_time = times != NO_TIME
        is_short_day = (value_counts == is_valid_time.sum(axis=1)) & (value_counts != layout.slots)
        valid_first_order = np.argsort(~is_valid_time[is_short_day], axis=1, kind="stable")
        times[is_short_day] = np.take_along_axis(times[is_short_day], valid_first_order, axis=1)
        return times, (is_short_day | (value_counts == layout.slots))[:, None]

    def _extract_time_cells(
        self, frame: pl.DataFrame, columns: ColumnRoles
    ) -> tuple[pl.Series, IntArray]:
        """Return the time cells (one per slot of a day), and each row's index of time or day."""
        layout = columns.layout
        positions = columns.time_indices
        day = columns.header_date
        if len(positions) == 1 and not (day or layout.slots or layout.time_format):
            cells = frame.to_series(positions[0])
            if (
                cells.head(_RUN_SAMPLE_ROW_COUNT).is_unique().all()
            ):  # as in a log sorted by detector
                return cells, np.arange(len(cells))
            run_lengths, cells = cells.rle().struct.unnest()
            return cells, np.arange(len(cells)).repeat(run_lengths.to_numpy())
        keys, codes = factorize_rows(frame, positions)
        if day and not (layout.slots and positions):
            keys = [(day, *key) for key in keys]
        if layout.slots and not layout.time_format and len(positions) == 2:
            keys = [key[:1] for key in keys]  # a time of day beside the date adds nothing
        texts = self.joiner.join_cells(keys, layout)
        texts = list_slot_starts(texts, layout.slots) if layout.slots else texts
        return pl.Series(texts, dtype=pl.String), codes

    def _parse_remaining_cells(
        self, parsed_times: IntArray, cells: pl.Series, codes: IntArray, layout: Layout
    ) -> None:
        """Replace NO_TIME in `parsed_times` in place, parsing each distinct cell once."""
        if not len(unparsed_indices := np.flatnonzero(parsed_times == NO_TIME)):
            return
        distinct, inverse_indices = factorize_column(cells.gather(unparsed_indices))
        texts = distinct.cast(pl.String).fill_null("").to_list()
        times: list[int] = []

        def find_current_row() -> int:
            cell_index = unparsed_indices[(inverse_indices == len(times)).argmax()]
            return int((codes == cell_index // (layout.slots or 1)).argmax())

        self.dates.detect_serial_dates(texts)
        for text in texts:
            try:
                time = self._parse_time(text, layout)
            except UserError:
                self._report.line_number += find_current_row()
                raise
            if self.dates.ambiguous_date and not self.ambiguous_date_location:
                self.ambiguous_date_location = self._report.format_location(find_current_row())
            times.append(NO_TIME if time is None else time)
        parsed_times[unparsed_indices] = np.take(times, inverse_indices)

    def _parse_time(self, text: str, layout: Layout) -> int | None:
        if not layout.origin:
            return self.dates.parse_time(text)
        start = self.dates.parse_time(layout.origin.isoformat())
        is_seconds = NUMBER_PATTERN.fullmatch(text.strip()) and float(text) < _MAX_ELAPSED_SECONDS
        return start + round(float(text) * SECOND) if is_seconds and start is not None else None


def parse_time_column(cells: pl.Series, date_reader: DateParser) -> IntArray:
    """Return epoch ms, with NO_TIME for uncommon formats and local times at a DST transition."""
    if isinstance(cells.dtype, pl.Datetime):
        return _to_epoch_milliseconds(cells, date_reader, 0 if cells.dtype.time_zone else None)
    texts = cells.cast(pl.String)
    parsed_times = np.full(len(cells), NO_TIME)
    for _ in range(_MAX_FORMAT_COUNT):
        if not len(unparsed_indices := np.flatnonzero(parsed_times == NO_TIME)):
            break
        first_text = texts[int(unparsed_indices[0])] or ""
        if first_text.isdigit() and len(first_text) in _EPOCH_LENGTHS:
            min_value = 10 ** (len(first_text) - 1)
            numbers = (
                texts.gather(unparsed_indices).cast(pl.Int64, strict=False).fill_null(0).to_numpy()
            )
            has_same_length = (numbers >= min_value) & (numbers < 10 * min_value)
            parsed_times[unparsed_indices[has_same_length]] = numbers[
                has_same_length
            ] * infer_epoch_unit(min_value)
        elif (match := _COMMON_FORMAT_PATTERN.fullmatch(first_text)) and (
            match["after_year"] or date_reader.is_order_known
        ):
            unparsed_texts = (
                texts if len(unparsed_indices) == len(texts) else texts.gather(unparsed_indices)
            )
            parsed_times[unparsed_indices] = _parse_matching_format(
                match, unparsed_texts, date_reader
            )
        if (
            parsed_times[unparsed_indices[0]] == NO_TIME
        ):  # another iteration would try the same format
            break
    return parsed_times


def _parse_matching_format(
    match: re.Match[str], texts: pl.Series, date_reader: DateParser
) -> IntArray:
    """Parse `texts` with the format of `match`, a match of `_COMMON_FORMAT_PATTERN`."""
    order = "Ymd" if match["after_year"] else "dmY" if date_reader.day_first else "mdY"
    date_format = (match["after_year"] or match["before_year"]).join(f"%{part}" for part in order)
    # Polars parses a fixed-length pattern six times as fast, so the offset is a literal in it.
    digit_count = len(match["fraction"] or "")
    fraction = f".%{digit_count}f" if digit_count in (3, 6, 9) else "%.f" * bool(digit_count)
    time_format = f"%H:%M{':%S' if match['seconds'] else ''}{fraction}{match['zone'] or ''}"
    pattern = f"{date_format}{match['between']}{time_format}"
    datetimes = texts.str.to_datetime(pattern, time_unit="ms", strict=False, cache=False)
    hours = match["hours"] or "+0"
    offset = (60 * int(hours) + int(hours[0] + (match["minutes"] or "0"))) * MINUTE
    return _to_epoch_milliseconds(datetimes, date_reader, offset if match["zone"] else None)


def _to_epoch_milliseconds(
    datetimes: pl.Series, date_reader: DateParser, offset: int | None
) -> IntArray:
    """`offset` is the UTC offset of `datetimes` in milliseconds, or None for local times."""
    times = datetimes.dt.epoch("ms").fill_null(-MAX_TIMESTAMP).to_numpy()
    times = _convert_local_to_utc(times, date_reader) if offset is None else times - offset
    return np.where((times >= 0) & (times < MAX_TIMESTAMP), times, NO_TIME)


def _convert_local_to_utc(
    local_times: IntArray, date_reader: DateParser, span: int = DAY
) -> IntArray:
    """Look up the UTC offset once per day, and per quarter hour on the day of a transition.

    Polars could convert the times, but uses its own time zone database, whose version may differ.
    """
    run_lengths, span_indices = (
        pl.Series(local_times.clip(-DAY, MAX_TIMESTAMP) // span).rle().struct.unnest()
    )
    distinct, inverse_indices = np.unique(span_indices.to_numpy(), return_inverse=True)
    span_offsets = (
        get_utc_offset(date_reader.zone, span_index * span, span)
        for span_index in distinct.tolist()
    )
    offsets = np.array(
        [NO_TIME if offset is None else offset for offset in span_offsets], dtype=np.int64
    )
    offsets = offsets[inverse_indices].repeat(run_lengths.to_numpy())
    times = local_times - offsets
    if (is_transition := offsets == NO_TIME).any():
        times[is_transition] = (
            _convert_local_to_utc(local_times[is_transition], date_reader, QUARTER_HOUR)
            if span == DAY
            else NO_TIME
        )
    return times


def resolve_dst_folds(
    batches: Iterable[Batch], fold_offsets: dict[int, int], is_per_vehicle: bool = False
) -> Iterator[Batch]:
    """Shift a channel's second reading at an ambiguous local time to the second occurrence.

    Each file is resolved separately, so that overlapping files do not create a second hour.
    Ambiguous readings are buffered until the end of the file, when its time direction is known.
    `fold_offsets` is `TimeParser.fold_offsets` (quarter-hour index -> shift in milliseconds), which
    grows while `batches` is consumed.
    """
    buffered: list[Batch] = []
    direction = 0
    for batch in batches:
        later = batch.times[1:]
        earlier = batch.times[:-1]
        direction += int(np.count_nonzero(later > earlier) - np.count_nonzero(later < earlier))
        if (
            fold_offsets
            and (is_ambiguous := np.isin(batch.times // QUARTER_HOUR, list(fold_offsets))).any()
        ):
            buffered.append(batch[is_ambiguous])
            batch = batch[~is_ambiguous]
        yield batch
    if buffered:
        batch = Batch.concatenate(buffered)
        labels = [
            part.get_row_ids() if part.label_ids is None else part.label_ids for part in buffered
        ]
        rows = pl.DataFrame(
            {"time": batch.times, "channel": batch.channels, "label": np.concatenate(labels)}
        )
        order = np.arange(len(rows))[:: 1 if direction >= 0 else -1]
        batch = batch[order]
        time = pl.col("time")
        is_second = ~pl.struct(pl.all()).is_first_distinct()
        if is_per_vehicle:  # vehicles share timestamps, so detect the backward clock step
            has_stepped_back = (time.cum_max() - time > QUARTER_HOUR).cum_max()
            is_second = has_stepped_back.over("channel", pl.from_epoch(time, "ms").dt.year())
        shifts = np.array(
            [fold_offsets[timestamp // QUARTER_HOUR] for timestamp in batch.times.tolist()]
        )
        shifts *= rows[order].select(is_second).to_series().to_numpy()
        yield Batch(batch.times + shifts, batch.channels, batch.values, batch.row_ids)
