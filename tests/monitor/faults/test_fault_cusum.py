import numpy as np
import pytest
from monitored import build_expected, build_hour, build_metadata
from support import MONDAY

from sensorpca.expectation.expectation import HourExpectation
from sensorpca.monitor.faults.fault_cusum import INCONSISTENCIES, FaultCusum
from sensorpca.monitor.faults.scores import CAUSE_NAMES, Cause
from sensorpca.util.durations import HOUR

CHANNELS = ("a.count",)
CHANNEL_INFO = build_metadata(CHANNELS).channel_info


def add_hour(cusum, mean, index=0, *, is_paused=False, is_holiday=False, **expected):
    """Add an hour of 12 rows, which are constant only if `mean` is 0. Returns its masks."""
    hour = build_hour([mean], index, row_count=12, is_constant=mean == 0)
    expectation = HourExpectation(0, is_holiday, 1.0, build_expected([mean], **expected))
    return cusum.update(hour, expectation, CHANNEL_INFO, np.array([False]), np.array([is_paused]))


@pytest.fixture
def cusum():
    """The CUSUM of a channel that has reported for two healthy hours."""
    cusum = FaultCusum(channels=CHANNELS)
    for mean in (95, 105):
        add_hour(cusum, mean)
    return cusum


def test_evidence_onset_and_active_hours_match_a_scalar_cusum(cusum):
    evidence, onset, active_hours, activation_count = 0.0, 0, 0, 0
    for index, mean in enumerate(np.random.default_rng(0).normal(80, 30, 400)):
        # The log likelihood ratio of a mean of 60 against one of 100.
        score = ((mean - 100) ** 2 - (mean - 60) ** 2) / (2 * 20**2)
        if evidence == 0 and score > 0:
            onset = MONDAY + index * HOUR
        evidence = np.clip(evidence + np.clip(score / 9, -1 / 3, 1 / 3), 0, 1).round(12)
        active_hours = active_hours + 1 if evidence == 1 or (active_hours and evidence) else 0
        activation_count += active_hours == 1
        add_hour(cusum, mean, index, std_error=20)
        assert cusum.evidence[Cause.low, 0] == pytest.approx(evidence)
        assert cusum.onset[Cause.low, 0] == onset
        assert cusum.active_hours[Cause.low, 0] == active_hours
    assert activation_count >= 3


@pytest.mark.parametrize(
    ("means", "cause", "expected_hours"),
    [
        ([np.nan], Cause.silent, 1),
        ([0], Cause.zero, 1),
        ([20, 30], Cause.low, 3),
        ([300, 400], Cause.high, 5),
        ([20, 300], Cause.erratic, 6),  # at 1.5 an hour, towards the threshold 9
        ([105.1, 105.2], Cause.constant, 24),
    ],
)
def test_a_clear_fault_activates_after_its_minimum_duration(cusum, means, cause, expected_hours):
    for mean in np.resize(means, expected_hours):
        assert not cusum.active_hours.any()
        add_hour(cusum, mean)
    assert np.flatnonzero(cusum.active_hours).tolist() == [cause]
    assert cusum.get_suspect_mask().item() == (cause != Cause.silent)
    assert cusum.get_established_fault_mask().item() == (cause < Cause.low)


def test_an_inconsistency_is_established_after_more_than_30_active_hours(cusum):
    for mean in np.resize([20, 30], 2 + 30):
        add_hour(cusum, mean)
    assert not cusum.get_established_fault_mask().item()
    add_hour(cusum, 20)
    assert cusum.get_established_fault_mask().item()


def test_a_reset_channel_is_not_tested_until_it_has_reported_in_two_hours(cusum):
    add_hour(cusum, 0)
    cusum.reset_channels(np.array([True]))
    for mean in (20, np.nan, np.nan):
        add_hour(cusum, mean)
    assert not cusum.evidence.any()
    add_hour(cusum, 20)
    assert cusum.evidence[Cause.low, 0] == pytest.approx(1 / 3)


@pytest.mark.parametrize("mean", [0, 100, np.nan])
def test_a_paused_channel_keeps_its_evidence_and_is_not_learned(cusum, mean):
    add_hour(cusum, 20)
    evidence_before = cusum.evidence.copy()
    masks = add_hour(cusum, mean, is_paused=True)
    np.testing.assert_array_equal(cusum.evidence, evidence_before)
    assert not masks.is_trusted.item() and not masks.is_usable.item()


def test_a_holiday_adds_evidence_only_for_hard_faults(cusum):
    add_hour(cusum, 0, is_holiday=True)
    assert np.flatnonzero(cusum.evidence).tolist() == [Cause.zero]


def test_hours_are_untrusted_before_an_inconsistency_activates(cusum):
    is_trusted = [add_hour(cusum, mean, std_error=20).is_trusted.item() for mean in (45, 44)]
    # The evidence for `low` is 1/3, then 2/3.
    assert is_trusted == [True, False] and not cusum.active_hours.any()


def test_zeros_may_be_routine_for_60_hours(cusum):
    assert [add_hour(cusum, 0).is_usable.item() for _ in range(62)] == [True] * 60 + [False] * 2


def test_the_recalibration_is_a_weighted_ridge_regression(cusum):
    generator = np.random.default_rng(0)
    expected = generator.uniform(200, 1000, 100)
    observed = 0.4 * expected + 15 + generator.normal(0, 5, 100)
    for mean, value in zip(observed, expected, strict=True):
        add_hour(cusum, mean, value=value)
    expected, observed = expected[2:], observed[2:]  # the test activates in the third hour
    weights = 0.99 ** np.arange(len(expected))[::-1]
    assert cusum.regression_hours.item() == pytest.approx(weights.sum())
    weights /= weights.sum()
    assert cusum.estimate_level_ratios() == pytest.approx(weights @ observed / (weights @ expected))

    # The penalty equals one more observation, which pulls the slope to the ratio of the means.
    design = np.column_stack([expected, np.ones(len(expected))])
    (gain, offset), *_ = np.linalg.lstsq(
        np.vstack([np.sqrt(weights)[:, None] * design, [0.1 * weights @ expected, 0]]),
        np.append(np.sqrt(weights) * observed, 0.1 * weights @ observed),
    )
    noise_variance = weights @ (observed - gain * expected - offset) ** 2
    fit = cusum.fit_recalibration(0)
    assert [fit.gain, fit.offset, fit.noise_variance] == pytest.approx(
        [gain, offset, noise_variance]
    )

    cusum.reset_tests(np.array([True]), INCONSISTENCIES)
    add_hour(cusum, 100)
    assert np.isnan(cusum.estimate_level_ratios().item())


@pytest.mark.parametrize(("gain", "is_reverted"), [(0.5, True), (0.3, False), (1, False)])
def test_a_channel_has_reverted_if_its_level_ratio_cancels_its_gain(cusum, gain, is_reverted):
    cusum.gain[:] = gain
    for mean in np.resize([195, 205], 24):
        add_hour(cusum, mean)
    assert cusum.get_reverted_mask().item() == is_reverted


def test_stored_rows_are_mapped_by_cause_name():
    stored = dict.fromkeys(["evidence", "onset", "active_hours"], np.array([[0.25], [0.5]]))
    cusum = FaultCusum(channels=CHANNELS, cause_names=("low", "zero"), **stored)
    expected = [{"low": 0.25, "zero": 0.5}.get(name, 0) for name in CAUSE_NAMES]
    for name in stored:
        assert getattr(cusum, name)[:, 0].tolist() == expected
