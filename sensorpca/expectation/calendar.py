"""Maps times to calendar positions: the same local time on the same day type is comparable.

The day types are working day, Saturday and Sunday. With another weekend, its last day has the type
Sunday, and any others the type Saturday. A slot is an hour of a day type, and a quarter is a
quarter of a slot. Both are numbered from a working day's midnight. A calendar position is a quarter
plus the fraction of it that has elapsed.
"""

from datetime import datetime, timedelta
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple, get_args
from zoneinfo import ZoneInfo

import msgspec

from sensorpca.util.durations import MINUTE, SECOND

DAY_TYPE_COUNT = 3
FIRST_SATURDAY_SLOT = 24
FIRST_SUNDAY_SLOT = 48
SLOT_COUNT = 24 * DAY_TYPE_COUNT
QUARTER = 15 * MINUTE  # every zone's UTC offset is a multiple
QUARTERS_PER_DAY = 96
QUARTER_COUNT = QUARTERS_PER_DAY * DAY_TYPE_COUNT

DayName = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
Weekend = tuple[int, ...]  # days of the week in chronological order, with Monday as 0
DEFAULT_WEEKEND: Weekend = (5, 6)


class CalendarSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    weekend: Annotated[tuple[DayName, ...], msgspec.Meta(min_length=1, max_length=3)] | None = None

    @property
    def weekend_days(self) -> Weekend | None:
        """`weekend` as day numbers, in chronological order.

        >>> CalendarSettings(("mon", "sun")).weekend_days
        (6, 0)
        """
        if self.weekend is None:
            return None
        days = {get_args(DayName).index(name) for name in self.weekend}
        first_day = min(day for day in days if (day - 1) % 7 not in days)
        return tuple(sorted(days, key=lambda day: (day - first_day) % 7))


class Calendar(NamedTuple):
    timezone: str = "UTC"
    weekend: Weekend = DEFAULT_WEEKEND


class DayClock(msgspec.Struct):
    """The bounds of the current day. A time before or after them starts a new one."""

    start: int = 0
    end: int = 0

    def contains(self, time: int) -> bool:
        return self.start <= time < self.end

    def advance_to(self, time: int, timezone: str) -> bool:
        """Move to the day that contains `time`. Returns whether that is a new day."""
        if self.contains(time):
            return False
        self.start, self.end = get_day_bounds(time, timezone)
        return True


def get_slot(time: int, calendar: Calendar) -> int:
    return _look_up_quarter(time // QUARTER, calendar) // 4


def get_quarter(time: int, calendar: Calendar) -> int:
    return _look_up_quarter(time // QUARTER, calendar)


def get_calendar_position(time: int, calendar: Calendar) -> float:
    return _look_up_quarter(time // QUARTER, calendar) + time % QUARTER / QUARTER


def get_day_bounds(time: int, timezone: str) -> tuple[int, int]:
    """The start and the end of the local day that contains `time`."""
    local_time = datetime.fromtimestamp(time // SECOND, ZoneInfo(timezone))
    start = local_time.replace(hour=0, minute=0, second=0, fold=0)
    return SECOND * int(start.timestamp()), SECOND * int((start + timedelta(days=1)).timestamp())


def get_similar_slot(slot: int) -> int:
    """The same hour on the most similar other day type."""
    is_saturday = FIRST_SATURDAY_SLOT <= slot < FIRST_SUNDAY_SLOT
    return slot % 24 + (FIRST_SUNDAY_SLOT if is_saturday else FIRST_SATURDAY_SLOT)


def get_adjacent_slots(slot: int) -> tuple[int, int]:
    """The previous and the next hour, wrapping around within the day type."""
    first_slot = slot - slot % 24
    return first_slot + (slot - 1) % 24, first_slot + (slot + 1) % 24


@lru_cache(maxsize=4096)
def _look_up_quarter(epoch_quarter: int, calendar: Calendar) -> int:
    zone = ZoneInfo(calendar.timezone)
    local_time = datetime.fromtimestamp(epoch_quarter * QUARTER // SECOND, zone)
    weekday = local_time.weekday()
    day_type = (weekday in calendar.weekend) + (weekday == calendar.weekend[-1])
    return 4 * local_time.hour + local_time.minute // 15 + QUARTERS_PER_DAY * day_type
