"""Reads a log's files on a cluster's workers, with the same result as a single process.

A shard is the consecutive files that one task reads. Workers only parse and sort. `Log` does all
processing with per-channel state, so that the state is not reset at shard boundaries.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from sensorpca.logs.read_report import ReadReport
from sensorpca.logs.spill import Spill
from sensorpca.util.errors import UserError
from sensorpca.util.executors import Cluster

SHARD_BYTES = 64 << 20


class Shard(NamedTuple):
    """The result of reading consecutive files."""

    spill: Spill
    report: ReadReport
    day_first: bool | None  # None if no date determined the order; day first was then assumed


# Sorts a shard into the given temporary file. The second argument is `day_first`, if known.
ShardReader = Callable[[Path, bool | None], Shard]


def read_in_shards(
    create_reader: Callable[[list[Path]], ShardReader], paths: list[Path], cluster: Cluster
) -> Shard:
    paths = [path.absolute() for path in paths]
    if not all(cluster.executor(Path.exists, [cluster.scratch_directory, paths[0]])):
        raise UserError(f"the workers must share the folders of --out and of {paths[0]}")
    offsets = np.cumsum([0, *(path.stat().st_size for path in paths[:-1])])
    start_indices = np.unique(offsets // SHARD_BYTES, return_index=True)[1].tolist()

    def read_spans(
        spans: list[tuple[int, int]], day_first: bool | None
    ) -> dict[tuple[int, int], Shard | UserError]:
        job = partial(_read_shard, cluster.scratch_directory, day_first)
        tasks = (create_reader(paths[start:end]) for start, end in spans)
        return dict(zip(spans, cluster.executor(job, tasks), strict=True))

    results = read_spans(list(pairwise([*start_indices, len(paths)])), None)
    # Merge a shard that fails alone, such as a list of sites, into a neighbour.
    # A date order that any shard has determined applies to all shards.
    valid_shards = {span: shard for span, shard in results.items() if isinstance(shard, Shard)}
    spans = list(pairwise([0, *[start for start, _ in valid_shards][1:], len(paths)]))
    day_first = min(
        (shard.day_first for shard in valid_shards.values() if shard.day_first is not None),
        default=None,
    )
    if day_first is False:  # the other shards assumed day first
        valid_shards = {
            span: shard for span, shard in valid_shards.items() if shard.day_first is False
        }
    results |= read_spans([span for span in spans if span not in valid_shards], day_first)

    shards = []
    for span in spans:
        if isinstance(shard := results[span], UserError):
            raise shard
        shards.append(shard)
    spill = Spill()
    report = ReadReport(shards[0].report.detectors)
    for shard in shards:
        spill.merge_runs(shard.spill, report.merge_report(shard.report))
    return Shard(spill, report, day_first)


def _read_shard(directory: Path, day_first: bool | None, reader: ShardReader) -> Shard | UserError:
    # Use a new file for each attempt, since a worker that timed out may still be writing.
    try:
        return reader(directory / f"runs-{uuid4()}", day_first)
    except UserError as error:
        return error
