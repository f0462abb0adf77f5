"""Turns an area's intervals into its outputs. Each interval is scored before it is learned.

`Reducer._process_span` is the whole flow:

    rows → screen → score → publish (virtual detectors, estimates, forecasts)
             │        └───→ detect (faults, traffic, drift, feed) → incident tracker → events
             └────────────→ learn (moments, expectation), with the masks from detection

A *span* is a run of rows to which one basis applies, within one day. With estimates, forecasts or
planned work it is within one hour.
"""

from collections.abc import Iterator
from itertools import compress, pairwise
from operator import attrgetter
from typing import Self

import msgspec
import numpy as np

from sensorpca.expectation.expectation import Expectation
from sensorpca.expectation.hours import HourSlice, get_hour_end
from sensorpca.expectation.profile import Profile
from sensorpca.forecast.forecaster import Forecaster
from sensorpca.monitor.faults.grouping import FaultGrouper
from sensorpca.monitor.incidents import Condition, IncidentTracker, Severity
from sensorpca.monitor.monitor import HourlyEvaluation, Monitor
from sensorpca.monitor.screening.screened_span import ScreenedSpan
from sensorpca.pca.block import Block, Channels
from sensorpca.pca.online.model import BatchFitState, Model
from sensorpca.pca.scoring.noise import NoiseEstimator
from sensorpca.pca.scoring.scores import Scores
from sensorpca.stream.active_channels import ActiveChannels
from sensorpca.stream.descriptions import orient_and_describe_basis
from sensorpca.stream.imputation import Imputer
from sensorpca.stream.output_builders import (
    build_filled,
    build_hourly,
    build_results,
    build_warm_up_results,
)
from sensorpca.stream.results import Availability, Filled, Forecast, Output, Results
from sensorpca.util.arrays import FloatArray
from sensorpca.util.durations import HOUR, Duration
from sensorpca.util.register import Register
from sensorpca.util.timestamps import TimeShift, Timestamp, shift_timestamps

_MONITORED_GAP = 2 * HOUR  # long enough to end the hour and to report the outage


class Reducer(msgspec.Struct):
    model: Model
    monitor: Monitor
    expectation: Expectation
    imputer: Imputer | None  # None if the filled values are not requested
    forecaster: Forecaster | None = None
    incident_tracker: IncidentTracker = msgspec.field(default_factory=IncidentTracker)
    active_channels: ActiveChannels = msgspec.field(default_factory=ActiveChannels)
    noise: NoiseEstimator = msgspec.field(default_factory=NoiseEstimator)
    interval_count: int = 0
    end_time: Timestamp | None = None  # of the last interval
    reporting_count: int = 0  # channels with a value in the last interval
    basis_number: int = 0  # of the last basis that was emitted
    component_count: int = 0  # of that basis

    @classmethod
    def create(
        cls, model: Model, monitor: Monitor, imputer: Imputer | None, forecaster: Forecaster | None
    ) -> Self:
        return cls(model, monitor, Expectation(Profile(model.step)), imputer, forecaster)

    def process_block(self, block: Block) -> Iterator[Output]:
        yield from self.process_without_refresh(block)
        yield from self.run_pending_refresh()

    def run_pending_refresh(self) -> Iterator[Output]:
        """Run a scheduled refresh, and emit any new basis."""
        self.model.refresh_if_pending()
        yield from self._emit_new_basis()

    def process_without_refresh(self, block: Block) -> Iterator[Output]:
        """As `process_block`, but defer a refresh after the last row, so results go out first."""
        interval = self.model.step
        if (
            self.end_time is None and self.model.learned_row_count
        ):  # the first block after a warm start
            self._shift_timestamps(TimeShift(0, int(block.times[0]) - self.model.now))
        gap_indices = (np.flatnonzero(np.diff(block.times) > interval) + 1).tolist()
        for start, stop in pairwise([0, *gap_indices, len(block)]):
            if self.end_time is not None and block.times[start] > self.end_time:
                yield from self._process_gap(self.end_time, int(block.times[start]), block.channels)
            yield from self._process_consecutive_rows(block[start:stop])
            self.end_time = int(block.times[stop - 1]) + interval
        self.interval_count += len(block)
        self.reporting_count = int((~np.isnan(block.values[-1])).sum())

    def _process_span(self, raw: Block) -> Iterator[Output]:
        model, monitor, tracker = self.model, self.monitor, self.incident_tracker
        if model.basis:
            yield from monitor.advance_day(raw.times.item(0), model, tracker)

        # Screen and detect. Each hour is learned before the next one is tested; the last one only
        # after publishing, so that all its rows meet the same expectation.
        span = monitor.screen_span(raw, model, tracker)
        self.expectation.reindex_channels(raw.channels)
        evaluations, unlearned_hour = [], None
        for hour_slice in span.hour_slices:
            if unlearned_hour:
                self._learn_hour(unlearned_hour)
            if unlearned_hour := self._detect(span, hour_slice):
                evaluations.append(unlearned_hour)
        trusted, reported = span.apply_masks(monitor.settings.quarantine)

        # Score.
        if model.basis:
            scores = self._score(trusted)
            limits, ended_days = monitor.check_scores(
                raw.times, scores, evaluations, model, tracker
            )
            yield from ended_days
            results = build_results(raw.times, model.basis.number, scores, limits)
        else:
            results = build_warm_up_results(raw)

        # Publish.
        yield results
        if self.imputer:
            yield build_filled(trusted, reported, self._impute(trusted), span.is_closed)
        yield from self._forecast(trusted, results.virtual)
        yield Availability.from_blocks(raw, trusted)
        yield from (build_hourly(evaluation, raw.channels) for evaluation in evaluations)

        # Learn. Events are sorted, so that their order does not depend on where spans end.
        if unlearned_hour:
            self._learn_hour(unlearned_hour)
        yield from sorted(tracker.pop_events(), key=attrgetter("time"))
        model.learn_span(trusted)
        if unlearned_hour:
            self._postpone_retirement(unlearned_hour)

    def _detect(self, span: ScreenedSpan, hour_slice: HourSlice) -> HourlyEvaluation | None:
        """Test the slice's rows. Returns an evaluation if they complete an hour with data."""
        model, monitor, expectation = self.model, self.monitor, self.expectation
        completed = monitor.add_hour_slice(
            span, hour_slice, expectation, model, self.incident_tracker
        )
        if completed is None:
            return None
        hour, closure_means = completed
        expectation.update_predictors(model)
        return monitor.evaluate_hour(span, hour_slice, hour, closure_means, expectation, model)

    def _score(self, trusted: Block) -> Scores:
        basis = self.model.basis
        assert basis is not None
        rows = trusted.select_channels(basis.channels)
        filled_rows, is_observed = self.model.fill(rows)
        scores = Scores.from_rows(basis, filled_rows, is_observed)
        self.noise.add(trusted.times, rows, scores, self.model)
        return scores

    def _impute(self, trusted: Block) -> FloatArray:
        """The values of `trusted`, with estimates in the gaps once there is a basis."""
        if not (self.imputer and self.model.basis):
            return trusted.values
        return self.imputer.impute_span(
            trusted, self.model, self.expectation, self.monitor.calendar
        )

    def _forecast(self, trusted: Block, virtual: FloatArray) -> Iterator[Forecast]:
        """The forecaster learns from `trusted` too, also during the warm-up."""
        if not self.forecaster:
            return
        virtual_forecasts, channels, channel_forecasts = self.forecaster.process_span(
            trusted, virtual, self.model, self.expectation.profile, self.monitor.calendar
        )
        if basis := self.model.basis:
            horizons = np.array(self.forecaster.settings.ahead)
            yield Forecast(
                trusted.times,
                horizons,
                basis.number,
                virtual_forecasts,
                channels,
                channel_forecasts,
            )

    def _learn_hour(self, evaluation: HourlyEvaluation) -> None:
        """Train the expectation on an hour, and apply the adjustments that the monitor derives."""
        expectation, monitor, tracker = self.expectation, self.monitor, self.incident_tracker
        hour, masks = evaluation.hour, evaluation.masks
        expectation.learn_errors(hour, evaluation.expectation, masks)
        if not monitor.is_profile_frozen(hour.end, tracker):
            position = evaluation.calendar_position
            expectation.profile.learn_hour(position, hour.tick_means, masks.is_trusted)
        adjustments = monitor.finalize_hour(evaluation, self.model, tracker)
        if adjustments.added_variance is not None:
            expectation.inflate_variance(adjustments.added_variance)
        for recalibration in adjustments.recalibrations:
            expectation.recalibrate_channel(recalibration)
            if monitor.settings.quarantine:  # otherwise the model has learned the level already
                self.model.schedule_recalibration(recalibration)

    def _postpone_retirement(self, evaluation: HourlyEvaluation) -> None:
        """Channels under planned work are not silent, so they never retire."""
        if evaluation.is_paused.any():
            channels = set(compress(self.monitor.channels, evaluation.is_paused))
            self.model.postpone_retirement(channels)
            if self.imputer:
                self.imputer.postpone_retirement(channels)

    def _process_consecutive_rows(self, block: Block) -> Iterator[Output]:
        """Split `block` into spans, each with only the channels that are active in it."""
        while len(block):
            yield from self.run_pending_refresh()
            self._retire_channels(block.times.item(0))
            prefix = self.active_channels.select_prefix(block)
            for span in self.model.iter_spans(prefix, self._get_span_end):
                yield from self._emit_new_basis()
                yield from self._process_span(span)
            block = block[len(prefix) :]

    def _process_gap(self, start: int, end: int, channels: Channels) -> Iterator[Output]:
        """Begin a gap that has no rows with blind intervals, as a live feed would.

        Only the monitor sees them. They are not counted, and give no per-interval outputs.
        """
        interval = self.model.step
        times = np.arange(start, min(start + _MONITORED_GAP + 2 * interval, end), interval)
        blind_rows = Block(times, channels, np.full((len(times), len(channels)), np.nan))
        for output in self._process_consecutive_rows(blind_rows):
            if not isinstance(output, Results | Filled | Availability | Forecast):
                yield output

    def _get_span_end(self, time: int) -> int:
        """Whole days are much faster, but estimates and forecasts need each hour's expectation."""
        if self.imputer or self.forecaster:
            return get_hour_end(time, self.model.step)
        return self.monitor.get_span_end(time)

    def _retire_channels(self, time: int) -> None:
        """Discard the state of surplus silent channels that nothing refers to any more."""
        model, active = self.model, self.active_channels
        if not active.channels:  # the model may come from a fit or from an older store
            active.reindex_channels(tuple(sorted({*model.channels, *self.monitor.channels})))
        if silent := active.advance_day(time, model.settings.retire_after / model.step):
            recalibrating = (recalibration.channel for recalibration in model.recalibrations)
            referenced = {*model.channels, *recalibrating, *self.monitor.faults.faulty_channels}
            active.evict_longest_silent(silent - referenced)

    def _emit_new_basis(self) -> Iterator[Output]:
        """Emit the model's basis if it is new, with an event if its virtual detectors differ."""
        if self.model.basis is None or self.model.basis.number == self.basis_number:
            return
        register, weekend = self.monitor.register or Register(), self.monitor.calendar.weekend
        basis = orient_and_describe_basis(self.model, self.expectation.profile, register, weekend)
        previous_count = self.component_count
        self.basis_number = basis.number
        self.component_count = basis.components
        yield basis
        severity: Severity
        if previous_count and basis.number == self.model.restart_basis_number:
            self._reset_channel_state(basis.since)
            cause, severity = "new", "warning"
            message = (
                f"The model's channels have given way to others, so a new model of"
                f" {len(basis.channels)} channels starts with basis {basis.number}. Its"
                f" {basis.components} virtual detectors do not continue the earlier ones."
            )
        elif previous_count and previous_count != basis.components:
            cause, severity = "components", "info"
            message = (
                f"There are now {basis.components} virtual detectors, not {previous_count};"
                f" vd1 to vd{min(previous_count, basis.components)} keep their meaning."
            )
        else:
            return
        now = basis.since
        self.incident_tracker.report_instant(
            Condition(
                kind="model", cause=cause, severity=severity, since=now, time=now, message=message
            )
        )
        yield from self.incident_tracker.pop_events()

    def _reset_channel_state(self, now: int) -> None:
        """After a restart of the model, nothing that was learned about the channels applies."""
        self.monitor = self.monitor.create_successor(now, self.incident_tracker)
        self.expectation = Expectation(Profile(self.model.step))
        self.imputer = self.imputer and Imputer()
        if self.forecaster:
            self.forecaster = Forecaster.from_settings(self.forecaster.settings, self.model.step)

    def create_warm_start(self) -> Reducer:
        """A reducer with all that this one has learned, for a new history at any time."""
        self.monitor.outage.alive_until = None
        self.incident_tracker.repeat_open_events()
        return Reducer(
            self.model,
            self.monitor,
            self.expectation,
            self.imputer or Imputer(),
            self.forecaster,
            self.incident_tracker,
            self.active_channels,
        )

    def load_fit(self, fitted: BatchFitState) -> None:
        self.model.load_batch_fit(fitted)
        self.end_time = self.model.now

    def drop_channels(self, channels: set[str]) -> None:
        self.active_channels.remove_channels(channels)
        self.model.drop_channels(channels)
        self.monitor.drop_channels(channels, self.model.now, self.incident_tracker)
        self.expectation.reindex_channels(self.monitor.channels)
        if self.forecaster:
            self.forecaster.drop_channels(channels)

    def correct_clock(self, shift: TimeShift) -> Iterator[Output]:
        """Move back the timestamps from the period in which the server's clock was ahead."""
        self._shift_timestamps(shift)
        yield shift
        onset = shift.since + shift.offset
        now = self.end_time or onset
        condition = Condition(
            kind="feed",
            cause="clock",
            severity="info",
            since=min(onset, now),
            time=now,
            message=(
                f"The server's clock was {Duration(-shift.offset)} ahead and has been set back;"
                " the intervals of that time have been moved to their right place."
            ),
        )
        self.incident_tracker.report_instant(condition)

    def _shift_timestamps(self, shift: TimeShift) -> None:
        self.model.apply_time_shift(shift)
        # After a shift forward, open incidents keep their onset in the past.
        incident_types = () if shift.offset < 0 else (IncidentTracker, FaultGrouper)
        shift_timestamps(self, shift, exclude=(Model, *incident_types))
