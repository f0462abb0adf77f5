"""The parameters of a simulation, with its time zone and random number generators."""

import zlib
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral, Real
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]

MINUTE = 60_000
HOUR = 60 * MINUTE
DAY = 24 * HOUR

# Field name: (type, minimum, maximum).
_FIELD_RANGES: dict[str, tuple[type[Any], int, int]] = {
    "detectors": (Integral, 1, 1_000_000),
    "days": (Real, 0, 36_500),
    "seed": (Integral, 0, 2**64 - 1),
    "interval": (Integral, 1_000, DAY),
    "start": (Integral, 0, 100_000 * DAY),
    **dict.fromkeys(("dropouts", "faults", "incidents", "reroutings"), (Integral, 0, 100_000)),
    **dict.fromkeys(("lost", "late", "repeats"), (Real, 0, 1)),
    **dict.fromkeys(("phased", "fast", "per_vehicle"), (Real, 0, 1)),
    **dict.fromkeys(("jitter", "delay"), (Integral, 0, DAY)),
}


@dataclass(frozen=True)
class Scenario:
    """The size, calendar and injected episodes of a simulation.

    Equal scenarios give identical messages. Times and durations are in milliseconds.

    Parameters
    ----------
    detectors
        The number of detectors, one per lane.
    days
        The duration of the run. It may be fractional.
    seed
        Determines the network, the traffic and the injected episodes.
    interval
        The time between two readings of a detector, from 1 second to 1 day.
    start
        The start of the run, since the Unix epoch. It is floored to a multiple of `interval`.
    timezone
        The IANA time zone whose local time the demand follows.
    dropouts
        The number of periods without messages, alternately of one detector and of one junction.
    faults
        The number of detector faults. The seven causes are used in rotation.
    incidents
        The number of blockages of a main road.
    reroutings
        The number of permanent changes of the turning ratios. Requires at least 12 detectors.
    lost
        The fraction of messages that are never delivered.
    late
        The fraction of messages that are delayed by 2 seconds to 5 intervals.
    repeats
        The fraction of messages that are sent again, 2 seconds to 5 intervals later.
    phased
        The fraction of detectors whose periods are offset from the interval by a random phase.
    fast
        The fraction of detectors that send five readings per interval.
    per_vehicle
        The fraction of detectors that send one message per vehicle.
    jitter
        The maximum error of a timestamp, in either direction.
    delay
        The maximum of a uniformly distributed delay that is added to every message.
    stamp
        Whether a timestamp marks the `"start"` or the `"end"` of its period.
    cumulative
        Whether counts are running totals.

    Raises
    ------
    ValueError
        If a parameter has the wrong type or is out of range.

    Examples
    --------
    >>> from sensorpca_simulator import Scenario
    >>> scenario = Scenario(detectors=96, days=7, interval=60_000, faults=3)
    >>> scenario.interval_count
    10080
    >>> Scenario(late=1.5)
    Traceback (most recent call last):
    ValueError: late must be a number from 0 to 1, not 1.5
    """

    detectors: int = 48
    days: float = 14
    seed: int = 0
    interval: int = 5 * MINUTE
    start: int = 1_704_672_000_000  # Monday 2024-01-08T00:00Z
    timezone: str = "UTC"
    dropouts: int = 0
    faults: int = 0
    incidents: int = 0
    reroutings: int = 0
    lost: float = 0
    late: float = 0
    repeats: float = 0
    phased: float = 0
    fast: float = 0
    per_vehicle: float = 0
    jitter: int = 0
    delay: int = 0
    stamp: str = "start"
    cumulative: bool = False

    def __post_init__(self) -> None:
        for name, (number_type, minimum, maximum) in _FIELD_RANGES.items():
            value = getattr(self, name)
            has_valid_type = isinstance(value, number_type) and not isinstance(value, bool)
            if not (has_valid_type and minimum <= value <= maximum):
                type_name = "a whole number" if number_type is Integral else "a number"
                raise ValueError(
                    f"{name} must be {type_name} from {minimum} to {maximum}, not {value!r}"
                )
        if self.stamp not in ("start", "end"):
            raise ValueError(f"stamp must be start or end, not {self.stamp!r}")
        if self.interval_count < 1:
            raise ValueError(f"days must cover at least one interval, not {self.days!r}")
        if self.reroutings and self.detectors < 12:
            raise ValueError("reroutings need at least 12 detectors, to span two junctions")
        try:
            ZoneInfo(self.timezone)
        except KeyError, OSError, TypeError, ValueError:
            raise ValueError(
                f"timezone must be a name like Europe/Berlin, not {self.timezone!r}"
            ) from None
        object.__setattr__(self, "start", self.start - self.start % self.interval)

    @property
    def interval_count(self) -> int:
        return round(self.days * DAY / self.interval)

    @property
    def has_regular_reporting(self) -> bool:
        """Whether each detector sends one count per interval, timestamped with its start."""
        has_irregular_timing = any(
            (self.phased, self.fast, self.per_vehicle, self.jitter, self.delay)
        )
        return not (has_irregular_timing or self.cumulative or self.stamp == "end")

    def to_local_datetime(self, timestamp: float) -> datetime:
        return datetime.fromtimestamp(timestamp / 1000, ZoneInfo(self.timezone))

    def create_rng(self, stream_name: str, index: int = 0) -> np.random.Generator:
        """Create an independent random stream, so that no injection shifts another's draws.

        `stream_name` is part of the seed: changing it changes the simulator's output.
        """
        return np.random.default_rng([zlib.crc32(stream_name.encode()), index % 2**32, self.seed])
