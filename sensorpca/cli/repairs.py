"""The `detectors` command, which lists the detectors in order of repair priority."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, get_args

from typer import Option

from sensorpca.cli import options, terminal
from sensorpca.util.errors import UserError
from sensorpca.util.text import format_list, format_number

if TYPE_CHECKING:
    from sensorpca.analysis.detector_health.repairs import DetectorHealth
    from sensorpca.views.data.area import AreaView

_MAX_LISTED_NAMES = 12


def detectors(
    folder: options.StoreDirectory,
    days: Annotated[float, Option(help="The period: the last so many days of the data.")] = 30,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE.csv", help="Write all detectors to it.")
    ] = None,
) -> None:
    """List the detectors' health, the worst first."""
    from sensorpca.analysis.detector_health.repairs import build_repair_list
    from sensorpca.store.database import find_store_path, open_for_reading
    from sensorpca.store.files.atomic_write import write_atomically
    from sensorpca.store.files.output_types import LISTING
    from sensorpca.views.data.area import StoreSnapshot

    with (
        write_atomically({out: LISTING} if out else {}, [find_store_path(folder)]) as outputs,
        terminal.redirect_messages(out),
        open_for_reading(folder) as database,
    ):
        if database.get("owner") == "fit":
            raise UserError(f"{folder} holds a fit, which is not monitored: `replay` the logs")
        store = StoreSnapshot(database)
        all_records: list[DetectorHealth] = []
        for area_name in store.area_summaries:
            area = store.create_area_view(area_name, days)
            records = build_repair_list(
                database, area.name, area.start, area.end, area.clock.step, store.now
            )
            _print_area_health(area, records)
            all_records += records
        if out:
            all_records.sort(key=lambda health: health.sort_key)
            with outputs.open_file(out) as file:
                _write_csv(all_records, database.get("timezone"), file)


def _print_area_health(area: AreaView, records: list[DetectorHealth]) -> None:
    from sensorpca.analysis.detector_health.repairs import DetectorState

    if not records:
        print(f"{area.name}: no interval has closed yet")
        return
    state_counts = Counter(health.state for health in records)
    state_summary = ", ".join(
        f"{state_counts[state]:,} {state}"
        for state in get_args(DetectorState)
        if state_counts[state]
    )
    period = f"{area.clock.format_time(area.start)} to {area.clock.format_time(area.end)}"
    print(f"{area.name}, {period}: {state_summary}")
    group_sizes = Counter(health.group for health in records)
    for change, title in ("broken", "Newly broken"), ("fixed", "Fixed"):
        changed = (health for health in records if health.this_week == change)
        labels = (
            _format_row_label(members, group_sizes, area)
            for members in _group_records(changed, key=lambda _: None)
        )
        print(f"{title} this week: {format_list(labels, _MAX_LISTED_NAMES) or 'none'}")
    row_groups = _group_records(
        (health for health in records if health.state != "ok"),
        key=lambda health: (health.incident, health.state, _format_notes(health)),
    )
    if row_groups:
        print()
        terminal.print_table(
            ("detector", "state", "since", "available", "usable", "incidents", "vehicles", ""),
            (
                [_format_row_label(members, group_sizes, area), *_format_cells(members, area)]
                for members in row_groups
            ),
        )


def _group_records(
    records: Iterable[DetectorHealth], key: Callable[[DetectorHealth], Hashable]
) -> list[list[DetectorHealth]]:
    """Combine the detectors that share a group and a `key`: a crew visits a junction only once."""
    groups = defaultdict(list)
    for health in records:
        groups[health.group, None if health.group else health.detector, key(health)].append(health)
    return list(groups.values())


def _format_row_label(
    members: list[DetectorHealth], group_sizes: Counter[str | None], area: AreaView
) -> str:
    if len(members) == 1:
        return area.register.format_label(members[0].detector)
    return f"{members[0].group} ({len(members)} of {group_sizes[members[0].group]})"


def _format_cells(members: list[DetectorHealth], area: AreaView) -> list[object]:
    first = members[0]
    vehicle_counts = [
        health.vehicles_affected for health in members if health.vehicles_affected is not None
    ]
    return [
        first.state,
        first.since and f"{area.clock.to_datetime(first.since):%Y-%m-%d %H:%M}",
        _format_mean_share([health.availability for health in members]),
        _format_mean_share([health.usable for health in members]),
        max(health.incidents for health in members),
        f"{sum(vehicle_counts):,.0f}" if vehicle_counts else None,
        _format_notes(first),
    ]


def _format_mean_share(shares: list[float | None]) -> str | None:
    """Return the mean as a percentage, or None if any share is unknown."""
    return None if None in shares else f"{sum(filter(None, shares)) / len(shares):.1%}"


def _format_notes(health: DetectorHealth) -> str:
    notes = [
        health.state not in ("changed", health.cause) and health.cause,
        health.level is not None and f"at {format_number(100 * health.level)}% of its old level",
        health.this_week == "broken" and "new",
        health.acknowledged and f"acknowledged until {health.acknowledged.partition('T')[0]}",
    ]
    return ", ".join(note for note in notes if note)


def _write_csv(records: list[DetectorHealth], timezone: str, file: BinaryIO) -> None:
    import polars as pl

    from sensorpca.analysis import result_tables
    from sensorpca.store.files.output_types import REPAIR_COLUMNS
    from sensorpca.stream.records import format_iso_time

    columns = {name: [getattr(health, name) for health in records] for name in REPAIR_COLUMNS}
    columns["since"] = [time and format_iso_time(time, timezone) for time in columns["since"]]
    table = pl.DataFrame(columns, strict=False).with_columns(
        pl.col("availability", "usable", "level").cast(float).round(4),
        pl.col("vehicles_affected").cast(float).round().cast(int),
    )
    result_tables.write_result_csv([table], file)
