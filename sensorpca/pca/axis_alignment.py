"""Alignment of a new basis with the previous one, so that virtual detectors keep their meaning.

Aligning signs is not enough: eigenvectors with close eigenvalues mix, and the last retained one
swaps with the first discarded one. Stable axes are therefore computed in three steps:

1. Select the subspace with hysteresis, in favour of the previous one.
2. Rotate its axes onto the previous ones: the orthogonal Procrustes problem (Schönemann 1966).
3. Apply a small rotation towards uncorrelated axes.
"""

import msgspec
import numpy as np

from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Channels, reindex_columns
from sensorpca.pca.covariance.spectrum import Spectrum
from sensorpca.pca.settings import AxesMode
from sensorpca.util.arrays import FloatArray

# Hysteresis is skipped if the norm of the sines of the principal angles between the new and the
# previous subspace is below this.
_MAX_IGNORED_SUBSPACE_DISTANCE = 0.1
# The fraction of correlation removed per refresh between two axes of very different variance.
_DECORRELATION_RATE = 0.03


def align_axes(
    previous: Basis | None,
    spectrum: Spectrum,
    component_count: int,
    channels: Channels,
    axes: AxesMode,
    exact: bool,
) -> tuple[Spectrum, FloatArray]:
    """Return the principal axes of the retained subspace, and their rotation to virtual detectors.

    The rotation has shape (component_count, component_count). `exact` disables hysteresis and
    decorrelation.
    """
    retained = spectrum.truncate(component_count)
    rotation = np.zeros((component_count, 0))
    if previous is not None:
        previous_loadings = reindex_columns(
            previous.loadings[:, :component_count].T, previous.channels, channels
        ).T
        if axes == "stable" and not exact:
            retained = _select_stable_subspace(spectrum, component_count, previous_loadings)
        rescaling = spectrum.scale / reindex_columns(previous.scale, previous.channels, channels, 1)
        overlap = retained.eigenvectors.T @ (
            np.where(np.isnan(previous_loadings), 0, previous_loadings) * rescaling[:, None]
        )
        if axes == "principal":
            rotation = np.eye(*overlap.shape) * np.where(overlap.diagonal() < 0, -1, 1)
        else:
            # Variance-weighted Procrustes minimises the mean squared change of the scores.
            weights = retained.eigenvalues + 1e-9 * retained.eigenvalues[0] + 1e-300
            rotation = _compute_polar_factor(weights[:, None] * overlap)
            rotation = rotation if exact else _apply_decorrelation_step(rotation, weights)
    if rotation.shape[1] < component_count:
        added_axes = _compute_complement_axes(rotation, retained.eigenvalues)
        rotation = np.hstack(
            [rotation, added_axes * _choose_signs(retained.eigenvectors @ added_axes, channels)]
        )
    return retained, rotation


def _select_stable_subspace(
    spectrum: Spectrum, component_count: int, previous_loadings: FloatArray
) -> Spectrum:
    """Select the maximum-variance subspace, with a bias towards `previous_loadings`.

    The bias adds the last retained eigenvalue to the variance of each previous direction. A new
    direction thus replaces one immediately if it has twice the variance, and otherwise over several
    refreshes.
    """
    if np.count_nonzero(joining_mask := np.isnan(previous_loadings[:, 0])):
        # Joining channels have no previous loadings, so extrapolate them by least squares.
        vectors = spectrum.eigenvectors[:, :component_count]
        previous_loadings = previous_loadings.copy()
        previous_loadings[joining_mask] = (
            vectors[joining_mask]
            @ np.linalg.lstsq(vectors[~joining_mask], previous_loadings[~joining_mask])[0]
        )
    if (
        abs(np.vdot(previous_loadings, previous_loadings) - previous_loadings.shape[1]) > 1e-6
    ):  # channels joined or retired
        previous_loadings = _compute_polar_factor(previous_loadings)
    overlap = spectrum.eigenvectors.T @ previous_loadings
    if (
        previous_loadings.shape[1] - np.vdot(overlap[:component_count], overlap[:component_count])
        < _MAX_IGNORED_SUBSPACE_DISTANCE**2
    ):
        return spectrum.truncate(component_count)
    biased_covariance = (
        np.diag(spectrum.eigenvalues)
        + spectrum.eigenvalues[component_count - 1] * overlap @ overlap.T
    )
    subspace = np.linalg.eigh(biased_covariance)[1][:, -component_count:]
    values, axes = _compute_principal_axes(subspace, spectrum.eigenvalues)
    return msgspec.structs.replace(
        spectrum, eigenvalues=values, eigenvectors=spectrum.eigenvectors @ axes
    )


def _apply_decorrelation_step(rotation: FloatArray, eigenvalues: FloatArray) -> FloatArray:
    """Rotate slightly towards uncorrelated axes; otherwise vd1 leaks into the others over years."""
    covariance = rotation.T * eigenvalues @ rotation
    variance = covariance.diagonal()
    variance_sums = variance + variance[:, None]
    skew = covariance / variance_sums * (variance - variance[:, None]) / variance_sums
    # The Cayley transform of a skew matrix is exactly a rotation.
    half_step = _DECORRELATION_RATE / 2 * skew
    identity = np.eye(len(skew))
    return np.asarray(
        rotation @ np.linalg.solve(identity - half_step, identity + half_step), dtype=float
    )


def _compute_complement_axes(rotation: FloatArray, eigenvalues: FloatArray) -> FloatArray:
    """Return the principal axes of the orthogonal complement of the columns of `rotation`."""
    aligned_count = rotation.shape[1]
    if not rotation[aligned_count:].any():
        return np.eye(len(eigenvalues))[:, aligned_count:]
    return _compute_principal_axes(np.linalg.svd(rotation)[0][:, aligned_count:], eigenvalues)[1]


def _compute_principal_axes(
    subspace: FloatArray, eigenvalues: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the descending variances and the axes of diag(`eigenvalues`) within `subspace`."""
    variances, eigenvectors = np.linalg.eigh(subspace.T * eigenvalues @ subspace)
    return np.maximum(variances[::-1], 0), subspace @ eigenvectors[:, ::-1]


def _compute_polar_factor(matrix: FloatArray) -> FloatArray:
    """Return the orthonormal matrix that is nearest to `matrix`."""
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    polar_factor: FloatArray = left @ right
    return polar_factor


def _choose_signs(loadings: FloatArray, channels: Channels) -> FloatArray:
    """Return ±1 per axis, so that it increases with traffic.

    Ties are broken by channel name, which makes the result independent of the column order.
    """
    name_rank = np.argsort(np.argsort(np.array(channels)))
    return np.where((1 - 0.01 * np.sqrt(name_rank / len(name_rank))) @ loadings < 0, -1.0, 1.0)
