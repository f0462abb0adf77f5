import numpy as np
import pytest
from support import generate_low_rank

from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Block
from sensorpca.pca.covariance import spectrum
from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.covariance.spectrum import create_random_vectors, decompose
from sensorpca.pca.online.model import Model
from sensorpca.pca.scoring.scores import Scores
from sensorpca.pca.settings import ModelSettings
from sensorpca.util.durations import Duration


def create_model(
    components=3, half_life=None, refresh=100, warm_up=200, retire_after=10**6, **overrides
) -> Model:
    settings = ModelSettings(
        components=components,
        half_life=half_life and Duration(half_life),
        refresh=Duration(refresh),
        warm_up=Duration(warm_up),
        retire_after=Duration(retire_after),
        scale_floor=0,
        **overrides,
    )
    return Model(settings, 1)


def create_block(rows, times=None) -> Block:
    times = np.arange(len(rows)) if times is None else times
    return Block(times, tuple(f"c{column:03}" for column in range(rows.shape[1])), rows)


def collect_bases(model: Model, rows, times=None) -> list[Basis]:
    bases_by_number = {}
    for span in model.iter_spans(create_block(rows, times)):
        model.learn(span)
        if model.basis:
            bases_by_number[model.basis.number] = model.basis
    return list(bases_by_number.values())


def score_rows(model: Model, rows) -> Scores:
    return Scores.from_rows(model.basis, *model.fill(rows))


def fit_model(rows, *arguments, **settings) -> Model:
    model = create_model(*arguments, **settings)
    model.learn(create_block(rows))
    model.refresh()
    return model


def test_moments_merge_with_different_origins():
    rows = generate_low_rank(90, 4) + 1e6
    weights = np.linspace(0.1, 1, 90)
    merged = Moments.from_rows(rows[:20], weights[:20])
    merged.merge(Moments.from_rows(rows[20:], weights[20:]))
    np.testing.assert_allclose(merged.mean, np.average(rows, axis=0, weights=weights))
    np.testing.assert_allclose(merged.scatter / merged.divisor, np.cov(rows.T, aweights=weights))


def test_forgetting_uses_event_time_across_gap():
    rows = generate_low_rank(600, 4)
    times = np.r_[0:300, 700:1000]
    model = create_model(4, half_life=150, matrix="covariance")
    collect_bases(model, rows, times)
    expected = np.cov(rows.T, aweights=0.5 ** ((999 - times) / 150))
    np.testing.assert_allclose(model.basis.eigenvalues, np.linalg.eigvalsh(expected)[::-1])


def test_basis_is_retained_when_outage_decays_moments():
    rows = generate_low_rank(503, 6)
    times = np.r_[0:500, 99_997:100_000]
    assert collect_bases(create_model(half_life=100), rows, times)[-1].since == 500


@pytest.mark.parametrize("gap_count", [1, 3, 19, 30])
def test_imputation_equals_gaussian_conditional(gap_count):
    rows = generate_low_rank(60, 50, noise=1)
    filler = fit_model(rows, warm_up=60).filler
    precision = (np.eye(50) - filler.factors @ filler.factors.T) / np.outer(*[filler.noise_std] * 2)
    covariance = np.linalg.inv(precision)
    row = rows[:1] + 1

    def compute_conditional(target, observed_indices):
        slopes = np.linalg.solve(
            covariance[np.ix_(observed_indices, observed_indices)],
            covariance[observed_indices, target],
        )
        variance = covariance[target, target] - slopes @ covariance[observed_indices, target]
        return filler.mean[target] + slopes @ (row[0] - filler.mean)[observed_indices], variance

    observed_mask = np.arange(50)[None] >= gap_count
    filled = filler.fill(np.where(observed_mask, row, np.nan))
    row_with_gaps = np.where(observed_mask, row, np.nan)[0]
    predicted, standard_error = (
        array[None] for array in filler.predict_leave_one_out(row_with_gaps)
    )
    np.testing.assert_allclose(predicted[0, :gap_count], filled[0, :gap_count])
    assert filled[0, 0] == pytest.approx(compute_conditional(0, np.arange(gap_count, 50))[0])
    assert (predicted[0, 49], standard_error[0, 49] ** 2) == pytest.approx(
        compute_conditional(49, np.r_[gap_count:49])
    )


def test_gaps_bias_eigenvalues_by_under_three_percent():
    rows = generate_low_rank(3000, 20, noise=0.5)
    rows_with_gaps = np.where(np.random.default_rng(1).random(rows.shape) < 0.3, np.nan, rows)
    expected = np.linalg.eigvalsh(np.cov(rows.T))[::-1][:3]
    np.testing.assert_allclose(
        fit_model(rows_with_gaps, matrix="covariance").basis.eigenvalues, expected, 0.03
    )


def test_long_missing_channel_retains_variance():
    rows = generate_low_rank(3000, 10, noise=2)
    rows_with_gaps = rows.copy()
    rows_with_gaps[1000:, 0] = np.nan
    scale = fit_model(rows_with_gaps, half_life=500).basis.scale[0]
    assert scale == pytest.approx(rows[:, 0].std(), rel=0.15)


def test_virtual_detectors_are_stable_when_channels_join_and_retire():
    rows = generate_low_rank(2000, 40)
    rows_with_gaps = rows.copy()
    rows_with_gaps[:730, :4] = rows_with_gaps[1000:, -4:] = np.nan
    model = create_model(retire_after=300)
    history = collect_bases(model, rows_with_gaps)
    assert [len(basis.channels) for basis in history[5:13]] == [36, 40, 40, 40, 40, 40, 36, 36]
    complete_block = create_block(rows)
    first, last = (
        basis.project(complete_block.select_channels(basis.channels))
        for basis in (history[3], history[-1])
    )
    assert np.abs(last - first).std(axis=0).max() < 0.15 * first.std(axis=0).min()
    extended_basis = history[6]
    assert np.abs(extended_basis.restore(extended_basis.project(rows)) - rows)[:, :4].mean() < 0.2


def test_model_reinitialises_when_all_channels_are_replaced():
    rows = generate_low_rank(1500, 12)
    rows[:500, :6] = rows[500:, 6:] = np.nan
    model = create_model(retire_after=300)
    collect_bases(model, rows)
    assert model.channels == create_block(rows).channels[:6]
    assert score_rows(model, rows[-50:, :6]).spe.max() < 0.5


def test_stable_axes_do_not_swap_when_eigenvalues_cross():
    rng = np.random.default_rng(0)
    progress = np.linspace(0, 1, 20_000)[:, None]
    factors = rng.normal(size=(20_000, 2)) * np.hstack([3 - 2 * progress, 1 + 2 * progress])
    axes = np.linalg.qr(rng.normal(size=(8, 2)))[0]
    rows = factors @ axes.T + 0.05 * rng.normal(size=(20_000, 8))
    stable = collect_bases(create_model(2, half_life=1000, matrix="covariance"), rows)
    assert min((basis.loadings * stable[0].loadings).sum(axis=0).min() for basis in stable) > 0.98
    principal = collect_bases(
        create_model(2, half_life=1000, matrix="covariance", axes="principal"), rows
    )
    assert abs(principal[-1].loadings[:, 0] @ principal[0].loadings[:, 1]) > 0.98


def test_count_for_variance_share_grows_once_and_preserves_existing_components():
    rows = generate_low_rank(6000, 30, rank=2)
    rows[2000:] += 0.6 * (generate_low_rank(4000, 30, rank=1, seed=5) - 50)
    history = collect_bases(create_model(0.95, half_life=500), rows)
    counts = [basis.components for basis in history]
    assert counts == sorted(counts) and set(counts) == {2, 3}
    before, after = (basis.project(rows[:2000]) for basis in history[counts.index(3) - 1 :][:2])
    assert np.abs(after[:, :2] - before).mean() < 0.06 * before.std()


def test_reconfigure_reduces_component_count():
    model = fit_model(generate_low_rank(300, 10), 5)
    model.reconfigure(create_model(2).settings)
    model.refresh(exact=False)
    assert model.basis.components == 2


def test_warm_started_iteration_converges_within_tolerance(monkeypatch):
    rows = generate_low_rank(900, 260, rank=8, noise=1)
    results = []
    iterate = spectrum._run_subspace_iteration
    monkeypatch.setattr(
        spectrum,
        "_run_subspace_iteration",
        lambda *arguments: results.append(iterate(*arguments)) or results[-1],
    )
    basis = collect_bases(create_model(6, axes="principal"), rows)[-1]
    assert len(results) == 7 and all(results)
    exact = np.linalg.eigvalsh(np.corrcoef(rows.T))[::-1][:6]
    assert np.abs(basis.eigenvalues - exact).sum() < spectrum.TOLERANCE * 260


def test_scores_are_finite_when_component_count_exceeds_rank():
    rows = generate_low_rank(500, 10, rank=2, noise=0)
    result = score_rows(fit_model(rows, 5), rows)
    assert np.isfinite(result.virtual).all()
    assert result.t2.mean() == pytest.approx(2, rel=0.01)


def test_constant_channel_does_not_change_eigenvalues():
    rows = np.column_stack([generate_low_rank(500, 5), np.full(500, 0.1)])
    rows[::7, 5] = np.nan
    expected = np.linalg.eigvalsh(np.corrcoef(rows[:, :5].T))[::-1][:3]
    np.testing.assert_allclose(fit_model(rows).basis.eigenvalues, expected)


def test_t2_and_spe_are_scale_invariant():
    rows = generate_low_rank(500, 10)
    rows[::3, 2] = np.nan
    large, small = (score_rows(fit_model(rows * unit), rows * unit) for unit in (1, 1e-6))
    np.testing.assert_allclose([small.t2, small.spe], [large.t2, large.spe], rtol=1e-6)


def test_off_subspace_point_has_largest_spe():
    rows = np.array([(x, 2.0 * x) for x in range(10)] + [(5, 4)])
    assert score_rows(fit_model(rows, 1), rows).spe.argmax() == 10


def test_channel_with_one_gap_is_learned_and_its_outlier_detected():
    rows = generate_low_rank(500, 10)
    rows[250, 4] = np.nan
    model = fit_model(rows)
    outlier_row = rows[:1].copy()
    outlier_row[0, 4] += 5
    assert model.basis.scale[4] == pytest.approx(np.nanstd(rows[:, 4]), rel=0.01)
    assert np.abs(score_rows(model, outlier_row).residuals).argmax() == 4


def test_mean_spe_is_independent_of_coverage():
    rows = generate_low_rank(2000, 80, noise=1)
    model = fit_model(rows[:1500])
    rows_with_gaps = np.where(np.random.default_rng(2).random((500, 80)) < 0.5, np.nan, rows[1500:])
    ratio = score_rows(model, rows_with_gaps).spe.mean() / score_rows(model, rows[1500:]).spe.mean()
    assert ratio == pytest.approx(1, abs=0.1)


def test_tennessee_eastman_matches_published_missed_detection_rates(shared_data):
    directory = shared_data / "tennessee_eastman"
    model = fit_model(np.loadtxt(directory / "d00.dat.gz").T, 11, warm_up=500)
    normal = score_rows(model, np.loadtxt(directory / "d00_te.dat.gz"))
    limits = np.sort([normal.t2, normal.spe])[:, -10:-9]
    published = np.loadtxt(
        directory / "published_pca_missed_detection.csv", delimiter=",", skiprows=1
    )
    for fault in (1, 4, 5, 10, 11, 14):
        faulty = score_rows(model, np.loadtxt(directory / f"d{fault:02}_te.dat.gz")[160:])
        missed_rates = ([faulty.t2, faulty.spe] <= limits).mean(axis=1)
        np.testing.assert_allclose(missed_rates, published[fault - 1, 1:], atol=0.03)


@pytest.mark.parametrize("channel_count", [513, 1027])
def test_tiled_products_equal_numpy(channel_count):
    rows = generate_low_rank(40, channel_count)
    moments = Moments.from_rows(rows, np.ones(len(rows)))
    np.testing.assert_allclose(moments.scatter / 39, np.cov(rows.T), atol=1e-10)
    result = decompose(
        moments, "covariance", np.ones(channel_count), create_random_vectors(channel_count, 8), 3
    )
    singular_values = np.linalg.svd(rows - rows.mean(axis=0), compute_uv=False)
    np.testing.assert_allclose(result.eigenvalues[:3], singular_values[:3] ** 2 / 39, rtol=1e-5)
