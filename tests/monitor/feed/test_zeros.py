import math

import numpy as np
import pytest
from support import MONDAY

from sensorpca.expectation.calendar import Calendar
from sensorpca.expectation.hours import split_by_hour
from sensorpca.monitor.feed.zeros import ZeroFeedMonitor
from sensorpca.store.codec import encode
from sensorpca.util.durations import HOUR, MINUTE


def find_zero_rows(monitor, values, first_row=0, interval=HOUR):
    """Add `values`, which have one channel per detector. Returns the flagged row indices."""
    slices = split_by_hour(MONDAY + first_row * interval, len(values), interval, Calendar())
    value_counts, is_zero = monitor.find_zero_rows(values, slices, values.shape[1])
    np.testing.assert_array_equal(value_counts, np.isfinite(values).sum(axis=1))
    return (first_row + np.flatnonzero(is_zero)).tolist()


@pytest.mark.parametrize("nonzero_count", [0, 1])
def test_the_score_is_the_binomial_log_likelihood_ratio(nonzero_count):
    values = np.zeros((25, 30))
    values[:24, :15] = values[24, :nonzero_count] = 7
    find_zero_rows(monitor := ZeroFeedMonitor(), values)
    share = nonzero_count / 30
    likelihood_ratio = share**nonzero_count * (1 - share) ** (30 - nonzero_count) / 0.5**30
    assert monitor.evidence == pytest.approx(math.log(likelihood_ratio) / 25)


@pytest.mark.parametrize(
    ("detector_count", "nonzero_count", "expected_rows"),
    [(40, 0, [30, 31, 32]), (40, 3, [30, 31, 32]), (40, 5, []), (3, 0, [30, 31, 32]), (2, 0, [])],
)
def test_rows_are_flagged_below_a_tenth_of_the_baseline_share(
    detector_count, nonzero_count, expected_rows
):
    values = np.ones((40, detector_count))
    values[30:33, nonzero_count:] = 0
    assert find_zero_rows(ZeroFeedMonitor(), values) == expected_rows


def test_weak_evidence_accumulates_across_rows_without_values():
    values = np.zeros((32, 10))
    values[:24, :5] = 1
    values[25] = np.nan
    # Each row of zeros scores 10 ln 2 = 6.9, so the fourth reaches the threshold 25.
    assert find_zero_rows(ZeroFeedMonitor(), values) == [28, 29, 30, 31]


def test_zeros_in_every_night_are_not_flagged():
    values = np.ones((14 * 24, 40))
    values[np.arange(len(values)) % 24 < 5] = 0
    assert find_zero_rows(ZeroFeedMonitor(), values) == []


def test_the_baseline_share_is_an_exponential_mean_by_slot():
    values = np.ones((3 * 24, 10))
    values[24 + 12, :5] = values[48 + 12, :2] = 0
    find_zero_rows(monitor := ZeroFeedMonitor(), values)
    expected_share = 0.7 * (0.7 * 1 + 0.3 * 0.5) + 0.3 * 0.8
    shares = monitor.nonzero_shares.mean[[4 * 11, 4 * 12], 0]
    assert shares == pytest.approx([1, expected_share])


def test_flags_and_state_do_not_depend_on_batching():
    values = np.random.default_rng(0).poisson(1, (400, 20)).astype(float)
    values[310:340] = 0
    single_batch, row_by_row = ZeroFeedMonitor(), ZeroFeedMonitor()
    expected_rows = find_zero_rows(single_batch, values, interval=5 * MINUTE)
    actual_rows = [
        row for row in range(400) if find_zero_rows(row_by_row, values[[row]], row, 5 * MINUTE)
    ]
    assert actual_rows == expected_rows == list(range(311, 340))
    assert encode(row_by_row.nonzero_shares) == encode(single_batch.nonzero_shares)
