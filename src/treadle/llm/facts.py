"""What a language model's artifact holds besides its program."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from treadle.artifact import Artifact
from treadle.artifact.from_json import reader
from treadle.errors import ArtifactError

#: The names of the attachments. A model may have no tokenizer.
FACTS, TOKENIZER = "language.json", "tokenizer.json"


@dataclass(frozen=True)
class Facts:
    #: The most tokens that the model is made for.
    context: int
    stop_ids: tuple[int, ...]
    chat_template: str | None
    #: The template's variables, each with its text.
    named_tokens: tuple[tuple[str, str], ...]

    @staticmethod
    def of(artifact: Artifact) -> Facts:
        if FACTS not in artifact.attachments:
            raise ArtifactError(
                f"{artifact.name} is not a language model", "Open it with treadle.load."
            )
        facts: Facts = reader(Facts)(json.loads(artifact.attachments[FACTS]))
        return facts

    def attachment(self) -> Mapping[str, bytes]:
        return {FACTS: json.dumps(vars(self), indent=1).encode()}
