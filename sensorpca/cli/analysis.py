"""Commands that analyse a whole log, or a stored history."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from sensorpca.cli import options, terminal
from sensorpca.util.errors import UserError

if TYPE_CHECKING:
    import polars as pl

    from sensorpca.analysis.batch_pca.decomposition import Decomposition
    from sensorpca.analysis.data.table import Table
    from sensorpca.analysis.queries.restoration import Restoration
    from sensorpca.config.schema import Config
    from sensorpca.pca.settings import ModelSettings

logger = logging.getLogger(__name__)

_MAX_PRINTED_ROWS = 12

AreaOption = Annotated[str | None, Option(metavar="NAME", help="Which area, if there are several.")]
LagsOption = Annotated[
    int, Option(min=0, help="Add each channel's values of so many intervals before.")
]
OutputFileOption = Annotated[
    Path | None, Option("--out", metavar="FILE", help="Write it all as CSV.")
]


def fit(
    logs: options.Logs,
    out: options.OutputDirectory,
    lags: LagsOption = 0,
    classes: Annotated[
        str | None, Option(metavar="BY", help="A column of labels, or the calendar: weekday, peak.")
    ] = None,
    holidays: Annotated[
        str | None, Option(metavar="REGION", help="Count its holidays as weekend: CZ, DE-NW, …")
    ] = None,
    pooling: Annotated[
        Literal["within", "total", "separate"],
        Option(help="Remove the classes' means, keep them, or fit each class alone."),
    ] = "within",
    priors: Annotated[
        str | None, Option(metavar="CLASS=N,...", help="Or `equal`. By default, shares of rows.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster, which shares files.")
    ] = None,
    layout: options.Format = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Analyse a whole log, or a table with no times, exactly."""
    settings = options.prepare_command(config, overrides, layout)
    settings = _include_column(settings, classes)
    from sensorpca.analysis.batch_pca.fitting import FitOptions
    from sensorpca.batch.cluster import open_executor
    from sensorpca.batch.fit import fit_logs

    design = FitOptions(lags, classes, holidays, pooling, _parse_priors(priors))
    with open_executor(scheduler) as executor:
        summary, fits = fit_logs(logs, settings, design, out, executor, config)
    print(terminal.format_summary(summary))
    for area, area_fit in fits.items():
        models = area_fit.models if pooling == "separate" else {"": area_fit.main_model}
        for name, model in models.items():
            print(f"\n{area}, {name}" if name else f"\n{area}")
            _print_spectrum(model)
        for warning in summary["areas"][area]["warnings"]:
            logger.warning("%s", f"{area}: {warning}" if len(fits) > 1 else warning)


def regress(
    logs: options.Logs,
    target: Annotated[str, Option(metavar="CHANNEL", help="The channel to estimate.")],
    ahead: Annotated[int, Option(min=0, help="Forecast it so many intervals ahead.")] = 0,
    lags: LagsOption = 0,
    components: Annotated[int | None, Option(min=1, help="By default, the best on trial.")] = None,
    out: OutputFileOption = None,
    area: AreaOption = None,
    layout: options.Format = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Estimate or forecast one channel from the principal components of the others."""
    settings = options.prepare_command(config, overrides, layout)
    settings = _include_column(settings, target)
    from sensorpca.analysis import result_tables
    from sensorpca.analysis.regression import regress_table

    with _open_table_output(logs, config, out) as (logs, save_table):
        with _open_area_table(logs, settings, area) as (table, model):
            regression = regress_table(table, target, model, ahead, lags, components)
        subject = f"{regression.target}, {ahead} ahead," if ahead else regression.target
        input_count = len(regression.inputs)
        print(f"{subject} from {regression.components} components of {input_count:,} channels")
        print(f"\nOn the last {regression.test_row_count:,} intervals, held out:")
        terminal.print_table(
            ["method", "RMS error"],
            [(method.replace("_", " "), error) for method, error in regression.errors.items()],
        )
        coefficient_table = result_tables.build_coefficient_table(regression)
        print(
            f"\nOf transformed values ({model.transform}):"
            if "transform" in coefficient_table
            else ""
        )
        terminal.print_table(
            coefficient_table.columns,
            coefficient_table.head(_MAX_PRINTED_ROWS).rows(),
            len(coefficient_table),
        )
        save_table(coefficient_table)


def select(
    logs: options.Logs,
    share: Annotated[float, Option(help="The share of all variance to explain.")] = 0.9,
    count: Annotated[int | None, Option(min=1, help="Choose so many instead.")] = None,
    out: OutputFileOption = None,
    area: AreaOption = None,
    layout: options.Format = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Find the few real channels from which the others follow."""
    settings = options.prepare_command(config, overrides, layout)
    from sensorpca.analysis import result_tables
    from sensorpca.analysis.channel_selection import select_channels

    with _open_table_output(logs, config, out) as (logs, save_table):
        with _open_area_table(logs, settings, area) as (table, model):
            selection = select_channels(table, model, share, count)
        result_table = result_tables.build_selection_table(selection)
        selected_count = len(selection.chosen)
        explained = selection.cumulative[-1]
        print(f"{selected_count} of {len(result_table):,} channels explain {explained:.1%}\n")
        columns = ["rank", "channel", "cumulative", "coverage"]
        terminal.print_table(columns, result_table[:selected_count, columns].rows())
        if len(unselected := result_table[selected_count:, ["channel", "explained", "closest"]]):
            print("\nThe others, from the least explained:")
            terminal.print_table(
                unselected.columns, unselected.head(_MAX_PRINTED_ROWS).rows(), len(unselected)
            )
        save_table(result_table)


def similar(
    folder: options.StoreDirectory,
    at: Annotated[
        str | None, Option(metavar="TIME", help="Or a row number. By default the last interval.")
    ] = None,
    days: Annotated[bool, Option("--days", help="Compare whole days.")] = False,
    count: Annotated[int, Option(min=1, help="How many to list.")] = 5,
    apart: Annotated[
        str, Option(metavar="DURATION", help="Leave out what is nearer in time, such as 12h.")
    ] = "0",
    area: AreaOption = None,
) -> None:
    """List the stored intervals, or days, most like a given one."""
    from datetime import datetime
    from zoneinfo import ZoneInfo

    from sensorpca.analysis.data.table import format_row_time
    from sensorpca.analysis.queries.score_source import open_score_source
    from sensorpca.analysis.queries.similarity import find_nearest_matches, parse_query_options

    with open_score_source(folder, area, with_inherited=True) as scored:
        timezone = scored.timezone
        query_time, min_separation = parse_query_options(at, apart, timezone)
        reference_time, matches = find_nearest_matches(
            scored, query_time, min_separation, count, days
        )

    def format_match_time(time: int) -> str:
        if days and timezone:
            return f"{datetime.fromtimestamp(time / 1000, ZoneInfo(timezone)):%Y-%m-%d %a}"
        return format_row_time(time, timezone)

    print(f"Most like {format_match_time(reference_time)}:")
    terminal.print_table(
        ["time", "distance"], [(format_match_time(time), distance) for time, distance in matches]
    )


def restore(
    folder: options.StoreDirectory,
    out: OutputFileOption = None,
    original: Annotated[
        list[str] | None, Option(metavar="LOG", help="Measure the error. May be repeated.")
    ] = None,
    area: AreaOption = None,
    layout: options.Format = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Turn stored virtual detectors back into channels."""
    settings = options.prepare_command(config, overrides, layout)
    from sensorpca.analysis.queries.restoration import restore_channels
    from sensorpca.analysis.queries.score_source import open_score_source
    from sensorpca.logs.sources import find_logs
    from sensorpca.pca.block import Block
    from sensorpca.store.database import find_store_path
    from sensorpca.store.files.atomic_write import write_atomically
    from sensorpca.store.files.export import format_wide_header, format_wide_rows
    from sensorpca.store.files.output_types import RESTORED

    logs, log_files = find_logs(original or [])
    with ExitStack() as stack:
        scored = stack.enter_context(open_score_source(folder, area))
        input_paths = [*log_files, config, find_store_path(folder)]
        outputs = stack.enter_context(write_atomically({out: RESTORED} if out else {}, input_paths))
        table = None
        if logs:
            table, _ = stack.enter_context(
                _open_area_table(logs, settings, area if settings.areas else None)
            )
        file = stack.enter_context(outputs.open_file(out)) if out else None
        has_header = False

        def write_block(block: Block) -> None:
            nonlocal has_header
            if file:
                file.write(b"" if has_header else format_wide_header(block.channels))
                file.write(format_wide_rows(block, scored.timezone))
                has_header = True

        restoration = restore_channels(scored, table, write_block)
    with terminal.redirect_messages(out):
        _print_restoration(restoration)


def _print_restoration(restoration: Restoration) -> None:
    import numpy as np

    print(
        f"{restoration.interval_count:,} intervals of {len(restoration.channels):,} channels:"
        f" {restoration.value_count:,} values from"
        f" {restoration.stored_number_count:,} numbers, bases included,"
        f" a compression of {restoration.compression:.1f}"
    )
    if loss := restoration.loss:
        print(
            f"Against {loss.reading_count:,} readings the RMS error is {loss.rmse:.4g},"
            " which leaves"
            f" {loss.explained:.1%} of their variance explained\n"
        )
        ranked_columns = np.argsort(-loss.channel_rmse)[: np.count_nonzero(loss.channel_rmse >= 0)]
        rows = [
            (restoration.channels[column], loss.channel_rmse[column])
            for column in ranked_columns[:_MAX_PRINTED_ROWS]
        ]
        terminal.print_table(["channel", "RMS error"], rows, len(ranked_columns))


@contextmanager
def _open_table_output(
    logs: list[str], config_path: Path | None, output_path: Path | None
) -> Iterator[tuple[list[str], Callable[[pl.DataFrame], None]]]:
    """Yield the resolved logs, and a function that writes a table to `output_path`, if given."""
    from sensorpca.analysis import result_tables
    from sensorpca.logs.sources import find_logs
    from sensorpca.store.files.atomic_write import write_atomically
    from sensorpca.store.files.output_types import LISTING

    logs, log_files = find_logs(logs)
    with (
        write_atomically(
            {output_path: LISTING} if output_path else {}, [*log_files, config_path]
        ) as outputs,
        terminal.redirect_messages(output_path),
    ):

        def save_table(table: pl.DataFrame) -> None:
            if output_path:
                with outputs.open_file(output_path) as file:
                    result_tables.write_result_csv([table], file)

        yield logs, save_table


@contextmanager
def _open_area_table(
    logs: list[str], config: Config, area: str | None
) -> Iterator[tuple[Table, ModelSettings]]:
    """Yield the table and the model settings of `area`, which may be None if there is only one."""
    from sensorpca.analysis.data.screening import format_impossible_warnings
    from sensorpca.batch.staging import open_tables

    areas = config.all_areas
    if (name := area or (next(iter(areas)) if len(areas) == 1 else "")) not in areas:
        raise UserError(f"choose one of the areas with --area: {', '.join(areas)}")
    with open_tables(logs, config) as staged:
        if name not in staged.tables:
            raise UserError(f"no channel of the log belongs to the area {name}")
        for warning in format_impossible_warnings(staged.tables[name].impossible_counts):
            logger.warning("%s", warning)
        yield staged.tables[name], areas[name].model


def _parse_priors(text: str | None) -> dict[str, float] | Literal["equal"] | None:
    if text is None or text == "equal":
        return "equal" if text else None
    try:
        pairs = (item.rsplit("=", 1) for item in text.split(","))
        return {name.strip(): float(prior) for name, prior in pairs}
    except ValueError:
        raise UserError("--priors takes `equal`, or a list such as weekday=5,weekend=2") from None


def _print_spectrum(model: Decomposition) -> None:
    row_count = max(min(model.components + 2, 3 * _MAX_PRINTED_ROWS), _MAX_PRINTED_ROWS)
    components = zip(
        model.eigenvalues[:row_count], model.shares, model.shares.cumsum(), strict=False
    )
    rows = [
        (
            component_number,
            eigenvalue,
            f"{share:.1%}",
            f"{cumulative_share:.1%}",
            "kept" * (component_number <= model.components),
        )
        for component_number, (eigenvalue, share, cumulative_share) in enumerate(components, 1)
    ]
    terminal.print_table(
        ["component", "eigenvalue", "share", "cumulative", ""], rows, len(model.shares)
    )
    print()
    terminal.print_table(["model.components", "would keep"], model.rules.items())


def _include_column(config: Config, name: str | None) -> Config:
    """Read the column that an option names, even if it is not a traffic measure."""
    from msgspec.structs import replace

    from sensorpca.util.channels import split_channel

    if not name:
        return config
    _, measure = split_channel(name)  # the heading, in a table with a detector column
    extra_values = (*config.layout.extra_values, name, *filter(None, [measure]))
    return replace(config, layout=replace(config.layout, extra_values=extra_values))
