"""Run this file to record a new format, once FORMAT_VERSION has been raised.

It writes `N/shape.txt`, and the stores of a daemon, a replay and a fit. Beside each goes what this
version shows of it, and what it makes of the next hours, for later versions to be held to. It
drives the command line and needs Mosquitto. A directory that is there is left alone: a format that
has been released never changes.
"""

import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "helpers"))

from stored import (
    NEXT_INTERVAL_COUNT,
    OWNERS,
    SETTINGS,
    STORED_MESSAGE_COUNT,
    build_messages,
    describe_stored_shape,
    export_everything,
)
from support import Daemon, Mosquitto, read_virtual, run_cli, write_config

from sensorpca.store.database import FILE_NAME, FORMAT_VERSION


def run_daemon(directory, broker, messages, intervals, *arguments):
    """A daemon that has been sent some messages, on a topic of its own."""
    directory.mkdir(exist_ok=True)
    config = write_config(directory / "config.yaml", **SETTINGS, mqtt={"url": broker.url})
    daemon, client = (
        Daemon(config, directory / "log", *arguments).wait_until_listening(),
        broker.create_client(),
    )
    for message in messages:
        client.send(message)
    daemon.wait_for_summary(intervals=intervals)
    return daemon


def record_store(owner, scratch, broker, target):
    store = scratch / "state"
    if owner == "run":
        run_daemon(
            scratch, broker, build_messages()[: STORED_MESSAGE_COUNT - 3], STORED_MESSAGE_COUNT - 4
        ).stop()
        # Killed, so that the journal has records that the checkpoint lacks.
        daemon = run_daemon(
            scratch,
            broker,
            build_messages()[STORED_MESSAGE_COUNT - 3 : STORED_MESSAGE_COUNT - 1],
            STORED_MESSAGE_COUNT - 2,
        )
        broker.create_client().send(build_messages()[STORED_MESSAGE_COUNT - 1])
        daemon.wait_for_summary(intervals=STORED_MESSAGE_COUNT - 1)
        daemon.kill()
    else:
        (log := scratch / "log.jsonl").write_text(
            "\n".join(map(json.dumps, build_messages()[: STORED_MESSAGE_COUNT - 1]))
        )
        run_cli(owner, log, "-c", write_config(scratch / "log.yaml", **SETTINGS), "--out", store)
    if owner != "fit":
        run_cli("ack", store, "detector", "--until", "2099-01-01", "--note", "card ordered")
    run_cli("backup", store, "--out", scratch / "copy")
    data = (scratch / "copy" / FILE_NAME).read_bytes()
    (target / f"{owner}.db.gz").write_bytes(gzip.compress(data, mtime=0))
    expected = export_everything(store, scratch / "shown")

    if owner == "run":
        daemon = run_daemon(
            scratch,
            broker,
            build_messages()[STORED_MESSAGE_COUNT:],
            STORED_MESSAGE_COUNT - 1 + NEXT_INTERVAL_COUNT,
        )
    else:
        daemon = run_daemon(
            scratch / "warm",
            broker,
            build_messages()[STORED_MESSAGE_COUNT - 1 :],
            NEXT_INTERVAL_COUNT,
            "--warm-start",
            store,
        )
    daemon.stop()
    run_cli("export", daemon.state, "--out", scratch / "next")
    expected["next"] = read_virtual(scratch / "next").tail(NEXT_INTERVAL_COUNT).to_dicts()
    (target / f"{owner}.json.gz").write_bytes(gzip.compress(json.dumps(expected).encode(), mtime=0))


if __name__ == "__main__":
    (target := Path(__file__).parent / str(FORMAT_VERSION)).mkdir()
    for owner in OWNERS:
        with tempfile.TemporaryDirectory() as name:
            program = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
            broker = Mosquitto(program, Path(name) / "broker").start()
            try:
                record_store(owner, Path(name), broker, target)
            finally:
                broker.stop()
    (target / "shape.txt").write_text(describe_stored_shape())
