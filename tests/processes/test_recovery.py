"""The daemon's state across warm starts, clock jumps and messages that crash it."""

import os
from datetime import datetime

import polars as pl
import pytest
from feeds import Feed
from support import (
    MONDAY,
    assert_same_results,
    read_events,
    read_summary,
    read_virtual,
    run_cli,
    wait_until,
    write_config,
    write_simulated_log,
)

from sensorpca.pca.basis import Basis
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.journal import Journal
from sensorpca.store.records.history import History
from sensorpca.store.records.retention import AreaProgress, RetentionSettings, prune_store
from sensorpca.util.durations import DAY, HOUR, MINUTE

# A sitecustomize module for the daemon, which reads the wall clock (ms) from $CLOCK_FILE.
FILE_CLOCK_PATCH = """
import os, pathlib, time
clock_file = pathlib.Path(os.environ["CLOCK_FILE"])
time.time = lambda: int(clock_file.read_text()) / 1000
"""

# A sitecustomize module that makes every decomposition fail while $FAILURE_FLAG_FILE exists.
MEMORY_ERROR_PATCH = """
import os
from sensorpca.pca.online import solver
solve = solver.Solver.solve
def solve_or_raise(*arguments):
    if os.path.exists(os.environ["FAILURE_FLAG_FILE"]):
        raise MemoryError
    return solve(*arguments)
solver.Solver.solve = solve_or_raise
"""


def write_recovery_config(directory, url, **overrides):
    defaults = {"interval": "15m", "state": "state", "http": False, "model": {"warm_up": "1d"}}
    return write_config(directory / "config.yaml", **defaults | {"mqtt": {"url": url}} | overrides)


@pytest.fixture
def replay_output(tmp_path):
    """Return a replay's output directory, with one open and one unconfirmed fault.

    B is silent. C reads zero in the last hour, whose baseline is too low to confirm a fault.
    """
    indices = range(3 * 96 + 40)
    table = {"time": [MONDAY + 15 * MINUTE * index for index in indices]}
    table |= {
        f"{name}.count": [90 + index % 96 + index * multiplier % 7 for index in indices]
        for multiplier, name in enumerate("ABCDE", 1)
    }
    table["C.count"] = [index * 3 % 7 // 3 + (index % 96 >= 40) * 130 for index in indices]
    table["B.count"][-60:] = [None] * 60
    table["C.count"][-4:] = [0] * 4
    pl.DataFrame(table).write_csv(tmp_path / "log.csv")
    run_cli("replay", tmp_path / "log.csv", "--set=model.warm_up=1d", "--out", tmp_path / "past")
    return tmp_path / "past"


def test_a_warm_start_survives_restarts_and_keeps_acknowledgements(
    tmp_path, mosquitto, daemons, replay_output
):
    run_cli("ack", replay_output, "detector", "--until", "2099-01-01", "--note", "loop cut")
    config = write_recovery_config(tmp_path, mosquitto.start().url)
    client = mosquitto.create_client()
    for index in range(3):
        daemon = daemons(config, "--warm-start", replay_output).wait_until_listening()
        values = {f"{name}.count": 100 for name in "ACDE"}
        client.send({"time": MONDAY + 30 * DAY + index // 2 * 15 * MINUTE, "values": values})
        daemon.wait_for_summary(read=4 * index + 4, intervals=index // 2)
        daemon.stop()
    assert "loop cut" in run_cli("status", daemon.state).stdout
    run_cli("export", daemon.state, "--out", tmp_path / "out")
    assert read_virtual(tmp_path / "out")["vd1"].count() == 1


def test_a_warm_start_shifts_fault_onset_timestamps(replay_output):
    start = MONDAY + 400 * DAY + 10 * HOUR
    feed = Feed("interval=15m", "model.warm_up=1d", now=start + DAY, warm_start=replay_output)
    for index in range(24):
        values = {f"{name}.count": (130 + index) * (name != "C") for name in "ACDE"}
        feed.send({"time": start + index * 15 * MINUTE, "values": values})
    (zero_event,) = (event for event in feed.get_events() if event.cause == "zero")
    assert zero_event.since == start - HOUR


@pytest.mark.parametrize(
    ("jump", "shifted_count"), [(35 * MINUTE, 1), (427 * MINUTE, 3), (500 * DAY, 200)]
)
def test_a_forward_and_backward_clock_jump_loses_no_readings_or_history(
    tmp_path, jump, shifted_count
):
    feed = Feed("interval=5m", "mqtt.subscribe=[{topic: 'loops/{detector}/{measure}'}]")
    with open_for_writing(tmp_path / FILE_NAME, "run") as database:
        history = History(database)
        interval_count = 300 + shifted_count + 50
        for index in range(interval_count):
            feed.shift_clock(jump * ((index == 300) - (index == 300 + shifted_count)))
            feed.wait_until(feed.now + 2 * MINUTE, 30_000)
            for name in "ABC":
                feed.send(index, topic=f"loops/{name}/level")
            feed.wait_until(feed.now + 3 * MINUTE, 30_000)
            while feed.outputs:
                if (
                    unstored := history.select_unstored("default", feed.outputs.pop(0))
                ) is not None:
                    history.add_output("default", unstored)
            if (reducer := feed.area.reducer).end_time:
                progress = {
                    "default": AreaProgress(reducer.end_time, reducer.interval_count * 5 * MINUTE)
                }
                prune_store(database, RetentionSettings(), progress, index, feed.listening_time)
        times = [
            time for record in history.iter_results("default") for time in record.times.tolist()
        ]
        levels = [
            level
            for record in history.iter_filled("default")
            for level in record.block.values[:, 0]
        ]
        events = [event for _, event in history.iter_events()]
    assert feed.readings["used"] == feed.readings["read"]
    assert times == list(range(MONDAY, MONDAY + (interval_count - 1) * 5 * MINUTE, 5 * MINUTE))
    assert levels[:300] == list(range(300)) and levels[-45:] == list(
        range(interval_count - 46, interval_count - 1)
    )
    assert levels[300:] == pytest.approx(range(300, interval_count - 1), abs=1)
    assert "clock" in {event.cause for event in events}
    assert "critical" not in {event.severity for event in events}
    assert max(event.time for event in events) <= feed.now


def test_a_daemon_corrects_timestamps_after_a_forward_and_backward_clock_jump(
    tmp_path, mosquitto, daemons
):
    def set_clock(time):
        (tmp_path / "next").write_text(str(time))
        (tmp_path / "next").replace(tmp_path / "clock")

    set_clock(MONDAY)
    (tmp_path / "sitecustomize.py").write_text(FILE_CLOCK_PATCH)
    mqtt = {"url": mosquitto.start().url, "subscribe": [{"topic": "loops/{detector}"}]}
    config = write_recovery_config(tmp_path, None, mqtt=mqtt)
    python_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": python_path, "CLOCK_FILE": str(tmp_path / "clock")}
    daemon = daemons(config, env=environment).wait_until_listening()
    client = mosquitto.create_client()
    starts = [MONDAY + index * 15 * MINUTE for index in range(12)]
    for index, start in enumerate(starts):
        for reading_index in range(2):  # both jumps fall between an interval's two readings
            sent_count = 2 * index + reading_index
            set_clock(start + (5 + reading_index) * MINUTE + 500 * DAY * (9 <= sent_count < 17))
            client.send(index, "loops/A")
            daemon.wait_for_summary(used=sent_count + 1)
    daemon.stop()
    run_cli("export", daemon.state, "--out", tmp_path / "out")
    times = read_virtual(tmp_path / "out")["time"].head(10)  # the last two may still be open
    assert [datetime.fromisoformat(text).timestamp() * 1000 for text in times] == starts[:10]
    assert {event["cause"] for event in read_events(tmp_path / "out")} == {"clock"}


def test_a_message_that_repeatedly_crashes_the_daemon_is_skipped(tmp_path, mosquitto, daemons):
    config = write_recovery_config(tmp_path, mosquitto.start().url)
    daemon = daemons(config).wait_until_listening()
    daemon.stop()
    small_payload = b'{"time": 1704672000, "detector": "A", "count": 1}'
    with open_for_writing(daemon.state / FILE_NAME, "run") as database:
        messages = [
            ("traffic/x", payload, False)
            for payload in (small_payload + b" " * (2 << 20), small_payload)
        ]
        database.put("tries", (Journal(database).append(2 * MONDAY, 0, messages), 2))
        database.commit()
    daemons(config).wait_for_log("Skipping a large message").wait_for_summary(
        used=1, invalid=1, duplicate=0
    )


def test_an_area_that_failed_catches_up_after_a_restart(tmp_path, mosquitto, daemons):
    (tmp_path / "sitecustomize.py").write_text(MEMORY_ERROR_PATCH)
    (flag_path := tmp_path / "failure-flag").touch()
    config = write_recovery_config(tmp_path, mosquitto.start().url)
    log_path = write_simulated_log(tmp_path, 3)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "FAILURE_FLAG_FILE": str(flag_path)}
    client = mosquitto.create_client("sensorpca/default/virtual")
    daemon = daemons(config, env=environment).wait_until_listening()
    run_cli("publish", log_path, "-c", config)
    run_cli("replay", log_path, "-c", config, "--out", tmp_path / "replayed")
    daemon.wait_for_summary(used=read_summary(tmp_path / "replayed")["readings"]["used"])
    assert "fails: MemoryError" in run_cli("status", daemon.state).stdout
    daemon.stop()
    flag_path.unlink()
    daemons(config, env=environment).wait_for_summary(intervals=287)
    run_cli("export", daemon.state, "--out", tmp_path / "live")
    assert_same_results(
        read_virtual(tmp_path / "live"), read_virtual(tmp_path / "replayed").head(287)
    )
    wait_until(lambda: len({row["time"] for row in client.get_records("")}) == 287)
    assert "fails" not in run_cli("status", daemon.state).stdout


def test_a_warm_start_drops_excluded_detectors(tmp_path, replay_output):
    start = MONDAY + 7 * DAY + 10 * HOUR
    feed = Feed(
        "interval=15m",
        "model.warm_up=1d",
        "detectors.exclude=B|C",
        now=start + 9 * DAY,
        warm_start=replay_output,
    )
    for index in range(48):
        values = {f"{name}.count": 130 + index + index % 3 for name in "ABCDE"}
        feed.send({"time": start + index * 15 * MINUTE, "values": values})
    assert (
        feed.get_observed_block().channels
        == feed.get_outputs(Basis)[0].channels
        == ("A.count", "D.count", "E.count")
    )
    assert not [
        event
        for event in feed.area.reducer.incident_tracker.open.values()
        if event.cause == "silent"
    ]
    assert "left out by the config" in feed.get_events("detector")[1].message
