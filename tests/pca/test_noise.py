from itertools import accumulate

import numpy as np
import pytest
from support import MONDAY

from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.pca.block import Block
from sensorpca.stream.summary import summarise_reducer
from sensorpca.util.durations import MINUTE

ROW_COUNT = 1440
CHANNEL_COUNT = 100
INTERVAL = 5 * MINUTE


def compute_summary(rows, components=2, batch_count=1):
    config = load_config(None, [f"model.components={components}", "monitor.quarantine=false"])
    reducer = create_reducer(config, INTERVAL, "UTC", filled=False)
    channels = tuple(f"c{column}" for column in range(rows.shape[1]))
    block = Block(MONDAY + INTERVAL * np.arange(len(rows)), channels, rows)
    for row_indices in np.array_split(np.arange(len(rows)), batch_count):
        list(reducer.process_block(block[row_indices]))
    return summarise_reducer("a", reducer, len(channels))


def generate_rows(residual_kind, noise_share):
    """Two strong components, plus a unit-variance residual with `noise_share` white noise."""
    rng = np.random.default_rng(0)
    white, innovations = rng.normal(size=(2, ROW_COUNT, CHANNEL_COUNT))
    residuals = {
        "autocorrelated": np.array(
            [
                *accumulate(
                    innovations, lambda previous, innovation: 0.97 * previous + 0.243 * innovation
                )
            ]
        ),
        "shared": innovations[:, :25] @ rng.normal(size=(25, CHANNEL_COUNT)) / 5,
    }
    signal = 2 * rng.normal(size=(ROW_COUNT, 2)) @ rng.choice([-1, 1], (2, CHANNEL_COUNT))
    return (
        100
        + signal
        + np.sqrt(noise_share) * white
        + np.sqrt(1 - noise_share) * residuals[residual_kind]
    )


@pytest.mark.parametrize(
    ("residual_kind", "noise_share"),
    [("autocorrelated", 1), ("autocorrelated", 0.5), ("autocorrelated", 0.1), ("shared", 0.1)],
)
def test_noise_share_excludes_autocorrelated_and_shared_variance(residual_kind, noise_share):
    assert compute_summary(generate_rows(residual_kind, noise_share)).noise == pytest.approx(
        noise_share, abs=0.08
    )


def test_noise_share_is_independent_of_gaps_and_batch_size():
    rows = generate_rows("autocorrelated", 0.5)[:700]
    rows[np.random.default_rng(1).random(rows.shape) < 0.2] = rows[400:430] = np.nan
    single_batch_share = compute_summary(rows).noise
    assert single_batch_share == pytest.approx(0.5, abs=0.08)
    assert compute_summary(rows, batch_count=333).noise == pytest.approx(single_batch_share)


def test_noise_share_is_none_with_few_rows_or_zero_residual():
    rows = generate_rows("autocorrelated", 1)
    assert compute_summary(rows[:300]).noise is None
    assert compute_summary(rows[:500, :3], components=3).noise is None
