"""Mapping of river features to model channels, and of feature dicts to numeric rows."""

import struct
from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.util.arrays import FloatArray
from sensorpca.util.compiled import compiled
from sensorpca.util.frames import as_frame, extract_columns_and_values

_MAX_MAGNITUDE = 1e140  # beyond this, sums of squares overflow
_PRUNE_MARGIN = 64  # new features allowed between two prunings, on top of 25% growth

# The bit flags of `scan_values`.
HAS_NAN = 1
HAS_OVERFLOW = 2


class FeatureIndex:
    """The known features, in order of appearance. A feature's channel name is its `repr`."""

    def __init__(self) -> None:
        self._prune_threshold = _PRUNE_MARGIN
        self._set_mapping({})

    def _set_mapping(self, channel_by_feature: dict[Hashable, str]) -> None:
        self._channel_by_feature = channel_by_feature
        self._features = list(channel_by_feature)
        self.channels: Channels = tuple(channel_by_feature.values())
        self._nan_row = dict.fromkeys(channel_by_feature, np.nan)
        self._struct_format = f"{len(channel_by_feature)}d"

    @property
    def names(self) -> Collection[Hashable]:
        return self._channel_by_feature.keys()

    def contains_all(self, features: Iterable[Hashable]) -> bool:
        return all(map(self._channel_by_feature.__contains__, features))

    def add(self, features: Iterable[Hashable]) -> None:
        known = self._channel_by_feature
        self._set_mapping(
            known | {feature: repr(feature) for feature in features if feature not in known}
        )

    @property
    def needs_pruning(self) -> bool:
        """Whether enough features were added since the last `prune` to amortize another."""
        return len(self.channels) > self._prune_threshold

    def prune(self, used_channels: set[str], incoming: Collection[Hashable]) -> None:
        """Drop every feature that is neither in `incoming` nor mapped to one of `used_channels`."""
        pairs = self._channel_by_feature.items()
        incoming = set(incoming)
        self._set_mapping(
            {
                feature: name
                for feature, name in pairs
                if name in used_channels or feature in incoming
            }
        )
        self._prune_threshold = len(self.channels) * 5 // 4 + _PRUNE_MARGIN

    def get_channels(self, features: list[Hashable]) -> Channels:
        """An unknown feature maps to the empty string, which matches no channel."""
        if features == self._features:
            return self.channels
        return tuple([self._channel_by_feature.get(feature, "") for feature in features])

    def get_features(self, channels: Channels) -> list[Hashable]:
        feature_by_channel = {
            channel: feature for feature, channel in self._channel_by_feature.items()
        }
        return [feature_by_channel[channel] for channel in channels]

    def pack(self, x: dict[Any, Any]) -> tuple[bytes, bool]:
        """Return (one float64 per known feature or NaN, whether all keys of `x` are known).

        Bytes are several times faster than small arrays to build from a dict and to concatenate.
        """
        feature_count = len(self.channels)
        is_in_order = len(x) == feature_count and list(x) == self._features
        row = x if is_in_order else {**self._nan_row, **x}
        are_all_known = len(row) == feature_count  # unknown features come last in `row`
        values = row.values() if are_all_known else islice(row.values(), feature_count)
        try:
            return struct.pack(self._struct_format, *values), are_all_known
        except struct.error:  # None, or a number as text
            return np.array([*row.values()][:feature_count], dtype=float).tobytes(), are_all_known


def read_batch(X: Any, learned_features: Collection[Hashable]) -> tuple[list[Any], FloatArray]:
    """Return the columns of `X` and its values, shape (row_count, column_count).

    An array's features are its column indices. Raises ValueError if `X` has indices where names
    were learned, or the reverse, because every value would count as missing.
    """
    columns, rows = extract_columns_and_values(X)
    if not (columns and learned_features):
        return columns, rows
    has_learned_indices = 0 in learned_features
    if as_frame(X) is None:
        if not has_learned_indices:
            raise ValueError(
                "X is an array, but the learned features have names, such as"
                f" {next(iter(learned_features))!r}; pass a DataFrame with those columns"
            )
    elif has_learned_indices and not any(column in learned_features for column in columns):
        raise ValueError(
            f"X has named columns, such as {columns[0]!r}, but the learned features are the"
            " column indices of an array; pass X.to_numpy()"
        )
    return columns, rows


def iterate_rows(columns: list[Any], rows: FloatArray) -> Iterator[dict[Any, float]]:
    return (dict(zip(columns, row.tolist(), strict=True)) for row in rows)


def mask_overflow(rows: FloatArray) -> FloatArray:
    """Replace infinities and values above `_MAX_MAGNITUDE` by NaN. Copies only if there are any."""
    has_overflow = scan_values(rows.ravel("K")) & HAS_OVERFLOW
    return np.where(np.abs(rows) > _MAX_MAGNITUDE, np.nan, rows) if has_overflow else rows


def precompile_features() -> None:
    # Numba compiles separately for a read-only array, which a packed row is.
    for row in np.zeros(1), np.frombuffer(bytes(8)):
        mask_overflow(row)


@compiled
def scan_values(values: FloatArray) -> int:
    """Return the flags `HAS_NAN` and `HAS_OVERFLOW` for the one-dimensional `values`."""
    has_nan = has_overflow = False
    for index in range(len(values)):
        has_nan |= np.isnan(values[index])
        has_overflow |= abs(values[index]) > _MAX_MAGNITUDE
    return HAS_NAN * has_nan + HAS_OVERFLOW * has_overflow
