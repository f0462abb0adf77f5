"""The sd_notify protocol."""

import os
import socket
from contextlib import suppress


def notify(message: str) -> None:
    """Send `message` to systemd, if it started this process with Type=notify."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            socket_path = "\0" + address[1:] if address.startswith("@") else address
            sender.sendto(message.encode(), socket.MSG_DONTWAIT, socket_path)
