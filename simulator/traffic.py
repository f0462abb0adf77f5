"""The traffic model: arrivals, travel times, turns and queues, vectorised over time steps."""

import math
from collections.abc import Sequence

import numpy as np

from .demand import interpolate_profiles
from .episodes import Incident, Rerouting
from .network import Network
from .scenario import DAY, HOUR, MINUTE, FloatArray, IntArray, Scenario

_MAX_STEP = 5 * MINUTE  # a longer time step would average out the queues
_WARM_UP = 20 * MINUTE  # simulated before the run, so that it does not start with empty roads
_SETBACK_STORAGE = 4  # queued vehicles per lane between the stop line and the detector
_LINK_STORAGE = 25  # queued vehicles per lane that fill the link to the upstream junction


class TrafficModel:
    """The queues and vehicles in transit. Call `simulate_intervals` with consecutive ranges."""

    def __init__(
        self,
        scenario: Scenario,
        network: Network,
        reroutings: Sequence[Rerouting],
        incidents: Sequence[Incident],
    ) -> None:
        self._scenario = scenario
        self._network = network
        self._reroutings = reroutings
        self._incidents = incidents
        self.steps_per_interval = math.ceil(scenario.interval / _MAX_STEP)
        self._step = scenario.interval / self.steps_per_interval  # ms
        self._rng = scenario.create_rng("arrivals")
        self._lag_steps = network.travel_time / self._step
        approach_count = len(network.lane_counts)
        self._inflow_history = np.zeros((int(self._lag_steps.max()) + 1, approach_count))
        self._queue = np.zeros(approach_count)
        self.simulate_intervals(range(-math.ceil(_WARM_UP / scenario.interval), 0))

    def simulate_intervals(self, intervals: range) -> tuple[FloatArray, FloatArray]:
        """Return the flow in vehicles per hour, and the fraction of time spent in a queue.

        Both have shape (intervals, approaches).
        """
        network = self._network
        steps_per_interval = self.steps_per_interval
        steps = np.arange(intervals.start * steps_per_interval, intervals.stop * steps_per_interval)
        step_hours = self._step / HOUR
        entering = self._rng.poisson(self._compute_demand((steps + 0.5) * self._step) * step_hours)
        turning_ratio, capacity = (
            np.repeat(parameter, steps_per_interval, axis=0)
            for parameter in self._compute_road_parameters(intervals)
        )

        # In vehicles, shape (steps, approaches). `inflow` also has the history as its first rows.
        departures = np.zeros(entering.shape)
        queue = np.zeros(entering.shape)
        inflow = np.vstack([self._inflow_history, departures])
        history_length = len(self._inflow_history)
        for level in network.topological_levels:
            inflow[history_length:, level] = network.compute_inflow(
                level, departures, turning_ratio
            )
            arrivals = entering[:, level] + _apply_lag(
                inflow[:, level], self._lag_steps[level], history_length
            )
            max_departures = capacity[:, level] * step_hours
            # Once a queue fills two links, further vehicles divert to streets without detectors.
            max_queue = (_SETBACK_STORAGE + 2 * _LINK_STORAGE) * network.lane_counts[level]
            queue[:, level] = compute_bounded_cumsum(
                self._queue[level], arrivals - max_departures, max_queue
            )
            previous_queue = np.vstack([self._queue[level], queue[:-1, level]])
            departures[:, level] = np.minimum(previous_queue + arrivals, max_departures)
        self._inflow_history = inflow[-history_length:]
        self._queue = queue[-1]

        # Queue length beyond the detector, in links. Any excess over 1 spills back upstream.
        queued_links = (queue / network.lane_counts - _SETBACK_STORAGE) / _LINK_STORAGE
        downstream = np.flatnonzero(network.upstream != np.arange(len(network.lane_counts)))
        upstream = network.upstream[downstream]
        queued_links[:, upstream] = np.maximum(
            queued_links[:, upstream], queued_links[:, downstream] - 1
        )
        shape = len(intervals), steps_per_interval, -1
        flow = departures.reshape(shape).mean(axis=1) / step_hours
        queued_fraction = queued_links.clip(0, 1).reshape(shape).mean(axis=1)
        return flow, queued_fraction

    def _compute_demand(self, elapsed: FloatArray) -> FloatArray:
        """Return vehicles per hour at `elapsed` ms from the start, shape (times, approaches).

        The weekly profiles are multiplied by noise for the city, each district and each source.
        """
        scenario = self._scenario
        district = self._network.district
        city_noise = _generate_smooth_noise(scenario, "city", elapsed / DAY, 1)
        district_noise = _generate_smooth_noise(
            scenario, "district", elapsed / (3 * HOUR), district[-1] + 1
        )
        source_noise = _generate_smooth_noise(scenario, "source", elapsed / HOUR, len(district))
        log_factor = (0.05 * city_noise + 0.04 * district_noise)[:, district] + 0.06 * source_noise
        baseline = interpolate_profiles(scenario, scenario.start + elapsed) @ self._network.demand
        demand: FloatArray = baseline * np.exp(log_factor)
        return demand

    def _compute_road_parameters(self, intervals: range) -> tuple[FloatArray, FloatArray]:
        """Return the turning ratios and the capacities, each of shape (intervals, approaches)."""
        turning_ratio = np.tile(self._network.turning_ratio, (len(intervals), 1))
        capacity = np.tile(self._network.capacity, (len(intervals), 1))
        for rerouting in self._reroutings:
            rows = rerouting.get_row_slice(intervals)
            turning_ratio[rows] = rerouting.network.turning_ratio
            capacity[rows] = rerouting.network.capacity
        for incident in self._incidents:
            capacity[incident.get_row_slice(intervals), incident.approach] = incident.capacity
        return turning_ratio, capacity


def compute_bounded_cumsum(
    initial: FloatArray, increments: FloatArray, limit: IntArray
) -> FloatArray:
    """Compute the cumulative sum along axis 0, clipped to [0, `limit`] after every row.

    The composition of two "add, then clip" steps has the same form, so a prefix scan with a
    doubling stride replaces the loop over rows.
    """
    total = increments.copy()
    lower = np.zeros_like(total)
    upper = np.zeros_like(total) + limit
    stride = 1
    while stride < len(total):
        later_total = total[stride:]
        # Both new bounds are computed from the old ones before either is assigned.
        lower[stride:], upper[stride:] = [
            (bound[:-stride] + later_total).clip(lower[stride:], upper[stride:])
            for bound in (lower, upper)
        ]
        total[stride:] = total[:-stride] + later_total
        stride *= 2
    return (initial + total).clip(lower, upper)


def _apply_lag(series: FloatArray, lag: FloatArray, history_length: int) -> FloatArray:
    """Delay each column by its fractional `lag` in rows, and drop the `history_length` first."""
    integer_lag = lag.astype(int)
    rows = np.arange(history_length, len(series))[:, None] - integer_lag
    columns = np.arange(len(lag))
    newer = series[rows, columns]
    older = series[rows - 1, columns]
    delayed: FloatArray = newer + (lag - integer_lag) * (older - newer)
    return delayed


def _generate_smooth_noise(
    scenario: Scenario, stream_name: str, positions: FloatArray, column_count: int
) -> FloatArray:
    """Interpolate between standard normal knots at the integer positions.

    Returns shape (positions, column_count).
    """
    left_knot = np.floor(positions).astype(int)
    knots = range(left_knot[0], left_knot[-1] + 2)
    knot_values = np.array(
        [scenario.create_rng(stream_name, knot).standard_normal(column_count) for knot in knots]
    )
    # Sine and cosine weights keep the variance constant between knots.
    angle = np.pi / 2 * (positions - left_knot)[:, None]
    rows = left_knot - left_knot[0]
    noise: FloatArray = np.cos(angle) * knot_values[rows] + np.sin(angle) * knot_values[rows + 1]
    return noise
