from itertools import combinations
from typing import Self

import msgspec
import numpy as np

from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.threads import run_in_parallel, split_into_tiles


class Moments(msgspec.Struct):
    """Weighted count, mean and scatter matrix of complete rows.

    Blocks are centred on their own means and combined by Chan's merge (Chan, Golub and LeVeque
    1979). Means are stored relative to a fixed `origin` within the data, which avoids catastrophic
    cancellation when the mean is large and the variance small.
    """

    origin: FloatArray  # (channels,)
    mean_offset: FloatArray  # (channels,): mean − origin
    scatter: FloatArray  # (channels, channels): weighted sums of products around the mean
    weight: float  # the sum of the rows' weights
    squared_weight: float  # the sum of their squared weights

    @classmethod
    def from_rows(
        cls, rows: FloatArray, weights: FloatArray, origin: FloatArray | None = None
    ) -> Self:
        origin = rows[0].copy() if origin is None else origin
        moments = cls(origin, np.zeros(len(origin)), np.zeros((len(origin),) * 2), 0, 0)
        moments.add(rows, weights)
        return moments

    @property
    def mean(self) -> FloatArray:
        return self.origin + self.mean_offset

    @property
    def effective_row_count(self) -> float:
        """Kish's effective sample size."""
        return self.weight**2 / self.squared_weight

    @property
    def divisor(self) -> float:
        """The divisor from scatter to unbiased covariance: N − 1 for unit weights."""
        return max(self.weight - self.squared_weight / self.weight, 1e-9 * self.weight)

    @property
    def variance(self) -> FloatArray:
        return self.scatter.diagonal() / self.divisor

    def add(self, rows: FloatArray, weights: FloatArray, decay_factor: float = 1) -> None:
        """Multiply the existing weights by `decay_factor`, then add `rows` (rows, channels)."""
        # An extra row holds the between-means scatter, so that one matrix product suffices.
        centred = np.empty((len(rows) + 1, len(self.origin)))
        centred_rows = np.subtract(rows, self.origin, out=centred[:-1])
        weight = float(weights.sum())
        offset = weights @ centred_rows / weight
        centred_rows -= offset
        if np.count_nonzero(weights != 1):
            centred_rows *= np.sqrt(weights)[:, None]
        self.weight = decay_factor * self.weight
        self.squared_weight = decay_factor**2 * self.squared_weight
        centred[-1] = self._update_mean_and_weights(
            offset - self.mean_offset, weight, float(weights @ weights)
        )
        _add_products(self.scatter, decay_factor, centred)

    def add_variance(self, variance: FloatArray | None, weights: FloatArray) -> None:
        """Add the imputed cells' conditional variance; else a dead channel's would decay to 0."""
        if variance is not None:
            np.einsum("ii->i", self.scatter)[...] += weights @ variance

    def merge(self, other: Moments) -> None:
        self.scatter += other.scatter
        _add_products(self.scatter, 1, self._merge_means(other)[None])

    def _merge_means(self, other: Moments) -> FloatArray:
        shift = (other.origin - self.origin) + (other.mean_offset - self.mean_offset)
        return self._update_mean_and_weights(shift, other.weight, other.squared_weight)

    def _update_mean_and_weights(
        self, shift: FloatArray, weight: float, squared_weight: float
    ) -> FloatArray:
        """Merge the mean and weights of a group whose mean differs from this one by `shift`.

        Returns the vector v for which v v′ is the scatter between the two means.
        """
        between_means: FloatArray = shift * np.sqrt(self.weight * weight / (self.weight + weight))
        self.weight += weight
        self.squared_weight += squared_weight
        self.mean_offset = self.mean_offset + shift * (weight / self.weight)
        return between_means

    def decay(self, factor: float) -> None:
        self.scatter *= factor
        self.weight = factor * self.weight
        self.squared_weight = factor**2 * self.squared_weight

    def select(self, columns: IntArray) -> Moments:
        return msgspec.structs.replace(
            self,
            origin=self.origin[columns],
            mean_offset=self.mean_offset[columns],
            scatter=self.scatter[np.ix_(columns, columns)],
        )


def _add_products(scatter: FloatArray, decay_factor: float, rows: FloatArray) -> None:
    """Compute scatter ← decay_factor × scatter + rows′ rows, in place.

    Updating symmetric tiles halves the work and needs no second matrix.
    """

    def update_tile(tile_slices: tuple[slice, slice]) -> None:
        row_slice, column_slice = tile_slices
        tile = scatter[row_slice, column_slice]
        if decay_factor != 1:
            tile *= decay_factor
        tile += rows[:, row_slice].T @ rows[:, column_slice]
        if column_slice is not row_slice:
            scatter[column_slice, row_slice] = tile.T

    slices = split_into_tiles(len(scatter))
    # Diagonal tiles take half as long, so they are scheduled last.
    run_in_parallel(update_tile, [*combinations(slices, 2), *zip(slices, slices, strict=True)])
