"""Loop IR in a file: compiling it, and running it against the interpreter on made-up arguments."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import numpy as np

from treadle.codegen.workers import Workers
from treadle.debug.check import Comparison, compare
from treadle.driver.compiler import build_program
from treadle.driver.options import Options, target_of
from treadle.errors import Error, InternalError, ModelError
from treadle.ir import abi, traverse
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Symbol
from treadle.ir.interpreter import Interpreter
from treadle.ir.nodes import Function, Var
from treadle.ir.parser import parse
from treadle.ir.program import LaunchSite, Program, TensorInfo
from treadle.module import Module
from treadle.system.text import read_text
from treadle.targets import Target

Result = TypeVar("Result")

#: Nothing says how long a pointer's buffer is, so these are tried in turn.
_LENGTHS = (1 << 12, 1 << 16, 1 << 20, 1 << 24)
#: For a symbol whose bounds allow it. Odd, so that a loop has both whole vectors and a tail.
_USUAL_SIZE = 19


def read_functions(path: str) -> tuple[Function, ...]:
    try:
        functions = parse(read_text(Path(path)))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        functions = ()
    if not functions:
        raise ModelError(
            f"cannot read {path}: it holds no loop IR",
            "Get some from `treadle compile MODEL --print-ir-after kernels`.",
        )
    return functions


def loose_program(functions: Sequence[Function]) -> Program:
    return Program(tuple(functions), (), (), (), 0, (), (), is_whole=False)


@dataclass
class Trial:
    """Runs the first of some functions, or task 0 of it, both compiled and interpreted."""

    options: Options
    workers: Workers
    device: str | None = None
    tolerance: float | None = None
    #: For each of the two runs.
    seconds: float = 120.0

    def compare(self, functions: Sequence[Function]) -> list[Comparison]:
        """Of each buffer that holds what its type says. A run that fails raises an `Error`."""
        function = functions[0]
        length, expected = _isolated(lambda: self._interpret(functions), self.seconds)
        arguments = _arguments(function, length)
        program = _program(functions, arguments, target_of(self.options))
        built = build_program(program, self.options, self.workers)
        buffers = {x.name: a for x, a in arguments.items() if isinstance(a, np.ndarray)}

        def run() -> dict[str, Array]:
            return Module(built.artifact, 1, self.device).run(buffers)

        recast = _recast_pointers(function)
        expected = {name: array for name, array in expected.items() if name not in recast}
        return compare(_isolated(run, self.seconds), expected, self.tolerance)

    def _interpret(self, functions: Sequence[Function]) -> tuple[int, dict[str, Array]]:
        function, wave_size = functions[0], target_of(self.options).wave_size
        for length in _LENGTHS:
            arguments = _arguments(function, length)
            try:
                interpreter = Interpreter(functions, wave_size=wave_size)
                interpreter.call(function.name, *arguments.values())
            except InternalError as error:
                fault = error
                if "is outside a block" not in str(error):
                    break
            else:
                return length, {
                    x.name: a for x, a in arguments.items() if isinstance(a, np.ndarray)
                }
        raise ModelError(
            f"the interpreter cannot run {function.name} on made-up arguments: {fault}",
            "Check the model that it came from instead.",
        )


def _arguments(function: Function, length: int) -> dict[Var | Symbol, Array | int]:
    arguments: dict[Var | Symbol, Array | int] = {}
    sizes: dict[Symbol, int] = {}
    for position, parameter in enumerate(function.parameters):
        if isinstance(parameter, Symbol):
            size = 0 if function.is_kernel and position < 2 else _USUAL_SIZE
            for bound, within in ((parameter.low, max), (parameter.high, min)):
                size = size if bound is None else within(size, ix.evaluate(bound, sizes))
            arguments[parameter] = sizes[parameter] = size
        elif parameter.type.scope:
            # Seeded by name, so that a buffer keeps its contents when others are removed.
            random, dtype = np.random.default_rng([*parameter.name.encode()]), parameter.type.dtype
            values = random.uniform(-1, 1, length) if dtype.is_float else random.random(length) * 2
            arguments[parameter] = values.astype(dtype.numpy)
        else:
            arguments[parameter] = 1
    return arguments


def _recast_pointers(function: Function) -> set[str]:
    """Scratch memory is bytes that hold floats, which need not agree to the last bit."""
    recast = [x.value for _, x in traverse.nodes(function.body) if isinstance(x, ir.Reinterpret)]
    pointers = [each.pointer if isinstance(each, ir.Address) else each for each in recast]
    return {each.name for each in pointers if isinstance(each, Var)}


def _program(
    functions: Sequence[Function], arguments: dict[Var | Symbol, Array | int], target: Target
) -> Program:
    """A model that copies each buffer, runs the first function on the copies, and gives them."""
    function, b, words = functions[0], Builder("host"), ir.pointer_to(DType.i64)
    parameters = [Var(words, name) for name in ("context", "weights", "inputs", "outputs")]
    context, _, inputs, outputs = parameters
    passed: list[ir.Expr] = []
    infos: list[TensorInfo] = []
    extents = []
    for parameter, argument in arguments.items():
        type_ = parameter.type if isinstance(parameter, Var) else ir.I64
        if isinstance(argument, int):
            passed.append(ir.Const(type_, argument))
            continue
        block = b.call_for(ir.I64, ex.load(context, Context.ALLOCATE), context, argument.nbytes)
        word = 2 * len(infos)
        source = ex.load(inputs, word)
        b.call(ex.load(context, Context.COPY), block, source, argument.nbytes, context)
        b.store(outputs, word, block)
        b.store(outputs, word + 1, argument.size)
        passed.append(ex.reinterpret(ex.as_expr(block), type_))
        infos.append(TensorInfo(parameter.name, type_.dtype, argument.shape))
        extents += [argument.nbytes] * target.family.has_simulator
    if function.is_kernel:
        b.add(ir.Launch(context, function.name, 1, tuple(passed[2:]), 0, tuple(extents)))
    else:
        b.call(function.name, *passed)
    b.return_(abi.OK)
    entry = Function(abi.ENTRY, tuple(parameters), b.finish(), ir.I64)
    site = LaunchSite(function.name, (), None)
    return Program((entry, *functions), tuple(infos), tuple(infos), (), 0, (), (site,))


def _isolated(work: Callable[[], Result], seconds: float) -> Result:
    """In a child process, because arbitrary loop IR may crash or never end."""

    def child(answers: Connection) -> None:
        try:
            answers.send(work())
        except Error as error:
            answers.send(error)

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(theirs,))
    process.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            raise ModelError(f"the loop IR did not end within {seconds:.0f} s")
        answer: Result | Error = ours.recv()
    except EOFError:
        raise InternalError("the process that ran the loop IR died") from None
    finally:
        process.kill()
        process.join()
        ours.close()
    if isinstance(answer, Error):
        raise answer
    return answer
