"""Synthetic files modelled on real exports: each is read correctly, or the error has the fix."""

import json
import shlex
from datetime import UTC, datetime, timedelta

import numpy as np
import openpyxl
import pytest
from support import run_cli

from sensorpca.batch import staging
from sensorpca.config.loading import load_config
from sensorpca.formats.messages.payloads import PayloadDecoder
from sensorpca.logs import open_log
from sensorpca.util.errors import UserError
from sensorpca.util.executors import Cluster, execute_locally

START = datetime(2027, 1, 14)
HOURS = [START + timedelta(hours=hour) for hour in range(48)]
QUARTERS = [START + timedelta(minutes=15 * quarter) for quarter in range(192)]


def generate_count(name, time):
    """Return a deterministic Poisson count, so that equal values are common."""
    return int(np.random.default_rng([*name.encode(), int(f"{time:%j%H%M}")]).poisson(9))


def build_expected(names, times=HOURS, measure=""):
    """Return the expected readings, keyed by (channel, time)."""
    return {(name + measure, time): generate_count(name, time) for name in names for time in times}


def format_long_table(header, row_template, names, times=HOURS):
    """Return a long-format table with one row per time and detector.

    In `row_template`, `n` is the detector name, `p` its parts, `t` and `e` the period's start and
    end, and `v` the count.
    """
    step = times[1] - times[0]
    lines = [
        row_template.format(
            n=name,
            p=name.split("_"),
            t=time,
            e=time + step,
            v=generate_count(name, time),
            hour_ending=time.hour + 1,
            hhmm=100 * time.hour + time.minute,
            minutes=60 * time.hour + time.minute,
            seconds=3600 * time.hour + 60 * time.minute,
            slot=4 * time.hour + time.minute // 15 + 1,
            hours=time.hour + time.minute / 60,
            share=(time.hour + time.minute / 60) / 24,
            row=time_index * len(names) + name_index + 1,
        )
        for time_index, time in enumerate(times)
        for name_index, name in enumerate(names)
    ]
    return "\n".join([*filter(None, [header]), *lines]) + "\n"


def format_wide_table(header, names, times=HOURS):
    rows = [
        ",".join([str(time), *(str(generate_count(name, time)) for name in names)])
        for time in times
    ]
    return "\n".join([header, *rows])


def format_daily_table(header, headings, row_template, names):
    """Return a table with one row per detector and day, and one column per hour."""
    lines = [",".join([header, *headings])]
    for name in names:
        for day in HOURS[:24], HOURS[24:]:
            cells = [generate_count(name, time) for time in day]
            lines.append(
                ",".join([row_template.format(n=name, t=day[0], sum=sum(cells)), *map(str, cells)])
            )
    return "\n".join(lines)


def write_files(directory, files):
    for name, text in files.items() if isinstance(files, dict) else [("log.csv", files)]:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")


def read_directory(directory, *settings, layout=None):
    config = load_config(None, settings, layout)
    with open_log([str(directory)], config.layout, config.timezone, config.detectors) as log:
        return log, {
            (
                log.channels[column],
                datetime.fromtimestamp(time / 1000, UTC).replace(tzinfo=None),
            ): value
            for part in map(log.shift_to_period_starts, log.iter_partitions(log.time_step or 1))
            for time, column, value in zip(part.times, part.columns, part.values, strict=True)
        }


def parse_suggested_options(message):
    """Return the options at the end of an error message, split as a shell would."""
    assert message.count("--set") == 1, message
    return shlex.split(message[message.index("--set") :])


def get_error_message(directory, *settings):
    with pytest.raises(UserError) as error:
        read_directory(directory, *settings)
    return str(error.value)


DETECTORS = ["A", "B"]
LANES = ["7_1", "7_2", "8_1", "8_2"]
JUNCTIONS = ["J1_D1", "J1_D2", "J2_D1", "J2_D2"]
TWELVE_HOUR_HEADINGS = [
    f"{(hour - 1) % 12 + 1}:00-{hour % 12 + 1}:00{'AP'[11 <= hour < 23]}M" for hour in range(24)
]

# Case name -> (files, part of the error message, expected readings after the suggested setting).
CASES_WITH_SUGGESTION = {
    **{
        f"a decimal time of day, {cell}": (
            format_long_table("date,time,A", f"{{t:%F}},{cell},{{v}}", ["A"], times),
            "decimal number",
            build_expected("A", times),
        )
        for cell, times in [
            ("{hours}", QUARTERS),
            ("{hours:.2f}", QUARTERS[::2]),
            ("{share:.6f}", QUARTERS),
        ]
    },
    "one file per detector": (
        {f"{name}.csv": format_long_table("timestamp,value", "{t},{v}", [name]) for name in "ABC"},
        "file's name",
        build_expected("ABC"),
    ),
    "one file per detector and day": (
        {
            f"{name}_{day[0]:%F}.csv": format_long_table("time,Count", "{t},{v}", [name], day)
            for name in ("Main_N", "Main_S")
            for day in (HOURS[:24], HOURS[24:])
        },
        "file's name",
        build_expected(["Main_N", "Main_S"], measure=".count"),
    ),
    "one file per day and numbered detector": (
        {
            f"{day[0]:%F}_{name}.csv": format_long_table("time,value", "{t},{v}", [name], day)
            for name in ("1-N", "14-E")
            for day in (HOURS[:24], HOURS[24:])
        },
        "file's name",
        build_expected(["1-N", "14-E"]),
    ),
    "one directory per detector": (
        {
            f"{name}/{day[0]:%F}.csv": format_long_table("time,count", "{t},{v}", [name], day)
            for name in DETECTORS
            for day in (HOURS[:24], HOURS[24:])
        },
        "folder's name",
        build_expected(DETECTORS, measure=".count"),
    ),
    "junctions, wide": (
        {
            f"{junction}.csv": format_wide_table("time,D1,D2", [f"{junction}_D1", f"{junction}_D2"])
            for junction in ("J1", "J2")
        },
        "file's name",
        build_expected(JUNCTIONS),
    ),
    "junctions, long": (
        {
            f"{junction}.csv": format_long_table(
                "time,detector,count", "{t},{p[1]},{v}", [f"{junction}_D1", f"{junction}_D2"]
            )
            for junction in ("J1", "J2")
        },
        "file's name",
        build_expected(JUNCTIONS, measure=".count"),
    ),
    "junctions, JSON": (
        {
            f"{junction}.jsonl": format_long_table(
                "", '{{"time":"{t}","detector":"D1","count":{v}}}', [f"{junction}_D1"]
            )
            for junction in ("J1", "J2")
        },
        "file's name",
        build_expected(JUNCTIONS[::2], measure=".count"),
    ),
    "a file and a lane": (
        {
            f"{junction}.csv": format_long_table(
                "time,Lane,count", "{t},{p[1]},{v}", [f"{junction}_1", f"{junction}_2"]
            )
            for junction in "78"
        },
        "column 'Lane'",
        build_expected(LANES, measure=".count"),
    ),
    "files that name their site": (
        {
            f"export {name}.csv": format_long_table("time,Site,count", "{t},{n},{v}", [name])
            for name in DETECTORS
        },
        "column 'Site'",
        build_expected(DETECTORS, measure=".count"),
    ),
    "two keys": (
        format_long_table("TimeStamp,DeviceId,Detector,Total", "{t},{p[0]},{p[1]},{v}", LANES),
        "column 'DeviceId'",
        build_expected(LANES, measure=".total"),
    ),
    "two keys, neither known": (
        format_long_table("Nr;Zeit;Knoten, Nr.;Anzahl;Spur", "{row};{t};{p[0]};{v};{p[1]}", LANES),
        "column 'Spur'",
        build_expected(LANES, measure=".anzahl"),
    ),
    "many ids and small counts": (
        format_long_table(
            '"id";"fecha";"tipo";"intensidad"', '{n};"{t}";"M30";{v}', [*map(str, range(40))]
        ),
        "column 'id'",
        build_expected(map(str, range(40)), measure=".intensidad"),
    ),
    "the ends of periods, in digits": (
        format_long_table(
            "End_Time,Region,Site,Detector,Volume", "{e:%Y%m%d%H%M%S},N,{p[0]},{p[1]},{v}", LANES
        ),
        "'End_Time'",
        build_expected(LANES, measure=".volume"),
    ),
    "sites that never share a time": (
        format_long_table("time,Site,count", "{t},{n},{v}", ["A"], HOURS[:24])
        + format_long_table("", "{t},{n},{v}", ["B"], HOURS[24:]),
        "column 'Site'",
        build_expected("A", HOURS[:24], ".count") | build_expected("B", HOURS[24:], ".count"),
    ),
    "a measure column": (
        "time,detector,kind,reading\n"
        + format_long_table("", "{t},{n},count,{v}", DETECTORS)
        + format_long_table("", "{t},{n},speed,50", DETECTORS),
        "column 'kind'",
        build_expected(DETECTORS, measure=".count")
        | dict.fromkeys(build_expected(DETECTORS, measure=".speed"), 50),
    ),
    "seconds of the day": (
        format_long_table(
            "day,interval,detid,flow", "{t:%F},{seconds},{n},{v}", DETECTORS, QUARTERS
        ),
        "seconds since midnight",
        build_expected(DETECTORS, QUARTERS, ".flow"),
    ),
    "minutes of the day": (
        format_long_table(
            "date,time,detector,count", "{t:%F},{minutes},{n},{v}", DETECTORS, QUARTERS
        ),
        "minutes since midnight",
        build_expected(DETECTORS, QUARTERS, ".count"),
    ),
    "numbered quarters": (
        format_long_table(
            "date,period,detector,count", "{t:%F},{slot},{n},{v}", DETECTORS, QUARTERS
        ),
        "steps of 900 seconds",
        build_expected(DETECTORS, QUARTERS, ".count"),
    ),
    "an hour by another name": (
        format_long_table("Data,Ora,Spira,count", "{t:%d/%m/%Y},{t.hour},{n},{v}", DETECTORS),
        "column 'Ora'",
        build_expected(DETECTORS, measure=".count"),
    ),
    "no header": (
        format_long_table("", "{n}\t{t:%d-%b-%Y %T}\t{v}", ["410", "520"]),
        "no header",
        build_expected(["410", "520"], measure=".x3"),
    ),
    "yymmdd and hours 1 to 24": (
        format_long_table(
            "Zst;Datum;Wotag;Stunde;KFZ", "{n};{t:%y%m%d}; 4;{hour_ending:02};  {v}", ["1", "2"]
        ),
        "bare numbers",
        build_expected("12", measure=".kfz"),
    ),
    "a date in parts": (
        format_long_table(
            "RequestID,Yr,M,D,HH,MM,Vol,SegmentID,Direction",
            "7,{t.year},{t.month},{t.day},{t.hour},{t.minute},{v},{p[0]},{p[1]}",
            ["3_NB", "3_SB", "4_NB"],
            QUARTERS,
        ),
        "bare numbers",
        build_expected(["3_NB", "3_SB", "4_NB"], QUARTERS, ".vol"),
    ),
    "one column per hour, AM and PM": (
        format_daily_table("Site,Date", TWELVE_HOUR_HEADINGS, "{n},{t:%m/%d/%Y}", DETECTORS),
        "24 columns",
        build_expected(DETECTORS),
    ),
    "one column per hour, and a total": (
        format_daily_table(
            "Ort,Datum,Total", map(str, range(1, 25)), "{n},{t:%d.%m.%Y},{sum}", DETECTORS
        ),
        "24 columns",
        build_expected(DETECTORS),
    ),
    "one column per hour, and a date in parts": (
        format_daily_table(
            "station_id,year,month,day",
            [f"hour_{hour:02}" for hour in range(24)],
            "{n},{t.year},{t.month},{t.day}",
            DETECTORS,
        ),
        "24 columns",
        build_expected(DETECTORS),
    ),
    "vehicle classes in two exports": (
        {
            f"{index}.csv": format_long_table(
                "time,detector,class,count", "{t},{n},car,{v}", DETECTORS, times
            )
            + format_long_table("", "{t},{n},van,0", DETECTORS, times)
            for index, times in enumerate([HOURS[:30], HOURS[20:]])
        },
        "vehicle classes",
        build_expected(DETECTORS, measure=".count"),
    ),
    "one heading twice": (
        format_wide_table("time,D,D", ["D_2", "D_3"]),
        "same heading",
        build_expected(["D_2", "D_3"]),
    ),
}


@pytest.mark.parametrize("case", CASES_WITH_SUGGESTION)
def test_suggested_setting_yields_expected_readings(tmp_path, case):
    files, cause, expected = CASES_WITH_SUGGESTION[case]
    write_files(tmp_path, files)
    message = get_error_message(tmp_path)
    assert cause in message
    _, setting = parse_suggested_options(message)
    assert read_directory(tmp_path, setting)[1] == expected


# Case name -> (file content, expected readings).
CASES_WITHOUT_SETTINGS = {
    "a dotted time of day": (
        format_long_table("date,time,A", "{t:%F},{t:%H.%M},{v}", ["A"], QUARTERS),
        build_expected("A", QUARTERS),
    ),
    "the hour once more beside the time": (
        format_long_table("time,Hour,Minute,A", "{t},{t:%H,%M},{v}", ["A"], QUARTERS),
        build_expected("A", QUARTERS),
    ),
    "units in brackets below the header": (
        format_wide_table("Zeit,A,B\n[-],[Kfz],[km/h]", DETECTORS),
        build_expected(DETECTORS),
    ),
    "bare units below the header": (
        format_wide_table("Zeit,A,B\nhh:mm,Kfz/h,%", DETECTORS),
        build_expected(DETECTORS),
    ),
    "a title with dates": (
        "Period,January 14, 2027 - January 15, 2027,\n,\n"
        + format_wide_table("Time,A,B,", DETECTORS),
        build_expected(DETECTORS),
    ),
    "a title with dates, above times in digits": (
        "Period,2027-01-14,2\n" + format_long_table("Time,A", "{t:%Y%m%d%H%M},{v}", ["A"]),
        build_expected("A"),
    ),
    "serial dates": (
        format_long_table("Date,Time,A", "46401,{t:%H:%M},{v}", ["A"], HOURS[:24]),
        build_expected("A", HOURS[:24]),
    ),
    "a row counter": (
        format_long_table("Seq,Date,Time,A", "{row},{t:%m/%d/%Y},{t:%I:%M %p},{v}", ["A"]),
        build_expected("A"),
    ),
    "ids and coordinates": (
        format_long_table(
            "_id,time,sensor,Lat,Lon,count", "{v}{row},{t},{n},50.1,14.4,{v}", DETECTORS
        ),
        build_expected(DETECTORS, measure=".count"),
    ),
    "hhmm without zeros": (
        format_long_table("date,time,A", "{t:%Y%m%d},{hhmm},{v}", ["A"], QUARTERS),
        build_expected("A", QUARTERS),
    ),
    "hour and minute": (
        format_long_table("date,hour,minute,A", "{t:%F},{t.hour},{t.minute},{v}", ["A"], QUARTERS),
        build_expected("A", QUARTERS),
    ),
    "AM and PM apart": (
        format_long_table("date,time,half,A", "{t:%F},{t:%I:%M,%p},{v}", ["A"]),
        build_expected("A"),
    ),
    "hours 1 to 24": (
        format_long_table("date,hour,A", "{t:%F},{hour_ending},{v}", ["A"]),
        build_expected("A"),
    ),
    "hours as spans": (
        format_long_table("date,hour,A", "{t:%F},{t:%H}-{e:%H},{v}", ["A"]),
        build_expected("A"),
    ),
    "headed as the end": (
        format_long_table("Interval End,A", "{e},{v}", ["A"]),
        build_expected("A"),
    ),
    "start and end": (format_long_table("Start,End,A", "{t},{e},{v}", ["A"]), build_expected("A")),
}


@pytest.mark.parametrize("case", CASES_WITHOUT_SETTINGS)
def test_layout_is_inferred_without_settings(tmp_path, case):
    text, expected = CASES_WITHOUT_SETTINGS[case]
    write_files(tmp_path, text)
    assert read_directory(tmp_path)[1] == expected


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        (
            format_long_table("", "{n} {t:%s} {v}", DETECTORS),
            "separator: ' ', header: false, time: 2, detector: 1",
        ),
        (format_long_table("a,b,x3", "{n},{t:%s},{v}", DETECTORS), "time: 2, detector: 1"),
        (
            format_long_table("n,d,h,x3", "{n},{t:%d%m%y},{hour_ending:02},{v}", DETECTORS),
            "time: [d, h], time_format: '%d%m%y %H', stamp: end, detector: n",
        ),
        (
            format_long_table("n,y,j,h,x3", "{n},{t:%y,%j},{seconds},{v}", DETECTORS),
            "time: [y, j, h], time_format: '%y %j', clock: seconds, detector: n",
        ),
    ],
    ids=range(4),
)
def test_time_columns_by_number_and_format(tmp_path, text, layout):
    offset = START.timestamp() - START.replace(tzinfo=UTC).timestamp()  # %s uses the local zone
    shift = timedelta(seconds=offset * ("time: 2" in layout))
    write_files(tmp_path, text)
    expected = {
        (name, time + shift): value
        for (name, time), value in build_expected(DETECTORS, measure=".x3").items()
    }
    assert read_directory(tmp_path, f"layout={{{layout}}}")[1] == expected


@pytest.mark.parametrize(
    "headings",
    [
        TWELVE_HOUR_HEADINGS,
        [f"{(hour - 1) % 12 + 1} {'ap'[hour >= 12]}m" for hour in range(24)],
        [f"{(hour + 1) % 24:02}:00" for hour in range(24)],
    ],
    ids=["spans", "starts", "ends"],
)
def test_slots_are_sorted_by_time_of_day(tmp_path, headings):
    write_files(tmp_path, format_daily_table("Site,Date", headings, "{n},{t:%F}", DETECTORS))
    assert read_directory(tmp_path, "layout.slots=24")[1] == build_expected(DETECTORS)


def test_sheet_names_supply_detector_names(tmp_path):
    workbook = openpyxl.Workbook()
    for name in DETECTORS:
        sheet = workbook.create_sheet(name)
        for row in [("time", "count"), *((time, generate_count(name, time)) for time in HOURS)]:
            sheet.append(row)
    workbook.save(tmp_path / "log.xlsx")
    assert read_directory(tmp_path, parse_suggested_options(get_error_message(tmp_path))[1])[
        1
    ] == build_expected(DETECTORS, measure=".count")


def test_single_conflicting_heading_across_files_is_rejected(tmp_path):
    unique_names = [f"L{number}" for number in range(60)]
    write_files(
        tmp_path,
        {"a.csv": format_wide_table(f"time,D,{','.join(unique_names)}", ["a_D", *unique_names])},
    )
    write_files(tmp_path, {"b.csv": format_wide_table("time,D", ["b_D"])})
    assert "as in 'D'" in get_error_message(tmp_path)


def test_exact_duplicates_and_rare_conflicts_are_accepted(tmp_path):
    text = format_long_table("time,detector,count", "{t},{n},{v}", DETECTORS)
    corrections = format_long_table("", "{t},{n},99", DETECTORS, HOURS[5:40:7])
    write_files(tmp_path, {"a.csv": text, "b.csv": text + corrections})
    log, readings = read_directory(tmp_path)
    assert readings == build_expected(DETECTORS, measure=".count")
    assert log.counts.duplicate == 96 + 10
    assert "10 readings repeat a time with another value" in log.notes[-1]


@pytest.mark.parametrize(("zone", "used_count"), [("UTC", 180), ("Europe/Berlin", 240)])
def test_dst_fold_is_accepted_in_any_timezone(tmp_path, zone, used_count):
    clocks = [f"{hour}:{minute:02}" for hour in (1, 2, 2, 3) for minute in range(60)]
    write_files(
        tmp_path,
        "time,A\n" + "".join(f"2026-10-25 {clock},{value}\n" for value, clock in enumerate(clocks)),
    )
    log, _ = read_directory(tmp_path, f"timezone={zone}")
    assert (log.counts.used, any("timezone" in note for note in log.notes)) == (
        used_count,
        zone == "UTC",
    )


def test_capture_retains_the_first_conflicting_value(tmp_path):
    payloads = [
        {"time": str(time), "detector": "A", "count": generate_count("A", time) + extra}
        for time in HOURS
        for extra in (0, 1)
    ]
    write_files(
        tmp_path, "\n".join(json.dumps({"topic": "t", "payload": payload}) for payload in payloads)
    )
    assert read_directory(tmp_path)[1] == build_expected("A", measure=".count")


@pytest.mark.parametrize(
    "name", ["Main\u00a0North", "Main\u202fNorth\u200b", "\ufeffMain North", "Main North\0"]
)
def test_invisible_characters_are_normalised_in_files_and_payloads(tmp_path, name):
    write_files(tmp_path, f"time,detector,count\n{HOURS[0]},Main North,1\n{HOURS[1]},{name},2\n")
    payload = json.dumps({"time": 0, "detector": name, "count": 1}).encode()
    ((_, channel, _),) = PayloadDecoder("UTC").decode_payload(payload)[0]
    assert read_directory(tmp_path)[0].channels == (channel,) == ("Main North.count",)


SLOT_HEADINGS = ",".join(f"V{slot:02}" for slot in range(96))


@pytest.mark.parametrize(
    ("layout", "text", "expected"),
    [
        (
            "portal",
            "starttime,resolution,detector_id,speed,volume,occupancy,countreadings\n"
            "2027-01-13T16:00:00-08:00,01:00:00,9,,16,0.5,180\n",
            {"9.count": 16, "9.occupancy": 0.5},
        ),
        (
            "scats",
            f"NB_SCATS_SITE,QT_INTERVAL_COUNT,NB_DETECTOR,{SLOT_HEADINGS},NM_REGION,QT_VOLUME_24HOUR\n"
            f"100,2027-01-14 00:00:00,3,{'-1,' * 44}12,{'-1022,' * 51}MC1,12\n",
            {"100_3.count": 12},
        ),
        (
            "paris",
            "iu_ac;libelle;t_1h;q;k\n7;Rue;2027-01-14T01:00:00Z;300;\n7;Rue;2027-01-14T02:00Z;5;\n"
            "8;Rue;2027-01-14T01:00:00Z;;2.5\n",
            {"7.flow": 300, "8.occupancy": 2.5},
        ),
        (
            "webtris",
            "Site Name,Report Date,Time Period Ending,Time Interval,Avg mph,Total Volume\n"
            "M1/2A,2027-01-14T00:00:00,00:14:00,0,,31\n",
            {"M1/2A.count": 31},
        ),
    ],
    ids=["portal", "scats", "paris", "webtris"],
)
def test_shipped_layouts_read_publisher_downloads(tmp_path, layout, text, expected):
    write_files(tmp_path, text)
    readings = read_directory(tmp_path, layout=layout)[1]
    assert {name: value for (name, time), value in readings.items() if time == START} == expected


@pytest.mark.slow
def test_commands_fail_before_writing_output(tmp_path):
    (log_directory := tmp_path / "logs").mkdir()
    files, _, _ = CASES_WITH_SUGGESTION["one file per detector"]
    write_files(log_directory, files)
    for command in "replay", "fit":
        message = run_cli(command, log_directory, "--out", tmp_path / command, exit_code=2).stderr
        assert not list(tmp_path.glob(f"{command}/*.csv"))
    assert (
        "3 of 3 detectors"
        in run_cli("inspect", log_directory, *parse_suggested_options(message)).stdout
    )


@pytest.mark.parametrize("case", ["junctions, long", "vehicle classes in two exports"])
def test_conflicts_are_detected_across_shards(tmp_path, tmp_path_factory, monkeypatch, case):
    monkeypatch.setattr("sensorpca.logs.shards.SHARD_BYTES", 100)
    cluster = Cluster(execute_locally, tmp_path_factory.mktemp("shared"))
    files, _, _ = CASES_WITH_SUGGESTION[case]
    write_files(tmp_path, files)
    with (
        pytest.raises(UserError) as error,
        staging.open_tables([str(tmp_path)], load_config(), cluster),
    ):
        pass
    setting = parse_suggested_options(str(error.value))[1]
    assert setting == parse_suggested_options(get_error_message(tmp_path))[1]
    with staging.open_tables([str(tmp_path)], load_config(None, [setting]), cluster) as staged:
        assert staged.reading_counts == read_directory(tmp_path, setting)[0].counts
