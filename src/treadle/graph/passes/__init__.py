"""Rewrites that make a graph faster on any target. Each file has one rule."""

import dataclasses
from typing import Literal

from treadle.graph.nodes import Graph, Model
from treadle.graph.passes.affine import fold_affine
from treadle.graph.passes.attention import recognize_attention
from treadle.graph.passes.division import multiply_by_reciprocal
from treadle.graph.passes.exactness import delicate_nodes
from treadle.graph.passes.gelu import recognize_gelu
from treadle.graph.passes.normalize import recognize_normalize
from treadle.graph.passes.padding import fold_padding
from treadle.graph.passes.softmax import recognize_softmax
from treadle.graph.rewrite import Rule, Spare, rewrite
from treadle.ir.pass_runner import Passes

_PATTERNS: dict[str, Rule] = {
    "gelu": recognize_gelu,
    "normalize": recognize_normalize,
    "softmax": recognize_softmax,
    "attention": recognize_attention,
    "fold-padding": fold_padding,
}
_REGROUPINGS: dict[str, Rule] = {"fold-affine": fold_affine, "reciprocal": multiply_by_reciprocal}


def optimize(
    model: Model, math: Literal["strict", "default", "fast"], passes: Passes | None = None
) -> Model:
    """With strict math, constants are not regrouped or inverted, which would change rounding."""
    runner = passes or Passes()

    def apply(name: str, graph: Graph, rules: dict[str, Rule], spare: Spare | None = None) -> Graph:
        chosen = [rule for part, rule in rules.items() if part not in runner.disabled]
        return runner.improve(name, lambda old: rewrite(old, *chosen, spare=spare), graph)

    graph = apply("recognize", model.graph, _PATTERNS)
    # These move the constants by which the patterns above are known, so they come second.
    if math != "strict":
        graph = apply("regroup", graph, _REGROUPINGS, delicate_nodes)
    return dataclasses.replace(model, graph=graph)
