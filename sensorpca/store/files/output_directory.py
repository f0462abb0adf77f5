"""The output directories of `replay`, `fit`, `export` and `backup`, each updated atomically."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from sensorpca.store.database import (
    FILE_NAME,
    Database,
    Owner,
    copy_store,
    find_store_path,
    open_for_reading,
    open_for_writing,
    remove_wal_files,
)
from sensorpca.store.files import output_types
from sensorpca.store.files.archive import LOCAL_BATCH_SOURCE, Archive, is_archived
from sensorpca.store.files.atomic_write import AtomicWriter, write_atomically
from sensorpca.store.files.export import (
    export_history,
    export_journal,
    get_forecast_file_names,
    list_file_names,
    list_forecast_areas,
)
from sensorpca.store.files.manifest import OutputType
from sensorpca.util.errors import UserError

FIT_FILES = ("eigenvalues.csv", "channels.csv", "extremes.csv")


@contextmanager
def rewrite_output_directory(
    output_directory: Path,
    owner: Owner,
    areas: Sequence[str],
    filled: bool,
    inputs: Iterable[Path | None],
    forecast_areas: Iterable[str] = (),
) -> Iterator[tuple[Database, AtomicWriter]]:
    """Yield a new store, which the caller fills with history and a summary, and its writer.

    On success, the store and its exported files replace those in `output_directory`.
    `forecast_areas` are the areas that may have forecasts.
    """
    database_path = output_directory / FILE_NAME
    previous_names: list[str] = []
    if database_path.is_file() and database_path.stat().st_size:
        with open_for_reading(output_directory) as previous_database:
            if previous_database.get("owner") == "run":
                raise UserError(f"{output_directory} is a daemon's state: choose another --out")
            previous_names = _list_export_names(previous_database, filled=True)
            previous_names += FIT_FILES if previous_database.get("owner") == "fit" else ()
    names = [*list_file_names(areas, filled), *(FIT_FILES if owner == "fit" else ())]
    targets = _build_result_targets(
        output_directory, chain(names, *get_forecast_file_names(areas, forecast_areas).values())
    )
    with write_atomically(targets | {database_path: output_types.STORE}, inputs) as outputs:
        for path in [*targets, *(output_directory / name for name in previous_names)]:
            if is_archived(path):
                raise UserError(
                    f"{path} was written by `sensorpca export`, and may be the only copy of its"
                    " rows: choose another --out"
                )
            outputs.set_source(path, LOCAL_BATCH_SOURCE)
        outputs.mark_obsolete(
            (output_directory / name for name in previous_names if name not in names),
            output_types.RESULT,
        )
        outputs.lock_directory(output_directory)
        with open_for_writing(outputs.get_temporary_path(database_path), owner) as database:
            yield database, outputs
            database.commit()
            export_history(
                database, lambda name: outputs.open_file(output_directory / name), filled
            )


def export_store(
    store_directory: Path, output_directory: Path, filled: bool, journal: bool
) -> dict[str, Any]:
    """Merge a store's history into the files in `output_directory`, and return its summary."""
    journal_path = output_directory / "journal.jsonl"
    with open_for_reading(store_directory) as database:
        summary: dict[str, Any] | None = database.get("summary")
        if summary is None:
            raise UserError("there is nothing to export yet")
        targets = _build_result_targets(output_directory, _list_export_names(database, filled))
        targets |= {journal_path: output_types.JOURNAL} if journal else {}
        with write_atomically(targets, [find_store_path(store_directory)]) as outputs:
            archive = Archive(output_directory, database, (path.name for path in targets), outputs)
            export_history(
                database, lambda name: outputs.open_file(output_directory / name), filled
            )
            if journal:
                with outputs.open_file(journal_path) as file:
                    export_journal(database, file)
            archive.merge_archived_rows()
    return summary


def backup_store(store_directory: Path, output_directory: Path) -> None:
    """Copy a store to `output_directory`, which can then replace `store_directory`."""
    if (target := output_directory / FILE_NAME).exists():
        raise UserError(f"{target} exists already: choose another --out")
    find_store_path(store_directory)  # validate before creating any file
    with (
        write_atomically({target: output_types.BACKUP}) as outputs,
        open_for_reading(store_directory) as source,
    ):
        copy_store(source, outputs.get_temporary_path(target))
        if not target.exists():
            remove_wal_files(target)


def _list_export_names(database: Database, filled: bool) -> list[str]:
    areas = list(database.get("summary")["areas"])
    forecasts = get_forecast_file_names(areas, list_forecast_areas(database))
    return list(chain(list_file_names(areas, filled), *forecasts.values()))


def _build_result_targets(output_directory: Path, names: Iterable[str]) -> dict[Path, OutputType]:
    return {output_directory / name: output_types.RESULT for name in names}
