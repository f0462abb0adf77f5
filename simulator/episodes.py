"""Injected episodes: their types, their scheduling and their ground-truth events."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .demand import PROFILE_WEIGHTS, WEEKLY_PROFILES, interpolate_profiles
from .network import MEASURES, Network, format_approach_name, format_junction_name
from .scenario import DAY, HOUR, IntArray, Scenario

# Cause: (affected measures, message template that takes the fault's magnitude).
_FAULT_CAUSES = {
    "zero": (MEASURES, "reads zero"),
    "frozen": (MEASURES, "repeats one reading"),
    "stuck": (MEASURES, "is stuck occupied"),
    "gain": (("count", "occupancy"), "reads {:g} times the true value"),
    "offset": (("count",), "counts {:g} too many in every interval"),
    "chatter": (("count",), "adds random counts, {:g} an interval on average"),
    "sentinel": (MEASURES, "sends {:g} in place of readings"),
}
_CRITICAL_KINDS = ("feed", "traffic")
# A rerouting lists the channels whose weekly flow changes by more than this fraction.
_MIN_REPORTED_FLOW_CHANGE = 0.2
_MAX_SCHEDULING_ATTEMPTS = 300


@dataclass(frozen=True, eq=False)
class Episode:
    kind: str
    cause: str
    span: range  # interval indices; may extend past the end of the run
    channels: list[str]
    message: str

    def get_row_slice(self, intervals: range) -> slice:
        """Return the rows that the episode covers in an array with one row per interval."""
        offset = intervals.start
        return slice(max(self.span.start - offset, 0), max(self.span.stop - offset, 0))

    def build_events(
        self, scenario: Scenario, incident_id: str
    ) -> list[tuple[int, dict[str, Any]]]:
        """Return (interval index, event) for the opening and, if within the run, the closing."""

        def format_time(interval_index: int) -> str:
            timestamp = scenario.start + interval_index * scenario.interval
            return scenario.to_local_datetime(timestamp).isoformat()

        def build_event(state: str, interval_index: int) -> dict[str, Any]:
            return {
                "incident": incident_id,
                "state": state,
                "kind": self.kind,
                "cause": self.cause,
                "severity": "critical" if self.kind in _CRITICAL_KINDS else "warning",
                "area": "default",
                "since": format_time(self.span.start),
                "time": format_time(interval_index),
                "channels": list(self.channels),
                "message": self.message if state == "open" else f"Ended: {self.message}",
            }

        transitions = {"open": self.span.start, "closed": self.span.stop}
        return [
            (interval_index, build_event(state, interval_index))
            for state, interval_index in transitions.items()
            if interval_index < scenario.interval_count
        ]


@dataclass(frozen=True, eq=False)
class Fault(Episode):
    detector_index: int
    magnitude: float  # by cause: the occupancy, the gain, the mean added count or the sentinel


@dataclass(frozen=True, eq=False)
class Dropout(Episode):
    detector_indices: IntArray


@dataclass(frozen=True, eq=False)
class Incident(Episode):
    approach: int
    capacity: float  # vehicles per hour


@dataclass(frozen=True, eq=False)
class Rerouting(Episode):
    network: Network  # with the new turning ratios


class EpisodeScheduler:
    """Schedules episodes after the lead-in, without overlap at any one location.

    A location is a detector index or an approach index. In both methods, `field_name` is the
    `Scenario` field that an error message names.
    """

    def __init__(self, scenario: Scenario, prefer_peak_hours: bool = False) -> None:
        self._scenario = scenario
        self._prefer_peak_hours = prefer_peak_hours
        # Lengths are in intervals.
        self._lead_in = math.ceil(min(scenario.interval_count / 3, 14 * DAY / scenario.interval))
        self.max_length = (scenario.interval_count - self._lead_in) // 2
        self._reserved_spans: defaultdict[int, list[range]] = defaultdict(list)

    def sample_onset(self, field_name: str, rng: np.random.Generator, length: int) -> int:
        """Sample a first interval index such that at least half of `length` is within the run."""
        scenario = self._scenario
        if not self.max_length:
            raise ValueError(f"{field_name} need a run of at least three intervals")
        candidates = rng.integers(self._lead_in, scenario.interval_count - length // 2, 32)
        if not self._prefer_peak_hours:
            return int(candidates[0])
        midpoints = scenario.start + (candidates + length / 2) * scenario.interval
        weights = (interpolate_profiles(scenario, midpoints) @ PROFILE_WEIGHTS.mean(axis=0)) ** 4
        return int(rng.choice(candidates, p=weights / weights.sum()))

    def allocate_span(
        self,
        field_name: str,
        rng: np.random.Generator,
        sample_locations: Callable[[], IntArray],
        *,
        min_hours: float,
        max_hours: float,
    ) -> tuple[IntArray, range]:
        """Sample locations and a span until they conflict with no reservation, and reserve them."""
        hours = rng.uniform(min_hours, max_hours)
        target_length = min(hours * HOUR / self._scenario.interval, self.max_length)
        for attempt in range(_MAX_SCHEDULING_ATTEMPTS):
            # Each retry shortens the episode, so that a densely scheduled run still fits.
            length = math.ceil(target_length * 0.97**attempt)
            locations = sample_locations()
            onset = self.sample_onset(field_name, rng, length)
            span = range(onset, onset + length)
            reserved = (other for location in locations for other in self._reserved_spans[location])
            if all(span.stop < other.start or other.stop < span.start for other in reserved):
                for location in locations:
                    self._reserved_spans[location].append(span)
                return locations, span
        raise ValueError(f"{field_name} do not fit: ask for fewer, or for more days or detectors")


def schedule_faults(
    scenario: Scenario, network: Network, scheduler: EpisodeScheduler
) -> list[Fault]:
    """Schedule detector faults. Causes are used in rotation, so that all of them occur."""
    rng = scenario.create_rng("faults")
    causes = rng.permutation(list(_FAULT_CAUSES)).tolist()
    mean_lane_flow = WEEKLY_PROFILES.mean(axis=0) @ network.baseline_flow / network.lane_counts

    def sample_detector() -> IntArray:
        return rng.integers(scenario.detectors, size=1)

    faults = []
    for fault_index in range(scenario.faults):
        detector_indices, span = scheduler.allocate_span(
            "faults", rng, sample_detector, min_hours=24, max_hours=48
        )
        cause = causes[fault_index % len(causes)]
        detector_index = int(detector_indices[0])
        approach = network.detector_approach[detector_index]
        mean_count = math.ceil(mean_lane_flow[approach] * scenario.interval / HOUR)
        magnitude = {
            "stuck": 100,
            "gain": rng.choice([0.6, 1.5]),
            "sentinel": -1,
            "offset": mean_count,
            "chatter": mean_count,
        }.get(cause, 0)
        measures, template = _FAULT_CAUSES[cause]
        message = f"{network.detectors[detector_index]} {template.format(magnitude)}."
        channels = network.list_channels(detector_indices, measures)
        faults.append(Fault("detector", cause, span, channels, message, detector_index, magnitude))
    return faults


def schedule_dropouts(
    scenario: Scenario, network: Network, scheduler: EpisodeScheduler
) -> list[Dropout]:
    """Schedule dropouts, alternately of one detector and of all detectors of a junction."""
    rng = scenario.create_rng("dropouts")
    detector_junction = network.detector_approach // 4

    def sample_detectors(kind: str) -> IntArray:
        selected = rng.integers(scenario.detectors, size=1)
        if kind == "feed":
            return np.flatnonzero(detector_junction == detector_junction[selected])
        return selected

    dropouts = []
    for dropout_index in range(scenario.dropouts):
        kind = "feed" if dropout_index % 2 else "detector"
        detector_indices, span = scheduler.allocate_span(
            "dropouts", rng, partial(sample_detectors, kind), min_hours=2, max_hours=8
        )
        if kind == "feed":
            name = format_junction_name(detector_junction[detector_indices[0]])
        else:
            name = network.detectors[detector_indices[0]]
        channels = network.list_channels(detector_indices)
        message = f"{name} is silent."
        dropouts.append(Dropout(kind, "silent", span, channels, message, detector_indices))
    return dropouts


def schedule_reroutings(scenario: Scenario, network: Network) -> list[Rerouting]:
    """Schedule permanent changes of the main roads' turning ratios at a quarter of the junctions.

    A ratio r becomes 0.8 − r, so a second rerouting at a junction reverses the first.
    """
    rng = scenario.create_rng("reroutings")
    scheduler = EpisodeScheduler(scenario)
    junction_count = len(network.lane_counts) // 4
    affected_count = max(2, junction_count // 4)
    profile_totals = WEEKLY_PROFILES.sum(axis=0)
    onsets = [
        scheduler.sample_onset("reroutings", rng, scheduler.max_length)
        for _ in range(scenario.reroutings)
    ]
    reroutings = []
    for onset in sorted(onsets):
        first_junction = int(rng.integers(junction_count - affected_count + 1))
        last_junction = first_junction + affected_count - 1
        main_roads = slice(4 * first_junction, 4 * (last_junction + 1), 2)
        turning_ratio = network.turning_ratio.copy()
        turning_ratio[main_roads] = 0.8 - turning_ratio[main_roads]
        previous_weekly_flow = profile_totals @ network.baseline_flow
        network = replace(network, turning_ratio=turning_ratio)
        flow_change = (profile_totals @ network.baseline_flow) / previous_weekly_flow - 1
        changed_approaches = np.flatnonzero(abs(flow_change) > _MIN_REPORTED_FLOW_CHANGE)
        channels = network.list_channels(
            network.find_detectors(changed_approaches), ("count", "occupancy")
        )
        message = (
            "Turning shares have changed for good"
            f" from {format_junction_name(first_junction)}"
            f" to {format_junction_name(last_junction)}."
        )
        span = range(onset, scenario.interval_count)
        reroutings.append(Rerouting("drift", "rerouting", span, channels, message, network))
    return reroutings


def schedule_incidents(
    scenario: Scenario, network: Network, reroutings: Sequence[Rerouting]
) -> list[Incident]:
    """Schedule main-road blockages, where possible with detectors upstream and downstream."""
    rng = scenario.create_rng("incidents")
    scheduler = EpisodeScheduler(scenario, prefer_peak_hours=True)
    instrumented = np.unique(network.detector_approach)
    main_roads = instrumented[instrumented % 2 == 0]
    with_upstream = main_roads[network.upstream[main_roads] != main_roads]
    upstream = network.upstream[with_upstream]
    interior = with_upstream[np.isin(with_upstream, upstream) & np.isin(upstream, instrumented)]
    candidates = interior if len(interior) else main_roads

    def sample_approaches() -> IntArray:
        """Return the blocked approach, then its upstream and downstream neighbours."""
        blocked = rng.choice(candidates)
        return np.array([blocked, network.upstream[blocked], *with_upstream[upstream == blocked]])

    incidents = []
    for _ in range(scenario.incidents):
        approaches, span = scheduler.allocate_span(
            "incidents", rng, sample_approaches, min_hours=1, max_hours=2
        )
        blocked = int(approaches[0])
        current_network = network
        for rerouting in reroutings:
            if rerouting.span.start <= span.start:
                current_network = rerouting.network
        # Relative to the flow at that time, since a fraction of the capacity may cause no queue.
        times = scenario.start + np.linspace(span.start, span.stop, 9) * scenario.interval
        flow = interpolate_profiles(scenario, times) @ current_network.baseline_flow[:, blocked]
        capacity = 0.35 * float(flow.mean())
        channels = network.list_channels(network.find_detectors(approaches))
        name = format_approach_name(blocked)
        message = f"{name} lets only {capacity:.0f} vehicles an hour through."
        incidents.append(
            Incident("traffic", "blockage", span, channels, message, blocked, capacity)
        )
    return incidents
