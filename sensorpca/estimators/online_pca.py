"""Streaming PCA as a river transformer."""

from collections.abc import Hashable
from math import isnan
from typing import Any

import numpy as np
from river import base

from sensorpca.estimators.cloning import CloneGuardMixin
from sensorpca.estimators.features import mask_overflow
from sensorpca.estimators.pickling import VersionedPickleMixin
from sensorpca.estimators.row_model import RowModel
from sensorpca.pca.basis import get_virtual_names
from sensorpca.pca.online.model import Model
from sensorpca.pca.scoring.scores import SPE, T2, Scores
from sensorpca.pca.settings import AxesMode, ComponentSpec, MatrixKind
from sensorpca.pca.transforms import TransformName
from sensorpca.util.arrays import FloatArray
from sensorpca.util.frames import as_frame, build_frame_like, extract_columns_and_values
from sensorpca.util.threads import limit_blas_threads


class OnlinePCA(VersionedPickleMixin, CloneGuardMixin, base.Transformer):
    """Principal component analysis of a stream with missing values and a changing feature set.

    It keeps the exact mean and covariance, and decomposes them every `refresh_every` rows. Use
    it when a later step relies on `vd1`, `vd2`, … meaning the same tomorrow as today. Memory is
    O(features²), whatever the number of rows.

    NaN, None, an infinity or an absent key is a missing value, and is imputed by its conditional
    mean given the other features. A feature that is not yet in the basis is ignored.

    Parameters
    ----------
    n_components
        A count, as a float a share of variance, or a rule: `kaiser`, `broken-stick`, `scree` or
        `per-channel`. The count of a share or a rule only grows.
    matrix
        `correlation`, `covariance` or `autocorrelation` (raw second moments).
    axes
        `stable` rotates each basis onto the one before (orthogonal Procrustes); `principal`
        gives the eigenvectors.
    half_life
        The age, in rows, at which a row's weight is halved. `None` disables forgetting.
    refresh_every
        Rows between decompositions.
    warm_up
        Rows before the first refresh, by default `refresh_every`.
    min_coverage
        A row with a smaller share of the features is blind: not learned and not transformed.
    retire_after
        Rows after which a feature without values is removed from the basis.
    channel_share
        The share of each feature's variance that the rule `per-channel` must explain.
    transform
        `none`, `sqrt`, `log` (of 1 + x) or a power; undone by `inverse_transform_many`.

    Attributes
    ----------
    channels : list
        The features in the basis, in the order of the rows of `loadings`.
    eigenvalues : numpy.ndarray
        The variances along the retained principal axes, descending. Shape (component_count,).
    loadings : numpy.ndarray
        Orthonormal columns, one per virtual detector. Shape (channel_count, component_count).

    Examples
    --------
    >>> from sensorpca import OnlinePCA

    >>> pca = OnlinePCA(n_components=1, matrix="covariance", refresh_every=5)
    >>> for a, b in [(101, 16), (105, 18), (103, 42), (98, 23), (93, 6)]:
    ...     pca.learn_one({"a": a, "b": b})
    >>> pca.eigenvalues.round(6)
    array([184.])
    >>> round(pca.transform_one({"a": 103, "b": 42})["vd1"], 2)
    21.15

    A missing feature is imputed from the others.

    >>> list(pca.transform_one({"b": 42}))
    ['vd1']

    Mini-batches are pandas or polars frames, or arrays.

    >>> import polars as pl
    >>> pca.transform_many(pl.DataFrame({"a": [103, 93], "b": [42, 6]})).to_numpy().round(2)
    array([[ 21.15],
           [-16.16]])

    References
    ----------
    [^1]: Chan, T. F., Golub, G. H. and LeVeque, R. J. (1983). Algorithms for computing the sample
        variance: analysis and recommendations. The American Statistician, 37(3), 242-247.
    [^2]: Schönemann, P. H. (1966). A generalized solution of the orthogonal Procrustes problem.
        Psychometrika, 31(1), 1-10.
    """

    def __init__(
        self,
        n_components: ComponentSpec = 0.9,
        matrix: MatrixKind = "correlation",
        axes: AxesMode = "stable",
        half_life: float | None = None,
        refresh_every: int = 288,
        warm_up: int | None = None,
        min_coverage: float = 0.25,
        retire_after: int = 2016,
        channel_share: float = 0.8,
        transform: TransformName | float = "none",
    ) -> None:
        self.n_components = n_components
        self.matrix = matrix
        self.axes = axes
        self.half_life = half_life
        self.refresh_every = refresh_every
        self.warm_up = warm_up
        self.min_coverage = min_coverage
        self.retire_after = retire_after
        self.channel_share = channel_share
        self.transform = transform
        settings = {
            "components": np.asarray(n_components).item(),
            "matrix": matrix,
            "axes": axes,
            "half_life": None if half_life == np.inf else half_life,
            "refresh": refresh_every,
            "warm_up": refresh_every if warm_up is None else warm_up,
            "retire_after": retire_after,
            "min_coverage": float(min_coverage),
            "scale_floor": 0,
            "channel_share": float(channel_share),
            "transform": np.asarray(transform).item(),
        }
        self.row_model = RowModel(settings)  # the other estimators build on it

    @property
    def _model(self) -> Model:
        # Not an attribute: river's `clone` deep-copies each one separately, which splits aliases.
        return self.row_model.model

    @property
    def channels(self) -> list[Hashable]:
        """The features in the basis, in the order of the rows of `loadings`."""
        return self.row_model.basis_features

    @property
    def eigenvalues(self) -> FloatArray:
        """The variances along the retained principal axes, descending. Shape (component_count,)."""
        return basis.eigenvalues.copy() if (basis := self._model.basis) else np.zeros(0)

    @property
    def loadings(self) -> FloatArray:
        """Orthonormal columns, one per virtual detector. Shape (channel_count, component_count)."""
        return basis.loadings.copy() if (basis := self._model.basis) else np.zeros((0, 0))

    def refresh(self) -> None:
        """Recompute the basis now, by an exact decomposition of all rows learned so far."""
        self.row_model.refresh()

    def learn_one(self, x: dict[Any, Any]) -> None:
        """Update the moments with one row, and the basis if a refresh is scheduled."""
        self.row_model.learn_one(x)

    def learn_many(self, X: Any) -> None:
        """Learn a pandas or polars frame or an array, as `learn_one` would row by row."""
        self.row_model.learn_many(X)

    def transform_one(self, x: dict[Any, Any]) -> dict[Any, Any]:
        """Return the virtual detectors, or `{}` before the first basis and for a blind row."""
        if (basis := self._model.basis) is None:
            return {}
        (virtual,) = basis.project(self.row_model.impute_one(x, basis).filled).tolist()
        if isnan(virtual[0]):
            return {}
        return dict(zip(get_virtual_names(len(virtual)), virtual, strict=True))

    def transform_many(self, X: Any) -> Any:
        """Return the virtual detectors in the type of `X`, shape (row_count, component_count).

        Where `transform_one` returns `{}`, a frame has 0, which is how river's linear models read
        an absent feature: its mini-batch steps accept neither NaN nor a frame without columns.
        An array has NaN in a blind row, and no columns before the first basis.
        """
        rows = self.row_model.align_to_basis(X)
        is_frame = as_frame(X) is not None
        if (basis := self._model.basis) is None:
            components = self._model.settings.components
            column_count = (components if isinstance(components, int) else 1) if is_frame else 0
            return build_frame_like(
                X, get_virtual_names(column_count), np.zeros((len(rows), column_count))
            )
        with limit_blas_threads():
            # NaN propagates to the projection, which is smaller to scan than the rows.
            if np.isnan(virtual := basis.project(rows)).any():
                filled, _ = self._model.fill(rows)
                virtual = basis.project(filled)
                if is_frame:
                    virtual[np.isnan(virtual)] = 0
        return build_frame_like(X, get_virtual_names(basis.components), virtual)

    def diagnose_one(self, x: dict[Any, Any]) -> dict[str, float]:
        """Return Hotelling's `t2` and the squared residual `spe`, or `{}` like `transform_one`."""
        if (basis := self._model.basis) is None:
            return {}
        row = self.row_model.impute_one(x, basis)
        scores = Scores.from_rows(basis.nondegenerate, row.filled, row.observed_mask)
        t2 = scores.statistics.item(T2)
        spe = scores.statistics.item(SPE)
        return {} if isnan(t2) else {"t2": t2, "spe": spe}

    def diagnose_many(self, X: Any) -> Any:
        """Return `t2` and `spe` in the type of `X`; NaN before the first basis and if blind."""
        rows = self.row_model.align_to_basis(X)
        statistics = np.full((len(rows), 2), np.nan)
        if basis := self._model.basis:
            with limit_blas_threads():
                filled, observed_mask = self._model.fill(rows)
                scores = Scores.from_rows(basis.nondegenerate, filled, observed_mask)
            statistics[:] = scores.statistics[:, T2 : SPE + 1]
        return build_frame_like(X, ["t2", "spe"], statistics)

    def inverse_transform_many(self, G: Any) -> Any:
        """Reconstruct `channels` from the virtual detectors `G`, in original units and its type."""
        if (basis := self._model.basis) is None:
            raise ValueError("there is no basis yet: learn more rows, or call refresh()")
        names = get_virtual_names(basis.components)
        columns, virtual = extract_columns_and_values(G)
        if set(columns) == set(names):
            virtual = virtual[:, [columns.index(name) for name in names]]
        elif len(columns) != len(names):
            raise ValueError(f"expected {len(names)} virtual detectors, not {len(columns)}")
        return build_frame_like(G, self.channels, basis.restore(mask_overflow(virtual)))

    @classmethod
    def _unit_test_params(cls) -> Any:
        yield {"n_components": 2, "refresh_every": 10}
