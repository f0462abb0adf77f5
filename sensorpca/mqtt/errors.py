"""Connection errors, with messages that tell the user what to check."""

import ssl

from paho.mqtt import client as paho
from paho.mqtt.reasoncodes import ReasonCode

from sensorpca.util.errors import UserError

# CONNACK reasons with which an MQTT 5 broker may reject a will.
_WILL_REJECTION_REASONS = (
    "Retain not supported",
    "QoS not supported",
    "Topic name invalid",
    "Implementation specific error",
    "Protocol error",
    "Malformed packet",
    "Unspecified error",
)
# OpenSSL's X509_V_ERR codes of the checks that Python makes from 3.13 on (VERIFY_X509_STRICT).
# For the CA: basic constraints missing, no key id, constraints not critical, no key usage.
_STRICT_CA_CODES = (79, 86, 89, 92)
_STRICT_CERTIFICATE_CODE = 85  # no authority key id


class BrokerError(UserError):
    """A broker failure that may be transient."""


class BrokerConfigError(BrokerError):
    """The broker and the configuration are incompatible, so a retry is unlikely to succeed."""


class ProtocolVersionError(BrokerError):
    """The broker may support only another version of MQTT."""


class ConnectionClosedError(ProtocolVersionError):
    """The connection closed without a CONNACK, which is also how MQTT 3.1.1 rejects a will."""


class WillRejectedError(BrokerError):
    """The broker may accept the will with a lower QoS or without retain."""


def create_transport_error(broker_name: str, error: Exception) -> BrokerError:
    if isinstance(error, ssl.SSLCertVerificationError):
        hint = "check mqtt.tls.ca, and the host's name in mqtt.url"
        if error.verify_code in _STRICT_CA_CODES:
            hint = (
                "reissue the authority's certificate with its own key, which keeps all that it has"
                " signed valid, and give the new one as mqtt.tls.ca: openssl x509 -in ca.crt"
                " -signkey ca.key -days 3650 -clrext -out new-ca.crt -extfile <(printf '%s\\n'"
                " basicConstraints=critical,CA:TRUE keyUsage=critical,keyCertSign,cRLSign"
                " subjectKeyIdentifier=hash)"
            )
        elif error.verify_code == _STRICT_CERTIFICATE_CODE:
            hint = (
                "reissue the broker's certificate, with the line authorityKeyIdentifier=keyid in"
                " the -extfile of openssl x509 -req"
            )
        return BrokerConfigError(
            f"the certificate of {broker_name} is not trusted ({error.verify_message}); {hint}"
        )
    if isinstance(error, ssl.SSLError | paho.WebsocketConnectionError):
        return BrokerError(
            f"the handshake with {broker_name} failed ({error}); check the scheme and port of"
            " mqtt.url, and the client certificate in mqtt.tls"
        )
    return BrokerError(f"cannot reach {broker_name}: {getattr(error, 'strerror', None) or error}")


def create_connack_error(
    broker_name: str, version: str, reason_code: ReasonCode | None, is_closed: bool
) -> BrokerError:
    """Return the error for a failed CONNECT. `reason_code` is None if no CONNACK arrived."""
    if reason_code is None or reason_code == "Unsupported protocol version":
        return (
            ConnectionClosedError if is_closed and reason_code is None else ProtocolVersionError
        )(
            f"{broker_name} does not answer in MQTT {version}; check the scheme and port"
            " of mqtt.url, and whether it wants a client certificate"
        )
    if reason_code == "Not authorized" or reason_code == "Bad user name or password":
        return BrokerConfigError(f"{broker_name} refuses the username or password ({reason_code})")
    if reason_code == "Client identifier not valid":
        return BrokerConfigError(
            f"{broker_name} refuses the client id; check mqtt.client_id. On MQTT 3.1.1, Mosquitto"
            " also says so if its max_keepalive is below 30"
        )
    error_class = WillRejectedError if str(reason_code) in _WILL_REJECTION_REASONS else BrokerError
    return error_class(f"{broker_name} refuses the connection: {reason_code}")
