"""Measures how time and memory scale: a year of 600 detectors, and a tenth of either dimension.

The traffic is simulated, with three measures every 15 minutes, faults and lost messages.
"""

import tempfile
import time
from pathlib import Path

from speed_processes import SENSORPCA_COMMAND, measure_process

from sensorpca.store.database import open_for_reading
from sensorpca.views.data.area import StoreSnapshot
from sensorpca.views.pages import AreaPages

SIZES = ((600, 36), (60, 360), (600, 360))  # (detector count, days)


def measure_slowest_page(store_directory):
    """Return the longest render time in seconds, for a 90-day dashboard with an empty cache."""
    seconds = []
    for view in ("overview", "incidents", "detectors", "virtual", "channels"):
        start = time.perf_counter()
        with open_for_reading(store_directory) as database:
            AreaPages(StoreSnapshot(database), None, 90, None, is_dashboard=True).render_page(
                view, ""
            )
        seconds.append(time.perf_counter() - start)
    return max(seconds)


def measure_commands(directory, detector_count, days):
    """Print each command's time and peak memory. Returns the directory of the replay's store."""
    log = directory / "log.parquet"
    store_directory = directory / "out"
    episode_count = detector_count * days // 2000
    measure_process(
        [
            *SENSORPCA_COMMAND,
            "simulate",
            f"--detectors={detector_count}",
            f"--days={days}",
            "--set=interval=15m",
            "--lost=0.01",
            f"--faults={episode_count}",
            f"--dropouts={episode_count}",
            f"--out={log}",
        ]
    )
    replay = ["replay", log, "--out", store_directory]
    commands = {
        "forecasts": [*replay, "--set=forecast={ahead: [15m, 30m, 1h], channels: ^J001}"],
        "replay --filled": [*replay, "--filled"],
        "replay": replay,
        "detectors": ["detectors", store_directory],
        "report": ["report", store_directory, "--out", directory / "report.html"],
    }
    for name, arguments in commands.items():
        usage = measure_process([*SENSORPCA_COMMAND, *arguments])
        print(
            f"{detector_count} detectors, {days} days, {name}:"
            f" {usage.seconds:.1f} s, {usage.peak_mb:.0f} MB"
        )
    return store_directory


def main():
    with tempfile.TemporaryDirectory() as root:
        # Pages are measured last, since a child process inherits this process's peak memory.
        stores = {
            (detector_count, days): measure_commands(
                Path(tempfile.mkdtemp(dir=root)), detector_count, days
            )
            for detector_count, days in SIZES
        }
        for (detector_count, days), store_directory in stores.items():
            seconds = measure_slowest_page(store_directory)
            print(f"{detector_count} detectors, {days} days, slowest page: {seconds:.1f} s")


if __name__ == "__main__":
    main()
