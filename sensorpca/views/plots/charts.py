"""Builders for Plotly axes, labels, traces and figures.

They return plain dicts: Plotly's classes validate every value, which is too slow for a report with
thousands of figures.
"""

import html
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sensorpca.pca.block import Channels
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.durations import Duration
from sensorpca.views.data.area import AreaView
from sensorpca.views.data.clock import TimeBuckets

PlotlyDict = dict[str, Any]

# The colours of Okabe and Ito, distinguishable with any common colour vision deficiency.
BLUE = "#0072b2"
ORANGE = "#e69f00"
VERMILION = "#d55e00"
PURPLE = "#cc79a7"
GREEN = "#009e73"
SKY_BLUE = "#56b4e9"
TEXT_COLOUR = "#1c2530"
GREY = "#8a94a0"
DIVERGING_SCALE = [
    [0, "#2166ac"],
    [0.3, "#b9d7ea"],
    [0.5, "#f9f9f7"],
    [0.7, "#fdd9a8"],
    [1, "#c85200"],
]
MAX_POINTS = 2100  # per series; a week of 5-minute intervals needs no downsampling

_WORD_PATTERN = re.compile(r"(?:\d+|[^\W\d_]+|^)[\W_]*")
_LABEL_LENGTH_INCREMENT = 6


class Card(NamedTuple):
    """A figure with its heading, as one cell of a page's grid."""

    name: str  # the key in the result of `sensorpca.figures`
    title: str
    caption: str  # explains how to read the figure
    figure: PlotlyDict
    width: int = 6  # in sixths of the page
    # Alternative renderings by name. Each overrides keys of the first trace, and hides the others.
    layers: Mapping[str, PlotlyDict] = {}


def escape_text(text: str) -> str:
    """Escape HTML, of which Plotly interprets a subset in every label."""
    return html.escape(text, quote=False)


def format_labels(names: Sequence[str], max_length: int = 30) -> list[str]:
    return list(map(escape_text, shorten_names(names, max_length)))


def shorten_names(names: Sequence[str], max_length: int) -> list[str]:
    """Elide the most frequent words first. Labels exceed `max_length` only to stay unique.

    >>> shorten_names([f"Northern ring road junction {n} eastbound.count" for n in (7, 12)], 24)
    ['…ring road …7 …count', '…ring road …12 …count']
    """
    unique_names = set(names)
    word_counts = Counter(
        word for name in unique_names for word in set(_WORD_PATTERN.findall(name))
    )
    labels: dict[str, str] = {}
    pending = unique_names
    while pending:
        for name in pending:
            labels[name] = _shorten_name(name, max_length, word_counts, len(unique_names))
        label_counts = Counter(labels.values())
        pending = {
            name for name, label in labels.items() if label_counts[label] > 1 and label != name
        }
        max_length += _LABEL_LENGTH_INCREMENT
    return [labels[name] for name in names]


def _shorten_name(name: str, max_length: int, word_counts: Counter[str], name_count: int) -> str:
    """`word_counts` gives, for each word, how many of the `name_count` names contain it."""
    words = _WORD_PATTERN.findall(name)
    label = name

    def get_elision_order(index: int) -> tuple[bool, int, int]:
        is_measure = index == len(words) - 1 and word_counts[words[index]] < name_count
        return is_measure, -word_counts[words[index]], -len(words[index])

    for index in sorted(range(len(words)), key=get_elision_order)[:-1]:
        if len(label) <= max_length or word_counts[words[index]] == 1:
            break
        words[index] = "…"
        label = re.sub("…+", "…", "".join(words))
    if len(label) <= max_length:
        return label
    return f"{label[: max_length // 2]}…{label[1 - max_length // 2 :]}"


def to_rounded_list(values: FloatArray | IntArray) -> Any:
    """Convert to nested lists, rounded to keep the page's JSON small.

    Four significant digits are retained, of the value or of the array's range if that is smaller.
    """
    finite = values[np.isfinite(values)].astype(float)
    magnitude = np.minimum(np.abs(values), (finite.size and np.ptp(finite)) or np.inf, dtype=float)
    factor = 10.0 ** np.clip(3 - np.floor(np.log10(np.fmax(magnitude, 1e-18))), 0, 21)
    return (np.round(values * factor) / factor).tolist()


def to_rgba(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def create_axis(title: str = "", /, **overrides: object) -> PlotlyDict:
    return {
        "title": {"text": escape_text(title), "standoff": 8, "font": {"size": 12}},
        "automargin": True,
        "gridcolor": "#e9ecef",
        "zerolinecolor": "#c9ced4",
        "exponentformat": "none",
        **overrides,
    }


def create_figure(
    traces: list[PlotlyDict],
    x_axis: PlotlyDict,
    y_axis: PlotlyDict,
    height: int = 320,
    **layout_overrides: object,
) -> PlotlyDict:
    layout = {
        "xaxis": x_axis,
        "yaxis": y_axis,
        "height": height,
        "margin": {"l": 64, "r": 16, "t": 28, "b": 40},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": TEXT_COLOUR},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "showlegend": len(traces) > 1,
        "hoverlabel": {"namelength": -1},
        "uirevision": True,  # preserves the zoom when the data changes
    }
    return {"data": traces, "layout": layout | layout_overrides}


def create_scatter(
    x: FloatArray | IntArray, y: FloatArray, name: str, mode: str, colour: str, **overrides: object
) -> PlotlyDict:
    return {
        "type": "scatter",
        "x": to_rounded_list(x),
        "y": to_rounded_list(y),
        "name": name,
        "mode": mode,
        "line": {"color": colour, "width": 1.5},
        "marker": {"color": colour, "size": 6},
        **overrides,
    }


def create_band(
    x_values: Sequence[object],
    lower: FloatArray,
    upper: FloatArray,
    name: str,
    colour: str,
    opacity: float,
    line_width: float,
) -> PlotlyDict:
    """Create a filled trace, with one closed polygon for each run in which `lower` is not NaN."""
    lower_values, upper_values = to_rounded_list(np.array([lower, upper]))
    x: list[object] = []
    y: list[object] = []
    run_bounds = np.flatnonzero(np.diff(~np.isnan(lower), prepend=False, append=False))
    for start, stop in run_bounds.reshape(-1, 2).tolist():
        x += [*x_values[start:stop], *x_values[start:stop][::-1], None]
        y += [*upper_values[start:stop], *lower_values[start:stop][::-1], None]
    return {
        "type": "scatter",
        "mode": "lines",
        "line": {"color": colour, "width": line_width},
        "fill": "toself",
        "fillcolor": to_rgba(colour, opacity),
        "hoveron": "points",
        "x": x,
        "y": y,
        "name": name,
    }


def create_ranked_bar_chart(
    area: AreaView,
    channels: Sequence[str],
    series: dict[str, FloatArray],
    x_title: str,
    max_bars: int,
) -> PlotlyDict:
    """Plot the `max_bars` channels with the largest absolute value in any series, largest first."""
    magnitudes = np.abs(list(series.values())).max(axis=0)
    order = np.argsort(-magnitudes, kind="stable")[:max_bars].tolist()
    ranked_series = {name: values[order] for name, values in series.items()}
    return create_bar_chart(area, [channels[index] for index in order], ranked_series, x_title)


def create_bar_chart(
    area: AreaView, channels: Sequence[str], series: dict[str, FloatArray], x_title: str
) -> PlotlyDict:
    """Plot one or two `series`, each of shape (channel_count,), as horizontal bars."""
    rows = list(range(len(channels)))
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "x": to_rounded_list(values),
            "y": rows,
            "hovertext": [escape_text(area.format_channel_label(channel)) for channel in channels],
            "hoverinfo": "x+text",
            "marker": {"color": colour},
        }
        for (name, values), colour in zip(series.items(), (BLUE, ORANGE), strict=False)
    ]
    detector_names = [area.get_detector_name(channel) or "" for channel in channels]
    detector_labels = format_labels(detector_names, max_length=34)
    label_pairs = zip(detector_labels, format_labels(channels), strict=True)
    has_two_lines = any(detector_labels)
    y_axis = create_axis(
        autorange="reversed",
        showgrid=False,
        zeroline=False,
        tickfont={"size": 10 if has_two_lines else 12},
        tickvals=rows,
        ticktext=[" <br>".join(filter(None, pair)) + " " for pair in label_pairs],
    )
    row_height = 27 if has_two_lines else 17
    height = max(80 + row_height * len(channels), 240)
    return create_figure(traces, create_axis(x_title), y_axis, height)


class Timeline:
    """Builds traces and figures on the time axis of an area's period.

    A series with more than `max_points` points becomes a band between each bucket's minimum and
    maximum, so downsampling loses no peak. `step` is the series' spacing, by default the interval.
    """

    def __init__(
        self, area: AreaView, step: int | None = None, max_points: int = MAX_POINTS
    ) -> None:
        self._area = area
        self._clock = area.clock
        self.buckets = TimeBuckets(
            area.clock, area.start, area.end, step or area.clock.step, max_points
        )

    def create_series(
        self, times: IntArray, values: FloatArray, name: str, colour: str, opacity: float = 0.2
    ) -> PlotlyDict:
        """Create a line, or if the series is downsampled, a band filled with `opacity`."""
        minimum, maximum = self.buckets.compute_extrema(times, values)
        if self.buckets.is_downsampled:
            width = self.buckets.width
            width_label = f"{width} rows" if self._clock.has_row_numbers else Duration(width)
            band_name = f"{name} (range per {width_label})"
            return self.create_band(minimum, maximum, band_name, colour, opacity, line_width=0.8)
        trace: PlotlyDict = {
            "type": "scatter",
            "mode": "lines",
            "line": {"color": colour, "width": 1.4},
            "x": self.buckets.axis_values,
            "y": to_rounded_list(minimum),
            "name": name,
        }
        # A point between two gaps has no line segment, so it needs a marker.
        has_value = np.pad(~np.isnan(minimum), 1)
        is_isolated = has_value[1:-1] & ~has_value[:-2] & ~has_value[2:]
        if is_isolated.any():
            trace["mode"] = "lines+markers"
            trace["marker"] = {"size": (4 * is_isolated).tolist(), "opacity": 1}
        return trace

    def create_band(
        self,
        lower: FloatArray,
        upper: FloatArray,
        name: str,
        colour: str,
        opacity: float,
        line_width: float,
    ) -> PlotlyDict:
        """`lower` and `upper` have shape (bucket_count,)."""
        x_values = self.buckets.axis_values
        return create_band(x_values, lower, upper, name, colour, opacity, line_width)

    def create_highlight(
        self, start: int, end: int, name: str, colour: str, show_legend: bool = True
    ) -> PlotlyDict:
        """Create a shape that shades [start, end), clipped to the period."""
        return {
            "type": "rect",
            "yref": "paper",
            "y0": 0,
            "y1": 1,
            "x0": self._clock.to_axis_value(max(start, self._area.start)),
            "x1": self._clock.to_axis_value(min(end, self._area.end)),
            "fillcolor": to_rgba(colour, 0.16),
            "line": {"width": 0},
            "layer": "below",
            "name": name,
            "showlegend": show_legend,
        }

    def create_figure(
        self,
        traces: list[PlotlyDict],
        y_axis: PlotlyDict,
        height: int,
        highlights: Sequence[PlotlyDict] = (),
        channels: Channels | None = None,
        **layout_overrides: object,
    ) -> PlotlyDict:
        """Also highlights the planned work on `channels`, or all planned work if none is given."""
        area = self._area
        plan = [
            work
            for work in area.planned_work
            if not channels or work.get_channel_mask(channels).any()
        ]
        names = [escape_text(work.label) for work in plan]
        work_highlights = [
            self.create_highlight(
                work.start, work.end, name, GREEN, show_legend=names.index(name) == index
            )
            for index, (work, name) in enumerate(zip(plan, names, strict=True))
        ]
        # An invisible shape extends the axis over the period. A fixed axis range would reset the
        # zoom whenever the period advances.
        period = self.create_highlight(area.start, area.end, "period", GREY, show_legend=False)
        shapes = [period | {"opacity": 0}, *highlights, *work_highlights]
        if self._clock.has_row_numbers:
            x_axis = create_axis("row")
        else:
            x_axis = create_axis(f"time ({self._clock.timezone})", type="date")
        if work_highlights:
            layout_overrides = {"showlegend": True} | layout_overrides
        return create_figure(traces, x_axis, y_axis, height, shapes=shapes, **layout_overrides)
