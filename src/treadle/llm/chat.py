"""Turns messages into a prompt, with the model's own template, in Jinja's sandbox."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from treadle.errors import Error, InputError, ModelError
from treadle.frontends.language.attachments import is_marker
from treadle.frontends.language.packages import needed
from treadle.frontends.names import printable
from treadle.llm.text import Tokenizer, guarding

Message: TypeAlias = Mapping[str, Any]

#: A block that marks what to train on.
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str], tokenizer: Tokenizer) -> None:
        jinja, sandbox = needed("jinja2"), needed("jinja2.sandbox")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": time.strftime}
        added = tokenizer.added_tokens()
        self._guard_ours = guarding(token for token, is_special in added.items() if is_special)
        # The model's own answers keep markers such as <think>, which it wrote as tokens.
        self._guard_theirs = guarding(x for x in added if added[x] or is_marker(x, source))
        self._tokenizer, source = tokenizer, _GENERATION.sub(r"\1with\2", source)
        try:
            self._template = environment.from_string(source, {**variables, **functions})
        except (jinja.TemplateError, RecursionError) as error:
            cause = printable(str(error))
            raise ModelError(f"the model's chat template cannot be read: {cause}") from None

    def encode(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
        """Up to where the model's answer starts."""
        for number, message in enumerate(messages):
            has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
            if not (has_role and ("content" in message or "tool_calls" in message)):
                raise InputError(
                    f"message {number} needs a role and content",
                    'Write each as {"role": "user", "content": "..."}.',
                )
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        given = _guarded({**usual, **variables}, self._guard_theirs)
        given["messages"] = [
            _guarded(each, self._guard_ours if each["role"] == "assistant" else self._guard_theirs)
            for each in messages
        ]
        try:
            text = self._template.render(given)
        except Error:
            raise
        except Exception as error:  # A template can raise whatever Python's operators do.
            cause = printable(f"{type(error).__name__}: {error}")
            raise ModelError(f"the model's chat template failed: {cause}") from None
        return self._tokenizer.encode_guarded(text)


def _guarded(value: Any, guard: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return guard(value)
    if isinstance(value, Mapping):
        return {_guarded(key, guard): _guarded(each, guard) for key, each in value.items()}
    if isinstance(value, Sequence):
        return [_guarded(each, guard) for each in value]
    if value is None or isinstance(value, int | float):
        return value
    raise InputError(f"a message can hold JSON's types, and not {type(value).__name__}.")


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {printable(str(reason))}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes what HTML would mind."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
