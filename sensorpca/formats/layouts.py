"""The schema of `layout`, which describes a log's table. docs/logs.md documents each key."""

import re
from datetime import date
from functools import cache
from importlib import resources
from typing import Annotated, Literal

import msgspec

from sensorpca.formats.mappings import PayloadMapping
from sensorpca.formats.measures import Unit
from sensorpca.formats.times.instants import has_full_date
from sensorpca.stream.readings import DetectorSettings, TimestampPosition
from sensorpca.util.errors import UserError

# A column is given by its heading, in any letter case, or by its one-based number.
ColumnReference = str | int
# The unit of a numeric time of day. An integer is the unit's length in seconds.
ClockUnit = (
    Literal["auto", "hours", "minutes", "seconds", "hhmm"] | Annotated[int, msgspec.Meta(ge=1)]
)

NAME_SOURCES = ("folder", "file", "sheet")  # their names can prefix detector names

_VEHICLE_PERIOD_MINUTES = 5
_SHIPPED_DIRECTORY = resources.files("sensorpca.formats") / "shipped"


class ValueColumnSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Columns that hold readings."""

    column: ColumnReference | None = None
    pattern: str | None = None  # matches whole headings; group 1 names the detector
    measure: str | None = None  # default: inferred from the heading
    divide_by: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    unit: Unit | None = None
    missing: tuple[float, ...] = ()  # in addition to `Layout.missing`
    detector: str | None = None  # overrides the name in the heading

    def __post_init__(self) -> None:
        if (self.column is None) == (self.pattern is None):
            raise ValueError("give either column or pattern")
        _check_pattern("pattern", self.pattern, min_group_count=0)


class Layout(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The structure of a log's tables. Unset fields are inferred from the file."""

    timezone: str | None = None
    detectors: DetectorSettings = DetectorSettings()

    capture: bool = False  # written by mosquitto_sub
    sheet: str | None = None  # default: every sheet that matches
    encoding: str | None = None
    separator: Annotated[str, msgspec.Meta(pattern=r"\A[\t -~]\Z")] | None = None
    quoted: bool = True
    decimal: Literal["point", "comma"] | None = None
    day_first: bool | None = None
    stamp: TimestampPosition | None = None  # which end of its period a time marks
    cumulative: bool = False  # counts are running totals

    time: ColumnReference | tuple[ColumnReference, ...] | None = (
        None  # one column, or the parts in order
    )
    detector: ColumnReference | tuple[ColumnReference, ...] | None = (
        None  # several are joined by "_"
    )
    detector_pattern: str | None = None  # group 1 is the part of the name to keep
    measure: ColumnReference | None = None
    values: tuple[ValueColumnSpec, ...] = ()
    extra_values: tuple[str, ...] = ()  # headings to keep although they are no traffic measures
    missing: tuple[float, ...] = ()  # codes that stand for a failed measurement
    invalid_if: dict[str, tuple[float | str, ...]] = {}  # heading -> values that invalidate the row

    origin: date | None = None  # times are seconds since midnight of this date
    round_down_minutes: Annotated[int, msgspec.Meta(ge=1, le=60)] | None = None
    detector_in_header: str | None = None  # group 1 is the detector of every row
    slots: Annotated[int, msgspec.Meta(ge=1, le=1440)] | None = None  # value columns in a daily row
    date_in_header: str | None = None  # group 1 is the day of every row
    gaps_unmarked: bool = False  # daily rows omit empty slots instead of leaving blank cells

    header: bool | None = None  # whether the table has one
    transposed: bool = False  # a table with no time column has a row for each variable

    otherwise: Layout | None = None  # fallback for files whose header does not match

    time_format: str | None = None  # for strptime, of the time columns joined by spaces
    clock: ClockUnit | None = None  # the last time column is a time of day, outside `time_format`
    # Group 1 of each pattern prefixes the name of every detector in the table.
    detector_in_folder_name: str | None = None
    detector_in_file_name: str | None = None
    detector_in_sheet_name: str | None = None
    duplicates: Literal["check", "first", "sum"] = "check"  # readings of one channel and time
    per_vehicle: bool | None = None  # each row is one vehicle; None rejects logs that appear to be
    payload: PayloadMapping | None = None  # the fields of a JSON log

    def __post_init__(self) -> None:
        _check_pattern("detector_pattern", self.detector_pattern, min_group_count=1)
        _check_pattern("date_in_header", self.date_in_header, min_group_count=1)
        _check_pattern("detector_in_header", self.detector_in_header, min_group_count=1)
        for source in NAME_SOURCES:
            _check_pattern(
                f"detector_in_{source}_name", self.get_name_pattern(source), min_group_count=1
            )
        if self.time_format and not (self.time or self.date_in_header):
            raise ValueError("time_format needs time, the columns that it describes")
        if self.time_format and not has_full_date(self.time_format):
            raise ValueError("time_format must give year, month and day once, as in %y%m%d %H")
        if self.per_vehicle and (self.slots or self.cumulative or self.stamp == "end"):
            raise ValueError("per_vehicle cannot be combined with slots, cumulative or stamp: end")
        if self.gaps_unmarked and not self.slots:
            raise ValueError("gaps_unmarked needs slots")
        if self.date_in_header and not (self.slots or self.time):
            raise ValueError("date_in_header needs slots, or a time column with the time of day")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding {self.encoding!r} is not known; try cp1252") from None

    @property
    def rounding_minutes(self) -> int | None:
        """The period to which times are rounded down, if any."""
        return self.round_down_minutes or (_VEHICLE_PERIOD_MINUTES if self.per_vehicle else None)

    def get_name_pattern(self, source: str) -> str | None:
        """Return `detector_in_<source>_name`, where `source` is one of `NAME_SOURCES`."""
        pattern: str | None = getattr(self, f"detector_in_{source}_name")
        return pattern


def to_column_tuple(
    columns: ColumnReference | tuple[ColumnReference, ...] | None,
) -> tuple[ColumnReference, ...]:
    return () if columns is None else columns if isinstance(columns, tuple) else (columns,)


def _check_pattern(key: str, pattern: str | None, min_group_count: int) -> None:
    try:
        if pattern is not None and re.compile(pattern).groups < min_group_count:
            raise ValueError(f"{key} needs a bracket around the part to keep")
    except re.error as error:
        raise ValueError(f"{key} is not a regular expression: {error}") from None


def list_shipped_layouts() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _SHIPPED_DIRECTORY.iterdir())


@cache
def load_shipped_layout(name: str) -> Layout:
    if name.lower() not in list_shipped_layouts():
        raise UserError(
            f"there is no format {name!r}; choose from {', '.join(list_shipped_layouts())}"
        )
    return msgspec.yaml.decode(
        (_SHIPPED_DIRECTORY / f"{name.lower()}.yaml").read_bytes(), type=Layout
    )
