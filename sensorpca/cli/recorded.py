"""Commands that replay, publish or simulate logs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from sensorpca.cli import options, terminal
from sensorpca.util.durations import Duration
from sensorpca.util.errors import UserError


def replay(
    logs: options.Logs,
    out: options.OutputDirectory,
    filled: options.Filled = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster, which shares files.")
    ] = None,
    layout: options.Format = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Run recorded logs through the daemon's pipeline."""
    settings = options.prepare_command(config, overrides, layout)
    from sensorpca.batch.cluster import open_executor
    from sensorpca.batch.replay import replay_logs

    with open_executor(scheduler) as executor:
        summary = replay_logs(
            logs, settings, out, filled, executor, config, terminal.show_progress_bar
        )
    print(terminal.format_summary(summary))


def publish(
    logs: options.Logs,
    speed: options.Speed = 0,
    topic: options.Topic = None,
    layout: options.Format = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Send recorded logs to the broker, in time order."""
    settings = options.prepare_command(config, overrides, layout)
    from sensorpca.batch.log_input import read_log
    from sensorpca.logs.sources import find_logs
    from sensorpca.mqtt import publisher

    logs = find_logs(logs).names
    create_progress_bar = terminal.show_progress_bar
    with (
        read_log(logs, settings, progress_bar=create_progress_bar) as source,
        create_progress_bar("Publishing") as progress,
    ):

        def iter_payloads() -> Iterator[publisher.TimedPayload]:
            for readings in source.iter_partitions(source.time_step or 1):
                yield from publisher.iter_vector_payloads(source.shift_to_period_starts(readings))
                progress(source.counts.used + source.counts.duplicate, source.reading_count)

        message_count = publisher.publish_payloads(iter_payloads(), settings.mqtt, topic, speed)
        print(f"Published {source.counts.used:,} readings in {message_count:,} messages")


def simulate(
    detectors: int = 48,
    days: float = 14,
    seed: int = 0,
    start: Annotated[str, Option(metavar="TIME")] = "2024-01-08",
    out: Annotated[
        Path | None, Option(help="A .csv, .csv.gz, .parquet or .jsonl file; else to the broker.")
    ] = None,
    truth: Annotated[Path | None, Option(help="Where to write what was injected.")] = None,
    register: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Where to write street names and places.")
    ] = None,
    dropouts: Annotated[int, Option(help="How many detectors or junctions fall silent.")] = 0,
    faults: Annotated[int, Option(help="How many detectors break.")] = 0,
    incidents: Annotated[int, Option(help="How many roads are blocked.")] = 0,
    reroutings: Annotated[int, Option(help="How often traffic changes for good.")] = 0,
    lost: Annotated[float, Option(help="The share of messages that never come.")] = 0,
    late: Annotated[float, Option(help="The share that come late.")] = 0,
    repeats: Annotated[float, Option(help="The share that come twice.")] = 0,
    phased: Annotated[float, Option(help="The share of detectors at a phase of their own.")] = 0,
    fast: Annotated[float, Option(help="The share that report five times an interval.")] = 0,
    per_vehicle: Annotated[float, Option(help="The share that report each vehicle.")] = 0,
    jitter: Annotated[str, Option(help="How far a stamp may be off, such as 2s.")] = "0s",
    delay: Annotated[str, Option(help="How long any message may take, such as 30s.")] = "0s",
    stamp: Annotated[str, Option(help="What a time marks: a period's start or end.")] = "start",
    cumulative: Annotated[bool, Option("--cumulative", help="Send running totals.")] = False,
    speed: options.Speed = 0,
    topic: options.Topic = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Make up a city's traffic, with its ground truth."""
    # Do not load the config's register: it may be the file that --register is about to write.
    settings = options.prepare_command(config, [*(overrides or ()), "detectors.register=null"])
    from sensorpca.cli import simulation_output
    from sensorpca.formats.times import TimeParser
    from sensorpca.mqtt import publisher
    from sensorpca.store.files import output_types
    from sensorpca.store.files.atomic_write import write_atomically
    from sensorpca_simulator import Scenario, Simulation

    if (start_time := TimeParser(settings.timezone).parse_time(start)) is None:
        raise UserError(f"--start: {start!r} is not a time such as 2024-01-08T06:00")
    interval = settings.period or settings.interval or Scenario.interval
    try:
        scenario = Scenario(
            detectors=detectors,
            days=days,
            seed=seed,
            interval=interval,
            start=start_time,
            timezone=settings.timezone,
            dropouts=dropouts,
            faults=faults,
            incidents=incidents,
            reroutings=reroutings,
            lost=lost,
            late=late,
            repeats=repeats,
            phased=phased,
            fast=fast,
            per_vehicle=per_vehicle,
            jitter=Duration.parse(jitter),
            delay=Duration.parse(delay),
            stamp=stamp,
            cumulative=cumulative,
        )
        simulation = Simulation(scenario)
    except ValueError as error:
        raise UserError(str(error)) from None
    extension = simulation_output.parse_log_extension(out) if out else ""
    with write_atomically({out: output_types.SIMULATION} if out else {}, [config]) as outputs:
        if truth:
            outputs.add_targets({truth: output_types.TRUTH})
            with outputs.open_file(truth) as file:
                file.writelines(f"{json.dumps(event)}\n".encode() for event in simulation.truth())
        if register:
            outputs.add_targets({register: output_types.REGISTER})
            with outputs.open_file(register) as file:
                simulation_output.write_register(simulation, file)
        if out:
            with outputs.open_file(out) as file:
                simulation_output.write_log(simulation, file, extension)
    if not out:
        publisher.publish_payloads(
            simulation_output.iter_timed_payloads(simulation), settings.mqtt, topic, speed
        )
