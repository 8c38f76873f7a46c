"""Lists of launches, and the forms in which a driver takes one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from treadle.codegen.support.gpu import driver
from treadle.codegen.support.gpu.layout import Gpu, Launch, Queue, Site
from treadle.codegen.support.words import WORD, WordBuilder, ne, routine
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.targets.drivers import BUFFER_POINTER, BUFFER_SIZE

#: A `KernelNode`, then its `extra` list and the size that this points to.
_PARAMETER_WORDS, _EXTRA_WORDS = 8, 6
NODE_WORDS = _PARAMETER_WORDS + _EXTRA_WORDS
#: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, and the size of a CUlaunchAttribute.
_STARTS_EARLY, _ATTRIBUTE_WORDS = 6, 9
#: In a CUlaunchConfig: the word of its stream, which its attributes and their number follow.
_CONFIG_STREAM = 4


class Pending(NamedTuple):
    number: Index
    launch: Index
    #: From the start of the list, and of this launch, in bytes.
    offset: Index
    size: Index


def site_of(b: WordBuilder, queue: Index, number: Index) -> Index:
    return b.get(queue, Queue.GPU) + (int(Gpu.FIRST_SITE) + number * int(Site.WORDS)) * WORD


@contextmanager
def each_pending(b: WordBuilder, queue: Index) -> Iterator[Pending]:
    start, cursor = b.get(queue, Queue.PENDING), b.variable(ex.as_expr(0), "cursor")
    with b.loop("launch", b.get(queue, Queue.COUNT)) as number:
        offset = b.word(cursor)
        site = site_of(b, queue, b.get(start + offset, Launch.SITE))
        size = (b.get(site, Site.ARGUMENTS) + int(Launch.FIRST_ARGUMENT)) * WORD
        yield Pending(number, start + offset, offset, size)
        b.assign(cursor, offset + size)


@routine("treadle_gpu_launch_each")
def launch_each(b: WordBuilder, queue: Index) -> None:
    with each_pending(b, queue) as each:
        number, workgroups = (b.get(each.launch, x) for x in (Launch.SITE, Launch.WORKGROUPS))
        skipped = Launch.FIRST_ARGUMENT * WORD
        launch(b, queue, number, workgroups, each.launch + skipped, each.size - skipped)


@routine("treadle_gpu_launch")
def launch(
    b: WordBuilder, queue: Index, number: Index, workgroups: Index, arguments: Index, size: Index
) -> None:
    b.return_if(driver.is_stopped(b, queue))
    b.set(queue, Queue.IS_BUSY, 1)
    site, extra = site_of(b, queue, number), b.local(_EXTRA_WORDS)
    _fill_extra(b, queue, extra, arguments, size)
    function, stream = b.get(site, Site.FUNCTION), b.get(queue, Queue.STREAM)
    sizes = workgroups, 1, 1, b.get(site, Site.THREADS), 1, 1, b.get(site, Site.SHARED)
    starts_early = ne(b.get(site, Site.STARTS_EARLY), 0)
    with b.if_(ex.both(starts_early, driver.has(b, queue, "LaunchKernelEx"))):
        attribute, config = b.local(_ATTRIBUTE_WORDS), b.local(_CONFIG_STREAM + 3)
        for field, word in enumerate((_STARTS_EARLY, 1, *[0] * (_ATTRIBUTE_WORDS - 2))):
            b.set(attribute, field, word)
        _set_ints(b, config, *sizes, 0)
        for field, each in enumerate((stream, attribute, 1), _CONFIG_STREAM):
            b.set(config, field, each)
        driver.call(b, queue, "LaunchKernelEx", config, function, 0, extra, site=number)
    with b.else_():
        driver.call(b, queue, "LaunchKernel", function, *sizes, stream, 0, extra, site=number)


@routine("treadle_gpu_describe_node")
def describe_node(b: WordBuilder, queue: Index, launch: Index, node: Index) -> None:
    """Fills in `NODE_WORDS`, which point into the launch."""
    site, extra = site_of(b, queue, b.get(launch, Launch.SITE)), node + _PARAMETER_WORDS * WORD

    def field(offset: Gpu) -> Index:
        return node + driver.fact(b, queue, offset)

    for word in range(_PARAMETER_WORDS):
        b.set(node, word, 0)
    b.set(field(Gpu.NODE_FUNCTION), 0, b.get(site, Site.FUNCTION))
    _set_ints(b, field(Gpu.NODE_GRID), b.get(launch, Launch.WORKGROUPS), 1, 1)
    _set_ints(b, field(Gpu.NODE_BLOCK), b.get(site, Site.THREADS), 1, 1)
    _set_ints(b, field(Gpu.NODE_SHARED), b.get(site, Site.SHARED))
    b.set(field(Gpu.NODE_EXTRA), 0, extra)
    arguments = launch + Launch.FIRST_ARGUMENT * WORD
    _fill_extra(b, queue, extra, arguments, b.get(site, Site.ARGUMENTS) * WORD)


def _fill_extra(b: WordBuilder, queue: Index, extra: Index, arguments: Index, size: Index) -> None:
    last, end = extra + (_EXTRA_WORDS - 1) * WORD, driver.fact(b, queue, Gpu.EXTRA_END)
    for field, word in enumerate((BUFFER_POINTER, arguments, BUFFER_SIZE, last, end, size)):
        b.set(extra, field, word)


def _set_ints(b: WordBuilder, address: Index, *numbers: Index) -> None:
    pointer = ex.reinterpret(ex.as_expr(address), ir.pointer_to(DType.u32))
    for position, number in enumerate(numbers):
        b.store(pointer, position, ex.convert(ex.as_expr(number), DType.u32))


ROUTINES = (launch_each, launch, describe_node)
