"""Attention over a paged cache, which is read as it lies: once for all the heads that share it.

A task has a few tokens, one head of keys and one part of the context. It finds the runs of
consecutive tokens among its own. A long run is a `prompt`, and any other token goes as a `step`.
"""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.graph.nodes import Node
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.kernels.cpu.decoding import prompt, step
from treadle.kernels.cpu.decoding.blocks import Share
from treadle.kernels.decoding import Cached
from treadle.kernels.frame import Frame

#: The context is divided until there are this many tasks, or a part has only so many keys. Neither
#: depends on the threads, and so nor do the results.
_ENOUGH_TASKS = 64
_FEWEST_KEYS = 8 * g.KEY_BLOCK


def parts_of(attention: Node) -> Index:
    q, keys, _, table, *_ = attention.inputs
    assert isinstance(attention.op, g.CachedAttention)
    context = table.shape[1] * keys.shape[2]
    context = ix.minimum(context, attention.op.window or context)
    wanted = _ENOUGH_TASKS // ix.maximum(q.shape[0] * keys.shape[1], 1)
    return ix.maximum(ix.minimum(wanted, ix.ceildiv(context, _FEWEST_KEYS)), 1)


def build(frame: Frame) -> None:
    b, c = frame.b, Cached(frame)
    most, fewest = prompt.most_tokens(c), prompt.fewest_tokens(c)
    # When each sequence brings one token, each token has tasks of its own.
    each = ix.minimum(ix.maximum(c.tokens // ix.maximum(c.table.shape[0], 1), 1), most)
    shape = c.keys.shape[1], ix.ceildiv(c.tokens, each), c.parts
    task = frame.split_into(ix.product(shape))
    head, tile, part = (b.symbol(n, "task") for n in ix.unravel(task, shape))
    # Later tokens see more keys. They go first, so that the threads end together.
    first = b.symbol((shape[1] - 1 - tile) * each, "first")
    stop = b.symbol(ix.minimum(first + each, c.tokens), "stop")
    start = b.variable(ex.as_expr(first), "start")
    with b.while_(ex.apply("lt", start, stop)):
        token = b.symbol(start, "token")
        share, position = Share(c, c.sequence(token), head, part), c.position(token)
        length = b.symbol(_run_length(share, token, position, stop), "length", 1, most)
        if ix.at_most(c.tokens + 1, fewest):
            _steps(share, token, position, length)
        else:
            with b.if_(ex.apply("lt", length, fewest)):
                _steps(share, token, position, length)
            with b.else_():
                prompt.attend(share, token, position, length)
        b.assign(start, token + length)


def _steps(share: Share, token: Index, position: Index, length: Index) -> None:
    with share.cached.frame.b.loop("token", length) as n:
        step.attend(share, token + n, position + n)


def _run_length(share: Share, token: Index, position: Index, stop: Index) -> ex.Operand:
    c, b = share.cached, share.cached.frame.b
    length = b.variable(ex.as_expr(1), "length")
    with b.loop("later", stop - token, 1) as n:
        pairs = (
            (length, n),
            (c.sequence(token + n), share.sequence),
            (c.position(token + n), position + n),
        )
        with b.if_(ex.both(*(ex.apply("eq", *pair) for pair in pairs))):
            b.assign(length, n + 1)
    return length
