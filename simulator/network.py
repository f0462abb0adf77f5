"""The road network: districts of 4 × 4 junctions, each with four approaches of one to three lanes.

An approach is named after the side that its traffic comes from, and its index is
`4 * junction + side`. Inbound traffic (N, W) travels south or east, and outbound traffic (S, E)
north or west. Turning traffic stays inbound or outbound, so the network is acyclic: an approach
can be computed for many time steps at once, after the approaches upstream of it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .demand import PROFILE_WEIGHTS, WEEKLY_PROFILES
from .scenario import FloatArray, IntArray, Scenario

MEASURES = ("count", "occupancy", "speed")
SIDES = "NWSE"  # in this order, turning traffic of approach a joins the road of approach a ^ 1
LANE_CAPACITY = 1800  # vehicles per hour
GRID_SIZE = 4  # junctions along one side of a district
# The fraction of traffic that reaches the next junction. Side streets replace the remainder.
_THROUGH_FRACTION = 0.8


@dataclass(frozen=True, eq=False)
class Network:
    """Arrays have shape (approaches,) unless noted. Flows are in vehicles per hour."""

    detectors: tuple[str, ...]  # one per lane; the last lanes of the last junction may have none
    lane_counts: IntArray
    district: IntArray
    upstream: IntArray  # the previous approach on the same road; its own index at a district's edge
    topological_levels: tuple[IntArray, ...]  # approach indices; traffic flows only to later levels
    travel_time: FloatArray  # ms from the upstream junction
    free_flow_speed: FloatArray  # km/h
    demand: FloatArray  # (profiles, approaches): the flow that enters the network here
    turning_ratio: FloatArray
    peak_saturation: FloatArray  # baseline peak flow / capacity; above 1 at a bottleneck

    @cached_property
    def lane_approach(self) -> IntArray:
        """The approach index of each lane."""
        return np.repeat(np.arange(len(self.lane_counts)), self.lane_counts)

    @cached_property
    def detector_approach(self) -> IntArray:
        """The approach index of each detector."""
        return self.lane_approach[: len(self.detectors)]

    @cached_property
    def baseline_flow(self) -> FloatArray:
        """The flow without travel time, noise or queues, shape (profiles, approaches)."""
        flow = self.demand.copy()
        for approaches in self.topological_levels:
            flow[:, approaches] += self.compute_inflow(approaches, flow, self.turning_ratio)
        return flow

    @cached_property
    def capacity(self) -> FloatArray:
        """Signals are timed for the baseline peak, so capacity depends on the turning ratios."""
        peak_flow: FloatArray = (WEEKLY_PROFILES @ self.baseline_flow).max(axis=0)
        return np.minimum(peak_flow / self.peak_saturation, self.lane_counts * LANE_CAPACITY)

    def compute_inflow(
        self, approaches: IntArray, outflow: FloatArray, turning_ratio: FloatArray
    ) -> FloatArray:
        """Compute the flow into `approaches` from `outflow`, shape (rows, all approaches)."""
        upstream = self.upstream[approaches]
        straight = outflow[:, upstream] * (1 - turning_ratio[..., upstream])
        turned = outflow[:, upstream ^ 1] * turning_ratio[..., upstream ^ 1]
        through_fraction = np.where(upstream == approaches, 0, _THROUGH_FRACTION)
        inflow: FloatArray = (straight + turned) * through_fraction
        return inflow

    def find_detectors(self, approaches: IntArray) -> IntArray:
        return np.flatnonzero(np.isin(self.detector_approach, approaches))

    def list_channels(
        self, detector_indices: IntArray, measures: Iterable[str] = MEASURES
    ) -> list[str]:
        return [
            f"{self.detectors[index]}.{measure}"
            for index in detector_indices
            for measure in measures
        ]


def format_junction_name(junction: int) -> str:
    return f"J{junction + 1:03}"


def format_approach_name(approach: int) -> str:
    return f"{format_junction_name(approach // 4)}_{SIDES[approach % 4]}"


def build_network(scenario: Scenario) -> Network:
    """Build a network with just enough junctions for the scenario's detectors."""
    rng = scenario.create_rng("network")
    lane_counts = np.tile(rng.integers((2, 1), (4, 3), (scenario.detectors, 2)), 2)
    junction_count = int(np.searchsorted(lane_counts.sum(axis=1).cumsum(), scenario.detectors)) + 1
    lane_counts = lane_counts[:junction_count].ravel()
    lane_names = [
        f"{format_approach_name(index)}{lane + 1}"
        for index, lane_count in enumerate(lane_counts)
        for lane in range(lane_count)
    ]

    approach_count = len(lane_counts)
    approach = np.arange(approach_count)
    junction, side = np.divmod(approach, 4)
    row = junction % GRID_SIZE
    column = junction // GRID_SIZE % GRID_SIZE
    is_main_road = side % 2 == 0
    is_inbound = side < 2
    upstream_step = np.where(is_inbound, -1, 1)
    upstream = approach + 4 * upstream_step * np.where(is_main_road, 1, GRID_SIZE)
    upstream_coordinate = np.where(is_main_road, row, column) + upstream_step
    has_upstream = np.isin(upstream_coordinate, range(GRID_SIZE)) & (upstream < approach_count)
    depth = -upstream_step * (row + column) + np.where(is_inbound, 0, 2 * (GRID_SIZE - 1))

    volume = np.where(is_main_road, 1400, 400) * rng.uniform(0.75, 1.25, approach_count)
    profile_count = PROFILE_WEIGHTS.shape[1]
    weights = PROFILE_WEIGHTS[side].T * rng.lognormal(0, 0.25, (profile_count, approach_count))
    peak_saturation = rng.uniform(0.45, 0.7, approach_count)
    has_detector = lane_counts.cumsum() - lane_counts < scenario.detectors
    bottlenecks = rng.permutation(approach[is_main_road & has_detector])[: 1 + junction_count // 6]
    peak_saturation[bottlenecks] = 1.15
    return Network(
        detectors=tuple(lane_names[: scenario.detectors]),
        lane_counts=lane_counts,
        district=junction // GRID_SIZE**2,
        upstream=np.where(has_upstream, upstream, approach),
        topological_levels=tuple(approach[depth == level] for level in np.unique(depth)),
        travel_time=rng.uniform(40_000, 120_000, approach_count),
        free_flow_speed=np.where(is_main_road, 55, 40) * rng.uniform(0.9, 1.1, approach_count),
        demand=weights * volume * np.where(has_upstream, 1 - _THROUGH_FRACTION, 1),
        turning_ratio=np.where(is_main_road, 0.1, 0.25) * rng.uniform(0.5, 1.5, approach_count),
        peak_saturation=peak_saturation,
    )
