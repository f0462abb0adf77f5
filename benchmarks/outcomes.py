"""Extracts events, incidents and scores from the reducer's outputs, for the monitor benchmarks."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from sensorpca.monitor.incidents import Event
from sensorpca.stream.results import FIGURES, Output, Results


@dataclass
class IncidentHistory:
    """An incident's events from opening to closing. A reopened incident starts a new history."""

    events: list[Event]

    @property
    def kind(self) -> str:
        return self.events[0].kind

    @property
    def start_time(self) -> int:
        return min(event.since for event in self.events)

    @property
    def end_time(self) -> float:
        return self.events[-1].time if self.events[-1].state == "closed" else math.inf

    @property
    def channels(self) -> set[str]:
        return {channel for event in self.events for channel in event.channels}

    @property
    def first_warning(self) -> Event | None:
        """The first event of severity `warning` or `critical`."""
        return next((event for event in self.events if event.severity != "info"), None)


def iter_active_events(outputs: Iterable[Output], kind=None) -> Iterator[Event]:
    """Yield the events that open or update an incident, optionally of one `kind` only."""
    return (
        output
        for output in outputs
        if isinstance(output, Event) and output.state != "closed" and kind in (None, output.kind)
    )


def iter_opening_events(outputs: Iterable[Output], kind=None) -> Iterator[Event]:
    return (event for event in iter_active_events(outputs, kind) if event.state == "open")


def collect_incidents(outputs: Iterable[Output], kind=None) -> list[IncidentHistory]:
    histories: list[IncidentHistory] = []
    open_histories: dict[str, IncidentHistory] = {}
    for event in outputs:
        if isinstance(event, Event) and kind in (None, event.kind):
            if event.incident not in open_histories:
                histories.append(open_histories.setdefault(event.incident, IncidentHistory([])))
            open_histories[event.incident].events.append(event)
            if event.state == "closed":
                del open_histories[event.incident]
    return histories


def compute_detection_delay(events: Iterable[Event], onset_time) -> float:
    """Return the ms from `onset_time` to the first later event, or infinity if there is none."""
    return next((event.time - onset_time for event in events if event.time > onset_time), math.inf)


def collect_scores(outputs: Iterable[Output]):
    """Return the figures by name, and the virtual detectors that every basis has."""
    results = [output for output in outputs if isinstance(output, Results) and output.basis]
    component_count = min(result.virtual.shape[1] for result in results)
    figures = dict(zip(FIGURES, np.vstack([result.figures for result in results]).T, strict=True))
    return figures, np.vstack([result.virtual[:, :component_count] for result in results])


def format_fraction(count, total):
    return f"{count} of {total} ({count / total:.0%})" if total else "0 of 0"
