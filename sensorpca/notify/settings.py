"""The `notify` section of the config."""

import os
import re
from datetime import date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import msgspec

_DEFAULT_URLS_ENV = "SENSORPCA_NOTIFY"


class NotifySettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Errors never quote a value, since it may be a secret URL given under the wrong key."""

    urls_env: str = _DEFAULT_URLS_ENV
    urls_file: str | None = None
    digest: str | None = "07:00"  # local time; None disables the digest

    def __post_init__(self) -> None:
        if "://" in self.urls_env + (self.urls_file or ""):
            raise ValueError(
                "URLs are secrets, and stay out of the config: urls_env names an environment"
                " variable that holds them, and urls_file a file that does"
            )
        if self.urls_file and self.urls_env != _DEFAULT_URLS_ENV:
            raise ValueError("give either urls_env or urls_file")
        if self.digest is not None and not re.fullmatch(r"([01]?\d|2[0-3]):[0-5]\d", self.digest):
            raise ValueError("digest must be a time of day such as '07:00', or null")

    @property
    def source(self) -> str:
        return self.urls_file or f"the environment variable {self.urls_env}"

    def read_urls(self) -> str:
        """Return the text of the URL list, without comment lines."""
        if self.urls_file:
            text = Path(self.urls_file).expanduser().read_text("utf-8-sig", "replace")
        else:
            text = os.environ.get(self.urls_env, "")
        return re.sub(r"(?m)^\s*#.*", "", text)

    def get_last_digest_date(self, now: int, timezone: str) -> date | None:
        """Return the local date of the latest digest scheduled by `now` (epoch milliseconds).

        This uses wall-clock time, so a DST transition neither skips nor repeats a digest.
        """
        if self.digest is None:
            return None
        hours, minutes = map(int, self.digest.split(":"))
        local_time = datetime.fromtimestamp(now // 1000, ZoneInfo(timezone))
        return (local_time - timedelta(hours=hours, minutes=minutes)).date()
