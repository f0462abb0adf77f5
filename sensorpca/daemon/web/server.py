"""The HTTP server process, which `run_http_server` starts.

Usage: python -m sensorpca.daemon.web.server SOCKET_DESCRIPTOR STATE_DIRECTORY
"""

import ipaddress
import os
import socket
import sys
import threading
from pathlib import Path


def main() -> None:
    threading.Thread(target=_wait_for_daemon_exit, daemon=True).start()
    os.nice(10)
    os.environ["POLARS_MAX_THREADS"] = "1"
    listener = socket.socket(fileno=int(sys.argv[1]))
    is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    # Import late, so that the port is freed at once if the daemon is killed, and so that the
    # imports run at low priority.
    import uvicorn

    from sensorpca.daemon.web.routes import create_app
    from sensorpca.util.threads import limit_blas_threads_permanently

    limit_blas_threads_permanently()
    config = uvicorn.Config(
        create_app(Path(sys.argv[2]), is_loopback), log_level="error", lifespan="off"
    )
    uvicorn.Server(config).run([listener])


def _wait_for_daemon_exit() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
