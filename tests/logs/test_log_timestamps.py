"""Timestamp jitter, end-of-period timestamps and cumulative counts in logs."""

import numpy as np
import polars as pl
import pytest
from support import MONDAY, run_cli

from sensorpca.formats.layouts import Layout
from sensorpca.logs import log as logs
from sensorpca.logs import open_log
from sensorpca.pca.block import concatenate_blocks
from sensorpca.stream.aggregation.combiner import Combiner
from sensorpca.stream.readings import DetectorSettings
from sensorpca.util.durations import HOUR, MINUTE, SECOND

INTERVAL = 5 * MINUTE
DETECTORS = ["A", "B", "C"]


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(logs, "PARTITION_READINGS", 256)


def generate_counts(period, interval_count=200):
    """Return timestamps, counts and expected interval sums, each with a column per detector."""
    counts = np.random.default_rng(0).poisson(
        9, (interval_count * INTERVAL // period, len(DETECTORS))
    )
    timestamps = MONDAY + period * np.arange(len(counts))[:, None] + 0 * counts
    return timestamps, counts, counts.reshape(interval_count, -1, len(DETECTORS)).sum(axis=1)


def write_log(directory, timestamps, counts):
    names = np.resize(DETECTORS, timestamps.size)
    table = pl.DataFrame({"time": timestamps.ravel(), "detector": names, "count": counts.ravel()})
    table.filter(pl.col("count") >= 0).write_csv(directory / "log.csv")
    return directory / "log.csv"


def read_block(path, period=None, **layout):
    with open_log([str(path)], Layout(**layout), "UTC", DetectorSettings(), period=period) as log:
        combiner = Combiner(INTERVAL, period)
        blocks = [
            block for part in log.iter_partitions(INTERVAL) for block in combiner.iter_blocks(part)
        ]
        assert log.counts.used == log.reading_count
        return concatenate_blocks(blocks, log.channels)


@pytest.mark.parametrize("stamp", ["start", "end"])
@pytest.mark.parametrize(
    ("period", "jitter"), [(INTERVAL, 0), (INTERVAL, 6), (MINUTE, 2), (20 * SECOND, 2)]
)
@pytest.mark.parametrize("unit", [1, SECOND])
def test_jittered_timestamps_yield_exact_interval_sums(tmp_path, stamp, period, jitter, unit):
    timestamps, counts, expected = generate_counts(period)
    max_jitter = jitter * SECOND // unit
    timestamps += unit * np.random.default_rng(1).integers(
        -max_jitter, max_jitter + 1, timestamps.shape
    )
    block = read_block(
        write_log(tmp_path, timestamps + period * (stamp == "end"), counts), stamp=stamp
    )
    assert block.times[0] == MONDAY
    np.testing.assert_array_equal(block.values, expected)


def test_one_second_readings_are_not_snapped(tmp_path):
    timestamps, counts, expected = generate_counts(SECOND, 3)
    np.testing.assert_array_equal(
        read_block(write_log(tmp_path, timestamps, counts)).values, expected
    )


def test_per_vehicle_timestamps_are_not_snapped(tmp_path):
    timestamps = MONDAY + SECOND * np.random.default_rng(2).integers(1, 40, (3000, 3)).cumsum(
        axis=0
    )
    block = read_block(write_log(tmp_path, timestamps, np.ones_like(timestamps)), INTERVAL)
    expected = [
        np.bincount((detector_times - MONDAY) // INTERVAL, minlength=len(block))
        for detector_times in timestamps.T
    ]
    np.testing.assert_array_equal(np.nan_to_num(block.values).T, expected)


@pytest.mark.parametrize("period", [INTERVAL, MINUTE])
def test_cumulative_counts_are_differenced(tmp_path, period):
    timestamps, counts, expected = generate_counts(period)
    totals = 10_000 + counts.cumsum(axis=0)
    readings_per_interval = INTERVAL // period
    totals[50 * readings_per_interval :, 0] -= totals[50 * readings_per_interval, 0]  # a reset
    totals[80 * readings_per_interval : 83 * readings_per_interval, 1] = -1  # lost
    values = read_block(write_log(tmp_path, timestamps + period, totals), cumulative=True).values
    values = np.vstack([np.full((len(expected) - len(values), 3), np.nan), values])
    uncertain_mask = np.zeros(expected.shape, bool)
    uncertain_mask[0] = uncertain_mask[50, 0] = uncertain_mask[80:84, 1] = True
    np.testing.assert_array_equal(values[~uncertain_mask], expected[~uncertain_mask])
    assert not (values[uncertain_mask] > 2 * expected.mean()).any()


def test_inspect_reports_cumulative_channels(tmp_path):
    timestamps, counts, _ = generate_counts(INTERVAL, 24 * HOUR // INTERVAL)
    counts[:, 1] = counts[:, 1].cumsum()
    assert (
        "set layout.cumulative): B.count\n"
        in run_cli("inspect", write_log(tmp_path, timestamps, counts)).stdout
    )
