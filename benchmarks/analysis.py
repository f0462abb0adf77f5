"""Compares `select` and `regress` with simple baselines on a log. Without one, times commands."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from common import Dataset, create_parser, load_dataset
from threadpoolctl import threadpool_limits

import sensorpca
from sensorpca.util.durations import DAY

TARGET_COUNT = 3


def compute_held_out_explained(column_sets, train, test):
    """For each set of columns, return the variance of `test` that least squares on it explains."""
    model = sensorpca.fit(train, 1.0)
    imputed = model.inverse(model.scores[~np.isnan(model.scores[:, 0])])
    mean = imputed.mean(axis=0)
    std = imputed.std(axis=0)
    scaled_train = (imputed - mean) / std
    scaled_test = (test - mean) / std
    covariance = scaled_train.T @ scaled_train
    explained = []
    for columns in map(np.unique, column_sets):
        squared_error = 0
        # Each row is regressed on those of the selected channels that are present in it.
        patterns, pattern_indices = np.unique(
            ~np.isnan(scaled_test[:, columns]), axis=0, return_inverse=True
        )
        for pattern_index, pattern in enumerate(patterns):
            present = columns[pattern]
            rows = scaled_test[pattern_indices == pattern_index]
            slopes = np.linalg.lstsq(covariance[np.ix_(present, present)], covariance[present])[0]
            squared_error += np.nansum((rows - rows[:, present] @ slopes) ** 2)
        explained.append(1 - squared_error / np.nansum(scaled_test**2))
    return explained


def select_by_largest_loading(loadings):
    """For each component, select the unselected channel with the largest absolute loading."""
    selected: list[int] = []
    for magnitudes in np.abs(loadings).T:
        magnitudes[selected] = -1
        selected.append(int(magnitudes.argmax()))
    return selected


def compare_with_baselines(dataset: Dataset):
    is_held_out = dataset.table.times // DAY % 4 == 3
    values = dataset.table.values
    values = values[:, np.ma.masked_invalid(values[~is_held_out]).std(axis=0).filled(0) > 0]
    train = values[~is_held_out]
    test = values[is_held_out]
    counts = [count for count in (5, 10, 20) if count < values.shape[1]]
    our_order = list(map(int, sensorpca.select(train, count=counts[-1]).chosen))
    baseline_order = select_by_largest_loading(sensorpca.fit(train, counts[-1]).loadings)
    column_sets = [order[:count] for count in counts for order in (our_order, baseline_order)]
    explained = compute_held_out_explained(column_sets, train, test)
    print("Variance explained on every fourth day, held out\nchannels  select  largest loading")
    for count, ours, baseline in zip(counts, explained[::2], explained[1::2], strict=True):
        print(f"{count:8}  {ours:6.3f}  {baseline:6.3f}")

    candidates = np.flatnonzero((~np.isnan(values[-len(values) // 5 :])).mean(axis=0) > 0.7)
    print("RMS error on the last fifth\ncolumn ahead components      PCR  least sq. persistence")
    for target in np.random.default_rng(0).choice(candidates, TARGET_COUNT, replace=False).tolist():
        for ahead in (0, 1):
            regression = sensorpca.regress(values, target, ahead=ahead)
            errors = "".join(f"{error:10.2f}" for error in list(regression.errors.values())[:3])
            print(f"{target:6} {ahead:5} {regression.components:9}{errors}", flush=True)


def measure_command(*arguments):
    """Run a sensorpca command, and return its wall-clock seconds."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "sensorpca", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def print_timings(directory):
    fit_directory = directory / "fit"
    store = directory / "replay"
    for detector_count, days in ((48, 14), (48, 140), (480, 14)):
        log = directory / "log.parquet"
        seconds = {}
        seconds["simulate"] = measure_command(
            "simulate", "--detectors", detector_count, "--days", days, "--lost", 0.02, "--out", log
        )
        seconds["fit"] = measure_command("fit", log, "--out", fit_directory)
        target = pl.read_csv(fit_directory / "channels.csv")["channel"][0]
        seconds["regress"] = measure_command("regress", log, "--target", target)
        seconds["select"] = measure_command("select", log)
        seconds["similar"] = measure_command("similar", fit_directory, "--days")
        seconds["restore"] = measure_command(
            "restore", fit_directory, "--out", directory / "back.csv", "--original", log
        )
        seconds["replay"] = measure_command("replay", log, "--filled", "--out", store)
        seconds["export"] = measure_command(
            "export", store, "--filled", "--out", directory / "export"
        )
        seconds["report"] = measure_command("report", store, "--out", directory / "report.html")
        timings = ", ".join(f"{name} {duration:.1f} s" for name, duration in seconds.items())
        print(f"{3 * detector_count} channels, {days} days of 5 minutes: {timings}", flush=True)
    for channel_count in (10_000, 100_000):
        log = directory / "wide.csv"
        np.savetxt(log, np.random.default_rng(0).random((50, channel_count)), "%.3f", ",")
        duration = measure_command("fit", log, "--out", fit_directory)
        print(f"{channel_count} channels, 50 rows: fit {duration:.1f} s")


def main():
    arguments = create_parser(__doc__, log_nargs="*").parse_args()
    if arguments.log:
        with threadpool_limits(1):
            compare_with_baselines(load_dataset(arguments))
    else:
        with tempfile.TemporaryDirectory() as directory:
            print_timings(Path(directory))


if __name__ == "__main__":
    main()
