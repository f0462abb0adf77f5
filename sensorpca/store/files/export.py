"""Exports a store's history as CSV and JSON files, in bounded memory."""

import datetime as dt
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import BinaryIO

import msgspec
import numpy as np
import polars as pl

from sensorpca.pca.basis import get_virtual_names
from sensorpca.pca.block import Block, Channels, concatenate_blocks, reindex_columns
from sensorpca.store.database import Database
from sensorpca.store.journal import Journal
from sensorpca.store.records.history import History
from sensorpca.stream.records import (
    DAILY_FIGURES,
    build_basis_record,
    build_daily_record,
    build_event_record,
    format_iso_time,
    to_seconds,
)
from sensorpca.stream.results import FIGURES, Filled, Forecast, Results, Status
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.errors import UserError
from sensorpca.util.timezones import get_utc_offsets

_BATCH_CELLS = 1 << 20
_BATCH_ITEMS = 2048
_FORMULA_PATTERN = r"[=+@-].*"
# Patterns of the headings that precede the channels.
WIDE_HEADINGS, FORECAST_HEADINGS = "time", r"time|ahead|vd\d+"


def export_history(
    database: Database, open_file: Callable[[str], BinaryIO], include_filled: bool
) -> None:
    """Write all history files. `open_file` opens an output by its file name."""
    history, summary = History(database), database.get("summary")
    areas, timezone = list(summary["areas"]), get_output_timezone(database)
    for area, (values_name, flags_name) in (
        get_filled_file_names(areas).items() if include_filled else ()
    ):
        with open_file(values_name) as values_file, open_file(flags_name) as flags_file:
            for values, flags in iter_filled_csv(history, area, timezone):
                values_file.write(values)
                flags_file.write(flags)
    for area, forecast_file_names in get_forecast_file_names(
        areas, list_forecast_areas(database)
    ).items():
        with ExitStack() as exit_stack:
            files = [exit_stack.enter_context(open_file(name)) for name in forecast_file_names]
            _write_forecasts(history, area, timezone, files)
    component_names = get_virtual_names(max(map(history.get_max_component_count, areas)))
    virtual_frames = (
        _build_virtual_frame(area, batch, component_names, timezone)
        for area in areas
        for batch in iter_batches(history.iter_results(area), lambda part: part.virtual.size)
    )
    with open_file("virtual.csv") as file:
        _write_csv(
            file, ["time", "area", "status", "basis", *FIGURES, *component_names], virtual_frames
        )
    with open_file("daily.csv") as file:
        _write_daily(history, areas, timezone or "UTC", file)
    with open_file("loadings.csv") as file:
        _write_loadings(history, areas, file)
    with open_file("events.jsonl") as file:
        for area, event in history.iter_events():
            file.write(
                msgspec.json.encode(build_event_record(area, event, timezone or "UTC")) + b"\n"
            )
    with open_file("summary.json") as file:
        file.write(json.dumps(summary, indent=2).encode() + b"\n")


def list_file_names(areas: Sequence[str], include_filled: bool) -> list[str]:
    wide_names = [
        name for pair in get_filled_file_names(areas).values() for name in pair if include_filled
    ]
    return ["virtual.csv", "daily.csv", "loadings.csv", "events.jsonl", "summary.json", *wide_names]


def get_filled_file_names(areas: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the names of each area's value and flag files. Areas differ in their channels."""
    return {area: _build_area_file_names(("filled", "estimated"), area, areas) for area in areas}


def get_forecast_file_names(
    areas: Sequence[str], selected_areas: Iterable[str]
) -> dict[str, tuple[str, ...]]:
    """Return the names of the forecast, lower and upper band files of each of `selected_areas`."""
    stems = "forecast", "forecast_low", "forecast_high"
    return {area: _build_area_file_names(stems, area, areas) for area in selected_areas}


def list_forecast_areas(database: Database) -> list[str]:
    history = History(database)
    return [
        area for area in database.get("summary")["areas"] if history.get_time_range(Forecast, area)
    ]


def _build_area_file_names(
    stems: Iterable[str], area: str, areas: Sequence[str]
) -> tuple[str, ...]:
    return tuple(f"{stem}-{area}.csv" if len(areas) > 1 else f"{stem}.csv" for stem in stems)


def export_journal(database: Database, file: BinaryIO) -> None:
    """Write the messages in arrival order, in the format of `mosquitto_sub -F %j`."""
    for entry in Journal(database).iter_entries():
        arrival = format_iso_time(entry.arrival_time, "UTC")
        lines = [
            {
                "tst": arrival,
                "topic": topic,
                "qos": 1,
                "retain": int(retained),
                "payloadlen": len(payload),
                "payload": payload.decode(errors="replace"),
            }
            for topic, payload, retained in entry.messages
        ]
        file.write(msgspec.json.Encoder().encode_lines(lines))


def get_output_timezone(database: Database) -> str | None:
    """Return the time zone of outputs, or None for a fit whose times are row numbers."""
    return None if database.get("row_numbers") else str(database.get("timezone"))


def format_wide_header(channels: Channels) -> bytes:
    return format_header(["time", *(escape_cell(name, WIDE_HEADINGS) for name in channels)])


def format_wide_rows(block: Block, timezone: str | None) -> bytes:
    frame, lines = pl.DataFrame(block.values, orient="row", nan_to_null=True), io.BytesIO()
    frame.insert_column(0, _format_times(block.times, timezone)).write_csv(
        lines, include_header=False
    )
    return lines.getvalue()


def escape_cell(name: str, reserved: str = _FORMULA_PATTERN) -> str:
    """Prefix an apostrophe if `name` is a spreadsheet formula or matches the pattern `reserved`.

    A name that already looks escaped is escaped again, so distinct names stay distinct.
    """
    return (
        f"'{name}"
        if re.fullmatch(f"'*(?:{_FORMULA_PATTERN}|{reserved})", name, re.DOTALL)
        else name
    )


def _build_virtual_frame(
    area: str, batch: list[Results], component_names: tuple[str, ...], timezone: str | None
) -> pl.DataFrame:
    row_counts = [len(part.times) for part in batch]
    table = np.full((sum(row_counts), len(FIGURES) + len(component_names)), np.nan)
    for part, end in zip(batch, np.cumsum(row_counts), strict=True):
        part_rows = np.hstack([part.figures, part.virtual])
        table[end - len(part_rows) : end, : part_rows.shape[1]] = part_rows
    statuses = pl.Series([status.name for status in Status])
    return pl.DataFrame(
        table, [*FIGURES, *component_names], orient="row", nan_to_null=True
    ).with_columns(
        time=_format_times(np.concatenate([part.times for part in batch]), timezone),
        area=pl.lit(escape_cell(area)),
        status=statuses.gather(np.concatenate([part.status for part in batch])),
        basis=pl.Series(np.repeat([part.basis or 0 for part in batch], row_counts)).replace(
            0, None
        ),
    )


def _write_daily(history: History, areas: list[str], timezone: str, file: BinaryIO) -> None:
    frames = (
        pl.DataFrame(
            [build_daily_record(escape_cell(area), day, timezone) for day in days]
        ).fill_nan(None)
        for area in areas
        if (days := history.load_daily(area))
    )
    _write_csv(file, ["date", "area", *DAILY_FIGURES], frames)


def _write_forecasts(
    history: History, area: str, timezone: str | None, files: list[BinaryIO]
) -> None:
    component_names, channels = (
        get_virtual_names(history.get_max_component_count(area)),
        history.list_channels(Forecast, area),
    )
    headings = [escape_cell(name, FORECAST_HEADINGS) for name in channels]
    for file in files:
        file.write(format_header(["time", "ahead", *component_names, *headings]))
    for batch in iter_batches(history.iter_records(Forecast, area), lambda part: part.values.size):
        times = np.concatenate([np.add.outer(part.times, part.ahead).ravel() for part in batch])
        ahead = [
            str(to_seconds(horizon))
            for part in batch
            for horizon in part.ahead.tolist() * len(part.times)
        ]
        key_columns = pl.DataFrame({"time": _format_times(times, timezone), "ahead": ahead})
        table = np.concatenate(
            [_build_forecast_rows(part, component_names, channels) for part in batch]
        )
        for file, values in zip(files, table.swapaxes(0, 1), strict=True):
            frame = pl.DataFrame(values, orient="row", nan_to_null=True)
            key_columns.hstack(frame).write_csv(file, include_header=False)


def _build_forecast_rows(
    part: Forecast, component_names: Channels, channels: Channels
) -> FloatArray:
    """Return shape (interval_count × horizon_count, 3, column_count): forecast, low and high."""
    virtual = reindex_columns(
        part.virtual, component_names[: part.virtual.shape[-1]], component_names
    )
    table = np.concatenate(
        [virtual, reindex_columns(part.values, part.channels, channels)], axis=-1
    )
    return table.reshape(-1, *table.shape[2:])


def _write_loadings(history: History, areas: list[str], file: BinaryIO) -> None:
    bases = [(area, basis) for area in areas for basis in history.load_current_bases(area)]
    frames = (
        pl.DataFrame(
            build_basis_record(escape_cell(area), basis)
            | {"channel": list(map(escape_cell, basis.channels))}
        )
        for area, basis in bases
    )
    names = get_virtual_names(max((basis.components for _, basis in bases), default=0))
    transforms = dict.fromkeys(key for _, basis in bases for key in basis.transform.to_record())
    _write_csv(file, ["area", "basis", "channel", "mean", "scale", *transforms, *names], frames)


def iter_filled_csv(
    history: History, area: str, timezone: str | None
) -> Iterator[tuple[bytes, bytes]]:
    """Yield corresponding chunks of filled.csv and estimated.csv, starting with the headers."""
    channels = history.list_channels(Filled, area)
    if not channels and next(history.iter_results(area), None):
        raise UserError("this store has no filled values: replay the log with --filled")
    yield format_wide_header(channels), format_wide_header(channels)
    for batch in iter_batches(history.iter_filled(area), lambda part: part.estimated.size):
        block = concatenate_blocks([part.block for part in batch], channels)
        flags = np.concatenate(
            [
                reindex_columns(part.estimated.astype(float), part.block.channels, channels, 0)
                for part in batch
            ]
        )
        estimated = Block(block.times, channels, flags.astype("i1"))
        yield format_wide_rows(block, timezone), format_wide_rows(estimated, timezone)


def _write_csv(file: BinaryIO, header: list[str], frames: Iterable[pl.DataFrame]) -> None:
    file.write(format_header(header))
    for frame in frames:
        missing_columns = [pl.lit(None).alias(name) for name in header if name not in frame]
        frame.with_columns(missing_columns).select(header).write_csv(file, include_header=False)


def format_header(names: list[str]) -> bytes:
    return pl.DataFrame([names], orient="row").write_csv(include_header=False).encode()


def _format_times(times: IntArray, timezone: str | None) -> pl.Series:
    if timezone is None:
        return pl.Series("time", times)
    offsets = get_utc_offsets(times, timezone)
    local = pl.Series("time", times + offsets).cast(pl.Datetime("ms"))
    distinct_offsets, indices = np.unique(offsets, return_inverse=True)
    suffixes = pl.Series([*map(_format_offset, distinct_offsets.tolist())], dtype=pl.String)
    return local.dt.to_string("%Y-%m-%dT%H:%M:%S%.f") + suffixes.gather(indices)


def _format_offset(offset: int) -> str:
    """Format a UTC offset in milliseconds, as in +01:00."""
    return f"{dt.time(tzinfo=dt.timezone(dt.timedelta(milliseconds=offset))):%:z}"


def iter_batches[T](items: Iterable[T], count_cells: Callable[[T], int]) -> Iterator[list[T]]:
    """Group `items` into lists that end on reaching _BATCH_CELLS cells or _BATCH_ITEMS items."""
    batch: list[T] = []
    cell_count = 0
    for item in items:
        batch.append(item)
        cell_count += count_cells(item)
        if cell_count >= _BATCH_CELLS or len(batch) >= _BATCH_ITEMS:
            yield batch
            batch, cell_count = [], 0
    if batch:
        yield batch
