"""Each channel's measure, detector and group, from its name and the register."""

from functools import lru_cache

import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.util.arrays import BoolArray, IntArray, StructArray, create_struct_dtype
from sensorpca.util.channels import ADDITIVE_MEASURES, get_measures, split_channel
from sensorpca.util.register import Register


class ChannelMetadata:
    """Arrays and masks have the shape (channel_count,). An ungrouped detector is its own group."""

    def __init__(self, channels: Channels, register: Register) -> None:
        measures = get_measures(channels)
        self.channels = channels
        self.register = register
        self.columns = {channel: column for column, channel in enumerate(channels)}
        self.is_count: BoolArray = np.isin(measures, ADDITIVE_MEASURES)
        self.is_flow: BoolArray = measures == "flow"
        self.is_speed: BoolArray = measures == "speed"
        self.is_occupancy: BoolArray = measures == "occupancy"
        self.is_traffic = self.is_count | self.is_flow | self.is_speed | self.is_occupancy
        # A channel without a measure is assumed to count vehicles.
        self.counts_vehicles: BoolArray = self.is_count | self.is_flow | (measures == "")
        self.detector_ids = [split_channel(channel)[0] for channel in channels]
        self.group_names = [register.get_group(detector) for detector in self.detector_ids]
        self.has_group: BoolArray = np.array([name is not None for name in self.group_names])
        self.detector_index = _factorise(self.detector_ids)
        self.detector_count = int(self.detector_index.max()) + 1
        pairs = zip(self.group_names, self.detector_ids, strict=True)
        self.group_index = _factorise([f"g{group}" if group else f"d{id_}" for group, id_ in pairs])
        self._group_by_detector = np.zeros(self.detector_count, dtype=np.int64)
        self._group_by_detector[self.detector_index] = self.group_index
        fields = {
            "detector_index": self.detector_index,
            "group_index": self.group_index,
            "measure_index": _factorise(measures.tolist()),
            "is_count": self.is_count,
            "is_flow": self.is_flow,
            "is_speed": self.is_speed,
            "is_occupancy": self.is_occupancy,
            "counts_vehicles": self.counts_vehicles,
            "is_traffic": self.is_traffic,
        }
        dtype = create_struct_dtype(**{name: values.dtype.type for name, values in fields.items()})
        # The same as one record for each channel, for compiled code.
        self.channel_info: StructArray = np.empty(len(channels), dtype)
        for name, values in fields.items():
            self.channel_info[name] = values

    def count_detectors(self, mask: BoolArray) -> int:
        """The number of detectors that have a channel in `mask`."""
        return int(np.count_nonzero(self._to_detector_mask(mask)))

    def count_detectors_by_group(self, mask: BoolArray) -> IntArray:
        """For each channel, the number of detectors in its group that have a channel in `mask`."""
        groups = self._group_by_detector[self._to_detector_mask(mask)]
        return np.bincount(groups, minlength=self.detector_count)[self.group_index]

    def to_channels(self, mask: BoolArray) -> Channels:
        return tuple([self.channels[column] for column in mask.nonzero()[0].tolist()])

    def to_mask(self, channels: Channels | list[str]) -> BoolArray:
        """Unknown `channels` are ignored."""
        mask = np.zeros(len(self.channels), dtype=bool)
        mask[[self.columns[name] for name in channels if name in self.columns]] = True
        return mask

    def get_detector_labels(self, channels: Channels) -> list[str]:
        """The display name of each channel's detector."""
        return [
            self.register.format_label(self.detector_ids[self.columns[name]]) for name in channels
        ]

    def get_channel_label(self, channel: str) -> str:
        detector, measure = split_channel(channel)
        if not self.register.get_name(detector):
            return channel
        return f"{self.register.format_label(detector)} {measure}".rstrip()

    def get_location(self, column: int) -> tuple[float, float] | None:
        """Latitude and longitude, if the register has them."""
        return self.register.get_location(self.detector_ids[column])

    def get_groups(self, channels: Channels) -> tuple[str, ...]:
        """The distinct names of the groups of `channels`, in order of first appearance."""
        names = (self.group_names[self.columns[channel]] for channel in channels)
        return tuple(dict.fromkeys(filter(None, names)))

    def _to_detector_mask(self, mask: BoolArray) -> BoolArray:
        detector_mask = np.zeros(self.detector_count, dtype=bool)
        detector_mask[self.detector_index[mask]] = True
        return detector_mask


@lru_cache(maxsize=32)
def get_channel_metadata(channels: Channels, register: Register | None) -> ChannelMetadata:
    return ChannelMetadata(channels, register or Register())


def _factorise(names: list[str]) -> IntArray:
    """Each name's index among the sorted distinct names."""
    return np.unique(names, return_inverse=True)[1]
