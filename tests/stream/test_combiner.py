import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MONDAY

from sensorpca.pca.block import concatenate_blocks
from sensorpca.stream.aggregation.combiner import Combiner
from sensorpca.stream.readings import Readings
from sensorpca.util.durations import DAY, MINUTE, SECOND

INTERVAL = 5 * MINUTE


def build_readings(items, channels):
    """`items` are (seconds after Monday, channel, value)."""
    times, names, values = zip(*sorted(items), strict=True)
    columns = np.searchsorted(channels, names)
    times = MONDAY + (np.array(times) * SECOND).astype(np.int64)
    return Readings(times, columns, np.array(values, dtype=float), channels)


def combine_batches(*batches, period=None):
    combiner = Combiner(INTERVAL, period)
    channels = tuple(sorted({channel for batch in batches for _, channel, _ in batch}))
    parts = [build_readings(batch, channels) for batch in batches if batch]
    return concatenate_blocks(
        [block for part in parts for block in combiner.iter_blocks(part)], channels
    )


@pytest.mark.parametrize("period", [None, MINUTE])
def test_aggregation_depends_on_measure(period):
    samples = zip([10, 0, 30, 0, 0], [5, 10, 15, 20, 25], [100, 0, 60, 0, 0], strict=True)
    items = [
        (60 * minute, f"A.{measure}", value)
        for minute, sample in enumerate(samples)
        for measure, value in zip(("count", "occupancy", "speed"), sample, strict=True)
    ]
    assert combine_batches(items, period=period).values.tolist() == [[40, 15, 70]]


@pytest.mark.parametrize("period", [None, MINUTE])
def test_partial_count_is_scaled_up_or_missing(period):
    minutes = [*range(10), 10, 12, 14, 17, *range(20, 25)]
    block = combine_batches([(60 * minute, "A.count", 4) for minute in minutes], period=period)
    np.testing.assert_array_equal(block.values[:, 0], [20, 20, 20, np.nan, 20])


def test_cadence_is_per_channel_and_tolerates_jitter():
    jitter = np.random.default_rng(0).uniform(0, 1.5, 90)
    fast_items = [
        (20 * index + jitter[index], "A.count", 1) for index in range(90) if index % 7 != 3
    ]
    slow_items = [(300 * index, "B.count", 15) for index in range(6)]
    np.testing.assert_allclose(combine_batches(fast_items + slow_items).values, 15)


def test_extra_reading_does_not_change_cadence():
    items = [(300 * index, "A.count", 10) for index in range(8)] + [(920, "A.count", 1)]
    assert combine_batches(items).values[:, 0].tolist() == [10, 10, 10, 11, 10, 10, 10, 10]


def test_per_vehicle_counts_are_summed():
    times = np.unique(np.random.default_rng(0).uniform(0, 6000, 400).round(2))
    block = combine_batches([(time, "A.count", 1) for time in times])
    assert block.values[:, 0].tolist() == np.bincount((times // 300).astype(int)).tolist()


def test_gaps_up_to_one_day_get_blind_rows():
    block = combine_batches(
        [(0, "A", 1), (900, "A", 2)], [(1500, "A", 3), (1800 + DAY / 1000 + 300, "A", 4)]
    )
    assert ((block.times - MONDAY) // INTERVAL).tolist() == [0, 1, 2, 3, 4, 5, 295]
    np.testing.assert_array_equal(block.values[:, 0], [1, np.nan, np.nan, 2, np.nan, 3, 4])


@given(
    st.sets(
        st.tuples(st.integers(0, 59), st.sampled_from(["A.count", "A.speed", "B.count"]))
    ).filter(bool)
)
def test_rows_do_not_depend_on_batching(cells):
    items = [(60 * minute, channel, minute + 1) for minute, channel in cells]
    batches = [
        [item for item in items if item[0] // 300 == interval_index] for interval_index in range(12)
    ]
    np.testing.assert_array_equal(combine_batches(*batches).values, combine_batches(items).values)
