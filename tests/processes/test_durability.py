"""Results after daemon, broker, network and disk failures equal those of an undisturbed run."""

import json
import os
import random
import resource
import socket
import threading
import time
from contextlib import suppress

import pytest
from support import (
    assert_same_results,
    build_vector_message,
    read_events,
    read_summary,
    read_virtual,
    run_cli,
    wait_until,
    write_daemon_config,
)

from sensorpca.cli.simulation_output import iter_timed_payloads
from sensorpca_simulator import Scenario, Simulation

KILL_COUNT = int(os.environ.get("SENSORPCA_TEST_KILLS", 4))
DAY_COUNT = max(6, KILL_COUNT)
SCENARIO = Scenario(
    20,
    DAY_COUNT,
    interval=900_000,
    faults=3,
    dropouts=2,
    incidents=2,
    lost=0.02,
    late=0.01,
    repeats=0.01,
)
MESSAGES = [text for _, text in iter_timed_payloads(Simulation(SCENARIO))]
INTERVAL_COUNT = DAY_COUNT * 96 - 1  # no later message closes the last interval


class DaemonRun:
    """A daemon that receives `MESSAGES` on its own topic, and a subscriber to its results."""

    def __init__(self, directory, mosquitto, daemons, name, url=None):
        self.directory = directory / name
        self.start_daemon = daemons
        self.directory.mkdir()
        topics = {"subscribe": [{"topic": f"in/{name}"}], "publish": name}
        self.config = write_daemon_config(
            self.directory, url or mosquitto.url, topics, patience="1h"
        )
        self.client = mosquitto.create_client(f"{name}/default/#")
        self.topic = f"in/{name}"
        self.daemon = daemons(self.config).wait_until_listening()

    def publish_messages(self, batch_count=1, after_batch=lambda: None):
        """Publish `MESSAGES` in batches, calling `after_batch` after each, then export."""
        size = min(-(-len(MESSAGES) // batch_count), 50_000)  # paho queues at most 65,535
        for start in range(0, len(MESSAGES), size):
            sent = [self.client.send(text, self.topic) for text in MESSAGES[start : start + size]]
            after_batch()
            wait_until(lambda last=sent[-1]: last.is_published() if not last.rc else True)
        # An invalid sentinel: once it is counted, all earlier messages have been processed.
        self.client.send(b"the end", self.topic)
        wait_until(lambda: self.daemon.load_summary()["readings"]["invalid"], 120)
        run_cli("export", self.daemon.state, "--out", self.directory)
        return self

    def assert_equals(self, reference):
        assert read_virtual(self.directory).height == INTERVAL_COUNT
        assert_same_results(read_virtual(self.directory), read_virtual(reference.directory))
        assert read_events(self.directory) == read_events(reference.directory) != []
        expected_count = read_summary(reference.directory)["readings"]["used"]
        assert read_summary(self.directory)["readings"]["used"] == expected_count
        wait_until(
            lambda: (
                len({row["time"] for row in self.client.get_records("virtual")}) == INTERVAL_COUNT
            )
        )
        distinct_payloads = {
            text for topic, text in self.client.messages if topic.endswith("virtual")
        }
        assert len(distinct_payloads) == INTERVAL_COUNT


@pytest.fixture
def start_run(tmp_path, mosquitto, daemons):
    mosquitto.start_durable()
    return lambda name, url=None: DaemonRun(tmp_path, mosquitto, daemons, name, url)


def test_sigkill_at_random_times_does_not_change_results(start_run):
    reference = start_run("reference").publish_messages(KILL_COUNT)
    killed = start_run("killed")
    generator = random.Random(0)

    def kill_and_restart():
        if generator.random() < 0.8:
            killed.daemon.wait_until_listening()
        time.sleep(generator.uniform(0, 0.4))
        killed.daemon.kill()
        killed.daemon = killed.start_daemon(killed.config)

    killed.publish_messages(KILL_COUNT, kill_and_restart).assert_equals(reference)


def test_broker_restarts_do_not_change_results(start_run, mosquitto):
    reference = start_run("reference").publish_messages()
    disturbed = start_run("disturbed")

    def restart_broker():
        time.sleep(0.1)
        mosquitto.stop_process()
        mosquitto.start_durable()
        wait_until(disturbed.client.paho.is_connected)

    disturbed.publish_messages(3, restart_broker).assert_equals(reference)
    assert "Lost the broker" in disturbed.daemon.log.read_text()


class DisconnectingProxy:
    """A TCP proxy to a local port that drops six connections, each after 100–400 kB downstream."""

    def __init__(self, port):
        self.port = port
        self.disconnect_count = 0
        self.generator = random.Random(1)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client_socket = self.listener.accept()[0]
                broker_socket = socket.create_connection(("127.0.0.1", self.port))
                remaining_bytes = (
                    self.generator.randrange(100_000, 400_000)
                    if self.disconnect_count < 6
                    else 1 << 60
                )
                self._start_forwarding(broker_socket, client_socket, remaining_bytes)
                self._start_forwarding(client_socket, broker_socket, 1 << 60)

    def _start_forwarding(self, source, sink, max_bytes):
        threading.Thread(
            target=self._forward_bytes, args=(source, sink, max_bytes), daemon=True
        ).start()

    def _forward_bytes(self, source, sink, remaining_bytes):
        with suppress(OSError):
            while remaining_bytes and (data := source.recv(min(remaining_bytes, 1 << 16))):
                sink.sendall(data)
                remaining_bytes -= len(data)
        self.disconnect_count += not remaining_bytes
        for endpoint in (source, sink):
            with suppress(OSError):
                endpoint.shutdown(socket.SHUT_RDWR)
        source.close()


def test_dropped_connections_do_not_change_results(start_run, mosquitto):
    reference = start_run("reference").publish_messages()
    proxy = DisconnectingProxy(mosquitto.port)
    with proxy.listener:
        start_run("cut", proxy.url).publish_messages().assert_equals(reference)
    assert proxy.disconnect_count >= 2


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk_does_not_change_results(start_run):
    reference = start_run("reference").publish_messages()
    disk_full = start_run("full")

    def limit_file_size(size):
        limits = (size, resource.RLIM_INFINITY)
        resource.prlimit(disk_full.daemon.process.pid, resource.RLIMIT_FSIZE, limits)

    def remove_limit_after_error():
        disk_full.daemon.wait_for_log("is the disk full?")
        limit_file_size(resource.RLIM_INFINITY)

    limit_file_size(600_000)
    disk_full.publish_messages(1, remove_limit_after_error).assert_equals(reference)


def test_a_lost_session_is_reported(tmp_path, mosquitto, daemons):
    daemon = daemons(write_daemon_config(tmp_path, mosquitto.start().url)).wait_until_listening()
    mosquitto.stop_process()
    mosquitto.start()
    daemon.wait_for_log("forgotten this daemon's session")
    daemon.stop()
    run_cli("export", daemon.state, "--out", tmp_path)
    causes = [(event["kind"], event["cause"]) for event in read_events(tmp_path)]
    assert causes == [("feed", "session-lost")] * 2


def test_a_corrupt_store_is_not_modified_and_a_backup_restores_it(tmp_path, mosquitto, daemons):
    config = write_daemon_config(tmp_path, mosquitto.start().url, patience="1h")
    daemon = daemons(config).wait_until_listening()
    client = mosquitto.create_client()
    for index in range(150):
        client.send(build_vector_message(index, index % 7))
    daemon.wait_for_summary(used=300)
    run_cli("backup", daemon.state, "--out", tmp_path / "backup")
    daemon.stop()
    store_path = daemon.state / "sensorpca.db"
    original = store_path.read_bytes()
    key = b"last_arrival_time"
    key_offset = original.rindex(key)
    key_and_value = original[key_offset : key_offset + len(key) + 3]
    for corrupted in (
        b"",
        b"x" * 100 + original[100:],
        original[: len(original) // 2],
        original[:8192] + bytes(16384) + original[24576:],
        original.replace(key_and_value, key_and_value[:-1] + b"\x7f"),
    ):
        store_path.write_bytes(corrupted)
        assert "is damaged" in run_cli("run", "-c", config, exit_code=2, cwd=tmp_path).stderr
        assert store_path.read_bytes() == corrupted
    store_path.write_bytes((tmp_path / "backup/sensorpca.db").read_bytes())
    restored = daemons(write_daemon_config(tmp_path, mosquitto.url)).wait_until_listening()
    client.send(build_vector_message(150))
    restored.wait_for_summary(used=302, intervals=151)


def test_a_daemon_started_from_a_backup_exits_and_the_conflict_is_reported(
    tmp_path, mosquitto, daemons
):
    config = write_daemon_config(tmp_path, mosquitto.start().url, patience="1h")
    daemon = daemons(config).wait_until_listening()
    client = mosquitto.create_client("sensorpca/#")
    run_cli("backup", daemon.state, "--out", tmp_path / "backup")
    competitor = daemons(config, "--set=state=backup")
    sent = []
    wait_until(
        lambda: (
            sent.append(client.send(build_vector_message(len(sent), len(sent) % 7)))
            or competitor.process.poll()
        )
    )
    assert "gives way" in competitor.log.read_text()
    daemon.wait_for_summary(used=2 * len(sent))

    def get_session_conflicts(records):
        return [
            (event["kind"], event["state"])
            for event in records
            if event["cause"] == "session-taken"
        ]

    wait_until(
        lambda: (status := client.get_records("/status")[-1])["online"] and "taken" in str(status)
    )
    daemon.stop()
    assert get_session_conflicts(daemon.load_summary()["areas"]["default"]["incidents"]) == [
        ("feed", "open")
    ]
    daemons(config).wait_until_listening()
    wait_until(
        lambda: get_session_conflicts(client.get_records("events"))[-1] == ("feed", "closed")
    )


def test_retention_bounds_the_state(tmp_path, mosquitto, daemons):
    retention = {"journal": "1d", "filled": "1d", "history": "2d"}
    config = write_daemon_config(
        tmp_path, mosquitto.start_durable().url, retention=retention, patience="1h"
    )
    client = mosquitto.create_client()
    for start in (0, 400, 800):
        daemon = daemons(config).wait_until_listening()
        for index in range(start, start + 400):
            client.send(build_vector_message(index, index % 7))
        daemon.wait_for_summary(used=2 * (start + 400))
        daemon.stop()
    run_cli("export", daemon.state, "--out", tmp_path, "--journal")
    assert 192 <= read_virtual(tmp_path).height < 250
    journal = (tmp_path / "journal.jsonl").read_text().splitlines()
    assert json.loads(json.loads(journal[-1])["payload"]) == build_vector_message(1199, 1199 % 7)
    assert 96 <= len(journal) <= 800
