"""Hotelling's T² and the squared prediction error as a river anomaly detector."""

import math
from typing import Any, Literal

import msgspec
from river import base

from sensorpca.estimators.cloning import CloneGuardMixin
from sensorpca.estimators.features import iterate_rows, read_batch
from sensorpca.estimators.online_pca import OnlinePCA
from sensorpca.estimators.pickling import VersionedPickleMixin
from sensorpca.pca.scoring.held_out import HeldOutMeans
from sensorpca.pca.scoring.scores import T2, Scores
from sensorpca.pca.settings import ComponentSpec, MatrixKind
from sensorpca.pca.transforms import TransformName


class PCAAnomalyDetector(VersionedPickleMixin, CloneGuardMixin, base.AnomalyDetector):
    """Scores a row by its distance within the principal subspace (T²) and from it (SPE).

    Each statistic is divided by its out-of-sample mean, so a typical row scores about 1. The score
    is 0 before the first basis, and for a row with under a quarter of the features. Wrap the
    detector in `river.anomaly.QuantileFilter` for a threshold that adapts to the observed scores.

    Parameters
    ----------
    n_components
        A count, a share of variance, or a rule, as in `OnlinePCA`.
    statistic
        `t2` (Hotelling's), `spe` (the squared residual), or `both`, which takes the larger.
    matrix
        `correlation`, `covariance` or `autocorrelation`.
    half_life
        The age, in rows, at which a row's weight is halved. `None` disables forgetting.
    refresh_every
        Rows between decompositions.
    warm_up
        Rows before the first refresh, by default `refresh_every`.
    transform
        `none`, `sqrt`, `log` (of 1 + x) or a power.

    Attributes
    ----------
    pca : OnlinePCA
        The decomposition that rows are scored against, with principal axes.

    Examples
    --------
    >>> from sensorpca import PCAAnomalyDetector

    >>> detector = PCAAnomalyDetector(n_components=1, refresh_every=4)
    >>> for a, b in [(1, 1.1), (2, 1.9), (3, 3.1), (4, 3.9)]:
    ...     detector.learn_one({"a": a, "b": b})
    >>> detector.score_one({"a": 3, "b": 3}) < 1 < detector.score_one({"a": 3, "b": 2})
    True
    >>> detector.pca.channels
    ['a', 'b']

    References
    ----------
    [^1]: Hotelling, H. (1931). The generalization of Student's ratio. The Annals of Mathematical
        Statistics, 2(3), 360-378.
    [^2]: Jackson, J. E. and Mudholkar, G. S. (1979). Control procedures for residuals associated
        with principal component analysis. Technometrics, 21(3), 341-349.
    """

    def __init__(
        self,
        n_components: ComponentSpec = 0.9,
        statistic: Literal["both", "t2", "spe"] = "both",
        matrix: MatrixKind = "correlation",
        half_life: float | None = None,
        refresh_every: int = 288,
        warm_up: int | None = None,
        transform: TransformName | float = "none",
    ) -> None:
        self.n_components = n_components
        self.statistic = msgspec.convert(statistic, Literal["both", "t2", "spe"])
        self.matrix = matrix
        self.half_life = half_life
        self.refresh_every = refresh_every
        self.warm_up = warm_up
        self.transform = transform
        self.pca = OnlinePCA(
            n_components,
            matrix,
            "principal",
            half_life,
            refresh_every,
            warm_up,
            transform=transform,
        )
        self._held_out_means: HeldOutMeans | None = None

    def learn_one(self, x: dict[Any, Any]) -> None:
        """Update the moments with one row, and the basis if a refresh is scheduled."""
        self.pca.row_model.learn_one(x)
        self._update_held_out_means()  # before the moments diverge from the new basis

    def learn_many(self, X: Any) -> None:
        """Learn a pandas or polars frame or an array, as `learn_one` would row by row."""
        for x in iterate_rows(*read_batch(X, self.pca.row_model.feature_names)):
            self.learn_one(x)

    def score_one(self, x: dict[Any, Any]) -> float:
        """Return the `statistic` divided by its held-out mean. Higher is more anomalous."""
        if (means := self._update_held_out_means()) is None:
            return 0.0
        row = self.pca.row_model.impute_one(x, means.basis)
        observed_mask = row.observed_mask
        scores = Scores.from_rows(means.basis, row.filled, observed_mask)
        if math.isnan(t2 := scores.statistics.item(T2)):
            return 0.0
        spe = scores.compute_min_spe(0, means.basis, observed_mask[0])
        ratios = {"t2": t2 / means.t2, "spe": spe / means.spe}
        return ratios.get(self.statistic, max(ratios.values()))

    def _update_held_out_means(self) -> HeldOutMeans | None:
        """Return the held-out means of T² and SPE, recomputed if the basis has changed."""
        model = self.pca.row_model.model
        basis = model.basis
        moments = model.moments
        if (
            basis
            and moments
            and (not self._held_out_means or self._held_out_means.basis.number != basis.number)
        ):
            self._held_out_means = HeldOutMeans.from_basis(
                basis, moments.effective_row_count, self.matrix == "correlation"
            )
        return self._held_out_means

    @classmethod
    def _unit_test_params(cls) -> Any:
        yield {"n_components": 2, "refresh_every": 10}
