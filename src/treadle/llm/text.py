"""Text to token ids, and back."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from treadle.errors import InputError, ModelError
from treadle.frontends.language.attachments import GUARD
from treadle.frontends.language.packages import INSTALL, needed

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, description: bytes) -> None:
        library = needed("tokenizers")
        if not (version := library.__version__).startswith("0."):
            raise ModelError(
                f"this needs tokenizers before 1.0, and {version} is installed", INSTALL
            )
        try:
            self._own = library.Tokenizer.from_buffer(description)
        except ValueError as error:
            raise ModelError(f"the model's tokenizer cannot be read: {error}") from None

    def encode(self, text: str) -> list[int]:
        """As the original does, with any token that it puts at the start."""
        return self.encode_guarded(text.replace(GUARD, GUARD[0] + GUARD + GUARD[1]), is_framed=True)

    def encode_guarded(self, text: str, is_framed: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            lone = text[error.start]
            raise InputError(f"the text is not valid Unicode: it has {lone!r}.") from None
        ids: list[int] = self._own.encode(text, add_special_tokens=is_framed).ids
        return ids

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        text: str = self._own.decode(ids, skip_special_tokens=not special)
        return text

    def added_tokens(self) -> dict[str, bool]:
        """Those that it looks for before it splits a text, and whether each is special."""
        added = self._own.get_added_tokens_decoder().values()
        return {each.content: each.special for each in added if each.content}


def guarding(tokens: Iterable[str]) -> Callable[[str], str]:
    """A function that puts a guard inside each of these that a text spells, so that it stays text.

    The start of one at the text's end counts too, since a template may join two texts.
    """
    whole = GUARD, *tokens
    starts = re.compile(f"[{re.escape(''.join({each[0] for each in whole}))}]")
    longest = max(map(len, whole))

    def guarded(text: str) -> str:
        end = len(text.rstrip())

        def guard(found: re.Match[str]) -> str:
            at = found.start()
            rest = text[at:end] if end - at < longest else ""
            is_cut = bool(rest) and any(each.startswith(rest) for each in whole)
            return found[0] + GUARD * (is_cut or text.startswith(whole, at))

        return starts.sub(guard, text)

    return guarded


class TextStream:
    """Turns tokens into text one at a time, in whole characters.

    How a token reads depends on whether it is the first, so each is decoded after an earlier one.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._before, self._shown = list(before), tokenizer.decode(before)
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self.rest()
        if text.endswith(_UNFINISHED):
            return ""
        # A space shows nothing as a text's first token, but makes the next one the second.
        if text or (not self._shown and self._decode(self._waiting * 2)):
            self._before, self._shown = self._waiting, self._decode(self._waiting)
        self._waiting = []
        return text

    def rest(self) -> str:
        """What waits for a character's last bytes."""
        text = self._decode(self._before + self._waiting)
        # One bad byte can spoil the whole run of bytes that it is in.
        is_intact = text.startswith(self._shown)
        return text[len(self._shown) :] if is_intact else self._decode(self._waiting)
