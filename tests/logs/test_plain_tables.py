import gzip
import shlex
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from support import build_workbook

from sensorpca.batch.staging import open_tables
from sensorpca.config.loading import load_config
from sensorpca.formats.layouts import Layout
from sensorpca.logs import NoTimeColumnError, open_log, read_plain_table
from sensorpca.stream.readings import DetectorSettings
from sensorpca.util.errors import UserError

TABLE_TEXT = "a,b,kind\n1.5,2,x\n-3,NA,y\n5,6000,x\n"
EXPECTED_ROWS = [[1.5, 2], [-3, np.nan], [5, 6000]]


@pytest.fixture
def read_table(tmp_path):
    def read_table(*contents, **layout):
        for index, content in enumerate(contents):
            data = content.encode() if isinstance(content, str) else content
            (tmp_path / f"{index}.csv").write_bytes(data)
        return read_plain_table([str(tmp_path)], Layout(**layout))

    return read_table


FILE_VARIANTS = {
    "plain": TABLE_TEXT,
    "gzip": gzip.compress(TABLE_TEXT.encode()),
    "semicolons": TABLE_TEXT.replace(",", ";").replace(".", ","),
    "utf-16": TABLE_TEXT.replace(",", "\t").encode("utf-16"),
    "spaces": "  " + TABLE_TEXT.replace(",", "   ").replace("\n", " \r\n  "),
    "titles": "Trial\nYear,2027\n\n" + TABLE_TEXT.replace("kind\n", "kind\nm,s,\n") + ",,\n",
    "pandas": ",a,b,kind\n0,1.5,2,x\n1,-3,,y\n2,5,6000,x\n",
    "R": '"a" "b" "kind"\n"1" 1.5 2 "x"\n"2" -3 NA "y"\n"3" 5 6000 "x"\n',
    "xlsx": build_workbook([["a", "b", "kind"], [1.5, 2, "x"], [-3, None, "y"], [5, 6000, "x"]]),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_plain_table_is_independent_of_file_format(read_table, tmp_path, variant):
    names, rows, text_columns = read_table(FILE_VARIANTS[variant])
    assert (names, text_columns) == (("a", "b"), {"kind": ["x", "y", "x"]})
    np.testing.assert_array_equal(rows, EXPECTED_ROWS)
    with pytest.raises(NoTimeColumnError):
        open_log([str(tmp_path)], Layout(), "UTC", DetectorSettings()).__enter__()


def test_parquet_plain_table_is_read(read_table, tmp_path):
    pl.read_csv(TABLE_TEXT.encode(), null_values="NA").write_parquet(tmp_path / "table")
    names, rows, text_columns = read_table()
    assert (names, text_columns) == (("a", "b"), {"kind": ["x", "y", "x"]})
    np.testing.assert_array_equal(rows, EXPECTED_ROWS)


def test_no_header_codes_and_transposing(read_table):
    names, rows, _ = read_table("1.5 -3 5\n2 -99 6e3\n", transposed=True, missing=(-99,))
    assert names == ("x1", "x2")
    np.testing.assert_array_equal(rows, EXPECTED_ROWS)
    assert read_table("1,,\n2,3,4\n5,6,7\n")[1].shape == (3, 3)


def test_files_are_stacked_by_name(read_table, caplog):
    names, rows, _ = read_table("b,a\n1,2\n", "a,b\n4,3\n?,5\n6,7\n")
    assert names == ("b", "a")
    np.testing.assert_array_equal(rows, [[1, 2], [3, 4], [5, np.nan], [7, 6]])
    assert "1.csv, line 3" in caplog.text


NUMERIC_HEADER_TABLE = "1345,1346,1350\n" + "1,2,3\n4,5,6\n" * 10


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 2 3\n4 5\n6 7 8\n", "line 2.*fewer cells"),
        ("a,b\n1,2\n3,4,5\n", "line 3.*more or fewer"),
        ("a;b\n1;2\n\n3;1,234\n", "line 4.*layout.decimal"),
        ("a,a\n1,2\n", "two columns are headed 'a'"),
        (NUMERIC_HEADER_TABLE, "line 1.*layout.header"),
        ("a,b\n", "no column holds numbers"),
        ("", "no table"),
    ],
    ids=range(7),
)
def test_invalid_plain_table_is_rejected(read_table, content, message):
    with pytest.raises(UserError, match=f"0.csv.*{message}"):
        read_table(content)


def test_header_setting_resolves_a_numeric_first_row(read_table):
    assert read_table(NUMERIC_HEADER_TABLE, header=True)[0] == ("1345", "1346", "1350")
    assert len(read_table(NUMERIC_HEADER_TABLE, header=False)[1]) == 21


def test_tennessee_eastman_matches_numpy_loadtxt(shared_data):
    for name, transposed in ("d01_te", False), ("d00", True):
        path = shared_data / f"tennessee_eastman/{name}.dat.gz"
        rows = read_plain_table([str(path)], Layout(transposed=transposed))[1]
        np.testing.assert_array_equal(rows, np.loadtxt(path, unpack=transposed))


def stage_table(path, *settings):
    """Return the channels and the number of readings that `fit` would use."""
    with open_tables([str(path)], load_config(None, settings, None)) as staged:
        return tuple(staged.tables["default"].channels), staged.reading_counts.used


@pytest.mark.parametrize(
    ("header", "time_format"),
    [
        ("year,month,day,hour", "%Y,%m,%d,%H"),
        ("yr,month,day,hour", "%y,%m,%d,%H"),
        ("yr,month,day,hour,minute", "%y,%m,%d,%H,%M"),
        ("zeit", "%Y%m%d%H%M"),
    ],
)
def test_fit_suggests_a_layout_for_numeric_dates(tmp_path, header, time_format):
    times = [datetime(2027, 1, 14) + timedelta(hours=hour) for hour in range(72)]
    counts = np.random.default_rng(0).poisson(50, (len(times), 2))
    rows = [f"{time:{time_format}},{a},{b}" for time, (a, b) in zip(times, counts, strict=True)]
    (path := tmp_path / "log.csv").write_text("\n".join([f"{header},A,B", *rows]))
    with pytest.raises(UserError, match="bare numbers") as error:
        stage_table(path)
    table = stage_table(path, shlex.split(str(error.value).partition("--set ")[2])[0])
    assert table == (("A", "B"), counts.size)
    assert stage_table(path, "layout.time=[]")[0] == (*header.split(","), "A", "B")


def test_unsorted_epoch_sized_numbers_are_a_variable(tmp_path):
    (tmp_path / "t.csv").write_text("sales,b\n1500000000,1\n1700000000,2\n1600000000,4\n")
    assert stage_table(tmp_path / "t.csv") == (("sales", "b"), 6)
