"""Serialises a simulation's messages as a log file, or as JSON payloads for a broker."""

import gzip
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

import polars as pl
from polars.io.plugins import register_io_source

from sensorpca.mqtt.publisher import TimedPayload
from sensorpca.util.errors import UserError
from sensorpca_simulator import Simulation

_SCHEMA = pl.Schema(
    {
        "time": pl.Datetime("ms", "UTC"),
        "detector": pl.String(),
        "count": pl.Int64(),
        "occupancy": pl.Float64(),
        "speed": pl.Float64(),
    }
)


def parse_log_extension(path: Path) -> str:
    for extension in ("csv", "csv.gz", "jsonl", "jsonl.gz", "parquet"):
        if path.name.lower().endswith(f".{extension}"):
            return extension
    raise UserError(f"--out {path} must end in .csv, .jsonl (each may add .gz) or .parquet")


def write_log(simulation: Simulation, output: BinaryIO, extension: str) -> None:
    """Write all messages in the format of `extension`, a result of `parse_log_extension`."""
    file_format, _, compression = extension.partition(".")
    if file_format == "parquet":
        frames = (chunk.select(*_SCHEMA).cast(_SCHEMA) for chunk in simulation.messages())
        register_io_source(lambda *_: frames, schema=_SCHEMA).sink_parquet(output)
        return
    with gzip.open(output, "wb", compresslevel=1) if compression else nullcontext(output) as file:
        if file_format == "csv":
            file.write(f"{','.join(_SCHEMA)}\n".encode())
        for chunk in map(_format_times, simulation.messages()):
            if file_format == "csv":
                text = chunk.write_csv(include_header=False)
            else:
                text = chunk.write_ndjson()
            file.write(text.encode())


def write_register(simulation: Simulation, output: BinaryIO) -> None:
    output.write(pl.DataFrame(simulation.register()).write_csv().encode())


def iter_timed_payloads(simulation: Simulation) -> Iterator[TimedPayload]:
    """Yield (send time in epoch milliseconds, JSON payload) for each message."""
    for chunk in simulation.messages():
        lines = _format_times(chunk).write_ndjson().encode().splitlines()
        yield from zip(chunk["sent"].to_list(), lines, strict=True)


def _format_times(chunk: pl.DataFrame) -> pl.DataFrame:
    times = chunk["time"].unique()  # formatting is slow, and most times repeat
    iso_times = times.cast(_SCHEMA["time"]).dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ")
    return chunk.select(*_SCHEMA).with_columns(pl.col("time").replace_strict(times, iso_times))
