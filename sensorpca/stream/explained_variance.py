"""The wording of the explained variance, shared by all displays."""

from collections.abc import Mapping
from typing import Any

EXPLAINED_PERIOD_LABEL = "on a typical recent day"


def format_explained_variance(area_summary: Mapping[str, Any]) -> str:
    """Return the clause that follows "virtual detectors", or "" if the share is unknown.

    >>> format_explained_variance({"explained": 0.8912, "noise": 0.404})  # doctest: +ELLIPSIS
    " explaining 89.1% on a typical recent day (about 40% of the rest is ... own noise)"
    """
    if area_summary["explained"] is None:
        return ""
    period = (
        "over all intervals" if "rules" in area_summary else EXPLAINED_PERIOD_LABEL
    )  # only a fit has `rules`
    text = f" explaining {area_summary['explained']:.1%} {period}"
    if (noise := area_summary.get("noise")) is not None:
        text += f" (about {noise:.0%} of the rest is the detectors' own noise)"
    return text
