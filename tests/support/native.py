"""Compiles loop IR in this process, and calls it on NumPy arrays.

native = Native([function])
native.call("name", a, b, 3)            # arrays are pointers, numbers are numbers
native.launch("kernel", tasks, a, b, 3)  # every task in turn, as thread 0
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from tests.support.processors import need_native
from treadle.codegen.backend import compile_function
from treadle.ir import abi
from treadle.ir import nodes as ir
from treadle.sim import VectorEngine
from treadle.targets import parse_target
from treadle.targets.families import VECTOR_ENGINE
from treadle.targets.target import MathMode, Target

_Word = ctypes.c_int64
_Kernel = ctypes.CFUNCTYPE(None, _Word, _Word, _Word)


class Native:
    """Code for the Vector Engine goes through LLVM's back end too, and is then simulated."""

    def __init__(
        self,
        functions: Sequence[ir.Function],
        target: Target | str = "cpu",
        math: MathMode = "default",
    ) -> None:
        target = parse_target(target) if isinstance(target, str) else target
        self.functions = {function.name: function for function in functions}
        self.engine = None
        if target.family is VECTOR_ENGINE:
            texts = [compile_function(each, target, math).llvm_ir for each in functions]
            self.engine = VectorEngine(texts, [f.name for f in functions if f.is_kernel], {})
            return
        codes = [compile_function(each, target, math).code for each in functions]
        need_native(target)
        builder = llvm.JITLibraryBuilder().add_current_process()
        for function, code in zip(functions, codes, strict=True):
            builder.add_object_img(code)
            builder.export_symbol(function.name)
        self._jit = llvm.create_lljit_compiler()
        self._library = builder.link(self._jit, "test")

    def address(self, name: str) -> int:
        return self.engine.address(name) if self.engine else self._library[name]

    def call(self, name: str, *arguments: Any) -> Any:
        function = self.functions[name]
        types = [_ctype(getattr(each, "type", ir.I64)) for each in function.parameters]
        signature = ctypes.CFUNCTYPE(function.returns and _ctype(function.returns), *types)
        arrays = [each for each in arguments if isinstance(each, np.ndarray)]
        with self.engine.running(arrays) if self.engine else nullcontext():
            return signature(self.address(name))(*map(_word, arguments))

    def launch(self, name: str, tasks: int, *arguments: Any) -> None:
        words = np.array([_word(each) for each in arguments], np.int64)
        _parallel_for(0, self.address(name), words.ctypes.data, tasks, 0)


@ctypes.CFUNCTYPE(None, *[_Word] * 5)
def _parallel_for(context: int, kernel: int, arguments: int, tasks: int, site: int) -> None:
    for task in range(tasks):
        _Kernel(kernel)(arguments, task, 0)


def serial_context() -> np.ndarray:
    """A context that can only launch kernels, and runs their tasks in turn."""
    context = np.zeros(abi.Context.WORDS, np.int64)
    context[abi.Context.PARALLEL_FOR] = ctypes.cast(_parallel_for, ctypes.c_void_p).value
    context[abi.Context.THREADS] = 1
    return context


def _ctype(type_: ir.Type) -> Any:
    return ctypes.c_void_p if type_.scope else np.ctypeslib.as_ctypes_type(type_.dtype.numpy)


def _word(argument: Any) -> Any:
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument
