"""Measures the forecast error on the last fifth of a log, against four baseline forecasters.

Forecasts are those of `replay`, at 15, 30 and 60 minutes where the interval allows. All methods
are scored on the same readings: every physically possible one, whether or not the monitor trusts
it. The calendar baselines use whichever calendar scores better on those readings, and SNARIMAX
runs on a sample of the channels. Without a log, it measures time and memory instead.
"""

import time
from typing import NamedTuple

import forecast_peers as peers
import msgspec
import numpy as np
from common import Dataset, align_filled_outputs, create_parser, load_dataset, simulate_dataset
from threadpoolctl import threadpool_limits

from sensorpca.config.wiring import create_reducer
from sensorpca.forecast.settings import ForecastSettings
from sensorpca.pca.block import reindex_columns
from sensorpca.store.codec import encode
from sensorpca.stream.results import Forecast, Output, Results
from sensorpca.util.channels import get_measures
from sensorpca.util.durations import DAY, HOUR, MINUTE, Duration

DEFAULT_HORIZONS = 15 * MINUTE, 30 * MINUTE, HOUR
SNARIMAX_CHANNEL_COUNT = 12


class VirtualDetectorScore(NamedTuple):
    mae: float
    last_value_mae: float
    band_coverage: float


class ReducerForecasts(NamedTuple):
    """sensorpca's results for the scored intervals."""

    values: np.ndarray  # (horizons, 3, intervals, channels): forecast, low and high end of the band
    is_trusted: np.ndarray  # (intervals, channels): the readings that the monitor trusted
    virtual_scores: list[VirtualDetectorScore]  # one per horizon


def drop_impossible_values(dataset: Dataset):
    """Replace negative values and counts above the lane capacity by NaN, for the baselines."""
    values = dataset.table.values
    is_count = get_measures(dataset.table.channels) == "count"
    max_count = dataset.config.monitor.lane_capacity * dataset.interval / HOUR
    max_values = np.where(is_count, max_count, np.inf)
    return np.where((values < 0) | (values > max_values), np.nan, values)


def run_forecaster(dataset: Dataset, values, start_row) -> ReducerForecasts:
    """Run the reducer on `values`, and collect its forecasts for the rows from `start_row` on."""
    table = dataset.table
    horizons = dataset.config.forecast.ahead
    outputs = dataset.run_reducer(values, filled=True)
    row_by_time = {timestamp: row for row, timestamp in enumerate(table.times[start_row:].tolist())}
    forecasts = np.full((len(horizons), 3, len(row_by_time), len(table.channels)), np.nan)
    virtual_forecasts: list[list[tuple]] = [[] for _ in horizons]
    for output in outputs:
        if not isinstance(output, Forecast):
            continue
        for origin_index, horizon_index in np.ndindex(output.values.shape[:2]):
            origin_time = output.times[origin_index]
            target_time = origin_time + horizons[horizon_index]
            if target_time in row_by_time:
                forecasts[horizon_index, :, row_by_time[target_time]] = reindex_columns(
                    output.values[origin_index, horizon_index], output.channels, table.channels
                )
                virtual_forecasts[horizon_index].append(
                    (origin_time, target_time, output.virtual[origin_index, horizon_index])
                )
    filled_values, is_estimated = align_filled_outputs(table, outputs)
    is_trusted = ~np.isnan(filled_values) & ~is_estimated
    virtual_by_time = collect_virtual_detectors(outputs)
    virtual_scores = [
        score_virtual_forecasts(horizon_forecasts, virtual_by_time)
        for horizon_forecasts in virtual_forecasts
    ]
    return ReducerForecasts(forecasts, is_trusted[start_row:], virtual_scores)


def collect_virtual_detectors(outputs: list[Output]):
    """Return the values of the virtual detectors by timestamp."""
    return {
        timestamp: row
        for output in outputs
        if isinstance(output, Results)
        for timestamp, row in zip(output.times.tolist(), output.virtual, strict=True)
    }


def score_virtual_forecasts(forecasts, virtual_by_time) -> VirtualDetectorScore:
    """Score one horizon's forecasts, except those across a change of the component count."""
    samples = []
    for origin_time, target_time, (forecast, low, high) in forecasts:
        actual = virtual_by_time[target_time]
        if len(actual) == len(forecast):
            last_value_error = abs(virtual_by_time[origin_time] - actual)
            is_in_band = (low <= actual) & (actual <= high)
            samples.append(np.array([abs(forecast - actual), last_value_error, is_in_band]))
    stacked = np.hstack(samples)
    return VirtualDetectorScore(*stacked[:, ~np.isnan(stacked).any(axis=0)].mean(axis=1))


def compute_mae(forecasts, actual, mask):
    return np.abs(forecasts - actual)[mask].mean()


def compare_with_baselines(dataset: Dataset, seed):
    rng = np.random.default_rng(seed)
    interval = dataset.interval
    horizons = dataset.config.forecast.ahead or tuple(
        Duration(horizon) for horizon in DEFAULT_HORIZONS if horizon % interval == 0
    )
    dataset.config = msgspec.structs.replace(dataset.config, forecast=ForecastSettings(horizons))
    horizon_steps = [horizon // interval for horizon in horizons]
    times = dataset.table.times
    start_row = len(dataset.table) * 4 // 5
    values = drop_impossible_values(dataset)
    actual = values[start_row:]
    measures = get_measures(dataset.table.channels)

    ours = run_forecaster(dataset, dataset.table.values, start_row)
    values_with_gaps = np.where(rng.random(values.shape) < 0.1, np.nan, dataset.table.values)
    ours_with_gaps = run_forecaster(dataset, values_with_gaps, start_row)
    calendars = peers.compute_calendar_slots(times, dataset.config.timezone)
    last_value = peers.forecast_last_value(values, start_row, horizon_steps)
    # Each baseline is a list of variants, of which the best one counts.
    baselines = {
        "calendar + regression": [
            peers.forecast_calendar_regression(values, start_row, horizon_steps, slots)
            for slots in calendars
        ],
        "calendar mean": [
            peers.forecast_calendar_mean(values, start_row, horizon_steps, slots)
            for slots in calendars
        ],
        "last value": [last_value],
    }
    # The baselines count horizons in rows, so forecasts across omitted rows are not compared.
    is_contiguous = [
        times[start_row:] - times[start_row - steps : -steps] == steps * interval
        for steps in horizon_steps
    ]
    is_comparable = ~np.isnan(actual + sum(sum(variants) for variants in baselines.values()))
    is_comparable &= np.array(is_contiguous)[..., None]

    for measure in np.unique(measures):
        columns = np.flatnonzero((measures == measure) & (is_comparable[0].mean(axis=0) > 0.5))
        sample = np.sort(rng.permutation(columns)[:SNARIMAX_CHANNEL_COUNT])
        snarimax = peers.forecast_snarimax(
            values[:, sample], start_row, horizon_steps, DAY // interval
        )
        # Where SNARIMAX still diverges, the last value replaces its forecast.
        is_bounded = np.abs(snarimax) <= 2 * np.nanmax(values[:, sample], axis=0)
        snarimax = np.where(is_bounded, snarimax, last_value[..., sample])
        for horizon_index, horizon in enumerate(horizons):
            forecast, low, high = ours.values[horizon_index]
            forecast_with_gaps, _, _ = ours_with_gaps.values[horizon_index]
            is_selected = is_comparable[horizon_index] & (measures == measure)
            is_scored = is_selected & ~np.isnan(forecast + forecast_with_gaps)
            is_scored_and_trusted = is_scored & ours.is_trusted
            our_mae = compute_mae(forecast, actual, is_scored)
            print(
                f"{measure or 'values'}, {horizon} ahead: MAE {our_mae:.3f};"
                f" {is_scored.sum() / is_selected.sum():.1%} of {is_selected.sum():,}"
                f" readings forecast, {ours.is_trusted[is_scored].mean():.1%} of them trusted"
            )
            for name, variants in baselines.items():
                peer_mae, peer_trusted_mae = (
                    min(compute_mae(variant[horizon_index], actual, mask) for variant in variants)
                    for mask in (is_scored, is_scored_and_trusted)
                )
                ratio = compute_mae(forecast, actual, is_scored_and_trusted) / peer_trusted_mae
                print(
                    f"  {name:24}{peer_mae:9.3f}  ours {our_mae / peer_mae - 1:+.1%},"
                    f" on trusted readings {ratio - 1:+.1%}"
                )
            sample_actual = actual[:, sample]
            sample_mask = is_scored[:, sample]
            peer_mae = compute_mae(snarimax[horizon_index], sample_actual, sample_mask)
            ratio = compute_mae(forecast[:, sample], sample_actual, sample_mask) / peer_mae
            name = f"SNARIMAX, {len(sample)} channels"
            print(f"  {name:24}{peer_mae:9.3f}  ours {ratio - 1:+.1%}")
            increase = compute_mae(forecast_with_gaps, actual, is_scored) / our_mae - 1
            coverage = ((low <= actual) & (actual <= high))[is_scored].mean()
            print(f"  with 10% of inputs missing {increase:+.1%}; inside the band {coverage:.1%}")
    for horizon, score in zip(horizons, ours.virtual_scores, strict=True):
        print(
            f"virtual detectors, {horizon} ahead: MAE {score.mae:.3f},"
            f" {score.mae / score.last_value_mae - 1:+.1%} against the last value;"
            f" inside the band {score.band_coverage:.1%}"
        )


def print_forecast_cost(detector_count):
    """Print the CPU time per 5-minute interval, and the state size, that three horizons add."""
    dataset, _ = simulate_dataset(detectors=detector_count, days=2, interval=5 * MINUTE, lost=0.02)
    table = dataset.table
    warm_up_row_count = len(table) * 2 // 3
    seconds_per_row = []
    for horizons in (), tuple(map(Duration, DEFAULT_HORIZONS)):
        config = msgspec.structs.replace(dataset.config, forecast=ForecastSettings(horizons))
        reducer = create_reducer(config, dataset.interval, "UTC", filled=True)
        with threadpool_limits(1):
            list(reducer.process_block(table[:warm_up_row_count]))
            start = time.process_time()
            for row in range(warm_up_row_count, len(table)):
                list(reducer.process_without_refresh(table[row : row + 1]))
        seconds_per_row.append((time.process_time() - start) / (len(table) - warm_up_row_count))
    base_seconds, forecasting_seconds = seconds_per_row
    state_mb = len(encode(reducer.forecaster)) / 1e6
    print(
        f"{len(table.channels)} channels: {1000 * (forecasting_seconds - base_seconds):.1f} ms"
        f" more than {1000 * base_seconds:.1f} ms an interval, and {state_mb:.1f} MB"
    )


def main():
    parser = create_parser(__doc__, log_nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.log:
        compare_with_baselines(load_dataset(arguments), arguments.seed)
    else:
        for detector_count in (84, 334, 667):
            print_forecast_cost(detector_count)


if __name__ == "__main__":
    main()
