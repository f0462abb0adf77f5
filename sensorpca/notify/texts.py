"""Notification texts. Titles contain no detector names, since few services escape titles."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import date, datetime
from zoneinfo import ZoneInfo

from sensorpca.monitor.drift.daily import Daily
from sensorpca.notify.destinations import Notification
from sensorpca.store.acks import Record
from sensorpca.store.notices import Notice
from sensorpca.stream.records import format_iso_time
from sensorpca.util.text import format_list

_MAX_SECTION_ENTRIES = 15
_MAX_TEXT_LENGTH = 400  # of one incident's message


def build_alert(notices: list[Notice]) -> Notification:
    """Report the changes to critical incidents since the last alert."""
    opened, transient, closed = _partition_notices(notices)
    title = _format_counts({"critical incident": len(opened or notices)})
    if not opened:
        title += " over"
    if areas := sorted({notice.record["area"] for notice in notices} - {"default", ""}):
        title += f" in {format_list(areas)}"
    body = _join_paragraphs(
        _format_section("Critical", opened),
        _format_section("Came and went", transient),
        _format_section("Over", closed),
    )
    return Notification(f"sensorpca: {title}", body, "failure" if opened else "success")


def build_digest(
    day: date,
    notices: list[Notice],
    open_records: list[Record],
    daily_by_area: dict[str, Daily | None],
    problems: list[str],
    timezone: str,
) -> Notification:
    """`daily_by_area` has each area's last complete day. `problems` concern the daemon itself."""
    opened, transient, closed = _partition_notices(notices)
    groups = {"new": opened, "came and went": transient, "over": closed}
    summary = ", ".join(f"{len(group)} {label}" for label, group in groups.items() if group)
    body = _join_paragraphs(
        map(_sanitize_text, problems),
        _format_section("New", opened),
        _format_section("Fixed or over", closed),
        _format_section("Came and went", transient),
        [
            _format_open_counts(open_records),
            *(
                _format_explained_variance(area, daily, timezone)
                for area, daily in daily_by_area.items()
            ),
        ],
    )
    title = f"sensorpca, {_format_date(day)}: {summary or 'nothing new'}"
    return Notification(title, body, "warning" if opened or problems else "info")


def build_test_message(digest_time: str | None, timezone: str) -> Notification:
    body = "This is a test. Critical incidents will come here at once"
    if digest_time:
        body += f", and a digest each day at {digest_time} ({timezone})"
    return Notification("sensorpca: test message", f"{body}.", "info")


def build_storage_alert(reason: str) -> Notification:
    body = (
        f"The daemon {_sanitize_text(reason)} It gives no results and no other alerts until there"
        " is room. Readings wait at the broker, and are lost once its queue is full."
    )
    return Notification("sensorpca: the disk is full or failing", body, "failure")


def build_storage_recovery(start: int, end: int, timezone: str) -> Notification:
    start_text, end_text = (_format_time(format_iso_time(time, timezone)) for time in (start, end))
    body = f"The daemon could not write its state from {start_text} to {end_text}."
    return Notification("sensorpca: the disk can be written again", body, "success")


def _partition_notices(notices: list[Notice]) -> tuple[list[Notice], list[Notice], list[Notice]]:
    """Partition `notices` into (open, opened and closed since the last message, closed only)."""
    return (
        [notice for notice in notices if not notice.closing_record],
        [notice for notice in notices if notice.closing_record and notice.is_new],
        [notice for notice in notices if notice.closing_record and not notice.is_new],
    )


def _format_section(heading: str, notices: list[Notice]) -> list[str]:
    lines = [line for notice in notices[:_MAX_SECTION_ENTRIES] for line in _format_entry(notice)]
    if (omitted_count := len(notices) - _MAX_SECTION_ENTRIES) > 0:
        lines.append(f"… and {omitted_count} more, which the dashboard lists.")
    return [f"{heading}:", *lines] if lines else []


def _format_entry(notice: Notice) -> tuple[str, str]:
    record = notice.record
    ending = notice.closing_record
    # The closing message alone may name neither the fault nor its location.
    messages = dict.fromkeys(
        _sanitize_text(event["message"]) for event in (record, ending) if event
    )
    period = f"Since {_format_time(record['since'])}"
    if ending:
        period = f"From {_format_time(record['since'])} to {_format_time(ending['time'])}"
    return f"• {' Then: '.join(messages)}", f"  {period} ({record['incident']})"


def _format_open_counts(records: list[Record]) -> str:
    status_counts = Counter(
        "ack" if "acknowledged" in record else record["severity"] for record in records
    )
    nouns = {"critical": "critical incident", "warning": "warning", "ack": "acknowledged incident"}
    counts = _format_counts({name: status_counts[status] for status, name in nouns.items()})
    return f"Open now: {counts or 'no warning'}."


def _format_explained_variance(area: str, daily: Daily | None, timezone: str) -> str:
    subject = "Explained variance" if area == "default" else f"Explained variance of {area}"
    if daily is None:
        return f"{subject}: no whole day has been scored yet."
    date_text = _format_date(datetime.fromtimestamp(daily.start // 1000, ZoneInfo(timezone)))
    expected = "" if math.isnan(daily.expected) else f", where {daily.expected:.1%} was expected"
    components = _format_counts({"virtual detector": daily.components})
    return (
        f"{subject} on {date_text}: {daily.explained:.1%}{expected}"
        f" ({components}, coverage {daily.coverage:.0%})."
    )


def _sanitize_text(text: str) -> str:
    """Truncate `text` and join its lines, so that a detector name cannot inject a line."""
    text = " ".join(text.split())
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…"


def _join_paragraphs(*paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, paragraphs)))


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(
        f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count
    )


def _format_date(day: date) -> str:
    return f"{day:%a} {day.day} {day:%b}"


def _format_time(text: str) -> str:
    local_time = datetime.fromisoformat(text)
    return f"{_format_date(local_time)} {local_time:%H:%M}"
