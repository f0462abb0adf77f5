"""A CUSUM by the tick for flows and speeds that drop below their calendar profile.

A jam, a crash or a closure is local, and vanishes in any sum over the area, so each channel has its
own test. The area's total flow and its mean speed have one more each.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.expectation.calendar import QUARTER
from sensorpca.expectation.hours import HourAccumulator
from sensorpca.expectation.profile import Profile, smooth_deviation
from sensorpca.expectation.seasonal_table import SeasonalTable, interpolate_mean, shift_position
from sensorpca.monitor import thresholds as th
from sensorpca.monitor.channel_metadata import ChannelMetadata
from sensorpca.monitor.cusum import CusumParameters, update_cusum
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import BoolArray, FloatArray, StructArray
from sensorpca.util.compiled import compiled, compiled_fastmath

# The rows of a table of tests, which has a column for each test. TICK_COUNT counts from the onset,
# and the last three are of the latest tick. DROP_Z is the drop in standard deviations.
EVIDENCE, IS_ACTIVE, TICK_COUNT, OBSERVED, BASELINE, DROP_Z = range(6)
FLOW, SPEED = range(2)  # the columns of the area's tests
_STD_PER_DEVIATION = math.sqrt(math.pi / 2)  # for a Gaussian's mean absolute deviation
_AREA_MEMORY_HOURS = 15  # in one slot


class DropTests(NamedTuple):
    """Views of the rows of a table of tests."""

    evidence: FloatArray
    is_active: FloatArray
    tick_count: FloatArray
    observed: FloatArray
    baseline: FloatArray
    drop_z: FloatArray


def _create_area_deviations() -> SeasonalTable:
    table = SeasonalTable(channels=("area flow", "area speed"))
    table.mean[:] = 0.1
    return table


class DropCusum(PerChannel):
    channel_table: FloatArray = per_channel(len(DropTests._fields))
    area_table: FloatArray = msgspec.field(
        default_factory=lambda: np.zeros((len(DropTests._fields), 2))
    )
    # The mean absolute log ratio of observed to baseline, in the first quarter of each slot.
    area_deviations: SeasonalTable = msgspec.field(default_factory=_create_area_deviations)

    @property
    def channel_tests(self) -> DropTests:
        return DropTests(*self.channel_table)

    @property
    def area_tests(self) -> DropTests:
        return DropTests(*self.area_table)

    def update_until_change(
        self,
        ticks: range,
        hour_position: float,
        accumulator: HourAccumulator,
        profile: Profile,
        metadata: ChannelMetadata,
        is_quarantined: BoolArray,
    ) -> int | None:
        """Test `ticks` of the current hour, and stop after one that activates or ends a test.

        Returns that tick, or None if there is none.
        """
        log_size = math.log(max(metadata.detector_count / th.SMALL_AREA_DETECTORS, 1))
        extra_detectors = max(metadata.detector_count - th.MIN_AREA_DETECTORS, 1)
        queue_delay = min(th.QUEUE_DELAY_PER_DETECTOR * extra_detectors, th.MAX_QUEUE_DELAY)
        tick = _update_until_change(
            self.channel_table,
            self.area_table,
            self.area_deviations.mean,
            profile.mean,
            profile.deviation,
            profile.visit_count,
            profile.tick_length,
            accumulator.tick_sums,
            accumulator.tick_counts,
            metadata.channel_info,
            metadata.is_speed,
            is_quarantined,
            hour_position,
            ticks.start,
            ticks.stop,
            th.LOCAL_DROP_ALLOWANCE + th.ALLOWANCE_GROWTH * log_size,
            queue_delay / QUARTER,
        )
        return tick if tick < ticks.stop else None


@compiled
def _update_until_change(
    channel_table: FloatArray,
    area_table: FloatArray,
    area_deviations: FloatArray,
    profile_mean: FloatArray,
    profile_deviation: FloatArray,
    profile_visits: FloatArray,
    tick_length: float,
    tick_sums: FloatArray,
    tick_counts: FloatArray,
    channel_info: StructArray,
    is_speed: BoolArray,
    is_quarantined: BoolArray,
    hour_position: float,
    first_tick: int,
    stop_tick: int,
    allowance: float,
    queue_delay: float,
) -> int:
    """Returns `stop_tick` if nothing changes. `tick_length` and `queue_delay` are in quarters."""
    channel_count = len(channel_info)
    is_monitored = np.zeros(channel_count, np.bool_)
    for column in range(channel_count):
        is_flow_or_speed = channel_info[column].counts_vehicles or is_speed[column]
        is_monitored[column] = is_flow_or_speed and not is_quarantined[column]
    observed = channel_table[OBSERVED]
    deviations, quarter = observed, -1  # both are replaced at the first tick
    for tick in range(first_tick, stop_tick):
        position = shift_position(hour_position, tick * tick_length + 1e-9)
        baseline = interpolate_mean(profile_mean, position, tick_length)
        if int(position) != quarter:
            quarter = int(position)
            deviations = smooth_deviation(
                profile_mean, profile_deviation, profile_visits, tick_length, position
            )
        for column in range(channel_count):
            value = tick_sums[tick, column] / tick_counts[tick, column]
            has_baseline = profile_visits[quarter, column] >= th.MIN_PROFILE_VISITS - 1e-9
            is_testable = is_monitored[column] & has_baseline & (baseline[column] > 0)
            observed[column] = value if is_testable else np.nan
            channel_table[BASELINE, column] = baseline[column]
        tick_hours = min(tick_length / 4, 1.0)
        is_changed = _update_area_tests(
            area_table, area_deviations[quarter // 4 * 4], channel_table, is_speed, tick_hours
        )
        flow_ratio = np.fmin(area_table[OBSERVED, FLOW] / area_table[BASELINE, FLOW], 1.0)
        _compute_drop_z(channel_table, deviations, channel_info, is_speed, flow_ratio)
        is_flowing = is_speed[:0]  # computed only if a street is slow
        for column in range(channel_count):
            score = channel_table[DROP_Z, column] - allowance
            if not (score > 0 or channel_table[EVIDENCE, column]):
                continue
            if is_speed[column] and baseline[column] < th.FREEWAY_SPEED:
                if not len(is_flowing):
                    is_flowing = _find_flowing_detectors(channel_table, channel_info)
                if is_flowing[channel_info[column].detector_index]:
                    max_score = th.LOCAL_DROP_TEST.threshold * tick_length / queue_delay
                    score = np.minimum(score, max_score)
            # During an area-wide drop, local ones gain no evidence.
            if score > 0 and area_table[EVIDENCE, SPEED if is_speed[column] else FLOW]:
                score = 0.0
            if score > 0 or channel_table[EVIDENCE, column]:
                is_changed |= _update_test(th.LOCAL_DROP_TEST, channel_table, column, score)
        if is_changed:
            return tick
    return stop_tick


@compiled
def _find_flowing_detectors(channel_table: FloatArray, channel_info: StructArray) -> BoolArray:
    """By detector: whether it passes most of its baseline flow, so that a queue is from demand."""
    is_flowing = np.zeros(len(channel_info), np.bool_)
    for column in range(len(channel_info)):
        if channel_info[column].counts_vehicles:
            min_flow = th.BLOCKED_FLOW_SHARE * channel_table[BASELINE, column]
            is_flowing[channel_info[column].detector_index] |= (
                channel_table[OBSERVED, column] > min_flow
            )
    return is_flowing


@compiled
def _update_test(parameters: CusumParameters, table: FloatArray, column: int, score: float) -> bool:
    """Returns whether IS_ACTIVE changed. A NaN `score` counts as evidence against a drop."""
    was_active = table[IS_ACTIVE, column] > 0
    score = -np.inf if np.isnan(score) else score
    table[TICK_COUNT, column] = table[TICK_COUNT, column] + 1 if table[EVIDENCE, column] else 1
    evidence, is_active = update_cusum(parameters, table[EVIDENCE, column], was_active, score)
    table[EVIDENCE, column] = evidence
    table[IS_ACTIVE, column] = is_active
    return bool(is_active != was_active)


@compiled_fastmath
def _sum_channels(
    channel_table: FloatArray, is_speed: BoolArray, select_speeds: bool
) -> tuple[float, float, float, float]:
    """Over the testable speeds or flows: Σ observed, Σ baseline, the count, the positive count."""
    observed_sum = baseline_sum = count = positive_count = 0.0
    for column in range(len(is_speed)):
        value, baseline = channel_table[OBSERVED, column], channel_table[BASELINE, column]
        is_selected = (is_speed[column] == select_speeds) & (value == value)
        # Clipped, so that one outlier cannot dominate the sum.
        observed_sum += min(value, 3 * baseline + 3) if is_selected else 0.0
        baseline_sum += baseline if is_selected else 0.0
        count += is_selected
        positive_count += is_selected & (value > 0)
    return observed_sum, baseline_sum, count, positive_count


@compiled
def _update_area_tests(
    area_table: FloatArray,
    deviations: FloatArray,
    channel_table: FloatArray,
    is_speed: BoolArray,
    tick_hours: float,
) -> bool:
    """Update both tests and their `deviations`. Returns whether either activated or ended."""
    is_changed = False
    for test in (FLOW, SPEED):
        observed, baseline, count, positive_count = _sum_channels(
            channel_table, is_speed, test == SPEED
        )
        # Where most read zero, the detectors have failed or there is too little traffic to test.
        if count < th.MIN_AREA_DETECTORS or 4 * positive_count < count:
            observed = np.nan
        area_table[OBSERVED, test] = observed
        area_table[BASELINE, test] = baseline
        log_drop = -np.log(observed / baseline)
        std = max(_STD_PER_DEVIATION * deviations[test], th.AREA_MIN_STD)
        area_table[DROP_Z, test] = log_drop / std
        # Hysteresis: an active test has half the allowance.
        score = area_table[DROP_Z, test] - th.AREA_DROP_ALLOWANCE / (
            1 + area_table[IS_ACTIVE, test]
        )
        if np.isnan(log_drop) and area_table[IS_ACTIVE, test]:
            # A night or an outage does not show that the drop is over, so evidence only decays.
            score = -th.AREA_DROP_TEST.threshold * tick_hours / th.AREA_TIMEOUT_HOURS
        is_changed |= _update_test(th.AREA_DROP_TEST, area_table, test, score)
        if not (area_table[IS_ACTIVE, test] or np.isnan(log_drop)):
            error = min(abs(log_drop), 2 * std) - deviations[test]
            deviations[test] += error * tick_hours / _AREA_MEMORY_HOURS
    return is_changed


@compiled
def _compute_drop_z(
    channel_table: FloatArray,
    deviations: FloatArray,
    channel_info: StructArray,
    is_speed: BoolArray,
    flow_ratio: float,
) -> None:
    """Set the row DROP_Z, on a variance-stabilising scale: square root for flows, log for speeds.

    Flows are compared with their baseline times the area's `flow_ratio`.
    """
    channel_count = len(channel_info)
    observed, baseline, drop_z = (
        channel_table[OBSERVED],
        channel_table[BASELINE],
        channel_table[DROP_Z],
    )
    relative_std = np.empty(channel_count)
    for column in range(channel_count):
        share = _STD_PER_DEVIATION * deviations[column] / baseline[column]
        relative_std[column] = np.sqrt(share * share + th.MIN_RELATIVE_STD**2)
        root_ratio = np.sqrt(observed[column] / (baseline[column] * flow_ratio))
        z_score = 2 * (1 - root_ratio) / relative_std[column]
        drop_z[column] = (
            z_score if observed[column] > 0 else np.nan
        )  # zeros are for the fault tests
    z_sum_by_group = np.zeros(channel_count)
    lanes_by_group = np.zeros(channel_count)
    for column in range(channel_count):
        if not observed[column] > 0:
            continue
        if is_speed[column]:
            drop_z[column] = -np.log(observed[column] / baseline[column]) / relative_std[column]
        else:
            z_sum_by_group[channel_info[column].group_index] += min(drop_z[column], 8.0)
            lanes_by_group[channel_info[column].group_index] += 1
    # Drivers change lanes, so a flow's drop counts only as far as its whole group's.
    for column in range(channel_count):
        info = channel_info[column]
        lane_count = lanes_by_group[info.group_index]
        if lane_count > 1 and not info.is_speed and drop_z[column] > 0:
            group_std = np.sqrt(lane_count * (1 + th.LANE_CORRELATION * (lane_count - 1)))
            drop_z[column] = min(drop_z[column], z_sum_by_group[info.group_index] / group_std)
