from typing import Annotated

import msgspec

from sensorpca.util.durations import WEEK, Duration


class MonitorSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    quarantine: bool = True
    accept_after: Duration = Duration(WEEK)
    lane_capacity: Annotated[float, msgspec.Meta(gt=0)] = 3000  # vehicles an hour
