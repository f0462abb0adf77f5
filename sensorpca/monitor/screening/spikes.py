"""Values far above the maximum so far of both their channel and its measure.

This test needs neither a model nor a measure's name, so it protects the warm-up, joining channels
and tables of bare detector names. One such value would dominate a channel's moments for months.
"""

import numpy as np

from sensorpca.monitor import thresholds as th
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.channels import group_columns_by_measure

_MAX_PLAUSIBLE_SENTINEL = 999  # with nothing to compare it to


class SpikeFilter(PerChannel):
    """Causal, so its result does not depend on how the rows are batched."""

    max_magnitude: FloatArray = per_channel(fill_value=np.nan)  # of the accepted values
    rejection_count: FloatArray = per_channel()  # since the last accepted value

    def find_spikes(self, values: FloatArray, max_ratio: float = th.SPIKE_RATIO) -> BoolArray:
        """Mark the spikes in `values`, shape (row_count, channel_count), and learn from the rest.

        With an infinite `max_ratio`, only sentinel codes are marked.
        """
        magnitudes, is_spike = np.abs(values), np.zeros(values.shape, bool)
        maximum = np.fmax.reduce(magnitudes)
        if not np.any(self._exceeds_own_range(maximum)):
            self._accept(maximum)
            return is_spike
        for row_index, row in enumerate(magnitudes):
            if np.any(self._exceeds_own_range(row)):
                is_spike[row_index] = self._test_row(row, max_ratio)
            self._accept(np.where(is_spike[row_index], np.nan, row))
            self.rejection_count += is_spike[row_index]
        return is_spike

    def _exceeds_own_range(self, magnitudes: FloatArray) -> BoolArray:
        exceeds: BoolArray = magnitudes > th.MAX_PEER_RATIO * np.fmax(self.max_magnitude, 0)
        return exceeds

    def _accept(self, magnitudes: FloatArray) -> None:
        self.max_magnitude = np.fmax(self.max_magnitude, magnitudes)
        self.rejection_count *= np.isnan(magnitudes)

    def _test_row(self, magnitudes: FloatArray, max_ratio: float) -> BoolArray:
        is_sentinel = np.isin(magnitudes, th.SENTINELS)
        maxima = np.fmax(self.max_magnitude, np.where(is_sentinel, np.nan, magnitudes))
        reference = np.fmax(self.max_magnitude, 0)
        for columns in group_columns_by_measure(self.channels):
            known = maxima[columns][~np.isnan(maxima[columns])]
            if len(known):
                decile = np.quantile(known, 0.9, method="lower")
                reference[columns] = np.maximum(reference[columns], decile)
        is_code = is_sentinel & (magnitudes > th.MAX_PEER_RATIO * reference)
        is_code &= (reference > 0) | (magnitudes > _MAX_PLAUSIBLE_SENTINEL)
        # A level that lasts must not be locked out: the bound doubles with each rejection, and a
        # channel that starts high loses only its first value.
        starts_high = np.isnan(self.max_magnitude) & (self.rejection_count > 0)
        bound = reference * np.exp2(self.rejection_count.clip(max=64))
        is_outlier = (magnitudes / max_ratio > bound) & (reference > 0) & ~starts_high
        is_spike: BoolArray = is_code | is_outlier
        return is_spike
