"""Recovery from renamed, excluded and removed detectors, all-zero areas and failures."""

import json
from functools import cache

import numpy as np
import polars as pl
import pytest
from feeds import Feed
from support import MONDAY

from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.daemon.recovery import _apply_config, _drop_excluded_channels
from sensorpca.formats.messages.payloads import (
    MAX_CONTAINERS,
    MAX_NEW_NAMES,
    MAX_PAYLOAD_BYTES,
    MAX_VALUES,
    PayloadDecoder,
)
from sensorpca.monitor.incidents import Event
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Block
from sensorpca.pca.online.model import Model
from sensorpca.stream.results import Filled, Results, Status
from sensorpca.util.durations import DAY, HOUR, MINUTE
from sensorpca_simulator import Scenario, Simulation

MEASURES = ["count", "occupancy", "speed"]


@cache
def simulate_block(days, interval=15 * MINUTE, detector_count=16):
    messages = pl.concat(Simulation(Scenario(detector_count, days, 3, interval)).messages())
    messages = messages.sort("time", "detector")
    names = messages["detector"].unique().sort()
    channels = tuple(f"{name}.{measure}" for name in names for measure in MEASURES)
    values = messages.select(MEASURES).to_numpy().reshape(-1, len(channels))
    return Block(MONDAY + interval * np.arange(len(values)), channels, values)


def find_row_index(table, days):
    return int(table.times.searchsorted(MONDAY + days * DAY))


class ReducerRun:
    def __init__(self, table, *settings):
        config = load_config(None, [r"detectors.group=^(J\d+)", *settings])
        self.reducer = create_reducer(config, int(table.times[1] - table.times[0]), "UTC", True)
        outputs = list(self.reducer.process_block(table))
        self.events = [output for output in outputs if isinstance(output, Event)]
        parts = [output for output in outputs if isinstance(output, Results)]
        self.status = np.concatenate([part.status for part in parts])
        self.vd1 = np.concatenate(
            [part.virtual[:, 0] if part.basis else part.times * np.nan for part in parts]
        )


def rename_channels(table, row, share=1.0):
    is_renamed = np.arange(len(table.channels)) < share * len(table.channels)
    old_values = table.values.copy()
    new_values = table.values[:, is_renamed].copy()
    old_values[row:, is_renamed] = new_values[:row] = np.nan
    names = tuple(f"new-{name}" for name in np.array(table.channels)[is_renamed])
    return Block(table.times, table.channels + names, np.hstack([old_values, new_values]))


@pytest.mark.parametrize("share", [1, 0.8125])
def test_mass_rename_restarts_model_and_emits_event(share):
    table = simulate_block(24)
    reference = ReducerRun(table)
    run = ReducerRun(rename_channels(table, find_row_index(table, 10.3), share))
    (restart_event,) = (
        event for event in run.events if event.kind == "model" and event.state == "open"
    )
    assert restart_event.cause == "new" and "do not continue" in restart_event.message
    later_rows = slice(find_row_index(table, 14), None)
    assert set(run.status[later_rows]) == {Status.ok}
    assert np.corrcoef(run.vd1[later_rows], reference.vd1[later_rows])[0, 1] > 0.98
    assert run.vd1[later_rows].std() == pytest.approx(reference.vd1[later_rows].std(), rel=0.15)
    assert len(run.reducer.model.channels) == len(table.channels)
    assert run.reducer.component_count <= reference.reducer.component_count + 2
    assert not run.reducer.incident_tracker.open


@pytest.mark.parametrize("day", [0.5, 1, 2, 2.9])
@pytest.mark.slow
def test_rename_during_warm_up_does_not_affect_model(day):
    table = simulate_block(12)
    reference = ReducerRun(table)
    run = ReducerRun(rename_channels(table, find_row_index(table, day)))
    later_rows = slice(find_row_index(table, 8), None)
    assert run.vd1[later_rows].std() == pytest.approx(reference.vd1[later_rows].std(), rel=0.1)
    assert len(run.reducer.model.channels) == len(table.channels)
    assert run.reducer.component_count <= reference.reducer.component_count + 2


@pytest.mark.parametrize(("detector_count", "faulty_count"), [(16, 13), (2, 2)])
def test_zero_speeds_are_not_learned_below_blind_area_threshold(detector_count, faulty_count):
    table = simulate_block(14, detector_count=detector_count)
    zeros = Block(table.times, table.channels, table.values.copy())
    zeros.values[find_row_index(table, 9.3) : find_row_index(table, 9.8), : 3 * faulty_count] = 0
    run = ReducerRun(zeros)
    later_rows = slice(find_row_index(table, 11), None)
    assert run.vd1[later_rows].std() == pytest.approx(
        ReducerRun(table).vd1[later_rows].std(), rel=0.05
    )
    assert "zero" in {event.cause for event in run.events}


def test_zero_speed_of_empty_lane_is_retained():
    table = simulate_block(4, 5 * MINUTE)
    run = ReducerRun(Block(table.times, table.channels, np.nan_to_num(table.values)))
    assert np.isnan(run.reducer.model.row_buffer.window[-1].values).mean() < 0.002


def test_renaming_half_of_channels_does_not_restart_model():
    table = simulate_block(24)
    run = ReducerRun(rename_channels(table, find_row_index(table, 10.3), 0.5), "model.components=4")
    assert not [event for event in run.events if event.kind == "model"]
    later_rows = slice(find_row_index(table, 14), None)
    assert np.corrcoef(run.vd1[later_rows], ReducerRun(table).vd1[later_rows])[0, 1] > 0.98


def test_spurious_channel_during_outage_neither_joins_nor_restarts_model():
    table = rename_channels(simulate_block(24), find_row_index(simulate_block(24), 10), 0.02)
    table.values[find_row_index(table, 10) : find_row_index(table, 15), :-1] = table.values[
        find_row_index(table, 15) :, -1
    ] = np.nan
    model = ReducerRun(table).reducer.model
    assert not model.restart_basis_number and table.channels[-1] not in model.channels


@pytest.mark.parametrize(("interval", "hour"), [(5 * MINUTE, 1), (5 * MINUTE, 8.25), (HOUR, 20)])
def test_all_zero_area_is_reported_and_not_learned(interval, hour):
    table = simulate_block(16, interval)
    zeros, gap = (Block(table.times, table.channels, table.values.copy()) for _ in range(2))
    rows = slice(find_row_index(table, 9 + hour / 24), find_row_index(table, 9.5 + hour / 24))
    zeros.values[rows] = 0
    gap.values[rows] = np.nan
    run = ReducerRun(zeros)
    gap_run = ReducerRun(gap)
    opened, closed = (event for event in run.events if event.kind in ("feed", "detector"))
    assert (opened.cause, opened.severity) == ("zero", "critical")
    assert opened.since == table.times[rows.start] >= opened.time - 2 * HOUR
    assert closed.time == table.times[rows.stop] + interval
    np.testing.assert_array_equal(run.vd1, gap_run.vd1)


def test_low_night_traffic_is_not_an_all_zero_area():
    run = ReducerRun(simulate_block(3, 20_000, 4))
    assert Status.blind not in run.status and not run.events


def test_retired_detector_has_its_incident_closed():
    table = simulate_block(24)
    values = table.values.copy()
    values[find_row_index(table, 8) : find_row_index(table, 22), :3] = np.nan
    run = ReducerRun(Block(table.times, table.channels, values), "model.retire_after=5d")
    opened, _, closed = (event for event in run.events if event.kind == "detector")
    assert opened.cause == "silent" and "taken as removed" in closed.message
    assert 5 * DAY <= closed.time - opened.since <= 6 * DAY
    assert table.channels[0] in run.reducer.model.channels  # it has rejoined


def send_rows(feed, table, rows):
    for time, row in zip(table.times[rows].tolist(), table.values[rows].tolist(), strict=True):
        values = {
            name: value for name, value in zip(table.channels, row, strict=True) if value == value
        }
        feed.send({"time": time, "values": values})


@pytest.mark.parametrize("is_faulty", [False, True])
def test_excluded_detector_is_removed_without_incident(is_faulty):
    table = simulate_block(12)
    settings = ["interval=15m", "model.components=3"]
    table = Block(table.times, table.channels, table.values.copy())
    table.values[find_row_index(table, 8) :, :3] *= np.nan if is_faulty else 1
    feed = Feed(*settings, now=MONDAY + 99 * DAY)
    name = table.channels[0].partition(".")[0]
    send_rows(feed, table, slice(find_row_index(table, 9)))
    assert len({event.incident for event in feed.get_events("detector")}) == is_faulty
    config = load_config(None, [*settings, f"detectors.exclude=^{name}$"])
    _apply_config(feed.pipeline.state, config, {})
    assert _drop_excluded_channels("default", feed.area, config)
    feed.pipeline.reload_routing()
    feed.outputs.clear()
    send_rows(feed, table, slice(find_row_index(table, 9), None))
    assert [event.state for event in feed.get_events() if event.kind != "traffic"] == [
        "closed"
    ] * is_faulty
    assert {output.block.channels for output in feed.get_outputs(Filled)} == {table.channels[3:]}
    assert {basis.channels for basis in feed.get_outputs(Basis)} == {table.channels[3:]}
    assert min(part.figures[:, 0].mean() for part in feed.get_outputs(Results)) > 0.9
    assert feed.pipeline.build_summary()["areas"]["default"]["channels"] == len(table.channels) - 3


def test_failed_area_retries_without_losing_readings(monkeypatch):
    table = simulate_block(5)
    reference, failing = (Feed("interval=15m", now=MONDAY + 99 * DAY) for _ in range(2))
    send_rows(reference, table, slice(None))

    def raise_memory_error(*_, **__):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Model, "_decompose", raise_memory_error)
        send_rows(failing, table, slice(find_row_index(table, 4)))
        assert "MemoryError" in failing.area.failure
        assert failing.area.reducer.model.learned_row_count == 0  # as at the last checkpoint
    send_rows(failing, table, slice(find_row_index(table, 4), None))
    failing.wait_until(failing.now + 10 * MINUTE)
    assert failing.area.failure is None
    assert failing.pipeline.build_summary() == reference.pipeline.build_summary()
    np.testing.assert_array_equal(
        failing.get_outputs(Results)[-1].virtual, reference.get_outputs(Results)[-1].virtual
    )


@pytest.mark.parametrize("item", [b"{}", b"[]", b"1.5", b'"ab"'])
@pytest.mark.slow
def test_payload_with_too_many_items_is_rejected_before_parsing(item):
    payload = b"[%b]" % b",".join([item] * (MAX_PAYLOAD_BYTES // (len(item) + 1) - 1))
    readings, (error,) = PayloadDecoder("UTC").decode_payload(payload)
    assert not readings and "the payload has over" in error


def test_max_size_payload_of_minimal_messages_is_within_limits():
    item = json.dumps({"ts": 1799046000, "detector": 1, "count": 1}, separators=",:").encode()
    count = MAX_PAYLOAD_BYTES // (len(item) + 1) - 1
    assert count < MAX_CONTAINERS and count * (item.count(b",") + 1) < MAX_VALUES


def test_payload_with_too_many_names_is_rejected_and_decoder_recovers():
    decoder = PayloadDecoder("UTC")
    names = dict.fromkeys(map(str, range(MAX_NEW_NAMES + 1)), 1)
    readings, (error,) = decoder.decode_payload(json.dumps({"time": 60, "values": names}).encode())
    assert not readings and "new names" in error
    assert decoder.decode_payload(b'{"time": 60, "values": {"A": 1}}') == ([(60_000, "A", 1)], [])
