"""`LanguageModel`, on a tiny Llama, against Transformers."""

import copy
import logging
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import torch

import treadle
from tests.support import c_programs
from tests.support.language import edit_config, logits_of, save_folder, tiny_model, tiny_tokenizer
from tests.support.pages import ROOT

RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(0, 320, 700).tolist()
PROMPT = "The capital of France is"
GREEDY = {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save_folder(model, tmp_path_factory.mktemp("llama"))


@pytest.fixture
def lm(folder):
    return treadle.LanguageModel(folder, threads=2)


def assert_last(logits, model, ids):
    np.testing.assert_allclose(logits, logits_of(model, ids)[-1], atol=1e-4, rtol=0)


def greedy(model, ids, count=12):
    given = torch.tensor([ids])
    whole = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=count)
    return whole[0, len(ids) :].tolist()


def finished(generation):
    list(generation)
    return generation.answers[0]


def test_it_generates_what_transformers_does(lm, model):
    ids, generation = lm.encode(PROMPT), lm.generate(PROMPT, **GREEDY)
    assert ids == tiny_tokenizer().encode(PROMPT).ids and lm.decode(ids) == PROMPT
    pieces, (answer,) = list(generation), generation.answers
    assert answer.ids == greedy(model, ids) and answer.ending == "max_tokens"
    assert len(pieces) > 3 and "".join(pieces) == answer.text == lm.decode(answer.ids)


@pytest.mark.parametrize("target", ["gfx90a", "sm_80"])
def test_a_simulated_gpu_generates_the_same(folder, model, target):
    lm = treadle.LanguageModel(folder, target=target, device="sim")
    answer = finished(lm.generate(PROMPT, max_tokens=6, temperature=0))
    assert answer.ids == greedy(model, lm.encode(PROMPT), 6)


def test_a_prompt_of_several_passes_and_truncation(lm, model):
    sequence = lm.sequence()
    assert_last(sequence.extend(np.array(IDS)), model, IDS)
    sequence.truncate(3)
    logits = sequence.extend(IDS[100:], all_logits=True)
    assert sequence.ids == IDS[:3] + IDS[100:] and len(sequence) == 603
    np.testing.assert_allclose(logits, logits_of(model, sequence.ids)[3:], atol=1e-4)


def test_sequences_come_grow_shrink_and_go_together(lm, model):
    random, sequences = np.random.default_rng(1), [lm.sequence() for _ in range(4)]
    for step in range(12):
        counts = random.choice([1, 1, 5, 70], 3)
        chosen = [sequences[n] for n in random.permutation(4)[:3]]
        additions = {x: random.integers(0, 320, n) for x, n in zip(chosen, counts, strict=True)}
        for sequence, logits in zip(chosen, lm.extend(additions), strict=True):
            assert_last(logits, model, sequence.ids)
        chosen[0].truncate(len(chosen[0]) // 2)
        if step % 3 == 0:
            sequences[step % 4] = lm.sequence()


def test_memory_follows_the_tokens_held(lm, model):
    a_token, kept, long = 2 * 2 * 2 * 8 * 4, lm.sequence(), lm.sequence()
    assert lm.cache_bytes == 0
    kept.extend(IDS[:10])
    long.extend(IDS)
    assert 710 * a_token <= lm.cache_bytes <= 800 * a_token
    del long
    assert_last(kept.extend(IDS[10:20]), model, IDS[:20])
    assert lm.cache_bytes <= 128 * a_token


def test_a_late_sequence_does_not_hold_on_to_an_earlier_ones_memory(lm, model):
    long, late = lm.sequence(), lm.sequence()
    long.extend(IDS)
    late.extend(IDS[600:670])
    before = lm.cache_bytes
    long.truncate(3)
    assert_last(late.extend(IDS[670:680]), model, IDS[600:680])
    assert lm.cache_bytes < before / 2
    assert_last(long.extend(IDS[3:200]), model, IDS[:200])
    assert_last(late.extend(IDS[680:]), model, IDS[600:])


def test_a_cache_of_halves_is_half_the_size(lm, folder, model):
    halves = treadle.LanguageModel(folder, cache="f16")
    logits = [each.sequence().extend(IDS[:70]) for each in (lm, halves)]
    assert lm.cache_bytes == 2 * halves.cache_bytes
    np.testing.assert_allclose(logits[1], logits_of(model, IDS[:70])[-1], atol=1e-2, rtol=0)


def test_a_model_pickles_without_its_sequences(folder):
    lm, messages = treadle.LanguageModel(folder, context=99), [{"role": "user", "content": "Hi"}]
    expected = finished(lm.generate(messages, **GREEDY))
    other = pickle.loads(pickle.dumps(lm))
    assert (other.context, other.cache_bytes) == (99, 0)
    assert finished(other.generate(messages, **GREEDY)) == expected


def test_save_never_replaces_a_models_own_weights(lm, folder):
    for name in ("model.safetensors", "model.gguf", "model.onnx"):
        with pytest.raises(treadle.InputError, match=r"End the name in \.trd"):
            lm.save(folder / name)


def test_a_setting_of_another_library_is_named(lm, folder):
    with pytest.raises(treadle.InputError, match="progress must be a function, not bool"):
        treadle.LanguageModel(folder, progress=True)
    with pytest.raises(treadle.InputError, match=r"named max_new_tokens\n.*max_tokens, "):
        lm.generate(PROMPT, max_new_tokens=3)


def test_threads_share_a_model(lm):
    def answer(number):
        return finished(lm.generate(IDS[number : number + 60], **GREEDY)).ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == list(map(answer, range(8)))


def test_many_prompts_get_the_answers_that_each_would(lm):
    prompts = [PROMPT, IDS[:80], [{"role": "user", "content": "Hi"}]]
    settings = {"max_tokens": 30, "temperature": 1, "top_k": 20, "stop_ids": range(0, 320, 15)}
    generation, texts = lm.generate_many(prompts, seed=5, **settings), [""] * 3
    for number, text in generation:
        texts[number] += text
    alone = [finished(lm.generate(x, seed=5 + n, **settings)) for n, x in enumerate(prompts)]
    assert list(generation.answers) == alone and texts == [each.text for each in alone]
    assert len({len(each.ids) for each in alone}) > 1


def test_stop_strings_are_never_shown(lm):
    whole = "".join(lm.generate(PROMPT, max_tokens=40, temperature=0))
    for at in range(len(whole) - 3):
        stops = [whole[at : at + 4], whole[at : at + 2] + "never"]
        answer = finished(lm.generate(PROMPT, max_tokens=40, temperature=0, stop=stops))
        assert (answer.text, answer.ending) == (whole[: whole.index(stops[0])], "stop")
    assert (
        "".join(lm.generate(PROMPT, max_tokens=40, temperature=0, stop=whole[-1] + "?!")) == whole
    )


def test_a_sequence_is_reused_as_far_as_it_agrees(lm, model):
    sequence = lm.sequence()
    for prompt, read in ((IDS[:50], 50), (IDS[:70], 20), (IDS[:70], 1), ([*IDS[:9], 7, 7], 2)):
        answer = finished(lm.generate(prompt, sequence=sequence, **GREEDY))
        assert (answer.ids, answer.read_tokens) == (greedy(model, prompt), read)


def test_the_context_is_a_limit_that_harms_nothing(folder, model):
    lm = treadle.LanguageModel(folder, context=20)
    sequence = lm.sequence()
    sequence.extend(IDS[:15])
    with pytest.raises(treadle.InputError, match=r"25 tokens \(15 held and 10 new\).* of 20"):
        sequence.extend(IDS[:10])
    with pytest.raises(treadle.InputError, match=r"21 tokens do not fit in the context of 20"):
        lm.generate(IDS[50:71], sequence=sequence)
    assert_last(sequence.extend(IDS[15:20]), model, IDS[:20])
    answer = finished(lm.generate(IDS[:18], temperature=0))
    assert (answer.ids, answer.ending) == (greedy(model, IDS[:18], 3), "context")


def test_an_interrupted_prompt_leaves_the_sequence_as_it_was(lm, model, monkeypatch):
    sequence, run = lm.sequence(), lm.module.run

    def only_the_first_pass(inputs, state):
        if inputs["positions"][0] > 500:
            raise KeyboardInterrupt
        return run(inputs, state=state)

    sequence.extend(IDS[:5])
    monkeypatch.setattr(lm.module, "run", only_the_first_pass)
    with pytest.raises(KeyboardInterrupt):
        sequence.extend(IDS[::-1])
    assert_last(sequence.extend(IDS[5:99]), model, IDS[:99])


def test_an_interrupt_as_the_cache_shrinks_loses_no_page(lm, model, monkeypatch):
    sequence, resize = lm.sequence(), treadle.State.resize

    def interrupted(state, pages):
        resize(state, pages=pages)
        raise KeyboardInterrupt

    sequence.extend(IDS)
    sequence.truncate(3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(treadle.State, "resize", interrupted)
        sequence.extend([1])
    assert_last(sequence.extend(IDS[3:300]), model, IDS[:300])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.sequence().extend([5, 320]), "id 320 is outside the vocabulary"),
        (lambda lm: lm.decode([-1]), "id -1 is outside"),
        (lambda lm: lm.sequence().extend([1.0]), "whole number, not float"),
        (lambda lm: lm.sequence().extend([[1]]), "whole number, not list"),
        (lambda lm: lm.sequence().extend("Hi"), "encode"),
        (lambda lm: lm.sequence().extend([]), "no tokens"),
        (lambda lm: lm.sequence().truncate(1), "cannot keep 1 tokens of a sequence of 0"),
        (lambda lm: lm.sequence().truncate(-1), "at least 0"),
        (lambda lm: lm.extend({"a": [1]}), "not from this model"),
        (lambda lm: lm.encode("\ud800"), "not valid Unicode"),
        (lambda lm: lm.generate(""), "no tokens"),
        (lambda lm: lm.generate([{"content": "Hi"}]), "message 0 needs a role"),
        (lambda lm: lm.generate("a", temperature=float("nan")), "temperature must be"),
        (lambda lm: lm.generate("a", top_p=1.5), "top_p must be a number from 0 to 1"),
        (lambda lm: lm.generate("a", max_tokens=-1), "max_tokens must be"),
        (lambda lm: lm.generate("a", stop=""), "stop must be"),
        (lambda lm: treadle.LanguageModel("zoo:llama-tiny-f16", "q3"), "weights is 'q3'"),
        (lambda lm: treadle.LanguageModel("m.trd", "q4"), "compiled already"),
    ],
)
def test_bad_arguments(lm, call, message):
    with pytest.raises(treadle.InputError, match=message):
        call(lm)


def test_a_sequence_has_one_owner(lm):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(lm.sequence())


def test_a_saved_or_cached_model_needs_no_compiler(lm, folder, tmp_path):
    lm.save(tmp_path / "m.trd")
    messages = [{"role": "user", "content": "Hi"}]
    script = f"""if True:
        import sys, treadle
        lm, _ = treadle.LanguageModel("m.trd"), treadle.LanguageModel({str(folder)!r})
        print(ascii("".join(lm.generate({messages}, **{GREEDY}))), lm.context, lm.stop_ids)
        assert not {{"torch", "transformers", "gguf", "llvmlite.binding"}} & set(sys.modules)
    """
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output == f"{''.join(lm.generate(messages, **GREEDY))!a} 1024 (2,)\n"


def test_c_has_the_same_calls(lm, model, tmp_path):
    library = lm.export_library(tmp_path / "libmodel.a").library
    program = c_programs.build(lm.module.target, ROOT / "tests/export/sequences.c", library)
    commands = f"e 0 600 {' '.join(map(str, IDS[:600]))} t 0 70 e 0 2 5 6"
    lines = subprocess.check_output(program, input=commands, text=True).splitlines()
    for line, ids in zip(lines[::2], (IDS[:600], [*IDS[:70], 5, 6]), strict=True):
        assert_last(np.float32(line.split("|")[2].split()), model, ids)


def test_the_compile_cache_follows_the_files(folder, tmp_path, caplog, monkeypatch):
    own, stages = shutil.copytree(folder, tmp_path / "own"), []
    first = treadle.LanguageModel(own, progress=lambda *stage: stages.append(stage))
    assert len(stages) > 3
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download := Mock(return_value=own))
    with caplog.at_level(logging.INFO, "treadle"):
        treadle.LanguageModel("hf://some/model", context=9)
    download.reset_mock()
    treadle.LanguageModel("hf://some/model")
    assert "in the cache" in caplog.text and not download.called
    edit_config(own, rms_norm_eps=1.0)
    (own / "tokenizer.json").unlink()
    second = treadle.LanguageModel("hf://some/model")
    assert download.called
    assert not np.allclose(*(each.sequence().extend([1, 2]) for each in (first, second)))
    with pytest.raises(treadle.ModelError, match="has no tokenizer"):
        second.encode("Hi")


def test_a_built_in_model_has_sound_weights():
    name = "zoo:llama-tiny-q4_k_m"
    exact, packed = (
        treadle.LanguageModel(name, x).sequence().extend(IDS[:9]) for x in ("f32", None)
    )
    assert 0.1 < exact.std() < 2
    assert np.linalg.norm(packed - exact) < 0.03 * np.linalg.norm(exact)
