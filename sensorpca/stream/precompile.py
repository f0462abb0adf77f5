"""Runs a tiny synthetic stream that reaches every compiled function of a real one."""

import numpy as np

from sensorpca.expectation.calendar import Calendar
from sensorpca.monitor.drift.drift_monitor import ExplainedLossCusum
from sensorpca.monitor.monitor import Monitor
from sensorpca.monitor.settings import MonitorSettings
from sensorpca.pca.precompile import SAMPLE_BLOCK, create_sample_model
from sensorpca.stream.aggregation.resends import ResendFilter
from sensorpca.stream.aggregation.snapping import OrderedSnapper, Snapper
from sensorpca.stream.imputation import Imputer
from sensorpca.stream.readings import Readings, compute_snap_grids
from sensorpca.stream.reducer import Reducer
from sensorpca.util.durations import HOUR


def precompile_stream() -> None:
    monitor = Monitor(MonitorSettings(), HOUR, Calendar(), None)
    list(
        Reducer.create(create_sample_model(), monitor, Imputer(), None).process_block(SAMPLE_BLOCK)
    )
    # The sample has no suspect channel, no whole day and no outage.
    monitor.faults.states.find_replaced_values(monitor.faults.cusum, SAMPLE_BLOCK.values)
    ExplainedLossCusum().update(0, 1.0, 1.0)
    monitor.outage.silence_shares.look_up(0.0)
    Snapper().snap_timestamp(1, "a", compute_snap_grids(HOUR), lambda *_: False)
    OrderedSnapper(1, compute_snap_grids(HOUR)).snap_timestamps(
        SAMPLE_BLOCK.times, np.zeros_like(SAMPLE_BLOCK.times)
    )
    readings = Readings(np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros(1), ("a",))
    ResendFilter().drop_resends(readings, HOUR)
