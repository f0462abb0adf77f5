import numpy as np
import pytest
from feeds import Feed
from support import MONDAY

from sensorpca.stream.aggregation.resends import ResendFilter
from sensorpca.stream.aggregation.revisions import Revision
from sensorpca.stream.readings import Readings
from sensorpca.util.durations import HOUR, MINUTE, SECOND


def find_dropped(seconds, values, batch_size=1000):
    times = MONDAY + np.array(seconds) * SECOND
    values = np.broadcast_to(values, len(seconds))
    resend_filter = ResendFilter()
    retained_times = []
    for start in range(0, len(times), batch_size):
        batch = slice(start, start + batch_size)
        columns = np.zeros_like(times[batch])
        readings = Readings(times[batch], columns, values[batch].astype(float), ("A.count",))
        retained_times += resend_filter.drop_resends(readings, HOUR).times.tolist()
    return ((np.setdiff1d(times, retained_times) - MONDAY) // SECOND).tolist()


@pytest.mark.parametrize("batch_size", [1, 3, 1000])
def test_resends_are_dropped_in_any_batching(batch_size):
    seconds = [0, 900, 1800, 1860, 1920, 3600, 3633, 4500, 4560]
    values = [5, 6, 7, 7, 7, 8, 8, 9, 2]
    assert find_dropped(seconds, values, batch_size) == [1860, 1920, 3633]


@pytest.mark.parametrize("resolution", [1, 60])
def test_per_vehicle_readings_are_retained(resolution):
    rng = np.random.default_rng(0)
    for mean_gap in np.geomspace(2, 900, 40):
        seconds = rng.exponential(mean_gap, 500).cumsum().astype(int)
        assert find_dropped(np.unique(seconds // resolution * resolution), 1) == []


def test_equal_values_at_irregular_times_or_after_gaps_are_retained():
    assert find_dropped([0, 240, 660, 720, 1500, 1560], 4) == []
    assert find_dropped([0, 60, 120, 420, 720, 1020, 1080], 4) == []


def test_live_resend_counts_as_duplicate():
    feed = Feed("interval=15m")
    for minute in [0, 15, 30, 45, 46, 60, 75, 90, 105]:
        feed.wait_until(MONDAY + (minute + 15) * MINUTE, tick=MINUTE)
        feed.send({"time": MONDAY + minute * MINUTE, "detector": "A", "count": 20 + minute // 15})
    assert feed.get_observed_block().values[:5, 0].tolist() == [20, 21, 22, 23, 24]
    assert (feed.readings["used"], feed.readings["duplicate"]) == (8, 1)


def test_late_resend_does_not_double_revised_count():
    feed = Feed("interval=15m")
    for minute in [0, 15, 30, 45, 60, 75]:
        feed.wait_until(MONDAY + (minute + 15) * MINUTE, tick=MINUTE)
        feed.send({"time": MONDAY + minute * MINUTE, "detector": "A", "count": 20 + minute // 15})
    start = MONDAY + 30 * MINUTE
    values = {"A.count": {start: 22.0, start + MINUTE: 22.0}}
    revision = Revision(
        None,
        [],
        frozenset(),
        feed.area.combiner,
        feed.area.reducer.monitor,
        None,
        feed.area.resend_filter,
    )
    assert revision.combine_interval(start, values) == {"A.count": 22}
