"""The demo: a simulator, a broker, a daemon and a printing subscriber in one process."""

import json
import logging
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path
from typing import Any

from sensorpca.cli import simulation_output
from sensorpca.cli.terminal import format_summary
from sensorpca.config.loading import load_config
from sensorpca.daemon import service
from sensorpca.mqtt.connection import Connection
from sensorpca.mqtt.embedded import find_free_loopback_address, run_embedded_broker
from sensorpca.mqtt.publisher import publish_payloads
from sensorpca.mqtt.settings import MqttSettings
from sensorpca.util.durations import DAY, MINUTE, WEEK
from sensorpca_simulator import Scenario, Simulation

_DAYS = 60
_BACKFILL_DURATION = 8 * DAY  # published without pacing, to complete the warm-up
_SPEED_FACTOR = 4 * 3600  # simulated seconds per second
_CONFIG_OVERRIDES = (
    "interval=15m",
    "model.warm_up=7d",
    "forecast.ahead=[15m, 1h]",
    "mqtt.protocol=3.1.1",
)


def run_demo(seconds: float | None, should_stop: Callable[[], bool]) -> None:
    deadline = time.monotonic() + seconds if seconds is not None else float("inf")
    # Start far enough back that simulated time never passes the wall clock: the daemon rejects
    # readings from the future.
    monday = round(time.time() * 1000 - _DAYS * DAY) // WEEK * WEEK - 3 * DAY
    scenario = Scenario(
        detectors=48,
        days=_DAYS,
        seed=0,
        interval=15 * MINUTE,
        start=monday,
        dropouts=8,
        faults=8,
        incidents=8,
        reroutings=1,
        lost=0.01,
    )
    feed_stop = threading.Event()
    daemon_stop = threading.Event()
    simulation = Simulation(scenario)
    with run_embedded_broker() as url:
        http_address = find_free_loopback_address()
        state_directory = tempfile.mkdtemp(prefix="sensorpca-demo-")
        with (register_path := Path(state_directory, "detectors.csv")).open("wb") as file:
            simulation_output.write_register(simulation, file)
        overrides = [
            *_CONFIG_OVERRIDES,
            f"mqtt.url={url}",
            f"http={http_address}",
            f"state={json.dumps(state_directory)}",
            f"detectors.register={json.dumps(str(register_path))}",
        ]
        config = load_config(None, overrides)
        # The log would duplicate what the subscriber prints.
        logging.getLogger("sensorpca").setLevel(logging.CRITICAL)
        print(f"Dashboard: http://{http_address}/")
        print(f"State: {state_directory}")
        minutes = round((_DAYS * DAY - _BACKFILL_DURATION) / _SPEED_FACTOR / MINUTE)
        print(f"{scenario.detectors} simulated detectors, {_DAYS} days in about {minutes} minutes.")
        print(f"Broker {url}, topics traffic/# and sensorpca/#. Ctrl-C stops.", flush=True)
        subscriber = Connection.open(config.mqtt)
        subscriber.subscribe(["sensorpca/#"])
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(service.run_daemon, config, daemon_stop.is_set)]
            summary = None
            try:
                while not (should_stop() or time.monotonic() > deadline or _is_any_done(futures)):
                    summary = _print_messages(subscriber) or summary
                    if summary and len(futures) == 1:  # the daemon is listening
                        futures.append(
                            pool.submit(_publish_simulation, simulation, config.mqtt, feed_stop)
                        )
                has_finished = _is_any_done(futures)
            finally:
                feed_stop.set()
                daemon_stop.set()
                subscriber.close()
        for future in futures:
            future.result()
    if summary:
        print(format_summary(summary))
    reason = f"its {_DAYS} days are over" if has_finished else "it was stopped"
    print(f"The demo has ended, and its dashboard with it: {reason}.")
    command = f"sensorpca report {state_directory} --out demo.html"
    print(f"Its state stays until you delete it. Try: {command}")


def _is_any_done(futures: list[Any]) -> bool:
    return any(future.done() for future in futures)


def _publish_simulation(
    simulation: Simulation, settings: MqttSettings, stop_event: threading.Event
) -> None:
    messages = takewhile(
        lambda _: not stop_event.is_set(), simulation_output.iter_timed_payloads(simulation)
    )
    pacing_start = simulation.scenario.start + _BACKFILL_DURATION
    paced_messages = ((max(send_time, pacing_start), payload) for send_time, payload in messages)
    publish_payloads(paced_messages, settings, None, _SPEED_FACTOR)


def _print_messages(subscriber: Connection) -> dict[str, Any] | None:
    """Print the messages that the daemon has published, and return its latest summary, if any."""
    summary = None
    for topic, payload, _ in subscriber.receive_messages(0.1):
        record = json.loads(payload)
        if topic.endswith("/status") and record["online"]:
            summary = record
        elif topic.endswith("/events"):
            print(f"{record['time'][:16]}  {record['kind']} {record['state']}: {record['message']}")
        elif record.get("vd1") and _should_print(topic, record):
            scores = "  ".join(f"{key} {record[key]:6.1f}" for key in record if key[:2] == "vd")
            print(
                f"{record['time'][:16]}  {record.get('status', 'forecast'):8} {scores}", flush=True
            )
        elif topic.endswith("/basis") and record["basis"] == 1:
            for key in record:
                if key.startswith("description_"):
                    print(f"{key.removeprefix('description_')}  {record[key]}")
    subscriber.acknowledge_messages()
    return summary


def _should_print(topic: str, record: dict[str, Any]) -> bool:
    """Select the one-hour forecast and the actual result of every third full hour."""
    if not (topic.endswith("/virtual") or record.get("ahead") == 3600):
        return False
    return record["time"][14:16] == "00" and int(record["time"][11:13]) % 3 == 0
