"""Lazily loaded views of a store: one area over one period.

Times are epoch milliseconds, durations are milliseconds, and a period is [start, end).
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from sensorpca.analysis.detector_health.repairs import DetectorHealth, build_repair_list
from sensorpca.expectation.hours import get_hour_length
from sensorpca.monitor.incidents import Event
from sensorpca.pca.basis import Basis, get_virtual_names
from sensorpca.pca.block import Block, Channels, concatenate_blocks
from sensorpca.store.acks import apply_acks
from sensorpca.store.database import Database
from sensorpca.store.health import FeedStatus, get_wall_time, load_feed_statuses
from sensorpca.store.planned import load_plan
from sensorpca.store.records.history import History, TimedTable
from sensorpca.store.register import load_register
from sensorpca.stream.records import Record, build_event_record
from sensorpca.stream.results import FIGURES
from sensorpca.util.arrays import FloatArray
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import DAY
from sensorpca.util.errors import UserError
from sensorpca.util.planned_work import WorkPlan, select_active_work
from sensorpca.util.register import Register
from sensorpca.views.data.clock import DisplayClock
from sensorpca.views.data.incidents import IncidentView, sort_by_priority

_HOURLY_ROW_COUNT = 4
OBSERVED, ESTIMATE, DEVIATION, IMPOSSIBLE = range(_HOURLY_ROW_COUNT)  # rows of an hourly record
_MAX_CACHE_BYTES = 256 << 20
_MAX_CACHE_ENTRIES = 4096


class _CacheEntry(NamedTuple):
    version: object
    value: Any

    @property
    def byte_count(self) -> int:
        """Only blocks count towards the size limit."""
        return self.value.values.nbytes if isinstance(self.value, Block) else 0


class VersionedCache:
    """An LRU cache shared by snapshots, so that a page refresh decodes only the current day."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _CacheEntry] = OrderedDict()
        self._byte_count = 0

    def get_or_load[T](self, key: Hashable, version: object, load: Callable[[], T]) -> T:
        """Call `load` only if `key` is absent or was cached with a different `version`."""
        if key in self._entries and self._entries[key].version != version:
            self._byte_count -= self._entries.pop(key).byte_count
        if key not in self._entries:
            self._entries[key] = _CacheEntry(version, load())
            self._byte_count += self._entries[key].byte_count
        self._entries.move_to_end(key)
        value: T = self._entries[key].value
        while self._byte_count > _MAX_CACHE_BYTES or len(self._entries) > _MAX_CACHE_ENTRIES:
            _, evicted = self._entries.popitem(last=False)
            self._byte_count -= evicted.byte_count
        return value


@dataclass
class StoreSnapshot:
    """A read-only snapshot of a store, taken at the wall-clock time `now`."""

    database: Database
    cache: VersionedCache = field(default_factory=VersionedCache)

    def __post_init__(self) -> None:
        if (summary := self.database.get("summary")) is None:
            raise UserError("there is nothing to show yet")
        self.now = get_wall_time()
        self.area_summaries: dict[str, Record] = summary["areas"]
        self.history = History(self.database)
        self.feeds = load_feed_statuses(self.database)
        self.owner: str = self.database.get("owner")
        self.is_monitored = self.owner != "fit"

    @cached_property
    def events(self) -> dict[str, dict[str, list[Event]]]:
        """All stored events, keyed by area name and then by published incident id."""
        events: dict[str, dict[str, list[Event]]] = {name: {} for name in self.area_summaries}
        for area, event in self.history.iter_events():
            events.setdefault(area, {}).setdefault(f"{area}-{event.incident}", []).append(event)
        return events

    def create_area_view(
        self, name: str | None, days: float | None, until: str | None = None
    ) -> AreaView:
        """Select the last `days` before `until` of the area `name`.

        None selects the first area, the whole history and the latest interval, respectively.
        """
        name = name or next(iter(self.area_summaries))
        if name not in self.area_summaries:
            raise UserError(f"there is no area {name!r}, only {', '.join(self.area_summaries)}")
        if days is not None and not 0 < days < np.inf:
            raise UserError(f"days is {days}, but must be a number above zero")
        clock = self._clocks[name]
        cutoff_time = clock.history_end
        as_of = clock.parse_time(until) if until else None
        if name in self.feeds and self.feeds[name].is_live:
            # No interval closes during an outage, so use the time of the daemon's health record.
            cutoff_time = max(cutoff_time, self.database.get("health")["time"])
        if as_of is not None:
            earliest_time = min(area_clock.history_start for area_clock in self._clocks.values())
            if as_of <= earliest_time:
                raise UserError(f"nothing is stored before {clock.format_time(earliest_time)}")
            if as_of < cutoff_time:
                cutoff_time = as_of
            else:
                as_of = None
        end = min(cutoff_time, clock.history_end)
        start = clock.history_start if days is None else round(end - max(days * DAY, clock.step))
        start = min(max(start, clock.history_start), end)
        return AreaView(self, name, clock, start, end, cutoff_time, as_of)

    @cached_property
    def _clocks(self) -> dict[str, DisplayClock]:
        timezone = self.database.get("timezone", "UTC")
        has_row_numbers = bool(self.database.get("row_numbers"))
        clocks = {}
        for name in self.area_summaries:
            start, latest_times = self.history.load_extent(name) or (self.now, np.array([self.now]))
            step = int(np.diff(latest_times).min()) if len(latest_times) > 1 else 1
            end = int(latest_times[-1]) + step
            clocks[name] = DisplayClock(timezone, step, start, end, has_row_numbers)
        return clocks


@dataclass
class AreaView:
    """The stored data of one area in [start, end), as it was known at `cutoff_time`."""

    store: StoreSnapshot
    name: str
    clock: DisplayClock
    start: int
    end: int
    cutoff_time: int  # later data is excluded
    as_of: int | None  # `cutoff_time` in a historical view; None in a view of the latest state

    def with_period(self, start: int, end: int) -> AreaView:
        """Return a view of another period, clipped to the history and to `cutoff_time`."""
        return replace(
            self, start=max(start, self.clock.history_start), end=min(end, self.cutoff_time)
        )

    @property
    def feed(self) -> FeedStatus | None:
        return self.store.feeds.get(self.name) if self.as_of is None else None

    @property
    def silence_duration(self) -> int:
        """The time since the last reading if the next one is overdue, otherwise 0."""
        if not (self.feed and self.feed.last_arrival_time):
            return 0
        elapsed: int = self.store.database.get("health")["time"] - self.feed.last_arrival_time
        return elapsed if elapsed > self.feed.max_gap else 0

    @property
    def summary(self) -> Record:
        return self.store.area_summaries[self.name]

    @property
    def hour_duration(self) -> int:
        """The duration of an hourly record: the whole number of intervals nearest to an hour."""
        return get_hour_length(self.clock.step)

    @cached_property
    def register(self) -> Register:
        return load_register(self.store.database, self.name)

    @cached_property
    def planned_work(self) -> WorkPlan:
        """The planned work that overlaps the period."""
        return select_active_work(load_plan(self.store.database, self.name), self.start, self.end)

    def get_detector_name(self, channel: str) -> str | None:
        """Return the register's display name for the detector of `channel`, such as a street."""
        return self.register.get_name(split_channel(channel)[0])

    def format_channel_label(self, channel: str) -> str:
        return f"{name} ({channel})" if (name := self.get_detector_name(channel)) else channel

    def get_group(self, channel: str) -> str | None:
        return self.register.get_group(split_channel(channel)[0])

    @cached_property
    def basis(self) -> Basis | None:
        if self.as_of is not None and self.store.is_monitored:
            return self.store.history.find_basis_at(self.name, self.as_of - 1)
        return self.store.history.load_latest_basis(self.name)

    @cached_property
    def results(self) -> Block:
        """One row per interval. The columns are the statistics, then the virtual detectors."""

        def read_day(day_start: int) -> list[Block]:
            return [
                Block(
                    record.times,
                    (*FIGURES, *get_virtual_names(record.virtual.shape[1])),
                    np.hstack([record.figures, record.virtual], dtype=np.float32),
                )
                for record in self.store.history.load_day_results(self.name, day_start)
            ]

        day_blocks = self._load_days("results", read_day, self.start)
        return _select_period(day_blocks, self.start, self.end, inner_shape=())

    @cached_property
    def hourly(self) -> Block:
        """The hourly records of all channels; see `load_hourly`."""
        return self.load_hourly(None)

    def load_hourly(self, channels: Channels | None) -> Block:
        """Load the hourly records of `channels`, or of all channels if it is None.

        The values have shape (hour_count, 4, channel_count); index axis 1 with OBSERVED, ESTIMATE,
        DEVIATION or IMPOSSIBLE. A few channels over months take far less memory than `hourly`.
        """

        def read_day(day_start: int) -> list[Block]:
            return [
                Block(np.array([record.start]), record.channels, _pad_hourly_rows(record.values))
                for record in self.store.history.load_day_hourly(self.name, day_start)
            ]

        start = self.start - self.start % self.hour_duration
        day_blocks = self._load_days("hourly", read_day, start)
        if channels is not None:
            day_blocks = [
                Block(block.times, channels, block.select_channels(channels))
                for block in day_blocks
            ]
        # Exclude an hour that was incomplete at `cutoff_time`.
        end = min(self.end, self.cutoff_time - self.hour_duration + 1)
        return _select_period(day_blocks, start, end, inner_shape=(_HOURLY_ROW_COUNT,))

    @cached_property
    def channels(self) -> Channels:
        return self.hourly.channels or (self.basis.channels if self.basis else ())

    @cached_property
    def missing_channels(self) -> set[str]:
        """The channels without a reading in the last complete hour; all during an outage."""
        hourly = self.hourly
        if self.silence_duration or (
            len(hourly) and hourly.times[-1] <= self.end - 2 * self.hour_duration
        ):
            return set(self.channels)
        if not len(hourly):
            return set() if self.as_of is None else set(self.channels)
        return set(compress(hourly.channels, np.isnan(get_raw_readings(hourly.values[-1:])[0])))

    @cached_property
    def incidents(self) -> dict[str, IncidentView]:
        """The incidents that are open or closed within the period, by id, in priority order."""
        candidates = filter(None, map(self.find_incident, self.store.events[self.name]))
        selected = (
            incident
            for incident in candidates
            if incident.is_open
            or (incident.since < self.cutoff_time and incident.last_event.time >= self.start)
        )
        return {incident.id: incident for incident in sort_by_priority(selected)}

    def find_incident(self, incident_id: str) -> IncidentView | None:
        """Return a stored incident of any period, with its events up to `as_of`."""
        events = self.store.events[self.name].get(incident_id, [])
        if self.as_of is not None:
            events = [event for event in events if event.time <= self.as_of]
        if not events:
            return None
        ack = None
        # An acknowledgement has no creation time, so a historical view cannot apply it.
        if self.as_of is None and events[-1].state != "closed":
            record = build_event_record(self.name, events[-1], self.clock.timezone)
            acks = self.store.database.get("acks", {})
            ack = apply_acks(record, acks, self.store.now).get("acknowledged")
        return IncidentView(incident_id, events, self.cutoff_time, ack)

    @cached_property
    def detector_health(self) -> list[DetectorHealth]:
        """The repair list. It is slow to compute, so it is cached until an input changes."""
        store = self.store
        if not store.is_monitored:
            return []
        now = store.now if self.as_of is None else None
        active_acks = [
            ack for ack in store.database.get("acks", {}).values() if now and now < ack["until"]
        ]
        event_count = sum(map(len, store.events[self.name].values()))
        return store.cache.get_or_load(
            key=("health", self.name, self.end - self.start, self.as_of),
            version=(self.end, event_count, active_acks, self.register),
            load=lambda: build_repair_list(
                store.database, self.name, self.start, self.end, self.clock.step, now
            ),
        )

    def get_result_column(self, name: str) -> FloatArray:
        return self.results.select_channels((name,))[:, 0]

    def _load_days(
        self, table: TimedTable, read_day: Callable[[int], list[Block]], start: int
    ) -> list[Block]:
        """Return one cached block for each day of `table` that overlaps [start, self.end)."""

        def load_day(day_start: int, record_count: int) -> Block:
            return self.store.cache.get_or_load(
                key=(table, self.name, day_start),
                version=(record_count, hash(self.register)),  # a new register may rename channels
                load=lambda: concatenate_day_blocks(read_day(day_start)),
            )

        days = self.store.history.count_records_by_day(self.name, table, start, self.end)
        return [load_day(day_start, record_count) for day_start, record_count in days]


def get_raw_readings(hourly_values: FloatArray) -> FloatArray:
    """Return the observed value, or the impossible one where there is none.

    Maps shape (hour_count, 4, channel_count) to (hour_count, channel_count).
    """
    observed = hourly_values[:, OBSERVED]
    return np.where(np.isnan(observed), hourly_values[:, IMPOSSIBLE], observed)


def concatenate_day_blocks(blocks: list[Block]) -> Block:
    """Concatenate in time over the union of the channels, with the last block's channels first."""
    channel_lists = dict.fromkeys(block.channels for block in blocks[::-1])
    return concatenate_blocks(
        blocks, tuple(dict.fromkeys(name for names in channel_lists for name in names))
    )


def _pad_hourly_rows(values: FloatArray) -> FloatArray:
    """Pad with NaN to shape (1, 4, channel_count): store formats 1 and 2 lack IMPOSSIBLE."""
    padded = np.full((1, _HOURLY_ROW_COUNT, values.shape[1]), np.nan, values.dtype)
    padded[0, : len(values)] = values
    return padded


def _select_period(
    blocks: list[Block], start: int, end: int, inner_shape: tuple[int, ...]
) -> Block:
    """`inner_shape` gives the axes between time and channel, for the empty result."""
    if not blocks:
        return Block(np.zeros(0, dtype=np.int64), (), np.zeros((0, *inner_shape, 0)))
    combined = concatenate_day_blocks(blocks)
    return combined[slice(*combined.times.searchsorted([start, end]))]
