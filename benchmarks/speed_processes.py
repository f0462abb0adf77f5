"""Measures whole processes: replay, the daemon, start-up and installation.

Needs Linux and Mosquitto.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from signal import SIGCONT, SIGSTOP
from typing import NamedTuple

import msgspec
import numpy as np
import paho.mqtt.client as paho
from common import simulate_dataset
from daemon_harness import (
    SocketPublisher,
    read_daemon_summary,
    read_interval_count,
    read_memory_mb,
    run_daemon,
    run_mosquitto,
    run_process,
)

from sensorpca.stream.records import format_iso_time

PEERS_DIRECTORY = Path(__file__).parent / "peers"
SENSORPCA_COMMAND = [sys.executable, "-m", "sensorpca"]
ROWS_PER_DAY = 288


class ResourceUsage(NamedTuple):
    seconds: float
    peak_mb: float


def measure_process(command, **environment) -> ResourceUsage:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return ResourceUsage(time.perf_counter() - start, usage.ru_maxrss / 1024)


def write_long_format_log(directory, detector_count, row_count, variant):
    """`variant` is "three measures", "counts" (sorted by time) or "counts by detector"."""
    log = f"{directory}/log.csv"
    days = row_count / detector_count / ROWS_PER_DAY
    arguments = ["simulate", f"--detectors={detector_count}", f"--days={days}", "--out", log]
    subprocess.run([*SENSORPCA_COMMAND, *arguments], check=True)
    if variant != "three measures":
        # Sort in a subprocess, since later child processes would inherit this one's peak memory.
        order = '"detector", "time"' if variant == "counts by detector" else '"time", "detector"'
        table = f'polars.read_csv({log!r}, columns=["time", "detector", "count"]).sort({order})'
        subprocess.run(
            [sys.executable, "-c", f"import polars; {table}.write_csv({log!r})"], check=True
        )
    return log


def measure_replay(row_count=10_000_000):
    variants = "counts", "counts by detector", "three measures"
    for detector_count, variant in product((60, 600), variants):
        with tempfile.TemporaryDirectory() as directory:
            log = write_long_format_log(directory, detector_count, row_count, variant)
            script = PEERS_DIRECTORY / "pandas_replay.py"
            peer_command = [sys.executable, script, log, f"{directory}/peer.csv"]
            peer = min(
                measure_process(peer_command, OPENBLAS_NUM_THREADS=str(thread_count))
                for thread_count in {1, os.cpu_count()}
            )
            print(
                f"{detector_count} detectors, {variant};"
                f" pandas: {peer.seconds:.1f} s, {peer.peak_mb:.0f} MB"
            )
            command = [*SENSORPCA_COMMAND, "replay", log, f"--out={directory}/out"]
            ours = min(measure_process(command) for _ in range(2))
            print(
                f"  {ours.seconds:.1f} s, {ours.peak_mb:.0f} MB:"
                f" {peer.seconds / ours.seconds:.2f}× as fast,"
                f" {ours.peak_mb / peer.peak_mb:.2f} of its memory",
                flush=True,
            )


def measure_replay_scaling(detector_count=200):
    for variant, million_rows in product(("counts", "counts by detector"), (4, 12, 40)):
        with tempfile.TemporaryDirectory() as directory:
            log = write_long_format_log(
                directory, detector_count, million_rows * 1_000_000, variant
            )
            usage = measure_process([*SENSORPCA_COMMAND, "replay", log, f"--out={directory}/out"])
            print(
                f"  {million_rows} million {variant}:"
                f" {usage.seconds:.1f} s, {usage.peak_mb:.0f} MB",
                flush=True,
            )


def build_single_reading_messages(detector_count, message_count):
    days = message_count / detector_count / ROWS_PER_DAY
    dataset, _ = simulate_dataset(detectors=detector_count, days=days)
    table = dataset.table
    detectors = [channel.removesuffix(".count") for channel in table.channels[::3]]
    timestamps = [format_iso_time(timestamp, "UTC") for timestamp in table.times.tolist()]
    return [
        msgspec.json.encode({"time": timestamp, "detector": detector, "count": int(count)})
        for timestamp, counts in zip(timestamps, table.values[:, ::3].tolist(), strict=True)
        for detector, count in zip(detectors, counts, strict=True)
    ]


def build_vector_messages(channel_count, days):
    """Return one JSON payload per interval, with all its channels."""
    dataset, _ = simulate_dataset(detectors=-(-channel_count // 3), days=days)
    table = dataset.table
    channels = table.channels[:channel_count]
    return [
        msgspec.json.encode(
            {"time": timestamp, "values": dict(zip(channels, row.tolist(), strict=False))}
        )
        for timestamp, row in zip(table.times.tolist(), table.values, strict=True)
    ]


def measure_drain_rate(consumer, port, messages, wait_until_done):
    """Return the messages per second at which the `consumer` process drains a full queue.

    It is suspended while the broker queues them, so that the publisher does not limit the rate.
    """
    consumer.send_signal(SIGSTOP)
    SocketPublisher(port).send_messages(messages)
    start = time.perf_counter()
    consumer.send_signal(SIGCONT)
    wait_until_done()
    return len(messages) / (time.perf_counter() - start)


def measure_script_rate(messages, protocol, is_durable):
    with run_mosquitto() as (directory, port):
        script = PEERS_DIRECTORY / "paho_script.py"
        command = [sys.executable, script, str(port), protocol, str(len(messages))]
        if is_durable:
            command.append(directory / "peer.db")
        with run_process(command, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            return measure_drain_rate(process, port, messages, process.stdout.readline)


def measure_daemon_rate(messages, protocol):
    # The summary is written when an interval closes, so it never counts the last two intervals.
    awaited_fraction = 0.995

    def wait_until_done():
        while read_daemon_summary(directory)["readings"]["read"] < awaited_fraction * len(messages):
            time.sleep(0.02)

    with (
        run_mosquitto() as (directory, port),
        run_daemon(directory, port, f"mqtt.protocol={protocol}") as process,
    ):
        return awaited_fraction * measure_drain_rate(process, port, messages, wait_until_done)


def measure_daemon_throughput(message_count=400_000):
    for detector_count in (30, 200, 1000):
        messages = build_single_reading_messages(detector_count, message_count)
        for protocol in ("3.1.1", "5"):
            our_rate = measure_daemon_rate(messages, protocol)
            volatile_rate = measure_script_rate(messages[:100_000], protocol, is_durable=False)
            durable_rate = measure_script_rate(messages[:6000], protocol, is_durable=True)
            print(
                f"{detector_count:5} channels, MQTT {protocol:5}: {our_rate:7,.0f} messages/s;"
                f" {our_rate / volatile_rate:.2f}× the script that keeps nothing"
                f" ({volatile_rate:,.0f}),"
                f" {our_rate / durable_rate:.0f}× the one that commits ({durable_rate:,.0f})"
            )


def measure_result_latencies(port, messages, warm_up_row_count):
    """Measure the seconds from sending each message to the result of the interval that it closes.

    Returns those latencies after the warm-up, and a mask of the ones that coincide with a refresh.
    """
    arrival_times = []
    latencies = []
    publisher = SocketPublisher(port)
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.on_message = lambda *_: arrival_times.append(time.perf_counter())
    client.connect("127.0.0.1", port, keepalive=3600)
    client.subscribe("sensorpca/default/virtual")
    client.loop()
    for index, message in enumerate(messages):
        send_time = time.perf_counter()
        publisher.send_messages([message])
        while len(arrival_times) < index:
            client.loop()
        if index > warm_up_row_count:
            latencies.append(arrival_times[-1] - send_time)
            # A real feed leaves idle time for background work, which takes longest at midnight.
            time.sleep(0.01 if index % ROWS_PER_DAY else 1.5)
    is_refresh = np.arange(warm_up_row_count + 1, len(messages)) % ROWS_PER_DAY == 0
    return np.array(latencies), is_refresh


def measure_latency():
    for components in ("auto", "0.9"):
        with (
            run_mosquitto() as (directory, port),
            run_daemon(directory, port, f"model.components={components}"),
        ):
            messages = build_vector_messages(channel_count=1000, days=6)
            latencies, is_refresh = measure_result_latencies(port, messages, warm_up_row_count=290)
        median, p99 = np.percentile(1000 * latencies, [50, 99])
        print(
            f"1,000 channels, components {components}: median {median:.0f} ms, p99 {p99:.0f} ms;"
            f" at most {1000 * latencies[is_refresh].max():.0f} ms at a refresh"
        )


def measure_large_area():
    """The interval after a refresh waits for it, so its latency bounds the refresh time."""
    messages = build_vector_messages(channel_count=10_000, days=3.02)
    for components in ("auto", "0.9"):
        with (
            run_mosquitto() as (directory, port),
            run_daemon(directory, port, f"model.components={components}") as process,
        ):
            publisher = SocketPublisher(port)
            latencies = []
            for index, message in enumerate(messages):
                send_time = time.perf_counter()
                publisher.send_messages([message])
                while read_interval_count(directory) < index:
                    time.sleep(0.005)
                latencies.append(time.perf_counter() - send_time)
            first_basis, first_refresh, second_refresh = (
                sum(latencies[day * ROWS_PER_DAY : day * ROWS_PER_DAY + 2]) for day in (1, 2, 3)
            )
            print(
                f"10,000 channels, components {components}: first basis {first_basis:.1f} s,"
                f" refreshes {first_refresh:.1f} and {second_refresh:.1f} s,"
                f" {np.median(latencies):.3f} s a row,"
                f" peak {read_memory_mb(process, 'VmHWM'):.0f} MB"
            )


def measure_startup():
    with run_mosquitto() as (directory, port), run_daemon(directory, port):
        for arguments in (["--help"], ["status", directory / "state"]):
            samples = [measure_process([*SENSORPCA_COMMAND, *arguments]).seconds for _ in range(7)]
            print(f"{arguments[0]}: {np.median(samples):.2f} s")


def measure_installation():
    """Install into a new virtual environment. Needs a package index."""
    with tempfile.TemporaryDirectory() as directory:
        log = write_long_format_log(directory, 48, 200_000, "three measures")
        venv = Path(directory, "venv")
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        project_root = PEERS_DIRECTORY.parents[1]
        usage = measure_process([venv / "bin/pip", "install", "--quiet", project_root])
        print(f"pip install: {usage.seconds:.0f} s")
        replay = [venv / "bin/sensorpca", "replay", log, f"--out={directory}/out"]
        print(f"first replay: {measure_process(replay).seconds:.1f} s")
        shutil.rmtree(next(venv.rglob("machine_code")))
        print(f"the same without the code that was built: {measure_process(replay).seconds:.1f} s")
