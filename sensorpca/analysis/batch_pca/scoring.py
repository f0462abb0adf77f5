"""Scoring of a table's rows under fitted models, and mergeable statistics of the scores."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Self

import msgspec
import numpy as np

from sensorpca.analysis.batch_pca.classes import Classifier, group_by_class
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Block
from sensorpca.pca.imputation.filler import Filler
from sensorpca.pca.scoring.scores import Scores
from sensorpca.stream.output_builders import build_results
from sensorpca.stream.results import FIGURES, Results, Status
from sensorpca.util.arrays import FloatArray, IntArray

_MAX_EXTREMES = 10


class Extreme(msgspec.Struct, frozen=True):
    """A row with one of the largest T² or SPE values."""

    value: float
    time: int
    channel: str  # the largest contributor
    share: float  # that channel's contribution to `value`


class ScoreStats(msgspec.Struct):
    """Statistics of one class's rows. In every pair, T² comes first and SPE second."""

    tail_size: int  # 1% of the class's row count, rounded up
    tail_values: FloatArray  # (2, at most `tail_size`): the largest values, ascending
    extremes: list[list[Extreme]]  # a pair of lists, by descending value
    # (4, channels): sums of squared residuals, of squared scaled values, and two random projections
    channel_sums: FloatArray

    @property
    def limits(self) -> tuple[float, float]:
        """The 99th percentiles of T² and SPE."""
        t2_tail, spe_tail = self.tail_values
        return float(t2_tail[0]), float(spe_tail[0])

    def merge(self, other: Self) -> None:
        candidates = np.hstack([self.tail_values, other.tail_values])
        self.tail_values = np.sort(candidates)[:, -self.tail_size :]
        self.extremes = [
            sorted(left + right, key=lambda extreme: -extreme.value)[:_MAX_EXTREMES]
            for left, right in zip(self.extremes, other.extremes, strict=True)
        ]
        self.channel_sums = self.channel_sums + other.channel_sums


class Scorer(msgspec.Struct, frozen=True):
    """The part of a fit that is sent to workers. Dictionaries are keyed by class label."""

    classify: Classifier
    min_coverage: float
    bases: dict[str, Basis]
    fillers: dict[str, Filler]

    def iter_class_scores(self, block: Block) -> Iterator[tuple[str, IntArray, Scores]]:
        """Yield the label, row indices and scores of each class in `block` that has a basis."""
        for label, row_indices in group_by_class(self.classify, block):
            if label in self.bases:
                basis = self.bases[label]
                rows = block.select_channels(basis.channels)[row_indices]
                filled = self.fillers[label].fill(rows, self.min_coverage)
                scores = Scores.from_rows(basis.nondegenerate, filled, ~np.isnan(rows))
                if basis.nondegenerate is not basis:
                    scores = msgspec.structs.replace(scores, virtual=basis.project(filled))
                yield label, row_indices, scores

    def compute_stats(self, row_counts: dict[str, int], block: Block) -> dict[str, ScoreStats]:
        """`row_counts` has each class's number of rows in the whole table."""
        class_stats = {}
        for label, row_indices, scores in self.iter_class_scores(block):
            basis = self.bases[label]
            times = block.times[row_indices]
            scored_indices = np.flatnonzero(~np.isnan(scores.spe))
            statistics = np.array([scores.t2, scores.spe])
            extremes = [
                [
                    _create_extreme(
                        values[row],
                        times[row],
                        scores.compute_contributions(row, basis)[statistic_index],
                        basis,
                    )
                    for row in scored_indices[np.argsort(-values[scored_indices])[:_MAX_EXTREMES]]
                ]
                for statistic_index, values in enumerate(statistics)
            ]
            scaled = scores.scaled[scored_indices]
            residuals = scores.residuals[scored_indices]
            # These pseudo-random weights depend only on the time, not on the partitioning.
            weights = np.sin(np.outer([1.1, 2.3], times[scored_indices] % 99991) ** 2)
            channel_sums = np.vstack(
                [
                    np.einsum("ij,ij->j", residuals, residuals),
                    np.einsum("ij,ij->j", scaled, scaled),
                    weights @ scaled,
                ]
            )
            tail_size = -(-row_counts[label] // 100)
            tail_values = np.sort(statistics[:, scored_indices])[:, -tail_size:]
            class_stats[label] = ScoreStats(tail_size, tail_values, extremes, channel_sums)
        return class_stats

    def compute_results(
        self, limits: dict[str, tuple[float, float]], block: Block
    ) -> list[Results]:
        """Return one record for each run of rows with the same basis, in time order.

        `limits` has each class's T² and SPE limits. Rows of a class without a basis are blind.
        """
        component_counts = {basis.number: basis.components for basis in self.bases.values()}
        basis_numbers = np.zeros(len(block), dtype=int)  # 0 for no basis
        status = np.full(len(block), Status.blind)
        figures = np.full((len(block), len(FIGURES)), np.nan)
        virtual = np.full((len(block), max(component_counts.values())), np.nan)
        for label, row_indices, scores in self.iter_class_scores(block):
            basis = self.bases[label]
            class_results = build_results(
                block.times[row_indices], basis.number, scores, limits[label]
            )
            status[row_indices] = class_results.status
            figures[row_indices] = class_results.figures
            virtual[row_indices, : basis.components] = scores.virtual
            basis_numbers[row_indices] = basis.number
        run_starts = np.flatnonzero(np.diff(basis_numbers, prepend=-1))
        results = []
        for start, end in pairwise([*run_starts, len(block)]):
            run = slice(start, end)
            number = int(basis_numbers[start])
            run_virtual = virtual[run, : component_counts.get(number, 0)]
            results.append(
                Results(block.times[run], status[run], number or None, figures[run], run_virtual)
            )
        return results


def _create_extreme(value: float, time: int, contributions: FloatArray, basis: Basis) -> Extreme:
    channel = basis.channels[contributions.argmax()]
    return Extreme(float(value), int(time), channel, float(contributions.max()))
