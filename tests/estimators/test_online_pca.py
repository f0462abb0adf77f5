import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from river import checks, linear_model
from sklearn.decomposition import PCA
from support import STRAHOV_COVARIANCE, generate_low_rank

from sensorpca import OnlinePCA

NEVER = 10**9


def fit_pca(rows, n_components=3, **settings):
    pca = OnlinePCA(n_components, **{"refresh_every": NEVER, **settings})
    pca.learn_many(rows)
    pca.refresh()
    return pca


def compute_descending_eigenvalues(matrix):
    return np.linalg.eigvalsh(matrix)[::-1]


@pytest.mark.parametrize(
    "pca",
    [
        OnlinePCA(2, refresh_every=10),
        OnlinePCA(0.9, "covariance", "principal", half_life=50, refresh_every=7),
    ],
)
def test_passes_rivers_checks(pca):
    checks.check_estimator(pca)


@given(
    split_indices=st.lists(st.integers(0, 2600), max_size=8),
    refresh_every=st.sampled_from([37, 600, NEVER]),
    offset=st.sampled_from([0, 1e9]),
    matrix=st.sampled_from(["covariance", "correlation"]),
)
def test_eigenvalues_equal_numpys_for_any_batches(split_indices, refresh_every, offset, matrix):
    rows = generate_low_rank(2600, 8) + offset
    pca = OnlinePCA(8, matrix, refresh_every=refresh_every)
    for batch in np.split(rows, sorted(split_indices)):
        pca.learn_many(batch)
    pca.refresh()
    expected_matrix = (np.cov if matrix == "covariance" else np.corrcoef)((rows - offset).T)
    np.testing.assert_allclose(
        pca.eigenvalues, compute_descending_eigenvalues(expected_matrix), rtol=1e-8
    )


def test_autocorrelation_uses_raw_second_moments():
    rows = generate_low_rank(300, 6)
    pca = fit_pca(rows, 6, matrix="autocorrelation")
    np.testing.assert_allclose(
        pca.eigenvalues, compute_descending_eigenvalues(rows.T @ rows / 300), rtol=1e-7
    )
    np.testing.assert_allclose(pca.transform_many(rows), rows @ pca.loadings)


def test_forgetting_equals_numpys_weighted_covariance():
    rows = generate_low_rank(1500, 5)
    weights = 0.5 ** (np.arange(1500)[::-1] / 70.5)
    pca = fit_pca(rows, 5, matrix="covariance", half_life=70.5, refresh_every=100)
    expected = compute_descending_eigenvalues(np.cov(rows.T, aweights=weights))
    np.testing.assert_allclose(pca.eigenvalues, expected, rtol=1e-9)


def test_principal_scores_equal_scikit_learns():
    rows = generate_low_rank(500, 12)
    pca = fit_pca(rows, matrix="covariance", axes="principal", refresh_every=50)
    scores = pca.transform_many(rows)
    expected = PCA(3).fit_transform(rows)
    np.testing.assert_allclose(scores * np.sign(scores[0] * expected[0]), expected, atol=1e-9)


def test_strahov_tunnel_eigenvalues_and_loadings():
    whitened = (
        np.linalg.qr(generate_low_rank(200, 5, 5) - generate_low_rank(200, 5, 5).mean(axis=0))[0]
        * 199**0.5
    )
    pca = fit_pca(whitened @ np.linalg.cholesky(STRAHOV_COVARIANCE).T, 0.99, matrix="covariance")
    np.testing.assert_allclose(pca.eigenvalues, [2222.2, 348.8, 73.6], atol=0.06)
    np.testing.assert_allclose(pca.loadings[:, 0], [0.096, 0.053, 0.032, 0.993, 0.025], atol=1e-3)
    np.testing.assert_allclose(pca.loadings[:, 1], [0.112, 0.991, 0.013, -0.065, 0.023], atol=1e-3)


def test_five_point_example_eigenvalues_and_loadings():
    pca = fit_pca([(101, 16), (105, 18), (103, 42), (98, 23), (93, 6)], 1.0, matrix="covariance")
    np.testing.assert_allclose(pca.eigenvalues, [184, 14])
    np.testing.assert_allclose(pca.loadings[:, 0], [0.2169, 0.9762], atol=1e-4)


def test_single_row_gives_no_basis():
    pca = fit_pca(np.array([[1.0, 2, 3]]), 2)
    assert pca.transform_one({0: 1.0}) == {}
    assert pca.transform_many(np.ones((4, 3))).shape == (4, 0)


def test_the_first_basis_comes_after_warm_up():
    pca = OnlinePCA(2, refresh_every=10, warm_up=25)
    rows = generate_low_rank(25, 4)
    pca.learn_many(rows[:24])
    assert pca.eigenvalues.size == 0
    pca.learn_one(dict(enumerate(rows[24])))
    assert list(pca.transform_one(dict(enumerate(rows[0])))) == ["vd1", "vd2"]


@pytest.mark.parametrize(("offset", "dtype"), [(1e9, np.float64), (1e4, np.float32)])
def test_loadings_are_invariant_to_offset(offset, dtype):
    rows = generate_low_rank(800, 6)
    shifted = fit_pca((rows + offset).astype(dtype), refresh_every=100)
    np.testing.assert_allclose(
        shifted.loadings, fit_pca(rows, refresh_every=100).loadings, atol=1e-4
    )


def test_unknown_and_always_empty_channels_are_ignored():
    rows = generate_low_rank(100, 4)
    pca = fit_pca(np.column_stack([rows, np.full(100, np.nan)]), 2)
    assert pca.channels == [0, 1, 2, 3]
    scores = pca.transform_one({**dict(enumerate(rows[0])), 4: np.nan, "new": 5.0})
    assert list(scores.values()) == pytest.approx(fit_pca(rows, 2).transform_many(rows)[0])


def test_transform_does_not_mutate_state():
    rows = generate_low_rank(100, 6)
    pca = fit_pca(rows)
    reference = pickle.loads(pickle.dumps(pca))
    rows_with_gaps = np.where(rows > 53, np.nan, rows)
    pca.transform_many(rows_with_gaps * 3)
    pca.transform_one({0: 1.0, 1: None, "new": 2.0})
    for estimator in (pca, reference):
        estimator.learn_many(rows_with_gaps)
        estimator.refresh()
    np.testing.assert_array_equal(
        pca.transform_many(rows_with_gaps), reference.transform_many(rows_with_gaps)
    )


def test_row_below_min_coverage_is_not_transformed():
    rows = generate_low_rank(100, 12)
    pca = fit_pca(rows)
    rows[0, 2:] = np.nan
    assert pca.transform_one(dict(enumerate(rows[0]))) == {}
    assert np.isnan(pca.transform_many(rows[:2])).tolist() == [[True] * 3, [False] * 3]


def test_state_size_is_independent_of_row_count():
    pca = OnlinePCA(2, refresh_every=NEVER)
    rows = generate_low_rank(10_240, 4)
    pca.learn_many(rows)
    initial_size = len(pickle.dumps(pca))
    for _ in range(100):
        pca.learn_many(rows)
    assert len(pickle.dumps(pca)) < 1.05 * initial_size


def test_results_with_gaps_do_not_depend_on_batching():
    rows = generate_low_rank(700, 10)
    rows[np.random.default_rng(1).random(rows.shape) < 0.2] = np.nan
    rows[:300, 7] = np.nan
    row_pca, batch_pca = (OnlinePCA(0.9, half_life=200, refresh_every=60) for _ in range(2))
    for row in rows:
        row_pca.learn_one(dict(enumerate(row)))
    batch_pca.learn_many(rows)
    np.testing.assert_array_equal(row_pca.loadings, batch_pca.loadings)


def test_output_frame_type_matches_input():
    rows = generate_low_rank(60, 3, rank=2, noise=0)
    frame = pd.DataFrame(rows, columns=list("abc"), index=range(100, 160))
    pca = fit_pca(frame, 2)
    scores = pca.transform_many(frame[["c", "a", "b"]])
    pd.testing.assert_frame_equal(pca.inverse_transform_many(scores[["vd2", "vd1"]]), frame)
    polars_scores = pca.transform_many(pl.DataFrame(rows, schema=list("abc")))
    assert polars_scores.columns == ["vd1", "vd2"]
    np.testing.assert_allclose(polars_scores.to_numpy(), scores)


def test_learn_many_does_not_alias_input_array():
    rows = generate_low_rank(100, 4)
    buffer = np.empty((10, 4))
    pca = OnlinePCA(2, refresh_every=NEVER)
    for batch in np.split(rows, 10):
        buffer[:] = batch
        pca.learn_many(buffer)
    pca.refresh()
    np.testing.assert_array_equal(pca.eigenvalues, fit_pca(rows, 2).eigenvalues)


def test_works_in_a_river_pipeline():
    model = OnlinePCA(3, refresh_every=50) | linear_model.LinearRegression()
    errors = []
    for *x, y in generate_low_rank(1500, 9) - 50:
        errors.append(abs(model.predict_one(dict(enumerate(x))) - y))
        model.learn_one(dict(enumerate(x)), y)
    assert np.mean(errors[-200:]) < 0.2 * np.mean(errors[:50])


@pytest.mark.parametrize(
    "settings", [{"n_components": 0}, {"n_components": 1.5}, {"matrix": "cov"}, {"half_life": -1}]
)
def test_invalid_parameters_are_rejected(settings):
    with pytest.raises(ValueError, match=next(iter(settings)).removeprefix("n_")):
        OnlinePCA(**settings)


def test_row_cache_detects_mutated_input_dict():
    rows = generate_low_rank(40, 4)
    pca = OnlinePCA(2, refresh_every=10)
    reference = OnlinePCA(2, refresh_every=10)
    x = {}
    for index, row in enumerate(rows):
        new_row = dict(enumerate(row[: 3 + (index > 15)]))
        pca.transform_one(x)
        x.update(new_row)
        if index % 2:
            assert pca.transform_one(x) == reference.transform_one(new_row)
        pca.learn_one(x)
        reference.learn_many(np.array([[*new_row.values()]]))
    assert pca.channels == [0, 1, 2, 3]
    np.testing.assert_array_equal(pca.loadings, reference.loadings)
