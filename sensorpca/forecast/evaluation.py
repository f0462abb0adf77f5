"""Evaluation of the forecasts at one horizon, and calibration of their bands."""

import msgspec
import numpy as np

from sensorpca.pca.block import Channels, reindex_columns
from sensorpca.pca.per_channel import PerChannel, per_channel
from sensorpca.util.arrays import FloatArray, IntArray

_TARGET_COVERAGE = 0.8
# Row indices of a pending forecast. Its bounds are stored before calibration.
_FORECAST, _LOWER, _UPPER, _LAST_VALUE, _BASELINE, _BAND_SCALE = range(6)
_MIN_STEP_SIZE = 0.03  # of the update of `log_band_scale`
_MIN_LOG_BAND_SCALE = -1
_MAX_LOG_BAND_SCALE = 5


class ForecastAccuracy(msgspec.Struct, frozen=True):
    """Running mean absolute errors at one horizon, on the same outcomes and in their own unit."""

    ahead: int
    measure: str | None  # of the channels; None for the virtual detectors
    error: float
    last_value: float  # the error of the persistence forecast
    calendar: float  # the error of the profile alone
    in_band: float  # the share of outcomes within the band


class ForecastEvaluator(PerChannel):
    """Pending forecasts and running errors of channels or of virtual detectors.

    Each band is scaled by a factor that grows after a miss and shrinks after a hit, so that
    coverage converges to 80%. This is quantile tracking (Angelopoulos, Candès and Tibshirani 2023).
    """

    pending_forecasts: dict[int, FloatArray] = {}  # keyed by `Forecaster.clock` at the outcome
    log_band_scale: FloatArray = per_channel()
    # decayed sums of 1 and of the four statistics of ForecastAccuracy
    error_sums: FloatArray = per_channel(5)

    def reindex_channels(self, channels: Channels) -> None:
        if channels != self.channels:
            self.pending_forecasts = {
                target_clock: reindex_columns(forecast, self.channels, channels)
                for target_clock, forecast in self.pending_forecasts.items()
            }
            super().reindex_channels(channels)

    def calibrate_band(self, quantiles: FloatArray) -> FloatArray:
        """Scale the band of `quantiles` (3, channels): forecast, lower bound, upper bound."""
        return _scale_band(quantiles, np.exp(self.log_band_scale))

    def record_forecast(
        self, target_clock: int, quantiles: FloatArray, last_value: FloatArray, baseline: FloatArray
    ) -> None:
        self.pending_forecasts[target_clock] = np.array(
            [*quantiles, last_value, baseline, np.exp(self.log_band_scale)]
        )

    def evaluate_outcome(self, clock: int, outcome: FloatArray, half_life: int) -> None:
        """Score the forecast for interval `clock`. `half_life` is in intervals."""
        pending = self.pending_forecasts.get(clock)
        self.pending_forecasts = {
            target_clock: forecast
            for target_clock, forecast in self.pending_forecasts.items()
            if target_clock > clock
        }
        if pending is None:
            return
        errors = np.abs(pending[[_FORECAST, _LAST_VALUE, _BASELINE]] - outcome)
        valid_mask = ~np.isnan(errors).any(axis=0)
        quantiles = pending[: _UPPER + 1]
        was_hit = _is_in_band(_scale_band(quantiles, pending[_BAND_SCALE]), outcome)
        self.error_sums *= 0.5 ** (1 / half_life)
        self.error_sums += np.where(valid_mask, [valid_mask, *errors, was_hit], 0)
        # Use the current scale; with the published one, the delayed feedback would overshoot.
        is_hit = _is_in_band(self.calibrate_band(quantiles), outcome)
        outcome_count = self.error_sums[0]
        # The step is larger while there are few outcomes.
        step_size = np.maximum(_MIN_STEP_SIZE, 3 / (outcome_count + 5))
        self.log_band_scale = (
            self.log_band_scale + valid_mask * step_size * (_TARGET_COVERAGE - is_hit)
        ).clip(_MIN_LOG_BAND_SCALE, _MAX_LOG_BAND_SCALE)

    def summarise_errors(
        self, ahead: int, measure: str | None, columns: IntArray | slice
    ) -> ForecastAccuracy | None:
        """Return the mean errors over `columns`, or None before the first outcome."""
        outcome_count, *totals = self.error_sums[:, columns].sum(axis=1).tolist()
        if not outcome_count:
            return None
        return ForecastAccuracy(ahead, measure, *(total / outcome_count for total in totals))


def _scale_band(quantiles: FloatArray, factor: FloatArray) -> FloatArray:
    scaled_quantiles: FloatArray = quantiles[_FORECAST] + factor * (
        quantiles - quantiles[_FORECAST]
    )
    return scaled_quantiles


def _is_in_band(quantiles: FloatArray, outcome: FloatArray) -> FloatArray:
    """Return 1.0 where `outcome` lies within the band, else 0.0."""
    hits: FloatArray = 1.0 * ((quantiles[_LOWER] <= outcome) & (outcome <= quantiles[_UPPER]))
    return hits
