"""Groups faulty channels by their likely common cause: a detector, a group or the whole area.

Each fault group is one condition. Its cause, severity, evidence and message are recomputed from its
channels' states whenever one of them changes.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.expectation.hours import Hour
from sensorpca.monitor import thresholds as th
from sensorpca.monitor.channel_metadata import ChannelMetadata
from sensorpca.monitor.faults.channel_states import HEALTHY, ChannelStateMachine
from sensorpca.monitor.faults.fault_cusum import HARD_FAULTS, FaultCusum
from sensorpca.monitor.faults.messages import format_fault, format_subject
from sensorpca.monitor.faults.scores import Cause
from sensorpca.monitor.incidents import Condition, IncidentKind, IncidentTracker, Severity
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.durations import DAY, HOUR
from sensorpca.util.timestamps import Timestamp

_FEED_CAUSES = (Cause.silent, Cause.zero, Cause.frozen)


class FaultGroup(msgspec.Struct, eq=False):
    kind: IncidentKind
    cause: str  # the first one. In a group of the kind `feed`, all channels have it
    onset: Timestamp
    is_area_wide: bool = False
    key: str = ""  # in the incident tracker; empty until the group is first reported
    channels: list[str] = []
    peak_channel_count: int = 0
    recurrence_count: int = 0  # of its detectors' earlier incidents


class FaultContext(NamedTuple):
    cusum: FaultCusum
    states: ChannelStateMachine
    metadata: ChannelMetadata
    tracker: IncidentTracker
    now: int


class FaultGrouper(msgspec.Struct):
    groups: list[FaultGroup] = []
    recent_end_times: dict[str, list[Timestamp]] = {}  # of each detector's incidents

    def update(
        self, context: FaultContext, is_changed: BoolArray, hour: Hour, expected_values: FloatArray
    ) -> None:
        """Regroup the channels whose state `is_changed` in `hour`, and report their groups."""
        states = context.states
        is_recovered = is_changed & (states.cause == HEALTHY)
        is_unassigned = is_changed & (states.cause != HEALTHY)
        changed_groups = self._remove_channels(context, is_recovered, "working again", True)
        states.reset_channels(is_recovered)
        for group in list(self.groups):
            # What is still faulty once most of a feed is back has a cause of its own.
            if group.kind == "feed" and 2 * len(group.channels) <= group.peak_channel_count:
                is_unassigned |= context.metadata.to_mask(group.channels)
                self._clear_group(context, group, "mostly working again")
        for column in np.flatnonzero(is_unassigned).tolist():
            if is_unassigned[column]:
                group, mask = self._find_group(context, column)
                if (is_healthy := mask & (states.cause == HEALTHY)).any():
                    cause = Cause[group.cause]
                    states.force_fault(is_healthy, cause, context.cusum, hour, expected_values)
                changed_groups += [group, *self._move_channels(context, mask, group)]
                is_unassigned &= ~mask
        self._report_groups(context, changed_groups)

    def suppress_faults(self, context: FaultContext, mask: BoolArray, resolution: str) -> None:
        """Make the channels in `mask` healthy, for a `resolution` other than their repair."""
        changed_groups = self._remove_channels(context, mask, resolution)
        context.states.reset_channels(mask)
        self._report_groups(context, changed_groups)

    def accept_levels(
        self, context: FaultContext, mask: BoolArray, resolution: str, gains: FloatArray
    ) -> None:
        """Suppress the faults of recalibrated channels, and report each detector's gain.

        Each gain needs a closing event of its own. So a detector that leaves others in its group
        is reported as an instant condition.
        """
        metadata = context.metadata
        for group in list(self.groups):
            is_leaving = mask & metadata.to_mask(group.channels)
            for detector_index in np.unique(metadata.detector_index[is_leaving]):
                detector_mask = is_leaving & (metadata.detector_index == detector_index)
                channels = metadata.to_channels(detector_mask)
                count_mask = detector_mask & metadata.counts_vehicles
                gain = gains[(count_mask if count_mask.any() else detector_mask).argmax()]
                evidence = {"gain": gain, "accepted": 1}
                if len(channels) == len(group.channels):
                    self._clear_group(context, group, resolution, evidence)
                    continue
                detector_group = msgspec.structs.replace(group, channels=list(channels))
                condition = _build_condition(context, detector_group)
                condition = msgspec.structs.replace(
                    condition,
                    severity="info",
                    # Its vehicles so far stay with the incident that it leaves.
                    evidence=condition.evidence | {"vehicles_affected": 0} | evidence,
                    message=f"{format_subject(channels, metadata)}: {resolution}.",
                )
                context.tracker.report_instant(condition)
                self.suppress_faults(context, detector_mask, resolution)
        context.states.reset_channels(mask)

    def refresh_warnings(self, context: FaultContext) -> None:
        """Report old warnings again with current figures, and prune `recent_end_times`."""
        for group in self.groups:
            event = context.tracker.open[group.key]
            if event.severity != "info" and context.now - event.time >= th.REMINDER_PERIOD:
                condition = _build_condition(context, group)
                context.tracker.report_condition(group.key, condition, force=True)
        self.recent_end_times = {
            detector: end_times
            for detector, end_times in self.recent_end_times.items()
            if end_times[-1] > context.now - th.RECURRENCE_WINDOW
        }

    def _remove_channels(
        self, context: FaultContext, mask: BoolArray, resolution: str, is_repair: bool = False
    ) -> list[FaultGroup]:
        """Clear the groups that this leaves empty. Returns the others that lose channels."""
        removed = set(context.metadata.to_channels(mask))
        shrunk_groups = []
        for group in [group for group in self.groups if not removed.isdisjoint(group.channels)]:
            if removed.issuperset(group.channels):
                self._clear_group(context, group, resolution)
                continue
            group.channels = [name for name in group.channels if name not in removed]
            if not is_repair:
                group.peak_channel_count = len(group.channels)
            shrunk_groups.append(group)
        return shrunk_groups

    def _move_channels(
        self, context: FaultContext, mask: BoolArray, target: FaultGroup
    ) -> list[FaultGroup]:
        """Move channels to `target`. Returns the groups that they leave and that still exist."""
        moved = [name for name in context.metadata.to_channels(mask) if name not in target.channels]
        resolution = "now part of a wider fault" if target.kind == "feed" else "now another fault"
        shrunk_groups = self._remove_channels(context, context.metadata.to_mask(moved), resolution)
        target.channels += moved
        target.peak_channel_count = max(target.peak_channel_count, len(target.channels))
        if target not in self.groups:
            self.groups.append(target)
        return shrunk_groups

    def _find_group(self, context: FaultContext, column: int) -> tuple[FaultGroup, BoolArray]:
        """The existing or new group for a faulty channel, and the mask of all that join with it."""
        metadata, causes = context.metadata, context.states.cause
        cause = Cause(int(causes[column]))
        onset = int(context.states.onset[column])
        new_group, mask = _create_group(context, column, cause, onset)
        mask &= (causes == HEALTHY) | (causes == cause)
        mask[column] = True

        def is_in_same_junction(group: FaultGroup) -> bool:
            return (
                metadata.group_index[column] in metadata.group_index[_get_columns(context, group)]
            )

        for group in self.groups:
            covers_fault = (
                group.cause == cause.name and group.is_area_wide >= new_group.is_area_wide
            )
            if group.kind == "feed" and covers_fault:
                is_simultaneous = new_group.kind == "feed" and group.onset == onset
                if group.is_area_wide or is_simultaneous or is_in_same_junction(group):
                    return group, mask
        if new_group.kind == "feed":
            return new_group, mask
        detector_groups = [group for group in self.groups if group.kind == "detector"]
        for group in detector_groups:
            if metadata.channels[column] in group.channels:
                return group, mask
        for group in detector_groups:
            has_common_cause = (
                abs(group.onset - onset) <= th.ONSET_TOLERANCE
                and (group.cause == Cause.silent.name) == (cause is Cause.silent)
                and is_in_same_junction(group)
            )
            if has_common_cause or metadata.detector_ids[column] in _get_detectors(context, group):
                return group, mask
        return new_group, mask

    def _report_groups(self, context: FaultContext, changed_groups: list[FaultGroup]) -> None:
        for group in [group for group in self.groups if group in changed_groups]:
            if not group.key:
                group.key = context.tracker.create_key()
                group.recurrence_count = max(
                    len(self._get_recent_end_times(detector, context.now))
                    for detector in _get_detectors(context, group)
                )
            context.tracker.report_condition(group.key, _build_condition(context, group))

    def _clear_group(
        self,
        context: FaultContext,
        group: FaultGroup,
        resolution: str,
        extra_evidence: dict[str, float] | None = None,
    ) -> None:
        self.groups.remove(group)
        if not group.key:
            return
        now, event = context.now, context.tracker.open[group.key]
        for detector in _get_detectors(context, group):
            self.recent_end_times[detector] = [*self._get_recent_end_times(detector, now), now]
        columns = _get_columns(context, group)
        fault_end = min(max(context.states.last_fault_end[columns].max(), group.onset), now)
        evidence = {"lasted": (fault_end - group.onset) / HOUR}
        if "vehicles_affected" in event.evidence:
            evidence["vehicles_affected"] = _sum_affected_vehicles(context, columns)
        channels = tuple(name for name in event.channels if name in context.metadata.columns)
        subject = _format_group_subject(context, group, channels)
        if event.cause == Cause.silent.name:
            resolution = resolution.replace("working", "reporting")
        context.tracker.clear_condition(
            group.key, now, f"{subject}: {resolution}.", evidence | (extra_evidence or {})
        )

    def _get_recent_end_times(self, detector: str, now: int) -> list[int]:
        end_times = self.recent_end_times.get(detector, ())
        return [time for time in end_times if time > now - th.RECURRENCE_WINDOW]


def _get_columns(context: FaultContext, group: FaultGroup) -> list[int]:
    return [context.metadata.columns[name] for name in group.channels]


def _get_detectors(context: FaultContext, group: FaultGroup) -> list[str]:
    detector_ids = context.metadata.detector_ids
    return list(dict.fromkeys(detector_ids[column] for column in _get_columns(context, group)))


def _format_group_subject(
    context: FaultContext, group: FaultGroup, channels: tuple[str, ...]
) -> str:
    has_reported = context.cusum.reported_hours > 0 if group.kind == "feed" else None
    return format_subject(channels, context.metadata, has_reported)


def _sum_affected_vehicles(context: FaultContext, columns: list[int]) -> float:
    """A detector's vehicles count once, however many of its channels fail. NaN if unknown."""
    by_detector = np.full(context.metadata.detector_count, np.nan)
    vehicles = context.states.affected_vehicles[columns]
    np.fmax.at(by_detector, context.metadata.detector_index[columns], vehicles)
    return np.nan if np.isnan(by_detector).all() else float(np.nansum(by_detector))


def _build_condition(context: FaultContext, group: FaultGroup) -> Condition:
    metadata, states = context.metadata, context.states
    columns = np.array(sorted(_get_columns(context, group)))
    # Warnings first, then by affected vehicles, then by the precedence of the causes.
    vehicles = np.nan_to_num(states.affected_vehicles[columns]).round(6)
    columns = columns[np.lexsort((states.cause[columns], -vehicles, -states.is_warning[columns]))]
    sentences = []
    for cause_index in dict.fromkeys(states.cause[columns].tolist()):
        cause_columns = columns[states.cause[columns] == cause_index].tolist()
        channels = tuple(metadata.channels[column] for column in cause_columns)
        sentence = format_fault(
            Cause(int(cause_index)).name,
            _format_group_subject(context, group, channels),
            channels,
            states.observed_value.item(cause_columns[0]),
            states.expected_value.item(cause_columns[0]),
            metadata,
        )
        sentences.append(sentence)
    if group.recurrence_count:
        day_count = th.RECURRENCE_WINDOW // DAY
        sentences.append(
            f"This is incident {group.recurrence_count + 1} there in {day_count} days."
        )
    leading_column = columns[0]
    severity: Severity = "warning" if states.is_warning[leading_column] else "info"
    affected_vehicles = _sum_affected_vehicles(context, columns.tolist())
    channels = tuple(sorted(group.channels))
    return Condition(
        kind=group.kind,
        cause=Cause(int(states.cause[leading_column])).name,
        severity="critical" if group.is_area_wide else severity,
        since=group.onset,
        time=context.now,
        channels=channels,
        groups=metadata.get_groups(channels),
        evidence={
            "observed": states.observed_value[leading_column],
            "expected": states.expected_value[leading_column],
            "vehicles_affected": affected_vehicles,
            "vehicles_a_day": affected_vehicles * DAY / max(context.now - group.onset, HOUR),
            "recurrences": group.recurrence_count,
        },
        message=" ".join(sentences),
    )


def _create_group(
    context: FaultContext, column: int, cause: Cause, onset: int
) -> tuple[FaultGroup, BoolArray]:
    """An empty group with the widest scope that the fault has, and the channels that share it."""
    cusum, metadata = context.cusum, context.metadata
    if cause in _FEED_CAUSES:
        # Low-traffic lanes gain evidence slowly, so any counts if half have strong evidence.
        has_evidence = cusum.evidence[cause] > 0
        has_strong_evidence = cusum.evidence[cause] >= 0.5
        has_other_fault = cusum.get_active_mask(HARD_FAULTS) & ~has_evidence
        is_eligible = (cusum.nonzero_hours > 0) & ~has_other_fault
        masks = has_evidence & is_eligible, has_strong_evidence & is_eligible, is_eligible

        affected, strong, total = (metadata.count_detectors(mask) for mask in masks)
        min_affected = max(th.FEED_FAULT_SHARE * total, th.MIN_PATTERN_DETECTORS)
        if affected >= min_affected and 2 * strong > affected:
            return FaultGroup("feed", cause.name, onset, is_area_wide=True), has_evidence

        affected, strong, total = (
            metadata.count_detectors_by_group(mask)[column] for mask in masks
        )
        if affected >= max(th.FEED_FAULT_SHARE * total, 2) and 2 * strong > affected:
            is_in_junction = metadata.group_index == metadata.group_index[column]
            return FaultGroup("feed", cause.name, onset), has_evidence & is_in_junction

        # Many ungrouped detectors that stop in one hour have one cause.
        has_same_onset = cusum.onset[cause] == cusum.onset[cause, column]
        is_simultaneous = has_evidence & has_same_onset & ~metadata.has_group
        if (
            cause is not Cause.frozen
            and is_simultaneous[column]
            and metadata.count_detectors(is_simultaneous) >= th.MIN_SIMULTANEOUS_DETECTORS
        ):
            if cause is Cause.silent:
                return FaultGroup("feed", cause.name, onset), is_simultaneous
            return FaultGroup("detector", cause.name, onset), is_simultaneous & has_strong_evidence
    return FaultGroup("detector", cause.name, onset), np.zeros(len(metadata.channels), bool)
