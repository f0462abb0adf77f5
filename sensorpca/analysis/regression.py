"""Principal component regression (PCR).

The number of components is chosen by rolling-origin validation: each fold is a time range that is
predicted from all rows before it.
"""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from sensorpca.analysis.batch_pca.boxcox import fit_transform
from sensorpca.analysis.batch_pca.em import drop_empty_channels, estimate_moments
from sensorpca.analysis.data.frames import convert_to_table
from sensorpca.analysis.data.screening import format_impossible_warnings
from sensorpca.analysis.data.table import Table, format_lagged_name
from sensorpca.monitor.settings import MonitorSettings
from sensorpca.pca.block import Block, Channels, get_column_indices
from sensorpca.pca.covariance.gram import RowMoments
from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.imputation.filler import Filler, has_min_coverage
from sensorpca.pca.regression import ComponentRegression
from sensorpca.pca.settings import ModelSettings
from sensorpca.pca.transforms import IDENTITY, Transform, select_transform_columns
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.errors import UserError

# As shares of the rows. The last fold is the test set, and the others are for validation.
_FOLD_BOUNDARIES = (0.4, 0.6, 0.8, 1)
_MIN_ROWS = 10
# Indices into the vector of `_sum_squared_errors`. The error of PCR with k components is at
# `_PCR_INDEX + k`.
_ROW_COUNT_INDEX, _PERSISTENCE_INDEX, _MEAN_INDEX, _PCR_INDEX = range(4)


class TargetTransform(msgspec.Struct, frozen=True):
    """The target's transform, with bounds, since its inverse can amplify a poor prediction."""

    transform: Transform
    lower_bound: float
    upper_bound: float

    @classmethod
    def from_range(cls, transform: Transform, minimum: float, maximum: float) -> Self:
        """Allow one width of the target's range on either side. The identity has no bounds."""
        margin = np.inf if transform == IDENTITY else maximum - minimum
        return cls(transform, minimum - margin, maximum + margin)

    def inverse_transform(self, predictions: FloatArray) -> FloatArray:
        return np.clip(self.transform.inverse(predictions), self.lower_bound, self.upper_bound)


class Regression(msgspec.Struct, frozen=True):
    """A fitted principal component regression, as returned by `regress`.

    The target, `ahead` rows later, is estimated as `inputs @ coefficients + intercept`. With a
    transform, that equation holds for the transformed values.

    Attributes
    ----------
    inputs
        The names of the input channels, including lagged copies.
    coefficients
        One for each input, in the channels' own units.
    intercept
        The constant term. It is 0 with the autocorrelation matrix.
    components
        The number of components used.
    validation
        The root mean square (RMS) error on the validation folds with 0, 1, 2, … components.
    errors
        The RMS errors of "pcr", "least_squares", "persistence" and "mean", in the target's own
        units, on test rows that were used neither to train nor to choose `components`.
    warnings
        Messages about readings that were dropped as impossible.

    Examples
    --------
    >>> from sensorpca import regress
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> X[:, 0] = 2 * X[:, 1] - X[:, 2] + 5
    >>> regression = regress(X, target=0)
    >>> regression.predict([[np.nan, 1, 1], [np.nan, 3, 2]]).round(6)
    array([6., 9.])
    """

    target: str
    ahead: int
    lags: int
    inputs: Channels
    coefficients: FloatArray
    intercept: float
    input_stds: FloatArray
    components: int
    validation: FloatArray
    errors: dict[str, float]
    test_row_count: int
    filler: Filler
    min_coverage: float
    target_transform: TargetTransform
    warnings: list[str]
    monitor_settings: MonitorSettings = MonitorSettings()  # for the screening in `predict`

    def predict(self, X: Any) -> FloatArray:
        """Predict the target `ahead` rows after each row.

        Parameters
        ----------
        X
            An array or a data frame with the training columns. Missing values are imputed.

        Returns
        -------
        The predictions in the target's own units, shape (rows,). They are NaN for blind rows.
        """
        table = convert_to_table(X, self.monitor_settings)
        table = table.add_lagged_columns(table.channels, range(self.lags + 1))
        filled = table.map(
            lambda block: self.filler.fill(block.select_channels(self.inputs), self.min_coverage)
        )
        predictions = [self.filler.transform.forward(rows) @ self.coefficients for rows in filled]
        return self.target_transform.inverse_transform(np.concatenate(predictions) + self.intercept)


class _TargetColumns(NamedTuple):
    """The names of two shifted copies of the target."""

    predicted: str  # the value to predict from a row
    last_observed: str  # the latest value known at that row, which persistence predicts


class _Preprocessor(msgspec.Struct, frozen=True):
    """Builds regression rows. Inputs are imputed from each other only, as in `predict`."""

    inputs: Channels
    target_columns: _TargetColumns
    filler: Filler
    min_coverage: float
    use_row_moments: bool
    target_transform: TargetTransform

    def build_rows(self, block: Block, raw_columns: Channels) -> FloatArray:
        """Return the transformed inputs followed by `raw_columns`, without incomplete rows."""
        filled = self.filler.fill(block.select_channels(self.inputs), self.min_coverage)
        rows = np.hstack(
            [self.filler.transform.forward(filled), block.select_channels(raw_columns)]
        )
        complete_rows: FloatArray = rows[has_min_coverage(rows, 1)]
        return complete_rows

    def compute_moments(self, block: Block) -> dict[str, Moments]:
        """Return the moments of (transformed inputs, transformed target, raw target), if any."""
        if not len(rows := self.build_rows(block, (self.target_columns.predicted,))):
            return {}
        inputs = rows[:, :-1]
        target = rows[:, -1:]
        rows = np.hstack([inputs, self.target_transform.transform.forward(target), target])
        if self.use_row_moments:
            return {"": RowMoments.from_unweighted_rows(rows)}
        return {"": Moments.from_rows(rows, np.ones(len(rows)))}


class _TrainedModel(NamedTuple):
    preprocessor: _Preprocessor
    slopes: ComponentRegression
    target_mean: float  # untransformed


class _Trainer(msgspec.Struct, frozen=True):
    """Holds transforms fitted on the whole table, so that every fold lies within their domain."""

    target_columns: _TargetColumns
    settings: ModelSettings
    channels: Channels
    transform: Transform
    target_transform: TargetTransform

    @classmethod
    def from_table(
        cls, table: Table, target_columns: _TargetColumns, settings: ModelSettings
    ) -> Self:
        table = table.select_channels((*table.channels, target_columns.predicted))
        table, stats = drop_empty_channels(table)
        transform = fit_transform(table, stats, settings.transform)
        target_transform = TargetTransform.from_range(
            select_transform_columns(transform, np.array([-1])),
            stats.minimum[-1],
            stats.maximum[-1],
        )
        return cls(target_columns, settings, table.channels, transform, target_transform)

    def train_model(self, table: Table) -> _TrainedModel:
        if not table.partitions:
            raise UserError("the table is too short to look so far ahead")
        table, stats = drop_empty_channels(table)
        transform = select_transform_columns(
            self.transform, get_column_indices(self.channels, table.channels)
        )
        estimate = estimate_moments(table, stats, self.settings, transform)[""]
        preprocessor = _Preprocessor(
            inputs=table.channels,
            target_columns=self.target_columns,
            filler=estimate.filler,
            min_coverage=self.settings.min_coverage,
            use_row_moments=isinstance(estimate.moments, RowMoments),
            target_transform=self.target_transform,
        )
        if not (joint_moments := table.aggregate_by_key(preprocessor.compute_moments).get("")):
            raise UserError(
                "too few other channels report when the target does (model.min_coverage)"
            )
        transformed_moments = joint_moments.select(np.arange(len(table.channels) + 1))
        slopes = ComponentRegression.from_moments(
            transformed_moments, table.channels, self.settings
        )
        return _TrainedModel(preprocessor, slopes, float(joint_moments.mean[-1]))


def regress_table(
    table: Table,
    target: str,
    settings: ModelSettings,
    horizon: int,
    max_lag: int,
    component_count: int | None,
) -> Regression:
    """Regress `target`, `horizon` rows later, on the other channels and their lags.

    If `horizon` > 0, the target is an input too. `component_count` defaults to the count with the
    lowest validation error.
    """
    if horizon < 0 or (component_count is not None and component_count < 1):
        raise UserError("ahead must be 0 or more, and components 1 or more")
    if (target := table.resolve_column(target)) in table.categories:
        raise UserError(f"the target {target} is text, not numbers")
    if not (inputs := [channel for channel in table.channels if horizon or channel != target]):
        raise UserError(f"there is no other channel to regress {target} on")
    persistence_lag = 0 if horizon else 1
    target_columns = _TargetColumns(
        predicted=format_lagged_name(target, -horizon),
        last_observed=format_lagged_name(target, persistence_lag),
    )
    table = table.add_lagged_columns((target,), (-horizon, persistence_lag))
    table = table.select_channels(inputs).with_lags(max_lag)
    times = np.concatenate([*table.map(partial(_find_complete_times, tuple(target_columns)))])
    if len(times) < _MIN_ROWS:
        raise UserError(f"{target} has only {len(times)} usable intervals, too few to validate on")

    trainer = _Trainer.from_table(table, target_columns, settings)
    *validation_folds, test_sums = _evaluate_folds(trainer, table, times, horizon)
    validation_sums = np.sum(validation_folds, axis=0)
    if not (validation_sums[_ROW_COUNT_INDEX] and test_sums[_ROW_COUNT_INDEX]):
        raise UserError(f"too few other channels report when {target} does (model.min_coverage)")
    validation_rmse = np.sqrt(validation_sums[_PCR_INDEX:] / validation_sums[_ROW_COUNT_INDEX])
    test_rmse = np.sqrt(test_sums / test_sums[_ROW_COUNT_INDEX]).tolist()

    preprocessor, slopes, _ = trainer.train_model(table)
    component_count = min(component_count or int(validation_rmse.argmin()), len(slopes.slopes))
    coefficients, intercept = slopes.compute_coefficients(component_count)
    return Regression(
        target=target,
        ahead=horizon,
        lags=max_lag,
        inputs=preprocessor.inputs,
        coefficients=coefficients,
        intercept=intercept,
        input_stds=np.sqrt(slopes.spectrum.diagonal) * slopes.spectrum.scale,
        components=component_count,
        validation=validation_rmse,
        errors={
            "pcr": test_rmse[min(_PCR_INDEX + component_count, len(test_rmse) - 1)],
            "least_squares": test_rmse[-1],
            "persistence": test_rmse[_PERSISTENCE_INDEX],
            "mean": test_rmse[_MEAN_INDEX],
        },
        test_row_count=int(test_sums[_ROW_COUNT_INDEX]),
        filler=preprocessor.filler,
        min_coverage=settings.min_coverage,
        target_transform=preprocessor.target_transform,
        warnings=format_impossible_warnings(table.impossible_counts),
    )


def _find_complete_times(columns: Channels, block: Block) -> IntArray:
    """Return the times of the rows in which all `columns` have a value."""
    times: IntArray = block.times[has_min_coverage(block.select_channels(columns), 1)]
    return times


def _evaluate_folds(
    trainer: _Trainer, table: Table, times: IntArray, horizon: int
) -> list[FloatArray]:
    """Split `times` into folds, and return the total of `_sum_squared_errors` for each."""
    boundary_indices = (np.array(_FOLD_BOUNDARIES) * len(times)).astype(int)
    boundaries = np.append(times, times[-1] + 1)[boundary_indices].tolist()
    fold_sums = []
    for start, end in pairwise(boundaries):
        # Training ends `horizon` rows early, so that no training target lies within the fold.
        model = trainer.train_model(table.slice_times(last_time=start - 1 - horizon * table.step))
        fold = table.slice_times(start, end - 1)
        fold_sums.append(np.sum([*fold.map(partial(_sum_squared_errors, model))], axis=0))
    # Components beyond a model's rank do not change its error, so repeat the last entry.
    max_length = max(map(len, fold_sums))
    return [np.pad(sums, (0, max_length - len(sums)), "edge") for sums in fold_sums]


def _sum_squared_errors(model: _TrainedModel, block: Block) -> FloatArray:
    """Return the row count, then the errors of persistence, the mean, and 0, 1, … components."""
    preprocessor = model.preprocessor
    rows = preprocessor.build_rows(block, tuple(preprocessor.target_columns))
    inputs = rows[:, :-2]
    target, last_observed = rows[:, -2:].T
    pcr = preprocessor.target_transform.inverse_transform(
        model.slopes.predict_for_all_counts(inputs)
    )
    predictions = np.column_stack([last_observed, np.full(len(rows), model.target_mean), pcr])
    return np.append(len(rows), ((predictions - target[:, None]) ** 2).sum(axis=0))
