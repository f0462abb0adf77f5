"""The analyses and estimators on impossible readings, new channels, and too few rows."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.linear_model import LinearRegression
from support import MONDAY, generate_low_rank, read_summary
from typer.testing import CliRunner

from sensorpca import OnlinePCA, PCAAnomalyDetector, fit, regress, select
from sensorpca.analysis.data import table
from sensorpca.batch import staging
from sensorpca.batch.log_input import AreaSplitter, read_log
from sensorpca.cli import app
from sensorpca.config.loading import load_config
from sensorpca.util.durations import HOUR

CHANNELS = [*(f"D{index}.count" for index in range(5)), "D0.speed", "D0.occupancy", "air"]
IMPOSSIBLE_CELLS = {(10, 0): -14199, (11, 0): -1, (200, 1): 65535, (300, 5): 400, (470, 6): 180}


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(table, "PARTITION_CELL_COUNT", 5000)


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def create_frame(rows, names=CHANNELS):
    times = pl.Series("time", MONDAY + HOUR * np.arange(len(rows))).cast(pl.Datetime("ms"))
    return pl.DataFrame(rows, names, orient="row", nan_to_null=True).insert_column(0, times)


def generate_dirty_and_clean_rows():
    dirty = generate_low_rank(480, 8)
    dirty[:, 7] -= 50  # not a traffic measure, so negative values are valid
    clean = dirty.copy()
    for cell, value in IMPOSSIBLE_CELLS.items():
        dirty[cell] = value
        clean[cell] = np.nan
    return dirty, clean


def test_api_functions_drop_impossible_readings():
    dirty, clean = map(create_frame, generate_dirty_and_clean_rows())
    analysis = fit(dirty, 3)
    regression = regress(dirty, "D1")
    selection = select(dirty)
    assert_allclose(analysis.eigenvalues, fit(clean).eigenvalues)
    assert_allclose(analysis.project(dirty).t2, analysis.fitted.t2)
    assert_allclose(regression.predict(dirty), regress(clean, "D1").predict(clean))
    assert_allclose(selection.explained, select(clean).explained)
    for result in analysis, regression, selection:
        assert result.warnings[0].startswith("Left out 5 impossible readings: D0.count (2), ")


def test_screening_depends_on_measure_and_monitor_settings():
    dirty, _ = generate_dirty_and_clean_rows()
    expected = np.linalg.eigvalsh(np.corrcoef(dirty.T))[::-1]
    assert_allclose(fit(dirty).eigenvalues, expected)
    without_measures = fit(create_frame(dirty, list("abcdefgh")))
    # Without a measure, only the error code 65535 is impossible.
    assert without_measures.warnings[0] == "Left out 1 impossible reading: b (1)."
    assert_allclose(fit(create_frame(dirty), quarantine=False).eigenvalues, expected)
    dirty[200, 1] = 60000
    assert "Left out 4 " in fit(create_frame(dirty), lane_capacity=1e5).warnings[0]


@pytest.mark.parametrize("dropped_columns", [[], ["time"]], ids=["log", "table"])
def test_commands_count_impossible_readings(tmp_path, dropped_columns):
    invalid_count = len(IMPOSSIBLE_CELLS)
    dirty, _ = generate_dirty_and_clean_rows()
    log = tmp_path / "log.csv"
    create_frame(dirty).drop(*dropped_columns, "air").write_csv(log)
    for command in ["fit", "--out", tmp_path / "out"], ["regress", "--target", "D1"], ["select"]:
        assert run_command(*command, log).stderr.count(f"Left out {invalid_count} impossible") == 1
    counts = read_summary(tmp_path / "out")["readings"]
    assert (counts["read"], counts["used"], counts["invalid"]) == (
        3360,
        3360 - invalid_count,
        invalid_count,
    )
    assert pl.read_csv(tmp_path / "out/channels.csv")["readings"].sum() == counts["used"]


def compute_minimum(staged_table):
    return min(np.nanmin(partition.load().values) for partition in staged_table.partitions)


def test_impossible_interval_invalidates_its_readings_only_with_screening(tmp_path):
    rows = generate_low_rank(480, 8)
    rows[301, 2] = -14199
    create_frame(rows).drop("air").write_csv(tmp_path / "log.csv")
    config = load_config(None, ["interval=4h"])
    with staging.open_tables([str(tmp_path)], config) as staged:
        assert compute_minimum(staged.tables["default"]) > 0
        assert (staged.reading_counts.used, staged.reading_counts.invalid) == (3356, 4)
    with read_log([str(tmp_path)], config) as log:
        tables = staging.save_tables(AreaSplitter(log, config), tmp_path, apply_screening=False)
        assert compute_minimum(tables["default"]) < 0
        assert (log.counts.used, log.counts.invalid) == (3360, 0)


@pytest.mark.parametrize("shape", [(1500, 60), (1500, 6), (200, 300)], ids=str)
@pytest.mark.parametrize("share", [0.03, 0.15, 0.55])
def test_sparse_channel_correlations_match_observed_rows(shape, share):
    rows = generate_low_rank(*shape, noise=1)
    observed_count = max(int(share * len(rows)), 30)
    incomplete = rows.copy()
    incomplete[:-observed_count, 1:3] = np.nan
    analysis = fit(incomplete, 3)
    first_scores = analysis.scores[-observed_count:, 0]
    expected = np.corrcoef(rows[-observed_count:, 1:3].T, first_scores)[:2, 2]
    assert_allclose(analysis.correlations[1:3, 0], expected, atol=0.12)
    assert_allclose(analysis.basis.scale[1:3], rows[:, 1:3].std(axis=0), rtol=0.25)
    assert "Uncorrelated" not in " ".join(analysis.warnings)


@pytest.mark.parametrize(("old_channel_count", "share"), [(1, 0.1), (8, 0.05), (6, 0.4)])
def test_eigenvalues_are_recovered_when_most_channels_are_sparse(old_channel_count, share):
    rows = generate_low_rank(3000, 20, noise=0.5)
    incomplete = np.where(np.random.default_rng(1).random(rows.shape) < 0.15, np.nan, rows)
    incomplete[int(share * len(rows)) :, old_channel_count:] = np.nan
    assert_allclose(fit(incomplete).eigenvalues[:3], fit(rows).eigenvalues[:3], rtol=0.15)


def test_sparse_channels_keep_mutual_correlation_and_noise_stays_uncorrelated():
    rows = generate_low_rank(2000, 30)
    rng = np.random.default_rng(1)
    rows[:, :3] = rng.normal(size=(2000, 3))
    rows[:, 1] = rows[:, 0] + 0.1 * rows[:, 1]
    rows[200:, :3] = np.nan
    assert fit(rows).warnings[-1].endswith("cannot be reduced: 2.")


@pytest.mark.parametrize("transform", ["none", "box-cox"])
def test_sparse_channel_may_be_missing_from_a_class(transform):
    rows = generate_low_rank(1000, 20)
    labels = ["a"] * 500 + ["b"] * 500
    complete = fit(rows, 3, transform=transform, classes=labels)
    rows[60:, 4] = np.nan
    analysis = fit(rows, 3, transform=transform, classes=labels)
    assert_allclose(analysis.correlations[4], complete.correlations[4], atol=0.1)


def test_constant_channel_with_missing_values_stays_constant():
    rows = generate_low_rank(600, 12)
    rows[:, 4] = np.where(np.arange(600) % 5, 0, np.nan)
    nonzero_row = rows[1:2] + np.eye(12)[4]
    pca = OnlinePCA(3)
    pca.learn_many(rows)
    assert fit(rows, 3).project(nonzero_row).spe < 1
    assert pca.diagnose_many(nonzero_row)[0, 1] < 1
    rows[550:, 4] = 1
    assert regress(rows, 0, 11).errors["least_squares"] < 0.2


@pytest.mark.parametrize("transform", ["sqrt", "log", "box-cox"])
def test_regress_fits_transformed_values_and_predicts_raw_units(transform):
    rows = np.exp(generate_low_rank(500, 6) / 10)
    regression = regress(rows, 5, 5, transform=transform)
    powers = transform == "box-cox" and fit(rows, transform=transform).basis.transform.power
    forward, inverse = {
        "sqrt": (np.sqrt, np.square),
        "log": (np.log1p, np.expm1),
        "box-cox": (
            lambda x: special.boxcox(x, powers),
            lambda y: special.inv_boxcox(y, powers[5]),
        ),
    }[transform]
    inputs = forward(rows)[:, :5]
    target = forward(rows)[:, 5]
    reference = LinearRegression().fit(inputs, target)
    assert_allclose(regression.coefficients, reference.coef_, rtol=1e-5)
    assert_allclose(regression.predict(rows), inverse(reference.predict(inputs)), rtol=1e-6)
    predictions = inverse(reference.fit(inputs[:400], target[:400]).predict(inputs[400:]))
    for name, predicted in ("pcr", predictions), ("mean", rows[:400, 5].mean()):
        assert regression.errors[name] == pytest.approx(
            np.sqrt(np.mean((predicted - rows[400:, 5]) ** 2))
        )


def test_coefficients_file_includes_box_cox_powers(tmp_path):
    rows = generate_low_rank(200, 8)
    output_path = tmp_path / "line.csv"
    create_frame(rows).write_csv(log := tmp_path / "log.csv")
    run_command(
        "regress", log, "--target", "air", "--set", "model.transform=box-cox", "--out", output_path
    )
    powers = dict(pl.read_csv(output_path)["channel", "power"].rows())
    expected = fit(rows, transform="box-cox").basis.transform.power
    assert_allclose([powers[name] for name in [*CHANNELS[:7], "(intercept)"]], expected, atol=1e-6)


def train_detector(detector, rows):
    for row in rows:
        detector.learn_one(dict(enumerate(row)))
    return detector


@pytest.mark.parametrize("component_count", [2, 3])
def test_violated_linear_constraint_is_detected_at_any_component_count(component_count):
    addends = np.random.default_rng(0).normal(size=(300, 2))
    rows = np.column_stack([addends, addends.sum(axis=1)])
    detector = train_detector(PCAAnomalyDetector(component_count), rows)
    assert detector.score_one({0: 0.3, 1: 0.2, 2: 0.6}) > 1000
    assert detector.score_one({0: 0.3, 1: 0.2, 2: 0.5}) < 1
    assert detector.score_one({0: 0.3, 1: 0.2}) < 1
    # The distance from the plane, in standardised units.
    expected = 1 / rows[:288].var(axis=0, ddof=1).sum()
    violating_row = [[0, 0, 1]]
    assert detector.pca.diagnose_many(violating_row)[0, 1] == pytest.approx(expected)
    assert fit(rows[:288], component_count).project(violating_row).spe[0] == pytest.approx(expected)


@pytest.mark.parametrize("component_count", [3, 0.9, 0.99, 39, 1.0])
@pytest.mark.parametrize("missing_share", [0, 0.1])
def test_normal_rows_score_about_one_with_more_features_than_rows(component_count, missing_share):
    rows = generate_low_rank(100, 120, noise=2)
    rows[np.random.default_rng(1).random(rows.shape) < missing_share] = np.nan
    detector = train_detector(PCAAnomalyDetector(component_count, refresh_every=40), rows[:40])
    scores = [detector.score_one(dict(enumerate(row))) for row in rows[40:]]
    assert 0.7 < np.median(scores) < 1.4
    assert detector.score_one(dict(enumerate(rows[40] + 12 * (-1) ** np.arange(120)))) > 10


def test_retired_features_do_not_grow_the_state():
    pca = OnlinePCA(2, refresh_every=100, retire_after=100)
    pickle_sizes = []
    for index, row in enumerate(generate_low_rank(12_000, 5).tolist()):
        transient_feature = {f"passing {index // 20}": row[4]}
        pca.learn_one(dict(zip("abcd", row, strict=False)) | transient_feature)
        if index % 500 == 0:
            pickle_sizes.append(len(pickle.dumps(pca)))
    assert max(pickle_sizes[16:]) < 1.2 * max(pickle_sizes[:16])
    reference = OnlinePCA(2, refresh_every=100)
    reference.learn_many(generate_low_rank(12_000, 5)[:, :4])
    assert pca.channels == list("abcd")
    assert_allclose(pca.eigenvalues, reference.eigenvalues)
