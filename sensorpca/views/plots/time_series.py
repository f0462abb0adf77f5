"""Time-series figures: T² and SPE with their control limits, and a channel's hourly means."""

from collections.abc import Iterator, Sequence

import numpy as np

from sensorpca.pca.block import Block
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.channels import ADDITIVE_MEASURES, split_channel
from sensorpca.util.durations import Duration
from sensorpca.views.data.area import ESTIMATE, IMPOSSIBLE, OBSERVED, AreaView
from sensorpca.views.plots import charts
from sensorpca.views.plots.charts import Card, PlotlyDict, Timeline, create_axis
from sensorpca.views.plots.overview import create_explained_card

_UNITS = {"occupancy": "%", "speed": "km/h", "flow": "vehicles/h"}
# The title and the caption, by result column.
STATISTIC_TEXTS = {
    "t2": (
        "Hotelling's T²",
        "How far traffic is from its mean along the usual patterns. Above the limit, a familiar"
        " pattern is unusually strong. About one interval in a hundred is above it anyway.",
    ),
    "spe": (
        "Residual per interval (SPE)",
        "What the virtual detectors leave out. Above the limit, the channels no longer agree as"
        " they usually do: a jam, a closure or a fault.",
    ),
}


def create_limit_cards(area: AreaView) -> Iterator[Card]:
    if area.basis is None:
        return
    timeline = Timeline(area)
    for statistic in STATISTIC_TEXTS:
        yield create_statistic_card(area, timeline, statistic)
    yield create_explained_card(area)
    coverage = area.get_result_column("coverage")
    trace = timeline.create_series(area.results.times, coverage, "coverage", charts.BLUE)
    y_axis = create_axis("of channels", tickformat=".0%", rangemode="tozero")
    yield Card(
        "coverage",
        "Coverage",
        "The share of the model's channels that were usable. The others were estimated.",
        timeline.create_figure([trace], y_axis, height=200),
    )


def create_statistic_card(
    area: AreaView, timeline: Timeline, statistic: str, highlights: Sequence[PlotlyDict] = ()
) -> Card:
    """Plot the control chart of `statistic`, which is "t2" or "spe"."""
    times = area.results.times
    label = "T²" if statistic == "t2" else "SPE"
    limits = area.get_result_column(f"{statistic}_limit")
    traces = [
        timeline.create_series(times, area.get_result_column(statistic), label, charts.BLUE),
        timeline.create_series(times, limits, "99% limit", charts.VERMILION),
    ]
    y_axis = create_axis(f"{label} (log scale)", type="log", minorloglabels="complete")
    figure = timeline.create_figure(traces, y_axis, height=280, highlights=highlights)
    title, caption = STATISTIC_TEXTS[statistic]
    return Card(statistic, title, caption, figure)


def create_channel_card(
    area: AreaView,
    channel: str,
    hourly: Block,
    max_points: int,
    highlights: Sequence[PlotlyDict] = (),
) -> Card:
    """Plot the observed and estimated hourly means of `channel`, taken from `hourly`."""
    timeline = Timeline(area, area.hour_duration, max_points)
    times = hourly.times
    values = hourly.select_channels((channel,))[..., 0]
    traces = [
        timeline.create_series(times, values[:, ESTIMATE], "estimate", charts.ORANGE, opacity=0),
        timeline.create_series(times, values[:, OBSERVED], "observed", charts.BLUE),
    ]
    if not np.isnan(values[:, IMPOSSIBLE]).all():
        traces.append(_create_impossible_trace(timeline, times, values[:, IMPOSSIBLE]))
    y_axis = create_channel_axis(area, channel)
    return Card(
        channel,
        f"{area.format_channel_label(channel)}: observed against expected",
        "Hourly means. The estimate comes from the other channels, so a lasting distance between"
        " the two is this detector's own: a fault, or a change at its site.",
        timeline.create_figure(
            traces, y_axis, height=280, highlights=highlights, channels=(channel,)
        ),
    )


def create_channel_axis(area: AreaView, channel: str) -> PlotlyDict:
    measure = split_channel(channel)[1] or "value"
    count_unit = f"vehicles per {Duration(area.clock.step)}"
    unit = count_unit if measure in ADDITIVE_MEASURES else _UNITS.get(measure)
    return create_axis(f"{measure} ({unit})" if unit else measure)


def _create_impossible_trace(timeline: Timeline, times: IntArray, values: FloatArray) -> PlotlyDict:
    """Mark the impossible reading with the largest magnitude in each bucket."""
    minima, maxima = timeline.buckets.compute_extrema(times, values)
    peaks = np.where(maxima > -minima, maxima, minima)
    bucket_indices = np.flatnonzero(~np.isnan(peaks))
    return {
        "type": "scatter",
        "mode": "markers",
        "name": "impossible",
        "marker": {"color": charts.VERMILION, "symbol": "x", "size": 6},
        "x": [timeline.buckets.axis_values[index] for index in bucket_indices],
        "y": charts.to_rounded_list(peaks[bucket_indices]),
    }
