"""Forecasts of an area's channels and virtual detectors, with prediction bands.

A channel's forecast is the profile's baseline plus a deviation, which a network predicts from the
channel's history and from the filler's estimate given the other channels. A virtual detector's
forecast is the projection of the channel forecasts.

An all-NaN interval does not change the state. A live feed and a log produce different numbers of
those during an outage, and so still agree after it.
"""

from itertools import compress
from typing import Self

import msgspec
import numpy as np

from sensorpca.expectation.calendar import QUARTER, Calendar
from sensorpca.expectation.profile import Profile
from sensorpca.forecast.evaluation import ForecastAccuracy, ForecastEvaluator
from sensorpca.forecast.features import CalendarFeatures, ChannelHistory, create_initial_weights
from sensorpca.forecast.network import LOWER, MEDIAN, UPPER, QuantileNetwork
from sensorpca.forecast.replay_buffer import ReplayBuffer
from sensorpca.forecast.settings import ForecastSettings
from sensorpca.pca.basis import get_virtual_names
from sensorpca.pca.block import Block, Channels, get_column_indices, reindex_columns
from sensorpca.pca.imputation.filler import has_min_coverage
from sensorpca.pca.online.model import Model
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.channels import get_measures
from sensorpca.util.durations import WEEK
from sensorpca.util.errors import UserError
from sensorpca.util.threads import limit_blas_threads

_EXAMPLES_PER_INTERVAL = 64  # up to four times as many for intervals over 15 minutes
_SAMPLES_PER_EXAMPLE = 8  # the mean number of times that an example is trained on
_MAX_BATCH_SIZE = 256
_FULL_DECAY_INTERVALS = 10_000  # after this many, the decayed sums are effectively zero


class Forecaster(msgspec.Struct):
    settings: ForecastSettings
    interval: int
    history: ChannelHistory
    network: QuantileNetwork
    replay_buffer: ReplayBuffer
    channel_evaluators: list[ForecastEvaluator]  # one per horizon
    virtual_evaluators: list[ForecastEvaluator]
    last_virtual: FloatArray
    last_observed_time: int | None = None  # of the last interval with a value
    clock: int = 0  # that time as a monotonic interval count

    @classmethod
    def from_settings(
        cls, settings: ForecastSettings, interval: int, previous: Self | None = None
    ) -> Self | None:
        """Return None without horizons. Continues from `previous` if it has the same horizons."""
        if error := settings.find_interval_error(interval):
            raise UserError(f"config: {error}")
        if previous and previous.settings.ahead == settings.ahead:
            return msgspec.structs.replace(previous, settings=settings)
        if not (horizon_count := len(settings.ahead)):
            return None
        network = QuantileNetwork.from_linear_weights(create_initial_weights(horizon_count))
        replay_buffer = ReplayBuffer.create_empty(network.input_count, horizon_count)
        channel_evaluators, virtual_evaluators = (
            [ForecastEvaluator() for _ in settings.ahead] for _ in range(2)
        )
        return cls(
            settings,
            interval,
            ChannelHistory(),
            network,
            replay_buffer,
            channel_evaluators,
            virtual_evaluators,
            np.zeros(0),
        )

    def process_span(
        self, span: Block, virtual: FloatArray, model: Model, profile: Profile, calendar: Calendar
    ) -> tuple[FloatArray, Channels, FloatArray]:
        """Learn from a screened span, and forecast after each of its intervals.

        Returns the virtual detectors' forecasts, the selected channels, and their forecasts. Both
        arrays have shape (intervals, horizons, quantiles, columns), and are NaN during the warm-up.
        """
        selected_channels = self.settings.select_channels(span.channels)
        shape = (len(span), len(self.channel_evaluators), 3)
        virtual_forecasts = np.full((*shape, virtual.shape[1]), np.nan)
        selected_forecasts = np.full((*shape, len(selected_channels)), np.nan)
        baseline = self._lookup_baselines(span.times, profile, calendar)
        with limit_blas_threads():
            for row_index, time in enumerate(span.times.tolist()):
                self._update_membership(span.channels, span.values[row_index], model, profile)
                if not (channels := self.history.channels):
                    continue
                values = reindex_columns(span.values[row_index], span.channels, channels)
                levels = reindex_columns(baseline[row_index], profile.channels, channels)
                midpoints = time + self._time_offsets + self.interval // 2
                calendar_features = CalendarFeatures.from_profile(
                    levels, self.history.last_value, values, midpoints, calendar
                )
                if has_values := not np.isnan(values).all():
                    self._learn(time, values, calendar_features, model)
                if model.basis:
                    virtual_forecasts[row_index], channel_forecasts = self._forecast(
                        time, calendar_features, virtual[row_index] if has_values else None, model
                    )
                    selected_forecasts[row_index] = reindex_columns(
                        channel_forecasts, channels, selected_channels
                    )
        return virtual_forecasts, selected_channels, selected_forecasts

    def drop_channels(self, channels: set[str]) -> None:
        self._reindex_channels(
            tuple(name for name in self.history.channels if name not in channels)
        )

    def summarise_errors(self) -> list[ForecastAccuracy]:
        """Return the errors per horizon of the virtual detectors and of each selected measure."""
        channels = self.settings.select_channels(self.history.channels)
        columns = get_column_indices(self.history.channels, channels)
        measures = get_measures(channels)
        errors = [
            evaluator.summarise_errors(ahead, None, slice(None))
            for ahead, evaluator in zip(self.settings.ahead, self.virtual_evaluators, strict=True)
        ]
        errors += [
            evaluator.summarise_errors(ahead, measure, columns[measures == measure])
            for measure in np.unique(measures).tolist()
            for ahead, evaluator in zip(self.settings.ahead, self.channel_evaluators, strict=True)
        ]
        return [error for error in errors if error]

    @property
    def _time_offsets(self) -> IntArray:
        return np.array([0, *self.settings.ahead])

    @property
    def _horizon_steps(self) -> IntArray:
        return self._time_offsets[1:] // self.interval

    @property
    def _averaging_window(self) -> int:
        """The number of intervals that scales and running errors average over."""
        return max(WEEK // self.interval, 100)

    def _lookup_baselines(
        self, times: IntArray, profile: Profile, calendar: Calendar
    ) -> FloatArray:
        """Return the profile just before, at and just after each time and horizon.

        The shape is (intervals, 1 + horizons, 3, channels).
        """
        neighbour_offsets = np.array([-1, 0, 1]) * max(self.interval, QUARTER)
        lookup_times = times[:, None, None] + self._time_offsets[:, None] + neighbour_offsets
        unique_times, inverse_indices = np.unique(lookup_times, return_inverse=True)
        baselines = np.array(
            [profile.get_baseline(time, calendar) for time in unique_times.tolist()]
        )
        return baselines[inverse_indices]

    def _count_elapsed_intervals(self, time: int) -> int:
        """Time moves backwards after a warm start from a later log, or a clock correction."""
        if self.last_observed_time is None or time <= self.last_observed_time:
            return _FULL_DECAY_INTERVALS
        return (time - self.last_observed_time) // self.interval

    def _update_membership(
        self, channels: Channels, values: FloatArray, model: Model, profile: Profile
    ) -> None:
        """Admit channels at their first value, or once the model has them; retire silent ones.

        Channels are sorted, so that results do not depend on the feed's column order.
        """
        history = self.history
        observed_mask = values == values
        present_mask = (
            observed_mask | (get_column_indices(model.channels, channels) >= 0)
            if model.filler_spectrum
            else observed_mask
        )
        joining_mask = present_mask & (get_column_indices(history.channels, channels) < 0)
        retained_mask = (
            history.missing_interval_count <= model.settings.retire_after // self.interval
        )
        retained_mask |= get_column_indices(model.channels, history.channels) >= 0
        if joining_mask.any() or (observed_mask.any() and not retained_mask.all()):
            members = {
                *compress(history.channels, retained_mask),
                *compress(channels, present_mask),
            }
            self._reindex_channels(tuple(sorted(members)))
            is_unobserved = np.isnan(reindex_columns(values, channels, history.channels))
            history.init_unobserved(is_unobserved, profile, model)

    def _reindex_channels(self, channels: Channels) -> None:
        self.replay_buffer.remap_columns(get_column_indices(channels, self.history.channels))
        for state in (self.history, *self.channel_evaluators):
            state.reindex_channels(channels)

    def _learn(
        self, time: int, values: FloatArray, calendar_features: CalendarFeatures, model: Model
    ) -> None:
        history = self.history
        replay_buffer = self.replay_buffer
        elapsed_intervals = self._count_elapsed_intervals(time)
        self.last_observed_time = time
        self.clock += elapsed_intervals
        peer_deviation = _compute_peer_deviation(
            values, calendar_features.baseline[0], history.channels, model
        )
        history.learn(
            elapsed_intervals,
            values,
            peer_deviation,
            calendar_features,
            self.interval,
            self._averaging_window,
        )
        for evaluator in self.channel_evaluators:
            evaluator.evaluate_outcome(self.clock, values, self._averaging_window)
        replay_buffer.record_targets(self.clock, self._horizon_steps, values)

        rng = np.random.default_rng(self.clock)
        example_count = _EXAMPLES_PER_INTERVAL * min(max(self.interval // QUARTER, 1), 4)
        columns = rng.permutation(len(values))[:example_count]
        if replay_buffer.example_count:
            sample_count = _SAMPLES_PER_EXAMPLE * len(columns)
            for _ in range(batch_count := -(-sample_count // _MAX_BATCH_SIZE)):
                inputs, targets, sample_weight = replay_buffer.sample_batch(
                    sample_count // batch_count, rng
                )
                self.network.train(inputs, targets, sample_weight)
        features = history.compute_features(
            history.simulate_gaps(columns, rng), calendar_features, columns
        )
        baseline = calendar_features.baseline[1:, columns].T
        scale = history.scale[columns]
        replay_buffer.add(
            self.clock, columns, features, baseline, scale, history.sample_weight[columns], rng
        )

    def _forecast(
        self,
        time: int,
        calendar_features: CalendarFeatures,
        virtual: FloatArray | None,
        model: Model,
    ) -> tuple[FloatArray, FloatArray]:
        """Return the forecasts of the virtual detectors and of all channels.

        Both have shape (horizons, quantiles, columns). `virtual` is None if the interval has no
        value.
        """
        history = self.history
        baseline = calendar_features.baseline[1:]
        decayed_sums = history.compute_decayed_sums(
            self._count_elapsed_intervals(time) if virtual is None else 0
        )
        deviations = self.network.predict(
            history.compute_features(decayed_sums, calendar_features, slice(None))
        )
        quantiles = baseline[:, None] + deviations.transpose(1, 2, 0) * history.scale
        min_values, max_values = history.value_range
        quantiles[:, MEDIAN] = quantiles[:, MEDIAN].clip(min_values, max_values)
        quantiles[:, LOWER] = np.minimum(quantiles[:, MEDIAN], quantiles[:, LOWER])
        quantiles[:, UPPER] = np.maximum(quantiles[:, MEDIAN], quantiles[:, UPPER])
        bands = np.clip(
            _calibrate_bands(self.channel_evaluators, quantiles), min_values, max_values
        )

        virtual_quantiles, virtual_baseline = _project_forecasts(
            bands, baseline, history.channels, model
        )
        names = get_virtual_names(virtual_quantiles.shape[-1])
        for evaluator in self.virtual_evaluators:
            evaluator.reindex_channels(names)
        if virtual is not None:
            previous_virtual = reindex_columns(
                self.last_virtual, get_virtual_names(len(self.last_virtual)), names
            )
            self.last_virtual = np.where(np.isnan(virtual), previous_virtual, virtual)
            target_clocks = (self.clock + self._horizon_steps).tolist()
            for horizon_index, target_clock in enumerate(target_clocks):
                self.channel_evaluators[horizon_index].record_forecast(
                    target_clock,
                    quantiles[horizon_index],
                    history.last_value,
                    baseline[horizon_index],
                )
                evaluator = self.virtual_evaluators[horizon_index]
                evaluator.evaluate_outcome(self.clock, virtual, self._averaging_window)
                evaluator.record_forecast(
                    target_clock,
                    virtual_quantiles[horizon_index],
                    self.last_virtual,
                    virtual_baseline[horizon_index],
                )
        return _calibrate_bands(self.virtual_evaluators, virtual_quantiles), bands


def _calibrate_bands(evaluators: list[ForecastEvaluator], quantiles: FloatArray) -> FloatArray:
    """`quantiles` has shape (horizons, quantiles, columns), with one evaluator per horizon."""
    return np.array(
        [
            evaluator.calibrate_band(horizon_quantiles)
            for evaluator, horizon_quantiles in zip(evaluators, quantiles, strict=True)
        ]
    )


def _compute_peer_deviation(
    values: FloatArray, baseline: FloatArray, channels: Channels, model: Model
) -> FloatArray:
    """Return the shift of each channel's leave-one-out estimate due to the others' deviations."""
    rows = reindex_columns(
        np.where(np.isnan(values), np.nan, [values, baseline]), channels, model.channels
    )
    if model.basis is None or not has_min_coverage(rows, model.settings.min_coverage)[0]:
        return np.full(len(channels), np.nan)
    predicted, baseline_predicted = (
        model.get_filler().predict_leave_one_out(row)[0] for row in rows
    )
    return reindex_columns(predicted - baseline_predicted, model.channels, channels)


def _project_forecasts(
    bands: FloatArray, baseline: FloatArray, channels: Channels, model: Model
) -> tuple[FloatArray, FloatArray]:
    """Return the virtual detectors' forecasts with bands, and their baselines.

    The bands assume independent channel errors; band calibration corrects for the rest.
    """
    basis = model.basis
    assert basis is not None
    bands, baseline = (
        reindex_columns(table, channels, basis.channels) for table in (bands, baseline)
    )
    median, baseline = np.split(
        basis.project(model.fill(np.vstack([bands[:, MEDIAN], baseline]))[0]), 2
    )
    widths = np.nan_to_num(basis.standardise(bands[:, UPPER]) - basis.standardise(bands[:, LOWER]))
    half_width = np.sqrt(widths**2 @ basis.loadings**2) / 2
    return np.stack([median, median - half_width, median + half_width], axis=1), baseline
