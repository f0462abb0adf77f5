"""The public function `sensorpca.figures`, which returns Plotly figures for notebooks."""

from os import PathLike
from pathlib import Path

from plotly.graph_objects import Figure

from sensorpca.store.database import open_for_reading
from sensorpca.views.data.area import StoreSnapshot
from sensorpca.views.pages import VIEW_TITLES, AreaPages
from sensorpca.views.plots.charts import PlotlyDict, escape_text


def figures(
    folder: str | PathLike[str],
    area: str | None = None,
    *,
    days: float | None = None,
    until: str | None = None,
    channel: str | None = None,
    incident: str | None = None,
) -> dict[str, Figure]:
    """Return the dashboard's figures as Plotly figures.

    The store is only read, so its daemon may be running. Figures for which the store has no data,
    such as the map of detectors without locations, are omitted.

    Parameters
    ----------
    folder
        A daemon's state directory, or the output directory of `sensorpca replay` or `fit`.
    area
        The name of the area. By default, the first.
    days
        The length of the period in days. By default, the whole stored history.
    until
        The end of the period, such as "2024-01-08T06:00", in the configured timezone unless it has
        an offset. Later data is excluded. By default, the end of the last interval.
    channel
        If given, return the figures of this channel's page instead of those of the views.
    incident
        If given, return the figures of the incident with this id instead of those of the views.

    Returns
    -------
    A dict from figure name, such as "scree", "spe" or "vd1", to `plotly.graph_objects.Figure`.

    Examples
    --------
    Fit a table of three correlated channels with the command line, and plot the result.

    >>> import subprocess, sys, tempfile
    >>> from pathlib import Path
    >>> import sensorpca

    >>> rows = [f"{n},{2 * n + n % 3},{90 - n + n % 5}" for n in range(60)]
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = Path(directory, "table.csv").write_text("\\n".join(["a,b,c", *rows]))
    ...     command = [sys.executable, "-m", "sensorpca", "fit", "table.csv", "--out", "out"]
    ...     _ = subprocess.run(command, cwd=directory, check=True, capture_output=True)
    ...     plots = sensorpca.figures(Path(directory, "out"))

    >>> {"scree", "spe", "vd1"} <= plots.keys()
    True
    >>> plots["correlation"].layout.title.text
    'Correlation matrix'
    >>> plots["correlation"].data[0].x
    ('a', 'b', 'c')
    """
    with open_for_reading(Path(folder)) as database:
        pages = AreaPages(StoreSnapshot(database), area, days, until)
        requested = [("channels", channel), ("incidents", incident)]
        selected = [(view, item) for view, item in requested if item]
        if not selected:
            selected = [(view, "") for view in VIEW_TITLES]
            selected += [("virtual", item) for item in pages.virtual_pages]
        cards = [card for view, item in selected for card in pages.create_cards(view, item)]
    result = {}
    for card in cards:
        result[card.name] = _to_plotly_figure(card.figure, card.title)
        for name, layer in card.layers.items():
            figure = card.figure | {"data": [card.figure["data"][0] | layer]}
            result[f"{card.name}_{name}"] = _to_plotly_figure(figure, f"{card.title}: {name}")
    return result


def _to_plotly_figure(figure: PlotlyDict, title: str) -> Figure:
    heading = {"text": escape_text(title), "yref": "container", "y": 0.97, "x": 0.01}
    return Figure(figure).update_layout(
        template="none", title=heading, margin_t=64, height=figure["layout"]["height"] + 40
    )
