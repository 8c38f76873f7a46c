"""The half of code generation that needs no LLVM, and so cannot abort the process."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.codegen.families import rules_of
from treadle.codegen.limits import refuse
from treadle.ir.nodes import Function
from treadle.ir.pass_runner import Passes
from treadle.ir.verifier import verify
from treadle.targets.target import MathMode, Target


def lower_to_llvm(
    function: Function, target: Target, math: MathMode, passes: Passes | None = None
) -> str:
    """A GPU's target is for its kernels. The code that launches them takes `host_of` it."""
    passes, rules = passes or Passes(), rules_of(target)
    passes.run("verify", verify, function)
    passes.run("verify", refuse, function, target, rules.refusals(function, target))
    legal = passes.run("legalize", rules.legalize, function, target, math)
    return passes.run("emit", rules.emit, legal, target, math)


@contextmanager
def deep_recursion() -> Iterator[None]:
    """For lowering outside a worker: expressions grow deep when math functions are expanded."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, 20_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
