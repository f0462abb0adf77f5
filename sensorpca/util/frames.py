"""Conversion between NumPy arrays and pandas or polars frames."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from sensorpca.util.arrays import FloatArray
from sensorpca.util.errors import UserError


def as_frame(X: Any) -> nw.DataFrame[Any] | None:
    """Wrap a frame in narwhals. Returns None for anything else, such as an array or a list."""
    if isinstance(X, np.ndarray):  # narwhals is slow to reject an array
        return None
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def extract_columns_and_values(X: Any) -> tuple[list[Any], FloatArray]:
    """Return the column names and the values, shape (row_count, column_count).

    An array's columns are named by their indices. The values may share memory with `X`.
    """
    if (frame := as_frame(X)) is not None:
        rows = frame.to_numpy()
        if rows.dtype == object:  # nullable columns
            rows = frame.select(nw.all().cast(nw.Float64)).to_numpy()
        return list(frame.columns), rows.astype(float, copy=False)
    rows = np.asarray(X, dtype=float)
    if rows.ndim != 2:
        raise UserError(f"expected a table of rows by channels, not shape {rows.shape}")
    return list(range(rows.shape[1])), rows


def build_series_like(X: Any, values: FloatArray) -> Any:
    """`values` as a series with the library and index of `X`, or unchanged if `X` is no frame."""
    if (frame := as_frame(X)) is None:
        return values
    if frame.implementation.is_pandas_like():
        return nw.get_native_namespace(frame).Series(values, index=X.index)
    return nw.new_series("", values, backend=frame.implementation).to_native()


def build_frame_like(X: Any, columns: Sequence[Any], values: FloatArray) -> Any:
    """`values` as a frame with the library and index of `X`, or unchanged if `X` is no frame."""
    if (frame := as_frame(X)) is None:
        return values
    if frame.implementation.is_pandas_like():
        return nw.get_native_namespace(frame).DataFrame(values, index=X.index, columns=[*columns])
    data = dict(zip(map(str, columns), values.T, strict=True))
    return nw.from_dict(data, backend=frame.implementation).to_native()
