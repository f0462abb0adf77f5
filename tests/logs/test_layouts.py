import csv
import gzip
from collections import Counter
from datetime import datetime
from xml.dom import minidom
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import openpyxl
import pytest
from support import build_workbook

from sensorpca.formats.layouts import Layout, load_shipped_layout
from sensorpca.logs import open_log
from sensorpca.util.channels import extract_group
from sensorpca.util.errors import UserError

HOUR = 3_600_000


def read_source(source, format_name=None):
    """Return the log, all its values, and a function from a channel to its {start time: value}."""
    layout = load_shipped_layout(format_name) if format_name else Layout()
    with open_log([str(source)], layout, layout.timezone or "UTC", layout.detectors) as log:
        parts = [*map(log.shift_to_period_starts, log.iter_partitions(log.time_step or 1))]
    arrays = zip(*((part.times, part.columns, part.values) for part in parts), strict=True)
    times, columns, values = map(np.concatenate, arrays)

    def get_series(channel):
        channel_mask = columns == log.channels.index(channel)
        return dict(zip(times[channel_mask].tolist(), values[channel_mask].tolist(), strict=True))

    return log, values, get_series


def parse_local_time(text, zone="Europe/Berlin"):
    return int(datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)).timestamp() * 1000)


def test_unknown_format_error_lists_shipped_layouts():
    with pytest.raises(UserError, match="berlin, darmstadt, darmstadt-hourly, mosquitto"):
        load_shipped_layout("../atlantis")


@pytest.mark.parametrize(
    "keys",
    [
        {"colour": 1},
        {"separator": ";;"},
        {"encoding": "morse"},
        {"detector_pattern": "no bracket"},
        {"values": [{"pattern": "("}]},
        {"values": [{"measure": "count"}]},
        {"gaps_unmarked": True},
    ],
)
def test_invalid_layout_is_rejected(keys):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(keys, Layout)


def test_muenster_rows_are_aligned_or_invalid_but_never_shifted(tmp_path):
    header = "".join(f";{hour}:00" for hour in range(24))
    for day, lengths in {"03_28": (24, 23), "03_29": (23, 22), "05_14": (), "10_25": (24,)}.items():
        rows = [
            f"MQ_0100{index}_FV1 (MQ{index});" + "".join(f"{value - 1};" for value in range(length))
            for index, length in enumerate(lengths)
        ]
        text = "\n".join([f"Name  /  Date: 2015_{day}{header}", *rows])
        (tmp_path / f"{day}.csv").write_text(text)
    log, _, get_series = read_source(tmp_path, "muenster")
    assert log.channels == ("MQ_01000_FV1.count",)
    assert log.counts.invalid == 23 + 22
    assert get_series(log.channels[0]) == {
        **{parse_local_time("2015-03-28") + index * HOUR: index - 1 for index in range(24)},
        **{parse_local_time("2015-03-29") + index * HOUR: index - 1 for index in range(23)},
        **{
            parse_local_time("2015-10-25") + (index + (index > 2)) * HOUR: index - 1
            for index in range(24)
        },
    }


def test_muenster_layout_reads_real_data(shared_data):
    counts = Counter()
    total = 0
    for path in (shared_data / "muenster").iterdir():
        hour_count = 23 if "03_29" in path.name else 24
        for line in path.read_text().splitlines()[1:]:
            name, *cells, _ = line.split(";")
            status = "used" if len(cells) == hour_count else "invalid"
            status = status if name.startswith("MQ_") else "excluded"
            counts[status] += len(cells) - cells.count("")
            total += sum(map(int, filter(None, cells))) if status == "used" else 0
    log, values, _ = read_source(shared_data / "muenster", "muenster")
    assert log.counts.as_dict() == {"read": counts.total(), "duplicate": 0, "late": 0, **counts}
    assert (values.sum(), log.time_step) == (total, HOUR)


def test_berlin_layout_reads_real_data(shared_data):
    with gzip.open(shared_data / "berlin/det_val_hr_2024_01.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    cells = [row[column] for row in rows for column in ("q_kfz_det_hr", "v_kfz_det_hr")]
    log, values, get_series = read_source(shared_data / "berlin", "berlin")
    assert (log.counts.invalid, log.counts.as_dict()["read"]) == (cells.count("-1"), len(cells))
    assert values.sum() == sum(int(cell) for cell in cells if cell != "-1")
    row = rows[30]
    time = parse_local_time(f"2024-01-{row['tag'][:2]} {row['stunde']:0>2}:00")
    assert get_series(f"{row['detid_15']}.speed")[time] == int(row["v_kfz_det_hr"])


def test_scats_layout_reads_real_data(shared_data):
    with next((shared_data / "scats").iterdir()).open(encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))[2:]
    log, _, get_series = read_source(shared_data / "scats", "scats")
    skipped_count = 4 * sum(row[9] == "29/10/2006" for row in rows)  # the clocks went forward
    assert (log.counts.used, log.counts.invalid) == (96 * len(rows) - skipped_count, skipped_count)
    assert (len(log.channels), log.time_step) == (140, HOUR // 4)
    time = parse_local_time("2006-10-02 08:15", "Australia/Melbourne")
    assert get_series("0970_1.count")[time] == int(rows[1][10 + 33])
    assert extract_group("0970_1.count", load_shipped_layout("scats").detectors.group) == "0970"


def test_darmstadt_hourly_layout_reads_real_data(shared_data):
    path = shared_data / "darmstadt/hourly_A028.csv"
    with path.open() as file:
        rows = list(csv.DictReader(file))
    log, _, get_series = read_source(path, "darmstadt-hourly")
    assert len(log.channels) == 28
    assert (log.counts.as_dict()["read"], log.counts.invalid) == (28 * len(rows), 28 * 4)
    row = rows[9]
    time = parse_local_time(row["Datetime"])
    assert get_series("D31.count")[time] == float(row["D31 (Belegungen/Intervall)"])
    occupied_fraction = float(row["D31 (Verweilzeit/Intervall) [ms]"]) / HOUR
    assert get_series("D31.occupancy")[time] == pytest.approx(100 * occupied_fraction)


def test_portland_needs_no_layout(shared_data):
    path = shared_data / "portland/volume_20s.csv.gz"
    with gzip.open(path, "rt") as file:
        header, *rows = csv.reader(file)
    log, _, get_series = read_source(path)
    assert (log.channels, log.time_step) == (tuple(sorted(header[1:])), 20_000)
    assert get_series(header[4]) == {
        parse_local_time(row[0], "UTC"): float(row[4]) for row in rows if row[4]
    }


PEMS_WORKBOOK = build_workbook(
    [
        ["Time", "VDS", "AggSpeed", "AggOccupancy", "% Observed"],
        ["07:05", 12, 50, 0.25, 80],
        ["07:10", 12, 61, 0.5, 0],
    ],
    [["Report generated", "05/05/2027 00:24"], [None, "Start Date", "04/01/2027 00:00"]],
)
SYNTHETIC_FILES = [
    (
        "berlin",
        "mq_name;tag;stunde;q_kfz_mq_hr;v_kfz_mq_hr\nTE1;01.04.2027;7;20;-1\n",
        ("2027-04-01 07:00+02:00", {"TE1.count": 20}, 1),
    ),
    (
        "darmstadt",
        "Datum;Uhrzeit;Bezeichnung;Intervall;D1Z;D1B;D2Z;D2B\n01.04.2027;07:01;A 9;1;3;40;;\n",
        ("2027-04-01 07:01+02:00", {"A 9_D1.count": 3, "A 9_D1.occupancy": 40}, 0),
    ),
    (
        "portal",
        "detectorid,starttime,volume,speed,occupancy,status\n"
        "1,4/1/2027 7:00:20,2,50,3,2\n2,4/1/2027 7:00:20,0,0,,3\n3,4/1/2027 7:00:20,0,,,0\n"
        "4,4/1/2027 7:00:20,0,,0,5\n",
        (
            "2027-04-01 07:00:20-07:00",
            {"1.count": 2, "1.occupancy": 3, "1.speed": 80.4672, "2.count": 0, "3.count": 0},
            3,
        ),
    ),
    (
        "webtris",
        "TMU ID, Legacy TMU ID, Site Name\nAB12,3001,On the A1; north\n\n"
        "Local Date, Local Time, Total Carriageway Flow, Speed Value\n2027-04-01,07:13:00,9,88.5\n",
        ("2027-04-01 07:00+01:00", {"3001.count": 9, "3001.speed": 88.5}, 0),
    ),
    (
        "paris",
        "Identifiant arc;Date et heure de comptage;Débit horaire;Taux d'occupation\n"
        "7;2027-04-01T07:00:00+02:00;300.0;4.125\n",
        ("2027-04-01 04:59:59.999Z", {"7.flow": 300, "7.occupancy": 4.125}, 0),
    ),
    (
        "pems",
        PEMS_WORKBOOK,
        ("2027-04-01 07:05-07:00", {"12.occupancy": 25, "12.speed": 80.4672}, 2),
    ),
    (
        "sumo",
        '<detector><interval begin="90.00" id="a" nVehContrib="2" occupancy="1.5" speed="10"/>'
        "</detector>",
        ("2024-01-01 00:01:30Z", {"a.count": 2, "a.occupancy": 1.5, "a.speed": 36}, 0),
    ),
]


@pytest.mark.parametrize(
    ("name", "content", "expected"), SYNTHETIC_FILES, ids=[name for name, _, _ in SYNTHETIC_FILES]
)
def test_shipped_layout_reads_synthetic_file_and_is_suggested(tmp_path, name, content, expected):
    (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    time, values, invalid_count = expected
    log, _, get_series = read_source(tmp_path, name)
    time = datetime.fromisoformat(time).timestamp() * 1000
    actual = {channel: get_series(channel) for channel in log.channels}
    assert actual == {channel: {time: pytest.approx(value)} for channel, value in values.items()}
    assert log.counts.invalid == invalid_count
    try:
        suggestion = read_source(tmp_path)[0].notes[0]
    except UserError as error:
        suggestion = str(error)
    assert f"fits --format {name}" in suggestion


def read_csv_rows(path, **dialect):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, **dialect))


def test_darmstadt_layout_reads_real_data(shared_data):
    log, _, get_series = read_source(shared_data / "darmstadt", "darmstadt")
    occupancy = get_series("A  5_D41.occupancy")
    assert (log.time_step, log.counts.invalid, len(occupancy)) == (60_000, 0, 33)
    assert occupancy[parse_local_time("2024-03-31 03:00") - 5 * 60_000] == 100  # the row of 01:55


def test_portal_layout_reads_real_data(shared_data):
    rows = read_csv_rows(shared_data / "portland/freeway_loopdata_OneHour.csv")
    log, _, get_series = read_source(shared_data / "portland", "portal")
    speeds = [float(row["speed"] or 0) for row in rows if row["detectorid"] == "1346"]
    assert sum(get_series("1346.speed").values()) == pytest.approx(sum(speeds) * 1.609344)
    counts = [float(row["volume"]) for row in rows if row["detectorid"] == "1345" and row["volume"]]
    assert [*get_series("1345.count").values()][: len(counts)] == counts
    assert (
        get_series("1345.count")[parse_local_time("2011-09-15 09:15", "America/Los_Angeles")] == 7
    )
    assert "ignored files that are not logs: 'freeway_detectors.csv'" in log.notes


def test_webtris_layout_reads_real_data(shared_data):
    rows = list(csv.reader((shared_data / "webtris/m25.csv").read_text().splitlines()[4:]))
    start = parse_local_time("2023-01-01", "UTC")
    expected = {
        start + index * HOUR // 4: float(row[3]) for index, row in enumerate(rows) if row[3]
    }
    assert read_source(shared_data / "webtris", "webtris")[2]("30028996.count") == expected


def test_paris_layout_reads_real_data(shared_data):
    rows = read_csv_rows(shared_data / "paris/champs_elysees.csv", delimiter=";")
    expected = {
        datetime.fromisoformat(row["Date et heure de comptage"]).timestamp() * 1000 - HOUR: float(
            flow
        )
        for row in reversed(rows)
        if (flow := row["Débit horaire"])
    }
    assert read_source(shared_data / "paris", "paris")[2]("4264.flow") == expected


@pytest.mark.filterwarnings("ignore:Workbook contains no default style")
def test_pems_layout_reads_real_data(shared_data):
    _, *rows = openpyxl.load_workbook(shared_data / "pems/Occupancy_0401.xlsx").worksheets[0].values
    log, _, get_series = read_source(shared_data / "pems", "pems")
    assert log.counts.invalid == 3 * sum(float(row[6]) == 0 for row in rows)
    assert get_series("1209204.occupancy") == {
        parse_local_time(f"2019-04-01 {row[0]}", "America/Los_Angeles"): pytest.approx(
            100 * float(row[4])
        )
        for row in rows
        if str(row[3]) == "1209204" and float(row[6])
    }


def test_sumo_layout_reads_real_data(shared_data):
    elements = minidom.parse(str(shared_data / "sumo/cross.xml")).getElementsByTagName("interval")
    rows = [[element.getAttribute(key) for key in ("id", "begin", "speed")] for element in elements]
    assert read_source(shared_data / "sumo", "sumo")[2]("loop_east.speed") == {
        parse_local_time("2024-01-01", "UTC") + 1000 * float(begin): pytest.approx(
            3.6 * float(speed)
        )
        for name, begin, speed in rows
        if name == "loop_east" and speed != "-1.00"
    }
