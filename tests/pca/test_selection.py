"""The `auto` rule for the component count, and where it is the default."""

import numpy as np
import pytest
from support import generate_low_rank

from sensorpca import OnlinePCA, fit
from sensorpca.pca.block import Block
from sensorpca.pca.online.model import Model
from sensorpca.pca.selection import _estimate_noise_edge
from sensorpca.pca.settings import ModelSettings
from sensorpca.util.durations import HOUR


def generate_low_rank_rows(row_count, channel_count, rank, noise):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, channel_count))
    return signal + noise * rng.normal(size=(row_count, channel_count))


def collect_component_counts(model: Model, rows):
    channels = tuple(f"c{column}" for column in range(rows.shape[1]))
    counts = []
    for day_rows in np.split(rows, len(rows) // 24):
        model.learn(Block(model.now + HOUR * np.arange(24), channels, day_rows))
        counts += [model.basis.components] if model.basis else []
    return counts


@pytest.mark.parametrize("row_count", [100, 1000])
def test_noise_edge_matches_largest_eigenvalue_of_heteroscedastic_noise(row_count):
    rng = np.random.default_rng(0)
    variances = rng.uniform(0.1, 1, 400)
    noise = rng.normal(size=(row_count, 400)) * np.sqrt(variances)
    max_eigenvalue = np.linalg.norm(noise, 2) ** 2 / row_count
    assert _estimate_noise_edge(variances, row_count) == pytest.approx(max_eigenvalue, rel=0.05)


@pytest.mark.parametrize("shape", [(2000, 30), (200, 100), (100, 600)])
@pytest.mark.parametrize(("rank", "expected_count"), [(0, 2), (1, 2), (5, 5)])
def test_auto_recovers_rank_in_heteroscedastic_noise(shape, rank, expected_count):
    rows = generate_low_rank_rows(*shape, rank, noise=np.linspace(0.3, 1.5, shape[1]))
    assert fit(rows, "auto", quarantine=False).components == expected_count


def test_auto_respects_max_count_and_min_variance_share():
    assert fit(generate_low_rank_rows(1000, 200, 30, noise=0.1), "auto").components == 20
    rows = generate_low_rank_rows(1000, 200, 3, noise=0.01) + 0.05 * generate_low_rank(
        1000, 200, rank=2, seed=1
    )
    analysis = fit(rows, "auto", "covariance")
    assert analysis.eigenvalues[4] > 100 * analysis.eigenvalues[5] and analysis.shares[3] < 0.01
    assert analysis.components == 3


def test_auto_is_default_only_for_streams():
    rows = generate_low_rank_rows(24 * 40, 80, 4, noise=1.5)
    assert set(collect_component_counts(Model(ModelSettings(), HOUR), rows)) == {4}
    pca = OnlinePCA(refresh_every=len(rows))
    pca.learn_many(rows)
    assert len(pca.eigenvalues) == fit(rows).components == fit(rows, 0.9).components > 20


@pytest.mark.parametrize("initial_components", [0.9, 2, 7])
def test_reconfigure_retains_count_unless_components_is_set(initial_components):
    rows = generate_low_rank_rows(24 * 10, 80, 4, noise=1.5)
    model = Model(ModelSettings(initial_components), HOUR)
    count = collect_component_counts(model, rows)[-1]
    model.reconfigure(ModelSettings())
    assert set(collect_component_counts(model, rows)) == {count} != {4}
    model.reconfigure(ModelSettings("auto"))
    assert set(collect_component_counts(model, rows)) == {4}
