"""What programs for `mlir-runner` expect to be linked: printing, and the GPU helpers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.frontends.mlir.memrefs import Memref
from treadle.frontends.mlir.syntax import Operation
from treadle.frontends.mlir.translator import Item, Translator, Vector, translates
from treadle.frontends.mlir.unit import CONTEXT
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import packed
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr

_PUNCTUATION = {"newline": "\n", "comma": ", ", "open": "( ", "close": " )", "no_punctuation": ""}
_TEXTS = {f"print{name.title()}": text for name, text in _PUNCTUATION.items()}


def function_named(name: str) -> Callable[..., list[Item]] | None:
    if re.fullmatch(r"printMemref([IF]\d+|BF16|Ind)", name):
        return _print_memref
    if re.fullmatch(r"mgpuMemGetDeviceMemRef\w+", name):
        return _same_memref
    if name in _TEXTS or re.fullmatch(r"print([IFU]\d+|BF16)", name):
        return _print_scalar
    return None


def _call(t: Translator, function: str, *parts: str | Index | Expr) -> None:
    t.on_host()
    if not t.unit.target.family.has_own_memory and t.unit.target.family.has_simulator:
        raise t.error(f"code for {t.unit.target.name} cannot print", "Return the values.")
    if t.unit.target.debug:
        raise t.error("a debug build cannot print", "Look at the values in gdb.")
    numbers = [ex.as_expr(each) for each in parts if not isinstance(each, str)]
    words = t.b.allocate(DType.i64, [max(len(numbers), 1)], "words").pointer
    for position, each in enumerate(numbers):
        t.b.store(words, position, ex.word_of(each))
    kinds = [
        packed.Argument("text", x)
        if isinstance(x, str)
        else packed.Argument("number", ex.as_expr(x).type.dtype.value)
        for x in parts
    ]
    symbol = packed.symbol_of(function, kinds)
    t.b.call_for(ir.Type(DType.i32), symbol, CONTEXT, ex.reinterpret(words, CONTEXT.type))


def _check(t: Translator, op: Operation, is_right: bool) -> None:
    if not is_right:
        cause = f"@{op['callee'][0]} is declared with other types than mlir-runner's has"
        raise t.error(cause, "Correct its declaration.")


def _same_memref(t: Translator, op: Operation, *given: Item) -> list[Item]:
    """Every memref can be used on both sides."""
    _check(t, op, [x.type for x in op.operands] == [x.type for x in op.results])
    return list(given)


def _print_scalar(t: Translator, op: Operation, *given: Any) -> list[Item]:
    name = op["callee"][0]
    are_numbers = not any(isinstance(each, Memref | Vector) for each in given)
    _check(t, op, are_numbers and not op.results and len(given) == (name not in _TEXTS))
    numbers = [ex.convert(ex.as_expr(x), DType.u64) if name == "printU64" else x for x in given]
    _call(t, packed.PRINT, _TEXTS.get(name, ""), *numbers)
    return []


def _print_memref(t: Translator, op: Operation, *given: Item) -> list[Item]:
    _check(t, op, len(given) == 1 and isinstance(given[0], Memref) and not op.results)
    (memref,) = given
    assert isinstance(memref, Memref)
    shape = memref.shape
    sizes, strides = (["[", *_joined(each), "]"] for each in (shape, memref.strides))
    head = f"Unranked Memref base@ = 0x0 rank = {len(shape)} offset = ", memref.offset
    _call(t, packed.PRINT, *head, " sizes = ", *sizes, " strides = ", *strides, " data = \n")
    with t.loops(shape) as indices:
        is_character = int(op["callee"][0] == "printMemrefI8")
        _call(t, packed.PRINT_ELEMENT, t.load(memref, indices), is_character, *indices, *shape)
    _call(t, packed.PRINT, "\n")
    return []


def _joined(items: Any) -> list[Any]:
    return [part for each in items for part in (", ", each)][1:]


def _spelled(elements: Any) -> list[Any]:
    rows = [_spelled(each) if elements.ndim > 1 else [each] for each in elements]
    return ["( ", *[part for row in rows for part in (", ", *row)][1:], " )"]


@translates("vector.print")
def _print(t: Translator, op: Operation, *given: Any) -> None:
    parts = [op.attributes.get("stringLiteral", "")]
    for each in given:
        parts += _spelled(np.atleast_1d(each.elements)) if isinstance(each, Vector) else [each]
    end = "no_punctuation" if parts[0] else op.attributes.get("punctuation", "newline")
    is_index = any(getattr(x.type, "element", x.type) == "index" for x in op.operands)
    if is_index:
        parts = [x if isinstance(x, str) else ex.convert(ex.as_expr(x), DType.u64) for x in parts]
    _call(t, packed.PRINT, *parts, _PUNCTUATION[end])
