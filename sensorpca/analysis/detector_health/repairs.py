"""The repair list: each detector's health over a time range, in order of repair priority."""

from typing import Literal, NamedTuple

from sensorpca.analysis.detector_health.availability import (
    AvailabilityShares,
    AvailabilityStats,
    resolve_detector,
)
from sensorpca.analysis.detector_health.fault_periods import (
    FaultPeriod,
    build_incident_periods,
    build_level_periods,
    extend_silent_periods,
    remove_planned_periods,
)
from sensorpca.store.acks import apply_acks
from sensorpca.store.database import Database
from sensorpca.store.planned import load_plan
from sensorpca.store.records.history import History
from sensorpca.store.register import is_excluded, load_register
from sensorpca.stream.incident_ranking import estimate_affected_vehicles, get_priority_key
from sensorpca.stream.records import Record, build_event_record
from sensorpca.stream.results import Results
from sensorpca.util.durations import WEEK
from sensorpca.util.planned_work import select_active_work

DetectorState = Literal["silent", "faulty", "changed", "suspect", "planned", "ok"]

# The first element of a detector's sort key.
_FAULT_PRIORITY, _NO_READINGS_PRIORITY, _PLANNED_PRIORITY, _OK_PRIORITY = range(4)


class DetectorHealth(NamedTuple):
    """A detector's state at the end of a time range. None means unknown or not applicable."""

    detector: str
    name: str | None
    group: str | None
    state: DetectorState
    since: int | None  # the onset of the state; if it is "ok", the end of the last fault
    availability: float | None
    usable: float | None
    incidents: int  # the number attributed to the detector in the range
    vehicles_affected: float | None  # its share of those incidents' totals, each from its onset
    area: str
    cause: str | None
    level: float | None  # the accepted level divided by the original one
    this_week: Literal["broken", "fixed"] | None
    acknowledged: str | None  # when the acknowledgement expires
    incident: str | None  # the published id of the incident that determines `state`
    sort_key: tuple[float, ...]  # the most urgent sorts first; comparable across areas


def build_repair_list(
    database: Database, area: str, start: int, end: int, step: int, now: int | None = None
) -> list[DetectorHealth]:
    """Return the area's detectors as known at `end`, the most urgent first.

    Times and `step` are in milliseconds. Acknowledgements apply only if the wall-clock time `now`
    is given.
    """
    return _RepairListBuilder(database, area, start, end, now).build_list(step)


class _RepairListBuilder:
    def __init__(
        self, database: Database, area: str, start: int, end: int, now: int | None
    ) -> None:
        self._area = area
        self._start = start
        self._end = end
        self._now = now
        self._timezone = database.get("timezone", "UTC")
        self._acknowledgements = {} if now is None else database.get("acks", {})
        self._history = history = History(database)
        self._register = register = load_register(database, area)
        self._availability = AvailabilityStats(history, area, register)
        time_range = history.get_time_range(Results, area)
        self._is_latest = time_range is None or end > time_range[1]
        # A live feed's events can be later than its last interval.
        max_event_time = float("inf") if self._is_latest else end
        events = (
            event
            for event_area, event in history.iter_events()
            if event_area == area and event.time <= max_event_time
        )
        self._incident_periods = build_incident_periods(events, register)
        extend_silent_periods(self._incident_periods, self._availability, end)
        plan = load_plan(database, area)
        remove_planned_periods(self._incident_periods, plan, end)
        # A detector stays listed while its fault is ongoing, even if the reducer has retired it.
        self._faulty_detectors = [
            detector
            for detector, periods in self._incident_periods.items()
            if periods
            and periods[-1].end_time is None
            and not is_excluded(database, area, detector)
        ]
        self._ongoing_work = select_active_work(plan, end - 1, end)
        self._level_periods = build_level_periods(
            (event for event in history.load_accepted_events(area) if event.time <= max_event_time),
            register,
        )

    def build_list(self, step: int) -> list[DetectorHealth]:
        shares_by_detector = self._availability.compute_shares(self._start, self._end, step)
        default_shares = AvailabilityShares(0, 0) if shares_by_detector else None
        active_detectors = self._availability.list_detectors(self._end) or self._infer_detectors()
        entries = []
        for detector in {*active_detectors, *self._faulty_detectors}:
            shares = shares_by_detector.get(detector, default_shares)
            has_no_readings = shares is not None and not shares.availability
            # A replay stores all detectors from the start, so skip those that had not yet joined.
            if self._is_latest or not has_no_readings or detector in self._incident_periods:
                entries.append(self._evaluate_detector(detector, shares, has_no_readings))
        return sorted(entries, key=lambda health: (health.sort_key, health.detector))

    def _infer_detectors(self) -> set[str]:
        """Take the detectors from the basis and the incidents, if no availability is stored."""
        basis = self._history.find_basis_at(self._area, self._end)
        channels = basis.channels if basis else ()
        modelled_detectors = {resolve_detector(channel, self._register) for channel in channels}
        return modelled_detectors | self._incident_periods.keys()

    def _evaluate_detector(
        self, detector: str, shares: AvailabilityShares | None, has_no_readings: bool
    ) -> DetectorHealth:
        incident_periods = self._incident_periods.get(detector, [])
        level_periods = self._level_periods.get(detector, [])
        periods = incident_periods + level_periods
        ongoing = [
            (self._build_record(period), period) for period in periods if period.end_time is None
        ]
        record, fault = min(
            ongoing, key=lambda pair: get_priority_key(pair[0], self._end), default=({}, None)
        )
        vehicle_count = self._sum_vehicles_affected(incident_periods, level_periods)
        incident_count = sum(
            period.opening_count for period in incident_periods if self._is_in_range(period)
        )
        work = next((work for work in self._ongoing_work if work.matches_detector(detector)), None)
        cause = record.get("cause")
        since: int | None
        if fault:
            state = _classify_fault(fault)
            since = fault.event.since
            sort_key = (_FAULT_PRIORITY, *get_priority_key(record, self._end))
        elif work:
            state = "planned"
            since = work.start
            sort_key = (_PLANNED_PRIORITY, work.start)
            cause = work.kind
        else:
            last_end_time = max((period.end_time or 0 for period in periods), default=None)
            state = "silent" if has_no_readings else "ok"
            since = None if has_no_readings else last_end_time
            sort_key = (
                _NO_READINGS_PRIORITY if has_no_readings else _OK_PRIORITY,
                -(vehicle_count or 0),
                -incident_count,
                shares.usable if shares else 1,
            )
        return DetectorHealth(
            detector=detector,
            name=self._register.get_name(detector),
            group=self._register.get_group(detector),
            state=state,
            since=since,
            availability=shares.availability if shares else None,
            usable=shares.usable if shares else None,
            incidents=incident_count,
            vehicles_affected=vehicle_count,
            area=self._area,
            cause=cause,
            level=next((period.level for period in level_periods if period.end_time is None), None),
            this_week=self._classify_weekly_change(periods),
            acknowledged=record.get("acknowledged", {}).get("until"),
            incident=record.get("incident"),
            sort_key=sort_key,
        )

    def _build_record(self, period: FaultPeriod) -> Record:
        record = build_event_record(self._area, period.event, self._timezone)
        return apply_acks(record, self._acknowledgements, self._now or 0)

    def _is_in_range(self, period: FaultPeriod) -> bool:
        return period.end_time is None or period.end_time > self._start

    def _sum_vehicles_affected(
        self, incident_periods: list[FaultPeriod], level_periods: list[FaultPeriod]
    ) -> float | None:
        """Sum the detector's shares. Returns None if it has periods, but none has an estimate."""
        # An incident that ended in an accepted level is counted in that level's period.
        periods = [
            period for period in incident_periods if not period.event.evidence.get("accepted")
        ]
        periods = list(filter(self._is_in_range, periods + level_periods))
        vehicle_counts = []
        for period in periods:
            total = estimate_affected_vehicles(
                self._build_record(period), period.end_time or self._end
            )
            if total is not None:
                vehicle_counts.append(total / period.detector_count)
        return sum(vehicle_counts) if vehicle_counts or not periods else None

    def _classify_weekly_change(
        self, periods: list[FaultPeriod]
    ) -> Literal["broken", "fixed"] | None:
        week_start = self._end - WEEK
        warned = [period for period in periods if period.warning_time is not None]
        if any(period.end_time is None for period in warned):
            return None if any(period.is_broken_at(week_start) for period in warned) else "broken"
        return "fixed" if any((period.end_time or 0) > week_start for period in warned) else None


def _classify_fault(period: FaultPeriod) -> DetectorState:
    if period.level is not None:
        return "changed"
    if period.event.severity == "info":
        return "suspect"
    return "silent" if period.event.cause == "silent" else "faulty"
