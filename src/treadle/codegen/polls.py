"""Makes code that may run long ask, now and then, whether it should stop.

A function counts down its work in statements, and polls when the count runs out. A loop that is
known to be short is left as it is. One with a small body is counted in strips, outside itself.
"""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

from treadle.ir import abi, intervals, traverse
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.expr import Operand
from treadle.ir.intervals import INT64, Range
from treadle.ir.nodes import Block, Expr, Function, Stmt, Var
from treadle.ir.program import Program

#: The statements between two polls. They take from about 20 µs to 20 ms, and a poll 10 ns.
_BUDGET = 1 << 16
#: For a launch, a register tile or a function of the C library.
_CALL_COST = 1 << 10
#: Counting each pass through a smaller body would show.
_LEAST_COUNTED = 16
_FEW_PASSES = 64
_CALLS_PER_POLL = 64
#: What a number of passes that is not fixed is compared with.
_BOUNDS = (8, 64, 512, 4096)

_polling: WeakKeyDictionary[Function, Function | None] = WeakKeyDictionary()


def with_polls(program: Program) -> tuple[Function, ...]:
    functions = {each.name: each for each in program.functions}
    entries = [each.entry for each in program.exports] or [abi.ENTRY]
    #: The kernels that have gained a last parameter: the context.
    polling: set[str] = set()
    for name, kernel in list(functions.items()):
        functions[name] = kernel_with_polls(kernel)
        if functions[name] is not kernel:
            polling.add(name)
    hosts = list(entries)
    for name in hosts:  # which grows
        function = functions[name]
        first = ex.as_expr(function.parameters[0])
        hosts += {
            callee: None
            for each in traverse.statements(function.body)
            if (callee := _host_callee(each, first)) in functions and callee not in hosts
        }
        polls = _Polls(first, abi.STOPPED, polling, counts_calls=name not in entries)
        functions[name] = replace(function, body=polls.body(function.body))
    return tuple(functions.values())


def kernel_with_polls(kernel: Function) -> Function:
    """The same object at each call. What is no kernel of the host, or is short, stays as it is."""
    if kernel.is_kernel and kernel.workgroup is None and kernel not in _polling:
        context = Var(ir.pointer_to(DType.i64), "context")
        polls = _Polls(context, None, set(), counts_calls=False)
        body, parameters = polls.body(kernel.body), (*kernel.parameters, context)
        changed = replace(kernel, parameters=parameters, body=body)
        _polling[kernel] = changed if polls.is_used else None
    return _polling.get(kernel) or kernel


def _host_callee(statement: Stmt, context: Expr) -> str:
    """A function that takes the context first gives a status, which its caller passes on."""
    match statement:
        case ir.Call(_, str(name), (first, *_)) if first is context:
            return name
    return ""


class _Polls:
    def __init__(
        self, context: Expr, result: int | None, polling: set[str], *, counts_calls: bool
    ) -> None:
        """`result` is what the function gives when it is stopped."""
        self._context, self._result, self._polling = context, result, polling
        self._counts_calls, self._b = counts_calls, Builder()
        self._left = Var(ir.I64, "work_left", mutable=True)
        self.is_used = False
        #: Outside every loop: what each symbol can be, by the index that it was given.
        self._ranges: dict[ix.Atom, Range] | None = {}

    def body(self, block: Block) -> Block:
        block, cost = self._block(block)
        if cost > _BUDGET and self._result is None:
            self._poll()
        if self.is_used:
            self._b.add(ir.Let(self._left, ex.as_expr(_BUDGET)))
        return self._b.finish() + block

    def _block(self, block: Block) -> tuple[Block, int]:
        """With the cost of what does not count itself. A loop that does counts as large."""
        b, cost = self._b, 0
        with b.capture() as statements:
            for statement, following in zip(block, (*block[1:], None), strict=False):
                cost += self._statement(statement)
                # After a stop no launch runs, and what they should have written must not be read.
                if isinstance(statement, ir.Launch) and not isinstance(following, ir.Launch):
                    self._return_if(ex.load(self._context, Context.STOPPED.value))
        return tuple(statements), cost

    def _statement(self, statement: Stmt) -> int:
        b = self._b
        match statement:
            case ir.For():
                return self._for(statement)
            case ir.Let(ix.Symbol() as symbol, ir.FromIndex(_, index)) if self._ranges is not None:
                self._ranges[symbol] = intervals.common(symbol.range, self._range_of(index))
            case ir.While(_, body):
                b.add(replace(statement, body=self._counted(*self._loop_body(body))))
                return _LEAST_COUNTED
            case ir.If():
                (then, first), (otherwise, second) = map(self._block, traverse.blocks(statement))
                b.add(replace(statement, then=then, otherwise=otherwise))
                return 1 + max(first, second)
            case ir.Launch(context, kernel, _, arguments) if kernel in self._polling:
                statement = replace(statement, arguments=(*arguments, context))
            case ir.Call() if self._counts_calls and _host_callee(statement, self._context):
                self._count_call()
        b.add(statement)
        return _cost(statement)

    def _for(self, loop: ir.For) -> int:
        b, (body, cost) = self._b, self._loop_body(loop.body)
        loop, passes = replace(loop, body=body), _most_passes(loop, _BUDGET // (cost + 1))
        if passes is None and self._ranges is not None:
            # A loose bound would make a loop around this one poll too often, but there is none.
            most = self._range_of(loop.stop - loop.start)[1]
            passes = max(most, 0) if most <= _BUDGET // (cost + 1) else None
        if passes is not None:
            b.add(loop)
            return 1 + passes * (cost + 1)
        if cost >= _LEAST_COUNTED:
            b.add(replace(loop, body=self._counted(body, cost)))
            return _LEAST_COUNTED
        # Setting up a strip would show in a loop of only a few passes.
        with b.if_(ex.apply("le", _distance(loop.start, loop.stop), _FEW_PASSES)):
            b.add(loop)
        with b.else_():
            self._in_strips(loop, cost + 1)
        return _FEW_PASSES * (cost + 1)

    def _loop_body(self, body: Block) -> tuple[Block, int]:
        ranges, self._ranges = self._ranges, None
        result = self._block(body)
        self._ranges = ranges
        return result

    def _range_of(self, index: ix.Index) -> Range:
        """Of its value in 64 bits, which is any if it may wrap."""

        def of_atom(atom: ix.Atom) -> Range:
            if not isinstance(atom, ix.Derived):
                return (self._ranges or {}).get(atom, atom.range)
            sides = map(self._range_of, (atom.left, atom.right))
            return intervals.common(atom.range, intervals.of_operation(atom.kind, *sides))

        found = intervals.of_polynomial(ix.terms_of(index), of_atom)
        return found if intervals.holds(INT64, found) else INT64

    def _counted(self, body: Block, cost: int) -> Block:
        with self._b.capture() as count:
            self._spend(cost + 1)
        return *count, *body

    def _in_strips(self, loop: ir.For, cost: int) -> None:
        b = self._b
        position = b.variable(ex.as_expr(loop.start), "position")
        with b.while_(ex.apply("lt", position, loop.stop)):
            rest = _distance(position, loop.stop)
            count = b.let(ex.convert(ex.apply("min", rest, _BUDGET // cost), DType.i64), "count")
            start = b.symbol(position, "start", low=None)
            stop = b.symbol(ex.add(position, count), "stop", low=start + 1)
            self._spend(ex.mul(count, cost))
            b.add(replace(loop, start=start, stop=stop))
            b.assign(position, stop)

    def _spend(self, cost: Operand) -> None:
        b = self._b
        b.assign(self._left, ex.sub(self._left, cost))
        with b.capture() as rare:
            self._poll()
            b.assign(self._left, _BUDGET)
        b.add(ir.If(ex.apply("lt", self._left, 0), tuple(rare), is_rare=True))

    def _count_call(self) -> None:
        """A recursion may be long without any loop, so its count is not one function's own."""
        b, field = self._b, Context.CALLS.value
        calls = b.let(ex.add(ex.load(self._context, field), 1), "calls")
        b.store(self._context, field, calls)
        with b.capture() as rare:
            self._poll()
        is_due = ex.apply("eq", ex.apply("and", calls, _CALLS_PER_POLL - 1), 0)
        b.add(ir.If(is_due, tuple(rare), is_rare=True))

    def _poll(self) -> None:
        self.is_used = True
        poll = ex.load(self._context, Context.POLL.value)
        self._return_if(self._b.call_for(ir.I64, poll, self._context))

    def _return_if(self, word: Expr) -> None:
        leave = ir.Return(None if self._result is None else ex.as_expr(self._result))
        self._b.add(ir.If(ex.apply("ne", word, 0), (leave,), is_rare=True))


def _most_passes(loop: ir.For, limit: int) -> int | None:
    """A bound that is within the limit, if one can be proved."""
    passes = loop.stop - loop.start
    bounds = (max(passes, 0),) if isinstance(passes, int) else _BOUNDS
    return next((x for x in bounds if x <= limit and ix.at_most(passes, x)), None)


def _distance(start: Operand, stop: Operand) -> Expr:
    """Unsigned, because that between two i64 may not be one."""
    return ex.convert(ex.sub(stop, start), DType.u64)


def _cost(statement: Stmt) -> int:
    match statement:
        case ir.Call(callee=str(name)) if name.startswith("llvm."):
            return 1
        case ir.Call(callee=str(name)) if name.startswith("cblas_"):
            return _BUDGET + 1
        case ir.Call() | ir.Launch():
            return _CALL_COST
    return 1
