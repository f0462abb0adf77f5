"""Manifests, which show that sensorpca wrote a file and may therefore replace it.

A manifest (the "sidecar" of the user docs) is a hidden file next to an output, with its type code
and checksum. It moves with the directory, and is invalidated by any change to the output. A file
without a manifest is a user's file.
"""

import hashlib
import json
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

_MAX_NAME_BYTES = 200  # file systems allow 255


class OutputCode(StrEnum):
    """The type codes in manifests. The values are a file format since 0.2.0: never change one."""

    RESULT = "a result"
    JOURNAL = "a journal"
    LISTING = "a listing"
    RESTORED = "a table of restored channels"
    SIMULATION = "a simulated log"
    TRUTH = "a simulation's truth"
    REGISTER = "a simulated city's register"
    CONFIG = "a config"


class OutputType(NamedTuple):
    """An output type. A file may only be replaced by one of the same type."""

    code: OutputCode | None  # None for a type without a manifest
    description: str  # for error messages only
    has_signature: Callable[[Path], bool] | None = None  # identifies a type without a manifest


class Manifest(NamedTuple):
    """The field names are the JSON keys."""

    kind: str  # an OutputCode, or an unknown code from a newer version
    sha256: list[str]  # includes the replaced file's, in case of a crash between the renames
    source: str | None = None  # id of the store that a result came from; see archive.py


def get_manifest_path(file: Path) -> Path:
    name = file.name.encode(errors="surrogateescape")
    stem = file.name if len(name) <= _MAX_NAME_BYTES else hashlib.sha256(name).hexdigest()
    return file.with_name(f".{stem}.sensorpca")


def read_manifest(file: Path) -> Manifest | None:
    try:
        return Manifest(**json.loads(get_manifest_path(file).read_bytes()))
    except OSError, ValueError, TypeError:
        return None


def compute_checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def find_overwrite_error(file: Path, output_type: OutputType) -> str | None:
    """Return why the regular `file` may not be replaced by an `output_type`, or None if it may."""
    if not file.stat().st_size:  # an empty file, as from `mktemp`, has no data to lose
        return None
    type_error = f"it is not {output_type.description} that sensorpca wrote"
    if output_type.has_signature:
        return None if output_type.has_signature(file) else type_error
    if (manifest := read_manifest(file)) is None:
        return (
            f"it is not {output_type.description} with a sidecar file that shows sensorpca wrote it"
        )
    if manifest.kind != output_type.code:
        return type_error
    return (
        None
        if compute_checksum(file) in manifest.sha256
        else "it has changed since sensorpca wrote it"
    )
