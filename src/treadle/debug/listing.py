"""What each pass made, as text, and the time that it took."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from treadle.codegen.families import host_of
from treadle.codegen.lower import deep_recursion, lower_to_llvm
from treadle.codegen.objects import CompiledObject
from treadle.errors import Error, InputError
from treadle.graph import text as graph_text
from treadle.graph.nodes import Graph, Model
from treadle.ir import traverse
from treadle.ir.nodes import Function
from treadle.ir.pass_runner import PASSES, Passes, check_names
from treadle.ir.program import Program
from treadle.ir.text import show
from treadle.plan import text as plan_text
from treadle.plan.steps import Plan
from treadle.targets import MathMode, Target


class Listing:
    """Watches a build. Each text is written as soon as it exists, for a later pass may fail."""

    def __init__(
        self,
        after: Collection[str],
        kernel: str | None,
        target: Target,
        math: MathMode,
        write: Callable[[str], None],
    ) -> None:
        check_names(after, (*PASSES, "all"), "to print after")
        # Only from here on can one kernel be shown alone.
        every = PASSES[PASSES.index("kernels") :] if kernel else PASSES
        self.after = every if "all" in after else after
        self._kernel, self._target, self._math, self._write = kernel, target, math, write
        self._model: Model | None = None
        self._chosen: list[Function] = []
        #: In this process, in order.
        self.seconds: dict[str, float] = {}
        #: Summed over the functions, which the workers compile side by side.
        self.worker_seconds: defaultdict[str, float] = defaultdict(float)

    def watch(self, name: str, result: object, seconds: float) -> None:
        self.seconds[name] = seconds
        match result:
            case Model():
                self._model = result
                self._print(name, lambda: graph_text.show(result))
            case Graph() if model := self._model:
                self._print(name, lambda: graph_text.show(replace(model, graph=result)))
            case Plan():
                self._print(name, lambda: plan_text.show(result))
            case Program():
                if self._kernel:
                    self._kernel = result.stand_ins.get(self._kernel, self._kernel)
                self.start_from(result.functions)
            case list():
                self._compiled(result)

    def start_from(self, functions: Sequence[Function]) -> None:
        self._chosen = with_callees(functions, self._kernel) if self._kernel else list(functions)
        self._print("kernels", lambda: show(self._chosen))
        if "legalize" in self.after or "emit" in self.after:
            for function in self._chosen:
                self._lower(function)

    def _lower(self, function: Function) -> None:
        """Does again what a worker does, which gives back only the code."""

        def print_result(name: str, result: object, _: float) -> None:
            self._print(name, lambda: show(result) if isinstance(result, Function) else str(result))

        target = self._target if function.workgroup else host_of(self._target)
        try:
            with deep_recursion():
                lower_to_llvm(function, target, self._math, Passes(watch=print_result))
        except Error:
            return  # The worker fails too, and that is reported with a reproducer.

    def _compiled(self, objects: list[CompiledObject]) -> None:
        for name, seconds in (pair for each in objects for pair in each.seconds):
            self.worker_seconds[name] += seconds
        names = {each.name for each in self._chosen}
        self._print("llvm", lambda: "\n".join(x.assembly for x in objects if x.name in names))

    def _print(self, name: str, text: Callable[[], str]) -> None:
        if name in self.after:
            self._write(f"{';' if name == 'emit' else '#'} after {name}\n{text()}")


def with_callees(functions: Sequence[Function], name: str) -> list[Function]:
    """The function of this name, and those that it calls."""
    by_name = {each.name: each for each in functions}
    if name not in by_name:
        raise InputError(f"there is no kernel named {name!r}", f"There are: {', '.join(by_name)}")
    found = [by_name.pop(name)]
    for function in found:
        for callee in traverse.callees(function.body):
            if callee in by_name:
                found.append(by_name.pop(callee))
    return found
