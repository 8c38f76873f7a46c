"""Decoders with a past, given as inputs or kept as state, against ONNX Runtime."""

import re
import subprocess
import sys

import numpy as np
import pytest

import treadle
from tests.frontends.onnx.engines import onnx_runtime
from tests.frontends.onnx.texts import compare, compare_node, ints, parse
from tests.support.graphs import artifact_of, assert_close, normal
from treadle import InputError, ModelError, Module
from treadle.frontends.binding import Binding
from treadle.frontends.onnx.importer import import_model
from treadle.graph.passes import optimize

ANGLES = np.arange(200, dtype=np.float32)[:, None] * 0.5 ** np.arange(8, dtype=np.float32)
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
PASTS = "past_key", "past_value"


def decoder(body):
    """Four heads of queries, then two of keys and two of values, each of 16 elements."""
    return parse(
        f"""(float[b, s, 128] inputs_embeds, int64[b, t] attention_mask, float[200, 8] cos,
            float[200, 8] sin, float[b, 2, p, size] past_key, float[b, 2, p, size] past_value)
            => (y, present_key, present_value)
            <int64[1] one = {{1}}, int64 axis = {{1}}, int64[3] widths = {{64, 32, 32}}>
        {{
            mask_shape = Shape(attention_mask) total = Gather(mask_shape, axis)
            q, k, v = Split<axis=2>(inputs_embeds, widths)
            {body}
        }}""",
        opset=23,
    )


def grouped(operands="q, k, v", attributes=""):
    return decoder(f"""
        counts = ReduceSum<keepdims=0>(attention_mask, one) lasts = Sub(counts, one)
        lasts32 = Cast<to=6>(lasts) total32 = Cast<to=6>(total)
        y, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads=4, kv_num_heads=2, do_rotary=1 {attributes}>
            ({operands}, past_key, past_value, lasts32, total32, cos, sin)""")


def standard():
    return decoder("""
        rows = Unsqueeze(attention_mask, one) planes = Unsqueeze(rows, one)
        length = Shape<start=1, end=2>(q) shape = Concat<axis=0>(length, one)
        every = Expand(planes, shape) keep = Cast<to=9>(every)
        y, present_key, present_value = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>
            (q, k, v, keep, past_key, past_value)""")


def spelled():
    """As PyTorch exports it."""
    heads = "".join(
        f"{x}4 = Reshape({x}, split) {x}t = Transpose<perm=[0, 2, 1, 3]>({x}4)\n" for x in "qkv"
    )
    repeats = "".join(
        f"""present_{x} = Concat<axis=2>(past_{x}, {x[0]}t) {x}5 = Unsqueeze(present_{x}, two)
        {x}s = Expand({x}5, twice) {x} = Reshape({x}s, whole)\n"""
        for x in ("key", "value")
    )
    return decoder(f"""
        split = Constant<value_ints=[0, 0, -1, 16]>() two = Constant<value_ints=[2]>()
        twice = Constant<value_ints=[2, 1, 1]>() whole = Constant<value_ints=[0, 4, -1, 16]>()
        lowest = Constant<value_float=-3.4028235e38>() zero = Constant<value_float=0.0>()
        {heads} {repeats}
        rows = Unsqueeze(attention_mask, one) planes = Unsqueeze(rows, one)
        keep = Cast<to=9>(planes) bias = Where(keep, zero, lowest)
        turned = Transpose<perm=[0, 1, 3, 2]>(key)
        scores = MatMul(qt, turned) masked = Add(scores, bias) weights = Softmax(masked)
        mixed = MatMul(weights, value) back = Transpose<perm=[0, 2, 1, 3]>(mixed)
        joined = Constant<value_ints=[0, 0, 64]>() y = Reshape(back, joined)""")


def module_of(proto, state, target="cpu", device=None):
    model = optimize(import_model(proto, binding=Binding(keeps_state=state)), "default")
    return Module(artifact_of(model, target), 2, device)


def follow(proto, masks, room=0, **machine):
    """Each mask has the tokens that one call adds. `room` is the size of a cache that stays so.

    Gives whether the kernel for decoding ran: without state, and with it.
    """
    expect, batch = onnx_runtime(proto), len(masks[0])
    plain, stateful = (module_of(proto, state, **machine) for state in (False, True))
    pasts = ours = dict.fromkeys(PASTS, np.zeros((batch, 2, room, 16), np.float32))
    state = stateful.state(b=batch, **{"p": room} if room else {"capacity": 0})
    for step, new in enumerate(masks):
        mask = np.concatenate(masks[: step + 1], axis=1).astype(np.int64)
        x = normal(*new.shape, 128, seed=step)
        inputs = {"inputs_embeds": x, "attention_mask": mask, **TABLES}
        state.resize(**{} if room else {"capacity": mask.shape[1] + 400 * step})
        expected, *presents = expect(inputs | pasts).values()
        y, *own = plain.run(inputs | ours).values()
        for found in y, *stateful.run(inputs, state=state).values():
            assert_close(found[new], expected[new])
        assert [x.shape for x in own] == [x.shape for x in presents]
        pasts, ours = (dict(zip(PASTS, each, strict=True)) for each in (presents, own))
        if new.all() and not room and mask.all():
            assert_close(own[0], presents[0])
    sites = (module._artifact.manifest.sites for module in (plain, stateful))
    return [any("cached_attention" in site.kernel for site in each) for each in sites]


def ones(batch, *lengths):
    return [np.ones((batch, n), bool) for n in lengths]


def test_grouped_queries_with_a_prompt_that_is_padded():
    assert all(follow(grouped(), [np.arange(70) < [[70], [33]], *ones(2, 1, 1)]))


def test_packed_queries_with_a_window_and_a_cap():
    attributes = ", local_window_size=20, softcap=1.5, rotary_interleaved=1, scale=0.3"
    follow(grouped('inputs_embeds, "", ""', attributes), ones(1, 40, 1, 30, 1))


def test_a_cache_that_holds_little_more_than_the_window():
    proto = grouped(attributes=", local_window_size=6, sliding_window_cache=1")
    follow(proto, ones(1, 5, 1, 1, 1, 1, 1, 20, 1, 1), room=8)


def test_a_past_that_is_concatenated():
    masks = [np.arange(70) >= [[0], [33]], *ones(2, 1, 20, 1)]
    assert all(follow(standard(), masks))
    # Only a state says that this one's mask is as long as its keys.
    assert follow(spelled(), masks)[1]


@pytest.mark.parametrize("make", [grouped, spelled])
def test_on_a_simulated_gpu(make):
    follow(make(), ones(2, 5, 1), target="sm_80", device="sim")


def test_halves_whose_heads_are_normalized():
    """ONNX Runtime's CPU takes no gains, so there a node of their own applies them."""

    def model(operands, gains):
        return parse(
            f"""(float16[1, 5, 32] q, float16[1, 5, 16] k, float16[1, 5, 16] v,
            float16[16] a, float16[16] b) => (y)
            <int32[1] last = {{4}}, int32 total = {{5}}, int64[4] split = {{0, 0, 2, 16}},
                int64[3] joined = {{0, 0, 32}}>
        {{
            heads = Reshape(q, split) scaled = RMSNormalization<epsilon=1e-6>(heads, a)
            qn = Reshape(scaled, joined) kn = RMSNormalization<epsilon=1e-6>(k, b)
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>
                ({operands}, v, "", "", last, total {gains})
        }}""",
            opset=23,
        )

    shapes = {"q": (1, 5, 32), "k": (1, 5, 16), "v": (1, 5, 16), "a": (16,), "b": (16,)}
    inputs = {n: normal(*shape, seed=ord(n), dtype=np.float16) for n, shape in shapes.items()}
    found = module_of(model("q, k", ', ""' * 7 + ", a, b"), state=False).run(inputs)
    assert_close(found["y"], onnx_runtime(model("qn, kn", ""))(inputs)["y"], 3e-3)


def test_one_past_may_serve_a_whole_batch():
    graph = """(float[3, 2, 1, 8] q, float[1, 2, 4, 8] past, float[1, 2, 1, 8] k) => (y, present) {
        present = Concat<axis=2>(past, k) turned = Transpose<perm=[0, 1, 3, 2]>(present)
        scores = MatMul(q, turned) weights = Softmax(scores) y = MatMul(weights, present) }"""
    compare(graph, [normal(3, 2, 1, 8), normal(1, 2, 4, 8), normal(1, 2, 1, 8)])


def test_the_command_compiles_and_shows_state(tmp_path):
    model, artifact = tmp_path / "decoder.onnx", tmp_path / "decoder.trd"
    model.write_bytes(grouped().SerializeToString())
    for words in ["compile", model, "--state", "-o", artifact], ["inspect", artifact]:
        printed = subprocess.check_output([sys.executable, "-m", "treadle", *words], text=True)
    assert re.search(r"state +past_key +float32 .*capacity", printed)


def test_lengths_that_do_not_fit_leave_the_state():
    module = treadle.compile(grouped(), state=True)
    state, mask = module.state(b=1, capacity=4), np.ones((1, 3), np.int64)
    inputs = {"inputs_embeds": normal(1, 3, 128), "attention_mask": mask, **TABLES}
    module.run(inputs, state=state)
    before = state["past_key"]
    for message, wrong in {
        "capacity is 4, but there are 6 tokens": np.tile(mask, 2),
        "has 2 tokens, but 3 are new": mask[:, :2],
        "seqlens_k must be from 0 to 2": 0 * mask,
    }.items():
        with pytest.raises(InputError, match=message):
            module.run(inputs | {"attention_mask": wrong}, state=state)
    np.testing.assert_array_equal(state["past_key"], before)


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (parse("(float[2] x) => (y) { y = Neg(x) }"), "nothing to keep as state"),
        (grouped(attributes=", kv_cache_bit_width=8"), "a quantized cache"),
        (
            decoder("""y = Neg(q) present_value = Neg(past_value)
                present_key = Concat<axis=2>(past_value, past_key)"""),
            "'present_key' is not 'past_key' with new tokens after it",
        ),
    ],
    ids=["no past", "attribute", "other order"],
)
def test_what_cannot_be_kept_is_refused(proto, message):
    with pytest.raises(ModelError, match=message):
        import_model(proto, binding=Binding(keeps_state=True))


@pytest.mark.parametrize(
    ("attributes", "x", "positions"),
    [
        ("interleaved=0", normal(2, 3, 32), ints([4, 0, 9], [1, 2, 199])),
        ("interleaved=1, num_heads=2, rotary_embedding_dim=16", normal(2, 3, 48), ints(7)),
        ("interleaved=0", normal(2, 4, 3, 16), ints(0)),
    ],
)
def test_rotary_embedding(attributes, x, positions):
    node = f"y = com.microsoft.RotaryEmbedding<{attributes}>(a, b, c, d)"
    compare_node(node, x, positions, *TABLES.values(), symbolic=[0])


def test_a_softmax_that_no_kernel_over_a_cache_has():
    masks = [np.ones((2, length), bool) for length in (3, 1, 1)]
    assert follow(grouped(attributes=", smooth_softmax=1"), masks) == [False, False]
