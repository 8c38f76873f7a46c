"""A module for the Vector Engine, loaded on the host."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from numpy.lib.array_utils import byte_bounds

from treadle.codegen.objects import LlvmText
from treadle.codegen.support import support_functions
from treadle.errors import SimulationError, whence
from treadle.ir.dtypes import Array
from treadle.ir.nodes import Function
from treadle.sim.counts import Table, VectorCounts, vector_table
from treadle.sim.llvm.accesses import Kind
from treadle.sim.llvm.loader import Library, compiled
from treadle.sim.ve import state
from treadle.sim.ve.function import HostFunction, rewrite_function
from treadle.sim.ve.instructions import LANES
from treadle.sim.ve.state import State, Tally
from treadle.system.calls import c_function
from treadle.targets import host

_VERBS = {Kind.LOAD: "loads", Kind.STORE: "stores", Kind.ATOMIC: "changes"}


class VectorEngine:
    """It runs one call at a time, on as many of the host's threads as that call asks for."""

    def __init__(
        self, llvm_ir: Iterable[str], kernels: Iterable[str], linked: Mapping[str, int]
    ) -> None:
        """`linked` has the addresses of what the code calls outside the C library."""
        names = frozenset(kernels)
        functions = [rewrite_function(text, names) for text in llvm_ir]
        _check_imports(functions, linked)
        units: list[Function | LlvmText] = [
            state.state_module(),
            *(routine.build(host.target()) for routine in state.ROUTINES),
            *(function.module for function in functions),
            *(callee for function in functions for callee in function.callees),
        ]
        self._library = library = Library(units, linked)
        self._state = (ctypes.c_int64 * State.WORDS).from_address(library.address(state.STATE))
        self._functions = {library.address(each.module.name): each for each in functions}
        self._tallies = {
            each.name: (ctypes.c_int64 * Tally.WORDS).from_address(address)
            for address, each in self._functions.items()
        }
        self._running = threading.Lock()
        #: Of the last call, for each function that did any work which is counted.
        self.counts: dict[str, VectorCounts] = {}

    @property
    def total(self) -> VectorCounts:
        return sum(self.counts.values(), VectorCounts())

    def count_table(self) -> Table:
        return vector_table(self.counts, self.total)

    @staticmethod
    def support() -> list[bytes]:
        """The native runtime, for the host."""
        return list(compiled(support_functions(host.target())).values())

    def address(self, name: str) -> int:
        return int(self._tallies[name][Tally.FUNCTION])

    def poll_in(self, context: int) -> None:
        """Names the context of the call that is about to start, which may tell it to stop."""
        self._state[State.CONTEXT] = context

    @contextmanager
    def running(self, arrays: Sequence[Array]) -> Iterator[None]:
        """Surrounds a call that is given these arrays, and raises its fault if it had one."""
        spans = [word for low, high in map(byte_bounds, arrays) for word in (low, high - low)]
        table = (ctypes.c_int64 * len(spans))(*spans)
        with self._running:
            self._state[State.FAULTED] = 0
            self._state[State.ARRAY_COUNT] = len(arrays)
            self._state[State.ARRAYS] = ctypes.addressof(table)
            for tally in self._tallies.values():
                tally[Tally.INSTRUCTIONS :] = [0] * (Tally.WORDS - Tally.INSTRUCTIONS)
            try:
                yield
            finally:
                self._finish()

    def _finish(self) -> None:
        found = {name: tally[Tally.INSTRUCTIONS :] for name, tally in self._tallies.items()}
        self.counts = {name: VectorCounts(*each) for name, each in found.items() if any(each)}
        if tally_address := self._state[State.FAULTED]:
            details = self._state[State.SITE : State.SIZE + 1]
            # In place of whatever the call made of being cut short.
            raise _fault(self._functions[tally_address], *details) from None


def _check_imports(functions: Sequence[HostFunction], linked: Mapping[str, int]) -> None:
    defined = {*linked, *(each.name for each in functions)}
    for function in functions:
        for name in function.imports:
            if name not in defined and not c_function(name):
                raise SimulationError(
                    f"cannot simulate {function.name}: it calls {name}, which is neither loop IR "
                    "nor in this machine's C library. Run it on a Vector Engine, or avoid the call."
                )


def _fault(function: HostFunction, number: int, start: int, base: int, size: int) -> Exception:
    source, accesses, instruction = function.sites[number]
    actor = f"A lane of {instruction}" if instruction else "Scalar code"
    what, detail = "bad vector length", f"{instruction} has {start} lanes. The most is {LANES}."
    for access, displacement in reversed(accesses):
        offset = start + displacement - base
        deed = f"{actor} {_VERBS[access.kind]} {access.width} bytes at"
        if not 0 <= offset <= size - access.width:
            what, source = "out-of-bounds access", access.source
            detail = f"{deed} byte {offset} of a buffer of {size} bytes. Guard it with a mask."
        elif (base + offset) % access.alignment:
            what, source = "misaligned access", access.source
            detail = f"{deed} {base + offset:#x}. Make that a multiple of {access.alignment}."
    return SimulationError(f"{what} in kernel {function.name}{whence(source)}", detail)
