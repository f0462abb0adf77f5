"""The lifecycle of a detector incident: its severity, cause, message and published values."""

import numpy as np
import pytest
from monitored import DAY_15_ROW, ReducerRun, simulate_hourly_counts, to_elapsed_hours

from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.stream.results import Filled
from sensorpca.util.durations import HOUR


def get_junction_columns(block, columns_by_volume, junction="J001"):
    return [column for column in columns_by_volume if block.channels[column].startswith(junction)]


def compute_published_values(block, column):
    outputs = create_reducer(load_config(None, []), HOUR, "UTC", filled=True).process_block(block)
    return np.hstack([o.block.values[:, column] for o in outputs if isinstance(o, Filled)])


def test_a_gain_error_is_published_unchanged_until_the_warning():
    block, columns_by_volume = simulate_hourly_counts()
    original = block.values[:, columns_by_volume[5]].copy()
    block.values[DAY_15_ROW:, columns_by_volume[5]] = (original[DAY_15_ROW:] / 2).round()
    suspect, warning = ReducerRun(block).events[:2]
    assert (suspect.severity, warning.severity) == ("info", "warning")
    assert to_elapsed_hours(suspect.time) < 12 and 72 <= to_elapsed_hours(warning.time) <= 120
    values = compute_published_values(block, columns_by_volume[5])
    warning_row = DAY_15_ROW + int(to_elapsed_hours(warning.time))
    assert np.array_equal(values[:warning_row], block.values[:warning_row, columns_by_volume[5]])
    replaced_rows = slice(warning_row, warning_row + 48)
    assert values[replaced_rows].sum() == pytest.approx(original[replaced_rows].sum(), rel=0.1)


def test_an_impossible_value_is_replaced_immediately():
    block, columns_by_volume = simulate_hourly_counts()
    original = block.values[DAY_15_ROW + 8, columns_by_volume[5]]
    block.values[DAY_15_ROW + 8, columns_by_volume[5]] = -1
    assert compute_published_values(block, columns_by_volume[5])[DAY_15_ROW + 8] == pytest.approx(
        original, rel=0.25
    )


def test_a_short_silence_stays_info():
    block, columns_by_volume = simulate_hourly_counts()
    block.values[DAY_15_ROW + 8 : DAY_15_ROW + 13, columns_by_volume[5]] = np.nan
    opened, closed = ReducerRun(block).events
    assert (opened.severity, closed.severity, closed.evidence["lasted"]) == ("info", "info", 5)


def test_the_cause_is_updated_when_the_fault_changes():
    block, columns_by_volume = simulate_hourly_counts()
    block.values[DAY_15_ROW:, columns_by_volume[5]] *= 2
    block.values[DAY_15_ROW + 48 :, columns_by_volume[5]] = np.nan
    run = ReducerRun(block)
    assert (
        run.get_only_opening().cause == "high"
        and "double counting" in run.get_only_opening().message
    )
    assert run.events[-1].cause == "silent" and "no readings" in run.events[-1].message


def test_a_merged_incident_describes_the_fault_of_each_detector():
    block, columns_by_volume = simulate_hourly_counts()
    first, second, *_ = get_junction_columns(block, columns_by_volume)
    block.values[DAY_15_ROW + 8 :, [first, second]] = -1, 0
    message = ReducerRun(block).events[-1].message
    assert f"{block.channels[first]}: readings such as -1 are impossible" in message
    assert f"{block.channels[second]}: reading zero" in message


def test_recurrences_are_counted():
    block, columns_by_volume = simulate_hourly_counts()
    for start in (DAY_15_ROW + 8, DAY_15_ROW + 56, DAY_15_ROW + 104):
        block.values[start : start + 6, columns_by_volume[5]] = 0
    assert [event.evidence["recurrences"] for event in ReducerRun(block).openings] == [0, 1, 2]


def test_each_detector_of_a_merged_incident_is_accepted_at_its_own_level():
    block, columns_by_volume = simulate_hourly_counts(35)
    gains = dict(zip(get_junction_columns(block, columns_by_volume), (0.3, 2.0), strict=False))
    block.values[DAY_15_ROW:, list(gains)] *= list(gains.values())
    closings = [
        e for e in ReducerRun(block).events if e.state == "closed" and "accepted" in e.evidence
    ]
    assert {e.channels: e.evidence["gain"] for e in closings} == pytest.approx(
        {(block.channels[column],): gain for column, gain in gains.items()}, rel=0.1
    )


def test_a_return_to_the_original_level_is_reported_after_recalibration():
    block, columns_by_volume = simulate_hourly_counts(42)
    block.values[DAY_15_ROW : DAY_15_ROW + 14 * 24, columns_by_volume[5]] *= 0.4
    events = ReducerRun(block).events
    assert "back at its old level" in events[-1].message
    assert not any("working again" in event.message for event in events)


def test_a_detector_that_fails_during_a_drift_is_reported():
    block, columns_by_volume = simulate_hourly_counts()
    block.values[DAY_15_ROW:, columns_by_volume[2:26:3]] = block.values[
        DAY_15_ROW - 3 : -3, columns_by_volume[2:26:3]
    ]
    block.values[DAY_15_ROW + 32 :, columns_by_volume[3]] *= 0.4
    run = ReducerRun(block)
    drift, fault = (event for event in run.openings if event.kind != "traffic")
    assert (drift.kind, fault.cause, fault.channels) == (
        "drift",
        "low",
        (block.channels[columns_by_volume[3]],),
    )
    assert to_elapsed_hours(fault.time) <= 32 + 12 and fault.time < run.get_closing(drift).time
