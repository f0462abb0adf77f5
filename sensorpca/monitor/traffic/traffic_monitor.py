"""Reports drops of flow or speed: one condition for each location, or one for the whole area.

The cause is `spe` for a location, since that leaves the principal subspace, and `t2` for the area,
which moves within it.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.expectation.profile import Profile
from sensorpca.monitor import thresholds as th
from sensorpca.monitor.channel_metadata import ChannelMetadata
from sensorpca.monitor.cusum import CusumParameters
from sensorpca.monitor.incidents import Condition, IncidentTracker
from sensorpca.monitor.traffic.drop_cusum import FLOW, SPEED, DropCusum, DropTests
from sensorpca.pca.block import Channels, get_column_indices
from sensorpca.pca.online.model import Model
from sensorpca.util.arrays import BoolArray
from sensorpca.util.durations import HOUR
from sensorpca.util.register import KM_PER_DEGREE
from sensorpca.util.text import format_list, format_number

AREA_DROP_KEY = "area traffic"
_MAX_AREA_CHANNELS = 12  # that an area-wide condition lists
_RECOVERY_MESSAGE = "Traffic is back to normal."


class TickContext(NamedTuple):
    now: int  # the end of the tick
    tick_length: int
    quarter: int  # in the calendar
    channel_tests: DropTests
    area_tests: DropTests
    profile: Profile
    metadata: ChannelMetadata
    is_quarantined: BoolArray
    tracker: IncidentTracker


class _Cluster(msgspec.Struct):
    """The channels of one local condition."""

    key: str | None  # None if it is new
    onset: int
    channels: Channels
    has_grown: bool = False


class TrafficMonitor(msgspec.Struct):
    cusum: DropCusum = msgspec.field(default_factory=DropCusum)
    local_keys: list[str] = []  # of the conditions that hold

    def has_conditions(self, tracker: IncidentTracker) -> bool:
        return bool(self.local_keys) or AREA_DROP_KEY in tracker.open

    def report_changes(self, context: TickContext, model: Model) -> None:
        """Call after a tick in which a test activated or ended."""
        if not context.area_tests.is_active.any():
            _clear_condition(context, AREA_DROP_KEY, th.AREA_DROP_TEST, _RECOVERY_MESSAGE)
        elif AREA_DROP_KEY not in context.tracker.open:
            context.tracker.report_condition(AREA_DROP_KEY, _build_area_condition(context))
        is_unassigned = self._clear_recovered_locations(context)
        self._report_clusters(context, is_unassigned, model)

    def review_conditions(self, context: TickContext) -> None:
        """Call hourly. Clears conditions that have lost their channels, and raises severity."""
        self._clear_recovered_locations(context)
        event = context.tracker.open.get(AREA_DROP_KEY)
        if event and event.severity == "info":
            condition = _build_area_condition(context)
            if condition.severity != "info":
                condition = msgspec.structs.replace(
                    condition, channels=event.channels, groups=event.groups
                )
                context.tracker.report_condition(AREA_DROP_KEY, condition)

    def _clear_recovered_locations(self, context: TickContext) -> BoolArray:
        """Returns the mask of channels that have an active test and belong to no condition."""
        is_unassigned: BoolArray = context.channel_tests.is_active > 0
        for key in list(self.local_keys):
            mask = context.metadata.to_mask(context.tracker.open[key].channels)
            if not (is_unassigned & mask).any():
                self.local_keys.remove(key)
                message = _RECOVERY_MESSAGE
                if (mask & context.is_quarantined).any():
                    message = "This has lasted, and may be a detector's fault."
                _clear_condition(context, key, th.LOCAL_DROP_TEST, message)
            is_unassigned &= ~mask
        return is_unassigned

    def _report_clusters(
        self, context: TickContext, is_unassigned: BoolArray, model: Model
    ) -> None:
        """Add each unassigned channel to a neighbour's condition, or else to a new one."""
        tracker, metadata = context.tracker, context.metadata
        clusters = [
            _Cluster(key, tracker.open[key].since, tracker.open[key].channels)
            for key in self.local_keys
        ]
        for column in np.flatnonzero(is_unassigned).tolist():
            channel = metadata.channels[column]
            tick_count = int(context.channel_tests.tick_count[column])
            onset = context.now - context.tick_length * tick_count
            has_location = bool(metadata.get_location(column))
            for cluster in clusters:
                # Without a location, drops with the same onset are assumed to have one cause.
                is_simultaneous = not has_location and cluster.onset == onset
                if is_simultaneous or _is_neighbour(channel, cluster.channels, metadata, model):
                    break
            else:
                clusters.append(cluster := _Cluster(None, onset, ()))
            cluster.channels += (channel,)
            cluster.has_grown = True
        for cluster in [cluster for cluster in clusters if cluster.has_grown]:
            mask = metadata.to_mask(cluster.channels)
            condition = _build_local_condition(context, cluster.onset, mask)
            if cluster.key is None:
                cluster.key = tracker.create_key()
                self.local_keys.append(cluster.key)
            elif tracker.open[cluster.key].severity == "warning":
                condition = msgspec.structs.replace(condition, severity="warning")
            tracker.report_condition(cluster.key, condition)


def _clear_condition(
    context: TickContext, key: str, parameters: CusumParameters, message: str
) -> None:
    if event := context.tracker.open.get(key):
        end = context.now - parameters.min_steps_to_deactivate * context.tick_length
        duration = max(end - event.since, context.tick_length)
        context.tracker.clear_condition(key, context.now, message, {"lasted": duration / HOUR})


def _is_neighbour(channel: str, others: Channels, metadata: ChannelMetadata, model: Model) -> bool:
    """Whether `channel` is near any of `others`: by group, by distance or by speed correlation."""
    column = metadata.columns[channel]
    mask = metadata.to_mask(others)
    if metadata.group_index[column] in metadata.group_index[mask]:
        return True
    if location := metadata.get_location(column):
        for other in filter(None, map(metadata.get_location, np.flatnonzero(mask).tolist())):
            if _compute_distance_km(location, other) <= th.NEIGHBOUR_DISTANCE:
                return True
    if not (metadata.is_speed[column] and (spectrum := model.filler_spectrum)):
        return False
    speed_channels = metadata.to_channels(mask & metadata.is_speed)
    row, *other_rows = get_column_indices(model.channels, (channel, *speed_channels)).tolist()
    other_vectors = spectrum.eigenvectors[[index for index in other_rows if index >= 0]]
    correlations = other_vectors @ (spectrum.eigenvalues * spectrum.eigenvectors[row])
    return bool(row >= 0 and (correlations >= th.NEIGHBOUR_CORRELATION).any())


def _compute_distance_km(first: tuple[float, float], second: tuple[float, float]) -> float:
    """Between two nearby (latitude, longitude) points, by the equirectangular approximation.

    >>> round(_compute_distance_km((60, 10), (60, 10.1)), 1)
    5.6
    """
    (latitude, longitude), (other_latitude, other_longitude) = first, second
    east = (longitude - other_longitude) * math.cos(math.radians(latitude))
    return KM_PER_DEGREE * math.hypot(latitude - other_latitude, east)


def _sort_by_drop(context: TickContext, mask: BoolArray) -> list[int]:
    """The columns in `mask`, the largest drop first."""
    columns = np.flatnonzero(mask)
    drop_z = np.nan_to_num(context.channel_tests.drop_z[columns], nan=-np.inf).round(9)
    return [int(column) for column in columns[np.argsort(-drop_z, kind="stable")]]


def _is_severe_and_widespread(context: TickContext, mask: BoolArray) -> bool:
    tests, metadata = context.channel_tests, context.metadata
    mask = mask & ~np.isnan(tests.observed)
    min_detectors = max(th.WIDESPREAD_SHARE * metadata.detector_count, th.MIN_PATTERN_DETECTORS)
    if metadata.count_detectors(mask) < min_detectors:
        return False
    lowest_baseline = np.fmin.reduce(context.profile.get_all_day_types(context.quarter))
    threshold = np.minimum(
        th.SEVERE_BASELINE_SHARE * tests.baseline, th.SEVERE_HOLIDAY_SHARE * lowest_baseline
    )
    return bool(np.median(tests.observed[mask] / (threshold[mask] + 1e-9)) <= 1)


def _build_local_condition(context: TickContext, onset: int, mask: BoolArray) -> Condition:
    metadata = context.metadata
    columns = _sort_by_drop(context, mask)
    channels = tuple(metadata.channels[column] for column in columns)
    observed = context.channel_tests.observed.item(columns[0])
    baseline = context.channel_tests.baseline.item(columns[0])
    locations = [
        metadata.group_names[column] or label
        for column, label in zip(columns, metadata.get_detector_labels(channels), strict=True)
    ]
    return Condition(
        kind="traffic",
        cause="spe",
        severity="warning" if _is_severe_and_widespread(context, mask) else "info",
        since=onset,
        time=context.now,
        channels=channels,
        groups=metadata.get_groups(channels),
        evidence={"observed": observed, "expected": baseline},
        message=(
            f"Unusual traffic at {format_list(locations)}:"
            f" {metadata.get_channel_label(channels[0])} reads {format_number(observed)} where"
            f" {format_number(baseline)} is usual; look for a jam, a closure or an event."
        ),
    )


def _build_area_condition(context: TickContext) -> Condition:
    tests, metadata = context.area_tests, context.metadata
    if tests.is_active[FLOW]:
        test, mask = FLOW, metadata.counts_vehicles
        subject, reasons = "Traffic across the area is", "a holiday, weather or an event"
    else:
        test, mask = SPEED, metadata.is_speed
        subject, reasons = "Speeds across the area are", "weather or a large jam"
    columns = _sort_by_drop(context, mask)[:_MAX_AREA_CHANNELS]
    channels = tuple(metadata.channels[column] for column in columns)
    share = float(tests.observed[test] / tests.baseline[test])
    is_severe = share <= th.SEVERE_BASELINE_SHARE and _is_severe_and_widespread(context, mask)
    return Condition(
        kind="traffic",
        cause="t2",
        severity="warning" if is_severe else "info",
        since=context.now - context.tick_length * int(tests.tick_count[test]),
        time=context.now,
        channels=channels,
        groups=metadata.get_groups(channels),
        evidence={"share_of_usual": share},
        message=f"{subject} at {share:.0%} of the usual for this time; look for {reasons}.",
    )
