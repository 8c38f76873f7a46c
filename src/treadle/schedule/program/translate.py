"""Translates the expressions and statements that users write to loop IR."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import packed
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import BOOL, Expr
from treadle.loops.vectorize import vector_tile
from treadle.schedule.compute import Compute, Fold, Values
from treadle.schedule.language import functions
from treadle.schedule.language import statements as st
from treadle.schedule.language.conditions import guards_of, margin
from treadle.schedule.language.fragments import FragmentStep
from treadle.schedule.language.functions import Call, Shuffled
from treadle.schedule.language.packed import PackedCall
from treadle.schedule.language.tensor import ComputeOp, Read, Tensor
from treadle.schedule.lower import MOST_COPIES
from treadle.schedule.program.bounds import is_proved, margins
from treadle.schedule.program.workspace import Workspace
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import (
    Cast,
    IndexTerm,
    Literal,
    Named,
    Operation,
    Reinterpret,
    Term,
    walk,
)

_TRUE = ir.Const(BOOL, 1)
_NOT_IN_VECTORS = st.Repeat, st.While, st.Allocation, st.ThreadScope, st.Barrier, FragmentStep


@frozen
class Translator:
    """Knows what each name stands for at one point of the code."""

    workspace: Workspace
    vector_bytes: int
    storage: Mapping[Tensor, Buffer] = field(default_factory=dict)
    indices: Mapping[Symbol, Index] = field(default_factory=dict)
    values: Mapping[Term, Expr] = field(default_factory=dict)
    #: Where this is false, nothing may be read.
    mask: Expr | None = None
    #: What the present statement has translated, under this mask or a weaker one.
    done: ChainMap[Term, Expr] = field(default_factory=ChainMap)
    #: The first and the last offset that each pointer may be accessed at.
    reaches: Mapping[Term, tuple[Index, Index]] = field(default_factory=dict)
    #: Indices that the conditions around this point keep from being negative.
    facts: tuple[Index, ...] = ()
    #: Whether reads of tensors are known to be in bounds.
    trusts_reads: bool = False

    def given(
        self,
        indices: Iterable[tuple[Symbol, Index]] = (),
        values: Iterable[tuple[Term, Expr]] = (),
    ) -> Translator:
        """For another statement, which may know more names."""
        positions, known = {**self.indices, **dict(indices)}, {**self.values, **dict(values)}
        return replace(self, indices=positions, values=known, mask=None, done=ChainMap())

    def reaching(self, reaches: Iterable[tuple[Term, tuple[Index, Index]]]) -> Translator:
        return replace(self, reaches={**self.reaches, **dict(reaches)})

    def _knowing(self, condition: Term, holds: bool = True) -> Translator:
        return replace(self, facts=(*self.facts, *margins(condition, holds)))

    def _checked(
        self, terms: Sequence[Term], ranges: Iterable[tuple[Index, Index]], cause: str
    ) -> tuple[Shape, Expr | None]:
        """The indices of an access, and a mask that also keeps each within its range."""
        indices, is_inside = tuple(map(self.index, terms)), None
        if not (faults := self.workspace.faults):
            return indices, self.mask
        facts = [ix.substitute(each, self.indices) for each in self.facts]
        for term, index, (first, last) in zip(terms, indices, ranges, strict=True):
            for sign, bound in (1, first), (-1, last):
                here = ix.substitute(bound, self.indices)
                # The user's loops may have plainer bounds than those made of them, or the reverse.
                if isinstance(term, IndexTerm) and is_proved(
                    sign * (term.index - bound), self.facts
                ):
                    continue
                if not is_proved(sign * (index - here), facts):
                    low, high = (here, index)[::sign]
                    is_inside = ex.both(is_inside, ex.apply("le", ex.as_expr(low), high))
        return indices, faults.check(is_inside, self.mask, cause)

    def _element(self, read: Read) -> Expr:
        tensor = read.tensor
        if self.trusts_reads:
            return self._load(tensor, tuple(map(self.index, read.operands)), self.mask)
        ranges = [(0, size - 1) for size in tensor.extents]
        cause = f"a read is outside {tensor.name}, which has shape {list(tensor.extents)}."
        return self._load(tensor, *self._checked(read.operands, ranges, cause))

    def _place(self, tensor: Tensor, indices: Shape) -> tuple[Expr, Index]:
        """The positions of a tensor of vectors count whole vectors."""
        buffer = self.storage[tensor]
        return buffer.pointer, buffer.position(indices) * tensor.type.lanes

    def _load(self, tensor: Tensor, indices: Shape, mask: Expr | None = None) -> Expr:
        return ex.load(*self._place(tensor, indices), tensor.type.lanes, mask)

    def _offset(self, pointer: Term, offset: Term, lanes: int) -> tuple[Index, Expr | None]:
        if pointer not in self.reaches:
            return self.index(offset), self.mask
        first, last = self.reaches[pointer]
        cause = f"an access is outside {pointer}."
        (index,), mask = self._checked([offset], [(first, last - lanes + 1)], cause)
        return index, mask

    def lanes_for(self, terms: Iterable[Term]) -> int:
        """How many of these results a vector holds. 1 if they cannot be computed in vectors."""
        results = list(terms)
        if any(isinstance(each, Call) or each.type.lanes > 1 for each in walk(results)):
            return 1
        return self.vector_bytes // max(2, *(each.type.dtype.size for each in results))

    def value(self, term: Term) -> Expr:
        if term not in self.done:
            self.done[term] = self._value(term)
        return self.done[term]

    def index(self, term: Term) -> Index:
        if isinstance(term, IndexTerm):
            return ix.substitute(term.index, self.indices)
        return self.workspace.b.symbol(ex.convert(self.value(term), DType.i64), "index", low=None)

    def _value(self, term: Term) -> Expr:
        match term:
            case IndexTerm():
                return ex.convert(ex.as_expr(self.index(term)), term.type.dtype)
            case Literal(type_, _, number):
                return ir.Const(type_, number)
            case Named() if term in self.values:
                return self.values[term]
            case Read():
                return self._element(term)
            case st.Fetch(type_, (pointer, offset)):
                index, mask = self._offset(pointer, offset, type_.lanes)
                return ex.load(self.value(pointer), index, type_.lanes, mask)
            case st.AddressOf(_, (pointer, offset)):
                return ex.address(self.value(pointer), self.index(offset))
            case Cast(type_, (operand,)):
                return ex.splat(ex.convert(self.value(operand), type_.dtype), type_.lanes)
            case Reinterpret(type_, (operand,)):
                return ex.reinterpret(self.value(operand), type_)
            case Shuffled(_, operands, lanes):
                return ex.shuffle(self.value(operands[0]), self.value(operands[-1]), lanes)
            case Operation():
                return self._operation(term)
            case Call() if term.has_result:
                return self._call(term)
        cause = "It has no value here."
        remedy = (
            "Make a variable an argument, and use a buffer only in the code that it was given to."
        )
        raise refusal(f"use {term}", cause, remedy, self.workspace.b.source)

    def _operation(self, term: Operation) -> Expr:
        name, operands = term.name, term.operands
        if term.type == BOOL and all(isinstance(each, IndexTerm) for each in operands):
            left, right = map(self.index, operands)
            if name == "lt" or (name == "le" and margin(term) is not None):
                return ex.less(left, right + (name == "le")) or _TRUE
            return ex.apply(name, left, right)
        guards = [each for each in guards_of(term) if each is not None]
        if not guards:
            return ex.apply(name, *map(self.value, operands))
        first = self.value(operands[0])
        if isinstance(first, ir.Const):
            if name == "select":
                return self.value(operands[1 if first.value else 2])
            return self.value(operands[1]) if first.value == (name == "and") else first
        rest = zip(guards, operands[1:], strict=True)
        return ex.apply(name, first, *[self._where(guard).value(each) for guard, each in rest])

    def _where(self, guard: Term) -> Translator:
        mask = ex.both(self.mask, self.value(guard))
        return replace(self._knowing(guard), mask=mask, done=self.done.new_child())

    def _call(self, call: Call) -> Expr:
        b, arguments = self.workspace.b, list(map(self.value, call.operands))
        if isinstance(call, PackedCall):
            if not self.workspace.calls_back:
                cause = "Only a CPU's code, and no debug build, can call into this process."
                remedy = "Build for 'cpu', or write the function's body with ir_builder."
                raise refusal(f"call {packed.parse(call.label)[0]}", cause, remedy, call.source)
            arguments = [self.workspace.context, self._words(arguments)]
        if isinstance(call.callee, str):
            self.workspace.externs.setdefault(call.callee, call.source)
        else:
            self.workspace.callees.setdefault(call.label, call.callee)
            types = [getattr(each, "type", ir.I64) for each in call.callee.parameters]
            arguments = [ex.reinterpret(*pair) for pair in zip(arguments, types, strict=True)]
        if not call.has_result:
            b.call(call.label, *arguments)
            return _TRUE
        if self.mask is None:
            return b.call_for(call.type, call.label, *arguments)
        result = b.variable(ir.Const(call.type, 0), "result")
        with b.if_(self.mask):
            b.assign(result, b.call_for(call.type, call.label, *arguments))
        return b.let(result)

    def _words(self, values: Sequence[Expr]) -> Expr:
        """A list on the stack of addresses, 64-bit integers and doubles."""
        b = self.workspace.b
        words = b.allocate(DType.i64, [max(len(values), 1)], "words").pointer
        for position, each in enumerate(values):
            b.store(words, position, ex.word_of(each))
        return words

    def run(self, statement: Term) -> Translator:
        """Gives the translator for the statement that comes next."""
        b, here = self.workspace.b, self.given()
        if isinstance(statement, st.Statement):
            b.source = statement.source
        match statement:
            case st.Write(_, (pointer, offset, value)):
                index, mask = here._offset(pointer, offset, value.type.lanes)
                b.store(here.value(pointer), index, here.value(value), mask)
            case st.Definition(_, (value,), variable):
                return self.given(values=[(variable, b.let(here.value(value), variable.name))])
            case st.Allocation(_, _, name, count, scope):
                length, dtype = ix.substitute(count, self.indices), name.type.dtype
                memory = self.workspace.allocate(statement, dtype, length, name.name, scope)
                return self.given(values=[(name, memory)]).reaching([(name, (0, count - 1))])
            case st.ThreadScope(_, (body,), symbol, tag):
                inside = st.thread_scopes(statement)
                extents = [(each.tag, ix.substitute(each.extent, self.indices)) for each in inside]
                with self.workspace.bound(tag, extents) as position:
                    self.given([(symbol, position)]).run(body)
            case st.Barrier():
                self.workspace.barrier()
            case FragmentStep():
                self.workspace.fragments.run(statement, here.value, here.index)
            case st.Repeat():
                here._repeat(statement)
            case st.While(_, (condition, body)):
                here._while(condition, body)
            case st.Branch(_, (condition, then, *otherwise)):
                with b.if_(here.value(condition)):
                    self._knowing(condition).run(then)
                for body in otherwise:
                    with b.else_():
                        self._knowing(condition, False).run(body)
            case st.Statement(_, parts):
                for part in parts:
                    here = here.run(part)
            case Call():
                here._call(statement)
            case _:
                here.value(statement)
        return self

    def _while(self, condition: Term, body: Term) -> None:
        """A fault ends the loop, which might never end on the zeros that are read in its place."""
        b, faults = self.workspace.b, self.workspace.faults
        before = faults.count if faults else 0
        goes_on = b.variable(self.value(condition), "goes_on")
        is_alone = not any(isinstance(each, st.Barrier | st.ThreadScope) for each in walk([body]))
        with b.while_(goes_on):
            self.run(body)
            again = self.given().value(condition)
            if faults and faults.count > before and is_alone:
                again = ex.apply("and", again, faults.has_none())
            b.assign(goes_on, again)

    def _repeat(self, loop: st.Repeat) -> None:
        b, body = self.workspace.b, loop.operands[2]
        start, stop = map(self.index, loop.operands[:2])
        count = ix.maximum(stop - start, 0)

        def iterate(position: Index) -> None:
            self.given([(loop.variable, position)]).run(body)

        if loop.kind == "unroll" and isinstance(count, int) and count <= MOST_COPIES:
            for offset in range(count):
                iterate(start + offset)
        elif loop.kind == "vectorize" and (lanes := self._lanes_of(body)) > 1:
            vector_tile(b, count, lanes, lambda offset: iterate(start + offset))
        else:
            open_loop = self.workspace.parallel if loop.kind == "parallel" else b.loop
            with open_loop(loop.variable.name, stop, start) as position:
                iterate(position)

    def _lanes_of(self, body: Term) -> int:
        parts = list(walk([body]))
        if any(isinstance(each, _NOT_IN_VECTORS) for each in parts):
            return 1
        return self.lanes_for([body, *(x.operands[2] for x in parts if isinstance(x, st.Write))])

    def compute(self, op: ComputeOp, results: Iterable[Tensor], where: Iterable[Term]) -> Compute:
        """`where` has those of the operation's conditions that the loops will not enforce."""
        b, tensors = self.workspace.b, list(results)
        fixed = replace(self, storage={each: self.storage[each] for each in tensors})
        symbols, conditions = [axis.index for axis in (*op.axis, *op.reduce_axis)], list(where)

        faults = self.workspace.faults
        inside = replace(self, trusts_reads=not (faults and faults.doubts_reads))

        def at(terms: Iterable[Term], i: Shape, r: Shape = ()) -> Values:
            b.source = f"{op.name} ({op.source})"
            return list(map(inside.given(zip(symbols, (*i, *r), strict=False)).value, terms))

        def store(i: Shape, *values: Expr) -> None:
            for tensor, value in zip(tensors, values, strict=True):
                b.store(*fixed._place(tensor, i), value)

        fold = None
        if combiner := op.combiner:

            def combine(totals: Values, terms: Values) -> Values:
                named = zip((*combiner.totals, *combiner.terms), (*totals, *terms), strict=True)
                return list(map(self.given(values=named).value, combiner.results))

            fold = Fold(
                [term.type for term in op.terms],
                tuple(ix.substitute(axis.extent, self.indices) for axis in op.reduce_axis),
                lambda i: at(op.initial or combiner.identity, i),
                combine,
                lambda i, r: at([functions.all(*conditions)], i, r)[0] if conditions else None,
            )
        shape = tuple(ix.substitute(axis.extent, self.indices) for axis in op.axis)
        return Compute(
            shape,
            lambda i, r: at(op.terms, i, r),
            store,
            fold,
            lambda i: [fixed._load(each, i) for each in tensors],
        )
