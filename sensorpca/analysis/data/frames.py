"""Conversion of in-memory arrays and data frames to tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import narwhals.stable.v2 as nw
import numpy as np

from sensorpca.analysis.data.screening import create_channel_counter, find_impossible_cells
from sensorpca.analysis.data.table import Table
from sensorpca.monitor.settings import MonitorSettings
from sensorpca.pca.block import Block
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.errors import UserError
from sensorpca.util.frames import as_frame, extract_columns_and_values

UNLABELLED = "unlabelled"


def create_table(
    channels: Sequence[str],
    rows: FloatArray,
    text_columns: Mapping[str, Sequence[Any]],
    times: IntArray | None = None,
    timezone: str | None = None,
    monitor_settings: MonitorSettings | None = None,
) -> Table:
    """Build a table from `rows`, shape (rows, channels), and any text columns.

    Without `times`, rows are numbered from 1. The step is the most frequent time difference.
    With `monitor_settings`, impossible values become NaN.
    """
    if not rows.size:
        raise UserError("the table has no rows, or no column of numbers")
    if times is None:
        times = np.arange(1, len(rows) + 1)
    steps, step_counts = np.unique(np.diff(times), return_counts=True)
    if len(steps) and steps[0] <= 0:
        raise UserError("the times must rise from row to row: sort them, and drop repeats")
    step = int(steps[step_counts.argmax()]) if len(steps) else None
    channels = tuple(channels)
    rows = np.where(np.isfinite(rows), rows, np.nan)
    interval = step if timezone else None
    impossible_mask = find_impossible_cells(rows, channels, interval, monitor_settings)
    rows[impossible_mask] = np.nan

    categories = {}
    columns = [rows]
    for name, cells in text_columns.items():
        if len(cells) != len(rows):
            raise UserError(f"there are {len(cells)} labels for {len(rows)} rows")
        labels = [UNLABELLED if cell in (None, "") or cell != cell else str(cell) for cell in cells]
        unique_labels, codes = np.unique(labels, return_inverse=True)
        categories[name] = tuple(unique_labels.tolist())
        columns.append(codes.astype(float))
    block = Block(times, (*channels, *categories), np.column_stack(columns) if categories else rows)
    return msgspec.structs.replace(
        Table.from_block(block, step or 1, timezone),
        channels=channels,
        categories=categories,
        impossible_counts=create_channel_counter(channels, impossible_mask.sum(axis=0).tolist()),
    )


def convert_to_table(
    X: Any,
    monitor_settings: MonitorSettings,
    text_columns: Mapping[str, Sequence[Any]] | None = None,
) -> Table:
    """Convert an array or a data frame, and append any `text_columns`.

    An array's channels are named "0", "1", …. A frame's times are its datetime index or its first
    datetime column, and its other non-numeric columns become text columns.
    """
    text_columns = dict(text_columns or {})
    if (frame := as_frame(X)) is None:
        names, rows = extract_columns_and_values(X)
        return create_table(list(map(str, names)), rows, text_columns)
    if (index := nw.maybe_get_index(frame)) is not None and index.dtype.kind == "M":
        frame = nw.from_native(X.reset_index(), eager_only=True)
    numeric_indices = []
    times = timezone = None
    for column_index, (name, dtype) in enumerate(frame.schema.items()):
        if dtype.is_numeric():
            numeric_indices.append(column_index)
            continue
        column = frame.get_column(name)
        if times is None and isinstance(dtype, nw.Datetime | nw.Date):
            if column.null_count():
                raise UserError(f"some rows have no time in the column {name}")
            times = column.dt.timestamp("ms").to_numpy().astype(np.int64)
            timezone = getattr(dtype, "time_zone", None) or "UTC"
        else:
            text_columns[str(name)] = column.cast(nw.String).fill_null("").to_list()
    names, rows = extract_columns_and_values(frame[:, numeric_indices])
    channels = list(map(str, names))
    return create_table(channels, rows, text_columns, times, timezone, monitor_settings)
