"""Launches a kernel, and passes on what its checks find."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from treadle.frontends.mlir import checks
from treadle.frontends.mlir.translator import Translator
from treadle.frontends.mlir.unit import CONTEXT, Unit
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr, Function, Var
from treadle.ir.program import LaunchSite
from treadle.loops.predication import has_meeting


def launch(
    unit: Unit, b: Builder, kernel: Function, tasks: Index, arguments: Sequence[Expr]
) -> None:
    record = None
    if checks.can_fail(kernel.body):
        record = unit.allocate_on_stack(b, DType.i64, 1 + abi.DETAILS, "failure")
        b.store(record, 0, abi.OK)
        kernel = checks.in_kernel(unit, kernel, can_return=not any(map(has_meeting, kernel.body)))
        arguments = [*arguments, record]
    name, site = unit.add_kernel(kernel), len(unit.sites)
    is_checked = unit.target.family.has_simulator
    pointers = [x for x in arguments if isinstance(x, Var) and x.type.scope and is_checked]
    # A device's launch is told from the host's by having extents.
    extents = tuple(unit.extents[x] for x in pointers) or (0,) * bool(kernel.workgroup)
    unit.sites.append(LaunchSite(name, (b.source,), None, tuple(f"%{x.name}" for x in pointers)))
    b.add(ir.Launch(CONTEXT, name, tasks, tuple(arguments), site, extents, source=b.source))
    if record:
        checks.pass_on(b, record)


@contextmanager
def per_thread_scratch(t: Translator, size: Index) -> Iterator[Var]:
    """On a CPU, `size` bytes for each thread of the pool."""
    threads = t.b.symbol(ex.load(CONTEXT, abi.Context.THREADS), "threads", 1)
    scratch = t.allocate(DType.u8, size * threads, "scratch")
    yield scratch
    t.free(scratch)
