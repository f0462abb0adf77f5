"""The effects of planned work on an area's monitoring.

- Its readings are hidden from scoring and learning. Those of a closed road are still published.
- In any hour that it overlaps, its channels' fault tests are paused, so an older fault persists.
- A fault that began with it is suppressed. That happens when work is entered late.
- While it leaves too few channels for the model, the feed's silence is not an outage.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from sensorpca.expectation.hours import Hour, HourAccumulator
from sensorpca.monitor.feed.outage import Periods
from sensorpca.pca.block import Block, Channels
from sensorpca.pca.online.model import Model
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.planned_work import WorkPlan, compute_work_mask, select_active_work


class WorkMasks(NamedTuple):
    """Both have the shape (row_count, channel_count)."""

    is_hidden: BoolArray
    is_closed: BoolArray


class PlannedWork(msgspec.Struct):
    plan: WorkPlan = ()
    pauses: Periods = ()  # in which work leaves the area blind
    # The current hour's readings of closed roads. It has channels only while there are any.
    closure_accumulator: HourAccumulator = msgspec.field(default_factory=HourAccumulator)

    def update_pauses(self, model: Model, monitored_channels: Channels) -> None:
        """Call when the plan or the channels may have changed."""
        channels = model.channels or monitored_channels
        min_coverage = model.settings.min_coverage
        self.pauses = (
            _find_pauses(self.plan, channels, model.step, min_coverage) if self.plan else ()
        )

    def get_masks(self, span: Block, interval: int) -> WorkMasks | None:
        """None if no work overlaps `span`."""
        plan = select_active_work(self.plan, span.times.item(0), span.times.item(-1) + interval)
        if not plan:
            return None
        closures = tuple(work for work in plan if work.kind == "closed")
        return WorkMasks(
            is_hidden=compute_work_mask(plan, span.channels, span.times, interval),
            is_closed=compute_work_mask(closures, span.channels, span.times, interval),
        )

    def count_expected_channels(self, times: IntArray, model: Model) -> IntArray | int:
        """The number of the basis's channels that should report at each of `times`."""
        if not (self.plan and model.basis):
            return len(model.channels) if model.basis else 0
        is_hidden = compute_work_mask(self.plan, model.channels, times, model.step)
        return np.asarray((~is_hidden).sum(axis=1))

    def get_overlapping_work(self, hour: Hour) -> WorkPlan:
        return self.plan and select_active_work(self.plan, hour.start, hour.end)

    def get_paused_mask(self, hour: Hour, channels: Channels) -> BoolArray:
        """The `channels` that have work in any part of `hour`."""
        mask = np.zeros(len(channels), bool)
        for work in self.get_overlapping_work(hour):
            mask |= work.get_channel_mask(channels)
        return mask

    def add_closure_readings(self, readings: Block, interval: int) -> None:
        """Add rows of one hour, which are NaN except on closed roads."""
        has_value = ~np.isnan(readings.values)
        if has_value.any():
            self.closure_accumulator.reindex_channels(readings.channels)
            self.closure_accumulator.add_rows(
                readings.times.item(0),
                interval,
                np.ascontiguousarray(readings.values),
                is_impossible=np.zeros(has_value.shape, bool),
                is_alive=has_value.any(axis=1),
            )

    def pop_closure_means(
        self, hour_end: int, interval: int, channels: Channels
    ) -> FloatArray | None:
        """The hour's mean for each closed road and NaN for other `channels`; None without any."""
        accumulator = self.closure_accumulator
        if not accumulator.row_count:
            return None
        accumulator.reindex_channels(channels)
        self.closure_accumulator = HourAccumulator()
        means: FloatArray = accumulator.pop_hour(hour_end, interval).observed["mean"]
        return means


@lru_cache(maxsize=32)
def _find_pauses(plan: WorkPlan, channels: Channels, interval: int, min_coverage: float) -> Periods:
    """The periods of whole intervals in which work hides all but `min_coverage` of `channels`."""
    starts = {work.start - work.start % interval for work in plan}
    edges = sorted(starts | {work.end + -work.end % interval for work in plan})
    visible_counts = (~compute_work_mask(plan, channels, np.array(edges[:-1]), interval)).sum(
        axis=1
    )
    is_blind = visible_counts < max(min_coverage * len(channels), 1)
    return tuple(period for index, period in enumerate(pairwise(edges)) if is_blind[index])
