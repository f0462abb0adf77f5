"""Delivery through Apprise. URLs are secrets, so no error quotes one, or Apprise's own text."""

import logging
import re
import warnings
from concurrent.futures import Future
from threading import Thread
from typing import TYPE_CHECKING, Literal, NamedTuple

from sensorpca.notify.escaping import escape_body
from sensorpca.notify.settings import NotifySettings
from sensorpca.util.errors import UserError

if TYPE_CHECKING:
    from apprise import Apprise

# These libraries log URLs or parts of them, so their loggers are disabled.
_SILENCED_LIBRARIES = ("apprise", "urllib3", "requests", "requests_oauthlib", "oauthlib")

_SCHEME = r"[a-zA-Z0-9]+://"
_SEPARATOR = re.compile(rf"[,;]*\s[\s,;]*|[,;]+(?={_SCHEME}|$)")
_URL = re.compile(rf"{_SCHEME}(?P<location>[^?]*)(?P<query>.*)")
_JOINED_IN_LOCATION = re.compile(r"[,;]|://")
# A query may contain a list (to=a@example.org,b@example.org) or a URL (avatar_url=https://…).
_JOINED_IN_QUERY = re.compile(r"[,;][^&]*[:/]|(?<!=http)(?<!=https)://")


class Notification(NamedTuple):
    title: str
    body: str  # plain text
    notify_type: Literal["info", "success", "warning", "failure"]


class Destination:
    def __init__(self, name: str, service: Apprise) -> None:
        self.name = name
        self._service = service

    def send(self, message: Notification) -> str | None:
        """Send `message` and block until it completes. Returns the failure reason, or None."""
        plugin = self._service[0]
        is_plain_text = plugin.resolve_format("text") == "text"
        body = escape_body(message.body, type(plugin).__name__, is_plain_text)
        try:
            result = self._service.notify(
                body, message.title, message.notify_type, body_format="text"
            )
        except Exception as error:  # its traceback could show the URL
            return f"Apprise raised {type(error).__name__}"
        return (
            None
            if result
            else _describe_failure(" ".join(entry.message for entry in result.logs()))
        )

    def send_in_background(self, message: Notification) -> Future[str | None]:
        """Run `send` in a daemon thread, and return a future of its result."""
        future = Future[str | None]()
        # No thread pool, since the process would wait for its threads at exit.
        Thread(target=lambda: future.set_result(self.send(message)), daemon=True).start()
        return future


def load_destinations(settings: NotifySettings) -> list[Destination]:
    """Create one destination per URL, so that each is retried independently."""
    try:
        from apprise import Apprise, AppriseAsset, OverflowMode
    except ImportError:
        raise UserError(
            'notify needs Apprise: run pip install ".[notify]" in the folder of the source'
        ) from None
    for library in _SILENCED_LIBRARIES:
        logger = logging.getLogger(library)
        logger.handlers, logger.propagate = [logging.NullHandler()], False
        warnings.filterwarnings("ignore", module=library)
    # With a timeout, Apprise would use its own thread pool, which blocks the process at exit.
    asset = AppriseAsset(app_id="sensorpca", app_desc="sensorpca", service_timeout=0)
    destinations = []
    for url_number, url in enumerate(split_urls(settings.read_urls(), settings.source), 1):
        if (plugin := Apprise.instantiate(url, asset)) is None:
            raise UserError(
                f"notify: Apprise does not accept URL {url_number} in {settings.source}. They look"
                " like mailtos://user:password@example.org?to=me@example.org, with any / ? # @"
                " or % in a password percent-encoded"
            )
        # By default Apprise does not split a long body, which a service with a length limit
        # rejects.
        if plugin.overflow_mode == OverflowMode.UPSTREAM and "overflow=" not in url.lower():
            plugin.overflow_mode = OverflowMode.SPLIT
        destinations.append(
            Destination(f"URL {url_number} ({plugin.service_name})", Apprise(plugin))
        )
    return destinations


def split_urls(text: str, source: str) -> list[str]:
    """Split a URL list strictly. A UserError names only the URL's position and the `source`.

    Apprise's own splitter drops a malformed URL, or appends it to the previous one, password
    included.
    """
    urls = [url for url in _SEPARATOR.split(text) if url]
    if not urls:
        raise UserError(f"notify: there is no URL in {source}")
    for url_number, url in enumerate(urls, 1):
        if (parts := _URL.fullmatch(url)) is None:
            reason = "it does not begin with SERVICE://. Write a space inside a URL as %20"
        elif _JOINED_IN_LOCATION.search(parts["location"]) or _JOINED_IN_QUERY.search(
            parts["query"]
        ):
            reason = (
                "it seems to run into another URL. Separate URLs with spaces, and inside a URL"
                " write a comma as %2C, a semicolon as %3B and a colon as %3A"
            )
        else:
            continue
        raise UserError(f"notify: URL {url_number} in {source} is malformed: {reason}")
    return urls


def _describe_failure(log: str) -> str:
    """Map Apprise's `log` to a fixed message, since the log names hosts and recipients."""
    if status := re.search(r"error=([1-5]\d\d)\b", log):
        return f"the server answered with status {status[1]}"
    if "connection error" in log.lower():
        return "the server cannot be reached, or refuses the encryption or the login"
    return "the service did not take it; check the URL's recipients and credentials"
