"""Reads the detector register from a user's CSV file or workbook."""

import csv
import logging
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import yaml

from sensorpca.formats.headings import DETECTOR_HEADINGS, find_column, normalize_heading
from sensorpca.formats.layouts import Layout
from sensorpca.formats.measures import NULL_MARKERS
from sensorpca.logs.decoding.files import READ_ERRORS, iter_text_chunks, open_decompressed
from sensorpca.logs.decoding.tables import TextTable, open_binary_tables
from sensorpca.logs.read_report import ReadReport
from sensorpca.stream.readings import DetectorSettings
from sensorpca.util.channels import MAX_NAME_LENGTH, is_valid_name, normalize_name
from sensorpca.util.errors import UserError
from sensorpca.util.register import Detector, Register

log = logging.getLogger(__name__)

_HEADING_PATTERNS = {
    "detector": ["detector", *DETECTOR_HEADINGS, "id"],
    "name": ["name"],
    "group": ["group"],
    "latitude": ["lat(itude)?"],
    "longitude": ["long?|lng|longitude"],
    "was": ["was|former_id"],
}
_MAX_DEGREES = {"latitude": 90, "longitude": 180}
MAX_REGISTER_CHARACTERS = 16 << 20
_SAMPLE_ROW_COUNT = 50
# Heading patterns that only suggest a mapping, which the user confirms by setting it.
_HEADING_HINTS = {
    "latitude": r"\blat|breit|north|\by\b",
    "longitude": r"\blon|\blng|l(ä|ae)ng|east|\bx\b",
}

RowCells = dict[str, str]  # keyed like _HEADING_PATTERNS


def read_register(file: str, mapping: Mapping[str, str] | None = None) -> Register:
    """`mapping` is `detectors.register_columns`: headings for some keys of _HEADING_PATTERNS."""
    mapping = mapping or {}
    report = ReadReport(DetectorSettings())
    report.path = Path(file).expanduser()
    line_by_id: dict[str, int] = {}
    detectors = []
    if not report.path.is_file():
        raise UserError(f"detectors.register: there is no file {report.path.absolute()}")
    try:
        for cells in _iter_rows(report, mapping):
            detectors.append(detector := _parse_detector(cells))
            for detector_id in filter(None, (detector.id, detector.was)):
                if detector_id in line_by_id:
                    raise UserError(
                        f"the id {detector_id!r} is also on line {line_by_id[detector_id]}."
                        " An id may appear once, under either `detector` or `was`"
                    )
                line_by_id[detector_id] = report.line_number
    except (UserError, csv.Error, *READ_ERRORS) as error:
        # The advice of the table reader names keys of a log's layout, which do not apply here.
        cause, _, advice = str(error).partition("; ")
        message = f"{cause}; save it as CSV in UTF-8" if "layout." in advice else error
        raise UserError(f"{report.format_location()}: {message}") from None
    return Register(tuple(detectors), source=file, columns=tuple(mapping.items()))


def _iter_rows(report: ReadReport, mapping: Mapping[str, str]) -> Iterator[RowCells]:
    """Yield the rows below the header, setting `report.line_number` for each."""
    with report.path.open("rb") as file:
        stream, head = open_decompressed(file)
        tables = open_binary_tables(stream, head, Layout(), report) or [
            TextTable(iter([_read_text(stream, report)]), Layout(), report)
        ]
    text_tables = [table for table in tables if isinstance(table, TextTable)]
    for rows in (table.iter_nonempty_rows() for table in text_tables):
        for _, header in islice(rows, _SAMPLE_ROW_COUNT):
            if columns := _find_columns(header, mapping):
                break
        else:
            continue
        if unused := [
            heading
            for index, heading in enumerate(header)
            if heading.strip() and index not in columns.values()
        ]:
            log.info(
                "%s: ignored the columns %s; to use one, see detectors.register_columns",
                report.path,
                ", ".join(map(repr, unused)),
            )
        for report.line_number, row in rows:
            if any(map(str.strip, row[len(header) :])):
                raise UserError("this row has more cells than the header; put names in quotes")
            if row != header:
                yield {
                    key: _normalize_cell(row[index])
                    for key, index in columns.items()
                    if index < len(row)
                }
        return
    samples = (islice(table.iter_nonempty_rows(), _SAMPLE_ROW_COUNT) for table in text_tables)
    sample = max(([row for _, row in rows] for rows in samples), key=len, default=[])
    raise UserError(_describe_missing_header(sample, mapping))


def _read_text(stream: BinaryIO, report: ReadReport) -> str:
    text = ""
    for chunk in iter_text_chunks(stream, None, report):
        if len(text := text + chunk) > MAX_REGISTER_CHARACTERS:
            raise UserError(f"the register exceeds {MAX_REGISTER_CHARACTERS:,} characters")
    return text


def _find_columns(row: list[str], mapping: Mapping[str, str]) -> dict[str, int]:
    """Return column indices by key of _HEADING_PATTERNS, or {} if `row` is not the header."""
    headings = [normalize_heading(cell) for cell in row]
    if any(normalize_heading(heading) not in headings for heading in mapping.values()):
        return {}
    columns = {key: headings.index(normalize_heading(heading)) for key, heading in mapping.items()}
    unmapped = ["" if index in columns.values() else cell for index, cell in enumerate(row)]
    for key, patterns in _HEADING_PATTERNS.items():
        if key not in columns and (indices := find_column(unmapped, patterns)):
            columns[key] = indices[0]
    return columns if "detector" in columns and len(columns) > 1 else {}


def _describe_missing_header(rows: list[list[str]], mapping: Mapping[str, str]) -> str:
    """The error message for a table that begins with `rows` and has no recognised header."""
    problem = (
        "a register needs a header with `detector`, and any of name, group, latitude, longitude"
        " and was"
    )
    # The header is the first row of full width; titles above it are narrower.
    cell_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if max(cell_counts, default=0) < 2:
        return problem
    header, *body = rows[cell_counts.index(max(cell_counts)) :]
    header = [normalize_name(cell) for cell in header]
    listed = ", ".join(repr(heading[:40]) for heading in header[:20] if heading)
    headings = set(map(normalize_heading, header))
    if missing := [
        heading for heading in mapping.values() if normalize_heading(heading) not in headings
    ]:
        return f"detectors.register_columns names {missing[0]!r}, but the headings are {listed}"
    suggestion = _infer_column_mapping(header, body, mapping)
    value = yaml.safe_dump(
        suggestion, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf
    )
    option = shlex.quote(f"detectors.register_columns={value.strip()}")
    return f"{problem}, but the headings are {listed}; check this mapping and use --set {option}"


def _infer_column_mapping(
    header: list[str], body: list[list[str]], mapping: Mapping[str, str]
) -> dict[str, str]:
    """Complete `mapping`: by heading where one is known, and else by column order and content."""
    unused = {
        heading: [row[index] for row in body if index < len(row) and _normalize_cell(row[index])]
        for index, heading in enumerate(header)
        if heading and normalize_heading(heading) not in map(normalize_heading, mapping.values())
    }
    suggestion = dict(mapping)

    def assign_first(key: str, candidates: list[str]) -> None:
        if key not in suggestion and candidates:
            suggestion[key] = candidates[0]
            del unused[candidates[0]]

    for key, patterns in _HEADING_PATTERNS.items():
        assign_first(key, [heading for heading in unused if find_column([heading], patterns)])
    for key, hint in _HEADING_HINTS.items():
        assign_first(
            key,
            [
                heading
                for heading in unused
                if re.search(hint, normalize_heading(heading).replace("_", " "))
            ],
        )
    unique = [heading for heading, cells in unused.items() if len(set(cells)) == len(body)]
    assign_first("detector", unique or [*unused])
    assign_first(
        "name",
        [heading for heading, cells in unused.items() if re.search(r"[^\W\d]", "".join(cells))],
    )
    return {key: suggestion[key] for key in _HEADING_PATTERNS if key in suggestion}


def _normalize_cell(cell: str) -> str:
    text = normalize_name(cell)
    return "" if text.lower() in NULL_MARKERS else text


def _parse_detector(cells: RowCells) -> Detector:
    if not (detector_id := cells.get("detector")):
        raise UserError("this row has no detector")
    name, group = (" ".join(cells.get(key, "").split()) or None for key in ("name", "group"))
    former_id = cells.get("was") or None
    for text in filter(None, (detector_id, name, group, former_id)):
        if not is_valid_name(text):
            raise UserError(
                f"{text[:40]!r} has a control character, or over {MAX_NAME_LENGTH} characters"
            )
    return Detector(
        detector_id,
        name,
        group,
        _parse_location(cells),
        None if former_id == detector_id else former_id,
    )


def _parse_location(cells: RowCells) -> tuple[float, float] | None:
    """Return (latitude, longitude) in degrees, or None if the location is unknown."""
    if not (present_keys := [key for key in _MAX_DEGREES if cells.get(key)]):
        return None
    if len(present_keys) == 1:
        raise UserError(
            f"there is only a {present_keys[0]}; give latitude and longitude, or neither"
        )
    location = _parse_degrees("latitude", cells), _parse_degrees("longitude", cells)
    return location if any(location) else None  # databases write 0, 0 for an unknown location


def _parse_degrees(key: str, cells: RowCells) -> float:
    """Parse a coordinate. It has no thousands, so a point or comma is the decimal separator."""
    try:
        degrees = float(cells[key].replace(",", ".").replace("−", "-").removesuffix("°"))
    except ValueError:
        degrees = math.nan
    if not abs(degrees) <= (max_degrees := _MAX_DEGREES[key]):
        raise UserError(
            f"the {key} {cells[key]!r} is not in decimal degrees from -{max_degrees} to"
            f" {max_degrees}, such as 51.9607. Are the columns swapped, or in metres?"
        )
    return degrees
