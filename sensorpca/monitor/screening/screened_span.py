"""A span of rows, with the masks of the values that screening and quarantine exclude."""

from dataclasses import dataclass

import numpy as np

from sensorpca.expectation.cross_channel import CrossChannelPredictor
from sensorpca.expectation.hours import HourSlice
from sensorpca.monitor.channel_metadata import ChannelMetadata
from sensorpca.pca.block import Block
from sensorpca.util.arrays import BoolArray, FloatArray


@dataclass(slots=True)
class ScreenedSpan:
    """`Monitor.screen_span` creates it, and the monitor's hourly steps complete its masks.

    Unless noted, arrays have the shape (row_count, channel_count).
    """

    block: Block  # without the readings that planned work hides; C-contiguous
    metadata: ChannelMetadata
    hour_slices: list[HourSlice]
    is_alive: BoolArray  # (row_count,): the feed has enough values, and not only zeros
    is_zero_row: BoolArray  # (row_count,)
    is_spike: BoolArray
    is_void: BoolArray | None  # speeds that stand for no measurement; None if there are none
    measured_values: FloatArray  # `block.values` without those
    is_impossible: BoolArray
    is_quarantined: BoolArray
    is_replaced: BoolArray  # quarantined, and to be published as an estimate
    predictor: CrossChannelPredictor | None = None  # with which `is_impossible` was computed
    is_closed: BoolArray | None = None  # by planned work; None if there is no work
    closure_values: FloatArray | None = None  # the readings where `is_closed`

    def apply_masks(self, quarantine: bool) -> tuple[Block, FloatArray]:
        """Return the rows to score and learn, and the values to publish as reported.

        Both are NaN where a value is excluded. Without `quarantine`, only planned work excludes.
        """
        trusted, reported = self.block, self.block.values
        is_invalid = self.is_impossible | self.is_zero_row[:, None]
        if self.is_void is not None:
            is_invalid |= self.is_void
        is_untrusted = is_invalid | self.is_quarantined
        if quarantine and np.count_nonzero(is_untrusted):
            trusted = Block(
                trusted.times, trusted.channels, np.where(is_untrusted, np.nan, reported)
            )
            reported = np.where(is_invalid | self.is_replaced, np.nan, reported)
        if self.is_closed is not None and self.closure_values is not None:
            reported = np.where(self.is_closed, self.closure_values, reported)
        return trusted, reported
