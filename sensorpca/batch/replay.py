"""The `replay` pipeline: recorded logs through the daemon's combiner and reducer."""

import logging
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sensorpca.analysis.data.table import Partition
from sensorpca.batch.log_input import AreaSplitter, ProgressBar, create_null_progress_bar, read_log
from sensorpca.batch.staging import save_tables
from sensorpca.config.schema import Config
from sensorpca.config.wiring import create_reducer, save_config_metadata
from sensorpca.logs.sources import find_logs
from sensorpca.store.checkpoint import save_checkpoint
from sensorpca.store.files.output_directory import rewrite_output_directory
from sensorpca.store.records.history import History
from sensorpca.stream.reducer import Reducer
from sensorpca.stream.results import Output, Results, concatenate_by_day
from sensorpca.stream.summary import build_summary, summarise_reducer
from sensorpca.util.durations import Duration
from sensorpca.util.executors import Cluster, Executor
from sensorpca.util.threads import prefetch

log = logging.getLogger(__name__)


def replay_logs(
    sources: Sequence[str],
    config: Config,
    output_directory: Path,
    filled: bool = False,
    executor: Executor | None = None,
    config_file: Path | None = None,
    progress_bar: ProgressBar = create_null_progress_bar,
) -> dict[str, Any]:
    """Reduce each area, replace any earlier results in `output_directory`, and return the summary.

    `filled` also writes the imputed rows. With an `executor`, the work runs on a cluster.
    """
    sources, log_files = find_logs(sources)
    input_files = [*log_files, config_file]
    area_names = list(config.all_areas)
    forecast_areas = [name for name in area_names if config.all_areas[name].forecast.ahead]
    with rewrite_output_directory(
        output_directory, "replay", area_names, filled, input_files, forecast_areas
    ) as (
        database,
        output_files,
    ):
        cluster = (
            Cluster(executor, output_files.get_temporary_directory(output_directory))
            if executor
            else None
        )
        with (
            read_log(sources, config, cluster, progress_bar) as source,
            progress_bar("Reducing") as report_progress,
        ):
            areas = AreaSplitter(source, config)
            history = History(database)
            reading_counts = source.counts
            reducers = {
                name: create_reducer(area, areas.intervals[name], config.timezone, filled)
                for name, area in areas.settings.items()
            }
            if cluster:
                outputs = _reduce_on_cluster(cluster, areas, reducers)
            else:
                outputs = _reduce_locally(areas, reducers)
            for name, output in outputs:
                history.add_output(name, output)
                if isinstance(output, Results):
                    report_progress(
                        reading_counts.used + reading_counts.duplicate, source.reading_count
                    )
        summaries = {
            name: summarise_reducer(name, reducer, len(areas.channels[name]))
            for name, reducer in reducers.items()
        }
        summary = build_summary(reading_counts, summaries)
        for name, reducer in reducers.items():
            if reducer.model.basis is None:
                _warn_of_incomplete_warm_up(name, reducer)
        database.put("summary", summary)
        save_config_metadata(database, config)
        save_checkpoint(database, reducers)
    return summary


def _reduce_locally(
    areas: AreaSplitter, reducers: dict[str, Reducer]
) -> Iterator[tuple[str, Output]]:
    for name, block, _ in prefetch(areas.iter_blocks()):
        for output in concatenate_by_day(reducers[name].process_block(block)):
            yield name, output


def _reduce_on_cluster(
    cluster: Cluster, areas: AreaSplitter, reducers: dict[str, Reducer]
) -> Iterator[tuple[str, Output]]:
    """Run one task for each area, and replace the entries of `reducers` with the updated ones."""
    tables = save_tables(areas, cluster.scratch_directory, apply_screening=False)
    # A task may be retried, so each attempt unpickles its own copy of the reducer.
    tasks = [(pickle.dumps(reducers[name]), table.partitions) for name, table in tables.items()]
    results = cluster.executor(partial(_reduce_area, cluster.scratch_directory), tasks)
    for name, (reducer, output_path) in zip(tables, results, strict=True):
        reducers[name] = reducer
        with output_path.open("rb") as output_file:
            while output_file.peek(1):
                yield name, pickle.load(output_file)


def _reduce_area(directory: Path, task: tuple[bytes, list[Partition]]) -> tuple[Reducer, Path]:
    """Return the updated reducer, and a file of its pickled outputs, which are too large to send.

    Each attempt writes a new file in the shared `directory`.
    """
    pickled_reducer, partitions = task
    reducer: Reducer = pickle.loads(pickled_reducer)
    with tempfile.NamedTemporaryFile(dir=directory, delete=False) as output_file:
        for partition in partitions:
            for output in concatenate_by_day(reducer.process_block(partition.load())):
                pickle.dump(output, output_file)
    return reducer, Path(output_file.name)


def _warn_of_incomplete_warm_up(area: str, reducer: Reducer) -> None:
    log.warning(
        "The area %s has no virtual detectors: its %d intervals of %s do not complete the"
        " warm-up of %s. Shorten that with --set model.warm_up=…",
        area,
        reducer.interval_count,
        Duration(reducer.model.step),
        reducer.model.settings.warm_up,
    )
