"""Measures the error of `--filled` on hidden readings, against three other imputation methods.

Whole detector-days, then single cells, are hidden at random. Every method uses only the past
and the same interval's other channels, and is scored on the same cells after the warm-up.
"""

from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
from common import (
    Dataset,
    PeerPCA,
    align_filled_outputs,
    compute_channel_stds,
    create_parser,
    load_dataset,
)

from sensorpca.pca.basis import Basis
from sensorpca.util.channels import split_channel


def split_local_times(dataset: Dataset):
    """Return each row's local day index and minute of the day."""
    zone = ZoneInfo(dataset.config.timezone)
    datetimes = [datetime.fromtimestamp(time / 1000, zone) for time in dataset.table.times]
    days = np.array([local.toordinal() for local in datetimes])
    minutes = np.array([60 * local.hour + local.minute for local in datetimes])
    return days - days[0], minutes


def sample_hidden_mask(dataset: Dataset, unit, fraction, seed):
    """Mask a `fraction` of the single cells (`unit` "cells") or of the detector-days ("days")."""
    rng = np.random.default_rng(seed)
    if unit == "cells":
        return rng.random(dataset.table.values.shape) < fraction
    days, _ = split_local_times(dataset)
    detectors = [split_channel(channel)[0] for channel in dataset.table.channels]
    _, detector_indices = np.unique(detectors, return_inverse=True)
    is_day_hidden = rng.random((days[-1] + 1, detector_indices.max() + 1)) < fraction
    return is_day_hidden[days][:, detector_indices]


def impute_last_value(values):
    rows = np.where(np.isnan(values), 0, np.arange(len(values))[:, None])
    return np.take_along_axis(values, np.maximum.accumulate(rows), axis=0)


def impute_time_of_day_mean(values, slots):
    """Return the running mean of each row's slot, or of all rows where the slot has none yet."""

    def compute_running_mean(rows):
        counts = (~np.isnan(rows)).cumsum(axis=0)
        return np.nancumsum(rows, axis=0) / np.where(counts, counts, np.nan)

    means = np.empty_like(values)
    for slot in np.unique(slots):
        means[slots == slot] = compute_running_mean(values[slots == slot])
    return np.where(np.isnan(means), compute_running_mean(values), means)


def impute_incremental_pca(values, refresh_rows, stds):
    peer = PeerPCA(min(10, values.shape[1]), stds)
    estimates = np.full_like(values, np.nan)
    for start, stop in pairwise([0, *refresh_rows, len(values)]):
        if stop > start and hasattr(peer.pca, "components_"):
            estimates[start:stop] = peer.compute_reconstruction(values[start:stop])
        peer.learn_rows(values[start:stop])
    return estimates


def measure_imputation_errors(dataset: Dataset, unit, fraction=0.2, seed=0):
    """Return [RMSE, RMSE in standard deviations, MAE] by method, and sensorpca's coverage.

    Coverage is the fraction that sensorpca fills of the hidden cells that all peers fill.
    """
    actual = dataset.table.values
    is_hidden = sample_hidden_mask(dataset, unit, fraction, seed)
    values = np.where(is_hidden, np.nan, actual)
    stds = compute_channel_stds(actual)
    outputs = dataset.run_reducer(values, filled=True)
    refresh_times = [output.since for output in outputs if isinstance(output, Basis)]
    refresh_rows = dataset.table.times.searchsorted(refresh_times)
    _, minutes = split_local_times(dataset)
    our_estimates, _ = align_filled_outputs(dataset.table, outputs)
    peer_estimates = {
        "IncrementalPCA, mean fill": impute_incremental_pca(values, refresh_rows, stds),
        "last value": impute_last_value(values),
        "time-of-day mean": impute_time_of_day_mean(values, minutes // 15),
    }
    is_comparable = is_hidden & ~np.isnan(actual + sum(peer_estimates.values()))
    is_scored = is_comparable & ~np.isnan(our_estimates)
    if not is_scored.any():
        return {}, 0
    errors = {}
    for method, estimates in {"sensorpca": our_estimates, **peer_estimates}.items():
        absolute = np.abs(estimates - actual)[is_scored]
        standardised = np.abs((estimates - actual) / stds)[is_scored]
        errors[method] = np.array(
            [np.mean(absolute**2) ** 0.5, np.mean(standardised**2) ** 0.5, absolute.mean()]
        )
    return errors, is_scored.sum() / is_comparable.sum()


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--share", type=float, default=0.2, help="how much to hide")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dataset = load_dataset(arguments)
    for unit in ("days", "cells"):
        errors, coverage = measure_imputation_errors(dataset, unit, arguments.share, arguments.seed)
        print(f"{unit} hidden, {coverage:.1%} of them filled")
        titles = "".join(f"{title:>11}{'ours / this':>13}" for title in ("RMSE", "in SDs", "mean"))
        print(f"{'':28}{titles}")
        for method, method_errors in errors.items():
            pairs = zip(method_errors, errors["sensorpca"] / method_errors, strict=True)
            print(f"  {method:26}", *(f"{error:10.3f}{ratio:13.2f}" for error, ratio in pairs))


if __name__ == "__main__":
    main()
