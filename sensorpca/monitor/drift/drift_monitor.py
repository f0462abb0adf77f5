"""Drift: the model no longer fits the area. One condition covers three causes.

- `misfit`: many channels have had large residuals for hours.
- `explained`: the daily explained variance has stayed below its reference.
- `slow`: the leading subspace has rotated away from a reference, which forgetting would hide.
"""

import math

import msgspec
import numpy as np

from sensorpca.monitor import thresholds as th
from sensorpca.monitor.channel_metadata import ChannelMetadata
from sensorpca.monitor.cusum import update_cusum
from sensorpca.monitor.drift.daily import Daily, DailyExplainedVariance
from sensorpca.monitor.drift.residual_cusum import ResidualCusum
from sensorpca.monitor.drift.subspace import Subspace, SubspaceComparison
from sensorpca.monitor.incidents import Condition, IncidentTracker
from sensorpca.pca.block import Channels, reindex_columns
from sensorpca.pca.online.model import Model
from sensorpca.util.arrays import FloatArray
from sensorpca.util.text import format_list
from sensorpca.util.timestamps import Timestamp

_KEY = "model drift"


class ExplainedLossCusum(msgspec.Struct):
    """A daily CUSUM of expected minus observed explained variance."""

    evidence: float = 0
    is_active: bool = False
    onset: Timestamp = 0
    recent_values: list[tuple[float, float]] = []  # (expected, observed), for a week since `onset`

    def update(self, day_start: int, expected: float, observed: float) -> bool:
        """Add a day. Returns whether the test has just become active."""
        if not self.evidence:
            self.onset = day_start
            self.recent_values = []
        was_active = self.is_active
        score = expected - observed - th.EXPLAINED_LOSS_ALLOWANCE
        self.evidence, self.is_active = update_cusum(
            th.EXPLAINED_LOSS_TEST, float(self.evidence), was_active, score
        )
        self.recent_values = [*self.recent_values[-6:], (expected, observed)]
        return self.is_active and not was_active


class DriftMonitor(msgspec.Struct):
    residuals: ResidualCusum = msgspec.field(default_factory=ResidualCusum)
    daily: DailyExplainedVariance = msgspec.field(default_factory=DailyExplainedVariance)
    explained_loss: ExplainedLossCusum = msgspec.field(default_factory=ExplainedLossCusum)
    rotation_loss: ExplainedLossCusum = msgspec.field(default_factory=ExplainedLossCusum)
    reference: Subspace | None = None
    days_until_reference: int = th.SETTLING_DAYS
    last_report_time: Timestamp = 0

    def report_residual_drift(
        self, now: int, model: Model, metadata: ChannelMetadata, tracker: IncidentTracker
    ) -> None:
        """Report the drift that `residuals` has confirmed, with figures from its recent hours."""
        residuals, spectrum = self.residuals, model.correlation
        assert spectrum and model.basis
        rows = reindex_columns(residuals.recent_means, residuals.channels, model.channels)
        rows = np.nan_to_num((rows - spectrum.centre) / spectrum.scale)
        errors = reindex_columns(
            residuals.active_squared_errors, residuals.channels, model.channels, 0
        )
        axes = spectrum.eigenvectors[:, : model.basis.components]
        _, singular_values, directions = np.linalg.svd(rows, full_matrices=False)
        recent = Subspace.from_eigenpairs(model.channels, directions.T, singular_values**2, 1)
        # The channels that still fit show what would have been explained in these hours.
        still_fits, is_known = errors == 0, errors >= 0
        comparison = SubspaceComparison(
            explained_by_old=_compute_explained(rows[:, is_known], axes[is_known]),
            explained_by_new=_compute_explained(rows[:, still_fits], axes[still_fits]),
            angle=_get_subspace(model).compare_with(recent, model.basis.components).angle,
            contributions=errors / spectrum.scale**2,
        )
        onset = residuals.median_onset
        self._report_drift("misfit", onset, now, comparison, model.channels, metadata, tracker)

    def check_day(
        self,
        day: Daily,
        now: int,
        model: Model,
        metadata: ChannelMetadata,
        tracker: IncidentTracker,
    ) -> None:
        """Update the two daily tests with an ordinary `day`, and report or clear the drift."""
        subspace = _get_subspace(model)
        self.days_until_reference -= 1
        if self.reference is None and self.days_until_reference <= 0:
            self.reference = subspace
        rotation = (self.reference or subspace).compare_with(subspace, day.components)
        has_expectation = not math.isnan(day.expected)
        if has_expectation and self.explained_loss.update(day.start, day.expected, day.explained):
            expected, observed = np.mean(self.explained_loss.recent_values, axis=0).tolist()
            increases = self.daily.compute_contributions()
            contributions = _select_largest(
                reindex_columns(increases, self.daily.channels, model.channels, 0)
            )
            comparison = SubspaceComparison(observed, expected, rotation.angle, contributions)
            onset = self.explained_loss.onset
            self._report_drift(
                "explained", onset, now, comparison, model.channels, metadata, tracker
            )
        has_rotated = self.rotation_loss.update(
            day.start, rotation.explained_by_new, rotation.explained_by_old
        )
        if has_rotated and _KEY not in tracker.open:
            comparison = rotation._replace(contributions=_select_largest(rotation.contributions))
            onset = self.rotation_loss.onset
            self._report_drift("slow", onset, now, comparison, model.channels, metadata, tracker)
        if _KEY in tracker.open:
            self._clear_if_ended(day, now, model, tracker)

    def _clear_if_ended(self, day: Daily, now: int, model: Model, tracker: IncidentTracker) -> None:
        assert model.basis
        age = now - self.last_report_time
        if age >= th.MIN_DRIFT_DURATION and not self.explained_loss.evidence:
            message = f"The model has adapted, and explains {day.explained:.0%}."
        elif age >= th.MAX_DRIFT_DURATION:
            message = f"The loss has lasted; explaining {day.explained:.0%} is now taken as normal."
            self.daily.reset_references(model.basis.components)
        else:
            return
        tracker.clear_condition(_KEY, now, message)
        # The moments take weeks to adapt, and only then can their subspace be the reference.
        self.reference = None
        self.days_until_reference = 2 * th.SETTLING_DAYS
        self.explained_loss = ExplainedLossCusum()
        self.rotation_loss = ExplainedLossCusum()

    def _report_drift(
        self,
        cause: str,
        onset: int,
        now: int,
        comparison: SubspaceComparison,
        model_channels: Channels,
        metadata: ChannelMetadata,
        tracker: IncidentTracker,
    ) -> None:
        """`comparison.contributions` has an entry for each of `model_channels`."""
        observed, expected, angle, contributions = comparison
        order = np.argsort(-contributions.round(9), kind="stable")[
            : np.count_nonzero(contributions)
        ]
        ranked = (model_channels[column] for column in order)
        channels = tuple(name for name in ranked if name in metadata.columns)
        groups = metadata.get_groups(channels)
        figures = (
            f"the old pattern explains {observed:.0%} where the new one explains {expected:.0%}"
            if cause == "slow"
            else f"the virtual detectors explain {observed:.0%} where {expected:.0%} is expected"
        )
        locations = format_list(groups or metadata.get_detector_labels(channels))
        location_clause = f", most at {locations}" if channels else ""
        condition = Condition(
            kind="drift",
            cause=cause,
            since=onset,
            time=now,
            channels=channels,
            groups=groups,
            evidence={"explained_before": expected, "explained_after": observed, "angle": angle},
            message=(
                f"Traffic has {'slowly ' * (cause == 'slow')}changed{location_clause}: {figures},"
                f" and the pattern has turned by {angle:.0f}°; look for roadworks, new signal plans"
                " or ageing detectors."
            ),
        )
        self.last_report_time = now
        tracker.report_condition(_KEY, condition, force=True)


def _get_subspace(model: Model) -> Subspace:
    spectrum = model.filler_spectrum
    assert spectrum
    return Subspace.from_eigenpairs(
        model.channels, spectrum.eigenvectors, spectrum.eigenvalues, spectrum.total_variance
    )


def _compute_explained(rows: FloatArray, axes: FloatArray) -> float:
    """The share of the sum of squares of `rows` that lies in the span of the columns of `axes`."""
    projections = rows @ np.linalg.qr(axes).Q
    return float((projections**2).sum() / ((rows**2).sum() + 1e-300))


def _select_largest(contributions: FloatArray) -> FloatArray:
    """Keep the maximum and all that reach twice the mean positive value. Zero the others."""
    if not contributions.any():
        return contributions
    threshold = min(2 * contributions[contributions > 0].mean(), contributions.max())
    return np.where(contributions >= threshold, contributions, 0)
