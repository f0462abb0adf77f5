import csv
import gzip
import io
import json
import random
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import build_workbook

from sensorpca.formats.layouts import Layout
from sensorpca.formats.times.date_formats import DateParser
from sensorpca.logs import open_log
from sensorpca.logs.parsing.times import NO_TIME, parse_time_column
from sensorpca.stream.readings import DetectorSettings
from sensorpca.util.errors import UserError

HOUR = 3_600_000
TIMESTAMP = 1_799_046_000_000  # 2027-01-04T07:00:00Z
LATER_TIMESTAMP = TIMESTAMP + 240 * HOUR

WIDE_TABLE = """time,007.count,Süd.count,Süd.speed
2027-01-04 07:00:00,1200,3,87.25
2027-01-14 07:00:00,,4,0.30000000000000004
"""
LONG_TABLE = """time,detector,count,speed
2027-01-04 07:00:00,007,1200,
2027-01-04 07:00:00,Süd,3,87.25
2027-01-14 07:00:00,Süd,4,0.30000000000000004
"""
EXPECTED = [
    (TIMESTAMP, "007.count", 1200),
    (TIMESTAMP, "Süd.count", 3),
    (TIMESTAMP, "Süd.speed", 87.25),
    (LATER_TIMESTAMP, "Süd.count", 4),
    (LATER_TIMESTAMP, "Süd.speed", 0.1 + 0.2),
]


def read_sources(sources, timezone="UTC", include=None, **layout):
    detectors = DetectorSettings(include=include)
    with open_log([*map(str, sources)], Layout(**layout), timezone, detectors) as log:
        return log, [
            (time, part.channels[column], value)
            for part in log.iter_partitions(HOUR)
            for time, column, value in zip(part.times, part.columns, part.values, strict=True)
        ]


def read_contents(*contents, **options):
    with tempfile.TemporaryDirectory() as directory:
        for index, content in enumerate(contents):
            data = content.encode() if isinstance(content, str) else content
            Path(directory, f"{index}.csv").write_bytes(data)
        return read_sources([directory], **options)


def parse_utc_time(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() * 1000)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("sensorpca.logs.decoding.files.CHUNK_CHARACTERS", 300)
    monkeypatch.setattr("sensorpca.logs.spill.RUN_READINGS", 40)
    monkeypatch.setattr("sensorpca.logs.spill.STRIDE", 4)
    monkeypatch.setattr("sensorpca.logs.log.PARTITION_READINGS", 60)


def make_date_replacer(first, second):
    return lambda text: text.replace("2027-01-04 07:00:00", first).replace(
        "2027-01-14 07:00:00", second
    )


def convert_to_decimal_commas(text):
    return text.replace(",", ";").replace("87.", "87,").replace("0.3", "0,3")


FILE_VARIANTS = {
    "plain": str,
    "gzip": lambda text: gzip.compress(text.encode()),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "code page": lambda text: text.encode("cp1252"),
    "xlsx of text": lambda text: build_workbook(csv.reader(io.StringIO(text))),
    "tabs": lambda text: text.replace(",", "\t"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "decimal comma": convert_to_decimal_commas,
    "thousands": lambda text: convert_to_decimal_commas(text).replace("1200", "1.200"),
    "quoted thousands": lambda text: text.replace("1200", '"1,200"'),
    "spaces": lambda text: text.replace(",", ", "),
    "case": lambda text: text.replace("time", "TIME").replace("count", "Count"),
    "title": lambda text: "Counts, weekly\nExported,2027-02-01\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "blank spellings": lambda text: text.replace(",,", ",NA,").replace(",\n", ",NaN\n"),
    "text column": lambda text: "".join(f'{line},"a, b"\n' for line in text.splitlines()),
    "dots": make_date_replacer("4.1.2027 7:00", "14.1.2027 7.00"),
    "day first": make_date_replacer("04/01/2027 07:00", "14/01/2027 07:00"),
    "month first": make_date_replacer("1/4/27 7:00 AM", "1/14/27 7:00 AM"),
    "month names": make_date_replacer("4-Jan-2027 07:00", "Thu 14 January 2027 8:00 GMT+1"),
    "digits": make_date_replacer("202701040700", "20270114070000"),
    "epoch": make_date_replacer(str(TIMESTAMP // 1000), str(LATER_TIMESTAMP)),
    "two columns": lambda text: text.replace("time", "date,time").replace(" 07", ",07"),
    "hour column": lambda text: text.replace("time", "date,hour").replace(" 07:00:00", ",7"),
}


@pytest.mark.parametrize("table", [WIDE_TABLE, LONG_TABLE], ids=["wide", "long"])
@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_readings_are_independent_of_file_format(table, variant):
    log, readings = read_contents(FILE_VARIANTS[variant](table))
    assert readings == EXPECTED
    assert log.counts.as_dict()["read"] == log.reading_count == 5


def test_czech_names_in_windows_1250():
    names = ["Žižkov.count", "Újezd_střed.count", "Černý Most.count", "Náměstí Míru.count"]
    text = f"Čas;{';'.join(names)}\r\n4. 1. 2027 7:00;1;2;3;4,5\r\n"
    expected = sorted(
        (TIMESTAMP, name, index) for name, index in zip(names, [1, 2, 3, 4.5], strict=True)
    )
    assert read_contents(text.encode("cp1250"))[1] == expected


@pytest.mark.parametrize("variant", ["one column", "two columns", "hour number", "drifting"])
def test_workbook_with_typed_cells_and_one_sheet_per_day(variant):
    def build_sheet(timestamp, *values):
        headings, cells = {
            "one column": (["time"], [timestamp]),
            "two columns": (["Datum", "Zeit"], [timestamp.date(), timestamp.time()]),
            "hour number": (["date", "hour"], [timestamp.date(), timestamp.hour]),
            "drifting": (["time"], [timestamp - timedelta(milliseconds=3)]),
        }[variant]
        return [[], ["Counts"], [*headings, "007.count", "Süd.speed"], [*cells, *values]]

    first_sheet = build_sheet(datetime(2027, 1, 4, 7), 1200, 1.234)
    second_sheet = build_sheet(datetime(2027, 1, 14, 7), "off", 0.123456789012345)
    second_sheet.append([*second_sheet[-1][:-2], 5])
    log, readings = read_contents(build_workbook([["About this file"]], first_sheet, second_sheet))
    assert readings == [
        (TIMESTAMP, "007.count", 1200),
        (TIMESTAMP, "Süd.speed", 1.234),
        (LATER_TIMESTAMP, "007.count", 5),
        (LATER_TIMESTAMP, "Süd.speed", 0.123456789012345),
    ]
    assert "sheet 'Sheet3', line 4: not a number" in log.notes[0]
    assert len(read_contents(build_workbook(first_sheet, second_sheet), sheet="Sheet1")[1]) == 2


def test_measure_column_and_json():
    rows = [(time, *channel.split("."), value) for time, channel, value in EXPECTED]
    headings = "time", "detector", "measure", "value"
    messages = [dict(zip(headings, row, strict=True)) for row in rows]
    assert (
        read_contents("\n".join(",".join(map(str, row)) for row in [headings, *rows]))[1]
        == EXPECTED
    )
    assert read_contents("\n".join(map(json.dumps, messages)))[1] == EXPECTED
    assert read_contents(json.dumps(messages, indent=2))[1] == EXPECTED


@pytest.mark.parametrize("table", [WIDE_TABLE, LONG_TABLE], ids=["wide", "long"])
@pytest.mark.parametrize(
    "time",
    [
        pl.col("time").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"),
        pl.col("time").dt.offset_by("1h").dt.cast_time_unit("ns"),
        pl.col("time").dt.epoch("s"),
    ],
    ids=["zoned", "local", "epoch"],
)
def test_parquet_time_types_are_read(tmp_path, table, time):
    frame = pl.read_csv(table.encode(), try_parse_dates=True)
    frame = frame.with_columns(time, pl.col(pl.String).cast(pl.Categorical), ok=True, tags=[1])
    frame.write_parquet(tmp_path / "log.parquet")
    assert read_sources([tmp_path], "Europe/Berlin")[1] == EXPECTED


def test_ids_written_as_floats_and_a_nul_in_a_label():
    text = "time;detector;count;note\n2027-01-04 07:00;1345.0;2;a,b\0\n"
    assert read_contents(text)[1] == [(TIMESTAMP, "1345.count", 2)]


def test_every_cell_is_accounted_for():
    log, readings = read_contents(
        "time,detector,count,note\n"
        "2027-01-04 07:00,D1,1,fine\n"
        "2027-01-04 07:00,D1,2,\n"
        "2027-01-04 07:00,D2,#DIV/0!,\n"
        "2027-01-04 07:00,D3,inf,\n"
        "2027-01-04 07:00,D4,1,,5\n"
        "2027-01-04 07:00,,1,\n"
        "Total,D5,6,\n"
        "2027-01-04 07:00,X1,1,\n",
        include="^D",
    )
    assert readings == [(TIMESTAMP, "D1.count", 1)]
    assert (log.channels, log.time_step) == (("D1.count",), None)
    counts = {"read": 8, "used": 1, "duplicate": 1, "late": 0, "invalid": 5, "excluded": 1}
    assert log.counts.as_dict() == counts
    for part in "0.csv, line 4: not a number", "line 5: too large", "line 8: not a time", "'note'":
        assert part in "\n".join(log.notes)


def test_json_lines_are_accounted_for():
    valid_line = json.dumps({"time": TIMESTAMP, "values": {"D1": 1, "X": 2}})
    log, _ = read_contents(f"{valid_line}\n\n{valid_line[:-5]}\n", include="^D")
    assert (log.counts.used, log.counts.invalid, log.counts.excluded) == (1, 1, 1)
    assert "line 3" in log.notes[0]


@pytest.mark.usefixtures("small_chunks")
def test_line_numbers_and_numeric_column_detection_span_chunks():
    rows = [
        f'{TIMESTAMP + index * HOUR},{"off" if index < 90 else index},"two\nlines"\n'
        for index in range(100)
    ]
    log, _ = read_contents("time,D1,note\n" + "".join(rows))
    assert (log.counts.used, log.counts.invalid) == (10, 90)
    log, _ = read_contents("time,D1\n" + f"{TIMESTAMP},1\n" * 100 + "never,1\n")
    assert "line 102" in log.notes[0]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("order", ["shuffled", "by time", "by detector"])
def test_partitions_of_overlapping_files(order):
    rng = random.Random(1)
    rows = [
        (TIMESTAMP + rng.randrange(90) * 600_000, f"D{rng.randrange(7)}", index)
        for index in range(900)
    ]
    rows += [(parse_utc_time("1970-01-02"), "D1", -1), (parse_utc_time("2099-01-01"), "D1", -2)]
    rows.sort(key=lambda row: {"shuffled": 0, "by time": row[0], "by detector": row[1]}[order])
    first_values = {}
    with tempfile.TemporaryDirectory() as directory:
        for name, file_rows in ("a.csv", rows[::2]), ("b.csv", rows[1::2]):
            lines = ["time,detector,value"]
            for time, detector, value in file_rows:
                first_values.setdefault((time, detector), value)
                lines.append(f"{datetime.fromtimestamp(time / 1000, UTC)},{detector},{value}")
            Path(directory, name).write_text("\n".join(lines))
        progress_calls = []
        layout = Layout(duplicates="first")
        with open_log(
            [f"{directory}/*.csv"],
            layout,
            "UTC",
            DetectorSettings(),
            lambda *call: progress_calls.append(call),
        ) as log:
            list(log.iter_partitions(HOUR))
            parts = list(log.iter_partitions(HOUR))
    actual = [
        ((time, log.channels[column]), value)
        for part in parts
        for time, column, value in zip(part.times, part.columns, part.values, strict=True)
    ]
    assert actual == sorted(first_values.items())
    assert (log.counts.used, log.counts.duplicate) == (
        len(first_values),
        len(rows) - len(first_values),
    )
    hours = np.concatenate([np.unique(part.times // HOUR) for part in parts])
    assert (np.diff(hours) > 0).all()
    assert max(len(part.times) for part in parts) < 150
    assert log.time_step == 600_000
    assert progress_calls == sorted(progress_calls)
    completed, total = progress_calls[-1]
    assert completed == total


@given(st.sampled_from([20, 60, 90, 300, 3600]), st.integers(0, 2000), st.integers(0, 99))
def test_spacing_despite_jitter_gaps_and_phases(seconds, jitter, seed):
    rng = random.Random(seed)
    rows = [
        f"{TIMESTAMP + step * seconds * 1000 + 7000 * lane + rng.randint(-jitter, jitter)},"
        f"D{lane},1\n"
        for step in range(200)
        for lane in range(3)
        if rng.random() < 0.5
    ]
    rng.shuffle(rows)
    assert read_contents("time,detector,count\n" + "".join(rows))[0].time_step == seconds * 1000


DST_FOLD_ROWS = [("01:00", 1), ("02:00", 2), ("02:00", 3), ("03:00", 4)]


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("header", ["time,D1\n", ""], ids=["table", "json"])
def test_repeated_local_time_maps_to_both_dst_folds(direction, header):
    line = "2026-10-25 %s,%d\n" if header else '{"time": "2026-10-25 %s", "values": {"D1": %d}}\n'
    text = header + "".join(line % row for row in DST_FOLD_ROWS[::direction])
    log, readings = read_contents(text, text, timezone="Europe/Berlin")
    start = parse_utc_time("2026-10-24 23:00")
    assert readings == [(start + index * HOUR, "D1", index + 1) for index in range(4)]
    assert log.counts.duplicate == 4


def test_empty_cell_occupies_the_first_dst_fold():
    _, readings = read_contents(
        "time,A\n2026-10-25 02:00,\n2026-10-25 02:00,5\n", timezone="Europe/Berlin"
    )
    assert readings == [(parse_utc_time("2026-10-25 01:00"), "A", 5)]


def test_time_in_the_dst_gap_is_invalid():
    text = "time,A\n2027-03-28 01:30,1\n2027-03-28 02:30,2\n2027-03-28 03:30,3\n"
    log, readings = read_contents(text, timezone="Europe/Berlin")
    assert [time for time, _, _ in readings] == [
        parse_utc_time("2027-03-28 00:30"),
        parse_utc_time("2027-03-28 01:30"),
    ]
    assert log.counts.invalid == 1


def test_date_order_comes_from_another_file_or_the_layout():
    ambiguous_table = "time,A\n01/04/2027 07:00,1\n"
    assert read_contents(ambiguous_table, "time,A\n01/14/2027 07:00,2\n")[1] == [
        (TIMESTAMP, "A", 1),
        (LATER_TIMESTAMP, "A", 2),
    ]
    assert read_contents(ambiguous_table, day_first=False)[1] == [(TIMESTAMP, "A", 1)]


UNNAMED_DETECTOR = "time,loop,count\n" + "".join(
    f"{TIMESTAMP},L{index},{index}\n" for index in range(30)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("time,A\n01/01/2027,1\n01/04/2027,1\n", r"0.csv, line 3.*01/04/2027.*layout.day_first"),
        ("time,A\n13/01/2027,1\n01/14/2027,1\n", r"line 3.*layout.day_first"),
        ("time;A\n2027-01-04;5\n2027-01-05;1,234\n", r"line 3.*'1,234'.*layout.decimal"),
        ("time;A\n2027-01-04;1.234\n", r"line 2.*layout.decimal"),
        ('time,A,B\n2027-01-04,1,x\n2027-01-05,1,5" pipe\n', r"line 3.*layout.quoted"),
        ("a,b\n1,2\n", r"0.csv.*layout.time.*--format"),
        ("2027-01-04,1\n", "no header"),
        ("time,A\n46391.5,1\n", r"no valid reading.*line 2: not a time.*--format"),
        ("time,A\n", "no valid reading"),
        ("", "empty files"),
        (UNNAMED_DETECTOR, "layout.detector"),
        (gzip.compress(WIDE_TABLE.encode())[:-12], "cannot be read"),
        (b"PAR1 and no more", "cannot be read"),
        (bytes(range(256)), "0.csv"),
        (b"PK\x03\x04 and no more", "no readable workbook"),
        ('<?xml version="1.0"?>\n<detector>\n<interval', "unfinished.*line 3"),
    ],
    ids=range(16),
)
def test_errors_include_the_source_line_and_the_fix(content, message):
    with pytest.raises(UserError, match=message):
        read_contents(content)


def test_the_suggested_fixes_work():
    assert read_contents("time;A\n2027-01-04;1,234\n", decimal="comma")[1][0][2] == 1.234
    assert read_contents("time;A\n2027-01-04;1,234\n", decimal="point")[1][0][2] == 1234
    assert read_contents('time,A,B\n2027-01-05,1,5" pipe\n', quoted=False)[0].reading_count == 1
    assert len(read_contents(UNNAMED_DETECTOR, detector="loop")[0].channels) == 30


def test_sources_accept_globs_files_and_directories(tmp_path):
    with pytest.raises(UserError, match="no file found"):
        read_sources([tmp_path / "*.csv"])
    (tmp_path / "log [1].txt").write_text(WIDE_TABLE, encoding="utf-8")
    (tmp_path / "README").write_text("Counts, by the hour.\n")
    assert read_sources([tmp_path / "log [1].txt"])[1] == EXPECTED
    assert read_sources([tmp_path])[0].notes == ["ignored files that are not logs: 'README'"]
    with pytest.raises(UserError, match=r"detectors\.include"):
        read_sources([tmp_path], include="nothing")


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Australia/Lord_Howe", "America/St_Johns"])
@pytest.mark.parametrize(
    "time_format",
    [
        *("%F %H:%M", "%FT%T.%f", "%FT%TZ", "%F %T-03:30", "%FT%T.25+01", "%FT%T.125-0030"),
        *("%d.%m.%Y %T", "%-m/%-d/%Y %-H:%M", "%Y/%m/%d %T", "%s", "%s123"),
    ],
)
def test_vectorised_time_parsing_matches_scalar_parsing(zone, time_format):
    start = datetime(2024, 3, 1, 0, 0, 7, 654_999)
    step = timedelta(minutes=59)
    texts = [(start + index * step).strftime(time_format) for index in range(6500)]
    texts += [
        "",
        "soon",
        "2024-02-30 00:00",
        "0001-01-01 00:00",
        "24-01-08 10:00",
        "1.2.24 3:04:05",
    ]
    texts += [
        "20240108",
        "202401081200",
        "13/1/2024 0:00",
        "01.13.2024 00:00:00",
        "2024-01-08 24:00",
    ]
    parser = DateParser(zone, day_first="%-m" not in time_format)
    actual = parse_time_column(pl.Series(texts), parser).tolist()
    pairs = [
        (time, parser.parse_time(text))
        for time, text in zip(actual, texts, strict=True)
        if time != NO_TIME
    ]
    assert len(pairs) > 6490
    assert all(vectorised == scalar for vectorised, scalar in pairs)
    assert not parser.fold_offsets


def test_serial_dates_are_parsed_but_second_counts_are_rejected():
    serials = "time;D1\n46391,3333333333;1\n46391,375;2\nSumme;3\n"
    readings = read_contents(serials, timezone="Europe/Berlin")[1]
    assert readings == [(TIMESTAMP, "D1", 1), (TIMESTAMP + HOUR, "D1", 2)]
    with pytest.raises(UserError, match="not a time"):
        read_contents("time,D1\n46391.5,1\n46421.5,2\n")


@pytest.mark.parametrize("blank", ["NaN", " null", "NA", "-", "\\N"])
def test_null_marker_is_not_a_detector_name(blank):
    log, readings = read_contents(f"time,detector,count\n{TIMESTAMP},D1,3\n{TIMESTAMP},{blank},4\n")
    assert readings == [(TIMESTAMP, "D1.count", 3)]
    assert log.counts.invalid == 1
    assert "line 3: no usable detector name" in log.notes[0]


def test_irregular_numbers_are_parsed_in_later_chunks(small_chunks):
    irregular_cells = {
        100: ('"1,234.5"', 1234.5),
        200: ("12.5 %", 12.5),
        300: ("broken", None),
        400: ("", None),
    }
    cells = [irregular_cells.get(row, (f"{row}.25", row + 0.25)) for row in range(500)]
    lines = [f"{TIMESTAMP + row * HOUR},a,{text}\n" for row, (text, _) in enumerate(cells)]
    log, actual = read_contents("time,detector,occupancy\n" + "".join(lines))
    assert [value for *_, value in actual] == [value for _, value in cells if value]
    assert log.counts.invalid == 1
    assert "line 302: not a number: 'broken'" in log.notes[0]
