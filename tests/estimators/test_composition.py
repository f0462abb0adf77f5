"""The estimators inside river's unions, products, mini-batch pipelines and scikit-learn wrapper."""

import operator
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from river import checks, compat, compose, linear_model, optim, preprocessing
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from support import generate_low_rank

from sensorpca import OnlinePCA, OnlinePCR, PCAAnomalyDetector

COLUMNS = list("abcdefgh")
ESTIMATOR_CLASSES = [OnlinePCA, OnlinePCR, PCAAnomalyDetector]
TABLE = generate_low_rank(1200, 9) - 50
ROWS = TABLE[:, :-1]
TARGETS = TABLE[:, -1]
ROWS_WITH_GAPS = np.where(np.random.default_rng(1).random(ROWS.shape) < 0.05, np.nan, ROWS)
ROWS_WITH_GAPS[[10, 300, 1190]] = np.nan  # blind rows

with_each_library = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def build_frame(library, rows, start=0):
    if library is pl:
        return pl.DataFrame(rows, schema=COLUMNS, orient="row", nan_to_null=True)
    return pd.DataFrame(rows, columns=COLUMNS, index=range(start, start + len(rows)))


def iterate_batches(library, rows, batch_size=20):
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        yield build_frame(library, rows[batch], start), library.Series(TARGETS[batch])


def build_dicts(rows):
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows.tolist()]


def learn_rows(estimator, rows):
    for x, y in zip(build_dicts(rows), TARGETS, strict=False):
        estimator.learn_one(x, y) if estimator._supervised else estimator.learn_one(x)
    return estimator


def learn_batch(estimator, X):
    estimator.learn_many(X, TARGETS[: len(X)]) if estimator._supervised else estimator.learn_many(X)


def compute_outputs(estimator):
    method_names = "predict_one", "score_one", "transform_one"
    name = next(name for name in method_names if hasattr(estimator, name))
    return [getattr(estimator, name)(x) for x in build_dicts(ROWS[:5])]


def compute_expected_columns(combine, virtual, a):
    if combine is operator.add:
        return {**virtual, "a": a}
    return {f"{name}*a": value * a for name, value in virtual.items()}


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("row_count", [0, 30, 130])
def test_a_clone_with_attributes_continues_independently(estimator_class, row_count):
    original = learn_rows(estimator_class(3, refresh_every=50), ROWS[:row_count])
    outputs_before = compute_outputs(original)
    clone = learn_rows(original.clone(include_attributes=True), ROWS[200:400])
    assert compute_outputs(original) == outputs_before != compute_outputs(clone)
    assert compute_outputs(learn_rows(original, ROWS[200:400])) == compute_outputs(clone)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_a_clone_never_ignores_new_parameters(estimator_class):
    estimator = estimator_class(3, refresh_every=50)
    with pytest.raises(ValueError, match="include_attributes=False"):
        estimator.clone({"n_components": 1}, include_attributes=True)
    clone = learn_rows(estimator.clone({"n_components": 1}), ROWS[:100])
    expected = learn_rows(estimator_class(1, refresh_every=50), ROWS[:100])
    assert compute_outputs(clone) == compute_outputs(expected)


@pytest.mark.parametrize("combine", [operator.add, operator.mul])
def test_unions_and_products_equal_the_standalone_transformer(combine):
    combined = combine(OnlinePCA(3, refresh_every=50), compose.Select("a"))
    combined = pickle.loads(pickle.dumps(learn_rows(combined, ROWS[:200])))
    (x,) = build_dicts(ROWS[:1])
    virtual = learn_rows(OnlinePCA(3, refresh_every=50), ROWS[:200]).transform_one(x)
    assert len(virtual) == 3
    assert combined.transform_one(x) == compute_expected_columns(combine, virtual, x["a"])


@with_each_library
@pytest.mark.parametrize("combine", [operator.add, operator.mul])
def test_mini_batch_unions_and_products_equal_the_standalone_transformer(library, combine):
    standalone = OnlinePCA(3, refresh_every=50)
    combined = combine(OnlinePCA(3, refresh_every=50), compose.Select("a"))
    for X, _ in iterate_batches(library, ROWS_WITH_GAPS[:400]):
        standalone.learn_many(X)
        combined.learn_many(X)
        virtual = standalone.transform_many(X)
        actual = combined.transform_many(X)
        virtual = {name: virtual[name].to_numpy() for name in ("vd1", "vd2", "vd3")}
        expected = compute_expected_columns(combine, virtual, X["a"].to_numpy())
        assert set(actual.columns) == set(expected)
        for name, values in expected.items():
            assert_allclose(actual[name].to_numpy(), values)
    assert virtual["vd1"].std() > 1


@with_each_library
@pytest.mark.parametrize("n_components", [3, 0.99, "kaiser"])
def test_a_mini_batch_pipeline_learns_through_warm_up_and_blind_rows(library, n_components):
    regression = linear_model.LinearRegression(optim.SGD(0.05))
    model = OnlinePCA(n_components, refresh_every=100) | preprocessing.StandardScaler() | regression
    errors = []
    for X, y in iterate_batches(library, ROWS_WITH_GAPS):
        errors.append(np.abs(model.predict_many(X).to_numpy() - y.to_numpy()))
        model.learn_many(X, y)
    assert np.isfinite(errors).all()
    assert np.median(errors[-10:]) < 0.3 * np.median(errors[:4])


@with_each_library
def test_blind_row_predictions_match_in_predict_one_and_predict_many(library):
    pca = OnlinePCA(3, refresh_every=100)
    model = learn_rows(pca | linear_model.LinearRegression(), ROWS_WITH_GAPS)
    rows = ROWS_WITH_GAPS[299:302]
    expected = [model.predict_one(x) for x in build_dicts(rows)]
    assert_allclose(model.predict_many(build_frame(library, rows)).to_numpy(), expected)
    t2 = pca.diagnose_many(build_frame(library, rows))["t2"].to_numpy()
    assert np.isnan(t2).tolist() == [False, True, False]


@with_each_library
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_a_final_step_learns_mini_batches_as_single_rows(library, estimator_class):
    estimator = estimator_class(3, refresh_every=70)
    model = compose.Select(*COLUMNS) | estimator
    for X, y in iterate_batches(library, ROWS_WITH_GAPS):
        model.learn_many(X, y)
    expected = compute_outputs(learn_rows(estimator_class(3, refresh_every=70), ROWS_WITH_GAPS))
    for actual_output, expected_output in zip(compute_outputs(estimator), expected, strict=True):
        assert actual_output == pytest.approx(expected_output)


@with_each_library
@pytest.mark.parametrize("combine", [operator.add, operator.mul])
def test_regressor_and_detector_accept_union_and_product_outputs(library, combine):
    def build_features():
        constant = compose.FuncTransformer(build_constant)
        return combine(OnlinePCA(3, refresh_every=100), constant)

    def build_constant(X):
        if isinstance(X, dict):
            return {"one": 1.0}
        return X.select(one=pl.repeat(1.0, len(X))) if library is pl else X[[]].assign(one=1.0)

    regressor = build_features() | OnlinePCR(3, refresh_every=50)
    detector = build_features() | PCAAnomalyDetector(3, "t2", refresh_every=50)
    for X, y in iterate_batches(library, ROWS_WITH_GAPS):
        regressor.learn_many(X, y)
        detector.learn_many(X)
    predictions = regressor.predict_many(build_frame(library, ROWS[:50], start=7))
    assert isinstance(predictions, library.Series)
    assert library is pl or predictions.index[0] == 7
    assert np.std(predictions.to_numpy() - TARGETS[:50]) < 0.3 * TARGETS.std()
    typical, extreme = build_dicts(np.array([ROWS[0], 20 * ROWS[0]]))
    assert 0 < detector.score_one(typical) < 10 < detector.score_one(extreme)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize(
    ("first_batch", "second_batch", "message"),
    [
        (build_frame(pd, ROWS), ROWS, "X is an array.* 'a'"),
        (build_frame(pl, ROWS), ROWS, "X is an array.* 'a'"),
        (pd.DataFrame(ROWS, columns=range(1, 9)), ROWS, "X is an array.* 1"),
        (ROWS, build_frame(pd, ROWS), "X has named columns.* 'a'"),
    ],
)
def test_arrays_and_named_columns_cannot_be_mixed(
    estimator_class, first_batch, second_batch, message
):
    estimator = estimator_class(3)
    learn_batch(estimator, first_batch)
    with pytest.raises(ValueError, match=message):
        learn_batch(estimator, second_batch)
    for name in {"transform_many", "diagnose_many", "predict_many"} & set(dir(estimator)):
        with pytest.raises(ValueError, match=message):
            getattr(estimator, name)(second_batch)


def test_the_regressor_learns_nothing_if_the_target_count_differs():
    model = OnlinePCR(3)
    with pytest.raises(ValueError, match=r"y must have shape \(1200,\)"):
        model.learn_many(ROWS, TARGETS[:-1])
    assert_array_equal(model.predict_many(ROWS[:2]), [0, 0])


def test_the_default_transformer_passes_rivers_checks():
    checks.check_estimator(OnlinePCA())


def test_the_scikit_learn_wrapper_equals_scikit_learn():
    pca = compat.convert_river_to_sklearn(OnlinePCA(3, "covariance", refresh_every=100))
    regressor = compat.convert_river_to_sklearn(OnlinePCR(3, "covariance", refresh_every=100))
    expected = cross_val_score(make_pipeline(PCA(3), LinearRegression()), ROWS, TARGETS, cv=3)
    for model in make_pipeline(pca, LinearRegression()), regressor:
        assert_allclose(cross_val_score(model, ROWS, TARGETS, cv=3), expected)
