"""One hour's scores. Unless overridden, the expected value is 100 and its standard error 10."""

from math import inf, log, nan, pi

import numpy as np
import pytest
from monitored import build_expected, build_hour, build_metadata

from sensorpca.monitor.faults.fault_cusum import FaultCusum
from sensorpca.monitor.faults.scores import (
    Cause,
    compute_detector_flags,
    score_hard_faults,
    score_inconsistencies,
)


def compute_scores(
    means, *, row_count=1, observed=None, state=None, dispersion=1.0, is_suspect=False, **expected
):
    """Return the scores, shape (cause_count, channel_count), of `means` by channel name.

    `observed`, `state` and `expected` override fields of the hour, the CUSUM and the expectation.
    """
    channel_info = build_metadata(means).channel_info
    hour = build_hour(list(means.values()), row_count=row_count, **(observed or {}))
    expected = build_expected(list(means.values()), **expected)
    cusum = FaultCusum(channels=tuple(means))
    for name, value in ({"nonzero_hours": 1} | (state or {})).items():
        getattr(cusum, name)[:] = value
    flags = compute_detector_flags(hour.observed, expected, channel_info)
    scores = np.empty((len(Cause), len(means)))
    score_hard_faults(
        hour.observed,
        expected,
        channel_info,
        flags,
        row_count,
        cusum.evidence,
        cusum.reported_hours,
        cusum.nonzero_hours,
        cusum.last_constant_value,
        cusum.last_expected_value,
        cusum.steady_level,
        scores_out=scores,
        is_repeat_out=np.zeros(len(means), bool),
    )
    suspect_mask = np.full(len(means), is_suspect)
    score_inconsistencies(expected, channel_info, flags, dispersion, suspect_mask, scores)
    return scores


def compute_log_likelihood_ratio(z_score, shift):
    """Of N(`shift`, 1) against N(0, 1)."""
    return (z_score**2 - (z_score - shift) ** 2) / 2


def test_an_expected_reading_is_evidence_against_every_cause():
    scores = compute_scores({"a.count": 100, "a.occupancy": 10}, value=np.array([100, 10]))
    assert (scores < 0).all() and (scores[: Cause.low] == -inf).all()


@pytest.mark.parametrize(
    ("probability", "row_count", "expected_score"),
    [(0.5, 1, log(2)), (0.5, 12, 3 * log(2)), (1e-6, 1, 4)],
)
def test_a_missing_hour_scores_only_silence(probability, row_count, expected_score):
    scores = compute_scores({"a.count": nan}, row_count=row_count, absence_probability=probability)
    assert scores[Cause.silent, 0] == pytest.approx(expected_score)
    assert np.isnan(scores[Cause.silent + 1 :]).all()


@pytest.mark.parametrize(("speed", "cause"), [(nan, Cause.silent), (0, Cause.zero)])
def test_a_speed_without_vehicles_gives_no_information(speed, cause):
    assert np.isnan(compute_scores({"a.speed": speed, "a.count": 0})[cause, 0])
    assert compute_scores({"a.speed": speed, "a.count": 100})[cause, 0] > 0


def test_a_quarter_of_impossible_values_is_a_fault():
    scores = compute_scores({"a": 100, "b": 100}, observed={"impossible_share": [0.24, 0.25]})
    assert scores[Cause.impossible].tolist() == [-inf, inf]


def test_full_occupancy_marks_all_channels_of_its_detector_as_stuck():
    means = {"a.count": 5, "a.occupancy": 99, "b.count": 5, "b.occupancy": 98, "c.count": 5}
    np.testing.assert_array_equal(compute_scores(means)[Cause.stuck], [inf, inf, -inf, -inf, nan])


@pytest.mark.parametrize(
    ("options", "expected_score"),
    [
        pytest.param({"std_error": 50}, 0.75 * 2**2, id="Gaussian"),
        pytest.param({"std_error": 50, "baseline": 25}, 0.75, id="low baseline"),
        pytest.param({"zero_probability": 0.1}, 1.5 * log(10), id="rate of zeros"),
        pytest.param({"value": 2, "std_error": 0.1}, 2, id="Poisson"),
        pytest.param({"state": {"nonzero_hours": 0}}, 12 / 72, id="always zero"),
    ],
)
def test_the_zero_score_is_the_lowest_of_its_models(options, expected_score):
    assert compute_scores({"a.count": 0}, **options)[Cause.zero, 0] == pytest.approx(expected_score)


@pytest.mark.parametrize(
    ("probability", "last_expected_value", "expected_score"),
    [
        pytest.param(0.5, 100, log(2), id="rate of repeats"),
        pytest.param(0.01, 100, log(2 * pi * 100 + 1) / 2, id="Poisson"),
        pytest.param(0.5, 80, log(2) + 2**2 / 2, id="expected change"),
        pytest.param(0.5, 0, log(2) + 3**2 / 2, id="clipped change"),
    ],
)
def test_only_a_repeated_value_scores_as_frozen(probability, last_expected_value, expected_score):
    state = {"last_constant_value": 100, "last_expected_value": last_expected_value}
    means = {"a.count": 100, "b.count": 101}
    scores = compute_scores(means, state=state, repeat_probability=probability)
    assert scores[Cause.frozen] == pytest.approx([expected_score, -inf])


def test_counts_within_half_a_percent_of_their_level_are_constant_but_speeds_are_not():
    means = {"a.count": 100.4, "b.count": 100.6, "c.speed": 100.4}
    scores = compute_scores(means, state={"steady_level": 100})
    assert scores[Cause.constant].tolist() == [inf, -inf, -inf]


@pytest.mark.parametrize(
    ("std_error", "dispersion", "is_suspect", "shift"),
    [(20, 1.0, False, 2), (10, 2.0, False, 2), (80, 1.0, False, 1.5), (80, 1.0, True, 0.5)],
)
@pytest.mark.parametrize("mean", [30, 100, 190])
def test_low_and_high_are_gaussian_likelihood_ratios(
    mean, std_error, dispersion, is_suspect, shift
):
    scores = compute_scores(
        {"a.count": mean}, std_error=std_error, dispersion=dispersion, is_suspect=is_suspect
    )
    z_score = (mean - 100) / (std_error * dispersion)
    expected_low = compute_log_likelihood_ratio(z_score, -shift)
    expected_high = compute_log_likelihood_ratio(z_score, shift) - shift**2 / 4
    assert scores[[Cause.low, Cause.high], 0] == pytest.approx([expected_low, expected_high])


def test_the_erratic_score_is_the_clipped_excess_over_three_standard_errors():
    scores = compute_scores({"a.count": 110, "b.count": 60, "c.count": 140, "d.count": 300})
    assert scores[Cause.erratic] == pytest.approx([-2, 1, 1, 1.5])


def test_a_reading_that_matches_the_baseline_or_has_no_reliable_expectation_is_not_low():
    means = {"a.count": 40, "b.count": 40, "c.count": 40}
    scores = compute_scores(means, baseline=[100, 40, 100], is_reliable=[True, True, False])
    np.testing.assert_allclose(scores[Cause.low], [3 * (6 - 2), 3 * (1 - 2), nan])


@pytest.mark.parametrize(
    ("means", "is_capped"),
    [
        ({"a.count": 40, "a.speed": 70}, True),
        ({"a.count": 40, "a.speed": 0}, False),
        ({"a.count": 40, "b.speed": 70}, False),
        ({"j-1.count": 40, "j-2.count": 40}, True),
        ({"j-1.count": 40, "j-2.count": 100}, False),
        ({f"j-{lane}.count": mean for lane, mean in enumerate([40, 40, 100, 100, 100])}, False),
        ({f"j-{lane}.count": mean for lane, mean in enumerate([40, 40, 40, 100, 100])}, True),
    ],
)
def test_a_jam_or_a_group_wide_deviation_takes_seven_hours_to_activate(means, is_capped):
    assert compute_scores(means)[Cause.low, 0] == pytest.approx(9 / 7 if is_capped else 12)
