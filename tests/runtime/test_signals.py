"""Ctrl-C stops a run that would never end, and the module goes on giving right results."""

import faulthandler
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from functools import partial

import numpy as np
import onnx
import pytest

import treadle
from tests.support import mlir
from tests.support.programs import artifact, visits
from treadle import te
from treadle.ir.abi import Context
from treadle.module import Module
from treadle.runtime.callbacks import function_of, serving

ENDLESS = 1 << 62

#: Each function counts to `%n`, in another way.
COUNTERS = """
func.func @for_loop(%n: index, %out: memref<2xi64>) {
  %c0 = arith.constant 0 : index
  %r = func.call @count(%n) : (index) -> i64
  memref.store %r, %out[%c0] : memref<2xi64>
  return
}
func.func private @count(%n: index) -> i64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero) -> i64 {
    %next = arith.addi %sum, %one : i64
    scf.yield %next : i64
  }
  return %r : i64
}
func.func @while_loop(%n: index, %out: memref<2xi64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r = scf.while (%i = %c0) : (index) -> index {
    %more = arith.cmpi ne, %i, %n : index
    scf.condition(%more) %i : index
  } do {
  ^body(%i: index):
    %next = arith.addi %i, %c1 : index
    scf.yield %next : index
  }
  %word = arith.index_cast %r : index to i64
  memref.store %word, %out[%c0] : memref<2xi64>
  return
}
func.func private @leaves(%n: i64) -> i64 {
  %one = arith.constant 1 : i64
  %is_leaf = arith.cmpi sle, %n, %one : i64
  %r = scf.if %is_leaf -> i64 {
    scf.yield %n : i64
  } else {
    %half = arith.shrsi %n, %one : i64
    %rest = arith.subi %n, %half : i64
    %a = func.call @leaves(%half) : (i64) -> i64
    %b = func.call @leaves(%rest) : (i64) -> i64
    %sum = arith.addi %a, %b : i64
    scf.yield %sum : i64
  }
  return %r : i64
}
func.func @recursion(%n: index, %out: memref<2xi64>) {
  %c0 = arith.constant 0 : index
  %word = arith.index_cast %n : index to i64
  %r = func.call @leaves(%word) : (i64) -> i64
  memref.store %r, %out[%c0] : memref<2xi64>
  return
}
func.func @last_task(%n: index, %out: memref<2xi64>) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %own = arith.muli %n, %bx : index
    %r = func.call @count(%own) : (index) -> i64
    memref.store %r, %out[%bx] : memref<2xi64>
    gpu.terminator
  }
  return
}
func.func @launches(%n: index, %out: memref<2xi64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i64
  scf.for %i = %c0 to %n step %c1 {
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
               threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
      %sum = memref.load %out[%c0] : memref<2xi64>
      %next = arith.addi %sum, %one : i64
      memref.store %next, %out[%c0] : memref<2xi64>
      gpu.terminator
    }
  }
  return
}
"""


def in_child(work):
    """So that a run which does not stop fails its test, and no signal reaches the test runner."""

    def watched():
        faulthandler.dump_traceback_later(30, exit=True, file=sys.__stderr__)
        gc.disable()  # Python drops what a handler raises inside a finalizer
        work()

    child = multiprocessing.get_context("fork").Process(target=watched)
    child.start()
    child.join()
    assert child.exitcode == 0


def stops(endless, check):
    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(2):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                endless()
            check()

    check()
    in_child(work)


@pytest.fixture(scope="module", params=["cpu", "gfx906", "ve"])
def counters(request, tmp_path_factory):
    return mlir.compiled(tmp_path_factory.mktemp("mlir"), COUNTERS, request.param, threads=2)


@pytest.mark.parametrize("name", ["for_loop", "while_loop", "recursion", "last_task", "launches"])
def test_an_mlir_function(counters, name):
    def check():
        count, out = 100 if name == "launches" else 100_003, np.zeros(2, np.int64)
        counters.call(name, count, out)
        assert out.sum() == count

    stops(partial(counters.call, name, ENDLESS, np.zeros(2, np.int64)), check)


@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_schedule(is_parallel):
    n, a = te.var("n", "int64"), te.placeholder((8,), "int64", name="A")
    k = te.reduce_axis((0, n), "k")
    b = te.compute((8,), lambda i: te.sum(a[i], axis=k), name="B")
    schedule = te.create_schedule(b.op)
    if is_parallel:
        schedule[b].parallel(b.op.axis[0])
    function, x, y = treadle.build(schedule, [a, b, n], threads=3), np.arange(8), np.arange(8)

    def check():
        function(x, y, 100_003)
        assert np.array_equal(y, 100_003 * x)

    stops(partial(function, x, y, ENDLESS), check)


@pytest.mark.parametrize(("target", "device"), [("cpu", None), ("sm_80", "sim"), ("ve", "sim")])
@pytest.mark.parametrize(
    "body",
    [
        """y = Loop(n, true, x) <body = b (int64 i, bool c, int64[1] sum) => (bool d, int64[1] next)
                                 { d = Identity(c)  next = Add(sum, x) }>""",
        "shape = Reshape(n, one)  wide = Expand(x, shape)  y = ReduceSum(wide)",
    ],
    ids=["loop", "one task"],
)
def test_a_model(body, target, device):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (int64 n, int64[1] x) => (int64[1] y)'
        f"<bool true = {{1}}, int64[1] one = {{1}}> {{ {body} }}"
    )
    module = treadle.compile(model, target, device)

    def run(count):
        return module.run({"n": np.array(count), "x": np.array([3])})["y"]

    def check():
        assert run(50) == (153 if "Loop" in body else 150)

    stops(partial(run, 1 << 39), check)


@pytest.mark.parametrize("threads", [1, 3])
def test_one_launch_of_short_tasks(threads):
    module = Module(artifact(visits), threads)

    def check():
        assert list(module.run({"plan": np.array([7, 2, 0])})["sums"]) == [3] * 7

    stops(partial(module.run, {"plan": np.array([ENDLESS, 1, 0])}), check)


def test_a_handler_that_raises_nothing_runs_in_mid_run_and_may_use_the_module(tmp_path):
    text = """func.func @wait(%flag: memref<i64>) -> i64 {
      %zero = arith.constant 0 : i64
      %r = scf.while : () -> i64 {
        %seen = memref.load %flag[] : memref<i64>
        %waits = arith.cmpi eq, %seen, %zero : i64
        scf.condition(%waits) %seen : i64
      } do {
      ^body(%seen: i64):
        scf.yield
      }
      return %r : i64
    }"""
    module, flag = mlir.compiled(tmp_path, text), np.array(0)

    def work():
        signal.signal(signal.SIGALRM, lambda *_: flag.fill(module(np.array(7))))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        assert module(flag) == 7

    in_child(work)


def test_ctrl_c_at_any_step_of_a_callback_is_raised_and_not_dropped():
    def interrupted_at(step):
        steps = itertools.count()

        def trace(frame, event, _):
            frame.f_trace_opcodes = True
            if event != "call" or frame.f_code.co_name == "callback":
                if next(steps) == step:
                    signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
                return trace

        with serving({Context.READ: (1, abs)}) as context:
            sys.settrace(trace)
            function_of(1)(context[Context.READ])(-1)
            sys.settrace(None)
        return next(steps)

    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        count = interrupted_at(-1)
        assert count > 5
        for step in range(count):
            with pytest.raises(KeyboardInterrupt):
                interrupted_at(step)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    in_child(work)
