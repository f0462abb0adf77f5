"""The `fit` pipeline: from logs to an output directory with the same store as a replay's."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sensorpca.analysis.batch_pca.classes import CALENDAR_SCHEMES
from sensorpca.analysis.batch_pca.fitting import Fit, FitOptions, fit_table
from sensorpca.analysis.batch_pca.scoring import ScoreStats
from sensorpca.analysis.result_tables import (
    iter_channel_tables,
    iter_eigenvalue_tables,
    iter_extreme_tables,
    write_result_csv,
)
from sensorpca.batch.staging import join_text_column, open_tables
from sensorpca.config.schema import AreaConfig, Config
from sensorpca.config.wiring import create_reducer, save_config_metadata
from sensorpca.forecast.settings import ForecastSettings
from sensorpca.logs.sources import find_logs
from sensorpca.pca.covariance.gram import RowMoments
from sensorpca.pca.online.model import BatchFitState
from sensorpca.pca.scoring.scores import compute_explained_share
from sensorpca.store.checkpoint import save_checkpoint
from sensorpca.store.files.output_directory import FIT_FILES, rewrite_output_directory
from sensorpca.store.records.history import History
from sensorpca.stream.records import format_iso_time
from sensorpca.stream.reducer import Reducer
from sensorpca.stream.summary import AreaSummary, build_summary
from sensorpca.util.errors import UserError
from sensorpca.util.executors import Cluster, Executor


class FitSummary(AreaSummary, kw_only=True):
    rules: dict[str, int]  # the number of components that each selection rule would retain
    warnings: list[str]
    classes: dict[str, dict[str, Any]] | msgspec.UnsetType


def fit_logs(
    sources: Sequence[str],
    config: Config,
    options: FitOptions,
    output_directory: Path,
    executor: Executor | None = None,
    config_file: Path | None = None,
) -> tuple[dict[str, Any], dict[str, Fit]]:
    """Fit each area, and replace any earlier results in `output_directory`.

    Returns the summary and the fits by area.
    """
    sources, log_files = find_logs(sources)
    input_files = [*log_files, config_file]
    with ExitStack() as stack:
        database, outputs = stack.enter_context(
            rewrite_output_directory(
                output_directory, "fit", list(config.all_areas), False, input_files
            )
        )
        cluster = (
            Cluster(executor, outputs.get_temporary_directory(output_directory))
            if executor
            else None
        )
        staged = stack.enter_context(open_tables(sources, config, cluster))
        if empty_areas := [name for name in config.all_areas if name not in staged.tables]:
            raise UserError(f"no channel of the log belongs to the area {empty_areas[0]}")
        history = History(database)
        fits = {}
        score_stats = {}
        reducers = {}
        for name, table in staged.tables.items():
            area = config.all_areas[name]
            if (
                options.classes
                and table.timezone
                and options.classes not in (*CALENDAR_SCHEMES, *table.channels)
            ):
                table = join_text_column(table, sources, config, options.classes)
            area_options = msgspec.structs.replace(options, weekend=area.calendar.weekend_days)
            fit = fits[name] = fit_table(table, area.model, area_options)
            score_stats[name] = fit.compute_score_stats()
            for basis in fit.bases.values():
                history.add_output(name, basis)
            for results in fit.iter_results(score_stats[name]):
                history.add_output(name, results)
            if reducer := _create_warm_start_reducer(fit, area):
                reducers[name] = reducer
            database.put("row_numbers", table.timezone is None)
        summaries = {name: _summarise_fit(fit, score_stats[name]) for name, fit in fits.items()}
        summary = build_summary(staged.reading_counts, summaries)
        database.put("summary", summary)
        save_config_metadata(database, config)
        if reducers:
            save_checkpoint(database, reducers)
        result_tables = (
            iter_eigenvalue_tables(fits),
            iter_channel_tables(fits),
            iter_extreme_tables(fits, score_stats),
        )
        for file_name, frames in zip(FIT_FILES, result_tables, strict=True):
            with outputs.open_file(output_directory / file_name) as file:
                write_result_csv(frames, file)
    return summary, fits


def _summarise_fit(fit: Fit, score_stats: dict[str, ScoreStats]) -> FitSummary:
    table = fit.table
    model = fit.main_model
    channel_sums = [stats.channel_sums for stats in score_stats.values()]
    residual_squares, total_squares, *_ = np.sum(channel_sums, axis=(0, 2))
    classes = {
        label: {
            "basis": class_model.basis.number,
            "intervals": class_model.row_count,
            "components": class_model.components,
            "eigenvalues": class_model.basis.eigenvalues.tolist(),
        }
        for label, class_model in fit.models.items()
        if label
    }
    end_time = table.partitions[-1].last_time + table.step
    return FitSummary(
        intervals=fit.channel_stats.row_count,
        channels=len(table.channels) + len(fit.dropped_channels),
        components=model.components,
        explained=compute_explained_share(residual_squares, total_squares),
        eigenvalues=model.basis.eigenvalues.tolist(),
        until=table.timezone and format_iso_time(end_time, table.timezone),
        reporting=len(table.channels),
        rules=model.rules,
        warnings=fit.collect_warnings(score_stats),
        classes=classes or msgspec.UNSET,
    )


def _create_warm_start_reducer(fit: Fit, area: AreaConfig) -> Reducer | None:
    """Return a reducer that continues from `fit`.

    Returns None for a fit with classes, lags, Box-Cox, or fewer rows than channels.
    """
    estimate = fit.estimates.get("")
    if estimate is None or isinstance(estimate.moments, RowMoments):
        return None
    if fit.options.lags or area.model.transform == "box-cox":
        return None
    table = fit.table
    model = fit.main_model
    # Pin the scale floor, so that the report decomposes the same matrix. A daemon overrides it.
    model_settings = msgspec.structs.replace(
        model.settings,
        components=model.settings.requested_components,
        scale_floor=model.settings.effective_scale_floor,
    )
    area_settings = msgspec.structs.replace(area, model=model_settings, forecast=ForecastSettings())
    reducer = create_reducer(area_settings, table.step, table.timezone or "UTC", filled=False)
    reducer.load_fit(
        BatchFitState(
            model.basis,
            estimate.moments,
            estimate.correlation,
            estimate.filler,
            model.row_count,
            table.partitions[-1].last_time,
            table.timezone is not None,
        )
    )
    return reducer
