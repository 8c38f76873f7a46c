"""From a schedule and its arguments to a program with one named function."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.entry import export
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Function, Var
from treadle.ir.program import Parameter, Program
from treadle.ir.text import show
from treadle.schedule.device.realize import DeviceRealizer
from treadle.schedule.device.sharing import Sharing
from treadle.schedule.device.workspace import DeviceWorkspace
from treadle.schedule.language.buffers import DeclaredBuffer, buffer_for
from treadle.schedule.language.schedule import Schedule
from treadle.schedule.language.tensor import ComputeOp, PlaceholderOp, ScanOp, Tensor
from treadle.schedule.program.bounds import Faults
from treadle.schedule.program.placement import Placement, every_loop
from treadle.schedule.program.realize import Realizer
from treadle.schedule.program.safety import check_reads, check_store_predicate, has_doubtful_reads
from treadle.schedule.program.translate import Translator
from treadle.schedule.program.workspace import Workspace
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import Named, Term, Variable, axis_symbols
from treadle.targets import Target, host_target

#: Far more than any machine has, and little enough that no offset overflows.
MOST_BYTES = 1 << 60


@frozen
class Lowered:
    """A schedule in loop IR. Printed, it is the function and what that calls."""

    name: str
    #: Its last function is the entry, which only unpacks the arguments.
    program: Program
    target: Target

    def __repr__(self) -> str:
        return show(self.program.functions[:-1])


def lower_schedule(
    schedule: Schedule,
    args: Sequence[Any],
    name: str,
    binds: Mapping[Any, Any],
    target: Target,
    bounds_checks: bool = True,
) -> Lowered:
    action = f"lower {name}"
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
        raise refusal(action, "That is not a function's name.", "Use letters, digits and _.")
    if not isinstance(schedule, Schedule) or not isinstance(args, list | tuple):
        remedy = "Give the result of te.create_schedule, and a list of tensors and variables."
        raise refusal(action, f"It was given {schedule!r} and {args!r}.", remedy)
    if not args:
        raise refusal(action, "It has no arguments.", "List its inputs and its results.")
    arguments = _arguments(args, binds, action)
    schedule, whole = schedule.keeping(_tensors(arguments))
    arguments = [whole.get(each, each) for each in arguments]
    binds = {whole.get(key, key): buffer for key, buffer in binds.items()}
    declared = {each: buffer_for(each, binds.get(each), action) for each in _tensors(arguments)}
    _check_strides(declared.values(), action)
    variables = {each: _variable(each) for each in arguments}
    sizes = _sizes(declared.values(), variables.values(), action)

    sharing = Sharing(schedule) if target.family.has_own_memory else None
    placement = Placement(schedule, declared, sharing.standing_still if sharing else every_loop)
    _check_inputs(schedule, placement, declared, action)
    requirements = list(_requirements(schedule, placement))
    b = Builder(name)
    pointers = {x: var for x, var in variables.items() if isinstance(var, Var)}
    storage = {x: Buffer(pointers[x], x.extents, each.steps) for x, each in declared.items()}
    scalars = {x: var for x, var in pointers.items() if isinstance(x, Term)}
    if sharing:
        given_memory = [Buffer(pointers[x], *each.layout) for x, each in declared.items()]
        workspace: Workspace = DeviceWorkspace(b, name, frozenset(sizes), given_memory, target)
    else:
        workspace = Workspace(b, name, frozenset(sizes))
    workspace.calls_back = target.family is host_target().family and not target.debug
    given = placement, Translator(workspace, target.vector_bytes, storage, {}, scalars), target
    realizer = DeviceRealizer(*given, sharing) if sharing else Realizer(*given)
    ops = [each.origin_op for each in schedule.stages if isinstance(each.origin_op, ComputeOp)]
    faults = Faults(b, any(map(has_doubtful_reads, ops)))
    workspace.faults = faults if bounds_checks else None
    with b.capture() as body:
        realizer.run()
    b.source = name
    workspace.reserve()
    faults.around(body)
    hidden = [each for each in sizes if each not in variables.values()]
    function = Function(name, (workspace.context, *variables.values(), *hidden), b.finish(), ir.I64)
    requirements.append((MOST_BYTES - workspace.most_bytes, "Its buffers would not fit in memory."))
    needed = ix.symbols_of(*(each for each, _ in requirements))
    used = *traverse.free_variables(function.body), *needed
    _refuse_unknown([each for each in used if each not in function.parameters], action)

    written = {each for stage in placement.placed for each in stage.tensors}

    def parameter(argument: Any) -> Parameter[Index]:
        if not isinstance(argument, Tensor):
            return Parameter(argument.name, argument.type.dtype)
        buffer = declared[argument]
        alignment = max(buffer.data_alignment, realizer.alignments.get(argument, 1))
        layout = *buffer.layout, argument in written, alignment
        return Parameter(argument.name, argument.type.dtype, *layout)

    for room, cause in requirements:
        if isinstance(room, int) and room < 0:
            raise refusal(action, cause, "Use other shapes.")
    entry, info = export(function, list(map(parameter, arguments)), requirements)
    functions = function, *workspace.callees.values(), entry
    for each in functions:
        if each.name in workspace.externs or (each is not function and each.name == name):
            cause = f"It calls another function that is named {each.name}."
            raise refusal(action, cause, "Give it another name=.")
    checks = tuple((message,) for message in faults.messages)
    program = Program(functions, (), (), (), 0, checks, tuple(workspace.sites), (info,))
    imports = {text: source for stage in schedule.stages for text, source in stage.imports}
    if imports and sharing:
        cause, source = "A GPU's kernel cannot call a function.", next(iter(imports.values()))
        raise refusal("import LLVM IR", cause, "Write its body with ir_builder.", source)
    return Lowered(name, replace(program, imports=imports, externs=workspace.externs), target)


def _arguments(args: Sequence[Any], binds: Mapping[Any, Any], action: str) -> list[Any]:
    """A buffer of `binds` stands for its tensor."""
    owners = {each: key for key, each in binds.items() if isinstance(each, DeclaredBuffer)}
    arguments = [owners.get(x, x) if isinstance(x, DeclaredBuffer) else x for x in args]
    for n, each in enumerate(arguments):
        is_size = isinstance(each, Variable) and not axis_symbols(each.index)
        if not (
            is_size or isinstance(each, Tensor) or (isinstance(each, Named) and not each.type.scope)
        ):
            raise refusal(action, f"Argument {n} is {each!r}.", "Give tensors and variables.")
        if any(
            each is other or (is_size and each == other)
            for other in arguments[:n]
            if type(other) is type(each)
        ):
            raise refusal(action, f"{each.name} is among its arguments twice.", "Give it once.")
    for key in binds:
        if key not in _tensors(arguments):
            cause = f"binds has {key!r}, which is not one of its arguments."
            raise refusal(action, cause, "Use the argument itself as the key.")
    return arguments


def _check_strides(buffers: Iterable[DeclaredBuffer], action: str) -> None:
    for each in buffers:
        if each.item.lanes > 1 and not ix.symbols_of(*each.steps) <= ix.symbols_of(*each.extents):
            cause = f"{each.name} holds vectors, and has a variable stride."
            raise refusal(action, cause, "Give it fixed strides, or an axis for the lanes.")


def _tensors(arguments: Iterable[Any]) -> dict[Tensor, None]:
    return {each: None for each in arguments if isinstance(each, Tensor)}


def _variable(argument: Tensor | Variable | Named) -> Var | Symbol:
    if isinstance(argument, Tensor):
        return Var(ir.pointer_to(argument.type.dtype), argument.name)
    return argument.index if isinstance(argument, Variable) else Var(argument.type, argument.name)


def _sizes(
    buffers: Iterable[DeclaredBuffer], variables: Iterable[Var | Symbol], action: str
) -> list[Symbol]:
    """The symbols whose values the arguments give."""
    indices = [each for buffer in buffers for each in (*buffer.extents, *buffer.steps)]
    sizes = dict.fromkeys(each for each in (*variables, *indices) if isinstance(each, Symbol))
    _refuse_unknown([each for each in ix.symbols_of(*indices) if each not in sizes], action)
    return list(sizes)


def _refuse_unknown(variables: Sequence[Var | Symbol], action: str) -> None:
    if variables:
        cause = f"Nothing gives the variable {min(each.name for each in variables)} a value."
        raise refusal(action, cause, "Make it an argument, or a whole size or stride of one.")


def _check_inputs(
    schedule: Schedule, placement: Placement, given: Mapping[Tensor, object], action: str
) -> None:
    for stage in schedule.stages:
        check_store_predicate(stage)
        if isinstance(stage.op, PlaceholderOp):
            (tensor,) = stage.tensors
            if tensor in given and tensor in placement.aliases:
                cause = f"{stage.name} is the state of a scan."
                raise refusal(action, cause, "Pass the scan's result in its place.")
            if tensor not in given and tensor not in placement.aliases:
                cause = f"It reads {stage.name} ({stage.op.source}), which is not an argument."
                raise refusal(action, cause, "Add it to the list of arguments.")
    known = {each for stage in schedule.stages for each in stage.tensors}
    for tensor in given:
        if tensor not in known and not isinstance(tensor.op, PlaceholderOp):
            cause = f"The schedule does not compute its argument {tensor.name}."
            raise refusal(action, cause, f"Give {tensor.name}.op to create_schedule too.")


def _requirements(schedule: Schedule, placement: Placement) -> Iterator[tuple[Index, str]]:
    for stage in schedule.stages:
        op = stage.origin_op
        extents = [each for tensor in stage.tensors for each in tensor.extents]
        if isinstance(op, ScanOp):
            extents.append(op.scan_axis.extent)
        for extent in extents:
            if not ix.is_nonnegative(extent):
                yield extent, f"{stage.name} has the extent {extent}, which is negative."
        if isinstance(op, ComputeOp):
            yield from check_reads(op, placement.first_rows[stage])
