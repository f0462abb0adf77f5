"""Incidents that change while they are open: their order, acknowledgements and log lines."""

import json
import logging

import pytest
from msgspec.structs import replace
from support import MONDAY, run_cli

from sensorpca.config.loading import load_config
from sensorpca.daemon.event_publisher import EventPublisher
from sensorpca.monitor.incidents import Event
from sensorpca.store.acks import acknowledge_incident
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.journal import Outbox
from sensorpca.stream.records import build_event_record, format_iso_time
from sensorpca.util.durations import DAY

NOW = MONDAY + 10 * DAY
SUSPECT = Event(
    incident="one",
    kind="detector",
    cause="low",
    severity="info",
    since=MONDAY,
    time=MONDAY,
    channels=("A1.count",),
    groups=("A",),
)
WARNING = replace(SUSPECT, state="updated", severity="warning")


@pytest.fixture
def database(tmp_path):
    with open_for_writing(tmp_path / FILE_NAME, "run") as database:
        yield database


def save_summary(database, *events):
    area = {"intervals": 1, "channels": 1, "components": 1, "explained": None}
    area |= {"until": format_iso_time(NOW, "UTC")}
    area |= {"incidents": [build_event_record("a", event, "UTC") for event in events]}
    database.put("summary", {"readings": {"read": 0}, "areas": {"a": area}})
    database.commit()


def publish_events(database, *events):
    """Return the published severity of each event, or None if it is suppressed."""
    announcer = EventPublisher(load_config(None, []), database)
    outbox = Outbox(database)
    severities = []
    for event in events:
        last_id = outbox.get_last_id()
        announcer.publish_output("a", event, NOW)
        sent = [
            json.loads(payload)["severity"] for _, (_, payload, _) in outbox.iter_after(last_id, 1)
        ]
        severities += sent or [None]
    return severities


def test_status_sorts_incidents_by_rank(database, tmp_path):
    def build_fault(name, vehicle_count, vehicles_per_day, time):
        evidence = {"vehicles_affected": vehicle_count, "vehicles_a_day": vehicles_per_day}
        return replace(WARNING, incident=name, channels=(name,), evidence=evidence, time=time)

    events = [
        replace(WARNING, incident="outage", kind="feed", severity="critical", channels=()),
        replace(WARNING, incident="drift", kind="drift"),
        build_fault("junction", 2000, 30_000, NOW - 5 * DAY),
        build_fault("loop", 9000, 300, NOW),
        replace(WARNING, incident="uncounted"),
        build_fault("acknowledged", 500_000, 0, NOW),
        SUSPECT,
    ]
    save_summary(database, *events[::-1])
    acknowledge_incident(database, "acknowledged", 2**62, "later", "")
    output = run_cli("status", tmp_path).stdout
    listed_ids = [line.split()[0] for line in output.splitlines() if line.startswith("a-")]
    assert listed_ids == [f"a-{event.incident}" for event in events]
    assert "152,000 vehicles affected" in output and "(1 critical, 4 warning, 2 info)" in output


def test_only_escalations_are_logged_at_their_severity(database, caplog):
    extended = replace(WARNING, channels=("A1.count", "A2.count"))
    downgraded = replace(WARNING, severity="info")
    caplog.set_level(logging.INFO, "sensorpca")
    publish_events(database, SUSPECT, WARNING, WARNING, extended, WARNING, downgraded, WARNING)
    save_summary(database, WARNING)
    publish_events(database, WARNING, replace(WARNING, state="closed"))  # after a restart
    assert "".join(record.levelname[0] for record in caplog.records) == "IWIWIIWII"


@pytest.mark.parametrize(
    ("changes", "expected_severity"),
    [
        ({}, None),
        ({"cause": "silent", "channels": ("A1.count", "A1.speed")}, None),
        ({"channels": ("A1.count", "A2.count")}, "warning"),
        ({"state": "closed"}, "info"),
        ({"incident": "two", "state": "open", "channels": ("A1.speed",)}, "info"),
        ({"incident": "two"}, None),
        ({"incident": "two", "channels": ("A2.count",)}, "warning"),
        ({"incident": "two", "kind": "traffic"}, "warning"),
    ],
)
def test_acknowledgement_covers_only_the_listed_detectors(database, changes, expected_severity):
    save_summary(database, SUSPECT)
    acknowledge_incident(database, "one", NOW + DAY, "tomorrow", "")
    assert publish_events(database, replace(WARNING, **changes)) == [expected_severity]


def test_an_acknowledged_junction_covers_its_other_lanes_but_no_other_junction(database):
    outage = replace(WARNING, kind="feed", cause="silent")
    save_summary(database, outage)
    acknowledge_incident(database, "one", NOW + DAY, "tomorrow", "")
    lanes = replace(outage, channels=("A1.count", "A2.count"))
    junctions = replace(outage, channels=("A1.count", "B1.count"), groups=("A", "B"))
    assert publish_events(database, lanes, junctions) == [None, "warning"]
