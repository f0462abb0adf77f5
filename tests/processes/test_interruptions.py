"""SIGTERM during a long computation, and SIGKILL between late readings."""

import json
import os

import polars as pl
from support import MONDAY, assert_same_results, read_virtual, run_cli, write_daemon_config

from sensorpca.util.durations import MINUTE

# A sitecustomize module for the daemon, which delays each span by one second.
SLOW_SCORING = """
import sys, time
from sensorpca.monitor.monitor import Monitor
screen = Monitor.screen_span
def screen_slowly(self, span, model, tracker):
    if "A.count" in span.channels:  # not while precompiling
        print("scoring slowly", file=sys.stderr, flush=True)
        time.sleep(1)
    return screen(self, span, model, tracker)
Monitor.screen_span = screen_slowly
"""


def build_message(index, step, detectors="ABCDE"):
    values = {f"{name}.count": 20 + index % 9 + index * ord(name) % 7 for name in detectors}
    return {"time": MONDAY + index * step, "values": values}


def test_late_readings_count_once_across_kills(tmp_path, mosquitto, daemons):
    config = write_daemon_config(tmp_path, mosquitto.start().url, interval="1h", patience="1h")
    daemon = daemons(config).wait_until_listening()
    client = mosquitto.create_client()
    step = 15 * MINUTE
    late_indices = range(122, 146)
    client.send(
        [build_message(index, step, "ABCDE"[index in late_indices :]) for index in range(162)]
    )
    daemon.wait_for_summary(intervals=40)
    late_messages = [build_message(index, step, "A") for index in late_indices]
    client.send(late_messages[::2])
    daemon.wait_for_summary(late=12)
    daemon.kill()
    daemon = daemons(config).wait_until_listening()
    client.send(late_messages)
    daemon.wait_for_summary(late=36)
    daemon.kill()
    run_cli("export", daemon.state, "--out", tmp_path / "out", "--filled")
    counts = [build_message(index, step)["values"]["A.count"] for index in range(160)]
    expected = [sum(counts[index : index + 4]) for index in range(0, 160, 4)]
    assert pl.read_csv(tmp_path / "out/filled.csv")["A.count"].to_list() == expected
    assert not pl.read_csv(tmp_path / "out/estimated.csv")["A.count"].sum()


def test_sigterm_aborts_a_long_computation_and_the_next_start_repeats_it(
    tmp_path, mosquitto, daemons
):
    (tmp_path / "sitecustomize.py").write_text(SLOW_SCORING)
    python_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    config = write_daemon_config(
        tmp_path, mosquitto.start().url, patience="1h", forecast={"ahead": ["1h"]}
    )
    daemon = daemons(config, env=os.environ | {"PYTHONPATH": python_path}).wait_until_listening()
    messages = [build_message(index, 15 * MINUTE) for index in (*range(150), *range(240, 300))]
    mosquitto.create_client().send(messages)
    daemon.wait_for_log("scoring slowly").stop()
    daemon.wait_for_log("Leaving unfinished work")
    daemons(config).wait_for_summary(intervals=299, used=5 * len(messages), duplicate=0, late=0)
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, messages[:-1])))
    run_cli("replay", tmp_path / "log.jsonl", "-c", config, "--out", tmp_path / "replayed")
    run_cli("export", daemon.state, "--out", tmp_path / "live")
    assert_same_results(read_virtual(tmp_path / "live"), read_virtual(tmp_path / "replayed"))
