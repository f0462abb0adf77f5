"""The `inspect` command, which reports how a log is parsed and writes a config for it."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from zoneinfo import ZoneInfo

from typer import Option

from sensorpca.cli import options, terminal
from sensorpca.util.durations import DAY, HOUR, MINUTE, SECOND, WEEK, Duration
from sensorpca.util.errors import UserError

if TYPE_CHECKING:
    from sensorpca.config.schema import Config
    from sensorpca.logs import Log
    from sensorpca.logs.inspection import Inspection

_MAX_LISTED_COUNT = 5


def inspect(
    logs: options.Logs,
    write_config: Annotated[
        Path | None, Option(metavar="FILE", help="Write a config that reads these logs.")
    ] = None,
    layout: options.Format = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Show how a log is understood, and what is wrong in it."""
    settings = options.prepare_command(config, overrides, layout)
    from sensorpca.logs.sources import find_logs
    from sensorpca.store.files.atomic_write import write_atomically
    from sensorpca.store.files.output_types import CONFIG

    logs, files = find_logs(logs)
    with terminal.redirect_messages(write_config):
        with write_atomically(
            {write_config: CONFIG} if write_config else {}, [*files, config]
        ) as outputs:
            inspection, interval = _print_findings(logs, settings)
            if not write_config:
                return
            if not interval:
                raise UserError(
                    "the log has a single time, so give the interval: --set interval=5m"
                )
            with outputs.open_file(write_config) as file:
                file.write(
                    _build_config_yaml(
                        settings, settings.capture_subscriptions, inspection
                    ).encode()
                )
        print(f"Wrote {write_config}: pass it to replay, fit or run with -c")


def _print_findings(logs: list[str], settings: Config) -> tuple[Inspection, int | None]:
    """Print the findings. Returns them with the interval in milliseconds, if it is known."""
    from sensorpca.logs import open_log
    from sensorpca.logs.inspection import Inspection

    subscriptions = settings.capture_subscriptions
    with (
        terminal.show_progress_bar("Reading") as progress,
        open_log(
            logs,
            settings.layout,
            settings.timezone,
            settings.detectors,
            progress,
            subscriptions,
            settings.max_period,
        ) as log,
    ):
        interval = settings.interval or log.time_step
        inspection = Inspection(log, interval or 1)
    for label, text in _iter_findings(log, inspection, interval, settings.timezone):
        print(f"{label:<11}{text}")
    return inspection, interval


def _iter_findings(
    log: Log, inspection: Inspection, interval: int | None, timezone: str
) -> Iterator[tuple[str, str]]:
    """Yield the (label, text) rows of the report."""
    from sensorpca.util.channels import get_measures, split_channel

    def format_time(time: int) -> str:
        return datetime.fromtimestamp(time / SECOND, ZoneInfo(timezone)).isoformat(" ", "seconds")

    for form, count in log.format_counts.most_common(_MAX_LISTED_COUNT):
        yield "layout", f"{count:,} × {form}"
    yield "time zone", f"{timezone}, for times without an offset (--set timezone=…)"
    yield "interval", str(Duration(interval)) if interval else "unknown: the log has a single time"
    end_time = inspection.interval_starts[-1] + (interval or 0)
    yield "span", f"{format_time(inspection.interval_starts[0])} to {format_time(end_time)}"
    counts = log.counts.as_dict()
    yield (
        "readings",
        ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if outcome != "late"),
    )
    detectors = {split_channel(channel)[0] for channel in log.channels}
    names = _format_truncated_list(log.channels)
    yield "channels", f"{len(log.channels):,} of {len(detectors):,} detectors: {names}"
    measures = get_measures(log.channels)
    for measure in sorted(set(measures))[: 4 * _MAX_LISTED_COUNT]:
        mask = measures == measure
        value_range = (
            f"from {inspection.min_values[mask].min():g} to {inspection.max_values[mask].max():g}"
        )
        yield "measure", f"{measure or '(unnamed)'}: {mask.sum():,} channels, {value_range}"
    gaps = [
        f"{_format_duration(length)} from {format_time(start)}"
        for start, length in inspection.find_gaps()
    ]
    yield "gaps", _format_truncated_list(gaps, 3) or "none"
    coverage = inspection.observed_interval_counts.mean() / len(inspection.interval_starts)
    yield (
        "coverage",
        f"{coverage:.1%} of the channels,"
        f" in the {len(inspection.interval_starts):,} intervals read",
    )
    for kind, channels in inspection.find_suspicious_channels().items():
        yield "suspicious", f"{kind}: {_format_truncated_list(channels)}"
    for note in log.notes:
        yield "note", note


def _format_duration(duration: int) -> str:
    return f"{round(duration / DAY, 1):g}d" if duration > 2 * DAY else str(Duration(duration))


def _format_truncated_list(names: Sequence[str], max_count: int = _MAX_LISTED_COUNT) -> str:
    omitted_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )


def _build_config_yaml(
    settings: Config, subscriptions: Sequence[object], inspection: Inspection
) -> str:
    """Return a config for the log, without the broker URL, which may contain a password."""
    import msgspec
    import yaml

    from sensorpca.logs.inspection import TOTALS_DESCRIPTION
    from sensorpca.store.files.output_types import CONFIG_HEADING
    from sensorpca.util.channels import split_channel

    layout = msgspec.to_builtins(settings.layout)
    detectors = msgspec.structs.asdict(settings.detectors)
    detectors["register"] = settings.detectors.full_register.source
    detectors["register_columns"] = dict(settings.detectors.full_register.columns)
    config_values: dict[str, Any] = {
        "timezone": settings.timezone,
        "interval": str(Duration(inspection.interval)),
        "period": settings.period and str(settings.period),
        "detectors": {key: pattern for key, pattern in detectors.items() if pattern},
        "layout": {key: layout[key] for key in layout if key not in ("timezone", "detectors")},
        "mqtt": subscriptions and {"subscribe": msgspec.to_builtins(subscriptions)},
        "model": _choose_short_log_settings(len(inspection.interval_starts), inspection.interval),
    }
    non_empty_values = {key: value for key, value in config_values.items() if value}
    text = CONFIG_HEADING + yaml.safe_dump(non_empty_values, sort_keys=False, allow_unicode=True)
    if totals := {
        split_channel(channel)[0]
        for channel in inspection.find_suspicious_channels().get(TOTALS_DESCRIPTION, ())
    }:
        pattern = "|".join(map(re.escape, sorted(totals))).replace("'", "''")
        text += "# Totals count their parts twice. To leave them out, add this to `detectors`:\n"
        text += f"#   exclude: '^({pattern})$'\n"
    return text


def _choose_short_log_settings(interval_count: int, interval: int) -> dict[str, str]:
    """Return a warm-up of at most a third of a short log, and a refresh period to match."""
    max_warm_up = max(interval_count // 3, 2) * interval
    if max_warm_up >= WEEK:
        return {}
    candidates = (
        unit for unit in (DAY, HOUR, MINUTE) if unit <= max_warm_up and unit % interval == 0
    )
    refresh = next(candidates, interval)
    return {
        "warm_up": str(Duration(max_warm_up // refresh * refresh)),
        "refresh": str(Duration(refresh)),
    }
