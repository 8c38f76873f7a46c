"""Legalization for the NEC Vector Engine, on which LLVM can compile no generic vector.

The result is still loop IR. Its only vectors are whole registers, and only calls of `llvm.ve.vl.*`
make or use them.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from treadle.codegen.legalize import legalize, legalize_rounding
from treadle.codegen.split import split_vectors
from treadle.codegen.ve.flatten import flatten
from treadle.codegen.ve.primitives import in_primitives
from treadle.codegen.ve.registers import fit_registers
from treadle.codegen.ve.selection import select_instructions
from treadle.ir import expr as ex
from treadle.ir import traverse
from treadle.ir.nodes import Function
from treadle.targets.target import MathMode, Target


def legalize_for_ve(function: Function, target: Target, math: MathMode) -> Function:
    # Flattened first too, since splitting leaves whole a vector whose bits are regrouped.
    function = split_vectors(flatten(function), target.most_lanes)
    function = legalize_rounding(legalize(function, target, math, reduce=ex.reduce_lanes), target)
    body = traverse.rewrite(function.body, partial(in_primitives, may_fuse=math != "strict"))
    function = select_instructions(flatten(replace(function, body=body)))
    return fit_registers(function, target.vector_registers)
