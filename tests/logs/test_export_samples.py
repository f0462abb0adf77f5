"""The synthetic exports in `exports/`, and other files with the same structure."""

import json
from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import polars as pl
import pytest
from log_reading import get_error_message, read_series, read_with_suggested_setting, write_lines
from openpyxl.utils.datetime import CALENDAR_MAC_1904, CALENDAR_WINDOWS_1900

from sensorpca.batch.log_input import read_log
from sensorpca.config.loading import load_config

SAMPLE_DIRECTORY = Path(__file__).parent / "exports"
HOURS = [datetime(2027, 1, 14, hour) for hour in range(6)]


def read_start_times(path, *settings):
    with read_log([str(path)], load_config(None, settings)) as log:
        (readings,) = map(log.shift_to_period_starts, log.iter_partitions(1 << 50))
    return (readings.times / 1000).tolist()


def list_hours(start, hour_count):
    return [datetime.fromisoformat(start).timestamp() + 3600 * hour for hour in range(hour_count)]


def test_influx_fields_are_measures():
    _, series = read_series(SAMPLE_DIRECTORY / "influx.csv")
    assert sorted(series) == ["A.count", "A.speed", "B.count", "B.speed"]
    assert series["A.count"] == list(range(100, 106))
    assert read_start_times(SAMPLE_DIRECTORY / "influx.csv")[::4] == list_hours("2027-01-14T06Z", 6)


def test_quality_columns_are_not_channels_unless_listed():
    log, series = read_series(SAMPLE_DIRECTORY / "quality_columns.csv")
    assert sorted(series) == ["A.flow", "A.occupancy", "B.flow", "B.occupancy"]
    assert "layout.extra_values): 'lane_points', 'pct_observed', 'samples'" in log.notes[0]
    _, series = read_series(
        SAMPLE_DIRECTORY / "quality_columns.csv", "layout.values=[{column: samples}]"
    )
    assert series["B.samples"] == [60, 59, 58, 60, 59, 58]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("station,Samples,% Observed,Total Flow,Avg Speed", ["7.avg_speed", "7.total_flow"]),
        ("detector,flow,occ,error,sample_count", ["7.flow", "7.occ"]),
        ("detector,cars,bikes,buses,vans", ["7.bikes", "7.buses", "7.cars", "7.vans"]),
        ("A.count,A.samples,B.count,B.samples,rain", ["A.count", "B.count"]),
        ("Speed Way,High St,Ring,Quay,Mall", ["High St", "Mall", "Quay", "Ring", "Speed Way"]),
        ("D1,D2,D3,D4,count", ["D1", "D2", "D3", "D4", "count"]),
    ],
)
def test_known_measures_select_the_columns(tmp_path, header, expected):
    path = write_lines(
        tmp_path / "log.csv", f"time,{header}", [f"{timestamp},7,1,2,3,4" for timestamp in HOURS]
    )
    assert sorted(read_series(path)[1]) == expected


def test_units_in_cells_are_read():
    _, series = read_series(SAMPLE_DIRECTORY / "units_in_cells.csv")
    assert series == {"A.speed": list(range(48, 54)), "B.speed": list(range(52, 46, -1))}


@pytest.mark.parametrize("settings", [[], ["layout.values=[{column: speed, unit: mph}]"]])
def test_a_unit_in_cells_is_converted_once(tmp_path, settings):
    lines = [f"{hour};A;12,5 mph" for hour in HOURS]
    _, series = read_series(
        write_lines(tmp_path / "a.csv", "time;detector;speed", lines), *settings
    )
    assert series["A.speed"] == pytest.approx([20.1168] * 6)


def test_hour_ending_timestamps_span_the_dst_gap():
    path = SAMPLE_DIRECTORY / "hour_ending_spring.csv"
    assert read_start_times(path, "timezone=Europe/Berlin") == list_hours("2027-03-27T00+01:00", 47)
    assert read_series(path, "timezone=Europe/Berlin")[1]["A.count"][24:27] == [201, 202, 204]


def test_start_time_in_the_dst_gap_is_invalid():
    settings = "timezone=Europe/Berlin", "layout.stamp=start"
    assert (
        read_series(SAMPLE_DIRECTORY / "hour_ending_spring.csv", *settings)[0].counts.invalid == 1
    )


def test_parquet_times_may_have_a_half_hour_offset():
    times = read_start_times(SAMPLE_DIRECTORY / "half_hour_offset.parquet")
    assert times == list_hours("2027-01-14T00:30Z", 6)


def test_binary_parquet_ids_are_text_or_hexadecimal(tmp_path):
    ids = ["Süd".encode(), b"\xff\x01", b"\xfe\x00", None]
    frame = pl.DataFrame({"time": HOURS[:1] * 4, "detector": ids, "count": [1, 2, 3, 4]})
    frame.write_parquet(tmp_path / "log.parquet")
    _, series = read_series(tmp_path)
    assert series == {"Süd.count": [1], "ff01.count": [2], "fe00.count": [3]}


@pytest.mark.parametrize("epoch", [CALENDAR_WINDOWS_1900, CALENDAR_MAC_1904])
def test_workbook_with_separate_date_and_time_columns(tmp_path, epoch):
    workbook = openpyxl.Workbook()
    workbook.epoch = epoch
    workbook.active.append(["date", "time", "A"])
    for clock in [*map(time, range(1, 24)), timedelta(hours=24)]:
        workbook.active.append([date(2027, 1, 14), clock, 5])
    workbook.save(tmp_path / "log.xlsx")
    assert read_start_times(tmp_path) == list_hours("2027-01-14T00Z", 24)


def test_nested_json_is_read_with_the_suggested_mapping():
    _, series = read_with_suggested_setting(SAMPLE_DIRECTORY / "nested_report.json")
    assert sorted(series) == ["11.bike", "11.car", "12.bike", "12.car"]
    assert series["11.car"] == list(range(30, 36))


def test_json_lines_are_read_with_the_suggested_mapping(tmp_path):
    records = [
        {
            "id": 100 * lane + hour.hour,
            "meta": {"siteId": "K1", "lane": lane, "to": str(hour + timedelta(hours=1))},
            "start": str(hour),
            "data": {"count": lane + hour.hour, "battery": 90},
        }
        for hour in HOURS
        for lane in (1, 2)
    ]
    _, series = read_with_suggested_setting(
        write_lines(tmp_path / "a.jsonl", "", map(json.dumps, records))
    )
    assert series == {"K1_1.count": list(range(1, 7)), "K1_2.count": list(range(2, 8))}


def test_json_mapping_applies_units_and_cumulative_counts(tmp_path):
    lines = [
        json.dumps({"at": str(timestamp), "id": "A", "n": timestamp.hour**2, "v": 10})
        for timestamp in HOURS
    ]
    path = write_lines(tmp_path / "a.jsonl", "", lines)
    measures = "{n: count, v: {name: speed, unit: m/s}}"
    mapping = f"{{time: at, detector: id, cumulative: true, measures: {measures}}}"
    _, series = read_series(path, f"layout.payload={mapping}")
    assert series == {"A.count": [1, 3, 5, 7, 9], "A.speed": [36] * 6}


def test_json_without_times_names_the_layout_key(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", "", ['{"detector": "A", "count": 1}'])
    assert "layout.payload.time" in get_error_message(path)


def test_a_resent_reading_is_a_duplicate():
    log, series = read_series(SAMPLE_DIRECTORY / "resent.csv")
    assert series["A.volume"] == list(range(20, 36))
    assert (log.counts.used, log.counts.duplicate) == (32, 1)


def test_vehicle_classes_are_summed_per_gate():
    _, series = read_with_suggested_setting(SAMPLE_DIRECTORY / "vehicle_classes.csv")
    assert {name: sum(values) for name, values in series.items()} == {
        "1.count": 396,
        "2.count": 521,
    }
    assert series["1.count"][0] == 53


def test_single_vehicles_are_counted():
    _, series = read_with_suggested_setting(SAMPLE_DIRECTORY / "per_vehicle.csv", "interval=5m")
    assert (series["A.count"], series["B.count"]) == ([6, 9, 5], [8, 6, 6])
    assert series["A.speed"][2] == 45
    log, _ = read_series(SAMPLE_DIRECTORY / "per_vehicle.csv", "layout.per_vehicle=false")
    assert (log.channels, log.counts.used) == (("A.speed", "B.speed"), 40)


def test_invalid_cell_does_not_change_the_sum_suggestion(tmp_path):
    text = (SAMPLE_DIRECTORY / "vehicle_classes.csv").read_text().replace("car,32", "car,#REF!", 1)
    (tmp_path / "log.csv").write_text(text)
    log, series = read_with_suggested_setting(tmp_path)
    assert (series["1.count"][0], log.counts.invalid) == (53 - 32, 1)
