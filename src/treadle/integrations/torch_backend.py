"""`torch.compile(model, backend="treadle")`, which PyTorch finds through an entry point.

PyTorch's AOTAutograd makes each graph functional and reduces it to ATen operators. Treadle compiles
that at the first call, when the weights are real tensors.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from treadle.driver.compiler import compile
from treadle.errors import InputError, ModelError
from treadle.frontends.torch.registry import decompositions
from treadle.frontends.torch.source import GraphSource
from treadle.frontends.torch.strided import addresses_an_input
from treadle.frontends.torch.tensors import borrow, memory_order
from treadle.integrations.torch_aliases import OverlapError, arrangement, check_apart
from treadle.integrations.torch_results import split
from treadle.integrations.torch_weights import WeightWatch
from treadle.module import Module

_log = logging.getLogger(__name__)

_OPTIONS = "device", "freeze", "freezing", "math", "precision", "target", "threads", "weights"
#: The kinds of result that AOTAutograd makes from an input.
_OF_AN_INPUT = "alias_of_input", "is_input"


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `treadle.compile`, and `freezing`. Every `mode` compiles alike."""
    settings = dict(options or {})
    if unknown := settings.keys() - _OPTIONS:
        raise InputError(f"there is no option {min(unknown)!r}. Use {', '.join(_OPTIONS)}.")
    freezing = settings.pop("freezing", settings.pop("freeze", inductor.freezing))
    results = fx.map_arg(graph.graph.output_node().args[0], lambda n: n.meta.get("example_value"))
    # This spares tracing a backward graph. AOTAutograd finds the subtler cases.
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in results):
        return _refuse_gradients
    return _Traces(graph, example_inputs, results, freezing, settings)


class _Traces:
    """PyTorch's guards do not notice where inputs lie in memory, so this does.

    It matters to a graph with `as_strided`, and to one that writes to an input which shares memory
    with another. Those are traced again for each arrangement of the inputs.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        examples: Sequence[Any],
        results: Sequence[Any],
        freezing: bool,
        settings: Mapping[str, Any],
    ) -> None:
        self._graph, self._freezing, self._settings = graph, freezing, settings
        self._arranged: dict[Hashable, Callable[..., Any]] = {}
        first, depends_on_arrangement = self._trace(examples, results)
        self._usual = None if depends_on_arrangement else first

    def __call__(self, *arguments: Any) -> Any:
        if self._usual:
            with contextlib.suppress(OverlapError):
                return self._usual(*arguments)
        key = arrangement(arguments)
        if key not in self._arranged:
            with FakeTensorMode(allow_non_fake_inputs=True) as mode:
                results = self._graph(*tree_map_only(torch.Tensor, mode.from_tensor, arguments))
            with tracing(TracingContext(FakeTensorMode(allow_non_fake_inputs=True))):
                self._arranged[key], _ = self._trace(arguments, results)
        return self._arranged[key](*arguments)

    def _trace(
        self, examples: Sequence[Any], results: Sequence[Any]
    ) -> tuple[Callable[..., Any], bool]:
        nodes: list[fx.Node] = []

        def for_inference(aten: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
            nodes.extend(aten.graph.nodes)
            for node in aten.graph.find_nodes(op="placeholder"):
                node.meta.setdefault("val", None)  # a trace with fixed sizes has none for a number
            known = TracingContext.get().fw_metadata
            changed = known.mutated_inp_runtime_indices
            frozen = {*known.static_input_indices} - {*changed} if self._freezing else set()
            # The new values of the inputs come first.
            kinds = enumerate(zip(results, known.output_info, strict=False), len(changed))
            eager = {n: x for n, (x, info) in kinds if info.output_type.name not in _OF_AN_INPUT}
            return _CompiledGraph(aten, eager, frozen, changed, self._settings)

        compiler = aot_autograd(
            fw_compiler=lambda *_: _refuse_gradients,
            inference_compiler=for_inference,
            decompositions=dict(decompositions()),
        )
        return compiler(self._graph, examples), any(map(addresses_an_input, nodes))


def _refuse_gradients(*arguments: Any) -> NoReturn:
    """At the call, since PyTorch may be set to answer a compiler's error by running eagerly."""
    raise ModelError(
        "the model's results need gradients, but Treadle compiles only for inference",
        "Call the model under torch.no_grad() or torch.inference_mode().",
    )


class _CompiledGraph:
    """PyTorch shares one graph among all instances of a class. Frozen, each has its own module."""

    #: Tells AOTAutograd to pass the arguments as one list.
    _boxed_call = True

    def __init__(
        self,
        aten: fx.GraphModule,
        eager: Mapping[int, torch.Tensor],
        frozen: set[int],
        changed: Sequence[int],
        settings: Mapping[str, Any],
    ) -> None:
        """`frozen` and `changed` are positions of inputs: those to compile in, and to write."""
        self._aten, self._changed, self._gpu = aten, changed, _gpu_of(aten)
        self._settings = settings if self._gpu is None else _settings_on(self._gpu, settings)
        self._placeholders = aten.graph.find_nodes(op="placeholder")
        computed, self._finish = split(aten.graph, eager)
        self._outputs = {f"output_{n}": node for n, node in enumerate(computed)}
        used = [n for n, node in enumerate(self._placeholders) if node.users]
        self._frozen = [n for n in used if n in frozen and _has_fixed_shape(self._placeholders[n])]
        #: The position of each input, and the order of its axes unless it is a number.
        self._inputs: dict[str, tuple[int, tuple[int, ...] | None]] = {}
        for n, node in enumerate(self._placeholders):
            if isinstance(node.meta["val"], torch.SymInt):
                self._inputs[node.name] = n, None
            elif node.users and n not in self._frozen:
                self._inputs[node.name] = n, memory_order(node.meta["val"])
        #: By the identities of the weights.
        self._modules: dict[tuple[int, ...], tuple[Module, WeightWatch]] = {}
        self._compiling = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        if self._changed:
            check_apart(arguments, self._changed)
        if not self._outputs:
            return self._finish(arguments, ())
        module = self._module_for([arguments[n] for n in self._frozen])
        inputs = {
            name: np.int64(arguments[n]) if order is None else borrow(arguments[n], order)
            for name, (n, order) in self._inputs.items()
        }
        stream = None if self._gpu is None else torch.cuda.current_stream(self._gpu).cuda_stream
        return self._finish(arguments, list(module.run(inputs, stream=stream).values()))

    def _module_for(self, weights: Sequence[torch.Tensor]) -> Module:
        key = tuple(map(id, weights))
        held = self._modules.get(key)
        if held and held[1].is_current(weights):
            return held[0]
        with self._compiling:
            if self._modules.get(key) is held:
                if held:
                    _log.warning(
                        "The model's frozen weights have changed, so it is compiled again. If "
                        'they change often, give torch.compile options={"freezing": False}.'
                    )
                watch = WeightWatch(weights)
                self._modules[key] = self._compile(weights), watch
                for weight in () if held else weights:
                    weakref.finalize(weight, _forget, weakref.ref(self), key).atexit = False
            return self._modules[key][0]

    def _compile(self, weights: Sequence[torch.Tensor]) -> Module:
        nodes = self._placeholders
        inputs = {nodes[n]: name for name, (n, _) in self._inputs.items()}
        frozen = {nodes[n]: weight for n, weight in zip(self._frozen, weights, strict=True)}
        source = GraphSource(
            "PyTorch's graph", self._aten, inputs, frozen, self._outputs, in_memory_order=True
        )
        return compile(source, **{"threads": torch.get_num_threads(), **self._settings})


def _gpu_of(aten: fx.GraphModule) -> int | None:
    examples = tree_leaves([node.meta.get("val") for node in aten.graph.nodes])
    numbers = {x.device.index or 0 for x in examples if isinstance(x, torch.Tensor) and x.is_cuda}
    if len(numbers) > 1:
        raise ModelError(
            f"the graph has tensors on the GPUs {sorted(numbers)}, but a module runs on one",
            "Compile each GPU's part of the model by itself.",
        )
    return min(numbers, default=None)


def _settings_on(gpu: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """PyTorch calls AMD's GPUs "cuda" too."""
    kind = "rocm" if torch.version.hip else "cuda"
    return {"target": kind, "device": f"{kind}:{gpu}", **settings}


def _forget(graph: weakref.ref[_CompiledGraph], key: tuple[int, ...]) -> None:
    if alive := graph():
        alive._modules.pop(key, None)


def _has_fixed_shape(node: fx.Node) -> bool:
    example = node.meta["val"]
    return isinstance(example, torch.Tensor) and all(isinstance(n, int) for n in example.shape)
