"""Runs a table of hourly messages through `replay`, or through successive daemon sessions."""

import polars as pl
from feeds import Feed
from support import MONDAY

from sensorpca.batch.replay import replay_logs
from sensorpca.config.loading import load_config
from sensorpca.daemon.loop import MainLoop
from sensorpca.daemon.recovery import recover_pipeline
from sensorpca.store.checkpoint import save_checkpoint
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.files.output_directory import export_store
from sensorpca.store.records.history import History
from sensorpca.util.durations import DAY

HOURLY_SETTINGS = "interval=1h", "model.warm_up=2d", "model.components=3"


def write_hourly_log(directory, table):
    """Write `table` as a CSV log in a new `directory`. Returns the list of log paths."""
    directory.mkdir()
    table.write_csv(log_path := directory / "log.csv")
    return [str(log_path)]


def replay_table(directory, table, *settings):
    """Replay `table`, and return the output directory."""
    config = load_config(None, [*HOURLY_SETTINGS, *settings])
    output_directory = directory / "out"
    replay_logs(write_hourly_log(directory, table), config, output_directory, filled=True)
    return output_directory


def run_daemon_session(directory, table, day_range, *settings, warm_start=None):
    """Run a daemon from recovery to checkpoint without a broker, and export its state.

    It receives the rows of `table` in `day_range`, a half-open (start, stop) in days after
    `MONDAY`. Calls with the same `directory` share the state. Returns the export directory.
    """
    feed = Feed(*HOURLY_SETTINGS, f"state={directory}/state", *settings, now=MONDAY + 30 * DAY)
    feed.pipeline = recover_pipeline(feed.config, warm_start)
    with open_for_writing(directory / "state" / FILE_NAME, "run") as database:
        MainLoop(feed.config, database, feed.pipeline)
        day = (pl.col("time") - MONDAY) / DAY
        selected_rows = table.filter(day.is_between(*day_range, closed="left"))
        for hour_rows in selected_rows.partition_by("time"):
            feed.send(*hour_rows.to_dicts())
        for output in feed.outputs:
            History(database).add_output("default", output)
        database.put("summary", feed.pipeline.build_summary())
        save_checkpoint(database, feed.pipeline.state)
        database.commit()
    export_store(directory / "state", directory / "out", filled=True, journal=False)
    return directory / "out"
