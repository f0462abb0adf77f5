"""The public analysis functions, for arrays and for pandas or polars data frames.

NaN is a missing value. An array's channels are named "0", "1", …. A frame's datetime column or
index gives the times, and its text columns can serve as class labels. Invalid arguments raise
`UserError`, which is a `ValueError`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from sensorpca.analysis.batch_pca.classes import Pooling, Priors
from sensorpca.analysis.batch_pca.decomposition import Decomposition
from sensorpca.analysis.batch_pca.fitting import Fit, FitOptions, fit_table
from sensorpca.analysis.batch_pca.scoring import ScoreStats
from sensorpca.analysis.channel_selection import Selection, select_channels
from sensorpca.analysis.data.frames import convert_to_table
from sensorpca.analysis.data.table import Table
from sensorpca.analysis.queries.restoration import Restoration, restore_channels
from sensorpca.analysis.queries.score_source import ScoreSource, open_score_source
from sensorpca.analysis.queries.similarity import find_nearest_matches, parse_query_options
from sensorpca.analysis.regression import Regression, regress_table
from sensorpca.expectation.calendar import CalendarSettings
from sensorpca.monitor.settings import MonitorSettings
from sensorpca.pca.block import Block, concatenate_blocks
from sensorpca.pca.settings import ComponentSpec, MatrixKind, ModelSettings
from sensorpca.pca.transforms import TransformName
from sensorpca.stream.results import FIGURES, Results
from sensorpca.util.arrays import FloatArray
from sensorpca.util.errors import UserError

_LABEL_COLUMN = "\0given"  # holds labels passed as a sequence; NUL avoids the user's column names
_MONITOR_KEYWORDS: tuple[str, ...] = ("lane_capacity", "quarantine")


class RowScores(msgspec.Struct, frozen=True):
    """The scores and diagnostics of some rows. They are NaN for a blind row.

    Attributes
    ----------
    scores
        The virtual detectors, shape (rows, components).
    t2
        Hotelling's T², shape (rows,).
    spe
        The squared prediction error, shape (rows,).
    """

    scores: FloatArray
    t2: FloatArray
    spe: FloatArray

    @property
    def contributions(self) -> FloatArray:
        """Each row's share of each component's sum of squares, shape (rows, components)."""
        shares: FloatArray = self.scores**2 / (np.nansum(self.scores**2, axis=0) + 1e-300)
        return shares


class Analysis(Decomposition, frozen=True):
    """A principal component analysis, as returned by `fit`.

    With classes, the basis and spectrum are those of the class with the most rows. Variances are
    those after the transform and any scaling.

    Attributes
    ----------
    channels
        The names of the analysed channels, including lagged copies.
    components
        The number of retained components.
    loadings
        The principal axes, shape (channels, components).
    scores
        The virtual detectors of the training rows, shape (rows, components).
    fitted
        The `scores`, `t2`, `spe` and `contributions` of the training rows.
    eigenvalues
        All eigenvalues, in descending order.
    shares
        Each eigenvalue's share of the total variance.
    residuals
        The residual variance with 0, 1, 2, … components.
    rules
        The number of components that each selection rule would retain.
    correlations
        The correlation of each channel with each component, shape (channels, components).
    channel_explained
        The share of each channel's variance that the retained components explain.
    classes
        Each class's basis and spectrum, by label. It is empty without classes.
    warnings
        Messages about data that makes the result unreliable.

    Examples
    --------
    >>> points = [(101, 16), (105, 18), (103, 42), (98, 23), (93, 6)]
    >>> analysis = fit(points, n_components=1, matrix="covariance")
    >>> analysis
    Analysis(2 channels, 1 components)
    >>> rows = analysis.project([(104, 37)])
    >>> rows.scores.round(2)
    array([[16.49]])
    >>> analysis.inverse(rows.scores).round(1)
    array([[103.6,  37.1]])
    >>> analysis.keep(2).loadings.shape
    (2, 2)
    """

    fitted: RowScores
    warnings: list[str]
    _fit: Fit
    _score_stats: dict[str, ScoreStats]
    _results: list[Results]
    _monitor_settings: MonitorSettings

    @classmethod
    def _from_fit(cls, fit: Fit, monitor_settings: MonitorSettings) -> Analysis:
        score_stats = fit.compute_score_stats()
        results = list(fit.iter_results(score_stats))
        return cls(
            **msgspec.structs.asdict(fit.main_model),
            fitted=_concatenate_scores(results),
            warnings=fit.collect_warnings(score_stats),
            _fit=fit,
            _score_stats=score_stats,
            _results=results,
            _monitor_settings=monitor_settings,
        )

    def __repr__(self) -> str:
        return f"Analysis({len(self.channels)} channels, {self.components} components)"

    @property
    def classes(self) -> dict[str, Decomposition]:
        return {label: model for label, model in self._fit.models.items() if label}

    @property
    def scores(self) -> FloatArray:
        return self.fitted.scores

    def keep(self, n_components: ComponentSpec) -> Analysis:
        """Retain another number of components, without a new decomposition.

        Parameters
        ----------
        n_components
            A count, a share of the variance or a rule, as in `fit`.

        Returns
        -------
        A new analysis. This one is unchanged.
        """
        components = _parse_scalars(ModelSettings, {"components": n_components}).components
        settings = msgspec.structs.replace(self.settings, components=components)
        return self._from_fit(self._fit.with_settings(settings), self._monitor_settings)

    def project(self, X: Any, classes: Sequence[Any] | None = None) -> RowScores:
        """Score new rows.

        Parameters
        ----------
        X
            An array or a data frame with the training columns. Missing values are imputed.
        classes
            A label for each row. It is required if `fit` was given a sequence of labels.

        Returns
        -------
        The rows' `scores`, `t2` and `spe`.
        """
        fit, table = self._prepare_scoring(X, classes)
        return _concatenate_scores(list(fit.iter_results(self._score_stats, table)))

    def blame(self, X: Any, classes: Sequence[Any] | None = None) -> tuple[FloatArray, FloatArray]:
        """Compute each channel's contribution to each row's T² and SPE.

        Parameters
        ----------
        X, classes
            As in `project`.

        Returns
        -------
        The shares of T² and the shares of SPE, each of shape (rows, channels).
        """
        fit, table = self._prepare_scoring(X, classes)

        def compute_contributions(block: Block) -> FloatArray:
            contributions = np.full((2, len(block), len(self.channels)), np.nan)
            for label, row_indices, scores in fit.scorer.iter_class_scores(block):
                for score_index, row_index in enumerate(row_indices):
                    contributions[:, row_index] = scores.compute_contributions(
                        score_index, fit.models[label].basis
                    )
            return contributions

        t2_shares, spe_shares = np.concatenate([*table.map(compute_contributions)], axis=1)
        return t2_shares, spe_shares

    def inverse(self, scores: Any) -> FloatArray:
        """Reconstruct the channels from scores. All classes must share one basis.

        Parameters
        ----------
        scores
            An array of shape (rows, components).

        Returns
        -------
        The channels in their own units, shape (rows, channels).
        """
        if len(self._fit.bases) > 1:
            raise UserError("each class has its own basis: use classes[NAME].basis.restore(scores)")
        if (virtual := np.asarray(scores, dtype=float)).shape[-1:] != (self.components,):
            raise UserError(f"expected {self.components} scores a row, not shape {virtual.shape}")
        return self.basis.restore(virtual)

    def _prepare_scoring(self, X: Any, labels: Sequence[Any] | None) -> tuple[Fit, Table]:
        if labels is None and self._fit.options.classes == _LABEL_COLUMN:
            raise UserError("give the rows' labels as `classes`, as for `fit`")
        text_columns = None if labels is None else {_LABEL_COLUMN: labels}
        return self._fit.prepare_scoring(convert_to_table(X, self._monitor_settings, text_columns))


def fit(
    X: Any,
    n_components: ComponentSpec = 0.9,
    matrix: MatrixKind = "correlation",
    transform: TransformName | float = "none",
    *,
    lags: int = 0,
    classes: str | Sequence[Any] | None = None,
    holidays: str | None = None,
    weekend: Sequence[str] | None = None,
    pooling: Pooling = "within",
    priors: Priors = None,
    **model: Any,
) -> Analysis:
    """Run a principal component analysis of a table.

    The result is exact if no value is missing. Otherwise the moments are estimated by
    expectation-maximisation.

    Parameters
    ----------
    X
        An array of shape (rows, channels), or a pandas or polars data frame. NaN is missing.
    n_components
        A count, a share of the variance, or a rule: "auto", "kaiser", "broken-stick", "scree" or
        "per-channel".
    matrix
        The matrix to decompose: "correlation", "covariance" or "autocorrelation".
    transform
        Applied to every channel first: "none", "sqrt", "log", "box-cox", or a power from 0.1 to 2.
    lags
        Add copies of every channel that lag by 1 to `lags` rows, and drop the first `lags` rows.
    classes
        A column name, a label for each row, or a calendar scheme: "weekday" or "peak".
    holidays
        An ISO 3166 code, such as "DE-NW". Its public holidays count as weekend.
    weekend
        The weekend's days, such as ["fri", "sat"]. By default those of `holidays`, or else
        Saturday and Sunday.
    pooling
        "within" removes the class means, "total" keeps them, and "separate" fits each class alone.
    priors
        The weight of each pooled class by label, or "equal". By default its row count.
    **model
        The model settings `channel_share`, `min_coverage` and `scale_floor`. Also `lane_capacity`
        and `quarantine`, which control the screening of impossible readings in a frame.

    Returns
    -------
    An `Analysis`.

    Examples
    --------
    >>> points = [(101, 16), (105, 18), (103, 42), (98, 23), (93, 6)]
    >>> analysis = fit(points, matrix="covariance")
    >>> analysis.eigenvalues.round(6)
    array([184.,  14.])
    >>> analysis.components
    1
    """
    settings, monitor_settings = _parse_settings(
        components=n_components, matrix=matrix, transform=transform, **model
    )
    if classes is None or isinstance(classes, str):
        table = convert_to_table(X, monitor_settings)
        label_source = classes
    else:
        table = convert_to_table(X, monitor_settings, {_LABEL_COLUMN: classes})
        label_source = _LABEL_COLUMN
    if priors and not isinstance(priors, str):
        priors = {str(label): prior for label, prior in priors.items()}
    calendar = _convert_to_struct(CalendarSettings, {"weekend": weekend})
    options = FitOptions(lags, label_source, holidays, pooling, priors, calendar.weekend_days)
    return Analysis._from_fit(fit_table(table, settings, options), monitor_settings)


def regress(
    X: Any,
    target: str | int,
    n_components: int | None = None,
    matrix: MatrixKind = "correlation",
    *,
    ahead: int = 0,
    lags: int = 0,
    **model: Any,
) -> Regression:
    """Regress one column on the principal components of the others.

    The third and fourth fifths of the rows validate the number of components, and the last fifth
    gives the test errors. The returned coefficients are fitted on all rows.

    Parameters
    ----------
    X
        An array or a data frame, as in `fit`, with its rows in time order.
    target
        The name of the column to estimate, or its index in an array.
    n_components
        The number of components. By default, the one with the lowest validation error.
    matrix
        As in `fit`. "autocorrelation" gives a regression without an intercept.
    ahead
        The forecast horizon, in rows. If it is above 0, the target is an input too.
    lags
        Add copies of every input that lag by 1 to `lags` rows.
    **model
        As in `fit`, and `transform`, which applies to both the inputs and the target.

    Returns
    -------
    A `Regression`.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> X[:, 0] = 2 * X[:, 1] - X[:, 2] + 5
    >>> regression = regress(X, target=0)
    >>> regression.inputs
    ('1', '2')
    >>> regression.coefficients.round(6)
    array([ 2., -1.])
    >>> round(regression.intercept, 6)
    5.0
    """
    settings, monitor_settings = _parse_settings(matrix=matrix, **model)
    table = convert_to_table(X, monitor_settings)
    regression = regress_table(table, str(target), settings, ahead, lags, n_components)
    return msgspec.structs.replace(regression, monitor_settings=monitor_settings)


def select(
    X: Any,
    share: float = 0.9,
    matrix: MatrixKind = "correlation",
    *,
    count: int | None = None,
    **model: Any,
) -> Selection:
    """Select a small subset of channels that explains the others.

    The search is greedy and prefers channels with few missing values, so a smaller subset may
    exist.

    Parameters
    ----------
    X
        An array or a data frame, as in `fit`.
    share
        The share of the total variance to explain, above 0 and at most 1.
    matrix
        As in `fit`.
    count
        Select this many channels, and ignore `share`.
    **model
        As in `fit`, and `transform`.

    Returns
    -------
    A `Selection`.

    Examples
    --------
    Channel "1" is a noisy copy of channel "0", so it is redundant.

    >>> a, b, noise = np.random.default_rng(0).normal(size=(3, 500))
    >>> X = np.column_stack([3 * a, a + 0.3 * noise, 2 * b])
    >>> selection = select(X, share=0.95, matrix="covariance")
    >>> selection.chosen
    ('0', '2')
    >>> selection.cumulative.round(1)
    array([0.7, 1. ])
    """
    settings, monitor_settings = _parse_settings(matrix=matrix, **model)
    return select_channels(convert_to_table(X, monitor_settings), settings, share, count)


def similar(
    source: Any,
    at: int | str | datetime | None = None,
    count: int = 5,
    *,
    days: bool = False,
    apart: int | str = 0,
    area: str | None = None,
) -> list[tuple[int | datetime, float]]:
    """Find the intervals or days whose virtual detectors are nearest to those of a given one.

    Parameters
    ----------
    source
        An `Analysis`; the output directory of a fit, a replay or a daemon; or an array or a data
        frame, which is first fitted with the default settings.
    at
        The time to match, or a row index from 0 if there are no times. By default the last.
    count
        The maximum number of matches.
    days
        Compare whole days, by the root mean square of the distances at equal local times.
    apart
        The minimum separation from `at`: a duration such as "1d", or a number of rows if there
        are no times.
    area
        The area to search, if the directory has several.

    Returns
    -------
    Pairs of (time or row index, Euclidean distance), nearest first.

    Examples
    --------
    >>> points = [(10, 20), (50, 70), (13, 24), (90, 95), (16, 28)]
    >>> analysis = fit(points, n_components=2, matrix="covariance")
    >>> [(row, round(distance, 6)) for row, distance in similar(analysis, at=0, count=2)]
    [(2, 5.0), (4, 10.0)]
    """
    with _open_source(source, area, with_inherited=True) as scored:
        timezone = scored.timezone
        if timezone is None and isinstance(at, int | np.integer):
            at += 1  # a table numbers its rows from 1
        query_time, min_separation = parse_query_options(at, apart, timezone)
        _, matches = find_nearest_matches(scored, query_time, min_separation, count, days)
    if not timezone:
        return [(row_number - 1, distance) for row_number, distance in matches]
    return [
        (datetime.fromtimestamp(time / 1000, ZoneInfo(timezone)), distance)
        for time, distance in matches
    ]


def restore(
    source: Any, original: Any = None, *, area: str | None = None
) -> tuple[Block, Restoration]:
    """Reconstruct all channels from their virtual detectors.

    Parameters
    ----------
    source
        An `Analysis`, an output directory, an array or a data frame, as in `similar`.
    original
        An array or a data frame of readings, against which the error is measured.
    area
        The area to restore, if the directory has several.

    Returns
    -------
    block
        The `times` (epoch milliseconds, or row numbers from 1), `channels` and `values` of all
        intervals that are not blind.
    report
        Has the `compression` ratio and, if `original` is given, the error `loss.rmse`.

    Examples
    --------
    >>> points = [(101, 16), (105, 18), (103, 42), (98, 23), (93, 6)]
    >>> analysis = fit(points, n_components=1, matrix="covariance")
    >>> block, report = restore(analysis, original=points)
    >>> block.values[0].round(1)
    array([99. , 16.4])
    >>> round(report.loss.rmse, 2)
    2.37
    """
    blocks: list[Block] = []
    is_analysis = isinstance(source, Analysis)
    monitor_settings = source._monitor_settings if is_analysis else MonitorSettings()
    with _open_source(source, area) as scored:
        table = None if original is None else convert_to_table(original, monitor_settings)
        report = restore_channels(scored, table, blocks.append)
    return concatenate_blocks(blocks, report.channels), report


@contextmanager
def _open_source(
    source: Any, area: str | None, with_inherited: bool = False
) -> Iterator[ScoreSource]:
    """Open the `source` argument of `similar` or `restore`."""
    if isinstance(source, str | PathLike):
        with open_score_source(Path(source), area, with_inherited) as scored:
            yield scored
    else:
        analysis = source if isinstance(source, Analysis) else fit(source)
        bases = analysis._fit.bases
        yield ScoreSource(analysis._results.copy, bases.__getitem__, analysis._fit.table.timezone)


def _parse_settings(**keywords: Any) -> tuple[ModelSettings, MonitorSettings]:
    monitor_keywords = {key: keywords.pop(key) for key in _MONITOR_KEYWORDS if key in keywords}
    return (
        _parse_scalars(ModelSettings, keywords),
        _parse_scalars(MonitorSettings, monitor_keywords),
    )


def _parse_scalars[S](struct_type: type[S], fields: dict[str, Any]) -> S:
    """Like `_convert_to_struct`, but also accepts NumPy scalars, which msgspec rejects."""
    builtin_fields = {key: np.asarray(value).item() for key, value in fields.items()}
    return _convert_to_struct(struct_type, builtin_fields)


def _convert_to_struct[S](struct_type: type[S], fields: dict[str, Any]) -> S:
    try:
        return msgspec.convert(fields, struct_type)
    except msgspec.ValidationError as error:
        raise UserError(str(error).replace("`$.", "`")) from None


def _concatenate_scores(results: list[Results]) -> RowScores:
    """Records with fewer components than the widest are padded with NaN."""
    figures = np.concatenate([record.figures for record in results])
    scores = np.full((len(figures), max(record.virtual.shape[1] for record in results)), np.nan)
    start = 0
    for record in results:
        row_count, component_count = record.virtual.shape
        scores[start : start + row_count, :component_count] = record.virtual
        start += row_count
    return RowScores(scores, figures[:, FIGURES.index("t2")], figures[:, FIGURES.index("spe")])
