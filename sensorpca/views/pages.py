"""Renders the pages that the dashboard and the report share.

A page is an HTML fragment and the figures that page.js draws into it. It is identified by a view,
which is an entry of the navigation bar, and an optional item, such as an incident id or a channel.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2

from sensorpca.analysis.detector_health.repairs import DetectorHealth
from sensorpca.store.health import check_health
from sensorpca.stream.records import format_iso_time
from sensorpca.stream.results import Forecast
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import DAY, Duration
from sensorpca.util.errors import UserError
from sensorpca.views.data.area import AreaView, StoreSnapshot
from sensorpca.views.data.clock import format_rough_duration
from sensorpca.views.data.incidents import IncidentView
from sensorpca.views.health_status import (
    HealthStatus,
    Tile,
    create_tiles,
    evaluate_current_status,
    evaluate_period_status,
)
from sensorpca.views.plots.charts import MAX_POINTS, Card
from sensorpca.views.plots.forecasts import ForecastPlotter
from sensorpca.views.plots.incident_evidence import create_incident_cards
from sensorpca.views.plots.maps import create_map_cards
from sensorpca.views.plots.model_diagnostics import compute_communalities, create_model_cards
from sensorpca.views.plots.overview import create_overview_cards
from sensorpca.views.plots.time_series import create_channel_card, create_limit_cards
from sensorpca.views.plots.virtual_detectors import create_virtual_detector_cards

VIEW_TITLES = {
    "overview": "Overview",
    "incidents": "Incidents",
    "detectors": "Detectors",
    "virtual": "Virtual detectors",
    "forecasts": "Forecasts",
    "limits": "Limits",
    "channels": "Channels",
    "model": "Model",
}
PERIOD_TITLES = {"1": "Day", "7": "Week", "30": "Month", "90": "Quarter"}  # by length in days
SCRIPT_NAMES = ("plotly.min.js", "page.js")
# Plotly styles its elements inline, and renders heatmaps and downloads as images.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; base-uri 'none';"
    " form-action 'none'"
)
_VIRTUAL_DETECTORS_PER_PAGE = 5
_SOURCE_LABELS = {"run": "the daemon's state", "replay": "the replay", "fit": "the fit"}
# These bound the size of a report.
_MAX_INCIDENTS = 2000
_MAX_CHANNELS = 2000

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("sensorpca.views"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters.update(rough_duration=format_rough_duration, duration=Duration)


def read_asset(name: str) -> str:
    """Read a file from the `static` directory, or else from Plotly's package data."""
    path = files("sensorpca.views") / "static" / name
    if not path.is_file():
        path = files("plotly") / "package_data" / name
    return path.read_text("utf-8")


class AreaPages:
    """The pages of one area and period. Templates get this object as `pages`.

    Only dashboard pages have a period selector; a report's period is fixed.
    """

    def __init__(
        self,
        store: StoreSnapshot,
        area_name: str | None = None,
        days: float | None = None,
        until: str | None = None,
        *,
        is_dashboard: bool = False,
        max_channel_points: int = MAX_POINTS,
    ) -> None:
        self._create_area_view = partial(store.create_area_view, days=days, until=until)
        self.area: AreaView = self._create_area_view(area_name)
        self._max_channel_points = max_channel_points
        self._forecast_plotter = ForecastPlotter(self.area)
        # The URL parameters that select the period; None unless this is the dashboard.
        self.period_query = {"days": str(days), "until": until or ""} if is_dashboard else None
        # A live page shows the current state. Any other page summarises its period.
        self.is_live = is_dashboard and self.area.as_of is None

    def build_url(self, view: str, item: str = "", **overrides: str) -> str:
        """Return the URL fragment of a page, in this area and period unless overridden."""
        query = {"area": self.area.name, "view": view, "item": item, **(self.period_query or {})}
        query |= overrides
        return "#" + urlencode({key: value for key, value in query.items() if value})

    def list_items(self, view: str) -> Iterable[str]:
        """List the items of `view` that have their own page."""
        match view:
            case "virtual":
                return self.virtual_pages
            case "incidents":
                return self.incidents
            case "channels":
                return self.channel_states
        return ()

    def create_cards(self, view: str, item: str = "") -> Iterable[Card]:
        area = self.area
        if view not in VIEW_TITLES:
            raise UserError(f"there is no view {view!r}, only {', '.join(VIEW_TITLES)}")
        if view == "incidents" and item:
            if (incident := area.find_incident(item)) is None:
                raise UserError(f"{item!r} is not among the incidents that are stored")
            return create_incident_cards(area, incident)
        if item and item not in (area.channels if view == "channels" else self.list_items(view)):
            raise UserError(f"{item!r} is not among the {VIEW_TITLES[view].lower()} of this period")
        match view:
            case "overview":
                map_cards = create_map_cards(area, partial(self.build_url, "channels"))
                return create_overview_cards(area, map_cards)
            case "virtual":
                components = self.virtual_pages.get(item, slice(_VIRTUAL_DETECTORS_PER_PAGE))
                return create_virtual_detector_cards(area, components)
            case "forecasts":
                return self._forecast_plotter.create_virtual_cards()
            case "limits":
                return create_limit_cards(area)
            case "model":
                return create_model_cards(area)
            case "channels" if item and len(area.hourly):
                card = create_channel_card(area, item, area.hourly, self._max_channel_points)
                return [card, *self._forecast_plotter.create_channel_cards(item)]
        return []

    def render_page(self, view: str, item: str = "") -> dict[str, Any]:
        """Render a page as the JSON object that page.js displays."""
        cards = list(self.create_cards(view, item))
        # An item's template has the singular name: incident.html, channel.html.
        template_name = view.removesuffix("s") if item and view != "virtual" else view
        html = templates.select_template([f"{template_name}.html", "page.html"]).render(
            pages=self,
            area=self.area,
            clock=self.area.clock,
            view=view,
            item=item,
            cards=cards,
            VIEW_TITLES=VIEW_TITLES,
            PERIOD_TITLES=PERIOD_TITLES,
        )
        title_parts = [item, VIEW_TITLES[view], self.area.name, "sensorpca"]
        return {
            "html": html,
            "figures": {card.name: card.figure | {"layers": card.layers} for card in cards},
            "title": " · ".join(filter(None, title_parts)),
            "rendered_at": self.rendered_at,
        }

    @cached_property
    def available_views(self) -> dict[str, str]:
        """The navigation bar's titles by view. "forecasts" is included if any area has them."""
        store = self.area.store
        has_forecasts = any(
            "forecast" in summary or store.history.get_time_range(Forecast, name)
            for name, summary in store.area_summaries.items()
        )
        return {
            view: title
            for view, title in VIEW_TITLES.items()
            if has_forecasts or view != "forecasts"
        }

    @property
    def rendered_at(self) -> str:
        clock = replace(self.area.clock, has_row_numbers=False)
        return f"{clock.format_time(self.area.store.now)} ({clock.timezone})"

    @cached_property
    def source_description(self) -> str:
        store = self.area.store
        directory = Path(store.database.get_file_identity()[0]).parent
        return f"{_SOURCE_LABELS[store.owner]} in {directory.name}"

    @cached_property
    def daemon_problems(self) -> str:
        """The daemon's current problems as text; empty in a historical report."""
        store = self.area.store
        is_historical_report = self.period_query is None and self.area.as_of is not None
        return "" if is_historical_report else " ".join(check_health(store.database, store.now))

    def evaluate_status(self, area: AreaView) -> HealthStatus:
        return evaluate_current_status(area) if self.is_live else evaluate_period_status(area)

    @cached_property
    def area_status_levels(self) -> dict[str, str]:
        """The status level of every area of the store in this period, by area name."""
        areas = map(self._create_area_view, self.area.store.area_summaries)
        return {area.name: self.evaluate_status(area).level for area in areas}

    @property
    def tiles(self) -> list[Tile]:
        return create_tiles(self.area, self.is_live)

    @property
    def overview_incidents(self) -> dict[str, list[IncidentView]]:
        """The overview's lists of actionable incidents, by heading."""
        actionable = [
            incident for incident in self.incidents.values() if not incident.is_informational
        ]
        if self.is_live:
            return {"Open incidents": [incident for incident in actionable if incident.is_open]}
        start = self.area.start
        new = [incident for incident in actionable if incident.since >= start]
        earlier = [incident for incident in actionable if incident.since < start]
        return {"Began in this period": new, "From before this period": earlier}

    def format_shifted_until(self, period_offset: int) -> str | None:
        """Return the `until` parameter that shifts the period by `period_offset` lengths.

        Returns "" for the latest period, and None if there is no such period.
        """
        assert self.period_query
        clock = self.area.clock
        end = self.area.end + period_offset * int(self.period_query["days"]) * DAY
        if end <= clock.history_start or min(end, self.area.end) >= clock.history_end:
            return None
        return format_iso_time(end, "UTC") if end < clock.history_end else ""

    @cached_property
    def virtual_pages(self) -> dict[str, slice]:
        """The component indices of each page of virtual detectors, by item, such as "vd1–5"."""
        component_count = self.area.basis.components if self.area.basis else 0
        pages = {}
        for start in range(0, component_count, _VIRTUAL_DETECTORS_PER_PAGE):
            stop = min(start + _VIRTUAL_DETECTORS_PER_PAGE, component_count)
            item = f"vd{start + 1}–{stop}" if stop > start + 1 else f"vd{stop}"
            pages[item] = slice(start, stop)
        return pages

    @cached_property
    def incidents(self) -> dict[str, IncidentView]:
        """At most _MAX_INCIDENTS by id, in priority order.

        Informational incidents are dropped first, and closed ones before open ones.
        """
        incidents = self.area.incidents
        ranked = sorted(
            incidents.values(),
            key=lambda incident: (incident.is_informational, not incident.is_open),
        )
        retained_ids = {incident.id for incident in ranked[:_MAX_INCIDENTS]}
        return {key: incident for key, incident in incidents.items() if key in retained_ids}

    @cached_property
    def channel_states(self) -> dict[str, str]:
        """Maps each listed channel to "missing", "quarantined" or "".

        Quarantine is not stored in the history, so a historical view omits it.
        """
        area = self.area
        channels = sorted(area.channels)[: None if self.period_query else _MAX_CHANNELS]
        states = {name: "missing" if name in area.missing_channels else "" for name in channels}
        quarantined = area.summary.get("quarantined", ()) if area.as_of is None else ()
        return states | dict.fromkeys(states.keys() & quarantined, "quarantined")

    @property
    def detectors(self) -> list[DetectorHealth]:
        return self.area.detector_health[: None if self.period_query else _MAX_CHANNELS]

    @property
    def detector_tag_counts(self) -> dict[str, int]:
        """The number of detectors that match each filter button."""
        state_counts = Counter[str](health.state for health in self.detectors)
        change_counts = Counter(health.this_week for health in self.detectors if health.this_week)
        return state_counts + change_counts

    def build_detector_url(self, health: DetectorHealth) -> str | None:
        """Link to the incident that caused the detector's state, or else to its first channel."""
        if health.incident in self.incidents:
            return self.build_url("incidents", health.incident)
        channel = self._first_channel_by_detector.get(health.detector)
        return channel and self.build_url("channels", channel)

    @cached_property
    def _first_channel_by_detector(self) -> dict[str, str]:
        return {split_channel(name)[0]: name for name in reversed(self.channel_states)}

    @cached_property
    def channel_groups(self) -> dict[str, list[str]]:
        """The listed channels by their detector's name in the register, or else by group."""
        groups: dict[str, list[str]] = {}
        for channel in self.channel_states:
            group = self.area.get_detector_name(channel) or self.area.get_group(channel)
            groups.setdefault(group or "", []).append(channel)
        return groups

    @cached_property
    def communalities(self) -> dict[str, float]:
        """The share of each modelled channel's variance that the virtual detectors explain."""
        if not (basis := self.area.basis):
            return {}
        return dict(zip(basis.channels, compute_communalities(basis).tolist(), strict=True))

    def list_channel_incidents(self, channel: str) -> list[IncidentView]:
        incidents = self.incidents.values()
        return [incident for incident in incidents if channel in incident.last_event.channels]
