"""The figures of each virtual detector: its scores against their expected range, and loadings."""

from collections.abc import Iterator

import numpy as np

from sensorpca.pca.basis import Basis, get_virtual_names
from sensorpca.stream.descriptions import describe_components
from sensorpca.util.channels import get_measures
from sensorpca.views.data.area import AreaView
from sensorpca.views.plots import charts
from sensorpca.views.plots.charts import Card, PlotlyDict, Timeline, create_axis
from sensorpca.views.plots.overview import create_expected_band

_MAX_BARS = 10
_HISTOGRAM_BIN_COUNT = 30
# If over 2 × _MAX_BARS loadings exceed this share of the largest, a ranking is uninformative.
_UNIFORM_LOADING_RATIO = 0.9
_COLOURS = (charts.BLUE, charts.ORANGE, charts.GREEN, charts.PURPLE)
_BAND_CAPTION = " The grey band is its usual range at that hour on similar days."


def create_virtual_detector_cards(area: AreaView, components: slice) -> Iterator[Card]:
    if (basis := area.basis) is None:
        return
    timeline = Timeline(area)
    names = get_virtual_names(basis.components)
    # A fit has no calendar profile, so its descriptions are derived from the loadings alone.
    descriptions = basis.descriptions or describe_components(basis, area.register)
    shares = basis.variances / (basis.variances.sum() + 1e-300)
    for index in range(basis.components)[components]:
        name = names[index]
        scores = area.get_result_column(name)
        traces = [timeline.create_series(area.results.times, scores, name, charts.BLUE)]
        caption = f"It has {shares[index]:.0%} of what the virtual detectors carry."
        caption += " Zero is average traffic."
        if not area.clock.has_row_numbers:
            traces.append(create_expected_band(area, timeline, name, "usual") | {"zorder": -1})
            caption += _BAND_CAPTION
        figure = timeline.create_figure(traces, create_axis("score"), height=250)
        yield Card(name, f"{name}: {descriptions[index]}", caption, figure, width=4)
        yield _create_loadings_card(area, basis, index, name)


def _create_loadings_card(area: AreaView, basis: Basis, component_index: int, name: str) -> Card:
    loadings = basis.loadings[:, component_index]
    magnitudes = np.sort(np.abs(loadings))[::-1]
    if (
        len(magnitudes) > 2 * _MAX_BARS
        and magnitudes[2 * _MAX_BARS] > _UNIFORM_LOADING_RATIO * magnitudes[0]
    ):
        caption = "Many channels count alike, so this shows how all the loadings are spread."
        figure = _create_loadings_histogram(basis, component_index)
    else:
        caption = "The largest loadings. Channels on the same side move together."
        figure = charts.create_ranked_bar_chart(
            area, basis.channels, {name: loadings}, "loading", _MAX_BARS
        )
    return Card(f"{name}_loadings", f"What makes up {name}", caption, figure, width=2)


def _create_loadings_histogram(basis: Basis, component_index: int) -> PlotlyDict:
    """Plot a histogram stacked by measure, over a range that includes zero."""
    loadings = basis.loadings[:, component_index]
    measures = get_measures(basis.channels)
    edges = np.histogram_bin_edges(np.append(loadings, 0), _HISTOGRAM_BIN_COUNT)
    traces = [
        {
            "type": "bar",
            "name": charts.escape_text(measure or "other"),
            "x": charts.to_rounded_list((edges[1:] + edges[:-1]) / 2),
            "y": np.histogram(loadings[measures == measure], edges)[0].tolist(),
            "marker": {"color": _COLOURS[index % len(_COLOURS)]},
        }
        for index, measure in enumerate(np.unique(measures).tolist())
    ]
    return charts.create_figure(
        traces, create_axis("loading"), create_axis("channels"), height=250, barmode="stack"
    )
