"""Staging of logs as on-disk tables, which any process can scan repeatedly."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np

from sensorpca.analysis.data.frames import create_table
from sensorpca.analysis.data.screening import create_channel_counter, find_impossible_cells
from sensorpca.analysis.data.table import Partition, Table, split_rows
from sensorpca.batch.log_input import AreaSplitter, read_log
from sensorpca.config.schema import Config
from sensorpca.formats.times.date_formats import DateParser
from sensorpca.logs import NoTimeColumnError, read_plain_table
from sensorpca.monitor.screening.spikes import SpikeFilter
from sensorpca.pca.block import Block, Channels, get_column_indices
from sensorpca.stream.readings import ReadingCounts, Readings
from sensorpca.util.arrays import BoolArray
from sensorpca.util.errors import UserError
from sensorpca.util.executors import Cluster, execute_locally
from sensorpca.util.planned_work import compute_work_mask
from sensorpca.util.threads import prefetch

log = logging.getLogger(__name__)


class StagedTables(msgspec.Struct):
    tables: dict[str, Table]  # by area; an area without channels has no entry
    reading_counts: ReadingCounts


class _TableFiles(msgspec.Struct, frozen=True):
    """An area's times (int64) and values (float64), as two append-only files of raw arrays."""

    times_path: Path
    values_path: Path
    channels: Channels

    def append_block(self, block: Block) -> None:
        with self.times_path.open("ab") as times_file, self.values_path.open("ab") as values_file:
            times_file.write(np.ascontiguousarray(block.times, np.int64).data)
            values_file.write(np.ascontiguousarray(block.values, np.float64).data)

    def list_partitions(self) -> list[Partition]:
        times = np.fromfile(self.times_path, np.int64) if self.times_path.exists() else np.zeros(0)
        return [
            Partition(partial(self.load_block, rows), int(times[rows][0]), int(times[rows][-1]))
            for rows in split_rows(len(times), len(self.channels))
        ]

    def load_block(self, rows: slice) -> Block:
        times = np.memmap(self.times_path, np.int64, "r")
        values = np.memmap(self.values_path, np.float64, "r").reshape(len(times), -1)
        return Block(np.array(times[rows]), self.channels, np.asarray(values[rows]))


@contextmanager
def open_tables(
    sources: Sequence[str], config: Config, cluster: Cluster | None = None
) -> Iterator[StagedTables]:
    """Stage logs for analysis. Impossible values become NaN, and their readings count as invalid.

    The files are in the cluster's shared directory, or else in TMPDIR, and are deleted on exit.
    """
    executor, shared_directory = cluster or (execute_locally, None)
    with tempfile.TemporaryDirectory(prefix="sensorpca-", dir=shared_directory) as directory:
        try:
            with read_log(sources, config, cluster) as source:
                tables = save_tables(
                    AreaSplitter(source, config), Path(directory), apply_screening=True
                )
            staged = StagedTables(tables, source.counts)
        except NoTimeColumnError:
            staged = _load_untimed_tables(sources, config)
        for name, table in staged.tables.items():
            invalid_count = sum(table.impossible_counts.values())
            staged.reading_counts += ReadingCounts(used=-invalid_count, invalid=invalid_count)
            staged.tables[name] = msgspec.structs.replace(table, executor=executor)
        yield staged


def save_tables(areas: AreaSplitter, directory: Path, *, apply_screening: bool) -> dict[str, Table]:
    """Write the rows of each area to `directory`, and return a table for each that has any.

    With `apply_screening`, impossible values and those under planned work become NaN. A replay
    needs them unchanged.
    """
    files_by_area = {
        name: _TableFiles(directory / f"{index}.times", directory / f"{index}.values", channels)
        for index, (name, channels) in enumerate(areas.channels.items())
        if channels
    }
    impossible_counts = {name: Counter[str]() for name in files_by_area}
    spike_filters = {name: SpikeFilter() for name in files_by_area}
    plans = {
        name: areas.settings[name].build_work_plan(areas.timezone)
        for name in files_by_area
        if apply_screening
    }
    for name, block, readings in prefetch(areas.iter_blocks()):
        step = areas.intervals[name]
        monitor_settings = areas.settings[name].monitor if apply_screening else None
        impossible_mask = find_impossible_cells(
            block.values, block.channels, step, monitor_settings, spike_filters[name]
        )
        if impossible_mask.any():
            block.values[impossible_mask] = np.nan
            current_names = tuple(map(areas.registers[name].resolve_channel, readings.channels))
            columns = get_column_indices(block.channels, current_names)[readings.columns]
            reindexed = Readings(readings.times, columns, readings.values, block.channels)
            impossible_counts[name] += _count_masked_readings(
                impossible_mask, int(block.times[0]), step, reindexed
            )
        block.values[compute_work_mask(plans.get(name, ()), block.channels, block.times, step)] = (
            np.nan
        )
        files_by_area[name].append_block(block)
    return {
        name: Table(
            files.channels,
            partitions,
            areas.intervals[name],
            areas.timezone,
            impossible_counts=impossible_counts[name],
        )
        for name, files in files_by_area.items()
        if (partitions := files.list_partitions())
    }


def join_text_column(table: Table, sources: Sequence[str], config: Config, name: str) -> Table:
    """Join the text column `name`, which the log reader skips, onto `table` by time.

    Returns `table` unchanged if the log has no such column.
    """
    try:
        _, _, text_columns = read_plain_table(sources, config.layout)
    except UserError:
        return table
    if name not in text_columns:
        return table
    parse_time = DateParser(config.timezone, config.layout.day_first).parse_time
    # The time column is the first that has any valid time.
    for candidate in text_columns.values():
        pairs = zip(map(parse_time, candidate), text_columns[name], strict=True)
        if label_by_time := {time: label for time, label in pairs if time}:
            # Each interval takes its latest label.
            label_by_interval = {
                time // table.step * table.step: label_by_time[time]
                for time in sorted(label_by_time)
            }
            label_table = create_table(
                channels=[""],  # a table needs a numeric column
                rows=np.zeros((len(label_by_interval), 1)),
                text_columns={name: list(label_by_interval.values())},
                times=np.array([*label_by_interval]),
            )
            return table.join_text_columns(label_table)
    raise UserError(
        f"to take classes from the text in {name}, the log needs its times in one column"
    )


def _load_untimed_tables(sources: Sequence[str], config: Config) -> StagedTables:
    """Read a table without a time column into memory, and split its channels by area."""
    channels, rows, text_columns = read_plain_table(sources, config.layout)
    log.info("There is no time column, so the rows are numbered from 1")
    channel_areas = np.array([config.routing.find_area(channel) or "" for channel in channels])
    value_counts = (~np.isnan(rows)).sum(axis=0)
    impossible_counts = {}
    for name, area in config.all_areas.items():
        area_mask = channel_areas == name
        if area_channels := tuple(compress(channels, area_mask)):
            values = rows[:, area_mask]
            mask = find_impossible_cells(values, area_channels, area.interval, area.monitor)
            rows[:, area_mask] = np.where(mask, np.nan, values)
            impossible_counts[name] = create_channel_counter(
                area_channels, mask.sum(axis=0).tolist()
            )
    full_table = create_table(channels, rows, text_columns)
    tables = {
        name: msgspec.structs.replace(
            full_table.select_channels(compress(channels, channel_areas == name)),
            impossible_counts=counts,
        )
        for name, counts in impossible_counts.items()
    }
    used_count = int(value_counts[channel_areas != ""].sum())
    excluded_count = int(value_counts[channel_areas == ""].sum())
    return StagedTables(tables, ReadingCounts(used_count, excluded=excluded_count))


def _count_masked_readings(
    mask: BoolArray, start_time: int, step: int, readings: Readings
) -> Counter[str]:
    """Count each channel's readings in the cells of `mask`, shape (intervals, channels).

    The first interval begins at `start_time`.
    """
    in_range = slice(*readings.times.searchsorted([start_time, start_time + len(mask) * step]))
    rows = (readings.times[in_range] - start_time) // step
    columns = readings.columns[in_range]
    counts = np.bincount(columns[mask[rows, columns]], minlength=len(readings.channels))
    return create_channel_counter(readings.channels, counts.tolist())
