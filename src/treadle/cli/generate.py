"""`treadle generate`"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from treadle.cli import options
from treadle.cli.terminal import count, progress_bar, say, stream
from treadle.errors import InputError

if TYPE_CHECKING:
    from treadle.llm.generation import Generation
    from treadle.llm.model import LanguageModel, Settings

_SOURCES = "A GGUF file, a Transformers folder, hf://OWNER/NAME[/FILE.gguf] or a saved model."


def command(
    model: Annotated[str, Argument(metavar="MODEL", help=_SOURCES)],
    prompt: Annotated[
        str | None,
        Option("--prompt", "-p", metavar="TEXT", help="Answer this. Without it, chat on stdin."),
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    max_tokens: Annotated[
        int | None, Option(min=0, metavar="N", help="The most tokens in an answer.")
    ] = None,
    temperature: Annotated[
        float, Option(min=0, metavar="T", help="0 always takes the likeliest token.")
    ] = 0.7,
    top_k: Annotated[
        int | None, Option(min=0, metavar="N", help="Draw from the N likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float, Option(min=0, max=1, metavar="P", help="Draw from the likeliest that add up to P.")
    ] = 1.0,
    min_p: Annotated[
        float, Option(min=0, max=1, metavar="P", help="Leave out those below P of the likeliest.")
    ] = 0.0,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="Make the draws repeat.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")
    ] = None,
    weights: Annotated[
        Literal["q4", "q8", "f16", "bf16", "f32"] | None,
        Option(help="Convert the weights.", show_default="as they are stored"),
    ] = None,
    context: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The most tokens to hold.", show_default="the model's"),
    ] = None,
    threads: options.Threads = None,
    target: options.Target = None,
    device: options.Device = None,
) -> None:
    """Stream a language model's answer to a prompt, or chat with it."""
    from treadle.llm.model import LanguageModel

    if raw and (prompt is None or system is not None):
        raise InputError("--raw continues a text, so it needs --prompt and takes no --system.")
    with progress_bar() as progress:
        lm = LanguageModel(
            model,
            weights,
            threads,
            target=target,
            device=device,
            context=context,
            progress=progress,
        )
    settings: Settings = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    settings |= {"top_k": top_k, "top_p": top_p, "min_p": min_p, "stop": stop}
    messages = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        _chat(lm, messages, settings)
    elif raw or not (lm.chat_template or messages):
        _show(lm.generate(prompt, **settings))
    else:
        _show(lm.generate([*messages, {"role": "user", "content": prompt}], **settings))


def _chat(lm: "LanguageModel", messages: list[dict[str, str]], settings: "Settings") -> None:
    if not lm.chat_template:
        raise InputError("this model has no chat template, so it cannot chat. Give it a --prompt.")
    if sys.stdin is None:
        raise InputError("the standard input is closed, so there is no chat. Give a --prompt.")
    sequence, is_typed, first = lm.sequence(), sys.stdin.isatty(), len(messages)
    has_failed = False
    for line in _lines(is_typed):
        question = {"role": "user", "content": line}
        try:
            if len(lm.encode([*messages[:first], question])) < lm.context:
                while len(lm.encode([*messages, question])) >= lm.context:
                    say("The context is full, so the oldest turn is forgotten.", file=sys.stderr)
                    del messages[first : first + 2]
            generation = lm.generate([*messages, question], sequence=sequence, **settings)
        except InputError as error:
            say(*str(error).split("\n"), file=sys.stderr)
            has_failed = not is_typed
            continue
        # At a terminal, Ctrl-C ends the answer and not the chat.
        with suppress(*[KeyboardInterrupt] * is_typed):
            _show(generation)
        messages += question, {"role": "assistant", "content": generation.answers[0].text}
    raise Exit(int(has_failed))


def _lines(is_typed: bool) -> Iterator[str]:
    if is_typed:
        say("Ctrl-C cuts an answer short, and Ctrl-D leaves.", file=sys.stderr)
        with suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` editing and a history.)
    with suppress(EOFError):
        while True:
            if (line := input("> " * is_typed)).strip():
                yield line


def _show(generation: "Generation[str]") -> None:
    try:
        for text in generation:
            stream(text)
    finally:
        stream("\n")
    (answer,) = generation.answers
    reading = _rate(answer.read_tokens, generation.prompt_seconds)
    # The first token comes of reading the prompt.
    writing = _rate(len(answer.ids) - 1, generation.generation_seconds)
    say(
        f"Prompt: {count(answer.read_tokens, 'token')}{reading}. "
        f"Answer: {count(len(answer.ids), 'token')}{writing}."
        + " The context is full."
        * (answer.ending == "context"),
        file=sys.stderr,
    )


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:,.1f} tokens/s" if seconds else ""
