"""Component rules, value transforms, pickling, and the regressor and anomaly detector."""

import pickle

import msgspec
import numpy as np
import pytest
from numpy.testing import assert_allclose
from river import checks, datasets
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import MONDAY, generate_low_rank

from sensorpca import OnlinePCA, OnlinePCR, PCAAnomalyDetector, fit
from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.estimators import pickling
from sensorpca.monitor.incidents import Event
from sensorpca.pca.block import Block
from sensorpca.pca.online.model import Model
from sensorpca.stream.results import Filled
from sensorpca.util.durations import HOUR
from sensorpca.util.errors import UserError


def as_dict(row):
    return dict(enumerate(row.tolist()))


class SyntheticCreditCard:
    """A stub for the data set that river's anomaly detector checks would download."""

    def take(self, count):
        for index, row in enumerate(generate_low_rank(count, 6)):
            is_anomaly = index % 50 == 49
            row[index % 6] += 5 * is_anomaly
            yield dict(zip("abcdef", row.tolist(), strict=True)), int(is_anomaly)


@pytest.mark.parametrize("estimator_class", [OnlinePCR, PCAAnomalyDetector])
def test_passes_rivers_checks(estimator_class, monkeypatch):
    monkeypatch.setattr(datasets, "CreditCard", SyntheticCreditCard)
    checks.check_estimator(estimator_class(2, refresh_every=40))


@pytest.mark.parametrize("estimator_class", [OnlinePCA, OnlinePCR, PCAAnomalyDetector])
def test_pickle_of_another_version_is_rejected_before_loading_state(estimator_class, monkeypatch):
    with monkeypatch.context() as other_version:
        other_version.setattr(pickling, "compute_source_checksum", lambda: "other")
        pickled = pickle.dumps(estimator_class(2))
    assert b"RowModel" in pickled
    with pytest.raises(
        pickle.UnpicklingError, match=f"{estimator_class.__name__} .* another version"
    ):
        pickle.loads(pickled.replace(b"RowModel", b"NoLonger"))


@pytest.mark.parametrize("rule", ["kaiser", "broken-stick", "scree", "per-channel"])
def test_rule_component_count_starts_as_in_fit_and_never_decreases(rule):
    rank1_rows = generate_low_rank(200, 40, rank=1)
    rank4_rows = generate_low_rank(3000, 40, rank=4, seed=1)
    pca = OnlinePCA(rule, half_life=200, refresh_every=200)
    counts = []
    for rows in np.split(np.vstack([rank1_rows, rank4_rows, *[rank1_rows] * 10]), 26):
        pca.learn_many(rows)
        counts.append(len(pca.eigenvalues))
    assert counts[0] == fit(rank1_rows, rule).components < counts[-1]
    assert counts == sorted(counts)
    assert counts[2] == counts[0]


def test_transform_parameter_equals_pretransformed_input():
    rows = generate_low_rank(900, 8)
    rows[::7, 2] = rows[:400, 5] = np.nan
    sqrt_pca = OnlinePCA(3, refresh_every=100, transform="sqrt")
    reference_pca = OnlinePCA(3, refresh_every=100)
    sqrt_pca.learn_many(rows)
    reference_pca.learn_many(np.sqrt(rows))
    virtual = sqrt_pca.transform_many(rows)
    assert_allclose(virtual, reference_pca.transform_many(np.sqrt(rows)), atol=1e-8)
    assert_allclose(
        sqrt_pca.inverse_transform_many(virtual), reference_pca.inverse_transform_many(virtual) ** 2
    )


def test_streaming_model_rejects_box_cox_and_transform_change():
    settings = load_config().model
    with pytest.raises(UserError, match="only `fit`"):
        Model(msgspec.structs.replace(settings, transform="box-cox"), HOUR)
    with pytest.raises(UserError, match="transform none"):
        Model(settings, HOUR).reconfigure(msgspec.structs.replace(settings, transform="log"))


@pytest.mark.parametrize("transform", ["sqrt", "log"])
def test_monitor_and_filled_table_keep_raw_units_under_a_transform(transform):
    hours = np.arange(35 * 24)
    baseline = np.outer(300 - 200 * np.cos(hours * np.pi / 12), np.linspace(1, 2, 16))
    baseline[20 * 24 :, 3] *= 0.4
    counts = np.random.default_rng(0).poisson(baseline).astype(float)
    counts[-12:-10, [3, 5]] = np.nan
    config = load_config(None, [f"model.transform={transform}"])
    block = Block(MONDAY + hours * HOUR, tuple(f"D{n:02}.count" for n in range(16)), counts)
    outputs = list(create_reducer(config, HOUR, "UTC", filled=True).process_block(block))
    events = [event for event in outputs if isinstance(event, Event) and event.kind == "detector"]
    assert {event.channels for event in events} == {("D03.count",)}
    assert events[-1].state == "closed"
    assert "taken as normal" in events[-1].message
    filled = np.vstack([part.block.values for part in outputs if isinstance(part, Filled)])
    assert_allclose(filled[-12:-10, [3, 5]], baseline[-12:-10, [3, 5]], rtol=0.1)


def test_t2_and_spe_equal_batch_pca():
    rows = generate_low_rank(300, 7)
    pca = OnlinePCA(2, "covariance", refresh_every=300)
    reference = PCA(2).fit(rows)
    assert pca.diagnose_one(as_dict(rows[0])) == {}
    pca.learn_many(rows)
    scores = reference.transform(rows)
    t2 = (scores**2 / reference.explained_variance_).sum(axis=1)
    spe = ((rows - reference.inverse_transform(scores)) ** 2).sum(axis=1)
    assert_allclose(pca.diagnose_many(rows), np.column_stack([t2, spe]))
    assert pca.diagnose_one(as_dict(rows[4])) == pytest.approx({"t2": t2[4], "spe": spe[4]})


def test_off_subspace_outlier_has_highest_spe_score():
    points = [{"x": x, "y": 2 * x} for x in range(10)] + [{"x": 4, "y": 11}]
    detector = PCAAnomalyDetector(1, "spe", refresh_every=11)
    for point in points:
        detector.learn_one(point)
    assert max(points, key=detector.score_one) == points[-1]


def test_online_pcr_equals_scikit_learn_and_imputes_missing_features():
    rows = generate_low_rank(400, 9)
    inputs = rows[:, 1:]
    target = rows[:, 0]
    model = OnlinePCR(3, refresh_every=100)
    for x, y in zip(inputs, target, strict=True):
        model.learn_one(as_dict(x), y)
    reference = make_pipeline(StandardScaler(), PCA(3), LinearRegression()).fit(inputs, target)
    assert_allclose([model.predict_one(as_dict(x)) for x in inputs], reference.predict(inputs))
    assert_allclose(inputs @ [*model.weights.values()] + model.intercept, reference.predict(inputs))
    assert model.predict_one(as_dict(inputs[0, :-2])) == pytest.approx(target[0], abs=0.5)
    assert model.predict_one({}) == pytest.approx(target.mean())
