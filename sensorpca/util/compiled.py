"""Decorators for Numba kernels, which are compiled at install time or else on first use.

Kernels replace hundreds of NumPy calls on short arrays per interval or hour. Write them as plain
loops: array expressions and slice assignments take seconds each to compile. As on arrays,
`np.minimum` and `np.maximum` propagate NaN, and `np.fmin` and `np.fmax` ignore it.
"""

import glob
import io
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, cast

import numba
from numba.core.caching import (
    CompileResultCacheImpl,
    FunctionCache,
    IndexDataCacheFile,
    InTreeCacheLocator,
)
from numba.core.runtime.nrt import rtsys

from sensorpca.util.source import compute_source_checksum

# The output of setup.py. It is read-only, and valid only for the same CPU and Numba version.
PREBUILT_DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "machine_code")
_CHECKSUM_BYTES = 4


def compiled[F: Callable[..., Any]](function: F) -> F:
    return _compile_kernel(function, fastmath=False)


def compiled_fastmath[F: Callable[..., Any]](function: F) -> F:
    """Like `compiled`, but lets LLVM reassociate floating-point sums for SIMD.

    Do not use `**` in such a kernel. Numba compiles that operator once, with the options of its
    first caller, so the last bits of results would depend on the order of compilation.
    """
    return _compile_kernel(function, fastmath={"reassoc", "contract"})


def _compile_kernel[F: Callable[..., Any]](function: F, **options: Any) -> F:
    # Numba invalidates its cache when the function's file changes, but not when an imported
    # function or constant does. Cache files are named by `__qualname__`, so this invalidates them.
    function.__qualname__ += f"_{compute_source_checksum()}"
    options |= {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
    dispatcher: Any = numba.njit(function, **options)
    dispatcher._cache = _LayeredCache(function)
    return cast(F, dispatcher)


class _PrebuiltLocator(InTreeCacheLocator):  # type: ignore[misc]
    def get_cache_path(self) -> str:
        return PREBUILT_DIRECTORY

    def ensure_cache_path(self) -> None:
        """Skip Numba's check that the directory is writable."""


class _PrebuiltCacheImpl(CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = [_PrebuiltLocator]


class _VerifiedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Cache files with a trailing CRC-32, which pickle ignores. A mismatch is a cache miss.

    Corrupt object code unpickles without an error, and then crashes or computes wrong values.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        # A stale index can name an intact data file that holds another signature's code.
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == key else None

    def _load_index(self) -> Any:
        return super()._load_index() if _has_valid_checksum(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _has_valid_checksum(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[io.BytesIO]:
        yield (buffer := io.BytesIO())
        content = buffer.getvalue()
        with super()._open_for_write(filepath) as file:
            file.write(content + _compute_checksum(content))


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def _has_valid_checksum(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        content = file.read()
        return content[-_CHECKSUM_BYTES:] == _compute_checksum(content[:-_CHECKSUM_BYTES])
    return False


class _VerifiedCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _VerifiedFiles(self.cache_path, self._impl.filename_base, source_stamp)


class _LayeredCache(_VerifiedCache):
    """Looks up the prebuilt code, then the runtime cache. Numba is pinned for its private classes.

    The public `cache=True` raises on a corrupt file or a full disk, where this class only
    recompiles. It also imports the whole compiler and SciPy to load code, which takes 0.35 s.
    """

    _impl_class = _PrebuiltCacheImpl

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with suppress(Exception):
            if (prebuilt := self._load_overload(sig, target_context)) is not None:
                return prebuilt
        try:
            return self._runtime_cache._load_overload(sig, target_context)
        except Exception:
            with suppress(OSError, RuntimeError):
                self._runtime_cache.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError, RuntimeError):
            self._remove_stale_files()
        with suppress(Exception):
            self._runtime_cache.save_overload(sig, data)

    @cached_property
    def _runtime_cache(self) -> Any:
        """Numba's writable cache. Raises RuntimeError if no cache directory is writable."""
        return _VerifiedCache(self._py_func)

    def _remove_stale_files(self) -> None:
        """Delete other versions' files. Each source directory has its own cache directory."""
        for name in glob.glob("*.nb[ic]", root_dir=self._runtime_cache.cache_path):
            if compute_source_checksum() not in name:
                os.remove(os.path.join(self._runtime_cache.cache_path, name))
