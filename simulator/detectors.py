"""Detector readings: lane assignment, the fundamental diagram, noise and injected faults.

Flow = density × speed, and occupancy = density × effective vehicle length. In free flow, speed
falls slightly as flow rises. In a queue, density falls linearly from the jam density as flow rises.
"""

from collections.abc import Sequence

import numpy as np

from .episodes import Fault
from .network import LANE_CAPACITY, Network
from .scenario import HOUR, FloatArray, Scenario

_EFFECTIVE_VEHICLE_LENGTH = 0.0065  # km, including the length of the induction loop
_JAM_DENSITY = 135  # vehicles per km
_BACKWARD_WAVE_SPEED = 19  # km/h
_MAX_LANE_FLOW = 2200  # vehicles per hour, even in a short burst
_LOW_FLOW_LANE_WEIGHTS = np.array([1.0, 0.5, 0.0])  # the third lane is used only in heavy traffic


class DetectorModel:
    """Converts the traffic of each approach to the readings of fault-free detectors.

    The number of random draws per reading does not depend on the traffic, so an incident does not
    change the noise of any other reading.
    """

    def __init__(self, scenario: Scenario, network: Network) -> None:
        self._network = network
        self._interval_hours = scenario.interval / HOUR
        self._noise_rng = scenario.create_rng("noise")
        self._rounding_rng = scenario.create_rng("rounding")
        rng = scenario.create_rng("lanes")
        approach = network.lane_approach
        lane_count = len(approach)
        self._first_lane = network.lane_counts.cumsum() - network.lane_counts
        index_in_approach = np.arange(lane_count) - self._first_lane[approach]
        self._low_flow_weight = _LOW_FLOW_LANE_WEIGHTS[index_in_approach]
        self._lane_preference = rng.uniform(0.8, 1.2, lane_count)
        speed_factor = rng.uniform(0.95, 1.05, lane_count)
        self._free_flow_speed = network.free_flow_speed[approach] * speed_factor

    def generate_readings(self, flow: FloatArray, queued_fraction: FloatArray) -> FloatArray:
        """Return readings of shape (measures, intervals, detectors). Speed is NaN at count 0.

        `flow` (vehicles per hour) and `queued_fraction` have shape (intervals, approaches).
        """
        lane_flow = self._assign_lanes(flow, queued_fraction)
        queued_fraction = queued_fraction[:, self._network.lane_approach]
        interval_count, lane_count = lane_flow.shape
        noise = self._noise_rng.standard_normal((interval_count, 3, lane_count))
        count_noise, speed_noise, length_noise = noise.swapaxes(0, 1)

        # Noise on the square root is skewed like a Poisson count's, and keeps the count positive.
        expected_count = lane_flow * self._interval_hours
        variance = 0.2 * (1 - lane_flow / _MAX_LANE_FLOW).clip(min=0) / (expected_count + 1)
        count = expected_count * (1 + np.sqrt(variance) * count_noise) ** 2 / (1 + variance)
        max_count = _MAX_LANE_FLOW * self._interval_hours
        count = round_stochastically(count.clip(max=max_count), self._rounding_rng)

        counted_flow = count / self._interval_hours
        sampling_error = 1 / np.sqrt(count.clip(min=1))
        mean_speed = self._free_flow_speed * (1 - 0.25 * lane_flow / LANE_CAPACITY)
        free_density = counted_flow / (mean_speed * np.exp(0.1 * sampling_error * speed_noise))
        queue_density = np.maximum(_JAM_DENSITY - counted_flow / _BACKWARD_WAVE_SPEED, free_density)
        density = free_density + queued_fraction * (queue_density - free_density)
        length_factor = np.exp(0.08 * sampling_error * length_noise)
        occupancy = 100 * density * _EFFECTIVE_VEHICLE_LENGTH * length_factor
        speed = counted_flow / np.where(count > 0, density, np.nan)
        readings = np.stack([count, occupancy.clip(max=100), speed.clip(min=0.1)])
        return readings[:, :, : len(self._network.detectors)]

    def _assign_lanes(self, flow: FloatArray, queued_fraction: FloatArray) -> FloatArray:
        """Distribute each approach's flow over its lanes, more evenly under higher load."""
        approach = self._network.lane_approach
        half_capacity = self._network.lane_counts * LANE_CAPACITY / 2
        load = np.maximum(flow / half_capacity, queued_fraction).clip(max=1)
        weight = self._lane_preference * (
            self._low_flow_weight + (1 - self._low_flow_weight) * load[:, approach]
        )
        total_weight = np.add.reduceat(weight, self._first_lane, axis=1)
        lane_flow: FloatArray = weight * (flow / total_weight)[:, approach]
        return lane_flow


class FaultInjector:
    """Applies faults to readings in place. Call `apply_faults` with consecutive interval ranges."""

    def __init__(self, scenario: Scenario, faults: Sequence[Fault]) -> None:
        self._faults = faults
        self._rng = scenario.create_rng("fault noise")
        self._frozen_readings: dict[Fault, FloatArray] = {}

    def apply_faults(self, readings: FloatArray, intervals: range) -> None:
        """`readings` has shape (measures, intervals, detectors)."""
        for fault in self._faults:
            affected = readings[:, fault.get_row_slice(intervals), fault.detector_index]
            if affected.size:
                self._apply_fault(fault, affected)

    def _apply_fault(self, fault: Fault, readings: FloatArray) -> None:
        count, occupancy, speed = readings
        match fault.cause:
            case "zero" | "stuck":
                count[:] = 0
                occupancy[:] = fault.magnitude
                speed[:] = np.nan
            case "frozen":
                readings[:] = self._frozen_readings.setdefault(fault, readings[:, :1].copy())
            case "gain":
                count[:] = round_stochastically(count * fault.magnitude, self._rng)
                occupancy[:] = (occupancy * fault.magnitude).clip(max=100)
                speed[count == 0] = np.nan
            case "offset":
                count += fault.magnitude
            case "chatter":
                count += self._rng.geometric(1 / (1 + fault.magnitude), len(count)) - 1
            case "sentinel":
                readings[:] = fault.magnitude


def round_stochastically(values: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Round without bias, which matters when a lane's expected count is below 1."""
    return np.floor(values + rng.random(values.shape))
