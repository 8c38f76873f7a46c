"""Sends the pending launches to the stream: as a graph, from the second time that they come."""

from __future__ import annotations

from treadle.codegen.support.gpu import driver, launches, profiles
from treadle.codegen.support.gpu.launches import each_pending
from treadle.codegen.support.gpu.layout import GRAPHS, Gpu, Graph, Launch, Queue, Site
from treadle.codegen.support.layout import Call
from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne, routine
from treadle.ir import expr as ex
from treadle.ir.index import Index

#: Fewer launches cost no more than a graph's launch and the update of its nodes.
_FEWEST_LAUNCHES = 3
#: A CUgraphEdgeData from CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, of the programmatic type.
_EARLY_EDGE = 1 | 1 << 16


@routine("treadle_gpu_submit")
def submit(b: WordBuilder, queue: Index) -> None:
    count = b.get(queue, Queue.COUNT)
    with b.if_(ex.both(driver.is_going(b, queue), ne(count, 0))):
        with b.if_(ne(b.get(queue, Call.PROFILE), 0)):
            profiles.launch_timed(b, queue)
        with b.else_():
            _replay(b, queue)
    b.set(queue, Queue.COUNT, 0)
    b.set(queue, Queue.LENGTH, 0)


def graph_at(queue: Index, number: Index) -> Index:
    return queue + (int(Queue.FIRST_GRAPH) + number * int(Graph.WORDS)) * WORD


@routine("treadle_gpu_replay")
def _replay(b: WordBuilder, queue: Index) -> None:
    with b.if_(lt(b.get(queue, Queue.COUNT), _FEWEST_LAUNCHES)):
        b.return_(launches.launch_each(b, queue))
    now = b.get(queue, Queue.CLOCK) + 1
    b.set(queue, Queue.CLOCK, now)
    oldest = b.variable(ex.as_expr(graph_at(queue, 0)), "oldest")
    with b.loop("graph", GRAPHS) as number:
        graph = graph_at(queue, number)
        with b.if_(ne(_has_same_kernels(b, queue, graph), 0)):
            b.set(graph, Graph.USED, now)
            with b.if_(eq(b.get(graph, Graph.EXECUTABLE), 0)):
                _build(b, queue, graph)
            with b.else_():
                _update(b, queue, graph)
            driver.enqueue(b, queue, "GraphLaunch", b.get(graph, Graph.EXECUTABLE))
            with b.if_(driver.is_stopped(b, queue)):
                forget(b, queue, graph)
            b.return_(0)
        with b.if_(lt(b.get(graph, Graph.USED), b.get(b.word(oldest), Graph.USED))):
            b.assign(oldest, graph)
    launches.launch_each(b, queue)
    graph, length = b.word(oldest), b.get(queue, Queue.LENGTH)
    forget(b, queue, graph)
    kept = b.result("malloc", (length + b.get(queue, Queue.COUNT)) * WORD)
    b.return_if(eq(kept, 0))
    b.call("memmove", kept, b.get(queue, Queue.PENDING), length * WORD)
    b.set(graph, Graph.LAUNCHES, kept)
    b.set(graph, Graph.LENGTH, length)
    b.set(graph, Graph.USED, now)


@routine("treadle_gpu_has_same_kernels")
def _has_same_kernels(b: WordBuilder, queue: Index, graph: Index) -> None:
    b.return_if(ne(b.get(graph, Graph.LENGTH), b.get(queue, Queue.LENGTH)))
    kept = b.get(graph, Graph.LAUNCHES)
    with each_pending(b, queue) as each:
        b.return_if(ne(b.get(kept + each.offset, Launch.SITE), b.get(each.launch, Launch.SITE)))
    b.return_(1)


@routine("treadle_gpu_build_graph")
def _build(b: WordBuilder, queue: Index, graph: Index) -> None:
    """Node by node and not by capture, which would restrict what other threads may call."""
    kept, size = b.get(graph, Graph.LAUNCHES), b.get(graph, Graph.LENGTH) * WORD
    b.call("memmove", kept, b.get(queue, Queue.PENDING), size)
    template = driver.make(b, queue, "GraphCreate", 0)
    b.set(graph, Graph.TEMPLATE, template)
    node, edge = b.local(launches.NODE_WORDS), b.local(1)
    b.set(edge, 0, _EARLY_EDGE)
    with each_pending(b, queue) as each:
        b.return_if(driver.is_stopped(b, queue))
        launches.describe_node(b, queue, each.launch, node)
        number, own = b.get(each.launch, Launch.SITE), kept + size + each.number * WORD

        def add(*dependencies: Index) -> None:
            arguments = own, template, *dependencies, node
            driver.call(b, queue, "GraphAddKernelNode", *arguments, site=number)

        may_be_early = ne(b.get(launches.site_of(b, queue, number), Site.STARTS_EARLY), 0)
        has_edges = driver.has(b, queue, "GraphAddDependencies")
        with b.if_(ex.both(may_be_early, has_edges, ne(each.number, 0))):
            add(0, 0)
            b.return_if(driver.is_stopped(b, queue))
            driver.call(b, queue, "GraphAddDependencies", template, own - WORD, own, edge, 1)
        with b.else_():
            count = b.word(ex.apply("min", each.number, 1))
            add((own - WORD) * count, count)
    b.return_if(driver.is_stopped(b, queue))
    executable = driver.make(b, queue, "GraphInstantiateWithFlags", template, 0)
    b.set(graph, Graph.EXECUTABLE, executable)


@routine("treadle_gpu_update_graph")
def _update(b: WordBuilder, queue: Index, graph: Index) -> None:
    kept, size = b.get(graph, Graph.LAUNCHES), b.get(graph, Graph.LENGTH) * WORD
    b.return_if(eq(b.int_result("memcmp", kept, b.get(queue, Queue.PENDING), size), 0))
    _wait_to_change(b, queue)
    node, executable = b.local(launches.NODE_WORDS), b.get(graph, Graph.EXECUTABLE)
    with each_pending(b, queue) as each:
        b.return_if(driver.is_stopped(b, queue))
        with b.if_(ne(b.int_result("memcmp", kept + each.offset, each.launch, each.size), 0)):
            b.call("memmove", kept + each.offset, each.launch, each.size)
            launches.describe_node(b, queue, each.launch, node)
            arguments = executable, b.get(kept + size, each.number), node
            number = b.get(each.launch, Launch.SITE)
            driver.call(b, queue, "GraphExecKernelNodeSetParams", *arguments, site=number)


@routine("treadle_gpu_forget_graph")
def forget(b: WordBuilder, queue: Index, graph: Index) -> None:
    with b.if_(ne(b.get(graph, Graph.EXECUTABLE), 0)):
        _wait_to_change(b, queue)
    driver.release(b, queue, "GraphExecDestroy", graph, Graph.EXECUTABLE)
    driver.release(b, queue, "GraphDestroy", graph, Graph.TEMPLATE)
    b.call("free", b.get(graph, Graph.LAUNCHES))
    for field in (Graph.LAUNCHES, Graph.LENGTH, Graph.USED):
        b.set(graph, field, 0)


def _wait_to_change(b: WordBuilder, queue: Index) -> None:
    with b.if_(eq(driver.fact(b, queue, Gpu.UPDATES_IN_FLIGHT), 0)):
        driver.wait(b, queue)


ROUTINES = (submit, _replay, _has_same_kernels, _build, _update, forget)
