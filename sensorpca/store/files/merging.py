"""Streaming merges of an archived export file with the current export of the same file.

Each function writes the union of both inputs to `output`. Where both have a row, the current one
is written. Rows are handled as bytes: no exported cell outside a header contains a comma.
"""

import csv
import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby, islice
from typing import Any, BinaryIO, NamedTuple

from sensorpca.store.files.export import FORECAST_HEADINGS, WIDE_HEADINGS, format_header
from sensorpca.util.durations import SECOND

# By area, the time from which the store's rows were shifted since the archive was written.
Corrections = Mapping[str, int]
_RowGroups = Iterator[tuple[int, list[bytes]]]


@dataclass
class MergeCounts:
    """Counts of the archived rows, by merge outcome."""

    equal_count: int = 0
    scored_equal_count: int = 0  # equal rows with virtual detectors, which identify their source
    replaced_count: int = 0  # by a current row that differs
    expired_count: int = 0  # retained, and older than all current rows
    unmatched_count: int = 0  # retained, though not older than the current rows


class _Section(NamedTuple):
    """The consecutive rows of one area."""

    offset: int  # in bytes
    row_count: int


def merge_area_tables(
    archived: BinaryIO, current: BinaryIO, output: BinaryIO, corrections: Corrections
) -> MergeCounts:
    """Merge tables whose rows begin with time and area, and are sorted by time within an area."""
    archived_header, current_header = _read_header(archived), _read_header(current)
    header = list(dict.fromkeys(current_header + archived_header))
    output.write(format_header(header))
    archived_sections, current_sections = _index_areas(archived), _index_areas(current)
    merger = _RowMerger(archived_header, current_header, header, b"", output)
    for area in current_sections | archived_sections:
        merger.merge_rows(
            _read_section(archived, archived_sections.get(area)),
            _read_section(current, current_sections.get(area)),
            corrections.get(area, math.inf),
        )
    return merger.counts


def merge_channel_tables(
    archived: BinaryIO,
    current: BinaryIO,
    output: BinaryIO,
    corrected_from: float,
    obsolete_channels: set[str],
    is_forecast: bool,
    absent_cell: bytes,
) -> MergeCounts:
    """Merge tables with a column per channel. `absent_cell` fills a column that a row lacks."""
    archived_fixed, archived_channels = _split_header(_read_header(archived), is_forecast)
    current_fixed, current_channels = _split_header(_read_header(current), is_forecast)
    channels = current_channels
    if former_channels := set(archived_channels) - set(channels) - obsolete_channels:
        channels = sorted([*former_channels, *channels])
    header = max(archived_fixed, current_fixed, key=len) + channels
    output.write(format_header(header))
    merger = _RowMerger(
        archived_header=archived_fixed + archived_channels,
        current_header=current_fixed + current_channels,
        header=header,
        absent_cell=absent_cell,
        output=output,
    )
    merger.merge_rows(archived, current, corrected_from)
    return merger.counts


def find_obsolete_channels(archived: BinaryIO, current: BinaryIO, is_forecast: bool) -> set[str]:
    """Find the archived channels that would have no value after the merge, as after a renaming."""
    fixed, channels = _split_header(_read_header(archived), is_forecast)
    current_channels = set(_split_header(_read_header(current), is_forecast)[1])
    candidates = {
        name: index
        for index, name in enumerate(channels, len(fixed))
        if name not in current_channels
    }
    first_row = current.readline()
    first_time = _get_row_time(first_row, is_forecast) if first_row else math.inf
    for row in archived:
        if not candidates or _get_row_time(row, is_forecast) >= first_time:
            break
        cells = row[:-1].split(b",")
        candidates = {name: index for name, index in candidates.items() if not cells[index]}
    return set(candidates)


def merge_events(
    archived: BinaryIO, current: BinaryIO, output: BinaryIO, corrections: Corrections
) -> MergeCounts:
    """Only the line numbers and offsets of the current events are held in memory."""
    counts = MergeCounts()
    line_count = 0
    pending = defaultdict[tuple[str, str, int], deque[tuple[int, int]]](deque)
    while line := current.readline():
        position = line_count, current.tell() - len(line)
        pending[_get_event_key(json.loads(line))].append(position)
        line_count += 1
    current_incidents = {incident for incident, _, _ in pending}
    written = set()
    for line in archived:
        event = json.loads(line)
        incident, _, time = key = _get_event_key(event)
        if pending.get(key):
            current_index, offset = pending[key].popleft()
            current.seek(offset)
            output.write(replacement := current.readline())
            written.add(current_index)
            is_equal = json.loads(replacement)["evidence"] == event["evidence"]
            counts.equal_count += is_equal
            counts.replaced_count += not is_equal
        elif incident not in current_incidents or time <= corrections.get(event["area"], math.inf):
            output.write(line)
            counts.expired_count += 1
    current.seek(0)
    output.writelines(line for line_index, line in enumerate(current) if line_index not in written)
    return counts


def merge_journals(archived: BinaryIO, current: BinaryIO, output: BinaryIO) -> MergeCounts:
    """Append the current lines that follow the overlap.

    The overlap is matched by content, since arrival times repeat and may step back.
    """
    counts = MergeCounts()
    next_line = current.readline()
    for line in archived:
        output.write(line)
        if line == next_line:
            counts.equal_count += 1
            next_line = current.readline()
        else:
            counts.expired_count += 1
    output.write(next_line)
    output.writelines(current)
    return counts


def find_corrections(archived_events: Iterable[bytes], current_events: BinaryIO) -> Corrections:
    """Find the clock corrections that are in `current_events` and not in `archived_events`."""

    def read_clock_events(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
        return (json.loads(line) for line in lines if b'"cause":"clock"' in line)

    known_incidents = {event["incident"] for event in read_clock_events(archived_events)}
    corrections: dict[str, int] = {}
    for event in read_clock_events(current_events):
        if event["incident"] not in known_incidents:
            since = _parse_time(event["since"])
            corrections[event["area"]] = min(since, corrections.get(event["area"], since))
    return corrections


class _RowMerger:
    """A merge join of rows that are sorted by time."""

    def __init__(
        self,
        archived_header: list[str],
        current_header: list[str],
        header: list[str],
        absent_cell: bytes,
        output: BinaryIO,
    ) -> None:
        self.counts = MergeCounts()
        self._output = output
        self._convert_archived = _build_converter(archived_header, header, absent_cell)
        self._convert_current = _build_converter(current_header, header, absent_cell)
        self._is_forecast = header[1:2] == ["ahead"]
        self._vd1_index = header.index("vd1") if "vd1" in header else None

    def merge_rows(
        self, archived: Iterable[bytes], current: Iterable[bytes], corrected_from: float
    ) -> None:
        """Archived rows from `corrected_from` on are dropped, if the current rows begin by then."""
        archived_groups = self._group_rows(map(self._convert_archived, archived))
        current_groups = self._group_rows(map(self._convert_current, current))
        write, counts = self._output.writelines, self.counts
        current_time, current_rows = next(current_groups, (math.inf, []))
        first_time = current_time
        for time, rows in archived_groups:
            if time >= max(corrected_from, first_time):
                break
            while current_time < time:
                write(current_rows)
                current_time, current_rows = next(current_groups, (math.inf, []))
            if current_time == time:
                self._compare_rows(rows, current_rows)
                write(current_rows)
                current_time, current_rows = next(current_groups, (math.inf, []))
            else:
                write(rows)
                counts.expired_count += time < first_time
                counts.unmatched_count += time > first_time
        write(current_rows)
        for _, rows in current_groups:
            write(rows)

    def _group_rows(self, rows: Iterable[bytes]) -> _RowGroups:
        groups = groupby(rows, lambda row: _get_row_time(row, self._is_forecast))
        return ((time, list(group)) for time, group in groups)

    def _compare_rows(self, archived: list[bytes], current: list[bytes]) -> None:
        if len(archived) != len(current) or not all(
            map(_have_equal_values, archived, current, strict=True)
        ):
            self.counts.replaced_count += 1
            return
        self.counts.equal_count += 1
        if (index := self._vd1_index) is not None:
            self.counts.scored_equal_count += bool(current[0].split(b",", index + 1)[index].strip())


def _get_row_time(row: bytes, is_forecast: bool) -> int:
    """The row's interval; for a forecast, the interval after which it was made."""
    cells = row.split(b",", 2)
    time = _parse_time(cells[0].decode().rstrip())
    return time - round(float(cells[1]) * SECOND) if is_forecast else time


def _have_equal_values(row: bytes, other_row: bytes) -> bool:
    """Compare all cells but the time, whose text depends on the zone.

    Numbers are compared by value, since their text may depend on the version of Polars.
    """
    if row == other_row:
        return True
    cell_pairs = zip(row.split(b",")[1:], other_row.split(b",")[1:], strict=True)
    try:
        return all(cell == other or float(cell) == float(other) for cell, other in cell_pairs)
    except ValueError:
        return False


def _build_converter(
    source_header: list[str], header: list[str], absent_cell: bytes
) -> Callable[[bytes], bytes]:
    """Build a function that rearranges a row from the columns of `source_header` to `header`."""
    if source_header == header:
        return bytes
    source_indices = {heading: index for index, heading in enumerate(source_header)}
    indices = [source_indices.get(heading, -1) for heading in header]

    def convert_row(row: bytes) -> bytes:
        cells = [*row[:-1].split(b","), absent_cell]
        return b",".join([cells[index] for index in indices]) + b"\n"

    return convert_row


def _read_header(file: BinaryIO) -> list[str]:
    return next(csv.reader(line.decode() for line in file))


def _split_header(header: list[str], is_forecast: bool) -> tuple[list[str], list[str]]:
    """Split into the fixed and the channels' headings, escaping those that 0.2.0 did not."""
    fixed_count = 2 if is_forecast else 1
    while is_forecast and header[fixed_count : fixed_count + 1] == [f"vd{fixed_count - 1}"]:
        fixed_count += 1
    reserved = FORECAST_HEADINGS if is_forecast else WIDE_HEADINGS
    channels = [f"'{name}" if re.fullmatch(reserved, name) else name for name in header]
    return header[:fixed_count], channels[fixed_count:]


def _index_areas(file: BinaryIO) -> dict[str, _Section]:
    sections, offset = {}, file.tell()
    for area, rows in groupby(file, lambda row: row.split(b",", 2)[1]):
        start, row_count = offset, 0
        for row in rows:
            offset += len(row)
            row_count += 1
        sections[area.decode()] = _Section(start, row_count)
    return sections


def _read_section(file: BinaryIO, section: _Section | None) -> Iterable[bytes]:
    if section is None:
        return ()
    file.seek(section.offset)
    return islice(file, section.row_count)


def _get_event_key(event: dict[str, Any]) -> tuple[str, str, int]:
    return event["incident"], event["state"], _parse_time(event["time"])


def _parse_time(text: str) -> int:
    """Parse a row number, or a date or time to epoch milliseconds."""
    if text.isdigit():
        return int(text)
    parsed_time = datetime.fromisoformat(text)
    return round(parsed_time.replace(tzinfo=parsed_time.tzinfo or UTC).timestamp() * SECOND)
