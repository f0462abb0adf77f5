"""Reading a state directory without write permission."""

import gzip
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from sensorpca.store.database import FILE_NAME, open_for_reading, open_for_writing
from sensorpca.store.files.output_directory import backup_store
from sensorpca.store.lock import is_locked, lock_directory
from sensorpca.store.records.history import History
from sensorpca.util.errors import UserError

NOBODY_UID = 65534
WRITER_SCRIPT = """
import os, sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.execute("REPLACE INTO meta VALUES ('mark', '7')")
connection.commit()
os._exit(0) if sys.argv[2] == "killed" else connection.close()
"""


@pytest.fixture
def state_directory():
    """A state directory of format 1, under a parent that every user can access."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        (directory := Path(name) / "state").mkdir()
        fixture_path = Path(__file__).parent / "formats/1/run.db.gz"
        (directory / FILE_NAME).write_bytes(gzip.decompress(fixture_path.read_bytes()))
        yield directory


@contextmanager
def drop_privileges(directory, mode=0o555):
    for path in directory.iterdir():
        path.chmod(0o444)
    directory.chmod(mode)
    if is_root := os.getuid() == 0:
        os.setresuid(NOBODY_UID, NOBODY_UID, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
        directory.chmod(0o755)


@pytest.mark.parametrize("mode", [0o555, 0o777])
@pytest.mark.parametrize("scenario", ["stopped", "killed", "killed and copied", "backup"])
def test_store_is_read_completely_and_not_modified(state_directory, scenario, mode):
    subprocess.run(
        [sys.executable, "-c", WRITER_SCRIPT, state_directory / FILE_NAME, scenario.split()[0]],
        check=True,
    )
    if scenario == "killed and copied":
        (state_directory / f"{FILE_NAME}-shm").unlink()
    if scenario == "backup":
        backup_store(state_directory, state_directory := state_directory.with_name("backup"))
    before = {path: path.read_bytes() for path in state_directory.iterdir()}
    with drop_privileges(state_directory, mode):
        backup_store(state_directory, copy := state_directory.with_name("copy"))
        for directory in (state_directory, copy):
            with open_for_reading(directory) as database:
                assert database.get("mark") == 7
                assert database.get("summary")["areas"]["default"]["intervals"] == 259
                assert History(database).load_daily("default") == []  # a table that it lacks
    assert {path: path.read_bytes() for path in state_directory.iterdir()} == before


def test_modification_during_an_unlocked_read_is_detected(state_directory):
    with pytest.raises(UserError, match="try again"), ExitStack() as exit_stack:
        with drop_privileges(state_directory):
            exit_stack.enter_context(open_for_reading(state_directory))
        (state_directory / FILE_NAME).chmod(0o644)
        with open_for_writing(state_directory / FILE_NAME, None) as database:
            assert database.execute("PRAGMA fullfsync").fetchone() == (1,)
            database.put("mark", 8)
            database.commit()


def test_lock_is_detected_without_write_permission(state_directory):
    with lock_directory(state_directory):
        assert is_locked(state_directory)
        with drop_privileges(state_directory):
            assert is_locked(state_directory)
    with drop_privileges(state_directory):
        assert is_locked(state_directory) is False
