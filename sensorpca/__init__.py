"""Streaming PCA that reduces a city's traffic detectors to a few virtual ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sensorpca.analysis.api import fit, regress, restore, select, similar
    from sensorpca.estimators.anomaly_detector import PCAAnomalyDetector
    from sensorpca.estimators.online_pca import OnlinePCA
    from sensorpca.estimators.online_pcr import OnlinePCR
    from sensorpca.views.notebook import figures

__all__ = [
    "OnlinePCA",
    "OnlinePCR",
    "PCAAnomalyDetector",
    "figures",
    "fit",
    "regress",
    "restore",
    "select",
    "similar",
]

_MODULE_BY_EXPORT = {
    "OnlinePCA": "estimators.online_pca",
    "OnlinePCR": "estimators.online_pcr",
    "PCAAnomalyDetector": "estimators.anomaly_detector",
    "figures": "views.notebook",
    **dict.fromkeys(["fit", "regress", "restore", "select", "similar"], "analysis.api"),
}


def __getattr__(name: str) -> Any:
    # Import lazily, so that the CLI does not pay for importing river.
    if name in _MODULE_BY_EXPORT:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
