from itertools import compress

import msgspec
import numpy as np

from sensorpca.pca.block import Block, Channels, concatenate_blocks

FLUSH_ROW_COUNT = 512
WINDOW_ROW_COUNT = 2048


class RowBuffer(msgspec.Struct):
    """Raw rows: `pending` are not yet in the moments, and `window` holds the latest that are."""

    pending: list[Block] = []
    pending_row_count: int = 0
    window: list[Block] = []  # used to initialise the moments of new channels

    def add(self, span: Block) -> int:
        """Buffer the rows that are not all NaN, and return their count."""
        usable_mask = span.values == span.values
        is_complete = np.count_nonzero(usable_mask) == usable_mask.size > 0
        row_indices = np.arange(len(span)) if is_complete else usable_mask.any(axis=1).nonzero()[0]
        if len(row_indices):
            # `take` copies, so no reference to the caller's array is retained.
            values = span.values.take(row_indices, axis=0)
            self.pending.append(Block(span.times.take(row_indices), span.channels, values))
            self.pending_row_count += len(row_indices)
        return len(row_indices)

    def flush(self) -> Block:
        """Move the pending rows to the window, and return them."""
        first, *others = self.pending
        block = (
            concatenate_blocks(self.pending, _merge_channel_lists(self.pending))
            if others
            else first
        )
        self.pending = []
        self.pending_row_count = 0
        self.window.append(block)
        excess_row_count = sum(map(len, self.window)) - WINDOW_ROW_COUNT
        while excess_row_count >= len(self.window[0]):
            excess_row_count -= len(self.window.pop(0))
        return block

    @property
    def channels(self) -> Channels:
        """The window's channels, in the column order of its newest rows."""
        return _merge_channel_lists(self.window)

    def select_channels(self, channels: Channels) -> Block:
        """The window's rows of these channels."""
        return concatenate_blocks(self.window, channels)

    def get_observed_channels(self) -> set[str]:
        """The channels that have a value in any row."""
        return {
            name
            for block in (*self.window, *self.pending)
            for name in find_observed_channels(block)
        }

    def truncate_window(self, row_count: int) -> None:
        """Retain only the last `row_count` rows of the window."""
        self.window = [self.select_channels(self.channels)[-row_count:]]


def find_observed_channels(block: Block, min_row_count: float = 1) -> Channels:
    """Return the channels that have a value in at least `min_row_count` rows."""
    return tuple(compress(block.channels, (~np.isnan(block.values)).sum(axis=0) >= min_row_count))


def _merge_channel_lists(blocks: list[Block]) -> Channels:
    newest = blocks[-1].channels
    others = dict.fromkeys(block.channels for block in blocks[::-1] if block.channels is not newest)
    return tuple(dict.fromkeys(sum(others, newest))) if others else newest
