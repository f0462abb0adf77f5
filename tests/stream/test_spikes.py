"""One wild value must do no more harm than a gap, also before the model knows its channel."""

import numpy as np
import pandas as pd
import pytest
from monitored import simulate_hourly_counts

import sensorpca
from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.monitor.screening.spikes import SpikeFilter
from sensorpca.pca.block import Block
from sensorpca.stream.results import Forecast
from sensorpca.util.durations import HOUR

DAY_COUNT = 14
JOIN_ROW = 9 * 24


def make_unnamed_table():
    table, busiest = simulate_hourly_counts()
    table = table[: 24 * DAY_COUNT]
    channels = tuple(name.removesuffix(".count") for name in table.channels)
    return Block(table.times, channels, table.values), int(busiest[10])


def get_scales_and_forecasts(table):
    reducer = create_reducer(load_config(None, ["forecast.ahead=[1h]"]), HOUR, "UTC", filled=False)
    *_, forecast = (
        output for output in reducer.process_block(table) if isinstance(output, Forecast)
    )
    return reducer.model.basis.scale, forecast.values[-1, 0, 0]


@pytest.mark.parametrize("value", [4294967295, 65535, 123456])
@pytest.mark.parametrize(
    ("first_row", "spike_row"), [(0, 0), (0, 30), (0, 250), (JOIN_ROW, JOIN_ROW), (JOIN_ROW, 230)]
)
def test_a_spike_has_the_effect_of_a_gap(value, first_row, spike_row):
    table, column = make_unnamed_table()
    table.values[:first_row, column] = table.values[spike_row, column] = np.nan
    expected_scales, expected_forecasts = get_scales_and_forecasts(table)
    table.values[spike_row, column] = value
    scales, forecasts = get_scales_and_forecasts(table)
    np.testing.assert_allclose(scales, expected_scales, rtol=1e-3)
    assert forecasts[column] == pytest.approx(expected_forecasts[column], rel=0.1)


def find_spikes(rows, cuts=()):
    spike_filter = SpikeFilter()
    spike_filter.reindex_channels(tuple("abcdefghijkl"[: rows.shape[1]]))
    return np.vstack([spike_filter.find_spikes(part) for part in np.split(rows, cuts)])


def test_a_channel_on_a_higher_level_loses_only_its_first_value():
    rows = np.random.default_rng(0).uniform(1, 2, (50, 4)) * [1, 1, 1, 1e6]
    assert np.argwhere(find_spikes(rows)).tolist() == [[0, 3]]


def test_a_lasting_step_is_accepted_and_a_lasting_code_is_not():
    rows = np.full((40, 12), 10.0)
    rows[10:, 0], rows[10:, 1] = 1000, 65535
    is_spike = find_spikes(rows)
    assert np.flatnonzero(is_spike[:, 0]).tolist() == [10, 11, 12, 13]
    assert is_spike[10:, 1].all() and not is_spike[:, 2:].any()


def test_spikes_do_not_depend_on_batching():
    rows = np.random.default_rng(1).lognormal(0, 4, (200, 6))
    assert find_spikes(rows).any()
    np.testing.assert_array_equal(find_spikes(rows), find_spikes(rows, range(1, 200)))


@pytest.mark.parametrize(("value", "convert"), [(1e300, np.array), (4294967295, pd.DataFrame)])
def test_fit_leaves_out_a_wild_value(value, convert):
    rows = np.random.default_rng(2).normal(100, 10, (80, 5))
    rows[3, 2] = np.nan
    expected = sensorpca.fit(rows).eigenvalues
    rows[3, 2] = value
    analysis = sensorpca.fit(convert(rows))
    np.testing.assert_allclose(analysis.eigenvalues, expected)
    assert "Left out 1 impossible reading: 2 (1)." in analysis.warnings
