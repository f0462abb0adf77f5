import numpy as np
import pytest
from monitored import ReducerRun, simulate_hourly_counts, to_elapsed_hours

from sensorpca.monitor.drift.daily import ExplainedReference
from sensorpca.monitor.drift.drift_monitor import ExplainedLossCusum


def test_the_reference_does_not_follow_a_slow_decline():
    reference = ExplainedReference()
    for explained in np.linspace(0.9, 0.8, 200):
        reference.update(explained, can_decrease=False)
    assert reference.value == pytest.approx(0.9, abs=0.001)


@pytest.mark.parametrize(("loss", "expected_day"), [(0.03, None), (0.06, 4), (0.5, 4)])
def test_only_a_large_persistent_loss_activates_the_cusum(loss, expected_day):
    cusum = ExplainedLossCusum()
    activation_days = (day for day in range(1, 99) if cusum.update(day, 0.9, 0.9 - loss))
    assert next(activation_days, None) == expected_day


@pytest.mark.slow
@pytest.mark.parametrize("components", ["3", "0.97"])
def test_gradually_rising_noise_is_drift_even_if_the_component_count_grows(components):
    block, _ = simulate_hourly_counts(90)
    noise_std = np.clip(np.arange(len(block)) / 24 - 21, 0, None)[:, None] / 69 * 0.3
    noise = np.random.default_rng(0).normal(size=block.values.shape)
    block.values[:] = (block.values * np.exp(noise_std * noise)).round()
    run = ReducerRun(block, f"model.components={components}")
    event = next(event for event in run.openings if event.kind == "drift")
    assert event.cause == "explained" and to_elapsed_hours(event.time, 0) / 24 > 35
    assert event.evidence["explained_before"] - event.evidence["explained_after"] > 0.035
