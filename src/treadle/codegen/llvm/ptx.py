"""Defines each of `targets.ptx`'s instructions as a function of inline assembly.

The kernel's own text only calls these, so the simulator can give each name a meaning of its own.
A result comes first among the registers. If it has the type of the first argument, it is that
argument, changed in place.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.codegen.llvm.syntax import Value, global_name
from treadle.targets import ptx

_SHARED = "ptr addrspace(3)"
_CONSTRAINTS = {"i32": "r", "i64": "l", "float": "f", "ptr addrspace(1)": "l"}

#: A tile's row, its eight rows whose pieces are shuffled together, and its panel of 64 rows.
_ROW, _ATOM, _PANEL = 128, 1024, 8192
#: A descriptor has the address, the leading offset, the stride and the swizzle from these bits on.
_LEADING, _STRIDE, _SWIZZLE_128 = 16, 32, 1 << 62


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
        if parameter.type == returns:
            inputs += [value(element, f"extractelement {parameter}, i32 {n}") for n in lanes]
            constraints += map(str, lanes)
            continue
        if parameter.type == _SHARED:
            parameter = value("i32", f"ptrtoint {parameter} to i32")
        inputs.append(parameter)
        constraints.append(_CONSTRAINTS[parameter.type])
    if key == "multiply":
        text = _multiply(len(lanes), *constants)
    else:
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


def _multiply(sums: int, dtype: str, *along_lines: str) -> str:
    """Four instructions of depth 16, as one group. The tiles' addresses follow the sums, twice."""
    registers = ",".join(f"${n}" for n in range(sums))
    product = f"wgmma.mma_async.sync.aligned.m64n{2 * sums}k16.f32.{dtype}.{dtype} {{{registers}}}"
    text = ["{ .reg .b32 low; .reg .b64 tile<2>, at<2>;"]
    fields = _SWIZZLE_128 | _ATOM >> 4 << _STRIDE | _PANEL >> 4 << _LEADING
    for side in (0, 1):
        text.append(f"bfe.u32 low, ${2 * sums + side}, 4, 14; cvt.u64.u32 tile{side}, low;")
    text.append("wgmma.fence.sync.aligned;")
    for k in range(0, 64, 16):
        for side, is_along_lines in enumerate(along_lines):
            offset = k * (_ROW if is_along_lines == "1" else 2)
            text.append(f"add.s64 at{side}, tile{side}, {fields + (offset >> 4):#x};")
        text.append(f"{product}, at0, at1, 1, 1, 1, {', '.join(along_lines)};")
    return " ".join([*text, "wgmma.commit_group.sync.aligned; }"])
