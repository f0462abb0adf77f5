"""The channels of a live area, with limits against a flood of spurious names."""

from collections.abc import Collection, Iterable

import msgspec
import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.stream.readings import Readings
from sensorpca.util.arrays import FloatArray
from sensorpca.util.channels import split_channel
from sensorpca.util.register import Register

MAX_CHANNELS = 20_000
_MAX_PROVISIONAL = 2000  # or the established count, if that is larger
_MAX_IDLE_EXEMPTION = 2000  # idle channels still cost the model memory


class ChannelActivity(PerChannel):
    last_time: FloatArray = per_channel(fill_value=np.nan)  # of the last reading

    def update(self, readings: Readings, now: int) -> None:
        """A new channel without a reading counts as active at `now`."""
        self.reindex_channels(readings.channels)
        np.fmax.at(self.last_time, readings.columns, readings.times.astype(float))
        self.last_time[np.isnan(self.last_time)] = now
        self.last_time = self.last_time.clip(max=now)  # the clock may have been set back

    def mark_active(self, channels: set[str], now: int) -> None:
        self.last_time[np.array([name in channels for name in self.channels], bool)] = now

    def find_silent(self, since: int) -> set[str]:
        return {self.channels[column] for column in np.flatnonzero(self.last_time < since).tolist()}


class LiveChannelIndex(msgspec.Struct):
    """A channel is unconfirmed until one interval with it closes, and provisional until two do."""

    max_channel_count: int = MAX_CHANNELS
    detectors: dict[str, str] = {}  # by channel
    unconfirmed: set[str] = set()
    provisional: dict[str, int] = {}  # time of the first reading, by channel
    expired_count: int = 0
    sorted_channels: Channels = ()  # cache; empty when stale
    idle_count: int = 0  # long-silent channels, exempt from `max_channel_count`

    def count_channels(self, register: Register | None) -> int:
        """Count current and expired channels. The ids of a renamed channel count once."""
        known_channels = (
            register.resolve_channels(self.get_channels()) if register else self.detectors
        )
        return len(known_channels) + self.expired_count

    def admit_channel(self, channel: str, time: int) -> str | None:
        """Add a provisional channel and return its detector, or None if a limit is reached."""
        established_count = len(self.detectors) - len(self.provisional)
        max_provisional_count = (
            max(established_count, _MAX_PROVISIONAL)
            if established_count
            else self.max_channel_count
        )
        exempt_count = min(self.idle_count, self.max_channel_count, _MAX_IDLE_EXEMPTION)
        if (
            len(self.provisional) >= max_provisional_count
            or len(self.detectors) - exempt_count >= self.max_channel_count
        ):
            return None
        self.unconfirmed.add(channel)
        self.provisional[channel] = time
        self.sorted_channels = ()
        return self.detectors.setdefault(channel, split_channel(channel)[0])

    def add_established(self, channels: Channels) -> None:
        self.detectors |= {channel: split_channel(channel)[0] for channel in channels}
        self.sorted_channels = ()

    def confirm_channels(self, channel_sets: Iterable[Collection[str]], start: int) -> None:
        """Promote the channels that reported in the closed interval at `start`."""
        if self.provisional:
            for channel in self.provisional.keys() & set().union(*channel_sets):
                if channel in self.unconfirmed:
                    self.unconfirmed.remove(channel)
                    self.provisional[channel] = start
                else:
                    del self.provisional[channel]

    def find_provisional(self, before: int) -> set[str]:
        return {channel for channel, time in self.provisional.items() if time < before}

    def remove_channels(self, channels: set[str]) -> None:
        for channel in channels:
            self.provisional.pop(channel, None)
            self.detectors.pop(channel, None)
        self.unconfirmed -= channels
        self.sorted_channels = ()

    def get_channels(self) -> Channels:
        self.sorted_channels = self.sorted_channels or tuple(sorted(self.detectors))
        return self.sorted_channels
