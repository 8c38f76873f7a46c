"""Reduces loop IR to a few lines."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from treadle.codegen.families import host_of
from treadle.codegen.workers import Workers
from treadle.debug.loop_files import Trial
from treadle.debug.reduce.edits import EDITS, Edit
from treadle.debug.reduce.faults import Command, fault_of, gist
from treadle.debug.reduce.search import minimize
from treadle.driver.options import Options, target_of
from treadle.errors import Error, InternalError, ModelError, SimulationError
from treadle.frozen import frozen
from treadle.ir.nodes import Function
from treadle.ir.parser import parse
from treadle.ir.text import show
from treadle.ir.verifier import verify, verify_calls
from treadle.runtime.families import runs_here
from treadle.targets import MathMode

Functions = Sequence[Function]


@frozen
class ReducedLoops:
    text: str
    fault: str


def reduce_loops(
    functions: Functions,
    options: Options,
    test: Command | None,
    device: str | None,
    tolerance: float | None,
    report: Callable[[int], None],
) -> ReducedLoops | None:
    """None if there is no fault. `report` is told the lines of each smaller text."""
    with Workers(1) as workers:
        trial = Trial(options, workers, device, tolerance)
        judges = [_by_compiling(trial), _by_running(trial)]
        if test:
            judges = [lambda functions: test.fault(".tir", show(functions).encode())]
        for judge in judges:
            start = time.monotonic()
            if fault := judge(functions):
                # What takes much longer than the original has lost the end of a loop.
                trial.seconds = 5 + 3 * (time.monotonic() - start)
                return ReducedLoops(_Search(functions, judge, fault, report).run(), fault)
    return None


Judge = Callable[[Functions], "str | None"]


class _Search:
    def __init__(
        self, functions: Functions, judge: Judge, fault: str, report: Callable[[int], None]
    ) -> None:
        self._judge, self._fault, self._report = judge, fault, report
        self._text = show(functions)
        self._seen = {self._text: True}
        self._must_be_valid = _invalidity(functions) is None

    def run(self) -> str:
        before = None
        while self._text != before:
            before = self._text
            minimize(parse(self._text), self._fails)
            for edit in EDITS:
                for position in range(len(parse(self._text))):
                    self._apply(edit, position)
        return self._text

    def _apply(self, edit: Edit, position: int) -> None:
        functions = list(parse(self._text))
        function = functions[position]

        def fails(kept: list[Any]) -> bool:
            functions[position] = edit.keeping(function, set(kept))
            return self._fails(functions)

        if not fails([]):
            minimize(edit.parts(function), fails)

    def _fails(self, functions: Functions) -> bool:
        """A candidate is judged as it is read back, because the text is what the user gets."""
        text = show(functions)
        if text not in self._seen:
            try:
                read = parse(text)
            except ModelError:
                read = ()
            is_fit = bool(read) and not (self._must_be_valid and _invalidity(read))
            self._seen[text] = is_fit and self._judge(read) == self._fault
            if self._seen[text]:
                self._text = text
                self._report(text.count("\n"))
        return self._seen[text]


def _invalidity(functions: Functions) -> str | None:
    try:
        verify_calls(functions, is_whole=False)
        for function in functions:
            verify(function)
    except InternalError as error:
        return gist(str(error))
    return None


def _by_compiling(trial: Trial) -> Judge:
    target, math = target_of(trial.options), cast(MathMode, trial.options.math)

    def judge(functions: Functions) -> str | None:
        if fault := _invalidity(functions):
            return fault
        for function in functions:
            machine = target if function.workgroup else host_of(target)
            if cause := trial.workers.submit([function], machine, math).failure():
                return gist(cause)
        return None

    return judge


def _by_running(trial: Trial) -> Judge:
    def judge(functions: Functions) -> str | None:
        if not trial.device and not runs_here(target_of(trial.options)):
            return None
        try:
            buffers = trial.compare(functions)
        except (InternalError, SimulationError) as error:
            return fault_of(error)
        except Error:
            return None
        return None if all(each.passed for each in buffers) else "a mismatch with the interpreter"

    return judge
