"""Defines each of `targets.ptx`'s instructions as a function of inline assembly.

The kernel's own text only calls these, so the simulator can give each name a meaning of its own.
A result comes first among the registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.codegen.llvm.syntax import Value, global_name
from treadle.targets import ptx

_SHARED = "ptr addrspace(3)"
_CONSTRAINTS = {"i32": "r", "i64": "l", "ptr addrspace(1)": "l"}


def define(name: str, returns: str, arguments: Sequence[Value]) -> str:
    key, constants = ptx.parse(name)
    lines: list[str] = []

    def value(llvm_type: str, instruction: str) -> Value:
        lines.append(f"  %v{len(lines)} = {instruction}")
        return Value(llvm_type, f"%v{len(lines) - 1}")

    parameters = [Value(each.type, f"%p{n}") for n, each in enumerate(arguments)]
    count, _, element = returns.strip("<>").rpartition(" x ")
    lanes = range(int(count or 0))
    inputs, constraints = [], [f"={_CONSTRAINTS[element]}" for _ in lanes]
    for parameter in parameters:
        if parameter.type == _SHARED:
            parameter = value("i32", f"ptrtoint {parameter} to i32")
        inputs.append(parameter)
        constraints.append(_CONSTRAINTS[parameter.type])
    text = ptx.INSTRUCTIONS[key].text.format(*constants)
    assembly = f'asm sideeffect "{text}", "{",".join([*constraints, "~{memory}"])}"'
    call = f"{assembly}({', '.join(map(str, inputs))}) convergent nounwind"
    if lanes:
        fields = "{" + ", ".join([element] * len(lanes)) + "}"
        registers, result = value(fields, f"call {fields} {call}"), Value(returns, "poison")
        for n in lanes:
            field = value(element, f"extractvalue {registers}, {n}")
            result = value(returns, f"insertelement {result}, {field}, i32 {n}")
        lines.append(f"  ret {result}")
    else:
        lines += f"  call void {call}", "  ret void"
    header = f"{returns} {global_name(name)}({', '.join(map(str, parameters))})"
    return "\n".join(
        [f"define internal {header} alwaysinline convergent {{", "entry:", *lines, "}"]
    )
