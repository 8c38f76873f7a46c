"""Emits a function as a module of its own."""

from __future__ import annotations

from treadle.codegen.llvm.code import Code
from treadle.codegen.llvm.indices import emit_address
from treadle.codegen.llvm.statements import WORD, Statements, extension
from treadle.codegen.llvm.syntax import global_name, type_of
from treadle.ir.nodes import I64, Function, Var
from treadle.targets.target import MathMode, Target


def emit_module(
    function: Function,
    target: Target,
    math: MathMode,
    hides_addresses: bool = False,
    seals: bool = False,
) -> str:
    """The LLVM text of a function that has been legalized."""
    code = Code(target, math, hides_addresses, seals)
    statements = Statements(code, function.body)
    header = _bind_parameters(function, statements)
    statements.emit_block(function.body)
    code.do("unreachable" if function.returns else "ret void")
    for name in statements.expressions.referenced:
        code.declare(name, "void")
    code.declarations.pop(function.name, None)
    lines = [
        f'target triple = "{target.triple}"',
        "",
        f"define {header} #0 {{",
        "entry:",
        *code.allocas,
        *code.scopes[0].lines,
        "}",
        "",
        *code.declarations.values(),
        f"attributes #0 = {{ {_attributes(target, code)} }}",
    ]
    return "\n".join(lines) + "\n"


def _bind_parameters(function: Function, statements: Statements) -> str:
    """Defines the parameters, and gives the function's native signature."""
    code, parameters = statements.code, function.parameters
    types = [type_of(each.type if isinstance(each, Var) else I64) for each in parameters]
    if function.is_kernel:
        words, task, thread = native = [code.fresh(each) for each in ("ptr", "i64", "i64")]
        values = [task, thread]
        for position, type_ in enumerate(types[2:]):
            address = emit_address(code, words, WORD, position)
            values.append(code.here(type_, f"load {type_}, {address}"))
    else:
        values = native = [code.fresh(each) for each in types]
    for parameter, value in zip(parameters, values, strict=True):
        statements.define(parameter, value)
    returns = (
        extension(function.returns) + type_of(function.returns) if function.returns else "void"
    )
    return f"{returns} {global_name(function.name)}({', '.join(map(str, native))})"


def _attributes(target: Target, code: Code) -> str:
    # Left alone, LLVM splits 512-bit vectors in two on processors that it tunes for 256 bits.
    bits = 8 * target.vector_bytes
    attributes = (
        f'nounwind "no-builtins" "tune-cpu"="{target.cpu}" '
        f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    )
    if target.most_lanes == 1:
        attributes += " noimplicitfloat"  # or neighbouring stores are merged into a vector's
    if any(name.startswith("llvm.ve.vl.") for name in code.declarations):
        # LLVM aborts if its scheduler moves one of these, or if its passes leave one to be spilled.
        attributes += " noinline optnone"
    if target.debug:
        attributes += ' uwtable "frame-pointer"="all"'
    return attributes
