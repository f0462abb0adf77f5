"""Each area's planned work, stored so that readers of the store need no config."""

import msgspec

from sensorpca.store.database import Database
from sensorpca.store.records.history import History
from sensorpca.stream.results import Results
from sensorpca.util.planned_work import PlannedWork, WorkPlan


def load_plan(database: Database, area: str) -> WorkPlan:
    """Load past, current and future work, sorted by start time."""
    return msgspec.convert(database.get(f"planned in {area}", []), WorkPlan)


def save_plan(database: Database, area: str, plan: WorkPlan) -> None:
    """Store `plan`. Work removed from the config is retained where it overlaps the history."""
    time_range = History(database).get_time_range(Results, area)
    history_start, history_end = (time_range[0], time_range[1] + 1) if time_range else (0, 0)
    past_work = [
        msgspec.structs.replace(work, end=min(work.end, history_end))
        for work in load_plan(database, area)
        if work.has_overlap(history_start, history_end)
        and not any(_is_edit_of(work, new_work) for new_work in plan)
    ]
    ordered = sorted([*past_work, *plan], key=lambda work: work.start)
    database.put(f"planned in {area}", msgspec.to_builtins(ordered))


def _is_edit_of(old: PlannedWork, new: PlannedWork) -> bool:
    return old.detectors == new.detectors and old.has_overlap(new.start, new.end)
