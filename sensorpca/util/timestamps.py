"""Timestamp fields, declared by type so that one function can shift them all."""

from functools import cache
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import inspect

from sensorpca.util.arrays import FloatArray, IntArray

_MARKER = msgspec.Meta(extra={"is_timestamp": True})

# Milliseconds since the epoch, on the clock of the data.
Timestamp = Annotated[int, _MARKER]
TimestampArray = Annotated[IntArray, _MARKER]
FloatTimestampArray = Annotated[FloatArray, _MARKER]  # for per-channel state, which is all float64


class TimeShift(msgspec.Struct, frozen=True):
    """Times from `since` on move by `offset`. Earlier ones are capped at `since + offset`."""

    since: int
    offset: int

    def shift_time(self, time: int) -> int:
        return time + self.offset if time >= self.since else min(time, self.since + self.offset)

    def shift_times(self, times: IntArray) -> IntArray:
        return np.where(
            times >= self.since, times + self.offset, times.clip(max=self.since + self.offset)
        )


def shift_timestamps[S: msgspec.Struct](
    struct: S, shift: TimeShift, exclude: tuple[type, ...] = ()
) -> S:
    """Apply `shift` to every timestamp field of `struct` and of the structs that it contains.

    Mutable structs are changed in place, and frozen ones are replaced. Structs of the types in
    `exclude` are skipped.

    >>> class Period(msgspec.Struct, frozen=True):
    ...     starts: list[Timestamp]
    ...     end: Timestamp | None
    ...     length: int
    >>> shift_timestamps(Period([5, 20], 30, 25), TimeShift(10, 100))
    Period(starts=[5, 120], end=130, length=25)
    """
    if isinstance(struct, exclude):
        return struct
    changes = {
        field.name: _shift_value(getattr(struct, field.name), field.type, shift, exclude)
        for field in _get_timestamp_fields(type(struct))
    }
    if struct.__struct_config__.frozen:
        return msgspec.structs.replace(struct, **changes) if changes else struct
    for name, value in changes.items():
        setattr(struct, name, value)
    return struct


def is_timestamp(field_type: inspect.Type) -> bool:
    return isinstance(field_type, inspect.Metadata) and field_type.extra == _MARKER.extra


def _shift_value(
    value: Any, value_type: inspect.Type, shift: TimeShift, exclude: tuple[type, ...]
) -> Any:
    if value is None or not _contains_timestamp(value_type):
        return value
    if isinstance(value, msgspec.Struct):
        return shift_timestamps(value, shift, exclude)
    if isinstance(value, np.ndarray):
        return shift.shift_times(value.astype(np.int64)).astype(value.dtype)
    if is_timestamp(value_type):
        return shift.shift_time(value)
    (item_type,) = filter(_contains_timestamp, _get_item_types(value_type))
    if isinstance(value_type, inspect.UnionType):
        return _shift_value(value, item_type, shift, exclude)
    if isinstance(value, dict):
        return {key: _shift_value(item, item_type, shift, exclude) for key, item in value.items()}
    return type(value)(_shift_value(item, item_type, shift, exclude) for item in value)


@cache
def _get_timestamp_fields(struct_type: type[msgspec.Struct]) -> list[inspect.Field]:
    info = inspect.type_info(struct_type)
    assert isinstance(info, inspect.StructType)
    return [field for field in info.fields if _contains_timestamp(field.type)]


def _contains_timestamp(value_type: inspect.Type) -> bool:
    if isinstance(value_type, inspect.StructType):
        return bool(_get_timestamp_fields(value_type.cls))
    return is_timestamp(value_type) or any(map(_contains_timestamp, _get_item_types(value_type)))


def _get_item_types(value_type: inspect.Type) -> tuple[inspect.Type, ...]:
    match value_type:
        case inspect.UnionType(types=types):
            return types
        case inspect.DictType(value_type=item_type) | inspect.CollectionType(item_type=item_type):
            return (item_type,)
    return ()
