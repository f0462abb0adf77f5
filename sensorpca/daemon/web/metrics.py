"""Exports a store's summary, heartbeat and latest results as Prometheus metrics."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from sensorpca.pca.basis import get_virtual_names
from sensorpca.store.acks import apply_acks_to_summary
from sensorpca.store.database import Database
from sensorpca.store.health import check_health
from sensorpca.store.records.history import History
from sensorpca.stream.explained_variance import EXPLAINED_PERIOD_LABEL
from sensorpca.stream.incident_ranking import SEVERITIES, parse_iso_milliseconds
from sensorpca.stream.results import Results

_AREA_GAUGES = {
    "channels": "Channels seen",
    "reporting": "Channels with a value in the last interval",
    "quarantined": "Channels replaced by their estimates",
    "components": "Virtual detectors",
    "explained": f"Out-of-sample explained variance {EXPLAINED_PERIOD_LABEL}",
    "noise": "The share of the unexplained variance that is the detectors' own noise",
}
_DAILY_GAUGES = {
    "explained": "Explained variance of the last local day that has ended",
    "expected": "The explained variance that is usual for such a day",
    "components": "The count of components that both are measured with",
    "coverage": "That day's mean coverage",
}
_INCIDENT_KINDS = ("feed", "detector", "traffic", "drift")


class MetricsCollector:
    def __init__(self, database: Database, now: int) -> None:
        self._database = database
        self._now = now

    def collect(self) -> Iterator[Metric]:
        database = self._database
        if (health := database.get("health")) is None:
            return
        for name, help_text, value in (
            ("healthy", "1 if /healthz passes", not check_health(database, self._now)),
            ("connected", "1 if subscribed at the broker", health["connected"]),
            ("lag_seconds", "How long messages wait in the journal", health["lag"] / 1000),
            ("heartbeat_timestamp_seconds", "The last sign of life", health["time"] / 1000),
            ("last_message_timestamp_seconds", "Its arrival", (health["last_message"] or 0) / 1000),
            ("state_bytes", "Size of the store", database.get_size_bytes()),
        ):
            yield GaugeMetricFamily(f"sensorpca_{name}", help_text, value)

        summary = apply_acks_to_summary(database, database.get("summary"), self._now)
        readings = CounterMetricFamily("sensorpca_readings", "Readings read", labels=["fate"])
        for outcome in summary["readings"].keys() - {"read"}:
            readings.add_metric([outcome], summary["readings"][outcome])
        yield readings

        intervals = CounterMetricFamily("sensorpca_intervals", "Intervals closed", labels=["area"])
        last_interval = _create_area_gauge(
            "last_interval_timestamp_seconds", "End of the last interval"
        )
        help_text = "By their present severity; acknowledged ones count as info"
        incidents = _create_area_gauge("open_incidents", help_text, "kind", "severity")
        gauges = {
            key: _create_area_gauge(key, help_text) for key, help_text in _AREA_GAUGES.items()
        }
        for name, area in summary["areas"].items():
            intervals.add_metric([name], area["intervals"])
            if area["until"]:
                last_interval.add_metric([name], parse_iso_milliseconds(area["until"]) / 1000)
            for key, gauge in gauges.items():
                if (value := len(area[key]) if key == "quarantined" else area.get(key)) is not None:
                    gauge.add_metric([name], value)
            counts = Counter(
                (incident["kind"], incident["severity"]) for incident in area["incidents"]
            )
            for labels in ((kind, severity) for kind in _INCIDENT_KINDS for severity in SEVERITIES):
                incidents.add_metric([name, *labels], counts[labels])
        yield from (intervals, last_interval, incidents, *gauges.values())
        history = History(database)
        yield from _collect_daily_metrics(history, summary["areas"])
        yield _collect_virtual_detectors(history, summary["areas"])


def _collect_daily_metrics(history: History, areas: Iterable[str]) -> list[Metric]:
    start = _create_area_gauge(
        "daily_timestamp_seconds", "Start of the last local day that has ended"
    )
    gauges = {
        key: _create_area_gauge(f"daily_{key}", help_text)
        for key, help_text in _DAILY_GAUGES.items()
    }
    for area in areas:
        if day := history.load_latest_daily(area):
            start.add_metric([area], day.start / 1000)
            for key, gauge in gauges.items():
                if not math.isnan(value := getattr(day, key)):
                    gauge.add_metric([area], value)
    return [start, *gauges.values()]


def _collect_virtual_detectors(history: History, areas: Iterable[str]) -> Metric:
    """NaN values are omitted, so that a plot shows a gap instead of a stale value."""
    gauge = _create_area_gauge("virtual_detector", "Its value in the last interval", "detector")
    for area in areas:
        if results := history.load_latest_record(Results, area):
            values = results.virtual[-1].tolist()
            for name, value in zip(get_virtual_names(len(values)), values, strict=True):
                if not math.isnan(value):
                    gauge.add_metric([area, name], value)
    return gauge


def _create_area_gauge(name: str, help_text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"sensorpca_{name}", help_text, labels=["area", *labels])
