"""An in-process broker on a free loopback port. It supports only MQTT 3.1.1."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sensorpca.util.errors import UserError


def find_free_loopback_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def run_embedded_broker() -> Iterator[str]:
    """Run the broker in a background thread, and yield its URL."""
    try:
        from amqtt.broker import Broker
    except ImportError:
        raise UserError(
            'the embedded broker needs amqtt: run pip install ".[demo]" in the folder of the source'
        ) from None
    for logger_name in ("amqtt", "asyncio", "transitions"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    address = find_free_loopback_address()
    settings = {
        "listeners": {"default": {"type": "tcp", "bind": address}},
        "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
    }

    async def start_broker() -> Broker:
        broker = Broker(settings)
        await broker.start()
        return broker

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    broker = asyncio.run_coroutine_threadsafe(start_broker(), loop).result()
    try:
        yield f"mqtt://{address}"
    finally:
        # amqtt can block forever on a client that disconnected mid-packet. It has no state to save.
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(broker.shutdown(), loop).result(timeout=3)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
