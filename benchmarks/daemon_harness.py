"""Runs Mosquitto on loopback and the daemon, with a publisher fast enough to saturate them."""

import getpass
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from shutil import which

from sensorpca.mqtt.embedded import find_free_loopback_address
from sensorpca.store.database import open_for_reading
from sensorpca.util.errors import UserError

# First bytes of MQTT packets, and the size of a CONNACK or PUBACK.
_CONNECT = 0x10
_PUBLISH_QOS_1 = 0x32
_ACK_SIZE = 4
_BATCH_SIZE = 500


@contextmanager
def run_mosquitto():
    """Yield a temporary directory and the port. The broker has the recommended config's limits."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        port = int(find_free_loopback_address().rpartition(":")[2])
        config_lines = [
            f"user {getpass.getuser()}",
            f"listener {port} 127.0.0.1",
            "allow_anonymous true",
            "max_queued_messages 1000000",
            "max_inflight_messages 1000",
            "set_tcp_nodelay true",
        ]
        config_path = directory / "broker.conf"
        config_path.write_text("\n".join(config_lines) + "\n")
        command = [which("mosquitto") or "/usr/sbin/mosquitto", "-c", config_path]
        with run_process(command, stderr=subprocess.DEVNULL):
            time.sleep(0.5)
            yield directory, port


@contextmanager
def run_process(command, **popen_options):
    """Yield the process, and kill it on exit."""
    with subprocess.Popen(command, **popen_options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_daemon(directory, port, *settings):
    """Yield the process of `sensorpca run` once it is listening."""
    default_settings = [
        f"state={directory}/state",
        f"mqtt.url=mqtt://127.0.0.1:{port}",
        "http=false",
        "interval=5m",
    ]
    command = [sys.executable, "-m", "sensorpca", "run"]
    command += [f"--set={setting}" for setting in (*default_settings, *settings)]
    log_path = directory / "daemon.log"
    with log_path.open("w") as log_file, run_process(command, stderr=log_file) as process:
        while "Listening" not in log_path.read_text():
            if process.poll() is not None:
                raise SystemExit(log_path.read_text())
            time.sleep(0.01)
        yield process


def read_daemon_summary(directory):
    try:
        with open_for_reading(directory / "state") as database:
            return database.get("summary")
    except UserError:
        return None


def read_interval_count(directory):
    """Return the number of intervals that the daemon has reduced."""
    return read_daemon_summary(directory)["areas"]["default"]["intervals"]


def read_memory_mb(process, field="VmRSS"):
    """Read a field of /proc/PID/status: VmRSS is the resident size, and VmHWM its peak."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


class SocketPublisher:
    """Publishes at QoS 1 over a plain socket, since paho sends slower than the daemon reads."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(_encode_packet(_CONNECT, b"\0\4MQTT\4\2\0\0\0\0"))
        self.socket.recv(_ACK_SIZE, socket.MSG_WAITALL)

    def send_messages(self, payloads):
        for start in range(0, len(payloads), _BATCH_SIZE):
            batch = payloads[start : start + _BATCH_SIZE]
            packets = (
                _encode_packet(_PUBLISH_QOS_1, b"\0\11traffic/x" + packet_id.to_bytes(2) + payload)
                for packet_id, payload in enumerate(batch, 1)
            )
            self.socket.sendall(b"".join(packets))
            self.socket.recv(_ACK_SIZE * len(batch), socket.MSG_WAITALL)


def _encode_packet(first_byte, body):
    """Prefix `body` with MQTT's fixed header, whose length field is a variable-length integer."""
    header = bytearray([first_byte])
    length = len(body)
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes(header) + bytes([length]) + body
