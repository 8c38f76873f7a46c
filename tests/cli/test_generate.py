"""`treadle generate`, against the same model in Python."""

import io
import re
import sys

import pytest

from tests.support.language import save_folder, tiny_model
from treadle import LanguageModel
from treadle.cli.terminal import stream

GREEDY = "--temperature 0 --max-tokens 9"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_folder(tiny_model("llama"), tmp_path_factory.mktemp("llama"))


def answer(folder, prompt, **settings):
    settings = {"temperature": 0, "max_tokens": 9} | settings
    return "".join(LanguageModel(folder).generate(prompt, **settings))


def test_it_answers_a_prompt_and_then_gives_its_speed(treadle, folder):
    result = treadle(f"generate {folder} --prompt 'Hi <|im_end|>' --threads 1 {GREEDY}")
    assert result.out == answer(folder, [{"role": "user", "content": "Hi <|im_end|>"}]) + "\n"
    rate = r"[\d,.]+ tokens/s"
    assert re.fullmatch(rf"Prompt: \d+ tokens, {rate}. Answer: 9 tokens, {rate}.\n", result.err)


def test_raw_text_is_continued_with_the_same_draws(treadle, folder):
    result = treadle(f"generate {folder} -p Hi --raw --max-tokens 9 --seed 3 --top-p 0.9")
    assert result.out == answer(folder, "Hi", temperature=0.7, seed=3, top_p=0.9) + "\n"


def test_a_chat_reads_only_what_is_new(treadle, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello there\n\nAnd?\n"))
    result = treadle(f"generate {folder} --system '{'Be brief. ' * 9}' {GREEDY}")
    messages = [{"role": "system", "content": "Be brief. " * 9}]
    for line in ("Hello there", "And?"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": answer(folder, messages)})
    assert result.out == "".join(each["content"] + "\n" for each in messages[2::2])
    first, second = map(int, re.findall(r"Prompt: (\d+)", result.err))
    assert second < first / 2


def test_a_chat_outlives_its_context(treadle, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{'q' * 30}\n{'z' * 99}\n{'j' * 30}\n"))
    result = treadle(f"generate {folder} --context 80 {GREEDY}", 1)
    alone = (answer(folder, [{"role": "user", "content": each * 30}]) for each in "qj")
    assert result.out == "".join(each + "\n" for each in alone)
    assert re.search(r"(?s)do not fit in the context of 80.*oldest turn is forgotten", result.err)


def test_compile_saves_what_generate_opens(treadle, folder, tmp_path):
    treadle(f"compile {folder} -o {tmp_path}/m.trd")
    result = treadle(f"generate {tmp_path}/m.trd -p Hi --raw {GREEDY}")
    assert result.out == answer(folder, "Hi") + "\n"
    assert "treadle generate" in treadle(f"run {tmp_path}/m.trd", 1).err
    treadle(f"compile {folder} -o {tmp_path}/libm.a")
    assert re.search(r"m_CONTEXT\W+1024", (tmp_path / "libm.h").read_text())


def test_what_it_refuses(treadle, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input is closed" in treadle(f"generate {folder}", 1).err
    for command in ("run", "check --weights q4", "inspect"):
        assert "treadle generate" in treadle(f"{command} {folder}", 1).err
    assert "fit in the context of 4" in treadle(f"generate {folder} -p Hi --context 4", 1).err
    assert "needs --prompt" in treadle(f"generate {folder} --raw", 1).err
    assert "no such file" in treadle("generate absent.gguf -p Hi", 1).err


def test_a_model_cannot_control_the_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    stream("a\x1b[2J\r\tb\n\u200d")
    assert capsys.readouterr().out == "a\\x1b[2J\\r\tb\n\u200d"
