"""The monitor's one sequential test: a clipped CUSUM (Page 1954).

Evidence is the running sum of log likelihood ratios of the alternative against the null hypothesis,
scaled so that the threshold is 1, and kept in [0, 1]. A test is *active* from when its evidence
reaches 1 until it is back at 0, and its *onset* is when the evidence left 0. Traffic has heavy
tails, so each step is clipped: no single observation can decide.
"""

from typing import NamedTuple

import numpy as np

from sensorpca.util.compiled import compiled


class CusumParameters(NamedTuple):
    threshold: float  # in the unit of the scores: nats, for a likelihood ratio
    min_steps_to_activate: float
    min_steps_to_deactivate: float


@compiled
def update_cusum(
    parameters: CusumParameters, evidence: float, is_active: bool, score: float
) -> tuple[float, bool]:
    """Return `evidence` and `is_active` after one more `score`. A NaN score changes nothing.

    >>> parameters = CusumParameters(4.0, min_steps_to_activate=2.0, min_steps_to_deactivate=4.0)
    >>> state = 0.0, False
    >>> [state := update_cusum(parameters, *state, score) for score in (9.0, 1.0, 9.0, -9.0)]
    [(0.5, False), (0.75, False), (1.0, True), (0.75, True)]
    """
    if np.isnan(score):
        return evidence, is_active
    step = max(score / parameters.threshold, -1 / parameters.min_steps_to_deactivate)
    evidence += min(step, 1 / parameters.min_steps_to_activate)
    # The margins absorb rounding, so that three thirds are one.
    evidence = 1.0 if evidence > 1 - 1e-9 else 0.0 if evidence < 1e-9 else evidence
    return evidence, evidence == 1 or (is_active and evidence > 0)
