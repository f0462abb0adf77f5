"""The daemon's broker connection under broker limits, rejections and client ID conflicts."""

import json
import shutil
import socket
import threading
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import join_message_parts, wait_until

from sensorpca.daemon.broker import broker_connection as links
from sensorpca.daemon.broker import outbox_publisher, session
from sensorpca.formats.messages.subscriptions import Subscription
from sensorpca.mqtt.connection import Connection
from sensorpca.mqtt.errors import BrokerConfigError, BrokerError
from sensorpca.mqtt.limits import estimate_packet_size
from sensorpca.mqtt.multipart import MultipartMessage
from sensorpca.mqtt.publisher import publish_payloads
from sensorpca.mqtt.settings import MqttSettings
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.files.output_directory import backup_store
from sensorpca.store.journal import Outbox

PROTOCOLS = pytest.mark.parametrize("protocol", ["5", "3.1.1"])


class DaemonHarness:
    """A broker connection with its store, stepped in the same order as in the daemon's loop."""

    def __init__(self, database, settings):
        self.database = database
        self.outbox = Outbox(database)
        self.received_payloads = []
        self.link = links.BrokerConnection(settings, "out/status", database)
        self.connection_count = 0

    def run_step(self):
        self.received_payloads += [payload for _, payload, _ in self.link.receive_messages(0.001)]
        self.connection_count += self.link.acknowledge_messages()
        self.link.publish_pending()
        self.database.commit()

    def run_until(self, condition):
        wait_until(lambda: [self.run_step() for _ in range(10)] and condition(), 20)
        return self

    def wait_until_ready(self):
        return self.run_until(lambda: self.link.is_ready)

    def drain_outbox(self, *messages):
        """Add (topic, record, retain) messages, and run until the outbox is empty."""
        for topic, record, retain in messages:
            self.outbox.add((topic, encode_json(record), retain))
        return self.run_until(lambda: not self.outbox.get_last_id())


def encode_json(record):
    return json.dumps(record, separators=(",", ":"), ensure_ascii=False).encode()


@pytest.fixture
def create_harness(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "_RETRY_STEP_SECONDS", 0.001)
    monkeypatch.setattr(links, "_PROBATION_RETRY_SECONDS", 0.03)
    monkeypatch.setattr(session, "_NEW_CLIENT_PROBATION_SECONDS", 0.3)
    monkeypatch.setattr(session, "_PROBATION_SECONDS", 0.2)
    with ExitStack() as stack:

        def create(url, protocol="auto", state="state", filters=("traffic/#",), **overrides):
            database = stack.enter_context(open_for_writing(tmp_path / state / FILE_NAME, "run"))
            subscribe = tuple(map(Subscription, filters))
            harness = DaemonHarness(
                database,
                MqttSettings(url, protocol, subscribe=subscribe, publish="out", **overrides),
            )
            stack.callback(harness.link.disconnect)
            stack.callback(harness.link.session.close)
            return harness

        yield create


@given(st.text('"\\äŽ€😀a\n', max_size=400), st.integers(130, 400))
def test_parts_fit_the_packet_limit_and_join_to_the_payload(text, limit):
    *parts, index = MultipartMessage(("a/b", payload := encode_json({"x": text}), True), limit)
    assert max(map(estimate_packet_size, [*parts, index])) <= limit
    assert "".join(json.loads(part[1])["text"] for part in parts).encode() == payload
    assert json.loads(index[1])["parts"] == len(parts)


@pytest.mark.parametrize(
    ("protocol", "setting"),
    [("5", "max_packet_size"), ("3.1.1", "max_packet_size"), ("5", "message_size_limit")],
)
def test_oversized_messages_are_published_in_parts(mosquitto, create_harness, protocol, setting):
    client = mosquitto.start(f"{setting} 4000").create_client("out/a/#")
    daemon = create_harness(mosquitto.url, protocol, filters=["#"])
    sent = [
        (f"out/a/{level}", {"values": ['ä"'] * count}, level == "basis")
        for level, count in [("virtual", 1), ("basis", 3000), ("events", 550), ("filled", 700)]
    ]
    daemon.drain_outbox(*sent, sent[0])
    wait_until(lambda: len(join_message_parts(client.messages)) == 5)
    assert join_message_parts(client.messages) == [message[:2] for message in [*sent, sent[0]]]
    assert ("out/a/events", encode_json(sent[2][1])) in client.messages
    assert daemon.connection_count <= (1 if (protocol, setting) == ("5", "max_packet_size") else 10)
    assert not daemon.received_payloads


def test_no_stale_part_stays_retained(mosquitto, create_harness):
    url = mosquitto.start("max_packet_size 1000").url
    for value_count, part_count in [(1, 0), (2000, 11), (600, 4), (1, 0)]:
        basis = "out/a/basis", {"vd1": [1] * value_count}, True
        create_harness(url).drain_outbox(basis).link.disconnect(graceful=True)
        late_subscriber = mosquitto.create_client("out/a/#")
        late_subscriber.send(b"{}", "out/a/end")
        wait_until(lambda client=late_subscriber: client.get_records("end"))
        assert join_message_parts(late_subscriber.messages[:-1]) == [basis[:2]]
        assert len(late_subscriber.messages) == part_count + 2
        late_subscriber.paho.unsubscribe("out/a/#")


def test_messages_over_the_protocol_maximum_are_split(mosquitto, create_harness, monkeypatch):
    monkeypatch.setattr(outbox_publisher, "MAX_PACKET_BYTES", 3 << 20)
    client = mosquitto.start().create_client("out/a/#")
    basis = {"vd1": [0.5] * (1 << 20)}
    create_harness(mosquitto.url).drain_outbox(("out/a/basis", basis, True))
    assert wait_until(lambda: join_message_parts(client.messages)) == [("out/a/basis", basis)]
    assert len(client.messages) == 6


@PROTOCOLS
def test_a_large_status_is_shortened(mosquitto, create_harness, protocol):
    client = mosquitto.start("max_packet_size 1000").create_client("out/status")
    daemon = create_harness(mosquitto.url, protocol)
    common_fields = {"online": True, "readings": {"read": 7}}
    area = {"intervals": 3, "incidents": [{"message": "x" * 100}] * 20}
    shortened_area = {"intervals": 3, "incidents_count": 20}
    for count, areas in [(1, {"areas": {"0": shortened_area}}), (40, {})]:
        status = encode_json(common_fields | {"areas": dict.fromkeys(range(count), area)})
        expected = common_fields | areas | {"shortened": True}
        daemon.run_until(
            lambda status=status, expected=expected: (
                daemon.link.publish_status(status) or expected in client.get_records("")
            )
        )


@PROTOCOLS
def test_publish_respects_the_packet_limit(mosquitto, protocol):
    client = mosquitto.start("max_packet_size 2000", "max_inflight_messages 2").create_client(
        "traffic/#"
    )
    values = {f"D{index}.count": index for index in range(400)}
    items = [(time, encode_json({"time": time, "values": values})) for time in range(3)]
    count = publish_payloads(items, MqttSettings(mosquitto.url, protocol), None, 0)
    wait_until(lambda: len(client.messages) == count)
    vectors = [vector for message in client.get_records("") for vector in message]
    readings = [(vector["time"], *item) for vector in vectors for item in vector["values"].items()]
    assert readings == [(time, *item) for time in range(3) for item in values.items()]


@PROTOCOLS
@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        (["retain_available false"], ["retains nothing"]),
        (["max_qos 0"], ["only QoS 0"]),
        (["max_qos 0", "retain_available false"], ["only QoS 0", "retains nothing"]),
        (["max_inflight_messages 1"], []),
    ],
)
def test_missing_broker_features_cause_a_fallback_and_a_warning(
    mosquitto, create_harness, caplog, protocol, settings, warnings
):
    client = mosquitto.start(*settings).create_client("out/a/#")
    sent = [("out/a/basis", {"basis": index}, True) for index in range(30)]
    daemon = create_harness(mosquitto.url, protocol).drain_outbox(*sent)
    client.paho.publish("traffic/a", b"1")
    daemon.run_until(lambda: daemon.received_payloads and len(client.messages) == 30)
    assert join_message_parts(client.messages) == [message[:2] for message in sent]
    assert daemon.connection_count == 1
    logged_warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert all(warning in line for warning, line in zip(warnings, logged_warnings, strict=True))


@PROTOCOLS
def test_queued_qos_2_messages_are_received_once(mosquitto, create_harness, protocol):
    client = mosquitto.start().create_client()
    client.paho.subscribe("traffic/#", 2)
    client.send(b"first").wait_for_publish()
    wait_until(lambda: client.messages)
    client.close()
    publisher = mosquitto.create_client()
    for index in range(30):
        delivery = publisher.paho.publish("traffic/a", b"%d" % index, 2)
    delivery.wait_for_publish()
    daemon = create_harness(mosquitto.url, protocol, client_id="test-0").wait_until_ready()
    publisher.send(b"last")
    daemon.run_until(lambda: b"last" in daemon.received_payloads)
    expected = [*(b"%d" % index for index in range(30)), b"last"]
    assert [payload for payload in daemon.received_payloads if payload != b"first"] == expected
    assert daemon.connection_count == 1


def test_publish_denied_by_the_acl_is_logged(mosquitto, create_harness, caplog):
    (acl_path := mosquitto.directory / "acl").write_text("topic read traffic/#\n")
    create_harness(mosquitto.start(f"acl_file {acl_path}").url).drain_outbox(
        ("out/a/virtual", {}, False)
    )
    assert "rejects what is published: Not authorized" in caplog.text


class FakeBroker:
    """A minimal MQTT server for behaviour that Mosquitto cannot be configured to have."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self.listener.getsockname()[1]}"
        self.connack_properties = b""  # MQTT 5 only
        self.suback_code = 1  # the granted QoS, or 0x80 for failure
        self.publish_headers = []  # the first byte of each PUBLISH: 0x32 is QoS 1, 0x33 adds retain
        self.peer = None
        self.should_disconnect = lambda header, body: False
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                self.peer = self.listener.accept()[0]
                threading.Thread(
                    target=self._serve_connection, args=[self.peer], daemon=True
                ).start()

    def _serve_connection(self, peer):
        with peer, peer.makefile("rb") as stream, suppress(OSError, ValueError):
            while True:
                header, length = stream.read(2)
                body = stream.read(
                    length - 128 + 128 * stream.read(1)[0] if length > 127 else length
                )
                if self.should_disconnect(header, body):
                    return
                if header == 0x10:  # CONNECT
                    is_version_5 = body[6] == 5
                    properties = bytes([len(self.connack_properties)]) + self.connack_properties
                    reply_header = 0x20
                    reply_body = b"\0\0" + (properties if is_version_5 else b"")
                elif header == 0x82:  # SUBSCRIBE
                    codes = bytes([self.suback_code]) * body.count(b"traffic")
                    reply_header = 0x90
                    reply_body = body[:2] + (b"\0" if is_version_5 else b"") + codes
                elif header >> 4 == 3:  # PUBLISH
                    self.publish_headers.append(header)
                    reply_header = 0x40
                    reply_body = body[2 + body[1] :][:2]  # the packet ID, after the topic
                else:
                    return
                peer.sendall(bytes([reply_header, len(reply_body)]) + reply_body)


@pytest.fixture
def fake_broker():
    broker = FakeBroker()
    with broker.listener:
        yield broker
        broker.listener.shutdown(socket.SHUT_RDWR)


@PROTOCOLS
def test_a_rejected_subscription_is_fatal_only_at_startup(fake_broker, create_harness, protocol):
    daemon = create_harness(fake_broker.url, protocol).wait_until_ready()
    fake_broker.suback_code = 0x80
    fake_broker.peer.shutdown(socket.SHUT_RDWR)
    daemon.run_until(lambda: "refuses the subscription to traffic/#" in daemon.link.problem)
    with pytest.raises(BrokerConfigError, match="refuses the subscription"):
        create_harness(fake_broker.url, protocol, "other").wait_until_ready()
    fake_broker.suback_code = 1
    daemon.wait_until_ready()


@pytest.mark.parametrize("protocol", ["5", "auto"])
def test_connects_without_a_last_will_and_with_few_filters_per_packet(
    fake_broker, create_harness, caplog, protocol
):
    fake_broker.should_disconnect = lambda header, body: (
        (header == 0x10 and body[7] & 4) or body.count(b"traffic") > 8
    )
    fake_broker.connack_properties = b"\x11\0\0\x0e\x10"  # Session Expiry Interval: 3600 s
    fake_broker.suback_code = 0
    create_harness(
        fake_broker.url, protocol, filters=[f"traffic/{index}" for index in range(20)]
    ).wait_until_ready()
    assert "takes no last will" in caplog.text and "traffic/19, so its messages" in caplog.text
    assert ("only 3600 s" in caplog.text) == (protocol == "5")


def test_transient_disconnects_do_not_downgrade_qos_or_retain(fake_broker, create_harness, caplog):
    pending_disconnects = [True, True]
    fake_broker.should_disconnect = lambda header, _: (
        pending_disconnects and pending_disconnects.pop()
    )
    create_harness(fake_broker.url, "3.1.1").drain_outbox(("out/a/basis", {}, True))
    assert fake_broker.publish_headers == [0x33] and "WARNING" not in caplog.text


def test_disconnects_on_small_messages_cause_a_fallback_or_an_error(fake_broker, create_harness):
    fake_broker.should_disconnect = lambda header, _: header == 0x33
    daemon = create_harness(fake_broker.url, "3.1.1").drain_outbox(("out/a/basis", {}, True))
    assert fake_broker.publish_headers == [0x32]
    fake_broker.should_disconnect = lambda header, body: header >> 4 == 3 and b"/basis" not in body
    daemon.drain_outbox(("out/a/basis", {"larger": "than what follows"}, False))
    daemon.outbox.add(("out/a/virtual", b'{"vd1":1}', False))
    daemon.run_until(lambda: "what is published to out/a/virtual" in daemon.link.problem)
    with pytest.raises(BrokerError, match="check its access list"):
        publish_payloads([(0, b"{}")], MqttSettings(fake_broker.url, "3.1.1"), None, 0)
    fake_broker.should_disconnect = lambda *_: False
    daemon.drain_outbox()
    assert fake_broker.publish_headers == [0x32] * 3 and not daemon.link.session.is_contested


def test_a_disconnect_on_a_later_part_lowers_the_packet_limit(fake_broker, create_harness):
    fake_broker.should_disconnect = lambda _, body: (
        len(body) > 1500 or (len(body) > 600 and b"/part/2" in body)
    )
    create_harness(fake_broker.url, "3.1.1").drain_outbox(
        ("out/a/basis", {"vd1": [1] * 1000}, True)
    )
    assert fake_broker.publish_headers[-5:] == [0x33] * 5


def test_a_broker_without_wildcard_support_raises(fake_broker, create_harness):
    fake_broker.connack_properties = b"\x28\0"  # Wildcard Subscription Available: 0
    with pytest.raises(BrokerConfigError, match="takes no wildcards"):
        create_harness(fake_broker.url).wait_until_ready()


def test_quick_broker_restarts_are_not_a_session_conflict(mosquitto, create_harness):
    daemon = create_harness(mosquitto.start_durable().url).wait_until_ready()
    for count in range(2, 6):
        mosquitto.stop_process()
        mosquitto.start_durable()
        daemon.run_until(lambda count=count: daemon.connection_count == count)
    assert not daemon.link.is_session_lost and not daemon.link.session.is_contested


@PROTOCOLS
def test_dropped_connections_are_not_a_session_conflict(mosquitto, create_harness, protocol):
    daemon = create_harness(mosquitto.start().url, protocol).wait_until_ready()
    for count in range(2, 9):
        daemon.link._connection._socket.shutdown(socket.SHUT_RDWR)
        daemon.run_until(lambda count=count: daemon.connection_count == count)
        assert not daemon.link.session.is_contested


@PROTOCOLS
def test_another_program_with_the_client_id_is_reported(mosquitto, create_harness, protocol):
    daemon = create_harness(mosquitto.start().url, protocol, client_id="one").wait_until_ready()
    for count in range(2, 13):
        Connection.open(MqttSettings(mosquitto.url, protocol), "one").close()
        daemon.run_until(lambda count=count: daemon.connection_count == count)
    assert daemon.link.session.is_contested


def run_session_conflict(client, production, competitor):
    """Publish and step both daemons until `competitor` raises. Returns the published payloads."""
    sent = []

    def publish_and_step():
        sent.append(b"%d" % len(sent))
        client.send(sent[-1])
        for daemon in (production, competitor) * 5:
            daemon.run_step()

    with pytest.raises(session.SessionInUseError, match="gives way"):
        wait_until(publish_and_step, 20)
    production.run_until(
        lambda: sent[-1] in production.received_payloads + competitor.received_payloads
    )
    return sent


@PROTOCOLS
@pytest.mark.parametrize("origin", ["backup", "client_id"])
def test_a_second_daemon_releases_the_session_without_consuming_messages(
    tmp_path, mosquitto, create_harness, protocol, origin
):
    client = mosquitto.start().create_client()
    overrides = {"client_id": "one"} if origin != "backup" else {}
    production = create_harness(mosquitto.url, protocol, **overrides).wait_until_ready()
    if origin == "backup":
        backup_store(tmp_path / "state", tmp_path / "copy")
    competitor = create_harness(mosquitto.url, protocol, "copy", ["other/#"], **overrides)
    competitor.outbox.add(("out/a/virtual", b"{}", False))
    assert set(run_session_conflict(client, production, competitor)) == set(
        production.received_payloads
    )
    assert not competitor.received_payloads and competitor.outbox.get_last_id()
    production.run_until(lambda: production.link.session.is_contested)


def test_a_restored_copy_holds_the_session_only_while_the_original_is_inactive(
    tmp_path, mosquitto, create_harness
):
    client = mosquitto.start().create_client()
    production = create_harness(mosquitto.url).wait_until_ready()
    backup_store(tmp_path / "state", tmp_path / "copy")
    client.send(b"waiting").wait_for_publish()
    restored = create_harness(mosquitto.url, state="copy").wait_until_ready()
    restored.run_until(lambda: restored.received_payloads == [b"waiting"])
    assert not restored.link.is_session_lost and not restored.link.session.is_contested
    run_session_conflict(client, production, restored)
    production.wait_until_ready()


def test_a_restored_daemon_keeps_the_session_when_the_original_restarts(
    tmp_path, mosquitto, create_harness
):
    client = mosquitto.start().create_client()
    create_harness(mosquitto.url).wait_until_ready().link.disconnect()
    shutil.copytree(tmp_path / "state", tmp_path / "copy")
    restored = create_harness(mosquitto.url, state="copy").wait_until_ready()
    assert set(run_session_conflict(client, restored, create_harness(mosquitto.url))) == set(
        restored.received_payloads
    )
