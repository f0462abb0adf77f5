"""The published estimates: the cross-channel prediction, corrected by the channel's own past.

The model's prediction ignores time. Its error is predicted from features such as the last error and
the bias at this hour, by a ridge regression (Hoerl and Kennard 1970) for each channel and gap
class, shrunk towards that of the channel's measure. It trains on the observed values, with
features as stale as they would be in a gap of that class.
"""

from functools import cache

import numpy as np

from sensorpca.expectation.calendar import Calendar, get_slot
from sensorpca.expectation.expectation import Expectation
from sensorpca.expectation.value_range import get_value_range
from sensorpca.monitor.thresholds import MAX_OCCUPANCY
from sensorpca.pca.block import Block, reindex_columns
from sensorpca.pca.imputation.filler import has_min_coverage
from sensorpca.pca.online.model import Model
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import FloatArray
from sensorpca.util.channels import group_columns_by_measure
from sensorpca.util.compiled import compiled
from sensorpca.util.durations import DAY

_GAP_CLASS_COUNT = 3  # one interval, a short gap, and a longer one
_MAX_SHORT_GAP = 4  # intervals
# The rows of `history`. The errors are net of the hour's bias. The last two rows are running means
# whose ratio is the channel's gain error.
_LAST_VALUE, _LAST_ERROR, _FAST_ERROR, _SLOW_ERROR, _ERROR_TIMES_BASE, _BASE_SQUARED = range(6)
_HISTORY_ROW_COUNT = 6
# In the order of `_build_features`.
_PRIOR_WEIGHTS = np.array([0.5, 0.3, 0.3, 0, 0, 0, 0])
_FEATURE_COUNT = len(_PRIOR_WEIGHTS)
# Ridge penalties, in intervals of evidence: towards the prior, and towards the channel's measure.
_MEASURE_PENALTY = 3
_CHANNEL_PENALTY = 40
# The rows of `inputs`, for one interval. The base is the cross-channel prediction, or else the
# baseline. The error is the value minus that prediction, and NaN without either.
_BASE, _BASELINE, _BIAS, _ERROR = range(4)


class Imputer(PerChannel):
    history: FloatArray = per_channel(_HISTORY_ROW_COUNT)
    stale_history: FloatArray = per_channel(_GAP_CLASS_COUNT, _HISTORY_ROW_COUNT)  # for training
    gap_length: FloatArray = per_channel(fill_value=np.inf)  # intervals since the last value
    minimum: FloatArray = per_channel(fill_value=np.nan)
    maximum: FloatArray = per_channel(fill_value=np.nan)
    mean_squared_error: FloatArray = per_channel()
    normal_equations: FloatArray = per_channel(_GAP_CLASS_COUNT, _FEATURE_COUNT, _FEATURE_COUNT + 1)
    weights: FloatArray = per_channel(_GAP_CLASS_COUNT, _FEATURE_COUNT)
    row_count: int = 0
    pretraining_row_count: int = 0
    next_fit_row: int = 0

    def impute_span(
        self, span: Block, model: Model, expectation: Expectation, calendar: Calendar
    ) -> FloatArray:
        """Learn from `span`, and return its values with estimates in the gaps of non-blind rows."""
        self.reindex_channels(span.channels)
        if not self.row_count:
            for block in model.row_buffer.window:
                self._impute_block(block, model, expectation, calendar)
            self.normal_equations *= 0.1  # those rows are in-sample, so their errors are too small
            self.pretraining_row_count = self.next_fit_row = self.row_count
            self._init_unobserved(model)
        return self._impute_block(span, model, expectation, calendar)

    def postpone_retirement(self, channels: set[str]) -> None:
        """Cap the `gap_length` of `channels` at the shortest long gap, so that estimates go on."""
        mask = np.array([name in channels for name in self.channels], bool)
        mask &= self.gap_length < np.inf
        self.gap_length[mask] = np.minimum(self.gap_length[mask], _MAX_SHORT_GAP + 1)

    def _init_unobserved(self, model: Model) -> None:
        """Start a long gap for the model's channels that have no value in its window."""
        if spectrum := model.correlation:
            mean = reindex_columns(spectrum.centre, model.channels, self.channels)
            std = reindex_columns(spectrum.scale, model.channels, self.channels)
            mask = np.isinf(self.gap_length) & ~np.isnan(mean)
            self.gap_length[mask] = _MAX_SHORT_GAP + 1
            self.history[_LAST_VALUE, mask] = mean[mask]
            self.minimum[mask] = np.where(mean < 0, mean - 2 * std, 0)[mask]
            self.maximum[mask] = (mean + 2 * std)[mask]

    def _impute_block(
        self, block: Block, model: Model, expectation: Expectation, calendar: Calendar
    ) -> FloatArray:
        values = block.select_channels(self.channels).copy()
        model_rows = block.select_channels(model.channels)
        estimate_bias = cache(expectation.estimate_bias)
        for row in np.flatnonzero(has_min_coverage(model_rows, model.settings.min_coverage)):
            time = int(block.times[row])
            prediction, _ = model.get_filler().predict_leave_one_out(model_rows[row])
            inputs = _build_inputs(
                values[row],
                reindex_columns(prediction, model.channels, self.channels),
                expectation.profile.get_baseline(time, calendar),
                estimate_bias(get_slot(time, calendar)),
                self.history[_LAST_VALUE],
            )
            self._impute_row(values[row], inputs, model)
        return values

    def _impute_row(self, values: FloatArray, inputs: FloatArray, model: Model) -> None:
        """Learn from `values`, then write estimates into their gaps."""
        rows_per_day = max(DAY // model.step, 16)
        if self.row_count >= self.next_fit_row:
            self._fit_weights(rows_per_day)
        for gap_class, period in enumerate((1, _MAX_SHORT_GAP, rows_per_day)):
            if self.row_count % period == 0:
                self.stale_history[gap_class] = self.history
        self.row_count += 1
        _update_normal_equations(
            self.normal_equations,
            self.mean_squared_error,
            self.stale_history,
            self.gap_length,
            inputs,
            self.row_count,
        )
        _update_history(
            self.history, self.gap_length, self.minimum, self.maximum, inputs, values, rows_per_day
        )
        lower_bound, upper_bound = get_value_range(self.channels, self.minimum)
        _estimate_gaps(
            self.history,
            self.gap_length,
            self.minimum,
            self.maximum,
            lower_bound,
            upper_bound,
            self.weights,
            inputs,
            model.settings.retire_after // model.step,
            values,
        )

    def _fit_weights(self, rows_per_day: int) -> None:
        """Solve the ridge regressions, at intervals that grow to one day."""
        period = min((self.row_count - self.pretraining_row_count) // 8 + 1, rows_per_day)
        self.next_fit_row = self.row_count + period
        equations = self.normal_equations.transpose(0, 3, 1, 2)  # (gap class, channel, …)
        prior = np.empty(equations.shape[:3])
        for columns in group_columns_by_measure(self.channels):
            pooled = equations[:, columns].sum(axis=1, keepdims=True)
            prior[:, columns] = _solve_ridge(pooled, _PRIOR_WEIGHTS, _MEASURE_PENALTY)
        self.weights = _solve_ridge(equations, prior, _CHANNEL_PENALTY).mT.copy()
        self.normal_equations *= 0.5 ** (period / (14 * rows_per_day))


@compiled
def _build_inputs(
    values: FloatArray,
    prediction: FloatArray,
    profile_baseline: FloatArray,
    bias: FloatArray,
    last_value: FloatArray,
) -> FloatArray:
    """Shape (4, channel_count). Where the profile has no baseline, `last_value` substitutes."""
    inputs = np.empty((_ERROR + 1, len(values)))
    for column in range(len(values)):
        baseline = profile_baseline[column]
        baseline = last_value[column] if np.isnan(baseline) else baseline
        inputs[_BASE, column] = baseline if np.isnan(prediction[column]) else prediction[column]
        inputs[_BASELINE, column] = baseline
        inputs[_BIAS, column] = bias[column]
        inputs[_ERROR, column] = values[column] - prediction[column]
    return inputs


@compiled
def _build_features(history: FloatArray, inputs: FloatArray) -> FloatArray:
    """Shape (feature_count + 1, channel_count). The last row is the regression target."""
    features = np.empty((_FEATURE_COUNT + 1, inputs.shape[1]))
    for column in range(inputs.shape[1]):
        base, error = inputs[_BASE, column], inputs[_ERROR, column]
        gain_error = history[_ERROR_TIMES_BASE, column] / (history[_BASE_SQUARED, column] + 1e-200)
        channel_features = (
            inputs[_BIAS, column],
            history[_LAST_ERROR, column],
            history[_FAST_ERROR, column],
            history[_SLOW_ERROR, column],
            history[_LAST_VALUE, column] - base,
            inputs[_BASELINE, column] - base,
            min(max(gain_error, -1.0), 1.0) * base,
            0.0 if np.isnan(error) else error,
        )
        for row in range(len(channel_features)):
            features[row, column] = channel_features[row]
    return features


@compiled
def _update_normal_equations(
    normal_equations: FloatArray,
    mean_squared_error: FloatArray,
    stale_history: FloatArray,
    gap_length: FloatArray,
    inputs: FloatArray,
    row_count: int,
) -> None:
    """Add one weighted interval to [X′X | X′y] of each gap class and channel."""
    channel_count = len(gap_length)
    weights = np.empty(channel_count)
    for gap_class in range(len(stale_history)):
        features = _build_features(stale_history[gap_class], inputs)
        for column in range(channel_count):
            has_target = gap_length[column] < np.inf and not np.isnan(inputs[_ERROR, column])
            if has_target and not gap_class:
                step = features[-1, column] ** 2 - mean_squared_error[column]
                mean_squared_error[column] += step * max(1 / row_count, 0.02)
            squared_norm = 0.0
            for row in range(_FEATURE_COUNT + 1):
                squared_norm += features[row, column] ** 2
            # Each interval has a weight of about 1 in any unit, and an outlier no more.
            scale = mean_squared_error[column] + squared_norm / _FEATURE_COUNT + 1e-200
            weights[column] = has_target / scale
        for left in range(_FEATURE_COUNT):
            for right in range(_FEATURE_COUNT + 1):
                sums = normal_equations[gap_class, left, right]
                for column in range(channel_count):
                    sums[column] += (
                        features[left, column] * weights[column] * features[right, column]
                    )


@compiled
def _update_history(
    history: FloatArray,
    gap_length: FloatArray,
    minimum: FloatArray,
    maximum: FloatArray,
    inputs: FloatArray,
    values: FloatArray,
    rows_per_day: int,
) -> None:
    rates = 1.0, 1.0, 1 / 4, 1 / rows_per_day, 2 / rows_per_day, 2 / rows_per_day  # by row
    for column in range(len(values)):
        value, base, error = values[column], inputs[_BASE, column], inputs[_ERROR, column]
        if np.isnan(value):
            gap_length[column] += 1
            continue
        gap_length[column] = 0
        minimum[column] = np.fmin(minimum[column], value)
        maximum[column] = np.fmax(maximum[column], value)
        net_error = 0.0 if np.isnan(error) else error - inputs[_BIAS, column]
        samples = value, net_error, net_error, net_error, net_error * base, base**2
        for row in range(_HISTORY_ROW_COUNT):
            history[row, column] = (1 - rates[row]) * history[row, column] + rates[row] * samples[
                row
            ]


@compiled
def _estimate_gaps(
    history: FloatArray,
    gap_length: FloatArray,
    minimum: FloatArray,
    maximum: FloatArray,
    lower_bound: FloatArray,
    upper_bound: FloatArray,
    weights: FloatArray,
    inputs: FloatArray,
    max_gap_length: int,
    values_out: FloatArray,
) -> None:
    features = _build_features(history, inputs)
    for column in range(len(values_out)):
        if 0 < gap_length[column] <= max_gap_length:
            gap_class = int(gap_length[column] > 1) + int(gap_length[column] > _MAX_SHORT_GAP)
            estimate = inputs[_BASE, column]
            for row in range(_FEATURE_COUNT):
                estimate += features[row, column] * weights[gap_class, row, column]
            # Clip near the observed range. A channel that stays within 100 may be a percentage.
            margin = (maximum[column] - minimum[column]) / 4
            upper = 100.0 if maximum[column] <= MAX_OCCUPANCY else upper_bound[column]
            estimate = max(estimate, max(minimum[column] - margin, lower_bound[column]))
            values_out[column] = min(estimate, min(maximum[column] + margin, upper))


def _solve_ridge(normal_equations: FloatArray, prior: FloatArray, penalty: float) -> FloatArray:
    """Solve [X′X | X′y] on the last two axes, with the weights shrunk towards `prior`."""
    matrix = normal_equations[..., :-1] + penalty * np.eye(_FEATURE_COUNT)
    target = normal_equations[..., -1] + penalty * prior
    return np.asarray(np.linalg.solve(matrix, target[..., None])[..., 0], dtype=float)
