"""A version check for pickles, which contain internal classes and so need identical source code."""

from pickle import UnpicklingError
from typing import Any

from sensorpca.util.source import compute_source_checksum


class VersionedPickleMixin:
    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle creates the object before it loads the state, so the version check precedes any
        # error about a changed class.
        return new_estimator, (compute_source_checksum(), type(self)), vars(self)


def new_estimator(checksum: str, estimator_class: type) -> object:
    """Pickles refer to this function, so its name and module must not change."""
    if checksum != compute_source_checksum():
        raise UnpicklingError(
            f"this {estimator_class.__name__} was pickled by another version of sensorpca:"
            " load it with that version, or learn it again"
        )
    return object.__new__(estimator_class)
