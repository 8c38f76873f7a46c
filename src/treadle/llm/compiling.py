"""From a language model's files to its artifact, through the compile cache."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

from treadle.artifact import Artifact
from treadle.artifact.files import StrPath
from treadle.driver.compilation import Compilation, Progress
from treadle.driver.options import Options, checked, target_of
from treadle.errors import InputError, ModelError
from treadle.frontends.language.source import LanguageSource
from treadle.ir.dtypes import DType
from treadle.ir.program import Program
from treadle.llm.facts import TOKENIZER, Facts
from treadle.llm.text import prepared


def compile_language_model(
    model: StrPath,
    target: str,
    weights: str | None,
    cache: str | None,
    context: int | None,
    progress: Progress | None,
) -> Artifact:
    if weights not in (None, "q4", "q8", "f16", "bf16", "f32"):
        raise InputError(f"weights is {weights!r}. Use 'q4', 'q8', 'f16', 'bf16' or 'f32'.")
    if cache not in (None, "f16", "f32"):
        raise InputError(f"cache is {cache!r}. Use 'f16' or 'f32'.")
    source, options = LanguageSource.find(model), Options(target)
    run = Compilation(source.name, checked(options, target_of(options)), progress)
    is_long = context is not None and 0 < _short_context(source) < context
    decoder, before = _Decoder(source, weights, cache, is_long), source.fingerprint()
    return run.build(repr((before, weights, cache, is_long)), decoder.program).artifact


def _short_context(source: LanguageSource) -> int:
    return max(each.rotary.short_context for each in source.checkpoint.description.layers)


@dataclass(frozen=True)
class _Decoder:
    source: LanguageSource
    weights: str | None
    cache: str | None
    is_long: bool

    def program(self, run: Compilation) -> Program:
        # A cache hit needs neither.
        from treadle.driver.front_halves import planned
        from treadle.frontends.language.decoder import decoder_model

        checkpoint, cache = self.source.checkpoint, DType(self.cache) if self.cache else None
        with self.source.reading():
            arguments = checkpoint, self.weights, cache, self.is_long
            model, attachments = run.passes.run("import", decoder_model, *arguments), self._text()
        return replace(planned(model, run), attachments=attachments)

    def _text(self) -> dict[str, bytes]:
        checkpoint, short = self.source.checkpoint, _short_context(self.source)
        vocabulary, attachments = checkpoint.vocabulary(), {}
        stop_ids, named = set(vocabulary.stop_ids), vocabulary.named_tokens
        if tokenizer := vocabulary.tokenizer:
            try:
                attachments[TOKENIZER] = json.dumps(prepared(tokenizer)).encode()
                added = tokenizer.get("added_tokens", ())
                stop_ids.update(x["id"] for x in added if x["content"] == named.get("eos_token"))
            except (AttributeError, LookupError, TypeError) as error:
                raise ModelError(f"its tokenizer is damaged ({error!r})") from None
        context = short if short and not self.is_long else checkpoint.description.context
        template, variables = vocabulary.chat_template, tuple(sorted(named.items()))
        facts = Facts(context, tuple(sorted(stop_ids)), template, variables)
        return {**facts.attachment(), **attachments}
