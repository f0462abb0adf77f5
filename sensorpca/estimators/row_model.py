"""The estimators' adapter for `Model`: named features as input, and time measured in rows."""

from collections.abc import Collection, Hashable
from functools import cache
from typing import Any

import msgspec
import numpy as np

from sensorpca.estimators.features import (
    HAS_OVERFLOW,
    FeatureIndex,
    mask_overflow,
    precompile_features,
    read_batch,
    scan_values,
)
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Block, reindex_columns
from sensorpca.pca.online.model import Model
from sensorpca.pca.online.solver import Solver
from sensorpca.pca.precompile import precompile_model
from sensorpca.pca.settings import ModelSettings
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.durations import Duration

# Model time units per row. More than one, so that a half-life can be fractional.
_TICKS_PER_ROW = 1000


class ImputedRow(msgspec.Struct):
    x: dict[Any, Any]
    packed: bytes  # empty if `x` has unknown features
    observed: FloatArray  # shape (1, basis_channel_count), NaN where missing
    filled: FloatArray

    @property
    def observed_mask(self) -> BoolArray:
        return ~np.isnan(self.observed)


class RowModel:
    def __init__(self, parameters: dict[str, Any]) -> None:
        """`parameters` has the fields of `ModelSettings`, with durations in rows."""
        settings = msgspec.convert(parameters, ModelSettings, dec_hook=_convert_rows_to_duration)
        self.model = Model(settings, _TICKS_PER_ROW, Solver(is_filler_lazy=True))
        self._features = FeatureIndex()
        self._row_count = 0
        # Packed rows are buffered until the model's next update, before which it does not use them.
        self._row_buffer: list[bytes] = []
        self._flush_threshold = 1
        # Caches the last row, which is typically transformed, diagnosed and then learned.
        self._cached_row: ImputedRow | None = None
        _precompile_kernels()

    @property
    def feature_names(self) -> Collection[Hashable]:
        """All learned features, including those that are not in the basis."""
        return self._features.names

    @property
    def basis_features(self) -> list[Hashable]:
        return self._features.get_features(basis.channels) if (basis := self.model.basis) else []

    def learn_one(self, x: dict[Any, Any]) -> None:
        cached_row = self._cached_row
        self._cached_row = None
        if cached_row is not None and cached_row.packed and cached_row.x == x:
            packed = cached_row.packed
        else:
            packed, are_all_known = self._features.pack(x)
            if not are_all_known:
                self._add_features(x)
                packed, _ = self._features.pack(x)
        self._row_buffer.append(packed)
        if len(self._row_buffer) >= self._flush_threshold:
            self._flush_buffer()

    def learn_many(self, X: Any) -> None:
        columns, rows = read_batch(X, self.feature_names)
        self._flush_buffer()
        features = self._features
        if not features.contains_all(columns):
            self._add_features(columns)
        self._learn_rows(reindex_columns(rows, features.get_channels(columns), features.channels))

    def refresh(self) -> None:
        self._flush_buffer()
        self.model.refresh()
        self._flush_threshold = self.model.rows_until_update

    def impute_one(self, x: dict[Any, Any], basis: Basis) -> ImputedRow:
        """Align `x` to the channels of the current `basis`, and impute its missing values."""
        if (cached_row := self._cached_row) is None or cached_row.x != x:
            model = self.model
            features = self._features
            packed, are_all_known = features.pack(x)
            row = reindex_columns(np.frombuffer(packed), features.channels, basis.channels)
            flags = scan_values(row)
            observed = filled = (mask_overflow(row) if flags & HAS_OVERFLOW else row)[None]
            if flags:
                filled = model.get_filler().fill(observed, model.settings.min_coverage)
            self._cached_row = cached_row = ImputedRow(
                {**x}, packed if are_all_known else b"", observed, filled
            )
        return cached_row

    def align_to_basis(self, X: Any) -> FloatArray:
        """Return the values of `X`, not imputed. Shape (row_count, basis_channel_count or 0)."""
        columns, rows = read_batch(X, self.feature_names)
        channels = basis.channels if (basis := self.model.basis) else ()
        return reindex_columns(mask_overflow(rows), self._features.get_channels(columns), channels)

    def _add_features(self, incoming: Collection[Hashable]) -> None:
        self._flush_buffer()  # buffered rows are packed in the current feature order
        if self._features.needs_pruning:
            # Keep channels with recent values, since they may still join the model.
            model = self.model
            used_channels = {*model.channels, *(model.basis.channels if model.basis else ())}
            self._features.prune(used_channels | model.row_buffer.get_observed_channels(), incoming)
        self._features.add(incoming)

    def _flush_buffer(self) -> None:
        self._cached_row = None
        if buffered_rows := self._row_buffer:
            self._row_buffer = []
            shape = len(buffered_rows), len(self._features.channels)
            self._learn_rows(np.frombuffer(b"".join(buffered_rows)).reshape(shape))

    def _learn_rows(self, rows: FloatArray) -> None:
        model = self.model
        features = self._features
        times = np.arange(self._row_count, self._row_count + len(rows)) * _TICKS_PER_ROW
        self._row_count += len(rows)
        model.learn(Block(times, features.channels, mask_overflow(rows)))
        self._flush_threshold = model.rows_until_update
        if model.channels == features.channels:
            features.channels = model.channels  # identical objects compare faster


def _convert_rows_to_duration(_: type, row_count: Any) -> Duration:
    return Duration(round(float(row_count) * _TICKS_PER_ROW))


@cache
def _precompile_kernels() -> None:
    precompile_model()
    precompile_features()
