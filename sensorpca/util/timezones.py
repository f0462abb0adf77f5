"""Time zone conversion for arrays, by the rules of `zoneinfo`.

Polars has its own compiled-in copy of the rules, which may be outdated, so it never converts zones.
"""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from sensorpca.util.arrays import IntArray
from sensorpca.util.durations import DAY, SECOND


def get_utc_offsets(times: IntArray, timezone: str) -> IntArray:
    """The UTC offset in milliseconds at each of `times`, which are epoch milliseconds in any order.

    >>> get_utc_offsets(np.array([1_799_046_000_000, 1_814_400_000_000]), "Europe/Berlin").tolist()
    [3600000, 7200000]
    """
    zone = ZoneInfo(timezone)
    days, day_indices = np.unique(times // DAY, return_inverse=True)
    start_offsets = _look_up_offsets(days * DAY, zone)
    # No zone has two transitions in one day, so equal offsets at both ends mean that it has none.
    has_transition = (start_offsets != _look_up_offsets((days + 1) * DAY - 1, zone))[day_indices]
    offsets: IntArray = start_offsets[day_indices]
    transition_times, time_indices = np.unique(times[has_transition], return_inverse=True)
    offsets[has_transition] = _look_up_offsets(transition_times, zone)[time_indices]
    return offsets


def convert_to_local(times: IntArray, timezone: str) -> IntArray:
    """Convert epoch milliseconds to milliseconds since 1970-01-01 00:00 on the local clock."""
    return times + get_utc_offsets(times, timezone)


def _look_up_offsets(times: IntArray, zone: ZoneInfo) -> IntArray:
    offsets = (datetime.fromtimestamp(time // SECOND, zone).utcoffset() for time in times.tolist())
    return np.array(
        [(offset or timedelta()) // timedelta(milliseconds=1) for offset in offsets], np.int64
    )
