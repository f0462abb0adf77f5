"""The transitions of `ChannelStateMachine`, with the state of `FaultCusum` set directly."""

import numpy as np
import pytest
from monitored import build_expected, build_hour, build_metadata
from support import MONDAY

from sensorpca.monitor.faults.channel_states import HEALTHY, ChannelStateMachine
from sensorpca.monitor.faults.fault_cusum import FaultCusum
from sensorpca.monitor.faults.scores import CAUSE_NAMES, Cause
from sensorpca.store.codec import encode
from sensorpca.util.durations import HOUR

CHANNELS = ("a.count",)


class Channel:
    """One hourly count channel."""

    def __init__(self, expected_value=100.0):
        self.expected_value = expected_value
        self.states = ChannelStateMachine(channels=CHANNELS)
        self.cusum = FaultCusum(channels=CHANNELS)
        self.channel_info = build_metadata(CHANNELS).channel_info
        self.hour_index = 0

    def get_state(self):
        return self.states.cause.item(), bool(self.states.is_warning.item())

    def add_hours(
        self, hour_count, *causes, mean=0, evidence=0, is_paused=False, is_drift_pending=False
    ):
        """Add hours in which the tests of `causes` are active, and the others have `evidence`.

        Returns the numbers, from 1, of the hours that changed the state.
        """
        is_active = np.isin(list(Cause), causes)[:, None]
        changed_hours = []
        for hour_number in range(1, hour_count + 1):
            hour = build_hour([mean], self.hour_index)
            self.hour_index += 1
            self.cusum.onset[self.cusum.evidence == 0] = hour.start
            self.cusum.evidence[:] = np.where(is_active, 1, evidence)
            self.cusum.active_hours[:] = (self.cusum.active_hours + 1) * is_active
            self.states.advance_day(hour.start, "UTC")
            is_changed = self.states.update(
                self.cusum,
                hour,
                build_expected([mean], self.expected_value),
                self.channel_info,
                interval=HOUR,
                is_paused=np.array([is_paused]),
                is_drift_pending=is_drift_pending,
            )
            if is_changed.item():
                changed_hours.append(hour_number)
        return changed_hours


def create_faulty_channel(cause, is_warning):
    channel = Channel()
    channel.add_hours(12 if is_warning else 1, cause)
    assert channel.get_state() == (cause, is_warning)
    return channel


@pytest.mark.parametrize("cause", Cause)
def test_an_active_test_makes_a_healthy_channel_suspect_from_its_onset(cause):
    channel = Channel()
    assert channel.add_hours(5, mean=100) == channel.add_hours(2, evidence=0.9) == []
    assert channel.add_hours(1, cause) == [1]
    assert channel.get_state() == (cause, False)
    assert channel.states.onset.item() == MONDAY + 5 * HOUR
    assert channel.states.last_fault_end.item() == MONDAY + 8 * HOUR


def test_the_first_active_cause_has_precedence():
    channel = Channel()
    channel.add_hours(1, Cause.low, Cause.zero, Cause.constant)
    assert channel.get_state() == (Cause.zero, False)


@pytest.mark.parametrize(("hourly_vehicles", "warning_hour"), [(100.0, 12), (25.0, 20)])
def test_a_hard_fault_is_a_warning_after_12_hours_and_500_vehicles(hourly_vehicles, warning_hour):
    channel = Channel(hourly_vehicles)
    assert channel.add_hours(30, Cause.zero) == [1, warning_hour]
    assert channel.get_state() == (Cause.zero, True)
    assert channel.states.affected_vehicles.item() == 30 * hourly_vehicles


@pytest.mark.parametrize(
    ("cause", "mean", "day_count"),
    [
        # A day scores its relative error minus 0.24, at most 0.1, towards the threshold 0.3.
        (Cause.low, 50, 3),
        (Cause.low, 70, 5),
        (Cause.high, 130, 5),
        (Cause.erratic, 140, 5),  # the standard error of 10 is subtracted
        (Cause.low, 80, None),
        (Cause.low, 150, None),
    ],
)
def test_an_inconsistency_is_a_warning_when_the_daily_cusum_activates(cause, mean, day_count):
    expected_hours = [1, 24 * day_count + 1] if day_count else [1]
    assert Channel().add_hours(10 * 24, cause, mean=mean) == expected_hours


def test_an_inconsistency_must_be_three_days_old_even_with_earlier_daily_evidence():
    channel = Channel()
    channel.add_hours(4 * 24, mean=50)
    assert channel.add_hours(100, Cause.low, mean=50) == [1, 72]


@pytest.mark.parametrize(
    ("old_cause", "is_warning", "new_causes", "debounce_hours"),
    [
        (Cause.zero, False, [Cause.frozen], 2),
        (Cause.zero, True, [Cause.frozen], 12),
        (Cause.zero, True, [Cause.silent], 2),
        (Cause.silent, True, [Cause.zero], 2),
        (Cause.zero, False, [], 2),
        (Cause.zero, True, [], 12),
        (Cause.silent, True, [], 2),
    ],
)
def test_a_cause_changes_or_ends_after_the_debounce_time(
    old_cause, is_warning, new_causes, debounce_hours
):
    channel = create_faulty_channel(old_cause, is_warning)
    assert channel.add_hours(debounce_hours, *new_causes) == [debounce_hours]
    assert [channel.states.cause.item()] == (new_causes or [HEALTHY])
    assert channel.states.onset.item() == MONDAY


def test_a_recurrence_restarts_the_debounce_time():
    channel = create_faulty_channel(Cause.zero, is_warning=True)
    assert channel.add_hours(11) == channel.add_hours(1, Cause.zero) == []
    assert channel.add_hours(20) == [12]


def test_hours_with_high_evidence_do_not_count_towards_recovery():
    channel = create_faulty_channel(Cause.zero, is_warning=False)
    assert channel.add_hours(10, evidence=0.6) == []
    assert channel.add_hours(10, evidence=0.59) == [2]


@pytest.mark.parametrize("is_warning", [False, True])
def test_reset_channels_restores_the_initial_state(is_warning):
    states = create_faulty_channel(Cause.zero, is_warning).states
    states.reset_channels(np.array([False]))
    assert states.cause.item() == Cause.zero
    states.reset_channels(np.array([True]))
    assert encode(states) == encode(ChannelStateMachine(channels=CHANNELS, day=states.day))


@pytest.mark.parametrize("causes", [[], [Cause.zero], [Cause.silent]])
@pytest.mark.parametrize("initial_causes", [[], [Cause.zero]])
def test_a_paused_channel_keeps_its_whole_state(initial_causes, causes):
    channel = Channel()
    channel.add_hours(1, *initial_causes)
    state_before = encode(channel.states)
    assert channel.add_hours(20, *causes, is_paused=True) == []
    assert encode(channel.states) == state_before


@pytest.mark.parametrize(("cause", "expected_hours"), [(Cause.low, []), (Cause.constant, [1])])
def test_pending_drift_suppresses_only_new_inconsistencies(cause, expected_hours):
    assert Channel().add_hours(5, cause, is_drift_pending=True) == expected_hours


def test_force_fault_makes_a_channel_suspect_and_activates_its_test():
    channel = Channel()
    channel.add_hours(1, evidence=0.3)
    hour = build_hour([0], index=1)
    channel.states.force_fault(np.array([True]), Cause.zero, channel.cusum, hour, np.array([80.0]))
    assert channel.get_state() == (Cause.zero, False) and channel.cusum.get_suspect_mask().item()
    assert (channel.states.onset.item(), channel.states.expected_value.item()) == (MONDAY, 80)


@pytest.mark.parametrize(
    ("cause", "hour_count", "expected_mask"),
    [
        (Cause.stuck, 1, [True, True, True]),
        (Cause.zero, 1, [True, False, False]),
        (Cause.frozen, 1, [False, True, False]),
        (Cause.low, 72, [False, False, False]),
        (Cause.low, 73, [True, True, True]),
    ],
)
def test_the_replaced_values_depend_on_the_cause(cause, hour_count, expected_mask):
    channel = Channel()
    channel.add_hours(hour_count, cause)
    channel.cusum.steady_level[:] = 40
    mask = channel.states.find_replaced_values(channel.cusum, np.array([[0], [40.1], [41]]))
    assert mask[:, 0].tolist() == expected_mask


def test_stored_causes_are_mapped_by_name():
    states = ChannelStateMachine(
        channels=("a", "b"), cause_names=("low", "zero"), cause=np.array([1.0, HEALTHY])
    )
    assert states.cause.tolist() == [Cause.zero, HEALTHY] and states.cause_names == CAUSE_NAMES
