"""A language model, as users hold it."""

from __future__ import annotations

import json
import logging
import os
from collections import abc
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, Unpack

import numpy as np

from treadle.artifact import Artifact
from treadle.artifact.files import StrPath
from treadle.artifact.from_json import reader
from treadle.artifact.reader import is_artifact
from treadle.driver import language
from treadle.errors import ArtifactError, InputError, ModelError
from treadle.frontends.language.attachments import FACTS, TOKENIZER, Facts
from treadle.frontends.language.source import LanguageSource
from treadle.ir.dtypes import Array, DType
from treadle.llm.chat import ChatTemplate, Message
from treadle.llm.generation import Drawing, Generation, Limits, Strand
from treadle.llm.sampling import Sampling, whole_number
from treadle.llm.sequences import Cache, Sequence
from treadle.llm.text import TextStream, Tokenizer
from treadle.module import Module
from treadle.runtime import check_device
from treadle.targets import parse_target

if TYPE_CHECKING:
    from treadle.driver.compilation import Progress
    from treadle.export import Export

#: Text to continue, messages to answer, or token ids.
Prompt: TypeAlias = str | abc.Sequence[Message] | abc.Sequence[int]

_log = logging.getLogger(__name__)
#: How many of a prompt's last tokens its continuation is decoded after: a character's worth.
_LEAD = 4


class Settings(TypedDict, total=False):
    max_tokens: int | None
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    seed: int | None
    stop: str | abc.Iterable[str] | None
    stop_ids: abc.Iterable[int] | None


class LanguageModel:
    """A compiled language model, with its tokenizer. Threads may share it, and take turns.

    `source` is a GGUF file, a Transformers folder, "hf://OWNER/NAME", "hf://OWNER/NAME/FILE.gguf"
    or a file from `save`. Weights are used as they are stored, unless `weights` is "q4", "q8",
    "f16", "bf16" or "f32"; those that are quantized already are never rounded again. `cache` is
    the type of keys and values: by default "f32" if the weights are, and otherwise "f16".
    `context` is the most tokens in a sequence, and costs no memory until they are there.
    `progress` is told each stage of a compile, and the fraction that is done.
    """

    def __init__(
        self,
        source: StrPath,
        weights: str | None = None,
        threads: int | None = None,
        *,
        target: str | None = None,
        device: str | None = None,
        context: int | None = None,
        cache: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"the source must be a path or a str, not {type(source).__name__}.")
        context = None if context is None else whole_number("context", context, 1)
        threads = None if threads is None else whole_number("threads", threads, 1)
        if not (progress is None or callable(progress)):
            raise InputError(f"progress must be a function, not {type(progress).__name__}.")
        self._name = os.fspath(source)
        if is_artifact(self._name):
            for name, value in {"weights": weights, "target": target, "cache": cache}.items():
                if value is not None:
                    raise InputError(f"{self._name} is compiled already, so {name} cannot change.")
            artifact = Artifact.open(source)
        else:
            target = "cpu" if target is None else target
            if target != "cpu" or device is not None:
                check_device(device, parse_target(target))
            artifact = language.compiled(_source(source, weights, cache, context), target, progress)
        self._facts, self._attachments = facts_of(artifact), artifact.attachments
        #: The program, whose inputs are token ids and their positions.
        self.module = Module(artifact, threads, device)
        if context and context > self._facts.context:
            limit = self._facts.context
            _log.warning("%s is made for %d tokens, and may do badly beyond.", self._name, limit)
        self._cache = Cache(self.module, context or self._facts.context)

    @property
    def context(self) -> int:
        """The most tokens that a sequence can hold."""
        return self._cache.context

    @property
    def vocabulary_size(self) -> int:
        """How many tokens there are, and so how many logits."""
        return self._cache.vocabulary

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end a text or an answer."""
        return self._facts.stop_ids

    @property
    def chat_template(self) -> str | None:
        """The Jinja text that lays out a chat, if the model has one."""
        return self._facts.chat_template

    @property
    def cache_bytes(self) -> int:
        """What the keys and values of all its sequences take now."""
        return self._cache.nbytes

    def encode(self, text: str | abc.Sequence[Message], **variables: Any) -> list[int]:
        """The ids of a text, in which special tokens count, or of messages, in which they are text.

        Messages go through the chat template, which also gets `variables`.
        """
        if isinstance(text, str):
            if variables:
                raise InputError(f"{min(variables)} is for a chat template, and so for messages.")
            return self._tokenizer.encode(text)
        if not isinstance(text, list | tuple) or not text:
            raise InputError(f"cannot encode {text!r:.80}. Give a str, or a list of messages.")
        return self._template.encode(text, variables)

    def decode(self, ids: abc.Iterable[int], special: bool = False) -> str:
        """Special tokens are left out, unless `special`."""
        return self._tokenizer.decode(self._cache.checked(ids), special)

    def sequence(self) -> Sequence:
        """A new, empty one."""
        return Sequence(self._cache)

    def extend(self, additions: abc.Mapping[Sequence, abc.Iterable[int]]) -> Array:
        """Extends several sequences in one pass over the weights. Gives each one's last logits."""
        if not isinstance(additions, abc.Mapping):
            raise InputError(f"give a dict from sequence to ids, not {type(additions).__name__}.")
        if not additions:
            return np.empty((0, self.vocabulary_size), np.float32)
        return self._cache.extend(additions, False)

    def generate(
        self, prompt: Prompt, *, sequence: Sequence | None = None, **settings: Unpack[Settings]
    ) -> Generation[str]:
        """Streams the continuation of a text or of ids, or the answer to messages.

        It ends at one of the model's `stop_ids`, before a `stop` string, after `max_tokens`, or
        when the context is full. `temperature` is 0.7 by default, and 0 takes the likeliest token;
        `top_k`, `top_p` and `min_p` leave unlikely ones out. A `seed` makes the draws repeat.
        Of a `sequence`, the part that the prompt starts with is not read again.
        """
        sequence = self.sequence() if sequence is None else self._cache.own(sequence)
        drawing = self._drawing({sequence: prompt}, **settings)
        return Generation(drawing, (text for _, text in drawing.pieces()))

    def generate_many(
        self, prompts: abc.Iterable[Prompt], **settings: Unpack[Settings]
    ) -> Generation[tuple[int, str]]:
        """As `generate`, in shared passes. Each piece of text comes after its prompt's number.

        Prompt `n` draws with `seed + n`.
        """
        if isinstance(prompts, str) or not isinstance(prompts, abc.Iterable):
            raise InputError(f"prompts must be a list of prompts, not {type(prompts).__name__}.")
        drawing = self._drawing({self.sequence(): each for each in prompts}, **settings)
        return Generation(drawing, drawing.pieces())

    def save(self, path: StrPath) -> None:
        """Writes the code, the weights and the tokenizer as one file, for `LanguageModel(path)`."""
        self.module.save(path)

    def export_library(self, path: StrPath, cross_compiler: str | None = None) -> Export:
        """As `Module.export_library`, with calls for sequences of token ids."""
        return self.module.export_library(path, cross_compiler, context=self.context)

    def __getstate__(self) -> dict[str, Any]:
        """Without what is made on first use."""
        return {name: x for name, x in vars(self).items() if not hasattr(LanguageModel, name)}

    def __repr__(self) -> str:
        return f"<treadle.LanguageModel {self._name!r} for {self.module.target.name!r}>"

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if TOKENIZER not in self._attachments:
            raise ModelError(
                f"{self._name} has no tokenizer, so it can only extend sequences of ids",
                "A folder needs a tokenizer.json, which Transformers' save_pretrained writes.",
            )
        return Tokenizer(self._attachments[TOKENIZER])

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self.chat_template:
            raise ModelError(f"{self._name} has no chat template", "Give it text to continue.")
        return ChatTemplate(self.chat_template, dict(self._facts.named_tokens), self._tokenizer)

    def _drawing(
        self,
        prompts: abc.Mapping[Sequence, Any],
        max_tokens: int | None = None,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | abc.Iterable[str] | None = None,
        stop_ids: abc.Iterable[int] | None = None,
        **unknown: object,
    ) -> Drawing:
        if unknown:
            known = ", ".join(Settings.__annotations__)
            raise InputError(f"there is no setting named {min(unknown)}", f"There are {known}.")
        sampling = Sampling(temperature, top_k, top_p, min_p)
        is_many = isinstance(stop, abc.Iterable) and not isinstance(stop, str)
        texts: tuple[Any, ...] = tuple(stop or ()) if is_many or stop is None else (stop,)
        if not all(isinstance(each, str) and each for each in texts):
            raise InputError(
                f"stop must be a str or a list of them, and not empty: it is {stop!r}."
            )
        limits = Limits(
            self.context,
            None if max_tokens is None else whole_number("max_tokens", max_tokens, 0),
            frozenset(self.stop_ids if stop_ids is None else self._cache.checked(stop_ids)),
            texts,
        )
        strands = []
        for number, (sequence, prompt) in enumerate(prompts.items()):
            if isinstance(prompt, abc.Mapping):
                raise InputError("a prompt cannot be one message. Put it in a list.")
            is_chat = isinstance(prompt, list | tuple) and any(
                isinstance(each, abc.Mapping) for each in prompt
            )
            ids = self.encode(prompt) if is_chat or isinstance(prompt, str) else prompt
            self._cache.check_room(0, len(ids := self._cache.checked(ids)))
            stream = TextStream(self._tokenizer, () if is_chat else ids[-_LEAD:])
            own_seed = None if seed is None else whole_number("seed", seed, 0) + number
            strands.append(Strand(sequence, ids, stream, own_seed))
        return Drawing(self._cache, strands, sampling, limits)


def facts_of(artifact: Artifact) -> Facts:
    if FACTS not in artifact.attachments:
        raise ArtifactError(
            f"{artifact.name} is not a language model", "Open it with treadle.load."
        )
    facts: Facts = reader(Facts)(json.loads(artifact.attachments[FACTS]))
    return facts


def _source(
    model: StrPath, weights: str | None, cache: str | None, context: int | None
) -> LanguageSource:
    if weights not in (None, "q4", "q8", "f16", "bf16", "f32"):
        raise InputError(f"weights is {weights!r}. Use 'q4', 'q8', 'f16', 'bf16' or 'f32'.")
    if cache not in (None, "f16", "f32"):
        raise InputError(f"cache is {cache!r}. Use 'f16' or 'f32'.")
    source = replace(language.find(model), weights=weights, cache=DType[cache] if cache else None)
    return source.for_context(context) if context else source
