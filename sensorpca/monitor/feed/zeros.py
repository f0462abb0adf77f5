"""Intervals in which a whole area reads zero, as when a gateway has lost its detectors.

Each row is tested before it is scored or learned. The CUSUM's score is the binomial log likelihood
ratio of the row's share of nonzero values against that share's baseline at this hour.
"""

import math

import msgspec
import numpy as np

from sensorpca.expectation.hours import HourSlice
from sensorpca.expectation.seasonal_table import SeasonalTable
from sensorpca.monitor import thresholds as th
from sensorpca.monitor.cusum import update_cusum
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.compiled import compiled

_LEARNING_RATE = 0.3


class ZeroFeedMonitor(msgspec.Struct):
    # The share of nonzero values, in the first quarter of each slot.
    nonzero_shares: SeasonalTable = msgspec.field(default_factory=SeasonalTable.create_scalar)
    last_hour_share: float = 0
    value_count: int = 0  # in the current hour
    nonzero_count: int = 0
    evidence: float = 0
    baseline_share: float = 0  # fixed while the test is active

    def find_zero_rows(
        self, values: FloatArray, hour_slices: list[HourSlice], detector_count: int
    ) -> tuple[IntArray, BoolArray]:
        """Return each row's number of values, and whether the area reads zero in it."""
        value_counts, zero_counts = _count_values(values)
        value_list, zero_list = value_counts.tolist(), zero_counts.tolist()
        is_zero = np.zeros(len(values), dtype=bool)
        for hour_slice in hour_slices:
            rows = hour_slice.rows
            quarter = int(hour_slice.calendar_position) // 4 * 4
            self._test_rows(
                value_list[rows], zero_list[rows], quarter, detector_count, is_zero[rows]
            )
            if hour_slice.completes_hour:
                self._learn_hour(quarter)
        return value_counts, is_zero

    def _test_rows(
        self,
        value_counts: list[int],
        zero_counts: list[int],
        quarter: int,
        detector_count: int,
        is_zero_out: BoolArray,
    ) -> None:
        self.value_count += sum(value_counts)
        self.nonzero_count += sum(value_counts) - sum(zero_counts)
        if max(zero_counts) < (1 - th.MIN_NONZERO_RATIO) * min(value_counts):  # nearly always
            self.evidence = 0
            return
        baseline_share = self._get_baseline_share(quarter)
        for row, value_count in enumerate(value_counts):
            if not value_count:
                continue
            share = 1 - zero_counts[row] / value_count
            if self.evidence < 1:
                self.baseline_share = baseline_share
            score = -math.inf
            is_testable = detector_count >= th.MIN_PATTERN_DETECTORS
            if is_testable and share < th.MIN_NONZERO_RATIO * self.baseline_share:
                trial_count = min(detector_count, value_count)
                score = trial_count * _compute_kl_divergence(share, self.baseline_share)
            self.evidence, is_zero_out[row] = update_cusum(
                th.ZERO_FEED_TEST, float(self.evidence), False, score
            )

    def _learn_hour(self, quarter: int) -> None:
        """Hours of zeros are learned too, or a road that closes every Sunday would always alarm."""
        if self.value_count:
            table = self.nonzero_shares
            self.last_hour_share = self.nonzero_count / self.value_count
            if self.evidence >= 1 and not table.visit_count[quarter, 0]:
                table.update_scalar(quarter, self.baseline_share, weight=1)
            table.update_scalar(quarter, self.last_hour_share, _LEARNING_RATE)
        self.value_count = self.nonzero_count = 0

    def _get_baseline_share(self, quarter: int) -> float:
        """The minimum over the day types, since any day may be a holiday."""
        share = float(np.fmin.reduce(self.nonzero_shares.get_all_day_types(quarter), axis=None))
        return self.last_hour_share / 2 if math.isnan(share) else share


@compiled
def _count_values(values: FloatArray) -> tuple[IntArray, IntArray]:
    """Each row's number of values that are not NaN, and of zeros."""
    value_counts = np.empty(len(values), np.int64)
    zero_counts = np.empty(len(values), np.int64)
    for row in range(len(values)):
        value_count = zero_count = 0
        for column in range(values.shape[1]):
            value = values[row, column]
            value_count += value == value
            zero_count += value == 0
        value_counts[row] = value_count
        zero_counts[row] = zero_count
    return value_counts, zero_counts


def _compute_kl_divergence(share: float, baseline_share: float) -> float:
    """The Kullback–Leibler divergence between two Bernoulli distributions, in nats."""
    baseline_share = min(baseline_share, 1 - 1e-4)
    zero_term = (1 - share) * math.log((1 - share) / (1 - baseline_share))
    return zero_term + (share and share * math.log(share / baseline_share))
