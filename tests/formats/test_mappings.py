import json

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub
from support import CONFIGS

from sensorpca.formats.messages.subscriptions import MessageDecoder, Subscription

TIMESTAMP = 1_799_046_000_000  # 2027-01-04T07:00:00Z
ARRIVAL_TIME = TIMESTAMP + 1234
EMPTY_RESULT = ([], 0, None, None)


def decode_message(subscriptions, topic, message):
    """Return (readings, failure count, first failure, area), after a checkpoint round trip."""
    subscription_list = subscriptions if isinstance(subscriptions, list) else [subscriptions]
    parsed = msgspec.json.decode(json.dumps(subscription_list), type=list[Subscription])
    stored = msgspec.msgpack.decode(msgspec.msgpack.encode(parsed), type=list[Subscription])
    assert stored == parsed
    payload = message if isinstance(message, bytes) else json.dumps(message).encode()
    readings, failures, area, _ = MessageDecoder(stored, "UTC").decode_message(
        topic, payload, ARRIVAL_TIME
    )
    return readings, len(failures), failures[0] if failures else None, area


def load_subscriptions(name):
    config = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    assert "//127.0.0.1" in config["mqtt"]["url"]
    return config["mqtt"]["subscribe"]


@pytest.mark.parametrize(
    ("pattern", "expected_filter", "topic", "message", "channel"),
    [
        ("t/{detector}/{measure}", "t/+/+", "t/Main St/Count", b" 3\n", "Main St.count"),
        ("t/{detector}/{measure}", "t/+/+", "t/D1/state", {"count": 3}, "D1.count"),
        ("t/{detector}/{measure}", "t/+/+", "t/D1/count", {"value": "3", "age": 1}, "D1.count"),
        ("{detector}/+/{detector}/#", "+/+/+/#", "A/x/2", b"3", "A_2"),
        ("t/{detector}_{measure}", "t/+", "t/A_1_count", b"3", "A_1.count"),
        ("t/Stream({detector=13})", "t/Stream(13)", "t/Stream(13)", b"3", "13"),
        ("$share/g/t/{detector}", "$share/g/t/+", "t/D1.count", b"3.0", "D1.count"),
    ],
)
def test_topic_supplies_names_and_arrival_supplies_time(
    pattern, expected_filter, topic, message, channel
):
    assert Subscription(pattern).topic_filter == expected_filter
    assert decode_message({"topic": pattern}, topic, message) == (
        [(ARRIVAL_TIME, channel, 3.0)],
        0,
        None,
        None,
    )


def test_the_first_matching_subscription_applies():
    subscriptions = [
        {"topic": "t/n{detector}", "area": "north"},
        {"topic": "t/{detector}", "area": "rest"},
    ]
    assert decode_message(subscriptions, "t/n1", b"1") == (
        [(ARRIVAL_TIME, "1", 1.0)],
        0,
        None,
        "north",
    )
    assert decode_message(subscriptions, "t/s1", b"1") == (
        [(ARRIVAL_TIME, "s1", 1.0)],
        0,
        None,
        "rest",
    )
    assert decode_message(subscriptions, "t/s1/status", b"\xff") == EMPTY_RESULT


def test_mapping_applies_paths_time_format_units_and_missing_codes():
    payload = {
        "time": "head.at",
        "time_format": "%d.%m.%Y %H:%M",
        "timezone": "Europe/Prague",
        "detector": ["head.site", "lane"],
        "measures": {"v.0": {"name": "speed", "unit": "mph"}, "n": "count"},
        "missing": [255],
    }
    message = {"head": {"at": "04.01.2027 08:00", "site": "K"}, "lane": 0, "v": [50], "N": 255}
    readings, *diagnostics = decode_message(
        {"topic": "t", "payload": payload}, "t", message | {"volts": 12}
    )
    assert readings == [(TIMESTAMP, "K_0.speed", pytest.approx(80.4672))]
    assert diagnostics == [1, "K_0.count has the missing-value code 255", None]


@pytest.mark.parametrize(
    ("payload", "message", "time"),
    [
        ({"time": "at", "detector": "id"}, {"at": TIMESTAMP, "id": 5, "count": 2}, TIMESTAMP),
        ({"time": "arrival"}, {"time": 0, "detector": 5, "count": 2}, ARRIVAL_TIME),
        (
            {"measure": "k", "value": "r.v"},
            {"detector": 5, "k": "count", "r": {"v": 2}},
            ARRIVAL_TIME,
        ),
        (
            {"value": "v", "measures": {"v": "count"}},
            {"detector": 5, "v": 2, "ts": TIMESTAMP},
            TIMESTAMP,
        ),
        ({"records": "all"}, {"all": [{"time": TIMESTAMP, "detector": 5, "count": 2}]}, TIMESTAMP),
    ],
)
def test_unset_mapping_keys_use_default_fields(payload, message, time):
    result = decode_message({"topic": "t", "payload": payload}, "t", message)
    assert result == ([(time, "5.count", 2.0)], 0, None, None)


@pytest.mark.parametrize(
    ("subscription", "topic", "message", "reason"),
    [
        ({"topic": "#"}, "t", b"12", "a bare number needs {detector}"),
        ({"topic": "#"}, "t", {"detector": "A", "count": 1}, "no time"),
        ({"topic": "#"}, "t" * 2000, b"1", "topic is over"),
        ({"topic": "#"}, "t", b"[" * 100_000, "nested too deeply"),
        ({"topic": "{detector}", "payload": {"time": "at"}}, "t", {"count": 1}, "no time"),
        ({"topic": "{detector}"}, "t", {"time": "soon", "count": 1}, "not a time: 'soon'"),
        ({"topic": "{detector}", "payload": {"measures": {"n": "count"}}}, "t", {"m": 1}, "none"),
        ({"topic": "{detector}"}, "t", b"offline", "neither JSON nor a number"),
        ({"topic": "{detector}"}, "t", b"1e308", "out of range"),
        ({"topic": "{detector}"}, "t", b"true", "not a number"),
        ({"topic": "{detector}"}, "a\x1bb", b"1", r"no usable name: detector 'a\x1bb'"),
    ],
    ids=range(11),
)
def test_invalid_message_reports_its_reason(subscription, topic, message, reason):
    readings, invalid_count, actual_reason, _ = decode_message(subscription, topic, message)
    assert (readings, invalid_count) == ([], 1)
    assert reason in actual_reason


@pytest.mark.parametrize(
    "keys",
    [
        *({"topic": topic} for topic in ["", "a/#/b", "a+", "a/{lane}", "{detector", "a\0"]),
        {"topic": "{detector}{measure}"},
        {"topic": "{detector}", "payload": {"detector": "id"}},
        *(
            {"topic": "t", "payload": payload}
            for payload in [
                {"colour": 1},
                {"time": ""},
                {"timezone": "Mars"},
                {"time_format": "dd.MM.yyyy"},
                {"measures": {"a": "?"}},
                {"measures": {"a": {"name": "speed", "unit": "furlongs"}}},
                {"value": "v", "measures": {"a": "count", "b": "speed"}},
            ]
        ),
    ],
)
def test_invalid_subscription_is_rejected(keys):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(keys, Subscription)


def test_example_configs_decode_messages():
    sensor = {"value": 81, "time": TIMESTAMP // 1000}
    assert decode_message(load_subscriptions("digitraffic"), "tms-v2/9/5125", sensor)[0] == [
        (TIMESTAMP, "9_2.speed", 81)
    ]
    assert (
        decode_message(load_subscriptions("digitraffic"), "tms-v2/9/5054", sensor) == EMPTY_RESULT
    )

    time_range = "2027-01-04T07:00:00.000Z/2027-01-04T07:14:59.000Z"
    observation = {"phenomenonTime": time_range, "result": 5, "@iot.id": 77}
    result = decode_message(
        load_subscriptions("sensorthings"), "v1.1/Datastreams(4)/Observations", observation
    )
    assert result == ([(TIMESTAMP, "4.count", 5)], 0, None, None)
    assert (
        decode_message(
            load_subscriptions("sensorthings"), "v1.1/Things(4)/Observations", observation
        )
        == EMPTY_RESULT
    )

    key_values = {
        "dateObserved": "2027-01-04T07:00:00",
        "intensity": 9,
        "occupancy": 0.25,
        "laneId": 1,
    }
    normalized = {key: {"type": "Property", "value": value} for key, value in key_values.items()}
    for entity in key_values | {"id": "L"}, normalized | {"id": "L"}:
        for message in entity, {"subscriptionId": "1", "data": [entity]}:
            readings = [(TIMESTAMP, "L.count", 9), (TIMESTAMP, "L.occupancy", 25)]
            assert decode_message(load_subscriptions("fiware"), "fiware/x", message) == (
                readings,
                0,
                None,
                None,
            )


def test_example_configs_decode_real_samples(shared_data):
    def decode_sample(config, topic, name):
        readings, invalid_count, *_ = decode_message(
            load_subscriptions(config), topic, (shared_data / f"mqtt/{name}.json").read_bytes()
        )
        assert not invalid_count
        return readings

    sample_readings = decode_sample("digitraffic", "tms-v2/23001/5116", "digitraffic_sensor")
    assert sample_readings == [(1_667_972_911_000, "23001_1.flow", 108)]
    assert decode_sample("digitraffic", "tms-v2/status", "digitraffic_status") == []
    sample_readings = decode_sample(
        "sensorthings", "v1.1/Datastreams(1)/Observations", "sensorthings"
    )
    assert sample_readings == [(1_603_527_300_000, "1.count", 24)]
    for name in "fiware", "fiware_normalized":
        times, _, values = zip(*decode_sample("fiware", "fiware/a", name), strict=True)
        assert (set(times), values) == ({1_481_109_000_000}, (197, 76, 52.6))


LEVELS = st.sampled_from(["a", "b", "", "$SYS", "a.b", "("])


@settings(max_examples=300)
@given(st.lists(LEVELS | st.just("+"), max_size=3), st.booleans(), st.lists(LEVELS, max_size=4))
def test_topic_matching_agrees_with_paho(levels, has_tail, topic_levels):
    topic_filter = "/".join(levels + ["#"] * has_tail)
    topic = "/".join(topic_levels)
    if topic_filter and topic:
        assert bool(decode_message({"topic": topic_filter}, topic, b"")[1]) == topic_matches_sub(
            topic_filter, topic
        )


KEYS = "time detector measure value values data id dateObserved intensity result phenomenonTime"
FIELDS = st.sampled_from([*KEYS.split(), ""]) | st.text(max_size=3)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just(TIMESTAMP),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=6),
    max_leaves=10,
)
TOPICS = st.sampled_from(["tms-v2/{}/5116", "v1.1/Datastreams({})/Observations", "fiware/{}", "{}"])
CUSTOM_SUBSCRIPTION = {
    "topic": "{measure}",
    "payload": {"time_format": "%Y%m%d", "value": "data.0"},
}
ALL_SUBSCRIPTIONS = [
    *load_subscriptions("digitraffic"),
    *load_subscriptions("sensorthings"),
    *load_subscriptions("fiware"),
    CUSTOM_SUBSCRIPTION,
    {"topic": "#"},
]


@settings(max_examples=300)
@given(TOPICS, st.text(), st.binary() | DOCUMENTS | st.dictionaries(FIELDS, DOCUMENTS, max_size=5))
def test_message_decoder_never_raises(topic, name, message):
    readings, invalid_count, reason, _ = decode_message(
        ALL_SUBSCRIPTIONS, topic.format(name), message
    )
    assert all(type(time) is int and type(value) is float for time, _, value in readings)
    assert bool(invalid_count) == bool(reason)
    assert len((reason or "").encode()) < 2000
