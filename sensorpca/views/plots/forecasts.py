"""Figures of the latest forecast, and of earlier forecasts against the observations."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sensorpca.pca.basis import get_virtual_names
from sensorpca.pca.block import Block
from sensorpca.stream.results import Filled, Forecast
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.durations import Duration
from sensorpca.views.data.area import OBSERVED, AreaView, concatenate_day_blocks
from sensorpca.views.plots import charts
from sensorpca.views.plots.charts import Card, PlotlyDict, Timeline, create_axis
from sensorpca.views.plots.time_series import create_channel_axis

_MAX_INTERVALS = 150  # at the period's end; with more, a one-hour horizon is too narrow to see
_MAX_VIRTUAL_DETECTORS = 12


class _ObservedSeries(NamedTuple):
    label: str
    times: IntArray
    values: FloatArray


class ForecastPlotter:
    """Creates the forecast cards of one area, and loads the records only once for all of them."""

    def __init__(self, area: AreaView) -> None:
        start = max(area.start, area.end - _MAX_INTERVALS * area.clock.step)
        self._area = area.with_period(start, area.end)

    def create_virtual_cards(self) -> Iterator[Card]:
        if not self._records:
            return
        area = self._area
        forecasts = concatenate_day_blocks(
            [
                Block(record.times, get_virtual_names(record.virtual.shape[-1]), record.virtual)
                for record in self._records
            ]
        )
        for name in forecasts.channels[:_MAX_VIRTUAL_DETECTORS]:
            card = self._create_card(
                name=f"{name}_forecast",
                title=name,
                forecasts=forecasts,
                column=name,
                observed=_ObservedSeries(
                    "observed", area.results.times, area.get_result_column(name)
                ),
                y_axis=create_axis("score"),
            )
            yield card._replace(width=3)

    def create_channel_cards(self, channel: str) -> Iterator[Card]:
        if self._records and channel in self._channel_forecasts.channels:
            yield self._create_card(
                name="forecast",
                title=self._area.format_channel_label(channel),
                forecasts=self._channel_forecasts,
                column=channel,
                observed=self._get_observed_series(channel),
                y_axis=create_channel_axis(self._area, channel),
            )

    @cached_property
    def _records(self) -> list[Forecast]:
        """The records with the same horizons as the last one; a new config may change them."""
        area = self._area
        records = list(area.store.history.iter_records(Forecast, area.name, area.start, area.end))
        if not records or records[-1].times[-1] < area.start:
            return []
        return [record for record in records if np.array_equal(record.ahead, records[-1].ahead)]

    @cached_property
    def _channel_forecasts(self) -> Block:
        return concatenate_day_blocks(
            [Block(record.times, record.channels, record.values) for record in self._records]
        )

    @cached_property
    def _readings(self) -> Block | None:
        """The readings of each interval, if stored. A replay stores them only with --filled."""
        area = self._area
        blocks = [
            Block(
                record.block.times,
                record.block.channels,
                np.where(record.estimated, np.nan, record.block.values),
            )
            for record in area.store.history.iter_records(Filled, area.name, area.start, area.end)
        ]
        return concatenate_day_blocks(blocks) if blocks else None

    def _get_observed_series(self, channel: str) -> _ObservedSeries:
        """Return the readings, or else the hourly means repeated for each interval."""
        if (readings := self._readings) is not None:
            return _ObservedSeries(
                "observed", readings.times, readings.select_channels((channel,))[:, 0]
            )
        area = self._area
        offsets = np.arange(0, area.hour_duration, area.clock.step)
        means = area.hourly.select_channels((channel,))[:, OBSERVED, 0]
        times = (area.hourly.times[:, None] + offsets).ravel()
        return _ObservedSeries("observed (hourly mean)", times, means.repeat(len(offsets)))

    def _create_card(
        self,
        name: str,
        title: str,
        forecasts: Block,
        column: str,
        observed: _ObservedSeries,
        y_axis: PlotlyDict,
    ) -> Card:
        """Plot past forecasts at the longest horizon, and the latest forecast at every horizon.

        `forecasts` has values of shape (issue_count, horizon_count, 3, column_count). Axis 2 holds
        the point forecast and the lower and upper bounds of the 80% prediction interval.
        """
        area = self._area
        horizons = self._records[-1].ahead
        max_horizon = int(horizons[-1])
        is_issued = forecasts.times < area.end
        issue_times = forecasts.times[is_issued]
        predictions = forecasts.select_channels((column,))[is_issued, ..., 0]
        timeline = Timeline(replace(area, end=area.end + max_horizon))

        def align_to_buckets(times: IntArray, values: FloatArray) -> FloatArray:
            is_in_period = (times >= area.start) & (times < area.end)
            extrema = timeline.buckets.compute_extrema(times[is_in_period], values[is_in_period])
            return extrema.minimum

        bucket_times = np.array(timeline.buckets.starts)
        point, lower, upper = align_to_buckets(issue_times + max_horizon, predictions[:, -1]).T
        observed_values = align_to_buckets(observed.times, observed.values)
        latest_point, latest_lower, latest_upper = predictions[-1].T
        latest_trace = charts.create_scatter(
            horizons, latest_point, "latest", "lines+markers", charts.VERMILION
        )
        target_times = (issue_times[-1] + horizons).tolist()
        latest_trace["x"] = [area.clock.to_axis_value(time) for time in target_times]
        latest_trace["error_y"] = {
            "array": charts.to_rounded_list(latest_upper - latest_point),
            "arrayminus": charts.to_rounded_list(latest_point - latest_lower),
            "thickness": 1,
            "width": 3,
        }
        point_label = f"forecast {Duration(max_horizon)} before"
        traces = [
            timeline.create_band(
                lower, upper, "80% band", charts.ORANGE, opacity=0.25, line_width=0
            ),
            timeline.create_series(bucket_times, point, point_label, charts.ORANGE),
            timeline.create_series(bucket_times, observed_values, observed.label, charts.BLUE),
            latest_trace,
        ]
        return Card(
            name,
            f"{title}: forecast",
            "Eight readings in ten should fall in the band. The latest forecast is at the right.",
            timeline.create_figure(traces, y_axis, height=280),
        )
