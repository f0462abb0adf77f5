"""The schema of `payload`, which maps JSON fields to readings. See docs/payloads.md."""

import re
from typing import Any

import msgspec

from sensorpca.formats.measures import UNIT_FACTORS, Unit
from sensorpca.formats.times import TimeParser
from sensorpca.formats.times.instants import has_full_date
from sensorpca.stream.readings import TimestampPosition
from sensorpca.util.channels import is_valid_name
from sensorpca.util.errors import UserError

ARRIVAL_TIME = (
    "arrival"  # as the value of `time`: use the arrival time, not the payload's timestamp
)


class MeasureSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    unit: Unit | None = None
    suffix: str = ""  # appended to the detector name, where one id covers several lanes

    def __post_init__(self) -> None:
        if not re.search(r"[^\W_]", self.name) or not is_valid_name(self.name + self.suffix):
            raise ValueError(f"{self.name + self.suffix!r} cannot name a measure")
        if self.unit not in UNIT_FACTORS:
            raise ValueError(f"unit must be one of {', '.join(filter(None, UNIT_FACTORS))}")


class PayloadMapping(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Field paths such as `data.lanes.0.count`. Unset paths use the default field names."""

    records: str | None = None  # path of a nested list of messages
    time: str | None = None
    time_format: str | None = None  # as for strptime
    timezone: str | None = None
    detector: str | tuple[str, ...] | None = None  # several are joined by "_"
    measure: str | None = None
    value: str | None = None
    measures: dict[
        str, str | MeasureSpec
    ] = {}  # keyed by field path, or by the sender's measure name
    missing: tuple[float, ...] = ()
    stamp: TimestampPosition | None = None  # which end of its period a time marks
    cumulative: bool = False  # counts are running totals

    def __post_init__(self) -> None:
        paths = self.records, self.time, self.measure, self.value, *self.detector_paths
        if "" in (*paths, *self.measures):
            raise ValueError("a field path is empty; write one such as data.count")
        if len(self.get_selected_measures()) < len(self.measures):
            raise ValueError("measures has two keys that differ only in letter case")
        try:
            TimeParser(self.timezone or "UTC")
        except UserError as error:
            raise ValueError(f"timezone: {error}") from None
        if self.time_format is not None and not has_full_date(self.time_format):
            raise ValueError("time_format needs a whole date, as in '%d.%m.%Y %H:%M:%S'")

    @property
    def detector_paths(self) -> tuple[str, ...]:
        return (self.detector,) if isinstance(self.detector, str) else self.detector or ()

    def get_selected_measures(self) -> dict[str, MeasureSpec]:
        """Return the selected measures by lower-case source name. Empty selects all."""
        return {
            source.lower(): MeasureSpec(measure) if isinstance(measure, str) else measure
            for source, measure in self.measures.items()
        }


def get_field(node: Any, path: str) -> Any:
    """Return the field at `path`, ignoring case, or None. NGSI value wrappers are removed.

    >>> get_field({"Lanes": [{"@iot.id": {"type": "Number", "value": 7}}]}, "lanes.0.@iot.id")
    7
    """
    while path:
        segment, _, remainder = path.partition(".")
        if type(node) is list and segment.isdecimal() and int(segment) < len(node):
            node = node[int(segment)]
        elif type(node) is not dict:
            return None
        elif path in node:  # a key may itself contain dots
            node, remainder = node[path], ""
        elif segment in node:
            node = node[segment]
        else:
            node = next((node[key] for key in node if key.lower() == segment.lower()), None)
        path = remainder
    while type(node) is dict and ("value" in node or "@value" in node):
        node = node.get("value", node.get("@value"))
    return node
