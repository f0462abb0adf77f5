"""The payloads that Apprise builds for chat services. Requests are captured, never sent."""

import json
import re
from urllib.parse import parse_qs

import pytest
import requests
from markdown_it import MarkdownIt
from notification_servers import SECRET

from sensorpca.notify.destinations import Notification, load_destinations, split_urls
from sensorpca.notify.settings import NotifySettings
from sensorpca.util.errors import UserError

# Each URL, with the payload's field for the text and the service's length limit.
SERVICES = {
    "discord": (f"discord://{'1' * 18}/{'t' * 64}", "content", 2000),
    "mattermost": (f"mmost://127.0.0.1/{'t' * 26}", "text", 4000),
    "zulip": (f"zulip://bot@example/{'t' * 32}/general", "content", 10_000),
    "slack": ("slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ", "attachments", 35_000),
}
MARKUP_NAME = (
    "**Mill** _a_ `b` ~~c~~ [Lane](https://example.org) <!channel> <a|b> @all \\* &lt; :tada:"
)


@pytest.fixture
def send_text(monkeypatch):
    payloads = []

    def capture_request(_, request, **__):
        is_json = "json" in request.headers["Content-Type"]
        form = {key: values[0] for key, values in parse_qs(str(request.body)).items()}
        payloads.append(json.loads(request.body) if is_json else form)
        response = requests.Response()
        response.status_code = 200
        response._content = b"ok"
        return response

    def send_text(service, body):
        url, field, _ = SERVICES[service]
        monkeypatch.setenv("SENSORPCA_NOTIFY", url)
        (destination,) = load_destinations(NotifySettings())
        assert destination.send(Notification("Title", body, "info")) is None
        return [payload[field] for payload in payloads]

    monkeypatch.setattr(requests.Session, "send", capture_request)
    monkeypatch.setattr("apprise.URLBase.throttle", lambda *_, **__: None)
    return send_text


@pytest.mark.parametrize("service", ["discord", "mattermost", "zulip"])
def test_long_body_is_split_within_length_limit(send_text, service):
    parts = send_text(service, "\n".join(f"• D{number} {MARKUP_NAME}" for number in range(150)))
    assert len(parts) > 1 and max(map(len, parts)) <= SERVICES[service][2]
    assert re.findall(r"D(\d+) ", "\n".join(parts)) == [str(number) for number in range(150)]


@pytest.mark.parametrize("service", ["discord", "mattermost", "zulip"])
def test_markdown_in_names_is_escaped(send_text, service):
    (text,) = send_text(service, MARKUP_NAME)
    parser = MarkdownIt().enable("strikethrough")
    if service == "zulip":
        parser.disable("escape")
    (paragraph,) = parser.parseInline(text)
    assert {token.type for token in paragraph.children} <= {"text", "softbreak"}
    assert paragraph.children[-1].content.replace("\N{ZERO WIDTH SPACE}", "") == MARKUP_NAME
    assert not re.search(r"<!channel|<a|@all|https://|:tada:", text)


def test_slack_payload_has_no_mention_or_link(send_text):
    ((attachment,),) = send_text("slack", MARKUP_NAME)
    assert "Mill" in attachment["text"] and "mrkdwn_in" not in attachment
    assert not re.search(r"<|@all|https://", attachment["text"])


@pytest.mark.parametrize("separator", [" ", "\n", ",", ", ", ";"])
@pytest.mark.parametrize(
    "valid_url", ["json://127.0.0.1/path", "mailto://127.0.0.1?to=a@example.org"]
)
@pytest.mark.parametrize("prefix", ["mailtos:/", "mailtos//", "mailtos:", "", "://", "'mailtos://"])
def test_malformed_url_error_omits_secret(separator, valid_url, prefix):
    malformed = f"{prefix}me:{SECRET}@example.org"
    for urls in ([valid_url, malformed], [malformed, valid_url], [valid_url, malformed, valid_url]):
        with pytest.raises(UserError, match=r"URL [12] in the list is malformed") as exc_info:
            split_urls(separator.join(urls), "the list")
        assert SECRET not in str(exc_info.value)


@pytest.mark.parametrize("separator", [" ", "\r\n", ",", " , ", ";"])
def test_split_urls_preserves_valid_urls(separator):
    urls = [
        "mailtos://me:p%2Cw@example.org?to=a@example.org,b@example.org&name=Control%20Room",
        "discord://1/t?avatar_url=https://example.org/a.png",
        "https://discord.com/api/webhooks/1/t",
    ]
    assert split_urls(separator.join(urls) + separator, "the list") == urls
