import math
import zlib

import pytest
from msgspec.structs import replace
from support import MONDAY

from sensorpca.monitor.incidents import Condition, IncidentTracker
from sensorpca.util.durations import HOUR

CONDITION = Condition(
    kind="detector",
    cause="zero",
    severity="info",
    since=MONDAY,
    time=MONDAY + 2 * HOUR,
    channels=("a.count",),
    evidence={"expected": 100.0, "observed": 0.0},
    message="first",
)
LATER_CONDITION = replace(CONDITION, since=MONDAY + HOUR, time=MONDAY + 5 * HOUR, message="second")


@pytest.fixture
def tracker():
    """A tracker in which `CONDITION` is open as "key", without pending events."""
    tracker = IncidentTracker()
    tracker.report_condition("key", CONDITION)
    tracker.pop_events()
    return tracker


def test_a_new_condition_opens_an_incident_whose_id_depends_only_on_the_data():
    tracker = IncidentTracker()
    tracker.report_condition(tracker.create_key(), CONDITION)
    checksum = zlib.crc32(b"('zero', ('a.count',))") & 0xFFFF
    expected = replace(CONDITION, incident=f"detector-20240108-020000-{checksum:04x}")
    assert tracker.pop_events() == list(tracker.open.values()) == [expected]
    assert tracker.pop_events() == []


def test_clearing_an_unknown_key_emits_nothing(tracker):
    tracker.clear_condition("other key", MONDAY, "cleared")
    assert tracker.pop_events() == [] and list(tracker.open) == ["key"]


def test_an_unchanged_condition_emits_nothing(tracker):
    opening = tracker.open["key"]
    tracker.report_condition("key", replace(LATER_CONDITION, evidence={"expected": 7.0}))
    assert tracker.pop_events() == [] and tracker.open == {"key": opening}


@pytest.mark.parametrize(
    "changes", [{"cause": "silent"}, {"severity": "warning"}, {"channels": ("b.count",)}, {}]
)
def test_a_changed_or_forced_report_updates_the_incident_and_keeps_its_onset(tracker, changes):
    incident_id = tracker.open["key"].incident
    condition = replace(LATER_CONDITION, **changes)
    tracker.report_condition("key", condition, force=not changes)
    expected = replace(condition, incident=incident_id, state="updated", since=MONDAY)
    assert tracker.pop_events() == [expected] and tracker.open == {"key": expected}


def test_clearing_closes_the_incident_and_merges_the_evidence(tracker):
    expected = replace(
        tracker.open["key"],
        state="closed",
        time=MONDAY + 9 * HOUR,
        message="cleared",
        evidence={"expected": 100, "observed": 98, "lasted": 9},
    )
    tracker.clear_condition("key", MONDAY + 9 * HOUR, "cleared", {"observed": 98, "lasted": 9})
    assert tracker.pop_events() == [expected] and tracker.open == {}


def test_a_cleared_key_opens_a_new_incident(tracker):
    tracker.clear_condition("key", MONDAY + 3 * HOUR, "cleared")
    tracker.report_condition("key", LATER_CONDITION)
    closing, opening = tracker.pop_events()
    assert (opening.state, opening.since) == ("open", LATER_CONDITION.since)
    assert opening.incident != closing.incident


def test_equal_conditions_that_are_open_together_get_distinct_ids():
    tracker = IncidentTracker()
    for _ in range(3):
        tracker.report_condition(tracker.create_key(), CONDITION)
    assert len({event.incident for event in tracker.pop_events()}) == 3


@pytest.mark.parametrize(("message", "expected_message"), [(None, "first"), ("done", "done")])
def test_an_instant_opens_and_closes_at_the_same_time(message, expected_message):
    tracker = IncidentTracker()
    tracker.report_instant(CONDITION, message)
    opening, closing = tracker.pop_events()
    assert opening == replace(CONDITION, incident=opening.incident)
    assert closing == replace(opening, state="closed", message=expected_message)
    assert tracker.open == {}


def test_repeat_open_events_replaces_the_pending_events(tracker):
    tracker.report_condition("key", LATER_CONDITION, force=True)
    tracker.report_instant(CONDITION)
    tracker.repeat_open_events()
    assert [(event.state, event.message) for event in tracker.pop_events()] == [("open", "second")]


def test_evidence_is_finite_and_has_four_significant_digits():
    evidence = {"large": 123456.0, "third": 1 / 3, "tiny": 1e-15, "nan": math.nan, "inf": math.inf}
    tracker = IncidentTracker()
    tracker.report_condition("key", replace(CONDITION, evidence=evidence))
    assert tracker.open["key"].evidence == {"large": 123500, "third": 0.3333, "tiny": 0}
