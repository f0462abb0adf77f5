"""A time series of scores (virtual detectors) with their bases, from a store or a fit."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np

from sensorpca.analysis.data.table import PARTITION_CELL_COUNT
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import reindex_columns
from sensorpca.store.database import open_for_reading
from sensorpca.store.files.export import get_output_timezone, iter_batches
from sensorpca.store.records.history import History, get_inherited_key
from sensorpca.stream.results import Results, Status
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.errors import UserError

_BASIS_CACHE_SIZE = 64  # in a fit with classes, the bases alternate


class ScoreSource(msgspec.Struct, frozen=True):
    iter_results: Callable[[], Iterable[Results]]
    get_basis: Callable[[int], Basis]
    timezone: str | None  # None if the times are row numbers

    def iter_chunks(self) -> Iterator[tuple[Basis, IntArray, FloatArray]]:
        """Yield (basis, times, scores) in time order, omitting rows without scores.

        `times` has shape (row_count,), and `scores` (row_count, component_count).
        """
        for basis_number, parts in groupby(self.iter_results(), lambda part: part.basis):
            if basis_number is None:
                continue
            basis = self.get_basis(basis_number)
            max_row_count = max(PARTITION_CELL_COUNT // len(basis.channels), 1)
            for batch in iter_batches(parts, lambda part: part.virtual.size):
                times = np.concatenate([part.times for part in batch])
                virtual = np.concatenate([part.virtual for part in batch])
                scored_indices = np.flatnonzero(~np.isnan(virtual[:, 0]))
                for start in range(0, len(scored_indices), max_row_count):
                    indices = scored_indices[start : start + max_row_count]
                    yield (basis, times[indices], virtual[indices])

    def convert_to_basis(self, basis: Basis) -> Iterator[Results]:
        """Yield results with only the scores, all converted to `basis`."""
        for source_basis, times, virtual in self.iter_chunks():
            status = np.full(len(times), int(Status.ok))
            figures = np.zeros((len(times), 0))
            yield Results(
                times, status, basis.number, figures, convert_scores(virtual, source_basis, basis)
            )


def convert_scores(virtual: FloatArray, old: Basis, new: Basis) -> FloatArray:
    """Return the scores in basis `new` of the channel values that `virtual` restores in `old`."""
    if old.number == new.number:
        return virtual
    mean = reindex_columns(old.mean, old.channels, new.channels)
    axes = reindex_columns(old.loadings.T * old.scale, old.channels, new.channels, fill_value=0)
    projection = new.loadings / new.scale[:, None]
    scores: FloatArray = virtual @ (axes @ projection) + np.nan_to_num(mean - new.mean) @ projection
    return scores


@contextmanager
def open_score_source(
    store_directory: Path, area: str | None, with_inherited: bool = False
) -> Iterator[ScoreSource]:
    with open_for_reading(store_directory) as database:
        history = History(database)
        areas = list(database.get("summary", {}).get("areas", ()))
        if area is None and len(areas) == 1:
            area = areas[0]
        if area is None or area not in areas:
            raise UserError(
                f"choose one of the areas in {store_directory}: {', '.join(areas) or 'none yet'}"
            )
        inherited_basis = (
            history.load_latest_basis(get_inherited_key(area)) if with_inherited else None
        )
        if not (inherited_basis or history.load_latest_basis(area)):
            raise UserError(f"the area {area} in {store_directory} has no virtual detectors yet")

        @lru_cache(_BASIS_CACHE_SIZE)
        def get_basis(number: int) -> Basis:
            return (
                inherited_basis
                if inherited_basis and number == inherited_basis.number
                else history.load_basis(area, number)
            )

        iter_results = (
            partial(_iter_results_with_inherited, history)
            if inherited_basis
            else history.iter_results
        )
        yield ScoreSource(partial(iter_results, area), get_basis, get_output_timezone(database))


def _iter_results_with_inherited(history: History, area: str) -> Iterator[Results]:
    """Yield the warm start's results that precede the area's first interval, then the area's."""
    extent = history.load_extent(area)
    first_start, _ = extent or (None, None)
    for part in history.iter_results(get_inherited_key(area)):
        rows = slice(None if first_start is None else part.times.searchsorted(first_start))
        if len(times := part.times[rows]):
            yield Results(
                times, part.status[rows], part.basis, part.figures[rows], part.virtual[rows]
            )
    yield from history.iter_results(area)
