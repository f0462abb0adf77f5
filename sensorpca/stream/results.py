"""The output types of the reducer."""

import enum
from collections.abc import Iterable, Iterator
from typing import Self

import msgspec
import numpy as np

from sensorpca.monitor.drift.daily import Daily
from sensorpca.monitor.incidents import Event
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Block, Channels
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.durations import DAY
from sensorpca.util.timestamps import TimeShift

FIGURES = ("coverage", "explained", "t2", "t2_limit", "spe", "spe_limit")


class Status(enum.IntEnum):
    warming = 0
    ok = 1
    degraded = 2
    blind = 3


class Results(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Intervals scored by one basis. Unknown values are NaN."""

    times: IntArray
    status: IntArray
    basis: int | None
    figures: FloatArray  # (intervals, FIGURES)
    virtual: FloatArray  # (intervals, components)


class Filled(msgspec.Struct, frozen=True):
    block: Block
    estimated: BoolArray  # (intervals, channels)


class Availability(msgspec.Struct, frozen=True):
    """Which channels had a reading in each interval, and which had one that was trusted."""

    times: IntArray
    channels: Channels
    read: BoolArray  # (intervals, channels)
    trusted: BoolArray  # (intervals, channels)

    @classmethod
    def from_blocks(cls, raw: Block, screened: Block) -> Self:
        # Only NaN differs from itself, and this takes one pass where `~isnan` takes two.
        observed_mask = raw.values == raw.values
        trusted_mask = screened.values == screened.values
        return cls(raw.times, raw.channels, observed_mask, trusted_mask)


class Forecast(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The forecasts issued after each interval, with one basis. Unknown values are NaN.

    Entry [i, j] is for the interval that starts at `times[i] + ahead[j]`. The third axis of both
    arrays is the forecast, then the lower and the upper bound of its 80% band.
    """

    times: IntArray  # (intervals,): the start of the last observed interval
    ahead: IntArray  # (horizons,): milliseconds, ascending
    basis: int
    virtual: FloatArray  # (intervals, horizons, 3, components)
    channels: Channels  # selected by `forecast.channels`
    values: FloatArray  # (intervals, horizons, 3, channels)


class Hourly(msgspec.Struct, frozen=True):
    """The monitor's per-channel statistics of about an hour, for display. Unknown is NaN."""

    start: int
    channels: Channels
    # float32, shape (4, channels). Rows: the observed mean without impossible values; the estimate
    # from the other channels; the deviation from that hour's baseline, in standard deviations; and
    # the last impossible value, which stores of formats 1 and 2 lack.
    values: FloatArray


Output = Results | Filled | Availability | Forecast | Hourly | Daily | Event | Basis | TimeShift

# The fields that have an entry for each interval.
ROW_FIELDS: dict[type, tuple[str, ...]] = {
    Results: ("times", "status", "figures", "virtual"),
    Availability: ("times", "read", "trusted"),
    Forecast: ("times", "virtual", "values"),
}


def concatenate_by_day(outputs: Iterable[Output]) -> Iterator[Output]:
    """Concatenate row outputs within each UTC day, which is much faster to store and read.

    A run of `Results` ends when the basis changes, and one of `Availability` when the channels do.
    """
    run_keys: dict[type, object] = {}
    runs: dict[type, list[Results | Availability]] = {}
    for output in outputs:
        if not isinstance(output, Results | Availability):
            yield output
            continue
        output_type = type(output)
        day = output.times.item(0) // DAY
        key = day, output.basis if isinstance(output, Results) else output.channels
        if output_type in runs and run_keys[output_type] != key:
            yield _concatenate_rows(runs.pop(output_type))
        run_keys[output_type] = key
        runs.setdefault(output_type, []).append(output)
    for parts in runs.values():
        yield _concatenate_rows(parts)


def _concatenate_rows(parts: list[Results | Availability]) -> Output:
    fields = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ROW_FIELDS[type(parts[0])]
    }
    return msgspec.structs.replace(parts[0], **fields)
