"""Nearest-neighbour search over intervals or days, in the space of the virtual detectors."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from sensorpca.analysis.data.table import format_row_time
from sensorpca.analysis.queries.score_source import ScoreSource, convert_scores
from sensorpca.formats.times import TimeParser
from sensorpca.pca.basis import Basis
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.durations import DAY, Duration
from sensorpca.util.errors import UserError
from sensorpca.util.timezones import convert_to_local

_MIN_DAY_OVERLAP = 0.75  # the share of the query day's intervals that a matching day must have


class Match(NamedTuple):
    time: int  # of the interval, or of a day's first compared interval
    distance: float


class _Query(NamedTuple):
    time: int
    basis: Basis  # the one in use at `time`
    nearby_times: IntArray
    nearby_virtual: FloatArray  # (nearby times, components), in `basis`


def parse_query_options(
    time: object, min_separation: object, timezone: str | None
) -> tuple[int | None, int]:
    """Parse the `at` and `apart` options into milliseconds, or into rows if `timezone` is None."""
    try:
        if timezone is None:
            return None if time is None else int(str(time)), int(str(min_separation))
        parsed_time = None if time is None else TimeParser(timezone).parse_time(str(time))
        if time is not None and parsed_time is None:
            raise ValueError(f"{time!r} is not a time such as 2027-01-04T07:00")
        return parsed_time, Duration.parse(min_separation)
    except ValueError as error:
        raise UserError(str(error) if timezone else "the table has no times: count rows") from None


def find_nearest_matches(
    scored: ScoreSource, query_time: int | None, min_separation: int, count: int, by_day: bool
) -> tuple[int, list[Match]]:
    """Find the `count` nearest intervals or days, at least `min_separation` from `query_time`.

    Returns the query time, by default the last interval's, and the matches by ascending distance.
    The distance of two days is the root mean square of those at equal local times.
    """
    if count < 1:
        raise UserError("the count of matches must be 1 or more")
    if by_day and scored.timezone is None:
        raise UserError("the table has no times, so it has no days")

    def split_times(times: IntArray) -> tuple[IntArray, IntArray]:
        """Return (key, offset): (local day, time of day) if `by_day`, or else (time, 0)."""
        if not (by_day and scored.timezone):
            return times, np.zeros_like(times)
        return np.divmod(convert_to_local(times, scored.timezone), DAY)

    query = _load_query(scored, query_time, by_day)
    (query_key,), _ = split_times(np.array([query.time]))
    keys, offsets = split_times(query.nearby_times)
    query_mask = keys == query_key
    if not query_mask.any():
        raise UserError(
            f"there are no virtual detectors on the day of"
            f" {format_row_time(query.time, scored.timezone)}"
        )
    query_offsets, first_indices = np.unique(offsets[query_mask], return_index=True)
    query_virtual = query.nearby_virtual[query_mask][first_indices]

    # By key: the sum of squared distances, and the number of intervals compared.
    sums: defaultdict[int, FloatArray] = defaultdict(lambda: np.zeros(2))
    start_times: dict[int, int] = {}
    for basis, times, virtual in scored.iter_chunks():
        keys, offsets = split_times(times)
        row_indices = np.flatnonzero(
            np.isin(offsets, query_offsets)
            & (keys != query_key)
            & (abs(times - query.time) >= min_separation)
        )
        differences = (
            convert_scores(virtual[row_indices], basis, query.basis)
            - query_virtual[query_offsets.searchsorted(offsets[row_indices])]
        )
        squared_distances = np.einsum("ij,ij->i", differences, differences)
        # A day needs all its intervals. Otherwise only a run's nearest `count` can be matches.
        candidates = (
            range(len(row_indices)) if by_day else np.argsort(squared_distances)[:count].tolist()
        )
        for index in candidates:
            key = int(keys[row_indices[index]])
            sums[key] += squared_distances[index], 1
            start_times.setdefault(key, int(times[row_indices[index]]))
    matches = [
        Match(start_times[key], float(np.sqrt(sum_of_squares / compared_count)))
        for key, (sum_of_squares, compared_count) in sums.items()
        if compared_count >= _MIN_DAY_OVERLAP * len(query_offsets)
    ]
    return query.time, sorted(matches, key=lambda match: (match.distance, match.time))[:count]


def _load_query(scored: ScoreSource, time: int | None, by_day: bool) -> _Query:
    """Load the runs around `time`. Unless `by_day`, round it down to the start of its interval."""
    all_times = np.concatenate([np.zeros(0, int), *(times for _, times, _ in scored.iter_chunks())])
    if len(all_times) < 2:
        raise UserError("there are not yet two intervals with virtual detectors")
    if time is None:
        time = int(all_times[-1])
    interval_start = int(all_times[max(int(all_times.searchsorted(time, "right")) - 1, 0)])
    if not (by_day or 0 <= time - interval_start < np.diff(all_times).min()):
        raise UserError(
            f"there are no virtual detectors at {format_row_time(time, scored.timezone)};"
            " a near interval"
            f" that has some is {format_row_time(interval_start, scored.timezone)}"
        )
    if by_day:
        first_time = interval_start - 2 * DAY
        last_time = max(time, interval_start) + 2 * DAY
    else:
        time = first_time = last_time = interval_start
    runs = [
        (basis, times, virtual)
        for basis, times, virtual in scored.iter_chunks()
        if times[0] <= last_time and times[-1] >= first_time
    ]
    query_basis = next(basis for basis, times, _ in runs if times[-1] >= interval_start)
    return _Query(
        time=time,
        basis=query_basis,
        nearby_times=np.concatenate([times for _, times, _ in runs]),
        nearby_virtual=np.concatenate(
            [convert_scores(virtual, basis, query_basis) for basis, _, virtual in runs]
        ),
    )
