import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import settings
from notification_servers import Mailbox, Webhook
from support import ROOT, Daemon, Mosquitto, find_free_port, skip_missing_dependency
from threadpoolctl import threadpool_limits

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
threadpool_limits(1)

SLOW_FIXTURES = {"shared_data", "mosquitto"}


@pytest.fixture(scope="session")
def shared_data():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        skip_missing_dependency("the real detector data in ../shared/data")
    return directory


@pytest.fixture
def mosquitto(tmp_path):
    executable = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin:/usr/local/sbin")
    if not executable:
        skip_missing_dependency("Mosquitto")
    broker = Mosquitto(executable, tmp_path / "broker")
    yield broker
    broker.stop()


@pytest.fixture
def daemons(tmp_path):
    """Yield a function that starts `sensorpca run`. Its processes are killed at teardown."""
    instances = []

    def start_daemon(config, *arguments, **options):
        log_path = tmp_path / f"daemon-{len(instances)}.log"
        instances.append(Daemon(config, log_path, *arguments, **options))
        return instances[-1]

    yield start_daemon
    for daemon in instances:
        daemon.kill()


@pytest.fixture
def webhook():
    with closing(Webhook()) as server:
        yield server


@pytest.fixture
def mailbox():
    with closing(Mailbox()) as server:
        yield server


@pytest.fixture
def cluster(tmp_path):
    """Yield the address of a Dask scheduler, and its two worker processes."""
    from distributed import Client

    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    dask = [sys.executable, "-m", "dask"]
    loopback_options = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    worker_command = [*dask, "worker", address, *loopback_options, "--no-nanny", "--nthreads", "1"]
    commands = [
        [*dask, "scheduler", *loopback_options, "--port", str(port)],
        worker_command,
        worker_command,
    ]
    processes = [
        subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) for command in commands
    ]
    try:
        with Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "processes" or SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
