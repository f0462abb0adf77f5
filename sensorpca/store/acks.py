"""Acknowledged incidents: silenced until a date, with a note."""

from typing import Any

from sensorpca.store.database import Database
from sensorpca.stream.incident_ranking import is_detector_fault, sort_by_priority
from sensorpca.util.channels import split_channel
from sensorpca.util.errors import UserError

Record = dict[str, Any]


def acknowledge_incident(
    database: Database, incident: str, until: int, until_text: str, note: str
) -> Record:
    """Silence the open incident whose id contains `incident`, and return its record.

    `until` is the expiry in epoch milliseconds, and `until_text` its display form. Raises UserError
    unless exactly one incident matches.
    """
    database.execute("BEGIN IMMEDIATE")
    open_records = list_open_incidents(database.get("summary"))
    matches = [record for record in open_records if incident in record["incident"]]
    if len(matches) != 1:
        problem = f"{len(matches)} open incidents match" if matches else "no open incident matches"
        raise UserError(f"{problem} {incident!r}; `sensorpca status` lists them")
    (record,) = matches
    subject = {key: record[key] for key in ("area", "kind", "severity", "channels", "groups")}
    ack = {"until": until, "shown": until_text, "note": note, **subject}
    # Supersede the acknowledgements that cover an earlier period of the same fault.
    acks = database.get("acks", {})
    unrelated_acks = {
        incident_id: other_ack
        for incident_id, other_ack in acks.items()
        if apply_acks(record, {incident_id: other_ack}, 0) is record
    }
    database.put("acks", unrelated_acks | {record["incident"]: ack})
    database.commit()
    return record


def list_open_incidents(summary: Record | None) -> list[Record]:
    areas = summary["areas"].values() if summary else ()
    return [record for area in areas for record in area.get("incidents", ())]


def apply_acks(record: Record, acks: dict[str, Record], now: int) -> Record:
    """Return a copy with severity "info" if an unexpired ack covers `record`, else `record`."""
    for incident, ack in acks.items():
        if now < ack["until"] and _is_covered(incident, ack, record):
            annotation = {"until": ack["shown"], "note": ack["note"]}
            return record | {"severity": "info", "acknowledged": annotation}
    return record


def apply_acks_to_summary(database: Database, summary: Record, now: int) -> Record:
    """Return `summary` with acknowledgements applied, and each area's incidents sorted by rank."""
    acks, areas = database.get("acks", {}), {}
    for name, area in summary["areas"].items():
        records = (apply_acks(record, acks, now) for record in area["incidents"])
        areas[name] = area | {"incidents": sort_by_priority(records, area["until"])}
    return summary | {"areas": areas}


def _is_covered(incident: str, ack: Record, record: Record) -> bool:
    """Whether `ack`, which was made for the id `incident`, applies to `record`.

    An acknowledgement covers the detectors that its incident listed when it was made. It persists
    through changes of severity and cause, and through recurrences. It does not apply while the
    incident lists additional detectors, which no operator has reviewed.
    """
    if incident == record["incident"]:
        is_area_wide = not ack["channels"] or ack.get("severity") == "critical"
        if is_area_wide or record["state"] == "closed" or not is_detector_fault(record):
            return True
    elif not record["channels"] or any(ack[key] != record[key] for key in ("area", "kind")):
        return False
    # In a junction outage, low-volume lanes are detected later than the others.
    groups = set(record["groups"]) if ack["kind"] == "feed" else set()
    is_in_groups = bool(groups) and groups <= set(ack.get("groups", ()))
    return is_in_groups or _get_detectors(record) <= _get_detectors(ack)


def _get_detectors(subject: Record) -> set[str]:
    return {split_channel(channel)[0] for channel in subject["channels"]}
