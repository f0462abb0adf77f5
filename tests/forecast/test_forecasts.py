"""Forecasts of synthetic traffic, for which the optimal forecast is known."""

from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from feeds import Feed
from support import MONDAY, read_summary

from sensorpca.batch.replay import replay_logs
from sensorpca.cli.terminal import format_summary
from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.daemon.recovery import recover_pipeline
from sensorpca.forecast.network import QUANTILES, QuantileNetwork
from sensorpca.pca.block import Block, reindex_columns
from sensorpca.store.codec import decode, encode
from sensorpca.stream.reducer import Reducer
from sensorpca.stream.results import Forecast
from sensorpca.util.durations import DAY, HOUR
from sensorpca.util.errors import UserError

SETTINGS = "interval=1h", "model.warm_up=2d", "model.components=2", "forecast.ahead=[1h, 3h]"
CHANNELS = tuple(f"D{number:02}.count" for number in range(24))
ROW_COUNT = 24 * 21
LAST_WEEK_START = 24 * 14
AR_COEFFICIENT = 0.9
INNOVATION_STD = 20
NOISE_STD = 15


class Traffic(NamedTuple):
    block: Block
    daily_cycle: np.ndarray


class ForecastArrays(NamedTuple):
    """Both are (rows, horizons, quantiles, columns), indexed by the last row observed."""

    channel_values: np.ndarray
    virtual: np.ndarray


class ReferenceRun(NamedTuple):
    outputs: list
    state: bytes  # the encoded reducer before the last week


@cache
def generate_traffic() -> Traffic:
    """A daily cycle, plus an AR(1) deviation common to all channels, plus white noise."""
    rng = np.random.default_rng(1)
    shared = np.zeros((ROW_COUNT, 1))
    for row in range(1, ROW_COUNT):
        shared[row] = AR_COEFFICIENT * shared[row - 1] + rng.normal(0, INNOVATION_STD)
    daily_cycle = np.outer(
        500 - 250 * np.cos(np.arange(ROW_COUNT) * np.pi / 12), np.linspace(0.8, 1.5, 24)
    )
    values = (daily_cycle + shared + rng.normal(0, NOISE_STD, daily_cycle.shape)).round()
    return Traffic(Block(MONDAY + HOUR * np.arange(ROW_COUNT), CHANNELS, values), daily_cycle)


def make_reducer(*settings) -> Reducer:
    return create_reducer(load_config(None, [*SETTINGS, *settings]), HOUR, "UTC", filled=False)


def collect_forecasts(outputs) -> ForecastArrays:
    channel_values, virtual = (
        np.full((ROW_COUNT, 2, 3, column_count), np.nan) for column_count in (len(CHANNELS), 2)
    )
    for output in outputs:
        if isinstance(output, Forecast):
            rows = (output.times - MONDAY) // HOUR
            channel_values[rows] = reindex_columns(output.values, output.channels, CHANNELS)
            virtual[rows] = output.virtual
    return ForecastArrays(channel_values, virtual)


@cache
def run_reference() -> ReferenceRun:
    """Run a reducer on the uncorrupted traffic."""
    reducer = make_reducer()
    block = generate_traffic().block
    outputs = list(reducer.process_block(block[:LAST_WEEK_START]))
    state = encode(reducer)
    return ReferenceRun(outputs + list(reducer.process_block(block[LAST_WEEK_START:])), state)


def run_last_week(corrupt_values) -> ForecastArrays:
    block = generate_traffic().block[LAST_WEEK_START:]
    reducer = decode(run_reference().state, Reducer)
    corrupt_values(values := block.values.copy())
    return collect_forecasts(reducer.process_block(Block(block.times, CHANNELS, values)))


def compute_absolute_errors(forecasts, horizon_steps):
    """Return the last week's errors of `forecasts`, shape (rows, channels)."""
    return np.abs(
        forecasts[LAST_WEEK_START:-horizon_steps]
        - generate_traffic().block.values[LAST_WEEK_START + horizon_steps :]
    )


def test_forecasts_do_not_depend_on_later_readings():
    def corrupt_values(values):
        values[30:] *= 1.2

    for actual, expected in zip(
        run_last_week(corrupt_values), collect_forecasts(run_reference().outputs), strict=True
    ):
        np.testing.assert_array_equal(
            actual[LAST_WEEK_START : LAST_WEEK_START + 30],
            expected[LAST_WEEK_START : LAST_WEEK_START + 30],
        )
        assert (actual[LAST_WEEK_START + 30] != expected[LAST_WEEK_START + 30]).any()


@pytest.mark.parametrize("reading", [np.nan, 0, 1e15], ids=["silent", "dead", "absurd"])
def test_faulty_channel_is_forecast_from_other_channels(reading):
    def corrupt_values(values):
        values[:96, 0] = reading

    corrupted_errors, reference_errors = (
        compute_absolute_errors(forecasts.channel_values[:, 0, 0], 1)
        for forecasts in (run_last_week(corrupt_values), collect_forecasts(run_reference().outputs))
    )
    assert corrupted_errors[24:96, 0].mean() < 1.35 * reference_errors[24:96, 0].mean()
    assert corrupted_errors[:, 1:].mean() < 1.05 * reference_errors[:, 1:].mean()


def test_forecasts_recover_from_extreme_values_without_quarantine():
    block = generate_traffic().block[:LAST_WEEK_START]
    reducer = make_reducer("monitor.quarantine=false")
    values = block.values.copy()
    values[100, :3] = (1e15, -1e15, 1e-300)
    values[:, 3] = 0
    channel_values = collect_forecasts(
        reducer.process_block(Block(block.times, CHANNELS, values))
    ).channel_values[:LAST_WEEK_START]
    assert (
        np.isfinite(channel_values[48:]).all() and np.abs(channel_values[48:, :, 0, 3]).max() < 1e-3
    )
    error, reference_error = (
        np.abs(forecasts[LAST_WEEK_START - 73 : LAST_WEEK_START - 1, 0, 0] - block.values[-72:])[
            :, 4:
        ].mean()
        for forecasts in (channel_values, collect_forecasts(run_reference().outputs).channel_values)
    )
    assert error < 1.15 * reference_error


def test_forecasts_converge_to_profile_during_outage():
    def corrupt_values(values):
        values[5:29] = np.nan

    channel_values, virtual = run_last_week(corrupt_values)
    assert (
        np.isfinite(channel_values[LAST_WEEK_START:]).all()
        and np.isfinite(virtual[LAST_WEEK_START:]).all()
    )
    np.testing.assert_allclose(
        channel_values[LAST_WEEK_START + 28, 0, 0],
        generate_traffic().daily_cycle[LAST_WEEK_START + 29],
        atol=60,
    )


def test_forecasts_are_independent_of_batch_size_and_restarts():
    """Uses five-minute intervals, so that batches end mid-hour, and intermittent channels."""
    rng = np.random.default_rng(2)
    block = generate_traffic().block[:120]
    values = np.where(rng.random(block.values.shape) < 0.1, np.nan, block.values / 12)
    values[:70, 5] = values[90:94] = values[60:, 7] = np.nan
    block = Block(MONDAY + HOUR // 12 * np.arange(120), CHANNELS, values)
    settings = "interval=5m", "model.warm_up=4h", "model.refresh=2h", "forecast.ahead=[5m, 15m]"
    config = load_config(None, [*settings, "model.components=2"])
    runs = []
    for batch_size in 120, 7:
        reducer = create_reducer(config, HOUR // 12, "UTC", filled=False)
        outputs = []
        for row in range(0, 120, batch_size):
            outputs += reducer.process_block(block[row : row + batch_size])
            reducer = decode(encode(reducer), Reducer)
        forecasts = [output for output in outputs if isinstance(output, Forecast)]
        columns = (
            [forecast.virtual, reindex_columns(forecast.values, forecast.channels, CHANNELS)]
            for forecast in forecasts
        )
        runs.append(np.vstack([np.concatenate(pair, axis=-1) for pair in columns]))
    assert np.isfinite(runs[0][-1]).all()
    np.testing.assert_allclose(*runs, rtol=1e-9)


@pytest.fixture(scope="module")
def replay_directory(tmp_path_factory):
    """The output directory of a replay of the first two weeks."""
    directory = tmp_path_factory.mktemp("forecasts")
    block = generate_traffic().block[:LAST_WEEK_START]
    columns = {"time": block.times // 1000} | dict(zip(CHANNELS, block.values.T, strict=True))
    pl.DataFrame(columns).write_csv(log := directory / "log.csv")
    config = load_config(None, [*SETTINGS, "forecast.channels=^D0[12]$"])
    replay_logs([str(log)], config, directory / "out", filled=False)
    return directory / "out"


def test_status_reports_errors_of_published_forecasts(replay_directory):
    published = pl.read_csv(replay_directory / "forecast.csv").filter(ahead=3600)
    assert published.columns == ["time", "ahead", "vd1", "vd2", "D01.count", "D02.count"]
    assert published["time"][-1].startswith("2024-01-22T00:00")
    forecasts = published[:-1, 4:].to_numpy()
    values = generate_traffic().block.values[
        LAST_WEEK_START - len(published) : LAST_WEEK_START, 1:3
    ]
    weights = 0.5 ** (np.arange(len(forecasts))[::-1] / 168)
    error, last_value = (
        np.average(np.abs(item - values[1:]).mean(axis=1), weights=weights)
        for item in (forecasts, values[:-1])
    )
    summary = read_summary(replay_directory)
    (record,) = (
        item
        for item in summary["areas"]["default"]["forecast"]
        if (item["measure"], item["ahead"]) == ("count", 3600)
    )
    assert (record["error"], record["last_value"]) == pytest.approx((error, last_value), rel=1e-4)
    assert f"count 1h {error:.1f} {last_value:.1f}" in " ".join(format_summary(summary).split())


def run_warm_started_feed(replay_directory, *settings) -> Feed:
    feed = Feed(*SETTINGS, *settings, now=MONDAY + 30 * DAY)
    block = generate_traffic().block[LAST_WEEK_START : LAST_WEEK_START + 13]
    feed.pipeline = recover_pipeline(feed.config, replay_directory)
    for time, row in zip(block.times.tolist(), block.values.tolist(), strict=True):
        feed.send({"time": time // 1000, "values": dict(zip(CHANNELS, row, strict=True))})
    return feed


def test_warm_started_feed_matches_continued_replay(replay_directory):
    live = collect_forecasts(run_warm_started_feed(replay_directory).outputs)
    rows = slice(LAST_WEEK_START, LAST_WEEK_START + 10)
    for actual, expected in zip(live, collect_forecasts(run_reference().outputs), strict=True):
        np.testing.assert_allclose(actual[rows], expected[rows], rtol=1e-6, equal_nan=False)


def test_new_horizons_apply_immediately_and_empty_list_disables_forecasts(replay_directory):
    first = run_warm_started_feed(replay_directory, "forecast.ahead=[2h]").get_outputs(Forecast)[0]
    assert (first.times[0], first.ahead.tolist()) == (MONDAY + LAST_WEEK_START * HOUR, [2 * HOUR])
    np.testing.assert_allclose(
        first.values[0, 0, 0], generate_traffic().block.values[LAST_WEEK_START + 2], rtol=0.4
    )
    assert not run_warm_started_feed(replay_directory, "forecast.ahead=[]").get_outputs(Forecast)


def test_horizon_must_be_multiple_of_interval():
    config = load_config(None, ["forecast.ahead=[15m]"])
    with pytest.raises(UserError, match="15m is no multiple of interval 1h"):
        create_reducer(config, HOUR, "UTC", filled=False)


def test_backpropagation_matches_finite_differences():
    rng = np.random.default_rng(3)
    network = QuantileNetwork.from_linear_weights(np.zeros((5, 2, 3), np.float32))
    weights = network.weights = rng.normal(0, 0.3, len(network.weights))
    features = rng.normal(size=(20, 5))
    targets = rng.normal(size=(20, 2))
    targets[0, 1] = np.nan
    sample_weight = rng.random(20)

    def compute_loss(parameters):
        network.averaged_weights = parameters
        residuals = targets[..., None] - network.predict(features)
        pinball = np.maximum(QUANTILES * residuals, (QUANTILES - 1) * residuals) * [1, 0.5, 0.5]
        return np.nansum(pinball * sample_weight[:, None, None]) / 20

    gradient = network.compute_loss_gradient(features, targets, sample_weight)
    for perturbation in 1e-7 * rng.normal(size=(5, len(weights))):
        change = (compute_loss(weights + perturbation) - compute_loss(weights - perturbation)) / 2
        assert change == pytest.approx(gradient @ perturbation, rel=1e-4)
