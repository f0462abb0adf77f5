import json
import os
import subprocess
import sys
import time

import polars as pl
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
    write_simulated_log,
)

from sensorpca.mqtt.embedded import run_embedded_broker
from sensorpca.store.database import open_for_reading
from sensorpca.store.register import load_register


def assert_export_equals_replay(directory):
    run_cli("export", directory / "state", "--out", directory / "live", "--filled")
    assert_same_results(read_virtual(directory / "live"), read_virtual(directory / "replayed"))
    assert read_events(directory / "live") == read_events(directory / "replayed")
    for file in ("filled.csv", "daily.csv"):
        live, replayed = (
            read_numeric_columns(directory / name / file) for name in ("live", "replayed")
        )
        assert live == pytest.approx(replayed, rel=1e-9, abs=1e-9, nan_ok=True)


def read_numeric_columns(path):
    table = pl.read_csv(path, infer_schema_length=None)
    return table.drop("time", "date", "area", strict=False).cast(float).to_numpy()


@pytest.mark.parametrize(("protocol", "step"), [("5", "15m"), ("3.1.1", "5m")])
def test_publishing_a_log_equals_replaying_it(tmp_path, mosquitto, daemons, protocol, step):
    url = mosquitto.start().url
    config = write_daemon_config(tmp_path, url, {"protocol": protocol}, forecast={"ahead": ["30m"]})
    log_path = write_simulated_log(tmp_path, step=step)
    run_cli("replay", log_path, "-c", config, "--out", tmp_path / "replayed", "--filled")
    subscriber = mosquitto.create_client("sensorpca/#")
    daemon = daemons(config).wait_until_listening()
    run_cli("publish", log_path, "-c", config)
    summary = daemon.wait_for_summary(intervals=480)
    assert summary["readings"] == read_summary(tmp_path / "replayed")["readings"]
    assert_export_equals_replay(tmp_path)

    wait_until(lambda: len(subscriber.get_records("default/virtual")) == 480)
    published = pl.DataFrame(subscriber.get_records("default/virtual"), infer_schema_length=None)
    assert_same_results(published, read_virtual(tmp_path / "live"))
    assert "is running" in run_cli("status", daemon.state).stdout
    daemon.stop()
    assert subscriber.get_records("default/events") == read_events(tmp_path / "live")
    forecasts = pl.read_csv(tmp_path / "replayed/forecast.csv")
    for name in "vd1", "J001_N1.count":
        live = [
            (record | record["values"])[name]
            for record in subscriber.get_records("default/forecast")
        ]
        assert live == pytest.approx(forecasts[name].to_list(), rel=1e-5)
    daily_records = subscriber.get_records("default/daily")
    assert daily_records == pl.read_csv(tmp_path / "live/daily.csv").to_dicts()
    assert [day["date"] for day in daily_records] == [f"2024-01-{day:02}" for day in range(9, 13)]
    late_subscriber = mosquitto.create_client("sensorpca/#")
    (basis,) = wait_until(lambda: late_subscriber.get_records("default/basis"))
    assert basis["vd1"] == pl.read_csv(tmp_path / "live/loadings.csv")["vd1"].to_list()
    assert wait_until(lambda: late_subscriber.get_records("/status"))[0]["online"] is False


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_results_after_a_restart_equal_the_replay(tmp_path, mosquitto, daemons, stop_method):
    config = write_daemon_config(tmp_path, mosquitto.start().url, patience="1h")
    log = pl.read_csv(write_simulated_log(tmp_path))
    run_cli(
        "replay", tmp_path / "log.csv", "-c", config, "--out", tmp_path / "replayed", "--filled"
    )
    log.head(4000).write_csv(tmp_path / "first.csv")  # ends inside an interval
    log.tail(-4000).write_csv(tmp_path / "second.csv")
    daemon = daemons(config).wait_until_listening()
    run_cli("publish", tmp_path / "first.csv", "-c", config)
    daemon.wait_for_summary(used=log.head(4000)[:, 2:].count().sum_horizontal().item())
    getattr(daemon, stop_method)()
    run_cli("publish", tmp_path / "second.csv", "-c", config)
    daemons(write_daemon_config(tmp_path, mosquitto.url)).wait_for_summary(intervals=480)
    assert_export_equals_replay(tmp_path)


def test_every_reading_is_counted_by_outcome(tmp_path, mosquitto, daemons):
    publisher = mosquitto.start().create_client()
    publisher.send(build_vector_message(0), retain=True).wait_for_publish()
    overrides = {"detectors": {"exclude": "^X"}, "patience": "1h"}
    config = write_daemon_config(
        tmp_path, mosquitto.url, {"subscribe": [{"topic": "#"}]}, **overrides
    )
    daemon = daemons(config).wait_until_listening()
    for message in [
        build_vector_message(0),
        build_vector_message(0),
        build_vector_message(1),
        build_vector_message(2),
        build_vector_message(0),
        build_vector_message(3, "n/a?"),
    ]:
        publisher.send(message)
    publisher.send({"time": "2024-01-08T01:00:00Z", "detector": "X1", "count": 3})
    publisher.send(build_vector_message(10**6))
    publisher.send(b"\xff{")
    daemon.wait_for_summary(read=18, used=7, duplicate=2, late=2, invalid=4, excluded=3)


def test_a_silent_live_feed_gets_blind_intervals(tmp_path, mosquitto, daemons):
    config = write_daemon_config(
        tmp_path, mosquitto.start().url, interval="1s", wait_for_late="500ms"
    )
    client = mosquitto.create_client("sensorpca/default/virtual")
    daemons(config).wait_until_listening()
    client.send({"time": int(time.time()) - 1, "detector": "A", "count": 1})
    wait_until(lambda: len(client.messages) >= 3)
    assert [row["status"] for row in client.get_records("")[:3]] == ["warming", "blind", "blind"]


def test_the_daemon_waits_for_the_broker_and_sets_a_last_will(tmp_path, mosquitto, daemons):
    daemon = daemons(write_daemon_config(tmp_path, mosquitto.url)).wait_for_log(
        "Connection refused; waiting"
    )
    client = mosquitto.start().create_client("sensorpca/status")
    wait_until(lambda: client.messages)
    daemon.kill()
    wait_until(lambda: client.get_records("")[-1] == {"online": False})
    assert json.loads(run_cli("status", daemon.state, "--json").stdout)["running"] is False


def test_the_state_rejects_a_second_daemon_another_interval_and_a_replay(
    tmp_path, mosquitto, daemons
):
    config = write_daemon_config(tmp_path, mosquitto.start().url)
    daemon = daemons(config).wait_until_listening()
    assert "already running" in run_cli("run", "-c", config, exit_code=2, cwd=tmp_path).stderr
    daemon.stop()
    result = run_cli("run", "-c", config, "--set", "interval=5m", exit_code=2, cwd=tmp_path)
    assert "learned with interval 15m" in result.stderr
    result = run_cli("replay", write_simulated_log(tmp_path, 1), "--out", daemon.state, exit_code=2)
    assert "is a daemon's state" in result.stderr


def test_the_protocol_falls_back_on_a_broker_without_mqtt_5(tmp_path, daemons):
    with run_embedded_broker() as url:
        config = write_daemon_config(tmp_path, url)
        daemon = daemons(config).wait_until_listening()
        run_cli("simulate", "--detectors", 3, "--days", 1, "-c", config)
        daemon.wait_for_summary(intervals=96, late=0)
        daemon.stop()


def test_the_demo_prints_results_and_retains_its_state(tmp_path):
    command = [sys.executable, "-m", "sensorpca", "demo", "--duration", "3m"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as demo:
        stdout = ""
        is_stopping = False
        for line in demo.stdout:
            stdout += line
            if "  forecast vd1" in line and not is_stopping:
                is_stopping = True
                demo.terminate()
    assert demo.returncode == 0 and "  ok       vd1" in stdout and is_stopping
    (state,) = tmp_path.glob("sensorpca-demo-*")
    assert f"State: {state}" in stdout and "The demo has ended" in stdout
    with open_for_reading(state) as database:
        assert load_register(database, "default").get_group("J001_N1") == "Elm Avenue / Mill Street"
