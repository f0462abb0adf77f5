from typing import Any

import msgspec
import numpy as np

from sensorpca.pca.block import Channels, reindex_columns


def per_channel(*shape: int, fill_value: float = 0) -> Any:
    """Declare a field of shape (*shape, channels). New channels are set to `fill_value`."""
    return msgspec.field(default_factory=_ArrayFactory(shape, fill_value))


class _ArrayFactory(msgspec.Struct):
    shape: tuple[int, ...]
    fill_value: float

    def __call__(self) -> Any:
        return np.zeros((*self.shape, 0))


class PerChannel(msgspec.Struct, kw_only=True):
    """State whose `per_channel` arrays are reindexed whenever the channel list changes."""

    channels: Channels = ()

    def __post_init__(self) -> None:
        """Validate the shapes of stored arrays, because compiled loops do not check bounds."""
        for name, factory in self._get_array_fields():
            actual_shape = getattr(self, name).shape
            expected_shape = (*factory.shape, len(self.channels))
            if actual_shape == (*factory.shape, 0):  # a field that is newer than the store
                setattr(self, name, np.full(expected_shape, float(factory.fill_value)))
            elif actual_shape != expected_shape:
                raise ValueError(f"{name} has the shape {actual_shape}, not {expected_shape}")

    def reindex_channels(self, channels: Channels) -> None:
        if channels is self.channels or channels == self.channels:
            return
        for name, factory in self._get_array_fields():
            reindexed = reindex_columns(
                getattr(self, name), self.channels, channels, factory.fill_value
            )
            setattr(self, name, reindexed)
        self.channels = channels

    def _get_array_fields(self) -> list[tuple[str, _ArrayFactory]]:
        defaults = ((field.name, field.default_factory) for field in msgspec.structs.fields(self))
        return [(name, factory) for name, factory in defaults if isinstance(factory, _ArrayFactory)]
