"""Moments of rows with gaps, by expectation-maximisation (Dempster, Laird and Rubin 1977).

EM starts from `create_independent_filler`. The E-step is `Filler.compute_conditional_moments`
followed by `compute_expected_moments`; `run_m_step` fits the next filler to the result. The caller
controls the passes over the rows and the iteration count.
"""

import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.pca.covariance.gram import compute_spectrum
from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.covariance.spectrum import Spectrum, compute_channel_stds
from sensorpca.pca.imputation.filler import Filler
from sensorpca.pca.transforms import IDENTITY, Transform
from sensorpca.util.arrays import FloatArray


def create_independent_filler(
    mean: FloatArray, variance: FloatArray, transform: Transform = IDENTITY
) -> Filler:
    """Create a rank-0 filler, which imputes each channel's mean and variance."""
    noise = np.sqrt(np.where(variance > 0, variance, 1))
    return Filler(mean, noise, np.zeros((len(mean), 0)), variance, transform)


def compute_expected_moments(
    filled: FloatArray,
    variance: FloatArray | None,
    weights: FloatArray,
    origin: FloatArray | None = None,
) -> Moments:
    """Compute moments from the cells' conditional means and variances, both (rows, channels)."""
    moments = Moments.from_rows(filled, weights, origin)
    moments.add_variance(variance, weights)
    return moments


def run_m_step(
    moments: Moments,
    channels: Channels,
    scale_floor: float,
    initial_vectors: FloatArray | None,
    required_count: int,
    transform: Transform = IDENTITY,
) -> tuple[Spectrum, Filler]:
    """Return the spectrum of the correlation matrix, and the filler fitted to it.

    See `decompose` for `initial_vectors` and `required_count`.
    """
    std = compute_channel_stds(moments, channels, scale_floor)
    correlation = compute_spectrum(moments, "correlation", std, initial_vectors, required_count)
    return correlation, Filler.from_spectrum(correlation, moments.effective_row_count, transform)
