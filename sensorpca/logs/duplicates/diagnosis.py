"""Diagnoses conflicts: finds the columns or file name parts that distinguish the readings.

The log is read again, and the complete rows of a short time span with conflicts are retained. A key
is found by backward elimination: a column is retained only if the rows are not distinct without it.
The cells of a key column recur at every time, unlike those of a value column.
"""

import re
from collections import Counter
from itertools import combinations
from operator import itemgetter

import numpy as np
import polars as pl

from sensorpca.formats.errors import LayoutKeys
from sensorpca.formats.headings import (
    find_measure,
    is_label_heading,
    is_location_heading,
    is_measure_heading,
    is_vehicle_class_heading,
)
from sensorpca.formats.layouts import NAME_SOURCES, ColumnReference, Layout
from sensorpca.formats.measures import KNOWN_MEASURES
from sensorpca.formats.tables.columns import ColumnRoles
from sensorpca.formats.tables.time_columns import get_column_reference
from sensorpca.formats.times.parts import describe_clock_unit, infer_clock_unit
from sensorpca.logs.duplicates.conflicts import Conflicts
from sensorpca.logs.read_report import Batch, ReadReport
from sensorpca.stream.readings import MAX_JITTER
from sensorpca.util.durations import DAY, HOUR
from sensorpca.util.timezones import convert_to_local

_MAX_READING_COUNT = 300_000
_MAX_CHANNEL_COUNT = 200
_MAX_COLUMN_COUNT = 60
_TOLERANCE = 0.02  # the share of rows that a key may fail to distinguish
_MAX_CLASS_COUNT = 40
_VEHICLE_CLASS_PATTERN = (
    r"(?i)^(cars?|vans?|trucks?|lorry|bus|buses|bikes?|bicycles?|motorcycles?|hgv|lgv|heavy"
    r"|pkw|lkw|petrol|diesel|electric)$"
)
_READING_KEY = ["time", "channel"]
# Patterns for a detector id in a file name: the part beside a date, all, or all but one word.
_DETECTOR_NAME_PATTERNS = (
    "^(.+?)[-_ ]+20[0-9]{2}",
    "^(.+)[-_ ]20[0-9]{2}",
    "^20[0-9]{2}(?:[-_]?[0-9]{2}){0,2}[-_ ](.+)",
    "(.+)",
    "(.+)[-_ ]",
    "[-_ ](.+)",
)


class ConflictDiagnoser:
    """Collects a sample of conflicting rows while the log is read, and suggests layout keys."""

    def __init__(self, conflicts: Conflicts, report: ReadReport, timezone: str) -> None:
        significant = conflicts.select_significant()
        self._are_duplicate_exports = conflicts.are_duplicate_exports()
        self.reading_count = 0
        self._report = report
        self._timezone = timezone
        self._start_time = significant[0].start - MAX_JITTER
        self._end_time = significant[0].end + MAX_JITTER
        self._channels = list(dict.fromkeys(conflict.channel for conflict in significant))[
            :_MAX_CHANNEL_COUNT
        ]
        # (directory, file, sheet) names -> (origin index, location for messages)
        self._origins: dict[tuple[str, ...], tuple[int, str]] = {}
        self._frames: list[pl.DataFrame] = []
        self._frame_columns: list[ColumnRoles | None] = []  # of each frame

    @property
    def is_full(self) -> bool:
        return self.reading_count >= _MAX_READING_COUNT

    def collect_rows(self, batch: Batch, source: tuple[ColumnRoles, pl.DataFrame] | None) -> None:
        """A `BatchObserver` that retains the readings of the sampled channels and time span."""
        report = self._report
        entry = len(self._origins), ", ".join(filter(None, [str(report.path), report.sheet_label]))
        origin_index, _ = self._origins.setdefault(tuple(report.get_origin_names().values()), entry)
        is_retained = (batch.times >= self._start_time) & (batch.times <= self._end_time)
        is_retained &= np.isin(batch.channels, [*map(report.register_channel, self._channels)])
        row_indices, column_indices = (is_retained & ~np.isnan(batch.values)).nonzero()
        if not len(row_indices):
            return
        arrays = {"time": batch.times, "channel": batch.channels, "value": batch.values}
        frame = pl.DataFrame(
            {name: array[row_indices, column_indices] for name, array in arrays.items()}
        )
        frame = frame.with_columns(origin=origin_index)
        if source:
            table_columns, cells = source
            frame = frame.with_columns(
                cells.to_series(position)
                .gather(row_indices)
                .cast(pl.String)
                .str.strip_chars()
                .alias(name)
                for name, position in _find_key_candidates(table_columns).items()
            )
        self._frames.append(frame)
        self._frame_columns.append(source and source[0])
        self.reading_count += len(row_indices)

    def diagnose_conflicts(self, layout: Layout) -> tuple[str, str, LayoutKeys]:
        """Return the conflicts' location, their cause, and the layout keys that resolve them."""
        if not self._frames:
            return "", "", {}
        rows = pl.concat(self._frames, how="diagonal_relaxed")
        table_columns = self._frame_columns[0]
        locations = [location for _, location in self._origins.values()]
        if table_columns and (layout_keys := _rename_duplicate_columns(table_columns)):
            return locations[rows["origin"][0]], "two columns have the same heading", layout_keys
        candidates = [
            name
            for name in (_find_key_candidates(table_columns) if table_columns else ())
            if (rows[name].fill_null("") == "").mean() <= _TOLERANCE  # type: ignore[operator]
        ]
        candidates.sort(key=lambda name: _score_key_candidate(rows, name))
        origin_key = ["origin", *_READING_KEY]
        key_columns = (
            _select_key_columns(rows, origin_key, candidates)
            if _has_conflicts(rows, origin_key)
            else []
        )
        if _has_conflicts(rows, origin_key + key_columns) or not _is_valid_key(
            rows, key_columns, table_columns
        ):
            key_columns = []
        if table_columns and (summation := _infer_summation_keys(rows, key_columns, table_columns)):
            reason, layout_keys = summation
            if layout is not table_columns.layout:  # `duplicates` is read from the outer layout
                outer_keys = (
                    {"duplicates": layout_keys.pop("duplicates")}
                    if "duplicates" in layout_keys
                    else {}
                )
                layout_keys = outer_keys | (
                    layout_keys and _wrap_in_otherwise(layout_keys, layout, table_columns.layout)
                )
            return locations[rows["origin"][0]], reason, layout_keys
        name_patterns: LayoutKeys = {}
        if _has_conflicts(rows, _READING_KEY + key_columns) and not _has_conflicts(
            rows, origin_key + key_columns
        ):
            constant_columns = (
                column
                for column in candidates
                if rows.n_unique(["origin", column]) == rows.n_unique("origin")
            )
            extra_columns = [
                name
                for name in constant_columns
                if not _has_conflicts(rows, [*_READING_KEY, *key_columns, name])
                and _is_valid_key(rows, [*key_columns, name], table_columns)
            ]
            key_columns += extra_columns[-1:]
            if not (extra_columns or self._are_duplicate_exports):
                name_patterns = self._infer_name_patterns(rows, _READING_KEY + key_columns, layout)

        conflicting_origins = rows.filter(pl.col("value").n_unique().over(_READING_KEY) > 1)[
            "origin"
        ]
        location = " and ".join(
            locations[origin_index]
            for origin_index in conflicting_origins.unique(maintain_order=True)[:2]
        )
        reasons, layout_keys = (
            self._assign_column_roles(rows, key_columns, table_columns)
            if table_columns and key_columns
            else ([], {})
        )
        layout_keys = (
            _wrap_in_otherwise(layout_keys, layout, table_columns.layout)
            if table_columns and layout_keys
            else layout_keys
        )
        reasons += [f"the {name.split('_')[2]}'s name" for name in name_patterns]
        return location, f"they differ in {' and '.join(reasons)}", layout_keys | name_patterns

    def _infer_name_patterns(
        self, rows: pl.DataFrame, key_columns: list[str], layout: Layout
    ) -> LayoutKeys:
        """Of the name patterns that resolve the conflicts, return those with fewest detectors."""
        unused_origins = [origin for origin in NAME_SOURCES if not layout.get_name_pattern(origin)]
        choices = [
            {origin: pattern}
            for origin in reversed(unused_origins)
            for pattern in _DETECTOR_NAME_PATTERNS
        ]
        choices += [dict.fromkeys(pair, "(.+)") for pair in combinations(unused_origins, 2)]
        solutions = []
        for choice in choices:
            matches = [
                [
                    re.search(pattern, names[NAME_SOURCES.index(origin)])
                    for origin, pattern in choice.items()
                ]
                for names in self._origins
            ]
            if all(map(all, matches)):
                prefixes = pl.Series(
                    [
                        "_".join(match[1] for match in origin_matches if match)
                        for origin_matches in matches
                    ]
                )
                if not _has_conflicts(
                    rows.with_columns(name=prefixes[rows["origin"]]), [*key_columns, "name"]
                ):
                    solutions.append((prefixes.n_unique(), choice))
        _, best = min(solutions, key=itemgetter(0), default=(0, {}))
        return {f"detector_in_{origin}_name": pattern for origin, pattern in best.items()}

    def _assign_column_roles(
        self, rows: pl.DataFrame, key_columns: list[str], table_columns: ColumnRoles
    ) -> tuple[list[str], LayoutKeys]:
        """Classify each key column as the time of day, the measure, or part of the detector id.

        Returns a description of each column, and the layout keys.
        """

        def get_column_names(positions: list[int]) -> ColumnReference | list[ColumnReference]:
            names = [
                get_column_reference(table_columns.headings, position) for position in positions
            ]
            return names if len(names) > 1 else names[0]

        local_times = convert_to_local(rows["time"].to_numpy(), self._timezone)
        is_date_only = not (local_times % DAY).any() and not table_columns.layout.slots
        layout_keys: LayoutKeys = {}
        reasons = []
        detector_positions = list(table_columns.detector_indices)
        for name, position in _find_key_candidates(table_columns).items():
            if name not in key_columns:
                continue
            cells = rows[name].drop_nulls().unique()
            reason = f"column {get_column_names([position])!r}"
            if (
                is_date_only
                and "time" not in layout_keys
                and _is_time_of_day_column(cells, table_columns.headings[position])
            ):
                layout_keys["time"] = get_column_names([*table_columns.time_indices, position])
                is_integer = cells.str.contains(r"^\d+$").all()
                unit = infer_clock_unit(cells.to_list()) if is_integer else "hours"
                if unit not in ("hours", "hhmm") or table_columns.layout.time_format:
                    layout_keys["clock"] = unit
                reason += f" ({describe_clock_unit(unit) if is_integer else 'the time of day'})"
            elif (
                not table_columns.measure_indices
                and cells.str.to_lowercase().is_in(KNOWN_MEASURES).any()
            ):
                layout_keys["measure"] = get_column_names([position])
            else:
                detector_positions.append(position)
                layout_keys["detector"] = get_column_names(sorted(detector_positions))
            reasons.append(reason)
        return reasons, layout_keys


def _infer_summation_keys(
    rows: pl.DataFrame, key_columns: list[str], table_columns: ColumnRoles
) -> tuple[str, LayoutKeys] | None:
    """Return the reason and the layout keys, if the rows are vehicle classes or single vehicles.

    `key_columns` are the recurring columns that distinguish the rows, and may be empty.
    """
    if not _has_conflicts(rows, ["origin", *_READING_KEY]) or table_columns.layout.slots:
        return None
    positions = {
        name: index for name, index in _find_key_candidates(table_columns).items() if name in rows
    }
    headings = {name: table_columns.headings[index] for name, index in positions.items()}
    varying = [
        name
        for name in positions
        if rows.n_unique([*_READING_KEY, name]) > rows.n_unique(_READING_KEY)
    ]
    classes = [name for name in varying if _has_vehicle_classes(rows[name], headings[name])]
    locations = [
        name
        for name in varying
        if name not in classes
        and (
            is_location_heading(headings[name])
            or (is_label_heading(headings[name]) and _is_recurring(rows, [name]))
        )
    ]
    # Of an id and a name for the same location, only one is needed.
    locations = _select_key_columns(
        rows, _READING_KEY, sorted(locations, key=lambda name: _score_key_candidate(rows, name))
    )
    detector_positions = sorted(
        {*table_columns.detector_indices, *(positions[name] for name in locations)}
    )
    detector_names = [
        get_column_reference(table_columns.headings, index) for index in detector_positions
    ]
    layout_keys: LayoutKeys = (
        {"detector": detector_names if len(detector_positions) > 1 else detector_names[0]}
        if locations
        else {}
    )

    measures = {
        find_measure(table_columns.headings[value.column_index])
        for value in table_columns.value_columns
    } - {None}
    has_sub_hour_times = (
        rows["time"].n_unique() > 1 and np.gcd.reduce(rows["time"].to_numpy()) < HOUR
    )
    if (
        measures == {"speed"}
        and has_sub_hour_times
        and not key_columns
        and table_columns.layout.per_vehicle is None
    ):
        reason = "they have speeds and no counts, so each row seems to be one vehicle"
        return reason, layout_keys | {"per_vehicle": True}
    if not classes or not (detector_positions or set(key_columns) <= set(classes)):
        return None
    layout_keys["duplicates"] = "sum"
    if not (table_columns.layout.values or table_columns.measure_indices or measures):
        # Numeric class codes look like readings, but take fewer distinct values than a count.
        candidates = [
            name
            for name, index in positions.items()
            if name not in classes + locations
            and any(value.column_index == index for value in table_columns.value_columns)
            and 2 * rows[name].str.contains(r"^\d").sum() > len(rows)  # tolerate invalid cells
        ]
        if not candidates:
            return None
        if detector_positions and (
            len(candidates) == 1 or not key_columns or set(candidates) & set(key_columns)
        ):
            column = max(reversed(candidates), key=lambda name: rows[name].n_unique())
            heading = get_column_reference(table_columns.headings, positions[column])
            layout_keys["values"] = [{"column": heading, "measure": "count"}]
    class_headings = ", ".join(repr(headings[name]) for name in classes)
    return f"they seem to be vehicle classes, by {class_headings}, which add up", layout_keys


def _has_vehicle_classes(cells: pl.Series, heading: str) -> bool:
    if cells.n_unique() > _MAX_CLASS_COUNT or is_location_heading(heading):
        return False
    is_code = not re.search(r"(?i)total|count|num|vehicles", heading)
    return (is_code and is_vehicle_class_heading(heading)) or cells.str.contains(
        _VEHICLE_CLASS_PATTERN
    ).any()


def _find_key_candidates(table_columns: ColumnRoles) -> dict[str, int]:
    """Return the positions of candidate key columns, by name.

    A name is the same in every file. Its ":" prefix avoids collisions with "time", "value" etc.
    """
    used_positions = {*table_columns.key_indices, *table_columns.flag_indices}
    if table_columns.layout.values or table_columns.layout.slots:
        used_positions.update(value.column_index for value in table_columns.value_columns)
    unused_positions = [
        position
        for position, heading in enumerate(table_columns.headings)
        if position not in used_positions
        and (is_label_heading(heading) or not is_measure_heading(heading))
    ]
    return {
        f":{table_columns.headings[position].lower() or position}": position
        for position in unused_positions[:_MAX_COLUMN_COUNT]
    }


def _has_conflicts(rows: pl.DataFrame, key_columns: list[str]) -> bool:
    """Whether more than `_TOLERANCE` of the rows agree in `key_columns` but differ in value."""
    return rows.n_unique(key_columns) < (1 - _TOLERANCE) * rows.n_unique([*key_columns, "value"])


def _compute_recurrence(rows: pl.DataFrame, key_columns: list[str]) -> float:
    """Return the mean number of times at which a channel has the same cells in `key_columns`."""
    return rows.n_unique(_READING_KEY + key_columns) / rows.n_unique(["channel", *key_columns])


def _score_key_candidate(rows: pl.DataFrame, name: str) -> tuple[float, bool, bool, int]:
    """Return a sort key: higher recurrence, then ids, then text, then the leftmost column."""
    is_text = rows[name].cast(pl.Float64, strict=False).is_null().any()
    is_id = bool(re.search(r"(id|no|nr)$", name))
    return _compute_recurrence(rows, [name]), is_id, is_text, -rows.columns.index(name)


def _select_key_columns(
    rows: pl.DataFrame, fixed_columns: list[str], columns: list[str]
) -> list[str]:
    """Return the `columns` that keep the rows distinct, by backward elimination in their order."""
    # Rows that differ only in a non-recurring column, such as a row number, are duplicates.
    recurring = [name for name in columns if _is_recurring(rows, [name])]
    min_distinct_count = (1 - _TOLERANCE) * rows.n_unique([*fixed_columns, *recurring])
    key_columns = list(recurring)
    for name in recurring:
        remaining = [other for other in key_columns if other != name]
        key_columns = (
            remaining
            if rows.n_unique(fixed_columns + remaining) >= min_distinct_count
            else key_columns
        )
    return key_columns


def _is_recurring(rows: pl.DataFrame, key_columns: list[str]) -> bool:
    """Whether the same cells recur at a quarter or more of a channel's times."""
    time_count = _compute_recurrence(rows, [])
    return _compute_recurrence(rows, key_columns) >= min(time_count, max(1.5, time_count / 4))


def _is_valid_key(
    rows: pl.DataFrame, key_columns: list[str], table_columns: ColumnRoles | None
) -> bool:
    """Whether `key_columns` recur, and at least one value column remains."""
    used_positions = (
        {
            position
            for name, position in _find_key_candidates(table_columns).items()
            if name in key_columns
        }
        if table_columns
        else set()
    )
    has_value_column = not table_columns or any(
        value.column_index not in used_positions for value in table_columns.value_columns
    )
    return has_value_column and _is_recurring(rows, key_columns)


def _is_time_of_day_column(cells: pl.Series, heading: str) -> bool:
    """Whether a column beside a date has times of day, and not lane numbers or ids."""
    if cells.str.contains(r"^\d\d?([:.]\d\d| ?- ?\d\d?$| ?[AaPp][Mm]$)").all():
        return True
    if is_label_heading(heading) or not cells.str.contains(r"^\d{1,5}$").all():
        return False
    numbers = np.sort(cells.cast(pl.Int64).to_numpy())
    has_time_heading = re.search(
        r"time|interval|hour|hora|heure|ora$|uur|zeit|sec|min|period", heading.lower()
    )
    covers_day = numbers[0] <= np.diff(numbers).min(initial=86_400) and numbers[-1] >= 23
    return bool(has_time_heading or (covers_day and len(numbers) >= 23)) and numbers[-1] <= 86_400


def _rename_duplicate_columns(table_columns: ColumnRoles) -> LayoutKeys:
    """Return `layout.values` by position, with distinct detectors for duplicate headings."""
    names = [(value.detector, value.measure.lower()) for value in table_columns.value_columns]
    counts = Counter(names)
    if table_columns.layout.slots or table_columns.layout.values or len(counts) == len(names):
        return {}
    values: list[LayoutKeys] = [
        {"column": value.column_index + 1} for value in table_columns.value_columns
    ]
    for value_keys, name in zip(values, names, strict=True):
        if counts[name] > 1:
            value_keys["detector"] = f"{name[0]}_{value_keys['column']}".removeprefix("_")
    return {"values": values}


def _wrap_in_otherwise(
    layout_keys: LayoutKeys, layout: Layout, matched_layout: Layout
) -> LayoutKeys:
    """Nest `layout_keys` under `otherwise`, to the depth of `matched_layout` within `layout`."""
    while layout.otherwise and layout.otherwise != matched_layout.otherwise:
        layout_keys, layout = {"otherwise": layout_keys}, layout.otherwise
    return layout_keys
