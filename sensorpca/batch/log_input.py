"""Combines a log's readings into blocks of rows for each area, for `replay` and `fit`."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.batch.channel_limit import check_channel_limits
from sensorpca.config.schema import AreaConfig, Config
from sensorpca.config.wiring import warn_of_unknown_ids
from sensorpca.logs import Log, open_log
from sensorpca.logs.parsing.log_reader import Progress
from sensorpca.pca.block import Block
from sensorpca.stream.aggregation.combiner import Combiner
from sensorpca.stream.readings import Readings
from sensorpca.util.durations import Duration
from sensorpca.util.errors import UserError
from sensorpca.util.executors import Cluster

log = logging.getLogger(__name__)

ProgressBar = Callable[[str], AbstractContextManager[Progress]]  # called with the title


def create_null_progress_bar(_title: str) -> AbstractContextManager[Progress]:
    return nullcontext(lambda *_: None)


@contextmanager
def read_log(
    sources: Sequence[str],
    config: Config,
    cluster: Cluster | None = None,
    progress_bar: ProgressBar = create_null_progress_bar,
) -> Iterator[Log]:
    """Open a log with the settings of `config`, and log its notes at INFO level."""
    with ExitStack() as stack:
        with progress_bar("Reading") as progress:
            source = stack.enter_context(
                open_log(
                    sources,
                    config.layout,
                    config.timezone,
                    config.detectors,
                    progress=progress,
                    subscriptions=config.capture_subscriptions,
                    period=config.max_period,
                    cluster=cluster,
                    channel_check=partial(check_channel_limits, config),
                )
            )
        for note in source.notes:
            log.info("%s", note)
        yield source


class AreaBlock(NamedTuple):
    area: str
    block: Block
    readings: Readings  # a superset of the readings in `block`


class AreaSplitter:
    """A log's channels, partitioned by the config's areas. Dictionaries are keyed by area name."""

    def __init__(self, source: Log, config: Config) -> None:
        check_channel_limits(config, source.channels, source.areas)
        self.source = source
        self.timezone = config.timezone
        self.settings = config.all_areas
        self.intervals = {
            name: _resolve_interval(area, source.time_step) for name, area in self.settings.items()
        }
        channel_areas = [
            config.routing.find_area(name, source.areas.get(name)) for name in source.channels
        ]
        self._masks = {name: np.array(channel_areas) == name for name in self.settings}
        self.registers = {
            name: area.detectors.full_register for name, area in self.settings.items()
        }
        self.channels = {
            name: self.registers[name].resolve_channels(tuple(compress(source.channels, mask)))
            for name, mask in self._masks.items()
        }
        warn_of_unknown_ids(config, source.channels)

    def iter_blocks(self) -> Iterator[AreaBlock]:
        """Yield blocks in time order. At the end, readings in no area are counted as excluded."""
        combiners = {
            name: Combiner(self.intervals[name], area.period, register=self.registers[name])
            for name, area in self.settings.items()
        }
        unassigned_count = 0
        counts = self.source.counts
        for readings in self.source.iter_partitions(math.lcm(*self.intervals.values())):
            unassigned_count += len(readings.times)
            for name, combiner in combiners.items():
                area_readings = readings.select_channels(self._masks[name])
                unassigned_count -= len(area_readings.times)
                yield from (
                    AreaBlock(name, block, area_readings)
                    for block in combiner.iter_blocks(area_readings)
                )
        counts.used -= unassigned_count
        counts.excluded += unassigned_count


def _resolve_interval(area: AreaConfig, time_step: int | None) -> int:
    """Return the configured interval, or else the log's `time_step`, in milliseconds."""
    if not (interval := area.interval or time_step):
        raise UserError("the log has a single time, so give the interval: --set interval=5m")
    if time_step and interval < time_step:
        log.warning(
            "The log has a reading every %s, so most intervals of %s will be blind",
            Duration(time_step),
            interval,
        )
    try:
        msgspec.structs.replace(area, interval=Duration(interval))  # checks it against `period`
    except ValueError as error:
        raise UserError(f"{error}: give the interval with --set interval=…") from None
    return int(interval)
