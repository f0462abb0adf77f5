"""Chooses each refresh's eigensolver: a full decomposition, or warm-started subspace iteration."""

import msgspec

from sensorpca.pca.block import Channels, reindex_columns
from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.covariance.spectrum import (
    LARGE_CHANNEL_COUNT,
    Spectrum,
    create_random_vectors,
    decompose,
)
from sensorpca.pca.imputation.filler import MAX_FILLER_RANK
from sensorpca.pca.settings import MatrixKind
from sensorpca.util.arrays import FloatArray

# Vectors tracked beyond those in use, so that a growing component is detected early.
EXTRA_VECTOR_COUNT = 8
# above this, a cold start is faster than a full decomposition
_MIN_CHANNELS_PER_COLD_VECTOR = 20
_LARGE_MATRIX_ITERATION_COUNT = 2  # the next refresh continues from the result


class Solver(msgspec.Struct):
    # (channels, vectors) for each kind of matrix: the eigenvectors of the last refresh
    warm_starts: dict[MatrixKind, FloatArray] = {}
    # Whether the filler is fitted on demand instead of at each refresh. The estimators set this,
    # and it is cleared when the first row with a gap is learned.
    is_filler_lazy: bool = False

    def get_tracked_count(self, component_count: int, channel_count: int) -> int:
        """Return the number of eigenvectors to compute for the components and the filler."""
        extra_count = (
            EXTRA_VECTOR_COUNT
            if channel_count > LARGE_CHANNEL_COUNT
            else max(component_count // 2, EXTRA_VECTOR_COUNT)
        )
        return max(component_count, 0 if self.is_filler_lazy else MAX_FILLER_RANK) + extra_count

    def solve(
        self, moments: Moments, kind: MatrixKind, std: FloatArray, component_count: int, exact: bool
    ) -> Spectrum:
        """Return at least `component_count` eigenpairs, and store them as the next warm start."""
        spectrum = self.solve_from(
            self.warm_starts.get(kind), moments, kind, std, component_count, exact
        )
        self.warm_starts[kind] = spectrum.truncate(self.get_tracked_count(0, len(std))).eigenvectors
        return spectrum

    def solve_from(
        self,
        initial_vectors: FloatArray | None,
        moments: Moments,
        kind: MatrixKind,
        std: FloatArray,
        component_count: int,
        exact: bool = False,
    ) -> Spectrum:
        channel_count = len(std)
        vector_count = min(self.get_tracked_count(component_count, channel_count), channel_count)
        if exact or vector_count == channel_count:
            initial_vectors = None
        elif initial_vectors is None or initial_vectors.shape[1] < vector_count:
            is_iteration_faster = channel_count > min(
                LARGE_CHANNEL_COUNT, _MIN_CHANNELS_PER_COLD_VECTOR * vector_count
            )
            initial_vectors = (
                create_random_vectors(channel_count, vector_count) if is_iteration_faster else None
            )
        elif channel_count > LARGE_CHANNEL_COUNT:
            return decompose(
                moments, kind, std, initial_vectors, component_count, _LARGE_MATRIX_ITERATION_COUNT
            )
        return decompose(moments, kind, std, initial_vectors, component_count)

    def truncate_spectrum(
        self, kind: MatrixKind, spectrum: Spectrum, component_count: int
    ) -> Spectrum:
        """Truncate `spectrum` to the tracked vectors, and store them as the next warm start."""
        spectrum = spectrum.truncate(
            self.get_tracked_count(component_count, len(spectrum.diagonal))
        )
        self.warm_starts[kind] = spectrum.eigenvectors
        return spectrum

    def reindex_channels(self, old_channels: Channels, new_channels: Channels) -> None:
        """Reindex the warm starts, or discard them if a tenth of the channels has changed."""
        self.warm_starts = {
            kind: reindex_columns(vectors.T, old_channels, new_channels, fill_value=0).T
            for kind, vectors in self.warm_starts.items()
            if len(set(new_channels).symmetric_difference(old_channels)) < len(new_channels) / 10
        }
