"""The repair list, from synthetic events and from a replay."""

import numpy as np
import polars as pl
import pytest
from feeds import Feed
from msgspec.structs import replace
from support import MONDAY, run_cli

from sensorpca.analysis.detector_health.repairs import build_repair_list
from sensorpca.monitor.incidents import Event
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.records.history import History
from sensorpca.store.records.retention import AreaProgress, RetentionSettings, prune_store
from sensorpca.store.register import save_register
from sensorpca.stream.results import Availability, Results
from sensorpca.util.durations import DAY, HOUR, Duration
from sensorpca.util.register import Detector, Register

DAY_COUNT = 60
CHANNELS = tuple(f"{name}.count" for name in ("J1", "J2", "A", "B", "C", "D"))


def get_day_start(day_index):
    return MONDAY + round(day_index * DAY)


class SyntheticStore:
    """Sixty days of stored history. All detectors report unless `observed_mask` is cleared."""

    def __init__(self, database):
        self.database = database
        self.history = History(database)
        self.observed_mask = np.ones((DAY_COUNT * 24, len(CHANNELS)), bool)

    def add_fault(
        self, detectors, since, until=None, vehicles_per_day=100, closing_evidence=(), **fields
    ):
        """Store an incident of the space-separated detectors. `since` and `until` are days."""
        channels = tuple(f"{detector}.count" for detector in detectors.split())
        evidence = {"vehicles_affected": 0, "vehicles_a_day": vehicles_per_day}
        defaults = {"incident": f"{detectors}-{since}", "kind": "detector", "cause": "low"}
        event = Event(
            **defaults | fields,
            since=get_day_start(since),
            time=get_day_start(since),
            channels=channels,
            evidence=evidence,
        )
        self.history.add_output("a", event)
        if until:
            evidence = (
                evidence
                | {"vehicles_affected": vehicles_per_day * (until - since)}
                | dict(closing_evidence)
            )
            self.history.add_output(
                "a", replace(event, state="closed", time=get_day_start(until), evidence=evidence)
            )
        return event

    def add_accepted_level(self, detector, since, gain, vehicles_per_day=100):
        self.add_fault(detector, since, since + 7, vehicles_per_day, {"gain": gain, "accepted": 1})

    def list_health(self, start=30, end=DAY_COUNT):
        times = get_day_start(0) + HOUR * np.arange(DAY_COUNT * 24)
        empty = np.zeros((DAY_COUNT * 24, 0))
        if not self.history.load_extent("a"):
            self.history.add_output("a", Results(times, times * 0, None, empty, empty))
            self.history.add_output(
                "a", Availability(times, CHANNELS, self.observed_mask, self.observed_mask)
            )
        rows = build_repair_list(self.database, "a", get_day_start(start), get_day_start(end), HOUR)
        return {health.detector: health for health in rows}


@pytest.fixture
def store(tmp_path):
    with open_for_writing(tmp_path / FILE_NAME, "run") as database:
        yield SyntheticStore(database)


def test_retired_silent_junction_ranks_above_overcounting_detector(store):
    store.observed_mask[20 * 24 :, :2] = False
    store.add_fault("J1 J2", 20, 34, 1000, kind="feed", cause="silent")
    store.add_fault("A", 55, vehicles_per_day=5000, cause="high")
    store.add_fault("B", 10, vehicles_per_day=90_000, severity="info")
    store.add_fault("C", 54, 56)
    store.add_fault("J1 J2 A B C D", 40, 41, kind="feed", cause="silent", severity="critical")
    entries = store.list_health()
    assert [(entry.detector, entry.state, entry.this_week) for entry in entries.values()] == [
        ("J1", "silent", None),
        ("J2", "silent", None),
        ("A", "faulty", "broken"),
        ("B", "suspect", None),
        ("C", "ok", "fixed"),
        ("D", "ok", None),
    ]
    assert (entries["J1"].since, entries["J1"].vehicles_affected) == (
        get_day_start(20),
        40 * 1000 / 2,
    )
    assert (entries["C"].vehicles_affected, entries["D"].incidents) == (200, 0)


def test_retired_detector_is_fixed_when_readings_resume(store):
    store.observed_mask[10 * 24 : 57 * 24, 2] = False
    store.add_fault("A", 10, 24, cause="silent")
    health = store.list_health()["A"]
    assert (health.state, health.since, health.this_week) == ("ok", get_day_start(57), "fixed")
    assert health.availability == 3 / 30
    assert store.list_health(20, 50)["A"].state == "silent"


def test_fault_period_ends_when_incident_drops_the_detector(store):
    event = store.add_fault("A B", 40)
    store.history.add_output(
        "a", replace(event, state="updated", time=get_day_start(58), channels=("B.count",))
    )
    for since in (5, 35, 45):
        store.add_fault("B", since, since + 1)
    entries = store.list_health()
    assert (entries["A"].state, entries["A"].this_week, entries["A"].incidents) == (
        "ok",
        "fixed",
        1,
    )
    assert (entries["B"].state, entries["B"].this_week, entries["B"].incidents) == (
        "faulty",
        None,
        3,
    )


def test_accepted_level_stays_listed_until_restored(store):
    store.add_accepted_level("A", 3, 0.01, vehicles_per_day=990)
    store.add_accepted_level("B", 3, 0.01)
    store.add_accepted_level("B", 50, 80)
    store.add_accepted_level("C", 3, 0.5, vehicles_per_day=50)
    store.add_accepted_level("C", 23, 0.5, vehicles_per_day=25)
    store.add_accepted_level("D", 3, 1.5, vehicles_per_day=9000)
    store.list_health()
    settings = RetentionSettings(history=Duration(20 * DAY))
    prune_store(
        store.database,
        settings,
        {"a": AreaProgress(get_day_start(DAY_COUNT), DAY_COUNT * DAY)},
        0,
        0,
    )
    entries = store.list_health()
    assert [(entry.detector, entry.state, entry.level) for entry in entries.values()][:4] == [
        ("A", "changed", 0.01),
        ("C", "changed", 0.25),
        ("D", "changed", 1.5),
        ("B", "ok", None),
    ]
    assert entries["B"].this_week == "fixed" and entries["A"].since == get_day_start(3)
    assert entries["A"].vehicles_affected == pytest.approx(57 * 990)
    assert entries["C"].vehicles_affected == pytest.approx(27 * 50 + 30 * 75)


def test_renamed_detector_has_one_entry(store):
    save_register(store.database, "a", Register((Detector("B", "Mill Lane", was="A"),)))
    store.observed_mask[40 * 24 :, 2] = store.observed_mask[: 43 * 24, 3] = False
    store.add_fault("A", 32, 33)
    entries = store.list_health()
    assert "A" not in entries
    assert (entries["B"].name, entries["B"].availability, entries["B"].incidents) == (
        "Mill Lane",
        0.9,
        1,
    )


@pytest.mark.slow
def test_availability_shares_match_replayed_log(tmp_path):
    hours = np.arange(12 * 24)
    rng = np.random.default_rng(0)
    level = 200 + 150 * np.sin(hours * np.pi / 12)
    table = {f"{name}.count": rng.poisson(level) * 1.0 for name in ("=A", *"BCDEF")}
    table["C.speed"] = np.where(hours % 2, np.nan, rng.normal(50, 2, len(hours)))
    table["=A.count"][-48:] = np.nan
    table["B.count"][-100] = -5
    log = pl.DataFrame({"time": MONDAY + hours * HOUR, **table}, nan_to_null=True)
    # The gap is so long that no rows are stored for it.
    pl.concat([log[:60], log[110:]]).write_csv(tmp_path / "log.csv")
    run_cli("replay", tmp_path / "log.csv", "--set=model.warm_up=2d", "--out", tmp_path / "out")
    with open_for_writing(tmp_path / "out" / FILE_NAME, None) as database:
        closing_event = Event(
            kind="detector",
            cause="low",
            state="closed",
            since=get_day_start(1),
            time=get_day_start(8),
        )
        closing_event = replace(
            closing_event, channels=("D.count",), evidence={"accepted": 1, "gain": 0.01}
        )
        History(database).add_output("default", closing_event)
        database.commit()
    stdout = run_cli(
        "detectors", tmp_path / "out", "--days", 10, "--out", tmp_path / "list.csv"
    ).stdout
    rows = {row["detector"]: row for row in pl.read_csv(tmp_path / "list.csv").to_dicts()}
    assert (rows["'=A"]["state"], rows["D"]["state"]) == ("silent", "changed")
    assert "Newly broken this week: " in stdout and "at 1% of its old level" in stdout
    for name, observed_count, trusted_count in ("'=A", 142, 142), ("B", 190, 189), ("C", 190, 190):
        shares = rows[name]["availability"], rows[name]["usable"]
        assert shares == pytest.approx((observed_count / 240, trusted_count / 240), abs=1e-4)
    warm_start_state = Feed("interval=1h", warm_start=tmp_path / "out").pipeline.pending_writes
    assert warm_start_state.accepted_events == {"default": [closing_event]}
