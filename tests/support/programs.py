"""Small programs built by hand, which exercise the runtime without the rest of the compiler."""

import functools
import os
import subprocess
import sys
import tempfile
import textwrap
from contextlib import nullcontext

import numpy as np

from treadle.artifact import Artifact
from treadle.artifact.files import saving
from treadle.artifact.writer import Code, Writer
from treadle.codegen.support import support_functions
from treadle.codegen.workers import Workers
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.program import LaunchSite, Program, TensorInfo, Weight
from treadle.targets import parse_target

WORDS = ir.pointer_to(DType.i64)
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)


class Entry(Builder):
    def __init__(self):
        super().__init__()
        self.parameters = tuple(
            ir.Var(WORDS, name) for name in ("context", "weights", "inputs", "outputs")
        )
        self.context, self.weights, self.inputs, self.outputs = self.parameters

    def word(self, words, position):
        return self.symbol(ex.load(words, position), "word", low=None)

    def input(self, position, dtype=DType.i64):
        return self.let(pointer(ex.load(self.inputs, position), dtype))

    def service(self, field):
        return ex.load(self.context, int(field))

    def memory(self, field, size):
        block = self.call_for(ir.I64, self.service(field), self.context, size)
        with self.if_(ex.apply("eq", block, 0)):
            self.return_(abi.OUT_OF_MEMORY)
        return block

    def output(self, position, dtype, shape):
        block = self.memory(Context.ALLOCATE, ix.product(shape) * dtype.size)
        for offset, word in enumerate((block, *shape)):
            self.store(self.outputs, position + offset, word)
        return pointer(block, dtype)

    def launch(self, kernel, tasks, arguments, site=0):
        self.add(ir.Launch(self.context, kernel, tasks, tuple(map(ex.as_expr, arguments)), site))

    def program(self, inputs, outputs, kernels=(), weights=(), size=0, checks=(), sites=()):
        self.return_(abi.OK)
        entry = ir.Function(abi.ENTRY, self.parameters, self.finish(), ir.I64)
        return Program((entry, *kernels), inputs, outputs, weights, size, checks, sites)


def pointer(address, dtype):
    return ex.reinterpret(address, ir.pointer_to(dtype))


def lookup():
    """rows = TABLE[ids] + x, by way of the arena, and count = len(ids)."""
    task, k = Symbol("task"), Builder()
    ids = ir.Var(WORDS, "ids")
    table, x, out = (ir.Var(ir.pointer_to(DType.f32), name) for name in ("table", "x", "out"))
    row = k.symbol(ex.load(ids, task), "row")
    k.store(out, 4 * task, ex.add(ex.load(table, 4 * row, 4), ex.load(x, 4 * task, 4)))
    parameters = (task, Symbol("thread"), ids, table, x, out)
    kernel = ir.Function("gather_add", parameters, k.finish(), is_kernel=True)

    b = Entry()
    count, ids = b.word(b.inputs, 1), b.input(0)
    rows = b.output(0, DType.f32, (count, 4))
    b.store(b.output(3, DType.i64, ()), 0, count)
    with b.loop("position", count) as position:
        row = b.word(ids, position)
        with b.if_(ex.apply("not", ex.within(row, len(TABLE)))):
            b.store(b.context, int(Context.FIRST_DETAIL), row)
            b.store(b.context, Context.FIRST_DETAIL + 1, len(TABLE))
            b.return_(abi.FIRST_CHECK + 1)
    arena = pointer(b.memory(Context.RESERVE, 16 * count), DType.f32)
    table = ex.address(pointer(b.weights, DType.f32), 16)
    b.launch("gather_add", count, (ids, table, b.input(2, DType.f32), arena), site=1)
    b.call(b.service(Context.COPY), rows, arena, 16 * count)
    return b.program(
        (TensorInfo("ids", DType.i64, ("n",)), TensorInfo("values", DType.f32, ("n", 4))),
        (TensorInfo("rows", DType.f32, ("n", 4)), TensorInfo("count", DType.i64, ())),
        (kernel,),
        (Weight(0, lambda: np.array(7, np.int8)), Weight(64, lambda: TABLE)),
        size=256,
        checks=(("unused",), ("index ", " of 'embed' is not below ", ".")),
        sites=(
            LaunchSite("unused", (), None),
            LaunchSite("gather_add", ("embed",), Symbol("n") * 4),
        ),
    )


def echo():
    """Copies a matrix of bf16 and a scalar bool."""
    b = Entry()
    shape = (b.word(b.inputs, 1), b.word(b.inputs, 2))
    copy = b.service(Context.COPY)
    b.call(copy, b.output(0, DType.bf16, shape), b.input(0), 2 * ix.product(shape))
    b.call(copy, b.output(3, DType.bool_, ()), b.input(3), 1)
    tensors = (TensorInfo("matrix", DType.bf16, ("a", "b")), TensorInfo("flag", DType.bool_, ()))
    return b.program(tensors, tensors)


def memory():
    """`sizes` has the bytes of an arena, a freed block, a block left behind and an output."""
    b = Entry()
    arena, freed, left, output = (b.word(b.input(0), position) for position in range(4))
    b.output(0, DType.u8, (output,))
    b.store(b.output(2, DType.i64, ()), 0, b.memory(Context.RESERVE, arena))
    block = b.memory(Context.ALLOCATE, freed)
    b.memory(Context.ALLOCATE, left)
    b.call(b.service(Context.FREE), b.context, block)
    return b.program(
        (TensorInfo("sizes", DType.i64, (4,)),),
        (TensorInfo("block", DType.u8, ("size",)), TensorInfo("arena", DType.i64, ())),
    )


def visits():
    """Launches a kernel many times, whose tasks each sleep and then add the launch's number.

    `plan` has the tasks, the launches and the microseconds. Task `i` writes to slot `i % 1024`,
    which also gets its thread. `early` counts launches that returned before their tasks did.
    """
    task, thread, k = Symbol("task"), Symbol("thread"), Builder()
    sums, threads, done = (ir.Var(WORDS, name) for name in ("sums", "threads", "done"))
    number, microseconds = Symbol("number"), Symbol("microseconds")
    with k.if_(ex.less(0, microseconds)):
        k.call("usleep", microseconds)
    k.store(threads, task % 1024, thread)
    for words, offset, amount in ((sums, task % 1024, number), (done, 0, 1)):
        k.add(ir.Atomic(ir.Var(ir.I64, "before"), "add", words, offset, (ex.as_expr(amount),)))
    parameters = (task, thread, sums, threads, done, number, microseconds)
    kernel = ir.Function("visit", parameters, k.finish(), is_kernel=True)

    b = Entry()
    tasks, launches, microseconds = (b.word(b.input(0), position) for position in range(3))
    slots = ix.minimum(tasks, 1024)
    sums, threads = b.output(0, DType.i64, (slots,)), b.output(2, DType.i64, (slots,))
    early, done = b.output(4, DType.i64, ()), pointer(b.memory(Context.RESERVE, 8), DType.i64)
    b.store(early, 0, 0)
    with b.loop("slot", slots) as slot:
        b.store(sums, slot, 0)
    with b.loop("launch", launches) as launch:
        b.store(done, 0, 0)
        b.launch("visit", tasks, (sums, threads, done, launch + 1, microseconds))
        with b.if_(ex.apply("ne", ex.load(done, 0), tasks)):
            b.store(early, 0, ex.add(ex.load(early, 0), 1))
    per_slot = (TensorInfo(name, DType.i64, ("slots",)) for name in ("sums", "threads"))
    return b.program(
        (TensorInfo("plan", DType.i64, (3,)),),
        (*per_slot, TensorInfo("early", DType.i64, ())),
        (kernel,),
        sites=(LaunchSite("visit", ("loop",), 5),),
    )


def write(destination, program, target, math, code):
    is_path = isinstance(destination, os.PathLike)
    with saving(destination) if is_path else nullcontext(destination) as file:
        writer = Writer(file, program)
        writer.write_weights()
        writer.write_code(code, target, math)


def compile_objects(functions, target):
    with Workers() as workers:
        compiled = workers.submit(functions, target, "default").result()
    return {each.name: each.code for each in compiled}


@functools.cache
def support_objects(target):
    return compile_objects(support_functions(target), target)


@functools.cache
def artifact(make_program, target="cpu"):
    program, target = make_program(), parse_target(target)
    code = compile_objects(program.functions, target)
    with tempfile.TemporaryFile() as file:
        write(file, program, target, "default", Code(code, support_objects(target)))
        return Artifact(file, make_program.__name__)


def write_without_code(destination, program=None, target="x86-64-v2"):
    """An artifact that can be opened but not run."""
    code = Code({"first": b"first code", "second": b"more code"}, {"pool": b"support"})
    target = parse_target(target) if isinstance(target, str) else target
    write(destination, program or lookup(), target, "fast", code)


def in_new_process(make_program, folder, script):
    """Runs `script` where `path` names the program's artifact, and expects a clean exit."""
    path = folder / "program.trd"
    artifact(make_program).save(path)
    prelude = f"import numpy as np\nfrom treadle.module import load\npath = {str(path)!r}\n"
    command = [sys.executable, "-W", "ignore", "-c", prelude + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
