"""The problems in a daemon's health record, filtered by area."""

import pytest

from sensorpca.config.loading import load_config
from sensorpca.daemon.loop import MainLoop
from sensorpca.daemon.recovery import recover_pipeline
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.health import Problem, check_health, load_problems

DISCONNECTED = "Not listening: connecting to the broker."
AREA_FAILURE = "The area north fails: MemoryError."


@pytest.fixture
def database(tmp_path):
    with open_for_writing(tmp_path / FILE_NAME, "run") as database:
        yield database


def test_daemon_stores_area_with_each_problem(database, tmp_path):
    areas = "areas={north: {detectors: {include: ^N}}, south: {detectors: {include: ^S}}}"
    config = load_config(None, [f"state={tmp_path / 'absent'}", "interval=5m", areas])
    pipeline = recover_pipeline(config, None)
    pipeline.state.areas["north"].failure = "MemoryError"
    MainLoop(config, database, pipeline)  # writes the health record, and does not connect
    assert load_problems(database) == [Problem(DISCONNECTED), Problem(AREA_FAILURE, "north")]


def test_area_filter_ignores_problem_text(database):
    stored = [Problem("Reworded.", "north"), Problem(AREA_FAILURE)]
    feeds = {"north": [0, 0, True], "south": [0, 0, True]}
    database.put("health", {"time": 0, "problems": stored, "feeds": feeds})
    assert (
        check_health(database, 0)
        == check_health(database, 0, "north")
        == ["Reworded.", AREA_FAILURE]
    )
    assert check_health(database, 0, "south") == [AREA_FAILURE]


def test_plain_strings_of_version_0_2_0_are_filtered_by_area(database):
    stored = [DISCONNECTED, AREA_FAILURE]
    feeds = {"nor": [0, 0, True], "north": [0, 0, True]}
    database.put("health", {"time": 0, "problems": stored, "feeds": feeds})
    assert check_health(database, 0) == check_health(database, 0, "north") == stored
    assert check_health(database, 0, "nor") == [DISCONNECTED]
