import re
from functools import lru_cache

import msgspec

from sensorpca.pca.block import Channels
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import DAY, Duration

# Each horizon enlarges the network, and every interval up to the longest is held in memory.
MAX_HORIZON_COUNT = 8
MAX_HORIZON_INTERVALS = 288
MAX_HORIZON = Duration(DAY)


class ForecastSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    ahead: tuple[Duration, ...] = ()  # ascending; empty disables forecasts
    # a regular expression for the channels to publish; None selects all
    channels: str | None = None

    def __post_init__(self) -> None:
        ahead = tuple(sorted(set(self.ahead)))
        msgspec.structs.force_setattr(self, "ahead", ahead)
        if len(ahead) > MAX_HORIZON_COUNT:
            raise ValueError(f"ahead has {len(ahead)} horizons: give at most {MAX_HORIZON_COUNT}")
        for horizon in ahead:
            if not 0 < horizon <= MAX_HORIZON:
                raise ValueError(
                    f"ahead has {horizon}: give more than 0s, and at most {MAX_HORIZON}"
                )
        try:
            re.compile(self.channels or "")
        except re.error as error:
            raise ValueError(f"channels is no regular expression: {error}") from None

    def find_interval_error(self, interval: int) -> str | None:
        """Return an error message if a horizon is invalid for `interval` (ms), else None."""
        for horizon in self.ahead:
            if horizon % interval:
                return f"forecast.ahead {horizon} is no multiple of interval {Duration(interval)}"
            if horizon > MAX_HORIZON_INTERVALS * interval:
                return (
                    f"forecast.ahead {horizon} is over {MAX_HORIZON_INTERVALS} intervals of"
                    f" {Duration(interval)}: forecast less far, or lengthen the interval"
                )
        return None

    def select_channels(self, channels: Channels) -> Channels:
        return _filter_channels(self.channels, channels) if self.channels else channels


@lru_cache(maxsize=32)
def _filter_channels(pattern: str, channels: Channels) -> Channels:
    """Return the channels whose name, or whose detector's name, matches `pattern`."""
    search = re.compile(pattern).search
    return tuple(name for name in channels if search(name) or search(split_channel(name)[0]))
