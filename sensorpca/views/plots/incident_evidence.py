"""The figures of an incident's page."""

from collections.abc import Iterator

import numpy as np

from sensorpca.pca.block import Block, Channels
from sensorpca.pca.scoring.scores import Scores
from sensorpca.util.arrays import FloatArray
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import DAY, HOUR
from sensorpca.views.data.area import DEVIATION, ESTIMATE, OBSERVED, AreaView, get_raw_readings
from sensorpca.views.data.incidents import IncidentView
from sensorpca.views.plots import charts
from sensorpca.views.plots.charts import Card, PlotlyDict, Timeline, create_axis
from sensorpca.views.plots.overview import create_daily_cards
from sensorpca.views.plots.time_series import (
    STATISTIC_TEXTS,
    create_channel_card,
    create_statistic_card,
)

_PADDING_BEFORE = 2 * DAY
_PADDING_AFTER = 12 * HOUR
_ONSET_DURATION = 3 * DAY
_MAX_CHANNEL_CARDS = 2
_MAX_BARS = 12
_MAX_POINTS = 400  # per series, since a report holds the pages of thousands of incidents


def create_incident_cards(base_view: AreaView, incident: IncidentView) -> Iterator[Card]:
    """Plot the incident's whole duration with padding, whatever the period of `base_view`."""
    event = incident.last_event
    since = incident.since
    area = base_view.with_period(since - _PADDING_BEFORE, incident.until + _PADDING_AFTER)
    if area.start >= area.end or event.kind == "model":
        return
    channels = event.channels[:_MAX_CHANNEL_CARDS]
    for channel in channels:
        card = _create_highlighted_channel_card(area, channel, incident)
        yield card._replace(width=6 // len(channels))
    is_downsampled = area.end - area.start > _MAX_POINTS * area.hour_duration
    if channels and is_downsampled and since >= area.start:
        onset_view = area.with_period(area.start, since + _ONSET_DURATION)
        card = _create_highlighted_channel_card(onset_view, channels[0], incident)
        title = f"{area.format_channel_label(channels[0])}: how it began"
        yield card._replace(name="onset", title=title)
    if event.kind == "drift":
        yield from create_daily_cards(area)
    if event.kind == "feed":
        yield _create_reporting_card(area, incident)
        return
    if event.kind == "drift" or event.cause in STATISTIC_TEXTS:
        timeline = Timeline(area, max_points=_MAX_POINTS)
        statistic = event.cause if event.cause in STATISTIC_TEXTS else "spe"
        highlights = [_create_incident_highlight(timeline, incident)]
        card = create_statistic_card(area, timeline, statistic, highlights)
        yield card._replace(width=3) if event.kind == "drift" else card
    if event.kind == "drift":
        detection_view = area.with_period(since, incident.events[0].time)
        yield from _create_contribution_cards(detection_view, event.channels)
    elif event.channels:
        yield from _create_neighbour_cards(area.with_period(since, incident.until), incident)


def _create_incident_highlight(timeline: Timeline, incident: IncidentView) -> PlotlyDict:
    return timeline.create_highlight(incident.since, incident.until, "incident", charts.VERMILION)


def _create_highlighted_channel_card(area: AreaView, channel: str, incident: IncidentView) -> Card:
    timeline = Timeline(area, area.hour_duration, _MAX_POINTS)
    highlights = [_create_incident_highlight(timeline, incident)]
    return create_channel_card(area, channel, area.load_hourly((channel,)), _MAX_POINTS, highlights)


def _create_reporting_card(area: AreaView, incident: IncidentView) -> Card:
    """Plot how many of the incident's channels, or of all channels, had a reading in each hour."""
    channels = incident.last_event.channels
    hourly = area.load_hourly(channels) if channels else area.hourly
    step = area.hour_duration
    timeline = Timeline(area, step, _MAX_POINTS)
    # An hour without readings has no record, so place the counts on a complete grid.
    times = np.arange(area.start - area.start % step, area.end - step + 1, step)
    recorded_counts = (~np.isnan(get_raw_readings(hourly.values))).sum(axis=1)
    counts = np.zeros(len(times))
    counts[np.isin(times, hourly.times)] = recorded_counts[np.isin(hourly.times, times)]
    figure = timeline.create_figure(
        [timeline.create_series(times, counts, "reporting", charts.BLUE)],
        create_axis("channels", rangemode="tozero"),
        height=260,
        highlights=[_create_incident_highlight(timeline, incident)],
        channels=channels,
    )
    return Card("reporting", "Channels reporting", "Of those concerned, by the hour.", figure)


def _create_neighbour_cards(area: AreaView, incident: IncidentView) -> Iterator[Card]:
    """Compare the mean deviation of the incident's channels with that of their neighbours.

    SPE contributions would mislead: a dead low-volume lane contributes less than a busy lane's
    noise. Yields nothing if the incident's channels have no data.
    """
    event = incident.last_event
    affected = event.channels[: _MAX_BARS // 2]
    neighbours = _rank_neighbours(area, event.channels)[: _MAX_BARS // 2]
    hourly = area.load_hourly((*affected, *neighbours))
    if not len(hourly):
        return
    if event.kind == "traffic":
        deviations = _compute_column_means(hourly.values[:, DEVIATION])
        unit = "from the usual for the hour (σ)"
        explanation = "A jam or an event also shows in the neighbours that it reached."
    else:
        deviations = _compute_percentage_errors(hourly, is_signed=event.cause != "erratic")
        unit = "from the estimate (%)"
        explanation = (
            "If the neighbours' bars are short, the trouble is this detector's own. If they make"
            " up for it, traffic may have changed lanes."
        )
    columns = np.flatnonzero(np.isfinite(deviations))
    is_affected = columns < len(affected)
    if not is_affected.any():
        return
    order = np.lexsort((-np.abs(deviations[columns]), ~is_affected))
    figure = charts.create_bar_chart(
        area,
        channels=[hourly.channels[column] for column in columns[order]],
        series={"distance": deviations[columns[order]]},
        x_title=f"mean distance {unit}",
    )
    colours = np.where(is_affected[order], charts.VERMILION, charts.GREY)
    figure["data"][0]["marker"]["color"] = colours.tolist()
    yield Card(
        "contributions",
        "Beside its neighbours, while it lasted",
        f"The incident's channels are on top, in colour. {explanation}",
        figure,
    )


def _rank_neighbours(area: AreaView, affected: Channels) -> list[str]:
    """Rank the unaffected channels that have the measure of `affected[0]`.

    Its group comes first. Ties go by the cosine similarity of the variance-weighted loadings.
    """
    basis = area.store.history.find_basis_at(area.name, area.start) or area.basis
    if basis is None:
        return []
    reference = affected[0]
    candidates = set(basis.channels).difference(affected)
    directions = basis.loadings * np.sqrt(np.abs(basis.eigenvalues @ basis.rotation**2))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-300
    reference_direction = (
        directions[basis.channels.index(reference)] if reference in basis.channels else 0
    )
    cosines = (directions * reference_direction).sum(axis=1).tolist()
    similarities = dict(zip(basis.channels, cosines, strict=True))
    measure = split_channel(reference)[1]
    group = area.get_group(reference)
    return sorted(
        (channel for channel in candidates if split_channel(channel)[1] == measure),
        key=lambda channel: (area.get_group(channel) != group, -similarities[channel], channel),
    )


def _compute_percentage_errors(hourly: Block, is_signed: bool) -> FloatArray:
    """Return each channel's mean error, or mean absolute error, in % of its mean estimate."""
    estimates = hourly.values[:, ESTIMATE]
    errors = get_raw_readings(hourly.values) - estimates
    scales = _compute_column_means(np.where(np.isnan(errors), np.nan, np.abs(estimates)))
    mean_errors = _compute_column_means(errors if is_signed else np.abs(errors))
    return 100 * mean_errors / np.where(scales > 0, scales, np.nan)


def _compute_column_means(values: FloatArray) -> FloatArray:
    """Like `np.nanmean` over axis 0, but without a warning for an all-NaN column."""
    counts = (~np.isnan(values)).sum(axis=0)
    means: FloatArray = np.nansum(values, axis=0) / np.where(counts, counts, np.nan)
    return means


def _create_contribution_cards(area: AreaView, channels: Channels) -> Iterator[Card]:
    """Plot contributions to T² and SPE in the hour with the largest error in `channels`."""
    basis = area.store.history.find_basis_at(area.name, area.end - 1)
    hourly = area.hourly
    if basis is None or not len(hourly):
        return
    selected = hourly.select_channels(channels)
    total_errors = np.nansum(np.abs(selected[:, OBSERVED] - selected[:, ESTIMATE]), axis=1)
    if not total_errors.any():
        return
    peak_index = int(total_errors.argmax())
    peak = hourly[peak_index : peak_index + 1].select_channels(basis.channels)[0].astype(float)
    is_observed = ~np.isnan(peak[OBSERVED])
    estimate = np.where(
        np.isnan(peak[ESTIMATE]), basis.transform.inverse(basis.mean), peak[ESTIMATE]
    )
    row = np.where(is_observed, peak[OBSERVED], estimate)
    t2, spe = 100 * Scores.from_rows(basis, row[None], is_observed[None]).compute_contributions(
        0, basis
    )
    yield Card(
        "contributions",
        f"Contributions in the hour from {area.clock.format_time(int(hourly.times[peak_index]))}",
        "Each channel's share of all that was unusual in the area, whatever the cause.",
        charts.create_ranked_bar_chart(
            area, basis.channels, {"to SPE": spe, "to T²": t2}, "share (%)", _MAX_BARS
        ),
        width=3,
    )
