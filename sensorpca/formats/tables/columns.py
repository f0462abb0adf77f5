"""Locates a table's header and assigns a role to each column, from a layout and sample rows."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from sensorpca.formats import headings as heading_rules
from sensorpca.formats.errors import (
    AuxiliaryTableError,
    LayoutError,
    NotALogError,
    NoTimeColumnError,
)
from sensorpca.formats.headings import MAX_KEY_COLUMNS, Row, find_column, normalize_heading
from sensorpca.formats.layouts import (
    NAME_SOURCES,
    ColumnReference,
    Layout,
    ValueColumnSpec,
    list_shipped_layouts,
    load_shipped_layout,
    to_column_tuple,
)
from sensorpca.formats.measures import KNOWN_MEASURES, UNIT_FACTORS
from sensorpca.formats.tables.header_detection import find_log_header
from sensorpca.formats.tables.time_columns import infer_time_columns
from sensorpca.formats.times.slots import are_daily_rows, find_slot_columns, sort_slot_indices
from sensorpca.util.channels import normalize_name, split_channel

_MIN_ROW_COUNTER_LENGTH = 3
# Above this ratio of other headings to measure headings, the others are a wide table's detectors.
_MAX_BARE_COLUMNS_PER_MEASURE = 3


class ValueColumn(msgspec.Struct, frozen=True):
    """A column of readings, and the channel that they belong to."""

    column_index: int
    detector: str  # or its suffix, if the row's cells supply the prefix
    measure: str
    divisor: float
    may_be_text: bool  # non-numeric cells may be labels instead of invalid readings
    missing_codes: tuple[float, ...] = ()  # missing-value codes


class ColumnRoles(msgspec.Struct, frozen=True):
    """The role of each column of a table. Column indices are zero-based."""

    layout: Layout  # the layout that matched, which may be an `otherwise` fallback
    headings: Row
    time_indices: tuple[int, ...]
    header_date: str  # the match of `layout.date_in_header`, or ""
    detector_indices: tuple[int, ...]
    measure_indices: tuple[int, ...]
    value_columns: tuple[ValueColumn, ...]
    flag_indices: tuple[int, ...]  # the columns of `layout.invalid_if`
    non_measure_indices: tuple[int, ...] = ()  # omitted because other columns are traffic measures

    @property
    def key_indices(self) -> tuple[int, ...]:
        return self.time_indices + self.detector_indices + self.measure_indices

    @property
    def physical_value_columns(self) -> tuple[ValueColumn, ...]:
        """`values` without the vehicle count that `layout.per_vehicle` appends."""
        return self.value_columns[:-1] if self.layout.per_vehicle else self.value_columns

    @property
    def unused_indices(self) -> list[int]:
        used = {
            *self.key_indices,
            *self.flag_indices,
            *(value.column_index for value in self.value_columns),
        }
        return [index for index in range(len(self.headings)) if index not in used]

    @property
    def has_end_timestamps(self) -> bool:
        """Whether an inferred time column has a heading such as "Interval End"."""
        return not self.layout.time and any(
            heading_rules.is_end_time_heading(self.headings[index]) for index in self.time_indices
        )

    @property
    def candidate_detector_indices(self) -> list[int]:
        """Indices of columns with a location id's heading, if no detector source is set."""
        layout = self.layout
        if self.detector_indices or layout.detector is not None or layout.detector_in_header:
            return []
        value_indices = (
            {value.column_index for value in self.value_columns} if layout.values else set()
        )
        location_flags = enumerate(
            map(heading_rules.is_location_id_heading, self.headings[:MAX_KEY_COLUMNS])
        )
        return [
            index
            for index, is_location in location_flags
            if is_location and index not in {*self.key_indices, *value_indices}
        ]

    def describe_roles(self) -> str:
        roles = {
            "time": self.time_indices,
            "detector": self.detector_indices,
            "measure": self.measure_indices,
        }
        roles["values"] = tuple(value.column_index for value in self.physical_value_columns)
        parts = ["date in the header"] if self.header_date else []
        parts += ["a row per vehicle"] if self.layout.per_vehicle else []
        headings = [
            heading.replace(self.header_date, "…" * bool(self.header_date))
            for heading in self.headings
        ]
        for role, indices in roles.items():
            names = ", ".join(repr(headings[index] or f"#{index + 1}") for index in indices[:4])
            parts += [f"{role} in {names}{', …' * (len(indices) > 4)}"] if names else []
        return "; ".join(parts)


def detect_table_structure(
    rows: Sequence[Row], layout: Layout, extra_titles: str = "", header_index: int | None = None
) -> tuple[int, ColumnRoles]:
    """Return the header's row index (-1 if there is none) and the column roles.

    `extra_titles` is the text of the workbook's other sheets. `header_index` overrides header
    detection. Falls back to `layout.otherwise`, and raises `NotALogError` if no layout matches.
    """
    try:
        if header_index is None and layout.header is False:
            return -1, _assign_column_roles([""] * max(map(len, rows)), rows, extra_titles, layout)
        index = find_log_header(rows, layout) if header_index is None else header_index
        titles = "\n".join([*map(" ".join, rows[: index + 1]), extra_titles])
        return index, _assign_column_roles(rows[index], rows[index + 1 :], titles, layout)
    except NotALogError:
        if layout.otherwise:
            with suppress(NotALogError):
                return detect_table_structure(rows, layout.otherwise, extra_titles, header_index)
        raise


def find_matching_format(rows: Sequence[Row], extra_titles: str) -> str | None:
    """Return the name of the first shipped layout that matches the headings in `rows`."""
    for name in list_shipped_layouts() if max(map(len, rows), default=0) <= MAX_KEY_COLUMNS else ():
        with suppress(LayoutError):
            layout = detect_table_structure(rows, load_shipped_layout(name), extra_titles)[1].layout
            if layout.values and (layout.time or layout.date_in_header):
                return name
    return None


def _assign_column_roles(
    headings: Row, rows: Sequence[Row], titles: str, layout: Layout
) -> ColumnRoles:
    """Assign each column's role from `layout`, or else from its heading and the sample `rows`."""
    time_indices = _resolve_column_indices(headings, layout.time, "time")
    header_date = _search_titles(titles, layout.date_in_header, "date")
    header_detector = _search_titles(titles, layout.detector_in_header, "detector")
    if layout.time == () and not header_date:
        raise NoTimeColumnError(
            "layout.time says that there is no time column, which only fit allows"
        )
    if not (time_indices or header_date):
        time_indices = infer_time_columns(headings, rows)

    measure_indices = _resolve_column_indices(headings, layout.measure, "measure")
    if not measure_indices and find_column(headings, ["_?value"]):
        measure_indices = find_column(headings, ["measure", "_field"])
    detector_indices = _resolve_column_indices(headings, layout.detector, "detector")
    if layout.detector is None and not header_detector:
        detector_indices = find_column(
            headings, heading_rules.DETECTOR_HEADINGS + ["site"] * bool(layout.slots)
        )

    flag_indices = _resolve_column_indices(headings, tuple(layout.invalid_if), "invalid_if")
    unassigned = [
        index
        for index in range(len(headings))
        if index not in time_indices + detector_indices + measure_indices + flag_indices
    ]
    is_long_format = bool(detector_indices or header_detector)
    non_measure_indices: tuple[int, ...] = ()
    if layout.values:
        values = [
            column
            for spec in layout.values
            for column in _select_value_columns(headings, unassigned, spec, is_long_format, layout)
        ]
    else:
        if layout.header is False:
            names = [f"x{index + 1}" for index in range(len(headings))]
        else:
            names = list(headings)
            unassigned = [
                index for index in unassigned if not heading_rules.is_label_heading(names[index])
            ]
            unassigned = [
                index
                for index in unassigned
                if not heading_rules.is_time_of_day_heading(names[index])
            ]
            if "_time" in names:  # InfluxDB numbers its series in the column `table`
                unassigned = [index for index in unassigned if names[index] != "table"]
        if unassigned[:1] == [0] and len(unassigned) > 1 and _has_row_counter(rows):
            del unassigned[0]
        slot_indices = find_slot_columns(headings, unassigned)
        if layout.slots and len(unassigned) != layout.slots:
            unassigned = slot_indices or unassigned
        elif slot_indices and not layout.slots and are_daily_rows(rows, time_indices, layout):
            cause = f"a row seems to be a day, divided among {len(slot_indices)} columns"
            raise LayoutError(cause, {"slots": len(slot_indices)})
        values = [
            _infer_value_column(index, names[index], is_long_format, layout)
            for index in (measure_indices and find_column(headings, ["_?value"])) or unassigned
        ]
        if not (layout.slots or measure_indices):
            values = _split_measure_suffixes(values)
            extra_headings = set(map(normalize_heading, layout.extra_values))
            non_measure_indices = tuple(
                index
                for index in _find_non_measures(values, headings)
                if normalize_heading(headings[index]) not in extra_headings
            )
            omitted = set(non_measure_indices)
            values = [value for value in values if value.column_index not in omitted]
    if not (values or layout.per_vehicle):
        raise NotALogError("no column of the header holds readings; check layout.values")
    if layout.slots:
        if len(values) != layout.slots:
            raise NotALogError(
                f"{len(values)} columns hold values, but layout.slots is {layout.slots}; "
                "say which they are with layout.values"
            )
        values = [
            values[index]
            for index in sort_slot_indices([headings[value.column_index] for value in values])
        ]
    if layout.per_vehicle:
        values = _add_vehicle_count(
            values, time_indices[0] if time_indices else 0, is_long_format, layout
        )
    if header_detector:
        values = [
            replace(value, detector=f"{header_detector}_{value.detector}".removesuffix("_"))
            for value in values
        ]
    return ColumnRoles(
        layout,
        headings,
        time_indices,
        header_date,
        detector_indices,
        measure_indices,
        tuple(values),
        flag_indices,
        non_measure_indices,
    )


def _split_measure_suffixes(values: list[ValueColumn]) -> list[ValueColumn]:
    """Read wide headings such as "A speed" and "B speed" as a detector and a measure."""
    parts = [("" if value.measure else value.detector).rpartition(" ") for value in values]
    suffix_counts = Counter(suffix.lower() for detector, _, suffix in parts if detector)
    return [
        replace(value, detector=detector, measure=suffix, may_be_text=False)
        if detector and suffix.lower() in KNOWN_MEASURES and suffix_counts[suffix.lower()] > 1
        else value
        for value, (detector, _, suffix) in zip(values, parts, strict=True)
    ]


def _find_non_measures(values: list[ValueColumn], headings: Row) -> tuple[int, ...]:
    """Return the indices of the other value columns, if some are known traffic measures."""
    names = {
        value.column_index: normalize_heading(value.measure or value.detector) for value in values
    }
    measures = {name for name in set(names.values()) if name in KNOWN_MEASURES}
    # A bare heading that merely contains a measure's word may be a detector's name.
    if not (measures or any(map(heading_rules.find_measure, {value.measure for value in values}))):
        return ()
    others = [
        value
        for value in values
        if names[value.column_index] not in measures
        and not heading_rules.find_measure(value.measure or headings[value.column_index])
    ]
    bare_count = sum(not value.measure for value in others)
    are_detectors = bare_count > _MAX_BARE_COLUMNS_PER_MEASURE * (len(values) - len(others))
    return tuple(value.column_index for value in others if value.measure or not are_detectors)


def _add_vehicle_count(
    values: list[ValueColumn], time_index: int, is_long_format: bool, layout: Layout
) -> list[ValueColumn]:
    """Append a constant count of 1. It has no cells, so it uses the time column's index."""
    detector = (
        "" if is_long_format or any(map(layout.get_name_pattern, NAME_SOURCES)) else "vehicles"
    )
    values = [
        value if value.measure else replace(value, detector=detector, measure=value.detector)
        for value in values
    ]
    if any(value.measure.lower() == "count" for value in values):
        raise LayoutError("layout.per_vehicle counts rows, but the table has a count column")
    return [*values, ValueColumn(time_index, detector, "count", 1.0, False)]


def _has_row_counter(rows: Sequence[Row]) -> bool:
    """Whether the first column holds consecutive integers."""
    first_cells = [row[0] for row in rows if any(row)]
    if len(first_cells) < _MIN_ROW_COUNTER_LENGTH or not re.fullmatch(r"\d{1,18}", first_cells[0]):
        return False
    return first_cells == [str(int(first_cells[0]) + offset) for offset in range(len(first_cells))]


def _search_titles(titles: str, pattern: str | None, role: str) -> str:
    """Return group 1 of `pattern` in `titles`, or "" if `pattern` is None."""
    match = re.search(pattern or "()", titles, re.IGNORECASE)
    if not match:
        raise NotALogError(f"no {role} in or above the header matches layout.{role}_in_header")
    return match[1] or ""


def _infer_value_column(
    index: int, heading: str, is_long_format: bool, layout: Layout
) -> ValueColumn:
    has_source_prefix = any(map(layout.get_name_pattern, NAME_SOURCES))
    if layout.slots:  # the heading gives only the time of day
        return ValueColumn(
            index, "" if is_long_format or has_source_prefix else "value", "", 1.0, False
        )
    detector, measure = split_channel(heading)
    if heading == "_value":  # InfluxDB's spelling
        detector = heading = "value"
    if is_long_format or (
        has_source_prefix and not measure and heading_rules.is_measure_heading(heading)
    ):
        detector, measure = "", heading
    return ValueColumn(index, detector, measure, 1.0, measure.lower() not in KNOWN_MEASURES)


def _select_value_columns(
    headings: Row,
    unassigned: list[int],
    spec: ValueColumnSpec,
    is_long_format: bool,
    layout: Layout,
) -> list[ValueColumn]:
    """Return the columns that `spec`, an entry of `layout.values`, selects."""
    names_by_index: dict[int, str | None] = dict.fromkeys(
        _resolve_column_indices(headings, spec.column, "values")
    )
    for index in unassigned if spec.pattern else ():
        if match := re.fullmatch(
            spec.pattern or "", normalize_name(headings[index]), re.IGNORECASE
        ):
            names_by_index[index] = match[1] if match.lastindex else None
    divide_by = spec.divide_by / UNIT_FACTORS[spec.unit]
    columns = []
    for index, name in names_by_index.items():
        inferred = _infer_value_column(
            index, name or headings[index] or f"x{index + 1}", is_long_format, layout
        )
        detector = inferred.detector
        measure = spec.measure or inferred.measure
        if spec.measure:
            detector = name or (detector and (detector if layout.slots else headings[index]))
            detector = detector or inferred.detector
        detector = spec.detector or detector
        columns.append(ValueColumn(index, detector, measure, divide_by, False, spec.missing))
    return columns


def _resolve_column_indices(
    headings: Row, columns: ColumnReference | tuple[ColumnReference, ...] | None, key: str
) -> tuple[int, ...]:
    """Resolve the headings or one-based numbers in the layout's `key` to zero-based indices."""
    indices: list[int] = []
    for column in to_column_tuple(columns):
        if isinstance(column, str):
            matches = find_column(headings, [re.escape(normalize_heading(column))])
        else:
            matches = (column - 1,) if 1 <= column <= len(headings) else ()
        if not matches:
            heading_list = ", ".join(map(repr, headings[:8]))[:200]
            error_type = AuxiliaryTableError if key == "time" else NotALogError
            raise error_type(
                f"layout.{key} needs the column {column!r}, but the header has {heading_list}"
            )
        indices += matches
    return tuple(indices)
