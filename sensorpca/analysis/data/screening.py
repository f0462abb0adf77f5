"""The monitor's screening for impossible values, applied to a table."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from sensorpca.monitor.channel_metadata import get_channel_metadata
from sensorpca.monitor.screening.impossible_values import find_impossible_values
from sensorpca.monitor.screening.spikes import SpikeFilter
from sensorpca.monitor.settings import MonitorSettings
from sensorpca.pca.block import Channels
from sensorpca.stream.readings import MAX_MAGNITUDE
from sensorpca.util.arrays import BoolArray, FloatArray
from sensorpca.util.text import format_list


def find_impossible_cells(
    rows: FloatArray,
    channels: Channels,
    interval: int | None,
    settings: MonitorSettings | None,
    spike_filter: SpikeFilter | None = None,
) -> BoolArray:
    """Return the mask of cells that a replay would drop immediately, shape (rows, channels).

    Without `settings`, or with quarantine off, only values beyond `MAX_MAGNITUDE` are marked.
    `interval` is in milliseconds; if it is None, counts have no upper limit. Pass the same
    `spike_filter` for all blocks of one table.
    """
    mask: BoolArray = np.abs(rows) > MAX_MAGNITUDE
    if settings is None or not settings.quarantine:
        return mask
    metadata = get_channel_metadata(channels, None)
    values = np.ascontiguousarray(rows)
    spike_filter = spike_filter or SpikeFilter()
    spike_filter.reindex_channels(channels)
    # Mark error codes only: other large values may be valid if the columns have different units.
    mask |= spike_filter.find_spikes(values, max_ratio=math.inf)
    mask |= find_impossible_values(
        values, metadata, None, interval or math.inf, settings.lane_capacity
    )
    return mask


def create_channel_counter(channels: Channels, counts: list[int]) -> Counter[str]:
    """Return the non-zero `counts` by channel."""
    return +Counter(dict(zip(channels, counts, strict=True)))


def format_impossible_warnings(counts: Mapping[str, int]) -> list[str]:
    """Return one warning that lists the channels by descending count, or none if all are zero."""
    if not (total := sum(counts.values())):
        return []
    names = format_list(f"{name} ({count:,})" for name, count in Counter(counts).most_common())
    return [f"Left out {total:,} impossible reading{'s' * (total > 1)}: {names}."]
