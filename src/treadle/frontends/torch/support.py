"""Which nodes of an FX graph are needed, and which of those Treadle lacks."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int, optimization_hint
from torch.utils._pytree import tree_leaves

from treadle.errors import ModelError
from treadle.frontends.names import printable
from treadle.frontends.torch import operators, strided
from treadle.frontends.torch.registry import SIZED_BY_DATA, find_operator
from treadle.frontends.torch.tensors import unsupported_kind

NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool, bool, int, float
ASSERT = "aten._assert_scalar.default"
ASSERT_TENSOR = "aten._assert_async.default", "aten._assert_async.msg"
ITEM = "aten._local_scalar_dense.default"
COND, WHILE = "cond", "while_loop"
CHECK_INFO = "aten._linalg_check_errors.default"
#: Above this order LAPACK's factorizations, which work in blocks, are faster than Treadle's.
_LARGEST_FACTORED = 8
#: Tracing has checked these already.
_SETTLED = "aten._assert_tensor_metadata.default", "aten.sym_constrain_range_for_size.default"
_FOR_TRAINING = "dropout", "bernoulli", "batch_norm"


class RefusedError(ModelError):
    """Treadle cannot compile these nodes, though it may the others. `reasons` name operators."""

    def __init__(
        self, *lines: str, nodes: Sequence[fx.Node] = (), reasons: Sequence[str] = ()
    ) -> None:
        super().__init__(*lines)
        self.nodes, self.reasons = nodes, reasons


def nodes_of(module: fx.GraphModule) -> list[fx.Node]:
    """Those of the branches and loops too."""
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def needed_nodes(graph: fx.Graph, outputs: Iterable[fx.Node]) -> list[fx.Node]:
    """What the outputs and the assertions depend on, in order."""
    needed = set(outputs)
    for node in reversed(graph.nodes):
        is_check = str(node.target) in (ASSERT, CHECK_INFO)
        if is_check or (node.op == "call_function" and node.is_impure()):
            needed.add(node)
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed and str(node.target) not in _SETTLED]


def unwrap_checks(graph: fx.Graph) -> None:
    """PyTorch threads a token through `linalg`'s checks, to keep them. Here they stay without."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, check, *arguments = node.args
        if str(check) == CHECK_INFO:
            for reader in list(node.users):
                reader.replace_all_uses_with(token)
                graph.erase_node(reader)
            node.target, node.args, node.meta["val"] = check, tuple(arguments), None


def _obstacle(node: fx.Node) -> str | None:
    """The operator's name if Treadle lacks it, with the kind of tensor if that is what it lacks."""
    if node.op != "call_function":
        return None
    # A user's operator that has effects is an argument of one of PyTorch's.
    wrapped = (each for each in node.args if isinstance(each, torch._ops.OpOverload))
    name, example = printable(str(next(wrapped, node.target))), node.meta.get("val")
    if name != str(node.target) or node.kwargs.get("generator") is not None:
        return name
    for x in tree_leaves([example, *(each.meta.get("val") for each in node.all_input_nodes)]):
        if isinstance(x, torch.Tensor) and (kind := unsupported_kind(x)):
            return None if node.target is operator.getitem else f"{name} of {kind} tensors"
    if node.target is operator.getitem:
        return None
    if is_on_complex(node) and not find_operator(node.target, is_complex=True):
        return f"{name} of complex tensors"
    if name in (ASSERT, *ASSERT_TENSOR, CHECK_INFO, ITEM, COND, WHILE):
        return None
    if "unbacked_bindings" in node.meta and name not in SIZED_BY_DATA:
        return name
    if isinstance(example, NUMBERS):
        is_read = isinstance(node.target, torch._ops.OpOverload) and "sym_" not in name
        return name if is_read else None
    is_known = is_on_complex(node) or strided.is_strided(node) or find_operator(node.target)
    return None if is_known else name


def holds_complex(node: fx.Node) -> bool:
    examples = tree_leaves(node.meta.get("val"))
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in examples)


def is_on_complex(node: fx.Node) -> bool:
    return any(map(holds_complex, (node, *node.all_input_nodes)))


def _slowness(node: fx.Node) -> str | None:
    """What makes the node slower here than in PyTorch."""
    shapes = [getattr(each.meta.get("val"), "shape", ()) for each in node.all_input_nodes]
    if str(node.target).startswith("aten._fft_"):
        # Its stages and their matrices would be made in every run.
        lengths = (shape[n] for shape in (shapes[0], node.meta["val"].shape) for n in node.args[1])
        return None if all(map(is_concrete_int, lengths)) else "lengths that vary"
    if getattr(find_operator(node.target), "__module__", "") == operators.linalg.__name__:
        orders = (min(map(optimization_hint, shape[-2:])) for shape in shapes if len(shape) > 1)
        return "large matrices" if max(orders) > _LARGEST_FACTORED else None
    return None


def refuse_slow(nodes: Sequence[fx.Node]) -> None:
    """Refuses what Treadle can compile, but PyTorch runs faster."""
    if slow := {node: cause for node in nodes if (cause := _slowness(node))}:
        reasons = [f"{node.target} (it is faster there for {why})" for node, why in slow.items()]
        raise RefusedError(*reasons, nodes=list(slow), reasons=reasons)


def refuse_unsupported(nodes: Sequence[fx.Node]) -> None:
    lacking: dict[str, list[fx.Node]] = {}
    for node in nodes:
        if name := _obstacle(node):
            lacking.setdefault(name, []).append(node)
    if not lacking:
        return
    lines = [
        f"{name}: node '{label(first)}'" + (f" and {len(others)} more" if others else "")
        for name, (first, *others) in lacking.items()
    ]
    if any(word in name for name in lacking for word in _FOR_TRAINING):
        remedy = "The model seems to be in training mode. Call model.eval() first."
    else:
        remedy = 'torch.compile(model, backend="treadle") leaves them to PyTorch by default.'
    heading = "the model uses PyTorch operators that Treadle does not support"
    refused = [node for group in lacking.values() for node in group]
    raise RefusedError(heading, *lines, remedy, nodes=refused, reasons=list(lacking))


def is_random(node: fx.Node) -> bool:
    """Attention has PyTorch's tag too, for a dropout that Treadle refuses."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and "attention" not in str(node.target)


def label(node: fx.Node) -> str:
    """The node's name, after that of the module which it came from."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    path = re.sub(r"^L\['\w+'\]\.?", "", paths[-1]) if paths else ""
    return printable(f"{path}/{node.name}" if path else node.name)
