"""The incremental model that the daemon, replay and the river estimators share.

Its state depends only on the rows and their timestamps, never on how they were batched:

- Rows are buffered, and added to the moments every `FLUSH_ROW_COUNT` rows and at each refresh.
- The first basis is computed after `warm_up` worth of nonempty rows, later ones when the clock
  crosses a multiple of `refresh`. Basis and filler are frozen between refreshes.
- Channels join and retire only at a refresh. An all-NaN row changes nothing.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.pca.axis_alignment import align_axes
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Block, Channels, get_column_indices
from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.covariance.spectrum import Spectrum, compute_channel_stds
from sensorpca.pca.imputation.filler import MAX_FILLER_RANK, Filler, has_min_coverage
from sensorpca.pca.online.initialization import append_joining_channels, estimate_initial_moments
from sensorpca.pca.online.membership import (
    ChannelChange,
    Initialization,
    Membership,
    MembershipThresholds,
)
from sensorpca.pca.online.recalibration import Recalibration
from sensorpca.pca.online.row_buffer import FLUSH_ROW_COUNT, WINDOW_ROW_COUNT, RowBuffer
from sensorpca.pca.online.solver import EXTRA_VECTOR_COUNT, Solver
from sensorpca.pca.selection import ComponentCountSelector, get_max_component_count
from sensorpca.pca.settings import MatrixKind, ModelSettings
from sensorpca.pca.transforms import (
    IDENTITY,
    Transform,
    convert_to_raw_units,
    create_fixed_transform,
)
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.errors import UserError
from sensorpca.util.threads import limit_blas_threads
from sensorpca.util.timestamps import TimeShift, Timestamp, shift_timestamps


class BatchFitState(NamedTuple):
    """The result of a batch fit to `row_count` equally weighted rows."""

    basis: Basis
    moments: Moments
    correlation: Spectrum
    filler: Filler | None
    row_count: int
    last_time: int
    has_timestamps: bool  # if false, the times are row numbers


class Model(msgspec.Struct):
    """Incremental PCA with exponential forgetting. Its fields are read-only for other code."""

    settings: ModelSettings
    step: int  # the duration of one row, in the unit of the timestamps
    solver: Solver = msgspec.field(default_factory=Solver)
    row_buffer: RowBuffer = msgspec.field(default_factory=RowBuffer)
    membership: Membership = msgspec.field(default_factory=Membership)
    component_selector: ComponentCountSelector = msgspec.field(
        default_factory=ComponentCountSelector
    )
    channels: Channels = ()  # admitted: the columns of moments, filler and basis
    moments: Moments | None = None
    basis: Basis | None = None
    filler: Filler | None = None
    # the spectrum that the filler was fitted to
    filler_spectrum: Spectrum | None = None
    transform: Transform = IDENTITY
    recalibrations: list[Recalibration] = []  # to apply at the next refresh
    learned_row_count: int = 0
    row_count_at_refresh: int = 0
    # the number of the first basis after the last reinitialisation
    restart_basis_number: int = 0
    # the number of trailing components that are new and await `finalize_basis`
    added_component_count: int = 0
    moments_time: Timestamp = 0  # the time at which a row has weight 1 in the moments
    now: Timestamp = 0
    next_refresh_time: int = 0

    def __post_init__(self) -> None:
        self.settings = self.settings.resolve_defaults(self.step)
        self.transform = create_fixed_transform(self.settings.transform)

    @property
    def correlation(self) -> Spectrum | None:
        """The leading axes of the standardised channels, with centre and scale in raw units."""
        if (spectrum := self.filler_spectrum) is None:
            return None
        centre, scale = convert_to_raw_units(self.transform, spectrum.centre, spectrum.scale)
        return msgspec.structs.replace(spectrum, centre=centre, scale=scale)

    def reconfigure(self, settings: ModelSettings) -> None:
        """Apply new settings. This is the only way to reduce the component count.

        The count is part of the subscribers' schema, so `components=None` leaves it unchanged.
        """
        if settings.components is None and self.basis:
            settings = msgspec.structs.replace(settings, components=self.settings.components)
        if create_fixed_transform(settings.transform) != self.transform:
            raise UserError(
                f"the model was learned with model.transform {self.settings.transform}, and"
                f" cannot go on with {settings.transform}: set it back, or start afresh"
            )
        previous_settings = self.settings
        self.settings = settings.resolve_defaults(self.step)
        self.component_selector.needs_reselection |= repr(previous_settings.components) != repr(
            self.settings.components
        )
        if previous_settings.refresh != self.settings.refresh:
            self._schedule_refresh()

    def load_batch_fit(self, fitted: BatchFitState) -> None:
        """Continue from a batch fit as if its rows had been learned incrementally."""
        self.basis = fitted.basis
        self.moments = fitted.moments
        self.channels = fitted.basis.channels
        self.filler = fitted.filler
        self.filler_spectrum = fitted.correlation.truncate(MAX_FILLER_RANK)
        self.learned_row_count = self.row_count_at_refresh = fitted.row_count
        self.membership.reindex_channels((), self.channels, fitted.row_count)
        self.component_selector.needs_reselection = False
        self.moments_time = fitted.last_time
        self.now = fitted.last_time + self.step
        if fitted.has_timestamps:
            # Cap the weight at a stream's steady state, or new rows would take months to matter.
            steady_state_weight = (self.settings.half_life or math.inf) / self.step / math.log(2)
            self.moments.decay(min(steady_state_weight / fitted.row_count, 1))
        self._schedule_refresh()

    def apply_time_shift(self, time_shift: TimeShift) -> None:
        """Shift all timestamps without decaying the moments, to continue at another time."""
        shift_timestamps(self, time_shift)
        self._schedule_refresh()

    def drop_channels(self, channels: set[str]) -> None:
        """Remove `channels` at the next refresh, which is immediate if any is in the basis."""
        self.membership.pending_removals |= channels
        self.recalibrations = [
            change for change in self.recalibrations if change.channel not in channels
        ]

    def postpone_retirement(self, channels: set[str]) -> None:
        """Mark `channels` as observed in the latest row."""
        self.membership.last_observed_row[[name in channels for name in self.channels]] = (
            self.learned_row_count
        )

    def schedule_recalibration(self, change: Recalibration) -> None:
        """Queue a rescaling of one channel's moments for the next refresh."""
        self.recalibrations.append(change)

    def finalize_basis(self, signs: FloatArray, descriptions: tuple[str, ...]) -> Basis:
        """Apply the signs (±1 per component) and descriptions that the basis is published with."""
        assert self.basis is not None
        self.basis = msgspec.structs.replace(
            self.basis.apply_signs(signs), descriptions=descriptions
        )
        self.added_component_count = 0
        return self.basis

    def release_moments(self) -> None:
        """Free the scatter matrix of a model that is being discarded."""
        self.moments = None

    @property
    def rows_until_update(self) -> int:
        """The number of consecutive rows that can be learned before a flush or a refresh."""
        rows_until_refresh = -((self.now - self.next_refresh_time) // self.step)
        if self.basis is None and self.learned_row_count < self._warm_up_row_count:
            rows_until_refresh = self._warm_up_row_count - self.learned_row_count
        return max(min(FLUSH_ROW_COUNT - self.row_buffer.pending_row_count, rows_until_refresh), 1)

    @property
    def is_refresh_pending(self) -> bool:
        if (
            self.basis is None
            and self.learned_row_count == self._warm_up_row_count > self.row_count_at_refresh
        ):
            return True
        removals = self.membership.pending_removals
        if removals and self.basis and not removals.isdisjoint(self.channels):
            return True
        is_warmed_up = self.basis is not None or self.learned_row_count > self._warm_up_row_count
        return (
            is_warmed_up
            and self.now >= self.next_refresh_time
            and self.learned_row_count > self.row_count_at_refresh
        )

    def refresh_if_pending(self) -> None:
        if self.is_refresh_pending:
            self.refresh(exact=False)
        elif self.now >= self.next_refresh_time:
            self._schedule_refresh()

    def iter_spans(
        self, block: Block, get_span_end: Callable[[int], int] | None = None
    ) -> Iterator[Block]:
        """Split `block` into spans to which a single basis applies, refreshing between them.

        `get_span_end` maps a span's start time to its latest end time. The caller may score each
        span with the current basis, and must pass it to `learn_span` before requesting the next.
        """
        while len(block):
            self.refresh_if_pending()
            self.now = int(block.times[0])
            self.refresh_if_pending()
            end = self.now + self.rows_until_update * self.step
            end = min(end, get_span_end(self.now)) if get_span_end else end
            row_count = int(block.times.searchsorted(end))
            yield block[:row_count]
            block = block[row_count:]

    def learn(self, block: Block) -> None:
        for span in self.iter_spans(block):
            self.learn_span(span)
        self.refresh_if_pending()

    def learn_span(self, span: Block) -> None:
        """Learn a span from `iter_spans`. The next span or `refresh_if_pending` refreshes."""
        self.learned_row_count += self.row_buffer.add(span)
        if self.row_buffer.pending_row_count == FLUSH_ROW_COUNT:
            with limit_blas_threads():
                self._flush_pending_rows()
                if self.basis is None and self.learned_row_count % WINDOW_ROW_COUNT == 0:
                    # A warm-up longer than the window continues with moments, but no basis yet.
                    self._update_membership(can_restart_warm_up=True)
                    if self.moments:
                        self._decompose(exact=False, is_selecting_count=True)
        self.now = int(span.times[-1]) + self.step

    def fill(self, rows: FloatArray) -> tuple[FloatArray, BoolArray]:
        """Return `rows` (rows, admitted channels) with gaps imputed, and the observed mask.

        Rows below `min_coverage` become all NaN.
        """
        usable_mask = rows == rows
        if np.count_nonzero(usable_mask) == usable_mask.size:
            return rows, usable_mask
        return self.get_filler().fill(rows, self.settings.min_coverage), usable_mask

    def get_filler(self) -> Filler:
        """Return the filler, fitting it first if it was deferred."""
        if self.filler is None:
            assert self.moments is not None
            std = compute_channel_stds(
                self.moments, self.channels, self.settings.effective_scale_floor
            )
            self._rebuild_filler(
                self.solver.solve_from(None, self.moments, "correlation", std, MAX_FILLER_RANK)
            )
        assert self.filler is not None
        return self.filler

    def refresh(self, exact: bool = True) -> None:
        """Compute a new basis, given at least two rows. `exact` disables the warm start."""
        with limit_blas_threads():
            self._refresh(exact)

    def _refresh(self, exact: bool) -> None:
        self._flush_pending_rows()
        was_recalibrated = self._apply_recalibrations()
        was_restarted = self._update_membership(can_restart_warm_up=not exact)
        self.row_count_at_refresh = self.learned_row_count
        self._schedule_refresh()
        if self.moments is None:
            return
        basis_number = self.basis.number + 1 if self.basis else 1
        if was_restarted and self.basis:
            self.basis = None
            self.restart_basis_number = basis_number
            self.component_selector = ComponentCountSelector()
        basis = self.basis
        settings = self.settings
        has_same_channels = (
            basis is not None and basis.channels == self.channels and not was_recalibrated
        )
        if (
            not exact
            and has_same_channels
            and self.moments.effective_row_count < self._min_row_count
        ):
            # An outage has decayed the moments: too few rows are left to replace the basis.
            return
        previous_count = basis.components if basis else 0
        component_count, spectrum = self.component_selector.update_count(
            settings, previous_count, partial(self._decompose, exact), exact
        )
        spectrum = self.solver.truncate_spectrum(settings.matrix, spectrum, component_count)
        retained, rotation = align_axes(
            basis, spectrum, component_count, self.channels, settings.axes, exact
        )
        self.basis = Basis.from_spectrum(
            retained, rotation, basis_number, self.now, self.channels, self.transform
        )
        self.added_component_count = max(component_count - previous_count, 0)

    @property
    def _warm_up_row_count(self) -> int:
        return max(-(-(self.settings.warm_up or 0) // self.step), 2)

    @property
    def _min_row_count(self) -> float:
        """The number of observations that a channel needs to be included in a basis."""
        half_life = (self.settings.half_life or np.inf) / self.step
        return max(
            min(self._warm_up_row_count, self.learned_row_count, WINDOW_ROW_COUNT, 4 * half_life)
            / 4,
            2,
        )

    def _schedule_refresh(self) -> None:
        period = self.settings.refresh or self.step
        self.next_refresh_time = (self.now // period + 1) * period

    def _compute_weights(self, ages: IntArray) -> FloatArray:
        """Return the exponential forgetting weight of each age."""
        if self.settings.half_life is None:
            return np.ones(len(ages))
        # The cap keeps the squared weights above zero after any outage.
        return np.exp2(-np.minimum(ages / self.settings.half_life, 200))

    def _flush_pending_rows(self) -> None:
        if not self.row_buffer.pending:
            return
        block = self.row_buffer.flush()
        self.membership.record_candidates(block, self.channels)
        if self.moments is None:
            return
        times = block.times
        rows = block.select_channels(self.channels)
        usable_mask = ~np.isnan(rows)
        if usable_mask.all():
            self.membership.mark_all_observed(self.learned_row_count)
            rows = self.transform.forward(rows)
            variance = None
        else:
            self.membership.mark_observed(usable_mask, self.learned_row_count)
            coverage_mask = has_min_coverage(rows, self.settings.min_coverage)
            self.solver.is_filler_lazy = False
            times = times[coverage_mask]
            rows, variance = self.get_filler().compute_conditional_moments(rows[coverage_mask])
        if len(rows):
            weights = self._compute_weights(times[-1] - times)
            self.moments.add(
                rows, weights, self._compute_weights(times[-1:] - self.moments_time).item()
            )
            self.moments.add_variance(variance, weights)
            self.moments_time = int(times[-1])
        if self.solver.is_filler_lazy:
            self.filler = self.filler_spectrum = None

    def _apply_recalibrations(self) -> bool:
        """Apply the queued recalibrations. Returns whether there were any."""
        changes = self.recalibrations
        self.recalibrations = []
        for change in changes:
            correlation = self.correlation
            if self.moments and self.filler and correlation and change.channel in self.channels:
                column = self.channels.index(change.channel)
                change = change.convert_to_transformed(
                    self.transform, correlation.centre[column], correlation.scale[column]
                )
                change.apply(self.moments, column, self.filler.unique_variance[column])
        return bool(changes)

    def _update_membership(self, can_restart_warm_up: bool) -> bool:
        """Admit and retire channels. Returns whether the moments were reinitialised."""
        retirement_row = self.learned_row_count - self.settings.retire_after / self.step
        thresholds = MembershipThresholds(
            self._min_row_count, self._warm_up_row_count, retirement_row, self.settings.min_coverage
        )
        decision = self.membership.compute_change(self.channels, self.row_buffer, thresholds)
        if isinstance(decision, ChannelChange):
            self._apply_channel_change(decision)
        elif decision is not None:
            rows, replaces_window = decision
            if replaces_window:
                self.row_buffer.truncate_window(len(rows))
            if replaces_window and can_restart_warm_up and self.moments is None:
                # The warm-up restarts with these channels.
                self.learned_row_count = len(rows)
                return False
            self._initialize_moments(rows)
        return isinstance(decision, Initialization)

    def _apply_channel_change(self, change: ChannelChange) -> None:
        old_channels = self.channels
        joining = change.joining_rows
        moments = self.moments
        assert moments is not None
        if joining.channels:
            existing_rows, _ = self.get_filler().compute_conditional_moments(change.existing_rows)
            assert self.filler_spectrum is not None
            joining_rows = self.transform.forward(joining.values)
            self.moments = moments = append_joining_channels(
                moments, self.filler_spectrum, existing_rows, joining_rows
            )
        self.channels = change.channels
        self.moments = moments.select(
            get_column_indices(old_channels + joining.channels, self.channels)
        )
        self.membership.reindex_channels(old_channels, self.channels, self.learned_row_count)
        self.solver.reindex_channels(old_channels, self.channels)

    def _initialize_moments(self, window: Block) -> None:
        coverage_mask = has_min_coverage(window.values, self.settings.min_coverage)
        # Exclude rows below `min_coverage`, unless that would leave a channel without values.
        if coverage_mask.sum() > 1 and not np.isnan(window.values[coverage_mask]).all(axis=0).any():
            window = window[np.flatnonzero(coverage_mask)]
        weights = self._compute_weights(window.times[-1] - window.times)
        window = Block(window.times, window.channels, self.transform.forward(window.values))
        self.moments = estimate_initial_moments(
            window, weights, self.settings.effective_scale_floor
        )
        self.channels = window.channels
        self.moments_time = int(window.times[-1])
        self.membership.reindex_channels((), self.channels, self.learned_row_count)
        self.solver.warm_starts.clear()

    def _decompose(self, exact: bool, is_selecting_count: bool) -> Spectrum:
        """Refit the filler, and return the spectrum of `settings.matrix`.

        With `is_selecting_count`, it has enough eigenpairs to select a component count.
        """
        assert self.moments is not None
        matrix = self.settings.matrix
        std = compute_channel_stds(self.moments, self.channels, self.settings.effective_scale_floor)
        component_count = get_max_component_count(self.settings, len(std))
        if self.basis and not is_selecting_count:
            component_count = self.basis.components
        self.filler = self.filler_spectrum = None
        # The filler always uses correlation, so that small channels are imputed as well as large.
        filler_kinds: list[MatrixKind] = [] if self.solver.is_filler_lazy else ["correlation"]
        for kind in dict.fromkeys([*filler_kinds, matrix]):
            required_count = (
                component_count if kind == matrix else min(component_count, MAX_FILLER_RANK)
            )
            spectrum = self.solver.solve(self.moments, kind, std, required_count, exact)
            if kind in filler_kinds:
                self._rebuild_filler(spectrum)
        return spectrum

    def _rebuild_filler(self, correlation: Spectrum) -> None:
        assert self.moments is not None
        self.filler_spectrum = correlation.truncate(MAX_FILLER_RANK + EXTRA_VECTOR_COUNT)
        self.filler = Filler.from_spectrum(
            self.filler_spectrum, self.moments.effective_row_count, self.transform
        )
