"""A buffer of past forecasts' features and targets, from which training batches are sampled.

The channels of one interval are too strongly correlated to train on alone: the network would forget
the morning by the evening. The method is experience replay (Lin 1992).
"""

from typing import Self

import msgspec
import numpy as np

from sensorpca.util.arrays import Float32Array, FloatArray, IntArray

CAPACITY = 16384


class ReplayBuffer(msgspec.Struct):
    """An example is added when its forecast is made, and gets each target when it is observed."""

    features: Float32Array  # (CAPACITY, inputs)
    # (CAPACITY, horizons): (value − baseline) / scale; NaN until observed
    targets: Float32Array
    baseline: FloatArray  # (CAPACITY, horizons)
    scale: FloatArray
    sample_weight: Float32Array
    created_at: IntArray  # in `Forecaster.clock` intervals
    column_index: IntArray  # of the channel; −1 if it was removed
    example_count: int = 0

    @classmethod
    def create_empty(cls, feature_count: int, horizon_count: int) -> Self:
        return cls(
            features=np.zeros((CAPACITY, feature_count), np.float32),
            targets=np.zeros((CAPACITY, horizon_count), np.float32),
            baseline=np.zeros((CAPACITY, horizon_count)),
            scale=np.ones(CAPACITY),
            sample_weight=np.zeros(CAPACITY, np.float32),
            created_at=np.zeros(CAPACITY, np.int64),
            column_index=np.full(CAPACITY, -1, np.int64),
        )

    def add(
        self,
        clock: int,
        columns: IntArray,
        features: Float32Array,
        baseline: FloatArray,
        scale: FloatArray,
        sample_weight: FloatArray,
        rng: np.random.Generator,
    ) -> None:
        """Add one example per column.

        When the buffer is full, random entries are overwritten, so that some old examples survive.
        """
        if self.example_count + len(columns) <= CAPACITY:
            indices = np.arange(self.example_count, self.example_count + len(columns))
            self.example_count += len(columns)
        else:
            indices = rng.choice(self.example_count, len(columns), replace=False)
        self.features[indices] = features
        self.targets[indices] = np.nan
        self.baseline[indices] = baseline
        self.scale[indices] = scale
        self.sample_weight[indices] = sample_weight
        self.created_at[indices] = clock
        self.column_index[indices] = columns

    def record_targets(self, clock: int, horizon_steps: IntArray, values: FloatArray) -> None:
        """Set the targets that refer to interval `clock` from its `values`, shape (channels,)."""
        for horizon_index, step_count in enumerate(horizon_steps):
            indices = np.flatnonzero(self.created_at == clock - step_count)
            indices = indices[self.column_index[indices] >= 0]
            deviations = values[self.column_index[indices]] - self.baseline[indices, horizon_index]
            self.targets[indices, horizon_index] = np.clip(
                deviations / self.scale[indices], -1e6, 1e6
            )

    def sample_batch(
        self, batch_size: int, rng: np.random.Generator
    ) -> tuple[Float32Array, Float32Array, Float32Array]:
        """Return the features, targets and weights of examples drawn with replacement."""
        indices = rng.integers(self.example_count, size=batch_size)
        return self.features[indices], self.targets[indices], self.sample_weight[indices]

    def remap_columns(self, new_indices: IntArray) -> None:
        """`new_indices` holds the new index of each old column, or −1 if it was removed."""
        self.column_index = np.append(new_indices, -1)[self.column_index]
