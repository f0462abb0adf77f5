"""Escaping for chat services that interpret markup in what Apprise sends them as plain text."""

import re
from collections.abc import Callable

_ZERO_WIDTH_SPACE = "\N{ZERO WIDTH SPACE}"
_MARKDOWN_CHARACTER = re.compile(r"[\\`*_~|\[\]<>&$#]")
# The start of a tag such as <!channel>, and the colon of a URL or of an :emoji:.
_TAG_OR_COLON = re.compile(r"<(?=\S)|:(?=[/a-zA-Z+])")


def _escape_with_backslashes(text: str) -> str:
    return _MARKDOWN_CHARACTER.sub(r"\\\g<0>", text)


def _escape_with_entities(text: str) -> str:
    return _MARKDOWN_CHARACTER.sub(lambda match: f"&#{ord(match[0])};", text)


def _escape_for_mattermost(text: str) -> str:
    """Mattermost webhooks rewrite <url|label> before parsing Markdown, even after a backslash."""
    return _escape_with_backslashes(text).replace(r"\<", "&lt;").replace(r"\&", "&amp;")


# By the name of Apprise's plugin class. `str` is for services with tags and links but no Markdown.
_ESCAPE_FUNCTIONS: dict[str, Callable[[str], str]] = {
    "NotifyDiscord": _escape_with_backslashes,
    "NotifyFluxer": _escape_with_backslashes,
    "NotifyGuilded": _escape_with_backslashes,
    "NotifyNextcloudTalk": _escape_with_backslashes,
    "NotifyRevolt": _escape_with_backslashes,
    "NotifyRyver": _escape_with_backslashes,
    "NotifyMattermost": _escape_for_mattermost,
    "NotifyZulip": _escape_with_entities,  # it has no backslash escapes
    "NotifyFeishu": str,
    "NotifyGoogleChat": str,
    "NotifyLark": str,
    "NotifyRocketChat": str,
    "NotifySlack": str,
    "NotifySynology": str,
}


def escape_body(text: str, plugin_name: str, is_plain_text: bool) -> str:
    """Make `text` show literally on the service of Apprise's class `plugin_name`.

    Unless `is_plain_text`, Apprise converts the text to Markdown or HTML and escapes it itself.
    """
    # Chat services read @everyone as a mention even in plain text, also behind a generic webhook.
    text = text.replace("@", f"@{_ZERO_WIDTH_SPACE}")
    if (escape := _ESCAPE_FUNCTIONS.get(plugin_name)) is None:
        return text
    text = _TAG_OR_COLON.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
    return escape(text) if is_plain_text or escape is _escape_with_entities else text
