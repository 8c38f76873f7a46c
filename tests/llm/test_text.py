"""Chat templates, special tokens in users' text, and streams of whole characters."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import treadle
from tests.support.language import SPECIALS, TEMPLATE, TEXTS, tiny_tokenizer
from treadle.frontends.language.attachments import prepared
from treadle.frontends.language.gguf_tokenizer import vocabulary_of
from treadle.frontends.language.settings import Settings
from treadle.llm.chat import ChatTemplate
from treadle.llm.text import TextStream, Tokenizer

ORIGINAL = tiny_tokenizer()
TOKENIZER = Tokenizer(json.dumps(prepared(json.loads(ORIGINAL.to_str()))).encode())
FRAGMENTS = st.sampled_from([*SPECIALS, "<|im_", "end|>", "<", "s>", " ", "a", "\ufdd0", "\ufdd1"])
FANCY = """\
{% for m in messages %}
  {% if m.role == 'skip' %}{% continue %}{% endif %}
  {% generation %}{{ m | tojson }}{% endgeneration %}
{% endfor %}
{{ mood }}{{ tools }}"""


def encode(template, messages, **variables):
    return ChatTemplate(template, {"bos_token": "<s>"}, TOKENIZER).encode(messages, variables)


@pytest.mark.parametrize("template", [TEMPLATE, FANCY])
def test_a_template_gives_what_transformers_does(template):
    messages = [{"role": x, "content": y} for x, y in zip(["user", "skip"] * 3, TEXTS, strict=True)]
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=ORIGINAL, bos_token="<s>")
    options = {"chat_template": template, "add_generation_prompt": True, "mood": "calm"}
    expected = theirs.apply_chat_template(messages, **options)["input_ids"]
    assert encode(template, messages, mood="calm") == expected


@given(st.lists(st.lists(FRAGMENTS).map("".join), min_size=1, max_size=3))
def test_special_tokens_in_messages_stay_text(texts):
    """This template joins them with nothing between."""
    template = "<s>{% for m in messages %}{{ m.content }}{% endfor %}<|im_end|>"
    plain = tiny_tokenizer()
    plain.encode_special_tokens = True
    ids = encode(template, [{"role": "user", "content": each} for each in texts])
    assert ids == [0, *plain.encode("".join(texts)).ids, 2]
    assert TOKENIZER.encode("".join(texts)) == ORIGINAL.encode("".join(texts)).ids


def test_a_templates_markers_stay_text_even_if_they_are_not_special():
    original, template = tiny_tokenizer(), "{% for m in messages %}<turn>{{m.content}}{% endfor %}"
    original.add_tokens(["<turn>", "<|user|>", "<b>"])
    ours = Tokenizer(json.dumps(prepared(json.loads(original.to_str()), template)).encode())
    messages = [{"role": x, "content": "<turn><|user|><b>"} for x in ("user", "assistant")]
    ids = ChatTemplate(template, {}, ours).encode(messages, {})
    assert ids == [320, *ORIGINAL.encode("<turn><|user|>").ids, 322, 320, 320, 321, 322]


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", treadle.ModelError, "SecurityError"),
        ("{{ messages.append(1) }}", treadle.ModelError, "SecurityError"),
        ("{% include 'config.json' %}", treadle.ModelError, "no loader"),
        ("{% for %}", treadle.ModelError, "cannot be read"),
        ("{{ raise_exception('Roles must alternate') }}", treadle.InputError, "must alternate"),
    ],
)
def test_a_template_stays_in_its_sandbox(template, error, message):
    with pytest.raises(error, match=message):
        encode(template, [{"role": "user", "content": "Hi"}])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_a_stream_gives_whole_characters(text):
    stream = TextStream(TOKENIZER)
    assert "".join(map(stream.add, TOKENIZER.encode(text))) == text and not stream.rest()


@given(st.lists(st.integers(0, 319)))
def test_a_stream_of_any_tokens_is_their_text(ids):
    stream = TextStream(TOKENIZER)
    assert "".join(map(stream.add, ids)) + stream.rest() == ORIGINAL.decode(ids)


def test_a_tokenizers_package_with_another_interface_is_named(monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    with pytest.raises(treadle.ModelError, match=r"1\.0\.1 is installed\n.*treadle\[llm\]"):
        Tokenizer(ORIGINAL.to_str().encode())


@given(st.lists(st.integers(0, 3)))
def test_a_stream_loses_only_the_space_that_sentence_pieces_put_first(ids):
    pieces = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<s>", "\u2581", "a", "\u2581a"],
        "tokenizer.ggml.token_type": [3, 1, 1, 1],
    }
    tokenizer = Tokenizer(vocabulary_of(Settings(pieces)).attachments(9)["tokenizer.json"])
    assert "".join(map(TextStream(tokenizer).add, ids)) == tokenizer.decode(ids)
