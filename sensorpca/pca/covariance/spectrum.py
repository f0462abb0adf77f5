"""Leading eigenpairs of the correlation, covariance or autocorrelation matrix of some moments."""

import math
import statistics
from collections.abc import Callable

import msgspec
import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.settings import MatrixKind
from sensorpca.util.arrays import FloatArray
from sensorpca.util.channels import group_columns_by_measure
from sensorpca.util.threads import run_in_parallel, select_blas_threads, split_into_tiles

# Iteration stops once a step adds less than this share of the total variance to the required
# components.
TOLERANCE = 1e-5
# Below this many channels for each tracked vector, a full decomposition is quicker.
_MIN_CHANNELS_PER_VECTOR = 5
MAX_ITERATION_COUNT = 12
# Above this many channels a full decomposition takes too long, and too much memory, for a stream.
LARGE_CHANNEL_COUNT = 2500


class Spectrum(msgspec.Struct, frozen=True):
    """The leading eigenpairs of the second moments of (x − centre) / scale."""

    centre: FloatArray  # (channels,)
    scale: FloatArray  # (channels,)
    diagonal: FloatArray  # (channels,): of the matrix; its sum is the total variance
    eigenvalues: FloatArray  # descending
    eigenvectors: FloatArray  # (channels, len(eigenvalues))
    effective_row_count: float = math.inf  # the sample size behind the matrix

    @property
    def total_variance(self) -> float:
        return float(self.diagonal.sum())

    def compute_scores(self, rows: FloatArray, count: int | None = None) -> FloatArray:
        """Project complete rows on the first `count` eigenvectors (default all): (rows, count)."""
        return (rows - self.centre) / self.scale @ self.eigenvectors[:, :count]

    def truncate(self, count: int) -> Spectrum:
        vectors = np.ascontiguousarray(self.eigenvectors[:, :count])
        return msgspec.structs.replace(
            self, eigenvalues=self.eigenvalues[:count].copy(), eigenvectors=vectors
        )


def compute_channel_stds(moments: Moments, channels: Channels, scale_floor: float) -> FloatArray:
    """Return the standard deviations, floored at `scale_floor` × the median of the same measure.

    Without a floor, an idle lane's one car a day would weigh as much as a motorway's peak. Constant
    channels get the median.
    """
    std = np.sqrt(moments.variance)
    varying_mask = std > 1e-14 * np.abs(moments.mean) + 1e-150
    if varying_mask.all() and not scale_floor:
        return std
    for columns in group_columns_by_measure(channels):
        measure_std = std[columns]
        measure_varying_mask = varying_mask[columns]
        median_std = statistics.median(measure_std[measure_varying_mask].tolist() or [1.0])
        std[columns] = np.where(
            measure_varying_mask, np.maximum(measure_std, scale_floor * median_std), median_std
        )
    return std


def decompose(
    moments: Moments,
    kind: MatrixKind,
    std: FloatArray,
    initial_vectors: FloatArray | None = None,
    required_count: int = 0,
    max_iteration_count: int = MAX_ITERATION_COUNT,
) -> Spectrum:
    """Compute all eigenpairs exactly or, if that is faster, iterate from `initial_vectors`.

    `initial_vectors` has shape (channels, vectors). Iteration returns that many eigenpairs, of
    which only the first `required_count` must converge. `std` (channels,) scales the correlation
    matrix.
    """
    # The matrix is scatter × factor factor′ + mean mean′, where `mean` is zero if it is centred.
    centre = moments.mean
    scale = std if kind == "correlation" else np.ones(len(std))
    factor = 1 / (scale * np.sqrt(moments.divisor))
    mean = np.zeros(len(centre))
    if is_uncentred := kind == "autocorrelation":
        factor = scale / np.sqrt(moments.weight)
        mean, centre = centre, mean
    diagonal = moments.scatter.diagonal() * factor**2 + mean**2

    def multiply(vectors: FloatArray) -> FloatArray:
        # BLAS is fastest with row vectors on the left. The scaled matrix is never formed.
        left = vectors.T * factor
        rows = np.empty(vectors.shape[::-1])
        run_in_parallel(
            lambda columns: np.matmul(left, moments.scatter[:, columns], out=rows[:, columns]),
            split_into_tiles(len(factor)),
        )
        product: FloatArray = (rows * factor).T
        return product + np.outer(mean, mean @ vectors) if is_uncentred else product

    eigenpairs = None
    if (
        initial_vectors is not None
        and len(std) >= _MIN_CHANNELS_PER_VECTOR * initial_vectors.shape[1]
    ):
        eigenpairs = _run_subspace_iteration(
            multiply,
            initial_vectors,
            required_count,
            TOLERANCE * diagonal.sum(),
            max_iteration_count,
        )
    if eigenpairs is None:
        matrix = moments.scatter * factor
        matrix *= factor[:, None]
        eigenpairs = _compute_descending_eigh(
            matrix + np.outer(mean, mean) if is_uncentred else matrix
        )
    values, vectors = eigenpairs
    values = np.maximum(values, 0)
    return Spectrum(centre, scale, diagonal, values, vectors, moments.effective_row_count)


def create_random_vectors(channel_count: int, vector_count: int) -> FloatArray:
    """Return deterministic random vectors for a cold start, shape (channel_count, vector_count)."""
    return np.random.default_rng(0).normal(size=(channel_count, vector_count))


def _compute_descending_eigh(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    with select_blas_threads(len(matrix)):
        values, vectors = np.linalg.eigh(matrix)
    return values[::-1], vectors[:, ::-1]


def _run_subspace_iteration(
    multiply: Callable[[FloatArray], FloatArray],
    vectors: FloatArray,
    required_count: int,
    min_variance_gain: float,
    max_iteration_count: int,
) -> tuple[FloatArray, FloatArray] | None:
    """Iterate from `vectors`. Returns (eigenvalues, eigenvectors), or None without convergence.

    Above `LARGE_CHANNEL_COUNT` channels, the last iterate is returned even if it has not converged.
    Each step is a Rayleigh-Ritz projection on the vectors and their residuals: LOBPCG (Knyazev
    2001) without its preconditioner and its previous direction.
    """
    channel_count, vector_count = vectors.shape
    # Rounding errors would otherwise accumulate over years of warm starts.
    vectors = _compute_orthonormal_basis(vectors)
    if vectors.shape[1] < vector_count:
        return None
    products = multiply(vectors)
    captured_variance = np.linalg.eigvalsh(vectors.T @ products)[::-1][:required_count].sum()
    for _ in range(max_iteration_count):
        directions = products
        for _ in range(2):  # after one pass, small residuals are not yet orthogonal to the vectors
            directions = _compute_orthonormal_basis(directions - vectors @ (vectors.T @ directions))
        space = np.hstack([vectors, directions])
        space_products = np.hstack([products, multiply(directions)])
        values, coefficients = _compute_descending_eigh(space.T @ space_products)
        coefficients = np.ascontiguousarray(coefficients[:, :vector_count])
        vectors = space @ coefficients
        products = space_products @ coefficients
        previous_variance = captured_variance
        captured_variance = values[:required_count].sum()
        if captured_variance - previous_variance <= min_variance_gain:
            return values[:vector_count], vectors
    return (values[:vector_count], vectors) if channel_count > LARGE_CHANNEL_COUNT else None


def _compute_orthonormal_basis(columns: FloatArray) -> FloatArray:
    """Return an orthonormal basis of the span of `columns`, without numerically null directions."""
    gram = columns.T @ columns
    error = gram - np.eye(len(gram))
    # A Newton–Schulz step squares a small error, and is far quicker.
    if np.vdot(error, error) < 1e-16:
        return columns - columns @ (error / 2)
    eigenvalues, coefficients = np.linalg.eigh(gram)
    nonzero_mask = eigenvalues > 1e-12 * eigenvalues.max(initial=0)
    result: FloatArray = columns @ (
        coefficients[:, nonzero_mask] / np.sqrt(eigenvalues[nonzero_mask])
    )
    return result
