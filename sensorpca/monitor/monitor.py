"""An area's monitors, behind the steps that the reducer calls.

They read the model and the expectation, and change neither: what those should learn is returned as
`TrainingMasks` and `Adjustments`. They report conditions to the incident tracker.

Channels are tested on an hour's last row, before that row is scored. So on hourly data a quarantine
already covers the interval that caused it.
"""

from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.expectation.calendar import Calendar, get_day_bounds, get_quarter
from sensorpca.expectation.expectation import Expectation, HourExpectation, TrainingMasks
from sensorpca.expectation.hours import (
    Hour,
    HourAccumulator,
    HourSlice,
    get_hour_end,
    get_hour_length,
    get_tick_count,
    split_by_hour,
)
from sensorpca.expectation.profile import Profile
from sensorpca.monitor.channel_metadata import ChannelMetadata, get_channel_metadata
from sensorpca.monitor.control_limit import ControlLimit
from sensorpca.monitor.drift.daily import Daily
from sensorpca.monitor.drift.drift_monitor import DriftMonitor
from sensorpca.monitor.faults.fault_monitor import FaultMonitor
from sensorpca.monitor.feed.cumulative_counts import CumulativeCountMonitor
from sensorpca.monitor.feed.outage import OUTAGE_KEY, FeedSchedule, OutageMonitor
from sensorpca.monitor.feed.zeros import ZeroFeedMonitor
from sensorpca.monitor.incidents import IncidentTracker
from sensorpca.monitor.planned_work import PlannedWork
from sensorpca.monitor.screening.impossible_values import find_impossible_values
from sensorpca.monitor.screening.screened_span import ScreenedSpan
from sensorpca.monitor.screening.spikes import SpikeFilter
from sensorpca.monitor.screening.void_speeds import VoidSpeedFilter
from sensorpca.monitor.settings import MonitorSettings
from sensorpca.monitor.traffic.traffic_monitor import AREA_DROP_KEY, TickContext, TrafficMonitor
from sensorpca.pca.block import Block, Channels
from sensorpca.pca.online.model import Model
from sensorpca.pca.online.recalibration import Recalibration
from sensorpca.pca.scoring.scores import Scores
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.planned_work import select_active_work
from sensorpca.util.register import Register


class HourlyEvaluation(NamedTuple):
    hour: Hour
    calendar_position: float
    expectation: HourExpectation
    masks: TrainingMasks
    is_paused: BoolArray  # by planned work
    closure_means: FloatArray | None  # of closed roads, which `hour` lacks


class Adjustments(NamedTuple):
    """The changes that an hour calls for in the expectation and the model."""

    added_variance: FloatArray | None  # for each channel, after a drift
    recalibrations: list[Recalibration]


class Monitor(msgspec.Struct):
    settings: MonitorSettings
    interval: int
    calendar: Calendar
    register: Register | None
    channels: Channels = ()
    planned_work: PlannedWork = msgspec.field(default_factory=PlannedWork)
    spike_filter: SpikeFilter = msgspec.field(default_factory=SpikeFilter)
    void_speed_filter: VoidSpeedFilter = msgspec.field(default_factory=VoidSpeedFilter)
    accumulator: HourAccumulator = msgspec.field(default_factory=HourAccumulator)
    outage: OutageMonitor = msgspec.field(default_factory=OutageMonitor)
    zero_feed: ZeroFeedMonitor = msgspec.field(default_factory=ZeroFeedMonitor)
    cumulative_counts: CumulativeCountMonitor = msgspec.field(
        default_factory=CumulativeCountMonitor
    )
    faults: FaultMonitor = msgspec.field(default_factory=FaultMonitor)
    traffic: TrafficMonitor = msgspec.field(default_factory=TrafficMonitor)
    drift: DriftMonitor = msgspec.field(default_factory=DriftMonitor)
    t2_limit: ControlLimit = msgspec.field(default_factory=ControlLimit)
    spe_limit: ControlLimit = msgspec.field(default_factory=ControlLimit)

    @property
    def schedule(self) -> FeedSchedule:
        return FeedSchedule(self.interval, self.calendar, self.planned_work.pauses)

    @property
    def metadata(self) -> ChannelMetadata:
        return get_channel_metadata(self.channels, self.register)

    def get_span_end(self, time: int) -> int:
        """The latest end of a span from `time`: that of its day, or near planned work its hour."""
        _, day_end = get_day_bounds(time, self.calendar.timezone)
        end = get_hour_end(day_end - 1, self.interval)
        has_work = select_active_work(
            self.planned_work.plan, time - get_hour_length(self.interval), end
        )
        return get_hour_end(time, self.interval) if has_work else end

    def advance_day(self, time: int, model: Model, tracker: IncidentTracker) -> list[Daily]:
        """Move to the day of `time`. Returns the previous day, if it had not been finalized."""
        day = self.drift.daily.day
        if day.contains(time):
            return []
        ended_days = self._finalize_day(time, model, tracker)
        day.advance_to(time, self.calendar.timezone)
        return ended_days

    def screen_span(self, span: Block, model: Model, tracker: IncidentTracker) -> ScreenedSpan:
        """Run the checks that need no expectation: planned work, the feed's state, and spikes."""
        self._reindex_channels(span.channels)
        self.planned_work.update_pauses(model, self.channels)
        metadata = self.metadata
        first_time = span.times.item(0)
        values, closure_values = span.values, None
        if work_masks := self.planned_work.get_masks(span, self.interval):
            closure_values = self._add_closure_readings(span, work_masks.is_closed)
            self.outage.suppress_planned(first_time, self.schedule, tracker)
            values = np.where(work_masks.is_hidden, np.nan, values)
        values = np.ascontiguousarray(values)
        hour_slices = split_by_hour(first_time, len(span), self.interval, self.calendar)
        value_counts, is_zero_row = self.zero_feed.find_zero_rows(
            values, hour_slices, metadata.detector_count
        )
        expected_counts = self.planned_work.count_expected_channels(span.times, model)
        min_counts = np.maximum(model.settings.min_coverage * expected_counts, 1)
        is_alive = (value_counts >= min_counts) & ~is_zero_row
        self.outage.add_rows(span.times.tolist(), is_alive, is_zero_row, self.schedule, tracker)
        is_void = self.void_speed_filter.find_void_speeds(values, metadata.channel_info)
        return ScreenedSpan(
            block=Block(span.times, span.channels, values),
            metadata=metadata,
            hour_slices=hour_slices,
            is_alive=is_alive,
            is_zero_row=is_zero_row,
            is_spike=self.spike_filter.find_spikes(values),
            is_void=is_void,
            measured_values=values if is_void is None else np.where(is_void, np.nan, values),
            is_impossible=np.empty(values.shape, bool),
            is_quarantined=np.zeros(values.shape, bool),
            is_replaced=np.zeros(values.shape, bool),
            is_closed=work_masks.is_closed if work_masks else None,
            closure_values=closure_values,
        )

    def add_hour_slice(
        self,
        span: ScreenedSpan,
        hour_slice: HourSlice,
        expectation: Expectation,
        model: Model,
        tracker: IncidentTracker,
    ) -> tuple[Hour, FloatArray | None] | None:
        """Mask the slice's rows in `span`, accumulate them, and test them for unusual traffic.

        If they complete an hour in which the feed was alive, returns it and its closure means.
        """
        rows, values, metadata = hour_slice.rows, span.block.values, span.metadata
        interval, capacity = self.interval, self.settings.lane_capacity
        # The predictor changes about once a day, so one call usually covers the rest of the span.
        if not rows.start or span.predictor is not expectation.newest_predictor:
            span.predictor = expectation.newest_predictor
            remaining = slice(rows.start, None)
            span.is_impossible[remaining] = span.is_spike[remaining] | find_impossible_values(
                values[remaining], metadata, span.predictor, interval, capacity
            )
        self.cumulative_counts.add_rows(values[rows], metadata, interval, capacity)
        ticks = self.accumulator.add_rows(
            hour_slice.first_time,
            interval,
            span.measured_values[rows],
            span.is_impossible[rows],
            span.is_alive[rows],
        )
        is_quarantined = self._mask_quarantined(span, rows, model)
        self._test_traffic(
            hour_slice, ticks, expectation.profile, metadata, is_quarantined, model, tracker
        )
        if not hour_slice.completes_hour:
            return None
        hour_end = hour_slice.hour_end
        self.cumulative_counts.report_condition(hour_end, interval, metadata, tracker)
        closure_means = self.planned_work.pop_closure_means(hour_end, interval, self.channels)
        if not self.accumulator.row_count:
            return None
        return self.accumulator.pop_hour(hour_end, interval), closure_means

    def evaluate_hour(
        self,
        span: ScreenedSpan,
        hour_slice: HourSlice,
        hour: Hour,
        closure_means: FloatArray | None,
        expectation: Expectation,
        model: Model,
    ) -> HourlyEvaluation:
        """Run the fault tests on `hour`, and apply the new quarantine to its last row in `span`."""
        channel_info, position = span.metadata.channel_info, hour_slice.calendar_position
        is_suspect = self.faults.cusum.get_suspect_mask()
        is_paused = self.planned_work.get_paused_mask(hour, self.channels)
        predicted = expectation.predict_hour(hour, position, channel_info, is_suspect)
        masks = self.faults.cusum.update(hour, predicted, channel_info, is_suspect, is_paused)
        last_row = hour_slice.rows.stop - 1
        span.is_quarantined[last_row] = span.is_replaced[last_row] = False
        self._mask_quarantined(span, slice(last_row, last_row + 1), model)
        return HourlyEvaluation(hour, position, predicted, masks, is_paused, closure_means)

    def check_scores(
        self,
        times: IntArray,
        scores: Scores,
        evaluations: list[HourlyEvaluation],
        model: Model,
        tracker: IncidentTracker,
    ) -> tuple[FloatArray, list[Daily]]:
        """Update the control limits and the daily tests with a span's `scores`.

        Returns the limits of T² and SPE, shape (row_count, 2), and the days that have ended.
        """
        basis, daily = model.basis, self.drift.daily
        assert basis is not None
        hours = [evaluation.hour for evaluation in evaluations]
        hour_stops = times.searchsorted(np.array([hour.end for hour in hours], np.int64))
        row_counts = np.array([hour.row_count for hour in hours], np.int64)
        t2_limits = self.t2_limit.update(scores.t2, basis.components, hour_stops, row_counts)
        spe_limits = self.spe_limit.update(scores.spe, basis.mean_spe, hour_stops, row_counts)
        ended_days = []
        start = 0
        while start < len(times):
            ended_days += self.advance_day(times.item(start), model, tracker)
            stop = int(times.searchsorted(daily.day.end))
            daily.add_scores(slice(start, stop), scores, basis)
            start = stop
            if (now := times.item(stop - 1) + self.interval) >= daily.day.end:
                ended_days += self._finalize_day(now, model, tracker)
        return np.column_stack([t2_limits, spe_limits]), ended_days

    def is_profile_frozen(self, now: int, tracker: IncidentTracker) -> bool:
        """An area-wide drop is not learned until it has lasted for `settings.accept_after`."""
        event = tracker.open.get(AREA_DROP_KEY)
        return event is not None and now - event.since <= self.settings.accept_after

    def finalize_hour(
        self, evaluation: HourlyEvaluation, model: Model, tracker: IncidentTracker
    ) -> Adjustments:
        """Test the hour for drift, and report the faults that drift and planned work leave."""
        hour, expectation, is_paused = evaluation.hour, evaluation.expectation, evaluation.is_paused
        faults, residuals, metadata = self.faults, self.drift.residuals, self.metadata
        context = faults.create_context(metadata, tracker, hour.end)
        self.drift.daily.holiday_hours += expectation.is_holiday
        is_excluded = faults.cusum.get_established_fault_mask() | is_paused
        faults.suppress_planned(context, self.planned_work.get_overlapping_work(hour))
        added_variance = None
        if residuals.update(hour, expectation, metadata.channel_info, is_excluded):
            self.drift.report_residual_drift(hour.end, model, metadata, tracker)
            faults.suppress_drifting(context, residuals.active_mask)
            added_variance = residuals.active_squared_errors
            residuals.reset_tests()
        faults.update_states(
            context, hour, expectation.expected, self.interval, is_paused, residuals.is_pending
        )
        recalibrations = []
        if faults.states.advance_day(hour.end, self.calendar.timezone):
            recalibrations = faults.run_daily_maintenance(
                context,
                hour.end - hour.start,
                self.settings.accept_after,
                model.settings.retire_after,
                is_paused,
            )
        return Adjustments(added_variance, recalibrations)

    def create_successor(self, now: int, tracker: IncidentTracker) -> Monitor:
        """A monitor for a restarted model. Only the state of the whole feed carries over."""
        for key in [key for key in tracker.open if key != OUTAGE_KEY]:
            tracker.clear_condition(key, now, "This concerned the model that has been replaced.")
        return Monitor(
            self.settings,
            self.interval,
            self.calendar,
            self.register,
            planned_work=self.planned_work,
            outage=self.outage,
            zero_feed=self.zero_feed,
        )

    def drop_channels(self, channels: set[str], now: int, tracker: IncidentTracker) -> None:
        """Discard `channels`, which the config now excludes, and clear their faults."""
        if channels.isdisjoint(self.channels):
            return
        context = self.faults.create_context(self.metadata, tracker, now)
        mask = self.metadata.to_mask(tuple(channels))
        self.faults.grouper.suppress_faults(context, mask, "left out by the config")
        self._reindex_channels(tuple(name for name in self.channels if name not in channels))

    def get_quarantined_channels(self, model: Model) -> Channels:
        mask = self._get_quarantine_mask(model) & self.settings.quarantine
        return tuple(compress(self.channels, mask))

    def _get_quarantine_mask(self, model: Model) -> BoolArray:
        """The suspect channels, and those whose recalibration awaits the model's next refresh."""
        mask = self.faults.cusum.get_suspect_mask()
        for recalibration in model.recalibrations:
            mask[self.channels.index(recalibration.channel)] = True
        return mask

    def _mask_quarantined(self, span: ScreenedSpan, rows: slice, model: Model) -> BoolArray:
        """Mark `rows` of `span` as quarantined, and which of them to publish as estimates.

        Returns the quarantined channels, shape (channel_count,).
        """
        mask = self._get_quarantine_mask(model)
        if np.count_nonzero(mask):
            span.is_quarantined[rows] = mask
            span.is_replaced[rows] = self.faults.states.find_replaced_values(
                self.faults.cusum, span.block.values[rows]
            )
        return mask

    def _reindex_channels(self, channels: Channels) -> None:
        if channels is self.channels:
            return
        self.channels = channels
        self.faults.reindex_channels(channels)
        for state in (
            self.spike_filter,
            self.void_speed_filter,
            self.accumulator,
            self.cumulative_counts,
            self.traffic.cusum,
            self.drift.residuals,
        ):
            state.reindex_channels(channels)

    def _add_closure_readings(self, span: Block, is_closed: BoolArray) -> FloatArray:
        """Accumulate and return the possible readings of closed roads, with NaN elsewhere."""
        values = np.where(is_closed, span.values, np.nan)
        if self.settings.quarantine:
            capacity = self.settings.lane_capacity
            values[find_impossible_values(values, self.metadata, None, self.interval, capacity)] = (
                np.nan
            )
        self.planned_work.add_closure_readings(
            Block(span.times, span.channels, values), self.interval
        )
        return values

    def _test_traffic(
        self,
        hour_slice: HourSlice,
        ticks: range,
        profile: Profile,
        metadata: ChannelMetadata,
        is_quarantined: BoolArray,
        model: Model,
        tracker: IncidentTracker,
    ) -> None:
        traffic, interval = self.traffic, self.interval

        def create_context(tick: int) -> TickContext:
            hour_length, tick_count = get_hour_length(interval), get_tick_count(interval)
            row_count = -(-(tick + 1) * (hour_length // interval) // tick_count)
            now = hour_slice.hour_end - hour_length + interval * row_count
            return TickContext(
                now=now,
                tick_length=hour_length // tick_count,
                quarter=get_quarter(now - interval, self.calendar),
                channel_tests=traffic.cusum.channel_tests,
                area_tests=traffic.cusum.area_tests,
                profile=profile,
                metadata=metadata,
                is_quarantined=is_quarantined,
                tracker=tracker,
            )

        position = hour_slice.calendar_position
        while ticks:
            tick = traffic.cusum.update_until_change(
                ticks, position, self.accumulator, profile, metadata, is_quarantined
            )
            if tick is None:
                break
            traffic.report_changes(create_context(tick), model)
            ticks = range(tick + 1, ticks.stop)
        if hour_slice.completes_hour and traffic.has_conditions(tracker):
            traffic.review_conditions(create_context(ticks.stop - 1))

    def _finalize_day(self, now: int, model: Model, tracker: IncidentTracker) -> list[Daily]:
        if not (result := self.drift.daily.finalize_day(self.interval, self.calendar)):
            return []
        day, is_ordinary = result
        if is_ordinary and model.filler_spectrum:
            self.drift.check_day(day, now, model, self.metadata, tracker)
        return [day]
