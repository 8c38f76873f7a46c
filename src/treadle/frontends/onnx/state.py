"""Makes a decoder's past inputs and present outputs its state.

The model is imported on the part of each cache that is filled. Then whatever joins new tokens to
that part becomes an append to the whole cache.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from treadle.errors import ModelError
from treadle.graph import match, ops
from treadle.graph import nodes as g
from treadle.graph.formulas.decoding import Paging
from treadle.graph.nodes import Model, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir.index import Index, Symbol

_ROLE = re.compile(r"(past|present)(?:_key_values?)?[._]?(.*)", re.DOTALL)
_REMEDY = "Compile it without state, and pass each present output back as a past input."


class Caches:
    def __init__(self, plain: Model) -> None:
        """`plain` is the model without state, whose shapes say which pasts grow."""
        self._given = dict(zip(plain.input_names, plain.graph.inputs, strict=True))
        self._results = dict(zip(plain.output_names, plain.graph.outputs, strict=True))
        pasts, presents = _by_suffix(self._given, "past"), _by_suffix(self._results, "present")
        self.pairs = {name: presents[end] for end, name in pasts.items() if end in presents}
        if not self.pairs:
            raise ModelError(
                "the model has nothing to keep as state",
                "That needs inputs such as past_key_values.0.key, and outputs as present.0.key.",
            )
        self._growing: dict[str, Value] = {}

    def declare(self, inputs: dict[str, Value]) -> dict[str, Value]:
        """Puts the state among the inputs, and gives what the model's nodes are to see of it."""
        capacity, seen = Symbol("capacity"), {}
        for past, present in self.pairs.items():
            old, new = inputs[past], self._results[present]
            if (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
                raise ModelError(f"{past!r} and {present!r} differ in type or rank", _REMEDY)
            # An exporter may leave open what the model's nodes fix, such as the size of a head.
            sizes = zip(old.shape, new.shape, strict=True)
            shape = tuple(after if isinstance(after, int) else before for before, after in sizes)
            if len(shape) == 4 and self._given[past].shape[2] != new.shape[2]:
                cache = self._growing[past] = Value(old.dtype, ops.replaced(shape, 2, capacity))
                inputs[past], seen[past] = (
                    cache,
                    ops.slice_axis(cache, 2, 0, _held(inputs, capacity)),
                )
            else:
                inputs[past] = Value(old.dtype, shape)
        return seen

    def fitted(self, inputs: Mapping[str, Value], outputs: dict[str, Value]) -> None:
        """Makes sure that each state which does not grow keeps its shape."""
        for past, present in self.pairs.items():
            if past not in self._growing:
                outputs[present] = ops.with_shape(outputs[present], inputs[past].shape, present)

    def kept(self, model: Model) -> Model:
        graph = rewrite(model.graph, self._appended)
        outputs = dict(zip(model.output_names, graph.outputs, strict=True))
        for past, cache in self._growing.items():
            whole = outputs[self.pairs[past]] = _whole(outputs[self.pairs[past]])
            if match.made_by(whole, g.Append)[:1] != (cache,):
                cause = f"{self.pairs[past]!r} is not {past!r} with new tokens after it on axis 2"
                raise ModelError(cause, _REMEDY)
        graph = rewrite(replace(graph, outputs=(*outputs.values(),)))
        return replace(model, graph=graph, state=(*self.pairs.items(),))

    def _appended(self, node: Node) -> Value | None:
        is_join = node.op == g.Concat(2) and len(node.inputs) == 2
        if not (is_join or isinstance(node.op, g.Append)):
            return None
        (past, *rest), (result,) = node.inputs, node.outputs
        if not is_join and match.producer(past) == g.Pad((0,) * 4):
            past = match.made_by(past, g.Pad)[0]
        if (cache := _whole(past)) not in self._growing.values():
            return None
        batch, heads, capacity, size = cache.shape
        ops.with_shape(past, (batch, heads, past.shape[2], size), "the past")
        _require_room(result.shape[2], capacity)
        if is_join:
            length = rest[0].shape[2]
            starts = ops.broadcast_to(ops.scalar(past.shape[2]), (batch,))
            rows = ops.reshape(ops.swap_axes(rest[0], 1, 2), (batch * length, heads, size))
            whole = Paging.consecutive(starts, length, capacity).append(cache, rows)
        else:
            whole = ops.emit(node.op, [cache, *rest], cache.dtype, cache.shape)
        return ops.emit(_PREFIX, [whole], result.dtype, result.shape)


_PREFIX = g.Slice((0,) * 4, (1,) * 4)


def _whole(x: Value) -> Value:
    return match.made_by(x, g.Slice)[0] if match.producer(x) == _PREFIX else x


def _by_suffix(tensors: Mapping[str, Value], role: str) -> dict[str, str]:
    found = (_ROLE.fullmatch(name) for name in tensors if isinstance(name, str))
    return {each[2]: each[0] for each in found if each and each[1] == role}


def _held(inputs: Mapping[str, Value], capacity: Index) -> Index:
    """The tokens in a cache: those of the mask that are not new."""
    mask, new = inputs.get("attention_mask"), inputs.get("input_ids") or inputs.get("inputs_embeds")
    if not (mask and new and len(mask.shape) == 2 and len(new.shape) >= 2):
        raise ModelError(
            "only an attention_mask [batch, all tokens] beside input_ids or inputs_embeds "
            "[batch, new tokens] can say how many tokens a cache holds",
            _REMEDY,
        )
    total, length = mask.shape[1], new.shape[1]
    ops.require(
        length, "le", total, "attention_mask has ", total, " tokens, but ", length, " are new"
    )
    _require_room(total, capacity)
    return total - length


def _require_room(tokens: Index, capacity: Index) -> None:
    message = (
        "the state's capacity is ",
        capacity,
        ", but there are ",
        tokens,
        " tokens. Resize it.",
    )
    ops.require(tokens, "le", capacity, *message)
