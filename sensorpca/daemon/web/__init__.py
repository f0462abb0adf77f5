"""The daemon's HTTP server.

It is a separate process that only reads the store, so a slow page never delays receiving messages,
and /healthz still responds when the daemon hangs.
"""

import logging
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sensorpca.config.schema import DEFAULT_HTTP_ADDRESS, Config
from sensorpca.util.errors import UserError

log = logging.getLogger(__name__)

_MAX_BIND_ATTEMPTS = 10


@contextmanager
def run_http_server(config: Config) -> Iterator[None]:
    if (listener := _create_listener(config)) is None:
        yield
        return
    with listener:
        host, port = listener.getsockname()[:2]
        log.info("Dashboard at http://%s:%d/", f"[{host}]" if ":" in host else host, port)
        command = [
            sys.executable,
            "-P",
            "-m",
            "sensorpca.daemon.web.server",
            str(listener.fileno()),
        ]
        # The server exits at EOF on its standard input, so also if the daemon is killed.
        server = subprocess.Popen(
            [*command, str(config.state_directory)],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    with server:
        try:
            yield
        finally:
            server.kill()


def _create_listener(config: Config) -> socket.socket | None:
    if (address := config.parse_http_address()) is None:
        return None
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    for remaining_attempts in reversed(range(_MAX_BIND_ATTEMPTS)):
        try:
            return socket.create_server(address, family=family)
        except OSError as error:
            if remaining_attempts:
                time.sleep(0.1)  # a killed daemon's server may not have exited yet
            elif config.http != DEFAULT_HTTP_ADDRESS:
                raise UserError(f"cannot serve http on {config.http}: {error.strerror}") from None
    log.warning(
        "No dashboard: %s is taken. Give this daemon another `http` address", DEFAULT_HTTP_ADDRESS
    )
    return None
