"""Commands that run or administer the daemon."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sensorpca.cli import incidents, options, terminal
from sensorpca.store.database import find_store_path, open_for_reading, open_for_writing
from sensorpca.store.health import get_wall_time
from sensorpca.util.durations import Duration
from sensorpca.util.errors import UserError


def demo(
    duration: Annotated[str | None, Option(help="Stop after this long, such as 30s.")] = None,
) -> None:
    """Watch a simulated city through an embedded broker and the daemon."""
    try:
        seconds = Duration.parse(duration) / 1000 if duration else None
    except ValueError as error:
        raise UserError(f"--duration: {error}") from None
    options.prepare_command(None, None)
    from sensorpca.cli.demo import run_demo

    run_demo(seconds, terminal.install_stop_handlers())


def run(
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    warm_start: Annotated[
        Path | None, Option(metavar="DIR", help="Begin from the model of a replay or a fit.")
    ] = None,
    areas: Annotated[
        list[str] | None,
        Option("--area", metavar="NAME", help="Run only this area. May be repeated."),
    ] = None,
) -> None:
    """Reduce a live MQTT feed, resuming where it last stopped."""
    should_stop = terminal.install_stop_handlers()
    settings = options.prepare_command(config, overrides)
    from sensorpca.daemon import service

    terminal.limit_log_rate()
    service.run_daemon(settings.select_areas(areas) if areas else settings, should_stop, warm_start)


def status(
    directory: options.StoreDirectory,
    as_json: Annotated[bool, Option("--json", help="Print it as in summary.json.")] = False,
) -> None:
    """Show the summary and the open incidents of a running or stopped daemon."""
    from sensorpca.store import acks, health
    from sensorpca.store.lock import is_locked
    from sensorpca.store.register import load_register

    now = get_wall_time()
    with open_for_reading(directory) as database:
        if (summary := database.get("summary")) is None:
            raise UserError(f"the daemon in {directory} has not started yet")
        summary = acks.apply_acks_to_summary(database, summary, now)
        owner = database.get("owner")
        is_running = is_locked(directory)
        problems = health.check_health(database, now)
        problems += database.get("notify_failures", [])
        registers = {area: load_register(database, area) for area in summary["areas"]}
    if as_json:
        print(json.dumps({**summary, "running": is_running, "problems": problems}, indent=2))
        return
    if owner == "run" and is_running is not None:
        print(
            " ".join(["The daemon is running.", *problems])
            if is_running
            else "The daemon is stopped."
        )
    print(terminal.format_summary(summary))
    for line in incidents.format_open_incidents(summary, registers):
        print(line)


def ack(
    directory: options.StoreDirectory,
    incident: Annotated[str, Argument(help="Its id from `status`, or a unique part of it.")],
    until: Annotated[str, Option(metavar="DATE", help="Such as 2027-03-01, or 3d from now.")],
    note: Annotated[str, Option(help="Why, for whoever comes next.")] = "",
) -> None:
    """Silence an incident until a date."""
    from sensorpca.formats.times import TimeParser
    from sensorpca.store.acks import acknowledge_incident
    from sensorpca.stream.records import format_iso_time

    now = get_wall_time()
    with open_for_writing(find_store_path(directory), None) as database:
        timezone = database.get("timezone")
        try:
            expiry_time: int | None = now + Duration.parse(until)
        except ValueError:
            expiry_time = TimeParser(timezone).parse_time(until)
        if expiry_time is None or expiry_time <= now:
            raise UserError(f"--until {until}: give a future date as YYYY-MM-DD, or a length as 3d")
        expiry_text = format_iso_time(expiry_time // 1000 * 1000, timezone)
        record = acknowledge_incident(database, incident, expiry_time, expiry_text, note)
    print(f"{record['incident']} is silenced until {expiry_text}")


def notify(config: options.ConfigFile = None, overrides: options.Overrides = None) -> None:
    """Send a test message to each of the config's notification URLs."""
    settings = options.prepare_command(config, overrides)
    from sensorpca.notify import texts
    from sensorpca.notify.destinations import load_destinations

    if settings.notify is None:
        raise UserError(
            "the config notifies nobody: add `notify: {urls_env: SENSORPCA_NOTIFY}`, and put"
            " Apprise URLs in that environment variable"
        )
    message = texts.build_test_message(settings.notify.digest, settings.timezone)
    failures = []
    for destination in load_destinations(settings.notify):
        if reason := destination.send(message):
            failures.append(f"could not send to {destination.name}: {reason}")
        else:
            print(f"Sent a test message to {destination.name}", flush=True)
    if failures:
        raise UserError("\n".join(failures))


def rejected(directory: options.StoreDirectory) -> None:
    """Show the last messages that were invalid or late, and why."""
    from sensorpca.stream.records import format_iso_time

    with open_for_reading(directory) as database:
        rejections = database.get("rejections", [])
        timezone = database.get("timezone")
    for rejection in rejections:
        arrival = format_iso_time(rejection["arrival"], timezone)
        print(f"{arrival}  {rejection['topic']!r}  {rejection['reason']}")
        print(f"  {rejection['payload']!r}")
    if not rejections:
        print("No message has been rejected.")


def export(
    directory: options.StoreDirectory,
    out: options.OutputDirectory,
    filled: options.Filled = False,
    journal: Annotated[
        bool, Option("--journal", help="Also write the messages, as a log for replay.")
    ] = False,
) -> None:
    """Write a daemon's history as the files that replay writes."""
    from sensorpca.store.files.output_directory import export_store

    print(terminal.format_summary(export_store(directory, out, filled, journal)))


def backup(directory: options.StoreDirectory, out: options.OutputDirectory) -> None:
    """Copy a daemon's state, also while it runs."""
    from sensorpca.store.files.output_directory import backup_store

    backup_store(directory, out)
    print(f"{out} can now take the place of {directory}")
