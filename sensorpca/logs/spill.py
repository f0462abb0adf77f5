"""External merge sort: writes readings to disk in sorted runs, and reads any time span back.

Spans are bounded by reading count, not by duration, so an outlying timestamp adds no cost.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorpca.logs.read_report import Batch
from sensorpca.util.arrays import IntArray
from sensorpca.util.errors import UserError

RUN_READINGS = 1 << 19
STRIDE = 256  # the in-memory index stores the time of every STRIDE-th reading
MAX_TIME = 1 << 62

# An open file can be anonymous, so that it is deleted even if the process is killed.
# A path can be sent to another process.
SpillFile = BinaryIO | Path


class _StoredArray(NamedTuple):
    offset: int
    dtype: np.dtype[Any]


class _Run(NamedTuple):
    """Readings in time order, with the times run-length encoded."""

    file: SpillFile
    times: _StoredArray  # the distinct times, followed by MAX_TIME
    time_offsets: _StoredArray  # the index of the first reading of each time
    channels: _StoredArray
    values: _StoredArray
    sampled_times: IntArray
    sampled_time_indices: NDArray[np.int32]  # indices into `times`
    last_time: int
    channel_mapping: IntArray | None = None  # stored index -> index in the merged report
    row_ids: _StoredArray | None = None

    def read_span(self, start: int, end: int) -> Batch:
        with _open_file(self.file) as file:
            low, high = self.sampled_times.searchsorted([start, end]).tolist()
            low = int(self.sampled_time_indices[max(low - 1, 0)])
            high = int(self.sampled_time_indices[high])
            times = _read_array(file, self.times, low, high)
            start_index, end_index = times.searchsorted([start, end]).tolist()
            time_offsets = _read_array(
                file, self.time_offsets, low + start_index, low + end_index + 1
            )
            start_offset, end_offset = int(time_offsets[0]), int(time_offsets[-1])
            channels = _read_array(file, self.channels, start_offset, end_offset)
            values = _read_array(file, self.values, start_offset, end_offset)
            row_ids = (
                _read_array(file, self.row_ids, start_offset, end_offset) if self.row_ids else None
            )
        if self.channel_mapping is not None:
            channels = self.channel_mapping[channels]
        return Batch(
            times[start_index:end_index].repeat(np.diff(time_offsets)), channels, values, row_ids
        )


class Spill:
    """The sorted runs of a log, in the order of its files."""

    def __init__(self) -> None:
        self.resolution = 0  # the greatest common divisor of the times
        self.channel_counts: Counter[int] = Counter()  # the reading count by channel index
        self.is_ordered = True  # by time and then channel, so that no reading repeats
        self._last_key = (-1, -1)  # the time and channel at the end of the last run
        self._runs: list[_Run] = []

    @property
    def reading_count(self) -> int:
        return self.channel_counts.total()

    @property
    def has_row_ids(self) -> bool:
        return any(run.row_ids for run in self._runs)

    def write_runs(self, batches: Iterable[Batch], file: SpillFile) -> None:
        """Sort `batches` into runs, overwriting the content of `file`."""
        with _open_file(file, "wb") as stream:
            stream.seek(0)
            pending = []
            pending_count = 0
            for batch in batches:
                pending.append(batch)
                pending_count += len(batch.times)
                if pending_count >= RUN_READINGS:
                    self._write_run(pending, file, stream)
                    pending_count = 0
            if pending_count:
                self._write_run(pending, file, stream)

    def merge_runs(self, other: Spill, channel_mapping: IntArray) -> None:
        """Append the runs of later files, whose channel `n` is `channel_mapping[n]` here."""
        if not other._runs:
            return
        self.is_ordered &= other.is_ordered and self._last_key[0] < other._runs[
            0
        ].sampled_times.item(0)
        self._last_key = other._last_key
        self._runs += [run._replace(channel_mapping=channel_mapping) for run in other._runs]
        self.channel_counts.update(
            {int(channel_mapping[index]): count for index, count in other.channel_counts.items()}
        )
        self.resolution = int(np.gcd(self.resolution, other.resolution))

    def compute_boundaries(self, readings_per_span: int) -> IntArray:
        """Return ascending times, from the earliest, about `readings_per_span` readings apart."""
        sampled_times = np.sort(np.concatenate([run.sampled_times for run in self._runs]))
        return np.unique(sampled_times[:: max(1, readings_per_span // STRIDE)])

    def read_span(self, start: int, end: int) -> Batch:
        """Return the readings in [start, end). Readings with equal times are in file order."""
        runs = (run for run in self._runs if start <= run.last_time and run.sampled_times[0] < end)
        return Batch.concatenate([run.read_span(start, end) for run in runs])

    def _write_run(self, pending: list[Batch], file: SpillFile, stream: BinaryIO) -> None:
        """Write one run. Clears `pending` first, so that its readings are in memory only once."""
        batch = Batch.concatenate(pending)
        pending.clear()
        if (is_missing := np.isnan(batch.values)).any():
            batch = batch[~is_missing]
        if not len(batch.times):
            return
        if (batch.times[1:] < batch.times[:-1]).any():
            batch = batch[batch.times.argsort(kind="stable")]
        time_offsets = np.flatnonzero(np.r_[True, batch.times[1:] != batch.times[:-1], True])
        is_ascending = batch.channels[1:] > batch.channels[:-1]
        is_ascending[time_offsets[1:-1] - 1] = True
        first_key, last_key = (
            (int(batch.times[index]), int(batch.channels[index])) for index in (0, -1)
        )
        self.is_ordered &= bool(self._last_key < first_key and is_ascending.all())
        self._last_key = last_key
        times = np.append(batch.times[time_offsets[:-1]], MAX_TIME)
        counts = np.bincount(batch.channels)
        sampled_times = batch.times[::STRIDE].copy()
        sampled_time_indices = np.append(times.searchsorted(sampled_times), len(times) - 1).astype(
            np.int32
        )
        try:
            stored_times = _write_array(stream, times)
            stored_offsets = _write_array(stream, time_offsets.astype(np.int32))
            stored_channels = _write_array(
                stream, batch.channels.astype(np.min_scalar_type(len(counts)))
            )
            stored_values = _write_array(stream, batch.values)
            row_ids = None if batch.row_ids is None else _write_array(stream, batch.row_ids)
        except OSError as error:
            is_shared = isinstance(file, Path)
            remedy = "choose a roomier --out" if is_shared else "set TMPDIR to a roomier folder"
            raise UserError(f"cannot write temporary data ({error.strerror}); {remedy}") from None
        self._runs.append(
            _Run(
                file=file,
                times=stored_times,
                time_offsets=stored_offsets,
                channels=stored_channels,
                values=stored_values,
                sampled_times=sampled_times,
                sampled_time_indices=sampled_time_indices,
                last_time=int(batch.times[-1]),
                row_ids=row_ids,
            )
        )
        self.channel_counts.update(
            {index: count for index, count in enumerate(counts.tolist()) if count}
        )
        self.resolution = int(np.gcd.reduce(times[:-1], initial=self.resolution))


def _open_file(
    file: SpillFile, mode: Literal["rb", "wb"] = "rb"
) -> AbstractContextManager[BinaryIO]:
    return file.open(mode) if isinstance(file, Path) else nullcontext(file)


def _write_array(file: BinaryIO, array: NDArray[Any]) -> _StoredArray:
    stored_array = _StoredArray(file.tell(), array.dtype)
    file.write(array.data)
    file.flush()
    return stored_array


def _read_array(file: BinaryIO, stored_array: _StoredArray, start: int, end: int) -> NDArray[Any]:
    file.seek(stored_array.offset + start * stored_array.dtype.itemsize)
    return np.frombuffer(file.read((end - start) * stored_array.dtype.itemsize), stored_array.dtype)
