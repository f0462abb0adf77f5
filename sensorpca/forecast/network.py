"""The forecasting model: one small neural network, shared by all channels of an area.

It has two hidden layers and a linear skip connection. It is a quantile regression (Koenker and
Bassett 1978), so the median minimises the absolute error and an outlier's gradient is bounded. It
is trained by Adam with decoupled weight decay (Loshchilov and Hutter 2019), and predicts with a
running average of its weights (Polyak and Juditsky 1992).
"""

import math
from itertools import accumulate, pairwise
from typing import Self

import msgspec
import numpy as np

from sensorpca.util.arrays import Float32Array

# the forecast, and the bounds of its band
QUANTILES = np.array([0.5, 0.1, 0.9], np.float32)
MEDIAN, LOWER, UPPER = range(3)  # indices into QUANTILES
_QUANTILE_WEIGHTS = np.array([1, 0.5, 0.5], np.float32)  # in the loss
_HIDDEN_UNIT_COUNT = 48
_NEGATIVE_SLOPE = 0.1  # of the leaky ReLU, so that no unit dies permanently in years of training
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.15
_MAX_AVERAGED_STEP_COUNT = 100


class QuantileNetwork(msgspec.Struct):
    """Each array holds all layers, flattened and concatenated. Input 0 must be a constant."""

    input_count: int
    output_count: int
    weights: Float32Array
    averaged_weights: Float32Array
    mean_gradient: Float32Array  # Adam's first moment
    mean_squared_gradient: Float32Array
    step_count: int = 0

    @classmethod
    def from_linear_weights(cls, linear_weights: Float32Array) -> Self:
        """Create a network that equals the linear map of shape (inputs, targets, quantiles)."""
        input_count = len(linear_weights)
        output_count = linear_weights[0].size
        parameter_count = sum(map(math.prod, _get_layer_shapes(input_count, output_count)))
        weights, average, gradient, squared_gradient = (
            np.zeros(parameter_count, np.float32) for _ in range(4)
        )
        network = cls(input_count, output_count, weights, average, gradient, squared_gradient)
        first_weights, second_weights, _, skip_weights = network._split_layers(network.weights)
        rng = np.random.default_rng(0)
        for layer in (first_weights, second_weights):
            layer[:] = rng.normal(0, len(layer) ** -0.5, layer.shape)
        skip_weights[:] = linear_weights.reshape(input_count, output_count)
        network.averaged_weights[:] = network.weights
        return network

    def predict(self, features: Float32Array) -> Float32Array:
        """Map (examples, inputs) to (examples, targets, quantiles)."""
        return self._forward(self.averaged_weights, features)[-1]

    def train(
        self, features: Float32Array, targets: Float32Array, sample_weight: Float32Array
    ) -> None:
        """Take one optimiser step. `targets` is (examples, targets), NaN where not yet observed."""
        gradient = self.compute_loss_gradient(features, targets, sample_weight)
        self.step_count += 1
        self.mean_gradient += 0.1 * (gradient - self.mean_gradient)
        self.mean_squared_gradient += 0.01 * (gradient**2 - self.mean_squared_gradient)
        gradient_rms = np.sqrt(self.mean_squared_gradient / (1 - 0.99**self.step_count)) + 1e-8
        self.weights -= _LEARNING_RATE * (
            self.mean_gradient / gradient_rms + _WEIGHT_DECAY * self.weights
        )
        # An unused weight would decay to a subnormal number, on which products are very slow.
        self.weights[np.abs(self.weights) < 1e-10] = 1e-10
        self.averaged_weights += (self.weights - self.averaged_weights) / min(
            self.step_count / 4 + 1, _MAX_AVERAGED_STEP_COUNT
        )

    def compute_loss_gradient(
        self, features: Float32Array, targets: Float32Array, sample_weight: Float32Array
    ) -> Float32Array:
        """Return the gradient of the weighted mean pinball loss, by backpropagation."""
        first_hidden, second_hidden, quantiles = self._forward(self.weights, features)
        _, second_weights, output_weights, _ = self._split_layers(self.weights)
        target_weights = (targets == targets) * sample_weight[:, None] / len(features)
        loss_derivative = (
            ((quantiles > targets[..., None]) - QUANTILES)
            * _QUANTILE_WEIGHTS
            * target_weights[..., None]
        )
        output_delta = loss_derivative.reshape(len(features), -1)
        second_delta = output_delta @ output_weights.T * _compute_relu_derivative(second_hidden)
        first_delta = second_delta @ second_weights.T * _compute_relu_derivative(first_hidden)
        pairs = (
            (features, first_delta),
            (first_hidden, second_delta),
            (second_hidden, output_delta),
            (features, output_delta),
        )
        return np.concatenate([(layer_input.T @ delta).ravel() for layer_input, delta in pairs])

    def _forward(
        self, weights: Float32Array, features: Float32Array
    ) -> tuple[Float32Array, Float32Array, Float32Array]:
        """Return the activations of both hidden layers, and the predicted quantiles."""
        first_weights, second_weights, output_weights, skip_weights = self._split_layers(weights)
        first_hidden = _apply_leaky_relu(features @ first_weights)
        second_hidden = _apply_leaky_relu(first_hidden @ second_weights)
        output = second_hidden @ output_weights + features @ skip_weights
        return first_hidden, second_hidden, output.reshape(len(features), -1, len(QUANTILES))

    def _split_layers(self, weights: Float32Array) -> list[Float32Array]:
        """Return each layer's weight matrix as a view of the flat `weights`."""
        shapes = _get_layer_shapes(self.input_count, self.output_count)
        bounds = pairwise(accumulate(map(math.prod, shapes), initial=0))
        return [
            weights[start:end].reshape(shape)
            for (start, end), shape in zip(bounds, shapes, strict=True)
        ]


def _get_layer_shapes(input_count: int, output_count: int) -> list[tuple[int, int]]:
    return [
        (input_count, _HIDDEN_UNIT_COUNT),
        (_HIDDEN_UNIT_COUNT, _HIDDEN_UNIT_COUNT),
        (_HIDDEN_UNIT_COUNT, output_count),
        (input_count, output_count),
    ]


def _apply_leaky_relu(pre_activations: Float32Array) -> Float32Array:
    activations: Float32Array = np.maximum(pre_activations, _NEGATIVE_SLOPE * pre_activations)
    return activations


def _compute_relu_derivative(activations: Float32Array) -> Float32Array:
    return np.maximum(activations > 0, np.float32(_NEGATIVE_SLOPE))
