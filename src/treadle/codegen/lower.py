"""The half of code generation that needs no LLVM, and so cannot abort the process."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.codegen.legalize import legalize
from treadle.codegen.limits import verify_for_target
from treadle.codegen.llvm.device import emit_device_module
from treadle.codegen.llvm.module import emit_module
from treadle.codegen.ve import legalize_for_ve
from treadle.ir.nodes import Function
from treadle.ir.pass_runner import Passes
from treadle.ir.verifier import verify
from treadle.targets.target import MathMode, Target


def lower_to_llvm(
    function: Function, target: Target, math: MathMode, passes: Passes | None = None
) -> str:
    """A GPU's target is for its kernels. The code that launches them takes `host_target()`."""
    passes = passes or Passes()
    passes.run("verify", verify, function)
    passes.run("verify", verify_for_target, function, target)
    emit = emit_device_module if target.gpu else emit_module
    make_legal = legalize_for_ve if target.is_vector_engine else legalize
    legal = passes.run("legalize", make_legal, function, target, math)
    return passes.run("emit", emit, legal, target, math)


@contextmanager
def deep_recursion() -> Iterator[None]:
    """For lowering outside a worker: expressions grow deep when math functions are expanded."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, 20_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
