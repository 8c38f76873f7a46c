"""Turns a program into a debug build: each launch is announced, and its accesses are checked."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from treadle.errors import visible
from treadle.ir import abi, bounds, traverse
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.bounds import Fault
from treadle.ir.builder import Builder
from treadle.ir.program import Program, Weight

_STANDARD_ERROR = 2


def instrument(program: Program) -> Program:
    """The program's launches must have their extents."""
    entry, *kernels = program.functions
    names = {function.name for function in kernels}
    host = _Host(program)
    entry = replace(entry, body=host.block(entry.body))
    # The lines of the trace follow the weights.
    lines = np.frombuffer(bytes(host.lines), np.uint8)
    return replace(
        program,
        functions=(entry, *(bounds.checked(each, names) for each in kernels), bounds.reporter()),
        weights=(*program.weights, Weight(program.weight_bytes, lambda: lines)),
        weight_bytes=program.weight_bytes + ix.evaluate(ix.round_up(lines.size, abi.ALIGNMENT), {}),
        checks=tuple(host.checks),
    )


class _Host:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._weights = ex.as_expr(program.functions[0].parameters[1])
        self.lines = bytearray()
        self.checks = list(program.checks)

    def block(self, block: ir.Block) -> ir.Block:
        b = Builder()
        for statement in block:
            if isinstance(statement, ir.Launch):
                b.source = statement.source
                self._launch(b, statement)
            else:
                b.add(traverse.map_blocks(statement, self.block))
        return b.finish()

    def _launch(self, b: Builder, launch: ir.Launch) -> None:
        # Equal kernels are built once, so only the launch knows which nodes this one is for.
        nodes = ", ".join(self._program.sites[launch.site].sources)
        name = f"kernel {launch.kernel} ({visible(nodes)})"
        line = f"treadle: {name}\n".encode()
        text = ex.address(self._weights, self._program.weight_bytes + len(self.lines))
        self.lines += line
        b.call("write", _STANDARD_ERROR, text, len(line))

        fault = ex.address(launch.context, Context.FIRST_DETAIL.value)
        pointers = [each for each in launch.arguments if each.type.scope]
        blocks = [
            word
            for pointer, extent in zip(pointers, launch.extents, strict=True)
            for word in (ex.reinterpret(pointer, ir.I64), ex.as_expr(extent))
        ]
        b.store(fault, Fault.FOUND.value, 0)
        b.add(replace(launch, arguments=(*launch.arguments, *blocks, fault), extents=()))
        with b.if_(ex.apply("ne", ex.load(fault, Fault.FOUND.value), 0)):
            b.return_(abi.FIRST_FAULT - len(self.checks))
        self.checks.append(
            (
                f"{name} went out of bounds: it asked for bytes ",
                " to ",
                " of a block of ",
                " bytes.",
            )
        )
