"""Shared by the benchmarks: loading a log as one table, running the reducer, and the peer PCA."""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
from sklearn.decomposition import IncrementalPCA
from threadpoolctl import threadpool_limits

from sensorpca.config.loading import load_config
from sensorpca.config.schema import Config
from sensorpca.config.wiring import create_reducer
from sensorpca.logs import open_log
from sensorpca.pca.block import Block, concatenate_blocks, reindex_columns
from sensorpca.store.codec import decode, encode
from sensorpca.stream.aggregation.combiner import Combiner
from sensorpca.stream.reducer import Reducer
from sensorpca.stream.results import Filled, Output
from sensorpca.util.durations import DAY
from sensorpca.util.errors import UserError
from sensorpca_simulator import Scenario, Simulation


@dataclass
class Dataset:
    """A whole log in memory, with its config. Times and `interval` are in milliseconds."""

    table: Block
    interval: int
    config: Config

    def build_reducer(self, filled=False) -> Reducer:
        return create_reducer(self.config, self.interval, self.config.timezone, filled)

    def run_reducer(self, values=None, filled=False) -> list[Output]:
        """Return the outputs that `replay` would produce. `values` replaces the table's."""
        dataset = self if values is None else self.with_values(values)
        reducer = self.build_reducer(filled)
        with threadpool_limits(1):
            return list(reducer.process_block(dataset.table))

    def iter_trials(self, start_rows) -> Iterator[Trial]:
        """Yield a `Trial` for each of `start_rows`, in time order, from one pass over the table."""
        reducer = self.build_reducer()
        processed_count = 0
        for start_row in sorted(start_rows):
            if start_row > processed_count:
                with threadpool_limits(1):
                    list(reducer.process_block(self.table[processed_count:start_row]))
            processed_count = start_row
            yield Trial(self, start_row, encode(reducer))

    def with_settings(self, section, **overrides) -> Dataset:
        settings = msgspec.structs.replace(getattr(self.config, section), **overrides)
        return replace(self, config=msgspec.structs.replace(self.config, **{section: settings}))

    def with_values(self, values) -> Dataset:
        return replace(self, table=Block(self.table.times, self.table.channels, values))

    def get_row_slice(self, start_row, days) -> slice:
        """Return the rows of the `days` days that begin at `start_row`."""
        times = self.table.times
        return slice(start_row, int(times.searchsorted(times[start_row] + days * DAY)))

    def to_local_times(self, times=None):
        """Convert `times`, by default the table's, to local wall-clock milliseconds."""
        utc = pl.Series(self.table.times if times is None else times).cast(pl.Datetime("ms", "UTC"))
        local = utc.dt.convert_time_zone(self.config.timezone).dt.replace_time_zone(None)
        return local.dt.epoch("ms").to_numpy()

    def format_time(self, time):
        return str(self.to_local_times([int(time)]).astype("M8[ms]").astype("M8[m]")[0])

    @property
    def end_time(self):
        return int(self.table.times[-1]) + self.interval

    @property
    def duration_days(self):
        return (self.end_time - int(self.table.times[0])) / DAY


@dataclass
class Trial:
    """A snapshot of the reducer just before `start_row`, from which variants can be replayed."""

    dataset: Dataset
    start_row: int
    encoded_reducer: bytes

    @property
    def start_time(self):
        return int(self.dataset.table.times[self.start_row])

    def run_reducer(self, days, values=None) -> Iterator[Output]:
        """Yield the outputs of the next `days` days. `values` replaces the whole table's."""
        dataset = self.dataset if values is None else self.dataset.with_values(values)
        block = dataset.table[dataset.get_row_slice(self.start_row, days)]
        with threadpool_limits(1):
            yield from decode(self.encoded_reducer, Reducer).process_block(block)


def align_filled_outputs(table: Block, outputs: Iterable[Output]):
    """Return the values and the estimate mask of the `Filled` outputs, in the shape of `table`.

    An output has only the channels that are active at its time. The others are NaN and False.
    """
    values = np.full(table.values.shape, np.nan)
    is_estimated = np.zeros(table.values.shape, bool)
    for output in outputs:
        if isinstance(output, Filled):
            rows = table.times.searchsorted(output.block.times)
            values[rows] = output.block.select_channels(table.channels)
            is_estimated[rows] = reindex_columns(
                output.estimated, output.block.channels, table.channels, fill_value=False
            )
    return values, is_estimated


def get_weekday(local_times):
    """Monday is 0."""
    return (local_times // DAY + 3) % 7


def create_parser(description, log_nargs="+") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("log", nargs=log_nargs, help="files, folders or globs")
    parser.add_argument("--format", help="a shipped layout")
    parser.add_argument("-c", "--config", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def load_dataset(arguments, default_settings=()) -> Dataset:
    """Load the log that `arguments`, parsed by `create_parser`, specifies."""
    try:
        settings = [*default_settings, *arguments.set]
        config = load_config(arguments.config, settings, arguments.format)
        with open_log(arguments.log, config.layout, config.timezone, config.detectors) as log:
            interval = config.interval or log.time_step
            combiner = Combiner(interval, config.period)
            blocks = [
                block
                for partition in log.iter_partitions(interval)
                for block in combiner.iter_blocks(partition)
            ]
            return Dataset(concatenate_blocks(blocks, log.channels), interval, config)
    except UserError as error:
        raise SystemExit(str(error)) from None


def read_dataset(path, layout=None, settings=()) -> Dataset:
    arguments = argparse.Namespace(log=[str(path)], format=layout, config=None, set=settings)
    return load_dataset(arguments)


def simulate_dataset(settings=(), **scenario_fields) -> tuple[Dataset, list[dict[str, Any]]]:
    """Return a simulation as a dataset, and its ground-truth events."""
    scenario = Scenario(**scenario_fields)
    simulation = Simulation(scenario)
    measures = ["count", "occupancy", "speed"]
    detectors = sorted(simulation.detectors)
    values = np.full((scenario.interval_count, len(detectors), len(measures)), np.nan)
    for chunk in simulation.messages():
        rows = (chunk["time"] - scenario.start) // scenario.interval
        columns = chunk["detector"].replace_strict(detectors, range(len(detectors)))
        values[rows, columns] = chunk.select(measures).to_numpy()
    table = Block(
        scenario.start + np.arange(scenario.interval_count) * scenario.interval,
        tuple(f"{detector}.{measure}" for detector in detectors for measure in measures),
        values.reshape(scenario.interval_count, -1),
    )
    config = load_config(None, [r"detectors.group=^(J\d+)", *settings])
    return Dataset(table, scenario.interval, config), simulation.truth()


def compute_channel_stds(values):
    """Return each channel's standard deviation, at least a tenth of the median one.

    Errors of sensorpca and of its peers are normalised by these same values.
    """
    stds = np.ma.masked_invalid(values).std(axis=0).filled(0)
    return np.maximum(stds, 0.1 * np.median(stds[stds > 0]))


class PeerPCA:
    """scikit-learn's IncrementalPCA on standardised rows, with running-mean imputation."""

    def __init__(self, component_count, stds):
        self.pca = IncrementalPCA(component_count)
        self.stds = stds
        self.sums = np.zeros_like(stds)
        self.counts = np.zeros_like(stds)
        self.pending_rows = np.zeros((0, len(stds)))

    @property
    def mean(self):
        return self.sums / np.maximum(self.counts, 1)

    def impute_and_scale(self, rows):
        return np.where(np.isnan(rows), self.mean, rows) / self.stds

    def learn_rows(self, rows):
        """Buffer rows until there are `n_components`, the smallest batch for `partial_fit`."""
        rows = np.vstack([self.pending_rows, rows[~np.isnan(rows).all(axis=1)]])
        if len(rows) < self.pca.n_components:
            self.pending_rows = rows
            return
        self.pending_rows = rows[:0]
        self.sums += np.nansum(rows, axis=0)
        self.counts += (~np.isnan(rows)).sum(axis=0)
        self.pca.partial_fit(self.impute_and_scale(rows))

    def transform(self, rows):
        return self.pca.transform(self.impute_and_scale(rows))

    def compute_reconstruction(self, rows):
        return self.pca.inverse_transform(self.transform(rows)) * self.stds
