"""Built-in networks: ONNX models with seeded random weights, which need no download."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from treadle.errors import ModelError

if TYPE_CHECKING:
    from onnx import ModelProto

    from treadle.frontends.zoo.network import Network

PREFIX = "zoo:"
Maker: TypeAlias = "Callable[[], Network]"

# By module and function name: importing one imports onnx, which a cache hit does not need.
_NETWORKS = {
    "resnet18": ("vision", "resnet18"),
    "resnet50": ("vision", "resnet50"),
    "resnet50v2": ("vision", "resnet50v2"),
    "mobilenet": ("vision", "mobilenet"),
    "mobilenetv2": ("vision", "mobilenetv2"),
    "vgg16": ("vision", "vgg16"),
    "densenet121": ("vision", "densenet121"),
    "squeezenet1.1": ("vision", "squeezenet"),
    "bert-base": ("bert", "bert_base"),
}


def names() -> tuple[str, ...]:
    """The names of the built-in networks."""
    return tuple(_NETWORKS)


def model(name: str) -> ModelProto:
    """A built-in network as a self-contained ONNX model, which other engines can run too."""
    return find(name)().to_proto()


def find(name: str) -> Maker:
    """The function that generates a network."""
    if name not in _NETWORKS:
        raise ModelError(
            f"there is no built-in network named {name!r}", f"There are: {', '.join(_NETWORKS)}"
        )
    module, function = _NETWORKS[name]

    def make() -> Network:
        network: Network = getattr(importlib.import_module(f"{__name__}.{module}"), function)()
        return network

    return make
