"""The overview's health status and summary tiles."""

from typing import NamedTuple

import numpy as np

from sensorpca.store.health import check_health
from sensorpca.stream.explained_variance import format_explained_variance
from sensorpca.views.data.area import AreaView
from sensorpca.views.data.clock import format_rough_duration
from sensorpca.views.data.incidents import get_max_severity


class HealthStatus(NamedTuple):
    level: str  # a severity, or "ok"
    headline: str
    detail: str


class Tile(NamedTuple):
    title: str
    value: str
    detail: str


_BATCH_STATUS = HealthStatus(
    "info", "A batch analysis", "One model for all rows; nothing is monitored."
)


def evaluate_current_status(area: AreaView) -> HealthStatus:
    """Return the status of a live page. The conditions are checked in order of urgency."""
    if not area.store.is_monitored:
        return _BATCH_STATUS
    if daemon_problems := check_health(area.store.database, area.store.now, area.name):
        return HealthStatus("critical", "The daemon needs attention", " ".join(daemon_problems))
    open_incidents = [incident for incident in area.incidents.values() if incident.is_open]
    level = get_max_severity(incident.severity for incident in open_incidents)
    incident_count = sum(incident.severity == level for incident in open_incidents)
    subject = f"{incident_count} incidents need" if incident_count > 1 else "1 incident needs"
    feed_gap = _describe_feed_gap(area)
    if level == "critical":
        return HealthStatus(level, f"{subject} attention now", f"{feed_gap}." if feed_gap else "")
    is_gap_expected = bool(area.feed and area.feed.is_gap_expected)
    if feed_gap and not is_gap_expected:
        return HealthStatus("warning", feed_gap, "Check the gateway and the network.")
    if level == "warning":
        return HealthStatus(level, f"{subject} a look", "Nothing is urgent.")
    if feed_gap:
        return HealthStatus("info", feed_gap, "The feed is expected to be off at this time.")
    if not area.summary["intervals"]:
        return HealthStatus("info", "Waiting for readings", "No interval has closed yet.")
    if area.basis is None:
        return _create_warm_up_status(area)
    if any(incident.acknowledgement for incident in open_incidents):
        return HealthStatus("ok", "All is well", "What is open has been acknowledged.")
    detail = "What is open is for information." if open_incidents else "No incident is open."
    return HealthStatus("ok", "All is well", detail)


def evaluate_period_status(area: AreaView) -> HealthStatus:
    """Return the status of a report or a historical page, which also counts closed incidents."""
    if not area.store.is_monitored:
        return _BATCH_STATUS
    actionable = [incident for incident in area.incidents.values() if not incident.is_informational]
    if actionable:
        new_count = sum(incident.since >= area.start for incident in actionable)
        open_count = sum(incident.is_open for incident in actionable)
        closed_count = len(actionable) - open_count
        severities = (event.severity for incident in actionable for event in incident.events)
        return HealthStatus(
            get_max_severity(severities),
            f"{len(actionable):,} incident{'s' * (len(actionable) > 1)} in this period",
            f"{new_count:,} began in it, {closed_count:,} closed, {open_count:,} open at its end.",
        )
    if not len(area.results):
        return HealthStatus("info", "No readings in this period", "")
    if area.basis is None:
        return _create_warm_up_status(area)
    return HealthStatus("ok", "All was well", "No incident in this period needed a look.")


def _describe_feed_gap(area: AreaView) -> str | None:
    """Describe a current lack of readings, for which the monitor opens an incident only later."""
    if area.silence_duration:
        return f"No readings for {format_rough_duration(area.silence_duration)}"
    if area.summary["intervals"] and not area.summary["reporting"]:
        return "No readings in the last interval"
    end = area.clock.history_end
    last_interval = area.with_period(end - area.clock.step, end)
    spe = last_interval.get_result_column("spe")
    coverage = last_interval.get_result_column("coverage")
    if (np.isnan(spe) & ~np.isnan(coverage)).any():
        return "Too few usable readings in the last interval"
    return None


def _create_warm_up_status(area: AreaView) -> HealthStatus:
    elapsed = format_rough_duration(area.end - area.clock.history_start)
    detail = f"Still learning what is normal, from {elapsed} so far."
    return HealthStatus("info", "Warming up", detail)


def create_tiles(area: AreaView, is_live: bool) -> list[Tile]:
    """The reduction tile is always last; virtual.html relies on that."""
    if not area.store.is_monitored:
        return [_create_recorded_tile(area), _create_reduction_tile(area)]
    return [
        _create_last_reading_tile(area) if is_live and area.feed else _create_recorded_tile(area),
        _create_reporting_tile(area),
        _create_reduction_tile(area),
    ]


def _describe_data_end(area: AreaView) -> str:
    if not area.summary["intervals"]:
        return "no interval yet"
    return "" if area.clock.has_row_numbers else f"data until {area.clock.format_time(area.end)}"


def _create_recorded_tile(area: AreaView) -> Tile:
    return Tile("Recorded", f"{len(area.results):,} intervals", _describe_data_end(area))


def _create_last_reading_tile(area: AreaView) -> Tile:
    time = area.feed and area.feed.last_arrival_time
    age = f"{format_rough_duration(area.store.now - time)} ago" if time else "none"
    return Tile("Last reading", age, _describe_data_end(area))


def _create_reporting_tile(area: AreaView) -> Tile:
    if area.as_of is None:
        channel_count = area.summary["channels"]
        reporting_count = 0 if area.silence_duration else area.summary["reporting"]
        quarantined_count = len(area.summary["quarantined"])
        detail = f"{quarantined_count:,} quarantined, {channel_count - reporting_count:,} missing"
    else:
        channel_count = len(area.channels)
        reporting_count = channel_count - len(area.missing_channels)
        detail = "in the period's last hour"
    return Tile("Channels reporting", f"{reporting_count:,} of {channel_count:,}", detail)


def _create_reduction_tile(area: AreaView) -> Tile:
    if (basis := area.basis) is None:
        return Tile("Reduction", "not yet", "it starts after the warm-up")
    detail = "virtual detectors"
    # The summary's explained variance includes intervals after a historical view's cutoff.
    if area.as_of is None or not area.store.is_monitored:
        detail += format_explained_variance(area.summary)
    return Tile("Reduction", f"{len(basis.channels):,} channels → {basis.components}", detail)
