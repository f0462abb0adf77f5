"""How far the leading subspace of the correlations has moved from a reference."""

from typing import NamedTuple, Self

import msgspec
import numpy as np

from sensorpca.pca.block import Channels, reindex_columns
from sensorpca.util.arrays import FloatArray

_MAX_AXIS_COUNT = 10


class SubspaceComparison(NamedTuple):
    explained_by_old: float  # share of the new variance
    explained_by_new: float
    angle: float  # in degrees, with each new axis weighted by its variance
    contributions: FloatArray  # (channel_count,): to the variance that the old axes miss


class Subspace(msgspec.Struct, frozen=True):
    """The leading axes of the standardised channels, each scaled to its standard deviation."""

    channels: Channels
    axes: FloatArray  # (axis_count, channel_count)
    total_variance: float

    @classmethod
    def from_eigenpairs(
        cls, channels: Channels, vectors: FloatArray, values: FloatArray, total_variance: float
    ) -> Self:
        # The last eigenvalue is the noise floor, which every direction has.
        signal = values - values[-1] * (len(values) > 1)
        return cls(channels, (vectors * np.sqrt(signal)).T, total_variance)

    def compare_with(self, new: Subspace, component_count: int) -> SubspaceComparison:
        """Compare the leading axes, on the channels that both subspaces have."""
        axis_count = min(component_count, _MAX_AXIS_COUNT, max(len(self.channels) // 3, 1))
        old_axes = reindex_columns(self.axes[:axis_count], self.channels, new.channels)
        is_new_channel = np.isnan(old_axes).any(axis=0)
        new_axes = np.where(is_new_channel, 0, new.axes)
        old_basis = np.linalg.qr(np.where(is_new_channel, 0, old_axes).T).Q
        projections = new_axes @ old_basis
        missed = (new_axes - projections @ old_basis.T)[:axis_count] ** 2
        leading_variance = float((new_axes[:axis_count] ** 2).sum())
        sine = np.sqrt(min(missed.sum() / (leading_variance + 1e-300), 1))
        return SubspaceComparison(
            explained_by_old=(projections**2).sum() / new.total_variance,
            explained_by_new=leading_variance / new.total_variance,
            angle=np.degrees(np.arcsin(sine)),
            contributions=missed.sum(axis=0),
        )
