import os
import shutil
import socket
import ssl
import subprocess

import polars as pl
import pytest
from support import (
    assert_same_results,
    build_vector_message,
    find_free_port,
    join_message_parts,
    read_virtual,
    run_cli,
    skip_missing_dependency,
    wait_until,
    write_daemon_config,
)

from sensorpca.mqtt import client as mqtt_client
from sensorpca.mqtt.connection import Connection
from sensorpca.mqtt.errors import BrokerConfigError
from sensorpca.mqtt.settings import MqttSettings, TlsSettings

PASSWORD = "s3cret wörd"


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    """Return a directory with keys and certificates: two CAs, and a broker and client of `ca`."""
    if not shutil.which("openssl"):
        skip_missing_dependency("openssl")
    directory = tmp_path_factory.mktemp("pem")
    for name in ("ca", "other-ca", "broker", "client"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.crt"
        if name.endswith("ca"):
            command += " -addext keyUsage=keyCertSign"
        else:
            command += " -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
            command += " -addext basicConstraints=CA:FALSE"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory


def start_with_listener(mosquitto, certificate_directory, scheme, *config_lines):
    """Start Mosquitto with an additional listener for `scheme`, and return that listener's URL."""
    port = find_free_port()
    config_lines = [f"listener {port} 127.0.0.1", *config_lines]
    if scheme in ("mqtts", "wss"):
        config_lines += [
            f"cafile {certificate_directory}/ca.crt",
            f"certfile {certificate_directory}/broker.crt",
            f"keyfile {certificate_directory}/broker.key",
        ]
    if scheme.startswith("ws"):
        config_lines += ["protocol websockets", "socket_domain ipv4"]
    mosquitto.start(*config_lines)
    return f"{scheme}://127.0.0.1:{port}"


@pytest.mark.parametrize(("scheme", "protocol"), [("mqtts", 5), ("ws", "3.1.1"), ("wss", "auto")])
def test_tls_and_websocket_transports(
    tmp_path, mosquitto, daemons, certificate_directory, scheme, protocol
):
    url = start_with_listener(
        mosquitto,
        certificate_directory,
        scheme,
        *["require_certificate true"] * (scheme == "mqtts"),
    )
    tls = {
        "ca": certificate_directory / "ca.crt",
        "cert": certificate_directory / "client.crt",
        "key": certificate_directory / "client.key",
    }
    config = write_daemon_config(
        tmp_path, url, {"protocol": protocol, "tls": {} if scheme == "ws" else tls}
    )
    daemon = daemons(config).wait_until_listening()
    run_cli("simulate", "--detectors", 30, "--days", 2, "-c", config)
    daemon.wait_for_summary(intervals=192, invalid=0)
    daemon.stop()


@pytest.mark.parametrize(
    ("authority", "host", "message"),
    [
        ("other-ca", "127.0.0.1", "is not trusted"),
        (None, "127.0.0.1", "is not trusted"),
        ("ca", "localhost", "Hostname mismatch"),
        ("ca", "127.0.0.1", "client certificate"),
    ],
)
def test_certificate_errors_are_logged_with_their_cause(
    tmp_path, mosquitto, daemons, certificate_directory, authority, host, message
):
    url = start_with_listener(mosquitto, certificate_directory, "mqtts", "require_certificate true")
    tls = {"ca": authority and certificate_directory / f"{authority}.crt"}
    daemons(
        write_daemon_config(tmp_path, url.replace("127.0.0.1", host), {"tls": tls})
    ).wait_for_log(message)


@pytest.mark.parametrize("source", ["environment", "file", "url"])
def test_passwords_authenticate_and_are_not_logged_or_stored(tmp_path, mosquitto, daemons, source):
    password_path = mosquitto.directory / "users"
    subprocess.run(["mosquitto_passwd", "-b", "-c", password_path, "city", PASSWORD], check=True)
    url = mosquitto.start(f"password_file {password_path}", anonymous=False).url
    mqtt_settings = {"username": "city"}
    result = run_cli(
        "run", "-c", write_daemon_config(tmp_path, url, mqtt_settings), exit_code=2, cwd=tmp_path
    )
    assert "refuses the username or password" in result.stderr
    if source == "file":
        mqtt_settings["password_file"] = tmp_path / "password"
        mqtt_settings["password_file"].write_text(f"{PASSWORD}\r\n", encoding="utf-8")
    if source == "url":
        url = url.replace("//", "//city:s3cret%20w%C3%B6rd@")
    password_environment = {"SENSORPCA_MQTT_PASSWORD": PASSWORD} if source == "environment" else {}
    daemon = daemons(
        write_daemon_config(tmp_path, url, mqtt_settings), env=os.environ | password_environment
    ).wait_until_listening()
    daemon.stop()
    assert not [
        path for path in (daemon.log, *daemon.state.iterdir()) if b"s3cret" in path.read_bytes()
    ]


@pytest.mark.parametrize("protocol", [5, "3.1.1"])
def test_messages_are_reassembled_across_socket_reads(mosquitto, monkeypatch, protocol):
    monkeypatch.setattr(mqtt_client, "_READ_BYTES", 7)
    monkeypatch.setattr(mqtt_client, "MAX_PAYLOAD_BYTES", 20_000)
    monkeypatch.setattr(mqtt_client, "_MAX_HEADER_BYTES", 100)
    publisher = mosquitto.start().create_client()
    connection = Connection.open(MqttSettings(mosquitto.url, protocol))
    connection.subscribe(["t/#"])
    while not connection.is_subscribed:
        connection.receive_messages(1)
    sent = [
        ("t/ä", bytes([size % 251]) * size, False) for size in (0, 1, 119, 120, 17_000, 50_000, 3)
    ]
    for topic, payload, _ in sent:
        publisher.send(payload, topic)
    received = []
    while len(received) < len(sent) and not connection.disconnect_reason:
        received += connection.receive_messages(1)
        connection.acknowledge_messages()
    connection.close()
    sent[5] = ("t/ä", b"(50000 bytes, too large)", False)
    assert received == sent


def test_a_topic_removed_from_the_config_is_unsubscribed(tmp_path, mosquitto, daemons):
    client = mosquitto.start().create_client()
    daemons(write_daemon_config(tmp_path, mosquitto.url)).wait_until_listening().stop()
    daemon = daemons(
        write_daemon_config(tmp_path, mosquitto.url, {"subscribe": [{"topic": "new/#"}]})
    )
    daemon.wait_until_listening()
    client.send(build_vector_message(0), "traffic/old")
    client.send(build_vector_message(1), "new/topic")
    daemon.wait_for_summary(read=2)
    run_cli("export", daemon.state, "--out", tmp_path, "--journal")
    assert "traffic/old" not in (tmp_path / "journal.jsonl").read_text()


def test_systemd_receives_ready_and_watchdog_notifications(tmp_path, mosquitto, daemons):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(address := f"\0sensorpca-test-{os.getpid()}")
        notify_socket.settimeout(30)
        environment = os.environ | {"NOTIFY_SOCKET": f"@{address[1:]}"}
        daemons(write_daemon_config(tmp_path, mosquitto.start().url), env=environment)
        assert {notify_socket.recv(100) for _ in range(3)} == {b"READY=1", b"WATCHDOG=1"}


def test_a_small_packet_limit_loses_no_output(tmp_path, mosquitto, daemons):
    url = mosquitto.start("max_packet_size 1200").url
    model = {"warm_up": "12h", "components": 45}
    mqtt_settings = {"publish_filled": True, "subscribe": [{"topic": "#"}]}
    config = write_daemon_config(tmp_path, url, mqtt_settings, model=model)
    daemon = daemons(config).wait_until_listening()
    client = mosquitto.create_client("sensorpca/#")
    run_cli("simulate", "--detectors", 30, "--days", 0.75, "-c", config)
    daemon.wait_for_summary(intervals=72, invalid=0)
    daemon.stop()
    wait_until(lambda: not client.get_records("/status")[-1]["online"])
    run_cli("export", daemon.state, "--out", tmp_path)
    records = {"virtual": [], "filled": [], "basis": [], "status": []}
    for topic, record in join_message_parts(client.messages):
        records.get(topic.rpartition("/")[2], []).append(record)
    virtual = pl.DataFrame(records["virtual"], infer_schema_length=None)
    assert_same_results(virtual, read_virtual(tmp_path))
    assert len(records["filled"]) == 72
    assert records["basis"][-1]["vd9"] == pl.read_csv(tmp_path / "loadings.csv")["vd9"].to_list()
    assert "Lost the broker" not in daemon.log.read_text()


def test_the_suggested_command_reissues_a_ca_that_fails_strict_verification(
    tmp_path, mosquitto, monkeypatch
):
    def run_shell(command):
        subprocess.run(["bash", "-ec", command], cwd=tmp_path, check=True, capture_output=True)

    def create_strict_context(**options):  # the default since Python 3.13
        context = create_default_context(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    if not shutil.which("openssl"):
        skip_missing_dependency("openssl")
    create_default_context = ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", create_strict_context)
    request_command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    run_shell(f"{request_command} -subj /CN=ca -keyout ca.key -out ca.crt")
    request_command += (
        " -subj /CN=broker -keyout broker.key -out broker.crt -CA ca.crt -CAkey ca.key"
    )
    run_shell(
        f"{request_command} -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    url = start_with_listener(mosquitto, tmp_path, "mqtts")
    with pytest.raises(BrokerConfigError, match="key usage") as error:
        Connection.open(MqttSettings(url, tls=TlsSettings(f"{tmp_path}/ca.crt")))
    run_shell(str(error.value).partition("as mqtt.tls.ca: ")[2])
    Connection.open(MqttSettings(url, tls=TlsSettings(f"{tmp_path}/new-ca.crt"))).close()


def test_the_recommended_broker_config_queues_qos_0_for_a_stopped_daemon(mosquitto):
    settings = MqttSettings(mosquitto.start_durable().url)
    publisher = mosquitto.create_client()
    connection = Connection.open(settings, "daemon")
    connection.subscribe(["t"])
    wait_until(lambda: connection.receive_messages(0.1) or connection.is_subscribed)
    connection.close()
    publisher.paho.publish("t", b"kept")
    publisher.send(b"", "elsewhere").wait_for_publish()
    connection = Connection.open(settings, "daemon")
    assert wait_until(lambda: connection.receive_messages(0.1), 5) == [("t", b"kept", False)]
    connection.close()
