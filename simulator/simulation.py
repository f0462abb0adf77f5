"""The entry point: generates a scenario's messages, ground truth and detector register."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl

from .delivery import simulate_delivery
from .detectors import DetectorModel, FaultInjector
from .episodes import (
    EpisodeScheduler,
    schedule_dropouts,
    schedule_faults,
    schedule_incidents,
    schedule_reroutings,
)
from .network import build_network
from .register import build_register
from .scenario import Scenario
from .traffic import TrafficModel

_CELLS_PER_CHUNK = 100_000  # time steps × lanes


class Simulation:
    """Generates the detector messages of a scenario, and the ground truth of its episodes.

    The constructor builds the road network and schedules the episodes. Messages are generated
    lazily, so memory does not grow with the duration of the run.

    Parameters
    ----------
    scenario
        The size, calendar and injected episodes of the run.

    Attributes
    ----------
    detectors
        The detector ids. `J003_N1` is junction 3, the approach from the north, lane 1.

    Raises
    ------
    ValueError
        If the episodes do not fit in the run.

    Examples
    --------
    >>> import polars as pl
    >>> from sensorpca_simulator import Scenario, Simulation
    >>> simulation = Simulation(Scenario(detectors=4, days=14, faults=1))
    >>> simulation.detectors
    ('J001_N1', 'J001_N2', 'J001_N3', 'J001_W1')

    There is one message per detector and 5-minute interval:

    >>> messages = pl.concat(simulation.messages())
    >>> messages.columns
    ['sent', 'time', 'detector', 'count', 'occupancy', 'speed']
    >>> len(messages)
    16128

    The ground truth has the start and the end of the fault:

    >>> for event in simulation.truth():
    ...     print(event["time"], event["state"], event["cause"])
    2024-01-19T15:45:00+00:00 open gain
    2024-01-21T12:25:00+00:00 closed gain
    >>> simulation.register()[0]["name"]
    'Elm Avenue southbound at Mill Street, lane 1'
    """

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self._network = network = build_network(scenario)
        self.detectors = network.detectors
        scheduler = EpisodeScheduler(scenario)  # shared, so that no dropout overlaps a fault
        self._dropouts = schedule_dropouts(scenario, network, scheduler)
        self._faults = schedule_faults(scenario, network, scheduler)
        self._reroutings = schedule_reroutings(scenario, network)
        self._incidents = schedule_incidents(scenario, network, self._reroutings)

    def messages(self) -> Iterator[pl.DataFrame]:
        """Yield the messages in chunks, in sending order. Every call yields the same messages.

        The columns are `sent` and `time` (the reading's timestamp), in ms since the epoch, then
        `detector`, `count`, `occupancy` (%) and `speed` (km/h, null when no vehicle passed).
        """
        return simulate_delivery(
            self.scenario, list(self.detectors), self._generate_regular_messages()
        )

    def truth(self) -> list[dict[str, Any]]:
        """Return the `open` and `closed` events of the injected episodes, in time order."""
        episodes = [*self._faults, *self._dropouts, *self._incidents, *self._reroutings]
        episodes.sort(key=lambda episode: episode.span.start)
        indexed_events = [
            indexed_event
            for sequence_number, episode in enumerate(episodes, 1)
            for indexed_event in episode.build_events(self.scenario, f"truth-{sequence_number}")
        ]
        return [event for _, event in sorted(indexed_events, key=itemgetter(0))]

    def register(self) -> list[dict[str, Any]]:
        """Return one record per detector: `detector`, `name`, `group`, `latitude`, `longitude`."""
        return build_register(self.scenario, self._network)

    def _generate_regular_messages(self) -> Iterator[pl.DataFrame]:
        """Yield one message per detector and interval, except in dropouts, sent without delay."""
        scenario = self.scenario
        detector_count = len(self.detectors)
        traffic_model = TrafficModel(scenario, self._network, self._reroutings, self._incidents)
        detector_model = DetectorModel(scenario, self._network)
        fault_injector = FaultInjector(scenario, self._faults)
        cells_per_interval = len(self._network.lane_approach) * traffic_model.steps_per_interval
        chunk_length = max(1, _CELLS_PER_CHUNK // cells_per_interval)
        names = pl.Series(self.detectors).gather(np.tile(np.arange(detector_count), chunk_length))
        for chunk_start in range(0, scenario.interval_count, chunk_length):
            intervals = range(chunk_start, min(chunk_start + chunk_length, scenario.interval_count))
            flow, queued_fraction = traffic_model.simulate_intervals(intervals)
            readings = detector_model.generate_readings(flow, queued_fraction)
            fault_injector.apply_faults(readings, intervals)
            is_sent = np.ones((len(intervals), detector_count), bool)
            for dropout in self._dropouts:
                is_sent[dropout.get_row_slice(intervals), dropout.detector_indices] = False
            count, occupancy, speed = readings.reshape(3, -1)
            interval_starts = scenario.start + np.array(intervals) * scenario.interval
            times = np.repeat(interval_starts, detector_count)
            columns = {
                "sent": times + scenario.interval,
                "time": times,
                "detector": names[: len(times)],
                "count": count.astype(np.int64),
                "occupancy": occupancy.round(1),
                "speed": pl.Series(speed.round(1), nan_to_null=True),
            }
            yield pl.DataFrame(columns).filter(is_sent.ravel())
