"""Readings, detector selection, and the counts of readings by outcome.

Times are integer milliseconds since the epoch, UTC. A reading's *timestamp* is as its sender wrote
it. Its *time* lies within the period that it covers: at the start, or in the last millisecond.
"""

import math
import re
from itertools import compress
from operator import add
from typing import Literal, Self

import msgspec

from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.channels import ADDITIVE_MEASURES, split_channel
from sensorpca.util.durations import MINUTE, SECOND
from sensorpca.util.register import Register

# Above any real measurement, and its square is still far from overflow.
MAX_MAGNITUDE = 1e15

Message = tuple[str, bytes, bool]  # topic, payload, retained

# (time, channel, value). A message has too few readings for arrays to be faster.
Reading = tuple[int, str, float]

# The largest snapping distance. A larger one would capture the timestamps of the next fine grid
# point.
MAX_JITTER = 7 * SECOND
# A value that is repeated after at least this delay is a separate reading.
MAX_RESEND_DELAY = 10 * MINUTE
SnapGrids = tuple[int, int]  # coarse and fine spacing
TimestampPosition = Literal["start", "end"]


def compute_snap_grids(step: int) -> SnapGrids:
    """Return the coarse and the fine grid spacing, for readings at most `step` apart."""
    return MINUTE if step >= 5 * MINUTE else math.gcd(step, MINUTE), math.gcd(step, 10 * SECOND)


class Convention(msgspec.Struct, frozen=True):
    """Whether a source timestamps the end of a period, and whether its counts are cumulative."""

    has_end_timestamps: bool = False
    is_cumulative: bool = False

    @classmethod
    def from_settings(cls, timestamp_position: TimestampPosition | None, cumulative: bool) -> Self:
        """Counters default to end timestamps, because an increment precedes its reading."""
        return cls(timestamp_position == "end" if timestamp_position else cumulative, cumulative)

    def is_counter(self, channel: str) -> bool:
        return self.is_cumulative and split_channel(channel)[1] in (*ADDITIVE_MEASURES, "")


DEFAULT_CONVENTION = Convention()


class Readings(msgspec.Struct, frozen=True):
    """Finite values with their times and channels, one array entry each."""

    times: IntArray
    columns: IntArray  # indices into `channels`
    values: FloatArray
    channels: tuple[str, ...]  # sorted

    def select_channels(self, channel_mask: BoolArray) -> Readings:
        """Return the readings of the channels in `channel_mask`, shape (channels,)."""
        if channel_mask.all():
            return self
        reading_mask = channel_mask[self.columns]
        columns = (channel_mask.cumsum() - 1)[self.columns[reading_mask]]
        channels = tuple(compress(self.channels, channel_mask))
        return Readings(self.times[reading_mask], columns, self.values[reading_mask], channels)


class ReadingCounts(msgspec.Struct):
    """Every reading that was read is counted in exactly one field."""

    used: int = 0
    duplicate: int = 0
    late: int = 0
    invalid: int = 0
    excluded: int = 0

    def __add__(self, other: ReadingCounts) -> ReadingCounts:
        counts = msgspec.structs.astuple(self)
        other_counts = msgspec.structs.astuple(other)
        return ReadingCounts(*map(add, counts, other_counts, strict=True))

    def as_dict(self) -> dict[str, int]:
        counts = msgspec.structs.asdict(self)
        return {"read": sum(counts.values()), **counts}


class DetectorSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The patterns are regular expressions, searched for in a detector's current id."""

    include: str | None = None
    exclude: str | None = None
    group: str | None = None  # its first capture group, or else the match, names the junction
    register: Register | None = None  # the config gives its path

    def __post_init__(self) -> None:
        for key in ("include", "exclude", "group"):
            try:
                re.compile(getattr(self, key) or "")
            except re.error as error:
                raise ValueError(f"{key} is not a regular expression: {error}") from None

    @property
    def full_register(self) -> Register:
        """The register, with the `group` pattern as fallback for detectors without a group."""
        return msgspec.structs.replace(self.register or Register(), pattern=self.group)

    def is_channel_selected(self, channel: str) -> bool:
        detector, _ = split_channel(
            self.register.resolve_channel(channel) if self.register else channel
        )
        if self.exclude and re.search(self.exclude, detector):
            return False
        return not self.include or re.search(self.include, detector) is not None
