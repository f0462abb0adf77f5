"""Measures the cost of the pages: a report, and throughput with and without an open dashboard.

`intake` needs Mosquitto and Chromium.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import chain, islice
from pathlib import Path
from shutil import which
from statistics import median

from daemon_harness import SocketPublisher, read_interval_count, run_daemon, run_mosquitto
from playwright.sync_api import sync_playwright
from soak import iter_vector_batches

from sensorpca.mqtt.embedded import find_free_loopback_address
from sensorpca_simulator import Scenario

DETECTOR_COUNT = 200
MEASURES = ["count", "occupancy", "speed"]
ROWS_PER_DAY = 288
PRELOAD_DAYS = 8  # the warm-up, and a full week for the charts
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]


def measure_report(store_directory):
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory, "report.html")
        start = time.monotonic()
        command = [sys.executable, "-m", "sensorpca", "report", store_directory, "-o", path]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"report: {path.stat().st_size / 1e6:.1f} MB in {time.monotonic() - start:.1f} s")


def measure_intake(round_count, days_per_run):
    """Saturate one daemon. Runs alternate closed, open, open, closed, to cancel load trends."""
    total_days = PRELOAD_DAYS + 2 * round_count * days_per_run
    scenario = Scenario(DETECTOR_COUNT, total_days, faults=20, dropouts=10)
    messages = chain.from_iterable(iter_vector_batches(scenario, MEASURES))
    address = find_free_loopback_address()
    sent_count = 0
    rates: dict[str, list[float]] = {"closed": [], "open": []}
    with (
        run_mosquitto() as (directory, port),
        run_daemon(directory, port, f"http={address}", r"detectors.group=^(J\d+)"),
        sync_playwright() as playwright,
    ):
        publisher = SocketPublisher(port)
        browser = playwright.chromium.launch(executable_path=which("chromium"), args=CHROMIUM_FLAGS)
        page = browser.new_page()

        def measure_readings_per_second(days):
            nonlocal sent_count
            batch = list(islice(messages, days * ROWS_PER_DAY))
            sent_count += len(batch)
            start = time.monotonic()
            publisher.send_messages(batch)
            while read_interval_count(directory) < sent_count - 1:
                time.sleep(0.05)
            return len(batch) * DETECTOR_COUNT * len(MEASURES) / (time.monotonic() - start)

        measure_readings_per_second(PRELOAD_DAYS)
        for run_index in range(2 * round_count):
            state = "open" if run_index % 4 in (1, 2) else "closed"
            if state == "open":
                page.goto(f"http://{address}/")
                page.wait_for_selector("[data-shown]")
            else:
                page.goto("about:blank")
            rates[state].append(measure_readings_per_second(days_per_run))
    for state, samples in rates.items():
        rate_range = f"{min(samples):,.0f} to {max(samples):,.0f}"
        print(f"dashboard {state}: {median(samples):,.0f} readings/s ({rate_range})")
    print(f"slower by {1 - median(rates['open']) / median(rates['closed']):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    report_parser = commands.add_parser("report")
    report_parser.add_argument("directory", metavar="folder", help="a replay's output")
    intake_parser = commands.add_parser("intake")
    intake_parser.add_argument("--rounds", type=int, default=4)
    intake_parser.add_argument("--days", type=int, default=14, help="of data in each run")
    arguments = parser.parse_args()
    if arguments.command == "report":
        measure_report(arguments.directory)
    else:
        measure_intake(arguments.rounds, arguments.days)


if __name__ == "__main__":
    main()
