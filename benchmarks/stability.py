"""Measures the jump of virtual detectors at a refresh, and the variance they explain the next day.

A jump is the root mean square change of one virtual detector when the rows since the last
refresh are projected on the old and on the new basis, in that detector's standard deviations
over the last 14 days. sensorpca and the peer refresh at the same times, on the same rows.
"""

import copy

import numpy as np
from common import Dataset, PeerPCA, compute_channel_stds, create_parser, load_dataset

from sensorpca.pca.block import Block, reindex_columns
from sensorpca.pca.online.model import Model
from sensorpca.util.durations import DAY


def compute_jumps(old_scores, new_scores, is_recent):
    """Return each virtual detector's jump. `is_recent` masks the rows since the last refresh."""
    new_scores = new_scores[:, : old_scores.shape[1]]  # the component count may have grown
    is_scored = ~np.isnan(old_scores + new_scores).any(axis=1)
    if not (is_scored & is_recent).any():
        return []
    rms_change = np.sqrt(((new_scores - old_scores)[is_scored & is_recent] ** 2).mean(axis=0))
    return rms_change / new_scores[is_scored].std(axis=0)


def collect_model_snapshots(dataset: Dataset) -> list[Model]:
    """Copy the model after each refresh. A shallow copy suffices: basis and filler are frozen."""
    model = Model(dataset.config.model, dataset.interval)
    snapshots: list[Model] = []
    for span in model.iter_spans(dataset.table):
        if model.basis and (not snapshots or snapshots[-1].basis is not model.basis):
            snapshots.append(copy.copy(model))
        model.learn(span)
    return snapshots


def project_block(model: Model, block: Block):
    assert model.basis
    imputed, _ = model.fill(block.select_channels(model.channels))
    return model.basis.project(imputed)


def measure_stability(dataset: Dataset):
    """Return, by method, the 95th percentile of the jumps and the explained variance."""
    table = dataset.table
    times = table.times
    values = table.values
    stds = compute_channel_stds(values)
    models = collect_model_snapshots(dataset)
    if len(models) < 2:
        raise SystemExit("the log is too short for a refresh after the warm-up")
    bases = [model.basis for model in models if model.basis]
    peer = PeerPCA(bases[0].components, stds)
    boundaries = [0, *times.searchsorted([basis.since for basis in bases]), len(times)]
    our_jumps = []
    peer_jumps = []
    aligned_peer_jumps = []
    squared_errors = dict.fromkeys(("ours", "peer", "mean"), np.float64(0))
    for index, model in enumerate(models):
        previous_refresh_row, refresh_row, next_refresh_row = boundaries[index : index + 3]
        training_values = values[previous_refresh_row:refresh_row]
        previous_peer = copy.deepcopy(peer)
        peer.learn_rows(training_values)
        if index and not np.isnan(training_values).all():
            rows = np.arange(times.searchsorted(times[refresh_row - 1] - 14 * DAY), refresh_row)
            rows = rows[~np.isnan(values[rows]).all(axis=1)]
            is_recent = rows >= previous_refresh_row
            old_scores = project_block(models[index - 1], table[rows])
            new_scores = project_block(model, table[rows])
            our_jumps.extend(compute_jumps(old_scores, new_scores, is_recent))
            old_scores = previous_peer.transform(values[rows])
            new_scores = peer.transform(values[rows])
            signs = np.sign((previous_peer.pca.components_ * peer.pca.components_).sum(axis=1))
            peer_jumps.extend(compute_jumps(old_scores, new_scores, is_recent))
            aligned_peer_jumps.extend(compute_jumps(old_scores * signs, new_scores, is_recent))
        if next_refresh_row == refresh_row:
            continue
        test_block = table[refresh_row:next_refresh_row]
        restored = bases[index].restore(project_block(model, test_block))
        estimates = {
            "ours": reindex_columns(restored, model.channels, table.channels),
            "peer": peer.compute_reconstruction(test_block.values),
            "mean": peer.mean,
        }
        is_scored = ~np.isnan(test_block.values + estimates["ours"])
        for method, estimate in estimates.items():
            errors = ((test_block.values - estimate) / stds)[is_scored]
            squared_errors[method] += (errors**2).sum()
    our_explained = 1 - squared_errors["ours"] / squared_errors["mean"]
    peer_explained = 1 - squared_errors["peer"] / squared_errors["mean"]
    return {
        "sensorpca": (np.percentile(our_jumps, 95), our_explained),
        "IncrementalPCA": (np.percentile(peer_jumps, 95), peer_explained),
        "IncrementalPCA, signs aligned": (np.percentile(aligned_peer_jumps, 95), peer_explained),
    }


def main():
    arguments = create_parser(__doc__).parse_args()
    dataset = load_dataset(arguments, default_settings=["model.components=10", "model.refresh=1d"])
    results = measure_stability(dataset)
    our_jump, _ = results["sensorpca"]
    print(f"{'':32}{'jump, 95%':>10}{'ours / this':>13}{'explained':>11}")
    for method, (jump, explained) in results.items():
        print(f"{method:32}{jump:10.3f}{our_jump / jump:13.2f}{explained:11.3f}")


if __name__ == "__main__":
    main()
