"""A small synthetic run that compiles or loads the kernels before the first real row arrives."""

import numpy as np

from sensorpca.pca.block import Block
from sensorpca.pca.online.model import Model
from sensorpca.pca.scoring.scores import Scores
from sensorpca.pca.settings import ModelSettings
from sensorpca.util.durations import HOUR, Duration

_SAMPLE_ROWS = np.array([[1, 2, 4], [3, 5, 6], [2, 1, 3], [6, 7, 9], [4, np.nan, 5]])
SAMPLE_BLOCK = Block(np.arange(len(_SAMPLE_ROWS)) * HOUR, ("a", "b", "c"), _SAMPLE_ROWS)


def create_sample_model() -> Model:
    """Create a model whose warm-up ends before the last row of `SAMPLE_BLOCK`."""
    return Model(ModelSettings(warm_up=Duration(4 * HOUR)), HOUR)


def precompile_model() -> None:
    model = create_sample_model()
    model.learn(SAMPLE_BLOCK)
    assert model.basis
    Scores.from_rows(model.basis, *model.fill(SAMPLE_BLOCK.values))
