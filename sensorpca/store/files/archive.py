"""An export directory as an archive: later exports add to it, and no command removes its rows.

The manifest of each file names its source. A daemon's state has an id, which its backups share. A
source without an id in the manifest, as in every export of 0.2.0, is identified by its scored rows.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from sensorpca.store.database import FILE_NAME, Database, open_for_reading
from sensorpca.store.files import merging, output_types
from sensorpca.store.files.atomic_write import AtomicWriter, is_stream
from sensorpca.store.files.manifest import compute_checksum, read_manifest
from sensorpca.store.files.merging import Corrections, MergeCounts
from sensorpca.util.errors import UserError

# Sources without an id: the `replay` or `fit` store beside the file, and one elsewhere.
LOCAL_BATCH_SOURCE, _OTHER_BATCH_SOURCE = "batch", "batch-export"
_DAEMON_PREFIX = "daemon-"
_AREA_TABLES = ("virtual.csv", "daily.csv")


def is_archived(path: Path) -> bool:
    """Whether `export` wrote the file, so that it may be the only copy of its rows."""
    if not _has_content(path) or (manifest := read_manifest(path.resolve())) is None:
        return False
    if manifest.source is not None:
        return manifest.source != LOCAL_BATCH_SOURCE
    # The manifests of 0.2.0 have no source. A replay's directory has its store and summary.
    summary_path = path.with_name("summary.json")
    if not (_has_content(path.with_name(FILE_NAME)) and _has_content(summary_path)):
        return manifest.kind == output_types.RESULT.code
    with open_for_reading(path.parent) as database:
        return summary_path.read_text().strip() != json.dumps(database.get("summary"), indent=2)


class Archive:
    """The files that one export writes in `directory`."""

    def __init__(
        self, directory: Path, database: Database, names: Iterable[str], outputs: AtomicWriter
    ) -> None:
        """Raises UserError if a manifest names another source than `database`."""
        self._directory, self._outputs = directory, outputs
        self._areas = list(database.get("summary")["areas"])
        names = list(names)
        self._archived_names = [name for name in names if _has_content(directory / name)]
        source = self._get_source_id(database)
        self._identified_names = set()
        self._obsolete_channels: dict[tuple[str, bool], set[str]] = {}  # by area and is_forecast
        for name in names:
            path, file_source = directory / name, source
            if source.startswith(_DAEMON_PREFIX) and _is_channel_table(name):
                # filled.csv belongs to whichever area is the only one.
                file_source += f"/{self._get_area(name)}"
            outputs.set_source(path, file_source)
            manifest = read_manifest(path.resolve()) if name in self._archived_names else None
            if manifest and (manifest.source or "").startswith(_DAEMON_PREFIX):
                if manifest.source != file_source:
                    raise self._build_error(name, "was exported from another state or area")
                self._identified_names.add(name)

    def merge_archived_rows(self) -> None:
        """Add the archived rows to the temporary files. Raises UserError for another source."""
        corrections = self._find_corrections()
        is_verified = "virtual.csv" in self._identified_names
        for name in sorted(self._archived_names, key=lambda name: name != "virtual.csv"):
            if name == "loadings.csv":
                self._preserve_loadings()
            elif name != "summary.json":
                counts = self._merge_temporary_file(name, corrections)
                is_verified |= name == "virtual.csv" and counts.scored_equal_count > 0
                self._check_counts(name, counts, is_verified)

    def _check_counts(self, name: str, counts: MergeCounts, is_verified: bool) -> None:
        # Published results never change, so this is another source, or a restored backup.
        if counts.unmatched_count or (name == "virtual.csv" and counts.replaced_count):
            raise self._build_error(
                name, "has results that differ from this store's, or that are newer than it"
            )
        if name in self._identified_names:
            return
        # 0.2.0 could leave the files of several sources in one directory.
        has_conflict = _is_channel_table(name) and counts.replaced_count and not counts.equal_count
        if has_conflict or (not is_verified and (counts.replaced_count or counts.expired_count)):
            raise self._build_error(name, "has rows that cannot be matched to this store")

    def _merge_temporary_file(self, name: str, corrections: Corrections) -> MergeCounts:
        path = self._directory / name
        temporary_path = self._outputs.get_temporary_path(path)
        unmerged = temporary_path.rename(temporary_path.parent.parent / "unmerged")
        with (
            path.open("rb") as archived,
            unmerged.open("rb") as current,
            temporary_path.open("wb") as file,
        ):
            counts = self._merge_files(name, archived, current, file, corrections)
        unmerged.unlink()
        return counts

    def _merge_files(
        self,
        name: str,
        archived: BinaryIO,
        current: BinaryIO,
        output: BinaryIO,
        corrections: Corrections,
    ) -> MergeCounts:
        if name in _AREA_TABLES:
            return merging.merge_area_tables(archived, current, output, corrections)
        if name == "events.jsonl":
            return merging.merge_events(archived, current, output, corrections)
        if name == "journal.jsonl":
            return merging.merge_journals(archived, current, output)
        area, is_forecast = self._get_area(name), name.startswith("forecast")
        # The flag and band files are merged later, and need the same columns as their values.
        if not name.startswith(("estimated", "forecast_")):
            obsolete = merging.find_obsolete_channels(archived, current, is_forecast)
            self._obsolete_channels[area, is_forecast] = obsolete
            archived.seek(0)
            current.seek(0)
        return merging.merge_channel_tables(
            archived,
            current,
            output,
            corrected_from=corrections.get(area, float("inf")),
            obsolete_channels=self._obsolete_channels.get((area, is_forecast), set()),
            is_forecast=is_forecast,
            absent_cell=b"0" if name.startswith("estimated") else b"",
        )

    def _find_corrections(self) -> Corrections:
        path = self._directory / "events.jsonl"
        if not path.is_file() or is_stream(path):
            return {}
        with (
            path.open("rb") as archived,
            self._outputs.get_temporary_path(path).open("rb") as current,
        ):
            return merging.find_corrections(archived, current)

    def _preserve_loadings(self) -> None:
        """loadings.csv holds only the current basis, so a superseded file moves to earlier/."""
        path = self._directory / "loadings.csv"
        digest = compute_checksum(path)
        with path.open("rb") as archived:
            has_rows = bool(archived.readline() and archived.readline())
        if has_rows and digest != compute_checksum(self._outputs.get_temporary_path(path)):
            target = self._directory / "earlier" / f"loadings-{digest[:12]}.csv"
            self._outputs.add_targets({target: output_types.RESULT})
            shutil.copyfile(path, self._outputs.get_temporary_path(target))

    def _get_source_id(self, database: Database) -> str:
        if client_id := database.get("client_id"):
            # Hashed, since the client id gives access to the daemon's MQTT session.
            return _DAEMON_PREFIX + hashlib.sha256(client_id.encode()).hexdigest()[:16]
        is_local = Path(database.get_file_identity()[0]) == (self._directory / FILE_NAME).resolve()
        if is_local and not any(is_archived(self._directory / n) for n in self._archived_names):
            return LOCAL_BATCH_SOURCE
        return _OTHER_BATCH_SOURCE

    def _get_area(self, name: str) -> str:
        """The area of a file with a column per channel, such as filled-AREA.csv."""
        return name.removesuffix(".csv").partition("-")[2] or self._areas[0]

    def _build_error(self, name: str, reason: str) -> UserError:
        return UserError(
            f"{self._directory / name} {reason}, so this export cannot be merged into it."
            " Nothing was changed: choose another --out"
        )


def _is_channel_table(name: str) -> bool:
    return name.startswith(("filled", "estimated", "forecast"))


def _has_content(path: Path) -> bool:
    return path.is_file() and not is_stream(path) and path.stat().st_size > 0
