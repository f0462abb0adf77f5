"""The figures of the overview: explained variance, and traffic's deviation from its baseline."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sensorpca.expectation.calendar import DEFAULT_WEEKEND, Calendar, get_day_bounds, get_slot
from sensorpca.monitor.channel_metadata import get_channel_metadata
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.durations import DAY
from sensorpca.views.data.area import DEVIATION, AreaView, get_raw_readings
from sensorpca.views.data.clock import TimeBuckets
from sensorpca.views.plots import charts
from sensorpca.views.plots.charts import Card, PlotlyDict, Timeline, create_axis

SATURATION_SIGMAS = 2  # the deviation at the ends of the colour scale

_BAND_LOOKBACK = 28 * DAY
_BAND_WINDOW_SIZE = 10  # earlier hours of the same calendar slot
_MIN_BAND_SAMPLES = 2
_MIN_DAILY_PERIOD = 180 * DAY  # drift takes months to become visible
_MIN_DAILY_RECORDS = 2
_MIN_FULL_DAY_COVERAGE = 0.8
_DRIFT_TOLERANCE = 0.03  # about the persistent loss of explained variance that opens an incident
_MAX_HEATMAP_ROWS = 100
_MAX_HEATMAP_COLUMNS = 1500
_BAND_CAPTION = (
    " The grey band is what they carried at the same hour on similar days. Dips are normal;"
    " staying below the band is drift."
)
_MARGIN = {"l": 84, "r": 84, "t": 28, "b": 40}  # shared by two figures, to align their time axes


def create_overview_cards(area: AreaView, map_cards: Iterable[Card]) -> Iterator[Card]:
    if area.basis:
        # Store formats 1 and 2, a fit and a newly started model have no daily records.
        yield next(create_daily_cards(area), None) or create_explained_card(area)
    yield from map_cards
    # Exclude the current hour: it has no record yet, and would be drawn as a gap.
    complete_hours = area.with_period(area.start, area.end - area.end % area.hour_duration)
    if len(complete_hours.hourly):
        yield _create_deviation_card(complete_hours)


def create_expected_band(area: AreaView, timeline: Timeline, column: str, name: str) -> PlotlyDict:
    lower, upper = compute_expected_range(area, column)
    return timeline.create_band(
        timeline.buckets.compute_extrema(area.results.times, lower).minimum,
        timeline.buckets.compute_extrema(area.results.times, upper).maximum,
        name,
        charts.GREY,
        opacity=0.4,
        line_width=0,
    )


def compute_expected_range(area: AreaView, column: str = "explained") -> FloatArray:
    """Return the range of a result column in earlier hours of each interval's calendar slot.

    The result has shape (2, interval_count): the lower and the upper bound. Both are NaN with fewer
    than _MIN_BAND_SAMPLES earlier hours.
    """
    extended = area.with_period(area.start - _BAND_LOOKBACK, area.end)
    hours = TimeBuckets(
        area.clock,
        extended.start,
        extended.end,
        step=area.hour_duration,
        max_count=extended.end - extended.start,  # never downsample
    )
    minima, maxima = hours.compute_extrema(
        extended.results.times, extended.get_result_column(column)
    )
    # Exclude drift, or the range would adapt to the change that it must reveal.
    for since, until in _list_drift_periods(extended):
        drift_hours = slice(*np.searchsorted(hours.starts, [since, until]))
        minima[drift_hours] = maxima[drift_hours] = np.nan
    weekend = area.store.database.get(f"weekend of {area.name}", DEFAULT_WEEKEND)
    calendar = Calendar(area.clock.timezone, tuple(weekend))
    slots = np.array([get_slot(start, calendar) for start in hours.starts])
    bounds = np.full((2, len(slots)), np.nan)
    for slot in np.unique(slots):
        slot_hours = np.flatnonzero(slots == slot)
        # The maxima are negated, so that the most extreme value sorts first for both bounds.
        for bound_index, (extrema, sign) in enumerate(((minima, 1), (maxima, -1))):
            previous = np.pad(
                sign * extrema[slot_hours[:-1]], (_BAND_WINDOW_SIZE, 0), constant_values=np.nan
            )
            windows = np.sort(sliding_window_view(previous, _BAND_WINDOW_SIZE))
            sample_counts = (~np.isnan(windows)).sum(axis=1)
            # With enough samples, drop the most extreme one: a single jam must not widen the range.
            bound = np.where(sample_counts > _BAND_WINDOW_SIZE / 2, windows[:, 1], windows[:, 0])
            bounds[bound_index, slot_hours] = np.where(
                sample_counts >= _MIN_BAND_SAMPLES, sign * bound, np.nan
            )
    return bounds[:, hours.get_indices(area.results.times)]


def _list_drift_periods(area: AreaView) -> list[tuple[int, int]]:
    return [
        (incident.since, incident.until)
        for incident in area.incidents.values()
        if incident.last_event.kind == "drift" and incident.since < area.end
    ]


def _create_drift_highlights(area: AreaView, timeline: Timeline) -> list[PlotlyDict]:
    return [
        timeline.create_highlight(since, until, "drift", charts.VERMILION, show_legend=index == 0)
        for index, (since, until) in enumerate(_list_drift_periods(area))
    ]


def create_daily_cards(requested: AreaView) -> Iterator[Card]:
    """Plot daily explained variance over the `requested` period, extended to _MIN_DAILY_PERIOD.

    Yields nothing with fewer than _MIN_DAILY_RECORDS complete days.
    """
    start = min(requested.start, requested.end - _MIN_DAILY_PERIOD)
    area = requested.with_period(start, requested.end)
    timezone = area.clock.timezone
    first_day_start, _ = get_day_bounds(area.start, timezone)
    records = area.store.history.load_daily(area.name, first_day_start, area.end)
    days = [day for day in records if get_day_bounds(day.start, timezone)[1] <= area.cutoff_time]
    if len(days) < _MIN_DAILY_RECORDS:
        return
    # One column for every date, so that a day without a record is drawn as a gap.
    dates = np.array([area.clock.to_datetime(day.start).date() for day in days], "datetime64[D]")
    day_indices = (dates - dates[0]).astype(int)
    table = np.full((3, day_indices[-1] + 1), np.nan)
    table[:, day_indices] = np.transpose(
        [(day.explained, day.expected, day.coverage) for day in days]
    )
    explained, expected, coverage = table
    x_values = [f"{date} 12:00" for date in dates[0] + np.arange(len(explained), dtype="m8[D]")]

    def create_daily_trace(values: FloatArray, name: str, mode: str, colour: str) -> PlotlyDict:
        trace = charts.create_scatter(values, values, name, mode, colour)
        return trace | {"x": x_values, "xhoverformat": "%a %-d %b %Y"}

    explained_trace = create_daily_trace(explained, "explained", "lines+markers", charts.BLUE)
    symbols = np.where(coverage < _MIN_FULL_DAY_COVERAGE, "circle-open", "circle").tolist()
    explained_trace["marker"] |= {"size": 5, "symbol": symbols}
    traces = [explained_trace]
    if not np.isnan(expected).all():
        lower = expected - _DRIFT_TOLERANCE
        upper = np.minimum(expected + _DRIFT_TOLERANCE, 1)
        band = charts.create_band(
            x_values, lower, upper, "usual range", charts.GREY, opacity=0.3, line_width=0
        )
        expected_trace = create_daily_trace(expected, "expected", "lines", charts.GREY)
        traces = [band | {"hoverinfo": "skip"}, expected_trace, explained_trace]
    timeline = Timeline(area, area.hour_duration, max_points=1)  # its buckets are unused
    highlights = _create_drift_highlights(area, timeline)
    if area.start < requested.start:
        highlights.append(
            timeline.create_highlight(
                requested.start, requested.end, "this period", charts.SKY_BLUE
            )
        )
    y_axis = create_axis("share of variance", tickformat=".0%", hoverformat=".1%")
    yield Card(
        "daily",
        "Explained variance by day",
        "How much of each day's traffic the virtual detectors carry, and what is expected of that"
        " kind of day. A single low day is a holiday or an event; staying below the band is drift."
        " A hollow dot is a day that lacks much of its data.",
        timeline.create_figure(
            traces, y_axis, height=260, highlights=highlights, showlegend=True, hovermode="x"
        ),
    )


def create_explained_card(area: AreaView) -> Card:
    """Plot the explained variance of each interval."""
    timeline = Timeline(area)
    times = area.results.times
    explained = area.get_result_column("explained")
    traces = [timeline.create_series(times, explained, "explained", charts.BLUE, opacity=0.1)]
    if not area.clock.has_row_numbers:
        traces.insert(0, create_expected_band(area, timeline, "explained", "expected"))
    if timeline.buckets.width >= DAY:
        # Add the mean: a day's range is wide enough to hide a persistent change.
        bucket_indices = timeline.buckets.get_indices(times)
        _, first_rows = np.unique(bucket_indices, return_index=True)
        (nonempty_means,) = compute_group_means(explained[None], bucket_indices)
        means = timeline.buckets.compute_extrema(times[first_rows], nonempty_means).minimum
        traces.append(
            timeline.create_band(
                means, means, "mean", charts.TEXT_COLOUR, opacity=0, line_width=1.2
            )
        )
    y_axis = create_axis("share of variance", tickformat=".0%", hoverformat=".1%")
    highlights = _create_drift_highlights(area, timeline)
    return Card(
        "explained",
        "Explained variance",
        "How much of each interval the virtual detectors carry."
        + ("" if area.clock.has_row_numbers else _BAND_CAPTION),
        timeline.create_figure(traces, y_axis, height=230, highlights=highlights, margin=_MARGIN),
    )


def _create_deviation_card(area: AreaView) -> Card:
    """Plot a heatmap of the deviation from the baseline, with a row per group or lone detector."""
    hourly = area.hourly
    metadata = get_channel_metadata(hourly.channels, area.register)
    memberships = zip(metadata.group_names, metadata.detector_ids, strict=True)
    row_names, row_indices = np.unique(
        [group or area.register.format_label(detector) for group, detector in memberships],
        return_inverse=True,
    )
    # Negate speed, which falls as traffic rises and would cancel the other measures.
    signs = np.where(metadata.is_speed, -1, 1).astype(np.float32)
    row_means = compute_group_means(hourly.values[:, DEVIATION] * signs, row_indices)
    timeline = Timeline(area, area.hour_duration, _MAX_HEATMAP_COLUMNS)
    buckets = timeline.buckets
    minima, maxima = buckets.compute_extrema(hourly.times, row_means)
    deviations = np.where(maxima > -minima, maxima, minima).T  # (row_count, bucket_count)
    observed = compute_group_means(get_raw_readings(hourly.values), row_indices)
    has_data = ~np.isnan(buckets.compute_extrema(hourly.times, observed).minimum.T)
    # Select the rows with the largest squared deviation. A gap counts as a saturated cell.
    squares = np.where(has_data, np.nan_to_num(deviations), SATURATION_SIGMAS) ** 2
    rows = np.sort(np.argsort(-squares.sum(axis=1), kind="stable")[:_MAX_HEATMAP_ROWS])

    # Give x as cell edges, so that each cell covers exactly its bucket.
    edges = [*buckets.axis_values, area.clock.to_axis_value(buckets.starts[-1] + buckets.width)]
    selected_names = row_names[rows].tolist()
    labels = [charts.escape_text(name) for name in selected_names]
    heatmap: PlotlyDict = {"type": "heatmap", "x": edges, "y": labels, "hoverongaps": False}
    no_baseline_trace = heatmap | {
        "z": np.where(has_data & np.isnan(deviations), 0, np.nan)[rows].tolist(),
        "colorscale": [[0, "#c9ced4"], [1, "#c9ced4"]],
        "showscale": False,
        "hoverinfo": "skip",
    }
    deviation_trace = heatmap | {
        "z": deviations[rows].round(1).tolist(),
        "colorscale": charts.DIVERGING_SCALE,
        "zmin": -SATURATION_SIGMAS,
        "zmax": SATURATION_SIGMAS,
        "colorbar": {"thickness": 10, "outlinewidth": 0, "x": 1, **create_deviation_ticks()},
        "hovertemplate": "%{y}<br>%{x}<br>%{z} σ<extra></extra>",
    }
    y_axis = create_axis(
        type="category",
        autorange="reversed",
        showgrid=False,
        tickfont={"size": 9},
        tickvals=labels,
        ticktext=charts.format_labels(selected_names, max_length=20),
    )
    figure = timeline.create_figure(
        [no_baseline_trace, deviation_trace],
        y_axis,
        height=min(max(70 + 11 * len(rows), 190), 920),  # fits a printed page
        plot_bgcolor="black",
        showlegend=False,
        margin=_MARGIN | {"t": 8},
    )
    figure["layout"]["xaxis"]["showgrid"] = False
    title = f"Deviation from normal, by {'group' if area.register.has_groups else 'detector'}"
    if len(row_names) > len(rows):
        title += f": the {len(rows)} most unusual of {len(row_names)}"
    return Card(
        "deviation",
        title,
        "Against the usual for that hour and kind of day. A row of colour is one place; a column"
        " is the whole area. Black is no data; grey is data with no normal learned yet.",
        figure,
    )


def create_deviation_ticks() -> PlotlyDict:
    limit = SATURATION_SIGMAS
    labels = [f"−{limit} σ<br>quieter", "normal", f"+{limit} σ<br>busier"]
    return {"tickvals": [-limit, 0, limit], "ticktext": labels}


def compute_group_means(values: FloatArray, group_indices: IntArray) -> FloatArray:
    """Average the columns of each group, ignoring NaN.

    Maps shape (row_count, column_count) to (row_count, group_count), with one column for each
    distinct value of `group_indices`, in ascending order.
    """
    order = np.argsort(group_indices, kind="stable")
    group_starts = np.flatnonzero(np.diff(group_indices[order], prepend=-1))
    values = values[:, order]
    has_value = ~np.isnan(values)
    counts = np.add.reduceat(has_value, group_starts, axis=1, dtype=np.float32)
    sums = np.add.reduceat(np.where(has_value, values, 0), group_starts, axis=1)
    means: FloatArray = sums / np.where(counts, counts, np.nan)
    return means
