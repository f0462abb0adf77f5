"""The public analysis functions, against NumPy, SciPy, scikit-learn and worked examples."""

from datetime import UTC, datetime, timedelta
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import STRAHOV_COVARIANCE, generate_low_rank

from sensorpca import fit, regress, restore, select, similar
from sensorpca.analysis.data import table
from sensorpca.util.errors import UserError


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(table, "PARTITION_CELL_COUNT", 700)


def generate_rows(covariance, row_count=200):
    """Return rows whose sample covariance is exactly `covariance`."""
    noise = np.random.default_rng(0).normal(size=(row_count, len(covariance)))
    whitened = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.sqrt(row_count - 1)
    return whitened @ np.linalg.cholesky(covariance).T


def insert_gaps(rows, share=0.15):
    return np.where(np.random.default_rng(1).random(rows.shape) < share, np.nan, rows)


def compute_eigenvalues(matrix):
    return np.linalg.eigvalsh(matrix)[::-1]


def create_hourly_frame(rows, timezone="UTC", start="2024-01-08"):
    return pd.DataFrame(rows, pd.date_range(start, periods=len(rows), freq="h", tz=timezone))


def test_fit_matches_strahov_tunnel_example():
    rows = generate_rows(STRAHOV_COVARIANCE)
    analysis = fit(rows, 0.99, "covariance")
    assert_allclose(analysis.eigenvalues, [2222.2, 348.8, 73.6, 4.2, 2.6], atol=0.06)
    assert_allclose(analysis.loadings[:, 0], [0.096, 0.053, 0.032, 0.993, 0.025], atol=1e-3)
    assert_allclose(analysis.loadings[:, 1], [0.112, 0.991, 0.013, -0.065, 0.023], atol=1e-3)
    assert_allclose(analysis.shares.cumsum()[:3], [0.838, 0.970, 0.997], atol=1e-3)
    assert analysis.components == 3
    assert select(rows, 0.95, "covariance").chosen == ("3", "1")
    assert "3 has 83% of all variance" in " ".join(analysis.warnings)


def test_fit_matches_five_point_example():
    analysis = fit([(101, 16), (105, 18), (103, 42), (98, 23), (93, 6)], 1, "covariance")
    assert_allclose(analysis.eigenvalues, [184, 14])
    assert_allclose(analysis.loadings[:, 0], [0.2169, 0.9762], atol=1e-4)
    assert analysis.warnings[0].startswith("Only 5 intervals")


def test_tennessee_eastman_missed_detection_rates_match_published(shared_data):
    directory = shared_data / "tennessee_eastman"
    analysis = fit(np.loadtxt(directory / "d00.dat.gz").T, 11)
    normal = analysis.project(np.loadtxt(directory / "d00_te.dat.gz"))
    t2_limit = np.sort(normal.t2)[-10]
    spe_limit = np.sort(normal.spe)[-10]
    published = np.loadtxt(
        directory / "published_pca_missed_detection.csv", delimiter=",", skiprows=1
    )
    for fault in (1, 4, 5, 10, 11, 14):
        rows = analysis.project(np.loadtxt(directory / f"d{fault:02}_te.dat.gz")[160:])
        missed_rates = (rows.t2 <= t2_limit).mean(), (rows.spe <= spe_limit).mean()
        assert_allclose(missed_rates, published[fault - 1, 1:], atol=0.03)


@pytest.mark.parametrize("shape", [(400, 9), (20, 300)], ids=["tall", "wide"])
@pytest.mark.parametrize("matrix", ["covariance", "correlation"])
def test_fit_equals_scikit_learn(shape, matrix):
    rows = generate_low_rank(*shape)
    analysis = fit(rows + 1e6, 3, matrix)
    scaled = rows / (rows.std(axis=0, ddof=1) if matrix == "correlation" else 1)
    reference = PCA(3, svd_solver="full").fit(scaled)
    scores = reference.transform(scaled)
    assert_allclose(analysis.eigenvalues[:3], reference.explained_variance_, rtol=1e-8)
    assert_allclose(abs(analysis.scores), abs(scores), atol=1e-7)
    assert_allclose(
        analysis.fitted.t2, (scores**2 / reference.explained_variance_).sum(axis=1), rtol=1e-6
    )
    residuals = (scaled - reference.inverse_transform(scores)) ** 2
    assert_allclose(analysis.fitted.spe, residuals.sum(axis=1), rtol=1e-6)
    assert_allclose(analysis.residuals[3], residuals.sum() / (len(rows) - 1), rtol=1e-6)
    assert_allclose(
        analysis.correlations, np.corrcoef(rows.T, analysis.scores.T)[:-3, -3:], atol=1e-7
    )
    unexplained_shares = residuals.mean(axis=0) / scaled.var(axis=0)
    assert_allclose(analysis.channel_explained, 1 - unexplained_shares, rtol=1e-6)
    assert_allclose(analysis.fitted.contributions, scores**2 / (scores**2).sum(axis=0), atol=1e-8)
    assert_allclose(analysis.blame(rows + 1e6)[1], residuals / residuals.sum(1)[:, None], atol=1e-6)


@pytest.mark.parametrize("shape", [(100, 6), (6, 100)])
def test_autocorrelation_matrix_is_not_centred(shape):
    rows = generate_low_rank(*shape)
    analysis = fit(rows, 2, "autocorrelation")
    assert_allclose(analysis.eigenvalues[:6], np.linalg.svd(rows)[1] ** 2 / len(rows), rtol=1e-6)


def test_selection_rules_match_their_definitions():
    # The broken-stick thresholds are 8.17, 4.83, 3.17, …, and the mean eigenvalue is 3.33.
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]
    rows = generate_rows(axes * [10, 4.5, 3.5, 1, 0.6, 0.4] @ axes.T)
    analysis = fit(rows, "kaiser", "covariance", channel_share=0.85)
    per_channel_count = next(
        k for k in range(1, 7) if analysis.keep(k).channel_explained.min() >= 0.85
    )
    share_rules = {"0.8": 3, "0.9": 3, "0.95": 4, "0.99": 6}
    assert analysis.rules == share_rules | {
        "kaiser": 3,
        "broken-stick": 1,
        "scree": 1,
        "per-channel": per_channel_count,
    }
    assert analysis.components == 3
    assert_allclose(analysis.keep("scree").scores, analysis.scores[:, :1])


@pytest.mark.parametrize("shape", [(600, 20), (40, 300)], ids=["tall", "wide"])
def test_em_with_missing_values_approximates_complete_fit(shape):
    rows = generate_low_rank(*shape)
    complete = fit(rows, 3, "covariance")
    incomplete = fit(insert_gaps(rows), 3, "covariance")
    assert_allclose(incomplete.eigenvalues[:3], complete.eigenvalues[:3], rtol=0.06)
    assert np.abs(incomplete.inverse(incomplete.scores) - rows).mean() < 0.15


@pytest.mark.parametrize(
    ("transform", "function"), [("sqrt", np.sqrt), ("log", np.log1p), (0.25, lambda x: x**0.25)]
)
def test_transforms_are_applied_and_inverted(transform, function):
    rows = generate_low_rank(200, 5)
    analysis = fit(rows, 1.0, "covariance", transform)
    assert_allclose(analysis.eigenvalues, compute_eigenvalues(np.cov(function(rows).T)), rtol=1e-8)
    assert_allclose(analysis.inverse(analysis.scores), rows)


def test_box_cox_powers_match_scipy():
    rng = np.random.default_rng(0)
    columns = rng.lognormal(3, 1, 500), rng.gamma(3, 9, 500), rng.poisson(2, 500)
    rows = np.column_stack([*columns, np.ones(500)])
    rows[:50, 0] = np.nan
    analysis = fit(rows, 1.0, transform="box-cox")
    expected_powers = [stats.boxcox(x)[1] for x in (rows[50:, 0], rows[:, 1], rows[:, 2] + 1)]
    assert_allclose(analysis.basis.transform.power[:3], expected_powers, atol=1e-3)
    assert_allclose(analysis.inverse(analysis.scores)[50:], rows[50:], atol=1e-8)


@pytest.mark.parametrize("shape", [(300, 5), (30, 60)], ids=["tall", "wide"])
def test_class_pooling_modes_and_priors(shape):
    labels = np.array(["a", "b", "b"] * (shape[0] // 3))
    rows = generate_low_rank(*shape) + 9 * (labels == "a")[:, None]
    rows_a = rows[labels == "a"]
    rows_b = rows[labels == "b"]
    row_count = len(rows)

    def fit_eigenvalues(**options):
        return fit(rows, 2, "covariance", classes=labels, **options).eigenvalues[:4]

    within_covariance = (
        LinearDiscriminantAnalysis(store_covariance=True).fit(rows, labels).covariance_
    )
    assert_allclose(
        fit_eigenvalues(), compute_eigenvalues(within_covariance)[:4] * row_count / (row_count - 2)
    )
    assert_allclose(fit_eigenvalues(pooling="total"), compute_eigenvalues(np.cov(rows.T))[:4])
    weights = np.where(labels == "a", 3 / len(rows_a), 1 / len(rows_b))
    weighted_eigenvalues = compute_eigenvalues(np.cov(rows.T, aweights=weights))[:4]
    assert_allclose(fit_eigenvalues(pooling="total", priors={"a": 3, "b": 1}), weighted_eigenvalues)
    separate = fit(rows, 1.0, "covariance", classes=labels, pooling="separate")
    assert_allclose(
        separate.classes["a"].eigenvalues[:4], compute_eigenvalues(np.cov(rows_a.T))[:4]
    )
    assert_allclose(restore(separate)[0].values, rows)
    assert_allclose(separate.project(rows, labels).t2, separate.fitted.t2)


def test_calendar_classes_follow_local_time_and_holidays():
    frame = create_hourly_frame(
        generate_low_rank(14 * 24, 4), "Europe/Prague", "2024-04-29"
    )  # 1 and 8 May are holidays

    def count_class_rows(**options):
        return {name: model.row_count for name, model in fit(frame, **options).classes.items()}

    assert count_class_rows(classes="weekday") == {"weekday": 240, "weekend": 96}
    assert count_class_rows(classes="peak", holidays="CZ") == {
        "peak": 56,
        "off-peak": 136,
        "weekend": 144,
    }
    days_off = frame[(frame.index.day_of_week > 4) | frame.index.day.isin([1, 8])]
    analysis = fit(frame, classes="weekday", holidays="CZ")
    assert_allclose(analysis.classes["weekend"].basis.mean, days_off.mean())


def test_lags_add_shifted_channels():
    rows = generate_low_rank(500, 3)
    analysis = fit(pl.DataFrame(rows, ["a", "b", "c"], orient="row"), lags=2)
    lagged_rows = np.hstack([rows[2:], rows[1:-1], rows[:-2]])
    assert_allclose(
        analysis.eigenvalues, compute_eigenvalues(np.corrcoef(lagged_rows.T)), atol=1e-12
    )
    assert analysis.channels[2:5] == ("c", "a_lag1", "b_lag1")


def test_warnings_name_their_channels_and_rows():
    rows = generate_low_rank(300, 12)
    assert fit(rows).warnings == []
    rows[:, 0] = 7
    rows[:, 1] = np.nan
    rows[:, 2] = 3 - 2 * rows[:, 3]
    rows[:, 4] = np.random.default_rng(5).normal(size=300)
    rows[99, 7] += 80
    analysis = fit(rows, 5)
    assert [warning.split(": ")[-1] for warning in analysis.warnings] == [
        "1.",
        "0.",
        "2 = 3.",
        "4.",
        "row 100 (7).",
    ]
    assert np.isfinite(analysis.scores).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: fit(rows[:1]), "nothing to analyse"),
        (lambda rows: fit(rows[0]), "rows by channels"),
        (lambda rows: fit(rows, "elbow"), "elbow"),
        (lambda rows: fit(rows, lags=99), "too short"),
        (lambda rows: fit(rows, classes="weekday"), "no times"),
        (lambda rows: fit(rows, classes="0"), "different values"),
        (lambda rows: fit(rows, classes=[0] + [1] * 59), "class '0' has under two"),
        (lambda rows: fit(rows, classes=[0, 1] * 30, priors={0: 1}), "each class: 0, 1"),
        (lambda rows: fit(create_hourly_frame(rows), classes="peak", holidays="XX"), "ISO code"),
        (lambda rows: fit(create_hourly_frame(rows)[::-1]), "must rise"),
        (lambda rows: regress(rows, "y"), "no column 'y'"),
        (lambda rows: regress(rows[:8], 0), "too few"),
        (lambda rows: regress(rows, 0, ahead=45), "too short"),
        (lambda rows: select(rows, 90), "at most 1"),
        (lambda rows: similar(rows, 60), "no virtual detectors at"),
        (lambda rows: similar(rows, days=True), "no days"),
        (lambda rows: restore(rows, create_hourly_frame(rows)), "no reading"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(call, message):
    with pytest.raises(UserError, match=message):
        call(generate_low_rank(60, 4))


@pytest.mark.parametrize("shape", [(500, 9), (40, 90)], ids=["tall", "wide"])
def test_regress_equals_scikit_learn(shape):
    rows = generate_low_rank(*shape)
    inputs = rows[:, 1:]
    target = rows[:, 0]
    split_index = len(rows) - (len(rows) - 1) // 5 - 1
    regression = regress(rows, 0, 3)
    reference = make_pipeline(StandardScaler(), PCA(3, svd_solver="full"), LinearRegression())
    expected = reference.fit(inputs, target).predict(inputs)
    assert_allclose(inputs @ regression.coefficients + regression.intercept, expected)
    assert_allclose(regression.predict(rows), expected)
    least_squares = make_pipeline(StandardScaler(), LinearRegression())
    predictions = {
        "pcr": reference.fit(inputs[:split_index], target[:split_index]).predict(
            inputs[split_index:]
        ),
        "least_squares": least_squares.fit(inputs[:split_index], target[:split_index]).predict(
            inputs[split_index:]
        ),
        "persistence": target[split_index - 1 : -1],
        "mean": target[:split_index].mean(),
    }
    expected_errors = {
        name: np.sqrt(np.mean((predicted - target[split_index:]) ** 2))
        for name, predicted in predictions.items()
    }
    assert regression.errors == pytest.approx(expected_errors)


def test_autocorrelation_regresses_without_intercept():
    rows = generate_low_rank(200, 5)
    regression = regress(rows, 0, 4, "autocorrelation")
    assert_allclose(regression.coefficients, np.linalg.lstsq(rows[:, 1:], rows[:, 0])[0], rtol=1e-6)
    assert regression.intercept == 0


def test_validation_keeps_few_components_and_beats_least_squares():
    regression = regress(insert_gaps(generate_low_rank(150, 60, noise=0.5), 0.05), 0)
    assert 3 <= regression.components <= 12
    assert regression.errors["pcr"] < 0.9 * regression.errors["least_squares"]


def test_forecast_regression_recovers_upstream_lag():
    rows = np.random.default_rng(0).normal(size=(600, 3))
    rows[3:, 0] = 2 * rows[:-3, 1]
    regression = regress(rows, 0, ahead=2, lags=1)
    assert regression.coefficients[regression.inputs.index("1_lag1")] == pytest.approx(2)
    assert_allclose(regression.predict(rows)[1:-2], rows[3:, 0], atol=1e-8)


def compute_r_squared(columns, train, test):
    """Return each channel's R² on `test`, of a least squares fit on `columns` of `train`."""
    predicted = LinearRegression().fit(train[:, columns], train).predict(test[:, columns])
    return 1 - ((test - predicted) ** 2).mean(axis=0) / test.var(axis=0)


@pytest.mark.parametrize("shape", [(300, 12), (11, 12)], ids=["tall", "wide"])
def test_selection_reaches_share_without_redundant_channels(shape):
    rows = generate_low_rank(*shape, rank=6, noise=0.6)
    selection = select(rows, 0.95)
    columns = list(map(int, selection.chosen))
    assert_allclose(selection.explained, compute_r_squared(columns, rows, rows))
    assert selection.cumulative[-1] == pytest.approx(selection.explained.mean())
    assert selection.cumulative[-1] >= 0.95
    for subset in combinations(columns, len(columns) - 1):
        assert compute_r_squared(list(subset), rows, rows).mean() < 0.95


def test_select_beats_the_largest_loadings_on_held_out_rows():
    rows = generate_low_rank(1500, 60, rank=10) + np.random.default_rng(2).normal(
        size=(1500, 60)
    ) * np.linspace(0.2, 6, 60)
    train, test = rows[:1000], rows[1000:]
    loading_indices = abs(fit(train, 10).loadings).argmax(axis=0)
    selected_indices = list(map(int, select(train, count=10).chosen))
    assert (
        compute_r_squared(selected_indices, train, test).mean()
        > compute_r_squared(loading_indices, train, test).mean()
    )


def test_select_skips_channel_with_low_coverage():
    rows = generate_low_rank(600, 12, noise=1)
    best_index = int(select(rows, count=1).chosen[0])
    rows[np.arange(600) % 40 > 0, best_index] = np.nan
    assert str(best_index) not in select(rows, count=3).chosen
    assert f"under 10% of the intervals: {best_index}." in fit(rows).warnings[0]


def test_similar_equals_nearest_neighbours():
    analysis = fit(generate_low_rank(400, 8), 3)
    distances, rows = NearestNeighbors().fit(analysis.scores).kneighbors(analysis.scores[[17]], 6)
    assert_allclose(similar(analysis, 17), np.column_stack([rows[0], distances[0]])[1:])
    assert all(abs(row - 17) >= 200 for row, _ in similar(analysis, 17, apart=200))


def test_similar_compares_whole_days():
    rows = generate_low_rank(240, 6)
    rows[48:72] = rows[168:192] + 0.01
    analysis = fit(create_hourly_frame(rows), 3)
    (day, distance), (_, second_distance) = similar(analysis, "2024-01-15", 2, days=True)
    assert day == datetime(2024, 1, 10, tzinfo=UTC)
    differences = analysis.scores[48:72] - analysis.scores[168:192]
    assert distance == pytest.approx(np.sqrt((differences**2).sum(axis=1).mean()))
    assert second_distance > 10 * distance
    assert similar(analysis, day + timedelta(minutes=90), 1)[0][0] == day + timedelta(
        days=5, hours=1
    )


def test_restore_reports_compression_and_error():
    rows = generate_low_rank(500, 10)
    restored, report = restore(fit(rows, 2, "covariance"), rows)
    reference = PCA(2).fit(rows)
    expected = reference.inverse_transform(reference.transform(rows))
    assert_allclose(restored.values, expected)
    assert report.compression == pytest.approx(5000 / (500 * 2 + 10 * 4))
    assert report.loss.rmse == pytest.approx(np.sqrt(np.mean((rows - expected) ** 2)))
    assert report.loss.explained == pytest.approx(reference.explained_variance_ratio_.sum())
