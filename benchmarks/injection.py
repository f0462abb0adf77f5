"""Injects faults, drift and traffic changes into a table, and selects their rows and channels."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from common import Dataset
from outcomes import IncidentHistory

from sensorpca.util.channels import get_measures
from sensorpca.util.durations import DAY, HOUR

FAULT_KINDS = ("zero", "frozen", "gain")


class InjectedFault(NamedTuple):
    kind: str
    column: int
    rows: slice


def mask_working_channels(values):
    """Mask the channels that can be given a fault: half of their values are present and nonzero."""
    has_data = ~np.isnan(values).all(axis=1)
    nonzero_counts = (np.abs(values[has_data]) > 0).sum(axis=0)
    return nonzero_counts > max(has_data.sum(), len(values) / 8) / 2


def inject_faults(values, faults: Iterable[InjectedFault]):
    """Return a copy of `values` with the faults applied. Missing values stay missing."""
    values = values.copy()
    for fault in faults:
        original = values[fault.rows, fault.column]
        first_value = original[~np.isnan(original)][0]
        values[fault.rows, fault.column] = {
            "zero": 0 * original,
            "frozen": 0 * original + first_value,
            "gain": 0.6 * original,
        }[fault.kind]
    return values


def find_first_row_of_day(dataset: Dataset, day) -> int:
    return dataset.get_row_slice(0, day).stop


def sample_scattered_faults(
    dataset: Dataset, rng, incidents: Iterable[IncidentHistory], days=2, columns=None, max_count=150
) -> list[InjectedFault]:
    """Sample faults of `days` days from day 10 on, affecting about 2% of the channels at a time.

    No fault is within a day of another on its channel, or of one of the unmodified log's
    `incidents` on that channel.
    """
    times = dataset.table.times
    channels = dataset.table.channels
    values = dataset.table.values
    first_row = find_first_row_of_day(dataset, 10)
    last_row = int(times.searchsorted(times[-1] - days * DAY))
    period_count = (times[last_row] - times[first_row]) / (days * DAY)
    target_count = min(max_count, max(round(0.02 * len(channels) * period_count), 6))
    reserved_periods: dict[str, list[tuple[float, float]]] = {}
    for incident in incidents:
        if incident.kind in ("detector", "feed"):
            for channel in incident.channels:
                period = incident.start_time, incident.end_time
                reserved_periods.setdefault(channel, []).append(period)
    faults: list[InjectedFault] = []
    for _ in range(100 * target_count):
        column = int(rng.choice(len(channels) if columns is None else columns))
        rows = dataset.get_row_slice(int(rng.integers(first_row, last_row)), days)
        periods = reserved_periods.setdefault(channels[column], [])
        start = times[rows.start]
        end = start + (days + 1) * DAY
        is_available = all(until < start - DAY or since > end for since, until in periods)
        has_enough_rows = rows.stop - rows.start > days / 2 * DAY / dataset.interval
        is_reporting = has_enough_rows and not np.isnan(values[rows.start, column])
        if is_available and is_reporting and mask_working_channels(values[rows])[column]:
            faults.append(InjectedFault(FAULT_KINDS[len(faults) % 3], column, rows))
            periods.append((start, end))
        if len(faults) == target_count:
            break
    return faults


def sample_week_long_faults(dataset: Dataset, rng, start_row) -> list[InjectedFault]:
    """Sample faults on 5% of the channels, all for the week from `start_row`."""
    values = dataset.table.values
    rows = dataset.get_row_slice(start_row, 7)
    working_columns = np.flatnonzero(mask_working_channels(values[rows]))
    columns = rng.choice(working_columns, max(round(values.shape[1] / 20), 1), replace=False)
    return [
        InjectedFault(FAULT_KINDS[index % 3], column, rows) for index, column in enumerate(columns)
    ]


def sample_trial_rows(dataset: Dataset, rng, trial_count, trial_days=2):
    """Sample start rows from days 10 to 60, with data in over a fifth of the next `trial_days`."""
    times = dataset.table.times
    has_data = ~np.isnan(dataset.table.values).all(axis=1)
    end_rows = times.searchsorted(times + trial_days * DAY)
    cumulative_counts = np.append(0, has_data.cumsum())
    data_row_counts = cumulative_counts[end_rows] - cumulative_counts[:-1]
    has_enough_data = data_row_counts > trial_days * DAY / dataset.interval / 5
    elapsed_days = (times - times[0]) / DAY
    is_candidate = has_data & has_enough_data & (end_rows < len(times))
    is_candidate &= (elapsed_days >= 10) & (elapsed_days <= 60)
    return rng.choice(np.flatnonzero(is_candidate), trial_count).tolist()


def inject_time_lag(dataset: Dataset, rng, start_row):
    """Delay a fifth of the working channels by three hours, from `start_row` on.

    Returns the modified values and the names of the delayed channels.
    """
    values = dataset.table.values.copy()
    lag_rows = 3 * HOUR // dataset.interval
    is_working = mask_working_channels(values[dataset.get_row_slice(start_row, 1.5)])
    working_columns = np.flatnonzero(is_working)
    columns = rng.choice(working_columns, round(len(working_columns) / 5), replace=False)
    values[start_row:, columns] = dataset.table.values[start_row - lag_rows : -lag_rows, columns]
    return values, {dataset.table.channels[column] for column in columns}


def round_integer_channels(modified, original):
    """Round the columns of `modified` that hold only integers in `original`."""
    is_integer = ~(np.abs(original - original.round()) > 0).any(axis=0)
    return np.where(is_integer, modified.round(), modified)


def scale_values(dataset: Dataset, rows, columns, factor):
    """Return a copy of the table's values with `[rows, columns]` multiplied by `factor`."""
    values = dataset.table.values.copy()
    original = values[rows, columns]
    values[rows, columns] = round_integer_channels(factor * original, original)
    return values


def add_noise(dataset: Dataset, rows, strength, seed=0):
    """Return `rows` with independent noise, whose RMS is `strength` times each channel's std.

    The noise is multiplicative, so it is small at night and zeros stay zero.
    `strength` is a scalar, or has shape (rows, 1).
    """
    values = dataset.table.values[rows]
    rms = np.sqrt(np.ma.masked_invalid(values**2).mean(axis=0).filled(0))
    relative_std = np.ma.masked_invalid(values).std(axis=0).filled(0) / np.maximum(rms, 1e-9)
    noise = np.random.default_rng(seed).standard_normal(values.shape)
    noisy = values * np.maximum(1 + strength * relative_std * noise, 0)
    max_values = np.where(get_measures(dataset.table.channels) == "occupancy", 100, np.inf)
    return round_integer_channels(np.minimum(noisy, np.maximum(max_values, values)), values)
