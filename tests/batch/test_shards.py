"""Sharded reading on a cluster gives the same results as one process."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from support import MONDAY, assert_same_results, read_virtual

from sensorpca.batch.log_input import read_log
from sensorpca.batch.replay import replay_logs
from sensorpca.batch.staging import open_tables
from sensorpca.config.loading import load_config
from sensorpca.logs import shards
from sensorpca.util.durations import MINUTE
from sensorpca.util.errors import UserError
from sensorpca.util.executors import Cluster


def map_through_pickle(function, tasks):
    """An executor that pickles functions, tasks and results, as a cluster does."""
    for task in tasks:
        unpickled_function, unpickled_task = pickle.loads(pickle.dumps((function, task)))
        yield pickle.loads(pickle.dumps(unpickled_function(unpickled_task)))


@pytest.fixture
def cluster(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    return Cluster(map_through_pickle, tmp_path_factory.mktemp("shared"))


def write_counters(directory):
    """Write jittered 5-minute running totals, and return the expected 15-minute counts.

    The file boundaries fall inside intervals.
    """
    rng = np.random.default_rng(0)
    counts = rng.poisson(20, (901, 3))
    times = MONDAY + 5 * MINUTE * np.arange(901)[:, None] + rng.integers(-2000, 2000, (901, 3))
    table = pl.DataFrame(
        {"time": times.ravel(), "detector": [*"abc"] * 901, "count": counts.cumsum(0).ravel()}
    )
    directory.mkdir()
    for index, chunk in enumerate(table.iter_slices(301)):
        chunk.write_csv(directory / f"{index}.csv")
    return counts[1:].reshape(300, 3, 3).sum(axis=1)


def test_cumulative_counters_and_jitter_are_handled_across_shards(tmp_path, cluster):
    expected = write_counters(log_directory := tmp_path / "logs")
    config = load_config(None, ["interval=15m", "layout.cumulative=true"])
    with open_tables([str(log_directory)], config, cluster) as staged:
        (partition,) = staged.tables["default"].partitions
        assert_array_equal(partition.load().values, expected)


def test_cluster_replay_equals_local_replay_with_an_empty_area(tmp_path, cluster):
    write_counters(log_directory := tmp_path / "logs")
    areas = "areas={none: {detectors: {include: z}}, two: {detectors: {include: '[ab]'}}}"
    config = load_config(None, ["layout.cumulative=true", "model.warm_up=1d", areas])
    local_summary = replay_logs([str(log_directory)], config, tmp_path / "alone")
    assert (
        replay_logs([str(log_directory)], config, tmp_path / "apart", executor=map_through_pickle)
        == local_summary
    )
    assert local_summary["areas"]["two"]["intervals"] == 900
    assert_same_results(read_virtual(tmp_path / "apart"), read_virtual(tmp_path / "alone"))


def format_day_csv(date, column="a"):
    return f"time,{column}\n{date} 0:00,1\n{date} 1:00,2\n{date} 2:00,?!\n"


LOGS = {
    "month first": [
        format_day_csv("1.2.2024"),
        format_day_csv("1/3/2024"),
        format_day_csv("1/13/2024"),
    ],
    "day first": [
        format_day_csv("2024-01-01", "b"),
        format_day_csv("2/1/2024"),
        format_day_csv("5/5/2024"),
        format_day_csv("13/1/2024"),
    ],
    "other files": ["site,street\n1,High\n", format_day_csv("2024-01-01"), "\n", "time,a\n"],
    "repeats": [
        format_day_csv("2024-01-01"),
        format_day_csv("2024-01-01", "b"),
        format_day_csv("2024-01-01"),
    ],
}


@pytest.mark.parametrize("name", LOGS)
def test_sharded_readings_and_notes_equal_single_reader(tmp_path, cluster, name):
    for index, text in enumerate(LOGS[name]):
        (tmp_path / f"{index}.csv").write_text(text)

    def read_all(cluster):
        with read_log([str(tmp_path)], load_config(), cluster) as log:
            (partition,) = log.iter_partitions(1)
            arrays = [
                array.tolist() for array in (partition.times, partition.columns, partition.values)
            ]
            return arrays, log.channels, log.time_step, log.counts, log.notes, log.format_counts

    assert read_all(cluster) == read_all(None)


@pytest.mark.parametrize(
    ("dates", "message"),
    [(["13/1/2024", "1/14/2024"], "another order"), (["1/2/2024", "1/3/2024"], "nothing in the")],
)
def test_shards_reject_conflicting_or_ambiguous_date_order(tmp_path, cluster, dates, message):
    for index, date in enumerate(dates):
        (tmp_path / f"{index}.csv").write_text(format_day_csv(date))
    with pytest.raises(UserError, match=message), read_log([str(tmp_path)], load_config(), cluster):
        pass
