"""Detector faults: the tests, the channel states and their grouping, with the daily maintenance."""

import msgspec
import numpy as np

from sensorpca.expectation.hours import Hour
from sensorpca.monitor import thresholds as th
from sensorpca.monitor.channel_metadata import ChannelMetadata
from sensorpca.monitor.faults.channel_states import HEALTHY, ChannelStateMachine
from sensorpca.monitor.faults.fault_cusum import HARD_FAULTS, INCONSISTENCIES, SILENCE, FaultCusum
from sensorpca.monitor.faults.grouping import FaultContext, FaultGrouper
from sensorpca.monitor.faults.scores import LOW
from sensorpca.monitor.incidents import IncidentTracker
from sensorpca.pca.block import Channels
from sensorpca.pca.online.recalibration import Recalibration
from sensorpca.util.arrays import BoolArray, FloatArray, StructArray
from sensorpca.util.durations import Duration
from sensorpca.util.planned_work import WorkPlan


class FaultMonitor(msgspec.Struct):
    cusum: FaultCusum = msgspec.field(default_factory=FaultCusum)
    states: ChannelStateMachine = msgspec.field(default_factory=ChannelStateMachine)
    grouper: FaultGrouper = msgspec.field(default_factory=FaultGrouper)

    @property
    def faulty_channels(self) -> set[str]:
        """Those of all open fault incidents."""
        return {name for group in self.grouper.groups for name in group.channels}

    def reindex_channels(self, channels: Channels) -> None:
        self.cusum.reindex_channels(channels)
        self.states.reindex_channels(channels)

    def create_context(
        self, metadata: ChannelMetadata, tracker: IncidentTracker, now: int
    ) -> FaultContext:
        return FaultContext(self.cusum, self.states, metadata, tracker, now)

    def update_states(
        self,
        context: FaultContext,
        hour: Hour,
        expected: StructArray,
        interval: int,
        is_paused: BoolArray,
        is_drift_pending: bool,
    ) -> None:
        """Bring the channel states and the reported conditions up to date with the tests."""
        channel_info = context.metadata.channel_info
        is_changed = self.states.update(
            self.cusum, hour, expected, channel_info, interval, is_paused, is_drift_pending
        )
        if np.count_nonzero(is_changed):
            self.grouper.update(context, is_changed, hour, expected["value"])

    def suppress_planned(self, context: FaultContext, plan: WorkPlan) -> None:
        """Suppress the faults that began with work in `plan`, which was entered late."""
        for work in plan:
            mask = work.contains_onset(self.states.onset) | (self.states.cause == HEALTHY)
            mask &= work.get_channel_mask(context.metadata.channels)
            self.cusum.reset_tests(mask)
            self.grouper.suppress_faults(context, mask, f"under planned work ({work.label})")

    def suppress_drifting(self, context: FaultContext, is_drifting: BoolArray) -> None:
        """Suppress the inconsistencies that a drift explains, so that it is one incident."""
        self.cusum.reset_tests(is_drifting, INCONSISTENCIES)
        mask = is_drifting & (self.states.cause >= LOW)
        self.grouper.suppress_faults(context, mask, "part of a wider drift")

    def run_daily_maintenance(
        self,
        context: FaultContext,
        hour_length: int,
        accept_after: Duration,
        retire_after: Duration,
        is_paused: BoolArray,
    ) -> list[Recalibration]:
        """Accept the levels that have lasted, and retire the channels that have stayed silent.

        Returns a recalibration for each accepted channel, which the caller must apply.
        """
        cusum, states = self.cusum, self.states
        is_inconsistent = (states.cause >= LOW) & ~cusum.get_active_mask(HARD_FAULTS) & ~is_paused
        is_reverted = is_inconsistent & cusum.get_reverted_mask()
        min_hours = min(th.MIN_RECALIBRATION_HOURS, accept_after / hour_length / 2)
        has_new_level = (
            is_inconsistent
            & ~is_reverted
            & (context.now - states.onset >= accept_after)
            & (cusum.regression_hours >= min_hours)
            & cusum.get_active_mask(INCONSISTENCIES)
        )
        recalibrations = [
            *self._accept_levels(context, is_reverted, 1 / cusum.gain, "back at its old level"),
            *self._accept_levels(
                context,
                has_new_level,
                cusum.estimate_level_ratios(),
                "its new level is now taken as normal",
            ),
        ]
        if (is_retired := cusum.get_active_mask(SILENCE, retire_after / hour_length)).any():
            resolution = f"silent for over {retire_after}, and now taken as removed"
            self.grouper.suppress_faults(context, is_retired, resolution)
            cusum.reset_channels(is_retired)
        self.grouper.refresh_warnings(context)
        return recalibrations

    def _accept_levels(
        self, context: FaultContext, mask: BoolArray, gains: FloatArray, resolution: str
    ) -> list[Recalibration]:
        """Accept that the channels in `mask` read `gains` times their expected value."""
        if not mask.any():
            return []
        columns = np.flatnonzero(mask).tolist()
        recalibrations = [self.cusum.fit_recalibration(column) for column in columns]
        self.cusum.gain[mask] *= np.nan_to_num(gains[mask], nan=1).clip(1e-3)
        self.cusum.reset_tests(mask, INCONSISTENCIES)
        self.grouper.accept_levels(context, mask, resolution, gains)
        return recalibrations
