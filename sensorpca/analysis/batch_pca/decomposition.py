"""A full spectrum, its truncated basis, and the statistics derived from the two."""

from typing import Self

import msgspec
import numpy as np

from sensorpca.pca import selection
from sensorpca.pca.axis_alignment import align_axes
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Channels
from sensorpca.pca.covariance.spectrum import Spectrum
from sensorpca.pca.imputation.filler import Filler
from sensorpca.pca.settings import ModelSettings
from sensorpca.util.arrays import FloatArray


class Decomposition(msgspec.Struct, frozen=True):
    """The PCA of one class. Variances are those after the transform and any scaling."""

    settings: ModelSettings
    row_count: int  # of the training rows
    spectrum: Spectrum
    basis: Basis
    filler: Filler

    @classmethod
    def from_spectrum(
        cls,
        settings: ModelSettings,
        row_count: int,
        spectrum: Spectrum,
        filler: Filler,
        channels: Channels,
        basis_number: int,
        start_time: int,
    ) -> Self:
        """Truncate `spectrum` to the number of components that `settings` selects."""
        component_count = _clamp_to_rank(
            selection.select_component_count(settings, spectrum), spectrum
        )
        axes = align_axes(None, spectrum, component_count, channels, "principal", exact=True)
        basis = Basis.from_spectrum(*axes, basis_number, start_time, channels, filler.transform)
        return cls(settings, row_count, spectrum, basis, filler)

    @property
    def channels(self) -> Channels:
        return self.basis.channels

    @property
    def components(self) -> int:
        """The number of retained components."""
        return self.basis.components

    @property
    def eigenvalues(self) -> FloatArray:
        """All eigenvalues in descending order. The first `components` are retained."""
        return self.spectrum.eigenvalues

    @property
    def shares(self) -> FloatArray:
        """Each eigenvalue's share of the total variance."""
        return self.spectrum.eigenvalues / (self.spectrum.total_variance or 1)

    @property
    def residuals(self) -> FloatArray:
        """The residual variance with 0, 1, 2, … components: the sum of the dropped eigenvalues."""
        return np.append(np.cumsum(self.spectrum.eigenvalues[::-1])[::-1], 0)

    @property
    def rules(self) -> dict[str, int]:
        """The number of components that each selection rule would retain."""
        counts = selection.compute_rule_counts(self.spectrum, self.settings.channel_share)
        return {rule: _clamp_to_rank(count, self.spectrum) for rule, count in counts.items()}

    @property
    def loadings(self) -> FloatArray:
        """Shape (channels, components). A squared loading is a channel's share of a component."""
        return self.basis.loadings

    @property
    def correlations(self) -> FloatArray:
        """Shape (channels, components). Zero for a constant channel."""
        std = np.sqrt(np.where(self.spectrum.diagonal > 0, self.spectrum.diagonal, np.inf))
        correlations: FloatArray = self.loadings * np.sqrt(self.basis.eigenvalues) / std[:, None]
        return correlations

    @property
    def channel_explained(self) -> FloatArray:
        """The share of each channel's variance that the retained components explain."""
        explained: FloatArray = (self.correlations**2).sum(axis=1)
        return explained


def _clamp_to_rank(component_count: int, spectrum: Spectrum) -> int:
    """With few rows, the rank is below the channel count. The result is at least 1."""
    rank = int(spectrum.eigenvectors.any(axis=0).sum())
    return max(min(component_count, rank), 1)
