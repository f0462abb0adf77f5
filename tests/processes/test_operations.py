import json
import re
import shutil
import urllib.error
import urllib.request
from typing import NamedTuple

import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import (
    CONFIGS,
    MONDAY,
    assert_same_results,
    build_vector_message,
    find_free_port,
    read_summary,
    read_virtual,
    run_cli,
    wait_until,
    write_daemon_config,
    write_simulated_log,
)

import sensorpca
from sensorpca.config.loading import load_config
from sensorpca.daemon.recovery import recover_pipeline
from sensorpca.store.database import open_for_reading
from sensorpca.store.health import check_health
from sensorpca.store.journal import JournalEntry
from sensorpca.stream.reducer import Reducer

INVALID_PAYLOADS = [
    b"{",
    b"\x00\xff\xfe",
    b"[" * 100_000,
    b"null",
    b" " * (17 << 20),
    b'{"time": 1704672000, "detector": "A", "count": NaN}',
    b'{"time": 1704672000, "detector": "A", "count": 1e308}',
    b'{"time": 1704672000, "detector": "A", "count": [1]}',
    b'{"time": 1704672000, "detector": "\\u001b[2J\\n", "count": 1}',
    b'{"time": 1704672000, "detector": "\\ud800", "count": 1}',
    b'{"time": 5, "detector": "A", "count": 1}',
    b'{"time": "2099-01-01T00:00:00Z", "detector": "A", "count": 1}',
]


class Response(NamedTuple):
    status: int
    body: str


def fetch_url(port, path, **headers):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return Response(reply.status, reply.read().decode())
    except urllib.error.HTTPError as error:
        return Response(error.code, error.read().decode())


def test_metrics_and_health(tmp_path, mosquitto, daemons):
    port = find_free_port()
    daemon = daemons(write_daemon_config(tmp_path, mosquitto.start().url, http=port, patience="1h"))
    daemon.wait_until_listening()
    wait_until(lambda: fetch_url(port, "/healthz") == (200, "ok\n"))
    run_cli("simulate", "--detectors", 4, "--days", 2.5, "-c", tmp_path / "config.yaml")
    summary = daemon.wait_for_summary(intervals=239)
    families = text_string_to_metric_families(fetch_url(port, "/metrics").body)
    samples = [sample for family in families for sample in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["sensorpca_readings_total", "used"] == summary["readings"]["used"]
    assert values["sensorpca_intervals_total", "default"] == 239
    run_cli("export", daemon.state, "--out", tmp_path)
    (day,) = pl.read_csv(tmp_path / "daily.csv").to_dicts()
    assert values["sensorpca_daily_explained", "default"] == day["explained"]
    assert values["sensorpca_daily_timestamp_seconds", "default"] == MONDAY / 1000 + 86_400
    latest = read_virtual(tmp_path)["vd1"][-1]
    assert values["sensorpca_virtual_detector", "default", "vd1"] == latest
    alert_metrics = re.findall(r"sensorpca_\w+", (CONFIGS / "deploy/alerts.yaml").read_text())
    assert set(alert_metrics) <= {sample.name for sample in samples}
    assert fetch_url(port, "/metrics", Host="elsewhere.example").status == 400

    mosquitto.stop_process()
    assert "Not listening" in wait_until(
        lambda: (response := fetch_url(port, "/healthz")).status == 503 and response.body
    )
    daemon.kill()
    with open_for_reading(daemon.state) as database:
        assert (
            "has not reported" in check_health(database, database.get("health")["time"] + 60_000)[0]
        )
    daemons(tmp_path / "config.yaml").wait_for_log(
        "waiting for it"
    )  # it could bind the HTTP port again


def test_invalid_payloads_are_counted_and_listed_and_survive_a_restart(
    tmp_path, mosquitto, daemons
):
    config = write_daemon_config(tmp_path, mosquitto.start().url, patience="1h")
    daemon = daemons(config).wait_until_listening()
    client = mosquitto.create_client()
    for payload in INVALID_PAYLOADS:
        client.send(payload)
    client.send(build_vector_message(0))
    daemon.wait_for_summary(invalid=len(INVALID_PAYLOADS), used=2, channels=2)
    stdout = run_cli("rejected", daemon.state).stdout
    assert "dated in the future" in stdout and "too large" in stdout and "\x1b" not in stdout
    daemon.kill()
    daemon = daemons(config).wait_until_listening()
    client.send(build_vector_message(1))
    daemon.wait_for_summary(invalid=len(INVALID_PAYLOADS), used=4, intervals=1)


def create_pipeline(tmp_path, *settings):
    defaults = ["interval=15m", "model.warm_up=1d", f"state={tmp_path}/none"]
    return recover_pipeline(load_config(None, [*defaults, *settings]), None)


def process_messages(pipeline, *messages):
    batch = [("traffic/x", json.dumps(message).encode(), False) for message in messages]
    return list(pipeline.process_entry(JournalEntry(1, 2 * MONDAY, 0, batch)))


def test_a_flood_of_detector_names_is_bounded_and_expires(tmp_path):
    reference = create_pipeline(tmp_path)
    flooded = create_pipeline(tmp_path)
    for index in range(300):
        message = build_vector_message(index, index % 7)
        flood_messages = [
            {**message, "values": {f"junk{index}-{value}.count": value}} for value in range(900)
        ]
        process_messages(reference, message)
        process_messages(flooded, message, *flood_messages * (5 <= index < 15))
        assert len(flooded.state.areas["default"].assembler.channel_index.detectors) <= 2002
    assert flooded.build_summary()["readings"]["invalid"] == 7000
    assert flooded.state.areas["default"].channels == ("A.count", "B.count")
    expected = reference.build_summary()["areas"]["default"]
    assert flooded.build_summary()["areas"]["default"] | {"channels": 2} == expected


def test_an_exception_in_one_area_does_not_affect_another(tmp_path, monkeypatch):
    pipeline = create_pipeline(tmp_path, "areas={a: {detectors: {include: A}}, b: {}}")
    original_reduce = Reducer.process_without_refresh
    monkeypatch.setattr(
        Reducer,
        "process_without_refresh",
        lambda reducer, block: (
            1 / 0 if "A.count" in block.channels else original_reduce(reducer, block)
        ),
    )
    assert {
        area for area, _ in process_messages(pipeline, *map(build_vector_message, range(5)))
    } == {"b"}
    assert "ZeroDivisionError" in pipeline.state.areas["a"].failure
    monkeypatch.undo()
    assert {area for area, _ in process_messages(pipeline, build_vector_message(5))} == {"a", "b"}
    assert pipeline.state.areas["a"].failure is None


def test_areas_can_run_in_separate_daemons(tmp_path, mosquitto, daemons):
    areas = {"a": {"detectors": {"include": "A"}}, "rest": {"interval": "30m"}}
    config = write_daemon_config(tmp_path, mosquitto.start().url, areas=areas)
    client = mosquitto.create_client("sensorpca/#")
    for name in areas:
        daemons(config, "--area", name).wait_until_listening()
    for index in range(4):
        client.send(build_vector_message(index))
    wait_until(lambda: [len(client.get_records(f"{name}/virtual")) for name in areas] == [4, 2])
    wait_until(lambda: client.get_records("rest/status")[-1]["readings"]["excluded"] == 4)
    assert json.loads(run_cli("status", tmp_path / "state/a", "--json").stdout)["areas"].keys() == {
        "a"
    }


def test_a_warm_start_equals_a_replay_of_the_whole_log(tmp_path, mosquitto, daemons):
    config = write_daemon_config(tmp_path, mosquitto.start().url)
    log = pl.read_csv(write_simulated_log(tmp_path))
    for name, (_, part) in zip(
        ("past", "live"),
        log.group_by(pl.col("time") >= "2024-01-11", maintain_order=True),
        strict=True,
    ):
        part.write_csv(tmp_path / f"{name}.csv")
    for name in ("log", "past"):
        run_cli("replay", tmp_path / f"{name}.csv", "-c", config, "--out", tmp_path / name)
    warm_start_option = f"--warm-start={tmp_path / 'past'}"
    result = run_cli(
        "run", "-c", config, "--set=interval=5m", warm_start_option, exit_code=2, cwd=tmp_path
    )
    assert "learned with interval 15m" in result.stderr
    daemon = daemons(config, warm_start_option).wait_until_listening()
    run_cli("publish", tmp_path / "live.csv", "-c", config)
    daemon.wait_for_summary(intervals=192)
    run_cli("export", daemon.state, "--out", tmp_path, "--journal")
    assert_same_results(read_virtual(tmp_path), read_virtual(tmp_path / "log").tail(192))

    shutil.rmtree(tmp_path / "past")
    live = sensorpca.similar(daemon.state, "2024-01-11", days=True)
    expected = sensorpca.similar(tmp_path / "log", "2024-01-11", days=True)
    assert {time.day for time, _ in live} == {9, 10, 12}
    assert dict(live) == pytest.approx(dict(expected), rel=0.1)

    run_cli("replay", tmp_path / "journal.jsonl", "-c", config, "--out", tmp_path / "again")
    assert read_summary(tmp_path / "again")["readings"] == read_summary(tmp_path)["readings"]


@pytest.mark.parametrize("days", [-400, 4000])
def test_a_warm_start_accepts_earlier_and_later_timestamps(tmp_path, days):
    settings = ["interval=15m", "model.warm_up=1d", f"state={tmp_path}/none"]
    log = tmp_path / "log.jsonl"
    log.write_text(
        "".join(json.dumps(build_vector_message(index, index % 7)) + "\n" for index in range(200))
    )
    run_cli(
        "replay", log, "--out", tmp_path / "past", *(f"--set={setting}" for setting in settings)
    )
    pipeline = recover_pipeline(load_config(None, settings), tmp_path / "past")
    process_messages(
        pipeline, *(build_vector_message(96 * days + index, index % 7) for index in range(100))
    )
    reducer = pipeline.state.areas["default"].reducer
    assert reducer.model.moments.effective_row_count > 250
    assert not [event for event in reducer.incident_tracker.open.values() if event.kind == "feed"]


def test_an_acknowledgement_applies_until_it_expires(tmp_path, mosquitto, daemons):
    config = write_daemon_config(tmp_path, mosquitto.start().url, patience="1h")
    client = mosquitto.create_client("sensorpca/default/events")
    daemon = daemons(config).wait_until_listening()
    for index in range(20):
        client.send(build_vector_message(index, -1))
    (opened,) = wait_until(lambda: client.get_records(""))
    assert (
        "no open incident"
        in run_cli("ack", daemon.state, "x1", "--until", "1d", exit_code=2).stderr
    )
    run_cli(
        "ack", daemon.state, opened["incident"], "--until", "2099-01-01", "--note", "card ordered"
    )
    assert "until 2099-01-01T00:00:00+00:00. card ordered" in run_cli("status", daemon.state).stdout
    for index in range(20, 130):
        client.send(build_vector_message(index, -1 if index > 110 else index))
    wait_until(
        lambda: (
            len([event for event in client.get_records("") if event["channels"] == ["A.count"]])
            == 3
        )
    )
    _, closed, reopened = (
        event for event in client.get_records("") if event["channels"] == ["A.count"]
    )
    assert ["acknowledged" in event for event in (opened, closed, reopened)] == [False, True, True]

    run_cli("ack", daemon.state, reopened["incident"], "--until", "1s")
    wait_until(lambda: client.get_records("")[-1]["state"] == "updated")
    assert "acknowledged" not in client.get_records("")[-1]


def test_a_daemon_starts_warm_from_a_fit(tmp_path, mosquitto, daemons):
    config = write_daemon_config(tmp_path, mosquitto.start().url)
    run_cli("fit", write_simulated_log(tmp_path), "-c", config, "--out", tmp_path / "fit")
    daemon = daemons(config, "--warm-start", tmp_path / "fit").wait_until_listening()
    run_cli("simulate", "--detectors", 14, "--days", 1, "--start", "2025-03-03", "-c", config)
    daemon.wait_for_summary(intervals=96)
    run_cli("export", daemon.state, "--out", tmp_path)
    rows = read_virtual(tmp_path)
    assert set(rows["status"]) == {"ok"} and rows["basis"].n_unique() == 2
    assert rows["explained"].median() > 0.6
