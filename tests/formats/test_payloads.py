import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensorpca.formats.messages.payloads import MAX_PAYLOAD_BYTES, PayloadDecoder

TIMESTAMP = 1_799_046_000_000  # 2027-01-04T07:00:00Z


def decode_payload(message, timezone="UTC"):
    """Return the readings and the number of failures."""
    payload = message if isinstance(message, bytes) else json.dumps(message).encode()
    readings, failures = PayloadDecoder(timezone).decode_payload(payload)
    return readings, len(failures)


def build_flat_message(**fields):
    return {"time": "2027-01-04T07:00:00Z", "detector": "D1", **fields}


@pytest.mark.parametrize(
    "message",
    [
        build_flat_message(count=12, speed=7.5),
        {"TIME": TIMESTAMP, "Detector": " D1", "Count": "12", "SPEED": " 7.5"},
        {"time": TIMESTAMP // 1000, "values": {"D1.count": 12, "D1.Speed": 7.5, "D2.count": None}},
        build_flat_message(values={"count": 12, "speed": 7.5}),
        [build_flat_message(count=12), build_flat_message(measure="Speed", value=7.5, quality=3)],
        build_flat_message(
            count=12, speed=7.5, occupancy=None, road="A1", ok=True, place={"x": 1}, tags=[1]
        ),
        b"\xef\xbb\xbf" + json.dumps(build_flat_message(count=12, speed=7.5)).encode(),
    ],
)
def test_all_payload_forms_decode_to_equal_readings(message):
    assert decode_payload(message) == (
        [(TIMESTAMP, "D1.count", 12.0), (TIMESTAMP, "D1.speed", 7.5)],
        0,
    )


@pytest.mark.parametrize(
    "time", ["2027-01-04 08:00", "2027-01-04T12:30:00.000+05:30", "1799046000", TIMESTAMP / 1000]
)
def test_time_formats_are_parsed(time):
    assert decode_payload(build_flat_message(time=time, count=1), "Europe/Berlin") == (
        [(TIMESTAMP, "D1.count", 1.0)],
        0,
    )


@pytest.mark.parametrize("time", [None, "soon", True, -1, 1e300, "2027-03-28 02:30", "0001-01-01"])
def test_invalid_time_invalidates_all_readings(time):
    assert decode_payload(build_flat_message(time=time, count=1, speed=2), "Europe/Berlin") == (
        [],
        2,
    )


@pytest.mark.parametrize(
    "invalid_value", [float("nan"), float("inf"), "nan", 1e16, 10**400, "x", True, [1]]
)
def test_invalid_value_invalidates_only_its_reading(invalid_value):
    expected = ([(TIMESTAMP, "D1.speed", 5.0)], 1)
    assert decode_payload(build_flat_message(count=invalid_value, speed=5)) == expected
    assert (
        decode_payload({"time": TIMESTAMP, "values": {"D2.any": invalid_value, "D1.speed": 5}})
        == expected
    )


def test_detector_names_are_validated():
    assert (
        decode_payload(build_flat_message(detector=100101010000167, count=1))[0][0][1]
        == "100101010000167.count"
    )
    for invalid_name in None, "", "a\nb", "x" * 300, "\ud800", True:
        assert decode_payload(build_flat_message(detector=invalid_name, count=1)) == ([], 1)


@pytest.mark.parametrize(
    "payload",
    [b"", b"\xff\x00\xfe", b"12", b"{}", b'{"time": 1', b"[" * 100_000, b"1" * 9000, b"[[]]"],
    ids=range(8),
)
def test_an_undecodable_message_is_one_invalid_reading(payload):
    assert decode_payload(payload) == ([], 1)


def test_nesting_is_accepted_and_oversized_payload_is_rejected():
    assert (
        decode_payload(build_flat_message(count=1, extra=json.loads("[" * 200 + "]" * 200)))[1] == 0
    )
    assert decode_payload(build_flat_message(count=1, padding="x" * MAX_PAYLOAD_BYTES)) == ([], 1)


KEYS = st.sampled_from(["time", "detector", "values", "measure", "value", "count"]) | st.text()
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(
    st.binary()
    | DOCUMENTS
    | st.dictionaries(KEYS, DOCUMENTS, max_size=3).map(lambda fields: build_flat_message() | fields)
)
def test_payload_decoder_never_raises(message):
    readings, _ = decode_payload(message)
    assert all(type(time) is int and abs(value) <= 1e15 for time, _, value in readings)


def test_config_does_not_import_polars():
    code = "import sys, sensorpca.config; print(*sys.modules)"
    assert "polars" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
