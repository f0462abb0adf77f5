"""Maximum likelihood estimation of each channel's Box-Cox power (Box and Cox 1964)."""

from functools import partial

import numpy as np

from sensorpca.analysis.data.channel_stats import ChannelStats
from sensorpca.analysis.data.table import Table
from sensorpca.pca.block import Block, Channels
from sensorpca.pca.transforms import BoxCox, Transform, TransformName, create_fixed_transform
from sensorpca.util.arrays import FloatArray

_MAX_POWER = 2
# One (radius, step) for each pass of the grid search: `radius` powers are tried on either side of
# the best so far, `step` apart.
_SEARCH_GRIDS = ((4, 0.5), (1, 0.15), (1, 0.02))


def fit_transform(table: Table, stats: ChannelStats, setting: TransformName | float) -> Transform:
    """Return the transform that `setting` names. Only Box-Cox reads the table."""
    return fit_box_cox(table, stats) if setting == "box-cox" else create_fixed_transform(setting)


def fit_box_cox(table: Table, stats: ChannelStats) -> BoxCox:
    """Fit a power to each channel. One with a minimum ≤ 0 is first shifted to a minimum of 1."""
    shift = np.where(stats.minimum > 0, 0, 1 - stats.minimum)
    best_powers = np.zeros(len(shift))
    columns = np.arange(len(shift))
    for radius, step in _SEARCH_GRIDS:
        powers = _replace_zero_powers(best_powers + step * np.arange(-radius, radius + 1)[:, None])
        sum_block = partial(_sum_transformed, table.channels, shift, stats.mean + shift, powers)
        sums = sum(table.map(sum_block), np.zeros((3, *powers.shape)))
        mean_log, mean, mean_square = sums / stats.counts
        log_likelihood = powers * mean_log - np.log(np.maximum(mean_square - mean**2, 1e-300)) / 2
        # Take the vertex of the parabola through the best grid point and its two neighbours.
        peak_index = np.clip(log_likelihood.argmax(axis=0), 1, 2 * radius - 1)
        left, peak, right = (log_likelihood[peak_index + side, columns] for side in (-1, 0, 1))
        offset = np.clip((right - left) / np.maximum(2 * (2 * peak - left - right), 1e-300), -2, 2)
        best_powers = np.clip(powers[peak_index, columns] + step * offset, -_MAX_POWER, _MAX_POWER)
    # A negative power compresses large values until they differ only by rounding error.
    min_powers = -12 / np.maximum(np.log(stats.maximum + shift), 1)
    best_powers = np.where(stats.minimum < stats.maximum, np.maximum(best_powers, min_powers), 1)
    return BoxCox(_replace_zero_powers(best_powers), shift)


def _replace_zero_powers(powers: FloatArray) -> FloatArray:
    """The transform divides by the power, so approximate the logarithm with a tiny one."""
    return np.where(np.abs(powers) < 1e-9, 1e-9, powers)


def _sum_transformed(
    channels: Channels,
    shift: FloatArray,
    shifted_mean: FloatArray,
    powers: FloatArray,
    block: Block,
) -> FloatArray:
    """Sum the logarithms, the transformed values and their squares: (3, powers, channels)."""
    # Dividing by the mean avoids cancellation in the sums. A missing value adds zero to each.
    log_values = np.nan_to_num(np.log((block.select_channels(channels) + shift) / shifted_mean))
    sums = np.empty((3, *powers.shape))
    sums[0] = log_values.sum(axis=0)
    for power_index, power in enumerate(powers):
        transformed = np.expm1(power * log_values) / power
        sums[1, power_index] = transformed.sum(axis=0)
        sums[2, power_index] = np.einsum("ij,ij->j", transformed, transformed)
    return sums
