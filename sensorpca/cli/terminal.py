"""Terminal output: logging, progress bars, summaries and tables."""

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from sensorpca.cli.incidents import format_incident_counts
from sensorpca.stream.explained_variance import format_explained_variance
from sensorpca.util.durations import SECOND, Duration


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    logger = logging.getLogger("sensorpca")
    logger.handlers = [handler]
    logger.level = logging.INFO


def limit_log_rate() -> None:
    for handler in logging.getLogger("sensorpca").handlers:
        handler.addFilter(_RateLimitFilter())


class _RateLimitFilter(logging.Filter):
    """A token bucket per message template and level: a burst, and then one record per minute."""

    _BUCKET_CAPACITY = 10
    _REFILL_SECONDS = 60

    def __init__(self) -> None:
        # Values are (tokens, time of the last record, suppressed record count).
        self._buckets: dict[tuple[object, int], tuple[float, float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        key = record.msg, record.levelno
        now = time.monotonic()
        tokens, last_time, suppressed_count = self._buckets.get(
            key, (self._BUCKET_CAPACITY, now, 0)
        )
        tokens = min(tokens + (now - last_time) / self._REFILL_SECONDS, self._BUCKET_CAPACITY)
        is_allowed = tokens >= 1
        self._buckets[key] = tokens - is_allowed, now, 0 if is_allowed else suppressed_count + 1
        if is_allowed and suppressed_count:
            record.msg = f"{record.msg} ({suppressed_count} such lines left out)"
        return is_allowed


@contextmanager
def show_progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar on stderr, and yield a callback that takes (completed, total)."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task(title, total=None)
        yield lambda completed, total: progress.update(task, completed=completed, total=total)


def redirect_messages(output_path: Path | None) -> AbstractContextManager[object]:
    """Redirect `print` to stderr if `output_path` is the standard output."""
    from sensorpca.store.files.atomic_write import is_stdout

    return redirect_stdout(sys.stderr if output_path and is_stdout(output_path) else sys.stdout)


def install_stop_handlers() -> Callable[[], bool]:
    """Install handlers, and return a predicate for whether SIGTERM or SIGINT was received."""
    received: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda received_signal, _: received.append(received_signal))
    return lambda: bool(received)


def format_summary(summary: dict[str, Any]) -> str:
    counts = dict(summary["readings"])
    read_count = counts.pop("read")
    lines = [
        f"{read_count:,} readings: "
        + ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
    ]
    for name, area in summary["areas"].items():
        line = f"{name}: {area['intervals']:,} intervals of {area['channels']:,} channels, "
        line += f"{area['components']} virtual detectors" if area["components"] else "warming up"
        line += format_explained_variance(area)
        if incidents := area.get("incidents"):
            line += f"; {format_incident_counts(incidents)}"
        lines.append(line)
        lines += [
            f"  vd{number}  {text}" for number, text in enumerate(area.get("descriptions", ()), 1)
        ]
        if errors := area.get("forecast"):
            header = "forecasts of", "ahead", "mean error", "last value's", "calendar's", "in band"
            lines += _format_table(header, map(_format_forecast_row, errors))
    return "\n".join(lines)


def _format_forecast_row(record: dict[str, Any]) -> tuple[str, ...]:
    measure = record["measure"]  # None for virtual detectors, and "" for channels without one
    errors = (record[key] for key in ("error", "last_value", "calendar"))
    return (
        "virtual detectors" if measure is None else measure or "channels",
        str(Duration(round(SECOND * record["ahead"]))),
        *(f"{error:,.0f}" if error >= 100 else f"{error:#.3g}" for error in errors),
        f"{record['in_band']:.0%}",
    )


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], total_row_count: int = 0
) -> None:
    """Print aligned columns, and how many of `total_row_count` rows are omitted."""
    print(*(lines := _format_table(header, rows)), sep="\n")
    if total_row_count >= len(lines):
        print(f"  and {total_row_count - len(lines) + 1:,} more")


def _format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    def format_cell(cell: object) -> str:
        return f"{cell:.5g}" if isinstance(cell, float) else "" if cell is None else str(cell)

    lines = [header, *([format_cell(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines]
