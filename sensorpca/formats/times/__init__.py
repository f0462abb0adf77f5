"""Parses times to epoch milliseconds. Each module builds on those above it.

- `instants`: ISO 8601, epoch numbers, and conversion of local times to UTC.
- `date_formats`: other date and time formats, and inference of the day/month order.
- `parts`: one time from several cells, such as a date and a time of day.
- `slots`: rows that hold a whole day, with a column for each period of it.

Messages need only the first. `sensorpca.logs.parsing.times` applies all four to a table's columns.
"""

from sensorpca.formats.times.instants import AmbiguousTime, TimeParser, convert_epoch_time

__all__ = ["AmbiguousTime", "TimeParser", "convert_epoch_time"]
