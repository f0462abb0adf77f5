"""Simulated traffic, a reducer run, and inputs for the monitor's parts."""

from functools import cache

import numpy as np
from support import MONDAY

from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.expectation.expectation import EXPECTED_DTYPE
from sensorpca.expectation.hours import OBSERVED_DTYPE, Hour
from sensorpca.monitor.channel_metadata import ChannelMetadata
from sensorpca.monitor.incidents import Event
from sensorpca.pca.block import Block
from sensorpca.store.codec import decode, encode
from sensorpca.stream.reducer import Reducer
from sensorpca.stream.results import FIGURES, Results
from sensorpca.util.durations import HOUR
from sensorpca.util.register import Register
from sensorpca_simulator import Scenario, Simulation

MEASURES = ["count", "occupancy", "speed"]
DAY_15_ROW = 14 * 24  # a Monday, in hourly rows


@cache
def simulate_traffic_block(detectors=40, days=24, interval=HOUR, **injections):
    """Return a block of all `MEASURES` and the ground truth. Both are cached: do not mutate."""
    simulation = Simulation(Scenario(detectors, days, 1, interval, **injections))
    names = sorted(simulation.detectors)
    values = np.full((simulation.scenario.interval_count, detectors, 3), np.nan)
    for chunk in simulation.messages():
        columns = chunk["detector"].replace_strict(names, range(detectors))
        values[(chunk["time"] - MONDAY) // interval, columns] = chunk.select(MEASURES).to_numpy()
    channels = tuple(f"{name}.{measure}" for name in names for measure in MEASURES)
    times = MONDAY + interval * np.arange(len(values))
    return Block(times, channels, values.reshape(len(times), -1)), simulation.truth()


def simulate_hourly_counts(days=24):
    """Return a mutable block of hourly counts, and its column indices by descending mean."""
    block, _ = simulate_traffic_block(days=days)
    block = Block(block.times, block.channels[::3], block.values[:, ::3].copy())
    return block, np.argsort(-block.values.mean(axis=0))


class ReducerRun:
    """The outputs of a reducer for `block`. It is serialised and restored at each split row."""

    def __init__(self, block, *settings, split_rows=()):
        config = load_config(None, [r"detectors.group=^(J\d+)", "model.components=5", *settings])
        interval = int(block.times[1] - block.times[0])
        reducer = create_reducer(config, interval, "UTC", filled=False)
        outputs = []
        for rows in np.split(np.arange(len(block)), split_rows):
            outputs += reducer.process_block(block[rows])
            reducer = decode(encode(reducer), Reducer)
        self.events = [output for output in outputs if isinstance(output, Event)]
        self.openings = [event for event in self.events if event.state == "open"]
        results = [output for output in outputs if isinstance(output, Results)]
        self.figures = dict(
            zip(FIGURES, np.vstack([result.figures for result in results]).T, strict=True)
        )
        self.virtual = np.vstack(
            [np.resize(p.virtual[:, :5] if p.basis else np.nan, (len(p.times), 5)) for p in results]
        )

    def get_only_opening(self):
        (event,) = self.openings
        return event

    def get_closing(self, event):
        (closing,) = (e for e in self.events if (e.incident, e.state) == (event.incident, "closed"))
        return closing


def to_elapsed_hours(time, origin_row=DAY_15_ROW):
    """Return the hours from the hourly row `origin_row` to `time`."""
    return (time - MONDAY) / HOUR - origin_row


def build_metadata(channels):
    """A detector named `GROUP-LANE` is in that group, and any other in none."""
    return ChannelMetadata(tuple(channels), Register(pattern="^(.+)-"))


def build_hour(means, index=0, row_count=1, **fields):
    """Return the hour `index` after `MONDAY`. `fields` override those of `OBSERVED_DTYPE`."""
    means = np.array(means, float)
    defaults = {
        "mean": means,
        "last_impossible": np.nan,
        "is_constant": ~np.isnan(means) & (row_count == 1),
        "has_reading": ~np.isnan(means),
    }
    observed = _build_records(len(means), OBSERVED_DTYPE, defaults | fields)
    start = MONDAY + index * HOUR
    return Hour(start, start + HOUR, row_count, observed, means[None])


def build_expected(means, value=100.0, std_error=10.0, **fields):
    """Return `EXPECTED_DTYPE` records for the observed `means`. Both predictors give `value`."""
    defaults = {
        "cross_prediction": value,
        "value": value,
        "baseline": value,
        "calendar_baseline": value,
        "std_error": std_error,
        "z_score": (np.array(means, float) - value) / std_error,
        "std": 50.0,
        "repeat_probability": 0.01,
        "zero_probability": 1e-6,
        "absence_probability": 0.001,
        "is_reliable": True,
    }
    return _build_records(len(means), EXPECTED_DTYPE, defaults | fields)


def _build_records(count, dtype, fields):
    records = np.zeros(count, dtype)
    for name, values in fields.items():
        records[name] = values
    return records
