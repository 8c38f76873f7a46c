"""Builds statements one by one: `ib = ir_builder.create()`, and at the end `ib.get()`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.buffer import dense_strides
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import BOOL, Type, pointer_to
from treadle.schedule.axis import ThreadAxis, as_index, as_shape
from treadle.schedule.language import statements as st
from treadle.schedule.language.buffers import DeclaredBuffer, checked_scope
from treadle.schedule.language.functions import as_condition
from treadle.schedule.language.reducers import as_tuple
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import (
    I32,
    AxisSymbol,
    IndexTerm,
    Named,
    Term,
    TermLike,
    Variable,
    as_term,
    index_term,
    parse_type,
    type_name,
)

LOOP_KINDS = ("serial", "parallel", "vectorize", "unroll")


@frozen(eq=False)
class Pointer:
    """Memory that is read and assigned by index. A single index counts elements from its start."""

    builder: IRBuilder
    data: Named
    #: Of one item, which may be a vector.
    type: Type
    strides: Shape
    offset: Index = 0

    __iter__ = None

    @property
    def dtype(self) -> str:
        return type_name(self.type)

    def asobject(self) -> Term:
        """Its address, for a call."""
        return st.AddressOf(self.data.type, (self.data, index_term(self.offset)))

    def __getitem__(self, indices: object) -> Term:
        return st.fetch(self.data, self._position(indices), self.type)

    def __setitem__(self, indices: object, value: TermLike) -> None:
        if self.type.lanes > 1 and as_term(value).type.lanes == 1:
            value = as_term(value).astype(self.dtype)
        if (lanes := as_term(value).type.lanes) != self.type.lanes:
            cause = f"Its items are {self.dtype}, but the value has {lanes} lanes."
            raise refusal(f"assign to {self.data.name}", cause, "Use a buffer's vstore.")
        self.builder.emit(st.write(self.data, self._position(indices), value))

    def _position(self, indices: object) -> Term:
        given = as_tuple(indices)
        strides = (1,) if len(given) == 1 != len(self.strides) else self.strides
        items = st.element_offset(self.data.name, given, strides)
        return items * self.type.lanes + index_term(self.offset)


class IRBuilder:
    def __init__(self) -> None:
        self._blocks: list[list[st.Statement]] = [[]]

    def emit(self, stmt: object) -> None:
        self._blocks[-1].append(st.as_statement(stmt))

    def get(self) -> st.Statement:
        if len(self._blocks) > 1:
            raise refusal("finish the IR", "A `with` block is still open.", "Call get() after it.")
        return _scoped(self._blocks[0])

    @contextmanager
    def for_range(
        self,
        begin: TermLike,
        end: TermLike,
        name: str = "i",
        dtype: object = "int32",
        kind: str = "serial",
    ) -> Iterator[Term]:
        """With "parallel" or "vectorize", you vouch that no iteration depends on another."""
        start, stop = as_term(begin), as_term(end)
        if kind not in LOOP_KINDS or not all(x.type.dtype.is_integer for x in (start, stop)):
            cause = f"It is a {kind!r} loop from {start} to {stop}."
            remedy = f"Use whole numbers, and one of the kinds {', '.join(LOOP_KINDS)}."
            raise refusal(f"make the loop {name}", cause, remedy)
        low = start.index if isinstance(start, IndexTerm) else None
        symbol = AxisSymbol(name, low, stop.index - 1 if isinstance(stop, IndexTerm) else None)
        with self._block(lambda body: st.Repeat(BOOL, (start, stop, body), symbol, kind)):
            yield Variable(I32, (), symbol).astype(dtype)

    def while_loop(self, condition: TermLike) -> AbstractContextManager[None]:
        return self._block(lambda body: st.While(BOOL, (_scalar_condition(condition), body)))

    def if_scope(self, cond: TermLike) -> AbstractContextManager[None]:
        return self._block(lambda body: st.Branch(BOOL, (_scalar_condition(cond), body)))

    @contextmanager
    def else_scope(self) -> Iterator[None]:
        branch = self._blocks[-1].pop() if self._blocks[-1] else None
        if not isinstance(branch, st.Branch) or len(branch.operands) > 2:
            raise refusal("open else_scope", "No if_scope has just ended.", "Put it after one.")
        with self._block(lambda body: replace(branch, operands=(*branch.operands, body))):
            yield

    def new_scope(self) -> AbstractContextManager[None]:
        return self._block(lambda body: body)

    def scope_attr(self, node: ThreadAxis, attr_key: str, value: TermLike) -> None:
        """With "thread_extent", the rest of the block runs at each position of a thread axis."""
        action = f"set the attribute {attr_key!r} of {node!r}"
        is_axis = isinstance(node, ThreadAxis) and "Idx" in node.thread_tag
        if attr_key != "thread_extent" or not is_axis:
            remedy = 'Write scope_attr(te.thread_axis("threadIdx.x"), "thread_extent", n).'
            raise refusal(action, "Only a blockIdx or a threadIdx has one, its extent.", remedy)
        self.emit(st.ThreadScope(BOOL, (), node.index, node.thread_tag, as_index(value, action)))

    def let(self, var_name: str, value: TermLike) -> Term:
        """The value as it is here, whatever is stored later."""
        term = as_term(value)
        if isinstance(term, IndexTerm):
            return term
        variable = Named(term.type, (), var_name)
        self.emit(st.Definition(BOOL, (term,), variable))
        return variable

    def allocate(self, dtype: object, shape: object, name: str = "buf", scope: str = "") -> Pointer:
        action, type_ = f"allocate {name}", parse_type(dtype)
        scope = checked_scope(scope or "global", action)
        extents, data = as_shape(shape, action), Named(pointer_to(type_.dtype), (), name)
        self.emit(st.Allocation(BOOL, (), data, ix.product(extents) * type_.lanes, scope))
        return Pointer(self, data, type_, dense_strides(extents))

    def buffer_ptr(self, buf: DeclaredBuffer) -> Pointer:
        return Pointer(self, buf.data, buf.item, buf.steps, buf.offset * buf.item.lanes)

    def likely(self, expr: TermLike) -> Term:
        return as_term(expr)

    @contextmanager
    def _block(self, wrap: Callable[[st.Statement], st.Statement]) -> Iterator[None]:
        self._blocks.append([])
        yield
        self.emit(wrap(_scoped(self._blocks.pop())))


def _scoped(block: list[st.Statement]) -> st.Statement:
    """Gives each `scope_attr` the statements after it."""
    for n, each in enumerate(block):
        if isinstance(each, st.ThreadScope) and not each.operands:
            return st.as_statement([*block[:n], replace(each, operands=(_scoped(block[n + 1 :]),))])
    return st.as_statement(block)


def _scalar_condition(value: TermLike) -> Term:
    condition = as_condition(value)
    if condition.type != BOOL:
        raise refusal(f"branch on {condition}", "It is a vector.", "Use tir.Select.")
    return condition


def create() -> IRBuilder:
    return IRBuilder()
