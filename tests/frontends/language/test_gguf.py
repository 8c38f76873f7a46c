"""GGUF's tensors against the `gguf` package, and its tokenizers against the originals."""

import io
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers

import treadle
from tests.support.language import TEXTS, byte_level_metadata, write_gguf
from tests.support.needs import download
from treadle.frontends.language.attachments import prepared
from treadle.frontends.language.gguf_file import read_gguf
from treadle.frontends.language.gguf_tokenizer import vocabulary_of
from treadle.frontends.language.settings import Settings
from treadle.llm.text import TextStream, Tokenizer

TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS F16 BF16"
PROSE = Path(treadle.__file__).with_name("module.py").read_text()


@pytest.mark.parametrize("name", TYPES.split())
def test_every_bit_of_a_type_means_what_it_should(name, tmp_path):
    kind = gguf.GGMLQuantizationType[name]
    shape = gguf.quant_shape_to_byte_shape((9, 768), kind)
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    path = write_gguf(tmp_path / "m.gguf", "llama", {}, {"w": (name, data)})
    matrix, rows = read_gguf([path])[1]["w"].matrix(None), np.array([7, 2, 2, 5])
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, kind)
        np.testing.assert_array_equal(matrix.decode(), expected)
        np.testing.assert_array_equal(matrix.take(rows).decode(), expected[rows])
    assert matrix.nbytes == data.nbytes


def tokenizer_of(metadata, tmp_path):
    path = write_gguf(tmp_path / "v.gguf", "llama", metadata, {})
    described = vocabulary_of(Settings(read_gguf([path])[0])).tokenizer
    return Tokenizer(json.dumps(prepared(described)).encode())


def assert_same(ours, encode, decode):
    for text in (*TEXTS, PROSE):
        ids, stream = ours.encode(text), TextStream(ours)
        assert ids == encode(text)
        assert ours.decode(ids) == "".join(map(stream.add, ids)) == decode(ids)


def test_smollm2s_tokenizer(tmp_path):
    path = download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    theirs = tokenizers.Tokenizer.from_file(str(path))
    ours = tokenizer_of(byte_level_metadata(theirs, "smollm"), tmp_path)
    assert_same(ours, lambda text: theirs.encode(text).ids, theirs.decode)
    assert ours.encode("a<|im_end|>\nb") == theirs.encode("a<|im_end|>\nb").ids


@pytest.mark.parametrize("pre", ["qwen2", "gpt-2", "llama-bpe"])
def test_ways_to_find_words(pre, tmp_path):
    """Its merges cross the ends of words, so a wrong end shows."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    level = tokenizers.pre_tokenizers.ByteLevel
    learner.pre_tokenizer = level(add_prefix_space=False, use_regex=False)
    options = {"initial_alphabet": level.alphabet(), "show_progress": False, "vocab_size": 1500}
    learner.train_from_iterator([*TEXTS * 9, PROSE], tokenizers.trainers.BpeTrainer(**options))
    learnt = json.loads(learner.to_str())["model"]
    parts = {"vocab": learnt["vocab"], "merges": list(map(tuple, learnt["merges"]))}
    if pre == "llama-bpe":
        from transformers.convert_slow_tokenizer import TikTokenConverter

        converter = TikTokenConverter(extra_special_tokens=["<|eot_id|>"])
        converter.extract_vocab_merges_from_model = lambda _: tuple(parts.values())
        theirs = converter.converted()
    else:
        kind = transformers.Qwen2Tokenizer if pre == "qwen2" else transformers.GPT2Tokenizer
        theirs = kind(**parts).backend_tokenizer
    ours = tokenizer_of(byte_level_metadata(theirs, pre), tmp_path)
    assert_same(ours, lambda text: theirs.encode(text).ids, theirs.decode)


@pytest.mark.parametrize("adds_space", [True, False], ids=["llama", "gemma"])
def test_sentence_pieces(adds_space, tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PROSE.splitlines(), TEXTS[0]]),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=adds_space,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=[] if adds_space else ["\n", "\n\n"],
        minloglevel=2,
        num_threads=1,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(theirs.vocab_size())

    def type_of(n):
        kinds = theirs.is_unknown(n), theirs.is_control(n), "\n" in theirs.id_to_piece(n)
        return 6 if theirs.is_byte(n) else 2 + kinds.index(True) if any(kinds) else 1

    own = {"model": "llama", "add_space_prefix": adds_space, "token_type": list(map(type_of, ids))}
    own |= {
        "tokens": list(map(theirs.id_to_piece, ids)),
        "scores": list(map(theirs.get_score, ids)),
    }
    ours = tokenizer_of({f"tokenizer.ggml.{key}": value for key, value in own.items()}, tmp_path)
    assert_same(ours, lambda text: theirs.encode(text, add_bos=True), theirs.decode)
