"""The baseline forecasters for forecasting.py.

Each `forecast_*` function takes `values` of shape (intervals, channels), the first scored row
`start_row`, and the `horizons` in intervals. It returns shape (horizons, scored intervals,
channels). Each entry uses only the data that was available one horizon earlier.
"""

from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from river import linear_model, optim, time_series

LAG_COUNT = 12


def compute_calendar_slots(times, timezone):
    """Return two slot arrays: by day type (working day, Saturday, Sunday), and by weekday."""
    datetimes = [datetime.fromtimestamp(time / 1000, ZoneInfo(timezone)) for time in times]
    weekdays = np.array([local.weekday() for local in datetimes])
    seconds = np.array(
        [3600 * local.hour + 60 * local.minute + local.second for local in datetimes]
    )
    return seconds + 86400 * np.maximum(weekdays - 4, 0), seconds + 86400 * weekdays


def forward_fill(values):
    rows = np.where(np.isnan(values), 0, np.arange(len(values))[:, None])
    return np.take_along_axis(values, np.maximum.accumulate(rows), axis=0)


def compute_slot_means(values, start_row, slots):
    """For each row, return its slot's mean before `start_row`, or else the channel's mean."""

    def compute_mean(rows):
        counts = (~np.isnan(rows)).sum(axis=0)
        return np.nansum(rows, axis=0) / np.where(counts, counts, np.nan)

    train = values[:start_row]
    means = np.empty_like(values)
    for slot in np.unique(slots):
        means[slots == slot] = compute_mean(train[slots[:start_row] == slot])
    return np.where(np.isnan(means), compute_mean(train), means)


def forecast_last_value(values, start_row, horizons):
    filled = forward_fill(values)
    return np.array([filled[start_row - horizon : -horizon] for horizon in horizons])


def forecast_calendar_mean(values, start_row, horizons, slots):
    return np.array([compute_slot_means(values, start_row, slots)[start_row:]] * len(horizons))


def forecast_calendar_regression(values, start_row, horizons, slots):
    """Add to the calendar mean a regression on the channel's last `LAG_COUNT` residuals."""
    baseline = compute_slot_means(values, start_row, slots)
    residuals = values - baseline
    max_horizon = max(horizons)
    # Gaps are either forward-filled or set to zero, whichever has the lower training error.
    input_variants = np.nan_to_num([forward_fill(residuals), residuals])
    input_variants = np.pad(input_variants, ((0, 0), (LAG_COUNT - 1 + max_horizon, 0), (0, 0)))
    forecasts = np.array([baseline[start_row:]] * len(horizons))
    for column, target in enumerate(residuals.T):
        train_rows = np.flatnonzero(~np.isnan(target[:start_row]))
        if len(train_rows) < 4 * LAG_COUNT:
            continue
        for horizon_index, horizon in enumerate(horizons):
            predictions = []
            train_errors = []
            for series in input_variants[:, max_horizon - horizon :, column]:
                lags = sliding_window_view(series, LAG_COUNT)[: len(values)]
                features = np.c_[lags, np.ones(len(values))]
                train = features[train_rows]
                coefficients = np.linalg.lstsq(train.T @ train, train.T @ target[train_rows])[0]
                predicted = features @ coefficients
                predictions.append(predicted[start_row:])
                train_errors.append(np.abs(predicted - target)[train_rows].sum())
            forecasts[horizon_index, :, column] += predictions[np.argmin(train_errors)]
    return forecasts


def forecast_snarimax(values, start_row, horizons, season_length):
    """Run river's SNARIMAX online on each channel. `season_length` is in intervals.

    Its default regressor diverges on some channels, so it gets standardised values and a small
    learning rate. A missing value is replaced by the model's own forecast.
    """
    max_horizon = max(horizons)
    forecasts = np.full((len(horizons), len(values) + max_horizon, values.shape[1]), np.nan)
    for column, series in enumerate(values.T):
        mean = np.nanmean(series[:start_row])
        std = np.nanstd(series[:start_row]) or 1
        regressor = linear_model.LinearRegression(optim.SGD(0.002), intercept_lr=0.002)
        model = time_series.SNARIMAX(
            p=4, d=0, q=2, m=season_length, sp=7, sq=1, regressor=regressor
        )
        for row, value in enumerate(((series - mean) / std).tolist()):
            model.learn_one(value if value == value else np.clip(model.forecast(1)[0], -5, 5))
            if row >= start_row - max_horizon:
                predicted = model.forecast(max_horizon)
                for horizon_index, horizon in enumerate(horizons):
                    forecast = mean + std * predicted[horizon - 1]
                    forecasts[horizon_index, row + horizon, column] = forecast
    return forecasts[:, start_row : len(values)]
