"""Errors that carry the layout keys that would fix them, formatted as a `--set` option."""

import json
import re
import shlex
from typing import Any

import yaml

from sensorpca.util.errors import UserError

LayoutKeys = dict[str, Any]


class LayoutError(UserError):
    """The layout cannot read a file. `suggested_keys`, if not empty, would make it readable.

    >>> print(LayoutError("rows clash", {"detector": ["Site", "No"]}))
    rows clash; use --set 'layout.detector=[Site, "No"]'
    """

    def __init__(self, cause: str, keys: LayoutKeys | None = None) -> None:
        super().__init__(f"{cause}; use {format_set_option(keys)}" if keys else cause)
        self.cause = cause
        self.suggested_keys = keys or {}


class NotALogError(LayoutError):
    """The file is not a table of readings under this layout."""


class AuxiliaryTableError(NotALogError):
    """The table has no definite time column, so it may be auxiliary, such as a list of sites."""


class NoTimeColumnError(AuxiliaryTableError):
    """No time column is configured or inferred, so the file may be a plain table."""


def format_set_option(keys: LayoutKeys) -> str:
    (key, value), *other_items = keys.items()
    is_bare_regex = isinstance(value, str) and re.fullmatch(r"[(^][^ #]*[^ #:]", value)
    single_setting = f"layout.{key}={value if is_bare_regex else _format_yaml(value)}"
    setting = f"layout={_format_yaml(keys)}" if other_items else single_setting
    return f"--set {shlex.quote(setting)}"


def _format_yaml(value: object) -> str:
    # PyYAML would use single quotes, which are illegible once quoted for the shell.
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{_format_yaml(key)}: {_format_yaml(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_format_yaml, value))}]"
    if isinstance(value, str) and re.fullmatch(r"[^\W\d]\w*", value):
        return value if yaml.safe_load(value) == value else f'"{value}"'
    return json.dumps(value, ensure_ascii=False)
