"""The standard PCA diagnostic plots of the current basis."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from sensorpca.pca.basis import Basis
from sensorpca.pca.covariance.spectrum import compute_channel_stds, decompose
from sensorpca.pca.selection import compute_rule_counts
from sensorpca.store.checkpoint import load_reducers
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.channels import get_measures
from sensorpca.views.data.area import AreaView
from sensorpca.views.plots import charts
from sensorpca.views.plots.charts import (
    Card,
    PlotlyDict,
    create_axis,
    create_figure,
    create_scatter,
)

_MAX_MATRIX_CHANNELS = 600
_MAX_SAMPLED_POINTS = 1500
_MAX_OUTLIERS = 100
_MAX_LABELS = 8
_MIN_SCREE_PERCENT = 1e-3  # of the variance; a long tail would compress the logarithmic axis


class _ModelDiagnostics(NamedTuple):
    """The spectrum and the correlation matrix, which a basis does not store."""

    eigenvalues: FloatArray
    total_variance: float
    component_counts: dict[str, int]  # by selection rule
    channels: list[str]  # of the correlation matrix
    correlation: FloatArray
    is_exact: bool  # computed from the moments, not approximated from the basis


def create_model_cards(area: AreaView) -> Iterator[Card]:
    if (basis := area.basis) is None:
        return
    diagnostics = area.store.cache.get_or_load(
        key=area.name,
        version=(basis.number, area.as_of is None, area.store.database.get("checkpoint_crc")),
        load=partial(_compute_diagnostics, area, basis),
    )
    yield _create_scree_card(diagnostics, basis.components)
    yield _create_residual_scree_card(diagnostics, basis.components)
    if basis.components > 1:
        yield _create_loadings_card(area, basis)
        yield _create_correlation_circle_card(basis)
        yield from _create_score_cards(area, basis)
    yield _create_channel_residual_card(area, basis)
    yield _create_correlation_matrix_card(diagnostics)


def compute_communalities(basis: Basis) -> FloatArray:
    """Return the share of each channel's variance that the components explain."""
    communalities: FloatArray = (_compute_component_correlations(basis) ** 2).sum(axis=1)
    return communalities


def _compute_component_correlations(basis: Basis) -> FloatArray:
    """Correlate channels with principal components: shape (channel_count, component_count)."""
    signs = np.copysign(1, basis.rotation.diagonal())  # match the virtual detectors' orientation
    scaled_loadings = basis.loadings @ basis.rotation.T * (signs * np.sqrt(basis.eigenvalues))
    variances = (scaled_loadings**2).sum(axis=1) + basis.residual_variance
    correlations: FloatArray = scaled_loadings / np.sqrt(variances + 1e-300)[:, None]
    return correlations


def _compute_diagnostics(area: AreaView, basis: Basis) -> _ModelDiagnostics:
    """Decompose the checkpoint's moments. Without them, or in a historical view, use `basis`."""
    reducer = load_reducers(area.store.database).get(area.name)
    if reducer and area.as_of is None and (moments := reducer.model.moments):
        settings = reducer.model.settings
        channels = reducer.model.channels
        stds = compute_channel_stds(moments, channels, settings.effective_scale_floor)
        spectrum = decompose(moments, settings.matrix, stds)
        eigenvalues = spectrum.eigenvalues
        total_variance = spectrum.total_variance
        component_counts = compute_rule_counts(spectrum, settings.channel_share)
        columns = _select_matrix_columns(channels)
        scatter = moments.select(columns).scatter
        norms = np.sqrt(scatter.diagonal()) + 1e-150
        correlation = scatter / norms / norms[:, None]
        is_exact = True
    else:
        channels = basis.channels
        eigenvalues = basis.eigenvalues
        total_variance = float(eigenvalues.sum() + basis.residual_variance.sum())
        component_counts = area.summary.get("rules", {})
        columns = _select_matrix_columns(channels)
        component_correlations = _compute_component_correlations(basis)[columns]
        correlation = component_correlations @ component_correlations.T
        np.fill_diagonal(correlation, 1)
        is_exact = False
    return _ModelDiagnostics(
        eigenvalues=eigenvalues,
        total_variance=total_variance or 1,
        component_counts=component_counts,
        channels=[channels[column] for column in columns],
        correlation=correlation,
        is_exact=is_exact,
    )


def _select_matrix_columns(channels: tuple[str, ...]) -> IntArray:
    """Return an even sample of the channels' indices, sorted by measure and then by name."""
    order = np.lexsort((np.array(channels), get_measures(channels)))
    return order[_sample_indices(len(channels), _MAX_MATRIX_CHANNELS)]


def _sample_indices(length: int, max_count: int) -> IntArray:
    """Return at most `max_count` evenly spaced indices in range(length)."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(np.int64)


def _create_component_axis(component_count: int) -> PlotlyDict:
    if component_count > 40:
        return create_axis(
            "component (log scale)", type="log", dtick="D2", minorloglabels="complete"
        )
    return create_axis("component", dtick=1 + component_count // 15)


def _create_cutoff_line(component_count: int, name: str, colour: str, dash: str) -> PlotlyDict:
    return {
        "type": "line",
        "x0": component_count,
        "x1": component_count,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": colour, "dash": dash, "width": 1.5},
        "name": f"{name}: {component_count}",
        "showlegend": True,
    }


def _create_scree_card(diagnostics: _ModelDiagnostics, retained_count: int) -> Card:
    shares = 100 * diagnostics.eigenvalues / diagnostics.total_variance
    shares = shares[shares > _MIN_SCREE_PERCENT]
    ranks = np.arange(1, len(shares) + 1)
    trace = create_scatter(ranks, shares, "share", "lines+markers", charts.BLUE, showlegend=False)
    colours = (charts.ORANGE, charts.GREEN, charts.PURPLE, charts.VERMILION)
    cutoffs = [_create_cutoff_line(retained_count, "kept", charts.TEXT_COLOUR, "solid")]
    for index, (rule, component_count) in enumerate(diagnostics.component_counts.items()):
        name = f"{float(rule):.0%}" if rule[0].isdigit() else rule
        dash = ("dot", "dash")[index // 4 % 2]
        cutoffs.append(_create_cutoff_line(component_count, name, colours[index % 4], dash))
    figure = create_figure(
        [trace],
        _create_component_axis(len(shares)),
        create_axis("% of variance (log scale)", type="log", minorloglabels="complete"),
        shapes=cutoffs,
        showlegend=True,
        legend={"title": {"text": "components"}},
    )
    return Card(
        "scree",
        "Scree" if diagnostics.is_exact else "Scree of the kept components",
        "Each component's share of the variance in the rows that the model has learned, and where"
        " each rule would cut. Components beyond the elbow are mostly noise.",
        figure,
        width=3,
    )


def _create_residual_scree_card(diagnostics: _ModelDiagnostics, retained_count: int) -> Card:
    explained = np.cumsum([0, *diagnostics.eigenvalues]) / diagnostics.total_variance
    residuals = 100 * np.maximum(1 - explained, 0)[: max(3 * retained_count, 20) + 1]
    counts = np.arange(len(residuals))
    figure = create_figure(
        [create_scatter(counts, residuals, "left", "lines+markers", charts.BLUE, showlegend=False)],
        create_axis("components kept", **({"dtick": 1} if len(residuals) < 12 else {})),
        create_axis("variance left (%)", rangemode="tozero"),
        shapes=[_create_cutoff_line(retained_count, "kept", charts.TEXT_COLOUR, "solid")],
        showlegend=True,
    )
    return Card(
        "residual_scree",
        "Residual scree",
        "What 0, 1, 2, … components leave of the rows that the model has learned; of new rows they"
        " leave more. Where it flattens, one more virtual detector buys little.",
        figure,
        width=3,
    )


def _create_loadings_card(area: AreaView, basis: Basis) -> Card:
    series = {"vd1": basis.loadings[:, 0], "vd2": basis.loadings[:, 1]}
    return Card(
        "loadings",
        "Loadings",
        "The channels that weigh most in the first two virtual detectors. Those with the same"
        " sign move together.",
        charts.create_ranked_bar_chart(area, basis.channels, series, "loading", max_bars=20),
        width=3,
    )


def _create_channel_residual_card(area: AreaView, basis: Basis) -> Card:
    series = {"left": 100 * (1 - compute_communalities(basis))}
    return Card(
        "residuals",
        "Residual per channel",
        "The channels that the virtual detectors explain least. They are noisy, faulty, or see"
        " traffic that no other channel sees.",
        charts.create_ranked_bar_chart(
            area, basis.channels, series, "unexplained (%)", max_bars=22
        ),
        width=3,
    )


def _create_correlation_circle_card(basis: Basis) -> Card:
    indices = _sample_indices(len(basis.channels), _MAX_SAMPLED_POINTS)
    x, y = _compute_component_correlations(basis)[indices, :2].T
    names = [charts.escape_text(basis.channels[index]) for index in indices]
    has_labels = len(names) <= _MAX_LABELS
    mode = "markers+text" if has_labels else "markers"
    colour = charts.to_rgba(charts.BLUE, 0.6)
    trace = create_scatter(x, y, "", mode, colour, text=names, hoverinfo="text+x+y")
    if has_labels:
        trace |= _align_labels(-x, y)
    figure = create_figure(
        [trace],
        create_axis("correlation with component 1", constrain="domain"),
        create_axis("correlation with component 2", scaleanchor="x"),
        height=420,
        shapes=[{"type": "circle", "x0": -1, "y0": -1, "x1": 1, "y1": 1, "line": {"width": 1}}],
    )
    return Card(
        "circle",
        "Correlation circle",
        "A dot is a channel. Near the circle, two components explain it well; dots that lie"
        " together move together, and opposite ones move against each other.",
        figure,
        width=3,
    )


def _create_score_cards(area: AreaView, basis: Basis) -> Iterator[Card]:
    """Yield the score plot and the biplot of vd1 and vd2, for an even sample plus the outliers."""
    scores = area.results.select_channels(("vd1", "vd2")).astype(float)
    scored_rows = np.flatnonzero(~np.isnan(scores).any(axis=1))
    if not len(scored_rows):
        return
    standardised = scores[scored_rows] / (scores[scored_rows].std(axis=0) + 1e-150)
    outliers = np.argsort(-(standardised**2).sum(axis=1))[:_MAX_OUTLIERS]
    rows = scored_rows[np.union1d(_sample_indices(len(scored_rows), _MAX_SAMPLED_POINTS), outliers)]
    x, y = scores[rows].T
    times = area.results.times[rows].tolist()
    clock = area.clock
    score_trace = create_scatter(x, y, "intervals", "markers", charts.to_rgba(charts.GREY, 0.4))
    score_trace |= {"text": list(map(clock.format_time, times)), "hoverinfo": "text+x+y"}
    if clock.has_row_numbers:
        colour_title = "row"
        colour_values = times
    else:
        colour_title = "hour"
        colour_values = [clock.to_datetime(time).hour for time in times]
    marker = {
        "color": colour_values,
        "colorscale": "Viridis",
        "colorbar": {"title": {"text": colour_title}, "thickness": 10},
        "size": 5,
    }
    x_axis = create_axis("vd1 (score)")
    y_axis = create_axis("vd2 (score)")
    yield Card(
        "scores",
        "Scores",
        "A dot is an interval. Ordinary days trace the same loop; a dot far from it was an"
        " unusual time.",
        create_figure([score_trace | {"marker": marker}], x_axis, y_axis, height=420),
        width=3,
    )
    traces = [score_trace, *_create_loading_vector_traces(basis, np.abs(scores[rows]).max())]
    margin = {"l": 90, "r": 90, "t": 28, "b": 40}
    yield Card(
        "biplot",
        "Biplot",
        "The scores, with the strongest channel in each direction. Intervals that lie along a"
        " channel's line had high values in it.",
        create_figure(traces, x_axis, y_axis, height=420, showlegend=False, margin=margin),
        width=3,
    )


def _create_loading_vector_traces(basis: Basis, max_score: float) -> list[PlotlyDict]:
    """Create the biplot's vectors and their labels, scaled to 90% of `max_score`."""
    loadings = basis.loadings[:, :2]
    indices = _select_biplot_channels(loadings)
    endpoints = loadings[indices] * 0.9 * max_score / (np.abs(loadings).max() + 1e-150)
    # Each vector is three points: the origin, its endpoint, and NaN to break the line.
    line_x, line_y = (
        np.stack([0 * endpoints, endpoints, np.nan * endpoints], axis=1).reshape(-1, 2).T
    )
    x, y = endpoints.T
    labels = charts.format_labels([basis.channels[index] for index in indices])
    label_trace = create_scatter(
        x, y, "channels", "markers+text", charts.VERMILION, text=labels, hoverinfo="text"
    )
    return [
        create_scatter(line_x, line_y, "", "lines", charts.VERMILION, hoverinfo="skip"),
        label_trace | _align_labels(x, y),
    ]


def _select_biplot_channels(loadings: FloatArray) -> list[int]:
    """Return the index of the longest vector in each angular sector, so that labels do not overlap.

    `loadings` has shape (channel_count, 2).
    """
    if len(loadings) <= _MAX_LABELS:
        return list(range(len(loadings)))
    sectors = (np.arctan2(*loadings.T) / (2 * np.pi) * _MAX_LABELS).round() % _MAX_LABELS
    by_length = np.argsort(np.hypot(*loadings.T))
    return list(dict(zip(sectors[by_length].tolist(), by_length.tolist(), strict=True)).values())


def _align_labels(x: FloatArray, y: FloatArray) -> PlotlyDict:
    """Put labels to the right where `x` > 0, alternately below and above in order of `y`."""
    positions = [
        f"{('bottom', 'top')[y_rank % 2]} {'right' if x_value > 0 else 'left'}"
        for x_value, y_rank in zip(x, np.argsort(np.argsort(y)), strict=True)
    ]
    return {"textposition": positions, "textfont": {"size": 11}, "cliponaxis": False}


def _create_correlation_matrix_card(diagnostics: _ModelDiagnostics) -> Card:
    names = list(map(charts.escape_text, diagnostics.channels))
    heatmap = {
        "type": "heatmap",
        "x": names,
        "y": names,
        "z": charts.to_rounded_list(diagnostics.correlation.round(2)),
        "zmin": -1,
        "zmax": 1,
        "colorscale": charts.DIVERGING_SCALE,
        "colorbar": {"thickness": 10, "outlinewidth": 0},
        "hovertemplate": "%{y}<br>%{x}<br>%{z}<extra></extra>",
    }
    tick_indices = _sample_indices(len(names), max_count=20).tolist()
    tick_names = [diagnostics.channels[index] for index in tick_indices]
    ticks = {"tickvals": tick_indices, "ticktext": charts.format_labels(tick_names, max_length=22)}
    has_labels = len(names) <= _MAX_LABELS
    x_axis = create_axis(type="category", ticks="", showticklabels=has_labels, **ticks)
    y_axis = create_axis(type="category", autorange="reversed", **ticks)
    title_suffix = "" if diagnostics.is_exact else ", as the virtual detectors imply it"
    return Card(
        "correlation",
        f"Correlation matrix{title_suffix}",
        "Channels by measure and name. Blocks are channels that move together; a pale"
        " stripe is a channel that follows no other.",
        create_figure([heatmap], x_axis, y_axis, height=454),
        width=3,
    )
