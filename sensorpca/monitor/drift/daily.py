"""Explained variance by local day, which is stable where that of an interval is not.

For drift it is measured with a fixed component count, since a growing count would hide a decline.
Its reference, for each day type, is the running maximum of the median of the recent days: a
reference that forgot would follow a slow decline down.
"""

import math
import statistics

import msgspec
import numpy as np

from sensorpca.expectation.calendar import DAY_TYPE_COUNT, Calendar, DayClock, get_slot
from sensorpca.monitor import thresholds as th
from sensorpca.pca.basis import Basis
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.pca.scoring.scores import (
    COVERAGE,
    SIGNAL,
    UNEXPLAINED,
    Scores,
    compute_explained_share,
)
from sensorpca.util.arrays import FloatArray, sum_sequentially

_HEADLINE_DAYS = 7
_SHORT_TERM_DAYS = 4
_LONG_TERM_DAYS = 90


class Daily(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A local day that has ended, and had a scored interval."""

    start: int
    explained: float
    expected: float  # NaN until there are enough days of its type
    components: int  # the count with which both are measured
    coverage: float  # the mean over the day's intervals; an unscored one counts as 0


class ExplainedReference(msgspec.Struct):
    recent_values: list[float] = []
    value: float | None = None

    def update(self, explained: float, can_decrease: bool) -> None:
        self.recent_values = [*self.recent_values[1 - th.REFERENCE_DAYS :], explained]
        if len(self.recent_values) >= th.MIN_REFERENCE_DAYS:
            median = statistics.median(self.recent_values)
            self.value = median if can_decrease or self.value is None else max(self.value, median)


class DailyExplainedVariance(PerChannel):
    day: DayClock = msgspec.field(default_factory=DayClock)
    # Sums over the current day.
    unexplained_sum: float = 0  # of squared residuals, with `component_count` components
    published_unexplained_sum: float = 0  # with all of the basis's components
    signal_sum: float = 0  # of squared scaled values
    coverage_sum: float = 0
    holiday_hours: int = 0
    residual_sums: FloatArray = per_channel()  # of squared residuals
    # Each channel's part of the unexplained share, averaged over past days.
    short_term_residuals: FloatArray = per_channel()
    long_term_residuals: FloatArray = per_channel()
    component_count: int = 0
    age_days: int = 0  # of the references
    references: list[ExplainedReference] = []  # by day type
    published_explained: list[float] = []  # on the last days, with all components

    @property
    def typical_explained(self) -> float | None:
        """The median explained variance of the last days; on the first day, that of today."""
        if self.published_explained:
            return statistics.median(self.published_explained)
        return compute_explained_share(self.published_unexplained_sum, self.signal_sum)

    def add_scores(self, rows: slice, scores: Scores, basis: Basis) -> None:
        """Add the `rows` of `scores`, which must be on the current day."""
        is_settling = self.age_days < th.SETTLING_DAYS and not self.signal_sum
        if self.component_count != basis.components and (
            is_settling or self.component_count > basis.components
        ):
            self.reset_references(basis.components, self.age_days if is_settling else 0)
        figures, residuals = scores.statistics[rows], scores.residuals[rows]
        is_scored = ~np.isnan(figures[:, SIGNAL])
        if not is_scored.all():
            figures, residuals = figures[is_scored], residuals[is_scored]
        if basis.components > self.component_count:
            # What the components beyond `component_count` explain counts as residual.
            extra_axes = basis.rotation[self.component_count :]
            extra = scores.virtual[rows][is_scored] @ (extra_axes.T @ extra_axes) @ basis.loadings.T
            residuals = residuals + extra * (scores.scaled[rows][is_scored] != 0)
        self.reindex_channels(basis.channels)
        squares = residuals**2
        self.residual_sums = sum_sequentially(self.residual_sums, squares)
        unexplained = figures[:, UNEXPLAINED]
        if basis.components != self.component_count:
            unexplained = squares.sum(axis=1)
        terms = np.column_stack([unexplained, figures[:, [UNEXPLAINED, SIGNAL, COVERAGE]]])
        sums = (
            self.unexplained_sum,
            self.published_unexplained_sum,
            self.signal_sum,
            self.coverage_sum,
        )
        self.unexplained_sum, self.published_unexplained_sum, self.signal_sum, self.coverage_sum = (
            sum_sequentially(sums, terms).tolist()
        )

    def reset_references(self, component_count: int, age_days: int = 0) -> None:
        self.component_count = component_count
        self.age_days = age_days
        self.references = [ExplainedReference() for _ in range(DAY_TYPE_COUNT)]

    def finalize_day(self, interval: int, calendar: Calendar) -> tuple[Daily, bool] | None:
        """Reset the day's sums. If it had scores, returns it and whether to test it for drift."""
        holiday_hours, self.holiday_hours = self.holiday_hours, 0
        result = None
        if self.signal_sum:
            reference = self.references[get_slot(self.day.start, calendar) // 24]
            explained = 1 - self.unexplained_sum / self.signal_sum
            expected = math.nan if reference.value is None else reference.value
            coverage = min(self.coverage_sum * interval / (self.day.end - self.day.start), 1)
            is_ordinary = holiday_hours < th.MAX_HOLIDAY_HOURS and coverage >= th.MIN_DAILY_COVERAGE
            daily = Daily(self.day.start, explained, expected, self.component_count, coverage)
            result = daily, is_ordinary
            self.age_days += 1
            self.published_explained.append(1 - self.published_unexplained_sum / self.signal_sum)
            del self.published_explained[:-_HEADLINE_DAYS]
            if is_ordinary:
                reference.update(explained, can_decrease=self.age_days <= th.SETTLING_DAYS)
                self._update_residual_means()
        self.unexplained_sum = self.published_unexplained_sum = 0
        self.signal_sum = self.coverage_sum = 0
        self.residual_sums[:] = 0
        return result

    def compute_contributions(self) -> FloatArray:
        """The recent increase of each channel's part of the unexplained share, or zero."""
        increase: FloatArray = self.short_term_residuals - self.long_term_residuals
        return increase.clip(min=0)

    def _update_residual_means(self) -> None:
        shares = self.residual_sums / self.signal_sum
        for means, day_count in (
            (self.short_term_residuals, _SHORT_TERM_DAYS),
            (self.long_term_residuals, _LONG_TERM_DAYS),
        ):
            means += 1 / min(self.age_days, day_count) * (shares - means)
