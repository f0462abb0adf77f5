"""Stores of every released format must open without loss. formats/record.py creates them."""

import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from feeds import Feed
from stored import (
    NEXT_INTERVAL_COUNT,
    OWNERS,
    SETTINGS,
    STORED_MESSAGE_COUNT,
    build_messages,
    describe_stored_shape,
    export_everything,
)
from support import assert_same_results, read_events, read_virtual, run_cli, write_config

from sensorpca.config.loading import load_config
from sensorpca.daemon import loop
from sensorpca.daemon.recovery import recover_pipeline
from sensorpca.store import migrations
from sensorpca.store.checkpoint import load_reducers
from sensorpca.store.database import FILE_NAME, FORMAT_VERSION, open_for_reading, open_for_writing
from sensorpca.stream.records import iter_records
from sensorpca.stream.results import Results
from sensorpca.util.errors import UserError

STORES = Path(__file__).parent / "formats"
VERSIONS = range(1, FORMAT_VERSION + 1)


def unpack_store(directory, version, owner):
    """Return the store's directory, and the outputs of the version that wrote it."""
    (state := directory / "state").mkdir()
    (state / FILE_NAME).write_bytes(
        gzip.decompress((STORES / f"{version}/{owner}.db.gz").read_bytes())
    )
    return state, json.loads(gzip.decompress((STORES / f"{version}/{owner}.json.gz").read_bytes()))


def read_format(state):
    with open_for_reading(state) as database:
        return database.format_version


def load_state_config(state):
    return load_config(write_config(state.parent / "config.yaml", **SETTINGS | {"state": state}))


def test_the_stored_shape_is_that_of_its_format():
    advice = "What is stored has changed: see 'Adding a stored field' in docs/development.md"
    assert describe_stored_shape() == (STORES / f"{FORMAT_VERSION}/shape.txt").read_text(), advice
    assert list(migrations.MIGRATIONS) == list(VERSIONS)[1:], advice


@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.slow
def test_history_incidents_and_acknowledgements_read_as_they_did(tmp_path, version, owner):
    state, expected = unpack_store(tmp_path, version, owner)
    before = (state / FILE_NAME).read_bytes()
    actual = export_everything(state, tmp_path / "out")
    assert actual["files"].items() >= expected["files"].items()
    assert actual["readings"] == expected["readings"]
    assert actual["areas"]["default"].items() >= expected["areas"]["default"].items()
    assert (state / FILE_NAME).read_bytes() == before


@pytest.mark.parametrize("owner", ["replay", "fit"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_warm_start_has_the_basis_count_limits_and_incidents(tmp_path, version, owner):
    state, expected = unpack_store(tmp_path, version, owner)
    settings = [f"{key}={json.dumps(value)}" for key, value in SETTINGS.items() if key != "state"]
    feed = Feed(*settings, now=2_000_000_000_000, warm_start=state)
    feed.send(*build_messages()[STORED_MESSAGE_COUNT - 1 :])
    rows = [
        row
        for part in feed.get_outputs(Results)
        for _, row in iter_records("default", part, "Europe/Prague")
    ]
    assert_same_results(pl.DataFrame(rows), pl.DataFrame(expected["next"]))
    incidents = [record["incident"] for record in expected["areas"]["default"]["incidents"]]
    assert list(feed.pipeline.pending_writes.acks) == incidents
    still_open = feed.pipeline.build_summary()["areas"]["default"]["incidents"]
    assert {record["incident"] for record in still_open} >= set(incidents)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_daemon_resumes_with_its_whole_state(tmp_path, mosquitto, daemons, version):
    state, expected = unpack_store(tmp_path, version, "run")
    config = write_config(tmp_path / "config.yaml", **SETTINGS, mqtt={"url": mosquitto.start().url})
    daemon, client = daemons(config).wait_until_listening(), mosquitto.create_client()
    for message in build_messages()[STORED_MESSAGE_COUNT:]:
        client.send(message)
    daemon.wait_for_summary(intervals=STORED_MESSAGE_COUNT - 1 + NEXT_INTERVAL_COUNT)
    daemon.stop()
    after = export_everything(state, tmp_path / "out")
    for name in ("virtual.csv", "filled.csv", "events.jsonl", "journal.jsonl"):
        assert after["files"][name].startswith(expected["files"][name])
    rows = read_virtual(tmp_path / "out").tail(NEXT_INTERVAL_COUNT).to_dicts()
    assert_same_results(pl.DataFrame(rows), pl.DataFrame(expected["next"]))
    (incident,) = after["areas"]["default"]["incidents"]
    (before,) = expected["areas"]["default"]["incidents"]
    # It may have become a warning since.
    for key in ("incident", "cause", "since", "channels", "acknowledged"):
        assert incident[key] == before[key]
    states = [e["state"] for e in read_events(tmp_path / "out") if e["kind"] == "detector"]
    assert [state for state in states if state != "updated"] == ["open"]
    assert read_format(state) == FORMAT_VERSION


def test_a_migration_that_is_interrupted_leaves_the_old_store(tmp_path, monkeypatch):
    state, expected = unpack_store(tmp_path, 1, "run")
    config, save = load_state_config(state), loop.save_checkpoint

    def save_and_die(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "save_checkpoint", save_and_die)
    pipeline = recover_pipeline(config, None)
    with pytest.raises(KeyboardInterrupt), open_for_writing(state / FILE_NAME, "run") as database:
        loop.MainLoop(config, database, pipeline)
    assert read_format(state) == 1
    assert recover_pipeline(config, None).build_summary()["readings"] == expected["readings"]


def test_a_field_that_no_migration_has_handled_is_refused(tmp_path, monkeypatch):
    def rename(checkpoint):
        monitor = checkpoint.reducers["default"]["monitor"]
        monitor["former_limit"] = monitor.pop("spe_limit")

    state, _ = unpack_store(tmp_path, 1, "run")
    monkeypatch.setitem(migrations.MIGRATIONS, FORMAT_VERSION + 1, rename)
    with pytest.raises(UserError, match=r"unknown field .*monitor\.former_limit"):
        recover_pipeline(load_state_config(state), None)


def load_migrated_faults(tmp_path, monkeypatch, migrate):
    """Load the fault tests of a store whose last migration applies `migrate` to them."""
    state, _ = unpack_store(tmp_path, 1, "run")
    monkeypatch.setitem(
        migrations.MIGRATIONS,
        FORMAT_VERSION + 1,
        lambda stored: migrate(stored, stored.reducers["default"]["monitor"]["faults"]["cusum"]),
    )
    with open_for_reading(state) as database:
        return load_reducers(database)["default"].monitor.faults.cusum


def test_a_migration_can_change_an_array(tmp_path, monkeypatch):
    def migrate(stored, faults):
        stored.map_array(faults, "reported_hours", lambda hours: hours * 0 + np.arange(4))

    assert load_migrated_faults(tmp_path, monkeypatch, migrate).reported_hours.tolist() == [
        0,
        1,
        2,
        3,
    ]


def test_a_new_array_starts_for_every_channel(tmp_path, monkeypatch):
    faults = load_migrated_faults(
        tmp_path, monkeypatch, lambda _, faults: faults.pop("steady_level")
    )
    np.testing.assert_array_equal(faults.steady_level, np.full(4, np.nan))


def test_an_array_of_the_wrong_shape_is_refused(tmp_path, monkeypatch):
    def migrate(stored, faults):
        stored.map_array(faults, "evidence", lambda evidence: evidence[1:])

    with pytest.raises(UserError, match="evidence has the shape"):
        load_migrated_faults(tmp_path, monkeypatch, migrate)


def test_a_newer_store_is_refused_by_name(tmp_path):
    state, _ = unpack_store(tmp_path, 1, "run")
    with closing(sqlite3.connect(state / FILE_NAME)) as connection:
        connection.execute("PRAGMA user_version = 99")
    assert "a newer sensorpca, in format 99" in run_cli("status", state, exit_code=2).stderr


def test_stored_fault_state_survives_a_new_cause(tmp_path, monkeypatch):
    """The store is given the rows of a version that lacked `silent`."""

    def remove_first_cause(checkpoint):
        faults = checkpoint.reducers["default"]["monitor"]["faults"]
        for part in (faults["cusum"], faults["states"]):
            part["cause_names"] = part["cause_names"][1:]
        for field in ("evidence", "onset", "active_hours"):
            checkpoint.map_array(faults["cusum"], field, lambda rows: rows[1:])
        checkpoint.map_array(faults["states"], "cause", lambda causes: causes - (causes > 0))

    state, _ = unpack_store(tmp_path, 3, "run")
    with open_for_reading(state) as database:
        expected = load_reducers(database)["default"].monitor.faults
        monkeypatch.setitem(migrations.MIGRATIONS, FORMAT_VERSION + 1, remove_first_cause)
        actual = load_reducers(database)["default"].monitor.faults
    assert expected.states.cause.max() > 0
    np.testing.assert_array_equal(actual.states.cause, expected.states.cause)
    np.testing.assert_array_equal(actual.cusum.evidence, expected.cusum.evidence)
