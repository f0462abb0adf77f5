import numpy as np
import pytest
from monitored import build_expected, build_hour, build_metadata
from support import MONDAY

from sensorpca.expectation.expectation import HourExpectation
from sensorpca.monitor.drift.residual_cusum import ResidualCusum
from sensorpca.util.durations import HOUR


def create_cusum(detector_count, measures=("count",)):
    channels = (f"d{index}.{measure}" for measure in measures for index in range(detector_count))
    return ResidualCusum(channels=tuple(channels))


def add_hour(cusum, errors, *, excluded_columns=(), is_holiday=False, dispersion=1.0, **expected):
    """Add an hour with `errors` in the first channels. Returns whether drift is confirmed."""
    means = np.full(len(cusum.channels), 100.0)
    means[: len(errors)] += errors
    return cusum.update(
        build_hour(means, cusum.hour_count),
        HourExpectation(0, is_holiday, dispersion, build_expected(means, **expected)),
        build_metadata(cusum.channels).channel_info,
        is_excluded=np.isin(np.arange(len(means)), excluded_columns),
    )


def test_the_channel_tests_match_a_numpy_cusum():
    cusum = create_cusum(5)
    errors = np.random.default_rng(0).normal(0, [5, 15, 20, 30, 80], (60, 5))
    evidence, is_active = np.zeros(5), np.zeros(5, bool)
    for row in errors:
        add_hour(cusum, row, dispersion=1.25)
        steps = np.clip((np.abs(row) / 12.5 - 1.5) / 6, -1 / 24, 1 / 3)
        evidence = np.clip(evidence + steps, 0, 1).round(12)
        is_active = (evidence == 1) | (is_active & (evidence > 0))
        np.testing.assert_allclose(cusum.evidence, evidence, atol=1e-9)
        np.testing.assert_array_equal(cusum.active_mask, is_active)
    assert 0 < is_active.sum() < 5
    weights = (7 / 8) ** np.arange(60)[::-1] / 8
    np.testing.assert_allclose(cusum.active_squared_errors, weights @ errors**2 * is_active)
    np.testing.assert_allclose(np.roll(cusum.recent_means, -60, axis=0), 100 + errors[-24:])


def test_drift_is_pending_from_the_second_hour_and_confirmed_in_the_tenth():
    cusum = create_cusum(20)
    for _ in range(5):
        add_hour(cusum, [])
    states = [(add_hour(cusum, [60, -60, 60]), cusum.is_pending) for _ in range(10)]
    # The channel tests activate in the third hour, which is the first of the area test's eight.
    assert states == [(False, False)] + [(False, True)] * 8 + [(True, True)]
    assert cusum.median_onset == MONDAY + 5 * HOUR
    cusum.reset_tests()
    assert not (cusum.evidence.any() or cusum.active_mask.any())
    assert not (cusum.area_evidence or cusum.is_pending)


@pytest.mark.parametrize(
    ("detector_count", "measures", "error_count", "is_drift"),
    [
        (20, ["count"], 2, False),
        (20, ["count"], 3, True),
        (90, ["count"], 6, False),
        (90, ["count"], 7, True),
        (30, ["count", "speed", "occupancy"], 3, True),
        (2, ["count", "speed", "occupancy"], 6, False),
    ],
)
def test_drift_needs_three_detectors_and_7_percent_of_one_measure(
    detector_count, measures, error_count, is_drift
):
    cusum = create_cusum(detector_count, measures)
    assert any(add_hour(cusum, [60] * error_count) for _ in range(12)) == is_drift


@pytest.mark.parametrize(
    "options",
    [{"is_holiday": True}, {"baseline": 155}, {"std": 301}, {"cross_prediction": np.nan}],
    ids=["holiday", "near the baseline", "small for the channel", "no cross prediction"],
)
def test_an_explained_or_untestable_error_adds_no_evidence(options):
    cusum = create_cusum(3)
    add_hour(cusum, [60] * 3, **options)
    assert not cusum.evidence.any()


def test_an_excluded_channel_loses_its_evidence_and_is_not_buffered():
    cusum = create_cusum(3)
    for _ in range(3):
        add_hour(cusum, [60] * 3)
    add_hour(cusum, [60] * 3, excluded_columns=[0])
    assert cusum.evidence.tolist() == cusum.is_active.tolist() == [0, 1, 1]
    np.testing.assert_array_equal(cusum.recent_means[3], [np.nan, 160, 160])


def test_tests_that_stay_active_after_a_jam_do_not_confirm_drift():
    cusum = create_cusum(20)
    assert not any(add_hour(cusum, [error] * 5) for error in [60] * 6 + [0] * 20)
    assert cusum.active_mask.sum() == 5 and cusum.area_evidence == 4 / 8
