import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
from support import MONDAY, generate_low_rank, read_summary, run_cli, wait_until
from typer.testing import CliRunner

from sensorpca.cli import app
from sensorpca.store.files import output_types
from sensorpca.store.files.atomic_write import write_atomically
from sensorpca.store.files.manifest import get_manifest_path
from sensorpca.util.errors import UserError

REPLAY = "replay log.csv --set model.warm_up=2d"
SIMULATE = "simulate --detectors 4 --days 1 --faults 1"
# Each command, with a file that it writes.
WRITERS = [
    (f"{REPLAY} --filled --out new", "new/filled.csv"),
    (f"{REPLAY} --out new", "new/events.jsonl"),
    ("fit log.csv --out new", "new/channels.csv"),
    ("export out --filled --out new", "new/filled.csv"),
    ("export out --journal --out new", "new/journal.jsonl"),
    ("regress log.csv --target D0.count --out a.csv", "a.csv"),
    ("select log.csv --out a.csv", "a.csv"),
    ("restore out --out a.csv", "a.csv"),
    ("inspect log.csv --write-config a.yaml", "a.yaml"),
    (f"{SIMULATE} --out a.csv --truth t.jsonl", "t.jsonl"),
    *(
        (f"{SIMULATE} --out a.{extension}", f"a.{extension}")
        for extension in ("csv", "jsonl.gz", "parquet")
    ),
]


def run_command(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def read_file_tree(directory="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def assert_rejected(command, pattern):
    before = read_file_tree()
    with pytest.raises(UserError, match=pattern):
        run_command(command)
    assert read_file_tree() == before


def write_log(path, seed=0, start=MONDAY):
    """Write a log in exactly the format of filled.csv."""
    times = pd.to_datetime(start + pd.RangeIndex(96) * 3_600_000, unit="ms", utc=True)
    index = times.map(pd.Timestamp.isoformat).rename("time")
    Path(path).parent.mkdir(exist_ok=True)
    pd.DataFrame(
        generate_low_rank(96, 8, seed=seed), index, [f"D{n}.count" for n in range(8)]
    ).to_csv(path)


@pytest.fixture(scope="module")
def replay_directory(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("replayed")):
        write_log("log.csv")
        run_command(f"{REPLAY} --filled --out out")
    return directory


@pytest.fixture(autouse=True)
def working_directory(replay_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(replay_directory, tmp_path / "work"))


@pytest.mark.parametrize(("command", "name"), WRITERS)
def test_only_unmodified_outputs_with_a_manifest_are_replaced(command, name):
    write_log(name, seed=1)
    assert_rejected(command, f"{name} would be overwritten.*move or delete")
    Path(name).unlink()
    run_command(command)
    initial_paths = read_file_tree().keys()
    run_command(command)
    assert read_file_tree().keys() <= initial_paths
    content = Path(name).read_bytes()
    Path(name).write_bytes(content + b"a remark\n")
    assert_rejected(command, "has changed")
    Path(name).write_bytes(content or b"{}\n")
    get_manifest_path(Path(name)).unlink()
    assert_rejected(command, "with a sidecar file")


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_input_is_protected_through_links(link):
    link(Path("other.csv"), "out/filled.csv")
    assert_rejected("replay other.csv --out out", "the input other.csv")
    assert_rejected("replay other.csv --filled --out out", "the input other.csv")
    assert_rejected("replay out/filled* --filled --out out", "an input")
    link(Path("store.csv"), "out/sensorpca.db")
    assert_rejected("restore out --out store.csv", "the input out/sensorpca.db")
    run_command("inspect log.csv --write-config c.yaml")
    assert_rejected("inspect log.csv -c c.yaml --write-config c.yaml", "an input")


def test_a_report_replaces_only_a_report():
    run_command(f"{SIMULATE} --out made.csv")
    assert_rejected("report out -o made.csv", "not a report")
    assert_rejected("select log.csv --out out/virtual.csv", "not a listing")
    assert_rejected(f"{SIMULATE} --out x.jsonl --truth x.jsonl", "two outputs")
    run_command("report out -o r.html")
    assert "Wrote" in run_command("report out -o r.html").output


def test_user_log_with_simulator_columns_is_not_overwritten():
    run_command(f"{SIMULATE} --out made.csv")
    Path("real.csv").write_text(Path("made.csv").read_text().replace("J001_N2", "K17"))
    assert_rejected(f"{SIMULATE} --out real.csv", "not a simulated log")


def test_copied_output_directory_is_updated_except_for_user_files():
    shutil.copytree("out", "copy")
    write_log("copy/filled.csv", seed=1)
    user_content = Path("copy/filled.csv").read_bytes()
    run_command("fit log.csv --out copy")
    assert Path("copy/filled.csv").read_bytes() == user_content
    assert not Path("copy/estimated.csv").exists()


@pytest.mark.parametrize("command", ["replay . --filled --out .", "fit **/*.csv --out sub"])
def test_outputs_in_a_log_directory_are_skipped(command):
    run_command(command)
    assert "results of sensorpca" in run_command(command).stderr
    assert read_summary(Path(command.split()[-1]))["readings"]["read"] == 96 * 8
    assert_rejected("replay out --out new", "name the file itself")


def test_backup_never_overwrites():
    Path("safe").mkdir()
    Path("safe/sensorpca.db.draft").write_text("mine")
    run_command("backup out --out safe")
    assert Path("safe/sensorpca.db.draft").read_text() == "mine"
    assert run_command("status safe --json").output == run_command("status out --json").output
    assert_rejected("backup out --out safe", "exists already")


def test_symlinks_and_permissions_are_preserved():
    Path("link.csv").symlink_to("target.csv")
    run_command("select log.csv --out link.csv")
    assert Path("target.csv").stat().st_mode == Path("log.csv").stat().st_mode
    Path("target.csv").chmod(0o640)
    run_command("select log.csv --count 1 --out link.csv")
    assert Path("link.csv").is_symlink()
    assert Path("target.csv").stat().st_mode & 0o777 == 0o640
    assert pd.read_csv("target.csv")["rank"].count() == 1


def test_stdout_receives_only_the_table():
    run_command("restore out --out a.csv")
    assert run_cli("restore", "out", "--out", "/dev/stdout").stdout == Path("a.csv").read_text()
    with Path("mine.txt").open("a") as file:
        print("mine", file=file, flush=True)
        run_command(f"restore out --out /dev/fd/{file.fileno()}")
    assert Path("mine.txt").read_text() == "mine\n" + Path("a.csv").read_text()


def test_file_created_during_the_run_is_not_overwritten():
    path = Path("a.csv")
    with (
        pytest.raises(UserError, match="overwritten"),
        write_atomically({path: output_types.LISTING}) as outputs,
    ):
        outputs.open_file(path).close()
        path.write_text("mine")
    assert path.read_text() == "mine"


def test_signal_is_deferred_until_all_files_are_renamed(monkeypatch):
    def replace_and_interrupt(source, target):
        os.replace(source, target)  # noqa: PTH105
        if Path(target).parent.name == "out":  # not when the temporary store is created
            signal.raise_signal(signal.SIGINT)

    write_log("log.csv", seed=2)
    run_command(f"{REPLAY} --out other")
    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    assert run_command(f"{REPLAY} --out out").exit_code == 130
    for name in ("virtual.csv", "loadings.csv", "summary.json"):
        assert Path("out", name).read_bytes() == Path("other", name).read_bytes()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_terminated_run_preserves_previous_results(signal_number):
    before = read_file_tree()
    os.mkfifo("out/journal.jsonl")  # without a reader, the export blocks after its other files
    command = [sys.executable, "-m", "sensorpca", "export", "out", "--journal", "--out", "out"]
    process = subprocess.Popen(command)
    try:
        wait_until(lambda: list(Path("out").glob(".*/files/summary.json")))
        run_command("select log.csv --out out/a.csv")
        assert list(Path("out").glob(".*/files/virtual.csv")), (
            "a running export's files were removed"
        )
        process.send_signal(signal_number)
        assert process.wait(30) in (-signal_number, 128 + signal_number)
    finally:
        process.kill()
    assert bool(list(Path("out").glob(".sensorpca-draft-*"))) == (signal_number == signal.SIGKILL)
    assert read_file_tree().items() >= before.items()
    run_command("export out --out out")
    assert not list(Path("out").glob(".sensorpca-draft-*"))


def test_failed_write_preserves_previous_results():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    before = read_file_tree()
    process = run_cli(
        "export", "out", "--filled", "--out", "out", exit_code=2, preexec_fn=limit_file_size
    )
    assert "Earlier results are as they were" in process.stderr
    assert read_file_tree() == before
