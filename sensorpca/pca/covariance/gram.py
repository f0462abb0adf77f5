"""Decomposition of the rows' Gram matrix, for data with fewer rows than channels.

It has the same nonzero eigenvalues as the scatter matrix. This is the method of snapshots (Sirovich
1987).
"""

import msgspec
import numpy as np

from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.covariance.spectrum import Spectrum, decompose
from sensorpca.pca.settings import MatrixKind
from sensorpca.util.arrays import FloatArray, IntArray


class RowMoments(Moments):
    """Moments whose `scatter` field holds the centred rows Z; the scatter matrix is Z′Z."""

    @classmethod
    def from_unweighted_rows(cls, rows: FloatArray) -> RowMoments:
        origin = rows[0].copy()
        row_count = float(len(rows))
        offset = (rows - origin).mean(axis=0)
        return cls(origin, offset, rows - origin - offset, row_count, row_count)

    @property
    def variance(self) -> FloatArray:
        variance: FloatArray = np.einsum("ij,ij->j", self.scatter, self.scatter) / self.divisor
        return variance

    def merge(self, other: Moments) -> None:
        self.scatter = np.vstack([self.scatter, other.scatter, self._merge_means(other)])

    def decay(self, factor: float) -> None:
        super().decay(factor)
        self.scatter /= np.sqrt(factor)

    def select(self, columns: IntArray) -> RowMoments:
        origin = self.origin[columns]
        offset = self.mean_offset[columns]
        rows = self.scatter[:, columns]
        return msgspec.structs.replace(self, origin=origin, mean_offset=offset, scatter=rows)


def compute_spectrum(
    moments: Moments,
    kind: MatrixKind,
    std: FloatArray,
    initial_vectors: FloatArray | None = None,
    required_count: int = 0,
) -> Spectrum:
    """Like `decompose`, but also for `RowMoments`, whose vectors beyond the rank are zero."""
    if not isinstance(moments, RowMoments):
        return decompose(moments, kind, std, initial_vectors, required_count)
    centre = moments.mean
    scale = std if kind == "correlation" else np.ones_like(std)
    if kind == "autocorrelation":
        rows = np.vstack([moments.scatter / np.sqrt(moments.weight), centre])
        centre = 0 * centre
    else:
        rows = moments.scatter / (scale * np.sqrt(moments.divisor))
    values, gram_vectors = np.linalg.eigh(rows @ rows.T)
    values = np.where(values > 1e-12 * values[-1], values, 0)[::-1]
    vectors = rows.T @ (gram_vectors[:, ::-1] / np.sqrt(np.where(values > 0, values, np.inf)))
    diagonal = np.einsum("ij,ij->j", rows, rows)
    channel_count = len(centre)
    values = values[:channel_count]
    vectors = vectors[:, :channel_count]
    return Spectrum(centre, scale, diagonal, values, vectors, moments.effective_row_count)


def get_scatter_column(moments: Moments, column: int) -> FloatArray:
    entries: FloatArray = moments.scatter[:, column]
    return entries @ moments.scatter if isinstance(moments, RowMoments) else entries
