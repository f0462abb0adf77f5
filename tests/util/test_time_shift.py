import msgspec
import numpy as np
import pytest
from monitored import DAY_15_ROW, simulate_hourly_counts
from support import MONDAY

from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.monitor.incidents import Event
from sensorpca.pca.block import Block
from sensorpca.store.codec import decode, encode
from sensorpca.stream.reducer import Reducer
from sensorpca.util.durations import DAY, HOUR, WEEK
from sensorpca.util.timestamps import (
    FloatTimestampArray,
    TimeShift,
    Timestamp,
    shift_timestamps,
)

# Not declared as timestamps: a `DayClock` resets itself at any time outside its day, and a `Basis`
# is an output that has already been emitted.
UNSHIFTED_FIELDS = {"Basis.since", "DayClock.end", "DayClock.start"}
INCIDENT_FIELDS = {"Event.since", "Event.time", "FaultGroup.onset", "FaultGrouper.recent_end_times"}


class Period(msgspec.Struct, frozen=True):
    start: Timestamp
    end: Timestamp | None
    length: int


class Schedule(msgspec.Struct):
    periods: dict[str, tuple[Period, ...]]
    onsets: FloatTimestampArray


def iter_times(value, path="", field=""):
    """Yield (path, "Struct.field", time) for every number that is within a year of `MONDAY`.

    Times are recognised by value, so that a field without its annotation is found too.
    """
    if isinstance(value, msgspec.Struct):
        for name in value.__struct_fields__:
            field = f"{type(value).__name__}.{name}"
            yield from iter_times(getattr(value, name), f"{path}.{name}", field)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_times(item, f"{path}[{key}]", field)
    elif isinstance(value, int | float | np.ndarray):
        numbers = np.ravel(value).astype(float)
        for index in np.flatnonzero(np.abs(numbers - MONDAY) < 365 * DAY):
            yield f"{path}[{index}]", field, numbers[index]


@pytest.fixture(scope="module")
def encoded_reducer():
    """A reducer that has had a fault and a drift, and has an open fault incident."""
    block, columns_by_volume = simulate_hourly_counts()
    shifted_columns = columns_by_volume[2:26:3]
    block.values[DAY_15_ROW - 64 : DAY_15_ROW - 58, columns_by_volume[0]] = 0
    block.values[DAY_15_ROW:, shifted_columns] = block.values[DAY_15_ROW - 3 : -3, shifted_columns]
    block.values[-40:, columns_by_volume[1]] = 0
    reducer = create_reducer(load_config(None, []), HOUR, "UTC", filled=True)
    list(reducer.process_block(block))
    return encode(reducer)


@pytest.mark.parametrize(("offset", "expected"), [(100, [0, 49, 150, 160]), (-20, [0, 30, 30, 40])])
def test_earlier_times_stay_unless_they_would_follow_shifted_ones(offset, expected):
    shift, times = TimeShift(since=50, offset=offset), [0, 49, 50, 60]
    assert [shift.shift_time(time) for time in times] == expected
    assert shift.shift_times(np.array(times)).tolist() == expected


@pytest.mark.parametrize(("exclude", "expected_start"), [((), 120), ((Period,), 20)])
def test_nested_fields_are_shifted_unless_their_struct_is_excluded(exclude, expected_start):
    schedule = Schedule({"a": (Period(20, None, 30),)}, np.array([5.0, 20.0]))
    assert shift_timestamps(schedule, TimeShift(10, 100), exclude) is schedule
    assert schedule.periods == {"a": (Period(expected_start, None, 30),)}
    np.testing.assert_array_equal(schedule.onsets, np.array([5.0, 120.0]), strict=True)


@pytest.mark.parametrize("offset", [-5 * WEEK, 5 * WEEK])
def test_every_timestamp_of_a_reducer_moves_except_incidents_on_a_forward_shift(
    encoded_reducer, offset
):
    reducer = decode(encoded_reducer, Reducer)
    times_before = list(iter_times(reducer))
    reducer._shift_timestamps(TimeShift(0, offset))
    times_after = {path: time for path, _, time in iter_times(reducer)}
    unshifted_fields = UNSHIFTED_FIELDS | (INCIDENT_FIELDS if offset > 0 else set())
    actual = {(field, times_after[path] - time) for path, field, time in times_before}
    fields = {field for field, _ in actual}
    assert actual == {(field, 0 if field in unshifted_fields else offset) for field in fields}
    assert fields >= INCIDENT_FIELDS | {
        "ChannelStateMachine.last_fault_end",
        "ChannelStateMachine.onset",
        "DriftMonitor.last_report_time",
        "ExplainedLossCusum.onset",
        "FaultCusum.onset",
        "Model.moments_time",
        "Model.now",
        "OutageMonitor.alive_until",
        "Reducer.end_time",
        "ResidualCusum.onset",
    }


def test_an_open_incident_keeps_its_id_and_onset_after_a_later_warm_start(encoded_reducer):
    reducer = decode(encoded_reducer, Reducer)
    incident = next(e for e in reducer.incident_tracker.open.values() if e.cause == "zero")
    first_days = simulate_hourly_counts()[0][:48]
    block = Block(first_days.times + 10 * WEEK, first_days.channels, first_days.values)
    events = [
        output
        for output in reducer.create_warm_start().process_block(block)
        if isinstance(output, Event) and output.incident == incident.incident
    ]
    assert (events[0].state, events[-1].state) == ("open", "closed")
    assert {event.since for event in events} == {incident.since}
    assert events[-1].time > block.times[0]
