"""MessagePack serialisation of structs. An array is its dtype, shape and bytes, never a pickle."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sensorpca.util.durations import Duration

_MAX_INLINE_BYTES = 1 << 20


def array_to_plain(array: NDArray[Any], buffers: list[memoryview] | None = None) -> list[Any]:
    """Return [dtype, shape, is_fortran_order, data].

    If `buffers` is given, the bytes of an array larger than _MAX_INLINE_BYTES are appended to it,
    and `data` is their index there.
    """
    # Preserve the memory order, since the rounding of a matrix product depends on it.
    is_fortran_order = array.flags.f_contiguous and not array.flags.c_contiguous
    data = array.ravel("F" if is_fortran_order else "C").view(np.uint8).data
    if buffers is not None and len(data) > _MAX_INLINE_BYTES:
        buffers.append(data)
        return [array.dtype.str, array.shape, is_fortran_order, len(buffers) - 1]
    return [array.dtype.str, array.shape, is_fortran_order, data]


def array_from_plain(plain: list[Any], buffers: Sequence[Any]) -> NDArray[Any]:
    dtype, shape, is_fortran_order, data = plain
    buffer = buffers[data] if isinstance(data, int) else bytearray(data)
    return np.frombuffer(buffer, dtype).reshape(shape, order="F" if is_fortran_order else "C")


def _encode_custom_type(buffers: list[memoryview] | None, value: object) -> object:
    if isinstance(value, np.ndarray):
        return array_to_plain(value, buffers)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Duration):
        return int(value)
    raise NotImplementedError(type(value))


def _decode_custom_type(buffers: Sequence[Any], target_type: type, value: Any) -> object:
    return Duration(value) if target_type is Duration else array_from_plain(value, buffers)


encode = msgspec.msgpack.Encoder(enc_hook=partial(_encode_custom_type, None)).encode


def encode_with_buffers(value: object, buffers: list[memoryview]) -> bytes:
    """Encode `value`, appending large arrays to `buffers` and encoding only their indices."""
    return msgspec.msgpack.encode(value, enc_hook=partial(_encode_custom_type, buffers))


def decode[T](data: bytes, target_type: type[T]) -> T:
    with _translate_decode_errors():
        return _get_decoder(target_type).decode(data)  # type: ignore[arg-type, no-any-return]


def decode_plain(data: bytearray) -> Any:
    with _translate_decode_errors():
        return msgspec.msgpack.decode(data)


def from_plain[T](tree: Any, buffers: Sequence[Any], target_type: type[T]) -> T:
    """Convert `tree` to `target_type`. An unknown field is an error, since it would be lost."""
    with _translate_decode_errors():
        value = msgspec.convert(tree, target_type, dec_hook=partial(_decode_custom_type, buffers))
        _reject_unknown_fields(tree, value, "$")
        return value


def _reject_unknown_fields(plain: Any, value: Any, path: str) -> None:
    if isinstance(value, msgspec.Struct):
        plain.pop(value.__struct_config__.tag_field, None)
        for name, entry in plain.items():
            if name not in value.__struct_fields__:
                raise msgspec.ValidationError(f"unknown field `{path}.{name}`")
            _reject_unknown_fields(entry, getattr(value, name), f"{path}.{name}")
    elif isinstance(value, dict | list | tuple):
        # Not strict: a `__post_init__` may have changed the length of a list of names.
        entries = zip(
            *(x.values() if isinstance(x, dict) else x for x in (plain, value)), strict=False
        )
        for entry, converted in entries:
            if isinstance(entry, dict | list):
                _reject_unknown_fields(entry, converted, f"{path}[...]")


@contextmanager
def _translate_decode_errors() -> Iterator[None]:
    try:
        yield
    except msgspec.DecodeError as error:
        raise sqlite3.DatabaseError(f"stored data cannot be decoded ({error})") from None


@cache
def _get_decoder(target_type: type) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(target_type, dec_hook=partial(_decode_custom_type, ()))
