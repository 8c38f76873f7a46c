"""`onnx.backend.base.Backend`, over `treadle.compile`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper
from onnx.backend import base

from treadle.driver.compiler import compile
from treadle.errors import InputError, ModelError, TargetError
from treadle.frontends.binding import UnboundInputError
from treadle.frontends.source import open_source
from treadle.ir.abi import RANDOM_INPUT
from treadle.module import Module


class PreparedModel(base.BackendRep):
    def __init__(self, module: Module) -> None:
        self.module = module

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or one array.

        The outputs can be indexed by position and by name.
        """
        if kwargs:
            raise InputError(f"run takes no option {min(kwargs)!r}. Give options to prepare.")
        names = [info.name for info in self.module.inputs if info.name != RANDOM_INPUT]
        outputs = self.module.run(_by_name(inputs, names))
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model imports. Nothing is compiled."""
        try:
            open_source(model).load(kwargs.get("input_shapes"))
        except ModelError as error:
            if not isinstance(error, UnboundInputError):
                return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """The keywords are those of `treadle.compile`."""
        if not cls.supports_device(device):
            raise TargetError(
                f"the ONNX backend does not support the device {device!r}. Use 'CPU'."
            )
        return PreparedModel(compile(model, **kwargs))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset or in `opset_version`. It infers `outputs_info`."""
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        given = _by_name(inputs, [name for name in node.input if name])
        arrays = {name: np.asarray(array) for name, array in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = [helper.make_opsetid(*each) for each in {node.domain: 1, "": opset}.items()]
        graph = helper.make_graph([node], "node", declared, outputs)
        return cls.run_model(
            helper.make_model(graph, opset_imports=opsets), arrays, device, **kwargs
        )


def _by_name(inputs: Any, names: list[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(arrays) != len(names):
        raise InputError(f"{len(arrays)} arrays were given, but the model's inputs are {names}.")
    return dict(zip(names, arrays, strict=True))
