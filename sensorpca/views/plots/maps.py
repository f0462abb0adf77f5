"""The map of the detectors. It has no background tiles, so it needs no network access."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sensorpca.analysis.detector_health.repairs import DetectorState
from sensorpca.pca.basis import get_virtual_names
from sensorpca.pca.block import Channels, reindex_columns
from sensorpca.util.arrays import FloatArray
from sensorpca.util.channels import get_measures, split_channel
from sensorpca.util.register import KM_PER_DEGREE
from sensorpca.views.data.area import DEVIATION, AreaView
from sensorpca.views.plots import charts
from sensorpca.views.plots.charts import Card, PlotlyDict, create_axis
from sensorpca.views.plots.overview import (
    SATURATION_SIGMAS,
    compute_group_means,
    create_deviation_ticks,
)

_MAX_HOVER_DETECTORS = 6  # listed in the hover text of one location


class _MarkerStyle(NamedTuple):
    colour: str
    symbol: str  # so that colour is never the only encoding of a state
    size: int


# In order of decreasing severity.
_MARKER_STYLES: dict[DetectorState, _MarkerStyle] = {
    "silent": _MarkerStyle("#000000", "x", 12),
    "faulty": _MarkerStyle(charts.VERMILION, "square", 11),
    "changed": _MarkerStyle(charts.PURPLE, "diamond", 11),
    "suspect": _MarkerStyle(charts.ORANGE, "triangle-up", 11),
    "planned": _MarkerStyle(charts.SKY_BLUE, "square-open", 10),
    "ok": _MarkerStyle(charts.to_rgba(charts.GREEN, 0.6), "circle", 7),
}


def create_map_cards(area: AreaView, build_channel_url: Callable[[str], str]) -> Iterator[Card]:
    """Yield the map, or nothing if no detector has a location in the register."""
    first_channels = {split_channel(name)[0]: name for name in sorted(area.channels)[::-1]}
    states = _get_detector_states(area, set(first_channels))
    state_order = list(_MARKER_STYLES)
    # Detectors at one location share a marker, which shows the most severe of their states.
    detectors_by_location: dict[tuple[float, float], list[str]] = {}
    for detector in sorted(states, key=lambda name: (state_order.index(states[name]), name)):
        if location := area.register.get_location(detector):
            detectors_by_location.setdefault(location, []).append(detector)
    if not detectors_by_location:
        return
    # Reversed, so that the most severe markers are drawn on top.
    locations = list(reversed(detectors_by_location))
    marker_detectors = [detectors_by_location[location] for location in locations]
    marker_indices = {name: index for index, names in enumerate(marker_detectors) for name in names}
    primary_detectors = [names[0] for names in marker_detectors]
    east, north = _project_to_kilometres(np.array(locations))
    trace = charts.create_scatter(east, north, "", "markers", charts.GREY) | {
        "text": [_format_hover_text(area, names, states) for names in marker_detectors],
        "customdata": [build_channel_url(first_channels[name]) for name in primary_detectors],
        "hovertemplate": "%{text}<extra></extra>",
        "showlegend": False,
    }
    traces = [trace]
    if area.store.is_monitored:
        styles = (_MARKER_STYLES[states[name]] for name in primary_detectors)
        colours, symbols, sizes = zip(*styles, strict=True)
        trace["marker"] = {
            "color": colours,
            "symbol": symbols,
            "size": sizes,
            "opacity": 1,
            "line": {"width": 0},
        }
        traces += [
            _create_legend_entry(state, sum(states[name] == state for name in marker_indices))
            for state in state_order
            if state in states.values()
        ]
    title = "Map"
    if unlocated_count := len(states) - len(marker_indices):
        title += f", without {unlocated_count:,} of {len(states):,} that have no place"
    x_axis = create_axis("km east", zeroline=False)
    y_axis = create_axis("km north", scaleanchor="x", zeroline=False)
    yield Card(
        "map",
        title,
        "Each detector's state, its deviation from normal in the last hour, or its weight in a"
        " virtual detector. Places of one colour move together; lower speed counts as busier."
        " Choose a dot for its readings.",
        charts.create_figure(traces, x_axis, y_axis, height=440, showlegend=True),
        layers=dict(_create_layers(area, marker_indices)),
    )


def _get_detector_states(area: AreaView, detectors: set[str]) -> dict[str, DetectorState]:
    states = {health.detector: health.state for health in area.detector_health}
    return {
        name: "silent" if area.silence_duration else states.get(name, "ok") for name in detectors
    }


def _project_to_kilometres(locations: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Convert rows of (latitude, longitude) to kilometres east and north of their median.

    The projection is equirectangular, which is accurate enough for a region.
    """
    latitude, longitude = locations.T
    east = (longitude - longitude[0] + 180) % 360 - 180  # wraps at the antimeridian
    east = (east - np.median(east)) * np.cos(np.radians(np.median(latitude)))
    return KM_PER_DEGREE * east, KM_PER_DEGREE * (latitude - np.median(latitude))


def _format_hover_text(
    area: AreaView, detectors: list[str], states: dict[str, DetectorState]
) -> str:
    lines = [
        charts.escape_text(area.register.format_label(name))
        + (f": {states[name]}" if area.store.is_monitored else "")
        for name in detectors[:_MAX_HOVER_DETECTORS]
    ]
    if omitted_count := len(detectors) - len(lines):
        lines.append(f"and {omitted_count} more")
    return "<br>".join(lines)


def _create_legend_entry(state: DetectorState, detector_count: int) -> PlotlyDict:
    """Create a trace without points, which appears only in the legend."""
    style = _MARKER_STYLES[state]
    return {
        "type": "scatter",
        "mode": "markers",
        "x": [None],
        "y": [None],
        "name": f"{state}: {detector_count:,}",
        "marker": {"color": style.colour, "symbol": style.symbol, "size": style.size},
    }


def _create_layers(
    area: AreaView, marker_indices: dict[str, int]
) -> Iterator[tuple[str, PlotlyDict]]:
    """Yield (name, layer) for the last hour's deviation and each virtual detector's loadings."""
    if len(hourly := area.hourly):
        is_recent = (
            not area.silence_duration and hourly.times[-1] > area.end - 2 * area.hour_duration
        )
        last_hour = hourly.values[-1:, DEVIATION] * (1 if is_recent else np.nan)
        (deviations,) = _compute_marker_means(last_hour, hourly.channels, marker_indices)
        colour_bar = create_deviation_ticks()
        yield "deviation", _create_colour_layer(deviations, SATURATION_SIGMAS, " σ", colour_bar)
    if basis := area.basis:
        marker_loadings = _compute_marker_means(basis.loadings.T, basis.channels, marker_indices)
        for name, loadings in zip(
            get_virtual_names(basis.components), marker_loadings, strict=True
        ):
            limit = float(np.nanmax(np.abs(loadings), initial=1e-9))
            colour_bar = {
                "tickvals": [-limit, 0, limit],
                "ticktext": ["quieter", "0", "busier"],
                "title": {"text": f"when {name}<br>is high"},
            }
            yield name, _create_colour_layer(loadings, limit, "", colour_bar)


def _compute_marker_means(
    values: FloatArray, channels: Channels, marker_indices: dict[str, int]
) -> FloatArray:
    """Average shape (row_count, channel_count) to (row_count, marker_count).

    Speed channels are negated, so that a higher value always means more traffic.
    """
    located = tuple(name for name in channels if split_channel(name)[0] in marker_indices)
    means = np.full((len(values), max(marker_indices.values()) + 1), np.nan)
    if located:
        indices = np.array([marker_indices[split_channel(name)[0]] for name in located])
        signs = np.where(get_measures(located) == "speed", -1, 1)
        signed_values = reindex_columns(values, channels, located) * signs
        means[:, np.unique(indices)] = compute_group_means(signed_values, indices)
    return means


def _create_colour_layer(
    values: FloatArray, limit: float, unit: str, colour_bar: PlotlyDict
) -> PlotlyDict:
    """Encode one value per marker as colour and size, both saturating at ±`limit`."""
    has_value = ~np.isnan(values)
    marker = {
        "color": charts.to_rounded_list(np.nan_to_num(values)),
        "colorscale": charts.DIVERGING_SCALE,
        "cmin": -limit,
        "cmax": limit,
        "colorbar": {"thickness": 10, "outlinewidth": 0} | colour_bar,
        "symbol": np.where(has_value, "circle", "x-thin").tolist(),
        "size": (7 + 7 * np.fmin(np.nan_to_num(np.abs(values)) / limit, 1)).round().tolist(),
        "opacity": 1,
        "line": {"width": np.where(has_value, 0.5, 1.5).tolist(), "color": charts.GREY},
    }
    return {
        "marker": marker,
        "hovertext": [
            "not known" if math.isnan(value) else f"{value:.2g}{unit}" for value in values.tolist()
        ],
        "hovertemplate": "%{text}<br>%{hovertext}<extra></extra>",
    }
