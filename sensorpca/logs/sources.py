"""Finds a log's files, excluding sensorpca's own outputs."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sensorpca.logs.decoding.files import find_files
from sensorpca.store.files import output_types
from sensorpca.store.files.manifest import compute_checksum, read_manifest
from sensorpca.util.errors import UserError

log = logging.getLogger(__name__)

_LOG_OUTPUT_TYPES = (output_types.SIMULATION.code, output_types.JOURNAL.code)
_STORE_FILE_PATTERN = re.compile(r"sensorpca\.(lock|db(-wal|-shm|-journal|\.new|\.draft)?)")
_MAX_PATHS_SHOWN = 3


class ResolvedSources(NamedTuple):
    names: list[str]  # for `open_log`
    files: list[Path]


def find_logs(sources: Sequence[str]) -> ResolvedSources:
    """Expand `sources`. Directories and globs skip outputs; a file given by name is always read."""
    result = ResolvedSources([], [])
    output_files: list[Path] = []
    for source in sources:
        log_files = files = find_files([source])
        if not Path(source).expanduser().is_file() and not all(map(_has_channel_values, files)):
            skipped = [file for file in files if _is_output(file)]
            log_files = sorted({*files} - {*skipped})
            output_files += skipped
        # Make a path that begins with ~ absolute, or it would expand to a home directory.
        names = (str(file.absolute() if str(file)[0] == "~" else file) for file in log_files)
        result.names.extend([source] if log_files == files else names)
        result.files.extend(log_files)
    listed_outputs = ", ".join(map(str, output_files[:_MAX_PATHS_SHOWN])) + ", …" * (
        len(output_files) > _MAX_PATHS_SHOWN
    )
    if output_files and not result.files:
        raise UserError(
            f"{', '.join(sources[:_MAX_PATHS_SHOWN])}: no log found, only results of sensorpca"
            f" ({listed_outputs}); to read one as a log, name the file itself"
        )
    if output_files:
        log.info("Not read as logs, because they are results of sensorpca: %s", listed_outputs)
    return result


def _has_channel_values(file: Path) -> bool:
    """Whether `file` has filled or restored channels. A source of only such files is read."""
    manifest = read_manifest(file)
    return file.name.startswith("filled") or bool(
        manifest and manifest.kind == output_types.RESTORED.code
    )


def _is_output(file: Path) -> bool:
    file = file.resolve() if file.is_symlink() else file
    if _STORE_FILE_PATTERN.fullmatch(file.name):
        return True
    manifest = read_manifest(file)
    return bool(
        manifest
        and manifest.kind not in _LOG_OUTPUT_TYPES
        and compute_checksum(file) in manifest.sha256
    )
