"""Repeated exports to one directory, compared with one export of the unpruned history."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support import MONDAY

from sensorpca.monitor.drift.daily import Daily
from sensorpca.monitor.incidents import Event
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Block
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.files.manifest import compute_checksum, get_manifest_path
from sensorpca.store.files.output_directory import export_store, rewrite_output_directory
from sensorpca.store.journal import Journal
from sensorpca.store.records.history import History
from sensorpca.stream.results import FIGURES, Filled, Forecast, Results
from sensorpca.util.durations import DAY, HOUR
from sensorpca.util.errors import UserError
from sensorpca.util.timestamps import TimeShift

HISTORY_FILES = ["virtual.csv", "daily.csv", "events.jsonl", "journal.jsonl"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def open_state(name, areas=("default",), timezone="Europe/Berlin"):
    with open_for_writing(Path(name, FILE_NAME), "run") as database:
        database.put("client_id", database.get("client_id", name))
        database.put("summary", {"areas": {area: {} for area in areas}})
        database.put("timezone", timezone)
        yield database
        database.commit()


def add_day(name, day, channels=("A", "B"), components=1, areas=("default",), seed=0):
    start = MONDAY + day * DAY
    rng = np.random.default_rng([day, seed])
    times = start + np.arange(4) * HOUR
    ones = np.ones(len(channels))
    loadings = np.eye(len(channels), components)
    eigenvalues = np.ones(components)
    values = rng.random((4, len(channels)))
    figures = rng.random((4, len(FIGURES)))
    virtual = rng.random((4, components))
    outputs = [
        Basis(
            day + 1, start, channels, ones, ones, loadings, eigenvalues, np.eye(components), ones
        ),
        Results(times, np.ones(4, int), day + 1, figures, virtual),
        Filled(Block(times, channels, values), values > 0.5),
        Forecast(
            times=times,
            ahead=np.array([HOUR, 2 * DAY]),
            basis=day + 1,
            channels=channels,
            virtual=rng.random((4, 2, 3, components)),
            values=rng.random((4, 2, 3, len(channels))),
        ),
        Daily(start=start, explained=rng.random(), expected=0.9, components=1, coverage=1.0),
        Event(incident=f"i{day}", kind="feed", cause="silent", since=start, time=start),
    ]
    with open_state(name, areas) as database:
        for area in areas:
            for output in outputs:
                History(database).add_output(area, output)
        Journal(database).append(start, 0, [("topic", b"repeated", False)] * 2)


def prune_before(name, day, areas=("default",)):
    columns = {"events": "time", "journal": "arrival", "bases": "since"}
    with open_state(name, areas) as database:
        for table in (*columns, "results", "filled", "forecasts", "daily"):
            statement = f"DELETE FROM {table} WHERE {columns.get(table, 'start')} < ?"
            database.execute(statement, (MONDAY + day * DAY,))


def export_state(name, directory="archive"):
    export_store(Path(name), Path(directory), filled=True, journal=True)
    return read_files(directory)


def read_files(directory):
    return {path.name: path.read_text() for path in Path(directory).glob("*.*")}


def select_history(files):
    prefixes = (*HISTORY_FILES, "filled", "estimated", "forecast")
    return {name: text for name, text in files.items() if name.startswith(prefixes)}


def downgrade_manifests():
    """Rewrite the manifests in the format of version 0.2.0."""
    for path in Path("archive").glob(".*.sensorpca"):
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps({"kind": manifest["kind"], "sha256": manifest["sha256"]}))


def assert_export_rejected(name, pattern):
    before = read_files("archive")
    with pytest.raises(UserError, match=pattern):
        export_state(name)
    assert read_files("archive") == before


@pytest.mark.parametrize("areas", [("default",), ("west", "east")])
@pytest.mark.parametrize(
    ("retained_day_count", "has_legacy_manifests"), [(1, False), (2, False), (2, True)]
)
def test_incremental_exports_equal_one_full_export(areas, retained_day_count, has_legacy_manifests):
    layouts = [(("A", "B"), 1), (("A", "B", 'x,"y'), 3), (("B", "C"), 2), (("C", "D"), 1)]
    for day, (channels, components) in enumerate([*layouts, layouts[-1]]):
        for name in ("pruned", "complete"):
            add_day(name, day, channels, components, areas)
        prune_before("pruned", day + 1 - retained_day_count, areas)
        archive = export_state("pruned")
        if has_legacy_manifests:
            downgrade_manifests()
    assert select_history(archive) == select_history(export_state("complete", "expected"))
    assert select_history(export_state("pruned")) == select_history(archive)
    assert set(pl.read_csv("archive/loadings.csv")["basis"]) == {5}
    superseded_numbers = [
        pl.read_csv(path)["basis"][0] for path in Path("archive/earlier").glob("*.csv")
    ]
    assert sorted(superseded_numbers) == [1, 2, 3, 4]


def test_a_corrected_value_replaces_the_archived_one():
    for day in (0, 1):
        add_day("state", day)
    export_state("state")
    times = MONDAY + DAY + np.arange(4) * HOUR
    with open_state("state", timezone="Asia/Tokyo") as database:
        database.execute("DELETE FROM filled")
        block = Block(times, ("A", "B"), np.full((4, 2), 1131.0))
        History(database).add_output("default", Filled(block, np.zeros((4, 2), bool)))
    export_state("state")
    assert (pl.read_csv("archive/filled.csv")["A"] == 1131).to_list() == [False] * 4 + [True] * 4
    assert pl.read_csv("archive/estimated.csv")["A"][4:].sum() == 0
    assert pl.read_csv("archive/virtual.csv").height == 8


def test_time_shifted_rows_are_not_duplicated():
    for day in (0, 1, 30):
        add_day("state", day)
    export_state("state")
    with open_state("state") as database:
        History(database).add_output("default", TimeShift(MONDAY + 30 * DAY, -28 * DAY))
        since = MONDAY + 2 * DAY
        event = Event(incident="clock", kind="feed", cause="clock", since=since, time=since + DAY)
        History(database).add_output("default", event)
    assert select_history(export_state("state")) == select_history(export_state("state", "new"))


def test_a_removed_area_keeps_its_rows():
    add_day("state", 0)
    before = export_state("state")
    add_day("state", 1, areas=("a", "b"))
    assert export_state("state")["filled.csv"] == before["filled.csv"]
    assert pl.read_csv("archive/virtual.csv")["area"].to_list() == [*"aaaabbbb", *["default"] * 4]
    add_day("state", 2, areas=("a",))
    assert_export_rejected("state", "filled.csv was exported from another state or area")


@pytest.mark.parametrize("day", [0, 5])
def test_export_from_another_source_is_rejected(day):
    add_day("state", 0)
    add_day("other", day, seed=1)
    export_state("state")
    assert_export_rejected("other", "another state")
    downgrade_manifests()
    assert_export_rejected("other", "cannot be merged")


def test_stale_or_diverged_backup_is_rejected():
    add_day("state", 0)
    shutil.copytree("state", "backup")
    add_day("state", 1)
    export_state("state")
    assert_export_rejected("backup", "newer than it")
    add_day("backup", 1, seed=1)
    assert_export_rejected("backup", "differ from this store's")


@pytest.mark.parametrize("owner", ["replay", "fit"])
@pytest.mark.parametrize("has_legacy_manifests", [False, True])
@pytest.mark.parametrize("has_store", [False, True])
def test_replay_and_fit_do_not_overwrite_an_archive(owner, has_legacy_manifests, has_store):
    add_day("state", 0)
    export_state("state")
    if has_legacy_manifests:
        downgrade_manifests()
    if has_store:
        with open_for_writing(Path("archive", FILE_NAME), owner) as database:
            database.put("summary", {"areas": {"default": {"intervals": 1}}})
            database.commit()
    with (
        pytest.raises(UserError, match="only copy"),
        rewrite_output_directory(Path("archive"), owner, [], 0, []),
    ):
        pass


def test_duplicate_headings_of_an_old_export_are_repaired():
    for day in (0, 1):
        add_day("state", day, channels=("ahead", "time", "vd1"))
    expected = export_state("state")
    assert expected["forecast.csv"].startswith("time,ahead,vd1,'ahead,'time,'vd1\n")
    assert expected["filled.csv"].startswith("time,ahead,'time,vd1\n")
    for name in ("filled.csv", "forecast.csv"):
        path = Path("archive", name)
        path.write_text(expected[name].replace("'", ""))
        get_manifest_path(path).write_text(
            json.dumps({"kind": "a result", "sha256": [compute_checksum(path)]})
        )
    prune_before("state", 1)
    assert select_history(export_state("state")) == select_history(expected)
