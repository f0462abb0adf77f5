"""Principal component regression as a river regressor."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from river import base

from sensorpca.estimators.cloning import CloneGuardMixin
from sensorpca.estimators.features import iterate_rows, read_batch
from sensorpca.estimators.online_pca import OnlinePCA
from sensorpca.estimators.pickling import VersionedPickleMixin
from sensorpca.pca import selection
from sensorpca.pca.regression import ComponentRegression
from sensorpca.pca.settings import ComponentSpec, MatrixKind
from sensorpca.util.arrays import FloatArray
from sensorpca.util.frames import build_series_like

_TARGET = ("sensorpca", "target")  # the feature key of the target in the joint model


class OnlinePCR(VersionedPickleMixin, CloneGuardMixin, base.Regressor):
    """Principal component regression of a stream with missing values and a changing feature set.

    It keeps the joint moments of features and target, and refits every `refresh_every` rows. Use
    it when the features are collinear, which makes ordinary least squares ill-conditioned.
    Until the first solution, and for a blind row, it predicts the target's mean.

    Parameters
    ----------
    n_components
        A count, a share of the features' variance, or a rule, as in `OnlinePCA`.
    matrix
        `correlation`, `covariance`, or `autocorrelation`, which has no intercept.
    half_life
        The age, in rows, at which a row's weight is halved. `None` disables forgetting.
    refresh_every
        Rows between solutions.
    warm_up
        Rows before the first refresh, by default `refresh_every`.

    Attributes
    ----------
    weights : dict
        Each feature's coefficient, in its own units. Empty before the first solution.
    intercept : float
        The constant term, in the units of the target.

    Examples
    --------
    >>> from sensorpca import OnlinePCR

    >>> model = OnlinePCR(n_components=1, refresh_every=4)
    >>> for a in (1, 2, 3, 4):
    ...     model.learn_one({"a": a, "b": 2 * a}, 10 * a)
    >>> round(model.predict_one({"a": 5, "b": 10}), 6)
    50.0
    >>> {feature: round(weight, 6) for feature, weight in model.weights.items()}
    {'a': 5.0, 'b': 2.5}

    Mini-batches are pandas or polars frames, or arrays.

    >>> import polars as pl
    >>> model.predict_many(pl.DataFrame({"a": [5, 6], "b": [10, 12]})).round(6).to_list()
    [50.0, 60.0]

    References
    ----------
    [^1]: Massy, W. F. (1965). Principal components regression in exploratory statistical
        research. Journal of the American Statistical Association, 60(309), 234-256.
    """

    def __init__(
        self,
        n_components: ComponentSpec = 0.99,
        matrix: MatrixKind = "correlation",
        half_life: float | None = None,
        refresh_every: int = 288,
        warm_up: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.matrix = matrix
        self.half_life = half_life
        self.refresh_every = refresh_every
        self.warm_up = warm_up
        self._joint_model = OnlinePCA(
            n_components, matrix, "principal", half_life, refresh_every, warm_up
        ).row_model
        self._solved_basis_number = 0
        self._features: list[Hashable] = []  # in basis order, including the target
        self._coefficients = np.zeros(0)
        self._intercept = 0.0
        self._target_mean = 0.0
        self._row_count = 0

    @property
    def weights(self) -> dict[Hashable, float]:
        """Each feature's coefficient, in its own units."""
        pairs = zip(self._features, self._coefficients.tolist(), strict=True)
        return {feature: weight for feature, weight in pairs if feature != _TARGET}

    @property
    def intercept(self) -> float:
        """The constant term, in the units of the target."""
        return self._intercept

    def learn_one(self, x: dict[Any, Any], y: Any) -> None:
        """Update the moments with one row. The row is skipped if `y` is None or not finite."""
        if y is None or not math.isfinite(y):
            return
        self._row_count += 1
        self._target_mean += (float(y) - self._target_mean) / self._row_count
        self._joint_model.learn_one({**x, _TARGET: y})
        self._update_coefficients()

    def learn_many(self, X: Any, y: Any) -> None:
        """Learn a frame or an array and one target per row, as `learn_one` would row by row."""
        columns, rows = self._read_batch(X)
        targets = np.asarray(y, dtype=float)
        if targets.shape != (len(rows),):
            raise ValueError(f"y must have shape ({len(rows)},) to match X, not {targets.shape}")
        for x, target in zip(iterate_rows(columns, rows), targets.tolist(), strict=True):
            self.learn_one(x, target)

    def refresh(self) -> None:
        """Refit the coefficients now, on all rows learned so far."""
        self._joint_model.refresh()
        self._update_coefficients()

    def predict_one(self, x: dict[Any, Any]) -> float:
        """Predict the target, with missing features imputed from the others."""
        if not self._features:
            return self._target_mean
        row = np.array([[*map(x.get, self._features)]], dtype=float)
        filled, _ = self._joint_model.model.fill(np.where(np.isfinite(row), row, np.nan))
        prediction = float(filled[0] @ self._coefficients) + self._intercept
        return prediction if math.isfinite(prediction) else self._target_mean

    def predict_many(self, X: Any) -> Any:
        """Return `predict_one` of each row: a series if `X` is a frame, and otherwise an array."""
        predictions = [self.predict_one(x) for x in iterate_rows(*self._read_batch(X))]
        return build_series_like(X, np.array(predictions, dtype=float))

    def _read_batch(self, X: Any) -> tuple[list[Any], FloatArray]:
        features = {name: None for name in self._joint_model.feature_names if name != _TARGET}
        return read_batch(X, features)

    @classmethod
    def _unit_test_params(cls) -> Any:
        yield {"n_components": 2, "refresh_every": 10}

    def _update_coefficients(self) -> None:
        """Refit the coefficients if the basis has changed."""
        model = self._joint_model.model
        if (
            model.basis is None
            or model.moments is None
            or model.basis.number == self._solved_basis_number
        ):
            return
        self._solved_basis_number = model.basis.number
        features = self._joint_model.basis_features
        is_target = np.array([feature == _TARGET for feature in features])
        if is_target.all() or not is_target.any():
            self._features = []
            self._coefficients = np.zeros(0)
            return
        order = np.argsort(is_target, kind="stable")  # the target last
        input_channels = tuple(model.channels[column] for column in order[:-1])
        slopes = ComponentRegression.from_moments(
            model.moments.select(order), input_channels, model.settings
        )
        self._features = features
        self._coefficients = np.zeros(len(features))
        component_count = selection.select_component_count(model.settings, slopes.spectrum)
        self._coefficients[order[:-1]], self._intercept = slopes.compute_coefficients(
            component_count
        )
