"""Writes late readings into the stored channel values.

A value is recomputed from all readings of its interval, so two tables keep them: `readings` has the
on-time ones that a row does not imply (counter totals, and parts of an interval), and
`late_readings` the rest. The first reading for a channel and time counts, so applying a revision
twice changes nothing.
"""

from collections.abc import Collection
from itertools import groupby

import numpy as np

from sensorpca.pca.block import Block, reindex_columns
from sensorpca.store.codec import decode, encode
from sensorpca.store.database import Database
from sensorpca.store.records.history import History
from sensorpca.stream.aggregation.revisions import (
    LateReading,
    Revision,
    ValuesByChannel,
    select_values,
)
from sensorpca.stream.readings import Readings
from sensorpca.stream.results import Availability, Filled
from sensorpca.util.channels import split_channel

# A counter's difference needs the previous total, and its step the two gaps before that.
_COUNTER_LOOKBACK_INTERVALS = 3


class RevisionWriter:
    def __init__(self, database: Database, history: History) -> None:
        self._execute = database.execute
        self._history = history

    def apply_revision(self, area: str, revision: Revision) -> None:
        """Call after the rows of the revision's on-time readings have been stored."""
        if revision.on_time is not None:
            self._add_on_time_readings(area, revision, revision.on_time)
        if not revision.late or not (time_range := self._history.get_time_range(Filled, area)):
            return
        interval = revision.combiner.interval
        first_start, last_start = time_range
        late = sorted(revision.late, key=lambda reading: reading.time // interval)
        for index, readings in groupby(late, key=lambda reading: reading.time // interval):
            if (start := index * interval) < first_start:
                continue
            channels = self._add_late_readings(area, revision, start, list(readings), last_start)
            self._update_row(area, revision, start, channels)
            if start < last_start:
                self._update_row(
                    area, revision, start + interval, channels & revision.counter_channels
                )

    def _add_on_time_readings(self, area: str, revision: Revision, readings: Readings) -> None:
        interval = revision.combiner.interval
        start = readings.times.item(0) // interval * interval
        if self._history.add_readings(area, start, readings) and revision.counter_channels:
            # The total that a counter's first on-time reading follows may have come late.
            channels = revision.counter_channels.intersection(
                self._load_late_readings(area, start - interval)
            )
            self._update_row(area, revision, start, channels)

    def _add_late_readings(
        self, area: str, revision: Revision, start: int, readings: list[LateReading], now: int
    ) -> set[str]:
        """Store the readings of one interval that are not repeats, and return their channels."""
        names = {reading.channel for reading in readings}
        interval = revision.combiner.interval
        on_time_values: ValuesByChannel = {name: {} for name in names}
        # Snapping may have moved a reading across either boundary of the interval.
        for record in self._history.load_readings(area, start - interval, start + 2 * interval):
            for channel, values in select_values(record, names).items():
                on_time_values[channel] |= values
        late = self._load_late_readings(area, start)
        changed_channels = set()
        for time, channel, value, unsnapped_time in readings:
            is_duplicate = (
                time in on_time_values[channel] or unsnapped_time in on_time_values[channel]
            )
            if not is_duplicate and time not in late.get(channel, ()):
                late.setdefault(channel, {})[time] = value
                changed_channels.add(channel)
        if changed_channels:
            row = area, start, now, encode(late)
            self._execute("REPLACE INTO late_readings VALUES (?, ?, ?, ?)", row)
        return changed_channels

    def _load_late_readings(self, area: str, start: int) -> ValuesByChannel:
        query = "SELECT data FROM late_readings WHERE area = ? AND start = ?"
        row = self._execute(query, (area, start)).fetchone()
        return decode(row[0], ValuesByChannel) if row else {}

    def _load_values(
        self, area: str, revision: Revision, start: int, channels: Collection[str]
    ) -> tuple[ValuesByChannel, set[str]]:
        """Return the readings of the detectors of `channels`, under former and current ids.

        Also returns the current names of those with on-time readings in the interval at `start`.
        """

        def get_detector(channel: str) -> str:
            return split_channel(revision.get_current_name(channel))[0]

        interval = revision.combiner.interval
        detectors = set(map(get_detector, channels))
        first = start - interval * _COUNTER_LOOKBACK_INTERVALS * bool(revision.counter_channels)
        values: ValuesByChannel = {}
        on_time_channels = set()
        for record in self._history.load_readings(area, first, start + interval):
            names = {name for name in record.channels if get_detector(name) in detectors}
            for channel, by_time in select_values(record, names).items():
                values.setdefault(channel, {}).update(by_time)
                if any(start <= time < start + interval for time in by_time):
                    on_time_channels.add(revision.get_current_name(channel))
        for late_start in range(first, start + interval, interval):
            for channel, by_time in self._load_late_readings(area, late_start).items():
                if get_detector(channel) in detectors:
                    values.setdefault(channel, {}).update(by_time)
        return values, on_time_channels

    def _update_row(
        self, area: str, revision: Revision, start: int, channels: Collection[str]
    ) -> None:
        if not channels:
            return
        readings, on_time_channels = self._load_values(area, revision, start, channels)
        changed_channels = set(map(revision.get_current_name, channels))
        row = self._history.load_filled_row(area, start)
        reported = _get_reported_channels(row)
        # An on-time value stays if the monitor rejected it, or if its readings are not stored.
        protected = self._load_read_channels(area, start) - (reported & on_time_channels)
        values = {
            channel: value
            for channel, value in revision.combine_interval(start, readings).items()
            # A speed is weighted by its detector's counts.
            if (channel in changed_channels or split_channel(channel)[1] == "speed")
            and channel not in protected
        }
        if values:
            self._history.replace_filled_row(area, _replace_values(row, values, revision))

    def _load_read_channels(self, area: str, start: int) -> set[str]:
        """Return the channels that had a value when the interval at `start` closed."""
        return {
            record.channels[column]
            for record in self._history.iter_records(Availability, area, start, start + 1)
            for column in record.read[record.times == start].nonzero()[1].tolist()
        }


def _get_reported_channels(row: Filled) -> set[str]:
    is_reported = ~(row.estimated[0] | np.isnan(row.block.values[0]))
    return {row.block.channels[column] for column in np.flatnonzero(is_reported).tolist()}


def _replace_values(row: Filled, values: dict[str, float], revision: Revision) -> Filled:
    """Return `row` with those of `values` that pass screening, adding columns as needed."""
    channels = tuple(sorted({*row.block.channels, *values}))
    stored = row.block.select_channels(channels)
    estimated = reindex_columns(row.estimated.astype(float), row.block.channels, channels, 0) > 0
    revised = reindex_columns(np.array([list(values.values())]), tuple(values), channels)
    candidate = Block(row.block.times, channels, np.where(np.isnan(revised), stored, revised))
    is_accepted = ~(np.isnan(revised) | revision.find_rejected(candidate))
    block = Block(row.block.times, channels, np.where(is_accepted, revised, stored))
    return Filled(block, estimated & ~is_accepted)
