"""Line limits, binary formats and encodings, which all readers of files share."""

import bz2
import gzip
import io
import lzma
import pickle
import resource
import sqlite3
import tarfile
from compression import zstd
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from support import run_cli

from sensorpca.formats.layouts import Layout
from sensorpca.logs.decoding import files
from sensorpca.logs.opening import open_log
from sensorpca.logs.read_report import ReadReport
from sensorpca.logs.register import read_register
from sensorpca.stream.readings import DetectorSettings
from sensorpca.util.errors import UserError

LOG = b"time,A,B\n2027-01-14 00:00,1,2\n2027-01-14 01:00,3,5\n"
MEMORY_LIMIT_BYTES = 3 << 30


def read_text(content):
    return "".join(
        files.iter_text_chunks(io.BytesIO(content), None, ReadReport(DetectorSettings()))
    )


def write_large_gzip(path, prefix, unit):
    """Write `prefix`, and then `unit` repeated to 3 GiB, as concatenated gzip members."""
    member = gzip.compress(unit * ((16 << 20) // len(unit)))
    path.write_bytes(gzip.compress(prefix) + member * 192)


def run_failing_command(*arguments):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))

    return " ".join(run_cli(*arguments, exit_code=2, preexec_fn=limit_memory).stderr.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "unit"),
    [
        (b"", b"a"),
        (b"", "ü".encode()),
        (LOG, b"1,"),
        (b'{"time": 0, "detector": "', b"a"),
        (b'{"topic": "a", "payload": "', b"a"),
    ],
    ids=["text", "non-ascii", "csv", "json lines", "capture"],
)
def test_3_gb_line_is_rejected_within_the_memory_limit(tmp_path, prefix, unit):
    write_large_gzip(path := tmp_path / "log.gz", prefix, unit)
    assert "a line exceeds the limit of 33,554,432" in run_failing_command("inspect", path)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "message"), [(b"a", "a line"), (b"A,x\n", "the register")])
def test_3_gb_register_is_rejected_within_the_memory_limit(tmp_path, unit, message):
    write_large_gzip(path := tmp_path / "register.gz", b"detector,name\n", unit)
    (log_path := tmp_path / "log.csv").write_bytes(LOG)
    error = run_failing_command("inspect", log_path, f"--set=detectors.register={path}")
    assert f"{message} exceeds" in error


@pytest.mark.slow
@pytest.mark.parametrize("signature", [b"PAR1", b"PK\x03\x04"])
def test_3_gb_gzipped_table_is_rejected_within_the_memory_limit(tmp_path, signature):
    write_large_gzip(path := tmp_path / "log.gz", signature, b"a")
    assert "may hold 512 MiB" in run_failing_command("inspect", path)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", [b"<detector>", b'<detector><interval id="'])
def test_3_gb_xml_element_is_rejected_within_the_memory_limit(tmp_path, prefix):
    write_large_gzip(path := tmp_path / "log.gz", prefix, b"a")
    assert "exceeds the limit of 32 MiB" in run_failing_command("inspect", path)


@pytest.mark.parametrize("offset", range(0, 12, 3))
@pytest.mark.parametrize("ending", [b"", b"\nb\n"])
def test_the_line_limit_is_exact_at_any_offset_in_a_chunk(monkeypatch, offset, ending):
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", 10)
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 30)
    max_length_line = b"\n" * offset + b"a" * 30
    assert read_text(max_length_line + ending).encode() == max_length_line + ending
    with pytest.raises(UserError, match="limit of 30 characters"):
        read_text(max_length_line + b"a" + ending)


def serialize(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def write_tar(buffer):
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("log.csv"))


def build_database():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table readings (value)")
        return database.serialize()


BINARY_FILES = {
    r"NumPy \.npz": serialize(lambda buffer: np.savez_compressed(buffer, data=np.eye(3))),
    r"NumPy \.npy": serialize(lambda buffer: np.save(buffer, np.eye(3))),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(100),
    "pickle": pickle.dumps([1, 2]),
    "Feather": serialize(pl.DataFrame({"a": [1]}).write_ipc),
    "Avro": serialize(pl.DataFrame({"a": [1]}).write_avro),
    "SQLite": build_database(),
    "tar archive": serialize(write_tar),
    "bzip2": bz2.compress(LOG),
    "xz": lzma.compress(LOG),
    "Zstandard": zstd.compress(LOG),
    "gzip twice": gzip.compress(gzip.compress(LOG)),
    "binary data": np.random.default_rng(0).bytes(5000),
}


@pytest.mark.parametrize("description", BINARY_FILES)
def test_binary_file_error_names_the_format(tmp_path, description):
    (path := tmp_path / "data").write_bytes(BINARY_FILES[description])
    with (
        pytest.raises(UserError, match=f"data: it is .*{description}"),
        open_log([str(path)], Layout(), "UTC", DetectorSettings()),
    ):
        pass
    with pytest.raises(UserError, match=f"data: it is .*{description}"):
        read_register(str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["D1", "Łódź", "ÄÖÜ_1", "Д1", "−7.6°", "東京"])
def test_unicode_is_never_read_as_a_code_page(encoding, name):
    text = "time;detector;count\n" + f"2027-01-14 00:00;{name};7\n" * 20
    assert read_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_larger_than_the_encoding_sample_is_decoded(encoding):
    text = "2027-01-14 00:00;Grüner Weg;7\n" * 50_000
    assert read_text(text.encode(encoding)) == text


@pytest.mark.parametrize("ascii_length", [(1 << 20) - 1, 1 << 20])
def test_utf_8_may_begin_at_the_end_of_the_encoding_sample(ascii_length):
    text = ("1\n" * ascii_length)[:ascii_length] + "Łódź\n"
    assert read_text(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_block_of_nuls_after_a_power_cut_is_still_text(encoding):
    text = LOG.decode() + "\0" * 4096 + "\n2027-01-14 02:00,4,6\n"
    assert read_text(text.encode(encoding)) == text
