"""Each channel's reported fault state, which follows the evidence with debouncing.

| from    | to            | when                                                               |
|---------|---------------|--------------------------------------------------------------------|
| healthy | suspect       | an hourly test becomes active                                      |
| suspect | warning       | the fault has persisted, and has affected enough vehicles          |
| either  | another cause | that cause has had precedence for the debounce time                |
| either  | healthy       | no test has been active for the debounce time                      |
| either  | healthy       | its new level is accepted, it is removed, or it is part of a drift |

A hard fault has persisted after some hours. An inconsistency needs a second, daily CUSUM.
"""

import msgspec
import numpy as np

from sensorpca.expectation.calendar import DayClock
from sensorpca.expectation.hours import Hour
from sensorpca.monitor import thresholds as th
from sensorpca.monitor.cusum import update_cusum
from sensorpca.monitor.faults.fault_cusum import FaultCusum
from sensorpca.monitor.faults.scores import (
    CAUSE_COUNT,
    CAUSE_NAMES,
    CONSTANT,
    ERRATIC,
    FROZEN,
    IMPOSSIBLE,
    LOW,
    SILENT,
    STUCK,
    ZERO,
    Cause,
    get_error_scale,
)
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import BoolArray, FloatArray, StructArray
from sensorpca.util.compiled import compiled
from sensorpca.util.durations import HOUR
from sensorpca.util.timestamps import FloatTimestampArray

HEALTHY = -1


class ChannelStateMachine(PerChannel):
    cause_names: tuple[str, ...] = CAUSE_NAMES  # stored, so that a new cause needs no migration
    cause: FloatArray = per_channel(fill_value=HEALTHY)  # an index into `cause_names`
    is_warning: FloatArray = per_channel()
    onset: FloatTimestampArray = per_channel()
    last_fault_end: FloatTimestampArray = per_channel()  # of the last hour that showed the fault
    observed_value: FloatArray = per_channel()  # recent, for messages
    expected_value: FloatArray = per_channel()
    affected_vehicles: FloatArray = (
        per_channel()
    )  # miscounted or uncounted; NaN if none are counted
    cause_hours: FloatArray = per_channel()  # with the current cause
    hard_fault_hours: FloatArray = per_channel()
    debounce_hours: FloatArray = per_channel()  # for which the evidence has contradicted `cause`
    day: DayClock = msgspec.field(default_factory=DayClock)
    day_error_sum: FloatArray = per_channel()
    day_excess_sum: FloatArray = per_channel()  # of the absolute errors minus their standard errors
    day_scale_sum: FloatArray = per_channel()
    persistence_evidence: FloatArray = per_channel(
        3
    )  # of the daily tests for low, high and erratic

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cause_names != CAUSE_NAMES:
            new_indices = [*map(CAUSE_NAMES.index, self.cause_names), HEALTHY]
            self.cause = np.array(new_indices, float)[self.cause.astype(int)]
            self.cause_names = CAUSE_NAMES

    def update(
        self,
        cusum: FaultCusum,
        hour: Hour,
        expected: StructArray,
        channel_info: StructArray,
        interval: int,
        is_paused: BoolArray,
        is_drift_pending: bool,
    ) -> BoolArray:
        """Apply an hour's transitions. Returns the mask of channels whose state changed.

        Channels with `is_paused` are skipped. With `is_drift_pending`, no healthy channel becomes
        inconsistent.
        """
        _accumulate_errors(
            self.cause,
            self.affected_vehicles,
            self.day_error_sum,
            self.day_excess_sum,
            self.day_scale_sum,
            cusum.evidence,
            hour.observed,
            expected,
            channel_info,
            is_paused,
            hour.row_count,
            interval,
        )
        return _apply_transitions(
            self.cause,
            self.is_warning,
            self.onset,
            self.last_fault_end,
            self.observed_value,
            self.expected_value,
            self.affected_vehicles,
            self.cause_hours,
            self.hard_fault_hours,
            self.debounce_hours,
            self.persistence_evidence,
            cusum.evidence,
            cusum.onset,
            cusum.active_hours,
            hour.observed,
            expected,
            is_paused,
            hour.end,
            is_drift_pending,
        )

    def advance_day(self, now: int, timezone: str) -> bool:
        """If `now` is on a new local day, update the daily tests and return True."""
        if not self.day.advance_to(now, timezone):
            return False
        _update_persistence(
            self.persistence_evidence, self.day_error_sum, self.day_excess_sum, self.day_scale_sum
        )
        return True

    def force_fault(
        self,
        mask: BoolArray,
        cause: Cause,
        cusum: FaultCusum,
        hour: Hour,
        expected_values: FloatArray,
    ) -> None:
        """Make healthy channels suspect at once, since their neighbours have the same fault."""
        cusum.activate_tests(mask, cause)
        self.cause[mask] = cause
        self.onset[mask] = cusum.onset[cause, mask]
        self.last_fault_end[mask] = hour.end
        self.observed_value[mask] = hour.observed["mean"][mask]
        self.expected_value[mask] = expected_values[mask]

    def reset_channels(self, mask: BoolArray) -> None:
        """Make the channels in `mask` healthy, with all sums at zero."""
        if not np.count_nonzero(mask):
            return
        for name in self.__struct_fields__:
            if isinstance(array := getattr(self, name), np.ndarray):
                array[..., mask] = 0
        self.cause[mask] = HEALTHY

    def find_replaced_values(self, cusum: FaultCusum, values: FloatArray) -> BoolArray:
        """Mask the `values` (row_count, channel_count) that are to be published as estimates."""
        return _find_replaced_values(
            self.cause,
            self.is_warning,
            cusum.evidence,
            cusum.active_hours,
            cusum.steady_level,
            values,
        )


@compiled
def _accumulate_errors(
    cause: FloatArray,
    affected_vehicles: FloatArray,
    day_error_sum: FloatArray,
    day_excess_sum: FloatArray,
    day_scale_sum: FloatArray,
    evidence: FloatArray,
    observed: StructArray,
    all_expected: StructArray,
    channel_info: StructArray,
    is_paused: BoolArray,
    row_count: int,
    interval: int,
) -> None:
    """Add an hour to the day's sums and to `affected_vehicles`."""
    vehicles_by_detector = np.full(len(channel_info), np.nan)  # expected in this hour
    for column in range(len(channel_info)):
        info = channel_info[column]
        if info.is_count or info.is_flow:
            vehicles_per_unit = row_count * (1.0 if info.is_count else interval / HOUR)
            vehicles_by_detector[info.detector_index] = (
                vehicles_per_unit * all_expected[column].value
            )
    for column in range(len(channel_info)):
        if is_paused[column]:
            continue
        expected, info = all_expected[column], channel_info[column]
        error = observed[column].mean - expected.value
        if expected.is_reliable and not np.isnan(error):
            day_error_sum[column] += error
            day_excess_sum[column] += abs(error) - expected.std_error
            day_scale_sum[column] += get_error_scale(expected, info)
        total_evidence = 0.0
        for row in range(len(evidence)):
            total_evidence += evidence[row, column]
        vehicles = vehicles_by_detector[info.detector_index]
        if (info.is_count or info.is_flow) and cause[column] != IMPOSSIBLE:
            vehicles_per_unit = row_count * (1.0 if info.is_count else interval / HOUR)
            vehicles = vehicles if np.isnan(error) else vehicles_per_unit * abs(error)
        if total_evidence:
            # A NaN for this hour leaves a known total as it is.
            total = affected_vehicles[column]
            affected_vehicles[column] = np.fmax(total + vehicles, total if total else vehicles)
        elif cause[column] == HEALTHY:
            affected_vehicles[column] = 0


@compiled
def _apply_transitions(
    cause: FloatArray,
    is_warning: FloatArray,
    onset: FloatArray,
    last_fault_end: FloatArray,
    observed_value: FloatArray,
    expected_value: FloatArray,
    affected_vehicles: FloatArray,
    cause_hours: FloatArray,
    hard_fault_hours: FloatArray,
    debounce_hours: FloatArray,
    persistence_evidence: FloatArray,
    evidence: FloatArray,
    test_onset: FloatArray,
    active_hours: FloatArray,
    observed: StructArray,
    expected: StructArray,
    is_paused: BoolArray,
    hour_end: int,
    is_drift_pending: bool,
) -> BoolArray:
    is_changed = np.zeros(len(observed), np.bool_)
    for column in range(len(observed)):
        reported_cause = int(cause[column])
        active_cause = HEALTHY
        max_evidence = 0.0
        for candidate in range(CAUSE_COUNT - 1, -1, -1):
            active_cause = candidate if active_hours[candidate, column] else active_cause
            max_evidence = max(max_evidence, evidence[candidate, column])
        is_ignored = active_cause == HEALTHY or (is_drift_pending and active_cause >= LOW)
        if is_paused[column] or (reported_cause == HEALTHY and is_ignored):
            continue

        if active_cause == reported_cause:
            debounce_hours[column] = 0
        elif active_cause != HEALTHY or max_evidence < th.UNTRUSTED_EVIDENCE:
            debounce_hours[column] += 1  # an hour with rising evidence is not a healthy one
        is_slow = is_warning[column] and reported_cause != SILENT and active_cause != SILENT
        required_hours = th.WARNING_DEBOUNCE_HOURS if is_slow else th.DEBOUNCE_HOURS
        if reported_cause == HEALTHY or debounce_hours[column] >= required_hours:
            if reported_cause == HEALTHY:
                onset[column] = test_onset[active_cause, column]
            cause[column] = reported_cause = active_cause
            cause_hours[column] = debounce_hours[column] = 0
            is_changed[column] = True
        if active_cause == HEALTHY:
            continue

        hard_fault_hours[column] += active_cause < LOW
        if evidence[active_cause, column] == 1:
            last_fault_end[column] = hour_end
        if active_cause != reported_cause:
            continue
        value = (
            observed[column].last_impossible
            if active_cause == IMPOSSIBLE
            else observed[column].mean
        )
        if active_cause == SILENT or not np.isnan(value) or not cause_hours[column]:
            cause_hours[column] += 1
            # A wrong level shows best in a day's means, and any other fault in the latest hour.
            is_level_fault = active_cause == ZERO or LOW <= active_cause < ERRATIC
            mean_hours = min(cause_hours[column], 24.0) if is_level_fault else 1.0
            observed_value[column] = _update_mean(observed_value[column], value, mean_hours)
            expected_value[column] = _update_mean(
                expected_value[column], expected[column].value, mean_hours
            )

        if active_cause < LOW:
            has_persisted = hard_fault_hours[column] >= th.MIN_HARD_FAULT_HOURS
        else:
            has_persisted = (
                evidence[active_cause, column] == 1
                and hour_end - onset[column] >= th.MIN_INCONSISTENCY_AGE
                and persistence_evidence[active_cause - LOW, column] == 1
            )
        is_minor = affected_vehicles[column] < th.MIN_AFFECTED_VEHICLES
        if has_persisted and not (is_warning[column] or is_minor):
            is_warning[column] = 1
            is_changed[column] = True
    return is_changed


@compiled
def _update_mean(mean: float, value: float, count: float) -> float:
    """With a `count` of 1, a NaN `mean` is replaced too."""
    return value if count == 1 else mean + (value - mean) / count


@compiled
def _update_persistence(
    persistence_evidence: FloatArray,
    error_sum: FloatArray,
    excess_sum: FloatArray,
    scale_sum: FloatArray,
) -> None:
    """Score each channel's relative error of the day, and reset the three sums."""
    for column in range(len(error_sum)):
        for row, error in enumerate((-error_sum[column], error_sum[column], excess_sum[column])):
            score = error / scale_sum[column] - th.TOLERATED_ERROR_SHARE
            persistence_evidence[row, column], _ = update_cusum(
                th.PERSISTENCE_TEST, persistence_evidence[row, column], False, score
            )
        error_sum[column] = excess_sum[column] = scale_sum[column] = 0


@compiled
def _find_replaced_values(
    cause: FloatArray,
    is_warning: FloatArray,
    evidence: FloatArray,
    active_hours: FloatArray,
    steady_level: FloatArray,
    values: FloatArray,
) -> BoolArray:
    mask = np.zeros(values.shape, np.bool_)
    for column in range(values.shape[1]):
        reported_cause = int(cause[column])
        replace_all = active_hours[STUCK, column] > 0
        if reported_cause >= LOW and is_warning[column] and active_hours[reported_cause, column]:
            replace_all |= evidence[reported_cause, column] >= th.MIN_REPLACEMENT_EVIDENCE
        # Otherwise only readings that show the fault are replaced: any other may be the first of
        # a detector that works again.
        replace_zeros = active_hours[ZERO, column] > 0
        replace_repeats = active_hours[FROZEN, column] + active_hours[CONSTANT, column] > 0
        level = steady_level[column]
        for row in range(len(values) if replace_all or replace_zeros or replace_repeats else 0):
            value = values[row, column]
            is_repeat = abs(value - level) <= th.CONSTANT_TOLERANCE * abs(level)
            mask[row, column] = (
                replace_all or (replace_zeros and value == 0) or (replace_repeats and is_repeat)
            )
    return mask
