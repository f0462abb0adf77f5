"""The `mqtt` section of the config."""

import os
import ssl
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec

from sensorpca.formats.messages.subscriptions import Subscription
from sensorpca.util.channels import is_valid_name
from sensorpca.util.errors import UserError

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_DEFAULT_PASSWORD_ENV = "SENSORPCA_MQTT_PASSWORD"


class BrokerAddress(NamedTuple):
    host: str
    port: int
    uses_tls: bool
    websocket_path: str | None


class TlsSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """PEM files. The broker's certificate and name are always verified."""

    ca: str | None = None  # defaults to the system's trust store
    cert: str | None = None
    key: str | None = None

    def create_ssl_context(self) -> ssl.SSLContext:
        paths = {key: path for key, path in msgspec.structs.asdict(self).items() if path}
        for key, path in paths.items():
            if not os.access(path, os.R_OK):
                raise UserError(f"mqtt.tls.{key}: cannot read {path}")
        try:
            context = ssl.create_default_context(cafile=self.ca)
            if self.cert:
                # With a password given, OpenSSL fails on an encrypted key instead of prompting.
                context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError as error:
            raise UserError(
                f"mqtt.tls: cannot use {', '.join(paths.values())} ({error.reason or 'not PEM'});"
                " the files must be PEM, and the key unencrypted and that of the certificate"
            ) from None
        return context


class MqttSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    url: str = "mqtt://127.0.0.1:1883"
    protocol: Literal["auto", "3.1.1", "5", 5] = "auto"
    client_id: str | None = None
    username: str | None = None
    password_env: str = _DEFAULT_PASSWORD_ENV
    password_file: str | None = None
    tls: TlsSettings = TlsSettings()
    subscribe: tuple[Subscription, ...] = (Subscription("traffic/#"),)
    publish: str = "sensorpca"
    publish_filled: bool = False

    def __post_init__(self) -> None:
        if not self.parse_address().uses_tls and self.tls != TlsSettings():
            raise ValueError("tls is set, so url must begin with mqtts:// or wss://")
        if not is_valid_name(self.publish) or {"+", "#"} & set(self.publish):
            raise ValueError(f"publish: {self.publish!r} cannot begin a topic")
        if not self.subscribe:
            raise ValueError("subscribe needs at least one topic")

    @property
    def filters(self) -> list[str]:
        return list(dict.fromkeys(subscription.topic_filter for subscription in self.subscribe))

    def parse_address(self) -> BrokerAddress:
        # The error never quotes the URL, which may contain a password.
        try:
            url = urlsplit(self.url)
            default_port = _DEFAULT_PORTS[url.scheme]
            is_websocket = url.scheme.startswith("ws")
            if url.hostname and url.hostname.encode("idna"):
                path = (url.path or "/mqtt") + (url.query and f"?{url.query}")
                uses_tls = url.scheme in ("mqtts", "wss")
                return BrokerAddress(
                    url.hostname, url.port or default_port, uses_tls, path if is_websocket else None
                )
        except KeyError, ValueError:
            pass
        raise ValueError("url must look like mqtt://host:1883, or begin with mqtts, ws or wss")

    def read_credentials(self) -> tuple[str | None, str | None]:
        """Return (username, password), read on each call so that a password can be rotated."""
        url = urlsplit(self.url)
        username = self.username or (url.username and unquote(url.username))
        if self.password_file:
            password = Path(self.password_file).read_text("utf-8-sig", "replace").rstrip("\r\n")
        elif self.password_env in os.environ:
            password = os.environ[self.password_env]
        elif self.password_env != _DEFAULT_PASSWORD_ENV:
            raise UserError("mqtt.password_env names an environment variable that is not set")
        else:
            return username, url.password and unquote(url.password)
        if not username and (self.password_file or self.password_env != _DEFAULT_PASSWORD_ENV):
            raise UserError("mqtt has a password, but no username")
        return username, password
