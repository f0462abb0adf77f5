"""Starts the daemon, and restarts its main loop after the disk was full."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sensorpca.config.schema import Config
from sensorpca.daemon import systemd
from sensorpca.daemon.loop import MainLoop, build_abort_check
from sensorpca.daemon.pipeline import EntryAborted
from sensorpca.daemon.recovery import check_config, recover_pipeline
from sensorpca.daemon.storage_alert import StorageAlert
from sensorpca.daemon.web import run_http_server
from sensorpca.notify.destinations import Destination, load_destinations
from sensorpca.store.database import FILE_NAME, StorageFullError, open_for_writing
from sensorpca.store.lock import lock_directory
from sensorpca.stream.precompile import precompile_stream

log = logging.getLogger(__name__)

_DISK_RETRY_SECONDS = 2


def run_daemon(
    config: Config, should_stop: Callable[[], bool], warm_start: Path | None = None
) -> None:
    check_config(config)  # before anything is created
    destinations = load_destinations(config.notify) if config.notify else []
    if destinations:
        log.info("Notifying %s", ", ".join(destination.name for destination in destinations))
    storage_alert = StorageAlert(destinations, config.timezone)
    with (
        lock_directory(config.state_directory),
        run_http_server(config),
        ThreadPoolExecutor(1) as pool,
    ):
        # The first compilation takes seconds, and must not delay receiving messages.
        is_compiled = pool.submit(precompile_stream).done
        while not should_stop():
            try:
                _run_main_loop(
                    config, should_stop, warm_start, is_compiled, destinations, storage_alert
                )
            except EntryAborted:
                log.info("Leaving unfinished work in the journal for the next start")
            except StorageFullError as error:
                # The state in memory may be ahead of the store, so recover as after a crash.
                log.error("Not acknowledging messages: %s", error)
                storage_alert.record_error(str(error), _get_monotonic_time())
                systemd.notify("READY=1\nWATCHDOG=1")
                time.sleep(_DISK_RETRY_SECONDS)
    log.info("Stopped")


def _run_main_loop(
    config: Config,
    should_stop: Callable[[], bool],
    warm_start: Path | None,
    is_compiled: Callable[[], bool],
    destinations: list[Destination],
    storage_alert: StorageAlert,
) -> None:
    pipeline = recover_pipeline(config, warm_start, build_abort_check(should_stop))
    with open_for_writing(config.state_directory / FILE_NAME, "run") as database:
        loop = MainLoop(config, database, pipeline, destinations)
        try:
            systemd.notify("READY=1")
            while not should_stop():
                loop.run_iteration(can_process=is_compiled())
                storage_alert.record_success(_get_monotonic_time())
            systemd.notify("STOPPING=1")
            loop.stop()
        finally:
            loop.connection.disconnect()
            loop.connection.session.close()


def _get_monotonic_time() -> int:
    """Return the monotonic clock in milliseconds."""
    return time.monotonic_ns() // 1_000_000
