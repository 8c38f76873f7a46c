"""Times each launch by the device's own clock."""

from __future__ import annotations

from treadle.codegen.support.gpu import driver, launches
from treadle.codegen.support.gpu.launches import each_pending
from treadle.codegen.support.gpu.layout import Launch, Queue
from treadle.codegen.support.layout import Call
from treadle.codegen.support.words import WORD, WordBuilder, routine
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index

#: The words of what is made for one timing: a graph, its executable form, and then the events.
_TEMPLATE, _EXECUTABLE, _FIRST_EVENT = range(3)


@routine("treadle_gpu_launch_timed")
def launch_timed(b: WordBuilder, queue: Index) -> None:
    """Adds to the profile. In a graph, so that the times do not include waiting for the host."""
    events = b.get(queue, Queue.COUNT) + 1
    made = b.result("calloc", _FIRST_EVENT + events, WORD)
    driver.fail_for_memory(b, queue, made)
    _measure(b, queue, made)
    driver.release(b, queue, "GraphExecDestroy", made, _EXECUTABLE)
    driver.release(b, queue, "GraphDestroy", made, _TEMPLATE)
    with b.loop("event", events) as number:
        driver.release(b, queue, "EventDestroy", made, _FIRST_EVENT + number)
    b.call("free", made)


@routine("treadle_gpu_measure")
def _measure(b: WordBuilder, queue: Index, made: Index) -> None:
    events, last, node = made + _FIRST_EVENT * WORD, b.local(1), b.local(launches.NODE_WORDS)
    b.set(made, _TEMPLATE, template := driver.make(b, queue, "GraphCreate", 0))

    def add(function: str, what: Index, *dependencies: Index) -> None:
        b.return_if(driver.is_stopped(b, queue))
        b.set(last, 0, driver.make(b, queue, function, template, *dependencies, what))

    def add_event(number: Index, *dependencies: Index) -> None:
        b.set(events, number, event := driver.make(b, queue, "EventCreate", 0))
        add("GraphAddEventRecordNode", event, *dependencies)

    add_event(0, 0, 0)
    with each_pending(b, queue) as each:
        launches.describe_node(b, queue, each.launch, node)
        add("GraphAddKernelNode", node, last, 1)
        add_event(each.number + 1, last, 1)
    b.return_if(driver.is_stopped(b, queue))
    executable = driver.make(b, queue, "GraphInstantiateWithFlags", template, 0)
    b.set(made, _EXECUTABLE, executable)
    driver.enqueue(b, queue, "GraphLaunch", executable)
    driver.wait(b, queue)

    result, profile = b.local(1), b.get(queue, Call.PROFILE)
    with each_pending(b, queue) as each:
        b.return_if(driver.is_stopped(b, queue))
        start, end = b.get(events, each.number), b.get(events, each.number + 1)
        b.set(result, 0, 0)
        driver.call(b, queue, "EventElapsedTime", result, start, end)
        milliseconds = ex.load(ex.reinterpret(ex.as_expr(result), ir.pointer_to(DType.f32)), 0)
        nanoseconds = b.word(ex.convert(ex.mul(milliseconds, 1e6), DType.i64))
        totals = profile + b.get(each.launch, Launch.SITE) * 2 * WORD
        b.set(totals, 0, b.get(totals, 0) + nanoseconds)
        b.set(totals, 1, b.get(totals, 1) + 1)


ROUTINES = (launch_timed, _measure)
