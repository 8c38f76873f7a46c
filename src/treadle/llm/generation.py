"""The loop that draws tokens, for one prompt or for several in the same passes."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Generic, TypeVar

from treadle.frozen import frozen
from treadle.ir.dtypes import Array
from treadle.llm.sampling import Sampling
from treadle.llm.sequences import Cache, Sequence
from treadle.llm.text import TextStream

T = TypeVar("T")


@dataclass
class Answer:
    """What has been generated for one prompt so far."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    #: "stop", "max_tokens" or "context", once it has ended.
    ending: str | None = None
    #: Of the prompt, without those that were in the cache.
    read_tokens: int = 0


@frozen
class Limits:
    context: int
    max_tokens: int | None
    stop_ids: Collection[int]
    stop_texts: tuple[str, ...]


class Generation(Generic[T]):
    """An iterator over pieces of text, which does its work as it is asked for them."""

    def __init__(self, drawing: Drawing, pieces: Iterator[T]) -> None:
        self._drawing, self._pieces = drawing, pieces
        #: One for each prompt.
        self.answers = tuple(each.answer for each in drawing.strands)

    @property
    def prompt_seconds(self) -> float:
        """Until the first token was drawn."""
        return self._drawing.seconds[0]

    @property
    def generation_seconds(self) -> float:
        """For all the later tokens, without the time that the caller took."""
        return self._drawing.seconds[1]

    def __iter__(self) -> Generation[T]:
        return self

    def __next__(self) -> T:
        return next(self._pieces)


class Strand:
    """One prompt's share of the work."""

    def __init__(
        self, sequence: Sequence, prompt: list[int], stream: TextStream, seed: int | None
    ) -> None:
        self.sequence, self.answer = sequence, Answer()
        #: All that the sequence is to hold.
        self._tokens = list(prompt)
        self._stream, self._random = stream, Random(seed)
        #: Text that may be the start of a stop string.
        self._held = ""

    def unread(self) -> list[int]:
        """Its caller may have used the sequence, before or between the steps."""
        held, tokens = self.sequence.ids, self._tokens
        if held != tokens[:-1]:
            pairs = zip(held, tokens[:-1], strict=False)
            same = next((n for n, (a, b) in enumerate(pairs) if a != b), len(held))
            self.sequence.truncate(min(same, len(tokens) - 1))
        unread = tokens[len(self.sequence) :]
        self.answer.read_tokens = self.answer.read_tokens or len(unread)
        return unread

    def advance(self, logits: Array, sampling: Sampling, limits: Limits) -> str:
        """Draws a token, and gives the text that can now be shown."""
        answer, token = self.answer, sampling.choose(logits, self._random)
        answer.ids.append(token)
        self._tokens.append(token)
        if token in limits.stop_ids:
            answer.ending = "stop"
        else:
            self._held += self._stream.add(token)
            if len(answer.ids) == limits.max_tokens:
                answer.ending = "max_tokens"
            elif len(self._tokens) > limits.context:
                answer.ending = "context"
        text = self._held + self._stream.rest() if answer.ending else self._held
        shown = len(text)
        if found := [text.index(each) for each in limits.stop_texts if each in text]:
            answer.ending, shown = "stop", min(found)
        elif limits.stop_texts and not answer.ending:
            may_stop = (
                at
                for at in range(shown)
                for each in limits.stop_texts
                if each.startswith(text[at:])
            )
            shown = next(may_stop, shown)
        text, self._held = text[:shown], text[shown:]
        answer.text += text
        return text


@dataclass
class Drawing:
    cache: Cache
    strands: list[Strand]
    sampling: Sampling
    limits: Limits
    #: Of the first pass, and of the others.
    seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Each with the number of its prompt."""
        live, self.strands, is_later = dict(enumerate(self.strands)), [], False
        if self.limits.max_tokens == 0:
            for strand in live.values():
                strand.answer.ending = "max_tokens"
            return
        while live:
            start, strands = time.perf_counter(), list(live.items())
            logits = self.cache.read({strand.sequence: strand.unread() for _, strand in strands})
            pieces = []
            for row, (number, strand) in enumerate(strands):
                if text := strand.advance(logits[row], self.sampling, self.limits):
                    pieces.append((number, text))
                if strand.answer.ending:
                    del live[number]
            self.seconds[is_later] += time.perf_counter() - start
            is_later = True
            yield from pieces
