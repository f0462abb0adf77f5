"""Merges the readings of one channel and time, for `duplicates: sum` and `per_vehicle`.

Each reading has a row id. Equal ids mark the readings of one row, and exact repeats of it.
"""

import secrets
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from sensorpca.formats.headings import find_measure
from sensorpca.logs.read_report import NO_ROW_ID, Batch
from sensorpca.util.arrays import IntArray
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import HOUR

# A longer gap between vehicles is treated as missing data, not as counts of zero.
MAX_EMPTY_DURATION = 3 * HOUR

_VEHICLE_MEASURES = ("flow", "volume", "count")  # as weights, in ascending order of preference


def create_row_ids(row_count: int) -> IntArray:
    """Consecutive ids from a random base, so that they differ across files and processes."""
    return secrets.randbits(62) + 1 + np.arange(row_count)


def hash_columns(frame: pl.DataFrame, positions: Iterable[int]) -> IntArray:
    """A hash of each row's cells at `positions`, which may be empty."""
    texts = [frame.to_series(position).cast(pl.String) for position in positions]
    return (
        pl.DataFrame([pl.zeros(len(frame), eager=True), *texts])
        .hash_rows()
        .reinterpret(signed=True)
        .to_numpy()
    )


class RowSummer:
    """Speed is a mean weighted by vehicles, occupancy a plain mean, and other measures add up.

    With `is_per_vehicle` only the vehicle counts add up: a length or an axle count is averaged.
    """

    def __init__(self, channels: Sequence[str], is_per_vehicle: bool) -> None:
        parts = [split_channel(channel) for channel in channels]
        measures = [find_measure(measure or detector) for detector, measure in parts]
        # A channel without a measure, such as "Speed", is a column of a single-detector table.
        detectors = [detector if measure else "" for detector, measure in parts]
        vehicle_columns = {
            detectors[column]: column
            for vehicle_measure in _VEHICLE_MEASURES
            for column, measure in enumerate(measures)
            if measure == vehicle_measure
        }
        self._weight_columns = np.array(
            [
                vehicle_columns.get(detector, -1) if measure == "speed" else -1
                for detector, measure in zip(detectors, measures, strict=True)
            ]
        )
        self._is_additive = np.array(
            [
                measure == "count" if is_per_vehicle else measure not in ("speed", "occupancy")
                for measure in measures
            ]
        )

    def sum_rows(self, batch: Batch) -> tuple[Batch, int]:
        """Returns a reading per time and channel, and the number of duplicates left out.

        `batch.channels` must index the channels that the constructor was given.
        """
        value, weight = pl.col("value"), pl.col("weight")
        rows = pl.DataFrame(
            {
                "time": batch.times,
                "channel": batch.channels,
                "row_id": batch.get_row_ids(),
                "value": batch.values,
                "weight_channel": self._weight_columns[batch.channels],
                "is_additive": self._is_additive[batch.channels],
            }
        )
        # Of readings without a row id, which come from broker captures, the first counts.
        compared_value = pl.when(pl.col("row_id") != NO_ROW_ID).then(value)
        rows = rows.filter(
            pl.struct("time", "channel", "row_id", compared_value).is_first_distinct()
        )
        weights = rows.group_by("time", "row_id", weight_channel="channel").agg(
            weight=value.sum().clip(lower_bound=0)
        )
        weighted_mean = (value * weight).sum() / weight.sum()
        sums = (
            rows.join(weights, ["time", "row_id", "weight_channel"], "left", maintain_order="left")
            .group_by("time", "channel", maintain_order=True)
            .agg(
                pl.when(pl.col("is_additive").first())
                .then(value.sum())
                .when((weight.sum() > 0) & (pl.len() > 1))
                .then(weighted_mean)
                .otherwise(value.mean())
            )
        )
        arrays = (column.to_numpy(writable=True) for column in sums)
        return Batch(*arrays), len(batch.times) - len(rows)


class EmptyPeriodTracker:
    """Finds the periods of a per-vehicle log in which a detector counted no vehicle."""

    def __init__(self) -> None:
        self._frames: list[pl.DataFrame] = []

    def add_vehicles(self, batch: Batch, channel_names: Sequence[str], period: int) -> None:
        is_count = np.array([name.endswith(".count") for name in channel_names], dtype=bool)
        batch = batch[is_count[batch.channels] & ~np.isnan(batch.values)]
        frame = pl.DataFrame({"time": batch.times, "channel": batch.channels}).unique()
        self._frames.append(frame.with_columns(period=pl.lit(period, pl.Int64)))

    def create_zero_counts(self) -> Batch | None:
        """A count of zero for each period between vehicles up to `MAX_EMPTY_DURATION` apart."""
        if not self._frames:
            return None
        time, next_time = pl.col("time"), pl.col("next_time")
        zeros = (
            pl.concat(self._frames)
            .sort("channel", "time")
            .with_columns(next_time=time.shift(-1).over("channel"))
            .filter(next_time - time <= MAX_EMPTY_DURATION, next_time - time > pl.col("period"))
            .select("channel", time=pl.int_ranges(time + pl.col("period"), next_time, "period"))
            .explode("time")
        )
        times, channels = zeros["time"].to_numpy(), zeros["channel"].to_numpy()
        return Batch(times, channels, np.zeros(len(zeros)), create_row_ids(len(zeros)))
