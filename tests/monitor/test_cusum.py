import math

import numpy as np
import pytest

from sensorpca.monitor.cusum import CusumParameters, update_cusum

PARAMETERS = CusumParameters(threshold=5.0, min_steps_to_activate=3.0, min_steps_to_deactivate=2.0)


def compute_states(parameters, scores):
    state = 0.0, False
    return [state := update_cusum(parameters, *state, float(score)) for score in scores]


def test_evidence_below_the_threshold_equals_the_page_statistic():
    scores = np.random.default_rng(0).normal(-0.3, 1, 500)
    sums = np.cumsum(scores)
    page_statistic = sums - np.minimum.accumulate(np.minimum(sums, 0))
    evidence = [value for value, _ in compute_states(CusumParameters(100.0, 1.0, 1.0), scores)]
    np.testing.assert_allclose(100 * np.array(evidence), page_statistic, atol=1e-6)


def test_infinite_scores_take_the_minimum_step_counts():
    active = [
        is_active for _, is_active in compute_states(PARAMETERS, [math.inf] * 9 + [-math.inf] * 2)
    ]
    assert active == [False] * 2 + [True] * 8 + [False]


@pytest.mark.parametrize("earlier_scores", [[], [1], [9, 9, 9]])
def test_a_nan_score_changes_nothing(earlier_scores):
    *_, state_before, state_after = compute_states(PARAMETERS, [0, *earlier_scores, math.nan])
    assert state_after == state_before
