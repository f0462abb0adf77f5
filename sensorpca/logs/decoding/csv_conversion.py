"""Converts workbooks and SUMO XML to CSV text, so that one layout applies to every format."""

import csv
import io
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any, BinaryIO
from xml.etree import ElementTree

import polars as pl

from sensorpca.formats.errors import NotALogError
from sensorpca.formats.layouts import Layout
from sensorpca.util.errors import UserError

WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SEPARATOR = "\t"
CONVERTED_LAYOUT = Layout(separator=_SEPARATOR)  # the CSV dialect of this module's output

_ROWS_PER_CHUNK = 50_000
_MAX_ELEMENT_BYTES = 32 << 20


def read_workbook_sheets(file: BinaryIO) -> dict[str, str]:
    """Return the CSV text of each non-empty sheet, by sheet name."""
    import fastexcel

    try:
        workbook = fastexcel.read_excel(file.read())
        sheets = {}
        for name in workbook.sheet_names:
            texts, numbers = (
                workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype).to_polars()
                for dtype in ("string", "float")
            )
            if texts.height and texts.width:
                frame = pl.DataFrame(map(_restore_cell_text, texts, numbers, strict=False))
                sheets[name] = frame.write_csv(separator=_SEPARATOR, include_header=False)
        return sheets
    except fastexcel.FastExcelError:
        raise NotALogError(
            "it is no readable workbook; if it is a zip archive, unpack it"
        ) from None


def _restore_cell_text(texts: pl.Series, numbers: pl.Series) -> pl.Series:
    """Restore a column's numbers and times as entered, given its cells as text and as floats."""
    # The text form of a number is rounded to nine decimals.
    is_rounded = (texts.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    texts = texts.zip_with(~is_rounded, numbers.cast(pl.String))
    # Times are stored as fractions of a day, so auto-filled columns accumulate rounding error.
    times = texts.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False).dt.round("1s")
    # A time of day alone has the date of day zero: 1899-12-31, or 1904-01-01 in a 1904 workbook.
    is_time_of_day = (times.dt.year() <= 1904).any()
    time_format = (
        "%T" if is_time_of_day else "%F" if (times == times.dt.truncate("1d")).all() else "%F %T"
    )
    formatted = times.dt.strftime(time_format).fill_null(texts)
    is_hour_24 = times.is_in([datetime(1900, 1, 1), datetime(1904, 1, 2)]).fill_null(False)
    return formatted.set(is_hour_24, "24:00:00")


def iter_xml_chunks(file: BinaryIO) -> Iterator[str]:
    """Yield CSV text with a row per `<interval>`. The first one's attributes are the header."""
    records = _iter_interval_attributes(file)
    attribute_names: list[str] = []
    while chunk_records := list(islice(records, _ROWS_PER_CHUNK)):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=_SEPARATOR, lineterminator="\n")
        if not attribute_names:
            writer.writerow(attribute_names := list(chunk_records[0]))
        writer.writerows(map(record.get, attribute_names) for record in chunk_records)
        yield text.getvalue()
    if not attribute_names:
        raise NotALogError("it is XML, but has no <interval> as SUMO's detector output does")


def _iter_interval_attributes(file: BinaryIO) -> Iterator[dict[str, str]]:
    try:
        elements = _parse_start_tags(file)
        root = next(elements)
        for element in elements:
            if element.tag == "interval":
                yield element.attrib
            root.clear()
    except ElementTree.ParseError as error:
        raise UserError(f"the XML is damaged or unfinished: {error}") from None


def _parse_start_tags(file: BinaryIO) -> Iterator[ElementTree.Element]:
    """As `iterparse`, but with at most `_MAX_ELEMENT_BYTES` buffered between two start tags."""
    parser: Any = ElementTree.XMLPullParser(["start"])
    pending_bytes = 0
    while data := file.read(1 << 16):
        if (pending_bytes := pending_bytes + len(data)) > _MAX_ELEMENT_BYTES:
            raise UserError(f"an XML element exceeds the limit of {_MAX_ELEMENT_BYTES >> 20} MiB")
        parser.feed(data)
        for _, element in parser.read_events():
            pending_bytes = 0
            yield element
    parser.close()
    yield from (element for _, element in parser.read_events())
