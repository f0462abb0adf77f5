"""Rows that share a channel and a time: vehicle classes and single vehicles."""

import json
from datetime import datetime, timedelta

import numpy as np
import pytest
from log_reading import get_error_message, read_series, read_with_suggested_setting, write_lines

START = datetime(2027, 1, 14)
SUM_SETTING = "layout.duplicates=sum"
HEADER = "time,detector,class,count,speed,occupancy"
ROWS = [f"{START},A,car,30,60,8", f"{START},A,van,30,50,6", f"{START},A,bus,20,30,1"]
EXPECTED = {"A.count": [80], "A.speed": [48.75], "A.occupancy": [5]}


def test_counts_are_summed_and_speed_is_weighted(tmp_path):
    log, series = read_series(write_lines(tmp_path / "a.csv", HEADER, ROWS), SUM_SETTING)
    assert series == EXPECTED
    assert (log.counts.used, log.counts.duplicate) == (9, 0)


def test_duplicate_labelled_rows_are_counted_once(tmp_path):
    write_lines(tmp_path / "a.csv", HEADER, ROWS + ROWS[:1])
    write_lines(tmp_path / "b.csv", HEADER, ROWS[1:])
    log, series = read_series(tmp_path, SUM_SETTING)
    assert series == EXPECTED
    assert (log.counts.used, log.counts.duplicate) == (9, 9)


def test_equal_unlabelled_rows_are_summed(tmp_path):
    for name in "cars.csv", "vans.csv":
        write_lines(tmp_path / name, "time,detector,count", [f"{START},A,5"] * 2)
    assert read_series(tmp_path, SUM_SETTING)[1] == {"A.count": [20]}


def test_a_measure_column_pairs_speeds_with_counts_by_class(tmp_path):
    cells = "car,count,30", "bus,count,10", "bus,speed,20", "car,speed,60"
    lines = [f"{START},A,{row_cells}" for row_cells in cells]
    path = write_lines(tmp_path / "a.csv", "time,detector,class,measure,value", lines)
    assert read_series(path, SUM_SETTING)[1] == {"A.count": [40], "A.speed": [50]}


def test_json_records_are_summed(tmp_path):
    lines = [
        json.dumps({"time": str(START), "detector": "A", "count": count, "speed": speed})
        for count, speed in [(30, 60), (30, 50), (20, 30)]
    ]
    _, series = read_series(write_lines(tmp_path / "a.jsonl", "", lines), SUM_SETTING)
    assert series == {"A.count": [80], "A.speed": [48.75]}


def test_classes_are_summed_per_dst_fold(tmp_path):
    cells = "car,1", "van,2", "car,10", "van,20"
    lines = [f"2027-10-31 02:00,A,{row_cells}" for row_cells in cells]
    path = write_lines(tmp_path / "a.csv", "time,detector,class,count", lines)
    assert read_series(path, SUM_SETTING, "timezone=Europe/Berlin")[1] == {"A.count": [3, 30]}


@pytest.mark.parametrize(
    "header",
    [
        "time,gate_id,exempt,resident,euro_class,fuel,vehicle_category,passages",
        "dataora,id_varco,esenti,residenti,categoria_euro,alimentazione,classe,numero_transiti",
    ],
)
def test_many_sparse_class_columns_lose_no_vehicle(tmp_path, header):
    rng = np.random.default_rng(0)
    lines = []
    expected = {"57.count": [], "58.count": []}
    for hour in range(30):
        for gate in 57, 58:
            classes = np.unique(rng.integers([2, 2, 7, 5, 9], size=(40, 5)), axis=0)
            counts = rng.geometric(0.2, len(classes))
            expected[f"{gate}.count"].append(counts.sum())
            for codes, count in zip(classes, counts, strict=True):
                cells = START + timedelta(hours=hour), gate, *codes, count
                lines.append(",".join(map(str, cells)))
    assert (
        read_with_suggested_setting(write_lines(tmp_path / "a.csv", header, lines))[1] == expected
    )


def test_vehicles_with_equal_times_are_counted_and_empty_periods_are_zero(tmp_path):
    minutes = [1, 1, 1, 2, 2, 2, 3, 3, 16, 16, 16, 600]
    lines = [
        f"{START + timedelta(minutes=minute)},A,{40 + index}"
        for index, minute in enumerate(minutes)
    ]
    write_lines(tmp_path / "a.csv", "time,detector,speed", [*lines, lines[-1]])
    write_lines(tmp_path / "overlap.csv", "time,detector,speed", lines[-4:])
    _, series = read_with_suggested_setting(tmp_path)
    assert series == {"A.count": [8, 0, 0, 3, 2], "A.speed": [43.5, 49, 51]}


def test_vehicles_are_counted_per_dst_fold(tmp_path):
    lines = [f"2027-10-31 02:{minute},A" for minute in (10, 10, 40, 10, 40, 41, 42)]
    path = write_lines(tmp_path / "a.csv", "time,detector", lines)
    settings = "layout={per_vehicle: true, round_down_minutes: 30}", "timezone=Europe/Berlin"
    assert read_series(path, *settings)[1] == {"A.count": [2, 1, 1, 3]}


def test_vehicles_need_no_measure(tmp_path):
    lines = [f"{START + timedelta(minutes=minute)},A" for minute in (1, 2, 6)]
    path = write_lines(tmp_path / "a.csv", "time,detector", lines)
    assert read_series(path, "layout.per_vehicle=true")[1] == {"A.count": [2, 1]}


def test_conflict_error_does_not_suggest_discarding_readings(tmp_path):
    lines = [f"{START + timedelta(hours=index // 5)},A,{index}" for index in range(100)]
    path = write_lines(tmp_path / "a.csv", "time,detector,count", lines)
    message = get_error_message(path)
    assert "layout.duplicates=sum" in message
    assert "first" not in message
    _, series = read_series(path, "layout.duplicates=first")
    assert series == {"A.count": list(range(0, 100, 5))}
