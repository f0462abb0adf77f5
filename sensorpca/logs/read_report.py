"""Batches of parsed readings, and the report of a log's channels, counts and invalid input."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

import msgspec
import numpy as np

from sensorpca.stream.readings import Convention, DetectorSettings, ReadingCounts
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray

# Sentinel channel indices.
UNNAMED_CHANNEL = -1
EXCLUDED_CHANNEL = -2

NO_ROW_ID = 0

# Called with channel names and `ReadReport.areas`. Raises UserError if the channels are too many.
ChannelCheck = Callable[[Collection[str], Mapping[str, str]], None]

_MAX_NAMES_SHOWN = 8
_MAX_KEY_SPARSITY = 8  # maximum of key range / key count for which a pigeonhole sort is faster


class Batch(msgspec.Struct, frozen=True):
    """Readings in file order, as parallel arrays. A NaN value marks a cell without a reading."""

    times: IntArray
    channels: IntArray  # indices into `ReadReport.channel_names`
    values: FloatArray
    row_ids: IntArray | None = None  # only if rows are to be summed; see `summation`
    label_ids: IntArray | None = None  # equal within a vehicle class; for `resolve_dst_folds` only

    def __getitem__(self, selection: BoolArray | IntArray) -> Batch:
        indices = np.flatnonzero(selection) if selection.dtype == bool else selection
        row_ids = None if self.row_ids is None else self.row_ids.take(indices)
        label_ids = None if self.label_ids is None else self.label_ids.take(indices)
        return Batch(
            self.times.take(indices),
            self.channels.take(indices),
            self.values.take(indices),
            row_ids,
            label_ids,
        )

    def get_row_ids(self) -> IntArray:
        return np.full(len(self.times), NO_ROW_ID) if self.row_ids is None else self.row_ids

    def compute_sort_keys(self, channel_count: int, step: int = 1) -> IntArray:
        """Return an integer per reading that sorts by (time, channel).

        `step` is in milliseconds, and must divide all times.
        """
        # One key sorts much faster than two. Only a span of centuries could overflow it.
        offsets = self.times - self.times.min()
        if int(offsets.max()) * channel_count >= 1 << 62:
            offsets = np.unique(offsets, return_inverse=True)[1]
        elif step > 1:
            offsets //= step
        offsets *= channel_count
        offsets += self.channels
        keys: IntArray = offsets
        return keys

    @staticmethod
    def concatenate(batches: list[Batch]) -> Batch:
        has_row_ids = any(batch.row_ids is not None for batch in batches)
        return Batch(
            np.concatenate([batch.times for batch in batches]),
            np.concatenate([batch.channels for batch in batches], dtype=np.int64),
            np.concatenate([batch.values for batch in batches]),
            np.concatenate([batch.get_row_ids() for batch in batches]) if has_row_ids else None,
        )


def find_first_occurrences(keys: IntArray) -> IntArray | None:
    """Return the index of each key's first occurrence, in ascending order of key.

    Returns None if `keys` is already strictly increasing.
    """
    if (keys[1:] > keys[:-1]).all():
        return None
    if (key_range := int(keys.max()) + 1) <= _MAX_KEY_SPARSITY * len(keys):
        index_by_key = np.full(key_range, -1, dtype=np.int32)
        index_by_key[keys] = np.arange(len(keys), dtype=np.int32)
        if len(indices := index_by_key[index_by_key >= 0]) == len(keys):
            return indices.astype(np.int64)
    order = keys.argsort(kind="stable")
    return order[np.r_[True, np.diff(keys[order]) != 0]]


class ReadReport:
    """The parser's current location, and the channels, counts and notes collected so far.

    `merge_report` must copy every attribute that is not specific to the current file.
    """

    def __init__(
        self, detectors: DetectorSettings, channel_check: ChannelCheck | None = None
    ) -> None:
        self.counts = ReadingCounts()
        self.channel_names: list[str] = []  # the selected channels, by index
        self.path = Path()
        self.sheet_label = ""  # the current sheet, formatted for messages
        self.sheet_name = ""
        self.detector_prefix = ""  # extracted from `get_origin_names`
        self.line_number = 0  # the current line of `path`; 0 if unknown
        self.guessed_encodings: dict[Path, str] = {}
        self.format_counts: Counter[str] = Counter()  # by description of the detected format
        self.areas: dict[str, str] = {}  # by channel, if its subscription names an area
        self.conventions: dict[str, Convention] = {}  # by channel, if its source sets one
        # Channels from a broker capture. The first value is used, so they have no conflicts.
        self.captured_channels: set[int] = set()
        # Sample cells of each column that has a location heading but is not a detector column.
        self.detector_candidates: dict[str | int, set[str]] = {}
        self.has_end_timestamps = False  # inferred from the tables' content
        self.format_hint = ""  # names a matching built-in layout, if none was selected
        self.per_vehicle_settings: set[bool | None] = set()  # `layout.per_vehicle` of each table
        self.detectors = detectors
        self._channel_check = channel_check
        self._counted_channels: set[int] = set()
        self._checked_count = 0
        self._channel_indices: dict[str | None, int] = {None: UNNAMED_CHANNEL}
        self._first_error_by_cause: dict[str, str] = {}
        self._ignored_names: dict[str, dict[str, None]] = {}

    def register_channel(self, channel: str | None) -> int:
        """Return the channel's index, assigning one if it is new, or a negative sentinel."""
        if channel is not None and channel not in self._channel_indices:
            is_selected = self.detectors.is_channel_selected(channel)
            self._channel_indices[channel] = (
                len(self.channel_names) if is_selected else EXCLUDED_CHANNEL
            )
            self.channel_names += [channel] * is_selected
        return self._channel_indices[channel]

    def check_header_channels(self, names: Iterable[str]) -> None:
        """Run the channel check on a header alone, since parsing a wide table takes much memory."""
        if self._channel_check:
            self._channel_check([*filter(self.detectors.is_channel_selected, names)], self.areas)

    def check_batch_channels(self, batch: Batch) -> None:
        """Run the channel check whenever the number of channel names has doubled.

        Only channels with a reading count. This check fails early, and is not exhaustive.
        """
        if not self._channel_check or len(self.channel_names) <= 2 * self._checked_count:
            return
        counts = np.bincount(batch.channels[~np.isnan(batch.values)])
        self._counted_channels.update(np.flatnonzero(counts).tolist())
        self._checked_count = len(self.channel_names)
        self._channel_check(
            [self.channel_names[index] for index in self._counted_channels], self.areas
        )

    def merge_report(self, other: ReadReport) -> IntArray:
        """Merge the report of later files. Returns the new index of each of its channels."""
        channel_mapping = [self.register_channel(name) for name in other.channel_names]
        self.counts += other.counts
        # The hint comes from the first table.
        self.format_hint = self.format_hint if self.format_counts else other.format_hint
        self.format_counts += other.format_counts
        self.guessed_encodings |= other.guessed_encodings
        self.areas |= other.areas
        self.conventions |= other.conventions
        self.captured_channels.update(
            channel_mapping[index] for index in other.captured_channels if index >= 0
        )
        self.has_end_timestamps |= other.has_end_timestamps
        self.per_vehicle_settings |= other.per_vehicle_settings
        for column, cells in other.detector_candidates.items():
            self.detector_candidates.setdefault(column, set()).update(cells)
        for cause, example in other._first_error_by_cause.items():
            self._first_error_by_cause.setdefault(cause, example)
        for category, names in other._ignored_names.items():
            self.record_ignored(category, names)
        return np.array(channel_mapping, dtype=np.int64)

    def format_location(self, line_offset: int = 0) -> str:
        """Format the current path, sheet and line, with `line_offset` added to the line number."""
        line = f"line {self.line_number + line_offset}" if self.line_number else ""
        return ", ".join(filter(None, [str(self.path), self.sheet_label, line]))

    def get_origin_names(self) -> dict[str, str]:
        """Return the directory name, file stem and sheet name, keyed as in `NAME_SOURCES`."""
        file_stem = Path(self.path.name.removesuffix(".gz")).stem
        return {
            "folder": self.path.parent.resolve().name,
            "file": file_stem,
            "sheet": self.sheet_name,
        }

    def record_invalid(self, count: int, cause: str, location: str, example: object) -> None:
        """Add `count` invalid readings, and store the first example of each `cause`."""
        self.counts.invalid += count
        self._first_error_by_cause.setdefault(cause, f"{location}: {cause}: {str(example)[:80]!r}")

    def record_ignored(self, category: str, names: Iterable[str]) -> None:
        for name in names:
            self._ignored_names.setdefault(category, {})[name] = None

    def format_notes(self) -> list[str]:
        notes = [*filter(None, [self.format_hint]), *self._first_error_by_cause.values()]
        for path, encoding in list(self.guessed_encodings.items())[:1]:
            notes.append(f"{path}: read as {encoding}; if names look wrong, set layout.encoding")
        for category, names in self._ignored_names.items():
            listed_names = ", ".join(repr(name[:60]) for name in list(names)[:_MAX_NAMES_SHOWN])
            omitted_count = len(names) - _MAX_NAMES_SHOWN
            notes.append(
                f"ignored {category}: {listed_names}"
                + (f" and {omitted_count} more" if omitted_count > 0 else "")
            )
        return notes
