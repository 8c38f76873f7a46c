"""A functional ATen graph, which is compiled at its first call."""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._inductor import config as inductor
from torch.fx.experimental.symbolic_shapes import is_nested_int
from torch.utils._pytree import tree_leaves

from treadle.driver.compiler import compile
from treadle.errors import InputError, ModelError, TargetError
from treadle.frontends.torch.importer import SEED
from treadle.frontends.torch.source import GraphSource
from treadle.frontends.torch.support import (
    RefusedError,
    is_random,
    needed_nodes,
    nodes_of,
    refuse_slow,
)
from treadle.frontends.torch.tensors import borrow, memory_order
from treadle.integrations.torch_aliases import check_apart
from treadle.integrations.torch_fallback import Fallback, divide
from treadle.integrations.torch_results import split
from treadle.integrations.torch_weights import WeightWatch
from treadle.module import Module

_log = logging.getLogger(__name__)


class CompiledGraph:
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
        fallback: Fallback,
    ) -> None:
        """`frozen` and `changed` are positions of inputs: those to compile in, and to write."""
        self._aten, self._changed, self._gpu = aten, changed, _gpu_of(aten)
        self._settings, self._fallback = settings, fallback
        #: What runs instead of one module, once Treadle has refused some of the graph.
        self._parts: Callable[..., Sequence[Any]] | None = None
        self._is_seeded = not inductor.fallback_random and any(map(is_random, nodes_of(aten)))
        self._placeholders = aten.graph.find_nodes(op="placeholder")
        computed, self._finish = split(aten.graph, eager)
        self._outputs = {f"output_{n}": node for n, node in enumerate(computed)}
        needed = set(needed_nodes(aten.graph, computed))
        used = [n for n, node in enumerate(self._placeholders) if node in needed]
        self._frozen = [n for n in used if n in frozen and _has_fixed_shape(self._placeholders[n])]
        #: The position of each input, and the order of its axes unless it is a number.
        self._inputs: dict[str, tuple[int, tuple[int, ...] | None]] = {}
        for n, node in enumerate(self._placeholders):
            if isinstance(node.meta["val"], torch.SymInt) and not is_nested_int(node.meta["val"]):
                self._inputs[node.name] = n, None
            elif n in used and n not in self._frozen and isinstance(node.meta["val"], torch.Tensor):
                self._inputs[node.name] = n, memory_order(node.meta["val"])
        #: By the identities of the weights.
        self._modules: dict[tuple[int, ...], tuple[Module, WeightWatch]] = {}
        self._compiling = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        if self._changed:
            check_apart(arguments, self._changed)
        return self._finish(arguments, self._compute(arguments))

    def _compute(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if self._parts:
            return self._parts(*arguments)
        if not self._outputs:  # though there may be assertions
            return self._uncompiled(*arguments)
        try:
            module = self._module_for([arguments[n] for n in self._frozen])
        except Exception as error:
            if self._is_about_options(error):
                raise
            self._fallback.accept(error)
            refused = error.nodes if isinstance(error, RefusedError) else self._aten.graph.nodes
            self._parts = self._divide(refused)
        else:
            return self._run_or_retry(module, arguments)
        return self._parts(*arguments)

    def _is_about_options(self, error: Exception) -> bool:
        if isinstance(error, TargetError):
            return bool(self._settings.keys() & {"target", "device"})
        return isinstance(error, InputError) and bool(self._settings)

    def _run_or_retry(self, module: Module, arguments: Sequence[Any]) -> Sequence[Any]:
        """Where a check fails, PyTorch either raises its own error or shows that there is none."""
        try:
            return self._run(module, arguments)
        except Exception as error:
            if not self._fallback.is_allowed:
                raise
            refusal = error
        results = self._uncompiled(*arguments)
        self._fallback.accept(refusal)
        return results

    @functools.cached_property
    def _uncompiled(self) -> Callable[..., Sequence[Any]]:
        return self._divide(self._aten.graph.nodes)

    def _divide(self, refused: Collection[fx.Node]) -> Callable[..., Sequence[Any]]:
        weights = {self._placeholders[n] for n in self._frozen}

        def compiler(part: fx.GraphModule, inputs: Sequence[fx.Node]) -> CompiledGraph:
            frozen = {n for n, node in enumerate(inputs) if node in weights}
            return CompiledGraph(part, {}, frozen, (), self._settings, self._fallback)

        return divide(self._aten, list(self._outputs.values()), refused, compiler)

    def _run(self, module: Module, arguments: Sequence[Any]) -> Sequence[Any]:
        inputs = {
            name: np.int64(arguments[n]) if order is None else borrow(arguments[n], order)
            for name, (n, order) in self._inputs.items()
        }
        if self._is_seeded:
            inputs[SEED] = np.int64(torch.empty((), dtype=torch.int64, device="cpu").random_())
        stream = None if self._gpu is None else torch.cuda.current_stream(self._gpu).cuda_stream
        return list(module.run(inputs, stream=stream).values())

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
        if self._fallback.is_allowed:
            refuse_slow(self._aten.graph.nodes)
        nodes = self._placeholders
        inputs = {nodes[n]: name for name, (n, _) in self._inputs.items()}
        frozen = {nodes[n]: weight for n, weight in zip(self._frozen, weights, strict=True)}
        graph = "PyTorch's graph", self._aten, inputs, frozen, self._outputs
        source = GraphSource(*graph, in_memory_order=True, is_seeded=self._is_seeded)
        defaults: dict[str, Any] = {"threads": torch.get_num_threads(), **_place_of(self._gpu)}
        return compile(source, **{**defaults, **self._settings})


def _gpu_of(aten: fx.GraphModule) -> int | None:
    examples = tree_leaves([node.meta.get("val") for node in aten.graph.nodes])
    numbers = {x.device.index or 0 for x in examples if isinstance(x, torch.Tensor) and x.is_cuda}
    if len(numbers) > 1:
        raise ModelError(
            f"the graph has tensors on the GPUs {sorted(numbers)}, but a module runs on one",
            "Compile each GPU's part of the model by itself.",
        )
    return min(numbers, default=None)


def _place_of(gpu: int | None) -> dict[str, str]:
    """PyTorch calls AMD's GPUs "cuda" too."""
    kind = "rocm" if torch.version.hip else "cuda"
    return {} if gpu is None else {"target": kind, "device": f"{kind}:{gpu}"}


def _forget(graph: weakref.ref[CompiledGraph], key: tuple[int, ...]) -> None:
    if alive := graph():
        alive._modules.pop(key, None)


def _has_fixed_shape(node: fx.Node) -> bool:
    example = node.meta["val"]
    return isinstance(example, torch.Tensor) and all(isinstance(n, int) for n in example.shape)
