"""Synthetic data, readers of output files, and wrappers for broker and daemon processes."""

import getpass
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openpyxl
import paho.mqtt.client as paho
import polars as pl
import pytest
import yaml

from sensorpca.store.database import open_for_reading
from sensorpca.util.errors import UserError

MONDAY = 1_704_672_000_000  # 2024-01-08T00:00Z
ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / "configs"
STRAHOV_COVARIANCE = np.array(
    [
        [87.7, 41.9, 22.4, 202.4, 23.5],
        [41.9, 350.1, 6.1, 95.9, 8.5],
        [22.4, 6.1, 9.0, 68.3, 6.9],
        [202.4, 95.9, 68.3, 2194.0, 53.7],
        [23.5, 8.5, 6.9, 53.7, 10.6],
    ]
)


def generate_low_rank(row_count, channel_count, rank=3, noise=0.1, seed=0):
    """Return shape (row_count, channel_count): 50, plus `rank` factors, plus Gaussian noise."""
    random = np.random.default_rng(seed)
    factors = random.normal(size=(row_count, rank)) * np.linspace(3, 1, rank)
    loadings = random.normal(size=(rank, channel_count))
    return 50 + factors @ loadings + noise * random.normal(size=(row_count, channel_count))


def run_cli(*arguments, exit_code=0, **options):
    """Run `sensorpca` in a subprocess, and assert its exit code and that it prints no traceback."""
    command = [sys.executable, "-m", "sensorpca", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == exit_code, result.stderr
    assert "Traceback" not in result.stderr
    return result


def write_config(path, **keys):
    path.write_text(yaml.safe_dump(json.loads(json.dumps(keys, default=str))))
    return path


def read_virtual(directory):
    return pl.read_csv(directory / "virtual.csv", infer_schema_length=None)


def read_events(directory):
    return [json.loads(line) for line in (directory / "events.jsonl").read_text().splitlines()]


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def assert_same_results(actual, expected):
    label_columns = ["time", "area", "status", "basis"]
    assert actual.columns == expected.columns
    assert actual.select(label_columns).equals(expected.select(label_columns))
    actual_values = actual.drop(label_columns).cast(float).to_numpy()
    expected_values = expected.drop(label_columns).cast(float).to_numpy()
    np.testing.assert_allclose(actual_values, expected_values, rtol=1e-9, atol=1e-9)


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` until its result is truthy, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def skip_missing_dependency(dependency):
    """Skip the test because `dependency` is missing, or fail it in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {dependency}")


def write_daemon_config(directory, url, mqtt=(), **keys):
    defaults = {"interval": "15m", "patience": "2s", "state": "state", "http": False}
    defaults["model"] = {"warm_up": "1d", "refresh": "12h"}
    return write_config(
        directory / "config.yaml", **defaults | keys, mqtt={"url": url, **dict(mqtt)}
    )


def build_vector_message(interval_index, value=1.0):
    """Return the message for a 15-minute interval after `MONDAY`, with `value` as `A.count`."""
    return {
        "time": MONDAY / 1000 + 900 * interval_index,
        "values": {"A.count": value, "B.count": 2},
    }


def write_simulated_log(directory, days=5, step="15m"):
    log = directory / "log.csv"
    fault_options = ["--lost", 0.05, "--dropouts", 2, "--faults", 2]
    run_cli(
        "simulate",
        "--detectors",
        14,
        "--days",
        days,
        *fault_options,
        f"--set=interval={step}",
        "--out",
        log,
    )
    return log


def build_workbook(*sheets):
    """Return the bytes of an XLSX file. Each of `sheets` is a list of rows."""
    document = openpyxl.Workbook()
    for rows in sheets:
        sheet = document.create_sheet()
        for row in rows:
            sheet.append(row)
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Mosquitto:
    def __init__(self, executable, directory):
        self.executable = executable
        self.directory = directory
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.process = None
        self.clients = []
        directory.mkdir()

    def start(self, *config_lines, anonymous=True):
        config = self.directory / "mosquitto.conf"
        # Without `user`, a broker started as root drops to a user that cannot read `directory`.
        defaults = [f"user {getpass.getuser()}", f"listener {self.port} 127.0.0.1"]
        config.write_text(
            "\n".join([*defaults, f"allow_anonymous {str(anonymous).lower()}", *config_lines, ""])
        )
        self.process = subprocess.Popen([self.executable, "-c", config], stderr=subprocess.DEVNULL)
        wait_until(self._is_accepting_connections)
        return self

    def start_durable(self):
        """Start with persistence, using the config that the docs recommend."""
        recommended_config = CONFIGS / "deploy/mosquitto.conf"
        return self.start(f"persistence_location {self.directory}/", recommended_config.read_text())

    def _is_accepting_connections(self):
        assert self.process.poll() is None, "Mosquitto did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop_process(self):
        if self.process:
            self.process.terminate()
            self.process.wait()

    def stop(self):
        """Disconnect the test clients, then stop the broker."""
        for client in self.clients:
            client.close()
        self.stop_process()

    def create_client(self, *topics):
        self.clients.append(MqttTestClient(self.port, topics, f"test-{len(self.clients)}"))
        return self.clients[-1]


class MqttTestClient:
    """A plain paho client with a persistent session, so that it survives broker restarts."""

    def __init__(self, port, topics, client_id):
        self.messages = []  # (topic, payload) in order of arrival
        subscription_acks = []
        self.paho = paho.Client(paho.CallbackAPIVersion.VERSION2, client_id, clean_session=False)
        self.paho.reconnect_delay_set(0.1, 0.2)
        self.paho.on_message = lambda _, __, message: self.messages.append(
            (message.topic, message.payload)
        )
        self.paho.on_subscribe = lambda *_: subscription_acks.append(True)
        self.paho.connect("127.0.0.1", port)
        self.paho.subscribe([(topic, 1) for topic in topics or ["unused"]])
        self.paho.loop_start()
        wait_until(lambda: subscription_acks)

    def send(self, message, topic="traffic/test", retain=False):
        payload = message if isinstance(message, bytes) else json.dumps(message)
        return self.paho.publish(topic, payload, 1, retain)

    def get_records(self, topic_suffix):
        """Return the decoded JSON payloads whose topic ends with `topic_suffix`."""
        return [json.loads(text) for topic, text in self.messages if topic.endswith(topic_suffix)]

    def close(self):
        self.paho.disconnect()


def join_message_parts(messages):
    """Return (topic, record) pairs, with multipart messages joined as docs/outputs.md specifies."""
    records = [(topic, json.loads(payload)) for topic, payload in messages if payload]
    part_texts = {
        (record["id"], record["part"]): record["text"] for _, record in records if "part" in record
    }
    joined = []
    for topic, record in records:
        if "parts" not in record:
            joined.append((topic, record))
        elif "part" not in record:
            keys = [(record["id"], index + 1) for index in range(record["parts"])]
            joined.append((topic, json.loads("".join(part_texts[key] for key in keys))))
    return joined


class Daemon:
    """A `sensorpca run` subprocess, whose stderr is written to the file `log`."""

    def __init__(self, config, log, *arguments, **options):
        self.state = config.parent / yaml.safe_load(config.read_text())["state"]
        self.log = log
        with log.open("w") as file:
            command = [sys.executable, "-m", "sensorpca", "run", "-c", config, *arguments]
            self.process = subprocess.Popen(command, stderr=file, cwd=config.parent, **options)

    def wait_for_log(self, text):
        def has_logged_text():
            has_exited = self.process.poll() is not None
            has_text = text in self.log.read_text()
            assert has_text or not has_exited, self.log.read_text()
            return has_text

        wait_until(has_logged_text)
        return self

    def wait_until_listening(self):
        return self.wait_for_log("Listening to")

    def load_summary(self):
        try:
            with open_for_reading(self.state) as database:
                return database.get("summary")
        except UserError:
            return None

    def wait_for_summary(self, area="default", **expected):
        """Wait until the reading counts and `area`'s summary contain `expected`.

        Returns the whole summary.
        """

        def has_expected_values():
            assert self.process.poll() is None, self.log.read_text()
            summary = self.load_summary()
            values = summary and summary["readings"] | summary["areas"][area]
            return values and values.items() >= expected.items()

        try:
            wait_until(has_expected_values)
        except AssertionError as error:
            raise AssertionError(f"{expected} is not in {self.load_summary()}") from error
        return self.load_summary()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(30) == 0, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()
