"""A checkpoint as plain data, and the operations that migrations apply to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sensorpca.store.codec import array_from_plain, array_to_plain

Tree = dict[str, Any]


class PlainCheckpoint(NamedTuple):
    tree: Tree  # a daemon's state if `owner` is `run`; otherwise a reducer for each area
    owner: str
    large_buffers: list[bytearray]  # the data of the arrays that `tree` only refers to

    @property
    def reducers(self) -> dict[str, Tree]:
        """By area."""
        if self.owner == "run" and self.tree:
            return {name: area["reducer"] for name, area in self.tree["areas"].items()}
        return self.tree

    def decode_array(self, plain_array: list[Any]) -> NDArray[Any]:
        return array_from_plain(plain_array, self.large_buffers)

    def map_array(
        self, struct: Tree, field: str, function: Callable[[NDArray[Any]], NDArray[Any]]
    ) -> None:
        struct[field] = array_to_plain(function(self.decode_array(struct[field])))

    def split_array(self, struct: Tree, field: str, *row_fields: str) -> None:
        """Replace the array `field`, if present, by one field for each of its rows."""
        if field in struct:
            rows = self.decode_array(struct.pop(field))
            struct |= {
                name: array_to_plain(row.copy()) for name, row in zip(row_fields, rows, strict=True)
            }


def rename_fields(struct: Tree, /, **new_names: str) -> None:
    """Rename all at once, so that a new name may be another field's old one. Skips absent ones."""
    struct |= {new: struct.pop(old) for old, new in new_names.items() if old in struct}


def nest_fields(struct: Tree, new_field: str, *fields: str) -> None:
    """Move those of `fields` that are present into a nested struct."""
    struct[new_field] = {field: struct.pop(field) for field in fields if field in struct}
