"""File discovery, decompression, and decoding to text chunks of bounded size."""

import glob
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, cast

import chardet
import polars as pl

from sensorpca.formats.errors import NotALogError
from sensorpca.logs.decoding.csv_conversion import WORKBOOK_SIGNATURES
from sensorpca.logs.read_report import ReadReport
from sensorpca.util.errors import UserError

CHUNK_CHARACTERS = 8 << 20
MAX_LINE_CHARACTERS = 32 << 20  # fits the largest message with every character escaped once
MAX_GZIPPED_TABLE_BYTES = 512 << 20  # a gzipped workbook or Parquet file is held in memory
READ_ERRORS = (OSError, EOFError, zlib.error, pl.exceptions.PolarsError)

# Logs have too few non-ASCII letters to distinguish more encodings than these.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("cp1252", "cp1250", "cp1251"),
]
_ENCODING_SAMPLE_BYTES = 1 << 20

_EXPORT_ADVICE = "export its table as CSV or Parquet"
_DECOMPRESS_ADVICE = "decompress it (only one layer of gzip is read directly)"
# File signatures, each with the format's name and the remedy. None can begin a text table.
_UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04.{26}[^\0]{1,200}\.npy": ("a NumPy .npz archive", _EXPORT_ADVICE),
    rb"\x93NUMPY": ("a NumPy .npy array", _EXPORT_ADVICE),
    rb"MATLAB \d\.\d MAT-file": ("a MATLAB .mat file", _EXPORT_ADVICE),
    rb"\x89HDF\r\n": ("an HDF5 file (.h5, or NetCDF-4)", _EXPORT_ADVICE),
    rb"CDF[\x01\x02\x05]": ("a NetCDF file", _EXPORT_ADVICE),
    rb"\x80[\x02-\x05]": ("a Python pickle", _EXPORT_ADVICE),
    rb"ARROW1\0|FEA1\0": ("an Arrow or Feather file", _EXPORT_ADVICE),
    rb"Obj\x01": ("an Avro file", _EXPORT_ADVICE),
    rb"RD[XA][23]\n|X\n\0\0\0[\x02\x03]": ("an R data file", _EXPORT_ADVICE),
    rb"SQLite format 3\0": ("an SQLite database", _EXPORT_ADVICE),
    rb".{8}DUCK.\0": ("a DuckDB database", _EXPORT_ADVICE),
    rb"\0\x01\0\0Standard (Jet|ACE) DB": ("an Access database", _EXPORT_ADVICE),
    rb"%PDF-\d": ("a PDF document", _EXPORT_ADVICE),
    rb"\x89PNG|\xff\xd8\xff": ("an image", _EXPORT_ADVICE),
    rb".{257}ustar(\0|  \0)": ("a tar archive", "extract it"),
    rb"7z\xbc\xaf": ("a 7-Zip archive", "extract it"),
    rb"Rar!\x1a": ("a RAR archive", "extract it"),
    rb"BZh[1-9]1AY&SY": ("compressed with bzip2", _DECOMPRESS_ADVICE),
    rb"\xfd7zXZ": ("compressed with xz", _DECOMPRESS_ADVICE),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", _DECOMPRESS_ADVICE),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", _DECOMPRESS_ADVICE),
    rb"\x1f\x8b": ("compressed with gzip twice", _DECOMPRESS_ADVICE),
}


def find_files(sources: Sequence[str]) -> list[Path]:
    """Expand files, directories and globs, in the order of `sources` and then by path."""
    files: list[Path] = []
    for source in sources:
        path = Path(source).expanduser()
        matches = glob.iglob(str(path), recursive=True)  # noqa: PTH207 (Path takes no absolute one)
        roots = [path] if path.exists() else map(Path, matches)
        source_files = sorted({file for root in roots for file in _iter_files(root)})
        if not source_files:
            raise UserError(f"{source}: no file found")
        files += source_files
    return files


def _iter_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith((".", "~$")) and not (
                child.is_symlink() and child.is_dir()
            ):
                yield from _iter_files(child)


def open_decompressed(file: BinaryIO) -> tuple[BinaryIO, bytes]:
    """Return a stream of the content, decompressed if it is gzipped, and its first 4 KiB.

    Raises NotALog, with the format's name, for a known binary format that has no reader.
    """
    is_gzipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = cast(BinaryIO, gzip.GzipFile(fileobj=file)) if is_gzipped else file
    head = stream.read(4096)
    stream.seek(0)
    for signature, (description, advice) in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, head, re.DOTALL):
            raise NotALogError(f"it is {description}, which sensorpca does not read; {advice}")
    if is_gzipped and head.startswith((b"PAR1", *WORKBOOK_SIGNATURES)):
        if stream.seek(MAX_GZIPPED_TABLE_BYTES + 1) > MAX_GZIPPED_TABLE_BYTES:
            raise UserError(
                f"a gzipped workbook or Parquet file may hold {MAX_GZIPPED_TABLE_BYTES >> 20} MiB;"
                " decompress it"
            )
        stream.seek(0)
    return stream, head


def iter_text_chunks(
    stream: BinaryIO, encoding: str | None, report: ReadReport, errors: str = "strict"
) -> Iterator[str]:
    """Yield chunks of complete lines, with line endings normalised to LF.

    Raises UserError if a line exceeds `MAX_LINE_CHARACTERS`, or cannot be decoded.
    """
    if not encoding:
        encoding = _detect_encoding(stream)
        if encoding.startswith("cp"):
            report.guessed_encodings[report.path] = encoding
    with io.TextIOWrapper(stream, encoding, errors) as text:
        try:
            while chunk := text.read(CHUNK_CHARACTERS):
                remaining = MAX_LINE_CHARACTERS - (len(chunk) - 1 - chunk.rfind("\n"))
                line_end = text.readline(remaining + 1)
                if len(line_end.removesuffix("\n")) > remaining:
                    raise UserError(
                        f"a line exceeds the limit of {MAX_LINE_CHARACTERS:,} characters; "
                        "write one row or message per line"
                    )
                yield chunk.removeprefix("\ufeff") + line_end
        except UnicodeError:
            raise UserError(
                f"the text from here on is not all {encoding}; "
                "name its encoding, as in --set layout.encoding=cp1252"
            ) from None


def _detect_encoding(stream: BinaryIO) -> str:
    sample = stream.read(_ENCODING_SAMPLE_BYTES) + stream.readline(_ENCODING_SAMPLE_BYTES)
    sample = re.sub(b"\0\0\0\0+", b"", sample)  # a power failure can leave blocks of NUL bytes
    stream.seek(0)
    encoding = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]
    if encoding is None:
        raise NotALogError("it is binary data, not text, a workbook or Parquet")
    return "utf-8" if encoding == "ascii" else encoding  # the rest of the file may exceed ASCII
