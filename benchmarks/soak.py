"""Runs the daemon for a simulated year, on a large area, or overloaded.

Needs Linux and Mosquitto.
"""

import argparse
import os
import time
from itertools import islice
from pathlib import Path

import msgspec
from daemon_harness import (
    SocketPublisher,
    read_interval_count,
    read_memory_mb,
    run_daemon,
    run_mosquitto,
)

from sensorpca.cli.simulation_output import iter_timed_payloads
from sensorpca.util.durations import DAY, Duration
from sensorpca_simulator import Scenario, Simulation


def iter_vector_batches(scenario: Scenario, measures):
    """Yield lists of vector messages: one JSON payload per interval, with all its channels."""
    for chunk in Simulation(scenario).messages():
        cells = chunk.unpivot(measures, index=["time", "detector"]).drop_nulls()
        cells = cells.with_columns(name=cells["detector"] + "." + cells["variable"])
        rows = cells.group_by("time").agg("name", "value").sort("time").iter_rows()
        yield [
            msgspec.json.encode(
                {"time": timestamp, "values": dict(zip(names, values, strict=True))}
            )
            for timestamp, names, values in rows
        ]


def iter_detector_payloads(scenario: Scenario):
    """Yield one JSON payload per detector and interval."""
    return (payload for _, payload in iter_timed_payloads(Simulation(scenario)))


def measure_state_mb(directory):
    return sum(path.stat().st_size for path in (directory / "state").iterdir()) / 2**20


def read_cpu_seconds(process):
    """Return the sum of `utime` and `stime` in /proc/PID/stat."""
    ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def run_year(days, interval, extra_settings):
    scenario = Scenario(600, days, interval=interval, faults=days // 3, dropouts=days // 3)
    settings = (
        f"interval={interval}",
        "retention={journal: 7d, filled: 14d, history: 30d}",
        *extra_settings,
    )
    with run_mosquitto() as (directory, port):
        with run_daemon(directory, port, *settings) as process:
            publisher = SocketPublisher(port)
            sent_count = 0
            last_printed_day = 0
            for messages in iter_vector_batches(scenario, ["count", "occupancy", "speed"]):
                publisher.send_messages(messages)
                sent_count += len(messages)
                while read_interval_count(directory) < sent_count - 300:
                    time.sleep(0.05)
                day = sent_count * interval // DAY
                if day >= last_printed_day + days // 8:
                    print(
                        f"day {day:3}: memory {read_memory_mb(process):.0f} MB,"
                        f" state {measure_state_mb(directory):.0f} MB",
                        flush=True,
                    )
                    last_printed_day = day
        start = time.monotonic()
        with run_daemon(directory, port, *settings):
            print(f"listening again {time.monotonic() - start:.1f} s after kill -9")


def run_sizing(hours=6, warm_up_hours=3):
    """Send 10,000 channels at a 30-second interval, one message per detector, without pacing."""
    detector_count = 3333
    intervals_per_hour = 120
    payloads = iter_detector_payloads(Scenario(detector_count, hours / 24, interval=30_000))
    with (
        run_mosquitto() as (directory, port),
        run_daemon(directory, port, "interval=30s", f"model.warm_up={warm_up_hours}h") as process,
    ):
        publisher = SocketPublisher(port)
        previous_cpu_seconds = 0
        for hour in range(1, hours + 1):
            publisher.send_messages(list(islice(payloads, detector_count * intervals_per_hour)))
            while read_interval_count(directory) < intervals_per_hour * hour - 5:
                time.sleep(0.2)
            cpu_seconds = read_cpu_seconds(process)
            print(
                f"hour {hour}: {(cpu_seconds - previous_cpu_seconds) / 3600:.2%} of a core,"
                f" peak memory {read_memory_mb(process, 'VmHWM'):.0f} MB,"
                f" state {measure_state_mb(directory):.0f} MB",
                flush=True,
            )
            previous_cpu_seconds = cpu_seconds


def run_overload(seconds):
    """Send messages of 600 detectors each, at ten times the rate that the daemon reduces them."""
    payloads = list(islice(iter_detector_payloads(Scenario(600, 1)), 600))
    template = b"[%b]" % b",".join(payloads)
    template_time = msgspec.json.decode(payloads[0])["time"].encode()
    with (
        run_mosquitto() as (directory, port),
        run_daemon(directory, port, "interval=20s") as process,
    ):
        publisher = SocketPublisher(port)
        sent_count = 0
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            timestamps = (b"%d" % (1_704_672_000 + 20 * (sent_count + i)) for i in range(20))
            publisher.send_messages(
                [template.replace(template_time, timestamp) for timestamp in timestamps]
            )
            sent_count += 20
            reduced_count = read_interval_count(directory)
            while sent_count > 10 * (reduced_count + 100) and time.monotonic() < deadline:
                time.sleep(0.05)
                reduced_count = read_interval_count(directory)
        disconnect_count = (directory / "daemon.log").read_text().count("Lost the broker")
        print(
            f"{sent_count} messages sent, {reduced_count} reduced:"
            f" {sent_count / max(reduced_count, 1):.0f} times its rate"
        )
        peak_mb = read_memory_mb(process, "VmHWM")
        print(f"peak memory {peak_mb:.0f} MB, {disconnect_count} connections lost")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["year", "sizing", "overload"])
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--interval", type=Duration.parse, default="15m")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if arguments.part == "year":
        run_year(arguments.days, arguments.interval, arguments.set)
    elif arguments.part == "sizing":
        run_sizing()
    else:
        run_overload(arguments.seconds)


if __name__ == "__main__":
    main()
