import numpy as np
import pytest
from monitored import simulate_hourly_counts, simulate_traffic_block
from support import MONDAY

from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.forecast.forecaster import Forecaster
from sensorpca.monitor.drift.daily import Daily
from sensorpca.monitor.incidents import Event
from sensorpca.pca.block import Block
from sensorpca.store.codec import encode
from sensorpca.stream.results import Filled, Forecast, Results
from sensorpca.stream.summary import summarise_reducer
from sensorpca.util.durations import DAY, HOUR


def make_reducer(*settings, filled=False):
    return create_reducer(load_config(None, settings), HOUR, "UTC", filled)


def select_outputs(outputs, output_type):
    return [output for output in outputs if isinstance(output, output_type)]


def make_table_with_replaced_ids(day_count):
    """20 detectors, of which one gets a new id every 3 days."""
    table, _ = simulate_hourly_counts()
    values = np.tile(table.values[: 21 * 24, :20], (day_count // 21 + 1, 1))[: 24 * day_count]
    generations = (np.arange(len(values))[:, None] // 72 + np.arange(20)) // 20
    columns = {
        f"D{detector:02}-{generation}.count": np.where(
            generations[:, detector] == generation, values[:, detector], np.nan
        )
        for detector in range(20)
        for generation in np.unique(generations[:, detector])
    }
    times = MONDAY + HOUR * np.arange(len(values))
    return Block(times, tuple(columns), np.column_stack(list(columns.values())))


@pytest.mark.slow
def test_the_state_stops_growing_while_ids_are_replaced():
    table, sizes = make_table_with_replaced_ids(240), []
    reducer = make_reducer(filled=True)
    for start in (0, 120 * 24):
        list(reducer.process_block(table[start : start + 120 * 24]))
        sizes.append(len(encode(reducer)))
        assert 20 < len(reducer.active_channels.channels) <= 33
    assert sizes[1] < 1.05 * sizes[0]


def test_results_do_not_depend_on_the_columns_of_channels_that_have_not_reported():
    table, reducer, outputs = make_table_with_replaced_ids(30), make_reducer(), []
    for row in range(len(table)):
        channels = tuple(np.array(table.channels)[~np.isnan(table.values[: row + 1]).all(axis=0)])
        block = table[row : row + 1]
        outputs += reducer.process_block(
            Block(block.times, tuple(map(str, channels)), block.select_channels(channels))
        )
    expected = list(make_reducer().process_block(table))
    assert select_outputs(outputs, Event) == select_outputs(expected, Event)
    np.testing.assert_allclose(
        np.vstack([results.figures for results in select_outputs(outputs, Results)]),
        np.vstack([results.figures for results in select_outputs(expected, Results)]),
    )


def test_one_blockage_does_not_move_the_headline():
    table, _ = simulate_traffic_block()
    table = Block(table.times, table.channels, table.values.copy())
    clean, blocked = make_reducer("model.components=8"), make_reducer("model.components=8")
    list(clean.process_block(table))
    table.values[22 * 24 + 8 : 22 * 24 + 11, 1:30:3] = 90  # occupancies
    days = select_outputs(blocked.process_block(table), Daily)
    summary, expected = (summarise_reducer("", reducer, 0) for reducer in (blocked, clean))
    assert days[-2].explained < expected.explained - 0.2
    assert summary.explained == np.median([day.explained for day in days[-7:]])
    assert summary.explained == pytest.approx(expected.explained, abs=0.02)


def test_no_estimate_of_occupancy_exceeds_100():
    table, _ = simulate_hourly_counts()
    level = table.values[:, :12] / table.values[:, :12].max(axis=0) * 95
    level[5, 0], level[-48:, 0] = 100.3, np.nan
    level[-48:, 1:] = np.minimum(level[-48:, 1:] * 1.6, 98)
    level[:, 1:] /= 2
    level[-48:, 1:] *= 2
    channels = tuple(f"D{index:02}.occupancy" for index in range(12))
    outputs = make_reducer(filled=True).process_block(Block(table.times, channels, level))
    filled = select_outputs(outputs, Filled)
    assert max(part.block.values[part.estimated].max(initial=0) for part in filled) == 100


def test_forecasts_that_are_turned_on_later_cover_silent_channels():
    table, busiest = simulate_hourly_counts()
    column, reducer = busiest[0], make_reducer()
    truth = table.values[:, column].copy()
    table.values[20 * 24 :, column] = np.nan
    list(reducer.process_block(table[: 21 * 24]))
    reducer.forecaster = Forecaster.from_settings(
        load_config(None, ["forecast.ahead=[1h]"]).forecast, HOUR
    )
    parts = select_outputs(reducer.process_block(table[21 * 24 :]), Forecast)
    forecast, low, high = np.vstack([part.values[:, 0, :, column] for part in parts])[:-1].T
    outcome = truth[21 * 24 + 1 :]
    assert np.abs(forecast - outcome).mean() < 0.15 * outcome.mean()
    assert np.mean((low <= outcome) & (outcome <= high)) > 0.6


def test_a_friday_saturday_weekend_gives_the_results_of_the_usual_one_a_day_later():
    table, _ = simulate_hourly_counts()
    expected = list(make_reducer().process_block(table))
    earlier = Block(table.times - DAY, table.channels, table.values)
    reducer = make_reducer("calendar.weekend=[fri, sat]")
    outputs = list(reducer.process_block(earlier))
    assert [event.time + DAY for event in select_outputs(outputs, Event)] == [
        event.time for event in select_outputs(expected, Event)
    ]
    np.testing.assert_array_equal(
        *([day.expected for day in select_outputs(each, Daily)] for each in (outputs, expected))
    )
    saturday_level = reducer.expectation.profile.mean[-96:]
    assert np.nanmean(saturday_level) == pytest.approx(
        table.values.reshape(24, 24, -1)[6::7].mean(), rel=0.05
    )
