from functools import cache, cached_property
from typing import Self

import msgspec
import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.pca.covariance.spectrum import Spectrum
from sensorpca.pca.transforms import IDENTITY, Transform
from sensorpca.util.arrays import BoolArray, FloatArray


class Basis(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """A numbered decomposition: virtual detectors are (transform(x) − mean) / scale @ loadings."""

    number: int
    since: int  # the time from which it applies
    channels: Channels
    mean: FloatArray  # (channels,)
    scale: FloatArray  # (channels,)
    loadings: FloatArray  # (channels, components), orthonormal
    eigenvalues: FloatArray  # (components,), descending
    rotation: FloatArray  # (components, components): loadings = eigenvectors @ rotation
    # (channels,): of each scaled channel, not explained by the components
    residual_variance: FloatArray
    transform: Transform = IDENTITY
    # one per virtual detector; empty for a batch fit
    descriptions: tuple[str, ...] = ()

    @classmethod
    def from_spectrum(
        cls,
        spectrum: Spectrum,
        rotation: FloatArray,
        number: int,
        since: int,
        channels: Channels,
        transform: Transform = IDENTITY,
    ) -> Self:
        residual_variance = np.maximum(
            spectrum.diagonal - spectrum.eigenvectors**2 @ spectrum.eigenvalues, 0
        )
        loadings = spectrum.eigenvectors @ rotation
        return cls(
            number,
            since,
            channels,
            spectrum.centre,
            spectrum.scale,
            loadings,
            spectrum.eigenvalues,
            rotation,
            residual_variance,
            transform,
        )

    @property
    def components(self) -> int:
        return len(self.eigenvalues)

    @cached_property
    def variances(self) -> FloatArray:
        """The variance of each virtual detector, shape (components,)."""
        variances: FloatArray = self.eigenvalues @ self.rotation**2
        return variances

    def apply_signs(self, signs: FloatArray) -> Basis:
        """Return a copy with each virtual detector multiplied by its entry of `signs` (±1)."""
        loadings = self.loadings * signs
        rotation = self.rotation * signs
        return msgspec.structs.replace(self, loadings=loadings, rotation=rotation)

    def standardise(self, rows: FloatArray) -> FloatArray:
        return (self.transform.forward(rows) - self.mean) / self.scale

    def project(self, rows: FloatArray) -> FloatArray:
        """Map complete raw rows (rows, channels) to virtual detectors (rows, components)."""
        rows = self.transform.forward(rows)
        projected_mean = self._projected_mean
        virtual: FloatArray = (
            (rows - self.mean).dot(self._projection_matrix)
            if projected_mean is None
            else rows.dot(self._projection_matrix) - projected_mean
        )
        return virtual

    @cached_property
    def _projected_mean(self) -> FloatArray | None:
        """Subtracting this after projecting saves a pass. None if that would lose precision."""
        std = self.scale * np.sqrt(self.residual_variance)
        return (
            self.mean @ self._projection_matrix if (np.abs(self.mean) <= 1000 * std).all() else None
        )

    @cached_property
    def _projection_matrix(self) -> FloatArray:
        return np.asfortranarray(self.loadings / self.scale[:, None])

    @cached_property
    def residual_shares(self) -> FloatArray:
        """Each channel's expected share of SPE, strictly positive, shape (channels,)."""
        expected = self.residual_variance + 1e-3 * self.residual_variance.mean() + 1e-300
        shares: FloatArray = expected / expected.sum()
        return shares

    @cached_property
    def mean_spe(self) -> float:
        # The floor applies to a full-rank basis, whose SPE is only rounding error.
        return float(self.residual_variance.sum() + 1e-12 * self.eigenvalues.sum() + 1e-300)

    def restore(self, virtual: FloatArray) -> FloatArray:
        """Reconstruct raw rows (rows, channels) from virtual detectors (rows, components)."""
        return self.transform.inverse(virtual @ self.loadings.T * self.scale + self.mean)

    @cached_property
    def whitening(self) -> FloatArray:
        """The matrix from virtual detectors to unit-variance scores on the nondegenerate axes."""
        mask = self._positive_variance_mask
        whitening: FloatArray = self.rotation[mask].T / np.sqrt(self.eigenvalues[mask])
        return whitening

    @property
    def nondegenerate(self) -> Basis:
        """The basis without zero-variance axes. T² is undefined along them, so SPE covers them."""
        return self._truncated_to_rank or self

    @cached_property
    def _truncated_to_rank(self) -> Basis | None:
        count = int(self._positive_variance_mask.sum())
        return self.truncate(count) if 0 < count < self.components else None

    def truncate(self, component_count: int) -> Basis:
        """Retain the first principal axes, and add the others' variance to the residual."""
        axes = self.loadings @ self.rotation.T
        residual_variance = (
            self.residual_variance
            + axes[:, component_count:] ** 2 @ self.eigenvalues[component_count:]
        )
        return msgspec.structs.replace(
            self,
            loadings=axes[:, :component_count].copy(),
            eigenvalues=self.eigenvalues[:component_count],
            rotation=np.eye(component_count),
            residual_variance=residual_variance,
            descriptions=(),
        )

    @property
    def _positive_variance_mask(self) -> BoolArray:
        mask: BoolArray = self.eigenvalues > 1e-12 * self.eigenvalues[0]
        return mask


@cache
def get_virtual_names(component_count: int) -> tuple[str, ...]:
    return tuple(f"vd{number}" for number in range(1, component_count + 1))
