"""The summary of a daemon, a replay or a fit, as summary.json and `status` give it."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict

from sensorpca.stream.incident_ranking import sort_by_priority
from sensorpca.stream.readings import ReadingCounts
from sensorpca.stream.records import build_event_record, format_iso_time, to_seconds
from sensorpca.stream.reducer import Reducer

_MAX_DESCRIPTION_COUNT = 20  # the status is published often, so it has to stay small


class AreaSummary(msgspec.Struct):
    """The fields are the published keys, in their order. One that is UNSET is left out."""

    intervals: int
    channels: int
    components: int
    explained: float | None
    eigenvalues: list[float]
    until: str | None  # the end of the last interval
    reporting: int  # channels with a value in it
    quarantined: tuple[str, ...] = ()
    incidents: list[dict[str, Any]] = []  # that are open
    noise: float | None = None  # the share of what is not explained
    descriptions: list[str] = []  # of the first virtual detectors
    forecast: list[dict[str, Any]] | msgspec.UnsetType = msgspec.UNSET  # its running errors


def build_summary(
    reading_counts: ReadingCounts, areas: Mapping[str, AreaSummary]
) -> dict[str, Any]:
    """The summary as plain data, with each area's incidents in order of priority."""
    records = {
        name: {key: value for key, value in asdict(area).items() if value is not msgspec.UNSET}
        for name, area in areas.items()
    }
    for record in records.values():
        record["incidents"] = sort_by_priority(record["incidents"], record["until"])
    return {"readings": reading_counts.as_dict(), "areas": records}


def summarise_reducer(area: str, reducer: Reducer, channel_count: int) -> AreaSummary:
    basis, monitor = reducer.model.basis, reducer.monitor
    timezone = monitor.calendar.timezone
    summary = AreaSummary(
        intervals=reducer.interval_count,
        channels=channel_count,
        components=reducer.component_count,
        explained=monitor.drift.daily.typical_explained,
        eigenvalues=basis.eigenvalues.tolist() if basis else [],
        noise=reducer.noise.share,
        descriptions=list(basis.descriptions[:_MAX_DESCRIPTION_COUNT]) if basis else [],
        until=format_iso_time(reducer.end_time, timezone) if reducer.end_time else None,
        reporting=reducer.reporting_count,
        quarantined=monitor.get_quarantined_channels(reducer.model),
        incidents=[
            build_event_record(area, event, timezone)
            for event in reducer.incident_tracker.open.values()
        ],
    )
    if reducer.forecaster:
        summary.forecast = [
            asdict(error) | {"ahead": to_seconds(error.ahead)}
            for error in reducer.forecaster.summarise_errors()
        ]
    return summary
