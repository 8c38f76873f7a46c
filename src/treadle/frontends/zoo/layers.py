"""The layers of image classifiers, with random weights that keep activations of order 1."""

from __future__ import annotations

import math
from typing import Any

from onnx import TensorProto

from treadle.frontends.zoo.network import Builder, Network
from treadle.frozen import frozen

CLASSES = 1000


@frozen
class Features:
    value: str
    channels: int


class Classifier:
    """Builds a network from `image`, [batch, 3, 224, 224], to the scores of 1,000 classes."""

    def __init__(self, name: str, opset: int = 13, batch: int | str = 1) -> None:
        self._builder = Builder(name, opset)
        self._batch = batch
        self.image = Features(
            self._builder.input("data", TensorProto.FLOAT, [batch, 3, 224, 224]), 3
        )

    def apply(self, operator: str, x: Features, *others: str, **attributes: Any) -> Features:
        """An operator that keeps the number of channels."""
        return Features(self._builder.node(operator, x.value, *others, **attributes), x.channels)

    def conv(
        self,
        x: Features,
        channels: int,
        taps: int,
        stride: int = 1,
        *,
        groups: int = 1,
        bias: bool = False,
        padded: bool = True,
        gain: float = 1.0,
    ) -> Features:
        # He's scale: a factor of 2 in variance makes up for the half that a ReLU removes.
        fan_in = x.channels // groups * taps * taps
        shape = (channels, x.channels // groups, taps, taps)
        parameters = [self._builder.weight(*shape, deviation=gain * math.sqrt(2 / fan_in))]
        if bias:
            parameters.append(self._builder.weight(channels, deviation=0.02))
        value = self._builder.node(
            "Conv",
            x.value,
            *parameters,
            kernel_shape=[taps] * 2,
            strides=[stride] * 2,
            pads=[taps // 2 if padded else 0] * 4,
            group=groups,
        )
        return Features(value, channels)

    def norm(self, x: Features, gain: float = 1.0) -> Features:
        """Batch normalization whose statistics are near enough to 0 and 1 to keep the scale."""
        weight = self._builder.weight
        scale = weight(x.channels, mean=gain, deviation=0.1 * gain)
        shift = weight(x.channels, deviation=0.02 * gain)
        mean = weight(x.channels, deviation=0.02)
        variance = weight(x.channels, mean=1.0, deviation=0.1)
        return self.apply("BatchNormalization", x, scale, shift, mean, variance, epsilon=1e-5)

    def relu(self, x: Features) -> Features:
        return self.apply("Relu", x)

    def relu6(self, x: Features) -> Features:
        return self.apply("Clip", x, self._builder.scalar(0), self._builder.scalar(6))

    def add(self, x: Features, y: Features) -> Features:
        return self.apply("Add", x, y.value)

    def concat(self, x: Features, y: Features) -> Features:
        value = self._builder.node("Concat", x.value, y.value, axis=1)
        return Features(value, x.channels + y.channels)

    def pool(self, operator: str, x: Features, taps: int, padding: int = 0) -> Features:
        """Pooling that halves the height and the width."""
        return self.apply(operator, x, kernel_shape=[taps] * 2, strides=[2, 2], pads=[padding] * 4)

    def flatten(self, x: Features, side: int) -> Features:
        return Features(self._builder.node("Flatten", x.value), x.channels * side * side)

    def average(self, x: Features) -> Features:
        """The mean of each channel, as [batch, channels]."""
        return self.flatten(self.apply("GlobalAveragePool", x), side=1)

    def dense(self, x: Features, channels: int) -> Features:
        weights = self._builder.weight(channels, x.channels, deviation=math.sqrt(1 / x.channels))
        bias = self._builder.weight(channels, deviation=0.02)
        return Features(self._builder.node("Gemm", x.value, weights, bias, transB=1), channels)

    def finish(self, scores: Features) -> Network:
        self._builder.output(scores.value, "scores", [self._batch, scores.channels])
        return self._builder.finish()
