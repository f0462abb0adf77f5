"""The fault causes, and one hour's CUSUM score for each cause and channel.

A score is a log likelihood ratio of the fault against normal operation. It is infinite where a rule
decides, and NaN where the hour gives no information. `observed`, `expected` and `info` are one
channel's records of OBSERVED_DTYPE, EXPECTED_DTYPE and `ChannelMetadata.channel_info`.
"""

import enum

import numpy as np

from sensorpca.expectation.slot_statistics import OUTLIER_Z
from sensorpca.monitor import thresholds as th
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray, StructArray, StructScalar
from sensorpca.util.compiled import compiled


class Cause(enum.IntEnum):
    """In order of precedence: a channel's cause is the first that is active.

    Those before `low` are *hard faults*, which show in the channel's own readings. The last three
    are *inconsistencies* with its expectation, which drift and holidays can also cause.
    """

    silent = 0
    impossible = enum.auto()
    stuck = enum.auto()
    zero = enum.auto()
    frozen = enum.auto()
    constant = enum.auto()
    low = enum.auto()
    high = enum.auto()
    erratic = enum.auto()


# Plain integers, for compiled code.
SILENT, IMPOSSIBLE, STUCK, ZERO, FROZEN, CONSTANT, LOW, HIGH, ERRATIC = map(int, Cause)
CAUSE_COUNT = len(Cause)
CAUSE_NAMES = tuple(cause.name for cause in Cause)
CAUSE_TESTS = tuple(th.FAULT_TESTS[name] for name in CAUSE_NAMES)

# Detector flags: each is set if it holds for any of the detector's channels.
_IS_JAMMED = 1
_HAS_ZERO_COUNT = 2
_IS_FULLY_OCCUPIED = 4
_HAS_OCCUPANCY = 8
_IS_INCONSISTENT = 16
_IS_TESTED = 32

_FAULTY, _HEALTHY = np.inf, -np.inf
_INCONSISTENT_SCORE = 1.35  # from which a detector counts towards a group-wide deviation


@compiled
def compute_detector_flags(
    all_observed: StructArray, all_expected: StructArray, channel_info: StructArray
) -> IntArray:
    """The flags of each detector, indexed by `detector_index`."""
    flags = np.zeros(len(channel_info), np.int64)
    for column in range(len(channel_info)):
        observed, expected, info = all_observed[column], all_expected[column], channel_info[column]
        # A queue still moves. A speed of zero means that no vehicle has passed.
        is_slow = info.is_speed and expected.z_score < -2 and observed.mean > 0
        flags[info.detector_index] |= (
            _IS_JAMMED * (is_slow or (info.is_occupancy and expected.z_score > 2))
            | _HAS_ZERO_COUNT * (info.is_count and observed.mean == 0)
            | _IS_FULLY_OCCUPIED * (info.is_occupancy and observed.mean >= th.STUCK_OCCUPANCY)
            | _HAS_OCCUPANCY * (info.is_occupancy and not np.isnan(observed.mean))
        )
    return flags


@compiled
def score_hard_faults(
    all_observed: StructArray,
    all_expected: StructArray,
    channel_info: StructArray,
    detector_flags: IntArray,
    row_count: int,
    evidence: FloatArray,
    reported_hours: FloatArray,
    nonzero_hours: FloatArray,
    last_constant_value: FloatArray,
    last_expected_value: FloatArray,
    steady_level: FloatArray,
    scores_out: FloatArray,
    is_repeat_out: BoolArray,
) -> None:
    """Set `scores_out[cause, column]` for every hard fault and every channel.

    Also advances `reported_hours` to `steady_level`, which are fields of `FaultCusum`.
    """
    for column in range(len(channel_info)):
        observed, expected, info = all_observed[column], all_expected[column], channel_info[column]
        mean, flags = observed.mean, detector_flags[info.detector_index]
        reported_hours[column] += observed.has_reading
        nonzero_hours[column] += abs(mean) > 0
        # Without a vehicle there is no speed, and detectors encode that in many ways.
        one_if_informative = np.nan if info.is_speed and flags & _HAS_ZERO_COUNT else 1.0
        healthy_if_observed = np.nan if np.isnan(mean) else _HEALTHY

        absence_nats = min(-np.log(expected.absence_probability), th.MAX_NATS_PER_ABSENCE)
        score = absence_nats * min(row_count, 3) * one_if_informative
        scores_out[SILENT, column] = _HEALTHY if observed.has_reading else score

        score = _FAULTY if observed.impossible_share >= th.IMPOSSIBLE_SHARE else _HEALTHY
        scores_out[IMPOSSIBLE, column] = (
            score * one_if_informative if observed.has_reading else np.nan
        )

        score = _HEALTHY if flags & _HAS_OCCUPANCY else np.nan
        scores_out[STUCK, column] = _FAULTY if flags & _IS_FULLY_OCCUPIED else score

        scores_out[ZERO, column] = healthy_if_observed
        if observed.is_constant and mean == 0:
            score = _score_zero(expected, info, row_count)
            if not nonzero_hours[column]:
                score = CAUSE_TESTS[ZERO].threshold / th.INITIAL_ZERO_HOURS
            elif flags & _IS_JAMMED and not info.is_speed:
                score = np.minimum(score, CAUSE_TESTS[ZERO].threshold / th.MIN_TRAFFIC_LIKE_HOURS)
            scores_out[ZERO, column] = score * one_if_informative

        scores_out[FROZEN, column] = healthy_if_observed
        equals_last_hour = mean == last_constant_value[column]
        is_repeat = observed.is_constant and mean != 0 and (equals_last_hour or row_count >= 4)
        is_repeat_out[column] = is_repeat
        if is_repeat and (equals_last_hour or not evidence[FROZEN, column]):
            score = _score_repeat(mean, expected, info, row_count, last_expected_value[column])
            scores_out[FROZEN, column] = score * one_if_informative

        # A speed need not have a daily cycle, and neither need a measure that is not traffic.
        level = steady_level[column]
        is_steady = abs(mean - level) < th.CONSTANT_TOLERANCE * abs(level)
        is_steady &= info.counts_vehicles | info.is_occupancy
        is_steady |= is_repeat & (mean == level)
        scores_out[CONSTANT, column] = _FAULTY if is_steady else healthy_if_observed

        last_expected_value[column] = expected.value
        if not np.isnan(mean):
            last_constant_value[column] = mean if observed.is_constant else np.nan
            steady_level[column] = level if is_steady else mean


@compiled
def _score_zero(expected: StructScalar, info: StructScalar, row_count: int) -> float:
    """The minimum of three scores: by the Gaussian error, the rate of zeros, and Poisson's law."""
    level = np.fmin(expected.value, 2 * expected.baseline)
    score = 0.75 * np.minimum(abs(level) / expected.std_error, 10.0) ** 2
    score = np.minimum(score, -1.5 * np.log(expected.zero_probability))
    vehicles_per_unit = th.MIN_VEHICLES_PER_PERCENT if info.is_occupancy else np.nan
    if info.is_count:
        vehicles_per_unit = row_count
    return float(np.fmin(score, level * vehicles_per_unit))


@compiled
def _score_repeat(
    mean: float, expected: StructScalar, info: StructScalar, row_count: int, last_expected: float
) -> float:
    """The lower score by the rate of repeats or Poisson's law, plus that of the expected change."""
    poisson_score = np.log(2 * np.pi * abs(mean) + 1) / 2 * row_count if info.is_count else np.nan
    score = np.fmin(-np.log(expected.repeat_probability), poisson_score)
    if info.is_occupancy and mean < 1:  # a nearly empty lane has few distinct occupancies
        score /= 2
    change_z = abs(expected.value - last_expected) / expected.std_error
    change_z = np.fmax(np.minimum(change_z, OUTLIER_Z), 0.0)
    return float(np.minimum(score, th.MAX_NATS_PER_REPEAT * row_count) + change_z**2 / 2)


@compiled
def get_error_scale(expected: StructScalar, info: StructScalar) -> float:
    """The denominator of a relative error. Only for traffic is zero a natural origin."""
    return float(np.fmin(abs(expected.value), np.inf if info.is_traffic else 3 * expected.std))


@compiled
def score_inconsistencies(
    all_expected: StructArray,
    channel_info: StructArray,
    detector_flags: IntArray,
    dispersion: float,
    is_suspect: BoolArray,
    scores_out: FloatArray,
) -> None:
    """Set the rows LOW, HIGH and ERRATIC of `scores_out`."""
    inconsistent_by_group = np.zeros(len(channel_info), np.int64)  # counts of detectors
    tested_by_group = np.zeros(len(channel_info), np.int64)
    for column in range(len(channel_info)):
        expected, info = all_expected[column], channel_info[column]
        z_score = expected.z_score / dispersion if expected.is_reliable else np.nan
        std_error = expected.std_error * dispersion
        min_shift = th.MIN_SHIFT_IF_SUSPECT if is_suspect[column] else th.MIN_SHIFT
        shift = np.maximum(th.GAIN_ERROR * get_error_scale(expected, info) / std_error, min_shift)
        # Only the distance beyond both the cross prediction and the baseline counts.
        baseline_z = (expected.baseline - expected.value) / std_error
        z_below = np.fmin(baseline_z + shift / 4, 0.0) - z_score
        z_above = z_score - np.fmax(baseline_z - shift / 4, 0.0)
        # The Gaussian likelihood ratio of a shifted mean, with its slope limited for heavy tails.
        slope = np.minimum(shift, OUTLIER_Z)
        erratic_allowance = np.maximum(shift / 2, OUTLIER_Z - is_suspect[column])
        low = slope * (z_below - shift / 2)
        high = slope * (z_above - 0.75 * shift)
        erratic = np.minimum(np.maximum(z_below, z_above) - erratic_allowance, 1.5)
        scores_out[LOW, column] = low
        scores_out[HIGH, column] = high
        scores_out[ERRATIC, column] = erratic
        is_inconsistent = not is_suspect[column] and (
            low > _INCONSISTENT_SCORE or high > _INCONSISTENT_SCORE or erratic > _INCONSISTENT_SCORE
        )
        flags = _IS_INCONSISTENT * is_inconsistent | _IS_TESTED * (not np.isnan(z_score))
        new_flags = flags & ~detector_flags[info.detector_index]
        inconsistent_by_group[info.group_index] += new_flags & _IS_INCONSISTENT > 0
        tested_by_group[info.group_index] += new_flags & _IS_TESTED > 0
        detector_flags[info.detector_index] |= new_flags
    for column in range(len(channel_info)):
        info = channel_info[column]
        # Several detectors of one junction deviating together is more likely traffic than a fault.
        min_count = 2 + (tested_by_group[info.group_index] > 4)
        is_group_wide = inconsistent_by_group[info.group_index] >= min_count
        if detector_flags[info.detector_index] & _IS_JAMMED or is_group_wide:
            for cause in range(LOW, CAUSE_COUNT):
                max_score = CAUSE_TESTS[cause].threshold / th.MIN_TRAFFIC_LIKE_HOURS
                scores_out[cause, column] = np.minimum(scores_out[cause, column], max_score)
