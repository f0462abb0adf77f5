import statistics

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from monitored import DAY_15_ROW, simulate_hourly_counts

from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.expectation.expectation import Expectation, _select_median
from sensorpca.util.durations import HOUR


def record_expectations(block, monkeypatch):
    """Return the `HourExpectation` of each row from `DAY_15_ROW` on."""
    recorded = []
    predict_hour = Expectation.predict_hour

    def record_prediction(*arguments):
        recorded.append(predict_hour(*arguments))
        return recorded[-1]

    monkeypatch.setattr(Expectation, "predict_hour", record_prediction)
    list(create_reducer(load_config(None, []), HOUR, "UTC", filled=False).process_block(block))
    return recorded[DAY_15_ROW - len(block) :]


def test_the_error_is_below_the_seasonal_naive_error_and_z_scores_are_calibrated(monkeypatch):
    block, _ = simulate_hourly_counts()
    expected = np.array([hour.expected for hour in record_expectations(block, monkeypatch)])
    observed, week_ago = block.values[DAY_15_ROW:], block.values[DAY_15_ROW - 168 : -168]
    assert np.abs(expected["value"] - observed).mean() < 0.75 * np.abs(week_ago - observed).mean()
    assert 0.7 < expected["z_score"].std() < 1.2


def test_a_faulty_channel_biases_no_expectation(monkeypatch):
    block, columns_by_volume = simulate_hourly_counts()
    original = block.values[DAY_15_ROW:].copy()
    block.values[DAY_15_ROW:, columns_by_volume[0]] *= 3
    expected = np.array(
        [hour.expected["value"] for hour in record_expectations(block, monkeypatch)]
    )
    np.testing.assert_allclose(expected[:96].sum(axis=0), original[:96].sum(axis=0), rtol=0.1)


def test_a_monday_with_sunday_traffic_is_a_holiday(monkeypatch):
    block, _ = simulate_hourly_counts()
    block.values[DAY_15_ROW : DAY_15_ROW + 24] = block.values[144:168] + 1
    is_holiday = np.array([hour.is_holiday for hour in record_expectations(block, monkeypatch)])
    assert is_holiday[6:10].all() and is_holiday[24:].mean() < 0.05


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40))
def test_select_median_returns_the_upper_median(values):
    assert _select_median(np.array(values, float), 0.0) == statistics.median_high(values)
