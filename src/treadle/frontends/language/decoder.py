"""The graph of a decoder. One graph serves a prompt, a next token, and many sequences at once.

Its inputs are the tokens of a pass, in one flat list, and its state is the paged cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.language.checkpoint import Checkpoint, Layer
from treadle.frontends.language.rotary import Rotary
from treadle.frontends.language.tensors import Tensor
from treadle.frontends.names import printable
from treadle.graph import ops
from treadle.graph.blocks import BlockMatrix, concatenate
from treadle.graph.builder import building, sourced
from treadle.graph.formulas import decoding
from treadle.graph.nodes import Model, Value
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Symbol


def decoder_model(
    checkpoint: Checkpoint, weights: str | None, cache: DType | None, is_long: bool
) -> Model:
    """By default the cache is f32 if the weights are, and otherwise f16.

    `is_long` chooses between rotary's frequencies, where a model has two sets.
    """
    described, tokens, pages = checkpoint.description, Symbol("tokens"), Symbol("pages")
    stored = {each.type for each in checkpoint.tensors.values()}
    is_exact = weights == "f32" or (weights is None and stored == {"F32"})
    cache = cache or (DType.f32 if is_exact else DType.f16)
    inputs = {name: Value(DType.i64, (tokens,)) for name in ("ids", "positions", "sequences")}
    inputs["table"] = Value(DType.i64, (Symbol("count"), Symbol("width")))
    inputs["rows"] = Value(DType.i64, (Symbol("wanted"),))
    shape = pages, 2 * described.kv_heads, decoding.PAGE, described.head_size
    caches = {f"cache.{number}": Value(cache, shape) for number in range(len(described.layers))}
    with building() as builder:
        ids, positions, sequences, table, rows = inputs.values()
        paging = decoding.Paging.of(positions, sequences, table, pages)
        decoder = _Decoder(checkpoint, weights, positions, paging, is_long)
        logits, written = decoder.run(ids, rows, list(caches.values()))
        graph = builder.finish([*inputs.values(), *caches.values()], [logits, *written])
    state = tuple((name, f"{name} next") for name in caches)
    return Model(graph, (*inputs, *caches), ("logits", *(x for _, x in state)), state=state)


class _Decoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: str | None,
        positions: Value,
        paging: decoding.Paging,
        is_long: bool,
    ) -> None:
        self._described, self._family = checkpoint.description, checkpoint.description.family
        self._unused, self._weights, self._paging = dict(checkpoint.tensors), weights, paging
        rotaries = dict.fromkeys(layer.rotary for layer in self._described.layers)
        with sourced("rotary"):
            self._turns = {each: self._rotation(each, positions, is_long) for each in rotaries}

    def run(self, ids: Value, rows: Value, caches: Sequence[Value]) -> tuple[Value, list[Value]]:
        """The logits after the tokens that `rows` picks, and each layer's next cache."""
        described, written = self._described, []
        embeddings, outputs = self._vocabulary_matrices()
        with sourced("token_embd"):
            x = _rows_of(embeddings, ids)
            x = ops.mul(x, math.sqrt(described.width)) if self._family.scales_embeddings else x
        for number, (layer, cache) in enumerate(zip(described.layers, caches, strict=True)):
            prefix = f"blk.{number}."
            mixed, cache = self._attention(prefix, x, layer, cache)
            written.append(cache)
            if number == len(caches) - 1:  # From here on, no token depends on another.
                with sourced("rows"):
                    x, mixed = _rows_of(x, rows), _rows_of(mixed, rows)
            x = self._add(x, mixed, prefix + "attn_output", prefix + "post_attention_norm")
            x = self._add(x, self._gated(prefix, x), prefix + "ffn_down", prefix + "post_ffw_norm")
        x = self._normalized("output_norm", x)
        with sourced("output"):
            logits = self._biased(["output"], _product(x, outputs), outputs.shape[:1])
            if cap := described.logit_cap:
                logits = ops.mul(ops.elementwise("tanh", ops.mul(logits, 1 / cap)), cap)
        for tensor in self._unused.values():
            raise ModelError(f"the tensor {printable(tensor.name)} has no use in this architecture")
        return logits, written

    def _attention(self, prefix: str, x: Value, layer: Layer, cache: Value) -> tuple[Value, Value]:
        described, tokens = self._described, x.shape[0]
        size, heads = described.head_size, (described.heads, *[described.kv_heads] * 2)
        names = ["attn_qkv"] if self._family.is_fused else ["attn_q", "attn_k", "attn_v"]
        x = self._normalized(prefix + "attn_norm", x)
        parts = self._linear([prefix + name for name in names], x, [n * size for n in heads])
        q, k, v = (ops.reshape(y, (tokens, n, size)) for y, n in zip(parts, heads, strict=True))
        if self._family.normalizes_heads:
            q = self._normalized(prefix + "attn_q_norm", q)
            k = self._normalized(prefix + "attn_k_norm", k)
        with sourced(prefix + "attention"):
            turn, cap = self._turns[layer.rotary], described.score_cap or None
            mixed, cache = decoding.attend(
                turn(q),
                turn(k),
                v,
                cache,
                self._paging,
                scale=described.score_scale,
                window=layer.window,
                cap=cap,
            )
            return ops.reshape(mixed, (tokens, described.heads * size)), cache

    def _gated(self, prefix: str, x: Value) -> Value:
        names = ["ffn_up"] if self._family.is_fused else ["ffn_gate", "ffn_up"]
        x, widths = self._normalized(prefix + "ffn_norm", x), [self._described.inner_width] * 2
        gate, up = self._linear([prefix + name for name in names], x, widths)
        with sourced(prefix + "gate"):
            if self._family.activation == "silu":
                return ops.mul(ops.mul(gate, ops.elementwise("sigmoid", gate)), up)
            return ops.mul(ops.elementwise(self._family.activation, gate), up)

    def _add(self, stream: Value, x: Value, product: str, norm: str) -> Value:
        (x,) = self._linear([product], x, [self._described.width])
        x = self._normalized(norm, x) if self._family.normalizes_results else x
        with sourced(product):
            return ops.add(stream, x)

    def _normalized(self, name: str, x: Value) -> Value:
        described = self._described
        gains = self._take(f"{name}.weight", x.shape[-1]).values() + described.norm_offset
        with sourced(name):
            x = ops.normalize(x, len(x.shape) - 1, described.epsilon, centered=False)
            return ops.mul(x, ops.constant(gains))

    def _linear(self, names: Sequence[str], x: Value, widths: Sequence[int]) -> list[Value]:
        """A result of each width. Each has a tensor of its own, unless one holds them all."""
        rows = widths if len(names) == len(widths) else [sum(widths)]
        matrices = [
            self._take(f"{name}.weight", count, x.shape[-1]).matrix(self._weights)
            for name, count in zip(names, rows, strict=True)
        ]
        # Those that are stored alike are one product.
        groups: dict[object, list[int]] = {}
        for number, matrix in enumerate(matrices):
            groups.setdefault(getattr(matrix, "format", None), []).append(number)
        results: dict[int, Value] = {}
        for group in groups.values():
            own = [names[n] for n in group]
            with sourced(*own):
                y = _product(x, _constant([matrices[n] for n in group]))
                y = self._biased(own, y, [rows[n] for n in group])
                group = group if rows is widths else list(range(len(widths)))
                starts = accumulate((widths[n] for n in group), initial=0)
                for n, start in zip(group, starts, strict=False):
                    results[n] = ops.slice_axis(y, 1, start, widths[n])
        return [results[n] for n in range(len(widths))]

    def _biased(self, names: Sequence[str], y: Value, widths: Sequence[Index]) -> Value:
        if not any(f"{name}.bias" in self._unused for name in names):
            return y
        pairs = zip(names, widths, strict=True)
        biases = [self._take(f"{name}.bias", width).values() for name, width in pairs]
        return ops.add(y, ops.constant(np.concatenate(biases)))

    def _vocabulary_matrices(self) -> tuple[Value, Value]:
        """The embeddings, and the last product's weights, which may be the same."""
        first = self._unused.get("token_embd.weight")
        shape = first.shape[0] if first else 0, self._described.width
        embeddings = self._take("token_embd.weight", *shape)
        has_own = "output.weight" in self._unused
        outputs = self._take("output.weight", *shape) if has_own else embeddings
        is_tied = outputs.is_stored_as(embeddings)
        # An error in these weights is an error in the logits, with nothing to average it out.
        last = _constant([outputs.matrix("q8" if self._weights == "q4" else self._weights)])
        return last if is_tied else _constant([embeddings.matrix(self._weights)]), last

    def _rotation(self, rotary: Rotary, positions: Value, is_long: bool) -> decoding.Rotation:
        long = rotary.long_frequencies
        frequencies = ops.constant(long if is_long and long is not None else rotary.frequencies)
        angles = ops.mul(ops.unsqueeze(ops.cast(positions, DType.f32), [1]), frequencies)
        cos, sin = (ops.mul(ops.elementwise(f, angles), rotary.magnitude) for f in ("cos", "sin"))
        return decoding.Rotation.of(cos, sin, self._described.head_size, interleaved=False)

    def _take(self, name: str, *shape: Index) -> Tensor:
        if (tensor := self._unused.pop(name, None)) is None:
            raise ModelError(f"it has no tensor for {name}")
        if tensor.shape != shape:
            raise ModelError(
                f"the tensor {printable(tensor.name)} has the shape {list(tensor.shape)}, "
                f"but the settings call for {list(shape)}"
            )
        return tensor


def _constant(matrices: Sequence[Array | BlockMatrix]) -> Value:
    """The rows of them all. They are stored alike."""
    if blocks := [each for each in matrices if isinstance(each, BlockMatrix)]:
        return ops.packed(concatenate(blocks) if blocks[1:] else blocks[0])
    arrays = [each for each in matrices if isinstance(each, np.ndarray)]
    return ops.constant(np.concatenate(arrays) if arrays[1:] else arrays[0])


def _product(x: Value, matrix: Value) -> Value:
    return ops.matmul(x, ops.swap_axes(matrix, 0, 1))


def _rows_of(x: Value, rows: Value) -> Value:
    """Callers check the numbers, where a GPU would have to stop for it. This keeps memory safe."""
    ops.require(1, "le", x.shape[0], "there must be at least one token")
    return ops.take(x, ops.clip(rows, 0, x.shape[0] - 1), 0)
