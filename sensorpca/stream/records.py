"""Converts outputs to JSON records with the published field names, for files and MQTT."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from sensorpca.monitor.drift.daily import Daily
from sensorpca.monitor.incidents import Event
from sensorpca.pca.basis import Basis, get_virtual_names
from sensorpca.stream.results import FIGURES, Filled, Forecast, Output, Results, Status
from sensorpca.util.durations import SECOND

Record = dict[str, Any]

DAILY_FIGURES = ("explained", "expected", "components", "coverage")


def format_iso_time(time: int, timezone: str) -> str:
    """
    >>> format_iso_time(1_799_046_000_000, "Europe/Berlin")
    '2027-01-04T08:00:00+01:00'
    """
    local_time = datetime.fromtimestamp(time / 1000, ZoneInfo(timezone))
    return local_time.isoformat(timespec="milliseconds" if time % 1000 else "seconds")


def build_event_record(area: str, event: Event, timezone: str) -> Record:
    times = {
        "since": format_iso_time(event.since, timezone),
        "time": format_iso_time(event.time, timezone),
    }
    names = {"incident": f"{area}-{event.incident}", "area": area}
    return {**msgspec.structs.asdict(event), **names, **times}


def build_daily_record(area: str, day: Daily, timezone: str) -> Record:
    date = format_iso_time(day.start, timezone).partition("T")[0]
    return {"date": date, "area": area, **{name: getattr(day, name) for name in DAILY_FIGURES}}


def build_basis_record(area: str, basis: Basis) -> Record:
    """The lists are the columns of a table with one row per channel."""
    return {
        "area": area,
        "basis": basis.number,
        "channel": basis.channels,
        "mean": basis.mean.tolist(),
        "scale": basis.scale.tolist(),
        **basis.transform.to_record(),
        **dict(zip(get_virtual_names(basis.components), basis.loadings.T.tolist(), strict=True)),
    }


def to_seconds(duration: int) -> int | float:
    """
    >>> to_seconds(900_000), to_seconds(500)
    (900, 0.5)
    """
    return duration / SECOND if duration % SECOND else duration // SECOND


def _iter_forecast_records(area: str, forecast: Forecast, timezone: str) -> Iterator[Record]:
    """Yield one record per interval and horizon."""
    names = get_virtual_names(forecast.virtual.shape[-1])
    for row_index, horizon_index in np.ndindex(forecast.virtual.shape[:2]):
        point_forecast, low, high = (
            dict(zip(names, virtual, strict=True))
            | {"values": dict(zip(forecast.channels, values, strict=True))}
            for virtual, values in zip(
                forecast.virtual[row_index, horizon_index].tolist(),
                forecast.values[row_index, horizon_index].tolist(),
                strict=True,
            )
        )
        horizon = forecast.ahead.item(horizon_index)
        time = format_iso_time(forecast.times.item(row_index) + horizon, timezone)
        header = {"time": time, "area": area, "ahead": to_seconds(horizon), "basis": forecast.basis}
        yield header | point_forecast | {"low": low, "high": high}


def iter_records(area: str, output: Output, timezone: str) -> Iterator[tuple[str, Record]]:
    """Yield (last topic level, record) for each message of `output`."""
    match output:
        case Results(times, status, basis, figures, virtual):
            names = [*FIGURES, *get_virtual_names(virtual.shape[1])]
            rows = np.hstack([figures, virtual]).tolist()
            for time, status_code, row in zip(times.tolist(), status.tolist(), rows, strict=True):
                header = {
                    "time": format_iso_time(time, timezone),
                    "area": area,
                    "status": Status(status_code).name,
                }
                yield "virtual", {**header, "basis": basis, **dict(zip(names, row, strict=True))}
        case Filled(block, estimated):
            for time, row, estimated_mask in zip(
                block.times.tolist(), block.values, estimated, strict=True
            ):
                record = {
                    "time": format_iso_time(time, timezone),
                    "area": area,
                    "values": dict(zip(block.channels, row.tolist(), strict=True)),
                    "estimated": [
                        block.channels[column] for column in np.flatnonzero(estimated_mask)
                    ],
                }
                yield "filled", record
        case Forecast():
            for record in _iter_forecast_records(area, output, timezone):
                yield "forecast", record
        case Daily():
            yield "daily", build_daily_record(area, output, timezone)
        case Event():
            yield "events", build_event_record(area, output, timezone)
        case Basis():
            # Scalar fields, so that all lists in the message remain columns of one table.
            descriptions = zip(
                get_virtual_names(output.components), output.descriptions, strict=False
            )
            description_fields = {
                f"description_{name}": description for name, description in descriptions
            }
            yield "basis", build_basis_record(area, output) | description_fields
