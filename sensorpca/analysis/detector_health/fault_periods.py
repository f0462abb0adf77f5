"""Each detector's fault periods, reconstructed from an area's events.

A fault period is the time for which an incident is attributed to a detector. Two kinds outlast
their incident: the silence of a detector that the monitor has retired, and a level change that it
has accepted. A level is the ratio of a detector's readings to their original baseline.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import asdict, replace

from sensorpca.analysis.detector_health.availability import (
    AvailabilityStats,
    is_counting_channel,
    resolve_detector,
)
from sensorpca.monitor.incidents import Event
from sensorpca.stream.incident_ranking import is_detector_fault
from sensorpca.util.channels import split_channel
from sensorpca.util.durations import DAY
from sensorpca.util.planned_work import WorkPlan
from sensorpca.util.register import Register

# A level within this factor of 1 counts as restored, since traffic itself varies as much.
_MAX_RESTORED_RATIO = 1.2
# The relative error of a gain's logarithm. It matters after a large drop, such as one to 1%.
_LOG_GAIN_ERROR = 0.1
# Roadworks and diversions also change a level, but seldom by this factor.
_MIN_WARNING_RATIO = 2


@dataclass
class FaultPeriod:
    event: Event  # the latest one attributed to the detector, with the latest evidence
    detector_count: int  # how many detectors share `event`
    warning_time: int | None = None  # when it first required action
    end_time: int | None = None  # None while it is ongoing
    opening_count: int = 1
    level: float | None = None  # set only for an accepted level change

    def is_broken_at(self, time: int) -> bool:
        has_begun = self.warning_time is not None and self.warning_time <= time
        return has_begun and (self.end_time is None or self.end_time > time)


def build_incident_periods(
    events: Iterable[Event], register: Register
) -> dict[str, list[FaultPeriod]]:
    """Return each detector's periods, one for each incident, in order of their start."""
    periods: dict[str, list[FaultPeriod]] = defaultdict(list)
    periods_by_incident: dict[str, dict[str, FaultPeriod]] = defaultdict(dict)
    for event in events:
        incident_periods = periods_by_incident[event.incident]
        # A critical event is an outage of the whole area, and no fault of any detector.
        names_detectors = is_detector_fault(asdict(event)) and event.severity != "critical"
        channels = event.channels if names_detectors else ()
        detectors = {resolve_detector(channel, register) for channel in channels}
        is_closed = event.state == "closed"
        for detector, period in incident_periods.items():
            if period.end_time is None and (is_closed or detector not in detectors):
                period.end_time = event.time
                if is_closed:
                    evidence = period.event.evidence | event.evidence
                    period.event = replace(period.event, time=event.time, evidence=evidence)
        if is_closed:
            continue
        for detector in detectors:
            if detector not in incident_periods:
                incident_periods[detector] = FaultPeriod(event, len(detectors))
                periods[detector].append(incident_periods[detector])
            period = incident_periods[detector]
            if period.end_time is not None:
                period.opening_count += 1
                period.end_time = None
            period.event = event
            period.detector_count = len(detectors)
            if period.warning_time is None and event.severity == "warning":
                period.warning_time = event.time
    return periods


def extend_silent_periods(
    periods: dict[str, list[FaultPeriod]], availability: AvailabilityStats, end: int
) -> None:
    """Extend each detector's last period, if it is a silence, to its next reading before `end`.

    The incident closes when the detector is retired, but the silence continues.
    """
    if availability.first_time is None:
        return
    periods_by_end_time: dict[int, dict[str, FaultPeriod]] = defaultdict(dict)
    for detector, (*_, last) in periods.items():
        is_silence = last.event.cause == "silent"
        if is_silence and last.end_time and last.end_time > availability.first_time:
            periods_by_end_time[last.end_time][detector] = last
    for close_time, closed_periods in periods_by_end_time.items():
        # A recovery closes the incident within a day of the first reading.
        resume_times = availability.find_first_readings(set(closed_periods), close_time - DAY, end)
        for detector, period in closed_periods.items():
            has_resumed = detector in resume_times
            period.end_time = max(resume_times[detector], close_time) if has_resumed else None


def remove_planned_periods(periods: dict[str, list[FaultPeriod]], plan: WorkPlan, end: int) -> None:
    """Remove, in place, periods that began and ended with planned work that was entered late."""
    for detector, detector_periods in periods.items():
        for work in (work for work in plan if work.start < end and work.matches_detector(detector)):
            max_end_time = work.end + DAY  # a recovery closes the incident within a day
            detector_periods[:] = [
                period
                for period in detector_periods
                if not (
                    work.contains_onset(period.event.since)
                    and (period.end_time or end) <= max_end_time
                )
            ]


def build_level_periods(
    accepted_events: Iterable[Event], register: Register
) -> dict[str, list[FaultPeriod]]:
    """Return each detector's periods from an accepted gain until its gains multiply to about 1."""
    periods: dict[str, list[FaultPeriod]] = defaultdict(list)
    ongoing_by_channel: dict[str, FaultPeriod] = {}
    for event in accepted_events:
        if not (gain := event.evidence.get("gain", -1)) >= 0:
            continue
        channels = [register.resolve_channel(channel) for channel in event.channels]
        # An event has one gain, which is that of its counting channels if it has any.
        channels = [channel for channel in channels if is_counting_channel(channel)] or channels
        for channel in channels:
            if period := ongoing_by_channel.get(channel):
                _apply_gain(period, gain, event.time)
            elif not _is_level_restored(gain, previous_level=1):
                period = FaultPeriod(replace(event, state="updated"), len(channels), level=1)
                _set_level(period, gain, event.time)
                detector, _ = split_channel(channel)
                periods[detector].append(period)
                ongoing_by_channel[channel] = period
            if period and period.end_time is not None:
                del ongoing_by_channel[channel]
    return periods


def _apply_gain(period: FaultPeriod, gain: float, time: int) -> None:
    """Multiply the period's level by `gain`, and end the period if that restores the level.

    The vehicles affected are accrued up to `time`. Their daily rate is proportional to |1 − level|.
    """
    assert period.level is not None
    previous_level = period.level
    level = previous_level * gain
    evidence = dict(period.event.evidence)
    if {"vehicles_affected", "vehicles_a_day"} <= evidence.keys():
        evidence["vehicles_affected"] += (
            evidence["vehicles_a_day"] * (time - period.event.time) / DAY
        )
        evidence["vehicles_a_day"] *= abs((1 - level) / (1 - previous_level))
    period.event = replace(period.event, time=time, evidence=evidence)
    if _is_level_restored(level, previous_level):
        period.end_time = time
    else:
        _set_level(period, level, time)


def _set_level(period: FaultPeriod, level: float, time: int) -> None:
    is_minor = 1 / _MIN_WARNING_RATIO < level < _MIN_WARNING_RATIO
    severity: Literal["info", "warning"] = "info" if is_minor else "warning"
    period.level = level
    period.event = replace(period.event, severity=severity, cause="low" if level < 1 else "high")
    period.warning_time = period.warning_time or time


def _is_level_restored(level: float, previous_level: float) -> bool:
    """Test if `level` is about 1. The tolerance grows with |log(previous_level)|."""
    if not (level and previous_level):
        return False
    tolerance = max(math.log(_MAX_RESTORED_RATIO), _LOG_GAIN_ERROR * abs(math.log(previous_level)))
    return abs(math.log(level)) < tolerance
