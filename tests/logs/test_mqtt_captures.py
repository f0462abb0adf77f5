import json

import pytest

from sensorpca.formats.layouts import Layout, load_shipped_layout
from sensorpca.formats.messages.subscriptions import Subscription
from sensorpca.logs import open_log
from sensorpca.stream.readings import DetectorSettings
from sensorpca.util.errors import UserError

TIMESTAMP = 1_799_046_000_000  # 2027-01-04T07:00:00Z
FLAT_MESSAGE = {"time": TIMESTAMP, "detector": "D1", "count": 5}
SUBSCRIPTIONS = [Subscription("traffic/{detector}/{measure}", area="north")]


def read_capture(path, subscriptions=(), format_name=None):
    layout = load_shipped_layout(format_name) if format_name else Layout()
    with open_log([str(path)], layout, "UTC", DetectorSettings(), None, subscriptions) as log:
        (part,) = log.iter_partitions(1)
    names = [log.channels[column] for column in part.columns]
    return log, list(zip(part.times, names, part.values, strict=True))


def format_capture_line(topic, payload, retain=0):
    record = {"tst": "2027-01-04T08:00:01+01:00", "topic": topic, "retain": retain}
    return json.dumps(record | {"payload": payload}) + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("payload", [json.dumps(FLAT_MESSAGE), FLAT_MESSAGE], ids=["%j", "%J"])
def test_a_json_capture_needs_no_format(tmp_path, encoding, payload):
    text = (
        format_capture_line("a", payload, retain=1)
        + format_capture_line("b/c", payload)
        + format_capture_line("d", None)
        + '\n{"tst": "2'
    )
    (tmp_path / "capture").write_text(text, encoding)
    log, readings = read_capture(tmp_path)
    assert readings == [(TIMESTAMP, "D1.count", 5)]
    assert (log.counts.excluded, log.counts.invalid) == (1, 2)
    assert "line 5" in log.notes[1]


def test_subscriptions_decode_a_capture(tmp_path):
    (tmp_path / "capture").write_text(
        format_capture_line("traffic/D2/speed", "50") + format_capture_line("other", "1")
    )
    log, readings = read_capture(tmp_path, SUBSCRIPTIONS)
    assert (readings, log.areas) == ([(TIMESTAMP + 1000, "D2.speed", 50)], {"D2.speed": "north"})
    with pytest.raises(UserError, match=r"line 1.*mqtt.subscribe.*\{detector\}"):
        read_capture(tmp_path)


def test_verbose_capture_is_read(tmp_path):
    duplicate = json.dumps(FLAT_MESSAGE | {"count": 6})
    text = f"Main St/x {json.dumps(FLAT_MESSAGE, indent=1)}\nb (null)\nc {duplicate}\n"
    (tmp_path / "capture").write_bytes(text.encode() + b"d \xff\xfe\n")
    log, readings = read_capture(tmp_path, format_name="mosquitto")
    assert readings == [(TIMESTAMP, "D1.count", 5)]
    assert (log.counts.duplicate, log.counts.invalid) == (1, 2)
    assert "line 6" in log.notes[0]


@pytest.mark.parametrize(
    ("name", "arrival_count"),
    [("2.0.11.jsonl", 4), ("2.0.20.jsonl", 4), ("verbose.log", 0)],
)
def test_real_captures_are_read(shared_data, name, arrival_count):
    log, readings = read_capture(
        shared_data / f"mqtt/mosquitto_sub_{name}", SUBSCRIPTIONS, "mosquitto"
    )
    start_time = TIMESTAMP - 41 * 3_600_000  # 2027-01-02T14:00Z
    assert readings[:2] == [(start_time, "d1.flow", 12), (start_time, "d1.speed", 88.5)]
    arrival_timed_readings = [
        ("d1.flow", 12.5),
        ("Main St.flow", 3),
        ("d2.flow", 4),
        ("d6.flow", 9),
    ]
    assert [reading[1:] for reading in readings[2:]] == arrival_timed_readings[:arrival_count]
    assert all((time - start_time) // 60_000 == 56 for time, _, _ in readings[2:])
    assert log.counts.excluded == bool(arrival_count)
