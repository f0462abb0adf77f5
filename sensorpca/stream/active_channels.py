"""The channels that a reducer keeps state for: from their first value until long after their last.

Ids come and go for years, so state that outlived them would grow without bound. Membership follows
from the rows alone, so it is the same for a live feed and for a log, whose blocks have a column for
every channel that ever reports.
"""

from collections.abc import Collection
from itertools import compress

import msgspec
import numpy as np

from sensorpca.expectation.calendar import DayClock
from sensorpca.pca.block import Block, get_column_indices
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import FloatArray

_RETIRED_SHARE = 0.25  # of the other channels
_MAX_RETIRED_COUNT = 1000


class ActiveChannels(PerChannel):
    """Silence is counted by whole UTC days, in rows in which another channel has a value."""

    day: DayClock = msgspec.field(default_factory=DayClock)
    row_count: int = 0  # today
    has_value: FloatArray = per_channel()  # today
    silent_row_count: FloatArray = per_channel()  # before today

    def advance_day(self, time: int, max_silent_rows: float) -> set[str]:
        """If `time` is on a new day, return the channels silent for over `max_silent_rows`."""
        if not self.day.advance_to(time, "UTC"):
            return set()
        self.silent_row_count = np.where(self.has_value, 0, self.silent_row_count + self.row_count)
        self.row_count = 0
        self.has_value[:] = 0
        return set(compress(self.channels, self.silent_row_count > max_silent_rows))

    def evict_longest_silent(self, retired: set[str]) -> None:
        """Remove as many of `retired` as exceed their quota.

        Detectors return after months of roadworks, often faulty, and their old profile shows that.
        """
        quota = min(int(_RETIRED_SHARE * (len(self.channels) - len(retired))), _MAX_RETIRED_COUNT)
        silence = dict(zip(self.channels, self.silent_row_count.tolist(), strict=True))
        self.remove_channels(set(sorted(retired, key=lambda name: (silence[name], name))[quota:]))

    def remove_channels(self, channels: Collection[str]) -> None:
        self.reindex_channels(tuple(name for name in self.channels if name not in channels))

    def select_prefix(self, block: Block) -> Block:
        """The active columns of `block`, up to the end of the day or the next channel to join."""
        block = block[: int(block.times.searchsorted(self.day.end))]
        has_value = block.values == block.values
        is_active = (get_column_indices(self.channels, block.channels) >= 0) | has_value[0]
        if is_active.all() or not is_active.any():
            self.reindex_channels(block.channels)
        else:
            joining_rows = np.flatnonzero(has_value[:, ~is_active].any(axis=1))
            rows = slice(joining_rows.min(initial=len(block)))
            self.reindex_channels(tuple(compress(block.channels, is_active.tolist())))
            block, has_value = block[rows], has_value[rows][:, is_active]
        self.row_count += int(np.count_nonzero(has_value.any(axis=1)))
        self.has_value[has_value.any(axis=0)] = 1
        return Block(block.times, self.channels, block.select_channels(self.channels))
