"""The notifier and its store with a fake clock, sending to local servers."""

import logging
import sys
from contextlib import ExitStack
from datetime import date, datetime

import msgspec
import pytest
from notification_servers import SECRET
from support import MONDAY, wait_until

from sensorpca.config.loading import load_config
from sensorpca.daemon.notifier import Notifier
from sensorpca.monitor.drift.daily import Daily
from sensorpca.monitor.incidents import Event, IncidentTracker
from sensorpca.notify.destinations import Notification, load_destinations
from sensorpca.notify.settings import NotifySettings
from sensorpca.store.acks import acknowledge_incident
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.health import Problem
from sensorpca.store.records.history import History
from sensorpca.stream.records import build_event_record
from sensorpca.util.durations import DAY, HOUR, MINUTE, SECOND
from sensorpca.util.errors import UserError

NOON = MONDAY + 11 * HOUR  # in Berlin
MORNING = NOON + 19 * HOUR


class NotifierHarness:
    """Drives a notifier as the daemon's main loop does."""

    def __init__(self, database, settings):
        self.database = database
        self.now = NOON
        self.tracker = IncidentTracker()
        self.keys = {}  # by incident id
        self.config = load_config(None, ["timezone=Europe/Berlin", "notify={}", *settings])
        self.set_connected(True)
        self.restart_notifier()
        self.flush_events()

    def restart_notifier(self):
        destinations = load_destinations(self.config.notify)
        self.notifier = Notifier(self.config, destinations, self.database, self.now)

    def set_connected(self, is_connected):
        problems = [] if is_connected else [Problem("Not listening: lost the broker.")]
        self.database.put("health", {"connected": is_connected, "problems": problems})

    def open_incident(self, message, severity="critical", **fields):
        fields |= {"since": self.now, "time": self.now, "severity": severity}
        key = self.tracker.create_key()
        self.tracker.report_condition(
            key, Event(kind="detector", cause=message, message=message, **fields)
        )
        incident_id = self.tracker.open[key].incident
        self.keys[incident_id] = key
        self.flush_events()
        return incident_id

    def update_incident(self, incident_id, **changes):
        key = self.keys[incident_id]
        condition = msgspec.structs.replace(self.tracker.open[key], time=self.now, **changes)
        self.tracker.report_condition(key, condition, force=True)
        self.flush_events()

    def close_incident(self, incident_id, message="Working again."):
        self.tracker.clear_condition(self.keys[incident_id], self.now, message)
        self.flush_events()

    def flush_events(self):
        for event in self.tracker.pop_events():
            self.notifier.record_event("default", event, self.now)
        records = [
            build_event_record("default", event, "Europe/Berlin")
            for event in self.tracker.open.values()
        ]
        self.database.put("summary", {"areas": {"default": {"incidents": records, "until": None}}})
        self.database.commit()

    def run_at(self, time):
        self.now = time
        self.notifier.dispatch_notifications(time)
        self.notifier.wait_for_deliveries(30, time)

    def advance_clock(self, duration=SECOND):
        self.run_at(self.now + duration)


@pytest.fixture
def create_harness(tmp_path, monkeypatch):
    with ExitStack() as stack:

        def create(urls, *settings):
            monkeypatch.setenv("SENSORPCA_NOTIFY", urls)
            return NotifierHarness(
                stack.enter_context(open_for_writing(tmp_path / FILE_NAME, "run")), settings
            )

        yield create


def get_titles(webhook):
    return [request["title"].removeprefix("sensorpca") for request in webhook.accepted]


def test_critical_incident_alerts_once_on_open_and_on_close(create_harness, webhook, mailbox):
    harness = create_harness(f"{webhook.url}, {mailbox.url}")
    incident_id = harness.open_incident("All is dark.", "info")
    harness.update_incident(incident_id, severity="warning")
    harness.advance_clock()
    assert not webhook.accepted
    harness.update_incident(incident_id, severity="critical")
    harness.advance_clock()
    harness.update_incident(incident_id, channels=("A.count",))
    harness.restart_notifier()
    harness.advance_clock(HOUR)
    harness.close_incident(incident_id)
    harness.advance_clock()
    harness.advance_clock()
    assert get_titles(webhook) == [": 1 critical incident", ": 1 critical incident over"]
    assert [mail["subject"] for mail in mailbox.accepted] == [
        request["title"] for request in webhook.accepted
    ]
    assert webhook.accepted[1]["message"].splitlines() == [
        "Over:",
        "• All is dark. Then: Working again.",
        f"  From Mon 8 Jan 12:00 to Mon 8 Jan 13:00 (default-{incident_id})",
    ]


def test_digest_lists_new_and_closed_warnings_and_explained_variance(create_harness, webhook):
    harness = create_harness(webhook.url)
    persistent_id = harness.open_incident("A is low.", "info")
    transient_id = harness.open_incident("B is low.", "warning")
    harness.close_incident(harness.open_incident("A passing jam.", "info"))
    harness.open_incident("Still only a doubt.", "info")
    harness.update_incident(persistent_id, severity="warning")
    harness.close_incident(transient_id, "B is well.")
    History(harness.database).add_output("default", Daily(MONDAY - HOUR, 0.912, 0.92, 6, 0.98))
    harness.run_at(MORNING - SECOND)
    assert not webhook.accepted
    harness.run_at(MORNING)
    assert [line for line in webhook.accepted[0]["message"].splitlines() if line[:1] != " "] == [
        *("New:", "• A is low.", "", "Came and went:", "• B is low. Then: B is well.", ""),
        "Open now: 1 warning.",
        "Explained variance on Mon 8 Jan: 91.2%, where 92.0% was expected"
        " (6 virtual detectors, coverage 98%).",
    ]
    harness.restart_notifier()
    harness.advance_clock(HOUR)
    harness.run_at(MORNING + DAY)
    harness.close_incident(persistent_id)
    harness.run_at(MORNING + 5 * DAY)  # as after several days of downtime
    harness.advance_clock()
    assert get_titles(webhook) == [
        ", Tue 9 Jan: 1 new, 1 came and went",
        ", Wed 10 Jan: nothing new",
        ", Sun 14 Jan: 1 over",
    ]


def test_long_digest_is_truncated_by_rank(create_harness, webhook):
    harness = create_harness(webhook.url)
    for vehicles in range(40):
        harness.open_incident(
            f"{vehicles} lost.", "warning", evidence={"vehicles_affected": vehicles}
        )
    harness.run_at(MORNING)
    lines = webhook.accepted[0]["message"].splitlines()
    assert lines[1:30:2] == [f"• {vehicles} lost." for vehicles in range(39, 24, -1)]
    assert "and 25 more" in lines[31]


@pytest.mark.parametrize("transition_date", ["2027-03-28", "2027-10-31"])
def test_dst_transition_neither_skips_nor_repeats_digest(transition_date):
    start = 1000 * int(datetime.fromisoformat(f"{transition_date}T00:00+02:00").timestamp())
    settings = NotifySettings(digest="02:30")
    days = [
        settings.get_last_digest_date(start + index * 10 * MINUTE, "Europe/Berlin")
        for index in range(100)
    ]
    assert days[0] < days[-1] == max(days) == date.fromisoformat(transition_date)


def test_failed_delivery_is_retried_per_destination_across_restart(
    create_harness, webhook, mailbox
):
    harness = create_harness(f"{webhook.url} {mailbox.url}", "notify.digest=null")
    webhook.status = 503
    harness.open_incident("All is dark.")
    for _ in range(24 * 6):
        harness.advance_clock(10 * MINUTE)
    assert 24 <= webhook.request_count <= 30
    assert harness.database.get("notify_failures") == [
        "Could not send an alert to URL 1 (JSON): the server answered with status 503."
    ]
    harness.restart_notifier()
    webhook.status = 200
    harness.advance_clock(HOUR)
    harness.advance_clock(HOUR)
    assert len(webhook.accepted) == len(mailbox.accepted) == 1
    assert harness.database.get("notify_failures") == []


def test_alert_rate_limit_persists_across_restarts(create_harness, webhook):
    harness = create_harness(webhook.url, "notify.digest=null")
    for number in range(60):
        incident_id = harness.open_incident(f"Outage {number}.")
        harness.advance_clock(MINUTE)
        harness.close_incident(incident_id)
        harness.advance_clock(MINUTE)
        harness.restart_notifier()
    assert len(webhook.accepted) == 6 + 1
    harness.open_incident("The last outage.")
    harness.advance_clock(HOUR)
    last = webhook.accepted[-1]["message"]
    assert last.startswith("Critical:\n• The last outage.") and "and 14 more" in last


def test_retry_backoff_persists_across_crashes_during_delivery(create_harness, webhook):
    harness = create_harness(webhook.url)
    harness.open_incident("All is dark.")
    webhook.responses_enabled.clear()
    for second in range(60):
        harness.restart_notifier()
        harness.notifier.dispatch_notifications(
            NOON + second * SECOND
        )  # then crashes before the response
    wait_until(lambda: webhook.request_count == 3)  # at 0, 10 and 40 s
    webhook.responses_enabled.set()
    assert wait_until(lambda: len(webhook.accepted) == webhook.request_count == 3)


def test_acknowledged_incidents_are_suppressed_until_expiry(create_harness, webhook):
    harness = create_harness(webhook.url)
    closed_id = harness.open_incident("Ends.")
    critical_id = harness.open_incident("Lasts.")
    warning_id = harness.open_incident("Warns.", "warning")
    for incident_id in (closed_id, critical_id, warning_id):
        acknowledge_incident(harness.database, incident_id, MORNING + HOUR, "", "")
    harness.advance_clock()
    harness.close_incident(closed_id)
    harness.run_at(MORNING)
    assert get_titles(webhook) == [", Tue 9 Jan: nothing new"]
    assert "Open now: 2 acknowledged incidents." in webhook.accepted[0]["message"]
    harness.advance_clock(HOUR)
    harness.advance_clock(DAY)
    assert get_titles(webhook)[1:] == [": 1 critical incident", ", Wed 10 Jan: 2 new"]


def test_broker_outage_is_critical_after_15_minutes(create_harness, webhook):
    harness = create_harness(webhook.url)
    harness.set_connected(False)
    harness.advance_clock(14 * MINUTE)
    assert not webhook.accepted
    harness.advance_clock(MINUTE)
    harness.restart_notifier()
    harness.advance_clock(HOUR)
    harness.set_connected(True)
    harness.advance_clock()
    assert get_titles(webhook) == [": 1 critical incident", ": 1 critical incident over"]
    assert "lost the broker" in webhook.accepted[0]["message"]


def test_digest_includes_problems_stored_as_plain_strings(create_harness, webhook):
    harness = create_harness(webhook.url)
    harness.database.put("health", {"connected": True, "problems": ["The area a fails: X."]})
    harness.run_at(MORNING)
    assert "The area a fails: X." in webhook.accepted[0]["message"]


def test_backward_clock_step_does_not_block_deliveries(create_harness, webhook):
    harness = create_harness(webhook.url)
    harness.open_incident("Dated next year.")
    harness.run_at(NOON + 365 * DAY)
    harness.advance_clock()
    harness.run_at(NOON)
    harness.open_incident("Dated today.")
    harness.advance_clock(HOUR)
    harness.run_at(MORNING)
    assert get_titles(webhook)[2:] == [": 1 critical incident", ", Tue 9 Jan: 1 new"]


def test_markup_in_names_is_escaped(create_harness, webhook, mailbox):
    harness = create_harness(f"{webhook.url}?format=markdown {mailbox.url}&format=html")
    harness.open_incident("<b>Mill</b> [Lane](x) @everyone\nOver: Straße")
    harness.advance_clock()
    html = mailbox.accepted[0].get_body(["html"]).get_content()
    assert "&lt;b&gt;Mill" in html and "<b>" not in html and "Straße" in html
    markdown = webhook.accepted[0]["message"]
    assert r"\[Lane\]" in markdown and "@everyone" not in markdown and "\nOver" not in markdown


def test_urls_are_neither_logged_nor_stored(
    create_harness, webhook, mailbox, tmp_path, caplog, capfd
):
    caplog.set_level(1)
    caplog.set_level(logging.CRITICAL, "mail.log")  # the test's own mail server
    caplog.handler.setLevel(1)
    webhook.status = 401
    harness = create_harness(f"{webhook.url} {mailbox.url.replace(SECRET, f'{SECRET}x')}")
    harness.open_incident("All is dark.")
    harness.advance_clock()
    assert "status 401" in caplog.text and "or the login" in caplog.text
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir()).decode("latin-1")
    for part in (SECRET, "127.0.0.1", "example.org"):
        assert part not in caplog.text + stored + "".join(capfd.readouterr())


def test_urls_file_accepts_bom_crlf_and_comments(tmp_path, webhook):
    (path := tmp_path / "urls").write_text(f"\ufeff# was: json://old\r\n\r\n{webhook.url}\r\n")
    (destination,) = load_destinations(NotifySettings(urls_file=str(path)))
    assert destination.send(Notification("a", "b", "info")) is None and len(webhook.accepted) == 1


@pytest.mark.parametrize(
    ("setting", "urls", "message"),
    [
        ("notify={}", "", "no URL in the environment variable SENSORPCA_NOTIFY"),
        ("notify={}", f"json://localhost nosuch://{SECRET}", "does not accept URL 2"),
        ("notify={}", SECRET, "URL 1 in .* is malformed"),
        (f"notify.urls_env=json://{SECRET}", "", "URLs are secrets"),
        (f"notify.urls_file=json://{SECRET}", "", "URLs are secrets"),
        (f"notify.urls=json://{SECRET}", "", "did you mean notify.urls_env"),
        (f"notify=json://{SECRET}", "", "notify: Expected `object"),
        ("notify.digest=25:00", "", "a time of day"),
    ],
)
def test_config_errors_omit_url(monkeypatch, setting, urls, message):
    monkeypatch.setenv("SENSORPCA_NOTIFY", urls)
    with pytest.raises(UserError, match=message) as exc_info:
        load_destinations(load_config(None, [setting]).notify)
    assert SECRET not in str(exc_info.value)


def test_digest_time_parses_without_quotes():
    assert load_config(None, ["notify.digest=17:30"]).notify.digest == "17:30"


def test_missing_apprise_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(UserError, match=r"\.\[notify\]"):
        load_destinations(NotifySettings())
