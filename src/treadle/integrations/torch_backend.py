"""`torch.compile(model, backend="treadle")`, which PyTorch finds through an entry point.

PyTorch's AOTAutograd makes each graph functional and reduces it to ATen operators. Treadle compiles
that at the first call, when the weights are real tensors.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from treadle.errors import InputError, ModelError
from treadle.frontends.torch.decomposed import decompositions
from treadle.frontends.torch.strided import addresses_an_input
from treadle.frontends.torch.support import unwrap_checks
from treadle.integrations.torch_aliases import OverlapError, arrangement
from treadle.integrations.torch_fallback import Fallback
from treadle.integrations.torch_graph import CompiledGraph

_OWN_OPTIONS = "fallback", "freeze", "freezing"
_OPTIONS = *_OWN_OPTIONS, "device", "math", "precision", "target", "threads", "weights"
#: The kinds of result that AOTAutograd makes from an input.
_OF_AN_INPUT = "alias_of_input", "is_input"


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `treadle.compile`, `freezing` and `fallback`. `mode` is ignored."""
    settings = dict(options or {})
    if unknown := settings.keys() - _OPTIONS:
        raise InputError(f"there is no option {min(unknown)!r}. Use {', '.join(_OPTIONS)}.")
    freezing = settings.pop("freezing", settings.pop("freeze", inductor.freezing))
    results = fx.map_arg(graph.graph.output_node().args[0], lambda n: n.meta.get("example_value"))
    fallback = Fallback(settings.pop("fallback", True))
    return _Traces(graph, example_inputs, results, freezing, settings, fallback)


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
        fallback: Fallback,
    ) -> None:
        self._graph, self._freezing, self._settings = graph, freezing, settings
        self._fallback = fallback
        self._arranged: dict[Hashable, Callable[..., Any]] = {}
        first, depends_on_arrangement = self._trace(examples, results)
        self._usual = None if depends_on_arrangement else first

    def __call__(self, *arguments: Any) -> Any:
        results = self._run(arguments)
        self._fallback.warn()
        return results

    def _run(self, arguments: Sequence[Any]) -> Any:
        if self._usual:
            with contextlib.suppress(OverlapError):
                return self._usual(*arguments)
        key = arrangement(arguments)
        if key not in self._arranged:
            with FakeTensorMode(allow_non_fake_inputs=True) as mode:
                results = self._graph(*tree_map_only(torch.Tensor, mode.from_tensor, arguments))
            with tracing(TracingContext(FakeTensorMode(allow_non_fake_inputs=True))):
                self._arranged[key], _ = self._trace(arguments, results)
        try:
            return self._arranged[key](*arguments)
        except OverlapError as error:
            return self._run_eagerly(error, *arguments)

    def _run_eagerly(self, reason: Exception, *arguments: Any) -> Any:
        """It raises at the call, since PyTorch may be set to hide a compiler's errors."""
        self._fallback.accept(reason)
        return self._graph.forward(*arguments)

    def _trace(
        self, examples: Sequence[Any], results: Sequence[Any]
    ) -> tuple[Callable[..., Any], bool]:
        """A function for the graph, and whether it holds only for this arrangement."""
        try:
            # This spares tracing a backward graph. AOTAutograd finds the subtler cases.
            if torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in results):
                _refuse_gradients()
            return self._trace_for_inference(examples, results)
        except RestartAnalysis:
            raise
        except Exception as error:
            # A traceback would keep the examples alive.
            reason = error.with_traceback(None) if self._fallback.is_allowed else error
            return functools.partial(self._run_eagerly, reason), False

    def _trace_for_inference(
        self, examples: Sequence[Any], results: Sequence[Any]
    ) -> tuple[Callable[..., Any], bool]:
        nodes: list[fx.Node] = []

        def for_inference(aten: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
            unwrap_checks(aten.graph)
            nodes.extend(aten.graph.nodes)
            for node in aten.graph.find_nodes(op="placeholder"):
                node.meta.setdefault("val", None)  # a trace with fixed sizes has none for a number
            known = TracingContext.get().fw_metadata
            # Tokens, which order effects, come first among the inputs and the results.
            tokens = len(known.tokens)
            changed = [tokens + n for n in known.mutated_inp_runtime_indices]
            fixed = {*known.static_input_indices} - {*range(tokens), *changed}
            frozen = fixed if self._freezing else set()
            # Then come the new values of the inputs. A subclass of Tensor is any number of results.
            plain = () if any(map(is_traceable_wrapper_subclass, results)) else results
            kinds = enumerate(zip(plain, known.output_info, strict=False), tokens + len(changed))
            eager = {n: x for n, (x, info) in kinds if info.output_type.name not in _OF_AN_INPUT}
            return CompiledGraph(aten, eager, frozen, changed, self._settings, self._fallback)

        compiler = aot_autograd(
            fw_compiler=_refuse_gradients,
            inference_compiler=for_inference,
            decompositions=dict(decompositions()),
        )
        return compiler(self._graph, examples), any(map(addresses_an_input, nodes))


def _refuse_gradients(*arguments: Any) -> NoReturn:
    raise ModelError(
        "the model's results need gradients, but Treadle compiles only for inference",
        "Call the model under torch.no_grad() or torch.inference_mode().",
    )
