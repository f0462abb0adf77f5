"""Detector metadata: names, groups, locations and former ids."""

from functools import cached_property, lru_cache

import msgspec

from sensorpca.util.channels import extract_group, split_channel

KM_PER_DEGREE = 111.2  # of latitude
REGISTER_COLUMNS = ("detector", "name", "group", "latitude", "longitude", "was")


class Detector(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row of the register."""

    id: str
    name: str | None = None
    group: str | None = None
    place: tuple[float, float] | None = None  # latitude and longitude, in degrees
    was: str | None = None  # its former id


class Register(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True, dict=True):
    """Looks up detector metadata. An unlisted detector gets the defaults.

    >>> register = Register((Detector("A1", "Mill Lane", "Mill", was="X9"),), pattern="^.")
    >>> register.format_label("A1"), register.get_group("A1")
    ('Mill Lane (A1)', 'Mill')
    >>> register.format_label("B1"), register.get_group("B1")
    ('B1', 'B')
    >>> register.resolve_channel("X9.count")
    'A1.count'
    """

    detectors: tuple[Detector, ...] = ()
    pattern: str | None = None  # extracts the group from the id, if the row has no group
    source: str | None = None  # the file path, as given in the config
    columns: tuple[tuple[str, str], ...] = ()  # the items of `detectors.register_columns`

    def get_name(self, detector: str) -> str | None:
        return self._get_row(detector).name

    def format_label(self, detector: str) -> str:
        """Return the display label. It includes the id, since names need not be unique."""
        return f"{name} ({detector})" if (name := self.get_name(detector)) else detector

    def get_group(self, detector: str) -> str | None:
        return self._get_row(detector).group or extract_group(detector, self.pattern)

    def get_location(self, detector: str) -> tuple[float, float] | None:
        """Return (latitude, longitude) in degrees, if known."""
        return self._get_row(detector).place

    def resolve_channel(self, channel: str) -> str:
        """Return the name of `channel` under its detector's current id."""
        detector, _ = split_channel(channel)
        return self.renames.get(detector, detector) + channel.removeprefix(detector)

    def resolve_channels(self, channels: tuple[str, ...]) -> tuple[str, ...]:
        """Apply `resolve_channel` to the sorted `channels`. The result is sorted and unique."""
        return _resolve_channels(channels, self) if self.renames else channels

    @cached_property
    def has_groups(self) -> bool:
        return bool(self.pattern) or any(row.group for row in self.detectors)

    @cached_property
    def renames(self) -> dict[str, str]:
        """Current ids by former id."""
        return {row.was: row.id for row in self.detectors if row.was}

    @cached_property
    def _rows_by_id(self) -> dict[str, Detector]:
        return {row.id: row for row in self.detectors}

    def _get_row(self, detector: str) -> Detector:
        return self._rows_by_id.get(detector) or Detector(detector)


@lru_cache(maxsize=32)
def _resolve_channels(channels: tuple[str, ...], register: Register) -> tuple[str, ...]:
    return tuple(sorted(set(map(register.resolve_channel, channels))))
