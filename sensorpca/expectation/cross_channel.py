"""Predicts each channel from all the others."""

from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from sensorpca.pca.block import Channels, reindex_columns
from sensorpca.pca.imputation.filler import Filler
from sensorpca.pca.online.recalibration import Recalibration
from sensorpca.util.arrays import FloatArray

_MIN_COVERAGE = 0.25
_MAX_PLAUSIBLE_Z = 1000  # one value further from the mean would outweigh all that was learned


class CrossChannelPredictor(msgspec.Struct, frozen=True, dict=True):
    """A snapshot of the model's filler, with each channel's standard deviation at that time."""

    channels: Channels
    filler: Filler
    std: FloatArray

    def predict_row(self, values: FloatArray, channels: Channels) -> FloatArray | None:
        """Leave-one-out predictions of `values` and their standard errors, shape (2, channels).

        Returns None if too few of the predictor's channels have a value.
        """
        row = reindex_columns(values, channels, self.channels)
        if np.count_nonzero(np.isnan(row)) > (1 - _MIN_COVERAGE) * len(row):
            return None
        return reindex_columns(self.filler.predict_leave_one_out(row), self.channels, channels)

    def get_plausible_range(self, channels: Channels) -> FloatArray:
        """The lower and upper bounds, shape (2, channels). NaN for a channel that it lacks."""
        return reindex_columns(self._plausible_range, self.channels, channels)

    @cached_property
    def _plausible_range(self) -> FloatArray:
        mean = self.filler.transform.inverse(self.filler.mean)
        return np.array([mean - _MAX_PLAUSIBLE_Z * self.std, mean + _MAX_PLAUSIBLE_Z * self.std])

    def with_recalibration(self, recalibration: Recalibration) -> Self:
        mask = np.array(self.channels) == recalibration.channel
        std = self.std * np.where(mask, recalibration.gain, 1)
        column = int(mask.argmax())
        transform = self.filler.transform
        mean = transform.inverse(self.filler.mean)[column]
        transformed = recalibration.convert_to_transformed(transform, mean, self.std[column])
        gain = np.where(mask, transformed.gain, 1)
        filler = msgspec.structs.replace(
            self.filler,
            mean=self.filler.mean * gain + transformed.offset * mask,
            noise_std=self.filler.noise_std * gain,
        )
        return msgspec.structs.replace(self, filler=filler, std=std)
