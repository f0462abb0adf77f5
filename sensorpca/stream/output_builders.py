"""Builds the reducer's outputs from the results of its stages."""

from typing import cast

import numpy as np

from sensorpca.monitor.monitor import HourlyEvaluation
from sensorpca.pca.block import Block, Channels
from sensorpca.pca.scoring.scores import COVERAGE, EXPLAINED, SPE, T2, Scores
from sensorpca.stream.results import FIGURES, Filled, Hourly, Results, Status
from sensorpca.util.arrays import BoolArray, Float32Array, FloatArray, IntArray, StructArray
from sensorpca.util.compiled import compiled

_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MIN_OK_COVERAGE = 0.8
# For each of FIGURES, its column in `Scores.statistics`. Those of the two limits are overwritten.
_FIGURE_COLUMNS = np.array([COVERAGE, EXPLAINED, T2, T2, SPE, SPE])
_LIMIT_COLUMNS = [FIGURES.index("t2_limit"), FIGURES.index("spe_limit")]


def build_results(
    times: IntArray, basis_number: int, scores: Scores, limits: tuple[float, float] | FloatArray
) -> Results:
    """`limits` are those of T² and SPE: one pair, or an array of shape (row_count, 2)."""
    figures = scores.statistics.take(_FIGURE_COLUMNS, axis=1)
    figures[:, _LIMIT_COLUMNS] = limits
    is_degraded = scores.statistics[:, COVERAGE] < _MIN_OK_COVERAGE
    status = np.where(is_degraded, int(Status.degraded), int(Status.ok))
    status[np.isnan(scores.spe)] = int(Status.blind)
    return Results(times, status, basis_number, figures, scores.virtual)


def build_warm_up_results(block: Block) -> Results:
    status = np.where(np.isnan(block.values).all(axis=1), Status.blind, Status.warming)
    figures = np.full((len(block), len(FIGURES)), np.nan)
    return Results(block.times, status, None, figures, np.zeros((len(block), 0)))


def build_filled(
    block: Block, reported: FloatArray, imputed: FloatArray, is_closed: BoolArray | None
) -> Filled:
    """Take `imputed` in the gaps of `reported`, except on roads that are closed."""
    is_gap = np.isnan(reported)
    if is_closed is not None:
        is_gap &= ~is_closed
    values = np.where(is_gap, imputed, reported)
    return Filled(Block(block.times, block.channels, values), is_gap & ~np.isnan(imputed))


def build_hourly(evaluation: HourlyEvaluation, channels: Channels) -> Hourly:
    observed = evaluation.hour.observed
    if evaluation.closure_means is not None:
        observed = observed.copy()
        means = observed["mean"]
        observed["mean"] = np.where(np.isnan(means), evaluation.closure_means, means)
    table = np.empty((4, len(channels)), np.float32)
    _fill_table(observed, evaluation.expectation.expected, table)
    return Hourly(evaluation.hour.start, channels, cast(FloatArray, table))


@compiled
def _fill_table(
    all_observed: StructArray, all_expected: StructArray, table_out: Float32Array
) -> None:
    for column in range(len(all_observed)):
        observed, expected = all_observed[column], all_expected[column]
        baseline_z = (observed.mean - expected.calendar_baseline) / expected.std
        values = observed.mean, expected.value, baseline_z, observed.last_impossible
        for row in range(len(values)):
            # A code such as 1e300 is clipped, so that it stays finite.
            table_out[row, column] = np.maximum(
                np.minimum(values[row], _MAX_FLOAT32), -_MAX_FLOAT32
            )
